// sorted[row] = codes[row] in ascending order, for dense rows of bytes.
//
// A counting sort. A code's key is its bits, less the sign: code ^ FLIP. If ends[key] codes have that key or a lower
// one, then sorted[at] has the lowest key with ends[key] > at.
// A work-group takes `span` columns of `rows_each` rows. Where that is whole rows, one launch COUNTS and FILLS.
// Otherwise the first leaves counts[row][part][key], and the second gets their totals[row][key].

typedef struct { long start, rows, columns, rows_each, span, parts; } Sizes;

DEFINE_ACCESS(uchar)
#define KEYS 256

#if GROUP == 1
#define SHARED private
#define SYNCHRONIZE
#define LARGER(x, y) ((x) > (y) ? (x) : (y))
// Runs of one code would wait on one counter, so long rows have several.
#define COPIES 4
// Rows this short are quicker to sort by comparing every pair.
#define SHORT 48

INLINE void count(global const uchar *codes, int length, int *counts) {
    int at = 0;
    UNROLL for (int key = 0; key < KEYS; key += LANES) *(V(int) *)(counts + key) = 0;
    if (length >= 4 * KEYS) {
        V(int) copies[COPIES][KEYS / LANES + 1] = {0};
        ROLLED for (; at + COPIES <= length; at += COPIES)
            UNROLL for (int i = 0; i < COPIES; i++) LANE(int, copies[i], codes[at + i] ^ FLIP)++;
        ROLLED for (int v = 0; v < KEYS / LANES; v++)
            UNROLL for (int i = 0; i < COPIES; i++) ((V(int) *)counts)[v] += copies[i][v];
    }
    ROLLED for (; at < length; at++) counts[codes[at] ^ FLIP]++;
}

// Each key is marked where it would start, over any that has no codes. A running maximum spreads the marks.
INLINE void fill(const COUNT *counts, long first, int length, global uchar *sorted) {
    V(uchar) marks[SPAN / LANES + 1], x = 0;
    ROLLED for (int v = 0; v * LANES < length; v++) marks[v] = 0;
    long at = -first;
    _Pragma("unroll 8") for (int key = 0; key < KEYS; at += counts[key++])
        LANE(uchar, marks, COUNTS ? at : at < 0 ? 0 : at > length ? length : at) = key;
    ROLLED for (int v = 0; v * LANES < length; v++) {
        V(uchar) y = marks[v];
        y = LARGER(y, y.s00123456789abcde);
        y = LARGER(y, y.s010123456789abcd);
        y = LARGER(y, y.s01230123456789ab);
        y = LARGER(y, y.s0123456701234567);
        x = LARGER(y, x.sffffffffffffffff);
        store_run_uchar(sorted, v * LANES, min(LANES, length - v * LANES), x ^ (uchar)FLIP);
    }
}

// A code's place is the number of keys below its own, once its column makes each key different.
INLINE void sort_short(global const uchar *codes, int length, global uchar *sorted) {
    V(short) keys[SHORT / LANES];
    ROLLED for (int at = 0; at < length; at += LANES) {
        const V(uchar) x = load_run_uchar(codes, at, min(LANES, length - at)) ^ (uchar)FLIP;
        keys[at / LANES] = CONVERT(short, x) * (short)64 + CONVERT(short, LANE_NUMBERS + at);
    }
    ROLLED for (int at = 0; at < length; at += LANES) {
        V(short) places = 0;
        _Pragma("unroll 4") for (int i = 0; i < length; i++)
            places -= (LANE(short, keys, i) - keys[at / LANES]) >> 15;
        const int lanes = min(LANES, length - at);
        ROLLED for (int i = 0; i < lanes; i++) sorted[LANE(short, places, i)] = codes[at + i];
    }
}
#else
#define SHARED local
#define SYNCHRONIZE barrier(CLK_LOCAL_MEM_FENCE)
#define EACH_KEY for (int key = get_local_id(0); key < KEYS; key += GROUP)
#define EACH_VECTOR for (int at = get_local_id(0) * LANES; at < length; at += GROUP * LANES)

INLINE void count(global const uchar *codes, int length, local int *counts) {
    EACH_KEY counts[key] = 0;
    SYNCHRONIZE;
    EACH_VECTOR {
        V(uchar) keys = load_run_uchar(codes, at, min(LANES, length - at)) ^ (uchar)FLIP;
        UNROLL for (int i = 0; i < LANES; i++) if (at + i < length) atomic_inc(counts + LANE(uchar, keys, i));
    }
}

INLINE uchar key_at(local const COUNT *ends, COUNT at) {
    int key = 0;
    UNROLL for (int step = KEYS / 2; step; step /= 2) key += ends[key + step - 1] <= at ? step : 0;
    return key;
}

// `ends` starts as the counts, and has room for as many again. Eight rounds of doubling make them running totals.
INLINE void fill(local COUNT *ends, long first, int length, global uchar *sorted) {
    UNROLL for (int round = 0; round < 8; round++) {
        local const COUNT *from = ends + round % 2 * KEYS;
        EACH_KEY ends[(round + 1) % 2 * KEYS + key] = from[key] + (key >> round ? from[key - (1 << round)] : 0);
        SYNCHRONIZE;
    }
    EACH_VECTOR {
        V(uchar) keys = key_at(ends, first + at);
        if (ends[keys.s0] < first + min(at + LANES, length))
            UNROLL for (int i = 1; i < LANES; i++) LANE(uchar, keys, i) = key_at(ends, first + at + i);
        store_run_uchar(sorted, at, min(LANES, length - at), keys ^ (uchar)FLIP);
    }
}
#endif

kernel void sort(SLICE, const Sizes s, global const uchar *restrict source, global uchar *restrict target) {
    RETURN_IF_IDLE;
    SHARED COUNT counts[2 * KEYS] __attribute__((aligned(64)));
    const long top = GROUP_ID / s.parts * s.rows_each, part = GROUP_ID % s.parts, first = part * s.span;
    const int length = min(s.span, s.columns - first), rows = GROUP > 1 ? 1 : min(s.rows_each, s.rows - top);
    for (int i = 0; i < rows; i++) {
        const long row = top + i, at = row * s.columns + first;
#if GROUP == 1 && COUNTS && FILLS
        if (length <= SHORT) {
            sort_short(source + s.start + at, length, target + at);
            continue;
        }
#endif
#if COUNTS
        count(source + s.start + at, length, counts);
#else
        for (int key = get_local_id(0); key < KEYS; key += GROUP)
            counts[key] = ((global const COUNT *)source)[row * KEYS + key];
#endif
        SYNCHRONIZE;
#if FILLS
        fill(counts, first, length, target + at);
#else
        for (int key = get_local_id(0); key < KEYS; key += GROUP)
            ((global COUNT *)target)[(row * s.parts + part) * KEYS + key] = counts[key];
#endif
    }
}
