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
layout(binding = 2) readonly buffer Mixed { vec4 mixed[]; };
layout(binding = 3) writeonly buffer Outputs { float outputs[]; };

// Not gl_WorkGroupSize.y: older MoltenVK cannot size an array by that.
layout(constant_id = 1) const uint TEAMS = 1;
const uint SLICES = HEAD_DIM / 32;
const uint QUADS = HEAD_DIM / 4 / TEAMS;
// Rows alternate between two halves, so that one barrier a row is enough.
shared vec4 exchanged[TEAMS > 1 ? 2 * TEAMS * 32 : 1];

// Each row waits for the one before, so its inputs must be at hand: they come through shared memory, some rows at a
// time. A row is its query, its key, the values of these columns, and the vector that has the head's gates.
const uint STAGED_ROWS = 8;
const uint KEY_AT = HEAD_DIM / 4, VALUES_AT = 2 * KEY_AT, GATES_AT = VALUES_AT + 8, ROW_VECTORS = GATES_AT + 1;
const uint INVOCATIONS = 32 * TEAMS, ROW_ITEMS = (ROW_VECTORS + INVOCATIONS - 1) / INVOCATIONS;
shared vec4 staged[STAGED_ROWS * ROW_VECTORS];

uint head, first_column, team;
Segment segment;
vec4 state[QUADS];
vec4 fetched[STAGED_ROWS * ROW_ITEMS];

// The place in a row of `mixed` of one of the staged vectors.
uint source_of(uint vector) {
    uint key_head = tiled_heads ? head % key_heads : head / (value_heads / key_heads);
    if (vector < VALUES_AT) return (vector / KEY_AT * key_heads + key_head) * KEY_AT + vector % KEY_AT;
    if (vector < GATES_AT) return (2 * key_heads + head) * KEY_AT + first_column / 4 + vector - VALUES_AT;
    return (2 * key_heads + value_heads) * KEY_AT + head / 2;
}

void fetch(uint first_row) {
    [[unroll]] for (uint i = 0; i < ROW_ITEMS; i++) {
        uint vector = i * INVOCATIONS + team * 32 + LANE, source = offset / 4 + source_of(vector);
        [[unroll]] for (uint r = 0; r < STAGED_ROWS; r++) {
            uint row = (replay ? segment.record : segment.first_row) + min(first_row + r, segment.rows - 1);
            if (vector < ROW_VECTORS) fetched[i * STAGED_ROWS + r] = mixed[row * (row_words / 4) + source];
        }
    }
}

void stage() {
    [[unroll]] for (uint i = 0; i < ROW_ITEMS; i++) {
        uint vector = i * INVOCATIONS + team * 32 + LANE;
        [[unroll]] for (uint r = 0; r < STAGED_ROWS; r++) {
            if (vector < ROW_VECTORS) staged[r * ROW_VECTORS + vector] = fetched[i * STAGED_ROWS + r];
        }
    }
}

void advance(uint row) {
    uint source = row % STAGED_ROWS * ROW_VECTORS;
    vec4 keys[QUADS], both_gates = staged[source + GATES_AT];
    vec2 gates = head % 2 == 0 ? both_gates.xy : both_gates.zw;
    float decay = gates.x, value = staged[source + VALUES_AT + LANE / 4][LANE % 4];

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
        uint at = row % 2 * TEAMS * 32 + LANE;
        exchanged[at + team * 32] = vec4(sums, 0.0);
        barrier();
        sums = exchanged[at].xyz;
        [[unroll]] for (uint slice = 1; slice < TEAMS; slice++) sums += exchanged[at + slice * 32].xyz;
    }

    float change = gates.y * fma(-decay, sums.x, value);
    [[unroll]] for (uint i = 0; i < QUADS; i++) state[i] = fma(keys[i], vec4(change), state[i] * decay);
    if (!replay && team == 0) {
        // The new state times the query.
        float result = fma(sums.z, change, decay * sums.y);
        outputs[((segment.first_row + row) * value_heads + head) * HEAD_DIM + first_column + LANE] = result;
    }
}

void main() {
    if (GROUP >= end_group) return;
    uint part = GROUP / SLICES % head_count;
    head = first_head + part;
    first_column = GROUP % SLICES * 32;
    team = TEAMS > 1 ? gl_LocalInvocationID.y : 0;
    segment = segment_at(segments + GROUP / SLICES / head_count * SEGMENT_WORDS);
    uint entry = part * (part_words / 4) + (segment.state * (HEAD_DIM / 4) + team * QUADS) * HEAD_DIM + first_column + LANE;

    fetch(0);
    [[unroll]] for (uint i = 0; i < QUADS; i++) state[i] = vec4(0.0);
    if (segment.position > 0) {
        [[unroll]] for (uint i = 0; i < QUADS; i++) state[i] = matrices[entry + i * HEAD_DIM];
    }
    for (uint first = 0; first < segment.rows; first += STAGED_ROWS) {
        // With teams, the last row's own barrier came after its reads.
        if (TEAMS == 1 && first > 0) barrier();
        stage();
        barrier();
        if (first + STAGED_ROWS < segment.rows) fetch(first + STAGED_ROWS);
        [[dont_unroll]] for (uint row = first; row < min(first + STAGED_ROWS, segment.rows); row++) advance(row);
    }

    if (replay || segment.record == NONE) {
        [[unroll]] for (uint i = 0; i < QUADS; i++) matrices[entry + i * HEAD_DIM] = state[i];
    }
}
