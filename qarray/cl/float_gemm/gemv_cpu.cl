// GEMV on a CPU. See gemv.cl.

typedef V(CODE) __attribute__((aligned(1))) Codes;
typedef V(float) __attribute__((aligned(4))) Floats;
typedef int __attribute__((aligned(1))) Word;

// Of 16 neighbouring codes.
INLINE V(float) steps_at(global const uchar *p, V(int) offset) {
#if BITS == 8
    V(int) x = CONVERT(int, *(global const Codes *)p);
#else
    const int8 raise = (int8)(28, 24, 20, 16, 12, 8, 4, 0);
    const int8 first = ((global const Word *)p)[0], second = ((global const Word *)p)[1];
    V(int) x = (V(int))(first << raise, second << raise);
    x = SIGNED ? x >> 28 : AS(int, AS(uint, x) >> 28);
#endif
    return CONVERT(float, HAS_OFFSET ? x - offset : x);
}

#if DOWN
// A few columns at a time, each with a vector of sums along the depth.
#define COLUMNS (4 / ROWS)

kernel void gemv(GEMV_PARAMETERS) {
    #pragma OPENCL FP_CONTRACT ON
    RETURN_IF_IDLE;
    const Task task = task_at(s, GROUP_ID);
    global const float *rows[ROWS];
    UNROLL for (int r = 0; r < ROWS; r++) rows[r] = a + s.a_start + min(task.row + r, s.rows - 1) * s.a_pitch;
    // Columns far apart, so that each of them is followed in memory by the one that takes its place.
    const long width = min((long)SPAN, s.columns - task.column), apart = CEIL_DIV(width, COLUMNS);
    for (long j = 0; j < apart; j++) {
        long column[COLUMNS];
        global const uchar *from[COLUMNS];
        float8 sums[COLUMNS][ROWS];
        UNROLL for (int c = 0; c < COLUMNS; c++) {
            column[c] = task.column + min(j + c * apart, width - 1);
            from[c] = codes + BYTES(s.start + column[c] * s.pitch);
            UNROLL for (int r = 0; r < ROWS; r++) sums[c][r] = 0;
        }
        long block = task.first / s.block, next = (block + 1) * s.block;
        for (ulong k = task.first; k < task.end; k += 32) {
            if (k == next) block++, next += s.block;
            UNROLL for (int c = 0; c < COLUMNS; c++) {
                const float scale = scales[s.scale_start + column[c] * s.scale_j + block * s.scale_k];
                const int offset =
                    HAS_OFFSET ? offsets[s.offset_start + column[c] * s.offset_j + block * s.offset_k] : 0;
                PREFETCH(from[c] + BYTES(k) + 512);
                const V(float) v = steps_at(from[c] + BYTES(k), offset);
                const V(float) w = steps_at(from[c] + BYTES(k) + BYTES(16), offset);
                UNROLL for (int r = 0; r < ROWS; r++) {
                    global const Floats *row = (global const Floats *)(rows[r] + k);
                    const V(float) x = row[0], y = row[1];
                    sums[c][r] += (x.lo * v.lo + x.hi * v.hi + y.lo * w.lo + y.hi * w.hi) * scale;
                }
            }
        }
        UNROLL for (int c = 0; c < COLUMNS; c++)
            UNROLL for (int r = 0; r < ROWS; r++) {
                const float4 four = sums[c][r].lo + sums[c][r].hi;
                if (task.row + r < s.rows)
                    out[s.out_start + (task.part * s.rows + task.row + r) * s.columns + column[c]] =
                        (four.x + four.y) + (four.z + four.w);
            }
    }
}
#else
// A few rows of codes at a time, swept along the columns. Parameters are side by side there, or all one.
#define SWEPT 8

kernel void gemv(GEMV_PARAMETERS) {
    #pragma OPENCL FP_CONTRACT ON
    RETURN_IF_IDLE;
    const Task task = task_at(s, GROUP_ID);
    const long vectors = min((long)SPAN, s.columns - task.column) / LANES, pitch = BYTES(s.pitch);
    V(float) sums[SPAN / LANES][ROWS];
    for (long v = 0; v < vectors; v++) UNROLL for (int r = 0; r < ROWS; r++) sums[v][r] = 0;
    for (long k = task.first; k < task.end; k += SWEPT) {
        global const uchar *from = codes + BYTES(s.start + task.column) + k * pitch;
        global const float *scale_at = scales + s.scale_start + task.column * s.scale_j + k / s.block * s.scale_k;
        global const CODE *offset_at = offsets + s.offset_start + task.column * s.offset_j + k / s.block * s.offset_k;
        float x[SWEPT][ROWS];
        UNROLL for (int i = 0; i < SWEPT; i++)
            UNROLL for (int r = 0; r < ROWS; r++)
                x[i][r] = a[s.a_start + min(task.row + r, s.rows - 1) * s.a_pitch + k + i];
        for (ulong v = 0; v < vectors; v++, from += BYTES(LANES)) {
            UNROLL for (int i = 0; i < BITS / 4; i++) PREFETCH(from + (v * (BITS / 4) + i) % SWEPT * pitch + 256);
            const V(float) scale = s.scale_j ? ((global const Floats *)scale_at)[v] : *scale_at;
            V(int) offset = 0;
            if (HAS_OFFSET) offset = s.offset_j ? CONVERT(int, ((global const Codes *)offset_at)[v]) : (int)*offset_at;
            V(float) part[ROWS];
            UNROLL for (int i = 0; i < SWEPT; i++) {
                const V(float) steps = steps_at(from + i * pitch, offset);
                UNROLL for (int r = 0; r < ROWS; r++) part[r] = i ? part[r] + x[i][r] * steps : x[i][r] * steps;
            }
            UNROLL for (int r = 0; r < ROWS; r++) sums[v][r] += part[r] * scale;
        }
    }
    for (int r = 0; r < ROWS && task.row + r < s.rows; r++)
        for (long v = 0; v < vectors; v++)
            ((global Floats *)(out + s.out_start + (task.part * s.rows + task.row + r) * s.columns + task.column))[v] =
                sums[v][r];
}
#endif
