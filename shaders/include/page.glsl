// The layout of a KV page. Needs the push constant `head_dim`.
//
// Keys lie as [head_dim / 8, key, 8], since a lane takes one key, and values as [key, head_dim], since a lane takes
// four elements. Q8_0 follows its codes with f16 scales as [head_dim / 32, key].

layout(constant_id = 0) const bool Q8_0 = false;

// The words that hold four elements.
const uint QUAD_WORDS = Q8_0 ? 1 : 2;

uint page_words() {
    return head_dim * (Q8_0 ? 17 : 32);
}

uint key_word(uint key, uint quad) {
    return ((quad / 2 * PAGE + key) * 2 + quad % 2) * QUAD_WORDS;
}

uint value_word(uint key, uint quad) {
    return (key * (head_dim / 4) + quad) * QUAD_WORDS;
}

// Even keys have the low half of this word, and odd keys the high half.
uint scale_word(uint key, uint quad) {
    return head_dim * 16 + (quad / 8 * PAGE + key) / 2;
}
