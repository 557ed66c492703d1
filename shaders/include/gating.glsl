// Two products and `swiglu.comp` in one workgroup, with their bits. The outputs are a multiple of 32.
// Needs the constant `INVOCATIONS`, and a function `multiply` that stores the products from `first_output` on.

const uint GATED_QUADS = GATED ? ROWS * GROUP_OUTPUTS / 4 : 1;
const uint GATED_ITEMS = (GATED_QUADS + INVOCATIONS - 1) / INVOCATIONS;
shared int gated_sums[GATED ? GATED_QUADS : 4];

vec4 gated_quad(uint item) {
    return vec4(gated[4 * item], gated[4 * item + 1], gated[4 * item + 2], gated[4 * item + 3]);
}

// The row and the quad in it.
uvec2 place_of(uint item) {
    return uvec2(first_row + item * 4 / GROUP_OUTPUTS, first_column / 4 + item % (GROUP_OUTPUTS / 4));
}

bool has_quad(uint item) {
    return has_product(item * 4 / GROUP_OUTPUTS, item * 4 % GROUP_OUTPUTS);
}

void emit_gated() {
    float scales[GATED_ITEMS];
    [[unroll]] for (uint i = 0; i < GATED_ITEMS; i++) {
        uint item = gl_LocalInvocationIndex + i * INVOCATIONS, peak = 0;
        if (!has_quad(item)) continue;
        uvec2 place = place_of(item);
        product_quads[place.x * (outputs / 4) + place.y] = gated_quad(item);
        [[unroll]] for (uint other = 0; other < 8; other++) peak = max(peak, peak_bits(gated_quad(item / 8 * 8 + other)));
        scales[i] = uintBitsToFloat(peak) / 127.0;
        ivec4 codes = to_codes(gated_quad(item), scales[i]);
        gated_sums[item] = codes.x + codes.y + codes.z + codes.w;
        if (quantize) quantized_words[codes_at(place.x, place.y / 8, outputs / 32) * 4 + item % 8] = pack_codes(codes);
    }
    barrier();
    [[unroll]] for (uint i = 0; i < GATED_ITEMS; i++) {
        uint item = gl_LocalInvocationIndex + i * INVOCATIONS;
        if (!quantize || item % 8 != 0 || !has_quad(item)) continue;
        ivec2 sums = ivec2(0);
        [[unroll]] for (uint other = 0; other < 8; other++) sums[other / 4] += gated_sums[item + other];
        uvec2 place = place_of(item);
        quantized_scales[scales_at(place.x, place.y / 8, outputs / 32)] = vec4(scales[i], sums.x + sums.y, sums);
    }
}

void multiply_gated() {
    for (uint turn = 0; turn < GROUP_OUTPUTS / OUTPUTS; turn++) {
        reads_up = false;
        multiply();
        barrier();
        reads_up = true;
        multiply();
        barrier();
        first_output += OUTPUTS;
        first_column += OUTPUTS;
    }
    first_output -= GROUP_OUTPUTS;
    first_column -= GROUP_OUTPUTS;
    emit_gated();
}
