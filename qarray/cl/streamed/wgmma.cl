// The sums of streamed.cl on Hopper's warpgroup tensor cores, which read the rows straight from local memory.
//
// The sums stay in the tensor cores' registers from start to end, so a block's scale goes into its float16 weights.
// Half of the threads fetch stages. The others multiply one span while they decode the next. Each stage has two
// barriers in local memory, for when it is full and when it is empty again.

#define THREADS (2 * GROUP)
#define DECLARE_LOCAL LARGE_LOCAL
#define BOUNDARY 1024
#define PARAMETERS(stage) (base + STAGES * STAGE_BYTES + (stage) * PARAMETER_BYTES)
#define FULL(stage) (PARAMETERS(STAGES) + 16 * (stage))
#define EMPTY(stage) (FULL(stage) + 8)
#define PIPELINE_BYTES (STAGES * (STAGE_BYTES + PARAMETER_BYTES + 16))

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

INLINE void multiply_span(SUM sums[2][ROWS / 2], Columns *columns, uint stage, uint parameters, const int k) {
    uint w[4][4];
    load_codes(w, stage, k);
    UNROLL for (int i = 0; i < 4; i++) {
        load_parameters(columns, parameters, k + i * SPAN / 4);
        UNROLL for (int j = 0; j < 4; j++) {
            w[j][i] = steps(w[j][i], columns->zeros[j]);
            if (HAS_INTERCEPT) w[j][i] = fma_pairs(w[j][i], columns->scales[j], columns->intercepts[j]);
            else if (BLOCK) asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(w[j][i]) : "r"(columns->scales[j]));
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
    PTX(SM_90A("wgmma.wait_group.sync.aligned 1;"));
}

// Fetching starts this many stages before a stage is announced.
#define LEAD (STAGES - 2)

INLINE void produce(uint base, const Sizes s, const Task task, const Factors f) {
    if (ROWS > 64) PTX(SM_90A("setmaxnreg.dec.sync.aligned.u32 56;"));
    const Source source = source_of(s, task, f.a, f.codes);
    ROLLED for (int i = 0; i < LEAD; i++) fetch(base + i * STAGE_BYTES, s, task, source, i * STEP);
    Waiting waiting;
    if (BLOCK) find_parameters(&waiting, s, task, f), fetch_parameters(&waiting, s, task, 0);
    Turn now = {0, 0}, later = {LEAD, 1};
    ROLLED for (int k = 0; k < task.length; k += STEP, now = next_turn(now), later = next_turn(later)) {
        await(base + now.stage * STAGE_BYTES, s, source, k, LEAD - 1);
        if (BLOCK) store_parameters(PARAMETERS(now.stage), &waiting);
        PTX("fence.proxy.async.shared::cta;");
        arrive_if(FULL(now.stage), true);
        if (BLOCK) fetch_parameters(&waiting, s, task, k + STEP);
        if (k + LEAD * STEP < task.length) wait_for(EMPTY(later.stage), later.parity);
        fetch(base + later.stage * STAGE_BYTES, s, task, source, k + LEAD * STEP);
    }
}

INLINE void multiply_task(SUM sums[2][ROWS / 2], uint base, const Sizes s, const Task task, const Factors f) {
    if (ROWS > 64) PTX(SM_90A("setmaxnreg.inc.sync.aligned.u32 200;"));
    Columns columns = columns_of(s, task, f);
    EACH_FOUR UNROLL for (int i = 0; i < 4; i++) sums[m][r + i] = 0;
    Turn now = {0, 0};
    ROLLED for (int k = 0; k < task.length; k += STEP, now = next_turn(now)) {
        wait_for(FULL(now.stage), now.parity);
        UNROLL for (int span = 0; span < STEP; span += SPAN) {
            multiply_span(sums, &columns, base + now.stage * STAGE_BYTES, PARAMETERS(now.stage), span);
            if (span == 0) arrive_if(EMPTY(now.stage ? now.stage - 1 : STAGES - 1), k && ME % 32 == 0);
        }
    }
    asm volatile(SM_90A("wgmma.wait_group.sync.aligned 0;") : SUMS(sums[0]) :: "memory");
    asm volatile("" : SUMS(sums[1]) :: "memory");
}
