// The 8-bit product on any instruction that sums the products within a 32-bit word. See gemm.cl.
//
//     a: [row][k / RUN] words          b: [panel][k / RUN][LANES columns][RUN], as codes
//
// The file before this one defines RUN, the codes in a word; HELD_ROWS, the rows whose sums fit in registers; and
//
//     Columns load_columns(panel + RUN * LANES * word)       RUN rows of the panel
//     V(int) add_dots(sums, word of a, columns)               one step of every column's sum
//     V(int) add_lanes(sums, words of a, columns)             the same with a word for each lane, for direct.cl
//
// With 32 registers it also defines PANELS, up to 4: so many panels meet each word of `a`. One that has tile
// registers defines TILE_WORDS, and a whole `multiply`. With PACKS, `b` comes as it lies; see panels.cl.
// With GATHERS, so does `a`; see gather.cl.

#ifndef PANELS
#define PANELS 1
#endif

// Rows go HEIGHT, FEW or one at a time. Up to SPARE rows past the last are multiplied too, and their sums dropped.
#define HEIGHT (PANELS > 2 ? 2 * HELD_ROWS / PANELS : HELD_ROWS)
#ifndef TILE_WORDS
#define FEW (PANELS > 1 ? 6 - PANELS : 2)
#define SPARE (PANELS > 2 ? FEW - 1 : 2 * PANELS - 2)
#endif

#if GATHERS
#define A_SPACE private
#else
#define K_BLOCK p.depth
#define A_SPACE global
#define A_PITCH (p.a_pitch / RUN)
#define ROW_SUM(i)
#endif

#define AHEAD 512
#define EACH_PANEL UNROLL for (int c = 0; c < PANELS; c++)
#ifndef TILE_WORDS
INLINE void start_tiles(uint16 *earlier) {}
INLINE void end_tiles(const uint16 *earlier) {}

// `height` is a constant wherever this is inlined. The panels are `apart`. The prefetch runs on past their ends.
INLINE void multiply(const int height, A_SPACE const int *a, long pitch, B_SPACE const B_CODE *panel, long apart,
                     long words, bool adds, V(int) (*result)[PANELS]) {
#define EACH_SUM UNROLL for (int r = 0; r < HEIGHT; r++) if (r < height) EACH_PANEL
    V(int) sums[HEIGHT][PANELS];
    EACH_SUM sums[r][c] = 0;
    _Pragma("unroll 2") for (long k = 0; k < words; k++) {
        Columns columns[PANELS];
        EACH_PANEL {
            PREFETCH(panel + c * apart + RUN * LANES * k + AHEAD);
            columns[c] = load_columns(panel + c * apart + RUN * LANES * k);
        }
        EACH_SUM sums[r][c] = add_dots(sums[r][c], a[r * pitch + k], columns[c]);
    }
    if (adds) EACH_SUM sums[r][c] += result[r][c];
    EACH_SUM result[r][c] = sums[r][c];
}
#endif

kernel void matmul(SLICE, const Problem p, global const A_CODE *restrict a, global const B_CODE *restrict b,
                   KEPT_PARAMETERS epilogue_PARAMETERS) {
    RETURN_IF_IDLE;
    const Tile tile = tile_at(p, GROUP_ID);
    V(int) sums[TILE_COLUMNS / LANES / PANELS / GROUP][TILE_ROWS + SPARE][PANELS];
    int row_sums[TILE_ROWS];
#if PACKS
    uchar slab[SLAB / LANES * PANEL_CODES] __attribute__((aligned(64)));
#endif
    uint16 earlier_tiles;
    start_tiles(&earlier_tiles);
    ROLLED for (int first = 0; first < p.depth; first += K_BLOCK) {
        const int count = min((long)K_BLOCK, p.depth - first), words = CEIL_DIV(count, RUN);
        const bool is_last = first + count == p.depth;
#if GATHERS
        int left[(TILE_ROWS + SPARE) * A_PITCH] __attribute__((aligned(64)));
        gather_rows(p, tile, a, first, count, left, row_sums);
#else
        global const int *left = (global const int *)(a + row_at(p, tile.a_row).start);
#endif
        ROLLED for (int j = get_local_id(0) * LANES; j < tile.columns; j += GROUP * PANELS * LANES) {
#if PACKS
            const long column = tile.column + j;
            const long corner = K_CONTIGUOUS ? column * p.b_pitch + first : first * p.b_pitch + column;
            const B_CODE *panel = (const B_CODE *)slab + j % SLAB / LANES * PANEL_CODES;
            long apart = PANEL_CODES;
            if (IS_KEPT(kept)) panel = kept_panel(p, kept, tile, j, first), apart = KEPT_PITCH;
            else if (j % SLAB == 0) pack_slab(p, b, tile.b + corner, count, min(SLAB, tile.columns - j), slab, apart);
#else
            global const B_CODE *panel = b + tile.b + (tile.column + j) / LANES * p.b_pitch + first * LANES;
            const long apart = p.b_pitch;
#endif
            // With a single K block, every panel can use the same few cache lines.
            V(int) (*total)[PANELS] = sums[p.depth > K_BLOCK ? j / LANES / PANELS / GROUP : 0];
            ROLLED for (int i = 0, height; i < tile.rows; i += height) {
                A_SPACE const int *rows = left + i * A_PITCH;
                const int room = tile.rows - i + SPARE;
                height = room >= HEIGHT ? HEIGHT : room >= FEW ? FEW : 1;
                const int end = min(i + height, tile.rows);
                V(int) (*made)[PANELS] = total + (p.depth > K_BLOCK ? i : 0);
#ifdef TILE_WORDS  // which are so quick that the stores would wait
                ROLLED for (int r = i; is_last && r < end; r++)
                    EACH_PANEL epilogue_ahead(epilogue_ARGUMENTS, tile.row + r, tile.column + j + c * LANES);
#endif
                if (height == HEIGHT) multiply(HEIGHT, rows, A_PITCH, panel, apart, words, first, made);
                else if (height == FEW || SPARE + 1 == FEW)
                    multiply(FEW, rows, A_PITCH, panel, apart, words, first, made);
                else multiply(1, rows, A_PITCH, panel, apart, words, first, made);
#define FINISH(count) \
    epilogue(epilogue_ARGUMENTS, tile.row + r, tile.column + j + c * LANES, count, made[r - i][c] ROW_SUM(r))
                if (!is_last) continue;
                if (j + PANELS * LANES <= tile.columns)
                    ROLLED for (int r = i; r < end; r++) ACROSS for (int c = 0; c < PANELS; c++) FINISH(LANES);
                else
                    ROLLED for (int c = 0, rest = tile.columns - j; rest > 0; c++, rest -= LANES)
                        ROLLED for (int r = i; r < end; r++) FINISH(min(rest, LANES));
            }
        }
    }
    end_tiles(&earlier_tiles);
}
