#version 460
// A tile of weights times a few rows. Each lane owns one output, decodes its weights once and applies them to all rows.
// Teams of 64 lanes take the segments of K side by side.
#ifdef PACKED_DOT
#extension GL_EXT_integer_dot_product : require
#endif
#include "include/common.glsl"

layout(local_size_x = 64, local_size_y_id = 5) in;
layout(constant_id = 4) const uint ROWS = 1;
// The steps whose loads are in flight together.
layout(constant_id = 6) const uint AHEAD = 1;
// The rows come from a job of the routing buffer, and the weights from its expert.
layout(constant_id = 7) const bool ROUTED = false;

layout(push_constant) uniform Parameters {
    GROUP_RANGE;
    uint cols;
    uint segments;
    uint outputs;
    bool accumulate;
    uint rows;
    uint row_blocks;
    uint tile_words;
    // The tiles in the bound buffer, counted through all experts.
    uint first_tile;
    uint end_tile;
    uint choices;
    uint choices_per_input;
};

#include "include/weights.glsl"
#include "include/product.glsl"
#include "include/routing.glsl"

layout(binding = 4) readonly buffer Routing { uint routing[]; };

// Not gl_WorkGroupSize.y: older MoltenVK cannot size an array by that.
layout(constant_id = 5) const uint TEAMS = 1;
shared float folded[TEAMS > 1 ? ROWS * TILE : 1];

// This group's rows, as numbers or as places in the routing order.
uint first_row, row_count;

uint output_row(uint r) {
    uint row = first_row + min(r, row_count - 1);
    return ROUTED ? routing[order_at(choices) + row] : row;
}

void sum_segment(uint tile, uint segment, out float sums[ROWS]) {
    uint input_rows[ROWS];
    [[unroll]] for (uint r = 0; r < ROWS; r++) {
        sums[r] = 0.0;
        input_rows[r] = ROUTED ? output_row(r) / choices_per_input : output_row(r);
    }
    uint end = first_group_of(segment + 1);
    for (uint group = first_group_of(segment); group < end; group++) {
        Header header = load_header(tile, LANE, group);
        uint end_step = min((group + 1) * GROUP_STEPS, cols / STEP_COLS);
        for (uint step = group * GROUP_STEPS; step < end_step; step += AHEAD) {
            Step weights[AHEAD];
            [[unroll]] for (uint i = 0; i < AHEAD; i++) {
                weights[i] = load_weights(tile, LANE, header, min(step + i, end_step - 1));
            }
            [[unroll]] for (uint i = 0; i < AHEAD; i++) {
                if (i > 0 && step + i >= end_step) continue;
                [[unroll]] for (uint r = 0; r < ROWS; r++) {
                    // Most experts get far fewer rows than the batch has.
                    if (ROUTED && r > 0 && r >= row_count) continue;
                    sums[r] = add_step(sums[r], weights[i], load_inputs(input_rows[r], step + i));
                }
            }
        }
    }
}

void main() {
    if (GROUP >= end_group) return;
    // Neighbouring groups share a tile, so that a cache can serve all but the first.
    uint skipped = GROUP % row_blocks * ROWS, tile = first_tile + GROUP / row_blocks, own_tile = tile;
    first_row = skipped;
    row_count = rows;
    if (ROUTED) {
        uint tiles = (outputs + TILE - 1) / TILE, job = GROUP / row_blocks / tiles;
        if (job >= routing[job_count_at(choices)]) return;
        own_tile = GROUP / row_blocks % tiles;
        tile = routing[job_at(choices, job)] * tiles + own_tile;
        first_row += routing[job_at(choices, job) + 1];
        row_count = routing[job_at(choices, job) + 2];
        if (tile < first_tile || tile >= end_tile || skipped >= row_count) return;
    }
    row_count = min(row_count - skipped, ROWS);

    uint team = TEAMS > 1 ? gl_LocalInvocationID.y : 0;
    precise float totals[ROWS];
    [[unroll]] for (uint r = 0; r < ROWS; r++) totals[r] = 0.0;
    for (uint first = 0; first < segments; first += TEAMS) {
        float sums[ROWS];
        if (TEAMS == 1 || first + team < segments) sum_segment((tile - first_tile) * tile_words, first + team, sums);
        if (TEAMS == 1) {
            [[unroll]] for (uint r = 0; r < ROWS; r++) totals[r] += sums[r];
            continue;
        }
        for (uint turn = 0; turn < min(TEAMS, segments - first); turn++) {
            if (turn == team) {
                [[unroll]] for (uint r = 0; r < ROWS; r++) {
                    folded[r * TILE + LANE] = (first + turn > 0 ? folded[r * TILE + LANE] : 0.0) + sums[r];
                }
            }
            barrier();
        }
    }

    uint column = own_tile * TILE + LANE;
    if (column >= outputs) return;
    if (TEAMS > 1) {
        for (uint r = team; r < row_count; r += TEAMS) store_product(output_row(r), column, folded[r * TILE + LANE]);
    } else {
        [[unroll]] for (uint r = 0; r < ROWS; r++) {
            if (r < row_count) store_product(output_row(r), column, totals[r]);
        }
    }
}
