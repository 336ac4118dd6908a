// packed[matrix][panel][k / RUN][j][k % RUN] = source[matrix][panel * WIDTH + j][k], or 0 outside the source
//
// The right factor of a product, from any strides, its depth padded to `length`.
// A work-item packs `span` values of k for one panel.
// In the source, k runs over three axes, the last two of `middle` and `inner` values: a filter's rows and channels.

typedef struct {
    long start, matrix_stride, column_stride, outer_stride, middle_stride, inner_stride;
    long matrices, columns, depth, length, middle, inner, span;
} Sizes;

kernel void pack(SLICE, const Sizes sizes, global const uchar *restrict source, global uchar *restrict packed) {
    RETURN_IF_IDLE;
    const long panels = CEIL_DIV(sizes.columns, WIDTH), spans = CEIL_DIV(sizes.length, sizes.span);
    const long id = GLOBAL_ID, panel = id % panels, matrix = id / panels / spans;
    if (matrix >= sizes.matrices) return;
    const long first = id / panels % spans * sizes.span, end = min(first + sizes.span, sizes.length);
    const long width = min((long)WIDTH, sizes.columns - panel * WIDTH);
    source += sizes.start + matrix * sizes.matrix_stride + panel * WIDTH * sizes.column_stride;
    packed += (matrix * panels + panel) * sizes.length * WIDTH;

    long inner = first % sizes.inner, middle = first / sizes.inner % sizes.middle;
    long outer = first / sizes.inner / sizes.middle;
    for (long k = first; k < end; k++) {
        const long at = outer * sizes.outer_stride + middle * sizes.middle_stride + inner * sizes.inner_stride;
        global uchar *to = packed + k / RUN * WIDTH * RUN + k % RUN;
        UNROLL for (int j = 0; j < WIDTH; j++)
            to[j * RUN] = j < width && k < sizes.depth ? source[at + j * sizes.column_stride] : 0;
        if (++inner == sizes.inner) inner = 0, middle++;
        if (middle == sizes.middle) middle = 0, outer++;
    }
}
