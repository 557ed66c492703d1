#version 460
// One chunk of one KV head against a tile of the queries that share it, page by page: a lane per key for the scores,
// then a lane per four elements for the output. A block's tiles are neighbouring groups, and share keys in the cache.
#include "include/common.glsl"

layout(local_size_x = 64) in;
layout(constant_id = 1) const uint QUERIES = 4;
layout(push_constant) uniform Parameters {
    GROUP_RANGE;
    uint head_dim;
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
    // The KV heads in the bound buffers.
    uint first_head;
    uint head_count;
    uint part_words;
};

#include "include/jobs.glsl"
#include "include/page.glsl"

layout(binding = 1) writeonly buffer Partials { vec4 partials[]; };
layout(binding = 2) readonly buffer Queries { vec4 queries[]; };
layout(binding = 3) readonly buffer KeyWords { uint key_words[]; };
layout(binding = 3) readonly buffer KeyPairs { uvec2 key_pairs[]; };
layout(binding = 3) readonly buffer KeyQuads { uvec4 key_quads[]; };
layout(binding = 4) readonly buffer ValueWords { uint value_words[]; };
layout(binding = 4) readonly buffer ValuePairs { uvec2 value_pairs[]; };

// Queries go in fours through the softmax.
const uint FOURS = QUERIES / 4;
// The weight of a key that a query does not see.
const float MASKED = -1.0;
shared vec4 weights[FOURS * PAGE];
shared vec4 tops[FOURS];
shared vec4 factors[FOURS];

Block block;
Segment segment;
uint first_query, kv_head;
vec4 outputs[QUERIES];

// The (row in the block, head) of a query. A tile is padded with copies of the block's last one.
uvec2 query_of(uint q) {
    uint query = min(first_query + q, block.rows * ratio - 1);
    return uvec2(query / ratio, (first_head + kv_head) * ratio + query % ratio);
}

// The keys that a query sees.
uvec2 span_of(uint q) {
    uint position = segment.position + block.first_row - segment.first_row + query_of(q).x;
    uint end = causal ? position + 1 : min(segment.position + segment.rows, position + window);
    return uvec2(max(position + 1, window) - window, end);
}

vec4 unpack_halves(uvec2 words) {
    return vec4(unpackHalf2x16(words.x), unpackHalf2x16(words.y));
}

float unpack_scale(uint word, uint key) {
    return unpackHalf2x16(word >> key % 2 * 16).x;
}

void score(uint page, uint key, out vec4 scores[FOURS]) {
    uint sources[QUERIES];
    [[unroll]] for (uint q = 0; q < QUERIES; q++) {
        scores[q / 4][q % 4] = 0.0;
        sources[q] = ((block.first_row + query_of(q).x) * heads + query_of(q).y) * (head_dim / 4);
    }
    for (uint quad = 0; quad < head_dim / 4; quad += 2) {
        uint at = page + key_word(key, quad);
        vec4 first, second;
        if (Q8_0) {
            float scale = unpack_scale(key_words[page + scale_word(key, quad)], key);
            first = vec4(unpack_codes(key_pairs[at / 2].x)) * scale;
            second = vec4(unpack_codes(key_pairs[at / 2].y)) * scale;
        } else {
            uvec4 words = key_quads[at / 4];
            first = unpack_halves(words.xy);
            second = unpack_halves(words.zw);
        }
        [[unroll]] for (uint q = 0; q < QUERIES; q++) {
            float sum = add_products(scores[q / 4][q % 4], first, queries[sources[q] + quad]);
            scores[q / 4][q % 4] = add_products(sum, second, queries[sources[q] + quad + 1]);
        }
    }
}

void add_values(uint page, uint first_key, uint end_key, bool some_masked) {
    for (uint key = first_key; key < end_key; key++) {
        uint at = page + value_word(key, LANE);
        vec4 value;
        if (Q8_0) {
            float scale = unpack_scale(value_words[page + scale_word(key, LANE)], key);
            value = vec4(unpack_codes(value_words[at])) * scale;
        } else {
            value = unpack_halves(value_pairs[at / 2]);
        }
        [[unroll]] for (uint four = 0; four < FOURS; four++) {
            vec4 weight = weights[four * PAGE + key];
            [[unroll]] for (uint i = 0; i < 4; i++) {
                precise vec4 sum = fma(vec4(weight[i]), value, outputs[four * 4 + i]);
                outputs[four * 4 + i] = mix(sum, outputs[four * 4 + i], bvec4(some_masked && weight[i] == MASKED));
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

void main() {
    if (GROUP >= end_group) return;
    uint slot = GROUP / tiles / head_count;
    first_query = GROUP % tiles * QUERIES;
    kv_head = GROUP / tiles % head_count;
    block = block_of_job(first_job + slot);
    if (first_query >= block.rows * ratio) return;
    segment = segment_of_row(row_map, block.first_row);

    [[unroll]] for (uint q = 0; q < QUERIES; q++) outputs[q] = vec4(0.0);
    // Of the four queries that this lane leads, if any.
    precise vec4 top = vec4(LOWEST), sum = vec4(0.0);
    uvec2 earliest = span_of(0), latest = span_of(QUERIES - 1);
    uint chunk_start = (block.first_chunk + first_job + slot - block.first_job) * CHUNK_PAGES * PAGE;
    uint end = min(chunk_start + CHUNK_PAGES * PAGE, latest.y);
    for (uint start = max(chunk_start, earliest.x / PAGE * PAGE); start < end; start += PAGE) {
        uint page = kv_head * part_words + table[segment.pages + start / PAGE] * page_words();
        uint first_key = max(earliest.x, start) - start, end_key = min(end - start, PAGE);

        vec4 scores[FOURS];
        bvec4 seen[FOURS];
        [[unroll]] for (uint four = 0; four < FOURS; four++) scores[four] = vec4(0.0);
        if (LANE >= first_key && LANE < end_key) score(page, LANE, scores);
        [[unroll]] for (uint four = 0; four < FOURS; four++) {
            [[unroll]] for (uint i = 0; i < 4; i++) {
                uvec2 span = span_of(four * 4 + i);
                seen[four][i] = start + LANE >= span.x && start + LANE < span.y;
            }
            weights[four * PAGE + LANE] = mix(vec4(LOWEST), scores[four], seen[four]);
        }
        barrier();
        if (LANE < FOURS) {
            vec4 before = top;
            for (uint key = first_key; key < end_key; key++) top = max(top, weights[LANE * PAGE + key]);
            tops[LANE] = top;
            factors[LANE] = rescale(before, top);
        }
        barrier();
        [[unroll]] for (uint four = 0; four < FOURS; four++) {
            weights[four * PAGE + LANE] = mix(vec4(MASKED), exp(scores[four] - tops[four]), seen[four]);
        }
        barrier();
        if (LANE < FOURS) {
            sum *= factors[LANE];
            for (uint key = first_key; key < end_key; key++) {
                vec4 weight = weights[LANE * PAGE + key];
                sum = mix(sum + weight, sum, equal(weight, vec4(MASKED)));
            }
        }
        if (LANE < head_dim / 4) {
            [[unroll]] for (uint q = 0; q < QUERIES; q++) outputs[q] *= factors[q / 4][q % 4];
            bool all_seen = start + first_key >= latest.x && start + end_key <= earliest.y;
            if (all_seen) add_values(page, first_key, end_key, false);
            else add_values(page, first_key, end_key, true);
        }
        barrier();
    }

    [[unroll]] for (uint q = 0; q < QUERIES; q++) {
        if (first_query + q >= block.rows * ratio) continue;
        uint at = partial_at(CARRY_SLOTS + slot, query_of(q).x, query_of(q).y);
        if (LANE < head_dim / 4) partials[at + LANE] = outputs[q];
        if (LANE == q / 4) partials[at + head_dim / 4] = vec4(top[q % 4], sum[q % 4], 0.0, 0.0);
    }
}
