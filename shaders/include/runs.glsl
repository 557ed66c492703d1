// A page's maximum and sum are taken over interleaved runs of its keys, and then over the runs. Each is of four queries.
// Needs the shared array `RUN_SOURCE`, which has `RUN_PAGES` pages of scores, and later of their exponentials.

const uint RUNS = 4;
shared vec4 run_tops[RUN_PAGES * RUNS];
shared vec4 run_sums[RUN_PAGES * RUNS];

void take_top_of_run(uint run) {
    vec4 top = vec4(LOWEST);
    for (uint key = 0; key < PAGE; key += RUNS) top = max(top, RUN_SOURCE[run / RUNS * PAGE + run % RUNS + key]);
    run_tops[run] = top;
}

void take_sum_of_run(uint run) {
    vec4 sum = vec4(0.0);
    for (uint key = 0; key < PAGE; key += RUNS) {
        vec4 weight = RUN_SOURCE[run / RUNS * PAGE + run % RUNS + key];
        sum = mix(sum + weight, sum, equal(weight, vec4(MASKED)));
    }
    run_sums[run] = sum;
}

vec4 top_of(uint page) {
    vec4 top = vec4(LOWEST);
    [[unroll]] for (uint run = 0; run < RUNS; run++) top = max(top, run_tops[page * RUNS + run]);
    return top;
}

vec4 sum_of(uint page) {
    vec4 sum = vec4(0.0);
    [[unroll]] for (uint run = 0; run < RUNS; run++) sum += run_sums[page * RUNS + run];
    return sum;
}
