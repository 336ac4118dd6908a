// What the float products for CPUs share:
//
//     epilogue((part * matrices + matrix) * rows + i, j, sum over the part's k of a[matrix][i][k] * b[matrix][k][j])
//
// The generated `weights` dequantizes `b` as it lies. With DOWN its lanes run along k, and its rows are
// [matrix][j]. Otherwise they run along j, and its rows are [matrix][k].
// A work-group is one work-item, which makes `high` x `broad` outputs from `deep` values of k.

typedef struct {
    long a_start, matrix_stride, row_stride, depth_stride, matrices, rows, columns, depth, high, broad, deep;
} Sizes;

typedef struct {
    long a;            // where its first row starts
    index b;           // its matrix's first row in `weights`
    index row, column; // of its first output
    index first, end;  // of the depth
    int rows, columns;
} Task;

// Neighbouring tasks share their weights.
INLINE Task task_at(const Sizes s, long number) {
    const long down = CEIL_DIV(s.rows, s.high), across = CEIL_DIV(s.columns, s.broad);
    const long top = number % down * s.high, left = number / down % across * s.broad;
    const long layer = number / down / across, matrix = layer % s.matrices, first = layer / s.matrices * s.deep;
    return (Task){s.a_start + matrix * s.matrix_stride + top * s.row_stride, matrix * (DOWN ? s.columns : s.depth),
                  layer * s.rows + top, left, first, min(first + s.deep, s.depth),
                  min(s.high, s.rows - top), min(s.broad, s.columns - left)};
}

#ifdef HAS_POCL
#define LOAD_REALS(p) LOAD_RUN(REAL, p)
#else
#define LOAD_REALS(p) VLOAD(p)
#endif
#define EIGHT JOIN(REAL, 8)

// Lanes from `count` on are zero, so that an infinity beside them makes no NaN.
INLINE V(REAL) first_lanes(V(REAL) x, int count) {
    return JOIN(MASK_, REAL)(LANE_NUMBERS < count) ? x : SPLAT(REAL, 0);
}

DEFINE_TRANSPOSE(transpose, EIGHT)
