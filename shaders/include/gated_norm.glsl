// The norm that follows the delta rule. Needs `activations.glsl` and the push constant `eps`.

layout(binding = 3) readonly buffer Gate { vec4 gate[]; };
layout(binding = 4) readonly buffer Weight { vec4 weight[]; };

shared float squares[WORKGROUP_LANES];

// Neighbouring invocations have four elements each of a head of `head_quads` times four. Every one must call this.
vec4 gated_norm(vec4 x, vec4 factors, vec4 gates, uint head_quads) {
    squares[gl_LocalInvocationIndex] = add_products(0.0, x, x);
    barrier();
    vec4 sums = vec4(0.0);
    uint first = gl_LocalInvocationIndex - gl_LocalInvocationIndex % head_quads;
    for (uint i = first; i < first + head_quads; i += 4) {
        sums += vec4(squares[i], squares[i + 1], squares[i + 2], squares[i + 3]);
    }
    // A head's size is a power of two, so this is its exact inverse, on any device.
    float inverse = uintBitsToFloat(127 - findMSB(4 * head_quads) << 23);
    return x * inversesqrt(((sums.x + sums.y) + (sums.z + sums.w)) * inverse + eps) * factors * silu(gates);
}
