// Joins the parts that `hand_over` has stored, each scaled from its own peak to the highest. A TEAM shares out the
// parts, and makes EACH vectors of the result.

kernel void join_parts(SLICE, const Sizes s, global const V(float) *restrict stored, epilogue_PARAMETERS) {
    RETURN_IF_IDLE;
    const int vectors = CEIL_DIV(s.width, LANES), parts = CEIL_DIV((int)s.length, span_of(s)), pitch = vectors + 2;
    const int me = GLOBAL_ID % TEAM;
    const index first = GLOBAL_ID / TEAM * EACH, end = min(first + EACH, (index)(s.matrices * s.rows * vectors));
    ROLLED for (index id = first; id < end; id++) {
        const index row = QUOTIENT(id, vectors), v = REMAINDER(id, vectors);
        global const V(float) *mine = stored + row * s.parts * pitch;
        float peak = NO_PEAK, total = 0;
        V(float) sums = 0;
        ROLLED for (int part = me; part < parts; part += TEAM) {
            const float own = mine[part * pitch + vectors].s0, higher = AT_LEAST(float, own, peak);
            const float kept = weight_of(SPLAT(float, peak - higher)).s0;
            const float weight = weight_of(SPLAT(float, own - higher)).s0;
            total = total * kept + mine[part * pitch + vectors + 1].s0 * weight;
            sums = sums * kept + mine[part * pitch + v] * weight, peak = higher;
        }
#if TEAM > 1
        float highest = peak;
        OVER_TEAM(AT_LEAST, highest);
        const float weight = weight_of(SPLAT(float, peak - highest)).s0;
        total *= weight, sums *= weight;
        OVER_TEAM(PLUS, total);
        UNROLL for (int j = 0; j < LANES; j++) OVER_TEAM(PLUS, LANE(float, sums, j));
#endif
        const int count = min((index)LANES, (index)s.width - v * LANES);
        if (me == 0) epilogue(epilogue_ARGUMENTS, row, v * LANES, count, sums * share_of(SPLAT(float, total)));
    }
}
