// The thin float product on the tensor cores of compute capability 8.0 and later. See portable/weights.cl.
//
// They multiply tf32, which has 11 bits. That holds `code - offset` exactly, and each float of `a` goes in as two
// such parts, which hold 22 of its 24 bits. The scale is applied in float32, after every 32 terms.
//
// A warp is a task. In one step it takes 32 values of k for 64 columns, and thread t = 4 * g + q has the 8 x 8 codes
// from k = 8 * q and column 8 * g on, in eight loads. It holds the sums of those columns for rows 2 * q and the next.

#if BITS == 8
typedef uint2 Eight;
#else
typedef uint Eight;
#endif
#define BIAS (SIGNED ? 1 << (BITS - 1) : 0)
#define GROUPS (ROWS / 8)
#define AHEAD 4

// Each code plus BIAS, in the low bits of the float 2^23.
INLINE void unpack(Eight eight, float *to) {
#if BITS == 8
    const uint2 words = eight ^ (SIGNED ? 0x80808080u : 0);
#else
    const uint2 words = ((uint2)(eight, eight >> 4) ^ (SIGNED ? 0x08080808u : 0)) & 0x0f0f0f0fu;
#endif
    UNROLL for (int i = 0; i < 8; i++) {
        const int word = BITS == 8 ? i / 4 : i % 2, byte = BITS == 8 ? i % 4 : i / 2;
        asm("prmt.b32 %0, %1, 0x4b000000, %2;" : "=f"(to[i]) : "r"(word ? words.y : words.x), "r"(0x7440 + byte));
    }
}

INLINE void multiply(float *sums, float w0, float w1, float w2, float w3, float x0, float x1) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(as_uint(w0)), "r"(as_uint(w1)), "r"(as_uint(w2)), "r"(as_uint(w3)), "r"(as_uint(x0)), "r"(as_uint(x1)));
}

INLINE void fetch_to_cache(global const void *p) { asm volatile("prefetch.global.L2 [%0];" :: "l"((ulong)p)); }

kernel __attribute__((reqd_work_group_size(128, 1, 1))) void thin(THIN_PARAMETERS) {
    const Task task = task_at(s, get_global_id(0) / 32);
    if (task.first >= task.end) return;
    const int t = get_local_id(0) % 32, g = t / 4, q = t % 4, length = task.end - task.first;
    // Threads past the last column repeat it.
    const long column = min(task.column + 8 * g, s.columns - (DOWN ? 1 : 8));
    const int last = min(s.columns - 1 - column, 7L);
    const uint pitch = BYTES(s.pitch);
    const long step = DOWN ? BYTES(32) : 32L * pitch;
    codes += BYTES(s.start) + (DOWN ? column * pitch + BYTES(task.first + 8 * q) : (task.first + 8 * q) * pitch + BYTES(column));
    const uint block = (uint)task.first / (uint)s.block;
    scales += s.scale_start + column * s.scale_j + block * s.scale_k;
    offsets += s.offset_start + column * s.offset_j + block * s.offset_k;
    global const float *rows[GROUPS];
    UNROLL for (int r = 0; r < GROUPS; r++)
        rows[r] = a + s.a_start + min(task.row + 8 * r + g, s.rows - 1) * s.a_pitch + task.first + 8 * q;

    float sums[GROUPS][16], scale[8], zero[8];
    Eight next[8];
    UNROLL for (int i = 0; i < 16 * GROUPS; i++) sums[i / 16][i % 16] = 0;
    UNROLL for (int i = 0; i < 8; i++) next[i] = *(global const Eight *)(codes + (DOWN ? min(i, last) : i) * pitch);
    int next_block = 0;
    _Pragma("unroll 1") for (int k = 0; k < length; k += 32) {
        if (k == next_block) {
            UNROLL for (int j = 0; j < 8; j++) {
                const int inside = DOWN ? min(j, last) : j;
                scale[j] = scales[inside * s.scale_j];
                zero[j] = 0x1p23f + BIAS + (HAS_OFFSET ? offsets[inside * s.offset_j] : 0);
            }
            next_block += k ? s.block : (block + 1) * s.block - task.first;
            scales += s.scale_k, offsets += s.offset_k;
            if (!DOWN && k + 32 * AHEAD < length && q == 0 && s.block == 32) fetch_to_cache(scales + AHEAD * s.scale_k);
        }
        Eight now[8];
        UNROLL for (int i = 0; i < 8; i++) now[i] = next[i];
        codes += step;
        if (k + 32 < length)
            UNROLL for (int i = 0; i < 8; i++) next[i] = *(global const Eight *)(codes + (DOWN ? min(i, last) : i) * pitch);
        if (DOWN && BYTES(k) % 128 == 0 && BYTES(length - k - 64) > 128)
            UNROLL for (int i = 0; i < 2; i++) fetch_to_cache(codes + min(2 * q + i, last) * pitch + 128);
        if (!DOWN && k + 32 * (AHEAD + 1) < length) fetch_to_cache(codes + AHEAD * step + g * pitch);

        float w[8][8];
        UNROLL for (int i = 0; i < 8; i++) unpack(now[i], w[i]);
#define STEPS(k, j) ((DOWN ? w[j][k] : w[k][j]) - (HAS_OFFSET ? zero[j] : 0x1p23f + BIAS))
        UNROLL for (int r = 0; r < GROUPS; r++) {
            const float8 x = (float8)(*(global const float4 *)(rows[r] + k), *(global const float4 *)(rows[r] + k + 4));
            // An infinity has no low part.
            float8 high = as_float8(as_uint8(x) & 0xffffe000u), low = x == high ? 0 : x - high;
            UNROLL for (int j = 0; j < 8; j += 2) {
                float part[4] = {0, 0, 0, 0};
                UNROLL for (int i = 0; i < 8; i += 2) {
                    const float w0 = STEPS(i, j), w1 = STEPS(i, j + 1), w2 = STEPS(i + 1, j), w3 = STEPS(i + 1, j + 1);
                    multiply(part, w0, w1, w2, w3, LANE(float, low, i), LANE(float, low, i + 1));
                    multiply(part, w0, w1, w2, w3, LANE(float, high, i), LANE(float, high, i + 1));
                }
                UNROLL for (int i = 0; i < 4; i++) sums[r][2 * j + i] = fma(part[i], scale[j + i / 2], sums[r][2 * j + i]);
            }
        }
    }
    UNROLL for (int i = 0; i < 16 * GROUPS; i++) {
        const long row = task.row + i / 16 * 8 + 2 * q + i % 2, j = task.column + 8 * g + i % 16 / 2;
        if (row < s.rows && j < s.columns) out[s.out_start + (task.part * s.rows + row) * s.columns + j] = sums[i / 16][i % 16];
    }
}
