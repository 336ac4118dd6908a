// counts[task][key] = how many of a task's elements have that key, from 0 to KEYS - 1.
//
// The rows are cut into pieces of `span` columns, and a work-group takes `each` pieces. On a GPU the tasks share one
// table, which starts as zeros, unless a table fits in local memory.

typedef struct { long columns, span, spans, pieces, each; } Sizes;

#ifdef HAS_OWN_HEADER
int BUILTIN atomic_inc(volatile global int *);
#endif

#if GROUP == 1
// Runs of one key would wait on one counter, so a small table has several copies.
#define COPIES (KEYS <= 256 ? 4 : 1)
#define STRIDE (KEYS + 16)
#define ADD(i, key) table[(i) % COPIES * STRIDE + (key)]++
#elif KEYS <= 256
#define COPIES 8
#define STRIDE (KEYS + 1)
#define ADD(i, key) atomic_inc(table + me % COPIES * STRIDE + (key))
#else
#define COPIES 0
#define ADD(i, key) atomic_inc(counts + (key))
#endif

kernel void count(SLICE, const Sizes s, global int *counts, keys_PARAMETERS) {
    RETURN_IF_IDLE;
    const int me = get_local_id(0);
    const long task = GROUP_ID;
#if GROUP == 1
    int table[COPIES * STRIDE];
#elif COPIES
    local int table[COPIES * STRIDE];
#endif
#if COPIES
    for (int i = me; i < COPIES * STRIDE; i += GROUP) table[i] = 0;
    if (GROUP > 1) barrier(CLK_LOCAL_MEM_FENCE);
#endif
    for (long piece = task * s.each; piece < min(task * s.each + s.each, s.pieces); piece++) {
        const index row = piece / s.spans, first = piece % s.spans * s.span, end = min(first + s.span, s.columns);
        index column = first + me * LANES;
        V(int) found;
        for (; column + LANES <= end; column += GROUP * LANES) {
            keys(keys_ARGUMENTS, row, column, LANES, &found);
#if GROUP == 1
            volatile V(int) stored = found;  // loading a lane is quicker than extracting it
            UNROLL for (int i = 0; i < LANES; i++) ADD(i, LANE(volatile uint, stored, i));
#else
            UNROLL for (int i = 0; i < LANES; i++) ADD(i, LANE(int, found, i));
#endif
        }
        if (column < end) {
            keys(keys_ARGUMENTS, row, column, end - column, &found);
            EACH_LANE(i, end - column) ADD(0, LANE(int, found, i));
        }
    }
#if COPIES
    if (GROUP > 1) barrier(CLK_LOCAL_MEM_FENCE);
    for (int key = me; key < KEYS; key += GROUP) {
        int sum = 0;
        UNROLL for (int i = 0; i < COPIES; i++) sum += table[i * STRIDE + key];
        counts[task * KEYS + key] = sum;
    }
#endif
}
