// Choosing the best of many candidates, ties to the lowest id. A candidate is (key, id).

const uvec2 BEFORE_ALL = uvec2(NONE, 0);
const uvec2 AFTER_ALL = uvec2(0, NONE);

// Keys are ordered as the scores are. NaNs get a place too, so the choices are always real candidates.
uint key_of(float score) {
    uint bits = floatBitsToUint(score);
    return min(bits > 0x80000000u ? ~bits : bits | 0x80000000u, NONE - 1);
}

bool ahead(uvec2 a, uvec2 b) {
    return a.x > b.x || (a.x == b.x && a.y < b.y);
}

// `best`, or `candidate` if that is better and comes after `taken`.
uvec2 consider(uvec2 best, uvec2 candidate, uvec2 taken) {
    return ahead(taken, candidate) && ahead(candidate, best) ? candidate : best;
}

shared uvec2 entrants[gl_WorkGroupSize.x];

// Every invocation must call this.
uvec2 workgroup_best(uvec2 own) {
    entrants[LANE] = own;
    barrier();
    uvec2 best = AFTER_ALL;
    for (uint i = 0; i < gl_WorkGroupSize.x; i++) best = ahead(entrants[i], best) ? entrants[i] : best;
    barrier();
    return best;
}
