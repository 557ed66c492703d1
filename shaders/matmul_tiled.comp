#version 460
// A tile of weights times many rows, for prefill on a GPU. Decoded weights and activations meet in shared memory, and
// each invocation keeps 4 x 4 products. The sums are those of `matmul.comp`, bit for bit.
#ifdef PACKED_DOT
#extension GL_EXT_integer_dot_product : require
#endif
#include "include/common.glsl"

layout(local_size_x_id = 5) in;
layout(constant_id = 4) const uint ROWS = 32;

layout(push_constant) uniform Parameters {
    GROUP_RANGE;
    uint cols;
    uint segments;
    uint outputs;
    bool accumulate;
    uint rows;
    uint row_blocks;
    uint tile_words;
    uint first_tile;
};

#include "include/weights.glsl"
#include "include/product.glsl"

// The steps in shared memory at a time.
const uint STAGED = 2;
shared uvec4 staged_weights[STAGED * STEP_VECTORS * TILE];
shared uvec4 staged_inputs[STAGED * STEP_VECTORS * ROWS];

void stage(uint tile, uint first_row, Header header, uint first_step, uint end_step) {
    if (LANE < STAGED * TILE) {
        Step step = load_weights(tile, LANE % TILE, header, min(first_step + LANE / TILE, end_step - 1));
        [[unroll]] for (uint i = 0; i < STEP_VECTORS; i++) {
            staged_weights[(LANE / TILE * STEP_VECTORS + i) * TILE + LANE % TILE] = step.v[i];
        }
    }
    // The last invocations, which have no weights to decode in a large workgroup.
    uint item = gl_WorkGroupSize.x - 1 - LANE;
    if (item < STAGED * ROWS) {
        Step step = load_inputs(min(first_row + item % ROWS, rows - 1), min(first_step + item / ROWS, end_step - 1));
        [[unroll]] for (uint i = 0; i < STEP_VECTORS; i++) {
            staged_inputs[(item / ROWS * STEP_VECTORS + i) * ROWS + item % ROWS] = step.v[i];
        }
    }
}

void multiply(uint slot, inout vec4 sums[4]) {
    Step x[4];
    [[unroll]] for (uint r = 0; r < 4; r++) {
        [[unroll]] for (uint i = 0; i < STEP_VECTORS; i++) {
            x[r].v[i] = staged_inputs[(slot * STEP_VECTORS + i) * ROWS + LANE / 16 * 4 + r];
        }
    }
    [[unroll]] for (uint c = 0; c < 4; c++) {
        Step weights;
        [[unroll]] for (uint i = 0; i < STEP_VECTORS; i++) {
            weights.v[i] = staged_weights[(slot * STEP_VECTORS + i) * TILE + c * 16 + LANE % 16];
        }
        [[unroll]] for (uint r = 0; r < 4; r++) sums[r][c] = add_step(sums[r][c], weights, x[r]);
    }
}

void main() {
    if (GROUP >= end_group) return;
    uint first_row = GROUP % row_blocks * ROWS, tile = GROUP / row_blocks;
    precise vec4 totals[4] = vec4[](vec4(0.0), vec4(0.0), vec4(0.0), vec4(0.0));
    for (uint segment = 0; segment < segments; segment++) {
        vec4 sums[4] = vec4[](vec4(0.0), vec4(0.0), vec4(0.0), vec4(0.0));
        uint end = first_group_of(segment + 1);
        for (uint group = first_group_of(segment); group < end; group++) {
            Header header = load_header(tile * tile_words, LANE % TILE, group);
            uint end_step = min((group + 1) * GROUP_STEPS, cols / STEP_COLS);
            for (uint step = group * GROUP_STEPS; step < end_step; step += STAGED) {
                stage(tile * tile_words, first_row, header, step, end_step);
                barrier();
                [[dont_unroll]] for (uint slot = 0; slot < min(STAGED, end_step - step); slot++) multiply(slot, sums);
                barrier();
            }
        }
        [[unroll]] for (uint r = 0; r < 4; r++) totals[r] += sums[r];
    }
    [[unroll]] for (uint r = 0; r < 4; r++) {
        [[unroll]] for (uint c = 0; c < 4; c++) {
            uint row = first_row + LANE / 16 * 4 + r, column = (first_tile + tile) * TILE + c * 16 + LANE % 16;
            if (row < rows && column < outputs) store_product(row, column, totals[r][c]);
        }
    }
}
