#version 460
// Part of a tile of weights times a few rows. Each lane owns one output, decodes its weights once and applies them to
// all rows. Teams of lanes take the segments of K side by side.
#ifdef PACKED_DOT
#extension GL_EXT_integer_dot_product : require
#extension GL_KHR_shader_subgroup_ballot : require
#endif
#include "include/common.glsl"
#include "include/product.glsl"

// Constants, and not gl_WorkGroupSize: older MoltenVK cannot size an array by that.
layout(local_size_x_id = 5, local_size_y_id = 7) in;
layout(constant_id = 4) const uint ROWS = 1;
layout(constant_id = 5) const uint OUTPUTS = 64;
// The rows come from a job of the routing buffer, and the weights from its expert.
layout(constant_id = 6) const bool ROUTED = false;
layout(constant_id = 7) const uint TEAMS = 1;
// The steps whose loads are in flight together. It divides those of a group and of a row.
layout(constant_id = 8) const uint AHEAD = 1;
// No subgroup has lanes of two teams. Told so, AMD's compiler loads the inputs once for all lanes.
layout(constant_id = 9) const bool WHOLE_SUBGROUPS = false;
layout(constant_id = 17) const bool GATED = false;
const uint INVOCATIONS = OUTPUTS * TEAMS;

#include "include/work.glsl"

// The rows that a team adds up at the end.
const uint TEAM_ROWS = (ROWS + TEAMS - 1) / TEAMS;
shared float segment_sums[TEAMS > 1 ? TEAMS * ROWS * OUTPUTS : 1];

void sum_segment(uint tile, uint lane, uint segment, out float sums[ROWS]) {
    uint input_rows[ROWS];
    [[unroll]] for (uint r = 0; r < ROWS; r++) {
        sums[r] = 0.0;
        input_rows[r] = input_row(r);
    }
    uint end = end_of_segment(segment);
    for (uint first = segment * segment_steps; first < end; first += GROUP_STEPS) {
        PackedHeader packed_header = fetch_header(tile, lane, first / GROUP_STEPS);
        Header header;
        if (AHEAD == 1) header = decode_header(packed_header);
        uint steps = AHEAD < GROUP_STEPS ? min(GROUP_STEPS, end - first) : GROUP_STEPS;
        for (uint step = 0; step < steps; step += AHEAD) {
            PackedStep fetched[AHEAD];
            [[unroll]] for (uint i = 0; i < AHEAD; i++) fetched[i] = fetch_step(tile, lane, first + step + i);
            // Only now is the header waited for, so that it flies with the weights.
            if (AHEAD > 1) header = decode_header(packed_header);
            Step weights[AHEAD];
            [[unroll]] for (uint i = 0; i < AHEAD; i++) {
                weights[i] = decode_step(fetched[i], header, step + i);
                // A panel is padded, and the sums of rows past the last are dropped.
                [[unroll]] for (uint r = 0; r < (ROUTED ? 1 : ROWS); r++) {
                    uint index = first + step + i;
                    Step x = INTEGER && !ROUTED ? load_codes(first_row, r, index) : load_inputs(input_rows[r], index);
                    sums[r] = add_step(sums[r], weights[i], x);
                }
            }
            // Most experts get far fewer rows than the batch has. These branches come last, or loads would sink into them.
            [[unroll]] for (uint r = 1; r < (ROUTED ? ROWS : 1); r++) {
                if (r >= row_count) continue;
                [[unroll]] for (uint i = 0; i < AHEAD; i++) {
                    sums[r] = add_step(sums[r], weights[i], load_inputs(input_rows[r], first + step + i));
                }
            }
        }
    }
}

void multiply() {
    uint team = TEAMS > 1 ? gl_LocalInvocationID.y : 0;
#ifdef PACKED_DOT
    if (WHOLE_SUBGROUPS) team = subgroupBroadcastFirst(team);
#endif
    float totals[TEAM_ROWS];
    [[unroll]] for (uint i = 0; i < TEAM_ROWS; i++) totals[i] = 0.0;
    for (uint first = 0; first < segments; first += TEAMS) {
        float sums[ROWS];
        sum_segment(first_output / TILE * tile_words, first_output % TILE + LANE, first + team, sums);
        if (TEAMS == 1) {
            [[unroll]] for (uint r = 0; r < ROWS; r++) totals[r] += sums[r];
            continue;
        }
        if (first > 0) barrier();
        [[unroll]] for (uint r = 0; r < ROWS; r++) segment_sums[(team * ROWS + r) * OUTPUTS + LANE] = sums[r];
        barrier();
        [[unroll]] for (uint i = 0; i < TEAM_ROWS; i++) {
            uint r = team + i * TEAMS;
            if (r >= row_count) continue;
            // A team without a segment has left zeros.
            [[unroll]] for (uint t = 0; t < TEAMS; t++) totals[i] += segment_sums[(t * ROWS + r) * OUTPUTS + LANE];
        }
    }
    [[unroll]] for (uint i = 0; i < TEAM_ROWS; i++) store_product(team + i * TEAMS, LANE, totals[i]);
}

#include "include/gating.glsl"

void main() {
    if (!find_work()) return;
    if (GATED) multiply_gated();
    else multiply();
}
