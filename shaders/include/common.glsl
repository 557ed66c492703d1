// What every kernel starts with. No kernel uses subgroup operations, so none depends on the subgroup size.
#extension GL_EXT_control_flow_attributes : require

// The first two push constants. A dispatch is a range of group numbers, folded over the three axes.
#define GROUP_RANGE uint first_group; uint end_group
#define GROUP_ROW (gl_WorkGroupID.y + gl_NumWorkGroups.y * gl_WorkGroupID.z)
#define GROUP (first_group + gl_WorkGroupID.x + gl_NumWorkGroups.x * GROUP_ROW)
#define LANE gl_LocalInvocationID.x
// For kernels with one item per invocation.
#define ITEM (GROUP * gl_WorkGroupSize.x + LANE)

// Everything that changes from round to round: row lists, segments, pages.
layout(binding = 0) readonly buffer Table { uint table[]; };

const uint NONE = 0xffffffffu;
const uint PAGE = 64;
// The maximum of no scores. It is finite, so that differences with it are never NaN.
const float LOWEST = -3e38;

struct Segment {
    uint first_row;
    uint rows;
    uint position;
    uint pages;
    uint state;
    uint record;
};
const uint SEGMENT_WORDS = 6;

Segment segment_at(uint at) {
    return Segment(table[at], table[at + 1], table[at + 2], table[at + 3], table[at + 4], table[at + 5]);
}

Segment segment_of_row(uint row_map, uint row) {
    return segment_at(table[row_map + row]);
}

// `sum + dot(a, b)`, in a fixed order.
float add_products(float sum, vec4 a, vec4 b) {
    precise float result = fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
    return result;
}

// The clamp keeps `exp` finite: devices differ in what they make of a division by infinity.
vec4 sigmoid(vec4 x) {
    return 1.0 / (1.0 + exp(mix(-x, vec4(80.0), lessThan(x, vec4(-80.0)))));
}

float sigmoid(float x) {
    return sigmoid(vec4(x)).x;
}

vec4 silu(vec4 x) {
    return x * sigmoid(x);
}

// `ln(1 + x)`. Near 1, a device's `log` has only an absolute error bound.
float log_1p(float x) {
    if (abs(x) > 0.125) return log(1.0 + x);
    float series = 0.0;
    [[unroll]] for (int n = 8; n > 0; n--) series = fma(series, -x, 1.0 / float(n));
    return series * x;
}

// What turns a sum of exponentials about `from` into one about `to`. It is exactly 1 where they are equal.
vec4 rescale(vec4 from, vec4 to) {
    return mix(exp(from - to), vec4(1.0), equal(from, to));
}

// The bits of the largest magnitude. Unlike `max` on floats, this keeps a NaN.
uint peak_bits(vec4 x) {
    uvec4 bits = floatBitsToUint(x) & 0x7fffffffu;
    return max(max(bits.x, bits.y), max(bits.z, bits.w));
}

ivec4 to_codes(vec4 x, float scale) {
    return scale > 0.0 ? ivec4(clamp(roundEven(x / scale), -127.0, 127.0)) : ivec4(0);
}

uint pack_codes(ivec4 codes) {
    uvec4 bytes = uvec4(codes) & 0xffu;
    return bytes.x | bytes.y << 8 | bytes.z << 16 | bytes.w << 24;
}

ivec4 unpack_codes(uint word) {
    return ivec4(uvec4(word) << uvec4(24, 16, 8, 0)) >> 24;
}
