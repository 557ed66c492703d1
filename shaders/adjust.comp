#version 460
// Penalties and bias, one logit per invocation.
#include "include/common.glsl"

layout(local_size_x = 64) in;
layout(push_constant) uniform Parameters {
    GROUP_RANGE;
    uint entries;
    uint count;
};

layout(binding = 1) buffer Logits { float logits[]; };

void main() {
    if (GROUP >= end_group || ITEM >= count) return;
    uint at = entries + ITEM * 4;
    float logit = logits[table[at]];
    logits[table[at]] = fma(logit, uintBitsToFloat(table[at + (logit > 0.0 ? 1 : 2)]), uintBitsToFloat(table[at + 3]));
}
