#version 460
// The best tokens of one slice of one query's row.
#include "include/common.glsl"
#include "include/rank.glsl"

layout(binding = 2) writeonly buffer Partials { uvec2 partials[]; };

shared uint keys[SLICE];

uint hash(uint x) {
    x = (x ^ x >> 16) * 0x85ebca6bu;
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return x ^ x >> 16;
}

float gumbel(uint key, uint token) {
    float u = (float(int(hash(hash(token ^ key) + key) >> 9)) + 0.5) / 8388608.0;
    return -log(-log_1p(u - 1.0));
}

void main() {
    if (GROUP >= end_group) return;
    uint query = queries + (first_query + GROUP / slices) * 4;
    uint first = GROUP % slices * SLICE, count = min(SLICE, vocabulary - first);
    uint source = table[query] * vocabulary + first;
    float scale = uintBitsToFloat(table[query + 1]);

    float top = LOWEST, faults = 0.0;
    uvec2 own = AFTER_ALL;
    for (uint i = LANE; i < count; i += gl_WorkGroupSize.x) {
        float logit = logits[source + i], noise = 0.0;
        if (table[query + 2] != 0) noise = gumbel(table[query + 3], first + i);
        if ((floatBitsToUint(logit) & 0x7f800000u) == 0x7f800000u) faults = 1.0;
        top = max(top, logit * scale);
        uint key = key_of(fma(logit, scale, noise));
        keys[i] = key;
        own = consider(own, uvec2(key, first + i), BEFORE_ALL);
    }
    top = workgroup_max(top);
    precise float sum = 0.0;
    for (uint i = LANE; i < count; i += gl_WorkGroupSize.x) sum += exp(logits[source + i] * scale - top);
    sum = workgroup_sum(sum);
    if (workgroup_max(faults) > 0.0) sum = NOT_FINITE;
    if (LANE == 0) partials[GROUP * (keep + 1)] = floatBitsToUint(vec2(top, sum));

    for (uint place = 1; place <= keep; place++) {
        uvec2 taken = workgroup_best(own);
        if (LANE == 0) partials[GROUP * (keep + 1) + place] = taken;
        if (own == taken && place < keep) {
            own = AFTER_ALL;
            for (uint i = LANE; i < count; i += gl_WorkGroupSize.x) {
                own = consider(own, uvec2(keys[i], first + i), taken);
            }
        }
    }
}
