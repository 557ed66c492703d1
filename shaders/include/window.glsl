// The conv window: the last three rows of a sequence's channels, before the convolution.
// Needs the arrays `windows` and `WINDOW_SOURCE`.

// Moves four channels past a segment's rows, which start at `source` and lie `stride` apart.
void move_window(Segment segment, uint quad, uint quads, uint source, uint stride) {
    uint window = segment.state * 3 * quads + quad;
    [[unroll]] for (uint tap = 0; tap < 3; tap++) {
        uint from = segment.rows + tap;
        vec4 x = vec4(0.0);
        if (from >= 3) x = WINDOW_SOURCE[source + (visit_at(segment, from - 3) & VISITED_ROW) * stride + quad];
        else if (segment.position > 0) x = windows[window + from * quads];
        windows[window + tap * quads] = x;
    }
}
