// How attention joins its partial results: four pages into a chunk, and chunks from left to right. Any of its
// kernels may do that, with the same bits.

// A softmax over some keys, not yet divided by its sum.
struct Partial {
    // A lane's four elements of the output.
    vec4 values;
    float top;
    float sum;
};

const Partial NO_KEYS = Partial(vec4(0.0), LOWEST, 0.0);

// The values of a chunk's pages up to `page`, from those before it.
vec4 add_page(uint page, vec4 earlier, vec4 values, float factor) {
    return page == 0 ? values * factor : fma(values, vec4(factor), earlier);
}

// What brings each of a chunk's pages from its own maximum to the chunk's.
vec4 page_factors(vec4 tops, out float top) {
    top = max(max(tops.x, tops.y), max(tops.z, tops.w));
    return exp_of_negative(tops - top);
}

float chunk_sum(vec4 sums, vec4 factors) {
    return add_products(0.0, sums, factors);
}

// Another row of a block may see a chunk of which this one sees nothing. That chunk must leave no trace.
Partial fold(Partial left, Partial right) {
    if (right.sum == 0.0) return left;
    if (left.sum == 0.0) return right;
    float top = max(left.top, right.top);
    vec2 factors = exp_of_negative(vec4(left.top, right.top, top, top) - top).xy;
    vec4 values = fma(right.values, factors.yyyy, left.values * factors.x);
    return Partial(values, top, fma(right.sum, factors.y, left.sum * factors.x));
}
