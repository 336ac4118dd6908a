// The 8-bit product in plain OpenCL C, for any device. See gemm.cl.
//
//     a: [row][k], as floats          b: [panel][k][LANES], as codes
//
// Floats multiply faster than integers nearly everywhere, and are exact here: K_BLOCK products of two codes
// stay below 2^24. A work-item makes ROWS x LANES outputs at a time.

#define ROWS 6
#define K_BLOCK 256

kernel void matmul(SLICE, const Problem p, global const float *restrict a, global const B_CODE *restrict b,
                   epilogue_PARAMETERS) {
    #pragma OPENCL FP_CONTRACT ON
    RETURN_IF_IDLE;
    const Tile tile = tile_at(p, GROUP_ID);
    const int depth = p.depth;
    for (int j = get_local_id(0) * LANES; j < tile.columns; j += GROUP * LANES) {
        global const V(B_CODE) *panel = (global const V(B_CODE) *)(b + tile.b + (tile.column + j) / LANES * p.b_pitch);
        for (int i = 0; i < tile.rows; i += ROWS) {
            global const float *rows[ROWS];
            V(int) sums[ROWS];
            UNROLL for (int r = 0; r < ROWS; r++) {
                rows[r] = a + row_at(p, tile.a_row + min(i + r, tile.rows - 1)).start;
                sums[r] = 0;
            }
            for (int first = 0; first < depth; first += K_BLOCK) {
                V(float) part[ROWS];
                UNROLL for (int r = 0; r < ROWS; r++) part[r] = 0;
                const int end = min(first + K_BLOCK, depth);
                for (int k = first; k < end; k++) {
                    const V(float) codes = CONVERT(float, CONVERT(int, panel[k]));
                    UNROLL for (int r = 0; r < ROWS; r++) part[r] += rows[r][k] * codes;
                }
                UNROLL for (int r = 0; r < ROWS; r++) sums[r] += CONVERT(int, part[r]);
            }
            for (int r = 0; r < min(ROWS, tile.rows - i); r++)
                epilogue(epilogue_ARGUMENTS, tile.row + i + r, tile.column + j, min(LANES, tile.columns - j), sums[r]);
        }
    }
}
