#version 460
// The delta net's gated norm, in place, one block per invocation.
#include "include/common.glsl"

layout(local_size_x = 64) in;
layout(push_constant) uniform Parameters {
    GROUP_RANGE;
    bool quantize;
    uint blocks;
    uint head_dim;
    float eps;
};

#include "include/activations.glsl"

layout(binding = 3) readonly buffer Gate { vec4 gate[]; };
layout(binding = 4) readonly buffer Weight { vec4 weight[]; };

shared float squares[64];

void main() {
    if (GROUP >= end_group) return;
    vec4 x[8];
    precise float sum = 0.0;
    if (ITEM < blocks) {
        [[unroll]] for (uint i = 0; i < 8; i++) {
            x[i] = values[ITEM * 8 + i];
            sum = add_products(sum, x[i], x[i]);
        }
    }
    squares[LANE] = sum;
    barrier();
    if (ITEM >= blocks) return;

    uint head_blocks = head_dim / 32, own = LANE % head_blocks;
    sum = 0.0;
    for (uint i = 0; i < head_blocks; i++) sum += squares[LANE - own + i];
    float scale = inversesqrt(sum / float(head_dim) + eps);
    [[unroll]] for (uint i = 0; i < 8; i++) x[i] = x[i] * scale * weight[own * 8 + i] * silu(gate[ITEM * 8 + i]);
    emit(ITEM, x);
}
