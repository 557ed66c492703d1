// Attention works in jobs: one block of a segment's rows against one chunk of keys. They are numbered block by block,
// and a wave of them fills the slots of the workspace.
// Needs the push constants `head_dim`, `heads`, `blocks` and `block_rows`.

// The first two slots take turns to carry a block's fold from one wave to the next.
const uint CARRY_SLOTS = 2;

struct Block {
    uint first_job;
    uint first_row;
    uint rows;
    uint first_chunk;
};

Block block_at(uint index) {
    uint at = blocks + index * 4;
    return Block(table[at], table[at + 1], table[at + 2], table[at + 3]);
}

// In vectors: a head's output, followed by (maximum, sum).
uint partial_at(uint slot, uint row, uint head) {
    return ((slot * block_rows + row) * heads + head) * (head_dim / 4 + 1);
}
