// A reduction whose columns are kept; see folds.cl.
//
// A work-item is a task, VECTORS vectors wide. A CPU takes many, and so reads memory in order.

#define START_ALL(i, T, FOLD, identity) \
    V(T) totals##i[VECTORS], term##i;   \
    for (int v = 0; v < VECTORS && v * LANES < width; v++) totals##i[v] = SPLAT(T, identity);
#define ADD_AT(i, T, FOLD, identity) totals##i[v % VECTORS] = FOLD(T, term##i, totals##i[v % VECTORS]);
#define TOTAL_AT(i, T, FOLD, identity) , totals##i[v]

kernel void reduce(SLICE, const Sizes sizes, terms_PARAMETERS, epilogue_PARAMETERS) {
    RETURN_IF_IDLE;
    const index band = QUOTIENT(GLOBAL_ID, sizes.spans);
    const index column = REMAINDER(GLOBAL_ID, sizes.spans) * (VECTORS * LANES);
    const index kept = QUOTIENT(band, sizes.row_parts), part = REMAINDER(band, sizes.row_parts);
    if (kept >= sizes.kept_rows) return;
    const index first_row = part * sizes.rows_each, end_row = min(first_row + sizes.rows_each, sizes.folded_rows);
    const int width = min((long)VECTORS * LANES, sizes.columns - column);

    terms_FOLDS(START_ALL)
    index r = first_row;
#if VECTORS == 1
    if (width == LANES) {
        SEVERAL_LOADS for (; r < end_row; r++) {
            const uint v = 0;
            terms(terms_ARGUMENTS, kept * sizes.folded_rows + r, column, LANES terms_FOLDS(TERM));
            terms_FOLDS(ADD_AT)
        }
    }
#endif
    for (; r < end_row; r++) {
        const index row = kept * sizes.folded_rows + r;
        uint v = 0;
        for (; v < VECTORS && v < width / LANES; v++) {
            terms(terms_ARGUMENTS, row, column + v * LANES, LANES terms_FOLDS(TERM));
            terms_FOLDS(ADD_AT)
        }
        if (width % LANES) {
            terms(terms_ARGUMENTS, row, column + v * LANES, width % LANES terms_FOLDS(TERM));
            terms_FOLDS(ADD_AT)
        }
    }
    for (int v = 0; v < VECTORS && v * LANES < width; v++)
        epilogue(epilogue_ARGUMENTS, part * sizes.kept_rows + kept, column + v * LANES,
             min(LANES, width - v * LANES) terms_FOLDS(TOTAL_AT));
}
