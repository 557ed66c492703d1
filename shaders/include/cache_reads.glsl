// How attention reads keys and values. Needs `page.glsl`.

layout(binding = 3) readonly buffer Keys { uint key_words[]; };
layout(binding = 3) readonly buffer KeyPairs { uvec2 key_pairs[]; };
layout(binding = 3) readonly buffer KeyQuads { uvec4 key_quads[]; };
layout(binding = 4) readonly buffer Values { uint value_words[]; };
layout(binding = 4) readonly buffer ValuePairs { uvec2 value_pairs[]; };

vec4 unpack_halves(uvec2 words) {
    return vec4(unpack_half_pair(words.x), unpack_half_pair(words.y));
}

vec4 unpack_scaled(uint codes, uint scales, uint key) {
    return vec4(unpack_codes(codes)) * unpack_half_pair(scales >> key % 2 * 16).x;
}

// The eight elements from `quad + later` on, where `later` is 0 or `quad` starts a block of 32. So written, the
// compiler loads a block's scale once.
uvec4 fetch_key(uint page, uint key, uint quad, uint later) {
    uint at = page + key_word(key, quad + later), scale_at = page + scale_word(key, quad + later / 8 * 8);
    return Q8_0 ? uvec4(key_pairs[at / 2], key_words[scale_at], 0) : key_quads[at / 4];
}

// Eight elements.
mat2x4 unpack_key(uvec4 words, uint key) {
    if (Q8_0) return mat2x4(unpack_scaled(words.x, words.z, key), unpack_scaled(words.y, words.z, key));
    return mat2x4(unpack_halves(words.xy), unpack_halves(words.zw));
}

// The value of `key + later`, where `later` is 0 or `key` is even: two keys share a word of scales.
uvec2 fetch_value(uint page, uint key, uint later, uint quad) {
    uint at = page + value_word(key + later, quad), scale_at = page + scale_word(key, quad) + later / 2;
    return Q8_0 ? uvec2(value_words[at], value_words[scale_at]) : value_pairs[at / 2];
}

vec4 unpack_value(uvec2 words, uint key) {
    return Q8_0 ? unpack_scaled(words.x, words.y, key) : unpack_halves(words);
}
