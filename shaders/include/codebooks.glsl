// Decodes the IQ2 and IQ3 types, as part of `weights.glsl`. `weights/codebook.rs` describes their words of signs.

// The top four bits of the result are the eighth signs, which make the count in each run even.
uint even_signs(uint stored) {
    uint parity = stored ^ stored << 16;
    parity ^= parity << 8;
    return stored ^ (parity ^ parity << 4) & 0xf0000000u;
}

uvec4 bytes_of(uint word) {
    return uvec4(word) >> uvec4(0, 8, 16, 24) & 0xffu;
}

Step decode_by_codebook(PackedStep fetched, Header header, uint block) {
    const bool RUNS_OF_FOUR = DTYPE == IQ3_XXS || DTYPE == IQ3_S;
    uint stored = RUNS_OF_FOUR ? fetched.v[3].x : fetched.v[0].y;
    // What the indices have beyond their bytes, if anything.
    uint high = DTYPE == IQ2_XS ? stored >> 28 : DTYPE == IQ2_S || DTYPE == IQ3_S ? byte_of(header.scales.xy, block) : 0;

    // Where each four magnitudes lie in the codebook.
    uvec4 places[2];
    if (RUNS_OF_FOUR) {
        places[0] = bytes_of(fetched.v[0].x) | uvec4(high) << uvec4(8, 7, 6, 5) & 0x100;
        places[1] = bytes_of(fetched.v[0].y) | uvec4(high) << uvec4(4, 3, 2, 1) & 0x100;
    } else {
        uvec4 top = DTYPE == IQ2_S ? uvec4(high) << uvec4(8, 6, 4, 2) & 0x300 : uvec4(high) << uvec4(8, 7, 6, 5) & 0x100;
        uvec4 entries = 2 * (bytes_of(fetched.v[0].x) | top);
        places[0] = entries.xxyy + uvec4(0, 1, 0, 1);
        places[1] = entries.zzww + uvec4(0, 1, 0, 1);
    }

    Step step;
    uint signs = DTYPE == IQ2_S || DTYPE == IQ3_S ? stored : even_signs(stored);
    [[unroll]] for (uint i = 0; i < 2; i++) {
        uvec4 at = codebook + places[i];
        uvec4 magnitudes = uvec4(table[at.x], table[at.y], table[at.z], table[at.w]);
        step.v[i] = with_signs(magnitudes, uvec4(signs) >> 2 * i + uvec4(0, 4, 1, 5) & BYTES);
    }

    // A scale of four bits stands for an odd number.
    uvec2 scales = uvec2(stored >> 28);
    if (DTYPE == IQ3_S) scales = uvec2(header.scales.z >> block * 4);
    if (PARTS == 2) scales = uvec2(byte_of(DTYPE == IQ2_S ? header.scales.zw : header.scales.xy, block)) >> uvec2(0, 4);
    float unit = header.factors.x * (DTYPE == IQ3_S ? 1.0 : DTYPE == IQ3_XXS ? 0.25 : 0.125);
    step.v[2] = floatBitsToUint(vec4(unit * vec2(ivec2((scales & 15) * 2 + 1)), 0.0, 0.0));
    step.v[3] = uvec4(0);
    return step;
}
