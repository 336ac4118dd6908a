// out[matrix][i][j] = sum over k of a[matrix][i][k] * weights(matrix * depth + k, j)
//
// `a` has any strides and `out` is dense. The generated `weights` dequantizes as it loads, so the right factor
// never exists as floats. A work-group makes TILE_ROWS x TILE_COLUMNS outputs, each work-item ROWS x LANES at a
// time. Where the tile is taller than that, it dequantizes STRETCH rows of weights once for all its rows.
// Each stretch is summed by itself, which keeps the rounding error of a long sum small.

#define ROWS 6
#define STRETCH 64
#define KEEPS_PANEL (TILE_ROWS > ROWS)

typedef struct { long a_start, matrix_stride, row_stride, depth_stride, out_start, rows, columns, depth; } Sizes;

INLINE V(REAL) load_sums(global const REAL *p, int count) {
    if (count == LANES) return LOAD_RUN(REAL, p);
    V(REAL) x = 0;
    EACH_LANE(i, count) LANE(REAL, x, i) = p[i];
    return x;
}

INLINE void store_sums(global REAL *p, int count, V(REAL) x) {
    if (count == LANES) STORE_RUN(REAL, p, x);
    else EACH_LANE(i, count) p[i] = LANE(REAL, x, i);
}

// Adds the terms from `first` on, STRETCH at most, to `height` rows of `count` columns.
INLINE void add_stretch(const Sizes s, global const REAL *restrict a, global REAL *restrict out, long matrix,
                        long first, int height, long column, int count, weights_PARAMETERS) {
    #pragma OPENCL FP_CONTRACT ON
    const int length = min((long)STRETCH, s.depth - first);
#if KEEPS_PANEL
    V(REAL) panel[STRETCH];
    ROLLED for (int k = 0; k < length; k++)
        weights(weights_ARGUMENTS, matrix * s.depth + first + k, column, count, panel + k);
#endif
    ROLLED for (int i = 0; i < height; i += ROWS) {
        global const REAL *rows[ROWS];
        V(REAL) sums[ROWS];
        UNROLL for (int r = 0; r < ROWS; r++) {
            rows[r] = a + min(i + r, height - 1) * s.row_stride + first * s.depth_stride;
            sums[r] = 0;
        }
        for (int k = 0; k < length; k++) {
            V(REAL) values;
#if KEEPS_PANEL
            values = panel[k];
#else
            weights(weights_ARGUMENTS, matrix * s.depth + first + k, column, count, &values);
#endif
            UNROLL for (int r = 0; r < ROWS; r++) sums[r] += rows[r][k * s.depth_stride] * values;
        }
        UNROLL for (int r = 0; r < ROWS; r++) {
            global REAL *to = out + (i + r) * s.columns + column;
            if (i + r < height) store_sums(to, count, first ? load_sums(to, count) + sums[r] : sums[r]);
        }
    }
}

kernel void float_matmul(SLICE, const Sizes s, global const REAL *restrict a, global REAL *restrict out,
                         weights_PARAMETERS) {
    RETURN_IF_IDLE;
    const long across = CEIL_DIV(s.columns, TILE_COLUMNS), down = CEIL_DIV(s.rows, TILE_ROWS), id = GROUP_ID;
    const long matrix = id / across / down, top = id / across % down * TILE_ROWS, left = id % across * TILE_COLUMNS;
    const long right = min(left + TILE_COLUMNS, s.columns);
    const int height = min((long)TILE_ROWS, s.rows - top);
    a += s.a_start + matrix * s.matrix_stride + top * s.row_stride;
    out += s.out_start + (matrix * s.rows + top) * s.columns;
    for (long first = 0; first < s.depth; first += STRETCH)
        for (long column = left + get_local_id(0) * LANES; column < right; column += GROUP * LANES)
            add_stretch(s, a, out, matrix, first, height, column, min((long)LANES, right - column), weights_ARGUMENTS);
}
