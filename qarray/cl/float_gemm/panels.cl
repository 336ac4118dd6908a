// Many rows. See cpu.cl.
//
// For each K_BLOCK, the task's rows are copied into `left`, and a SLAB of columns at a time is dequantized
// into panels [k][PANELS vectors]. A microkernel then keeps ROWS x PANELS vectors of sums in registers.
// Each K block is summed by itself, which keeps the rounding error of a long sum small.

#ifdef __AVX512F__
#define ROWS 12
#define PANELS 2
#else
#define ROWS 6
#define PANELS 1
#endif
#define THIRD (ROWS / 3)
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
        ROLLED for (int k = 0; k < length; k++)
            _Pragma("unroll 4") for (int i = 0; i < rows; i++)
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

// `height` is a constant wherever this is inlined.
INLINE void multiply(const int height, const REAL *left, const Panel panel, long length, bool adds,
                     V(REAL) (*totals)[PANELS]) {
    #pragma OPENCL FP_CONTRACT ON
    V(REAL) sums[ROWS][PANELS];
#define EACH_SUM UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int p = 0; p < PANELS; p++) if (r < height)
    EACH_SUM sums[r][p] = 0;
    _Pragma("unroll 4") for (long k = 0; k < length; k++) EACH_SUM sums[r][p] += left[r * A_PITCH + k] * panel[k][p];
    if (adds) EACH_SUM sums[r][p] += totals[r][p];
    EACH_SUM totals[r][p] = sums[r][p];
}

kernel void float_matmul(SLICE, const Sizes s, global const REAL *restrict a, weights_PARAMETERS, epilogue_PARAMETERS) {
    RETURN_IF_IDLE;
    const Task task = task_at(s, GROUP_ID);
    V(REAL) left[TILE_ROWS * A_PITCH / LANES], totals[TILE_COLUMNS / WIDTH][TILE_ROWS][PANELS];
    Panel slab[SLAB / WIDTH];
    ROLLED for (index first = task.first; first < task.end; first += K_BLOCK) {
        const int length = min((index)K_BLOCK, task.end - first);
        const bool adds = first > task.first;
        copy_rows(s, a + task.a + first * s.depth_stride, task.rows, length, (REAL *)left);
        ROLLED for (int j = 0; j < task.columns; j += WIDTH) {
            if (j % SLAB == 0)
                dequantize(weights_ARGUMENTS, task, first, length, task.column + j, min(SLAB, task.columns - j), slab);
            const int at = j % SLAB / WIDTH;
            ROLLED for (int i = 0, height; i < task.rows; i += height) {
                // A lone third keeps too few sums in flight, so four thirds go as two and two.
                const int thirds = CEIL_DIV(task.rows - i, THIRD);
                height = THIRD * (thirds == 4 ? 2 : min(thirds, 3));
                const REAL *rows = (const REAL *)left + i * A_PITCH;
                V(REAL) (*total)[PANELS] = totals[j / WIDTH] + i;
                if (height == ROWS) multiply(ROWS, rows, slab[at], length, adds, total);
                else if (height > THIRD) multiply(2 * THIRD, rows, slab[at], length, adds, total);
                else multiply(THIRD, rows, slab[at], length, adds, total);
            }
        }
    }
    ROLLED for (int i = 0; i < task.rows; i++) {
#define FINISH(count) \
    epilogue(epilogue_ARGUMENTS, task.row + i, task.column + j, count, totals[j / WIDTH][i][j / LANES % PANELS])
        uint j = 0;
        ROLLED for (; j + LANES <= task.columns; j += LANES) FINISH(LANES);
        if (j < task.columns) FINISH(task.columns - j);
    }
}
