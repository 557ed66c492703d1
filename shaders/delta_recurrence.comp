#version 460
// The delta rule for some columns of one head's state, along a segment's walk. Prefill, verify and replay all run this.
// The state stays in registers. Its rows go in slices of 32, which one team owns, or one team each; either way the
// slices' sums are added in order.
#include "include/common.glsl"

layout(local_size_x = 32, local_size_y_id = 1) in;
layout(constant_id = 0) const uint HEAD_DIM = 128;
// Not gl_WorkGroupSize: older MoltenVK cannot size an array by that.
layout(constant_id = 1) const uint TEAMS = 1;
layout(constant_id = 2) const uint STAGED_ROWS = 8;
layout(push_constant) uniform Parameters {
    GROUP_RANGE;
    uint segments;
    bool replay;
    uint record_words;
    uint key_heads;
    uint value_heads;
    bool tiled_heads;
    // The value heads in the bound buffer.
    uint first_head;
    uint head_count;
    uint part_words;
};

const uint COLUMNS = 32, INVOCATIONS = COLUMNS * TEAMS;

layout(binding = 1) writeonly buffer Outputs { float outputs[]; };
// An entry is [key / 4, value, 4].
layout(binding = 2) buffer Matrices { vec4 matrices[]; };
layout(binding = 3) buffer Record { vec4 record[]; };
layout(binding = 3) buffer RecordedFloats { float recorded_floats[]; };
layout(binding = 4) buffer Windows { vec4 windows[]; };
layout(binding = 5) readonly buffer Inputs { vec4 inputs[]; };
layout(binding = 6) readonly buffer Conv { mat4 conv[]; };
layout(binding = 7) readonly buffer Alpha { float alpha[]; };
layout(binding = 8) readonly buffer Beta { float beta[]; };
layout(binding = 9) readonly buffer Decay { float decay[]; };
layout(binding = 10) readonly buffer DtBias { float dt_bias[]; };

const uint HEAD_GROUPS = HEAD_DIM / COLUMNS;
const uint QUADS = HEAD_DIM / 4 / TEAMS;
// Rows alternate between two halves, so that one barrier a row is enough.
shared vec4 exchanged[TEAMS > 1 ? 2 * INVOCATIONS : 1];

uint head, first_column, team, entry;
Segment segment;
vec4 state[QUADS];

#include "include/delta_inputs.glsl"

void load_state() {
    [[unroll]] for (uint i = 0; i < QUADS; i++) state[i] = vec4(0.0);
    if (segment.position > 0) {
        [[unroll]] for (uint i = 0; i < QUADS; i++) state[i] = matrices[entry + i * HEAD_DIM];
    }
}

void advance(uint index) {
    uint visit = visit_at(segment, index), source = index % STAGED_ROWS * ROW_STRIDE;
    if ((visit & RESTARTS) != 0) load_state();
    vec2 of_query = factors[index % STAGED_ROWS * 2], of_key = factors[index % STAGED_ROWS * 2 + 1];
    float query_scale = of_query.x, decay = of_query.y, key_scale = of_key.x, beta = of_key.y;
    float value = staged[source + VALUES_AT + LANE / 4][LANE % 4];
    vec4 keys[QUADS];

    // The old state times the key and the query, and the key times the query.
    vec3 sums = vec3(0.0);
    [[unroll]] for (uint slice = 0; slice < QUADS / 8; slice++) {
        vec3 own = vec3(0.0);
        [[unroll]] for (uint j = 0; j < 8; j++) {
            uint i = slice * 8 + j;
            vec4 query = staged[source + team * QUADS + i];
            keys[i] = staged[source + KEY_AT + team * QUADS + i];
            own.x = add_products(own.x, state[i], keys[i]);
            own.y = add_products(own.y, state[i], query);
            own.z = add_products(own.z, keys[i], query);
        }
        sums = slice == 0 ? own : sums + own;
    }
    if (TEAMS > 1) {
        uint at = index % 2 * INVOCATIONS + LANE;
        exchanged[at + team * COLUMNS] = vec4(sums, 0.0);
        barrier();
        sums = exchanged[at].xyz;
        [[unroll]] for (uint slice = 1; slice < TEAMS; slice++) sums += exchanged[at + slice * COLUMNS].xyz;
    }

    // The norms of the key and the query are applied here, once, and not to each of their elements.
    float change = beta * key_scale * fma(-decay * key_scale, sums.x, value);
    if ((visit & IS_LEAF) == 0) {
        [[unroll]] for (uint i = 0; i < QUADS; i++) state[i] = fma(keys[i], vec4(change), state[i] * decay);
    }
    if (!replay && team == 0 && (visit & IS_REPEAT) == 0) {
        // The new state times the query.
        float result = fma(sums.z, change, decay * sums.y) * query_scale;
        uint row = segment.first_row + (visit & VISITED_ROW);
        outputs[(row * value_heads + head) * HEAD_DIM + first_column + LANE] = result;
    }
}

void main() {
    if (GROUP >= end_group) return;
    uint part = GROUP / HEAD_GROUPS % head_count;
    head = first_head + part;
    first_column = GROUP % HEAD_GROUPS * COLUMNS;
    team = TEAMS > 1 ? gl_LocalInvocationID.y : 0;
    segment = segment_at(segments + GROUP / HEAD_GROUPS / head_count * SEGMENT_WORDS);
    entry = part * (part_words / 4) + (segment.state * (HEAD_DIM / 4) + team * QUADS) * HEAD_DIM + first_column + LANE;

    start_inputs();
    fetch_inputs(0);
    load_state();
    for (uint first = 0; first < segment.visits; first += STAGED_ROWS) {
        // With teams, the last row's barrier has followed the last reads of the staged rows.
        if (TEAMS == 1 && first > 0) barrier();
        stage_inputs(first);
        [[dont_unroll]] for (uint index = first; index < min(first + STAGED_ROWS, segment.visits); index++) advance(index);
    }

    if (replay) replay_windows();
    if (replay || segment.record == NONE) {
        [[unroll]] for (uint i = 0; i < QUADS; i++) matrices[entry + i * HEAD_DIM] = state[i];
    }
}
