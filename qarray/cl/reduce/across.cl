// A reduction whose columns are folded; see folds.cl.
//
// A TEAM of work-items has one task, and on a CPU `kept_each` short ones. A task that has all the elements of its
// result may go over them several times: first for the EARLIER rounds, terms0 and terms1, whose results the later
// ones are given; and if it SPREADS, a last time for `epilogue`.

#define START(i, T, FOLD, identity) V(T) total##i = SPLAT(T, identity), term##i;
#ifdef HAS_POCL  // where each step waits for the one before it
#define WHOLE_MAXIMUM(T, x, y) MAXIMA_##T(x, y)
#define WHOLE_PLUS PLUS
#define WHOLE_AT_LEAST AT_LEAST
#define WHOLE_AT_MOST AT_MOST
#define ADD(i, T, FOLD, identity) total##i = WHOLE_##FOLD(T, term##i, total##i);
#else
#define ADD(i, T, FOLD, identity) total##i = FOLD(T, term##i, total##i);
#endif
#define ADD_INSIDE(i, T, FOLD, identity) total##i = SELECT(T, inside, FOLD(T, term##i, total##i), total##i);
#define SINGLE(i, T, FOLD, identity) , SPLAT(T, single##i)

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

// Every member of a team ends with its result. NVIDIA's warps need no local memory among themselves.
#ifdef HAS_NVIDIA
#define WARP 32
INLINE uint other_word(uint x, int distance) {
    asm volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, -1;" : "+r"(x) : "r"(distance));
    return x;
}
#define OTHER_int(x, d) as_int(other_word(as_uint(x), d))
#define OTHER_float(x, d) as_float(other_word(as_uint(x), d))
#define OTHER_long(x, d) (long)upsample(other_word(as_ulong(x) >> 32, d), other_word(as_ulong(x), d))
#define OTHER_double(x, d) as_double(OTHER_long(x, d))
#define JOIN_WARP(i, T, FOLD, identity)                                       \
    UNROLL for (int distance = 1; distance < WARP && distance < TEAM; distance *= 2) { \
        const T other = OTHER_##T(single##i, distance);                       \
        single##i = FOLD(T, other, single##i);                                \
    }
#else
#define WARP 1
#define JOIN_WARP(i, T, FOLD, identity)
#endif
#if TEAM > WARP
#define DECLARE_SHARED(i, T, FOLD, identity) local T shared##i[GROUP / WARP];
#define JOIN_TEAM(i, T, FOLD, identity)                                                  \
    {                                                                                    \
        local T *team = shared##i + (get_local_id(0) - me) / WARP;                       \
        if (me % WARP == 0) team[me / WARP] = single##i;                                 \
        for (int step = TEAM / WARP / 2; step >= 8; step /= 2) {                         \
            barrier(CLK_LOCAL_MEM_FENCE);                                                \
            if (me < step) team[me] = FOLD(T, team[me + step], team[me]);                \
        }                                                                                \
        barrier(CLK_LOCAL_MEM_FENCE);                                                    \
        single##i = team[0];                                                             \
        UNROLL for (int j = 1; j < 8 && j < TEAM / WARP; j++) single##i = FOLD(T, team[j], single##i); \
    }
#else
#define DECLARE_SHARED(i, T, FOLD, identity)
#define JOIN_TEAM(i, T, FOLD, identity)
#endif

#define HEAD(f) (-f##_skew(f##_ARGUMENTS, row) & (LANES - 1))
// If SKEWED, a row's first vector is short, so that the rest are aligned. One work-item has that, and another the last.
#define EACH_VECTOR(f, whole, fewer)                                                             \
    for (index r = first_row; r < end_row; r++) {                                                \
        const index row = kept * sizes.folded_rows + r;                                          \
        const index start = SKEWED ? min(end, first_column + HEAD(f)) : first_column;    \
        const int rest = (uindex)(end - start) % LANES;                                          \
        SEVERAL_LOADS for (index column = start + me * LANES; column + LANES <= end; column += TEAM * LANES) { whole } \
        const index column = SKEWED && me == 0 ? first_column : end - rest;                      \
        const int count = SKEWED && me == 0 ? start - first_column : me == TEAM - 1 ? rest : 0;  \
        if (count) { fewer }                                                                     \
    }
#define ROUND(f, GIVEN)                                                                          \
    f##_FOLDS(START)                                                                             \
    EACH_VECTOR(f, f(f##_ARGUMENTS, row, column, LANES GIVEN(SINGLE) f##_FOLDS(TERM));           \
                f##_FOLDS(ADD),                                                                  \
                const V(int) inside = LANE_NUMBERS < count;                                      \
                f(f##_ARGUMENTS, row, column, count GIVEN(SINGLE) f##_FOLDS(TERM));              \
                f##_FOLDS(ADD_INSIDE))                                                           \
    f##_FOLDS(JOIN_LANES) f##_FOLDS(JOIN_WARP) f##_FOLDS(JOIN_TEAM)

#define NO_FOLDS(X)
#if EARLIER == 2
#define EARLIER_FOLDS(X) terms0_FOLDS(X) terms1_FOLDS(X)
#define ALL_TERMS(X) terms0_##X, terms1_##X, terms_##X
#elif EARLIER == 1
#define EARLIER_FOLDS terms0_FOLDS
#define ALL_TERMS(X) terms0_##X, terms_##X
#else
#define EARLIER_FOLDS NO_FOLDS
#define ALL_TERMS(X) terms_##X
#endif
#define FINISH(row, column, count) \
    epilogue(epilogue_ARGUMENTS, row, column, count EARLIER_FOLDS(SINGLE) terms_FOLDS(SINGLE));

kernel void reduce(SLICE, const Sizes sizes, ALL_TERMS(PARAMETERS), epilogue_PARAMETERS) {
    RETURN_IF_IDLE;
    EARLIER_FOLDS(DECLARE_SHARED) terms_FOLDS(DECLARE_SHARED)
    const int me = get_local_id(0) % TEAM;
    const index parts = sizes.row_parts * sizes.spans, number = GROUP_ID * (GROUP / TEAM) + get_local_id(0) / TEAM;
    const index first_kept = QUOTIENT(number, parts) * (GROUP > 1 ? 1 : sizes.kept_each);
    const index part = REMAINDER(number, parts);
    const index first_row = QUOTIENT(part, sizes.spans) * sizes.rows_each;
    // A team that has no task still comes to the barriers.
    const index end_row = first_kept < sizes.kept_rows ? min(first_row + sizes.rows_each, sizes.folded_rows) : 0;
    const index first_column = REMAINDER(part, sizes.spans) * sizes.span;
    const index end = min(first_column + sizes.span, sizes.columns);
    const int tasks = GROUP > 1 ? 1 : min(sizes.kept_each, sizes.kept_rows - first_kept);

    for (int task = 0; task < tasks; task++) {
        const index kept = first_kept + task;
#if EARLIER > 0
        ROUND(terms0, NO_FOLDS)
#endif
#if EARLIER > 1
        ROUND(terms1, terms0_FOLDS)
#endif
        ROUND(terms, EARLIER_FOLDS)
#if SPREADS
        EACH_VECTOR(epilogue, FINISH(row, column, LANES), FINISH(row, column, count))
#else
        if (me == 0 && end_row) FINISH(part * sizes.kept_rows + kept, 0, 1)
#endif
    }
}
