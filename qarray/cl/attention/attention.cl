// What the attention kernels share:
//
//     score[i][k] = sum over d of queries[i][d] * keys[k][d] + bias[i][k],   for the keys k that row i may see
//     epilogue(i, d, sum over k of softmax(score[i])[k] * values[k][d])
//
// Rows of `queries`, `bias` and `epilogue` are [matrix][row], and those of `keys` and `values` are [matrix][capacity].
// Heads that share keys are rows of one matrix, `period` rows each. Only the first `length` keys are read.
// The softmax is online: a row keeps its peak score so far, and its sums are scaled down whenever that rises.

typedef struct { long length, matrices, rows, period, capacity, depth, width, blocks, parts; } Sizes;

#if HAS_BIAS
#define OPERANDS(X) queries_##X, keys_##X, values_##X, bias_##X, epilogue_##X
#else
#define OPERANDS(X) queries_##X, keys_##X, values_##X, epilogue_##X
#endif
// Below any score, yet finite, so that a row of masked keys makes no NaN.
#define NO_PEAK (-0x1.fffffep127f)

// CAUSAL is 1 if the first query lines up with the first key, and 2 if the last does with the last.
INLINE int keys_seen(const Sizes s, int row) {
    const int length = s.length, seen = row % (int)s.period + 1 + (CAUSAL == 2 ? length - (int)s.period : 0);
    return !CAUSAL || seen > length ? length : seen;
}

// The keys of each part, when they are shared out among `parts` tasks.
INLINE int span_of(const Sizes s) { return CEIL_DIV((int)s.length, (int)s.parts * LEAST_SPAN) * LEAST_SPAN; }

// exp(x) for x <= 0, within 2e-7. It keeps NaN, and is 0 below -87.
INLINE V(float) weight_of(V(float) x) {
    #pragma OPENCL FP_CONTRACT ON
    const V(float) rounded = x * 0x1.715476p0f + 0x1.8p23f, n = rounded - 0x1.8p23f;
    const V(float) r = x - n * 0x1.63p-1f + n * 0x1.bd0106p-13f;
    const V(float) tail = 0.5f + r * (0.16666518f + r * (0.041666206f + r * (0.0083688815f + r * 0.0013950461f)));
    return x < -87.0f ? SPLAT(float, 0) : (1 + r + r * r * tail) * AS(float, (AS(uint, rounded) + 127) << 23);
}

// The same fold of what the work-items of a TEAM have, in each. Only NVIDIA has teams: they are its warps.
#if TEAM > 1
INLINE float other(float x, int distance) {
    asm volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, -1;" : "+f"(x) : "r"(distance));
    return x;
}
#define OVER_TEAM(fold, x) \
    UNROLL for (int distance = 1; distance < TEAM; distance *= 2) x = fold(float, other(x, distance), x)
#else
#define OVER_TEAM(fold, x)
#endif

// A row that sees no key gives zeros.
INLINE V(float) share_of(V(float) total) { return total == 0 ? SPLAT(float, 0) : 1 / total; }

// For the kernels whose lanes lie along the depth, which a TEAM shares. `me` is a work-item's place in that.
#ifdef PARTS
#define EACH(v, vectors) UNROLL for (int v = 0; v < vectors; v++)
#define COLUMN(v) (((v) * TEAM + me) * LANES)
// Reads a vector of a row of `extent` columns, which has `vectors` for each work-item. They are all WHOLE, or the last
// may not be.
#define READ(f, line, v, vectors, extent, x)                                \
    if (WHOLE || v + 1 < vectors || COLUMN(v) + LANES <= (int)(extent))     \
        f(f##_ARGUMENTS, line, COLUMN(v), LANES, &x);                       \
    else if (COLUMN(v) < (int)(extent))                                     \
        f(f##_ARGUMENTS, line, COLUMN(v), (extent) - COLUMN(v), &x)

// Each of the PARTS is stored as row [matrix][row][part], followed by a vector of its peak and one of its total.
INLINE void hand_over(const Sizes s, index out, int me, const V(float) *sums, V(float) peak, V(float) total,
                      epilogue_PARAMETERS) {
    EACH(v, WIDTH_VECTORS) if (COLUMN(v) < s.width)
        epilogue(epilogue_ARGUMENTS, out, COLUMN(v), PARTS || WHOLE ? LANES : min(LANES, (int)s.width - COLUMN(v)),
                 PARTS ? sums[v] : sums[v] * share_of(total));
    UNROLL for (int i = 0; i < 2; i++) if (PARTS && me == 0)
        epilogue(epilogue_ARGUMENTS, out, (CEIL_DIV(s.width, LANES) + i) * LANES, LANES, i ? total : peak);
}
#endif
