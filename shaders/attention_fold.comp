#version 460
// Folds a wave's chunks for one head of one row, left to right. After the last chunk: the gate, and the output.
#include "include/common.glsl"

layout(local_size_x = 64) in;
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
    bool gated;
    bool quantize;
};

#include "include/activations.glsl"
#include "include/jobs.glsl"

layout(binding = 3) buffer Partials { vec4 partials[]; };
layout(binding = 4) readonly buffer Queries { vec4 queries[]; };

// The chunks whose loads are in flight together.
const uint AHEAD = 8;

void main() {
    if (GROUP >= end_group) return;
    uint head = GROUP % heads, row = GROUP / heads % block_rows, index = first_block + GROUP / heads / block_rows;
    Block block = block_at(index);
    if (row >= block.rows) return;
    uint quads = head_dim / 4, quad = min(LANE, quads - 1), block_end = block_at(index + 1).first_job;

    precise vec4 result = vec4(0.0);
    precise float top = LOWEST, sum = 0.0;
    if (block.first_job < first_job) {
        uint at = partial_at(1 - carry_slot, row, head);
        result = partials[at + quad];
        top = partials[at + quads].x;
        sum = partials[at + quads].y;
    }
    uint end = min(block_end, end_job);
    for (uint job = max(block.first_job, first_job); job < end; job += AHEAD) {
        vec4 parts[AHEAD];
        vec2 totals[AHEAD];
        [[unroll]] for (uint i = 0; i < AHEAD; i++) {
            uint at = partial_at(CARRY_SLOTS + min(job + i, end - 1) - first_job, row, head);
            parts[i] = partials[at + quad];
            totals[i] = partials[at + quads].xy;
        }
        [[unroll]] for (uint i = 0; i < AHEAD; i++) {
            // Another row of the block may see a chunk of which this one sees nothing.
            if (job + i >= end || totals[i].y == 0.0) continue;
            vec4 both = vec4(top, totals[i].x, top, top);
            top = max(top, totals[i].x);
            vec2 factors = exp_of_negative(both - top).xy;
            result = fma(parts[i], factors.yyyy, result * factors.x);
            sum = fma(totals[i].y, factors.y, sum * factors.x);
        }
    }
    if (block_end > end_job) {
        uint at = partial_at(carry_slot, row, head);
        if (LANE < quads) partials[at + LANE] = result;
        if (LANE == 0) partials[at + quads] = vec4(top, sum, 0.0, 0.0);
        return;
    }

    uint place = (block.first_row + row) * heads + head;
    result /= sum;
    if (gated) result *= sigmoid(queries[(place * 2 + 1) * quads + quad]);
    emit(LANE < quads, block.first_row + row, head * quads + quad, heads * quads, result);
}
