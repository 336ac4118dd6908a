// best[row][part][0 .. most) = the greatest of keys(row, column) over the part's `span` columns, in descending order.
//
// No two keys of a row are equal. A last part with fewer columns than `most` leaves the rest unwritten.
// ROOM is the number of keys that a task can hold.

typedef struct { long start, pitch, rows, columns, span, parts, most, rows_each; } Sizes;

#define LOWEST (sizeof(KEY) == 8 ? LONG_MIN : INT_MIN)
#define EACH_VECTOR(take)                                                      \
    {                                                                          \
        index column = first + get_local_id(0) * LANES;                        \
        V(KEY) x;                                                              \
        SEVERAL_LOADS for (; column + LANES <= end; column += GROUP * LANES) { \
            const int count = LANES;                                           \
            keys(keys_ARGUMENTS, row, column, count, &x);                      \
            take;                                                              \
        }                                                                      \
        if (column < end) {                                                    \
            const int count = end - column;                                    \
            keys(keys_ARGUMENTS, row, column, count, &x);                      \
            take;                                                              \
        }                                                                      \
    }

#if GROUP == 1
// The best so far are a heap with its least on top. Few vectors have a key that beats it.
#define SEVERAL_LOADS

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
    const V(char) beats = CONVERT(char, x > heap[0]);
    if (as_ulong2(beats).x | as_ulong2(beats).y)
        ROLLED for (int i = 0; i < count; i++)
            if (LANE(KEY, x, i) > heap[0]) sink(heap, size, LANE(KEY, x, i));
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
#else
// Any `size` keys give a bound that the best must reach. The first is from each work-item's greatest. Should too many
// keys reach it, those that there was room for give a higher one.
#ifdef HAS_NVIDIA
#define SEVERAL_LOADS _Pragma("unroll 4")
#else
#define SEVERAL_LOADS
#endif

INLINE int greater_than(KEY key, local const KEY *held, int count) {
    int found = 0;
    for (int i = 0; i < count; i++) found += held[i] > key;
    return found;
}

kernel void select_keys(SLICE, const Sizes s, global KEY *restrict best, keys_PARAMETERS) {
    RETURN_IF_IDLE;
    local KEY held[ROOM], bound;
    local int reached;
    const int me = get_local_id(0);
    const index row = GROUP_ID / s.parts, part = GROUP_ID % s.parts;
    const index first = part * s.span, end = min(first + s.span, s.columns);
    const int size = min(s.most, (long)end - first);
    KEY greatest = LOWEST;
    int offered = end - first > GROUP && size <= GROUP ? GROUP : 0;
    if (offered) EACH_VECTOR(EACH_LANE(i, count) greatest = max(greatest, LANE(KEY, x, i)))
    held[me] = greatest;
    if (me == 0) bound = LOWEST;
    do {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (me == 0) reached = 0;
        for (int i = me; i < min(offered, ROOM); i += GROUP)
            if (greater_than(held[i], held, min(offered, ROOM)) == size - 1 && held[i] > LOWEST) bound = held[i];
        barrier(CLK_LOCAL_MEM_FENCE);
        const KEY least = bound;
        EACH_VECTOR(EACH_LANE(i, count) if (LANE(KEY, x, i) >= least) {
            const int place = atomic_inc(&reached);
            if (place < ROOM) held[place] = LANE(KEY, x, i);
        })
        barrier(CLK_LOCAL_MEM_FENCE);
        offered = reached;
    } while (offered > ROOM);
    for (int i = me; i < offered; i += GROUP) {
        const int place = greater_than(held[i], held, offered);
        if (place < size) best[s.start + row * s.pitch + part * s.most + place] = held[i];
    }
}
#endif
