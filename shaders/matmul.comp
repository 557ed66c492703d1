#version 460
// Part of a tile of weights times a few rows. Each lane owns one or more outputs, decodes their weights once and
// applies them to all rows. Teams of lanes take the segments of K side by side.
#ifdef PACKED_DOT
#extension GL_EXT_integer_dot_product : require
#extension GL_KHR_shader_subgroup_ballot : require
#endif
#include "include/common.glsl"
#include "include/product.glsl"

// Constants, and not gl_WorkGroupSize: older MoltenVK cannot size an array by that.
layout(local_size_x_id = 10, local_size_y_id = 7) in;
layout(constant_id = 4) const uint ROWS = 1;
layout(constant_id = 5) const uint OUTPUTS = 64;
// The rows come from a job of the routing buffer, and the weights from its expert. A lane then has one output.
layout(constant_id = 6) const bool ROUTED = false;
layout(constant_id = 7) const uint TEAMS = 1;
// The steps whose loads are in flight together. It divides those of a group and of a row.
layout(constant_id = 8) const uint AHEAD = 1;
// If not 0, a team is full subgroups of this size, and AMD's compiler loads the inputs once for all their lanes.
layout(constant_id = 9) const uint SUBGROUP = 0;
// A team's. With fewer than `OUTPUTS`, each load of the inputs serves several outputs.
layout(constant_id = 10) const uint LANES = 64;
// Integer weights are multiplied two at a time. Then `AHEAD` is 1, and the rows are not routed.
layout(constant_id = 11) const bool PAIRED = false;
layout(constant_id = 17) const bool GATED = false;
const uint INVOCATIONS = LANES * TEAMS, LANE_OUTPUTS = OUTPUTS / LANES, FETCHED = AHEAD * LANE_OUTPUTS;

#include "include/work.glsl"

// The rows that a team adds up at the end.
const uint TEAM_ROWS = (ROWS + TEAMS - 1) / TEAMS;
shared float segment_sums[TEAMS > 1 ? TEAMS * ROWS * OUTPUTS : 1];

// Of the segment at hand, as [row][output].
float sums[ROWS * LANE_OUTPUTS];

#include "include/paired.glsl"

void sum_segment(uint tile, uint lane, uint segment) {
    uint input_rows[ROWS];
    [[unroll]] for (uint r = 0; r < ROWS; r++) input_rows[r] = input_row(r);
    [[unroll]] for (uint i = 0; i < ROWS * LANE_OUTPUTS; i++) sums[i] = 0.0;
    uint end = end_of_segment(segment);
    for (uint first = segment * segment_steps; first < end; first += GROUP_STEPS) {
        PackedHeader packed_headers[LANE_OUTPUTS];
        Header headers[LANE_OUTPUTS];
        [[unroll]] for (uint o = 0; o < LANE_OUTPUTS; o++) {
            packed_headers[o] = fetch_header(tile, lane + o * LANES, first / GROUP_STEPS);
            if (AHEAD == 1) headers[o] = decode_header(packed_headers[o]);
        }
        uint steps = AHEAD < GROUP_STEPS ? min(GROUP_STEPS, end - first) : GROUP_STEPS;
        for (uint step = 0; step < steps; step += AHEAD) {
            PackedStep fetched[FETCHED];
            [[unroll]] for (uint i = 0; i < FETCHED; i++) {
                fetched[i] = fetch_step(tile, lane + i % LANE_OUTPUTS * LANES, first + step + i / LANE_OUTPUTS);
            }
            // Only now are the headers waited for, so that they fly with the weights.
            [[unroll]] for (uint o = 0; o < (AHEAD > 1 ? LANE_OUTPUTS : 0); o++) {
                headers[o] = decode_header(packed_headers[o]);
            }
            Step weights[FETCHED];
            [[unroll]] for (uint i = 0; i < AHEAD; i++) {
                uint at = i * LANE_OUTPUTS, index = first + step + i;
                [[unroll]] for (uint o = 0; o < LANE_OUTPUTS; o++) {
                    weights[at + o] = decode_step(fetched[at + o], headers[o], step + i);
                }
                // A panel is padded, and the sums of rows past the last are dropped.
                [[unroll]] for (uint r = 0; r < (ROUTED ? 1 : ROWS); r++) {
                    Step x = INTEGER && !ROUTED ? load_codes(first_row, r, index) : load_inputs(input_rows[r], index);
                    if (PAIRED) add_paired_step(r, weights, x);
                    [[unroll]] for (uint o = 0; o < (PAIRED ? 0 : LANE_OUTPUTS); o++) {
                        sums[r * LANE_OUTPUTS + o] = add_step(sums[r * LANE_OUTPUTS + o], weights[at + o], x);
                    }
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
    uint team = TEAMS > 1 ? gl_LocalInvocationID.y : 0, lane = LANE;
#ifdef PACKED_DOT
    // A subgroup need not lie along a row of the workgroup, so the local id will not do.
    if (SUBGROUP != 0) {
        uint invocation = gl_SubgroupID * SUBGROUP + gl_SubgroupInvocationID;
        // From the subgroup's id alone, Mesa's NVIDIA compiler would keep too much in registers, and spill.
        team = TEAMS > 1 ? subgroupBroadcastFirst(invocation / LANES) : 0;
        lane = invocation % LANES;
    }
#endif
    const uint TOTALS = TEAM_ROWS * LANE_OUTPUTS;
    float totals[TOTALS];
    [[unroll]] for (uint i = 0; i < TOTALS; i++) totals[i] = 0.0;
    for (uint first = 0; first < segments; first += TEAMS) {
        sum_segment(first_output / TILE * tile_words, first_output % TILE + lane, first + team);
        if (TEAMS == 1) {
            [[unroll]] for (uint i = 0; i < TOTALS; i++) totals[i] += sums[i];
            continue;
        }
        if (first > 0) barrier();
        [[unroll]] for (uint i = 0; i < ROWS * LANE_OUTPUTS; i++) {
            segment_sums[team * ROWS * OUTPUTS + i * LANES + lane] = sums[i];
        }
        barrier();
        [[unroll]] for (uint i = 0; i < TOTALS; i++) {
            uint r = team + i / LANE_OUTPUTS * TEAMS, o = i % LANE_OUTPUTS * LANES + lane;
            if (r >= row_count) continue;
            // A team without a segment has left zeros.
            [[unroll]] for (uint t = 0; t < TEAMS; t++) totals[i] += segment_sums[(t * ROWS + r) * OUTPUTS + o];
        }
    }
    [[unroll]] for (uint i = 0; i < TOTALS; i++) {
        store_product(team + i / LANE_OUTPUTS * TEAMS, i % LANE_OUTPUTS * LANES + lane, totals[i]);
    }
}

#include "include/gating.glsl"

void main() {
    if (!find_work()) return;
    if (GATED) multiply_gated();
    else multiply();
}
