#version 460
// DFlash2's convolution along a segment's rows, one block per invocation.
#include "include/common.glsl"

layout(local_size_x = 64) in;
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
    uint blocks = width / 32;
    if (GROUP >= end_group || ITEM >= rows * blocks) return;
    uint row = ITEM / blocks, block = ITEM % blocks;
    uint reach = min(taps, row - segment_of_row(row_map, row).first_row + 1);

    vec4 y[8];
    [[unroll]] for (uint i = 0; i < 8; i++) y[i] = vec4(0.0);
    for (uint tap = 0; tap < reach; tap++) {
        uint kernel = side * taps + tap, deltas = (row * 2 * taps + kernel) * (width / group_size);
        [[unroll]] for (uint i = 0; i < 8; i++) {
            uvec4 at = deltas + (block * 32 + i * 4 + uvec4(0, 1, 2, 3)) / group_size;
            vec4 change = vec4(delta[at.x], delta[at.y], delta[at.z], delta[at.w]);
            y[i] = fma(base[(kernel * blocks + block) * 8 + i] + change, inputs[(ITEM - tap * blocks) * 8 + i], y[i]);
        }
    }
    if (accumulate) {
        [[unroll]] for (uint i = 0; i < 8; i++) y[i] += values[ITEM * 8 + i];
    }
    emit(ITEM, y);
}
