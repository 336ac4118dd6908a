// What the GEMV kernels share, which multiply a few float rows by 4- or 8-bit weights:
//
//     out[part][i][j] = sum over the part's k of a[i][k] * scale[k / block][j] * (codes[k][j] - offset[k / block][j])
//
// With DOWN, the codes of a column lie side by side and columns are `pitch` apart; otherwise rows do and are. Codes
// have BITS bits. The depth, a block and a part's `stretch` are multiples of 32; lines of codes are whole
// 16-byte pieces. A task makes ROWS x SPAN outputs of one part.

typedef struct {
    long a_start, a_pitch, start, pitch;
    long scale_start, scale_k, scale_j, offset_start, offset_k, offset_j;
    long out_start, rows, columns, depth, block, stretch;
} Sizes;

#if SIGNED
#define CODE char
#else
#define CODE uchar
#endif
#define BYTES(count) ((count) / (8 / BITS))

#define GEMV_PARAMETERS                                                                                   \
    SLICE, const Sizes s, global const float *restrict a, global const uchar *restrict codes,             \
        global const float *restrict scales, global const CODE *restrict offsets, global float *restrict out

typedef struct { long row, column, part, first, end; } Task;

// Neighbouring tasks take neighbouring columns.
INLINE Task task_at(const Sizes s, uint number) {
    const uint across = CEIL_DIV(s.columns, SPAN), down = CEIL_DIV(s.rows, ROWS);
    Task task = {number / across % down * (long)ROWS, number % across * (long)SPAN, number / across / down};
    task.first = task.part * s.stretch, task.end = min(task.first + s.stretch, s.depth);
    return task;
}
