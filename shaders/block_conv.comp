#version 460
// DFlash2's convolution along a segment's rows, four elements per invocation.
#include "include/common.glsl"

layout(local_size_x = 128) in;
layout(push_constant) uniform Parameters {
    GROUP_RANGE;
    bool quantize;
    uint row_map;
    uint rows;
    uint width;
    uint side;
    uint taps;
    uint group_size;
    bool accumulate;
};

#include "include/activations.glsl"

layout(binding = 3) readonly buffer Inputs { vec4 inputs[]; };
layout(binding = 4) readonly buffer Base { vec4 base[]; };
layout(binding = 5) readonly buffer Delta { float delta[]; };

void main() {
    if (GROUP >= end_group) return;
    uint quads = width / 4, item = min(ITEM, rows * quads - 1), row = item / quads, quad = item % quads;
    uint reach = min(taps, row - segment_of_row(row_map, row).first_row + 1);
    bool inside = ITEM < rows * quads;

    vec4 y = vec4(0.0);
    for (uint tap = 0; tap < reach; tap++) {
        uint kernel = side * taps + tap;
        uvec4 at = (row * 2 * taps + kernel) * (width / group_size) + (quad * 4 + uvec4(0, 1, 2, 3)) / group_size;
        vec4 change = vec4(delta[at.x], delta[at.y], delta[at.z], delta[at.w]);
        y = fma(base[kernel * quads + quad] + change, inputs[item - tap * quads], y);
    }
    if (accumulate && inside) y += values[item];
    emit(inside, row, quad, quads, y);
}
