#version 460
// Folds a wave's chunks for one head of one row, left to right. After the last chunk: the sink, the gate,
// and the output.
#include "include/common.glsl"
#include "include/head_lanes.glsl"

layout(push_constant) uniform Parameters {
    GROUP_RANGE;
    uint head_dim;
    uint heads;
    uint blocks;
    uint block_rows;
    uint first_block;
    uint first_job;
    uint end_job;
    uint carry_slot;
    bool has_sinks;
    bool gated;
    bool quantize;
};

#include "include/activations.glsl"
#include "include/jobs.glsl"

layout(binding = 3) buffer Partials { vec4 partials[]; };
layout(binding = 4) readonly buffer Queries { vec4 queries[]; };
layout(binding = 5) readonly buffer Sinks { float sinks[]; };

// The slots whose loads are in flight together.
const uint AHEAD = 8;

// A softmax over some keys, not yet divided by its sum.
struct Partial {
    // A lane's four elements of the output.
    vec4 values;
    float top;
    float sum;
};

const Partial NO_KEYS = Partial(vec4(0.0), LOWEST, 0.0);

// Another row of a block may see a chunk of which this one sees nothing. That chunk must leave no trace.
Partial fold(Partial left, Partial right) {
    if (right.sum == 0.0) return left;
    if (left.sum == 0.0) return right;
    float top = max(left.top, right.top);
    vec2 factors = exp_of_negative(vec4(left.top, right.top, top, top) - top).xy;
    vec4 values = fma(right.values, factors.yyyy, left.values * factors.x);
    return Partial(values, top, fma(right.sum, factors.y, left.sum * factors.x));
}

Partial load(uint slot, uint row, uint head) {
    uint at = partial_at(slot, row, head), quads = head_dim / 4;
    return Partial(partials[at + min(LANE, quads - 1)], partials[at + quads].x, partials[at + quads].y);
}

void main() {
    if (GROUP >= end_group) return;
    uint head = GROUP % heads, row = GROUP / heads % block_rows, index = first_block + GROUP / heads / block_rows;
    Block block = block_at(index);
    if (row >= block.rows) return;
    uint quads = head_dim / 4, quad = min(LANE, quads - 1), block_end = block_at(index + 1).first_job;

    Partial folded = block.first_job < first_job ? load(1 - carry_slot, row, head) : NO_KEYS;
    uvec2 own = clamp(uvec2(block.first_job, block_end), first_job, end_job) - first_job + CARRY_SLOTS;
    for (uint first = own.x; first < own.y; first += AHEAD) {
        Partial slots[AHEAD];
        [[unroll]] for (uint i = 0; i < AHEAD; i++) slots[i] = load(min(first + i, own.y - 1), row, head);
        [[unroll]] for (uint i = 0; i < AHEAD; i++) {
            if (first + i < own.y) folded = fold(folded, slots[i]);
        }
    }
    if (block_end > end_job) {
        uint at = partial_at(carry_slot, row, head);
        if (LANE < quads) partials[at + LANE] = folded.values;
        if (LANE == 0) partials[at + quads] = vec4(folded.top, folded.sum, 0.0, 0.0);
        return;
    }

    uint place = (block.first_row + row) * heads + head;
    if (has_sinks) folded = fold(folded, Partial(vec4(0.0), sinks[head], 1.0));
    vec4 result = folded.values / folded.sum;
    if (gated) result *= sigmoid(queries[(place * 2 + 1) * quads + quad]);
    emit(LANE < quads, block.first_row + row, head * quads + quad, heads * quads, result);
}
