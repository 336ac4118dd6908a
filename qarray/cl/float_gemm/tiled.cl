// epilogue(matrix * rows + i, j, sum over k of a[matrix][i][k] * weights(matrix * depth + k, j))
//
// `a` has any strides. The generated `weights` dequantizes as it loads, so the right factor
// never exists as floats. A work-group makes TILE_ROWS x TILE_COLUMNS outputs, each work-item ROWS x LANES at a
// time. Each K_BLOCK is summed by itself, which keeps the rounding error of a long sum small.

#define ROWS TILE_ROWS
#define K_BLOCK 64
#define VECTORS (TILE_COLUMNS / LANES / GROUP)
#define EACH_VECTOR(v, column) \
    for (long v = 0, column = left; v < VECTORS && column < s.columns; v++, column += GROUP * LANES)
#define COUNT(column) min((long)LANES, s.columns - column)
// A GPU keeps its few totals in registers only if their indices are constants.
#define EACH_ROW(i) UNROLL for (int i = 0; i < ROWS; i++) if (i < height)

typedef struct { long a_start, matrix_stride, row_stride, depth_stride, rows, columns, depth; } Sizes;

// Adds the terms from `first` on, K_BLOCK at most, to `height` rows of `count` columns.
INLINE void add_k_block(const Sizes s, global const REAL *restrict a, V(REAL) *totals, long matrix,
                        long first, int height, long column, int count, weights_PARAMETERS) {
    #pragma OPENCL FP_CONTRACT ON
    const int length = min((long)K_BLOCK, s.depth - first);
    global const REAL *rows[ROWS];
    V(REAL) sums[ROWS];
    UNROLL for (int r = 0; r < ROWS; r++) {
        rows[r] = a + min(r, height - 1) * s.row_stride + first * s.depth_stride;
        sums[r] = 0;
    }
    for (int k = 0; k < length; k++) {
        V(REAL) values;
        weights(weights_ARGUMENTS, matrix * s.depth + first + k, column, count, &values);
        UNROLL for (int r = 0; r < ROWS; r++) sums[r] += rows[r][k * s.depth_stride] * values;
    }
    UNROLL for (int r = 0; r < ROWS; r++) totals[r] = first ? totals[r] + sums[r] : sums[r];
}

kernel void float_matmul(SLICE, const Sizes s, global const REAL *restrict a, weights_PARAMETERS, epilogue_PARAMETERS) {
    RETURN_IF_IDLE;
    const long across = CEIL_DIV(s.columns, TILE_COLUMNS), down = CEIL_DIV(s.rows, TILE_ROWS), id = GROUP_ID;
    const long matrix = id / across / down, top = id / across % down * TILE_ROWS;
    const long left = id % across * TILE_COLUMNS + get_local_id(0) * LANES;
    const int height = min((long)TILE_ROWS, s.rows - top);
    a += s.a_start + matrix * s.matrix_stride + top * s.row_stride;
    V(REAL) totals[VECTORS][TILE_ROWS];
    for (long first = 0; first < s.depth; first += K_BLOCK)
        EACH_VECTOR(v, column)
            add_k_block(s, a, totals[v], matrix, first, height, column, COUNT(column), weights_ARGUMENTS);
    EACH_VECTOR(v, column)
        EACH_ROW(i) epilogue(epilogue_ARGUMENTS, matrix * s.rows + top + i, column, COUNT(column), totals[v][i]);
}
