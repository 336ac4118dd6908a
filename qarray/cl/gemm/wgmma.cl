// The 8-bit product on Hopper's warpgroup tensor cores. See staging.cl.
//
// Each warpgroup makes 64 rows of the tile straight from local memory. Of the stages, one is being multiplied, the
// one before may still be, and the rest are being fetched. A work-group stays for tile after tile, and fetches the
// start of the next while it finishes the last.
//
// The OpenCL compiler refuses these instructions and this much local memory. Both are written as PTX comments,
// which `variants.py` turns into the real thing.

#define DECLARED_BYTES 32771
#define SM_90A(text) "/*sm_90a " text " */"

#define SUMS_4(i) "+r"(sums[i]), "+r"(sums[i + 1]), "+r"(sums[i + 2]), "+r"(sums[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 16)
#define NAMES_32 \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15" \
    ", " "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_64 NAMES_32 \
    ", " "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
    ", " "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_128 NAMES_64 \
    ", " "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
    ", " "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95" \
    ", " "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
    ", " "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

#define INSTRUCTION(shape, names, rows, columns, keep)                                                      \
    SM_90A("{.reg .pred keep; setp.ne.s32 keep, " keep ", 0; wgmma.mma_async.sync.aligned." shape ".s32" \
           A_PTX B_PTX " {" names "}, " rows ", " columns ", keep;}")
#if TILE_COLUMNS == 256
#define SUMS SUMS_32(0), SUMS_32(32), SUMS_32(64), SUMS_32(96)
#define MULTIPLY INSTRUCTION("m64n256k32", NAMES_128, "%128", "%129", "%130")
#elif TILE_COLUMNS == 128
#define SUMS SUMS_32(0), SUMS_32(32)
#define MULTIPLY INSTRUCTION("m64n128k32", NAMES_64, "%64", "%65", "%66")
#else
#define SUMS SUMS_32(0)
#define MULTIPLY INSTRUCTION("m64n64k32", NAMES_32, "%32", "%33", "%34")
#endif

// Lines of 128 bytes in the permutation of `place_in_stage`, 1024 bytes from one group of eight to the next.
INLINE ulong describe(uint address) {
    return (address % (1 << 18)) / 16 | (ulong)1 << 16 | (ulong)(1024 / 16) << 32 | (ulong)1 << 62;
}

// How far the fetching has got.
typedef struct { Source source; uint tile, stage; int k; } Cursor;

INLINE void fetch_next(Cursor *at, uint base, const Problem p, global const char *a, global const char *b) {
    if (at->tile < (uint)p.tiles) {
        if (at->k == 0) at->source = source_of(p, tile_at(p, at->tile), a, b);
        fetch_stage(base + at->stage * STAGE_BYTES, p, at->source, at->k);
        at->stage = at->stage + 1 == STAGES ? 0 : at->stage + 1;
        at->k += LINE;
        if (at->k >= (int)p.depth) at->k = 0, at->tile += get_num_groups(0);
    }
    PTX("cp.async.commit_group;");
}

// Its groups stay on the device and share out the tiles, so it is never sliced.
kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void matmul(SLICE, const Problem p, global const char *a, global const char *b, epilogue_PARAMETERS) {
    local char memory[DECLARED_BYTES];
    asm volatile("/*local_bytes %0 replaces %1, resident %2*/"
                 :: "n"(STAGES * STAGE_BYTES + 1024), "n"(DECLARED_BYTES), "n"(RESIDENT));
    const uint base = ((uint)(size_t)memory + 1023) & ~1023u;
    const int warp = get_local_id(0) / 32;

    int sums[TILE_COLUMNS / 2];
    UNROLL for (int i = 0; i < TILE_COLUMNS / 2; i++) sums[i] = 0;
    Cursor ahead = {.tile = get_group_id(0)};
    _Pragma("unroll 1") for (int i = 0; i < STAGES - 2; i++) fetch_next(&ahead, base, p, a, b);
    uint stage = 0;
    for (uint number = get_group_id(0); number < (uint)p.tiles; number += get_num_groups(0)) {
        _Pragma("unroll 1") for (int k = 0; k < (int)p.depth; k += LINE) {
            asm volatile("cp.async.wait_group %0;" :: "n"(STAGES - 3) : "memory");
            PTX("fence.proxy.async.shared::cta;");
            barrier(CLK_LOCAL_MEM_FENCE);
            const ulong rows = describe(base + stage * STAGE_BYTES + warp / 4 * 64 * LINE);
            const ulong columns = describe(base + stage * STAGE_BYTES + TILE_ROWS * LINE);
            PTX(SM_90A("wgmma.fence.sync.aligned;"));
            UNROLL for (int piece = 0; piece < PIECES; piece += 2)
                asm volatile(MULTIPLY : SUMS : "l"(rows + piece), "l"(columns + piece), "r"(piece ? 1 : k) : "memory");
            PTX(SM_90A("wgmma.commit_group.sync.aligned;"));
            fetch_next(&ahead, base, p, a, b);
            PTX(SM_90A("wgmma.wait_group.sync.aligned 1;"));
            stage = stage + 1 == STAGES ? 0 : stage + 1;
        }
        asm volatile(SM_90A("wgmma.wait_group.sync.aligned 0;") : SUMS :: "memory");
        finish_rows(sums, tile_at(p, number), 16 * warp, 0, epilogue_ARGUMENTS);
    }
}
