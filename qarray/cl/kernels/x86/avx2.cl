// The 8-bit product on AVX2. See portable/product.cl.
//
//     a: [row][k], as int16          b: [panel][k / 2][16 columns][2], as codes
//
// pmaddwd multiplies pairs of int16 and adds each pair into an int32, so nothing saturates. (pmaddubsw is
// faster, but clips its sums to 16 bits.) Twelve registers hold 6 x 16 sums, two hold the panel's next pair
// of rows, and two are left for a broadcast pair of `a` and a product.

#define ROWS 6

typedef short words __attribute__((vector_size(32)));

INLINE int8 dot_pairs(int pair, short16 columns) {
    return as_int8(__builtin_ia32_pmaddwd256((words)as_short16((int8)pair), (words)columns));
}

// `height` is a constant wherever this is inlined. The prefetch runs on into the next panel.
INLINE void multiply(const int height, global const int *a, long pitch, global const V(B_CODE) *panel, long pairs,
                     int16 *sums) {
    int8 left[ROWS], right[ROWS];
    global const int *rows[ROWS];
    UNROLL for (int r = 0; r < ROWS; r++) {
        left[r] = right[r] = 0;
        rows[r] = a + r * pitch;
        if (r < height) __asm__("" : "+r"(rows[r]));  // a register each, not arithmetic in the loop
    }
    _Pragma("unroll 2") for (long k = 0; k < pairs; k++) {
        __builtin_prefetch((const char *)(size_t)(panel + 2 * k + 64));
        const short16 first = CONVERT(short, panel[2 * k]), second = CONVERT(short, panel[2 * k + 1]);
        UNROLL for (int r = 0; r < ROWS; r++)
            if (r < height) {
                const int pair = rows[r][k];
                left[r] += dot_pairs(pair, first);
                right[r] += dot_pairs(pair, second);
            }
    }
    UNROLL for (int r = 0; r < ROWS; r++) if (r < height) sums[r] = (int16)(left[r], right[r]);
}

kernel void matmul(const Problem p, global const int *restrict a, global const B_CODE *restrict b,
                   epilogue_PARAMETERS) {
    const Tile tile = my_tile(p);
    const long pairs = CEIL_DIV(p.depth, 2), pitch = p.a_pitch / 2;
    for (int j = 0; j < tile.columns; j += LANES) {
        global const V(B_CODE) *panel = (global const V(B_CODE) *)(b + tile.b + (tile.column + j) / LANES * p.b_pitch);
        int16 sums[TILE_ROWS];
        for (int i = 0; i < tile.rows;) {
            global const int *rows = a + tile.a / 2 + i * pitch;
            if (tile.rows - i >= ROWS) multiply(ROWS, rows, pitch, panel, pairs, sums + i), i += ROWS;
            else if (tile.rows - i >= 2) multiply(2, rows, pitch, panel, pairs, sums + i), i += 2;
            else multiply(1, rows, pitch, panel, pairs, sums + i), i += 1;
        }
        if (tile.columns - j >= LANES)
            for (int i = 0; i < tile.rows; i++)
                epilogue(epilogue_ARGUMENTS, tile.row + i, tile.column + j, LANES, sums[i]);
        else
            for (int i = 0; i < tile.rows; i++)
                epilogue(epilogue_ARGUMENTS, tile.row + i, tile.column + j, tile.columns - j, sums[i]);
    }
}
