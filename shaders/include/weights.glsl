// Decodes repacked weights; `repack.rs` describes the layout. Needs the push constants `cols` and `codebook`.

layout(constant_id = 0) const uint DTYPE = 0;
layout(constant_id = 1) const uint LOW_BITS = 32;
layout(constant_id = 2) const uint HIGH_BITS = 0;
layout(constant_id = 3) const uint HEADER_WORDS = 0;

// In the order of `DType`.
const uint F32 = 0, F16 = 1, BF16 = 2, FP8 = 3, Q4_0 = 4, Q4_1 = 5, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8;
const uint Q2_K = 9, Q3_K = 10, Q4_K = 11, Q5_K = 12, Q6_K = 13, IQ4_NL = 14, IQ4_XS = 15;
const uint IQ2_XXS = 16, IQ2_XS = 17, IQ2_S = 18, IQ3_XXS = 19, IQ3_S = 20, IQ1_S = 21, IQ1_M = 22;
const uint MXFP4 = 23, NVFP4 = 24;

const bool INTEGER = DTYPE > FP8;
const bool HAS_CODEBOOK = DTYPE >= IQ2_XXS && DTYPE <= IQ1_M;
const bool FP4 = DTYPE == MXFP4 || DTYPE == NVFP4;
// The parts of a block of 32 that have a scale of their own.
const uint PARTS = DTYPE == Q2_K || DTYPE == Q3_K || DTYPE == Q6_K || DTYPE == IQ2_XS || DTYPE == IQ2_S ||
    DTYPE == IQ1_M || DTYPE == NVFP4 ? 2 : 1;
const bool OFFSETS = DTYPE == Q4_1 || DTYPE == Q5_1 || DTYPE == Q2_K || DTYPE == Q4_K || DTYPE == Q5_K;
// The code that stands for zero.
const uint ZERO = DTYPE == Q4_0 ? 8 : DTYPE == Q5_0 ? 16 : DTYPE == Q3_K ? 4 : DTYPE == Q6_K ? 32 : 0;

const uint TILE = 64;
// A row is walked in steps: 32 integer weights or 16 float ones. A group of 256 shares a header.
const uint STEP_COLS = INTEGER ? 32 : 16;
const uint GROUP_STEPS = 256 / STEP_COLS;
const uint STEP_VECTORS = INTEGER ? 3 : 4;

layout(binding = 1) readonly buffer Weights { uint words[]; };
layout(binding = 1) readonly buffer WeightPairs { uvec2 pairs[]; };
layout(binding = 1) readonly buffer WeightQuads { uvec4 quads[]; };

// One step of a row of weights or activations: 16 floats, or 32 signed bytes and their scales.
// The scales of weights are one for each half, then an offset for each half.
struct Step {
    uvec4 v[4];
};

// Fetching is apart from decoding, so that a kernel can have many loads in flight.
struct PackedStep {
    uvec4 v[4];
};

struct PackedHeader {
    uint w[8];
};

struct Header {
    vec2 factors;
    uvec4 scales;
    uvec4 offsets;
};

const uint BYTES = 0x01010101u;

uvec4 centred(uvec4 codes, uint zero) {
    return (codes + (128 - zero) * BYTES) ^ 0x80808080u;
}

// `tile` is the tile's first word.
PackedHeader fetch_header(uint tile, uint lane, uint group) {
    uint plane = tile + cols / 32 * (LOW_BITS + HIGH_BITS) * TILE;
    uint w[8] = uint[](0, 0, 0, 0, 0, 0, 0, 0);
    if (DTYPE == FP8) {
        [[unroll]] for (uint i = 0; i < 2; i++) w[i] = words[plane + group * 2 + i];
    }
    if (DTYPE == NVFP4) w[4] = words[plane + (cols + 255) / 256 * HEADER_WORDS * TILE];
    [[unroll]] for (uint i = 0; i < HEADER_WORDS; i++) {
        w[i] = words[plane + (group * HEADER_WORDS + i) * TILE + lane];
    }
    return PackedHeader(w);
}

Header decode_header(PackedHeader fetched) {
    uint w[8] = fetched.w;
    Header header = Header(vec2(0.0), uvec4(0), uvec4(0));
    if (DTYPE == FP8) {
        header.factors = uintBitsToFloat(uvec2(w[0], w[1]));
    } else if (DTYPE == Q4_K || DTYPE == Q5_K) {
        header.factors = unpack_half_pair(w[0]);
        uvec2 first = uvec2(w[1], w[2]);
        header.scales.xz = first & 63 * BYTES;
        header.scales.yw = uvec2(w[3], w[3] >> 4) & 15 * BYTES | first >> 2 & 48 * BYTES;
    } else if (DTYPE == Q3_K) {
        header.factors = unpack_half_pair(w[3]);
        uvec4 low = uvec4(w[0], w[1], w[0] >> 4, w[1] >> 4) & 15 * BYTES;
        header.scales = centred(low | (uvec4(w[2]) >> uvec4(0, 2, 4, 6) & 3 * BYTES) << 4, 32);
    } else if (INTEGER) {
        header.factors = unpack_half_pair(w[DTYPE == IQ4_XS ? 0 : HAS_CODEBOOK ? HEADER_WORDS - 1 : 4]);
        header.scales = uvec4(w[0], w[1], w[2], w[3]);
        header.offsets = uvec4(w[4], w[5], w[6], w[7]);
    }
    return header;
}

// The 16 bits that belong to a block.
uint half_of(uvec4 v, uint block) {
    uvec2 two = block < 4 ? v.xy : v.zw;
    return ((block & 2) == 0 ? two.x : two.y) >> (block & 1) * 16 & 0xffffu;
}

// Four E4M3 numbers, each divided by 256: moved into an f16, whose exponent bias is 8 higher.
vec4 unpack_fp8(uint word) {
    uvec2 both = uvec2(word << 8, word);
    uvec2 halves = both & 0x80008000u | (both & 0x7f007f00u) >> 1;
    return vec4(unpack_half_pair(halves.x), unpack_half_pair(halves.y)).xzyw;
}

// The 8 bits that belong to a block.
uint byte_of(uvec2 v, uint block) {
    return (block < 4 ? v.x : v.y) >> block % 4 * 8 & 0xffu;
}

// Every product here but NVFP4's last is exact: an f16 times at most 8 bits.
vec4 block_scales(Header header, uint block) {
    vec2 scales = header.factors.xx, offsets = vec2(0.0);
    uint own = half_of(header.scales, block);
    if (DTYPE == Q4_K || DTYPE == Q5_K) {
        uvec2 both = (block < 4 ? header.scales.xz : header.scales.yw) >> block % 4 * 8 & 0xffu;
        scales *= float(int(both.x));
        offsets = vec2(-header.factors.y * float(int(both.y)));
    } else if (DTYPE == Q2_K) {
        scales *= vec2(ivec2(own & 15, own >> 8 & 15));
        offsets = -header.factors.y * vec2(ivec2(own >> 4 & 15, own >> 12));
    } else if (DTYPE == MXFP4) {
        scales = vec2(uintBitsToFloat(byte_of(header.scales.xy, block) << 23) * 0.5);
    } else if (DTYPE == NVFP4) {
        precise vec2 product = unpack_fp8(own).xy * 128.0 * uintBitsToFloat(header.offsets.x);
        scales = product;
    } else if (PARTS == 2) {
        scales *= vec2(unpack_codes(own).xy);
    } else if (DTYPE == IQ4_XS) {
        scales *= float(int(header.scales.y >> block * 4 & 15 | (header.scales.x >> 16 + block * 2 & 3) << 4) - 32);
    } else {
        scales = unpack_half_pair(own).xx;
        if (OFFSETS) offsets = unpack_half_pair(half_of(header.offsets, block)).xx;
    }
    return vec4(scales, offsets);
}

uvec4 blend(uvec4 a, uvec4 b, uvec4 mask) {
    return a ^ (a ^ b) & mask;
}

// The values of IQ4's codes, looked up in all bytes at once: each bit of a code picks one of two halves.
uvec4 iq4_values(uvec4 codes) {
    const int BOOK[16] = int[](-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113);
    uvec4 choices[16];
    [[unroll]] for (uint i = 0; i < 16; i++) choices[i] = uvec4((uint(BOOK[i]) & 0xffu) * BYTES);
    [[unroll]] for (uint bit = 0; bit < 4; bit++) {
        uvec4 set = codes >> bit & BYTES;
        uvec4 mask = (set << 8) - set;
        [[unroll]] for (uint i = 0; i < 8; i++) choices[i] = blend(choices[2 * i], choices[2 * i + 1], mask);
    }
    return choices[0];
}

// Negates the bytes whose bit in `signs` is set. None of those may be zero.
uvec4 with_signs(uvec4 magnitudes, uvec4 signs) {
    return (magnitudes ^ (signs << 8) - signs) + signs;
}

// Twice the values of 4-bit floats: 0, 1, 2, 3, 4, 6, 8, 12, and their negatives.
uvec4 fp4_values(uvec4 codes) {
    uvec4 level = codes & 7 * BYTES, high = level >> 2 & BYTES;
    uvec4 past_four = level & (high << 2) - high, is_seven = (level + BYTES) >> 3 & BYTES;
    uvec4 is_not_zero = (level + 7 * BYTES) >> 3;
    return with_signs(level + past_four + (is_seven << 1), codes >> 3 & is_not_zero & BYTES);
}

#include "codebooks.glsl"

uvec4 two_bit_codes(uint word) {
    return uvec4(word) >> uvec4(0, 2, 4, 6) & 3 * BYTES;
}

// The low bits come first, and the high bits are in the last vector.
PackedStep fetch_step(uint tile, uint lane, uint index) {
    const uint QUADS = STEP_COLS * LOW_BITS / 128;
    PackedStep fetched = PackedStep(uvec4[](uvec4(0), uvec4(0), uvec4(0), uvec4(0)));
    [[unroll]] for (uint i = 0; i < QUADS; i++) {
        fetched.v[i] = quads[tile / 4 + lane + (index * QUADS + i) * TILE];
    }
    uint at = index * TILE + lane, plane = tile + cols / 32 * LOW_BITS * TILE;
    if (LOW_BITS == 1) fetched.v[0].x = words[tile + at];
    if (LOW_BITS == 2) fetched.v[0].xy = pairs[tile / 2 + at];
    if (HIGH_BITS == 2) fetched.v[3].xy = pairs[plane / 2 + at];
    if (HIGH_BITS == 1) fetched.v[3].x = words[plane + at];
    return fetched;
}

Step decode_integers(PackedStep fetched, Header header, uint block) {
    uvec4 low = fetched.v[0], high = fetched.v[3];
    Step step = Step(uvec4[](low, fetched.v[1], floatBitsToUint(block_scales(header, block)), uvec4(0)));
    if (LOW_BITS == 4) {
        step.v[0] = low & 15 * BYTES;
        step.v[1] = low >> 4 & 15 * BYTES;
    } else if (LOW_BITS == 2) {
        step.v[0] = two_bit_codes(low.x);
        step.v[1] = two_bit_codes(low.y);
    }

    if (HIGH_BITS == 2) {
        step.v[0] |= two_bit_codes(high.x) << LOW_BITS;
        step.v[1] |= two_bit_codes(high.y) << LOW_BITS;
    } else if (HIGH_BITS == 1) {
        step.v[0] |= (high.xxxx >> uvec4(0, 1, 2, 3) & BYTES) << LOW_BITS;
        step.v[1] |= (high.xxxx >> uvec4(4, 5, 6, 7) & BYTES) << LOW_BITS;
    }

    [[unroll]] for (uint i = 0; i < 2; i++) {
        if (ZERO != 0) step.v[i] = centred(step.v[i], ZERO);
        if (DTYPE == IQ4_NL || DTYPE == IQ4_XS) step.v[i] = iq4_values(step.v[i]);
        if (FP4) step.v[i] = fp4_values(step.v[i]);
    }
    return step;
}

Step decode_floats(PackedStep fetched, Header header, uint index) {
    Step step;
    [[unroll]] for (uint i = 0; i < 4; i++) {
        uvec4 quad = fetched.v[i * LOW_BITS / 32];
        uvec2 two = i % 2 == 0 ? quad.xy : quad.zw;
        float scale = 256.0 * (index < 8 ? header.factors.x : header.factors.y);
        if (DTYPE == F32) step.v[i] = quad;
        else if (DTYPE == BF16) step.v[i] = uvec4(two << 16, two & 0xffff0000u).xzyw;
        else if (DTYPE == F16) step.v[i] = floatBitsToUint(vec4(unpack_half_pair(two.x), unpack_half_pair(two.y)));
        else step.v[i] = floatBitsToUint(unpack_fp8(quad[i]) * scale);
    }
    return step;
}

// `index` counts from the start of the header's group.
Step decode_step(PackedStep fetched, Header header, uint index) {
    if (DTYPE == IQ1_S || DTYPE == IQ1_M) return decode_iq1(fetched, header, index);
    if (HAS_CODEBOOK) return decode_by_codebook(fetched, header, index);
    if (INTEGER) return decode_integers(fetched, header, index);
    return decode_floats(fetched, header, index);
}
