// Attention for up to ROWS rows at a time, with lanes along the depth. See attention.cl.
//
// With PARTS the keys are shared among work-items, and the epilogue only stores each part's sums; see join.cl.

#define EACH_ROW UNROLL for (int r = 0; r < ROWS; r++)
#define EACH_KEY _Pragma("unroll 2")

// Lane j has the sum of x[j].
INLINE V(float) sums_of(V(float) *x) {
    UNROLL for (int n = LANES / 2; n > 0; n /= 2)
        UNROLL for (int j = 0; j < LANES / 2; j++)
            if (j < n)
                x[j] = (V(float))(x[2 * j].even, x[2 * j + 1].even) + (V(float))(x[2 * j].odd, x[2 * j + 1].odd);
    return x[0];
}

// The same fold of all the lanes, in each.
#define OVER_LANES(fold, x) \
    UNROLL for (int n = 1; n < LANES; n *= 2) x = fold(float, (V(float))(x.even, x.even), (V(float))(x.odd, x.odd))

kernel void attend(SLICE, const Sizes s, OPERANDS(PARAMETERS)) {
    #pragma OPENCL FP_CONTRACT ON
    RETURN_IF_IDLE;
    const index task = GLOBAL_ID, layer = QUOTIENT(task, s.blocks), matrix = QUOTIENT(layer, s.parts);
    const int me = 0, top = REMAINDER(task, s.blocks) * ROWS, part = REMAINDER(layer, s.parts);
    const int first = part * span_of(s);
    if (matrix >= s.matrices || (part && first >= s.length)) return;
    V(float) q[ROWS][DEPTH_VECTORS], sums[ROWS][WIDTH_VECTORS], peak[ROWS], total[ROWS];
    index row[ROWS];
    int seen[ROWS], end = 0;
    EACH_ROW {
        const int within = min(top + r, (int)s.rows - 1);
        row[r] = matrix * s.rows + within, seen[r] = min(keys_seen(s, within), first + span_of(s));
        end = max(end, seen[r]), peak[r] = NO_PEAK, total[r] = 0;
        EACH(v, DEPTH_VECTORS) {
            V(float) x = 0;
            READ(queries, row[r], v, DEPTH_VECTORS, s.depth, x);
            q[r][v] = LANE_NUMBERS + COLUMN(v) < (int)s.depth ? x : SPLAT(float, 0);
        }
        EACH(v, WIDTH_VECTORS) sums[r][v] = 0;
    }
    ROLLED for (int k = first; k < end; k += LANES) {
        const index line = matrix * s.capacity + k;
        const int count = min(LANES, end - k);
        V(float) products[ROWS][LANES], weights[ROWS];
        EACH_KEY for (int j = 0; j < LANES; j++) {
            V(float) dots[ROWS];
            EACH(v, DEPTH_VECTORS) {
                V(float) x = 0;
                READ(keys, line + min(j, count - 1), v, DEPTH_VECTORS, s.depth, x);
                EACH_ROW dots[r] = v ? dots[r] + q[r][v] * x : q[r][v] * x;
            }
            EACH_ROW products[r][j] = dots[r];
        }
        EACH_ROW {
            V(float) scores = sums_of(products[r]), added = 0;
#if HAS_BIAS
            bias(bias_ARGUMENTS, row[r], k, count, &added);
#endif
            scores = LANE_NUMBERS + k < seen[r] ? scores + added : SPLAT(float, -INFINITY);
            V(float) higher = AT_LEAST(float, scores, peak[r]);
            OVER_LANES(AT_LEAST, higher);
            const V(float) kept = weight_of(peak[r] - higher);
            weights[r] = weight_of(scores - higher), peak[r] = higher, total[r] = total[r] * kept + weights[r];
            EACH(v, WIDTH_VECTORS) sums[r][v] *= kept;
        }
        EACH_KEY for (int j = 0; j < LANES; j++) EACH(v, WIDTH_VECTORS) {
            V(float) x = 0;
            READ(values, line + min(j, count - 1), v, WIDTH_VECTORS, s.width, x);
            EACH_ROW sums[r][v] += LANE(float, weights[r], j) * x;
        }
    }
    EACH_ROW if (top + r < s.rows) {
        OVER_LANES(PLUS, total[r]);
        hand_over(s, row[r] * s.parts + part, me, sums[r], peak[r], total[r], epilogue_ARGUMENTS);
    }
}
