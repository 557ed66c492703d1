#version 460
// What has to wait for the whole recurrence: its gated norm, in place, unless it has done that itself, and in further
// groups the move of the windows that it read. An invocation takes four elements.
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
#include "include/gated_norm.glsl"

layout(binding = 5) buffer Windows { vec4 windows[]; };
layout(binding = 6) readonly buffer Inputs { vec4 inputs[]; };

#define WINDOW_SOURCE inputs
#include "include/window.glsl"

void normalise() {
    uint quads = width / 4, head_quads = head_dim / 4, item = min(ITEM, rows * quads - 1);
    bool inside = ITEM < rows * quads;
    vec4 x = gated_norm(inside ? values[item] : vec4(0.0), weight[LANE % head_quads], gate[item], head_quads);
    emit(inside, item / quads, item % quads, quads, x);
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
