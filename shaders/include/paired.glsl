// Dot products for a software device, whose cost is its number of instructions. One multiplication serves two weights:
// (a + 2^16 b)(y + 2^16 x) has ax + by in its upper half, and ay in its lower. The sums are exact, as in `add_dot_16`.
// Needs `sums`, `LANE_OUTPUTS` and `FETCHED`.

const uint LARGEST_WEIGHT =
    DTYPE == Q8_0 || DTYPE == IQ4_NL || DTYPE == IQ4_XS || HAS_CODEBOOK ? 128 : LOW_BITS + HIGH_BITS > 4 ? 32 : 16;
// With codes of at most 127, so many products can be added before the upper half would overflow.
const uint RUN_PAIRS = 128 / LARGEST_WEIGHT;
// Keeps the lower half positive, so that it borrows nothing from the upper.
const uint LOWER_BIAS = 0x8000u;

// A word's even or odd bytes, as a + 2^16 b.
uint pair_of(uint word, uint odd, bool is_signed) {
    uint bytes = (is_signed ? word ^ 0x80808080u : word) >> 8 * odd & 0x00ff00ffu;
    return is_signed ? bytes - 0x00800080u : bytes;
}

// `add_step` for row `r` and all of a lane's outputs. They take turns, so that their runs stay in registers.
void add_paired_step(uint r, Step weights[FETCHED], Step x) {
    const uint PART_PAIRS = 16 / PARTS;
    uint runs[LANE_OUTPUTS];
    int dots[LANE_OUTPUTS];
    [[unroll]] for (uint pair = 0; pair < 16; pair++) {
        uint word = x.v[pair / 8][pair / 2 % 4], codes = pair_of(word << 16 | word >> 16, pair % 2, true);
        [[unroll]] for (uint o = 0; o < LANE_OUTPUTS; o++) {
            if (pair % PART_PAIRS == 0) dots[o] = 0;
            if (pair % RUN_PAIRS == 0) runs[o] = LOWER_BIAS;
            runs[o] += pair_of(weights[o].v[pair / 8][pair / 2 % 4], pair % 2, !OFFSETS) * codes;
            if ((pair + 1) % RUN_PAIRS == 0) dots[o] += int(runs[o]) >> 16;
            if ((pair + 1) % PART_PAIRS != 0) continue;
            uint at = r * LANE_OUTPUTS + o;
            sums[at] = add_dot(sums[at], dots[o], pair / PART_PAIRS, weights[o], x);
        }
    }
}
