// What the tensor-core kernels share: the way codes enter local memory, and the way sums leave the registers.
//
//     a: [row][k]     b: [column][k]     both as codes, in pieces on 16-byte boundaries, b zero past the depth
//
// A stage of local memory holds the tile's rows of `a`, then its columns of `b`, a line of LINE bytes for each. The
// 16-byte pieces of a line are permuted by its number, so that eight lines fall in different banks.
//
// Of each 8 lines of `b`, the tensor cores give thread t the sums for lines 2 * (t % 4) and the next. The columns
// are dealt to the lines so that these make up whole vectors of LANES neighbouring columns.

#define PTX(text) asm volatile(text ::: "memory")
#define PIECES (LINE / 16)
#define LINES_AT_ONCE (GROUP / PIECES)
#define STAGE_BYTES ((TILE_ROWS + TILE_COLUMNS) * LINE)

#if A_SIGNED
#define A_PTX ".s8"
#else
#define A_PTX ".u8"
#endif
#if B_SIGNED
#define B_PTX ".s8"
#else
#define B_PTX ".u8"
#endif

INLINE uint place_in_stage(uint line, uint piece) { return line * LINE + 16 * (piece ^ (line * PIECES / 8 % PIECES)); }

INLINE uint line_of(uint column) {
    const uint within = column % (4 * LANES);
    return TILE_ROWS + column - within + within % LANES / 2 * 8 + within / LANES * 2 + within % 2;
}

// Where this thread's lines of a tile begin, and how many lines from its first lie inside the factors.
#define A_LINES (TILE_ROWS / LINES_AT_ONCE)
typedef struct {
    global const char *a[A_LINES], *b;
    int line[A_LINES], along[A_LINES], rows, columns;
} Source;

// The value that the thread with piece `i` of this thread's line has.
INLINE uint from_piece(uint x, int i) {
    asm volatile("shfl.sync.idx.b32 %0, %0, %1, %2, -1;" : "+r"(x) : "r"(i), "n"((32 - PIECES) << 8 | 31));
    return x;
}

INLINE Source source_of(const Problem p, const Tile tile, global const char *a, global const char *b) {
    const int number = get_local_id(0) / PIECES;
    Source source;
#if PATCHES
    // The threads of a line work out one row each.
    const Row row = row_at(p, tile.a_row + number + get_local_id(0) % A_LINES * LINES_AT_ONCE);
    UNROLL for (int i = 0; i < A_LINES; i++) {
        source.a[i] = a + (long)upsample(from_piece(row.start >> 32, i), from_piece(row.start, i));
        source.line[i] = from_piece(row.line, i), source.along[i] = from_piece(row.along, i);
    }
#else
    UNROLL for (int i = 0; i < A_LINES; i++) source.a[i] = a + row_at(p, tile.a_row + number + i * LINES_AT_ONCE).start;
#endif
    source.b = b + tile.b + (tile.column + number) * p.b_pitch;
    source.rows = tile.rows - number, source.columns = tile.columns - number;
    return source;
}

// Starts copying `size` bytes, and zeros to make up 16, if `wanted`.
INLINE void copy_piece(uint to, global const char *from, int size, int wanted) {
    asm volatile("{.reg .pred wanted; setp.gt.s32 wanted, %3, 0; "
                 "@wanted cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;}"
                 :: "r"(to), "l"((ulong)from), "r"(size), "r"(wanted) : "memory");
}

// From depth `k` on. Lines outside the factors keep what they held, since their sums are never stored.
INLINE void fetch_stage(uint stage, const Problem p, const Source source, int k) {
    const uint piece = get_local_id(0) % PIECES, number = get_local_id(0) / PIECES;
    const int size = k + 16 * (int)piece < (int)p.depth ? 16 : 0;
    const uint at = size ? k + 16 * piece : 0;
    UNROLL for (int i = 0; i < A_LINES; i++) {
        const uint to = stage + place_in_stage(number, piece) + i * LINES_AT_ONCE * LINE;
#if PATCHES
        const uint segment = at / (uint)p.length, within = at % (uint)p.length, fill = (p.fill & 255) * 0x01010101u;
        const bool inside = source.line[i] + segment * (uint)p.segment_step < (uint)p.lines
                          & source.along[i] + within < (uint)p.line_length;
        copy_piece(to, source.a[i] + (segment * p.segment_stride + within), size,
                   inside ? source.rows - i * LINES_AT_ONCE : 0);
        asm volatile("{.reg .pred outside; setp.eq.s32 outside, %2, 0; "
                     "@outside st.shared.v4.b32 [%0], {%1, %1, %1, %1};}"
                     :: "r"(to), "r"(fill), "r"((int)inside) : "memory");
#else
        copy_piece(to, source.a[i] + at, size, source.rows - i * LINES_AT_ONCE);
#endif
    }
    UNROLL for (int i = 0; i < TILE_COLUMNS; i += LINES_AT_ONCE)
        copy_piece(stage + place_in_stage(line_of(number + i % 64), piece) + i / 64 * 64 * LINE,
                   source.b + (at + i * (uint)p.b_pitch), size, source.columns - i);
}

// A warp's sums for 16 rows of WARP_COLUMNS columns. Thread t has rows t / 4 and t / 4 + 8.
#define SUM_AT(lower, vector, lane) ((vector) * 2 * LANES + (lane) / 2 * 4 + 2 * (lower) + (lane) % 2)
#define VECTORS (WARP_COLUMNS / (4 * LANES))

INLINE void finish_rows(const int *sums, const Tile tile, int top, int left, epilogue_PARAMETERS) {
    const int t = get_local_id(0) % 32, row = top + t / 4, column = left + t % 4 * LANES;
    const index first = tile.column + column;
    V(int) x;
    if (left + WARP_COLUMNS <= tile.columns && top + 16 <= tile.rows) {
        UNROLL for (int v = 0; v < VECTORS; v++)
            UNROLL for (int lower = 0; lower < 2; lower++) {
                UNROLL for (int i = 0; i < LANES; i++) LANE(int, x, i) = sums[SUM_AT(lower, v, i)];
                epilogue(epilogue_ARGUMENTS, tile.row + row + 8 * lower, first + 4 * LANES * v, LANES, x);
            }
    } else if (top < tile.rows) {
        // At an edge the sums go through memory, so that the epilogue is compiled just once more.
        int copy[WARP_COLUMNS / 2];
        UNROLL for (int i = 0; i < WARP_COLUMNS / 2; i++) copy[i] = sums[i];
        _Pragma("unroll 1") for (int n = 0; n < 2 * VECTORS; n++) {
            const int v = n / 2, lower = n % 2, count = min(LANES, tile.columns - column - 4 * LANES * v);
            UNROLL for (int i = 0; i < LANES; i++) LANE(int, x, i) = copy[SUM_AT(lower, v, i)];
            if (count > 0 && row + 8 * lower < tile.rows)
                epilogue(epilogue_ARGUMENTS, tile.row + row + 8 * lower, first + 4 * LANES * v, count, x);
        }
    }
}
