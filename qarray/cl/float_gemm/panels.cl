// Many rows. See cpu.cl.
//
// For each K_BLOCK, the task's rows are copied into `left`, and a SLAB of columns at a time is dequantized
// into panels [k][PANELS vectors]. A microkernel then keeps HELD_ROWS x PANELS vectors of sums in registers.
// Rows that lie well are read IN_PLACE instead. With ONE_PANEL a single vector holds all the columns.
// Each K block is summed by itself, which keeps the rounding error of a long sum small.
//
// With WORD_PAIRS, a block of each row and column is then rounded to int16, in the unit that gives it a length of about
// 2**15, and VNNI multiplies twice as many at once. No sum can overflow, and the error is about 1.3e-5 of the product
// of the lengths. Should the task's results turn out small beside that, or near the ends of float32's range, it is done
// again in floats.

#if !defined(HELD_ROWS) && defined(__AVX512F__)
#define HELD_ROWS 12
#elif !defined(HELD_ROWS)
#define HELD_ROWS 6
#endif
#define PANELS (ONE_PANEL ? 1 : HELD_ROWS / 6)
#define THIRD (HELD_ROWS / 3)
#define WIDTH (PANELS * LANES)
#define K_BLOCK 256
// The extra vector keeps the rows out of each other's cache sets.
#define A_PITCH (K_BLOCK + LANES)
// Rows of weights are read in whole cache lines.
#define SLAB (K_CONTIGUOUS ? WIDTH : 128)

typedef V(REAL) Panel[K_BLOCK + 1][PANELS];

INLINE void copy_rows(const Sizes s, global const REAL *restrict a, int rows, int length, REAL *left) {
    if (s.depth_stride == 1) {
        ROLLED for (int i = 0; i < rows; i++) {
            global const REAL *from = a + i * s.row_stride;
            int k = 0;
            ROLLED for (; k + LANES <= length; k += LANES) {
                PREFETCH(from + k + 4 * s.row_stride);
                *(V(REAL) *)(left + i * A_PITCH + k) = LOAD_REALS(from + k);
            }
            ROLLED for (; k < length; k++) left[i * A_PITCH + k] = from[k];
        }
    } else {
        // Rows that lie side by side go through the registers in squares, and the rest one at a time.
        const int squared = s.row_stride == 1 ? rows / 8 * 8 : 0;
        ROLLED for (int k = 0; k + 8 <= length; k += 8) ROLLED for (int i = 0; i < squared; i += 8) {
            EIGHT x[8];
            UNROLL for (int j = 0; j < 8; j++) {
                global const REAL *from = a + i + (k + j) * s.depth_stride;
                PREFETCH(from + 8 * s.depth_stride);
                x[j] = (EIGHT)(from[0], from[1], from[2], from[3], from[4], from[5], from[6], from[7]);
            }
            transpose(x);
            UNROLL for (int j = 0; j < 8; j++) *(EIGHT *)(left + (i + j) * A_PITCH + k) = x[j];
        }
        ROLLED for (int k = 0; k < length; k++)
            _Pragma("unroll 4") for (int i = k < length / 8 * 8 ? squared : 0; i < rows; i++)
                left[i * A_PITCH + k] = a[i * s.row_stride + k * s.depth_stride];
    }
    ROLLED for (int i = rows; i % THIRD; i++)
        ROLLED for (int k = 0; k < length; k += LANES) *(V(REAL) *)(left + i * A_PITCH + k) = 0;
}

// `width` columns from `column` on. The rest of a last panel repeats some of them.
INLINE void dequantize(weights_PARAMETERS, const Task task, index first, int length, index column, int width,
                       Panel *slab) {
#if K_CONTIGUOUS
    ROLLED for (int j = 0; j < WIDTH; j += 8) {
        V(REAL) lines[8][K_BLOCK / LANES];
        ROLLED for (int i = 0; i < 8; i++) {
            const index line = task.b + column + min(j + i, width - 1);
            int v = 0;
            ROLLED for (; v < length / LANES; v++) {
                weights_ahead(weights_ARGUMENTS, line + WIDTH, first + v * LANES);
                weights(weights_ARGUMENTS, line, first + v * LANES, LANES, &lines[i][v]);
            }
            if (length % LANES) weights(weights_ARGUMENTS, line, first + v * LANES, length % LANES, &lines[i][v]);
        }
        ROLLED for (int k = 0; k < length; k += 8) {
            EIGHT x[8];
            UNROLL for (int i = 0; i < 8; i++) x[i] = ((EIGHT *)lines[i])[k / 8];
            transpose(x);
            UNROLL for (int i = 0; i < 8; i++) ((EIGHT *)slab[0][k + i])[j / 8] = x[i];
        }
    }
#else
    ROLLED for (int k = 0; k < length; k++) {
        const index line = task.b + first + k;
        uint v = 0;
        ROLLED for (; v < width / LANES; v++) {
            weights_ahead(weights_ARGUMENTS, line + 16, column + v * LANES);
            weights(weights_ARGUMENTS, line, column + v * LANES, LANES, &slab[v / PANELS][k][v % PANELS]);
        }
        if (width % LANES) {
            weights(weights_ARGUMENTS, line, column + v * LANES, width % LANES, &slab[v / PANELS][k][v % PANELS]);
            v++;
        }
        if (v % PANELS) slab[v / PANELS][k][PANELS - 1] = 0;
    }
#endif
}

#if IN_PLACE
typedef struct { global const REAL *first; long pitch; int last; } Rows;  // those past the last repeat it
#else
typedef const REAL *Rows;
#endif

// `height` is a constant wherever this is inlined.
INLINE void multiply(const int height, const Rows left, const Panel panel, long length, bool adds,
                     V(REAL) (*totals)[PANELS]) {
    #pragma OPENCL FP_CONTRACT ON
    V(REAL) sums[HELD_ROWS][PANELS];
#define EACH_ROW UNROLL for (int r = 0; r < HELD_ROWS; r++) if (r < height)
#define EACH_SUM EACH_ROW UNROLL for (int p = 0; p < PANELS; p++)
    EACH_SUM sums[r][p] = 0;
#if IN_PLACE
    global const REAL *rows[HELD_ROWS];
    EACH_ROW rows[r] = left.first + min(r, left.last) * left.pitch;
    long k = 0;
    ROLLED for (; k + 16 <= length; k += 16) {
        EACH_ROW PREFETCH(rows[r] + k + HELD_ROWS * left.pitch);
        _Pragma("unroll 8") for (long i = k; i < k + 16; i++) EACH_SUM sums[r][p] += rows[r][i] * panel[i][p];
    }
    ROLLED for (; k < length; k++) EACH_SUM sums[r][p] += rows[r][k] * panel[k][p];
#else
    _Pragma("unroll 4") for (long k = 0; k < length; k++) EACH_SUM sums[r][p] += left[r * A_PITCH + k] * panel[k][p];
#endif
    if (adds) EACH_SUM sums[r][p] += totals[r][p];
    EACH_SUM totals[r][p] = sums[r][p];
}

#if WORD_PAIRS
#define EACH_PANEL UNROLL for (int p = 0; p < PANELS; p++)

// The square of a length, which is never so small that squares were lost.
#define LEAST_SQUARE 0x1p-120f

INLINE V(float) unit_of(V(float) square) { return SQRT_float(square) * (1.0f / 32700); }

// In the low half of each lane.
INLINE V(int) rounded(V(float) x, V(float) factor) {
    #pragma OPENCL FP_CONTRACT ON
    return AS(int, x * factor + 0x1.8p23f);
}

INLINE float greatest(V(float) x) {
    UNROLL for (int n = 1; n < LANES; n *= 2) x = MAXIMUM(float, (V(float))(x.even, x.even), (V(float))(x.odd, x.odd));
    return x.s0;
}

// Both round in place, and give the greatest square of a length. A row's zeros go on to a whole vector.
INLINE float round_rows(float *left, int rows, int length, float *units) {
    #pragma OPENCL FP_CONTRACT ON
    V(float) most = 0;
    ROLLED for (int i = 0; i < CEIL_DIV(rows, THIRD) * THIRD; i++) {
        V(float) *row = (V(float) *)(left + i * A_PITCH), square = LEAST_SQUARE;
        if (length % LANES) row[length / LANES] = first_lanes(row[length / LANES], length % LANES);
        _Pragma("unroll 4") for (int v = 0; v * LANES < length; v++) square += row[v] * row[v];
        UNROLL for (int n = 1; n < LANES; n *= 2)
            square = (V(float))(square.even, square.even) + (V(float))(square.odd, square.odd);
        const V(float) unit = unit_of(square), factor = 1 / unit.s0;
        _Pragma("unroll 4") for (int v = 0; v * LANES < length; v++)
            ((V(short) *)row)[v] = CONVERT(short, rounded(row[v], factor));
        units[i] = unit.s0, most = MAXIMUM(float, square, most);
    }
    return most.s0;
}

INLINE float round_columns(Panel panel, int length, V(float) *units) {
    #pragma OPENCL FP_CONTRACT ON
    V(float) squares[2][PANELS], factors[PANELS], most = 0;
    EACH_PANEL squares[0][p] = squares[1][p] = LEAST_SQUARE, panel[length][p] = 0;
    ROLLED for (int k = 0; k < length; k += 2)
        UNROLL for (int h = 0; h < 2; h++) EACH_PANEL squares[h][p] += panel[k + h][p] * panel[k + h][p];
    EACH_PANEL {
        const V(float) square = squares[0][p] + squares[1][p];
        units[p] = unit_of(square), factors[p] = 1 / units[p], most = MAXIMUM(float, square, most);
    }
    ROLLED for (int k = 0; k < length; k += 2) EACH_PANEL
        panel[k / 2][p] =
            AS(float, (rounded(panel[k][p], factors[p]) & 0xffff) | rounded(panel[k + 1][p], factors[p]) << 16);
    return greatest(most);
}

INLINE void multiply_pairs(const int height, const REAL *left, const Panel panel, long length, bool adds,
                           V(REAL) (*totals)[PANELS], const float *row_units, const V(float) *column_units) {
    #pragma OPENCL FP_CONTRACT ON
    V(int) sums[HELD_ROWS][PANELS];
    EACH_SUM sums[r][p] = 0;
    _Pragma("unroll 4") for (long k = 0; k < (length + 1) / 2; k++)
        EACH_SUM sums[r][p] = add_dots(sums[r][p], as_int(left[r * A_PITCH + k]), AS(int, panel[k][p]));
    EACH_SUM {
        const V(float) before = adds ? totals[r][p] : SPLAT(float, 0);
        totals[r][p] = CONVERT(float, sums[r][p]) * (column_units[p] * row_units[r]) + before;
    }
}
#define MULTIPLY(height) multiply_pairs(height, rows, slab[at], length, adds, total, row_units + i, column_units)
#else
#define MULTIPLY(height) multiply(height, rows, slab[at], length, adds, total)
#endif

#define EACH_OUTPUT                                                \
    ROLLED for (int r = i; r < min(i + height, task.rows); r++) \
        UNROLL for (int c = j; c < j + WIDTH; c += LANES) if (c < task.columns)

kernel void float_matmul(SLICE, const Sizes s, global const REAL *restrict a, weights_PARAMETERS, epilogue_PARAMETERS) {
    RETURN_IF_IDLE;
    const Task task = task_at(s, GROUP_ID);
    V(REAL) left[TILE_ROWS * A_PITCH / LANES], totals[TILE_COLUMNS / WIDTH][TILE_ROWS][PANELS];
    Panel slab[SLAB / WIDTH];
    ROLLED for (bool rounds = WORD_PAIRS;; rounds = false) {
#if WORD_PAIRS
        float row_units[TILE_ROWS], squares = 0;
        V(float) column_units[PANELS];
#endif
        ROLLED for (index first = task.first; first < task.end; first += K_BLOCK) {
            const int length = min((index)K_BLOCK, task.end - first);
            const bool adds = first > task.first, is_last = first + length == task.end;
            if (!IN_PLACE) copy_rows(s, a + task.a + first * s.depth_stride, task.rows, length, (REAL *)left);
#if WORD_PAIRS
            float row_square = rounds ? round_rows((float *)left, task.rows, length, row_units) : 0, column_square = 0;
#endif
            ROLLED for (int j = 0; j < task.columns; j += WIDTH) {
                if (j % SLAB == 0)
                    dequantize(weights_ARGUMENTS, task, first, length, task.column + j, min(SLAB, task.columns - j),
                               slab);
                const int at = j % SLAB / WIDTH;
#if WORD_PAIRS
                const float square = rounds ? round_columns(slab[at], length, column_units) : 0;
                column_square = MAXIMUM(float, square, column_square);
#endif
                ROLLED for (int i = 0, height; i < task.rows; i += height) {
                    // A lone third keeps too few sums in flight, so four thirds go as two and two.
                    const int thirds = CEIL_DIV(task.rows - i, THIRD);
                    height = THIRD * (WORD_PAIRS && !rounds ? 1 : thirds == 4 ? 2 : min(thirds, 3));
#if IN_PLACE
                    const Rows rows = {a + task.a + i * s.row_stride + first, s.row_stride, task.rows - 1 - i};
#else
                    const Rows rows = (const REAL *)left + i * A_PITCH;
#endif
                    V(REAL) (*total)[PANELS] = totals[j / WIDTH] + i;
                    if (is_last) EACH_OUTPUT epilogue_ahead(epilogue_ARGUMENTS, task.row + r, task.column + c);
                    if (WORD_PAIRS && !rounds) multiply(THIRD, rows, slab[at], length, adds, total);
                    else if (height == HELD_ROWS) MULTIPLY(HELD_ROWS);
                    else if (height > THIRD) MULTIPLY(2 * THIRD);
                    else MULTIPLY(THIRD);
                }
            }
#if WORD_PAIRS
            squares += row_square * column_square;
#endif
        }
        if (!rounds) break;
#if WORD_PAIRS
        // The errors' standard deviation is then at most 2e-4 of the largest result.
        V(float) peak = 0;
        ROLLED for (int j = 0; j < task.columns; j += WIDTH) ROLLED for (int i = 0; i < task.rows; i++)
            EACH_PANEL peak = AT_LEAST(float, ABS_float(totals[j / WIDTH][i][p]), peak);
        if (256 * greatest(peak * peak) >= squares && squares > 0x1p-100f && squares < INFINITY) break;
#endif
    }
    ROLLED for (int i = 0; i < task.rows; i++) {
#define FINISH(count) \
    epilogue(epilogue_ARGUMENTS, task.row + i, task.column + j, count, totals[j / WIDTH][i][j / LANES % PANELS])
        uint j = 0;
        ROLLED for (; j + LANES <= task.columns; j += LANES) FINISH(LANES);
        if (j < task.columns) FINISH(task.columns - j);
    }
}
