// An intercept multiplies the sum of a run of a row, so an infinity there may cancel itself:
//
//     inf * (scale * steps + intercept) = +-inf, but inf * scale * steps + inf * intercept may be NaN
//
// So a sum that comes out as NaN is made again, from the terms that are not finite. If it has none, it stays.

// Code `at` less the lowest code.
INLINE int raised_code(global const void *codes, long at, const int bits) {
    global const uchar *p = codes;
    const int both = p[at * bits / 8] | p[(at * bits + bits - 1) / 8] << 8;
    return (both >> at * bits % 8 & (1 << bits) - 1) ^ SIGNED << bits - 1;
}

// `term` and `weight` are formulas of `k`.
#define MEND(sum, depth, term, weight)                                \
    if (isnan(sum)) {                                                 \
        float mended = 0;                                             \
        ROLLED for (long k = 0; k < (depth) && !isnan(mended); k++) { \
            const float found = term;                                 \
            if (!isfinite(found)) mended += found * (weight);         \
        }                                                             \
        if (mended != 0) sum = mended;                                \
    }
