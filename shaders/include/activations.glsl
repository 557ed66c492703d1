// Rows on their way into a matrix product. Needs the push constant `quantize`.

layout(binding = 1) buffer Values { vec4 values[]; };
// Per block: 32 codes, then the scale, and the scale times the sums of all codes and of each half.
layout(binding = 2) writeonly buffer Quantized { uvec4 quantized[]; };

// Writes one block of 32, numbered from the start of the first row.
void emit(uint block, vec4 x[8]) {
    [[unroll]] for (uint i = 0; i < 8; i++) values[block * 8 + i] = x[i];
    if (!quantize) return;

    uint peak = 0;
    [[unroll]] for (uint i = 0; i < 8; i++) peak = max(peak, peak_bits(x[i]));
    float scale = uintBitsToFloat(peak) / 127.0;
    ivec2 sums = ivec2(0);
    uvec4 words[2];
    [[unroll]] for (uint i = 0; i < 8; i++) {
        ivec4 codes = to_codes(x[i], scale);
        sums[i / 4] += codes.x + codes.y + codes.z + codes.w;
        words[i / 4][i % 4] = pack_codes(codes);
    }
    quantized[block * 3] = words[0];
    quantized[block * 3 + 1] = words[1];
    quantized[block * 3 + 2] = floatBitsToUint(vec4(scale, scale * vec3(sums.x + sums.y, sums)));
}
