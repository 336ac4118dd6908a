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

// Two rounds that interleave within each half of a vector, and one that exchanges halves.
INLINE void transpose(EIGHT *x) {
    EIGHT y[8], z[8];
    UNROLL for (int i = 0; i < 8; i += 2) {
        const EIGHT p = x[i], q = x[i + 1];
        y[i] = (EIGHT)(p.s0, q.s0, p.s1, q.s1, p.s4, q.s4, p.s5, q.s5);
        y[i + 1] = (EIGHT)(p.s2, q.s2, p.s3, q.s3, p.s6, q.s6, p.s7, q.s7);
    }
    UNROLL for (int i = 0; i < 4; i++) {
        const EIGHT p = y[i / 2 * 4 + i % 2], q = y[i / 2 * 4 + i % 2 + 2];
        z[2 * i] = (EIGHT)(p.s01, q.s01, p.s45, q.s45);
        z[2 * i + 1] = (EIGHT)(p.s23, q.s23, p.s67, q.s67);
    }
    UNROLL for (int i = 0; i < 4; i++) x[i] = (EIGHT)(z[i].lo, z[i + 4].lo), x[i + 4] = (EIGHT)(z[i].hi, z[i + 4].hi);
}
