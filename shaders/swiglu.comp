#version 460
// `silu(gate) * up`, one block per invocation.
#include "include/common.glsl"

layout(local_size_x = 64) in;
layout(push_constant) uniform Parameters {
    GROUP_RANGE;
    bool quantize;
    uint blocks;
};

#include "include/activations.glsl"

layout(binding = 3) readonly buffer Gate { vec4 gate[]; };
layout(binding = 4) readonly buffer Up { vec4 up[]; };

void main() {
    if (GROUP >= end_group || ITEM >= blocks) return;
    vec4 x[8];
    [[unroll]] for (uint i = 0; i < 8; i++) x[i] = silu(gate[ITEM * 8 + i]) * up[ITEM * 8 + i];
    emit(ITEM, x);
}
