// The routing buffer. With n choices in all: n expert ids, n weights, the n choices ordered by expert,
// the number of jobs, and the jobs. A job is an expert, a place in that order, and a count.

const uint JOB_ROWS = 16;
const uint JOB_WORDS = 3;

uint weights_at(uint choices) { return choices; }
uint order_at(uint choices) { return 2 * choices; }
uint job_count_at(uint choices) { return 3 * choices; }
uint job_at(uint choices, uint job) { return 3 * choices + 1 + job * JOB_WORDS; }
