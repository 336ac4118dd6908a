// Up to four float ROWS times weights of 2 to 7 BITS that lie along the depth. See cpu.cl.
//
// A vector of words holds a CHUNK of one column, PER_LANE codes to a lane, and the rows are copied into the same order.
// A code becomes a float where it lies: masked into the fraction of a power of two whose last bit there is worth 1.
// Subtracting that power and the offset leaves its exact step. With a TABLE it picks its value instead. A scale, an
// offset and an intercept hold for each BLOCK of the depth. If the columns are short and their parameters lie in one
// stretch, that IS_FLAT, and is read for LANES columns at once.
//
// With DIGITS, a lane's eight values of a row become integers of 24 bits, in the power of two that suits the largest.
// Their three bytes meet the codes on the integer units, which takes half the instructions. That is as accurate as
// float32, unless a few lanes dwarf the others or are not finite; such rows stay floats. Only with digits does an
// intercept multiply the sum of a lane's values, since an infinity would then cancel itself.

#define CHUNK (PER_LANE * LANES)
// Codes of 2 bits are spread into nibbles, the even ones first.
#define FIELD (BITS == 2 ? 4 : BITS)
#define IN_FIELD(i) (BITS == 2 ? (i) / 2 + (i) % 2 * 4 : (i))
#define CHUNK_BYTES (CHUNK * BITS / 8)
#define EACH_ROW UNROLL for (int r = 0; r < ROWS; r++)
// So many codes fit in a float's fraction, and the next are shifted down to it.
#define IN_FRACTION (BITS > 5 ? 2 : 4)
#define POWER(i) (float)(1 << 23 - FIELD * (i))
// What each lane of a chunk has of the blocks' parameters.
#if CHUNK > BLOCK
typedef float __attribute__((ext_vector_type(CHUNK / BLOCK))) AlignedFloats;
typedef AlignedFloats __attribute__((aligned(4))) Floats;
#endif
#if CHUNK == 8 * BLOCK
#define SPREAD(p) (*(const Floats *)(p)).s0011223344556677
#elif CHUNK == 4 * BLOCK
#define SPREAD(p) (*(const Floats *)(p)).s0000111122223333
#elif CHUNK == 2 * BLOCK
#define SPREAD(p) (*(const Floats *)(p)).s0000000011111111
#else
#define SPREAD(p) SPLAT(float, *(p))
#endif

// The column that lies `ahead` is fetched meanwhile.
typedef struct { long start, step, pitch, ahead; } Codes;
// The offsets are the bits of integers.
typedef struct { const float *scales, *offsets, *intercepts; } Parameters;

#if BITS == 4
#define words_at(p) LOAD_RUN(int, p)
#elif BITS == 2
INLINE V(int) words_at(global const uchar *p) {
    const V(int) x = CONVERT(int, LOAD_RUN(ushort, p));
    return (x | x << 14) & 0x33333333;
}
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
    const Bytes y =
        __builtin_shufflevector(x, x, QUARTER_BYTES(0), QUARTER_BYTES(1), QUARTER_BYTES(2), QUARTER_BYTES(3));
    return BITS % 2 ? as_int16(y) >> (LANE_NUMBERS & 1) * 4 : as_int16(y);
}
#endif

// Past `count` codes it has anything.
INLINE V(int) last_words(global const uchar *p, int count) {
    if (IS_WITHIN_PAGE(p, CHUNK_BYTES)) return words_at(p);
    V(int) words = 0;
    ROLLED for (int i = 0; i < count; i++) {
        const int both = p[i * BITS / 8] | p[(i * BITS + BITS - 1) / 8] << 8;
        LANE(int, words, i / PER_LANE) |= (both >> i * BITS % 8 & (1 << BITS) - 1) << IN_FIELD(i % PER_LANE) * FIELD;
    }
    return words;
}

INLINE void add_chunk(const bool in_digits, V(int) words, const V(float) (*x)[ROWS], const Parameters of, long block,
                      V(float) *sums) {
    #pragma OPENCL FP_CONTRACT ON
    if (SIGNED) words ^= (int)((((1L << PER_LANE * FIELD) - 1) / ((1 << FIELD) - 1)) << BITS - 1);
    const V(int) whole_offset = AS(int, OFFSETS_VARY ? SPREAD(of.offsets + block) : SPLAT(float, *of.offsets));
#if DIGITS
    if (in_digits) {
        EACH_ROW {
            V(int) whole = 0;
            UNROLL for (int digit = 2; digit >= 0; digit--) {
                Dots dots = NO_DOTS;
                UNROLL for (int h = 0; h < 2; h++)
                    dots = add_lanes(dots, AS(int, x[2 * digit + h][r]), words >> 4 * h & 0x0f0f0f0f);
                whole = (whole << 8) + WHOLE(dots);
            }
            sums[r] += CONVERT(float, whole - whole_offset * AS(int, x[6][r])) * x[7][r] * SPREAD(of.scales + block);
#if HAS_INTERCEPT
            sums[r] += x[PER_LANE][r] * SPREAD(of.intercepts + block);
#endif
        }
        return;
    }
#endif
    const V(float) offset = CONVERT(float, whole_offset);
    V(float) parts[PER_LANE / 4][ROWS];
    UNROLL for (int i = 0; i < 4; i++) UNROLL for (int h = 0; h < PER_LANE / 4; h++) {
#ifdef TABLE
        V(float) w = picked(TABLE, words >> FIELD * (4 * h + i));
#else
        const int place = i % IN_FRACTION;
        const V(int) code = words >> FIELD * (4 * h + i - place) & (1 << BITS) - 1 << FIELD * place;
        V(float) w = AS(float, code | as_int(POWER(place))) - (offset + POWER(place));
#endif
        if (HAS_INTERCEPT) w = w * SPREAD(of.scales + block) + SPREAD(of.intercepts + block);
        EACH_ROW parts[h][r] = i ? parts[h][r] + x[4 * h + i][r] * w : x[4 * h][r] * w;
    }
    const V(float) scale = HAS_INTERCEPT ? SPLAT(float, 1) : SPREAD(of.scales + block);
    EACH_ROW sums[r] += (PER_LANE == 4 ? parts[0][r] : parts[0][r] + parts[PER_LANE / 8][r]) * scale;
}

typedef V(float) Chunk[PER_LANE + (HAS_INTERCEPT && DIGITS)][ROWS];

// So many columns go side by side, and share the rows' loads. One past the last is a copy of it.
#if DIGITS && ROWS == 1 && HELD_ROWS > 6
#define SIDE 2
#else
#define SIDE 1
#endif
#define EACH_SIDE UNROLL for (int j = 0; j < SIDE; j++)

// The lanes past a column's end have the next one's parameters, which may not be finite.
INLINE void add_columns(const bool in_digits, global const uchar **p, long ahead, int depth, const Chunk *x,
                        const Parameters *of, V(float) (*sums)[ROWS]) {
    long c = 0;
    ROLLED for (; c < depth / CHUNK; c++) EACH_SIDE {
        PREFETCH(p[j] + c * CHUNK_BYTES + ahead);
        add_chunk(in_digits, words_at(p[j] + c * CHUNK_BYTES), x[c], of[j], c * (CHUNK / BLOCK), sums[j]);
    }
    if (depth % CHUNK) EACH_SIDE {
        V(float) added[ROWS];
        EACH_ROW added[r] = sums[j][r];
        PREFETCH(p[j] + c * CHUNK_BYTES + ahead);
        add_chunk(in_digits, last_words(p[j] + c * CHUNK_BYTES, depth % CHUNK), x[c], of[j], c * (CHUNK / BLOCK),
                  added);
        EACH_ROW sums[j][r] = LANE_NUMBERS * PER_LANE < depth % CHUNK ? added[r] : sums[j][r];
    }
}

#if DIGITS
// Of each lane's largest value, or of a hundredth more, which leaves room for the top digit's sign.
INLINE V(int) exponents_of(const V(float) (*chunk)[ROWS], int r) {
    V(int) peak = 0;
    UNROLL for (int i = 0; i < 8; i++) peak = AT_LEAST(int, AS(int, chunk[i][r]) & 0x7fffffff, peak);
    return AS(int, AS(float, peak) * 1.01f) >> 23 & 255;
}

// Whether no lane is more than 2**9 times the usual one, nor near the ends of float32's range.
INLINE bool suit_digits(const Chunk *x, int chunks, int r) {
    V(int) total = 0, count = 0, highest = 0, lowest = 255;
    ROLLED for (int c = 0; c < chunks; c++) {
        const V(int) exponents = exponents_of(x[c], r);
        total += exponents, count -= exponents > 0, highest = AT_LEAST(int, exponents, highest);
        lowest = exponents > 0 ? AT_MOST(int, exponents, lowest) : lowest;
    }
    UNROLL for (int n = 1; n < LANES; n *= 2) {
#define FOLD(fold, x) x = fold(int, (V(int))(x.even, x.even), (V(int))(x.odd, x.odd))
        FOLD(PLUS, total), FOLD(PLUS, count), FOLD(AT_LEAST, highest), FOLD(AT_MOST, lowest);
    }
    return (highest.s0 - 9) * count.s0 <= total.s0 && highest.s0 < 240 && lowest.s0 > 23 && count.s0;
}

// In place: the even and the odd values' bytes for each digit, the sum of the integers, and their unit.
INLINE void make_digits(V(float) (*chunk)[ROWS], int r) {
    const V(int) exponents = AT_LEAST(int, exponents_of(chunk, r), SPLAT(int, 23));
    V(int) digits[6] = {0, 0, 0, 0, 0, 0}, total = 0;
    UNROLL for (int i = 0; i < 8; i++) {
        const V(int) whole = NEAREST(chunk[i][r] * AS(float, 276 - exponents << 23));
        total += whole;
        UNROLL for (int digit = 0; digit < 3; digit++)
            digits[2 * digit + i % 2] |= (whole + 0x808080 >> 8 * digit & 255) << i / 2 * 8;
    }
    UNROLL for (int i = 0; i < 6; i++) chunk[i][r] = AS(float, digits[i] ^ (int)0x80808080);
    chunk[6][r] = AS(float, total), chunk[7][r] = AS(float, exponents - 22 << 23);
}
#endif

// The parameters of `count` blocks of a line from `first` on.
typedef V(float) Found[(IS_FLAT ? MOST_FLAT * LANES : MOST_K / BLOCK) / LANES + 2];

INLINE void find(parameters_PARAMETERS, index line, index first, int count, index lines_ahead, index ahead, Found *to) {
    ROLLED for (int i = 0, v = 0; i < count; i += LANES, v++) {
        V(float) intercept;
        V(int) *offset = (V(int) *)to[1] + v;
        parameters_ahead(parameters_ARGUMENTS, line + lines_ahead, first + ahead + i);
        if (i + LANES <= count) parameters(parameters_ARGUMENTS, line, first + i, LANES, to[0] + v, offset, &intercept);
        else parameters(parameters_ARGUMENTS, line, first + i, count - i, to[0] + v, offset, &intercept);
        if (HAS_INTERCEPT) to[2][v] = intercept;
    }
}

kernel void float_matmul(SLICE, const Sizes s, const Codes codes, global const float *restrict a,
                         global const uchar *restrict b, parameters_PARAMETERS, epilogue_PARAMETERS) {
    RETURN_IF_IDLE;
    const Task task = task_at(s, GROUP_ID);
    const int depth = task.end - task.first, blocks = CEIL_DIV(depth, BLOCK);
    Chunk x[MOST_K / CHUNK];
    V(float) totals[ROWS][LANES];
    Found found[SIDE][3];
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
        UNROLL for (int i = 0; i < 8; i++) LANE(float8, x[k / CHUNK][IN_FIELD(i)][r], k / 64 % 2) = square[i];
#else
        UNROLL for (int i = 0; i < 4; i++) x[k / CHUNK][i][r].even = square[i], x[k / CHUNK][i][r].odd = square[i + 4];
#endif
    }
#if HAS_INTERCEPT && DIGITS
    ROLLED for (int c = 0; c * CHUNK < depth; c++) EACH_ROW {
        x[c][PER_LANE][r] = 0;
        UNROLL for (int i = 0; i < PER_LANE; i++) x[c][PER_LANE][r] += x[c][i][r];
    }
#endif
    bool in_digits = DIGITS;
#if DIGITS
    ROLLED for (int r = 0; r < ROWS; r++) in_digits &= suit_digits(x, CEIL_DIV(depth, CHUNK), r);
    ROLLED for (int c = 0; in_digits && c * CHUNK < depth; c++) ROLLED for (int r = 0; r < ROWS; r++)
        make_digits(x[c], r);
#endif
    const long ahead = codes.ahead * codes.pitch * BITS / 8;
    const long corner = codes.start + task.b / s.columns * codes.step + task.column * codes.pitch + task.first;
    ROLLED for (int left = 0; left < task.columns; left += LANES) {
        const int width = min(LANES, task.columns - left);
        if (IS_FLAT) {
            const index first = (task.column + left) * blocks;
            find(parameters_ARGUMENTS, task.b / s.columns, first, width * blocks, 0, 2 * LANES * blocks, found[0]);
        }
        ROLLED for (int i = 0; i < width; i += SIDE) {
            ROLLED for (int j = 0; !IS_FLAT && j < SIDE; j++) {
                const index line = task.b + task.column + left + min(i + j, width - 1);
                find(parameters_ARGUMENTS, line, task.first / BLOCK, blocks, codes.ahead, 0, found[j]);
            }
            global const uchar *p[SIDE];
            Parameters of[SIDE];
            V(float) sums[SIDE][ROWS];
            EACH_SIDE {
                const long column = min(i + j, width - 1), at = IS_FLAT ? column * blocks : 0;
                const Found *own = found[IS_FLAT ? 0 : j];
                p[j] = b + ((corner + (left + column) * codes.pitch) * BITS >> 3);
                of[j] =
                    (Parameters){(const float *)own[0] + at, (const float *)own[1] + at, (const float *)own[2] + at};
                EACH_ROW sums[j][r] = 0;
            }
            if (in_digits) add_columns(true, p, ahead, depth, x, of, sums);
            else add_columns(false, p, ahead, depth, x, of, sums);
            EACH_SIDE EACH_ROW totals[r][i + j] = sums[j][r];
        }
        ROLLED for (int r = 0; r < task.rows; r++) {
            V(float) *t = totals[r];
            UNROLL for (int n = LANES / 2; n > 0; n /= 2) UNROLL for (int j = 0; j < LANES / 2; j++) if (j < n)
                t[j] = (V(float))(t[2 * j].even, t[2 * j + 1].even) + (V(float))(t[2 * j].odd, t[2 * j + 1].odd);
            epilogue(epilogue_ARGUMENTS, task.row + r, task.column + left, width, t[0]);
        }
    }
}
