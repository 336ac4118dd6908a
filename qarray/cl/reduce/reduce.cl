// then(fold of terms(inputs) over the folded axes), for several folds at once.
//
// The rows of `terms` are [kept_rows][folded_rows]. Its columns are folded too (ACROSS) or kept.
// A task folds `rows_each` rows of `span` columns. Where one result takes several tasks, their
// partial results go to the rows [part][kept_rows] of `then`, for another pass to fold.
//
// FOLDS(X) expands to X(number, type, operation, identity) for each fold.

typedef struct { long kept_rows, folded_rows, columns, rows_each, row_parts, span, spans, kept_each; } Sizes;

#define START(i, T, FOLD, identity) V(T) total##i = SPLAT(T, identity), term##i;
#define TERM(i, T, FOLD, identity) , &term##i
#define ADD(i, T, FOLD, identity) total##i = FOLD(T, term##i, total##i);
#define ADD_INSIDE(i, T, FOLD, identity) total##i = SELECT(T, inside, FOLD(T, term##i, total##i), total##i);

#if defined(HAS_POCL) && LANES == 16
#define JOIN_LANES(i, T, FOLD, identity)                     \
    const T##8 eight##i = FOLD(T, total##i.lo, total##i.hi); \
    const T##4 four##i = FOLD(T, eight##i.lo, eight##i.hi);  \
    const T##2 two##i = FOLD(T, four##i.lo, four##i.hi);     \
    T single##i = FOLD(T, two##i.x, two##i.y);
#else
#define JOIN_LANES(i, T, FOLD, identity) \
    T single##i = identity;              \
    EACH_LANE(j, LANES) single##i = FOLD(T, LANE(T, total##i, j), single##i);
#endif
#define DECLARE_SHARED(i, T, FOLD, identity) local T shared##i[GROUP];
#define SHARE(i, T, FOLD, identity) shared##i[me] = single##i;
#define JOIN_ITEMS(i, T, FOLD, identity) shared##i[me] = single##i = FOLD(T, shared##i[me + step], single##i);
#define SINGLE(i, T, FOLD, identity) , SPLAT(T, single##i)

#if ACROSS
// A work-group is a task. On a CPU it is `kept_each` short ones.
kernel void reduce(SLICE, const Sizes sizes, terms_PARAMETERS, then_PARAMETERS) {
    RETURN_IF_IDLE;
    const int me = get_local_id(0);
    const index parts = sizes.row_parts * sizes.spans;
    const index first_kept = QUOTIENT(GROUP_ID, parts) * (GROUP > 1 ? 1 : sizes.kept_each);
    const index part = REMAINDER(GROUP_ID, parts);
    const index first_row = QUOTIENT(part, sizes.spans) * sizes.rows_each;
    const index end_row = min(first_row + sizes.rows_each, sizes.folded_rows);
    const index first_column = REMAINDER(part, sizes.spans) * sizes.span;
    const index end = min(first_column + sizes.span, sizes.columns);
    const int tasks = GROUP > 1 ? 1 : min(sizes.kept_each, sizes.kept_rows - first_kept);
#if GROUP > 1
    FOLDS(DECLARE_SHARED)
#endif

    for (int task = 0; task < tasks; task++) {
        const index kept = first_kept + task;
        FOLDS(START)
        for (index r = first_row; r < end_row; r++) {
            const index row = kept * sizes.folded_rows + r;
            index column = first_column + me * LANES;
#ifdef HAS_NVIDIA
            #pragma unroll 4
#endif
            for (; column + LANES <= end; column += GROUP * LANES) {
                terms(terms_ARGUMENTS, row, column, LANES FOLDS(TERM));
                FOLDS(ADD)
            }
            if (column < end) {
                const V(int) inside = LANE_NUMBERS < (int)(end - column);
                terms(terms_ARGUMENTS, row, column, end - column FOLDS(TERM));
                FOLDS(ADD_INSIDE)
            }
        }
        FOLDS(JOIN_LANES)
#if GROUP > 1
        FOLDS(SHARE)
        for (int step = GROUP / 2; step > 0; step /= 2) {
            barrier(CLK_LOCAL_MEM_FENCE);
            if (me < step) { FOLDS(JOIN_ITEMS) }
        }
#endif
        if (me == 0) then(then_ARGUMENTS, part * sizes.kept_rows + kept, 0, 1 FOLDS(SINGLE));
    }
}
#else
// A work-item is a task, VECTORS vectors wide. A CPU takes many, and so reads memory in order.
#define START_ALL(i, T, FOLD, identity) \
    V(T) totals##i[VECTORS], term##i;   \
    for (int v = 0; v < VECTORS && v * LANES < width; v++) totals##i[v] = SPLAT(T, identity);
#define ADD_AT(i, T, FOLD, identity) totals##i[v % VECTORS] = FOLD(T, term##i, totals##i[v % VECTORS]);
#define TOTAL_AT(i, T, FOLD, identity) , totals##i[v]

kernel void reduce(SLICE, const Sizes sizes, terms_PARAMETERS, then_PARAMETERS) {
    RETURN_IF_IDLE;
    const index band = QUOTIENT(GLOBAL_ID, sizes.spans);
    const index column = REMAINDER(GLOBAL_ID, sizes.spans) * (VECTORS * LANES);
    const index kept = QUOTIENT(band, sizes.row_parts), part = REMAINDER(band, sizes.row_parts);
    if (kept >= sizes.kept_rows) return;
    const index first_row = part * sizes.rows_each, end_row = min(first_row + sizes.rows_each, sizes.folded_rows);
    const int width = min((long)VECTORS * LANES, sizes.columns - column);

    FOLDS(START_ALL)
    for (index r = first_row; r < end_row; r++) {
        const index row = kept * sizes.folded_rows + r;
        uint v = 0;
        for (; v < VECTORS && v < width / LANES; v++) {
            terms(terms_ARGUMENTS, row, column + v * LANES, LANES FOLDS(TERM));
            FOLDS(ADD_AT)
        }
        if (width % LANES) {
            terms(terms_ARGUMENTS, row, column + v * LANES, width % LANES FOLDS(TERM));
            FOLDS(ADD_AT)
        }
    }
    for (int v = 0; v < VECTORS && v * LANES < width; v++)
        then(then_ARGUMENTS, part * sizes.kept_rows + kept, column + v * LANES,
             min(LANES, width - v * LANES) FOLDS(TOTAL_AT));
}
#endif
