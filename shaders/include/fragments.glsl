// Products of integer weights by 8-bit cooperative matrices, whose sums are exact. A team decodes a few blocks into
// shared memory, and its subgroups multiply them in fragments of M outputs and N rows.
//
// Which lane holds which element of a fragment is the device's secret. So scales come as fragments too, loaded with a
// stride of 0, and floats travel as the bits of the dot products' own type.

const uint TEAM_LANES = INVOCATIONS / TEAMS, TEAM_SUBGROUPS = TEAM_LANES / SUBGROUP;
// The fragments of a subgroup along the outputs, the rows and a block.
const uint MS = OUTPUTS / (TEAM_SUBGROUPS / ROW_SUBGROUPS) / M, NS = ROWS / ROW_SUBGROUPS / N, KS = 32 / K;
// The blocks that a lane stages at a time.
const uint WEIGHT_ITEMS = OUTPUTS * STAGED / TEAM_LANES, INPUT_ITEMS = (ROWS * STAGED + TEAM_LANES - 1) / TEAM_LANES;

#define WeightCodes coopmat<int8_t, gl_ScopeSubgroup, M, K, gl_MatrixUseA>
#define InputCodes coopmat<int8_t, gl_ScopeSubgroup, K, N, gl_MatrixUseB>
#define Words coopmat<int, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator>
const int BY_ROW = gl_CooperativeMatrixLayoutRowMajor, BY_COLUMN = gl_CooperativeMatrixLayoutColumnMajor;

// A dot product that starts from this float's bits ends as the bits of this float plus itself. An exact subtraction then
// converts it. Folding that into the scaling would need a scale of few bits, and an `fma` that the device really fuses.
const float BIAS = 12582912.0;

// The vectors that 16 codes take. A fragment starts at a vector, so the narrowest leave half of theirs empty.
const uint HALF_VECTORS = K < 16 ? 2 : 1, FRAGMENT_VECTORS = K * HALF_VECTORS / 16;
// Halves with scales of their own have 16 zeros between them, so that a fragment of 32 columns can take either alone.
const uint BLOCK_VECTORS = (PARTS + 1) * HALF_VECTORS;
// In vectors. Odd strides spread the rows over the banks.
const uint WEIGHT_STRIDE = STAGED * BLOCK_VECTORS | 1, INPUT_STRIDE = STAGED * 2 * HALF_VECTORS | 1;
const uint INPUTS_AT = OUTPUTS * WEIGHT_STRIDE;
const uint CODE_VECTORS = INPUTS_AT + ROWS * INPUT_STRIDE;
// The sums leave through the same memory.
const uint SUM_VECTORS = (TEAMS > 1 ? ROWS * OUTPUTS : TEAM_SUBGROUPS * M * N) / 4;
const uint TEAM_VECTORS = CODE_VECTORS > SUM_VECTORS ? CODE_VECTORS : SUM_VECTORS;
// Scales, then offsets; the scale, then sums.
const uint WEIGHT_FACTORS = OFFSETS ? 2 * PARTS : PARTS, INPUT_FACTORS = OFFSETS ? 1 + PARTS : 1;

// Fragments must be aligned to 16 bytes. The factors are, since the size of every shared array is a multiple of that.
shared uvec4 staged[TEAMS * TEAM_VECTORS];
shared int weight_factors[TEAMS * STAGED * WEIGHT_FACTORS * OUTPUTS];
shared int input_factors[TEAMS * STAGED * INPUT_FACTORS * ROWS];

// This invocation's team and its lane in it, and where its subgroup's fragments start.
uint team, lane, own_output, own_row;
// What has been fetched for the next `DEPTH` runs of `STAGED` blocks.
PackedStep next_weights[DEPTH * WEIGHT_ITEMS];
Step next_inputs[DEPTH * INPUT_ITEMS];
Words sums[MS * NS];

// Stages 16 codes, as half number `index` of the block at `at`.
void put_codes(uint at, uint index, uvec4 codes) {
    staged[at + index * HALF_VECTORS] = codes;
    if (HALF_VECTORS > 1) staged[at + index * HALF_VECTORS + 1] = codes.zwzw;
}

vec4 staged_floats(uint at) {
    return uintBitsToFloat(staged[at]);
}

// A lane stages one output, and these blocks of a run.
uint weight_slot(uint item) {
    return lane / OUTPUTS + item * (TEAM_LANES / OUTPUTS);
}

uint weight_codes_at(uint output_index, uint slot) {
    return team * TEAM_VECTORS + output_index * WEIGHT_STRIDE + slot * BLOCK_VECTORS;
}

uint input_codes_at(uint row, uint slot) {
    return team * TEAM_VECTORS + INPUTS_AT + row * INPUT_STRIDE + slot * 2 * HALF_VECTORS;
}

uint weight_factors_at(uint slot, uint factor) {
    return ((team * STAGED + slot) * WEIGHT_FACTORS + factor) * OUTPUTS;
}

uint input_factors_at(uint slot, uint factor) {
    return ((team * STAGED + slot) * INPUT_FACTORS + factor) * ROWS;
}

void fetch_run(uint run, uint tile, uint tile_lane, uint step) {
    [[unroll]] for (uint i = 0; i < WEIGHT_ITEMS; i++) {
        next_weights[run * WEIGHT_ITEMS + i] = fetch_step(tile, tile_lane, step + weight_slot(i));
    }
    [[unroll]] for (uint i = 0; i < INPUT_ITEMS; i++) {
        uint item = (lane + i * TEAM_LANES) % (ROWS * STAGED);
        next_inputs[run * INPUT_ITEMS + i] = load_inputs(input_row(item % ROWS), step + item / ROWS);
    }
}

void clear_between_halves() {
    [[unroll]] for (uint i = 0; i < WEIGHT_ITEMS; i++) {
        put_codes(weight_codes_at(lane % OUTPUTS, weight_slot(i)), 1, uvec4(0));
    }
}

// `index` counts from the start of the header's group.
void stage_run(uint run, Header header, uint index) {
    [[unroll]] for (uint i = 0; i < WEIGHT_ITEMS; i++) {
        uint slot = weight_slot(i), at = weight_codes_at(lane % OUTPUTS, slot);
        Step weights = decode_step(next_weights[run * WEIGHT_ITEMS + i], header, index + slot);
        put_codes(at, 0, weights.v[0]);
        put_codes(at, PARTS, weights.v[1]);
        [[unroll]] for (uint f = 0; f < WEIGHT_FACTORS; f++) {
            weight_factors[weight_factors_at(slot, f) + lane % OUTPUTS] = int(weights.v[2][f * 2 / PARTS]);
        }
    }
    [[unroll]] for (uint i = 0; i < INPUT_ITEMS; i++) {
        uint item = lane + i * TEAM_LANES, row = item % ROWS, slot = item / ROWS;
        if (ROWS * STAGED % TEAM_LANES != 0 && slot >= STAGED) continue;
        Step x = next_inputs[run * INPUT_ITEMS + i];
        put_codes(input_codes_at(row, slot), 0, x.v[0]);
        put_codes(input_codes_at(row, slot), 1, x.v[1]);
        [[unroll]] for (uint f = 0; f < INPUT_FACTORS; f++) {
            input_factors[input_factors_at(slot, f) + row] = int(x.v[2][f == 0 ? 0 : f + PARTS - 1]);
        }
    }
}

void add_dots(inout Words sum, Words dots, Words scales, Words offsets, Words input_scales, Words input_sums) {
    [[unroll]] for (int i = 0; i < dots.length(); i++) {
        vec4 factors = intBitsToFloat(ivec4(scales[i], offsets[i], input_scales[i], input_sums[i]));
        float scaled_dot = fma(intBitsToFloat(dots[i]) - BIAS, factors.x, 0.0);
        sum[i] = floatBitsToInt(add_part(intBitsToFloat(sum[i]), scaled_dot, factors.y, factors.z, factors.w));
    }
}

void multiply_block(uint slot) {
    InputCodes codes[NS * KS];
    Words input_scales[NS];
    [[unroll]] for (uint n = 0; n < NS; n++) {
        [[unroll]] for (uint k = 0; k < KS; k++) {
            uint at = input_codes_at(own_row + n * N, slot) + k * FRAGMENT_VECTORS;
            coopMatLoad(codes[n * KS + k], staged, at, INPUT_STRIDE, BY_COLUMN);
        }
        coopMatLoad(input_scales[n], input_factors, input_factors_at(slot, 0) + own_row + n * N, 0, BY_ROW);
    }
    [[unroll]] for (uint part = 0; part < PARTS; part++) {
        const uint PART_KS = (KS + PARTS - 1) / PARTS;
        uint first_k = part * KS / PARTS;
        Words input_sums[NS];
        [[unroll]] for (uint n = 0; n < NS; n++) {
            uint at = input_factors_at(slot, 1 + part) + own_row + n * N;
            if (OFFSETS) coopMatLoad(input_sums[n], input_factors, at, 0, BY_ROW);
            else input_sums[n] = Words(0);
        }
        [[unroll]] for (uint m = 0; m < MS; m++) {
            uint first = own_output + m * M;
            WeightCodes weights[PART_KS];
            [[unroll]] for (uint k = 0; k < PART_KS; k++) {
                uint at = weight_codes_at(first, slot) + part * HALF_VECTORS + (first_k + k) * FRAGMENT_VECTORS;
                coopMatLoad(weights[k], staged, at, WEIGHT_STRIDE, BY_ROW);
            }
            Words scales, offsets = Words(0);
            coopMatLoad(scales, weight_factors, weight_factors_at(slot, part) + first, 0, BY_COLUMN);
            if (OFFSETS) coopMatLoad(offsets, weight_factors, weight_factors_at(slot, PARTS + part) + first, 0, BY_COLUMN);
            [[unroll]] for (uint n = 0; n < NS; n++) {
                Words dots = Words(floatBitsToInt(BIAS));
                [[unroll]] for (uint k = 0; k < PART_KS; k++) {
                    dots = coopMatMulAdd(weights[k], codes[n * KS + first_k + k], dots);
                }
                add_dots(sums[m * NS + n], dots, scales, offsets, input_scales[n], input_sums[n]);
            }
        }
    }
}
