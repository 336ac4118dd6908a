// The sums of streamed.cl on the tensor cores of compute capability 8.0 and later.
//
// Nothing is rounded before the sums. Tensor cores cut off what they add, so each RUN is summed by itself, and is
// then scaled and added in float32. An intercept multiplies the run's sum of a row, which is its product with ones.

#define THREADS GROUP
#define PIPELINE_BYTES (STAGES * STAGE_BYTES + 2 * PARAMETER_BYTES)
#define DECLARE_LOCAL(memory, bytes) local char memory[bytes]
#define BOUNDARY 128

#if EXACT
#define INSTRUCTION "mma.sync.aligned.m16n8k32.row.col.s32" FACTORS ".s32"
#else
#define INSTRUCTION "mma.sync.aligned.m16n8k16.row.col.f32" FACTORS ".f32"
#endif

INLINE void multiply(SUM *sums, const uint *first, const uint *second, const uint *rows) {
    asm(INSTRUCTION " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : IN_PLACE(sums[0]), IN_PLACE(sums[1]), IN_PLACE(sums[2]), IN_PLACE(sums[3])
        : "r"(first[0]), "r"(second[0]), "r"(first[1]), "r"(second[1]), "r"(rows[0]), "r"(rows[1]));
}

// The last of the `parts` is that of the ones.
INLINE void multiply_span(SUM sums[2][ROWS / 2], SUM parts[3][ROWS / 2], Columns *columns, uint stage, uint parameters,
                          const int k) {
    const int t = ME % 32;
    const uint ones[2] = {MINUS_ONES & 0x7fff7fff, MINUS_ONES & 0x7fff7fff};
    uint w[4][4], scales[2][4], intercepts[2][4];
    load_codes(w, stage, k);
    UNROLL for (int h = 0; h < 2; h++) {
        load_parameters(columns, parameters, k + h * SPAN / 2);
        UNROLL for (int j = 0; j < 4; j++) {
            scales[h][j] = columns->scales[j], intercepts[h][j] = columns->intercepts[j];
            UNROLL for (int i = 2 * h; i < 2 * h + 2; i++) w[j][i] = steps(w[j][i], columns->zeros[j]);
        }
    }
    const uint corner = stage + k / (2 * SPAN) * SLAB_BYTES + t % 8 * 128 + 16 * ((k / SPAN % 2 * 4 + t / 8) ^ t % 8);
    UNROLL for (int r = 0; r < ROWS / 8; r++) {
        uint rows[PLANES][4];
        UNROLL for (int plane = 0; plane < PLANES; plane++)
            LOAD_BLOCKS("", rows[plane], corner + (plane * ROWS + 8 * r) * 128);
        UNROLL for (int h = 0; h < 2; h++) {
            const bool starts = !EXACT && (k + h * SPAN / 2) % RUN == 0;
            const bool ends = !EXACT && (k + (h + 1) * SPAN / 2) % RUN == 0;
            SUM *plain = parts[2] + 4 * r;
            if (HAS_INTERCEPT) {
                if (starts) UNROLL for (int i = 0; i < 4; i++) plain[i] = 0;
                UNROLL for (int plane = PLANES - 1; plane >= 0; plane--)
                    multiply(plain, ones, ones, rows[plane] + 2 * h);
            }
            UNROLL for (int m = 0; m < 2; m++) {
                SUM *total = sums[m] + 4 * r, *part = EXACT ? total : parts[m] + 4 * r;
                if (starts) UNROLL for (int i = 0; i < 4; i++) part[i] = 0;
                UNROLL for (int plane = PLANES - 1; plane >= 0; plane--)
                    multiply(part, w[2 * m] + 2 * h, w[2 * m + 1] + 2 * h, rows[plane] + 2 * h);
                if (ends) UNROLL for (int i = 0; i < 4; i++) {
                    const int j = 2 * m + i / 2;
                    total[i] = fma((float)part[i], BLOCK ? as_float(scales[h][j]) : 1, (float)total[i]);
                    if (HAS_INTERCEPT) total[i] = fma((float)plain[i], as_float(intercepts[h][j]), (float)total[i]);
                }
            }
        }
    }
}

// One stage is multiplied while the others are being fetched. Two sets of parameters take turns.
INLINE void multiply_task(SUM sums[2][ROWS / 2], uint base, const Sizes s, const Task task, const Factors f) {
    const Source source = source_of(s, task, f.a, f.codes);
    ROLLED for (int i = 0; i < STAGES - 1; i++) fetch(base + i * STAGE_BYTES, s, task, source, i * STEP);
    Waiting waiting;
    if (BLOCK) find_parameters(&waiting, s, task, f), fetch_parameters(&waiting, s, task, 0);
    Columns columns = columns_of(s, task, f);
    SUM parts[3][ROWS / 2];
    EACH_FOUR UNROLL for (int i = 0; i < 4; i++) sums[m][r + i] = 0;
    ROLLED for (int k = 0, now = 0; k < task.length; k += STEP, now = now + 1 == STAGES ? 0 : now + 1) {
        const uint stage = base + now * STAGE_BYTES;
        const uint parameters = base + STAGES * STAGE_BYTES + (uint)k / STEP % 2 * PARAMETER_BYTES;
        if (BLOCK) store_parameters(parameters, &waiting), fetch_parameters(&waiting, s, task, k + STEP);
        await(stage, s, source, k, STAGES - 2);
        meet();
        fetch(base + (now ? now - 1 : STAGES - 1) * STAGE_BYTES, s, task, source, k + (STAGES - 1) * STEP);
        UNROLL for (int span = 0; span < STEP; span += SPAN)
            multiply_span(sums, parts, &columns, stage, parameters, span);
    }
}
