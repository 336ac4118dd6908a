// Attention on a CPU for BLOCK rows at a time, with lanes along the rows. See attention.cl.
//
// Queries, scores and sums are held transposed, so the softmax needs nothing across lanes. Keys and values are decoded
// a TILE at a time, and both products are the same step: a few of their elements times vectors of rows.

#define TILE 64
#define SIDE (BLOCK / LANES)
#define STEP (4 * SIDE)
#define PITCH ((DEPTH_VECTORS > WIDTH_VECTORS ? DEPTH_VECTORS : WIDTH_VECTORS) * LANES)
#define EACH_SIDE UNROLL for (int c = 0; c < SIDE; c++)
#define EACH_SUM UNROLL for (int i = 0; i < STEP; i++) EACH_SIDE
#define READ(f, line, first, extent, to)                                                           \
    ROLLED for (int column = 0; column < (extent); column += LANES) {                              \
        V(float) *x = (V(float) *)(to + column);                                                   \
        if (column + LANES <= (extent)) f(f##_ARGUMENTS, line, first + column, LANES, x);          \
        else f(f##_ARGUMENTS, line, first + column, (extent) - column, x);                         \
    }
#define ALIGNED __attribute__((aligned(64)))

DEFINE_TRANSPOSE(transpose, float8)

INLINE void turn(const float *from, int from_pitch, int rows, int columns, float *to, int to_pitch) {
    ROLLED for (int i = 0; i < rows; i += 8) ROLLED for (int j = 0; j < columns; j += 8) {
        float8 x[8];
        UNROLL for (int n = 0; n < 8; n++) x[n] = *(const float8 *)(from + (i + n) * from_pitch + j);
        transpose(x);
        UNROLL for (int n = 0; n < 8; n++) *(float8 *)(to + (j + n) * to_pitch + i) = x[n];
    }
}

// sums[i] = sum over n of x[i * apart + n * along] * rows[n]
INLINE void multiply(const float *x, const int apart, const int along, const V(float) (*rows)[SIDE], long count,
                     V(float) (*sums)[SIDE]) {
    #pragma OPENCL FP_CONTRACT ON
    EACH_SUM sums[i][c] = 0;
    _Pragma("unroll 2") for (long n = 0; n < count; n++) EACH_SUM sums[i][c] += x[i * apart + n * along] * rows[n][c];
}

kernel void attend(SLICE, const Sizes s, OPERANDS(PARAMETERS)) {
    #pragma OPENCL FP_CONTRACT ON
    RETURN_IF_IDLE;
    const index matrix = GROUP_ID / s.blocks, top = GROUP_ID % s.blocks * BLOCK, row = matrix * s.rows + top;
    const int rows = min((long)BLOCK, s.rows - top), depth = s.depth, width = s.width;
    float tile[TILE * PITCH] ALIGNED, added[BLOCK * TILE] ALIGNED;
    V(float) q[DEPTH_VECTORS * LANES][SIDE], sums[WIDTH_VECTORS * LANES][SIDE], scores[TILE][SIDE];
    V(float) peak[SIDE], total[SIDE], kept[SIDE], part[STEP][SIDE];
    V(int) seen[SIDE];
    int end = 0;
    ROLLED for (int r = 0; r < BLOCK; r++) {
        end = max(end, LANE(int, seen, r) = keys_seen(s, top + min(r, rows - 1)));
        READ(queries, row + min(r, rows - 1), 0, depth, tile + r * PITCH)
    }
    turn(tile, PITCH, BLOCK, depth, (float *)q, BLOCK);
    EACH_SIDE peak[c] = NO_PEAK, total[c] = 0;
    ROLLED for (int d = 0; d < WIDTH_VECTORS * LANES; d++) EACH_SIDE sums[d][c] = 0;

    ROLLED for (int k = 0; k < end; k += TILE) {
        const index line = matrix * s.capacity + k;
        const int count = min(TILE, end - k);
        ROLLED for (int j = 0; j < CEIL_DIV(count, STEP) * STEP; j++)
            READ(keys, line + min(j, count - 1), 0, depth, tile + j * PITCH)
#if HAS_BIAS
        ROLLED for (int r = 0; r < BLOCK; r++) READ(bias, row + min(r, rows - 1), k, count, added + r * TILE)
        turn(added, TILE, BLOCK, count, (float *)scores, BLOCK);
#endif
        V(float) higher[SIDE], more[SIDE];
        EACH_SIDE higher[c] = peak[c], more[c] = 0;
        ROLLED for (int j = 0; j < count; j += STEP) {
            multiply(tile + j * PITCH, PITCH, 1, q, depth, part);
            EACH_SUM {
                const V(float) score = HAS_BIAS ? part[i][c] + scores[j + i][c] : part[i][c];
                scores[j + i][c] = k + j + i < seen[c] ? score : SPLAT(float, -INFINITY);
                higher[c] = AT_LEAST(float, scores[j + i][c], higher[c]);
            }
        }
        ROLLED for (int j = 0; j < count; j++) {
            EACH_SIDE more[c] += scores[j][c] = weight_of(scores[j][c] - higher[c]);
            READ(values, line + j, 0, width, tile + j * PITCH)
        }
        EACH_SIDE kept[c] = weight_of(peak[c] - higher[c]), peak[c] = higher[c];
        EACH_SIDE total[c] = total[c] * kept[c] + more[c];
        ROLLED for (int d = 0; d < width; d += STEP) {
            multiply(tile + d, 1, PITCH, scores, count, part);
            EACH_SUM sums[d + i][c] = sums[d + i][c] * kept[c] + part[i][c];
        }
    }

    EACH_SIDE total[c] = share_of(total[c]);
    turn((float *)sums, BLOCK, WIDTH_VECTORS * LANES, BLOCK, tile, PITCH);
    ROLLED for (int r = 0; r < rows; r++) ROLLED for (int d = 0; d < width; d += LANES)
        epilogue(epilogue_ARGUMENTS, row + r, d, min(LANES, width - d),
                 *(V(float) *)(tile + r * PITCH + d) * LANE(float, total, r));
}
