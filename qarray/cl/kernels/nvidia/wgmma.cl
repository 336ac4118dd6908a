// The 8-bit product on Hopper's warpgroup tensor cores. See staging.cl.
//
// Two warpgroups share a 128 x 256 tile, each making 64 x 256 sums straight from local memory. Of the four
// stages, one is being multiplied, the one before may still be, and two are being fetched.
//
// The OpenCL compiler refuses these instructions and this much local memory. Both are written as PTX comments,
// which `variants.py` turns into the real thing.

#define LINE 128
#define STAGES 4
#define STAGE_BYTES ((TILE_ROWS + TILE_COLUMNS) * LINE)
#define DECLARED_BYTES 32771
#define SM_90A(text) "/*sm_90a " text " */"

#define SUMS_4(i) "+r"(sums[i]), "+r"(sums[i + 1]), "+r"(sums[i + 2]), "+r"(sums[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define SUMS_64(i) SUMS_16(i), SUMS_16(i + 16), SUMS_16(i + 32), SUMS_16(i + 48)

// Lines of 128 bytes in the permutation of `place_in_stage`, 1024 bytes from one group of eight to the next.
INLINE ulong describe(uint address) {
    return (address % (1 << 18)) / 16 | (ulong)1 << 16 | (ulong)(1024 / 16) << 32 | (ulong)1 << 62;
}

INLINE void multiply(int *sums, ulong rows, ulong columns) {
    asm volatile(SM_90A("{.reg .pred keep; setp.eq.u32 keep, 0, 0; "
        "wgmma.mma_async.sync.aligned.m64n256k32.s32" A_PTX B_PTX " "
        "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
        "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
        "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
        "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, "
        "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, "
        "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, "
        "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, "
        "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127}, "
        "%128, %129, keep;}")
        : SUMS_64(0), SUMS_64(64) : "l"(rows), "l"(columns) : "memory");
}

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void matmul(const Problem p, global const char *a, global const char *b, epilogue_PARAMETERS) {
    local char memory[DECLARED_BYTES];
    asm volatile("/*local_bytes %0 replaces %1*/" :: "n"(STAGES * STAGE_BYTES + 1024), "n"(DECLARED_BYTES));
    const uint base = ((uint)(size_t)memory + 1023) & ~1023u;
    const Tile tile = my_tile(p);
    const int warp = get_local_id(0) / 32;

    int sums[128];
    UNROLL for (int i = 0; i < 128; i++) sums[i] = 0;
    UNROLL for (int step = 0; step < STAGES - 2; step++)
        fetch_stage(LINE, base + step * STAGE_BYTES, p, tile, a, b, step);
    for (int step = 0; step * LINE < (int)p.depth; step++) {
        asm volatile("cp.async.wait_group %0;" :: "n"(STAGES - 3) : "memory");
        PTX("fence.proxy.async.shared::cta;");
        barrier(CLK_LOCAL_MEM_FENCE);
        const uint stage = base + step % STAGES * STAGE_BYTES;
        const ulong rows = describe(stage + warp / 4 * 64 * LINE), columns = describe(stage + TILE_ROWS * LINE);
        PTX(SM_90A("wgmma.fence.sync.aligned;"));
        UNROLL for (int piece = 0; piece < LINE / 16; piece += 2) multiply(sums, rows + piece, columns + piece);
        PTX(SM_90A("wgmma.commit_group.sync.aligned;"));
        const int ahead = step + STAGES - 2;
        fetch_stage(LINE, base + ahead % STAGES * STAGE_BYTES, p, tile, a, b, ahead);
        PTX(SM_90A("wgmma.wait_group.sync.aligned 1;"));
    }
    asm volatile(SM_90A("wgmma.wait_group.sync.aligned 0;") : SUMS_64(0), SUMS_64(64) :: "memory");
    barrier(CLK_LOCAL_MEM_FENCE);
    finish_rows(TILE_COLUMNS, sums, base + warp * EXCHANGE_BYTES(TILE_COLUMNS), tile, 16 * warp, 0, epilogue_ARGUMENTS);
}
