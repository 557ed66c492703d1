// The norm and rotation of one head by the lanes of `head_lanes.glsl`.
// Needs the push constants `head_dim`, `normalise`, `eps`, `pairs` and `adjacent_pairs`.

#include "reduce.glsl"

layout(binding = 1) readonly buffer HeadNorm { vec4 head_norm[]; };
layout(binding = 2) readonly buffer Rotation { vec2 rotation[]; };

shared float unrotated[4 * HEAD_LANES];

// Every invocation must call this; those past the head pass zeros.
vec4 transform_head(vec4 x, uint row) {
    float scale = inversesqrt(workgroup_sum(add_products(0.0, x, x)) / float(head_dim) + eps);
    if (normalise && LANE < head_dim / 4) x = x * scale * head_norm[LANE];
    [[unroll]] for (uint i = 0; i < 4; i++) unrotated[LANE * 4 + i] = x[i];
    barrier();
    [[unroll]] for (uint i = 0; i < 4; i++) {
        uint element = LANE * 4 + i;
        if (element >= 2 * pairs) continue;
        bool first = adjacent_pairs ? i % 2 == 0 : element < pairs;
        uint partner = adjacent_pairs ? element ^ 1 : first ? element + pairs : element - pairs;
        vec2 angle = rotation[row * pairs + (adjacent_pairs ? element / 2 : min(element, partner))];
        x[i] = fma(x[i], angle.x, unrotated[partner] * (first ? -angle.y : angle.y));
    }
    return x;
}
