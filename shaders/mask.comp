#version 460
// Takes forbidden tokens out of the running, one logit per invocation.
#include "include/common.glsl"

layout(local_size_x = 64) in;
layout(push_constant) uniform Parameters {
    GROUP_RANGE;
    uint masks;
    uint count;
    uint vocabulary;
    float forbidden;
};

layout(binding = 1) buffer Logits { uint logits[]; };

void main() {
    if (GROUP >= end_group || ITEM >= count) return;
    uint token = ITEM % vocabulary, mask = masks + ITEM / vocabulary * (1 + (vocabulary + 31) / 32);
    if ((table[mask + 1 + token / 32] >> token % 32 & 1) != 0) return;
    uint at = table[mask] * vocabulary + token;
    if ((logits[at] & 0x7f800000u) != 0x7f800000u) logits[at] = floatBitsToUint(forbidden);
}
