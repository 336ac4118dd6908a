// Attention for up to four ROWS at a time, on NVIDIA's warps. See attention.cl.
//
// A warp takes eight keys at a time, and its threads share the depth. Their products are added up so that thread
// 8 * r + j is left with the score of row r and key j, and works out that one weight. The warps of a group share a part
// of the keys, and join their sums in local memory. With PARTS the epilogue only stores those; see join.cl.

#define WARPS (GROUP / 32)
#define EACH_ROW UNROLL for (int r = 0; r < ROWS; r++)
#define EACH_KEY UNROLL for (int j = 0; j < 8; j++)

INLINE float from_thread(float x, int thread) {
    asm volatile("shfl.sync.idx.b32 %0, %0, %1, 31, -1;" : "+f"(x) : "r"(thread));
    return x;
}

// Thread t gets the warp's sum of x[t]. In each round it keeps half of its values, and hands over the others.
INLINE float own_sum(float *x, int me) {
    UNROLL for (int n = 16; n > 0; n /= 2) UNROLL for (int i = 0; i < 16; i++) if (i < n) {
        const float low = x[i], high = x[i + n];
        x[i] = (me & n ? high : low) + other(me & n ? low : high, n);
    }
    return x[0];
}

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void attend(SLICE, const Sizes s, OPERANDS(PARAMETERS)) {
    #pragma OPENCL FP_CONTRACT ON
    local V(float) all_sums[WARPS][ROWS][WIDTH_VECTORS * 32];
    local float2 peaks_and_totals[WARPS][4];
    const uint layer = (uint)GROUP_ID / (uint)s.blocks, part = layer % (uint)s.parts;
    const index matrix = layer / (uint)s.parts;
    const int me = get_local_id(0) % 32, warp = get_local_id(0) / 32, top = (uint)GROUP_ID % (uint)s.blocks * ROWS;
    const int span = span_of(s), first = part * span, end = min(first + span, (int)s.length);
    if (part && first >= end) return;
    const int mine = min(top + me / 8, (int)s.rows - 1), seen = min(keys_seen(s, mine), end);
    V(float) q[ROWS][DEPTH_VECTORS], sums[ROWS][WIDTH_VECTORS];
    float peak = NO_PEAK, total = 0;
    EACH_ROW {
        EACH(v, DEPTH_VECTORS) {
            V(float) x = 0;
            READ(queries, matrix * s.rows + min(top + r, (int)s.rows - 1), v, DEPTH_VECTORS, s.depth, x);
            q[r][v] = WHOLE ? x : LANE_NUMBERS + COLUMN(v) < (int)s.depth ? x : SPLAT(float, 0);
        }
        EACH(v, WIDTH_VECTORS) sums[r][v] = 0;
    }
    ROLLED for (int k = first + 8 * warp; k < end; k += 8 * WARPS) {
        V(float) held[8][WIDTH_VECTORS], added = 0;
        float products[32];
        UNROLL for (int i = 0; i < 32; i++) products[i] = 0;
        EACH_KEY {
            const index line = matrix * s.capacity + min(k + j, end - 1);
            EACH(v, WIDTH_VECTORS) {
                held[j][v] = 0;
                READ(values, line, v, WIDTH_VECTORS, s.width, held[j][v]);
            }
            EACH(v, DEPTH_VECTORS) {
                V(float) x = 0;
                READ(keys, line, v, DEPTH_VECTORS, s.depth, x);
                EACH_ROW UNROLL for (int i = 0; i < LANES; i++)
                    products[8 * r + j] += LANE(float, q[r][v], i) * LANE(float, x, i);
            }
        }
        const int key = k + me % 8;
#if HAS_BIAS
        bias(bias_ARGUMENTS, matrix * s.rows + mine, min(key, end - 1), 1, &added);
#endif
        const float sum = own_sum(products, me), score = key < seen ? sum + added.s0 : -INFINITY;
        float higher = fmax(score, peak);
        UNROLL for (int distance = 1; distance < 8; distance *= 2) higher = fmax(other(higher, distance), higher);
        const float kept = weight_of(SPLAT(float, peak - higher)).s0;
        const float weight = weight_of(SPLAT(float, score - higher)).s0;
        peak = higher, total = total * kept + weight;
        EACH_ROW {
            const float share = from_thread(kept, 8 * r);
            EACH(v, WIDTH_VECTORS) sums[r][v] *= share;
            EACH_KEY {
                const float w = from_thread(weight, 8 * r + j);
                EACH(v, WIDTH_VECTORS) sums[r][v] += w * held[j][v];
            }
        }
    }
    UNROLL for (int distance = 1; distance < 8; distance *= 2) total += other(total, distance);
    if (me % 8 == 0) peaks_and_totals[warp][me / 8] = (float2)(peak, total);
    EACH_ROW EACH(v, WIDTH_VECTORS) all_sums[warp][r][32 * v + me] = sums[r][v];
    barrier(CLK_LOCAL_MEM_FENCE);

    // Each row has a warp, in which each thread works out the weight of one warp's sums.
    if (warp < ROWS && top + warp < s.rows) {
        const float2 own = peaks_and_totals[me % WARPS][warp];
        const index out = (matrix * s.rows + top + warp) * s.parts + part;
        peak = own.x;
        UNROLL for (int distance = 1; distance < WARPS; distance *= 2) peak = fmax(other(peak, distance), peak);
        const float weight = weight_of(SPLAT(float, own.x - peak)).s0;
        total = own.y * weight;
        UNROLL for (int distance = 1; distance < WARPS; distance *= 2) total += other(total, distance);
        EACH(v, WIDTH_VECTORS) sums[0][v] = 0;
        UNROLL for (int i = 0; i < WARPS; i++) {
            const float w = from_thread(weight, i);
            EACH(v, WIDTH_VECTORS) sums[0][v] += w * all_sums[i][warp][32 * v + me];
        }
        hand_over(s, out, me, sums[0], SPLAT(float, peak), SPLAT(float, total), epilogue_ARGUMENTS);
    }
}
