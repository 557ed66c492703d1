#version 460
// The RMS norm of a row, or a plain copy. Several workgroups may share a row: each sums all of it, and writes a slice.
#include "include/common.glsl"

layout(local_size_x = 128) in;
layout(push_constant) uniform Parameters {
    GROUP_RANGE;
    bool quantize;
    uint width;
    uint slices;
    uint gather;
    bool normalise;
    float eps;
};

#include "include/activations.glsl"
#include "include/reduce.glsl"

layout(binding = 3) readonly buffer Inputs { vec4 inputs[]; };
layout(binding = 4) readonly buffer Weight { vec4 weight[]; };

const uint LANES = gl_WorkGroupSize.x;
// The loads of a lane that are in flight together.
const uint AHEAD = 5;

float sum_of_squares(uint source, uint quads) {
    float squares = 0.0;
    for (uint first = LANE; first < quads; first += AHEAD * LANES) {
        vec4 x[AHEAD];
        [[unroll]] for (uint i = 0; i < AHEAD; i++) x[i] = inputs[source + min(first + i * LANES, quads - 1)];
        [[unroll]] for (uint i = 0; i < AHEAD; i++) {
            squares = mix(squares, add_products(squares, x[i], x[i]), first + i * LANES < quads);
        }
    }
    return workgroup_sum(squares);
}

void main() {
    if (GROUP >= end_group) return;
    uint row = GROUP / slices, quads = width / 4, start = GROUP % slices * LANES;
    uint source = (gather == NONE ? row : table[gather + row]) * quads;
    // The weight comes from slow memory, so it is asked for first.
    vec4 factors = normalise ? weight[min(start + LANE, quads - 1)] : vec4(1.0);
    float scale = normalise ? inversesqrt(sum_of_squares(source, quads) / float(width) + eps) : 1.0;

    for (uint first = start; first < quads; first += slices * LANES) {
        uint quad = min(first + LANE, quads - 1);
        vec4 x = inputs[source + quad];
        if (normalise && first > start) factors = weight[quad];
        emit(first + LANE < quads, row, quad, quads, normalise ? x * scale * factors : x);
    }
}
