#version 460
// DFlash2's walk along one segment, with a lane per candidate.
#include "include/common.glsl"

layout(local_size_x = 64) in;
layout(push_constant) uniform Parameters {
    GROUP_RANGE;
    uint segments;
    uint candidates;
    uint rank;
};

#include "include/best.glsl"
#include "include/reduce.glsl"

layout(binding = 1) writeonly buffer Choices { uvec2 choices[]; };
layout(binding = 2) readonly buffer Ids { uint ids[]; };
layout(binding = 3) readonly buffer Values { float values[]; };
layout(binding = 4) readonly buffer Gate { float gate[]; };
layout(binding = 5) readonly buffer Anchors { float anchors[]; };
layout(binding = 6) readonly buffer Predecessors { float predecessors[]; };
layout(binding = 7) readonly buffer Successors { float successors[]; };

void main() {
    if (GROUP >= end_group) return;
    Segment segment = segment_at(segments + GROUP * SEGMENT_WORDS);
    bool real = LANE < candidates;
    uint previous = NONE;
    for (uint row = segment.first_row; row < segment.first_row + segment.rows; row++) {
        uint own = row * candidates + min(LANE, candidates - 1);
        precise float score = 0.0;
        for (uint i = 0; i < rank; i++) {
            float before;
            if (previous == NONE) before = anchors[GROUP * rank + i];
            else before = predecessors[previous * rank + i];
            score = fma(before * gate[row * rank + i], successors[own * rank + i], score);
        }
        score += values[own];
        uint choice = workgroup_best(real ? uvec2(key_of(score), LANE) : AFTER_ALL).y;
        float weight = exp(score - workgroup_max(score));
        float sum = workgroup_sum(real ? weight : 0.0);
        if (LANE == choice) choices[row] = uvec2(ids[own], floatBitsToUint(weight / sum));
        previous = row * candidates + choice;
    }
}
