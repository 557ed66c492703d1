#version 460
// The layer norm of a row. A workgroup has one row.
#include "include/common.glsl"

layout(local_size_x = 128) in;
layout(push_constant) uniform Parameters {
    GROUP_RANGE;
    bool quantize;
    uint width;
    uint counted;
    float eps;
};

#include "include/activations.glsl"
#include "include/reduce.glsl"

layout(binding = 3) readonly buffer Inputs { vec4 inputs[]; };
layout(binding = 4) readonly buffer Weight { vec4 weight[]; };
layout(binding = 5) readonly buffer Bias { vec4 bias[]; };

const uint LANES = gl_WorkGroupSize.x;

// Four elements of the row less `mean`, and zeros for those that are not counted. All are measured from the first
// element, so that the mean keeps its digits even where it is far larger than the deviation.
vec4 centred(uint quad, float mean) {
    bvec4 is_counted = lessThan(4 * quad + uvec4(0, 1, 2, 3), uvec4(counted));
    uint start = GROUP * (width / 4);
    return mix(vec4(0.0), inputs[start + quad] - inputs[start].x - mean, is_counted);
}

void main() {
    if (GROUP >= end_group) return;
    uint quads = width / 4;
    float sum = 0.0, squares = 0.0;
    for (uint quad = LANE; quad < quads; quad += LANES) sum = add_products(sum, centred(quad, 0.0), vec4(1.0));
    float mean = workgroup_sum(sum) / float(counted);
    for (uint quad = LANE; quad < quads; quad += LANES) {
        vec4 x = centred(quad, mean);
        squares = add_products(squares, x, x);
    }
    float scale = inversesqrt(workgroup_sum(squares) / float(counted) + eps);

    for (uint first = 0; first < quads; first += LANES) {
        uint quad = min(first + LANE, quads - 1);
        emit(first + LANE < quads, GROUP, quad, quads, fma(centred(quad, mean) * scale, weight[quad], bias[quad]));
    }
}
