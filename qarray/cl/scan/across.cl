// A scan whose lines are rows; see scan.cl. A work-group takes a part of `each` rows.

INLINE V(ACC) running(V(ACC) x) {
#if defined(HAS_POCL) && LANES == 16
    const V(ACC) zeros = SPLAT(ACC, 0);
    x += __builtin_shufflevector(zeros, x, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30);
    x += __builtin_shufflevector(zeros, x, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29);
    x += __builtin_shufflevector(zeros, x, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27);
    x += __builtin_shufflevector(zeros, x, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23);
#else
    UNROLL for (int i = 1; i < LANES; i++) LANE(ACC, x, i) += LANE(ACC, x, i - 1);
#endif
    return x;
}

// The sum of what the work-items before this one give, and in `all` that of the whole group. Every one must call it.
INLINE ACC of_those_before(ACC mine, local ACC *shared, ACC *all) {
#if GROUP == 1
    *all = mine;
    return 0;
#else
    const int me = get_local_id(0);
    int at = 0;
    shared[me] = mine;
    barrier(CLK_LOCAL_MEM_FENCE);
    UNROLL for (int distance = 1; distance < GROUP; distance *= 4) {
        UNROLL for (int i = 1; i < 4; i++) mine += me >= i * distance ? shared[at + me - i * distance] : 0;
        at = GROUP - at;
        shared[at + me] = mine;
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    const ACC before = me ? shared[at + me - 1] : 0;
    *all = shared[at + GROUP - 1];
    barrier(CLK_LOCAL_MEM_FENCE);
    return before;
#endif
}

kernel void scan(SLICE, const Sizes s, global ACC *totals, terms_PARAMETERS MORE_PARAMETERS) {
    RETURN_IF_IDLE;
#if GROUP == 1
    local ACC *const shared = 0;
#else
    local ACC shared[2 * GROUP];
#endif
    const int me = get_local_id(0);
    const index part = GROUP_ID % s.parts, top = GROUP_ID / s.parts * s.each, first = part * s.span;
    const index end = min(first + s.span, s.length), bottom = GROUP > 1 ? top + 1 : min(top + s.each, s.lines);
    for (index row = top; row < bottom; row++) {
        V(ACC) x, lanes = SPLAT(ACC, 0);
        ACC sum = 0, all;
        if (!TOTALS && s.parts > 1) {
            for (index before = me; before < part; before += GROUP) sum += totals[row * s.parts + before];
            of_those_before(sum, shared, &sum);
        }
        for (index chunk = first; chunk < end; chunk += GROUP * LANES) {
            const index column = chunk + me * LANES, count = min(end - column, (index)LANES);
            if (count == LANES) {
                terms(terms_ARGUMENTS, row, column, LANES, &x);
            } else {
                if (count > 0) terms(terms_ARGUMENTS, row, column, count, &x);
                x = KEPT(ACC, LANE_NUMBERS < (int)max(count, (index)0), x);
            }
#if TOTALS
            lanes += x;
#else
            x = running(x);
            const ACC before = of_those_before(LANE(ACC, x, LANES - 1), shared, &all);
            x += GROUP > 1 ? sum + before : sum;
            sum += all;
            if (count == LANES) FINISH(row, column, LANES, x);
            else if (count > 0) FINISH(row, column, count, x);
#endif
        }
#if TOTALS
        lanes = running(lanes);
        of_those_before(LANE(ACC, lanes, LANES - 1), shared, &all);
        if (me == 0) totals[row * s.parts + part] = all;
#endif
    }
}
