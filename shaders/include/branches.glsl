// Attention within a tree. Sums are grouped by position, so a query takes each of its ancestors in the place of its
// position, with the steps that a chain's key takes there. Needs a function `query_quad`.

float add_score(float sum, mat2x4 key, uint q, uint quad) {
    return add_products(add_products(sum, key[0], query_quad(q, quad)), key[1], query_quad(q, quad + 1));
}

uint depth_of(uint key) {
    return first_key + key - segment.position;
}

// Whether one of the tile's queries may have an ancestor in the place of this key.
bool is_ancestor(uint key) {
    return depth_of(key) <= row_of(QUERIES - 1);
}

// The positions of the ancestors of four queries.
uvec2 ancestors_of(uint four) {
    uint end = 0;
    [[unroll]] for (uint i = 0; i < 4; i++) end = max(end, spans[four * 4 + i].y);
    return uvec2(segment.position, end);
}

// Where a query's ancestor lies in the cache. Past the query's own depth, that is its own row.
uint ancestor_of(uint q, uint key) {
    uint path = table[segment.paths + row_of(q)];
    return segment.position + table[path + 1 + min(depth_of(key), table[path])];
}

vec4 score_ancestors(uint four, uint key) {
    uvec4 places, pages;
    [[unroll]] for (uint i = 0; i < 4; i++) {
        places[i] = ancestor_of(four * 4 + i, key);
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
    return mix(vec4(LOWEST), scores, seen_by(four, key));
}

vec4 add_ancestor(vec4 sum, float weight, uint q, uint key, uint quad) {
    uint place = ancestor_of(q, key);
    return add_unless_masked(sum, weight, unpack_value(fetch_value(page_of(place), place % PAGE, 0, quad), place));
}
