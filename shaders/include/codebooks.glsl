// Decodes the IQ1, IQ2 and IQ3 types, as part of `weights.glsl`. `weights/codebook.rs` describes their signs.

// The top four bits of the result are the eighth signs, which make the count in each run even.
uint even_signs(uint stored) {
    uint parity = stored ^ stored << 16;
    parity ^= parity << 8;
    return stored ^ (parity ^ parity << 4) & 0xf0000000u;
}

uvec4 bytes_of(uint word) {
    return uvec4(word) >> uvec4(0, 8, 16, 24) & 0xffu;
}

uvec4 look_up(uvec4 places) {
    uvec4 at = codebook + places;
    return uvec4(table[at.x], table[at.y], table[at.z], table[at.w]);
}

// The lowest four bits of each of `scales` stand for an odd number.
uvec4 odd_scales(float unit, uvec2 scales) {
    return floatBitsToUint(vec4(unit * vec2(ivec2((scales & 15) * 2 + 1)), 0.0, 0.0));
}

// The codes are in eighths: -1, 0 or 1, and an eighth more or less.
Step decode_iq1(PackedStep fetched, Header header, uint block) {
    uvec4 rest = uvec4(half_of(header.scales, block));
    uvec4 high = rest >> uvec4(0, 1, 2, 3) * (DTYPE == IQ1_S ? 3 : 4);
    uvec4 entries = 2 * (bytes_of(fetched.v[0].x) | (high & 7) << 8);
    uvec4 is_lowered = DTYPE == IQ1_S ? rest >> 15 : high >> 3 & 1, raised = (2 - 2 * is_lowered) * BYTES;
    uvec2 scales = rest.xx >> 12;
    if (DTYPE == IQ1_M) scales = uvec2(half_of(header.offsets, block / 2)) >> block % 2 * 6 + uvec2(0, 3);
    return Step(uvec4[](
        centred(look_up(entries.xxyy + uvec4(0, 1, 0, 1)) + raised.xxyy, 9),
        centred(look_up(entries.zzww + uvec4(0, 1, 0, 1)) + raised.zzww, 9),
        odd_scales(header.factors.x * 0.125, scales & 7),
        uvec4(0)));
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
        step.v[i] = with_signs(look_up(places[i]), uvec4(signs) >> 2 * i + uvec4(0, 4, 1, 5) & BYTES);
    }

    uvec2 scales = uvec2(stored >> 28);
    if (DTYPE == IQ3_S) scales = uvec2(header.scales.z >> block * 4);
    if (PARTS == 2) scales = uvec2(byte_of(DTYPE == IQ2_S ? header.scales.zw : header.scales.xy, block)) >> uvec2(0, 4);
    float unit = header.factors.x * (DTYPE == IQ3_S ? 1.0 : DTYPE == IQ3_XXS ? 0.25 : 0.125);
    step.v[2] = odd_scales(unit, scales);
    step.v[3] = uvec4(0);
    return step;
}
