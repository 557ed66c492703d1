// The layout of quantised activations, in vectors. Rows go in panels of 16, and a panel block by block. A block has
// each row's 32 codes, then each row's scale and the sums of its codes: of all, and of each half.

const uint PANEL_ROWS = 16;
const uint PANEL_BLOCK_VECTORS = 3 * PANEL_ROWS;

uint panel_block_at(uint row, uint block, uint row_blocks) {
    return (row / PANEL_ROWS * row_blocks + block) * PANEL_BLOCK_VECTORS;
}

uint codes_at(uint row, uint block, uint row_blocks) {
    return panel_block_at(row, block, row_blocks) + row % PANEL_ROWS * 2;
}

uint scales_at(uint row, uint block, uint row_blocks) {
    return panel_block_at(row, block, row_blocks) + 2 * PANEL_ROWS + row % PANEL_ROWS;
}
