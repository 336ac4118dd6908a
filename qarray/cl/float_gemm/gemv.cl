// A few float rows times 4- or 8-bit weights, on the tensor cores of compute capability 8.0 and later:
//
//     out[part][i][j] = sum over the part's k of a[i][k] * scale[k / block][j] * (codes[k][j] - offset[k / block][j])
//
// With DOWN, the codes of a column lie side by side and columns are `pitch` apart; otherwise rows do and are. Codes
// have BITS bits. The depth, a block and a part's `stretch` are multiples of 32; lines of codes are whole
// 16-byte pieces. A task makes ROWS x SPAN outputs of one part.
//
// Tensor cores multiply tf32, which has 11 bits. That holds `code - offset` exactly, and each float of `a` goes in as
// two such parts, which hold 22 of its 24 bits. The scale is applied in float32, after every 32 terms.
//
// A work-group is a task, and each of its four warps takes 64 columns. In one step of 32 values of k, thread
// t = 4 * g + q has 8 x 8 codes: k from 8 * q on, in columns 8 * g + j (with DOWN, 8 * j + g). It holds those columns'
// sums for rows 2 * q and the next. Codes, scales and rows come through local memory, STEPS steps to a stage.
// With four ROWS, the low parts take the place of rows 4 to 7.

typedef struct {
    long a_start, a_pitch, start, pitch;
    long scale_start, scale_k, scale_j, offset_start, offset_k, offset_j;
    long out_start, rows, columns, depth, block, stretch;
} Sizes;

#if SIGNED
#define CODE char
#else
#define CODE uchar
#endif
#define BYTES(count) ((count) / (8 / BITS))

typedef struct { long row, column, part, first, end; } Task;

// Neighbouring tasks take neighbouring columns.
INLINE Task task_at(const Sizes s, uint number) {
    const uint across = CEIL_DIV(s.columns, SPAN), down = CEIL_DIV(s.rows, ROWS);
    Task task = {number / across % down * (long)ROWS, number % across * (long)SPAN, number / across / down};
    task.first = task.part * s.stretch, task.end = min(task.first + s.stretch, s.depth);
    return task;
}

#if BITS == 8
typedef uint2 Eight;
#else
typedef uint Eight;
#endif
#define BIAS (SIGNED ? 1 << (BITS - 1) : 0)
#define GROUPS CEIL_DIV(ROWS, 8)
#define STEPS (8 / BITS)
#define STAGES 3
#define LINE (DOWN ? 32 : BYTES(SPAN))
#define ROW_PITCH (32 * STEPS + 4)

typedef struct {
    uchar codes[SPAN * 32];
    float scales[STEPS][SPAN], rows[ROWS][ROW_PITCH];
} __attribute__((aligned(16))) Stage;

// Lines hold a column's codes with DOWN, and a row's without. Their pieces are permuted among the banks.
INLINE uint place(uint line, uint byte) {
    return line * LINE + (byte ^ (DOWN ? line / 4 % 2 * 16 * (BITS == 4) : line / 8 % 4 * BYTES(64)));
}

#define COPY(how, size, to, from) \
    asm volatile("cp.async." how " [%0], [%1], " #size ";" :: "r"((uint)(size_t)(to)), "l"((ulong)(from)) : "memory")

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

// What lies outside the operands is not fetched: its sums are never stored. The pointers are at the task's corner.
INLINE void fetch(local Stage *stage, const Sizes s, int k, int length, int height, int width, uint first,
                  global const float *a, global const uchar *codes, global const float *scales) {
    const uint me = get_local_id(0), pitch = BYTES(s.pitch), byte = me % (LINE / 16) * 16;
    UNROLL for (int i = 0; i < 4; i++) {
        const int line = (me + 128 * i) / (LINE / 16), along = byte * STEPS;
        if ((DOWN ? line : along) < width && k + (DOWN ? along : line) < length)
            COPY("cg.shared.global.L2::128B", 16, stage->codes + place(line, byte),
                 codes + (DOWN ? BYTES((ulong)k) : k * (ulong)pitch) + (line * pitch + byte));
    }
    if (BLOCKED) {
        const int step = DOWN ? me % STEPS : me / (128 / STEPS), j = DOWN ? me / STEPS : me % (128 / STEPS);
        scales += (first + k + 32 * step) / (uint)s.block * s.scale_k + j * s.scale_j;
        UNROLL for (int i = 0; i < SPAN; i += 128 / STEPS)
            if (j + i < width && k + 32 * step < length)
                COPY("ca.shared.global.L2::64B", 4, &stage->scales[step][j + i], scales + i * s.scale_j);
    }
    UNROLL for (int i = 0; i < ROWS * 8 * STEPS; i += 128) {
        const int row = (me + i) / (8 * STEPS), along = me % (8 * STEPS) * 4;
        if (row < height && k + along < length)
            COPY("cg.shared.global", 16, &stage->rows[row][along], a + row * s.a_pitch + k + along);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
}

kernel __attribute__((reqd_work_group_size(128, 1, 1))) void gemv(
    SLICE, const Sizes s, global const float *restrict a, global const uchar *restrict codes,
    global const float *restrict scales, global const CODE *restrict offsets, global float *restrict out) {
    local Stage stages[STAGES];
    const Task task = task_at(s, GROUP_ID);
    const int t = get_local_id(0) % 32, g = t / 4, q = t % 4, left = get_local_id(0) / 32 * 64;
    const int length = task.end - task.first, height = min((long)ROWS, s.rows - task.row);
    const int width = min((long)SPAN, s.columns - task.column);
    a += s.a_start + task.row * s.a_pitch + task.first;
    codes += BYTES(s.start + (DOWN ? task.column * s.pitch + task.first : task.first * s.pitch + task.column));
    scales += s.scale_start + task.column * s.scale_j;
    offsets += s.offset_start + task.column * s.offset_j;
#define COLUMN(j) (left + (DOWN ? 8 * (j) + g : 8 * g + (j)))

    float sums[GROUPS][16], scale[8], zero[8];
    UNROLL for (int i = 0; i < 16 * GROUPS; i++) sums[i / 16][i % 16] = 0;
    UNROLL for (int j = 0; j < 8; j++) {
        scale[j] = BLOCKED ? 0 : scales[min(COLUMN(j), width - 1) * s.scale_j];
        zero[j] = 0x1p23f + BIAS + (HAS_OFFSET ? offsets[min(COLUMN(j), width - 1) * s.offset_j] : 0);
    }
    ROLLED for (int i = 0; i < STAGES - 1; i++)
        fetch(stages + i, s, 32 * STEPS * i, length, height, width, task.first, a, codes, scales);
    ROLLED for (int k = 0, now = 0; k < length; k += 32 * STEPS, now = now + 1 == STAGES ? 0 : now + 1) {
        asm volatile("cp.async.wait_group %0;" :: "n"(STAGES - 2) : "memory");
        barrier(CLK_LOCAL_MEM_FENCE);
        fetch(stages + (now ? now - 1 : STAGES - 1), s, k + 32 * STEPS * (STAGES - 1), length, height, width,
              task.first, a, codes, scales);
        local const Stage *stage = stages + now;
        UNROLL for (int step = 0; step < STEPS; step++) {
            if (k + 32 * step >= length) break;
            const uint along = 32 * step + 8 * q, block = ((uint)task.first + k + 32 * step) / (uint)s.block;
            float w[8][8];
            UNROLL for (int i = 0; i < 8; i++) {
                const uint at = DOWN ? place(COLUMN(i), BYTES(along)) : place(along + i, BYTES(COLUMN(0)));
                unpack(*(local const Eight *)(stage->codes + at), w[i]);
                if (BLOCKED) scale[i] = stage->scales[step][COLUMN(i)];
                if (BLOCKED && HAS_OFFSET)
                    zero[i] = 0x1p23f + BIAS + offsets[min(COLUMN(i), width - 1) * s.offset_j + block * s.offset_k];
            }
#define WEIGHT(k, j) ((DOWN ? w[j][k] : w[k][j]) - zero[j])
            UNROLL for (int r = 0; r < GROUPS; r++) {
                local const float4 *row = (local const float4 *)&stage->rows[(8 * r + g) % ROWS][along];
                const float8 x = (float8)(row[0], row[1]);
                // An infinity has no low part.
                float8 high = as_float8(as_uint8(x) & 0xffffe000u), low = x == high ? 0 : x - high;
                if (ROWS == 4 && g >= 4) high = low;
                UNROLL for (int j = 0; j < 8; j += 2) {
                    float part[4] = {0, 0, 0, 0};
                    UNROLL for (int i = 0; i < 8; i += 2) {
                        const float w0 = WEIGHT(i, j), w1 = WEIGHT(i, j + 1);
                        const float w2 = WEIGHT(i + 1, j), w3 = WEIGHT(i + 1, j + 1);
                        if (ROWS > 4) multiply(part, w0, w1, w2, w3, LANE(float, low, i), LANE(float, low, i + 1));
                        multiply(part, w0, w1, w2, w3, LANE(float, high, i), LANE(float, high, i + 1));
                    }
                    UNROLL for (int i = 0; i < 4; i++)
                        sums[r][2 * j + i] = fma(part[i], scale[j + i / 2], sums[r][2 * j + i]);
                }
            }
        }
    }
    out += s.out_start + (task.part * s.rows + task.row) * s.columns + task.column;
    UNROLL for (int i = 0; i < 16 * GROUPS; i++) {
        const int row = i / 16 * 8 + 2 * q + i % 2, j = COLUMN(i % 16 / 2);
        float sum = sums[i / 16][i % 16], other = 0;
        if (ROWS == 4) asm volatile("shfl.sync.bfly.b32 %0, %1, 2, 31, -1;" : "=f"(other) : "f"(sum));
        if (row < height && j < width) out[row * s.columns + j] = sum + (isinf(sum) ? 0 : other);
    }
}
