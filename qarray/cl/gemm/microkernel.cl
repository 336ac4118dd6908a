// The 8-bit product on any instruction that sums the products within a 32-bit word. See gemm.cl.
//
//     a: [row][k / RUN] words          b: [panel][k / RUN][LANES columns][RUN], as codes
//
// The file before this one defines RUN, the codes in a word; ROWS, the rows whose sums fit in registers; and
//
//     Columns load_columns(panel + RUN * LANES * word)       RUN rows of the panel
//     V(int) add_dots(sums, word of a, columns)               one step of every column's sum
//
// With 32 registers it also defines PANELS, up to 2: so many panels meet each word of `a`.
//
// With GATHERS, `a` comes as it lies. The tile's rows are brought into private memory a STRETCH at a time, with
// A_SHIFT added and as wide as a word has room for. With ROW_SUMS the epilogue also gets the sum of a row's codes.

#ifndef PANELS
#define PANELS 1
#endif

// Rows go ROWS, FEW or one at a time. Up to SPARE rows past the last are multiplied too, and their sums dropped.
#if PANELS == 2
#define FEW 4
#define SPARE 2
#else
#define FEW 2
#define SPARE 0
#endif

#if GATHERS
#define STRETCH 2048
#define A_SPACE private
// Room for a last whole vector, which also keeps the rows out of each other's cache sets.
#define A_PITCH ((STRETCH + 32) / RUN)
#if RUN == 2
#define GATHERED short
#elif (A_SIGNED && A_SHIFT == 0) || A_SHIFT < 0
#define GATHERED char
#else
#define GATHERED uchar
#endif
typedef V(A_CODE) __attribute__((aligned(1))) Codes;
typedef V(GATHERED) __attribute__((aligned(1))) Gathered;

// A last vector backs up, so as not to read past the end.
INLINE void move(global const A_CODE *from, long count, GATHERED *to) {
#define MOVE(i) *(Gathered *)(to + (i)) = CONVERT(GATHERED, *(global const Codes *)(from + (i))) + (GATHERED)A_SHIFT
    if (count >= LANES) {
        _Pragma("unroll 2") for (long i = 0; i < count - LANES; i += LANES) MOVE(i);
        MOVE(count - LANES);
    } else {
        ROLLED for (int i = 0; i < count; i++) to[i] = from[i] + A_SHIFT;
    }
}

// `count` codes of one row, from depth `first` on, and a vector of zeros.
INLINE void gather(const Problem p, global const A_CODE *a, const Row row, int first, int count, GATHERED *to) {
    const int length = p.length;
    int segment = first < length ? 0 : first / length, within = first - segment * length;
    for (; count > 0; segment++, within = 0) {
        const int n = min(length - within, count), along = row.along + within;
        const int skipped = max(-along, 0), end = (ulong)(row.line + segment * p.segment_step) < p.lines
                                                ? min((long)n, p.line_length - along) : 0;
        if (skipped || end < n)
            ROLLED for (int i = 0; i < n; i += LANES) *(Gathered *)(to + i) = (GATHERED)(p.fill + A_SHIFT);
        move(a + row.start + segment * p.segment_stride + within + skipped, end - skipped, to + skipped);
        to += n, count -= n;
    }
    *(Gathered *)to = 0;
}

// A lane's share of a stretch fits a short.
INLINE int sum_of(const GATHERED *row, int count) {
    V(short) sums = 0;
    _Pragma("unroll 2") for (long i = 0; i < count; i += LANES) sums += CONVERT(short, *(const Gathered *)(row + i));
    const V(int) wide = CONVERT(int, sums);
    const int8 eight = wide.lo + wide.hi;
    const int4 four = eight.lo + eight.hi;
    return four.x + four.y + four.z + four.w - A_SHIFT * count;
}
#else
#define STRETCH p.depth
#define A_SPACE global
#define A_PITCH (p.a_pitch / RUN)
#endif

#if ROW_SUMS
#define ROW_SUM(i) , SPLAT(int, row_sums[i])
#else
#define ROW_SUM(i)
#endif

// `height` is a constant wherever this is inlined. The panels are `apart`. The prefetch runs on past their ends.
INLINE void multiply(const int height, A_SPACE const int *a, long pitch, global const B_CODE *panel, long apart,
                     long words, bool adds, V(int) (*result)[PANELS]) {
#define EACH_PANEL UNROLL for (int c = 0; c < PANELS; c++)
#define EACH_SUM UNROLL for (int r = 0; r < ROWS; r++) if (r < height) EACH_PANEL
    V(int) sums[ROWS][PANELS];
    EACH_SUM sums[r][c] = 0;
    _Pragma("unroll 2") for (long k = 0; k < words; k++) {
        Columns columns[PANELS];
        EACH_PANEL {
            PREFETCH(panel + c * apart + RUN * LANES * k + 1024);
            columns[c] = load_columns(panel + c * apart + RUN * LANES * k);
        }
        EACH_SUM sums[r][c] = add_dots(sums[r][c], a[r * pitch + k], columns[c]);
    }
    if (adds) EACH_SUM sums[r][c] += result[r][c];
    EACH_SUM result[r][c] = sums[r][c];
}

kernel void matmul(SLICE, const Problem p, global const A_CODE *restrict a, global const B_CODE *restrict b,
                   epilogue_PARAMETERS) {
    RETURN_IF_IDLE;
    const Tile tile = tile_at(p, GROUP_ID);
    V(int) sums[TILE_COLUMNS / LANES / PANELS / GROUP][TILE_ROWS + SPARE][PANELS];
    int row_sums[TILE_ROWS];
    ROLLED for (int first = 0; first < p.depth; first += STRETCH) {
        const int count = min((long)STRETCH, p.depth - first), words = CEIL_DIV(count, RUN);
        const bool is_last = first + count == p.depth;
#if GATHERS
        int left[(TILE_ROWS + SPARE) * A_PITCH] __attribute__((aligned(64)));
        ROLLED for (int i = 0; i < tile.rows; i++) {
            GATHERED *row = (GATHERED *)(left + i * A_PITCH);
            gather(p, a, row_at(p, tile.a_row + i), first, count, row);
            if (ROW_SUMS) row_sums[i] = (first ? row_sums[i] : 0) + sum_of(row, count);
        }
#else
        global const int *left = (global const int *)(a + row_at(p, tile.a_row).start);
#endif
        ROLLED for (int j = get_local_id(0) * LANES; j < tile.columns; j += GROUP * PANELS * LANES) {
            global const B_CODE *panel = b + tile.b + (tile.column + j) / LANES * p.b_pitch + first * LANES;
            const long apart = j + LANES < tile.columns ? p.b_pitch : 0;
            // With a single stretch, every panel can use the same few cache lines.
            V(int) (*total)[PANELS] = sums[p.depth > STRETCH ? j / LANES / PANELS / GROUP : 0];
            ROLLED for (int i = 0, height; i < tile.rows; i += height) {
                A_SPACE const int *rows = left + i * A_PITCH;
                const int room = tile.rows - i + SPARE;
                height = room >= ROWS ? ROWS : room >= FEW ? FEW : 1;
                if (is_last)
                    ROLLED for (int r = i; r < min(i + height, tile.rows); r++)
                        EACH_PANEL epilogue_ahead(epilogue_ARGUMENTS, tile.row + r, tile.column + j + c * LANES);
                if (height == ROWS) multiply(ROWS, rows, A_PITCH, panel, apart, words, first, total + i);
                else if (height == FEW) multiply(FEW, rows, A_PITCH, panel, apart, words, first, total + i);
                else multiply(1, rows, A_PITCH, panel, apart, words, first, total + i);
            }
#define FINISH(count)                          \
    ROLLED for (int i = 0; i < tile.rows; i++) \
        epilogue(epilogue_ARGUMENTS, tile.row + i, tile.column + column, count, total[i][c] ROW_SUM(i))
            ROLLED for (int c = 0, column = j; is_last && c < PANELS && column < tile.columns; c++, column += LANES) {
                if (tile.columns - column >= LANES) FINISH(LANES);
                else FINISH(tile.columns - column);
            }
        }
    }
}
