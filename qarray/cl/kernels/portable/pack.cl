// packed[matrix][panel][k / RUN][j][k % RUN] = source[matrix][panel * WIDTH + j][k], or 0 outside the source
//
// The right factor of a product, from any strides. A work-item packs `span` values of k for one panel.

typedef struct { long start, matrix_stride, column_stride, depth_stride, matrices, columns, depth, span; } Sizes;

kernel void pack(const Sizes sizes, global const uchar *restrict source, global uchar *restrict packed) {
    const long panels = CEIL_DIV(sizes.columns, WIDTH), spans = CEIL_DIV(sizes.depth, sizes.span);
    const long id = get_global_id(0), panel = id % panels, matrix = id / panels / spans;
    if (matrix >= sizes.matrices) return;
    const long first = id / panels % spans * sizes.span, end = min(first + sizes.span, sizes.depth);
    const long width = min((long)WIDTH, sizes.columns - panel * WIDTH);
    source += sizes.start + matrix * sizes.matrix_stride + panel * WIDTH * sizes.column_stride;
    packed += (matrix * panels + panel) * CEIL_DIV(sizes.depth, RUN) * RUN * WIDTH;

    for (long k = first; k < end; k += RUN)
        for (int j = 0; j < WIDTH; j++)
            UNROLL for (int i = 0; i < RUN; i++) {
                const bool inside = j < width && k + i < end;
                packed[k * WIDTH + j * RUN + i] = inside ? source[j * sizes.column_stride + (k + i) * sizes.depth_stride] : 0;
            }
}
