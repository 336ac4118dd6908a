// order[row] = the columns of codes[row], from the lowest code to the highest and otherwise in their own order.
//
// For a CPU, and dense rows of CODE, whose key is code ^ FLIP. A task that has WHOLE rows sorts each by one byte of the
// key after another. A longer row is cut into parts. A first launch COUNTS the keys of each, and in the second a part
// puts each of its columns after all those with lower keys, and after those of earlier parts with the same key.

typedef struct { long start, rows, columns, each, span, parts; } Sizes;

#define KEY(at) ((CODE)(from[at] ^ FLIP))
#define KEYS (1 << 8 * sizeof(CODE))

INLINE void to_starts(uint *counts) {
    uint sum = 0;
    ROLLED for (int key = 0; key < 256; key++) {
        const uint count = counts[key];
        counts[key] = sum;
        sum += count;
    }
}

kernel void order(SLICE, const Sizes s, global const CODE *restrict codes, global uint *restrict counts,
                  global long *restrict order) {
    RETURN_IF_IDLE;
#if WHOLE
    uint by_low_byte[sizeof(CODE) > 1 ? WHOLE : 1];  // each has a high byte, and then a column
    const long top = GROUP_ID * s.each;
    for (long row = top; row < min(top + s.each, s.rows); row++) {
        global const CODE *from = codes + s.start + row * s.columns;
        global long *to = order + row * s.columns;
        const uint length = s.columns;
        uint low[256] = {0}, high[256] = {0};
        for (uint at = 0; at < length; at++) {
            low[KEY(at) & 255]++;
            if (sizeof(CODE) > 1) high[KEY(at) >> 8]++;
        }
        to_starts(low);
        if (sizeof(CODE) == 1) {
            for (uint at = 0; at < length; at++) to[low[KEY(at)]++] = at;
            continue;
        }
        to_starts(high);
        for (uint at = 0; at < length; at++) by_low_byte[low[KEY(at) & 255]++] = (uint)KEY(at) >> 8 << 24 | at;
        for (uint at = 0; at < length; at++) to[high[by_low_byte[at] >> 24]++] = by_low_byte[at] & 0xFFFFFF;
    }
#else
    const long row = GROUP_ID / s.parts, part = GROUP_ID % s.parts, first = part * s.span;
    const long end = min(first + s.span, s.columns);
    global const CODE *from = codes + s.start + row * s.columns;
    counts += row * s.parts * KEYS;
    uint mine[KEYS];
#if COUNTS
    for (int key = 0; key < KEYS; key++) mine[key] = 0;
    for (long at = first; at < end; at++) mine[KEY(at)]++;
    for (int key = 0; key < KEYS; key++) counts[part * KEYS + key] = mine[key];
#else
    uint sum = 0;
    for (int key = 0; key < KEYS; key++)
        for (int other = 0; other < s.parts; other++) {
            if (other == part) mine[key] = sum;
            sum += counts[other * KEYS + key];
        }
    global long *to = order + row * s.columns;
    for (long at = first; at < end; at++) {
        if (sizeof(CODE) > 1) PREFETCH(to + mine[KEY(min(at + 32, end - 1))]);
        else PREFETCH(to + mine[KEY(at)] + 16);
        to[mine[KEY(at)]++] = at;
    }
#endif
#endif
}
