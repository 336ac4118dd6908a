// 8-bit rows times 4-bit weights in blocks, on x86's integer units. See cpu.cl.
//
//     sum over runs of scale[run][j] * (sum over the run's k of (a[i][k] - a_offset[i]) * (b[k][j] - offset[run][j]))
//
// A run is BLOCK values of k, and its sum is exact. The instructions multiply unsigned bytes by signed ones, so `b`
// counts from 0 and `a` from -128. What that leaves out comes in through the sums of each.
// The task's rows are copied a K_BLOCK at a time. Of the weights, SLAB columns by SLAB_K values of k at a time become
// panels [k / 4][LANES columns][4 bytes]. To keep that quick, a panel's order is not the natural one: with
// K_CONTIGUOUS, each 8 values of k go as 0, 2, 4, 6, 1, 3, 5, 7; otherwise two panels have the even and odd columns.

typedef struct { long start, step, pitch; } Codes;

#define A_PITCH (K_BLOCK + 64)
#define PANEL_WORDS (SLAB_K / 4 + 1)
#define FETCH(at) __builtin_prefetch((const char *)(size_t)(b + ((at) >> 1)), 0, 2 + K_CONTIGUOUS)
#define EACH_ROW UNROLL for (int r = 0; r < height; r++)
typedef uchar16 __attribute__((aligned(1))) Sixteen;

#ifdef HAS_VNNI
typedef int16 Dots;
#define DOTS_DEPTH BLOCK
#define NO_DOTS (Dots)0
#define WHOLE(dots) (dots)
#else
// Eight times two products of a nibble and a byte stay within 16 bits.
typedef struct { short16 left, right; } Dots;
typedef char bytes __attribute__((vector_size(32)));
typedef short shorts __attribute__((vector_size(32)));
#define ROWS 4
#define DOTS_DEPTH 32
#define NO_DOTS (Dots){(short16)0, (short16)0}
#define PAIRS(b, a) as_short16(__builtin_ia32_pmaddubsw256((bytes)(b), (bytes)(int8)(a)))
#define ADD_PAIRS(x) as_int8(__builtin_ia32_pmaddwd256((shorts)(x), (shorts)(short16)1))
#define WHOLE(dots) (int16)(ADD_PAIRS((dots).left), ADD_PAIRS((dots).right))

INLINE Dots add_dots(Dots sums, int word, int16 columns) {
    sums.left += PAIRS(columns.lo, word), sums.right += PAIRS(columns.hi, word);
    __asm__("" : "+x"(sums.left), "+x"(sums.right));  // in any other order, the registers run out
    return sums;
}
#endif

// 32 codes from `at` on, of which `count` must be there to read. Only with ODD may they start inside a byte.
INLINE uchar16 nibbles_at(global const uchar *b, long at, long count) {
    global const uchar *p = b + (at >> 1);
    uchar16 x = 0;
    if (count < 32 && (count <= 0 || !IS_WITHIN_PAGE(p, 17))) {
        ROLLED for (int i = 0; i < count; i++)
            LANE(uchar, x, i / 2) |= (b[(at + i) >> 1] >> 4 * ((at + i) & 1) & 15) << 4 * (i & 1);
        return x;
    }
    const ulong odd = ODD ? at & 1 : 0;
    const ulong2 early = as_ulong2(*(global const Sixteen *)p), late = as_ulong2(*(global const Sixteen *)(p + odd));
    return as_uchar16(early >> 4 * odd | late << 4 * odd);
}

#define LOW(x) (((x) ^ (NIBBLES_SIGNED ? 0x88888888u : 0)) & 0x0f0f0f0fu)
#define HIGH(x) LOW((x) >> 4)

#if K_CONTIGUOUS
DEFINE_TRANSPOSE(transpose_words, uint8)

INLINE void pack_square(global const uchar *b, const long *lines, long k, long count, uint8 *to) {
    uint8 x[8];
    UNROLL for (int i = 0; i < 8; i++)
        x[i] = (uint8)(as_uint4(nibbles_at(b, lines[i] + k, count)),
                       as_uint4(nibbles_at(b, lines[i] + k + 32, count - 32)));
    transpose_words(x);
    UNROLL for (int i = 0; i < 8; i++) to[k / 2 + 4 * i] = LOW(x[i]), to[k / 2 + 4 * i + 2] = HIGH(x[i]);
}

INLINE void pack_slab(global const uchar *b, long corner, long pitch, long length, int width, V(int) *slab) {
    ROLLED for (int j = 0; j < width; j += 8) {
        long lines[8], k = 0;
        UNROLL for (int i = 0; i < 8; i++) lines[i] = corner + min(j + i, width - 1) * pitch;
        ROLLED for (; k + 64 <= length; k += 64) {
            UNROLL for (int i = 0; i < 4; i++) FETCH(lines[i] + (k & 64 ? 20 : 16) * pitch + k);
            pack_square(b, lines, k, 64, (uint8 *)slab + j / 8);
        }
        if (k < length) pack_square(b, lines, k, length - k, (uint8 *)slab + j / 8);
    }
}
#else
INLINE void pack_words(global const uchar *b, const long *lines, long j, long count, V(int) *to) {
    ushort16 pairs[2];
    UNROLL for (int i = 0; i < 2; i++)
        pairs[i] = INTERLEAVE(ushort16, nibbles_at(b, lines[2 * i] + j, count),
                              nibbles_at(b, lines[2 * i + 1] + j, count));
    const uint16 x = INTERLEAVE(uint16, pairs[0], pairs[1]);
    to[0] = as_int16(LOW(x)), to[PANEL_WORDS] = as_int16(HIGH(x));
}

INLINE void pack_slab(global const uchar *b, long corner, long pitch, long length, int width, V(int) *slab) {
    ROLLED for (long k = 0; k < length; k += 4) {
        long lines[4];
        UNROLL for (int i = 0; i < 4; i++)
            lines[i] = corner + min(k + i, length - 1) * pitch, FETCH(lines[i] + 2 * SLAB);
        if (width == SLAB)
            UNROLL for (int j = 0; j < SLAB; j += 32) pack_words(b, lines, j, 32, slab + j / 16 * PANEL_WORDS + k / 4);
        else
            ROLLED for (int j = 0; j < width; j += 32)
                pack_words(b, lines, j, width - j, slab + j / 16 * PANEL_WORDS + k / 4);
    }
}
#endif

// `length` codes, or ones, and zeros up to a whole run; and the sum of each run.
INLINE void copy_row(global const uchar *from, int length, char *row, float *sums) {
    ROLLED for (int k = 0; k < length; k += BLOCK) {
        V(short) total = 0;
        UNROLL for (int i = k; i < k + BLOCK; i += LANES) {
            V(char) x = 1;
            if (from && i < length)
                x = AS(char, load_run_uchar(from, i, min(LANES, length - i)) ^ (uchar)(A_SIGNED ? 0 : 128));
            if (i + LANES > length) x = FILLED(char, x, max(length - i, 0), 0);
            *(V(char) *)(row + i) = K_CONTIGUOUS ? x.s024613578ace9bdf : x;
            total += CONVERT(short, x);
        }
        const short8 eight = total.lo + total.hi;
        const short4 four = eight.lo + eight.hi;
        sums[k / BLOCK] = (four.x + four.y) + (four.z + four.w);
    }
}

// A panel's scale and offset for one run. With A_CENTRED, also the sum of its steps.
typedef struct { V(float) scale, offset, steps; } Run;
typedef float Sums[K_BLOCK / BLOCK];

// The exact sums of one run, before any row's offset. `height` is a constant wherever this is inlined.
INLINE void multiply_run(const int height, const char *rows, const float *sums, const V(int) *panel, V(float) offset,
                         V(float) *exact) {
    #pragma OPENCL FP_CONTRACT ON
    V(int) whole[ROWS];
    UNROLL for (int k = 0; k < BLOCK; k += DOTS_DEPTH) {
        Dots dots[ROWS];
        EACH_ROW dots[r] = NO_DOTS;
        _Pragma("unroll 8") for (int i = k; i < k + DOTS_DEPTH; i += 4)
            EACH_ROW dots[r] = add_dots(dots[r], *(const int *)(rows + r * A_PITCH + i), panel[i / 4]);
        EACH_ROW whole[r] = k ? whole[r] + WHOLE(dots[r]) : WHOLE(dots[r]);
    }
    EACH_ROW exact[r] = CONVERT(float, whole[r]) - offset * sums[r * (K_BLOCK / BLOCK)];
}

INLINE void multiply(const int height, const char *rows, const float *sums, const float *centres, const V(int) *panel,
                     const Run *runs, int length, bool adds, V(float) *totals) {
    #pragma OPENCL FP_CONTRACT ON
    V(float) parts[ROWS], exact[ROWS];
    EACH_ROW parts[r] = 0;
    ROLLED for (long i = 0; i * BLOCK < length; i++) {
        multiply_run(height, rows + i * BLOCK, sums + i, panel + i * (BLOCK / 4), runs[i].offset, exact);
        if (A_CENTRED) EACH_ROW exact[r] += centres[r] * runs[i].steps;
        EACH_ROW parts[r] += exact[r] * runs[i].scale;
    }
    EACH_ROW totals[r] = adds ? totals[r] + parts[r] : parts[r];
}

// Those of a slab's panel that has `width` columns from `column` on, or of two that have every other.
INLINE void find_runs(parameters_PARAMETERS, index line, index column, int length, int width,
                      Run (*runs)[SLAB_K / BLOCK]) {
    ROLLED for (int i = 0; i * BLOCK < length; i++) {
        V(float) scale[2] = {0, 0}, offset[2] = {0, 0};
        UNROLL for (int h = 0; h < 2 - K_CONTIGUOUS; h++) {
            const int count = width - h * LANES;
#define FIND(count) parameters(parameters_ARGUMENTS, line + i * BLOCK, column + h * LANES, count, scale + h, offset + h)
            if (count >= LANES) FIND(LANES);
            else if (count > 0) FIND(count);
        }
        runs[0][i].scale = K_CONTIGUOUS ? scale[0] : (V(float))(scale[0].even, scale[1].even);
        runs[0][i].offset = K_CONTIGUOUS ? offset[0] : (V(float))(offset[0].even, offset[1].even);
        if (K_CONTIGUOUS) continue;
        runs[1][i].scale = (V(float))(scale[0].odd, scale[1].odd);
        runs[1][i].offset = (V(float))(offset[0].odd, offset[1].odd);
    }
}

#define SIDE (2 - K_CONTIGUOUS)

kernel void float_matmul(SLICE, const Sizes s, const Codes codes, global const uchar *restrict a,
                         global const uchar *restrict b, parameters_PARAMETERS, centre_PARAMETERS,
                         epilogue_PARAMETERS) {
    RETURN_IF_IDLE;
    const Task task = task_at(s, GROUP_ID);
    const long matrix = task.b / (K_CONTIGUOUS ? s.columns : s.depth);
    // The row after the last is ones.
    char left[(TILE_ROWS + 1) * A_PITCH] __attribute__((aligned(64)));
    Sums sums[TILE_ROWS + 1];
    float centres[TILE_ROWS];
    V(int) slab[SLAB / LANES * PANEL_WORDS];
    V(float) totals[TILE_COLUMNS / LANES][TILE_ROWS];
    Run runs[SIDE][SLAB_K / BLOCK];
    ROLLED for (int i = 0; A_CENTRED && i < task.rows; i++) {
        V(float) x;
        centre(centre_ARGUMENTS, task.row % (s.matrices * s.rows) + i, 0, 1, &x);
        centres[i] = x.s0;
    }
    ROLLED for (index first = task.first; first < task.end; first += K_BLOCK) {
        const int count = min((index)K_BLOCK, task.end - first);
        ROLLED for (int i = 0; i < task.rows + A_CENTRED; i++)
            copy_row(i < task.rows ? a + task.a + i * s.row_stride + first : 0, count, left + i * A_PITCH, sums[i]);
        ROLLED for (int j = 0; j < task.columns; j += SIDE * LANES) ROLLED for (int k = 0; k < count; k += SLAB_K) {
            const int length = min(SLAB_K, count - k);
            const index column = task.column + j, top = first + k;
            const long corner = codes.start + matrix * codes.step
                              + (K_CONTIGUOUS ? column * codes.pitch + top : top * codes.pitch + column);
            if (j % SLAB == 0) pack_slab(b, corner, codes.pitch, length, min(SLAB, task.columns - j), slab);
            find_runs(parameters_ARGUMENTS, matrix * s.depth + top, column, length, task.columns - j, runs);
            ROLLED for (int p = 0; p < SIDE; p++) {
                const V(int) *panel = slab + (j % SLAB / LANES + p) * PANEL_WORDS;
                ROLLED for (int i = 0; A_CENTRED && i * BLOCK < length; i++)
                    multiply_run(1, left + task.rows * A_PITCH + k + i * BLOCK, sums[task.rows] + k / BLOCK + i,
                                 panel + i * (BLOCK / 4), runs[p][i].offset, &runs[p][i].steps);
                ROLLED for (int i = 0, height; i < task.rows; i += height) {
#define MULTIPLY(height)                                                                                 \
    multiply(height, left + i * A_PITCH + k, sums[i] + k / BLOCK, centres + i, panel, runs[p], length, \
             top > task.first, totals[j / LANES + p] + i)
                    height = task.rows - i >= ROWS ? ROWS : task.rows - i >= ROWS / 2 ? ROWS / 2 : 1;
                    if (height == ROWS) MULTIPLY(ROWS);
                    else if (height == ROWS / 2) MULTIPLY(ROWS / 2);
                    else MULTIPLY(1);
                }
            }
        }
    }
    ROLLED for (int i = 0; i < task.rows; i++)
        ROLLED for (int j = 0; j < task.columns; j += LANES) {
            V(float) x = totals[j / LANES][i];
            if (!K_CONTIGUOUS) {
                const V(float) even = totals[j / 32 * 2][i], odd = totals[j / 32 * 2 + 1][i];
                x.even = j % 32 ? even.hi : even.lo, x.odd = j % 32 ? odd.hi : odd.lo;
            }
            epilogue(epilogue_ARGUMENTS, task.row + i, task.column + j, min(LANES, task.columns - j), x);
        }
}
