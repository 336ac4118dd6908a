// Up to four float ROWS times 4-bit weights that lie along the depth. See cpu.cl.
//
// A vector of words holds a CHUNK of one column, eight codes to a lane, and the rows are copied into the same order.
// A code becomes a float where it lies: masked into the fraction of a power of two whose last bit there is worth 1.
// Subtracting that power and the offset leaves its exact step. A scale and an offset hold for each BLOCK of the depth.

#define CHUNK (8 * LANES)
#define EACH_ROW UNROLL for (int r = 0; r < ROWS; r++)
#define POWER(i) (float)(1 << 23 - 4 * (i))
// What each lane of a chunk has of the blocks' parameters.
#if BLOCK == 32
#define SPREAD(p) (*(const float4 *)(p)).s0000111122223333
#elif BLOCK == 64
#define SPREAD(p) (*(const float2 *)(p)).s0000000011111111
#else
#define SPREAD(p) SPLAT(float, *(p))
#endif

// The column that lies `ahead` is fetched meanwhile.
typedef struct { long start, step, pitch, ahead; } Codes;

// Past `count` codes it has anything.
INLINE V(int) last_words(global const uchar *p, int count) {
    if (IS_WITHIN_PAGE(p, CHUNK / 2)) return LOAD_RUN(int, p);
    V(int) words = 0;
    ROLLED for (int i = 0; 2 * i < count; i++) LANE(uchar, words, i) = p[i];
    return words;
}

INLINE void add_chunk(V(int) words, const V(float) (*x)[ROWS], const float *scales, const float *offsets,
                      V(float) *sums) {
    #pragma OPENCL FP_CONTRACT ON
    if (SIGNED) words ^= (int)0x88888888;
    const V(float) offset = HAS_OFFSET ? SPREAD(offsets) : SPLAT(float, 8 * SIGNED);
    V(float) parts[2][ROWS];
    UNROLL for (int i = 0; i < 4; i++) UNROLL for (int h = 0; h < 2; h++) {
        const V(float) w = AS(float, words >> 16 * h & 15 << 4 * i | as_int(POWER(i))) - (offset + POWER(i));
        EACH_ROW parts[h][r] = i ? parts[h][r] + x[4 * h + i][r] * w : x[4 * h][r] * w;
    }
    EACH_ROW sums[r] += (parts[0][r] + parts[1][r]) * SPREAD(scales);
}

kernel void float_matmul(SLICE, const Sizes s, const Codes codes, global const float *restrict a,
                         global const uchar *restrict b, parameters_PARAMETERS, epilogue_PARAMETERS) {
    RETURN_IF_IDLE;
    const Task task = task_at(s, GROUP_ID);
    const int depth = task.end - task.first, whole = depth / CHUNK, blocks = CEIL_DIV(depth, BLOCK);
    V(float) x[DEEPEST / CHUNK][8][ROWS], totals[ROWS][LANES];
    V(float) scales[DEEPEST / BLOCK / LANES + 1], offsets[DEEPEST / BLOCK / LANES + 1];
    ROLLED for (int r = 0; r < ROWS; r++) ROLLED for (int k = 0; k < CEIL_DIV(depth, CHUNK) * CHUNK; k += 64) {
        global const float *from = a + task.a + min(r, task.rows - 1) * s.row_stride + task.first + k;
        float8 square[8], end[8];
        if (k + 64 > depth) ROLLED for (int i = 0; i < 64; i++) LANE(float, end, i) = k + i < depth ? from[i] : 0;
        UNROLL for (int i = 0; i < 4; i++) {
            const V(float) both = k + 64 > depth ? (V(float))(end[2 * i], end[2 * i + 1]) : LOAD_REALS(from + 16 * i);
            square[2 * i] = both.lo, square[2 * i + 1] = both.hi;
        }
        transpose(square);
        UNROLL for (int i = 0; i < 8; i++) LANE(float8, x[k / CHUNK][i][r], k / 64 % 2) = square[i];
    }
    const long ahead = codes.ahead * codes.pitch / 2;
    const long corner = codes.start + task.b / s.columns * codes.step + task.column * codes.pitch + task.first;
    ROLLED for (int left = 0; left < task.columns; left += LANES) {
        const int width = min(LANES, task.columns - left);
        ROLLED for (int j = 0; j < width; j++) {
            const index line = task.b + task.column + left + j;
            ROLLED for (int i = 0; i < blocks; i += LANES) {
                const index block = task.first / BLOCK + i;
                V(float) *scale = scales + i / LANES, offset;
                parameters_ahead(parameters_ARGUMENTS, line + codes.ahead, block);
                if (i + LANES <= blocks) parameters(parameters_ARGUMENTS, line, block, LANES, scale, &offset);
                else parameters(parameters_ARGUMENTS, line, block, blocks - i, scale, &offset);
                if (HAS_OFFSET) offsets[i / LANES] = offset;
            }
            global const uchar *p = b + (corner + (left + j) * codes.pitch >> 1);
            const float *scale = (const float *)scales, *offset = (const float *)offsets;
            V(float) sums[ROWS];
            EACH_ROW sums[r] = 0;
            long c = 0;
            ROLLED for (; c < whole; c++, p += CHUNK / 2, scale += CHUNK / BLOCK, offset += CHUNK / BLOCK) {
                PREFETCH(p + ahead);
                add_chunk(LOAD_RUN(int, p), x[c], scale, offset, sums);
            }
            PREFETCH(p + ahead);
            if (depth % CHUNK) add_chunk(last_words(p, depth % CHUNK), x[c], scale, offset, sums);
            EACH_ROW totals[r][j] = sums[r];
        }
        ROLLED for (int r = 0; r < task.rows; r++) {
            V(float) *t = totals[r];
            UNROLL for (int n = LANES / 2; n > 0; n /= 2) UNROLL for (int j = 0; j < LANES / 2; j++) if (j < n)
                t[j] = (V(float))(t[2 * j].even, t[2 * j + 1].even) + (V(float))(t[2 * j].odd, t[2 * j + 1].odd);
            epilogue(epilogue_ARGUMENTS, task.row + r, task.column + left, width, t[0]);
        }
    }
}
