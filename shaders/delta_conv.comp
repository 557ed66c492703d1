#version 460
// The delta net's convolution for one head of one row, with the norm of queries and keys and the gates of values.
// A row of `mixed` is the channels, then (decay, beta) per value head. A record row is the raw channels, then the same.
#include "include/common.glsl"

layout(local_size_x = 32) in;
layout(push_constant) uniform Parameters {
    GROUP_RANGE;
    uint row_map;
    uint head_dim;
    uint key_heads;
    uint value_heads;
    uint mixed_words;
    uint record_words;
};

#include "include/reduce.glsl"

layout(binding = 1) writeonly buffer Mixed { vec4 mixed[]; };
layout(binding = 1) writeonly buffer MixedPairs { vec2 mixed_pairs[]; };
layout(binding = 2) writeonly buffer Record { vec4 record[]; };
layout(binding = 2) writeonly buffer RecordPairs { vec2 record_pairs[]; };
layout(binding = 3) readonly buffer Inputs { vec4 inputs[]; };
layout(binding = 4) readonly buffer Windows { vec4 windows[]; };
layout(binding = 5) readonly buffer Conv { mat4 conv[]; };
layout(binding = 6) readonly buffer Alpha { float alpha[]; };
layout(binding = 7) readonly buffer Beta { float beta[]; };
layout(binding = 8) readonly buffer Decay { float decay[]; };
layout(binding = 9) readonly buffer DtBias { float dt_bias[]; };

void main() {
    if (GROUP >= end_group) return;
    uint all_heads = 2 * key_heads + value_heads, row = GROUP / all_heads, head = GROUP % all_heads;
    uint quads = all_heads * head_dim / 4, quad = head * head_dim / 4 + LANE;
    bool inside = LANE < head_dim / 4;
    Segment segment = segment_of_row(row_map, row);
    uint own = row - segment.first_row;

    precise vec4 y = vec4(0.0);
    vec4 x;
    if (inside) {
        mat4 taps = transpose(conv[quad]);
        [[unroll]] for (uint tap = 0; tap < 4; tap++) {
            x = vec4(0.0);
            if (own + tap >= 3) x = inputs[(row + tap - 3) * quads + quad];
            else if (segment.position > 0) x = windows[(segment.state * 3 + own + tap) * quads + quad];
            y = fma(taps[tap], x, y);
        }
        y = silu(y);
    }
    float scale = inversesqrt(workgroup_sum(add_products(0.0, y, y)) + 1e-6);
    if (head < key_heads) scale *= inversesqrt(float(head_dim));
    if (head < 2 * key_heads) y *= scale;
    if (!inside) return;

    uint mixed_at = row * mixed_words / 4, record_at = (segment.record + own) * (record_words / 4);
    mixed[mixed_at + quad] = y;
    if (segment.record != NONE) {
        record[record_at + quad] = x;
        record[record_at + quads + quad] = y;
    }
    if (LANE > 0 || head < 2 * key_heads) return;
    head -= 2 * key_heads;
    float dt = alpha[row * value_heads + head] + dt_bias[head];
    vec2 gates = vec2(exp(decay[head] * (dt > 20.0 ? dt : log_1p(exp(dt)))), sigmoid(beta[row * value_heads + head]));
    mixed_pairs[(mixed_at + quads) * 2 + head] = gates;
    if (segment.record != NONE) record_pairs[(record_at + 2 * quads) * 2 + head] = gates;
}
