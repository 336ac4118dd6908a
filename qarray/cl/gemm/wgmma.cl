// The 8-bit product on Hopper's warpgroup tensor cores. See staging.cl and hopper.cl.
//
// Each warpgroup makes 64 rows of the tile straight from local memory. Of the stages, one is being multiplied, the
// one before may still be, and the rest are being fetched. A work-group stays for tile after tile, and fetches the
// start of the next while it finishes the last.
//
// With FLOAT8, which names their types, the codes are floats, and the epilogue gets the bits of float32 sums. Tensor
// cores keep only about 14 bits of those, so each K_BLOCK is summed by itself and then added in float32.

#ifdef FLOAT8
#define SUM float
#define IN_PLACE "+f"
#define TYPES ".f32" FLOAT8
#define SIGNS ", 1, 1"
#else
#define SUM int
#define IN_PLACE "+r"
#define TYPES ".s32" A_PTX B_PTX
#define SIGNS
#endif
#define INSTRUCTION(shape, names, rows, columns, keep)                                                  \
    SM_90A("{.reg .pred keep; setp.ne.s32 keep, " keep ", 0; wgmma.mma_async.sync.aligned." shape TYPES \
           " {" names "}, " rows ", " columns ", keep" SIGNS ";}")
#if TILE_COLUMNS == 256
#define SUMS SUMS_128(IN_PLACE, sums, 0)
#define MULTIPLY INSTRUCTION("m64n256k32", NAMES_128, "%128", "%129", "%130")
#elif TILE_COLUMNS == 192
#define SUMS SUMS_96(IN_PLACE, sums, 0)
#define MULTIPLY INSTRUCTION("m64n192k32", NAMES_96, "%96", "%97", "%98")
#elif TILE_COLUMNS == 128
#define SUMS SUMS_64(IN_PLACE, sums, 0)
#define MULTIPLY INSTRUCTION("m64n128k32", NAMES_64, "%64", "%65", "%66")
#else
#define SUMS SUMS_32(IN_PLACE, sums, 0)
#define MULTIPLY INSTRUCTION("m64n64k32", NAMES_32, "%32", "%33", "%34")
#endif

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

// The sums over `first..end` of the depth.
INLINE void multiply(SUM *sums, int first, int end, Cursor *ahead, uint *stage, uint base, const Problem p,
                     global const char *a, global const char *b) {
    const int warp = get_local_id(0) / 32;
    _Pragma("unroll 1") for (int k = first; k < end; k += LINE) {
        asm volatile("cp.async.wait_group %0;" :: "n"(STAGES - 3) : "memory");
        PTX("fence.proxy.async.shared::cta;");
        barrier(CLK_LOCAL_MEM_FENCE);
        const ulong rows = describe(base + *stage * STAGE_BYTES + warp / 4 * 64 * LINE);
        const ulong columns = describe(base + *stage * STAGE_BYTES + TILE_ROWS * LINE);
        PTX(SM_90A("wgmma.fence.sync.aligned;"));
        UNROLL for (int piece = 0; piece < PIECES; piece += 2)
            asm volatile(MULTIPLY : SUMS : "l"(rows + piece), "l"(columns + piece),
                         "r"(piece ? 1 : k - first) : "memory");
        PTX(SM_90A("wgmma.commit_group.sync.aligned;"));
        fetch_next(ahead, base, p, a, b);
        PTX(SM_90A("wgmma.wait_group.sync.aligned 1;"));
        *stage = *stage + 1 == STAGES ? 0 : *stage + 1;
    }
    asm volatile(SM_90A("wgmma.wait_group.sync.aligned 0;") : SUMS :: "memory");
}

// Its groups stay on the device and share out the tiles, so it is never sliced.
kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void matmul(SLICE, const Problem p, global const char *a, global const char *b, epilogue_PARAMETERS) {
    LARGE_LOCAL(memory, STAGES * STAGE_BYTES + 1024);
    const uint base = ((uint)(size_t)memory + 1023) & ~1023u;
    const int warp = get_local_id(0) / 32;

    SUM sums[TILE_COLUMNS / 2];
    UNROLL for (int i = 0; i < TILE_COLUMNS / 2; i++) sums[i] = 0;
    Cursor ahead = {.tile = get_group_id(0)};
    _Pragma("unroll 1") for (int i = 0; i < STAGES - 2; i++) fetch_next(&ahead, base, p, a, b);
    uint stage = 0;
    for (uint number = get_group_id(0); number < (uint)p.tiles; number += get_num_groups(0)) {
#ifdef FLOAT8
        int totals[TILE_COLUMNS / 2];
        UNROLL for (int i = 0; i < TILE_COLUMNS / 2; i++) totals[i] = 0;
        _Pragma("unroll 1") for (int first = 0; first < (int)p.depth; first += K_BLOCK) {
            multiply(sums, first, min(first + K_BLOCK, (int)p.depth), &ahead, &stage, base, p, a, b);
            UNROLL for (int i = 0; i < TILE_COLUMNS / 2; i++) totals[i] = as_int(as_float(totals[i]) + sums[i]);
        }
        finish_rows(totals, tile_at(p, number), 16 * warp, 0, epilogue_ARGUMENTS);
#else
        multiply(sums, 0, p.depth, &ahead, &stage, base, p, a, b);
        finish_rows(sums, tile_at(p, number), 16 * warp, 0, epilogue_ARGUMENTS);
#endif
    }
}
