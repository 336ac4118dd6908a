// Attention on NVIDIA's tensor cores, for float16 queries, keys and values. See attention.cl.
//
// Each warp has 16 rows, whose queries, scores and sums stay in registers as fragments of mma.m16n8k16: thread t has
// rows t / 4 and t / 4 + 8, and columns 2 * (t % 4) and the next of every 8. The group brings a TILE of keys and of
// values into local memory at a time. The `scale` is applied to the scores, so that the queries stay exact.

#define TILE 64
#define PITCH (SIZE + 8)
#define EACH(i, n) UNROLL for (int i = 0; i < (n); i++)

INLINE uint halves(float low, float high) {
    uint x;
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(x) : "f"(low), "f"(high));
    return x;
}

INLINE void multiply(float *sums, const uint *a, const uint *b) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

#define FRAGMENTS(how, x, at)                                                                \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];"   \
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "r"((uint)(size_t)(at)) : "memory")

INLINE float quick_weight(float x) {
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 0x1.715476p0f));
    return x;
}

// TILE rows from `line` on, of which those past `count` repeat the last. Columns past `extent` are zero.
#define FETCH(f, line, count, extent, to)                                                                           \
    EACH(i, TILE * SIZE / LANES / GROUP) {                                                                          \
        const int n = i * GROUP + get_local_id(0), j = n / (SIZE / LANES), column = n % (SIZE / LANES) * LANES;     \
        float8 x;                                                                                                   \
        f(f##_ARGUMENTS, (line) + min(j, (count) - 1), column < (int)(extent) ? column : 0, LANES, &x);             \
        const uint4 packed = (uint4)(halves(x.s0, x.s1), halves(x.s2, x.s3), halves(x.s4, x.s5), halves(x.s6, x.s7)); \
        *(local uint4 *)(to + j * PITCH + column) = column < (int)(extent) ? packed : (uint4)0;                     \
    }

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void attend(SLICE, const Sizes s, const float2 scale, OPERANDS(PARAMETERS)) {
    local ushort memory[2 * TILE * PITCH] __attribute__((aligned(16)));
    local ushort *near = memory, *far = memory + TILE * PITCH;
    // The rows that see the most keys go first.
    const index matrix = REMAINDER(GROUP_ID, s.matrices);
    const int top = (s.blocks - 1 - QUOTIENT(GROUP_ID, s.matrices)) * BLOCK, rows = min(BLOCK, (int)s.rows - top);
    const index row = matrix * s.rows + top;
    const int t = get_local_id(0) % 32, warp = get_local_id(0) / 32, mine = 16 * warp + t / 4;
    const bool wraps = top % (int)s.period + rows > (int)s.period;
    const int end = keys_seen(s, wraps ? s.period - 1 : top + rows - 1), common = keys_seen(s, wraps ? 0 : top);

    uint q[SIZE / 16][4], b[4];
    EACH(h, BLOCK / TILE) FETCH(queries, row + h * TILE, rows - h * TILE, s.depth, memory + h * TILE * PITCH)
    barrier(CLK_LOCAL_MEM_FENCE);
    EACH(d, SIZE / 16) FRAGMENTS("", q[d], memory + (16 * warp + t % 16) * PITCH + 16 * d + t / 16 * 8);
    float sums[SIZE / 8][4], peak[2] = {NO_PEAK, NO_PEAK}, total[2] = {0, 0};
    const int seen[2] = {keys_seen(s, top + min(mine, rows - 1)), keys_seen(s, top + min(mine + 8, rows - 1))};
    EACH(d, SIZE / 8) EACH(i, 4) sums[d][i] = 0;

    ROLLED for (int k = 0; k < end; k += TILE) {
        barrier(CLK_LOCAL_MEM_FENCE);
        FETCH(keys, matrix * (index)s.capacity + k, end - k, s.depth, near)
        FETCH(values, matrix * (index)s.capacity + k, end - k, s.width, far)
        barrier(CLK_LOCAL_MEM_FENCE);
        float scores[TILE / 8][4];
        EACH(j, TILE / 8) EACH(i, 4) scores[j][i] = 0;
        EACH(d, SIZE / 16) EACH(j, TILE / 16) {
            FRAGMENTS("", b, near + (16 * j + t / 16 * 8 + t % 8) * PITCH + 16 * d + t / 8 % 2 * 8);
            EACH(h, 2) multiply(scores[2 * j + h], q[d], b + 2 * h);
        }
        EACH(j, TILE / 8) EACH(i, 4) scores[j][i] *= scale.x;
        if (k + TILE > common)
            EACH(j, TILE / 8) EACH(i, 4) if (k + 8 * j + t % 4 * 2 + i % 2 >= seen[i / 2]) scores[j][i] = -INFINITY;
        EACH(r, 2) {
            float higher = peak[r];
            EACH(j, TILE / 8) EACH(i, 2) higher = fmax(higher, scores[j][2 * r + i]);
            EACH(i, 2) higher = fmax(higher, other(higher, 1 + i));
            const float kept = quick_weight(peak[r] - higher);
            peak[r] = higher, total[r] *= kept;
            // Weights are 2**15 times their size, so that float16 keeps the small ones.
            EACH(j, TILE / 8) EACH(i, 2)
                total[r] += scores[j][2 * r + i] = quick_weight(scores[j][2 * r + i] - higher) * 0x1p15f;
            EACH(d, SIZE / 8) EACH(i, 2) sums[d][2 * r + i] *= kept;
        }
        EACH(j, TILE / 16) {
            uint weights[4];
            EACH(i, 4) weights[i] = halves(scores[2 * j + i / 2][i % 2 * 2], scores[2 * j + i / 2][i % 2 * 2 + 1]);
            EACH(d, SIZE / 16) {
                FRAGMENTS(".trans", b, far + (16 * j + t % 16) * PITCH + 16 * d + t / 16 * 8);
                EACH(h, 2) multiply(sums[2 * d + h], weights, b + 2 * h);
            }
        }
    }

    // Each warp turns 8 rows at a time into whole vectors, through local memory.
    local float *turned = (local float *)memory + warp * 8 * PITCH;
    EACH(r, 2) {
        EACH(i, 2) total[r] += other(total[r], 1 + i);
        const float share = total[r] == 0 ? 0 : 1 / total[r];
        barrier(CLK_LOCAL_MEM_FENCE);
        EACH(d, SIZE / 8) EACH(i, 2) turned[t / 4 * PITCH + 8 * d + t % 4 * 2 + i] = sums[d][2 * r + i] * share;
        barrier(CLK_LOCAL_MEM_FENCE);
        ROLLED for (int n = t; n < SIZE; n += 32) {
            const int j = n / (SIZE / LANES), column = n % (SIZE / LANES) * LANES, within = 16 * warp + 8 * r + j;
            if (within < rows && column < s.width)
                epilogue(epilogue_ARGUMENTS, row + within, column, LANES, vload8(0, turned + j * PITCH + column));
        }
    }
}
