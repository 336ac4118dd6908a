// The 8-bit product on AVX2 by one level of Strassen's method: seven half-sized products in place of eight.
// See portable/product.cl, and avx2.cl for the step. In integers it is exact, and sums of two codes fit the int16
// that pmaddwd takes anyway.
//
//     a: as it lies, in codes          b: [panel][k / 2][16 columns][2], as codes, the depth padded to 4
//
// A tile is cut into quarters: its upper and lower rows, the first and second half of a stretch of the depth, and
// its even and odd panels. The sums of quarters are made here, a cacheful at a time.

#define STRETCH 1024
// Rows of private arrays have room for a last whole vector, which also keeps them out of each other's cache sets.
#define LEFT_PITCH (STRETCH + 64)
#define MIXED_PITCH (STRETCH / 2 + 32)

// Quarters are numbered 0 1 over 2 3. A product is (a[0] + a[2] * a[1]) by (b[0] + b[2] * b[1]). It is added to the
// quarter c[0], and times c[2] to the quarter c[1].
typedef struct { short a[3], b[3], c[3]; } Term;
constant Term terms[11] = {
    {{0, 3, 1}, {0, 3, 1}, {0, 3, 1}},  {{2, 3, 1}, {0, 0, 0}, {2, 3, -1}}, {{2, 0, -1}, {0, 1, 1}, {3, 3, 0}},
    {{0, 0, 0}, {1, 3, -1}, {1, 3, 1}}, {{0, 1, 1}, {3, 3, 0}, {1, 0, -1}}, {{1, 3, -1}, {2, 3, 1}, {0, 0, 0}},
    {{3, 3, 0}, {2, 0, -1}, {0, 2, 1}},
    // A single panel has no odd quarters, and takes the four plain products.
    {{0, 0, 0}, {0, 0, 0}, {0, 0, 0}},  {{2, 2, 0}, {0, 0, 0}, {2, 2, 0}},  {{1, 1, 0}, {2, 2, 0}, {0, 0, 0}},
    {{3, 3, 0}, {2, 2, 0}, {2, 2, 0}},
};

typedef V(A_CODE) __attribute__((aligned(1))) Codes;

// `count` codes of one row, from depth `first` on. A last vector backs up, so as not to read past its segment.
INLINE void gather(const Problem p, global const A_CODE *row, int first, int count, A_CODE *to) {
    const int length = p.length;
    int within = first < length ? first : first % length;
    row += first < length ? 0 : first / length * p.segment_stride;
    while (count > 0) {
        const int n = min(length - within, count);
        global const A_CODE *from = row + within;
        if (n >= LANES) {
            ROLLED for (int i = 0; i < n - LANES; i += LANES) *(Codes *)(to + i) = *(global const Codes *)(from + i);
            *(Codes *)(to + n - LANES) = *(global const Codes *)(from + n - LANES);
        } else {
            ROLLED for (int i = 0; i < n; i++) to[i] = from[i];
        }
        to += n, count -= n, row += p.segment_stride, within = 0;
    }
    *(Codes *)to = 0;
}

// `height` is a constant wherever this is inlined. Sums may wrap on the way to a total that fits.
INLINE void multiply(const int height, const short *mixed, const Columns *panel, int words, V(uint) *first,
                     V(uint) *second, uint sign) {
    V(int) sums[ROWS];
    UNROLL for (int r = 0; r < ROWS; r++) sums[r] = 0;
    _Pragma("unroll 2") for (long k = 0; k < words; k++) {
        const Columns columns = panel[k];
        UNROLL for (int r = 0; r < ROWS; r++)
            if (r < height) sums[r] = add_dots(sums[r], ((const int *)(mixed + r * MIXED_PITCH))[k], columns);
    }
    UNROLL for (int r = 0; r < ROWS; r++) if (r < height) first[r] += AS(uint, sums[r]);
    if (sign) UNROLL for (int r = 0; r < ROWS; r++) if (r < height) second[r] += sign * AS(uint, sums[r]);
}

INLINE void mix_rows(const A_CODE *x, const A_CODE *y, short sign, int rows, long vectors, short *to) {
    ROLLED for (int i = 0; i < rows; i++, x += LEFT_PITCH, y += LEFT_PITCH, to += MIXED_PITCH)
        _Pragma("unroll 2") for (long k = 0; k < vectors; k++)
            ((V(short) *)to)[k] = CONVERT(short, ((const Codes *)x)[k]) + sign * CONVERT(short, ((const Codes *)y)[k]);
}

INLINE void mix_panels(global const B_CODE *x, global const B_CODE *y, short sign, long words, Columns *to) {
    ROLLED for (long k = 0; k < words; k++) {
        const Columns u = load_columns(x + RUN * LANES * k), v = load_columns(y + RUN * LANES * k);
        to[k] = (Columns){u.left + sign * v.left, u.right + sign * v.right};
    }
}

#define A_QUARTER(q) (left + (q) / 2 * upper * LEFT_PITCH + (q) % 2 * 2 * words)
#define B_QUARTER(q, j) (b + min((j) + (q) % 2, panels - 1) * p.b_pitch + (first + (q) / 2 * 2 * words) * LANES)
#define C_QUARTER(q, j) (sums[(j) + (q) % 2] + (q) / 2 * upper)

kernel void matmul(const Problem p, global const A_CODE *restrict a, global const B_CODE *restrict b,
                   epilogue_PARAMETERS) {
    A_CODE left[TILE_ROWS * LEFT_PITCH] __attribute__((aligned(64)));
    short mixed[TILE_ROWS / 2 * MIXED_PITCH] __attribute__((aligned(64)));
    Columns panel[STRETCH / 4];
    V(uint) sums[TILE_COLUMNS / LANES][TILE_ROWS + 1];

    const Tile tile = tile_at(p, get_group_id(0));
    const int upper = CEIL_DIV(tile.rows, 2), panels = CEIL_DIV(tile.columns, LANES), depth = p.depth;
    const int stretch = CEIL_DIV(depth, 4 * CEIL_DIV(depth, STRETCH)) * 4, last_term = panels > 1 ? 6 : 10;
    b += tile.b + tile.column / LANES * p.b_pitch;
    ROLLED for (int j = 0; j < panels + panels % 2; j++)
        ROLLED for (int i = 0; i < 2 * upper; i++) sums[j][i] = 0;

    ROLLED for (int first = 0; first < depth; first += stretch) {
        const int count = min(stretch, depth - first), words = CEIL_DIV(count, 4);
        const int share = CEIL_DIV(words, 2 * CEIL_DIV(upper, ROWS));
        ROLLED for (int i = 0; i < 2 * upper; i++)
            gather(p, a + row_start(p, tile.a_row + min(i, tile.rows - 1)), first, count, left + i * LEFT_PITCH);
        ROLLED for (int m = panels > 1 ? 0 : 7; m <= last_term; m++) {
            const Term t = terms[m];
            mix_rows(A_QUARTER(t.a[0]), A_QUARTER(t.a[1]), t.a[2], upper, CEIL_DIV(2 * words, LANES), mixed);
            ROLLED for (int j = 0; j < panels; j += 2) {
                mix_panels(B_QUARTER(t.b[0], j), B_QUARTER(t.b[1], j), t.b[2], words, panel);
                // The next panels' codes are fetched a share at a time, under the arithmetic.
                const int next = j + 2 < panels ? j + 2 : 0;
                constant short *coming = terms[next ? m : min(m + 1, last_term)].b;
                global const B_CODE *x = B_QUARTER(coming[0], next), *y = B_QUARTER(coming[1], next);
                V(uint) *one = C_QUARTER(t.c[0], j), *other = C_QUARTER(t.c[1], j);
                ROLLED for (int i = 0, height; i < upper; i += height) {
                    const short *rows = mixed + i * MIXED_PITCH;
                    height = upper - i >= ROWS ? ROWS : upper - i >= 2 ? 2 : 1;
                    ROLLED for (int line = 0; line < share; line++, x += 64, y += 64) PREFETCH(x), PREFETCH(y);
                    // The last term completes these rows of all four quarters.
                    const bool completes = m == last_term && first + count == depth;
                    ROLLED for (int n = 0; completes && n < 4 * height; n++)
                        epilogue_ahead(epilogue_ARGUMENTS, tile.row + i + n / 4 + n / 2 % 2 * upper,
                                       tile.column + (j + n % 2) * LANES);
                    if (height == ROWS) multiply(ROWS, rows, panel, words, one + i, other + i, t.c[2]);
                    else if (height == 2) multiply(2, rows, panel, words, one + i, other + i, t.c[2]);
                    else multiply(1, rows, panel, words, one + i, other + i, t.c[2]);
                    ROLLED for (int n = 0; completes && n < 2 * height; n++) {
                        const int row = i + n / 2 + n % 2 * upper;
                        ROLLED for (int v = j; v < min(j + 2, panels) && row < tile.rows; v++) {
                            const int inside = tile.columns - v * LANES, column = v * LANES;
                            const V(int) sum = AS(int, sums[v][row]);
                            if (inside >= LANES) epilogue(epilogue_ARGUMENTS, tile.row + row, tile.column + column, LANES, sum);
                            else epilogue(epilogue_ARGUMENTS, tile.row + row, tile.column + column, inside, sum);
                        }
                    }
                }
            }
        }
    }
}
