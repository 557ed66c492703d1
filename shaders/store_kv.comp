#version 460
// Writes one head of one row to the cache.
#include "include/common.glsl"
#include "include/head_lanes.glsl"

layout(push_constant) uniform Parameters {
    GROUP_RANGE;
    uint head_dim;
    bool normalise;
    float eps;
    uint pairs;
    bool adjacent_pairs;
    uint row_map;
    uint kv_heads;
    // The heads in the bound buffers.
    uint first_head;
    uint head_count;
    uint part_words;
};

#include "include/head.glsl"
#include "include/page.glsl"

layout(binding = 3) readonly buffer Keys { vec4 keys[]; };
layout(binding = 4) readonly buffer Values { vec4 values[]; };
layout(binding = 5) buffer KeyCache { uint key_cache[]; };
layout(binding = 6) buffer ValueCache { uint value_cache[]; };

shared uvec2 peaks[HEAD_LANES];

// To the nearest finite f16, ties to even, keeping NaN. `packHalf2x16` leaves the rounding to the device.
uvec4 to_halves(vec4 x) {
    uvec4 bits = floatBitsToUint(x), size = bits & 0x7fffffffu, finite = min(size, 0x477fe000u);
    uvec4 normal = (finite - 0x38000000u + 0xfffu + (finite >> 13 & 1)) >> 13;
    uvec4 subnormal = uvec4(roundEven(uintBitsToFloat(min(finite, 0x38800000u)) * 16777216.0));
    uvec4 rounded = mix(normal, subnormal, lessThan(finite, uvec4(0x38800000u)));
    return mix(rounded, uvec4(0x7e00u), greaterThan(size, uvec4(0x7f800000u))) | bits >> 16 & 0x8000u;
}

void main() {
    if (GROUP >= end_group) return;
    uint row = GROUP / head_count, head = GROUP % head_count;
    bool inside = LANE < head_dim / 4;
    uint source = (row * kv_heads + first_head + head) * (head_dim / 4) + LANE;
    vec4 key = vec4(0.0), value = vec4(0.0);
    if (inside) {
        key = keys[source];
        value = values[source];
    }
    key = transform_head(key, row);
    if (Q8_0) {
        peaks[LANE] = uvec2(peak_bits(key), peak_bits(value));
        barrier();
    }
    if (!inside) return;

    Segment segment = segment_of_row(row_map, row);
    uint position = segment.position + row - segment.first_row, slot = position % PAGE;
    uint page = head * part_words + table[segment.pages + position / PAGE] * page_words();
    uint key_at = page + key_word(slot, LANE), value_at = page + value_word(slot, LANE);
    if (!Q8_0) {
        uvec4 k = to_halves(key), v = to_halves(value);
        [[unroll]] for (uint i = 0; i < 2; i++) {
            key_cache[key_at + i] = k[2 * i] | k[2 * i + 1] << 16;
            value_cache[value_at + i] = v[2 * i] | v[2 * i + 1] << 16;
        }
        return;
    }

    uvec2 peak = uvec2(0);
    [[unroll]] for (uint i = 0; i < 8; i++) peak = max(peak, peaks[LANE / 8 * 8 + i]);
    vec2 scales = uintBitsToFloat(peak) / 127.0;
    uvec2 halves = to_halves(scales.xyxy).xy;
    key_cache[key_at] = pack_codes(to_codes(key, scales.x));
    value_cache[value_at] = pack_codes(to_codes(value, scales.y));
    if (LANE % 8 != 0) return;
    // Another workgroup may be writing the other half of the word.
    uint at = page + scale_word(slot, LANE), shift = slot % 2 * 16;
    atomicAnd(key_cache[at], ~(0xffffu << shift));
    atomicOr(key_cache[at], halves.x << shift);
    atomicAnd(value_cache[at], ~(0xffffu << shift));
    atomicOr(value_cache[at], halves.y << shift);
}
