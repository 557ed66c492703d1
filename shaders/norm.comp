#version 460
// The RMS norm of one row per workgroup, or a plain copy.
#include "include/common.glsl"

layout(local_size_x = 128) in;
layout(push_constant) uniform Parameters {
    GROUP_RANGE;
    bool quantize;
    uint width;
    uint gather;
    bool normalise;
    float eps;
};

#include "include/activations.glsl"
#include "include/reduce.glsl"

layout(binding = 3) readonly buffer Inputs { vec4 inputs[]; };
layout(binding = 4) readonly buffer Weight { vec4 weight[]; };

void main() {
    if (GROUP >= end_group) return;
    uint source = (gather == NONE ? GROUP : table[gather + GROUP]) * (width / 4);
    float squares = 0.0;
    for (uint i = LANE; i < width / 4; i += gl_WorkGroupSize.x) {
        squares = add_products(squares, inputs[source + i], inputs[source + i]);
    }
    float scale = inversesqrt(workgroup_sum(squares) / float(width) + eps);

    for (uint block = LANE; block < width / 32; block += gl_WorkGroupSize.x) {
        vec4 x[8];
        [[unroll]] for (uint i = 0; i < 8; i++) x[i] = inputs[source + block * 8 + i];
        if (normalise) {
            [[unroll]] for (uint i = 0; i < 8; i++) x[i] = x[i] * scale * weight[block * 8 + i];
        }
        emit(GROUP * (width / 32) + block, x);
    }
}
