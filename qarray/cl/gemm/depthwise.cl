// The depthwise convolution, with the lanes along the channels c:
//
//     epilogue(row of (f, n, y, x), c, sum over (i, j) of image[n][y][x][i][j][c] * weights[f][i][j][c])
//
// `image` is a view of overlapping windows on raw codes, with neighbouring channels side by side. `weights` are
// dense int16, less their offsets. A work-item makes `span` channels of `pixels` neighbouring outputs.

typedef struct {
    long start, image_stride, y_stride, x_stride, i_stride, j_stride;
    long channels, images, height, width, window_height, window_width, filters, pixels, span;
} Sizes;

#define DEFINE_WIDENING_LOAD(name, T)                                                    \
    INLINE V(int) name(global const T *p, int count) {                                   \
        if (count == LANES) return CONVERT(int, LOAD_RUN(T, p));                         \
        V(int) x = 0;                                                                    \
        UNROLL for (int i = 0; i < LANES; i++) if (i < count) LANE(int, x, i) = p[i];    \
        return x;                                                                        \
    }
DEFINE_WIDENING_LOAD(load_codes, A_CODE)
DEFINE_WIDENING_LOAD(load_weights, short)

kernel void depthwise(SLICE, const Sizes s, global const A_CODE *restrict image, global const short *restrict weights,
                      epilogue_PARAMETERS) {
    RETURN_IF_IDLE;
    const index spans = CEIL_DIV(s.channels, s.span), id = GLOBAL_ID;
    const index first_channel = REMAINDER(id, spans) * s.span, first_row = QUOTIENT(id, spans) * s.pixels;
    const index line = QUOTIENT(first_row, s.width), plane = QUOTIENT(line, s.height), f = QUOTIENT(plane, s.images);
    if (f >= s.filters) return;
    const index end = min(first_channel + s.span, s.channels);
    image += s.start + REMAINDER(plane, s.images) * s.image_stride + REMAINDER(line, s.height) * s.y_stride
           + REMAINDER(first_row, s.width) * s.x_stride;
    weights += f * s.window_height * s.window_width * s.channels;

    for (index x = 0; x < s.pixels; x++)
        for (index c = first_channel; c < end; c += LANES) {
            const int count = min((index)LANES, end - c);
            V(int) sum = 0;
            for (int i = 0; i < s.window_height; i++)
                for (int j = 0; j < s.window_width; j++)
                    sum += load_codes(image + x * s.x_stride + i * s.i_stride + j * s.j_stride + c, count)
                         * load_weights(weights + (i * s.window_width + j) * s.channels + c, count);
            epilogue(epilogue_ARGUMENTS, first_row + x, c, count, sum);
        }
}
