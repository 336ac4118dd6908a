// out[row, column] = elementwise(inputs[row, column])
//
// Quantize, dequantize, the output stage, copies and every elementwise operation are this kernel with a
// different generated `elementwise`. Columns are the output's nearest axis; rows are all its other axes.
// With LOOPS a work-item takes `rows_each` rows of `span` columns; without, it takes one vector, and if SKEWED
// a row's first is short, so that the rest are aligned.
// It starts fetching what lies `rows_ahead` and `columns_ahead` further on. If CHECKED, it keeps counters.

typedef struct { long rows, columns, rows_each, span, spans, rows_ahead, columns_ahead; } Sizes;

#ifdef CHECKED
#define COUNTER_PARAMETERS , global Slot *page, const SlotNumber number
#define COUNTER_ARGUMENTS , page, number
#define EVALUATE(row, column, count) elementwise(elementwise_ARGUMENTS, row, column, count, &counters)
#else
#define COUNTER_PARAMETERS
#define COUNTER_ARGUMENTS
#define EVALUATE(row, column, count) elementwise(elementwise_ARGUMENTS, row, column, count)
#endif

kernel void map(SLICE, const Sizes sizes, elementwise_PARAMETERS COUNTER_PARAMETERS) {
    RETURN_IF_IDLE;
    const index id = GLOBAL_ID, rows = sizes.rows, columns = sizes.columns;
    const index first_row = QUOTIENT(id, sizes.spans) * (index)sizes.rows_each;
    const index first_column = REMAINDER(id, sizes.spans) * (index)sizes.span;
    if (first_row >= rows) return;
#ifdef CHECKED
    global Slot *slot = page + number.first + number.later;
    Counters counters = new_counters(slot);
#endif
#if LOOPS
    const index end_row = min(first_row + (index)sizes.rows_each, rows);
    const index end = min(first_column + (index)sizes.span, columns);
    for (index row = first_row; row < end_row; row++) {
        index column = first_column;
        for (; column + LANES <= end; column += LANES) {
            elementwise_ahead(elementwise_ARGUMENTS, row, column + (index)sizes.columns_ahead);
            EVALUATE(row, column, LANES);
        }
        if (column < end) EVALUATE(row, column, end - column);
    }
#else
    const index later_row = first_row + (index)sizes.rows_ahead, later = first_column + (index)sizes.columns_ahead;
    if (later_row < rows && later < columns) elementwise_ahead(elementwise_ARGUMENTS, later_row, later);
    const index start = first_column - (SKEWED ? elementwise_skew(elementwise_ARGUMENTS, first_row) : 0);
    const index column = max(start, (index)0), end = min(start + LANES, columns);
    if (end - column == LANES) EVALUATE(first_row, column, LANES);
    else if (column < end) EVALUATE(first_row, column, end - column);
#endif
#ifdef CHECKED
    hand_in(counters, slot);
#endif
}
