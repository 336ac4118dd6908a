// What the tensor-core kernels share: the way codes enter local memory, and the way sums leave it.
//
//     a: [row][k]     b: [column][k]     both as codes, rows on 16-byte boundaries, b zero past the depth
//
// A stage of local memory holds the tile's rows of `a`, then its columns of `b`, `line` bytes of each. The
// 16-byte pieces of a line are permuted by its number, so that eight lines fall in different banks.

#define PTX(text) asm volatile(text ::: "memory")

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

INLINE uint place_in_stage(const int line, int number, int piece) {
    const int pieces = line / 16;
    return number * line + 16 * (piece ^ (number * pieces / 8 % pieces));
}

// Starts copying `total` lines from depth `k` on. Lines past `inside` repeat the last; depth past the end is zero.
INLINE void fetch(const int line, const int total, uint to, global const char *from, int pitch, int inside, int k,
                  int depth) {
    const int pieces = line / 16, piece = get_local_id(0) % pieces, number = get_local_id(0) / pieces;
    const int at = k + 16 * piece, size = at < depth ? 16 : 0;
    to += place_in_stage(line, number, piece);
    from += at < depth ? at : 0;
    UNROLL for (int i = 0; i < total; i += GROUP / pieces)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                     :: "r"(to + i * line), "l"((ulong)(from + (uint)(min(number + i, inside - 1) * pitch))), "r"(size)
                     : "memory");
}

INLINE void fetch_stage(const int line, uint stage, const Problem p, const Tile tile, global const char *a,
                        global const char *b, int step) {
    if (step * line < (int)p.depth) {
        fetch(line, TILE_ROWS, stage, a + tile.a, p.a_pitch, tile.rows, step * line, p.depth);
        fetch(line, TILE_COLUMNS, stage + TILE_ROWS * line, b + tile.b + tile.column * p.b_pitch, p.b_pitch,
              tile.columns, step * line, p.depth);
    }
    PTX("cp.async.commit_group;");
}

// A warp's sums for 16 rows of `width` columns. Of each 8 columns, thread t holds columns 2 * (t % 4) and the
// next, in rows t / 4 and t / 4 + 8. Local memory turns that into whole vectors along rows for the epilogue.
#define EXCHANGE_BYTES(width) (16 * ((width) + 8) * 4)

INLINE void finish_rows(const int width, const int *sums, uint exchange, const Tile tile, int top, int left,
                        epilogue_PARAMETERS) {
    const int t = get_local_id(0) % 32, pitch = (width + 8) * 4;
    UNROLL for (int j = 0; j < width / 4; j++)
        asm volatile("st.shared.v2.b32 [%0], {%1, %2};"
                     :: "r"(exchange + (t / 4 + j % 2 * 8) * pitch + j / 2 * 32 + t % 4 * 8),
                        "r"(sums[2 * j]), "r"(sums[2 * j + 1]) : "memory");
    PTX("bar.warp.sync -1;");
    const int across = min(width / LANES, 32);
    for (int j = t % across * LANES; j < width && left + j < tile.columns; j += across * LANES) {
        const int count = min(LANES, tile.columns - left - j);
        _Pragma("unroll 4") for (int i = t / across; i < 16; i += 32 / across) {
            int x, y, z, w;
            asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                         : "=r"(x), "=r"(y), "=r"(z), "=r"(w) : "r"(exchange + i * pitch + j * 4));
            if (top + i < tile.rows)
                epilogue(epilogue_ARGUMENTS, tile.row + top + i, tile.column + left + j, count, (int4)(x, y, z, w));
        }
    }
    PTX("bar.warp.sync -1;");
}
