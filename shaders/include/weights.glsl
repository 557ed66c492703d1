// Decodes repacked weights; `repack.rs` describes the layout. Needs the push constant `cols`.

layout(constant_id = 0) const uint DTYPE = 0;
layout(constant_id = 1) const uint LOW_BITS = 32;
layout(constant_id = 2) const uint HIGH_BITS = 0;
layout(constant_id = 3) const uint HEADER_WORDS = 0;

// In the order of `DType`.
const uint F32 = 0, F16 = 1, BF16 = 2, FP8 = 3, Q4_0 = 4, Q4_1 = 5, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8;
const uint Q2_K = 9, Q3_K = 10, Q4_K = 11, Q5_K = 12, Q6_K = 13, IQ4_NL = 14, IQ4_XS = 15;

const bool INTEGER = DTYPE > FP8;
const bool HALF_SCALES = DTYPE == Q2_K || DTYPE == Q3_K || DTYPE == Q6_K;
const bool BLOCK_OFFSET = DTYPE == Q4_1 || DTYPE == Q5_1 || DTYPE == Q4_K || DTYPE == Q5_K;
// The code that stands for zero.
const uint ZERO = DTYPE == Q4_0 ? 8 : DTYPE == Q5_0 ? 16 : DTYPE == Q3_K ? 4 : DTYPE == Q6_K ? 32 : 0;

const uint TILE = 64;
// A row is walked in steps: 32 integer weights or 16 float ones. A group of 256 shares a header.
const uint STEP_COLS = INTEGER ? 32 : 16;
const uint GROUP_STEPS = 256 / STEP_COLS;
const uint STEP_VECTORS = INTEGER ? 3 : 4;

layout(binding = 1) readonly buffer Words { uint words[]; };
layout(binding = 1) readonly buffer Pairs { uvec2 pairs[]; };
layout(binding = 1) readonly buffer Quads { uvec4 quads[]; };

// One step of a row of weights or activations: 16 floats, or 32 signed bytes and their scales.
// The scales of weights are: the block's, those of its halves (two i16), and an offset for each half.
struct Step {
    uvec4 v[4];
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
Header load_header(uint tile, uint lane, uint group) {
    uint plane = tile + cols / 32 * (LOW_BITS + HIGH_BITS) * TILE;
    Header header = Header(vec2(0.0), uvec4(0), uvec4(0));
    if (DTYPE == FP8) header.factors = uintBitsToFloat(pairs[plane / 2 + group]);

    uint w[8] = uint[](0, 0, 0, 0, 0, 0, 0, 0);
    [[unroll]] for (uint i = 0; i < HEADER_WORDS; i++) w[i] = words[plane + (group * HEADER_WORDS + i) * TILE + lane];
    if (DTYPE == Q4_K || DTYPE == Q5_K) {
        header.factors = unpackHalf2x16(w[0]);
        uvec2 first = uvec2(w[1], w[2]);
        header.scales.xz = first & 63 * BYTES;
        header.scales.yw = uvec2(w[3], w[3] >> 4) & 15 * BYTES | first >> 2 & 48 * BYTES;
    } else if (DTYPE == Q3_K) {
        header.factors = unpackHalf2x16(w[3]);
        uvec4 low = uvec4(w[0], w[1], w[0] >> 4, w[1] >> 4) & 15 * BYTES;
        header.scales = centred(low | (uvec4(w[2]) >> uvec4(0, 2, 4, 6) & 3 * BYTES) << 4, 32);
    } else if (INTEGER) {
        header.factors = unpackHalf2x16(w[DTYPE == IQ4_XS ? 0 : 4]);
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

uvec4 block_scales(Header header, uint block) {
    float scale = header.factors.x;
    uint halves = 0;
    vec2 offsets = vec2(0.0);
    uint own = half_of(header.scales, block);
    if (DTYPE == Q4_K || DTYPE == Q5_K) {
        uvec2 both = (block < 4 ? header.scales.xz : header.scales.yw) >> block % 4 * 8 & 0xffu;
        scale *= float(int(both.x));
        offsets = vec2(-header.factors.y * float(int(both.y)));
    } else if (DTYPE == Q2_K) {
        halves = own & 15 | (own & 0xf00u) << 8;
        offsets = -header.factors.y * vec2(ivec2(own >> 4 & 15, own >> 12));
    } else if (HALF_SCALES) {
        ivec2 both = unpack_codes(own).xy;
        halves = uint(both.x) & 0xffffu | uint(both.y) << 16;
    } else if (DTYPE == IQ4_XS) {
        scale *= float(int(header.scales.y >> block * 4 & 15 | (header.scales.x >> 16 + block * 2 & 3) << 4) - 32);
    } else {
        scale = unpackHalf2x16(own).x;
        if (BLOCK_OFFSET) offsets = unpackHalf2x16(half_of(header.offsets, block)).xx;
    }
    return uvec4(floatBitsToUint(scale), halves, floatBitsToUint(offsets));
}

ivec2 half_scales(Step weights) {
    return ivec2(weights.v[2].y << 16, weights.v[2].y) >> 16;
}

uvec4 blend(uvec4 a, uvec4 b, uvec4 mask) {
    return a ^ (a ^ b) & mask;
}

// The IQ4 code book, looked up in all bytes at once: each bit of a code picks one of two halves.
uvec4 code_book(uvec4 codes) {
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

uvec4 two_bit_codes(uint word) {
    return uvec4(word) >> uvec4(0, 2, 4, 6) & 3 * BYTES;
}

Step load_integers(uint tile, uint lane, Header header, uint block) {
    Step step = Step(uvec4[](uvec4(0), uvec4(0), block_scales(header, block % 8), uvec4(0)));
    uint at = block * TILE + lane;
    if (LOW_BITS == 8) {
        step.v[0] = quads[tile / 4 + at + block * TILE];
        step.v[1] = quads[tile / 4 + at + block * TILE + TILE];
    } else if (LOW_BITS == 4) {
        uvec4 low = quads[tile / 4 + at];
        step.v[0] = low & 15 * BYTES;
        step.v[1] = low >> 4 & 15 * BYTES;
    } else {
        uvec2 low = pairs[tile / 2 + at];
        step.v[0] = two_bit_codes(low.x);
        step.v[1] = two_bit_codes(low.y);
    }

    uint plane = tile + cols / 32 * LOW_BITS * TILE;
    if (HIGH_BITS == 2) {
        uvec2 high = pairs[plane / 2 + at];
        step.v[0] |= two_bit_codes(high.x) << LOW_BITS;
        step.v[1] |= two_bit_codes(high.y) << LOW_BITS;
    } else if (HIGH_BITS == 1) {
        uvec4 high = uvec4(words[plane + at]);
        step.v[0] |= (high >> uvec4(0, 1, 2, 3) & BYTES) << LOW_BITS;
        step.v[1] |= (high >> uvec4(4, 5, 6, 7) & BYTES) << LOW_BITS;
    }

    [[unroll]] for (uint i = 0; i < 2; i++) {
        if (ZERO != 0) step.v[i] = centred(step.v[i], ZERO);
        if (DTYPE == IQ4_NL || DTYPE == IQ4_XS) step.v[i] = code_book(step.v[i]);
    }
    return step;
}

// Four E4M3 numbers, each divided by 256: moved into an f16, whose exponent bias is 8 higher.
vec4 unpack_fp8(uint word) {
    uvec2 both = uvec2(word << 8, word);
    uvec2 halves = both & 0x80008000u | (both & 0x7f007f00u) >> 1;
    return vec4(unpackHalf2x16(halves.x), unpackHalf2x16(halves.y)).xzyw;
}

Step load_floats(uint tile, uint lane, Header header, uint index) {
    Step step;
    [[unroll]] for (uint i = 0; i < 4; i++) {
        uvec4 quad = quads[tile / 4 + (index * (LOW_BITS / 8) + i * LOW_BITS / 32) * TILE + lane];
        uvec2 two = i % 2 == 0 ? quad.xy : quad.zw;
        float scale = 256.0 * (index % 16 < 8 ? header.factors.x : header.factors.y);
        if (DTYPE == F32) step.v[i] = quad;
        else if (DTYPE == BF16) step.v[i] = uvec4(two << 16, two & 0xffff0000u).xzyw;
        else if (DTYPE == F16) step.v[i] = floatBitsToUint(vec4(unpackHalf2x16(two.x), unpackHalf2x16(two.y)));
        else step.v[i] = floatBitsToUint(unpack_fp8(quad[i]) * scale);
    }
    return step;
}

Step load_weights(uint tile, uint lane, Header header, uint index) {
    if (INTEGER) return load_integers(tile, lane, header, index);
    return load_floats(tile, lane, header, index);
}
