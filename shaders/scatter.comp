#version 460
// Copies rows to the places that the table names.
#include "include/common.glsl"

layout(local_size_x = 64) in;
layout(push_constant) uniform Parameters {
    GROUP_RANGE;
    uint rows;
    uint width;
    uint targets;
    uint stride;
    uint offset;
};

layout(binding = 1) writeonly buffer Outputs { uint outputs[]; };
layout(binding = 2) readonly buffer Inputs { uint inputs[]; };

void main() {
    if (GROUP >= end_group || ITEM >= rows * width) return;
    uint target = table[targets + ITEM / width];
    if (target != NONE) outputs[target * stride + offset + ITEM % width] = inputs[ITEM];
}
