// Rows on their way into a matrix product. Needs the push constant `quantize`.

// A matrix kernel has other bindings, and knows the panels already.
#ifndef VALUES_BINDING
#include "panels.glsl"
#define VALUES_BINDING 1
#define QUANTIZED_BINDING 2
#endif
// The invocations of a workgroup.
#ifndef WORKGROUP_LANES
#define WORKGROUP_LANES gl_WorkGroupSize.x
#endif

layout(binding = VALUES_BINDING) buffer Values { vec4 values[]; };
layout(binding = QUANTIZED_BINDING) writeonly buffer Quantized { uint quantized_words[]; };
layout(binding = QUANTIZED_BINDING) writeonly buffer QuantizedScales { vec4 quantized_scales[]; };

// Eight neighbouring lanes make a block. Its largest magnitude and its sums are exact in any order.
shared uint quad_peaks[WORKGROUP_LANES];
shared int quad_sums[WORKGROUP_LANES];

// Writes four elements of a row of `row_quads` times four. Every invocation must call this.
void emit(bool inside, uint row, uint quad, uint row_quads, vec4 x) {
    if (inside) values[row * row_quads + quad] = x;
    if (!quantize) return;

    quad_peaks[gl_LocalInvocationIndex] = peak_bits(x);
    barrier();
    uint peak = 0;
    [[unroll]] for (uint i = 0; i < 8; i++) peak = max(peak, quad_peaks[gl_LocalInvocationIndex / 8 * 8 + i]);
    float scale = uintBitsToFloat(peak) / 127.0;
    ivec4 codes = to_codes(x, scale);
    quad_sums[gl_LocalInvocationIndex] = codes.x + codes.y + codes.z + codes.w;
    barrier();
    if (!inside) return;

    quantized_words[codes_at(row, quad / 8, row_quads / 8) * 4 + quad % 8] = pack_codes(codes);
    if (quad % 8 != 0) return;
    ivec2 sums = ivec2(0);
    [[unroll]] for (uint i = 0; i < 8; i++) sums[i / 4] += quad_sums[gl_LocalInvocationIndex + i];
    quantized_scales[scales_at(row, quad / 8, row_quads / 8)] = vec4(scale, sums.x + sums.y, sums);
}
