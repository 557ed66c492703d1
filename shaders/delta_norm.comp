#version 460
// The delta net's gated norm, in place, four elements per invocation.
#include "include/common.glsl"

layout(local_size_x = 128) in;
layout(push_constant) uniform Parameters {
    GROUP_RANGE;
    bool quantize;
    uint rows;
    uint width;
    // A power of two, so that no head is cut between workgroups.
    uint head_dim;
    float eps;
};

#include "include/activations.glsl"

layout(binding = 3) readonly buffer Gate { vec4 gate[]; };
layout(binding = 4) readonly buffer Weight { vec4 weight[]; };

shared float squares[gl_WorkGroupSize.x];

void main() {
    if (GROUP >= end_group) return;
    uint quads = width / 4, head_quads = head_dim / 4, own = LANE % head_quads, item = min(ITEM, rows * quads - 1);
    bool inside = ITEM < rows * quads;
    vec4 x = inside ? values[item] : vec4(0.0), factors = weight[own], gates = silu(gate[item]);
    squares[LANE] = add_products(0.0, x, x);
    barrier();

    vec4 sums = vec4(0.0);
    for (uint i = LANE - own; i < LANE - own + head_quads; i += 4) {
        sums += vec4(squares[i], squares[i + 1], squares[i + 2], squares[i + 3]);
    }
    float scale = inversesqrt(((sums.x + sums.y) + (sums.z + sums.w)) / float(head_dim) + eps);
    emit(inside, item / quads, item % quads, quads, x * scale * factors * gates);
}
