// A stage of streamed.cl on Hopper's warpgroup tensor cores, which read the rows straight from local memory.
//
// The sums stay in the tensor cores' registers from start to end, so a block's scale goes into its float16 weights.
// One span is multiplied while the next is decoded.

#define PENDING 1
#define DECLARE_LOCAL LARGE_LOCAL
#define BOUNDARY 1024

#if EXACT
#define INSTRUCTION(rows, names, rest) \
    SM_90A("wgmma.mma_async.sync.aligned.m64n" rows "k32.s32" FACTORS " {" names "}, " rest ", 1;")
#else
#define INSTRUCTION(rows, names, rest) \
    SM_90A("wgmma.mma_async.sync.aligned.m64n" rows "k16.f32" FACTORS " {" names "}, " rest ", 1, 1, 1, 0;")
#endif
#if ROWS == 128
#define SUMS(sums) SUMS_64(IN_PLACE, sums, 0)
#define MULTIPLY INSTRUCTION("128", NAMES_64, "{%64, %65, %66, %67}, %68")
#elif ROWS == 96
#define SUMS(sums) SUMS_48(IN_PLACE, sums, 0)
#define MULTIPLY INSTRUCTION("96", NAMES_48, "{%48, %49, %50, %51}, %52")
#elif ROWS == 64
#define SUMS(sums) SUMS_32(IN_PLACE, sums, 0)
#define MULTIPLY INSTRUCTION("64", NAMES_32, "{%32, %33, %34, %35}, %36")
#else
#define SUMS(sums) SUMS_16(IN_PLACE, sums, 0)
#define MULTIPLY INSTRUCTION("32", NAMES_16, "{%16, %17, %18, %19}, %20")
#endif

INLINE void multiply_span(SUM sums[2][ROWS / 2], SUM parts[2][ROWS / 2], Columns *columns, uint stage, uint parameters,
                          const int k) {
    uint w[4][4];
    load_codes(w, stage, k);
    UNROLL for (int i = 0; i < 4; i++) {
        load_parameters(columns, parameters, k + i * SPAN / 4);
        UNROLL for (int j = 0; j < 4; j++) {
            w[j][i] = steps(w[j][i], columns->zeros[j]);
            if (BLOCK) asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(w[j][i]) : "r"(columns->scales[j]));
            asm volatile("" : "+r"(w[j][i]));  // no decoding may sink in among the products
        }
    }
    const ulong rows = describe(stage + k / (2 * SPAN) * SLAB_BYTES) + k / SPAN % 2 * 4;
    PTX(SM_90A("wgmma.fence.sync.aligned;"));
    UNROLL for (int i = 0; i < 4; i += 2)
        UNROLL for (int m = 0; m < 2; m++)
            asm volatile(MULTIPLY : SUMS(sums[m])
                         : "r"(w[2 * m][i]), "r"(w[2 * m + 1][i]), "r"(w[2 * m][i + 1]), "r"(w[2 * m + 1][i + 1]),
                           "l"(rows + i) : "memory");
    PTX(SM_90A("wgmma.commit_group.sync.aligned;"));
}

INLINE void end_span(void) { PTX(SM_90A("wgmma.wait_group.sync.aligned 1;")); }

INLINE void end_sums(SUM sums[2][ROWS / 2]) {
    asm volatile(SM_90A("wgmma.wait_group.sync.aligned 0;") : SUMS(sums[0]) :: "memory");
    asm volatile("" : SUMS(sums[1]) :: "memory");
}
