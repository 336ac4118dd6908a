// The exact product with a right factor of single bits:
//
//     epilogue(row, column, raw = sum over p and w of popcount(planes[row][p][w] & bits[column][w]) << p, ones)
//
// Plane p has bit p of each of a row's codes, 32 to a word, and `ones` counts a column's own bits.
// A work-item takes `span` columns, a vector of them at a time, with a column in each lane.

typedef struct { long start, pitch, rows, columns, span; } Sizes;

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

kernel void bits_product(SLICE, const Sizes s, global const int *restrict planes, global const uchar *restrict bits,
                         epilogue_PARAMETERS) {
    RETURN_IF_IDLE;
    const long left = GLOBAL_ID * s.span, right = min(left + s.span, s.columns);
    for (long column = left; column < right; column += LANES) {
        const int count = min(right - column, (long)LANES);
        V(int) words[WORDS], ones = 0;
        UNROLL for (int i = 0; i < LANES; i++) {
            global const int *line = (global const int *)bits + s.start + (column + min(i, count - 1)) * s.pitch;
            PREFETCH(line + 4 * LANES * s.pitch);
            UNROLL for (int w = 0; w < WORDS; w++) LANE(int, words[w], i) = line[w];
        }
        ADD_COUNTS(ones, words[w])
        for (index row = 0; row < s.rows; row++) {
            V(int) raw = 0;
            ROLLED for (int p = PLANES - 1; p >= 0; p--) {
                global const int *plane = planes + (row * PLANES + p) * WORDS;
                raw += raw;
                ADD_COUNTS(raw, words[w] & plane[w])
            }
            if (count == LANES) epilogue(epilogue_ARGUMENTS, row, column, LANES, raw, ones);
            else epilogue(epilogue_ARGUMENTS, row, column, count, raw, ones);
        }
    }
}
