#version 460
// A formula of each element and its operand, in place. `Formula` in `op.rs` gives them.
#include "include/common.glsl"

layout(local_size_x = 64) in;
layout(push_constant) uniform Parameters {
    GROUP_RANGE;
    uint rows;
    uint width;
    uint formula;
    // The formula's two numbers.
    float first;
    float second;
    bool has_operand;
    uint offset;
    uint stride;
    bool by_expert;
};

layout(binding = 1) buffer Values { float values[]; };
layout(binding = 2) readonly buffer Operand { float operand[]; };
layout(binding = 3) readonly buffer Routing { uint routing[]; };

const uint SUM = 0, PRODUCT = 1, SOFT_CAP = 2, GEGLU = 3, GELU = 5, EXACT_GELU = 6;

// The terms are those of `Formula::NORMAL_TAIL_TERMS`.
float normal_tail(float x) {
    float t = 1.0 / fma(x, 0.2316419, 1.0);
    float series = fma(fma(fma(fma(t, 0.5307027, -0.726576), t, 0.7107069), t, -0.14224836), t, 0.1274148);
    return series * t * exp(-0.5 * x * x);
}

float apply(float x, float y) {
    if (formula == SUM) return fma(y, second, x * first);
    if (formula == PRODUCT) return x * y;
    if (formula == SOFT_CAP) return 2.0 * first * sigmoid(x * second) - first;
    if (formula == GEGLU || formula == GELU) {
        return x * sigmoid(x * fma(x * x, second, first)) * (formula == GEGLU ? y : 1.0);
    }
    if (formula == EXACT_GELU) return max(x, 0.0) - abs(x) * normal_tail(abs(x));
    // Unlike `min` and `clamp`, these comparisons keep a NaN.
    float gate = x > second ? second : x, up = abs(y) > second ? sign(y) * second : y;
    return gate * sigmoid(gate * first) * (up + 1.0);
}

void main() {
    if (GROUP >= end_group || ITEM >= rows * width) return;
    uint row = ITEM / width;
    if (by_expert) row = routing[row];
    values[ITEM] = apply(values[ITEM], has_operand ? operand[offset + row * stride + ITEM % width] : 0.0);
}
