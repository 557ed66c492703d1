#version 460
// From a drafter's logits to those of the target's vocabulary, one logit per invocation.
#include "include/common.glsl"

layout(local_size_x = 64) in;
layout(push_constant) uniform Parameters {
    GROUP_RANGE;
    uint rows;
    uint count;
    uint width;
    uint vocabulary;
    bool has_bias;
    bool has_places;
    float forbidden;
};

layout(binding = 1) writeonly buffer Logits { float logits[]; };
layout(binding = 2) readonly buffer Base { float base[]; };
layout(binding = 3) readonly buffer Bias { float bias[]; };
layout(binding = 4) readonly buffer Places { uint places[]; };

void main() {
    if (GROUP >= end_group || ITEM >= count) return;
    uint row = ITEM / vocabulary, place = ITEM % vocabulary;
    if (has_places) place = places[place];
    float logit = forbidden;
    if (place < width) {
        logit = base[table[rows + row] * width + place];
        if (has_bias) logit += bias[row * width + place];
    }
    logits[ITEM] = logit;
}
