#version 460
// Chooses one row's experts and their weights.
#include "include/common.glsl"

layout(local_size_x = 64) in;
layout(push_constant) uniform Parameters {
    GROUP_RANGE;
    uint choices;
    uint experts;
    uint chosen;
};

#include "include/best.glsl"
#include "include/routing.glsl"

layout(binding = 1) writeonly buffer Routing { uint routing[]; };
layout(binding = 2) readonly buffer Logits { float logits[]; };

void main() {
    if (GROUP >= end_group) return;
    uint row = GROUP * experts, own = 0;
    uvec2 taken = BEFORE_ALL;
    float top = 0.0, sum = 0.0;
    for (uint choice = 0; choice < chosen; choice++) {
        uvec2 best = AFTER_ALL;
        for (uint id = LANE; id < experts; id += gl_WorkGroupSize.x) {
            best = consider(best, uvec2(key_of(logits[row + id]), id), taken);
        }
        taken = workgroup_best(best);
        if (choice == 0) top = logits[row + taken.y];
        if (choice == LANE) own = taken.y;
        sum += exp(logits[row + taken.y] - top);
    }
    if (LANE >= chosen) return;
    routing[GROUP * chosen + LANE] = own;
    routing[weights_at(choices) + GROUP * chosen + LANE] = floatBitsToUint(exp(logits[row + own] - top) / sum);
}
