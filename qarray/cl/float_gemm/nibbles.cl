// Up to four float ROWS times weights of 2 to 7 BITS that lie along the depth. See cpu.cl.
//
// A vector of words holds a CHUNK of one column, PER_LANE codes to a lane, and the rows are copied into the same order.
// A code becomes a float where it lies: masked into the fraction of a power of two whose last bit there is worth 1.
// Subtracting that power and the offset leaves its exact step. With a TABLE it picks its value instead. A scale, an
// offset and an intercept hold for each BLOCK of the depth, and the last multiplies the sum of a lane's part of the row.

#define CHUNK (PER_LANE * LANES)
#define CHUNK_BYTES (CHUNK * BITS / 8)
#define EACH_ROW UNROLL for (int r = 0; r < ROWS; r++)
// So many codes fit in a float's fraction, and the next are shifted down to it.
#define IN_FRACTION (BITS > 5 ? 2 : 4)
#define POWER(i) (float)(1 << 23 - BITS * (i))
// What each lane of a chunk has of the blocks' parameters.
#if CHUNK == 8 * BLOCK
#define SPREAD(p) (*(const float8 *)(p)).s0011223344556677
#elif CHUNK == 4 * BLOCK
#define SPREAD(p) (*(const float4 *)(p)).s0000111122223333
#elif CHUNK == 2 * BLOCK
#define SPREAD(p) (*(const float2 *)(p)).s0000000011111111
#else
#define SPREAD(p) SPLAT(float, *(p))
#endif

// The column that lies `ahead` is fetched meanwhile.
typedef struct { long start, step, pitch, ahead; } Codes;
typedef struct { const float *scales, *offsets, *intercepts; } Parameters;

#if BITS == 4
#define words_at(p) LOAD_RUN(int, p)
#else
// Each quarter of the vector is loaded from its own bytes, or as near as the chunk's end allows, and shuffled.
#define QUARTER_AT(q) (2 * BITS * (q) < CHUNK_BYTES - 16 ? 2 * BITS * (q) : CHUNK_BYTES - 16)
#define BYTE_AT(lane, i) ((lane) / 4 * 16 + (((lane) * BITS / 2 - QUARTER_AT((lane) / 4) + (i)) & 15))
#define WORD_BYTES(lane) BYTE_AT(lane, 0), BYTE_AT(lane, 1), BYTE_AT(lane, 2), BYTE_AT(lane, 3)
#define QUARTER_BYTES(q) WORD_BYTES(4 * q), WORD_BYTES(4 * q + 1), WORD_BYTES(4 * q + 2), WORD_BYTES(4 * q + 3)
#define QUARTER(q) *(global const Quarter *)(p + QUARTER_AT(q))
typedef int4 __attribute__((aligned(1))) Quarter;
typedef char Bytes __attribute__((vector_size(64)));

INLINE V(int) words_at(global const uchar *p) {
    const Bytes x = (Bytes)(int16)(QUARTER(0), QUARTER(1), QUARTER(2), QUARTER(3));
    const Bytes y = __builtin_shufflevector(x, x, QUARTER_BYTES(0), QUARTER_BYTES(1), QUARTER_BYTES(2), QUARTER_BYTES(3));
    return BITS % 2 ? as_int16(y) >> (LANE_NUMBERS & 1) * 4 : as_int16(y);
}
#endif

// Past `count` codes it has anything.
INLINE V(int) last_words(global const uchar *p, int count) {
    if (IS_WITHIN_PAGE(p, CHUNK_BYTES)) return words_at(p);
    V(int) words = 0;
    ROLLED for (int i = 0; i < count; i++) {
        const int both = p[i * BITS / 8] | p[(i * BITS + BITS - 1) / 8] << 8;
        LANE(int, words, i / PER_LANE) |= (both >> i * BITS % 8 & (1 << BITS) - 1) << i % PER_LANE * BITS;
    }
    return words;
}

INLINE void add_chunk(V(int) words, const V(float) (*x)[ROWS], const Parameters of, long block, V(float) *sums) {
    #pragma OPENCL FP_CONTRACT ON
    if (SIGNED) words ^= (int)((((1L << PER_LANE * BITS) - 1) / ((1 << BITS) - 1)) << BITS - 1);
    const V(float) offset = OFFSETS_VARY ? SPREAD(of.offsets + block) : SPLAT(float, *of.offsets);
    V(float) parts[PER_LANE / 4][ROWS];
    UNROLL for (int i = 0; i < 4; i++) UNROLL for (int h = 0; h < PER_LANE / 4; h++) {
#ifdef TABLE
        const V(float) w = picked(TABLE, words >> BITS * (4 * h + i));
#else
        const int place = i % IN_FRACTION;
        const V(int) code = words >> BITS * (4 * h + i - place) & (1 << BITS) - 1 << BITS * place;
        const V(float) w = AS(float, code | as_int(POWER(place))) - (offset + POWER(place));
#endif
        EACH_ROW parts[h][r] = i ? parts[h][r] + x[4 * h + i][r] * w : x[4 * h][r] * w;
    }
    EACH_ROW sums[r] += (PER_LANE == 4 ? parts[0][r] : parts[0][r] + parts[PER_LANE / 8][r]) * SPREAD(of.scales + block);
#if HAS_INTERCEPT
    EACH_ROW sums[r] += x[PER_LANE][r] * SPREAD(of.intercepts + block);
#endif
}

kernel void float_matmul(SLICE, const Sizes s, const Codes codes, global const float *restrict a,
                         global const uchar *restrict b, parameters_PARAMETERS, epilogue_PARAMETERS) {
    RETURN_IF_IDLE;
    const Task task = task_at(s, GROUP_ID);
    const int depth = task.end - task.first, whole = depth / CHUNK, blocks = CEIL_DIV(depth, BLOCK);
    V(float) x[MOST_K / CHUNK][PER_LANE + HAS_INTERCEPT][ROWS], totals[ROWS][LANES];
    V(float) found[3][MOST_K / BLOCK / LANES + 1];
    const Parameters of = {(const float *)found[0], (const float *)found[1], (const float *)found[2]};
    ROLLED for (int r = 0; r < ROWS; r++) ROLLED for (int k = 0; k < CEIL_DIV(depth, CHUNK) * CHUNK; k += 64) {
        global const float *from = a + task.a + min(r, task.rows - 1) * s.row_stride + task.first + k;
        float8 square[8], end[8];
        if (k + 64 > depth) ROLLED for (int i = 0; i < 64; i++) LANE(float, end, i) = k + i < depth ? from[i] : 0;
        UNROLL for (int i = 0; i < 4; i++) {
            const V(float) both = k + 64 > depth ? (V(float))(end[2 * i], end[2 * i + 1]) : LOAD_REALS(from + 16 * i);
            square[2 * i] = both.lo, square[2 * i + 1] = both.hi;
        }
        transpose(square);
#if PER_LANE == 8
        UNROLL for (int i = 0; i < 8; i++) LANE(float8, x[k / CHUNK][i][r], k / 64 % 2) = square[i];
#else
        UNROLL for (int i = 0; i < 4; i++) x[k / CHUNK][i][r].even = square[i], x[k / CHUNK][i][r].odd = square[i + 4];
#endif
    }
#if HAS_INTERCEPT
    ROLLED for (int c = 0; c * CHUNK < depth; c++) EACH_ROW {
        x[c][PER_LANE][r] = 0;
        UNROLL for (int i = 0; i < PER_LANE; i++) x[c][PER_LANE][r] += x[c][i][r];
    }
#endif
    const long ahead = codes.ahead * codes.pitch * BITS / 8;
    const long corner = codes.start + task.b / s.columns * codes.step + task.column * codes.pitch + task.first;
    ROLLED for (int left = 0; left < task.columns; left += LANES) {
        const int width = min(LANES, task.columns - left);
        ROLLED for (int j = 0; j < width; j++) {
            const index line = task.b + task.column + left + j;
            ROLLED for (int i = 0; i < blocks; i += LANES) {
                const index block = task.first / BLOCK + i;
                V(float) *scale = found[0] + i / LANES, offset, intercept;
                parameters_ahead(parameters_ARGUMENTS, line + codes.ahead, block);
                if (i + LANES <= blocks) parameters(parameters_ARGUMENTS, line, block, LANES, scale, &offset, &intercept);
                else parameters(parameters_ARGUMENTS, line, block, blocks - i, scale, &offset, &intercept);
                found[1][i / LANES] = offset;
                if (HAS_INTERCEPT) found[2][i / LANES] = intercept;
            }
            global const uchar *p = b + ((corner + (left + j) * codes.pitch) * BITS >> 3);
            V(float) sums[ROWS];
            EACH_ROW sums[r] = 0;
            long c = 0;
            ROLLED for (; c < whole; c++, p += CHUNK_BYTES) {
                PREFETCH(p + ahead);
                add_chunk(words_at(p), x[c], of, c * (CHUNK / BLOCK), sums);
            }
            PREFETCH(p + ahead);
            if (depth % CHUNK) add_chunk(last_words(p, depth % CHUNK), x[c], of, c * (CHUNK / BLOCK), sums);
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
