// A scan down columns; see scan.cl. The rows are [line][length], and a work-item takes a part of VECTORS of columns.

kernel void scan(SLICE, const Sizes s, global ACC *totals, terms_PARAMETERS MORE_PARAMETERS) {
    RETURN_IF_IDLE;
    const long task = GLOBAL_ID / s.bands, line = task / s.parts, part = task % s.parts;
    const index column = GLOBAL_ID % s.bands * (VECTORS * LANES);
    const index width = min((long)VECTORS * LANES, s.columns - column);
    if (line >= s.lines) return;
#define EACH_VECTOR for (int v = 0; v < VECTORS && v * LANES < width; v++)
#define PLACE(part) (((line * s.parts + part) * s.bands * VECTORS + v) * LANES + column)
    V(ACC) sums[VECTORS], term;
    EACH_VECTOR sums[v] = SPLAT(ACC, 0);
    if (!TOTALS)
        for (long before = 0; before < part; before++)
            EACH_VECTOR sums[v] += *(global V(ACC) *)(totals + PLACE(before));
    const index first = line * s.length + part * s.span, end = first + min(s.span, s.length - part * s.span);
    SEVERAL_LOADS for (index row = first; row < end; row++) EACH_VECTOR {
        if (v * LANES + LANES <= width) {
            terms(terms_ARGUMENTS, row, column + v * LANES, LANES, &term);
            sums[v] += term;
            FINISH(row, column + v * LANES, LANES, sums[v]);
        } else {
            terms(terms_ARGUMENTS, row, column + v * LANES, width % LANES, &term);
            sums[v] += term;
            FINISH(row, column + v * LANES, width % LANES, sums[v]);
        }
    }
    if (TOTALS) EACH_VECTOR *(global V(ACC) *)(totals + PLACE(part)) = sums[v];
}
