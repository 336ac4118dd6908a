// 8-bit rows times 4-bit weights in blocks, on x86's integer units. See cpu.cl.
//
//     sum over runs of scale[run][j] * (sum over the run's k of (a[i][k] - a_offset[i]) * (b[k][j] - offset[run][j]))
//
// A run is BLOCK values of k, and its sum is exact. The instructions multiply unsigned bytes by signed ones, so `b`
// counts from 0 and `a` from -128. What that leaves out comes in through the sums of each.
// The task's rows are copied a K_BLOCK at a time, each 8 values of k as 0, 2, 4, 6, 1, 3, 5, 7. Of the weights, SLAB
// columns by SLAB_K values of k at a time become panels, unless those are kept; see nibble_panels.cl. Scales and
// offsets that lie along the depth may be kept too, as floats [matrix][block][column] after a line like the panels'
// first.

#define A_PITCH (K_BLOCK + 64)
#define SLAB_K 512
// Few rows go along few rows of weights at a time, which are then read in long pieces. Runs are added one after
// another, so that kept panels give the same bits.
#define SWEEPS (!K_CONTIGUOUS && TILE_ROWS < 24)
#define SLAB (K_CONTIGUOUS ? PANELS * LANES : 128)
#define OFFSET(x) ((HAS_OFFSETS ? (x) : SPLAT(float, 0)) + (NIBBLES_SIGNED ? 8.0f : 0.0f))
#define PANEL_WORDS (SLAB_K / 8 + 1)
#define EACH_ROW UNROLL for (int r = 0; r < HEIGHT; r++) if (r < height)
#define EACH_PANEL UNROLL for (int c = 0; c < PANELS; c++)

#define PANELS (HELD_ROWS > 6 ? 2 : 1)
#define HEIGHT (HELD_ROWS / PANELS)

// `length` codes, or ones, and zeros up to a whole run; and the sum of each run.
INLINE void copy_row(global const uchar *from, int length, char *row, float *sums) {
    ROLLED for (int k = 0; k < length; k += BLOCK) {
        V(short) total = 0;
        UNROLL for (int i = k; i < k + BLOCK; i += LANES) {
            V(char) x = 1;
            if (from && i < length)
                x = AS(char, load_run_uchar(from, i, min(LANES, length - i)) ^ (uchar)(A_SIGNED ? 0 : 128));
            if (i + LANES > length) x = FILLED(char, x, max(length - i, 0), 0);
            *(V(char) *)(row + i) = x.s024613578ace9bdf;
            total += CONVERT(short, x);
        }
        const short8 eight = total.lo + total.hi;
        const short4 four = eight.lo + eight.hi;
        sums[k / BLOCK] = (four.x + four.y) + (four.z + four.w);
    }
}

// The panels' scales and offsets for one run. With A_CENTRED, also the sums of their steps.
typedef struct { V(float) scale[PANELS], offset[PANELS], steps[PANELS]; } Run;
typedef float Sums[K_BLOCK / BLOCK];

// The exact sums of one run, before any row's offset. `height` is a constant wherever this is inlined.
INLINE void multiply_run(const int height, const char *rows, const float *sums, const V(uint) *panel, long apart,
                         const Run *run, V(float) (*exact)[PANELS]) {
    #pragma OPENCL FP_CONTRACT ON
    V(int) whole[HEIGHT][PANELS];
    UNROLL for (int k = 0; k < BLOCK; k += DOTS_DEPTH) {
        Dots dots[HEIGHT][PANELS];
        EACH_ROW EACH_PANEL dots[r][c] = NO_DOTS;
        _Pragma("unroll 4") for (long i = k; i < k + DOTS_DEPTH; i += 8) {
            if (TILE_ROWS < 24) EACH_PANEL PREFETCH(panel + c * apart + i / 8 + 32);
            UNROLL for (int h = 0; h < 2; h++) {
                V(int) codes[PANELS];
                EACH_PANEL codes[c] = AS(int, panel[c * apart + i / 8] >> 4 * h & 0x0f0f0f0fu);
                EACH_ROW EACH_PANEL
                    dots[r][c] = add_dots(dots[r][c], *(const int *)(rows + r * A_PITCH + i + 4 * h), codes[c]);
            }
        }
        EACH_ROW EACH_PANEL whole[r][c] = k ? whole[r][c] + WHOLE(dots[r][c]) : WHOLE(dots[r][c]);
    }
    EACH_ROW EACH_PANEL
        exact[r][c] = CONVERT(float, whole[r][c]) - OFFSET(run->offset[c]) * sums[r * (K_BLOCK / BLOCK)];
}

INLINE void multiply(const int height, const char *rows, const float *sums, const float *centres, const V(uint) *panel,
                     long apart, const Run *runs, int length, bool adds, V(float) (*totals)[PANELS]) {
    #pragma OPENCL FP_CONTRACT ON
    V(float) parts[HEIGHT][PANELS], exact[HEIGHT][PANELS];
    EACH_ROW EACH_PANEL parts[r][c] = SWEEPS && adds ? totals[r][c] : SPLAT(float, 0);
    ROLLED for (long i = 0; i * BLOCK < length; i++) {
        multiply_run(height, rows + i * BLOCK, sums + i, panel + i * (BLOCK / 8), apart, runs + i, exact);
        if (A_CENTRED) EACH_ROW EACH_PANEL exact[r][c] += centres[r] * runs[i].steps[c];
        EACH_ROW EACH_PANEL parts[r][c] += exact[r][c] * runs[i].scale[c];
    }
    EACH_ROW EACH_PANEL totals[r][c] = adds && !SWEEPS ? totals[r][c] + parts[r][c] : parts[r][c];
}

// One parameter of each run, for the `width` columns from `column` on.
#define FIND(f, field)                                                                                          \
    ROLLED for (int c = 0; c < PANELS && c * LANES < width; c++) {                                              \
        const index at = column + c * LANES, count = min(LANES, width - c * LANES);                             \
        global const float *from = kept_##f + 16 + matrix * CEIL_DIV(s.depth, WEIGHTS_BLOCK) * s.columns + at;  \
        if (IS_KEPT(kept_##f))                                                                                  \
            ROLLED for (int i = 0; i * BLOCK < length; i++)                                                     \
                runs[i].field[c] = LOAD_REALS(from + QUOTIENT(top + i * BLOCK, WEIGHTS_BLOCK) * s.columns);     \
        else ROLLED for (int i = 0; i * BLOCK < length; i++) {                                                  \
            if (count == LANES) f(f##_ARGUMENTS, matrix * s.depth + top + i * BLOCK, at, LANES, runs[i].field + c); \
            else f(f##_ARGUMENTS, matrix * s.depth + top + i * BLOCK, at, count, runs[i].field + c);            \
        }                                                                                                       \
    }

kernel void float_matmul(SLICE, const Sizes s, const Codes codes, global const uchar *restrict a,
                         global const uchar *restrict b, global const uchar *restrict kept,
                         global const float *restrict kept_scales, global const float *restrict kept_offsets,
                         scales_PARAMETERS, offsets_PARAMETERS, centre_PARAMETERS, epilogue_PARAMETERS) {
    RETURN_IF_IDLE;
    const Task task = task_at(s, GROUP_ID);
    const long matrix = task.b / (K_CONTIGUOUS ? s.columns : s.depth);
    const int swept = SWEEPS && !IS_KEPT(kept) ? 64 : K_BLOCK;
    // The row after the last is ones.
    char left[(TILE_ROWS + 1) * A_PITCH] __attribute__((aligned(64)));
    Sums sums[TILE_ROWS + 1];
    float centres[TILE_ROWS];
    V(uint) slab[SLAB / LANES * PANEL_WORDS];
    V(float) totals[TILE_COLUMNS / LANES / PANELS][TILE_ROWS][PANELS];
    Run runs[SLAB_K / BLOCK];
    ROLLED for (int i = 0; i < SLAB_K / BLOCK; i++) EACH_PANEL runs[i].scale[c] = runs[i].offset[c] = 0;
    ROLLED for (int i = 0; A_CENTRED && i < task.rows; i++) {
        V(float) x;
        centre(centre_ARGUMENTS, task.row % (s.matrices * s.rows) + i, 0, 1, &x);
        centres[i] = x.s0;
    }
    ROLLED for (index first = task.first; first < task.end; first += K_BLOCK) {
        const int count = min((index)K_BLOCK, task.end - first);
        ROLLED for (int i = 0; i < task.rows + A_CENTRED; i++)
            copy_row(i < task.rows ? a + task.a + i * s.row_stride + first : 0, count, left + i * A_PITCH, sums[i]);
        ROLLED for (int start = 0; start < count; start += swept)
        ROLLED for (int j = 0; j < task.columns; j += PANELS * LANES)
        ROLLED for (int k = start; k < min(start + swept, count); k += SLAB_K) {
            const int length = min(min(SLAB_K, swept), count - k), width = task.columns - j;
            const index column = task.column + j, top = first + k;
            const long corner = codes.start + matrix * codes.step
                              + (K_CONTIGUOUS ? column * codes.pitch + top : top * codes.pitch + column);
            const V(uint) *panel = slab + j % SLAB / LANES * PANEL_WORDS;
            long apart = PANEL_WORDS;
            if (IS_KEPT(kept)) panel = kept_panel(codes, kept, matrix, column) + top / 8, apart = KEPT_PITCH;
            else if (j % SLAB == 0) pack_slab(b, corner, codes.pitch, length, min(SLAB, width), slab, apart);
            FIND(scales, scale)
            if (HAS_OFFSETS) FIND(offsets, offset)
            ROLLED for (int i = 0; A_CENTRED && i * BLOCK < length; i++)
                multiply_run(1, left + task.rows * A_PITCH + k + i * BLOCK, sums[task.rows] + k / BLOCK + i,
                             panel + i * (BLOCK / 8), apart, runs + i, &runs[i].steps);
            ROLLED for (int i = 0, height; i < task.rows; i += height) {
#define MULTIPLY(height)                                                                                      \
    multiply(height, left + i * A_PITCH + k, sums[i] + k / BLOCK, centres + i, panel, apart, runs, length, \
             top > task.first, totals[j / LANES / PANELS] + i)
                height = task.rows - i >= HEIGHT ? HEIGHT : task.rows - i >= HEIGHT / 2 ? HEIGHT / 2 : 1;
                if (height == HEIGHT) MULTIPLY(HEIGHT);
                else if (height == HEIGHT / 2) MULTIPLY(HEIGHT / 2);
                else MULTIPLY(1);
            }
        }
    }
    ROLLED for (int i = 0; i < task.rows; i++) {
#define FINISH(count) \
    epilogue(epilogue_ARGUMENTS, task.row + i, task.column + j, count, \
             totals[j / LANES / PANELS][i][j / LANES % PANELS])
        uint j = 0;
        ROLLED for (; j + LANES <= task.columns; j += LANES) FINISH(LANES);
        if (j < task.columns) FINISH(task.columns - j);
    }
}
