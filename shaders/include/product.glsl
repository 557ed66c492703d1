// The arithmetic that all matrix kernels share, and with it the order of every float sum: a segment adds its steps
// from left to right, starting at zero, and the segments are then added from left to right.
// Needs the push constants `cols`, `segments`, `outputs` and `accumulate`.

layout(binding = 2) readonly buffer Inputs { uvec4 inputs[]; };
layout(binding = 3) buffer Products { float products[]; };

uint first_group_of(uint segment) {
    return segment * ((cols + 255) / 256) / segments;
}

Step load_inputs(uint row, uint index) {
    Step step = Step(uvec4[](uvec4(0), uvec4(0), uvec4(0), uvec4(0)));
    uint at = (row * (cols / STEP_COLS) + index) * STEP_VECTORS;
    [[unroll]] for (uint i = 0; i < STEP_VECTORS; i++) step.v[i] = inputs[at + i];
    return step;
}

// Exact, so the two forms give equal bits.
int dot_16(uvec4 weights, uvec4 codes) {
    int sum = 0;
    [[unroll]] for (uint i = 0; i < 4; i++) {
#ifdef PACKED_DOT
        sum += dotPacked4x8EXT(int(weights[i]), int(codes[i]));
#else
        ivec4 terms = unpack_codes(weights[i]) * unpack_codes(codes[i]);
        sum += terms.x + terms.y + terms.z + terms.w;
#endif
    }
    return sum;
}

float add_step(float before, Step weights, Step x) {
    precise float sum = before;
    if (!INTEGER) {
        [[unroll]] for (uint i = 0; i < 4; i++) {
            sum = add_products(sum, uintBitsToFloat(weights.v[i]), uintBitsToFloat(x.v[i]));
        }
        return sum;
    }
    ivec2 dots = ivec2(dot_16(weights.v[0], x.v[0]), dot_16(weights.v[1], x.v[1]));
    if (HALF_SCALES) dots *= half_scales(weights);
    vec4 own = uintBitsToFloat(weights.v[2]), other = uintBitsToFloat(x.v[2]);
    // MoltenVK turns a precise multiply into a call that cannot be inlined, and leaves fma alone.
    sum = fma(float(dots.x + dots.y), fma(own.x, other.x, 0.0), sum);
    if (BLOCK_OFFSET) sum = fma(own.z, other.y, sum);
    if (DTYPE == Q2_K) sum = fma(own.w, other.w, fma(own.z, other.z, sum));
    return sum;
}

void store_product(uint row, uint column, float product) {
    uint at = row * outputs + column;
    if (accumulate) product += products[at];
    products[at] = product;
}
