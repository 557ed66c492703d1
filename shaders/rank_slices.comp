#version 460
// The best tokens of one slice of one query's row.
#include "include/common.glsl"
#include "include/rank.glsl"

layout(binding = 2) writeonly buffer Partials { uvec2 partials[]; };

// The logits, and later their keys. A lane touches only its own.
shared uint keys[SLICE];
// The loads of a lane that are in flight together.
const uint LANES = gl_WorkGroupSize.x, AHEAD = 16;

uint hash(uint x) {
    x = (x ^ x >> 16) * 0x85ebca6bu;
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return x ^ x >> 16;
}

// `ln(1 + x)`. Near 1, a device's `log` has only an absolute error bound.
float log_1p(float x) {
    if (abs(x) > 0.125) return log(1.0 + x);
    float series = 0.0;
    [[unroll]] for (int n = 8; n > 0; n--) series = fma(series, -x, 1.0 / float(n));
    return series * x;
}

float gumbel(uint key, uint token) {
    float u = (float(int(hash(hash(token ^ key) + key) >> 9)) + 0.5) / 8388608.0;
    return -log(-log_1p(u - 1.0));
}

// Returns the lane's largest scaled logit.
float fetch_logits(uint source, uint count, float scale) {
    float top = LOWEST;
    for (uint first = LANE; first < count; first += AHEAD * LANES) {
        float fetched[AHEAD];
        [[unroll]] for (uint i = 0; i < AHEAD; i++) fetched[i] = logits[source + min(first + i * LANES, count - 1)];
        [[unroll]] for (uint i = 0; i < AHEAD; i++) {
            keys[first + i * LANES] = floatBitsToUint(fetched[i]);
            top = max(top, fetched[i] * scale);
        }
    }
    return top;
}

void main() {
    if (GROUP >= end_group) return;
    uint query = queries + (first_query + GROUP / slices) * 4;
    uint first = GROUP % slices * SLICE, count = min(SLICE, vocabulary - first), noise_key = table[query + 3];
    bool noisy = table[query + 2] != 0;
    float scale = uintBitsToFloat(table[query + 1]);
    float top = workgroup_max(fetch_logits(table[query] * vocabulary + first, count, scale));

    float sum = 0.0, faults = 0.0;
    uvec2 own = AFTER_ALL;
    for (uint i = LANE; i < count; i += LANES) {
        float logit = uintBitsToFloat(keys[i]);
        if ((keys[i] & 0x7f800000u) == 0x7f800000u) faults = 1.0;
        sum += exp(logit * scale - top);
        keys[i] = key_of(fma(logit, scale, noisy ? gumbel(noise_key, first + i) : 0.0));
        own = consider(own, uvec2(keys[i], first + i), BEFORE_ALL);
    }
    sum = workgroup_sum(sum);
    if (workgroup_max(faults) > 0.0) sum = NOT_FINITE;
    if (LANE == 0) partials[GROUP * (keep + 1)] = floatBitsToUint(vec2(top, sum));

    for (uint place = 1; place <= keep; place++) {
        uvec2 taken = workgroup_best(own);
        if (LANE == 0) partials[GROUP * (keep + 1) + place] = taken;
        if (own == taken && place < keep) {
            own = AFTER_ALL;
            for (uint i = LANE; i < count; i += LANES) own = consider(own, uvec2(keys[i], first + i), taken);
        }
    }
}
