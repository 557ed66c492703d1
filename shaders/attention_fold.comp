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
    // A job has one slot, or one for each of its pages.
    uint job_slots;
    bool has_sinks;
    bool gated;
    bool quantize;
};

#include "include/activations.glsl"
#include "include/jobs.glsl"
#include "include/partials.glsl"

layout(binding = 3) buffer Partials { vec4 partials[]; };
layout(binding = 4) readonly buffer Queries { vec4 queries[]; };
layout(binding = 5) readonly buffer Sinks { float sinks[]; };

// The slots whose loads are in flight together.
const uint AHEAD = 2 * CHUNK_PAGES;

Partial join_pages(Partial slots[AHEAD], uint first) {
    vec4 tops, sums;
    [[unroll]] for (uint page = 0; page < CHUNK_PAGES; page++) {
        tops[page] = slots[first + page].top;
        sums[page] = slots[first + page].sum;
    }
    Partial chunk = NO_KEYS;
    vec4 factors = page_factors(tops, chunk.top);
    chunk.sum = chunk_sum(sums, factors);
    [[unroll]] for (uint page = 0; page < CHUNK_PAGES; page++) {
        chunk.values = add_page(page, chunk.values, slots[first + page].values, factors[page]);
    }
    return chunk;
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
    uvec2 own = (clamp(uvec2(block.first_job, block_end), first_job, end_job) - first_job) * job_slots + CARRY_SLOTS;
    for (uint first = own.x; first < own.y; first += AHEAD) {
        Partial slots[AHEAD];
        [[unroll]] for (uint i = 0; i < AHEAD; i++) slots[i] = load(min(first + i, own.y - 1), row, head);
        if (job_slots == 1) {
            [[unroll]] for (uint i = 0; i < AHEAD; i++) {
                if (first + i < own.y) folded = fold(folded, slots[i]);
            }
        } else {
            [[unroll]] for (uint i = 0; i < AHEAD; i += CHUNK_PAGES) {
                if (first + i < own.y) folded = fold(folded, join_pages(slots, i));
            }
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
