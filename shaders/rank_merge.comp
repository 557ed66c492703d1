#version 460
// Merges the slices of one query.
#include "include/common.glsl"
#include "include/rank.glsl"

layout(binding = 2) readonly buffer Partials { uvec2 partials[]; };
layout(binding = 3) writeonly buffer Ids { uint ids[]; };
layout(binding = 4) writeonly buffer Values { float values[]; };
layout(binding = 5) writeonly buffer LogSums { uint log_sums[]; };

// Each slice's next place. Only the lane that owns a slice touches it.
shared uint places[MAX_SLICES];

uvec2 partial(uint slice, uint place) {
    return partials[(GROUP * slices + slice) * (keep + 1) + place];
}

void main() {
    if (GROUP >= end_group) return;
    uint query = first_query + GROUP;
    float top = LOWEST, faults = 0.0;
    for (uint slice = LANE; slice < slices; slice += gl_WorkGroupSize.x) {
        places[slice] = 1;
        vec2 exponentials = uintBitsToFloat(partial(slice, 0));
        top = max(top, exponentials.x);
        if (exponentials.y == NOT_FINITE) faults = 1.0;
    }
    top = workgroup_max(top);
    precise float sum = 0.0;
    for (uint slice = LANE; slice < slices; slice += gl_WorkGroupSize.x) {
        vec2 exponentials = uintBitsToFloat(partial(slice, 0));
        sum = fma(exponentials.y, exp(exponentials.x - top), sum);
    }
    sum = workgroup_sum(sum);
    faults = workgroup_max(faults);
    if (LANE == 0) log_sums[query] = faults > 0.0 ? 0x7fc00000u : floatBitsToUint(top + log(sum));

    for (uint place = 0; place < keep; place++) {
        uvec2 own = AFTER_ALL;
        for (uint slice = LANE; slice < slices; slice += gl_WorkGroupSize.x) {
            own = consider(own, partial(slice, places[slice]), BEFORE_ALL);
        }
        uvec2 taken = workgroup_best(own);
        if (own == taken) {
            places[taken.y / SLICE]++;
            ids[query * keep + place] = taken.y;
            values[query * keep + place] = logits[table[queries + query * 4] * vocabulary + taken.y];
        }
    }
}
