// The 8-bit product on any instruction that sums the products within a 32-bit word. See product.cl.
//
//     a: [row][k / RUN] words          b: [panel][k / RUN][LANES columns][RUN], as codes
//
// The file before this one defines RUN, the codes in a word; ROWS, the rows whose sums fit in registers; and
//
//     Columns load_columns(panel + RUN * LANES * word)       RUN rows of the panel
//     V(int) add_dots(sums, word of a, columns)               one step of every column's sum

// `height` is a constant wherever this is inlined. The prefetch runs on into the next panel.
INLINE void multiply(const int height, global const int *a, long pitch, global const B_CODE *panel, long words,
                     V(int) *result) {
    V(int) sums[ROWS];
    global const int *rows[ROWS];
    UNROLL for (int r = 0; r < ROWS; r++) {
        sums[r] = 0;
        rows[r] = a + r * pitch;
#ifdef HAS_POCL
        if (r < height) __asm__("" : "+r"(rows[r]));  // a register each, not arithmetic in the loop
#endif
    }
    _Pragma("unroll 2") for (long k = 0; k < words; k++) {
        PREFETCH(panel + RUN * LANES * k + 1024);
        const Columns columns = load_columns(panel + RUN * LANES * k);
        UNROLL for (int r = 0; r < ROWS; r++) if (r < height) sums[r] = add_dots(sums[r], rows[r][k], columns);
    }
    UNROLL for (int r = 0; r < ROWS; r++) if (r < height) result[r] = sums[r];
}

kernel void matmul(const Problem p, global const int *restrict a, global const B_CODE *restrict b,
                   epilogue_PARAMETERS) {
    const Tile tile = tile_at(p, get_group_id(0));
    const long words = CEIL_DIV(p.depth, RUN), pitch = p.a_pitch / RUN;
    for (int j = get_local_id(0) * LANES; j < tile.columns; j += GROUP * LANES) {
        global const B_CODE *panel = b + tile.b + (tile.column + j) / LANES * p.b_pitch;
        V(int) sums[TILE_ROWS];
        for (int i = 0; i < tile.rows;) {
            global const int *rows = a + row_start(p, tile.a_row + i) / RUN;
            ROLLED for (int r = 0; r < ROWS; r++) epilogue_ahead(epilogue_ARGUMENTS, tile.row + i + r, tile.column + j);
            if (tile.rows - i >= ROWS) multiply(ROWS, rows, pitch, panel, words, sums + i), i += ROWS;
            else if (tile.rows - i >= 2) multiply(2, rows, pitch, panel, words, sums + i), i += 2;
            else multiply(1, rows, pitch, panel, words, sums + i), i += 1;
        }
        if (tile.columns - j >= LANES)
            for (int i = 0; i < tile.rows; i++)
                epilogue(epilogue_ARGUMENTS, tile.row + i, tile.column + j, LANES, sums[i]);
        else
            for (int i = 0; i < tile.rows; i++)
                epilogue(epilogue_ARGUMENTS, tile.row + i, tile.column + j, tile.columns - j, sums[i]);
    }
}
