#version 460
// What has to wait for the whole recurrence: its gated norm, in place, and in further groups the move of the windows
// that it read. An invocation takes four elements.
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
    uint segments;
    uint channels;
};

#include "include/activations.glsl"

layout(binding = 3) readonly buffer Gate { vec4 gate[]; };
layout(binding = 4) readonly buffer Weight { vec4 weight[]; };
layout(binding = 5) buffer Windows { vec4 windows[]; };
layout(binding = 6) readonly buffer Inputs { vec4 inputs[]; };

#define WINDOW_SOURCE inputs
#include "include/window.glsl"

shared float squares[gl_WorkGroupSize.x];

void normalise() {
    uint quads = width / 4, head_quads = head_dim / 4, item = min(ITEM, rows * quads - 1);
    bool inside = ITEM < rows * quads;
    vec4 x = inside ? values[item] : vec4(0.0), sums = vec4(0.0);
    squares[LANE] = add_products(0.0, x, x);
    barrier();
    uint first = LANE - LANE % head_quads;
    for (uint i = first; i < first + head_quads; i += 4) {
        sums += vec4(squares[i], squares[i + 1], squares[i + 2], squares[i + 3]);
    }
    // A head's size is a power of two, so this is its exact inverse, on any device.
    float inverse = uintBitsToFloat(127 - findMSB(head_dim) << 23);
    float scale = inversesqrt(((sums.x + sums.y) + (sums.z + sums.w)) * inverse + eps);
    emit(inside, item / quads, item % quads, quads, x * scale * weight[LANE % head_quads] * silu(gate[item]));
}

void move_windows(uint group) {
    uint quads = channels / 4, groups = (quads + gl_WorkGroupSize.x - 1) / gl_WorkGroupSize.x;
    uint quad = group % groups * gl_WorkGroupSize.x + LANE;
    Segment segment = segment_at(segments + group / groups * SEGMENT_WORDS);
    if (quad < quads && segment.record == NONE) move_window(segment, quad, quads, segment.first_row * quads, quads);
}

void main() {
    if (GROUP >= end_group) return;
    uint norm_groups = (rows * width / 4 + gl_WorkGroupSize.x - 1) / gl_WorkGroupSize.x;
    if (GROUP < norm_groups) normalise();
    else move_windows(GROUP - norm_groups);
}
