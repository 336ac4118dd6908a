// Up to four ROWS, whose values lie side by side. The time goes on reading the weights, once and in order. See cpu.cl.
//
// The weights are the product of `weights` and `scales`, and the latter holds for each RUN of the depth, or
// for all of it unless SCALES_VARY.
// Each K_BLOCK is summed by itself, which keeps the rounding error of a long sum small.

#define RUN 32
#define OPERANDS(X) weights_##X, scales_##X, epilogue_##X
#define EACH_ROW UNROLL for (int r = 0; r < ROWS; r++)

#if K_CONTIGUOUS
// LANES columns at a time, of which COLUMNS are read side by side. Each output has a vector of sums along the depth.
#ifdef __AVX512F__
#define COLUMNS 4
typedef V(REAL) Sums;
#define PRODUCTS(x, w) (x * w)
#define ADD_PRODUCTS(sums, x, w) sums += x * w
#define IN_EIGHT(sums) (sums.lo + sums.hi)
#else
#define COLUMNS (ROWS > 2 ? 2 : 4)
typedef EIGHT Sums;
#define PRODUCTS(x, w) (x.lo * w.lo + x.hi * w.hi)
#define ADD_PRODUCTS(sums, x, w) sums += x.lo * w.lo, sums += x.hi * w.hi
#define IN_EIGHT(sums) sums
#endif
#define EACH_COLUMN UNROLL for (int c = 0; c < COLUMNS; c++)
// The rows' part of a K block stays in the first cache.
#define K_BLOCK (ROWS > 2 ? 1024 : 4096 / ROWS)
// What the scales multiply: the fewest things that will do.
enum { K_BLOCKS, RUNS, WEIGHTS };
#define SCALING (!SCALES_VARY ? K_BLOCKS : ROWS == 1 ? RUNS : WEIGHTS)

kernel void float_matmul(SLICE, const Sizes s, global const REAL *restrict a, OPERANDS(PARAMETERS)) {
    #pragma OPENCL FP_CONTRACT ON
    RETURN_IF_IDLE;
    const Task task = task_at(s, GROUP_ID);
    global const REAL *rows[ROWS];
    V(REAL) ends[ROWS][2];
    const index depth = task.end - task.first, whole = task.end - depth % RUN;
    const index k_block = CEIL_DIV(depth, CEIL_DIV(depth, K_BLOCK) * RUN) * RUN;
    EACH_ROW {
        rows[r] = a + task.a + min(r, task.rows - 1) * s.row_stride, ends[r][0] = ends[r][1] = 0;
        ROLLED for (index k = whole; k < task.end; k++) LANE(REAL, ends[r], k - whole) = rows[r][k];
    }
    ROLLED for (int left = 0; left < task.columns; left += LANES) {
        const index line = task.b + task.column + left;
        const int width = min(LANES, task.columns - left);
        EIGHT totals[ROWS][LANES];
        ROLLED for (int j = 0; j < LANES; j++) EACH_ROW totals[r][j] = 0;
        ROLLED for (index first = task.first; first < whole; first += k_block) {
            // The same columns' next K block is fetched meanwhile, or else the next columns' first.
            const index end = min(first + k_block, whole);
            const index later = end < whole ? 0 : LANES, further = end < whole ? k_block : task.first - first;
            ROLLED for (int j = 0; j < width; j += COLUMNS) {
                index lines[COLUMNS];
                Sums sums[ROWS][COLUMNS];
                EACH_COLUMN {
                    lines[c] = line + min(j + c, width - 1);
                    EACH_ROW sums[r][c] = 0;
                }
                V(REAL) scale[COLUMNS];
                if (SCALING == K_BLOCKS) EACH_COLUMN scales(scales_ARGUMENTS, lines[c], 0, 1, scale + c);
                ROLLED for (index k = first & -RUN; k < end; k += RUN) {
                    EACH_COLUMN {
                        weights_ahead(weights_ARGUMENTS, lines[c] + later, k + further);
                        if (SCALING != K_BLOCKS) scales(scales_ARGUMENTS, lines[c], k, 1, scale + c);
                    }
                    Sums part[COLUMNS];
                    UNROLL for (int i = 0; i < RUN; i += LANES) EACH_COLUMN {
                        V(REAL) w;
                        weights(weights_ARGUMENTS, lines[c], k + i, LANES, &w);
                        if (SCALING == WEIGHTS) w *= scale[c];
                        EACH_ROW {
                            const V(REAL) x = LOAD_REALS(rows[r] + k + i);
                            if (SCALING != RUNS) ADD_PRODUCTS(sums[r][c], x, w);
                            else if (i) ADD_PRODUCTS(part[c], x, w);
                            else part[c] = PRODUCTS(x, w);
                        }
                    }
                    if (SCALING == RUNS) EACH_COLUMN sums[0][c] += part[c] * scale[c].s0;
                }
                if (SCALING == K_BLOCKS) EACH_COLUMN EACH_ROW sums[r][c] *= scale[c].s0;
                EACH_COLUMN EACH_ROW totals[r][j + c] += IN_EIGHT(sums[r][c]);
            }
        }
        ROLLED for (index k = whole; k < task.end; k += LANES) ROLLED for (int j = 0; j < width; j++) {
            V(REAL) w, scale;
            const int count = min((index)LANES, task.end - k);
            weights(weights_ARGUMENTS, line + j, k, count, &w);
            scales(scales_ARGUMENTS, line + j, k, 1, &scale);
            w = first_lanes(w, count);
            EACH_ROW totals[r][j] += (ends[r][k > whole].lo * w.lo + ends[r][k > whole].hi * w.hi) * scale.s0;
        }
        ROLLED for (int r = 0; r < task.rows; r++) {
            EIGHT halves[2];
            ROLLED for (int h = 0; h < 2; h++) {
                EIGHT *x = totals[r] + 8 * h;
                transpose(x);
                halves[h] = ((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7]));
            }
            epilogue(epilogue_ARGUMENTS, task.row + r, task.column + left, width, (V(REAL))(halves[0], halves[1]));
        }
    }
}
#else
// SWEPT rows of weights at a time, along all the task's columns.
#define SWEPT 8
#define K_BLOCK 1024

// A sweep of fewer rows than SWEPT, or a vector of fewer lanes than LANES.
INLINE void add_ragged(weights_PARAMETERS, scales_PARAMETERS, index line, int lines, index column, int count,
                       const REAL (*x)[ROWS], V(REAL) *sums) {
    #pragma OPENCL FP_CONTRACT ON
    V(REAL) w, scale, part[ROWS];
    EACH_ROW part[r] = 0;
    ROLLED for (int i = 0; i < lines; i++) {
        weights(weights_ARGUMENTS, line + i, column, count, &w);
        EACH_ROW part[r] += x[i][r] * w;
    }
    scales(scales_ARGUMENTS, line, column, count, &scale);
    EACH_ROW sums[r] += part[r] * scale;
}

kernel void float_matmul(SLICE, const Sizes s, global const REAL *restrict a, OPERANDS(PARAMETERS)) {
    #pragma OPENCL FP_CONTRACT ON
    RETURN_IF_IDLE;
    const Task task = task_at(s, GROUP_ID);
    const int vectors = CEIL_DIV(task.columns, LANES);
    V(REAL) sums[TILE_COLUMNS / LANES][ROWS], totals[TILE_COLUMNS / LANES][ROWS];
    ROLLED for (index first = task.first; first < task.end; first += K_BLOCK) {
        const index end = min(first + K_BLOCK, task.end);
        ROLLED for (int v = 0; v < vectors; v++) EACH_ROW sums[v][r] = 0;
        ROLLED for (index k = first & -SWEPT; k < end; k += SWEPT) {
            const int lines = min((index)SWEPT, end - k), whole = lines == SWEPT ? task.columns / LANES : 0;
            const index line = task.b + k;
            REAL x[SWEPT][ROWS];
            ROLLED for (int i = 0; i < lines; i++)
                EACH_ROW x[i][r] = a[task.a + min(r, task.rows - 1) * s.row_stride + k + i];
            int v = 0;
            ROLLED for (; v < whole; v++) {
                const index column = (task.column & -LANES) + v * LANES;
                // The next sweep's rows take turns to be fetched, FETCHES cache lines for each vector.
                UNROLL for (int i = 0; i < FETCHES; i++)
                    weights_ahead(weights_ARGUMENTS, line + SWEPT + (FETCHES * v + i) % SWEPT, column);
                V(REAL) w, scale, part[ROWS];
                UNROLL for (int i = 0; i < SWEPT; i++) {
                    weights(weights_ARGUMENTS, line + i, column, LANES, &w);
                    EACH_ROW part[r] = i ? part[r] + x[i][r] * w : x[i][r] * w;
                }
                scales(scales_ARGUMENTS, line, column, LANES, &scale);
                EACH_ROW sums[v][r] += part[r] * scale;
            }
            ROLLED for (; v < vectors; v++) {
                const int j = v * LANES, count = min(LANES, task.columns - j);
                add_ragged(weights_ARGUMENTS, scales_ARGUMENTS, line, lines, task.column + j, count, x, sums[v]);
            }
        }
        ROLLED for (int v = 0; v < vectors; v++)
            EACH_ROW totals[v][r] = first > task.first ? totals[v][r] + sums[v][r] : sums[v][r];
    }
    ROLLED for (int r = 0; r < task.rows; r++)
        ROLLED for (int j = 0; j < task.columns; j += LANES)
            epilogue(epilogue_ARGUMENTS, task.row + r, task.column + j, min(LANES, task.columns - j),
                     totals[j / LANES][r]);
}
#endif
