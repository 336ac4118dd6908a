// select.cl for one work-item.
//
// The best so far are a heap with its least on top. Few vectors have a key that beats it.

INLINE void sink(KEY *heap, int size, KEY key) {
    int at = 0;
    ROLLED for (int child = 1; child < size; at = child, child = 2 * child + 1) {
        child += child + 1 < size && heap[child + 1] < heap[child];
        if (heap[child] >= key) break;
        heap[at] = heap[child];
    }
    heap[at] = key;
}

INLINE void offer(KEY *heap, int size, V(KEY) x, int count) {
    ROLLED for (uint lanes = LANES_THAT(x > heap[0]) & (1 << count) - 1; lanes; lanes &= lanes - 1) {
        const KEY key = LANE(KEY, x, LOWEST_BIT(lanes));
        if (key > heap[0]) sink(heap, size, key);
    }
}

kernel void select_keys(SLICE, const Sizes s, global KEY *restrict best, keys_PARAMETERS) {
    RETURN_IF_IDLE;
    const index top = GROUP_ID / s.parts * s.rows_each, part = GROUP_ID % s.parts;
    const index first = part * s.span, end = min(first + s.span, s.columns);
    const int size = min(s.most, (long)end - first);
    KEY heap[ROOM];
    ROLLED for (index row = top; row < min(top + s.rows_each, s.rows); row++) {
        ROLLED for (int i = 0; i < size; i++) heap[i] = LOWEST;
        EACH_VECTOR(offer(heap, size, x, count))
        ROLLED for (int i = size - 1; i >= 0; i--) {
            best[s.start + row * s.pitch + part * s.most + i] = heap[0];
            sink(heap, i, heap[i]);
        }
    }
}
