// The inputs of the delta rule. Each row waits for the one before, so they are made ahead, some rows at a time, and
// wait in shared memory. A workgroup convolves its own queries, keys and values, which saves a kernel and a barrier.
//
// A row of the record has the channels before and after the convolution, then (decay, beta) for each value head.

#define WINDOW_SOURCE record
#include "window.glsl"

// A staged row is its query, its key, and the values of this group's columns.
const uint KEY_AT = HEAD_DIM / 4, VALUES_AT = 2 * KEY_AT, ROW_VECTORS = VALUES_AT + COLUMNS / 4;
// An odd stride spreads the rows over the banks.
const uint ROW_STRIDE = ROW_VECTORS + 1;
const uint ROW_ITEMS = (ROW_VECTORS + INVOCATIONS - 1) / INVOCATIONS;
shared vec4 staged[STAGED_ROWS * ROW_STRIDE];
// For each row: the scale that normalises the query, and the decay; the scale of the key, and beta.
shared vec2 factors[2 * STAGED_ROWS];

// An invocation makes these vectors of every row, and one of the pairs of factors.
vec4 fetched[ROW_ITEMS * STAGED_ROWS], earlier[ROW_ITEMS * 3];
mat4 taps[ROW_ITEMS];
float fetched_gate;

uint channel_quads() {
    return (2 * key_heads + value_heads) * KEY_AT;
}

uint vector_of(uint item) {
    return item * INVOCATIONS + gl_LocalInvocationIndex;
}

// Where a staged vector lies among the channels.
uint quad_of(uint vector) {
    uint key_head = tiled_heads ? head % key_heads : head / (value_heads / key_heads);
    if (vector < VALUES_AT) return (vector / KEY_AT * key_heads + key_head) * KEY_AT + vector % KEY_AT;
    return (2 * key_heads + head) * KEY_AT + first_column / 4 + vector - VALUES_AT;
}

// Several workgroups share a query and a key. The first of them writes what belongs to those channels.
bool owns(uint vector) {
    bool first_of_key_head = tiled_heads ? head < key_heads : head % (value_heads / key_heads) == 0;
    return vector >= VALUES_AT || first_of_key_head && first_column == 0;
}

uint record_at(uint row) {
    return (segment.record + row) * (record_words / 4);
}

uint recorded_gate_at(uint row, uint which) {
    return (record_at(row) + 2 * channel_quads()) * 4 + 2 * head + which;
}

void load_window(uint item) {
    uint window = segment.state * 3 * channel_quads() + quad_of(min(vector_of(item), ROW_VECTORS - 1));
    [[unroll]] for (uint tap = 0; tap < 3; tap++) earlier[item * 3 + tap] = vec4(0.0);
    if (!replay && segment.position > 0) {
        [[unroll]] for (uint tap = 0; tap < 3; tap++) earlier[item * 3 + tap] = windows[window + tap * channel_quads()];
    }
}

void start_inputs() {
    [[unroll]] for (uint i = 0; i < ROW_ITEMS; i++) {
        taps[i] = replay ? mat4(0.0) : transpose(conv[quad_of(min(vector_of(i), ROW_VECTORS - 1))]);
        load_window(i);
    }
}

void fetch_inputs(uint first_visit) {
    uint rows[STAGED_ROWS];
    [[unroll]] for (uint r = 0; r < STAGED_ROWS; r++) rows[r] = visit_at(segment, first_visit + r) & VISITED_ROW;
    [[unroll]] for (uint i = 0; i < ROW_ITEMS; i++) {
        if (vector_of(i) >= ROW_VECTORS) continue;
        uint quad = quad_of(vector_of(i));
        // A replay's inputs are the record.
        uint start = replay ? record_at(0) + channel_quads() : segment.first_row * channel_quads();
        uint stride = replay ? record_words / 4 : channel_quads();
        [[unroll]] for (uint r = 0; r < STAGED_ROWS; r++) fetched[i * STAGED_ROWS + r] = inputs[start + rows[r] * stride + quad];
    }
    if (gl_LocalInvocationIndex >= 2 * STAGED_ROWS) return;
    uint row = visit_at(segment, first_visit + LANE / 2) & VISITED_ROW, at = (segment.first_row + row) * value_heads + head;
    if (replay) fetched_gate = recorded_floats[recorded_gate_at(row, LANE % 2)];
    else fetched_gate = LANE % 2 == 0 ? alpha[at] : beta[at];
}

vec4 convolve(uint item, uint visit, vec4 x) {
    if ((visit & RESTARTS) != 0) load_window(item);
    vec4 sum = vec4(0.0);
    [[unroll]] for (uint tap = 0; tap < 3; tap++) {
        sum = fma(taps[item][tap], earlier[item * 3 + tap], sum);
        vec4 next = tap < 2 ? earlier[item * 3 + min(tap + 1, 2)] : x;
        earlier[item * 3 + tap] = mix(next, earlier[item * 3 + tap], bvec4((visit & IS_LEAF) != 0));
    }
    return silu(fma(taps[item][3], x, sum));
}

bool records(uint index, uint visit) {
    return !replay && segment.record != NONE && index < segment.visits && (visit & IS_REPEAT) == 0;
}

void stage_vectors(uint first_visit) {
    uint visits[STAGED_ROWS];
    [[unroll]] for (uint r = 0; r < STAGED_ROWS; r++) visits[r] = visit_at(segment, first_visit + r);
    [[unroll]] for (uint i = 0; i < ROW_ITEMS; i++) {
        uint vector = vector_of(i);
        if (vector >= ROW_VECTORS) continue;
        vec4 mixed[STAGED_ROWS];
        [[unroll]] for (uint r = 0; r < STAGED_ROWS; r++) {
            vec4 x = fetched[i * STAGED_ROWS + r];
            mixed[r] = mix(convolve(i, visits[r], x), x, bvec4(replay));
            staged[r * ROW_STRIDE + vector] = mixed[r];
        }
        [[unroll]] for (uint r = 0; r < STAGED_ROWS; r++) {
            if (!records(first_visit + r, visits[r]) || !owns(vector)) continue;
            uint at = record_at(visits[r] & VISITED_ROW) + quad_of(vector);
            record[at] = fetched[i * STAGED_ROWS + r];
            record[at + channel_quads()] = mixed[r];
        }
    }
}

// `ln(1 + exp(x))`, without the device's `exp` and `log`. The logarithm is twice the series of `atanh`, up to 1/3.
float softplus(float x) {
    float small = exp_of_negative(vec4(-abs(x))).x, ratio = small / (2.0 + small), series = 0.0;
    const float TERMS[8] = float[](2.0 / 15.0, 2.0 / 13.0, 2.0 / 11.0, 2.0 / 9.0, 2.0 / 7.0, 0.4, 2.0 / 3.0, 2.0);
    [[unroll]] for (uint i = 0; i < 8; i++) series = fma(series, ratio * ratio, TERMS[i]);
    return fma(series, ratio, x > 0.0 ? x : 0.0);
}

void stage_factors(uint first_visit) {
    uint index = first_visit + LANE / 2, visit = visit_at(segment, index);
    uint of_key = LANE % 2, source = LANE / 2 * ROW_STRIDE + of_key * KEY_AT;
    vec4 squares = vec4(0.0);
    [[unroll]] for (uint i = 0; i < KEY_AT; i++) squares = fma(staged[source + i], staged[source + i], squares);
    float scale = inversesqrt((squares.x + squares.y) + (squares.z + squares.w) + 1e-6);
    if (of_key == 0) scale *= inversesqrt(float(HEAD_DIM));

    float gate = fetched_gate;
    if (!replay) {
        float dt = gate + dt_bias[head];
        gate = of_key == 0 ? exp_of_negative(vec4(decay[head] * softplus(dt))).x : sigmoid(gate);
    }
    factors[LANE] = vec2(scale, gate);
    if (records(index, visit) && first_column == 0) recorded_floats[recorded_gate_at(visit & VISITED_ROW, of_key)] = gate;
}

// Every invocation must call this.
void stage_inputs(uint first_visit) {
    stage_vectors(first_visit);
    barrier();
    if (gl_LocalInvocationIndex < 2 * STAGED_ROWS) stage_factors(first_visit);
    if (first_visit + STAGED_ROWS < segment.visits) fetch_inputs(first_visit + STAGED_ROWS);
    barrier();
}

// Only a replay can do this here: in any other pass, other workgroups are still reading the windows.
void replay_windows() {
    [[unroll]] for (uint i = 0; i < ROW_ITEMS; i++) {
        uint vector = vector_of(i);
        if (vector >= ROW_VECTORS || !owns(vector)) continue;
        move_window(segment, quad_of(vector), channel_quads(), record_at(0), record_words / 4);
    }
}
