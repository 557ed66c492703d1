#version 460
// `silu(gate) * up`, four elements per invocation.
#include "include/common.glsl"

layout(local_size_x = 128) in;
layout(push_constant) uniform Parameters {
    GROUP_RANGE;
    bool quantize;
    uint rows;
    uint width;
};

#include "include/activations.glsl"

layout(binding = 3) readonly buffer Gate { vec4 gate[]; };
layout(binding = 4) readonly buffer Up { vec4 up[]; };

void main() {
    if (GROUP >= end_group) return;
    uint quads = width / 4, item = min(ITEM, rows * quads - 1);
    emit(ITEM < rows * quads, item / quads, item % quads, quads, silu(gate[item]) * up[item]);
}
