// What the float products for CPUs share:
//
//     epilogue((part * matrices + matrix) * rows + i, j, sum over the part's k of a[matrix][i][k] * b[matrix][k][j])
//
// The generated `weights` dequantizes `b` as it lies. With K_CONTIGUOUS its lanes run along k, and its rows are
// [matrix][j]. Otherwise they run along j, and its rows are [matrix][k].
// A work-group is one work-item, which makes `tile_m` x `tile_n` outputs from `tile_k` values of k.

typedef struct {
    long a_start, matrix_stride, row_stride, depth_stride, matrices, rows, columns, depth, tile_m, tile_n, tile_k;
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
    const long down = CEIL_DIV(s.rows, s.tile_m), across = CEIL_DIV(s.columns, s.tile_n);
    const long top = number % down * s.tile_m, left = number / down % across * s.tile_n;
    const long layer = number / down / across, matrix = layer % s.matrices, first = layer / s.matrices * s.tile_k;
    return (Task){s.a_start + matrix * s.matrix_stride + top * s.row_stride,
                  matrix * (K_CONTIGUOUS ? s.columns : s.depth), layer * s.rows + top, left, first,
                  min(first + s.tile_k, s.depth), min(s.tile_m, s.rows - top), min(s.tile_n, s.columns - left)};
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
