// The rows and outputs of a matrix product that a workgroup takes, and where its products go.
// Needs the constant `INVOCATIONS`.

#include "routing.glsl"

layout(constant_id = 4) const uint ROWS = 16;
layout(constant_id = 5) const uint OUTPUTS = 64;
// The rows come from a job of the routing buffer, and the weights from its expert.
layout(constant_id = 6) const bool ROUTED = false;
// As `Fusion` in `fusion.rs`.
layout(constant_id = 17) const uint FUSION = 0;
const bool GATED = FUSION == 1, JOINED = FUSION == 2;
// The outputs of a gated workgroup are the same columns of two matrices: one block, which it can then quantise.
const uint COLUMNS = GATED ? 32 : OUTPUTS;

layout(binding = 3) buffer Products { float products[]; };
layout(binding = 4) readonly buffer Routing { uint routing[]; };
layout(binding = 5) writeonly buffer Second { float second_products[]; };
layout(binding = 6) writeonly buffer Third { float third_products[]; };
layout(binding = 7) writeonly buffer Fourth { float fourth_products[]; };

#define VALUES_BINDING 3
#define QUANTIZED_BINDING 8
#define WORKGROUP_LANES (GATED ? INVOCATIONS : 4)
#include "activations.glsl"

shared float gated[GATED ? ROWS * OUTPUTS : 4];

// The rows are numbers, or places in the routing order.
uint first_row, row_count;
// Which of the joined matrices this workgroup takes, where its bound weights start, and its outputs.
uint matrix, first_word, matrix_outputs;
// The first output, counted through those weights and through its own matrix.
uint first_output, first_column;

// Neighbouring groups share their weights, so that a cache can serve all but the first.
bool find_work() {
    if (GROUP >= end_group) return false;
    uint skipped = GROUP % row_blocks * ROWS, slice = GROUP / row_blocks;
    matrix = 0;
    [[unroll]] for (uint i = 0; i < (JOINED ? 3 : 0); i++) {
        uint slices = (joined_outputs[i] + OUTPUTS - 1) / OUTPUTS;
        if (matrix < i || slice < slices) continue;
        slice -= slices;
        matrix++;
    }
    first_word = first_words[matrix];
    matrix_outputs = JOINED ? joined_outputs[matrix] : outputs;
    first_row = skipped;
    row_count = rows;
    first_output = slice * COLUMNS;
    first_column = first_tile * TILE + first_output;
    if (ROUTED) {
        // `OUTPUTS` divides a tile, so that no group takes two experts.
        uint padded = (outputs + TILE - 1) / TILE * TILE, job = slice / (padded / OUTPUTS);
        if (job >= routing[job_count_at(choices)]) return false;
        first_column = slice % (padded / OUTPUTS) * OUTPUTS;
        uint among_all = routing[job_at(choices, job)] * padded + first_column;
        first_output = among_all - first_tile * TILE;
        first_row += routing[job_at(choices, job) + 1];
        row_count = routing[job_at(choices, job) + 2];
        if (among_all / TILE < first_tile || among_all / TILE >= end_tile || skipped >= row_count) return false;
    }
    row_count = min(row_count - skipped, ROWS);
    return true;
}

// The first word of the tile that holds this group's output `o`. Tiles past the last repeat it.
uint tile_of(uint o) {
    uint tile = OUTPUTS > TILE ? min((first_output + o) / TILE, end_tile - first_tile - 1) : first_output / TILE;
    return (GATED && o >= COLUMNS ? first_words.y : first_word) + tile * tile_words;
}

uint tile_lane_of(uint o) {
    return first_output % TILE + o % min(COLUMNS, TILE);
}

// Rows past the last repeat it.
uint output_row(uint r) {
    uint row = first_row + min(r, row_count - 1);
    return ROUTED ? routing[order_at(choices) + row] : row;
}

uint input_row(uint r) {
    return ROUTED ? output_row(r) / choices_per_input : output_row(r);
}

// Stores the product of this group's row `r` and output `o`, if it has them.
void store_product(uint r, uint o, float product) {
    if (r >= row_count) return;
    if (GATED) gated[r * OUTPUTS + o] = product;
    if (GATED || first_column + o >= matrix_outputs || first_tile + (first_output + o) / TILE >= end_tile) return;
    uint at = output_row(r) * matrix_outputs + first_column + o;
    if (matrix == 0) products[at] = accumulate ? products[at] + product : product;
    else if (matrix == 1) second_products[at] = product;
    else if (matrix == 2) third_products[at] = product;
    else fourth_products[at] = product;
}

vec4 gated_quad(uint at) {
    return vec4(gated[at], gated[at + 1], gated[at + 2], gated[at + 3]);
}

// Does the work of `swiglu.comp` on the stored products, with its bits. Every invocation must call this.
void emit_gated() {
    barrier();
    for (uint first = 0; first < ROWS * 8; first += INVOCATIONS) {
        uint item = first + gl_LocalInvocationIndex, r = min(item / 8, row_count - 1), at = r * OUTPUTS + item % 8 * 4;
        vec4 activations = silu(gated_quad(at)) * gated_quad(at + COLUMNS);
        emit(item / 8 < row_count, first_row + r, first_column / 4 + item % 8, outputs / 4, activations);
    }
}
