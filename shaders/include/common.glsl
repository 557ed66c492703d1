// What every kernel starts with.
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

// Set for every kernel of a device whose own conversion turns subnormal f16 numbers into zero.
layout(constant_id = 31) const bool WIDEN_HALVES_BY_HAND = false;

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
    // In a tree: for each row, the place of its depth, which the rows of its path follow. Otherwise `NONE`.
    uint paths;
    // The steps of a recurrence, or `NONE` if they are the rows in order, and their number.
    uint walk;
    uint visits;
};
const uint SEGMENT_WORDS = 9;

// A visit is a row with these flags. `Visit` in `lineage.rs` explains them.
const uint RESTARTS = 1u << 31, IS_LEAF = 1u << 30, IS_REPEAT = 1u << 29, VISITED_ROW = IS_REPEAT - 1;

Segment segment_at(uint at) {
    return Segment(table[at], table[at + 1], table[at + 2], table[at + 3], table[at + 4], table[at + 5],
        table[at + 6], table[at + 7], table[at + 8]);
}

// Visits past the last repeat it.
uint visit_at(Segment segment, uint index) {
    uint own = min(index, segment.visits - 1);
    return segment.walk == NONE ? own : table[segment.walk + own];
}

Segment segment_of_row(uint row_map, uint row) {
    return segment_at(table[row_map + row]);
}

// `sum + dot(a, b)`, in a fixed order.
float add_products(float sum, vec4 a, vec4 b) {
    precise float result = fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
    return result;
}

// `exp(x)` for x up to 0, where it is exactly 1. A device's own `exp` has only an error bound, and may differ between
// two pipelines.
vec4 exp_of_negative(vec4 x) {
    // Adding this rounds to a whole number, which is left in the low bits.
    const float ROUNDER = 12582912.0;
    vec4 shifted = fma(x, vec4(1.44269504), vec4(ROUNDER)), power = shifted - ROUNDER;
    // ln 2 in two parts, of which the first has few bits.
    vec4 rest = fma(power, vec4(-1.42860677e-6), fma(power, vec4(-0.693145752), x));
    vec4 series = vec4(1.0 / 5040.0);
    const float TERMS[7] = float[](1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0);
    [[unroll]] for (uint i = 0; i < 7; i++) series = fma(series, rest, vec4(TERMS[i]));
    vec4 result = series * uintBitsToFloat(floatBitsToUint(shifted) + 127 << 23);
    return mix(result, vec4(0.0), lessThan(x, vec4(-86.0)));
}

vec4 sigmoid(vec4 x) {
    vec4 small = exp_of_negative(-abs(x));
    return mix(vec4(1.0), small, lessThan(x, vec4(0.0))) / (1.0 + small);
}

float sigmoid(float x) {
    return sigmoid(vec4(x)).x;
}

vec4 silu(vec4 x) {
    return x * sigmoid(x);
}

vec2 unpack_half_pair(uint word) {
    vec2 own = unpackHalf2x16(word);
    if (!WIDEN_HALVES_BY_HAND) return own;
    uvec2 halves = uvec2(word, word >> 16);
    uvec2 subnormal = floatBitsToUint(vec2(halves & 0x3ffu) * (1.0 / 16777216.0)) | (halves & 0x8000u) << 16;
    return mix(own, uintBitsToFloat(subnormal), equal(halves & 0x7c00u, uvec2(0)));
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
