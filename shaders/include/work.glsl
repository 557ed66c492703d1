// The rows and outputs of a matrix product that a workgroup takes.
// Needs the constants `ROWS`, `OUTPUTS`, `ROUTED` and `GATED`.

#include "routing.glsl"

layout(binding = 4) readonly buffer Routing { uint routing[]; };

// A gated product ends by quantising, so its workgroup takes whole blocks of 32, in turns if need be.
const uint GROUP_OUTPUTS = GATED && OUTPUTS < 32 ? 32 : OUTPUTS;
// Its gates, and then its activations. Unused, it still takes 16 bytes, so that the arrays behind it stay aligned.
shared float gated[GATED ? ROWS * GROUP_OUTPUTS : 4];

// The rows are numbers, or places in the routing order.
uint first_row, row_count;
// The first output, counted through the bound weights and through its own matrix.
uint first_output, first_column;

// Neighbouring groups share their weights, so that a cache can serve all but the first.
bool find_work() {
    if (GROUP >= end_group) return false;
    uint skipped = GROUP % row_blocks * ROWS, slice = GROUP / row_blocks;
    first_row = skipped;
    row_count = rows;
    first_output = slice * GROUP_OUTPUTS;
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

// Rows past the last repeat it.
uint output_row(uint r) {
    uint row = first_row + min(r, row_count - 1);
    return ROUTED ? routing[order_at(choices) + row] : row;
}

uint input_row(uint r) {
    return ROUTED ? output_row(r) / choices_per_input : output_row(r);
}

bool has_product(uint r, uint o) {
    return r < row_count && first_column + o < outputs && first_tile + (first_output + o) / TILE < end_tile;
}

// Stores the product of this group's row `r` and output `o`, if it has them.
void store_product(uint r, uint o, float product) {
    if (!has_product(r, o)) return;
    if (GATED) {
        uint at = r * GROUP_OUTPUTS + (first_output + o) % GROUP_OUTPUTS;
        gated[at] = reads_up ? gated[at] * product : product * sigmoid(product);
        return;
    }
    uint at = output_row(r) * outputs + first_column + o;
    products[at] = accumulate ? products[at] + product : product;
}

// The same for four outputs, from a multiple of four.
void store_products(uint r, uint o, vec4 four) {
    if (GATED) {
        [[unroll]] for (uint i = 0; i < 4; i++) store_product(r, o + i, four[i]);
    } else if (outputs % 4 != 0) {
        [[dont_unroll]] for (uint i = 0; i < 4; i++) store_product(r, o + i, four[i]);
    } else if (has_product(r, o)) {
        uint at = (output_row(r) * outputs + first_column + o) / 4;
        product_quads[at] = accumulate ? product_quads[at] + four : four;
    }
}
