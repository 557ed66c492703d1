#version 460
// Moves four channels of a segment's conv window past its rows.
#include "include/common.glsl"

layout(local_size_x = 64) in;
layout(push_constant) uniform Parameters {
    GROUP_RANGE;
    uint segments;
    bool replay;
    uint row_words;
    uint channels;
};

layout(binding = 1) buffer Windows { uvec4 windows[]; };
layout(binding = 2) readonly buffer Inputs { uvec4 inputs[]; };

void main() {
    uint quads = channels / 4, groups = (quads + 63) / 64, quad = GROUP % groups * 64 + LANE;
    if (GROUP >= end_group || quad >= quads) return;
    Segment segment = segment_at(segments + GROUP / groups * SEGMENT_WORDS);
    if (!replay && segment.record != NONE) return;
    uint first = replay ? segment.record : segment.first_row, window = segment.state * 3 * quads + quad;
    [[unroll]] for (uint tap = 0; tap < 3; tap++) {
        uint from = segment.rows + tap;
        uvec4 x = uvec4(0);
        if (from >= 3) x = inputs[(first + from - 3) * (row_words / 4) + quad];
        else if (segment.position > 0) x = windows[window + from * quads];
        windows[window + tap * quads] = x;
    }
}
