// The exact product with a right factor of single bits:
//
//     epilogue(row, column, raw = sum over p and w of popcount(planes[row][p][w] & bits[column][w]) << p, ones)
//
// Plane p has bit p of each of a row's codes, 32 to a word, and `ones` counts a column's own bits.
// A work-item takes `rows_each` rows and `span` columns, SIDE vectors of those at a time, with a column in each lane.
//
// If it LOOKS_UP, a plane has four bits of each code instead, as tables [w][nibble of a byte][byte of a word][16] of
// the sums that a nibble of a column picks. One vpermb then does for 64 nibbles, and VNNI adds up each lane's four.
//
// If it SELECTS, there is no epilogue. For each row and span, `best` is left with candidates.cl's list, which has the
// `most` greatest `keys`. With each key comes the score that it was made from, which is quicker to test.

typedef struct { long start, pitch, rows, columns, rows_each, span, spans, most; } Sizes;

// So many COUNTS may be added before their TOTAL is taken.
#if !defined(HAS_POCL)
#define COUNTS popcount
#define TOTAL(x) (x)
#define MOST WORDS
#elif defined(HAS_POPCOUNT) && defined(__AVX512F__)
INLINE V(int) COUNTS(V(int) x) {
    __asm__("vpopcntd %0, %0" : "+v"(x));
    return x;
}
#define TOTAL(x) (x)
#define MOST WORDS
#else
INLINE V(int) COUNTS(V(int) bits) {  // in each byte
    V(uint) x = AS(uint, bits);
    x -= x >> 1 & 0x55555555u;
    x = (x & 0x33333333u) + (x >> 2 & 0x33333333u);
    return AS(int, (x + (x >> 4)) & 0x0F0F0F0Fu);
}
INLINE V(int) TOTAL(V(int) x) {
    x = (x & 0x00FF00FF) + (x >> 8 & 0x00FF00FF);
    return (x & 0xFFFF) + (x >> 16);
}
#define MOST 15
#endif

// It adds the count of `term`, an expression in the word w, to `sum`.
#define ADD_COUNTS(sum, term)                                                                     \
    UNROLL for (int first = 0; first < WORDS; first += MOST) {                                    \
        V(int) counts = 0;                                                                        \
        UNROLL for (int w = first; w < WORDS && w < first + MOST; w++) counts += COUNTS(term);    \
        sum += TOTAL(counts);                                                                     \
    }

#define SIDE (LOOKS_UP ? 4 : 1)
#define EACH_SIDE UNROLL for (int v = 0; v < SIDE; v++)
#define EACH_ROW UNROLL for (int r = 0; r < HEIGHT; r++)

// Lanes from `count` on have copies of the last column. A CPU transposes squares of 4 x 4 words.
INLINE void load_columns_of(const Sizes s, global const int *first, int count, V(int) *words) {
#if defined(HAS_POCL) && LANES == 16
    typedef int4 __attribute__((aligned(1))) Four;
#define FOUR(column) *(global const Four *)(first + (column) * s.pitch + w)
#define QUARTERS(p, q, a, b, c, d)                                                                    \
    __builtin_shufflevector(p, q, a, b, c, d, a + 4, b + 4, c + 4, d + 4, a + 8, b + 8, c + 8, d + 8, \
                            a + 12, b + 12, c + 12, d + 12)
    UNROLL for (int i = 0; i < LANES * WORDS; i += 16) PREFETCH(first + (128 + i / WORDS) * s.pitch + i % WORDS);
    if (count == LANES) UNROLL for (int w = 0; w + 4 <= WORDS; w += 4) {
        int16 x[4], y[4];
        UNROLL for (int i = 0; i < 4; i++) x[i] = (int16)(FOUR(i), FOUR(i + 4), FOUR(i + 8), FOUR(i + 12));
        UNROLL for (int i = 0; i < 4; i += 2)
            y[i] = QUARTERS(x[i], x[i + 1], 0, 16, 1, 17), y[i + 1] = QUARTERS(x[i], x[i + 1], 2, 18, 3, 19);
        UNROLL for (int i = 0; i < 2; i++) {
            words[w + 2 * i] = QUARTERS(y[i], y[i + 2], 0, 1, 16, 17);
            words[w + 2 * i + 1] = QUARTERS(y[i], y[i + 2], 2, 3, 18, 19);
        }
    }
    ROLLED for (int w = count == LANES ? WORDS / 4 * 4 : 0; w < WORDS; w++) UNROLL for (int i = 0; i < LANES; i++)
#else
    UNROLL for (int i = 0; i < LANES; i++) UNROLL for (int w = 0; w < WORDS; w++)
#endif
        LANE(int, words[w], i) = first[min(i, count - 1) * s.pitch + w];
}

#if LOOKS_UP
#define PLANE_BITS 4
#define ROW_WORDS (PLANES * WORDS * 2 * LANES)
typedef struct { V(int) places[SIDE][WORDS][2]; } Held;

INLINE void hold(Held *held, int v, const V(int) *words) {
    UNROLL for (int w = 0; w < WORDS; w++) UNROLL for (int h = 0; h < 2; h++)
        held->places[v][w][h] = (words[w] >> 4 * h & 0x0f0f0f0f) | 0x30201000;
}

// The driver may compile for a CPU that has less than this one.
INLINE int16 entries_of(int16 table, int16 places) {
#ifdef __AVX512F__
    __asm__("vpermb %2, %1, %0" : "=v"(places) : "v"(places), "v"(table));
#else
    UNROLL for (int h = 0; h < 2; h++)
        __asm__("vpermi2b %2, %1, %0" : "+x"(LANE(int8, places, h)) : "x"(table.lo), "x"(table.hi));
#endif
    return places;
}

// Four entries add up to at most 240, so no byte carries into the next.
INLINE void add_plane(const Held *held, global const int **planes, int p, V(int) (*raw)[SIDE]) {
    ROLLED for (long first = 0; first < WORDS; first += 2) {
        V(int) sums[HEIGHT][SIDE];
        EACH_ROW EACH_SIDE sums[r][v] = 0;
        UNROLL for (int i = 0; i < 4; i++) if (WORDS % 2 == 0 || first + i / 2 < WORDS) EACH_ROW {
            const V(int) table = LOAD_RUN(int, planes[r] + ((p * WORDS + first) * 2 + i) * LANES);
            EACH_SIDE sums[r][v] += entries_of(table, held->places[v][first + i / 2][i % 2]);
        }
        EACH_ROW EACH_SIDE raw[r][v] = add_dots(raw[r][v], 0x01010101, sums[r][v]);
    }
}
#else
#define PLANE_BITS 1
#define ROW_WORDS (PLANES * WORDS)
typedef struct { V(int) words[WORDS]; } Held;

INLINE void hold(Held *held, int v, const V(int) *words) {
    UNROLL for (int w = 0; w < WORDS; w++) held->words[w] = words[w];
}

INLINE void add_plane(const Held *held, global const int **planes, int p, V(int) (*raw)[SIDE]) {
    ADD_COUNTS(raw[0][0], held->words[w] & planes[0][p * WORDS + w])
}
#endif

#if SELECTS
#define FINISH_PARAMETERS global long *restrict best, keys_PARAMETERS
#define FINISH_ARGUMENTS best, keys_ARGUMENTS
#define CANDIDATES(row) (best + ((row) * s.spans + part) * ROOM(s.most))
#define FINISH(row, column, count, raw, ones)                                          \
    {                                                                                  \
        V(float) scores;                                                                \
        V(long) x;                                                                     \
        keys(keys_ARGUMENTS, row, column, count, raw, ones, &scores, &x);              \
        if (__builtin_expect(LANES_THAT(!(scores < lists[row - top].least)) != 0, 0)) \
            append(lists + row - top, CANDIDATES(row), s.most, x, count);              \
    }
#else
#define FINISH_PARAMETERS epilogue_PARAMETERS
#define FINISH_ARGUMENTS epilogue_ARGUMENTS
#define FINISH(row, column, count, raw, ones) epilogue(epilogue_ARGUMENTS, row, column, count, raw, ones);
#endif

kernel void bits_product(SLICE, const Sizes s, global const int *restrict planes, global const int *restrict bits,
                         FINISH_PARAMETERS) {
    RETURN_IF_IDLE;
    const long part = GLOBAL_ID % s.spans, left = part * s.span, right = min(left + s.span, s.columns);
    const long top = GLOBAL_ID / s.spans * s.rows_each, bottom = min(top + s.rows_each, s.rows);
    if (top >= bottom) return;
#if SELECTS
    List lists[MOST_ROWS];
    ROLLED for (long row = top; row < bottom; row++) lists[row - top] = (List){LONG_MIN, NAN, 0};
#endif
    ROLLED for (long column = left; column < right; column += SIDE * LANES) {
        Held held;
        V(int) ones[SIDE];
        ROLLED for (int v = 0; v < SIDE; v++) {
            const long first = min(column + v * LANES, right - 1);
            V(int) words[WORDS], counted = 0;
            load_columns_of(s, bits + s.start + first * s.pitch, min(right - first, (long)LANES), words);
            ADD_COUNTS(counted, words[w])
            hold(&held, v, words), ones[v] = counted;
        }
        ROLLED for (index row = top; row < bottom; row += HEIGHT) {
            V(int) raw[HEIGHT][SIDE], sums[HEIGHT][SIDE];
            global const int *own[HEIGHT];
            EACH_ROW own[r] = planes + min((long)row + r, bottom - 1) * ROW_WORDS;
            EACH_ROW EACH_SIDE raw[r][v] = 0;
            ROLLED for (int p = PLANES - 1; p >= 0; p--) {
                EACH_ROW EACH_SIDE raw[r][v] <<= PLANE_BITS;
                add_plane(&held, own, p, raw);
            }
            EACH_ROW EACH_SIDE sums[r][v] = raw[r][v];
            ROLLED for (int r = 0; r < HEIGHT && row + r < bottom; r++) {
                if (column + SIDE * LANES <= right) {
                    EACH_SIDE FINISH(row + r, column + v * LANES, LANES, sums[r][v], ones[v])
                } else {
                    ROLLED for (int v = 0, rest = right - column; v < SIDE && rest > 0; v++, rest -= LANES)
                        FINISH(row + r, column + v * LANES, min(rest, LANES), sums[r][v], ones[v])
                }
            }
        }
    }
#if SELECTS
    ROLLED for (long row = top; row < bottom; row++)
        ROLLED for (int i = lists[row - top].count; i < ROOM(s.most); i++) CANDIDATES(row)[i] = LONG_MIN;
#endif
}
