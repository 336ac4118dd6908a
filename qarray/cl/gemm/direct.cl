// The 8-bit product of a few rows with a matrix as it lies, on the step of microkernel.cl. Nothing is packed: with so
// few rows, that would take longer than multiplying. See panels.cl for the layouts,
// and for panels that are `kept`.
//
// Rows go HEIGHT at a time. Any past the last are multiplied too, and their sums dropped.

#define HEIGHT (TILE_ROWS > 2 * HELD_ROWS ? HELD_ROWS : TILE_ROWS > HELD_ROWS ? TILE_ROWS / 2 : TILE_ROWS)
// The values of k that one pass over the columns takes.
#define SWEPT (K_CONTIGUOUS ? K_BLOCK : HEIGHT > 4 || PACKS_LINES ? 16 : 8)
#define EACH_ROW UNROLL for (int r = 0; r < HEIGHT; r++)
#define FINISH(i, j, total) \
    epilogue(epilogue_ARGUMENTS, tile.row + (i), tile.column + (j), min(LANES, tile.columns - (j)), total ROW_SUM(i))

#if K_CONTIGUOUS
// Each output has a vector of sums along the depth. With 32 registers two columns go side by side.
#define SIDE (HELD_ROWS > 6 || HEIGHT <= 2 ? 2 : 1)
#define EACH_SIDE UNROLL for (int c = 0; c < SIDE; c++)
#define SPAN (RUN * LANES)
typedef uchar __attribute__((ext_vector_type(SPAN))) Span;
DEFINE_UNPACKING(span_of_codes, Span, SPAN)

INLINE void add_span(V(int) sums[HEIGHT][SIDE], const int *rows, global const B_CODE *b, const long *lines, long k,
                     long count) {
    EACH_SIDE {
        Span codes;
        global const uchar *from = (global const uchar *)b + BYTE_OF(lines[c]) + BYTE_OF(k);
        if ((B_BITS != 4 || lines[c] % 2 == 0) && (count == SPAN || IS_WITHIN_PAGE(from, SPAN)))
            codes = span_of_codes(from);
        else
            UNROLL for (int i = 0; i < SPAN; i += 16)
                LANE(uchar16, codes, i / 16) = i < count ? codes_at(b, lines[c] + k + i, count - i) : (uchar16)0;
        const Columns columns = load_columns((const B_CODE *)&codes);
        EACH_ROW sums[r][c] = add_lanes(sums[r][c], *(const V(int) *)(rows + r * A_PITCH + k / RUN), columns);
    }
}

// Lane j has the sum of x[j]'s.
INLINE V(int) sums_of(const V(int) *x) {
    int8 halves[2];
    UNROLL for (int h = 0; h < 2; h++) {
        int8 y[8];
        UNROLL for (int j = 0; j < 8; j++) y[j] = x[8 * h + j].lo + x[8 * h + j].hi;
        UNROLL for (int n = 4; n > 1; n /= 2)
            UNROLL for (int j = 0; j < n; j++) {
                const int8 p = y[2 * j], q = y[2 * j + 1];
                y[j] = (int8)(p.s02, q.s02, p.s46, q.s46) + (int8)(p.s13, q.s13, p.s57, q.s57);
            }
        halves[h] = (int8)(y[0].lo, y[1].lo) + (int8)(y[0].hi, y[1].hi);
    }
    return (V(int))(halves[0], halves[1]);
}

INLINE void add_pass(const Problem p, const int *rows, global const B_CODE *b, long corner, long count, int width,
                     bool adds, V(int) *totals) {
    V(int) along[HEIGHT][LANES];
    const long ahead = p.b_pitch * (BYTE_OF(p.b_pitch) < 1024 ? 32 : 4);
    ROLLED for (int j = 0; j < width; j += SIDE) {
        V(int) sums[HEIGHT][SIDE];
        long lines[SIDE], k = 0;
        EACH_SIDE lines[c] = corner + min(j + c, width - 1) * p.b_pitch;
        EACH_SIDE EACH_ROW sums[r][c] = 0;
        ROLLED for (; k + 64 <= count; k += 64) {
            EACH_SIDE FETCH_CODES(lines[c] + ahead + k);
            UNROLL for (int i = 0; i < 64; i += SPAN) add_span(sums, rows, b, lines, k + i, SPAN);
        }
        ROLLED for (; k < count; k += SPAN) add_span(sums, rows, b, lines, k, min(count - k, (long)SPAN));
        EACH_SIDE EACH_ROW along[r][j + c] = sums[r][c];
    }
    ROLLED for (int r = 0; r < HEIGHT; r++) totals[r] = (adds ? totals[r] : (V(int))0) + sums_of(along[r]);
}
#else
// A pass is so short that its rows of weights stay in the first cache from one vector of columns to the next.
INLINE void add_word(V(int) *sums, const int *words, global const B_CODE *b, const long *lines, long width) {
    V(int) codes;
    pack_word(b, lines, 0, width, (uchar *)&codes);
    const Columns columns = load_columns((const B_CODE *)&codes);
    EACH_ROW sums[r] = add_dots(sums[r], words[r * A_PITCH], columns);
}

INLINE void add_pass(const Problem p, const int *rows, global const B_CODE *b, long corner, long count, int width,
                     bool adds, V(int) *totals) {
    V(int) sums[HEIGHT];
    long lines[RUN];
    EACH_ROW sums[r] = adds ? totals[r] : (V(int))0;
    if (count == SWEPT && width == LANES) {
        // The next pass's rows take turns to be fetched.
        const long turn = (ulong)corner / LANES % 4 * (SWEPT / 4);
        UNROLL for (int i = 0; i < SWEPT / 4; i++) FETCH_CODES(corner + (SWEPT + turn + i) * p.b_pitch);
        _Pragma("unroll 4") for (long k = 0; k < SWEPT; k += RUN) {
            UNROLL for (int i = 0; i < RUN; i++) lines[i] = corner + (k + i) * p.b_pitch;
            add_word(sums, rows + k / RUN, b, lines, LANES);
        }
    } else {
        ROLLED for (long k = 0; k < count; k += RUN) {
            UNROLL for (int i = 0; i < RUN; i++) lines[i] = corner + min(k + i, count - 1) * p.b_pitch;
            add_word(sums, rows + k / RUN, b, lines, width);
        }
    }
    EACH_ROW totals[r] = sums[r];
}
#endif

#if PACKS_LINES
// A whole pass over four vectors of columns, whose weights stay in registers for all the rows.
INLINE void add_lines(const Problem p, const int *rows, int height, global const B_CODE *b, long corner, bool adds,
                      V(int) (*totals)[TILE_ROWS]) {
    V(int) codes[SWEPT / RUN][4];
    UNROLL for (int k = 0; k < SWEPT; k += RUN) {
        long lines[RUN];
        UNROLL for (int i = 0; i < RUN; i++) lines[i] = corner + (k + i) * p.b_pitch;
        UNROLL for (int i = 0; i < RUN; i++) FETCH_CODES(lines[i] + SWEPT * p.b_pitch);
        pack_words(b, lines, 0, codes[k / RUN], 1);
    }
    ROLLED for (int r = 0; r < (TILE_ROWS > 1 ? height : 1); r++) UNROLL for (int v = 0; v < 4; v++) {
        V(int) sums = adds ? totals[v][r] : (V(int))0;
        UNROLL for (int k = 0; k < SWEPT / RUN; k++) sums = add_dots(sums, rows[r * A_PITCH + k], codes[k][v]);
        totals[v][r] = sums;
    }
}
#endif

// So many kept panels go side by side.
#define ABREAST ((HELD_ROWS > 6 ? 24 : 6) / HEIGHT >= 4 ? 4 : (HELD_ROWS > 6 ? 24 : 6) / HEIGHT >= 2 ? 2 : 1)
#define EACH_PANEL UNROLL for (int c = 0; c < ABREAST; c++)

INLINE void add_panels(const int *rows, const B_CODE *panel, long apart, long words, bool adds,
                       V(int) (*totals)[TILE_ROWS], int top) {
    V(int) sums[ABREAST][HEIGHT];
    EACH_PANEL EACH_ROW sums[c][r] = 0;
    ROLLED for (long k = 0; k < words; k++) EACH_PANEL {
        PREFETCH(panel + c * apart + RUN * LANES * k + 1024);
        const Columns columns = load_columns(panel + c * apart + RUN * LANES * k);
        EACH_ROW sums[c][r] = add_dots(sums[c][r], rows[r * A_PITCH + k], columns);
    }
    EACH_PANEL EACH_ROW totals[c][top + r] = adds ? totals[c][top + r] + sums[c][r] : sums[c][r];
}

kernel void matmul(SLICE, const Problem p, global const A_CODE *restrict a, global const B_CODE *restrict b,
                   KEPT_PARAMETERS epilogue_PARAMETERS) {
    RETURN_IF_IDLE;
    const Tile tile = tile_at(p, GROUP_ID);
    V(int) totals[TILE_COLUMNS / LANES][TILE_ROWS];
    int row_sums[TILE_ROWS], left[TILE_ROWS * A_PITCH] __attribute__((aligned(64)));
    ROLLED for (int first = 0; first < p.depth; first += K_BLOCK) {
        const int count = min((long)K_BLOCK, p.depth - first);
        gather_rows(p, tile, a, first, count, left, row_sums);
        ROLLED for (int j = 0; IS_KEPT(kept) && j < tile.columns; j += ABREAST * LANES)
            ROLLED for (int i = 0; i < (TILE_ROWS > HEIGHT ? tile.rows : 1); i += HEIGHT)
                add_panels(left + i * A_PITCH, kept_panel(p, kept, tile, j, first), KEPT_PITCH, CEIL_DIV(count, RUN),
                           first, totals + j / LANES, i);
        ROLLED for (int k = 0; !IS_KEPT(kept) && k < count; k += SWEPT)
            ROLLED for (int j = 0; j < tile.columns; j += LANES) {
                const long column = tile.column + j;
                const long corner = K_CONTIGUOUS ? column * p.b_pitch + first + k : (first + k) * p.b_pitch + column;
#if PACKS_LINES
                if (k + SWEPT <= count && j + 4 * LANES <= tile.columns) {
                    add_lines(p, left + k / RUN, tile.rows, b, tile.b + corner, first + k, totals + j / LANES);
                    j += 3 * LANES;
                    continue;
                }
#endif
                ROLLED for (int i = 0; i < (TILE_ROWS > HEIGHT ? tile.rows : 1); i += HEIGHT)
                    add_pass(p, left + i * A_PITCH + k / RUN, b, tile.b + corner, min(SWEPT, count - k),
                             min(LANES, tile.columns - j), first + k, totals[j / LANES] + i);
            }
    }
    ROLLED for (int i = 0; i < tile.rows; i++)
        ROLLED for (int j = 0; j < tile.columns; j += LANES) FINISH(i, j, totals[j / LANES][i]);
}
