// The queries and the keys that a workgroup of attention takes. Where a block has several tiles of queries, they are
// neighbouring groups, and share keys in the cache.

layout(local_size_x = 64, local_size_y_id = 3) in;
layout(constant_id = 1) const uint QUERIES = 4;
layout(constant_id = 2) const uint HEAD_DIM = 256;
// Not gl_WorkGroupSize.y: older MoltenVK cannot size an array by that.
layout(constant_id = 3) const uint TEAMS = 1;
layout(push_constant) uniform Parameters {
    GROUP_RANGE;
    uint heads;
    uint blocks;
    uint block_rows;
    uint first_block;
    uint end_block;
    uint first_job;
    uint row_map;
    uint ratio;
    uint tiles;
    bool causal;
    uint window;
    bool anchored;
    // The KV heads in the bound buffers.
    uint first_head;
    uint head_count;
    uint part_words;
};

#define head_dim HEAD_DIM
#include "jobs.glsl"
#include "page.glsl"
#include "cache_reads.glsl"

layout(binding = 1) writeonly buffer Partials { vec4 partials[]; };
layout(binding = 2) readonly buffer Queries { vec4 queries[]; };

const uint QUADS = HEAD_DIM / 4;
// A group takes one chunk of keys.
const uint PAGES = 4, CHUNK = PAGES * PAGE;
// Queries go in fours through the softmax.
const uint FOURS = QUERIES / 4;
// The weight of a key that a query does not see.
const float MASKED = -1.0;
// The keys that each query sees. The first barrier publishes them.
shared uvec2 spans[QUERIES];

Block block;
Segment segment;
uint slot, first_query, real_queries, kv_head, first_key;
// The keys that the tile's queries see in the cache's own order.
uvec2 seen_by_any, seen_by_all;

#define TEAM (TEAMS > 1 ? gl_LocalInvocationID.y : 0)

// The (row in the block, head) of a query. A tile is padded with copies of the block's last one.
uvec2 query_of(uint q) {
    uint query = min(first_query + q, block.rows * ratio - 1);
    return uvec2(query / ratio, (first_head + kv_head) * ratio + query % ratio);
}

uint query_at(uint q) {
    return ((block.first_row + query_of(q).x) * heads + query_of(q).y) * QUADS;
}

// In the segment.
uint row_of(uint q) {
    return block.first_row - segment.first_row + query_of(q).x;
}

// The keys that a row of this depth sees.
uvec2 span_at(uint depth) {
    uint position = segment.position + depth;
    uint end = causal ? position + 1 : min(segment.position + segment.rows, anchored ? NONE : position + window);
    return uvec2(max((anchored ? segment.position : position) + 1, window) - window, end);
}

uvec2 span_of(uint q) {
    return span_at(segment.paths == NONE ? row_of(q) : table[table[segment.paths + row_of(q)]]);
}

// The keys of one of the group's pages that lie in `span`.
uvec2 keys_in(uint page, uvec2 span) {
    uint start = first_key + page * PAGE;
    return clamp(span, start, start + PAGE) - start;
}

uint page_of(uint position) {
    return kv_head * part_words + table[segment.pages + position / PAGE] * page_words();
}

Block block_of_job(uint job) {
    uint low = first_block, high = end_block;
    while (high - low > 1) {
        uint middle = (low + high) / 2;
        if (block_at(middle).first_job <= job) low = middle;
        else high = middle;
    }
    return block_at(low);
}

bvec4 seen_by(uint four, uint key) {
    bvec4 seen;
    [[unroll]] for (uint i = 0; i < 4; i++) {
        uvec2 span = spans[four * 4 + i];
        seen[i] = first_key + key >= span.x && first_key + key < span.y;
    }
    return seen;
}

vec4 add_unless_masked(vec4 sum, float weight, vec4 value) {
    return mix(fma(vec4(weight), value, sum), sum, bvec4(weight == MASKED));
}

// The values of a chunk's pages up to `page`, from those before it.
vec4 add_page(uint page, vec4 earlier, vec4 values, float factor) {
    return page == 0 ? values * factor : fma(values, vec4(factor), earlier);
}

// What brings each of a chunk's pages from its own maximum to the chunk's.
vec4 page_factors(vec4 tops, out float top) {
    top = max(max(tops.x, tops.y), max(tops.z, tops.w));
    return exp_of_negative(tops - top);
}

float chunk_sum(vec4 sums, vec4 factors) {
    return add_products(0.0, sums, factors);
}

uint result_at(uint q) {
    return partial_at(CARRY_SLOTS + slot, query_of(q).x, query_of(q).y);
}

// Whether some of the keys at hand differ from query to query.
bool reaches_tree() {
    return segment.paths != NONE && segment.position < first_key + CHUNK;
}

bool find_tile() {
    if (GROUP >= end_group) return false;
    slot = GROUP / tiles / head_count;
    uint job = first_job + slot;
    first_query = GROUP % tiles * QUERIES;
    kv_head = GROUP / tiles % head_count;
    block = block_of_job(job);
    if (first_query >= block.rows * ratio) return false;
    real_queries = min(QUERIES, block.rows * ratio - first_query);
    first_key = (block.first_chunk + job - block.first_job) * CHUNK;
    segment = segment_of_row(row_map, block.first_row);

    bool is_tree = segment.paths != NONE;
    uvec2 earliest = span_at(is_tree ? 0 : row_of(0)), latest = span_at(row_of(QUERIES - 1));
    seen_by_any = uvec2(earliest.x, latest.y);
    seen_by_all = uvec2(latest.x, earliest.y);
    // From where a tree begins, each query has keys of its own.
    if (is_tree) seen_by_any.y = seen_by_all.y = segment.position;
    uint q = TEAM * 64 + LANE;
    if (q < QUERIES) spans[q] = span_of(q);
    return true;
}
