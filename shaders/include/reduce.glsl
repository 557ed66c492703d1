// Sums and maxima over a workgroup, in lane order. Every invocation must call them.

#ifndef WORKGROUP_LANES
#define WORKGROUP_LANES gl_WorkGroupSize.x
#endif

shared float terms[WORKGROUP_LANES];

float workgroup_sum(float term) {
    terms[LANE] = term;
    barrier();
    precise vec4 sum = vec4(0.0);
    for (uint i = 0; i < WORKGROUP_LANES; i += 4) sum += vec4(terms[i], terms[i + 1], terms[i + 2], terms[i + 3]);
    barrier();
    return (sum.x + sum.y) + (sum.z + sum.w);
}

float workgroup_max(float term) {
    terms[LANE] = term;
    barrier();
    float top = LOWEST;
    for (uint i = 0; i < WORKGROUP_LANES; i++) top = max(top, terms[i]);
    barrier();
    return top;
}
