#version 460
// Transforms and scales one head of one row's query.
#include "include/common.glsl"
#include "include/head_lanes.glsl"

layout(push_constant) uniform Parameters {
    GROUP_RANGE;
    uint head_dim;
    bool normalise;
    float eps;
    uint pairs;
    bool adjacent_pairs;
    uint heads;
    bool gated;
    float scale;
};

#include "include/head.glsl"

layout(binding = 3) readonly buffer Queries { vec4 queries[]; };
layout(binding = 4) writeonly buffer Transformed { vec4 transformed[]; };

void main() {
    if (GROUP >= end_group) return;
    uint quads = head_dim / 4;
    vec4 query = vec4(0.0);
    if (LANE < quads) query = queries[GROUP * quads * (gated ? 2 : 1) + LANE];
    query = transform_head(query, GROUP / heads);
    if (LANE < quads) transformed[GROUP * quads + LANE] = query * scale;
}
