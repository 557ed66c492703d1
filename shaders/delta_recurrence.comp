#version 460
// The delta rule for 32 columns of one head's state, over a segment's rows. Prefill, verify and replay all run this.
// The state stays in registers. Its rows go in slices of 32, which one team owns, or one team each; either way the
// slices' sums are added in order.
#include "include/common.glsl"

layout(local_size_x = 32, local_size_y_id = 1) in;
layout(constant_id = 0) const uint HEAD_DIM = 128;
layout(push_constant) uniform Parameters {
    GROUP_RANGE;
    uint segments;
    bool replay;
    uint row_words;
    // Where a row's convolved channels start.
    uint offset;
    uint key_heads;
    uint value_heads;
    bool tiled_heads;
    // The value heads in the bound buffer.
    uint first_head;
    uint head_count;
    uint part_words;
};

// An entry is [key / 4, value, 4].
layout(binding = 1) buffer Matrices { vec4 matrices[]; };
layout(binding = 2) readonly buffer Mixed { float mixed[]; };
layout(binding = 2) readonly buffer MixedQuads { vec4 mixed_quads[]; };
layout(binding = 3) writeonly buffer Outputs { float outputs[]; };

// Not gl_WorkGroupSize.y: older MoltenVK cannot size an array by that.
layout(constant_id = 1) const uint TEAMS = 1;
const uint SLICES = HEAD_DIM / 32;
const uint QUADS = HEAD_DIM / 4 / TEAMS;
// Rows alternate between two halves, so that one barrier a row is enough.
shared vec4 exchanged[TEAMS > 1 ? 2 * TEAMS * 32 : 1];

void main() {
    if (GROUP >= end_group) return;
    uint column = GROUP % SLICES * 32 + LANE, part = GROUP / SLICES % head_count, head = first_head + part;
    uint team = TEAMS > 1 ? gl_LocalInvocationID.y : 0;
    Segment segment = segment_at(segments + GROUP / SLICES / head_count * SEGMENT_WORDS);
    uint key_head = tiled_heads ? head % key_heads : head / (value_heads / key_heads);
    uint entry = part * (part_words / 4) + (segment.state * (HEAD_DIM / 4) + team * QUADS) * HEAD_DIM + column;

    precise vec4 state[QUADS];
    [[unroll]] for (uint i = 0; i < QUADS; i++) state[i] = vec4(0.0);
    if (segment.position > 0) {
        [[unroll]] for (uint i = 0; i < QUADS; i++) state[i] = matrices[entry + i * HEAD_DIM];
    }

    for (uint row = 0; row < segment.rows; row++) {
        uint source = ((replay ? segment.record : segment.first_row) + row) * row_words + offset;
        uint query = (source + key_head * HEAD_DIM) / 4 + team * QUADS, key = query + key_heads * HEAD_DIM / 4;
        uint gates = source + (2 * key_heads + value_heads) * HEAD_DIM + 2 * head;

        // The old state times the key and the query, and the key times the query.
        precise vec3 sums = vec3(0.0);
        [[unroll]] for (uint slice = 0; slice < QUADS / 8; slice++) {
            vec3 own = vec3(0.0);
            [[unroll]] for (uint j = 0; j < 8; j++) {
                uint i = slice * 8 + j;
                vec4 k = mixed_quads[key + i], q = mixed_quads[query + i];
                own.x = add_products(own.x, state[i], k);
                own.y = add_products(own.y, state[i], q);
                own.z = add_products(own.z, k, q);
            }
            sums = slice == 0 ? own : sums + own;
        }
        if (TEAMS > 1) {
            uint at = row % 2 * TEAMS * 32 + LANE;
            exchanged[at + team * 32] = vec4(sums, 0.0);
            barrier();
            sums = exchanged[at].xyz;
            [[unroll]] for (uint slice = 1; slice < TEAMS; slice++) sums += exchanged[at + slice * 32].xyz;
        }

        float decay = mixed[gates], value = mixed[source + (2 * key_heads + head) * HEAD_DIM + column];
        precise float change = mixed[gates + 1] * fma(-decay, sums.x, value);
        [[unroll]] for (uint i = 0; i < QUADS; i++) {
            state[i] = fma(mixed_quads[key + i], vec4(change), state[i] * decay);
        }
        if (!replay && team == 0) {
            // The new state times the query.
            float result = fma(sums.z, change, decay * sums.y);
            outputs[((segment.first_row + row) * value_heads + head) * HEAD_DIM + column] = result;
        }
    }

    if (replay || segment.record == NONE) {
        [[unroll]] for (uint i = 0; i < QUADS; i++) matrices[entry + i * HEAD_DIM] = state[i];
    }
}
