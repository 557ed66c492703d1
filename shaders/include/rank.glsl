// Ranking cuts the vocabulary into slices. Each leaves its sum of exponentials as (maximum, sum), then its `keep` best.

layout(local_size_x = 64) in;
layout(push_constant) uniform Parameters {
    GROUP_RANGE;
    uint queries;
    uint first_query;
    uint vocabulary;
    uint slices;
    uint keep;
};

#include "best.glsl"
#include "reduce.glsl"

layout(binding = 1) readonly buffer Logits { float logits[]; };

const uint SLICE = 2048;
const uint MAX_SLICES = 1024;
// Stands in for the sum when a logit is NaN or infinite.
const float NOT_FINITE = -1.0;
