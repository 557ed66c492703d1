#version 460
// One KV head against a tile of the queries that share it. A team of 64 lanes takes a page: a lane per key for the
// scores, then a lane per four elements for the output. A block's tiles are neighbouring groups, and share keys in the
// cache.
#include "include/common.glsl"

layout(local_size_x = 64, local_size_y_id = 3) in;
layout(constant_id = 1) const uint QUERIES = 4;
layout(constant_id = 2) const uint HEAD_DIM = 256;
// Not gl_WorkGroupSize.y: older MoltenVK cannot size an array by that.
layout(constant_id = 3) const uint TEAMS = 1;
// The loads of keys that are in flight together, which divides those of a key. Values are half as wide.
layout(constant_id = 4) const uint AHEAD = 1;
// `Reach` in `kernel.rs`: whether a group takes a chunk, one of its pages, or all chunks in turn.
layout(constant_id = 5) const uint REACH = 0;
const bool TAKES_PAGE = REACH == 1, TAKES_CONTEXT = REACH == 2;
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
#include "include/jobs.glsl"
#include "include/page.glsl"
#include "include/cache_reads.glsl"
#include "include/partials.glsl"

layout(binding = 1) buffer Partials { vec4 partials[]; };
layout(binding = 2) readonly buffer Queries { vec4 queries[]; };

const uint QUADS = HEAD_DIM / 4, CHUNK = CHUNK_PAGES * PAGE;
// What a group takes at a time.
const uint PAGES = TAKES_PAGE ? 1 : CHUNK_PAGES, KEYS = PAGES * PAGE;
// Queries go in fours through the softmax.
const uint FOURS = QUERIES / 4;
// A page's maximum and sum are taken over so many interleaved runs of keys, and then over the runs.
const uint RUNS = 4;
// The weight of a key that a query does not see.
const float MASKED = -1.0;
// The tile's queries, and later its outputs.
shared vec4 tile[QUERIES * QUADS];
// Scores, and later their exponentials.
shared vec4 weights[FOURS * KEYS];
shared vec4 run_tops[FOURS * PAGES * RUNS];
shared vec4 run_sums[FOURS * PAGES * RUNS];
// For each query: the keys that it sees, its pages' factors, and the (maximum, sum) of its chunk and of those before.
shared uvec2 spans[QUERIES];
shared vec4 factors[QUERIES];
shared vec2 totals[QUERIES];
shared vec2 earlier_totals[QUERIES];

Block block;
Segment segment;
uint first_query, kv_head, first_key;
// The keys that the tile's queries see in the cache's own order.
uvec2 seen_by_any, seen_by_all;

#define TEAM (TEAMS > 1 ? gl_LocalInvocationID.y : 0)

// The (row in the block, head) of a query. A tile is padded with copies of the block's last one.
uvec2 query_of(uint q) {
    uint query = min(first_query + q, block.rows * ratio - 1);
    return uvec2(query / ratio, (first_head + kv_head) * ratio + query % ratio);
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

uint page_at(uint page) {
    return page_of(first_key + page * PAGE);
}

float add_score(float sum, mat2x4 key, uint q, uint quad) {
    return add_products(add_products(sum, key[0], tile[q * QUADS + quad]), key[1], tile[q * QUADS + quad + 1]);
}

void score(uint page, uint key, inout vec4 scores[FOURS]) {
    [[dont_unroll]] for (uint first = 0; first < QUADS; first += 2 * AHEAD) {
        uvec4 fetched[AHEAD];
        [[unroll]] for (uint i = 0; i < AHEAD; i++) fetched[i] = fetch_key(page, key, first, 2 * i);
        [[unroll]] for (uint i = 0; i < AHEAD; i++) {
            mat2x4 elements = unpack_key(fetched[i], key);
            [[unroll]] for (uint q = 0; q < QUERIES; q++) {
                scores[q / 4][q % 4] = add_score(scores[q / 4][q % 4], elements, q, first + 2 * i);
            }
        }
    }
}

// Keys outside `keys` may hold anything, and so may one that only a later row sees.
void add_values(uint page, uvec2 keys, bool some_masked, inout vec4 outputs[QUERIES]) {
    const uint VALUES_AHEAD = 2 * AHEAD;
    uint start = page_at(page);
    [[dont_unroll]] for (uint first = keys.x / VALUES_AHEAD * VALUES_AHEAD; first < keys.y; first += VALUES_AHEAD) {
        uvec2 fetched[VALUES_AHEAD];
        [[unroll]] for (uint i = 0; i < VALUES_AHEAD; i++) fetched[i] = fetch_value(start, first, i);
        [[unroll]] for (uint i = 0; i < VALUES_AHEAD; i++) {
            vec4 value = unpack_value(fetched[i], i);
            [[unroll]] for (uint q = 0; q < QUERIES; q++) {
                float weight = weights[q / 4 * KEYS + page * PAGE + first + i][q % 4];
                bool is_masked = some_masked && (weight == MASKED || first + i >= keys.y);
                outputs[q] = mix(fma(vec4(weight), value, outputs[q]), outputs[q], bvec4(is_masked));
            }
        }
    }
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

#include "include/branches.glsl"

vec4 top_of(uint four, uint page) {
    vec4 top = vec4(LOWEST);
    [[unroll]] for (uint run = 0; run < RUNS; run++) top = max(top, run_tops[(four * PAGES + page) * RUNS + run]);
    return top;
}

vec4 sum_of(uint four, uint page) {
    vec4 sum = vec4(0.0);
    [[unroll]] for (uint run = 0; run < RUNS; run++) sum += run_sums[(four * PAGES + page) * RUNS + run];
    return sum;
}

// Fills `weights` with scores.
void score_keys(bool has_branches) {
    [[unroll]] for (uint i = 0; i < QUERIES / TEAMS; i++) {
        uint q = TEAM + i * TEAMS, source = ((block.first_row + query_of(q).x) * heads + query_of(q).y) * QUADS;
        if (LANE < QUADS) tile[q * QUADS + LANE] = queries[source + LANE];
    }
    barrier();
    for (uint page = TEAM; page < PAGES; page += TEAMS) {
        vec4 scores[FOURS];
        [[unroll]] for (uint four = 0; four < FOURS; four++) scores[four] = vec4(0.0);
        uvec2 keys = keys_in(page, seen_by_any);
        if (LANE >= keys.x && LANE < keys.y) score(page_at(page), LANE, scores);
        [[unroll]] for (uint four = 0; four < FOURS; four++) {
            uint key = page * PAGE + LANE;
            weights[four * KEYS + key] = mix(vec4(LOWEST), scores[four], seen_by(four, key));
        }
    }
    barrier();
    if (has_branches) {
        for (uint four = TEAM; four < FOURS; four += TEAMS) score_ancestors(four);
        barrier();
    }
}

// Turns the scores into exponentials, each page by its own maximum. The next barrier publishes `run_sums`.
void weigh_keys() {
    bool leads_run = TEAM == 0 && LANE < FOURS * PAGES * RUNS;
    uint run_start = LANE / RUNS * PAGE + LANE % RUNS;
    if (leads_run) {
        vec4 top = vec4(LOWEST);
        for (uint key = 0; key < PAGE; key += RUNS) top = max(top, weights[run_start + key]);
        run_tops[LANE] = top;
    }
    barrier();
    for (uint page = TEAM; page < PAGES; page += TEAMS) {
        [[unroll]] for (uint four = 0; four < FOURS; four++) {
            uint key = page * PAGE + LANE, at = four * KEYS + key;
            weights[at] = mix(vec4(MASKED), exp_of_negative(weights[at] - top_of(four, page)), seen_by(four, key));
        }
    }
    if (TEAM == 0 && LANE < QUERIES) {
        vec4 tops = vec4(LOWEST);
        [[unroll]] for (uint page = 0; page < PAGES; page++) tops[page] = top_of(LANE / 4, page)[LANE % 4];
        factors[LANE] = page_factors(tops, totals[LANE].x);
    }
    barrier();
    if (leads_run) {
        vec4 sum = vec4(0.0);
        for (uint key = 0; key < PAGE; key += RUNS) {
            vec4 weight = weights[run_start + key];
            sum = mix(sum + weight, sum, equal(weight, vec4(MASKED)));
        }
        run_sums[LANE] = sum;
    }
}

// Fills `tile` with outputs, to which the teams add their pages in turn.
void add_pages(bool has_branches) {
    for (uint first_page = 0; first_page < PAGES; first_page += TEAMS) {
        uint page = first_page + TEAM;
        vec4 outputs[QUERIES];
        [[unroll]] for (uint q = 0; q < QUERIES; q++) outputs[q] = vec4(0.0);
        uvec2 keys = keys_in(page, seen_by_any);
        if (LANE < QUADS && keys.x < keys.y) {
            if (keys_in(page, seen_by_all) == uvec2(0, PAGE)) add_values(page, keys, false, outputs);
            else add_values(page, keys, true, outputs);
        }
        if (LANE < QUADS && has_branches) add_ancestors(page, outputs);
        for (uint turn = 0; turn < TEAMS; turn++) {
            if (turn == TEAM && LANE < QUADS) {
                [[unroll]] for (uint q = 0; q < QUERIES; q++) {
                    uint at = q * QUADS + LANE;
                    tile[at] = TAKES_PAGE ? outputs[q] : add_page(page, tile[at], outputs[q], factors[q][page]);
                }
            }
            barrier();
        }
    }
}

uint result_at(uint slot, uint q) {
    return partial_at(CARRY_SLOTS + slot, query_of(q).x, query_of(q).y);
}

// Folds the keys from `first_key` on into the slot, since registers are short. A lane reads back only its own words.
// `folded` has the totals of the query that a lane leads.
void attend(uint slot, inout Partial folded) {
    bool has_branches = segment.paths != NONE && segment.position < first_key + KEYS;
    score_keys(has_branches);
    weigh_keys();
    add_pages(has_branches);

    uint real_queries = min(QUERIES, block.rows * ratio - first_query);
    if (TEAM == 0 && LANE < real_queries) {
        vec4 sums = vec4(0.0);
        [[unroll]] for (uint page = 0; page < PAGES; page++) sums[page] = sum_of(LANE / 4, page)[LANE % 4];
        totals[LANE].y = TAKES_PAGE ? sums.x : chunk_sum(sums, factors[LANE]);
        earlier_totals[LANE] = vec2(folded.top, folded.sum);
        Partial own = Partial(vec4(0.0), totals[LANE].x, totals[LANE].y);
        folded = TAKES_CONTEXT ? fold(folded, own) : own;
        partials[result_at(slot, LANE) + QUADS] = vec4(folded.top, folded.sum, 0.0, 0.0);
    }
    if (TAKES_CONTEXT) barrier();
    // No barrier need follow: a lane next writes only the parts of `tile` that it reads here.
    for (uint q = TEAM; q < real_queries && LANE < QUADS; q += TEAMS) {
        uint at = result_at(slot, q) + LANE;
        vec4 values = tile[q * QUADS + LANE];
        if (TAKES_CONTEXT) {
            Partial earlier = Partial(partials[at], earlier_totals[q].x, earlier_totals[q].y);
            values = fold(earlier, Partial(values, totals[q].x, totals[q].y)).values;
        }
        partials[at] = values;
    }
}

void main() {
    if (GROUP >= end_group) return;
    const uint JOB_SLOTS = CHUNK / KEYS;
    uint slot = GROUP / tiles / head_count, job = first_job + slot / JOB_SLOTS;
    first_query = GROUP % tiles * QUERIES;
    kv_head = GROUP / tiles % head_count;
    block = block_of_job(job);
    if (first_query >= block.rows * ratio) return;
    segment = segment_of_row(row_map, block.first_row);
    bool is_tree = segment.paths != NONE;
    uvec2 earliest = span_at(is_tree ? 0 : row_of(0)), latest = span_at(row_of(QUERIES - 1));
    seen_by_any = uvec2(earliest.x, latest.y);
    seen_by_all = uvec2(latest.x, earliest.y);
    // From where a tree begins, each query has keys of its own.
    if (is_tree) seen_by_any.y = seen_by_all.y = segment.position;
    if (TEAM == 0 && LANE < QUERIES) spans[LANE] = span_of(LANE);

    Partial folded = NO_KEYS;
    first_key = (block.first_chunk + job - block.first_job) * CHUNK + slot % JOB_SLOTS * PAGE;
    do {
        attend(slot, folded);
        first_key += CHUNK;
    } while (TAKES_CONTEXT && first_key < latest.y);
}
