#version 460
// The logits of listed tokens, one per invocation.
#include "include/common.glsl"

layout(local_size_x = 64) in;
layout(push_constant) uniform Parameters {
    GROUP_RANGE;
    uint first;
    uint count;
    uint first_row;
    uint rows;
    uint width;
    uint vocabulary;
};

layout(binding = 1) writeonly buffer Logits { float logits[]; };
layout(binding = 2) readonly buffer Head { vec4 head[]; };
layout(binding = 3) readonly buffer Ids { uint ids[]; };
layout(binding = 4) readonly buffer Hidden { vec4 hidden[]; };

void main() {
    if (GROUP >= end_group || ITEM >= rows * count) return;
    uint row = first_row + ITEM % rows, entry = first + ITEM / rows, quads = width / 4;
    precise vec4 sums = vec4(0.0);
    for (uint i = 0; i < quads; i++) sums = fma(head[entry * quads + i], hidden[row * quads + i], sums);
    if (ids[entry] < vocabulary) logits[row * vocabulary + ids[entry]] = (sums.x + sums.y) + (sums.z + sums.w);
}
