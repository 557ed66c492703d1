#version 460
// One KV head against all the queries of a block that share it, with the bits of `attention_chunks.comp`. Each key and
// value is read and decoded once, into shared memory, a slice at a time. A team of 64 lanes has 16 of the queries. Their
// weights do not fit shared memory, and stay in registers: a lane has those of one key of each page.
#include "include/common.glsl"
#include "include/attention_tile.glsl"

const uint INVOCATIONS = 64 * TEAMS, TEAM_FOURS = 4;
#define INVOCATION (TEAM * 64 + LANE)

// For the scores, a slice is some elements of all keys, as [quad][key], and of all queries, of which an invocation has
// one quad.
const uint KEY_QUADS = 4, QUERIES_AT = KEY_QUADS * CHUNK, KEY_LOADS = CHUNK * KEY_QUADS / 2;
const uint KEY_ITEMS = (KEY_LOADS + INVOCATIONS - 1) / INVOCATIONS;
// For the outputs, it is some elements of half a page's values, as [key][quad], and their weights. An odd stride spreads
// those over the banks.
const uint VALUE_KEYS = PAGE / 2, VALUE_QUADS = 16, VALUE_LOADS = VALUE_KEYS * VALUE_QUADS, WEIGHT_STRIDE = VALUE_KEYS + 1;
const uint VALUE_ITEMS = (VALUE_LOADS + INVOCATIONS - 1) / INVOCATIONS;

// In between, the same memory has the scores of a page. A slice of values is never larger than one of a chunk's keys.
const uint SLICE_VECTORS = KEY_QUADS * (CHUNK + QUERIES);
shared vec4 staged[SLICE_VECTORS > FOURS * PAGE ? SLICE_VECTORS : FOURS * PAGE];
// For each query, its pages' factors.
shared vec4 factors[QUERIES];

// As [page][four]: scores, and later their exponentials.
vec4 weights[PAGES * TEAM_FOURS];
// A page that no query sees may not exist. One that they do see is read in its place, and masked.
uvec4 pages;

vec4 query_quad(uint q, uint quad) {
    return queries[query_at(q) + quad];
}

#include "include/branches.glsl"

#define RUN_SOURCE staged
#define RUN_PAGES FOURS
#include "include/runs.glsl"

// A team that has only padding still fetches for the others.
bool has_queries() {
    return TEAM * 16 < real_queries;
}

uint item_of(uint index, uint count) {
    return min(index * INVOCATIONS + INVOCATION, count - 1);
}

// Each slice is fetched while the one before is multiplied.
uvec4 next_keys[KEY_ITEMS];
vec4 next_query;
uvec2 next_values[VALUE_ITEMS];

void fetch_keys(uint first_quad) {
    [[unroll]] for (uint i = 0; i < KEY_ITEMS; i++) {
        uint item = item_of(i, KEY_LOADS);
        next_keys[i] = fetch_key(pages[item % CHUNK / PAGE], item % PAGE, first_quad + item / CHUNK * 2, 0);
    }
    next_query = query_quad(INVOCATION / KEY_QUADS, first_quad + INVOCATION % KEY_QUADS);
}

void stage_keys() {
    [[unroll]] for (uint i = 0; i < KEY_ITEMS; i++) {
        uint item = i * INVOCATIONS + INVOCATION, at = item / CHUNK * 2 * CHUNK + item % CHUNK;
        if (item >= KEY_LOADS) continue;
        mat2x4 elements = unpack_key(next_keys[i], item);
        staged[at] = elements[0];
        staged[at + CHUNK] = elements[1];
    }
    staged[QUERIES_AT + INVOCATION] = next_query;
}

void score_slice() {
    [[dont_unroll]] for (uint quad = 0; quad < KEY_QUADS; quad++) {
        vec4 keys[PAGES];
        [[unroll]] for (uint page = 0; page < PAGES; page++) keys[page] = staged[quad * CHUNK + page * PAGE + LANE];
        [[unroll]] for (uint q = 0; q < 16; q++) {
            vec4 query = staged[QUERIES_AT + (TEAM * 16 + q) * KEY_QUADS + quad];
            [[unroll]] for (uint page = 0; page < PAGES; page++) {
                uint at = page * TEAM_FOURS + q / 4;
                weights[at][q % 4] = add_products(weights[at][q % 4], keys[page], query);
            }
        }
    }
}

void score_keys() {
    [[unroll]] for (uint i = 0; i < PAGES * TEAM_FOURS; i++) weights[i] = vec4(0.0);
    fetch_keys(0);
    [[dont_unroll]] for (uint first_quad = 0; first_quad < QUADS; first_quad += KEY_QUADS) {
        stage_keys();
        fetch_keys(min(first_quad + KEY_QUADS, QUADS - KEY_QUADS));
        barrier();
        if (has_queries()) score_slice();
        barrier();
    }
}

// Puts a lane's weights for a page into shared memory. Registers have no index, hence the loop over the pages.
void stage_weights(uint page, uint at, uint stride) {
    [[unroll]] for (uint own = 0; own < PAGES; own++) {
        if (own != page) continue;
        [[unroll]] for (uint i = 0; i < TEAM_FOURS; i++) {
            staged[at + (TEAM * TEAM_FOURS + i) * stride] = weights[own * TEAM_FOURS + i];
        }
    }
}

// Turns a page's scores into exponentials. The first 16 lanes of a team lead a run each, and then a query, whose
// (maximum, sum) they return.
vec2 weigh_page(uint page) {
    uint key = page * PAGE + LANE, first_four = TEAM * TEAM_FOURS, led = TEAM * 16 + LANE % 16;
    stage_weights(page, LANE, PAGE);
    [[dont_unroll]] for (uint four = first_four; four < first_four + TEAM_FOURS; four++) {
        uint at = four * PAGE + LANE;
        if (has_queries() && reaches_tree() && is_ancestor(key)) staged[at] = score_ancestors(four, key);
        else staged[at] = mix(vec4(LOWEST), staged[at], seen_by(four, key));
    }
    barrier();
    if (LANE < 16) take_top_of_run(led);
    barrier();
    [[dont_unroll]] for (uint four = first_four; four < first_four + TEAM_FOURS; four++) {
        uint at = four * PAGE + LANE;
        staged[at] = mix(vec4(MASKED), exp_of_negative(staged[at] - top_of(four)), seen_by(four, key));
    }
    [[unroll]] for (uint own = 0; own < PAGES; own++) {
        if (own != page) continue;
        [[unroll]] for (uint i = 0; i < TEAM_FOURS; i++) weights[own * TEAM_FOURS + i] = staged[(first_four + i) * PAGE + LANE];
    }
    barrier();
    if (LANE < 16) take_sum_of_run(led);
    barrier();
    return vec2(top_of(led / 4)[led % 4], sum_of(led / 4)[led % 4]);
}

// The next barrier publishes `factors`.
void weigh_keys() {
    vec4 tops = vec4(LOWEST), sums = vec4(0.0);
    [[dont_unroll]] for (uint page = 0; page < PAGES; page++) {
        vec2 own = weigh_page(page);
        tops[page] = own.x;
        sums[page] = own.y;
    }
    if (LANE >= 16) return;
    uint q = TEAM * 16 + LANE;
    float top;
    factors[q] = page_factors(tops, top);
    float sum = chunk_sum(sums, factors[q]);
    if (q < real_queries) partials[result_at(q) + QUADS] = vec4(top, sum, 0.0, 0.0);
}

// Slices go through all keys for the first elements, and then for the next ones.
const uint KEY_SLICES = CHUNK / VALUE_KEYS, VALUE_SLICES = (QUADS + VALUE_QUADS - 1) / VALUE_QUADS * KEY_SLICES;

void fetch_values(uint slice) {
    uint first = slice % KEY_SLICES * VALUE_KEYS;
    [[unroll]] for (uint i = 0; i < VALUE_ITEMS; i++) {
        uint item = item_of(i, VALUE_LOADS), quad = min(slice / KEY_SLICES * VALUE_QUADS + item % VALUE_QUADS, QUADS - 1);
        next_values[i] = fetch_value(pages[first / PAGE], first % PAGE + item / VALUE_QUADS, 0, quad);
    }
}

void stage_values(uint first) {
    [[unroll]] for (uint i = 0; i < VALUE_ITEMS; i++) {
        uint item = i * INVOCATIONS + INVOCATION;
        if (item < VALUE_LOADS) staged[item] = unpack_value(next_values[i], item / VALUE_QUADS);
    }
    uint key = LANE - first % PAGE;
    if (key < VALUE_KEYS) stage_weights(first / PAGE, VALUE_LOADS + key, WEIGHT_STRIDE);
}

// Adds the staged values, from the group's key `first` on, to one quad of four queries.
void add_values(uint first, uint four, uint quad, inout mat4 outputs) {
    uint start = first_key + first, weights_at = VALUE_LOADS + four * WEIGHT_STRIDE, values_at = quad % VALUE_QUADS;
    if (seen_by_all.x <= start && start + VALUE_KEYS <= seen_by_all.y) {
        [[dont_unroll]] for (uint eight = 0; eight < VALUE_KEYS; eight += 8) {
            [[unroll]] for (uint i = 0; i < 8; i++) {
                vec4 own = staged[weights_at + eight + i], value = staged[values_at + (eight + i) * VALUE_QUADS];
                [[unroll]] for (uint q = 0; q < 4; q++) outputs[q] = fma(own[q].xxxx, value, outputs[q]);
            }
        }
        return;
    }
    uvec2 keys = clamp(seen_by_any, start, start + VALUE_KEYS) - start;
    [[dont_unroll]] for (uint key = keys.x; key < keys.y; key++) {
        vec4 own = staged[weights_at + key], value = staged[values_at + key * VALUE_QUADS];
        [[unroll]] for (uint q = 0; q < 4; q++) outputs[q] = add_unless_masked(outputs[q], own[q], value);
    }
    if (!reaches_tree()) return;
    keys = clamp(ancestors_of(four), start, start + VALUE_KEYS) - start;
    [[dont_unroll]] for (uint key = keys.x; key < keys.y; key++) {
        vec4 own = staged[weights_at + key];
        [[unroll]] for (uint q = 0; q < 4; q++) outputs[q] = add_ancestor(outputs[q], own[q], four * 4 + q, first + key, quad);
    }
}

void add_pages() {
    // Neighbouring lanes read the same value, which halves the cost on NVIDIA's GPUs.
    uint four = TEAM * TEAM_FOURS + LANE / 32 * 2 + LANE % 2;
    mat4 of_page = mat4(0.0), of_chunk = mat4(0.0);
    fetch_values(0);
    [[dont_unroll]] for (uint slice = 0; slice < VALUE_SLICES; slice++) {
        uint first = slice % KEY_SLICES * VALUE_KEYS, quad = slice / KEY_SLICES * VALUE_QUADS + LANE / 2 % VALUE_QUADS;
        stage_values(first);
        fetch_values(min(slice + 1, VALUE_SLICES - 1));
        barrier();
        if (has_queries() && quad < QUADS) add_values(first, four, quad, of_page);
        barrier();
        uint page = first / PAGE, end = first + VALUE_KEYS;
        if (end % PAGE != 0) continue;
        [[unroll]] for (uint i = 0; i < 4; i++) {
            uint q = four * 4 + i;
            of_chunk[i] = add_page(page, of_chunk[i], of_page[i], factors[q][page]);
            if (end == CHUNK && q < real_queries && quad < QUADS) partials[result_at(q) + quad] = of_chunk[i];
        }
        of_page = mat4(0.0);
    }
}

void main() {
    if (!find_tile()) return;
    uint last_seen = max(seen_by_any.y, seen_by_any.x + 1) - 1;
    [[unroll]] for (uint page = 0; page < PAGES; page++) {
        pages[page] = page_of(clamp(first_key + page * PAGE, seen_by_any.x, last_seen));
    }
    score_keys();
    weigh_keys();
    add_pages();
}
