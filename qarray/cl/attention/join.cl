// Joins the parts that few.cl has stored, each scaled from its own peak to the highest. A TEAM shares out the parts,
// and makes EACH vectors of the result.

kernel void join_parts(SLICE, const Sizes s, global const V(float) *restrict stored, epilogue_PARAMETERS) {
    RETURN_IF_IDLE;
    const int vectors = CEIL_DIV(s.width, LANES), parts = CEIL_DIV((int)s.length, span_of(s)), pitch = vectors + 2;
    const int me = GLOBAL_ID % TEAM;
    const index first = GLOBAL_ID / TEAM * EACH, end = min(first + EACH, (index)(s.matrices * s.rows * vectors));
    ROLLED for (index id = first; id < end; id++) {
        const index row = QUOTIENT(id, vectors), v = REMAINDER(id, vectors);
        global const V(float) *mine = stored + row * s.parts * pitch;
        float peak = NO_PEAK;
        SEVERAL_LOADS for (int part = me; part < parts; part += TEAM)
            peak = AT_LEAST(float, mine[part * pitch + vectors].s0, peak);
        V(float) peaks = peak, total = 0, sums = 0;
        OVER_TEAM(AT_LEAST, peaks);
        SEVERAL_LOADS for (int part = me; part < parts; part += TEAM) {
            const float weight = weight_of(mine[part * pitch + vectors].s0 - peaks).s0;
            total += mine[part * pitch + vectors + 1].s0 * weight, sums += mine[part * pitch + v] * weight;
        }
        OVER_TEAM(PLUS, total);
        OVER_TEAM(PLUS, sums);
        const int count = min((index)LANES, (index)s.width - v * LANES);
        if (me == 0) epilogue(epilogue_ARGUMENTS, row, v * LANES, count, sums * share_of(total));
    }
}
