// out[matrix][i][j] = sum over k, ascending from zero, of a[matrix][i][k] * weights(matrix * depth + k, j)
//
// `a` has any strides and `out` is dense. The generated `weights` dequantizes as it loads, so the right factor
// never exists as floats. A work-item makes TILE_ROWS x LANES outputs, ROWS rows at a time. Where that is
// several passes, it dequantizes STRETCH rows of weights once for all of them.

#define ROWS 6
#define STRETCH 256
#define KEEPS_PANEL (TILE_ROWS > ROWS)

typedef struct { long a_start, matrix_stride, row_stride, depth_stride, out_start, rows, columns, depth; } Sizes;

INLINE V(REAL) load_sums(global const REAL *p, int count) {
    if (count == LANES) return VLOAD(p);
    V(REAL) x = 0;
    UNROLL for (int i = 0; i < LANES; i++) if (i < count) LANE(REAL, x, i) = p[i];
    return x;
}

INLINE void store_sums(global REAL *p, int count, V(REAL) x) {
    if (count == LANES) VSTORE(x, p);
    else UNROLL for (int i = 0; i < LANES; i++) if (i < count) p[i] = LANE(REAL, x, i);
}

kernel void float_matmul(const Sizes s, global const REAL *restrict a, global REAL *restrict out, weights_PARAMETERS) {
    #pragma OPENCL FP_CONTRACT ON
    const long across = CEIL_DIV(s.columns, GROUP * LANES), down = CEIL_DIV(s.rows, TILE_ROWS), id = get_group_id(0);
    const long matrix = id / across / down, top = id / across % down * TILE_ROWS;
    const long column = (id % across * GROUP + get_local_id(0)) * LANES;
    if (column >= s.columns) return;
    const int count = min((long)LANES, s.columns - column), height = min((long)TILE_ROWS, s.rows - top);
    a += s.a_start + matrix * s.matrix_stride + top * s.row_stride;
    out += s.out_start + (matrix * s.rows + top) * s.columns + column;

    for (long first = 0; first < s.depth; first += STRETCH) {
        const int length = min((long)STRETCH, s.depth - first);
#if KEEPS_PANEL
        V(REAL) panel[STRETCH];
        for (int k = 0; k < length; k++) weights(weights_ARGUMENTS, matrix * s.depth + first + k, column, count, panel + k);
#endif
        for (int i = 0; i < height; i += ROWS) {
            global const REAL *rows[ROWS];
            V(REAL) sums[ROWS];
            UNROLL for (int r = 0; r < ROWS; r++) {
                const int row = min(i + r, height - 1);
                rows[r] = a + row * s.row_stride + first * s.depth_stride;
                sums[r] = first ? load_sums(out + row * s.columns, count) : 0;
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
            UNROLL for (int r = 0; r < ROWS; r++)
                if (i + r < height) store_sums(out + (i + r) * s.columns, count, sums[r]);
        }
    }
}
