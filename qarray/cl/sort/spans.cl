// select.cl for a work-group that keeps many keys: a merge sort of its whole span, in local memory.
//
// A work-item sorts EACH keys in registers. In each round it then makes EACH keys of a merged run, as merge.cl does.

#define EACH (ROOM / GROUP)
// A gap after each work-item's keys spreads them over the banks.
#define HELD(i) held[(i) + (uint)(i) / EACH]

INLINE void hold(local KEY *held, int at, V(KEY) x, int count) { EACH_LANE(i, count) HELD(at + i) = LANE(KEY, x, i); }

kernel void select_keys(SLICE, const Sizes s, global KEY *restrict best, keys_PARAMETERS) {
    RETURN_IF_IDLE;
    local KEY held[ROOM + GROUP + 1];
    const int me = get_local_id(0), start = me * EACH;
    const index row = GROUP_ID / s.parts, part = GROUP_ID % s.parts;
    const index first = part * s.span, end = min(first + s.span, s.columns);
    EACH_VECTOR(hold(held, column - first, x, count))
    barrier(CLK_LOCAL_MEM_FENCE);
    KEY mine[EACH];
    UNROLL for (int i = 0; i < EACH; i++) mine[i] = start + i < end - first ? HELD(start + i) : LOWEST;
    UNROLL for (int size = 2; size <= EACH; size *= 2)  // a bitonic network
        UNROLL for (int step = size / 2; step; step /= 2)
            UNROLL for (int i = 0; i < EACH; i++) {
                const int j = i ^ (step == size / 2 ? size - 1 : step);
                const KEY x = mine[i], y = mine[j];
                if (i < j) mine[i] = max(x, y), mine[j] = min(x, y);
            }
    for (int length = EACH;; length *= 2) {
        UNROLL for (int i = 0; i < EACH; i++) HELD(start + i) = mine[i];
        barrier(CLK_LOCAL_MEM_FENCE);
        if (length == ROOM) break;
        const int a = start & -2 * length, b = a + length, before = start - a;
        int i = max(before - length, 0), high = min(before, length);
        while (i < high) {
            const int middle = (i + high) / 2;
            if (HELD(a + middle) > HELD(b + before - middle - 1)) i = middle + 1;
            else high = middle;
        }
        int j = before - i;
        KEY x = i < length ? HELD(a + i) : LOWEST, y = j < length ? HELD(b + j) : LOWEST;
        UNROLL for (int n = 0; n < EACH; n++) {
            const bool takes_a = x > y;
            mine[n] = takes_a ? x : y;
            i += takes_a, j += !takes_a;
            const int next = takes_a ? i : j;
            const KEY key = next < length ? HELD((takes_a ? a : b) + next) : LOWEST;
            x = takes_a ? key : x, y = takes_a ? y : key;
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    const int size = min(s.most, (long)end - first);
    for (int i = me; i < size; i += GROUP) best[s.start + row * s.pitch + part * s.most + i] = HELD(i);
}
