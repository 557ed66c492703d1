// Attention within a tree. Sums are grouped by position, so a query takes each of its ancestors in the place of its
// position, with the steps that a chain's key takes there.

// Where the ancestor of this depth lies in the cache. Past the query's own depth, that is its own row.
uint ancestor_of(uint q, uint depth) {
    uint path = table[segment.paths + row_of(q)];
    return segment.position + table[path + 1 + min(depth, table[path])];
}

// A lane takes one depth, for four queries.
void score_ancestors(uint four) {
    uint key = segment.position + LANE - first_key;
    if (key >= KEYS || LANE > row_of(QUERIES - 1)) return;
    uvec4 places, pages;
    [[unroll]] for (uint i = 0; i < 4; i++) {
        places[i] = ancestor_of(four * 4 + i, LANE);
        pages[i] = page_of(places[i]);
    }
    vec4 scores = vec4(0.0);
    [[dont_unroll]] for (uint quad = 0; quad < QUADS; quad += 2) {
        uvec4 fetched[4];
        [[unroll]] for (uint i = 0; i < 4; i++) fetched[i] = fetch_key(pages[i], places[i] % PAGE, quad, 0);
        [[unroll]] for (uint i = 0; i < 4; i++) {
            scores[i] = add_score(scores[i], unpack_key(fetched[i], places[i]), four * 4 + i, quad);
        }
    }
    weights[four * KEYS + key] = mix(vec4(LOWEST), scores, seen_by(four, key));
}

void add_ancestors(uint page, inout vec4 outputs[QUERIES]) {
    [[unroll]] for (uint four = 0; four < FOURS; four++) {
        uint end = 0;
        [[unroll]] for (uint i = 0; i < 4; i++) end = max(end, spans[four * 4 + i].y);
        uvec2 keys = keys_in(page, uvec2(segment.position, end)) + page * PAGE;
        [[dont_unroll]] for (uint key = keys.x; key < keys.y; key++) {
            vec4 own = weights[four * KEYS + key];
            [[unroll]] for (uint i = 0; i < 4; i++) {
                uint q = four * 4 + i, place = ancestor_of(q, first_key + key - segment.position);
                vec4 value = unpack_value(fetch_value(page_of(place), place % PAGE, 0), place);
                outputs[q] = mix(fma(own[i].xxxx, value, outputs[q]), outputs[q], bvec4(own[i] == MASKED));
            }
        }
    }
}
