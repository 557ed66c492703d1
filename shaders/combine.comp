#version 460
// Adds up the routed experts' and the shared expert's outputs.
#include "include/common.glsl"

layout(local_size_x = 64) in;
layout(push_constant) uniform Parameters {
    GROUP_RANGE;
    uint rows;
    uint width;
    uint chosen;
    uint has_shared;
    bool accumulate;
};

#include "include/routing.glsl"

layout(binding = 1) buffer Outputs { float outputs[]; };
layout(binding = 2) readonly buffer Routing { float routing[]; };
layout(binding = 3) readonly buffer Routed { float routed[]; };
layout(binding = 4) readonly buffer SharedExpert { float shared_expert[]; };
layout(binding = 5) readonly buffer SharedGate { float shared_gate[]; };

void main() {
    if (GROUP >= end_group || ITEM >= rows * width) return;
    uint row = ITEM / width;
    precise float sum = 0.0;
    for (uint choice = row * chosen; choice < (row + 1) * chosen; choice++) {
        sum = fma(routing[weights_at(rows * chosen) + choice], routed[choice * width + ITEM % width], sum);
    }
    if (has_shared != 0) sum = fma(sigmoid(shared_gate[row]), shared_expert[ITEM], sum);
    outputs[ITEM] = accumulate ? outputs[ITEM] + sum : sum;
}
