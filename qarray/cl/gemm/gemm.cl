// What every 8-bit product kernel shares:
//
//     epilogue(first_row + matrix * rows + i, j, sum over k of a[matrix * rows + i][k] * b[matrix][j][k])
//
// The codes are raw: offsets, bias, activation and requantization all belong to the generated `epilogue`.
// Rows of `a` are a_pitch elements apart. Panels of `b` are b_pitch apart and its matrices b_step.
// A work-group makes tiles of at most TILE_ROWS x TILE_COLUMNS outputs.
//
// With PATCHES, `a` is a convolution's view of images. Its rows are then [n][height][width], and each is made of
// segments of `length` codes, segment_stride apart. Code w of segment s in row (n, y, x) lies on the image's line
// y * y_step + s * segment_step - top, at x * x_step + w - left. Outside `lines` x line_length it counts as `fill`.
// Its buffer may be read up to a_end.

typedef struct {
    int fill;
    long a_start, a_pitch, length, width, y_stride, height, n_stride, segment_stride;
    long top, y_step, segment_step, lines, left, x_step, line_length, a_end;
    long b_start, b_pitch, b_step, rows, columns, depth, first_row, tile_rows, tile_columns, tiles;
} Problem;

#if A_SIGNED
#define A_CODE char
#else
#define A_CODE uchar
#endif
#if B_SIGNED
#define B_CODE char
#else
#define B_CODE uchar
#endif

// A kernel that PACKS makes its own panels.
#if PACKS
#define B_SPACE
#define KEPT_PARAMETERS global const uchar *restrict kept,
#define KEPT_ARGUMENTS kept,
#else
#define B_SPACE global
#define KEPT_PARAMETERS
#define KEPT_ARGUMENTS
#endif

typedef struct {
    index a_row;        // the tile's first row of `a`
    long matrix, b;     // its matrix of `b`, and where that starts
    index row, column;  // of its first output
    int rows, columns;  // that lie inside the result
} Tile;

// Where a row of `a` starts: in the buffer, and on its image.
typedef struct { long start; int line, along; } Row;

INLINE Row row_at(const Problem p, index row) {
#if PATCHES
    const index x = REMAINDER(row, p.width), rest = QUOTIENT(row, p.width), y = REMAINDER(rest, p.height);
    return (Row){p.a_start + x * p.a_pitch + y * p.y_stride + QUOTIENT(rest, p.height) * p.n_stride,
                 y * (index)p.y_step - (index)p.top, x * (index)p.x_step - (index)p.left};
#else
    return (Row){p.a_start + row * p.a_pitch};
#endif
}

// A CPU has few tiles, so the host cuts them evenly.
#if GROUP == 1
#define TILE_M p.tile_rows
#define TILE_N p.tile_columns
#else
#define TILE_M TILE_ROWS
#define TILE_N TILE_COLUMNS
#endif

// Tiles go down bands of BAND tile rows, so that those running together share their factors in the cache.
#define BAND 16

INLINE Tile tile_at(const Problem p, uint number) {
    const uint down = CEIL_DIV(p.rows, TILE_M), across = CEIL_DIV(p.columns, TILE_N);
    const uint matrix = number / (down * across), id = number % (down * across);
    const uint top = id / (BAND * across) * BAND, height = min((uint)BAND, down - top), within = id % (BAND * across);
    const long row = (long)(top + within % height) * TILE_M;
    Tile tile;
    tile.a_row = matrix * p.rows + row;
    tile.matrix = matrix, tile.b = p.b_start + matrix * p.b_step;
    tile.row = p.first_row + tile.a_row;
    tile.column = (index)(within / height) * TILE_N;
    tile.rows = min((long)TILE_M, p.rows - row);
    tile.columns = min((long)TILE_N, p.columns - tile.column);
    return tile;
}
