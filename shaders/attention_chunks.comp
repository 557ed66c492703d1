#version 460
// One KV head against up to 16 of the queries that share it. A team of 64 lanes takes a page: a lane per key for the
// scores, then a lane per four elements for the output. A head of more than 256 elements takes two turns at that.
#include "include/common.glsl"
#include "include/attention_tile.glsl"

// The loads of keys that are in flight together, which divides those of a key. Values are half as wide.
layout(constant_id = 4) const uint AHEAD = 1;

// The tile's queries, and later its outputs.
shared vec4 tile[QUERIES * QUADS];
// Scores, and later their exponentials.
shared vec4 weights[FOURS * CHUNK];
// For each query: its pages' factors, and its chunk's maximum.
shared vec4 factors[QUERIES];
shared float chunk_tops[QUERIES];

uint page_at(uint page) {
    return page_of(first_key + page * PAGE);
}

vec4 query_quad(uint q, uint quad) {
    return tile[q * QUADS + quad];
}

#include "include/branches.glsl"

#define RUN_SOURCE weights
#define RUN_PAGES (FOURS * PAGES)
#include "include/runs.glsl"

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
void add_values(uint page, uvec2 keys, bool some_masked, uint quad, inout vec4 outputs[QUERIES]) {
    const uint VALUES_AHEAD = 2 * AHEAD;
    uint start = page_at(page);
    [[dont_unroll]] for (uint first = keys.x / VALUES_AHEAD * VALUES_AHEAD; first < keys.y; first += VALUES_AHEAD) {
        uvec2 fetched[VALUES_AHEAD];
        [[unroll]] for (uint i = 0; i < VALUES_AHEAD; i++) fetched[i] = fetch_value(start, first, i, quad);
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

void add_ancestors(uint page, uint quad, inout vec4 outputs[QUERIES]) {
    [[unroll]] for (uint four = 0; four < FOURS; four++) {
        uvec2 keys = keys_in(page, ancestors_of(four)) + page * PAGE;
        [[dont_unroll]] for (uint key = keys.x; key < keys.y; key++) {
            vec4 own = weights[four * CHUNK + key];
            [[unroll]] for (uint i = 0; i < 4; i++) {
                outputs[four * 4 + i] = add_ancestor(outputs[four * 4 + i], own[i], four * 4 + i, key, quad);
            }
        }
    }
}

// Fills `weights` with scores.
void score_keys(bool has_branches) {
    [[unroll]] for (uint i = 0; i < QUERIES / TEAMS; i++) {
        uint q = TEAM + i * TEAMS;
        [[unroll]] for (uint first = 0; first < QUADS; first += 64) {
            uint quad = first + LANE;
            if (quad < QUADS) tile[q * QUADS + quad] = queries[query_at(q) + quad];
        }
    }
    barrier();
    for (uint page = TEAM; page < PAGES; page += TEAMS) {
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
        // A lane takes one depth.
        uint key = segment.position + LANE - first_key;
        for (uint four = TEAM; four < FOURS && key < CHUNK && is_ancestor(key); four += TEAMS) {
            weights[four * CHUNK + key] = score_ancestors(four, key);
        }
        barrier();
    }
}

// Turns the scores into exponentials, each page by its own maximum. The next barrier publishes `run_sums`.
void weigh_keys() {
    bool leads_run = TEAM == 0 && LANE < FOURS * PAGES * RUNS;
    if (leads_run) take_top_of_run(LANE);
    barrier();
    for (uint page = TEAM; page < PAGES; page += TEAMS) {
        [[unroll]] for (uint four = 0; four < FOURS; four++) {
            uint key = page * PAGE + LANE, at = four * CHUNK + key;
            weights[at] = mix(vec4(MASKED), exp_of_negative(weights[at] - top_of(four * PAGES + page)), seen_by(four, key));
        }
    }
    if (TEAM == 0 && LANE < QUERIES) {
        vec4 tops = vec4(LOWEST);
        [[unroll]] for (uint page = 0; page < PAGES; page++) tops[page] = top_of(LANE / 4 * PAGES + page)[LANE % 4];
        factors[LANE] = page_factors(tops, chunk_tops[LANE]);
    }
    barrier();
    if (leads_run) take_sum_of_run(LANE);
}

// Fills one quad of `tile` with outputs, to which the teams add their pages in turn.
void add_pages(bool has_branches, uint quad) {
    for (uint first_page = 0; first_page < PAGES; first_page += TEAMS) {
        uint page = first_page + TEAM;
        vec4 outputs[QUERIES];
        [[unroll]] for (uint q = 0; q < QUERIES; q++) outputs[q] = vec4(0.0);
        uvec2 keys = keys_in(page, seen_by_any);
        if (quad < QUADS && keys.x < keys.y) {
            if (keys_in(page, seen_by_all) == uvec2(0, PAGE)) add_values(page, keys, false, quad, outputs);
            else add_values(page, keys, true, quad, outputs);
        }
        if (quad < QUADS && has_branches) add_ancestors(page, quad, outputs);
        for (uint turn = 0; turn < TEAMS; turn++) {
            if (turn == TEAM && quad < QUADS) {
                [[unroll]] for (uint q = 0; q < QUERIES; q++) {
                    uint at = q * QUADS + quad;
                    tile[at] = add_page(page, tile[at], outputs[q], factors[q][page]);
                }
            }
            barrier();
        }
    }
}

void main() {
    if (!find_tile()) return;
    bool has_branches = reaches_tree();
    score_keys(has_branches);
    weigh_keys();
    [[dont_unroll]] for (uint first = 0; first < QUADS; first += 64) add_pages(has_branches, first + LANE);

    if (TEAM == 0 && LANE < real_queries) {
        vec4 sums = vec4(0.0);
        [[unroll]] for (uint page = 0; page < PAGES; page++) sums[page] = sum_of(LANE / 4 * PAGES + page)[LANE % 4];
        partials[result_at(LANE) + QUADS] = vec4(chunk_tops[LANE], chunk_sum(sums, factors[LANE]), 0.0, 0.0);
    }
    [[unroll]] for (uint first = 0; first < QUADS; first += 64) {
        uint quad = first + LANE;
        for (uint q = TEAM; q < real_queries && quad < QUADS; q += TEAMS) {
            partials[result_at(q) + quad] = tile[q * QUADS + quad];
        }
    }
}
