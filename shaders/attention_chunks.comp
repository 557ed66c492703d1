#version 460
// One chunk of one KV head against a tile of the queries that share it. A team of 64 lanes takes a page: a lane per key
// for the scores, then a lane per four elements for the output. The pages' outputs are added in order.
// A block's tiles are neighbouring groups, and share keys in the cache.
#include "include/common.glsl"

layout(local_size_x = 64, local_size_y_id = 3) in;
layout(constant_id = 1) const uint QUERIES = 4;
layout(constant_id = 2) const uint HEAD_DIM = 256;
// Not gl_WorkGroupSize.y: older MoltenVK cannot size an array by that.
layout(constant_id = 3) const uint TEAMS = 1;
// The loads of keys that are in flight together, which divides those of a key. Values are half as wide.
layout(constant_id = 4) const uint AHEAD = 1;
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

layout(binding = 1) writeonly buffer Partials { vec4 partials[]; };
layout(binding = 2) readonly buffer Queries { vec4 queries[]; };
layout(binding = 3) readonly buffer Keys { uint key_words[]; };
layout(binding = 3) readonly buffer KeyPairs { uvec2 key_pairs[]; };
layout(binding = 3) readonly buffer KeyQuads { uvec4 key_quads[]; };
layout(binding = 4) readonly buffer Values { uint value_words[]; };
layout(binding = 4) readonly buffer ValuePairs { uvec2 value_pairs[]; };

const uint QUADS = HEAD_DIM / 4, CHUNK = CHUNK_PAGES * PAGE;
// Queries go in fours through the softmax.
const uint FOURS = QUERIES / 4;
// A chunk's maximum and sum are taken over so many interleaved runs of keys, and then over the runs.
const uint RUNS = 16;
// The weight of a key that a query does not see.
const float MASKED = -1.0;
// The tile's queries, and later its outputs.
shared vec4 tile[QUERIES * QUADS];
// Scores, and later their exponentials.
shared vec4 weights[FOURS * CHUNK];
shared vec4 run_tops[FOURS * RUNS];
shared vec4 run_sums[FOURS * RUNS];

Block block;
Segment segment;
uint first_query, kv_head, chunk_start;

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

// The keys of one of the chunk's pages that lie in `span`.
uvec2 keys_in(uint page, uvec2 span) {
    uint start = chunk_start + page * PAGE;
    return clamp(span, start, start + PAGE) - start;
}

uint page_of(uint position) {
    return kv_head * part_words + table[segment.pages + position / PAGE] * page_words();
}

uint page_at(uint page) {
    return page_of(chunk_start + page * PAGE);
}

vec4 unpack_halves(uvec2 words) {
    return vec4(unpack_half_pair(words.x), unpack_half_pair(words.y));
}

vec4 unpack_scaled(uint codes, uint scales, uint key) {
    return vec4(unpack_codes(codes)) * unpack_half_pair(scales >> key % 2 * 16).x;
}

// The eight elements from `quad + later` on, where `later` is 0 or `quad` starts a block of 32. So written, the
// compiler loads a block's scale once.
uvec4 fetch_key(uint page, uint key, uint quad, uint later) {
    uint at = page + key_word(key, quad + later), scale_at = page + scale_word(key, quad + later / 8 * 8);
    return Q8_0 ? uvec4(key_pairs[at / 2], key_words[scale_at], 0) : key_quads[at / 4];
}

// Eight elements.
mat2x4 unpack_key(uvec4 words, uint key) {
    if (Q8_0) return mat2x4(unpack_scaled(words.x, words.z, key), unpack_scaled(words.y, words.z, key));
    return mat2x4(unpack_halves(words.xy), unpack_halves(words.zw));
}

float add_score(float sum, mat2x4 key, uint q, uint quad) {
    return add_products(add_products(sum, key[0], tile[q * QUADS + quad]), key[1], tile[q * QUADS + quad + 1]);
}

// The value of `key + later`, where `later` is 0 or `key` is even: two keys share a word of scales.
uvec2 fetch_value(uint page, uint key, uint later) {
    uint at = page + value_word(key + later, LANE), scale_at = page + scale_word(key, LANE) + later / 2;
    return Q8_0 ? uvec2(value_words[at], value_words[scale_at]) : value_pairs[at / 2];
}

vec4 unpack_value(uvec2 words, uint key) {
    return Q8_0 ? unpack_scaled(words.x, words.y, key) : unpack_halves(words);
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
                float weight = weights[q / 4 * CHUNK + page * PAGE + first + i][q % 4];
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
        uvec2 span = span_of(four * 4 + i);
        seen[i] = chunk_start + key >= span.x && chunk_start + key < span.y;
    }
    return seen;
}

#include "include/branches.glsl"

vec4 top_of(uint four) {
    vec4 top = vec4(LOWEST);
    for (uint run = 0; run < RUNS; run++) top = max(top, run_tops[four * RUNS + run]);
    return top;
}

void main() {
    if (GROUP >= end_group) return;
    uint slot = GROUP / tiles / head_count, team = TEAMS > 1 ? gl_LocalInvocationID.y : 0;
    first_query = GROUP % tiles * QUERIES;
    kv_head = GROUP / tiles % head_count;
    block = block_of_job(first_job + slot);
    if (first_query >= block.rows * ratio) return;
    segment = segment_of_row(row_map, block.first_row);
    chunk_start = (block.first_chunk + first_job + slot - block.first_job) * CHUNK;
    bool is_tree = segment.paths != NONE;
    uvec2 earliest = span_at(is_tree ? 0 : row_of(0)), latest = span_at(row_of(QUERIES - 1));
    uvec2 seen_by_any = uvec2(earliest.x, latest.y), seen_by_all = uvec2(latest.x, earliest.y);
    // From where a tree begins, each query has keys of its own.
    if (is_tree) seen_by_any.y = seen_by_all.y = segment.position;
    bool has_branches = is_tree && segment.position < chunk_start + CHUNK;

    [[unroll]] for (uint i = 0; i < QUERIES / TEAMS; i++) {
        uint q = team + i * TEAMS, source = ((block.first_row + query_of(q).x) * heads + query_of(q).y) * QUADS;
        if (LANE < QUADS) tile[q * QUADS + LANE] = queries[source + LANE];
    }
    barrier();
    for (uint page = team; page < CHUNK_PAGES; page += TEAMS) {
        vec4 scores[FOURS];
        [[unroll]] for (uint four = 0; four < FOURS; four++) scores[four] = vec4(0.0);
        uvec2 keys = keys_in(page, seen_by_any);
        if (LANE >= keys.x && LANE < keys.y) score(page_at(page), LANE, scores);
        [[unroll]] for (uint four = 0; four < FOURS; four++) {
            uint key = page * PAGE + LANE;
            weights[four * CHUNK + key] = mix(vec4(LOWEST), scores[four], seen_by(four, key));
        }
    }
    barrier();
    if (has_branches) {
        for (uint four = team; four < FOURS; four += TEAMS) score_ancestors(four);
        barrier();
    }

    bool leads_run = team == 0 && LANE < FOURS * RUNS;
    uint run_start = LANE / RUNS * CHUNK + LANE % RUNS;
    if (leads_run) {
        vec4 top = vec4(LOWEST);
        for (uint key = 0; key < CHUNK; key += RUNS) top = max(top, weights[run_start + key]);
        run_tops[LANE] = top;
    }
    barrier();
    [[unroll]] for (uint four = 0; four < FOURS; four++) {
        vec4 top = top_of(four);
        for (uint key = team * PAGE + LANE; key < CHUNK; key += TEAMS * PAGE) {
            uint at = four * CHUNK + key;
            weights[at] = mix(vec4(MASKED), exp_of_negative(weights[at] - top), seen_by(four, key));
        }
    }
    barrier();
    if (leads_run) {
        vec4 sum = vec4(0.0);
        for (uint key = 0; key < CHUNK; key += RUNS) {
            vec4 weight = weights[run_start + key];
            sum = mix(sum + weight, sum, equal(weight, vec4(MASKED)));
        }
        run_sums[LANE] = sum;
    }

    for (uint first_page = 0; first_page < CHUNK_PAGES; first_page += TEAMS) {
        uint page = first_page + team;
        vec4 outputs[QUERIES];
        [[unroll]] for (uint q = 0; q < QUERIES; q++) outputs[q] = vec4(0.0);
        uvec2 keys = keys_in(page, seen_by_any);
        if (LANE < QUADS && keys.x < keys.y) {
            if (keys_in(page, seen_by_all) == uvec2(0, PAGE)) add_values(page, keys, false, outputs);
            else add_values(page, keys, true, outputs);
        }
        if (LANE < QUADS && has_branches) add_ancestors(page, outputs);
        for (uint turn = 0; turn < TEAMS; turn++) {
            if (turn == team && LANE < QUADS) {
                [[unroll]] for (uint q = 0; q < QUERIES; q++) {
                    tile[q * QUADS + LANE] = page == 0 ? outputs[q] : tile[q * QUADS + LANE] + outputs[q];
                }
            }
            barrier();
        }
    }

    for (uint q = team; q < min(QUERIES, block.rows * ratio - first_query); q += TEAMS) {
        uint at = partial_at(CARRY_SLOTS + slot, query_of(q).x, query_of(q).y);
        if (LANE < QUADS) partials[at + LANE] = tile[q * QUADS + LANE];
    }
    if (team == 0 && LANE < min(QUERIES, block.rows * ratio - first_query)) {
        vec4 sum = vec4(0.0);
        for (uint run = 0; run < RUNS; run++) sum += run_sums[LANE / 4 * RUNS + run];
        uint at = partial_at(CARRY_SLOTS + slot, query_of(LANE).x, query_of(LANE).y);
        partials[at + QUADS] = vec4(top_of(LANE / 4)[LANE % 4], sum[LANE % 4], 0.0, 0.0);
    }
}
