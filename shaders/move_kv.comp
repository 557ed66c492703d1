#version 460
// Moves one head's keys and values along one segment's path to their positions. A row may move to where an earlier
// one was, so the rows go in order, and an invocation takes the same four elements of each.
#include "include/common.glsl"
#include "include/head_lanes.glsl"

layout(push_constant) uniform Parameters {
    GROUP_RANGE;
    uint head_dim;
    uint segments;
    // The heads in the bound buffers.
    uint head_count;
    uint part_words;
};

#include "include/page.glsl"

layout(binding = 1) buffer KeyCache { uint key_cache[]; };
layout(binding = 2) buffer ValueCache { uint value_cache[]; };

void main() {
    if (GROUP >= end_group || LANE >= head_dim / 4) return;
    Segment segment = segment_at(segments + GROUP / head_count * SEGMENT_WORDS);
    for (uint depth = 0; depth < segment.rows; depth++) {
        uvec2 places = segment.position + uvec2(visit_at(segment, depth) & VISITED_ROW, depth), slots = places % PAGE;
        if (places.x == places.y) continue;
        uint from = GROUP % head_count * part_words + table[segment.pages + places.x / PAGE] * page_words();
        uint to = GROUP % head_count * part_words + table[segment.pages + places.y / PAGE] * page_words();
        [[unroll]] for (uint i = 0; i < QUAD_WORDS; i++) {
            key_cache[to + key_word(slots.y, LANE) + i] = key_cache[from + key_word(slots.x, LANE) + i];
            value_cache[to + value_word(slots.y, LANE) + i] = value_cache[from + value_word(slots.x, LANE) + i];
        }
        if (!Q8_0 || LANE % 8 != 0) continue;
        from += scale_word(slots.x, LANE);
        to += scale_word(slots.y, LANE);
        ivec2 shifts = ivec2(slots % 2 * 16);
        key_cache[to] = bitfieldInsert(key_cache[to], key_cache[from] >> shifts.x, shifts.y, 16);
        value_cache[to] = bitfieldInsert(value_cache[to], value_cache[from] >> shifts.x, shifts.y, 16);
    }
}
