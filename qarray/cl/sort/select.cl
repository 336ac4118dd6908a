// best[row][part][0 .. most) = the greatest of keys(row, column) over the part's `span` columns, in descending order.
//
// No two keys of a row are equal. A last part with fewer columns than `most` leaves the rest unwritten.
// ROOM is the number of keys that a task can hold.

typedef struct { long start, pitch, rows, columns, span, parts, most, rows_each; } Sizes;

#define LOWEST (sizeof(KEY) == 8 ? LONG_MIN : INT_MIN)
#define EACH_VECTOR(take)                                                      \
    {                                                                          \
        index column = first + get_local_id(0) * LANES;                        \
        V(KEY) x;                                                              \
        SEVERAL_LOADS for (; column + LANES <= end; column += GROUP * LANES) { \
            const int count = LANES;                                           \
            keys(keys_ARGUMENTS, row, column, count, &x);                      \
            take;                                                              \
        }                                                                      \
        if (column < end) {                                                    \
            const int count = end - column;                                    \
            keys(keys_ARGUMENTS, row, column, count, &x);                      \
            take;                                                              \
        }                                                                      \
    }
