// Joins the parts that few.cl has stored, each scaled from its own peak to the highest. A work-item makes one vector.

kernel void join_parts(SLICE, const Sizes s, global const V(float) *restrict stored, epilogue_PARAMETERS) {
    RETURN_IF_IDLE;
    const int vectors = CEIL_DIV(s.width, LANES), parts = CEIL_DIV((int)s.length, span_of(s)), pitch = vectors + 2;
    const index all = s.matrices * s.rows * vectors;
    ROLLED for (index id = GLOBAL_ID * EACH; id < min(all, (index)(GLOBAL_ID + 1) * EACH); id++) {
        const index row = QUOTIENT(id, vectors), v = REMAINDER(id, vectors);
        global const V(float) *mine = stored + row * s.parts * pitch;
        V(float) peak = NO_PEAK, total = 0, sums = 0;
        SEVERAL_LOADS for (int part = 0; part < parts; part++) {
            const V(float) own = mine[part * pitch + vectors], higher = AT_LEAST(float, own, peak);
            const V(float) kept = weight_of(peak - higher), weight = weight_of(own - higher);
            total = total * kept + mine[part * pitch + vectors + 1] * weight;
            sums = sums * kept + mine[part * pitch + v] * weight, peak = higher;
        }
        epilogue(epilogue_ARGUMENTS, row, v * LANES, min((index)LANES, (index)s.width - v * LANES), sums * share_of(total));
    }
}
