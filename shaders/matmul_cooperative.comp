#version 460
// Integer weights times many rows, by cooperative matrices. The sums are those of `matmul.comp`, bit for bit.
// For a block of rows, each subgroup is a team, and the teams take the segments of K side by side. For prefill, all
// subgroups are one team, and share the decoding of a large tile.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
#extension GL_EXT_shader_explicit_arithmetic_types_int8 : require
#include "include/common.glsl"
#include "include/product.glsl"

layout(local_size_x_id = 7) in;
layout(constant_id = 4) const uint ROWS = 16;
layout(constant_id = 5) const uint OUTPUTS = 32;
// The rows come from a job of the routing buffer, and the weights from its expert.
layout(constant_id = 6) const bool ROUTED = false;
layout(constant_id = 7) const uint INVOCATIONS = 32;
layout(constant_id = 8) const uint TEAMS = 1;
// A team's subgroups lie so many deep along the rows, and the rest along the outputs.
layout(constant_id = 9) const uint ROW_SUBGROUPS = 1;
// The blocks in shared memory at a time, and how many such runs are in flight. Their product divides a row's blocks.
layout(constant_id = 10) const uint STAGED = 2;
layout(constant_id = 11) const uint DEPTH = 1;
layout(constant_id = 12) const uint SUBGROUP = 32;
layout(constant_id = 13) const uint M = 16;
layout(constant_id = 14) const uint N = 16;
layout(constant_id = 15) const uint K = 32;
layout(constant_id = 17) const bool GATED = false;

#include "include/work.glsl"
#include "include/fragments.glsl"

const uint SPAN = STAGED * DEPTH;

// The output that this invocation stages.
uint tile, tile_lane;
PackedHeader next_header;

// Only shared memory is waited for, so that loads stay in flight.
#define SHARED_BARRIER(scope) controlBarrier(scope, scope, gl_StorageSemanticsShared, gl_SemanticsAcquireRelease)

void team_barrier() {
    if (TEAMS == 1) SHARED_BARRIER(gl_ScopeWorkgroup);
    else SHARED_BARRIER(gl_ScopeSubgroup);
}

// Past its last span a team fetches the row's last: a load behind a branch would have to be waited for at the join.
uint span_at(uint step) {
    return min(step, cols / 32 - SPAN);
}

void start_fetching() {
    uint step = span_at(team * segment_steps);
    next_header = fetch_header(tile, tile_lane, step / GROUP_STEPS);
    [[unroll]] for (uint run = 0; run < DEPTH; run++) fetch_run(run, tile, tile_lane, step + run * STAGED);
}

void sum_segment(uint segment) {
    [[unroll]] for (uint i = 0; i < MS * NS; i++) sums[i] = Words(0);
    if (PARTS == 2) clear_between_halves();
    uint start = segment * segment_steps, end = end_of_segment(segment);
    // All teams make as many turns, whatever their segments hold. A loop that differs by subgroup takes more registers,
    // and lavapipe counts a subgroup's barriers as the workgroup's.
    uint steps = TEAMS > 1 ? segment_steps : end - start;
    [[dont_unroll]] for (uint done = 0; done < steps; done += SPAN) {
        uint step = start + done, next = span_at(done + SPAN < steps ? step + SPAN : start + TEAMS * segment_steps);
        Header header = decode_header(next_header);
        next_header = fetch_header(tile, tile_lane, next / GROUP_STEPS);
        [[unroll]] for (uint run = 0; run < DEPTH; run++) {
            stage_run(run, header, (SPAN == GROUP_STEPS ? 0 : step % GROUP_STEPS) + run * STAGED);
            fetch_run(run, tile, tile_lane, next + run * STAGED);
            team_barrier();
            if (TEAMS == 1 || step < end) {
                [[unroll]] for (uint slot = 0; slot < STAGED; slot++) multiply_block(slot);
            }
            team_barrier();
        }
    }
}

void multiply_in_teams() {
    const uint ITEMS = (SUM_VECTORS + INVOCATIONS - 1) / INVOCATIONS;
    uint invocation = team * TEAM_LANES + lane;
    vec4 totals[ITEMS];
    [[unroll]] for (uint i = 0; i < ITEMS; i++) totals[i] = vec4(0.0);
    [[dont_unroll]] for (uint first = 0; first < segments; first += TEAMS) {
        if (first > 0) SHARED_BARRIER(gl_ScopeWorkgroup);
        sum_segment(first + team);
        [[unroll]] for (uint i = 0; i < MS * NS; i++) {
            uint at = team * TEAM_VECTORS + (i % NS * N * OUTPUTS + i / NS * M) / 4;
            coopMatStore(sums[i], staged, at, OUTPUTS / 4, BY_COLUMN);
        }
        SHARED_BARRIER(gl_ScopeWorkgroup);
        [[unroll]] for (uint i = 0; i < ITEMS; i++) {
            uint item = invocation + i * INVOCATIONS;
            if (item >= SUM_VECTORS) continue;
            // A team without a segment has left zeros.
            [[unroll]] for (uint t = 0; t < TEAMS; t++) totals[i] += staged_floats(t * TEAM_VECTORS + item);
        }
    }
    [[unroll]] for (uint i = 0; i < ITEMS; i++) {
        uint item = invocation + i * INVOCATIONS;
        store_products(item * 4 / OUTPUTS, item * 4 % OUTPUTS, totals[i]);
    }
}

void multiply_as_one_team() {
    Words totals[MS * NS];
    [[unroll]] for (uint i = 0; i < MS * NS; i++) totals[i] = Words(0);
    [[dont_unroll]] for (uint segment = 0; segment < segments; segment++) {
        sum_segment(segment);
        [[unroll]] for (uint i = 0; i < MS * NS; i++) {
            [[unroll]] for (int e = 0; e < totals[i].length(); e++) {
                totals[i][e] = floatBitsToInt(intBitsToFloat(totals[i][e]) + intBitsToFloat(sums[i][e]));
            }
        }
    }
    [[unroll]] for (uint i = 0; i < MS * NS; i++) {
        uint at = gl_SubgroupID * (M * N / 4), r = own_row + i % NS * N, first = own_output + i / NS * M;
        coopMatStore(totals[i], staged, at, M / 4, BY_COLUMN);
        SHARED_BARRIER(gl_ScopeSubgroup);
        for (uint item = gl_SubgroupInvocationID; item < M * N / 4; item += SUBGROUP) {
            store_products(r + item * 4 / M, first + item * 4 % M, staged_floats(at + item));
        }
        SHARED_BARRIER(gl_ScopeSubgroup);
    }
}

void multiply() {
    tile = min((first_output + lane % OUTPUTS) / TILE, end_tile - first_tile - 1) * tile_words;
    tile_lane = (first_output + lane % OUTPUTS) % TILE;
    start_fetching();
    if (TEAMS > 1) multiply_in_teams();
    else multiply_as_one_team();
}

#include "include/gating.glsl"

void main() {
    if (!find_work()) return;
    uint subgroup = gl_SubgroupID % TEAM_SUBGROUPS;
    team = TEAMS > 1 ? gl_SubgroupID : 0;
    lane = subgroup * SUBGROUP + gl_SubgroupInvocationID % SUBGROUP;
    own_output = subgroup / ROW_SUBGROUPS * MS * M;
    own_row = subgroup % ROW_SUBGROUPS * NS * N;
    if (GATED) multiply_gated();
    else multiply();
}
