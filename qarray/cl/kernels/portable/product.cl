// What every 8-bit product kernel shares:
//
//     epilogue(first_row + matrix * rows + i, j, sum over k of a[matrix * rows + i][k] * b[matrix][j][k])
//
// The codes are raw: offsets, bias, activation and requantization all belong to the generated `epilogue`.
// Rows of `a` are a_pitch elements apart. Panels of `b` are b_pitch apart and its matrices b_step.
// A work-group makes one tile of TILE_ROWS x TILE_COLUMNS outputs.

typedef struct { long a_start, a_pitch, b_start, b_pitch, b_step, rows, columns, depth, first_row; } Problem;

#if B_SIGNED
#define B_CODE char
#else
#define B_CODE uchar
#endif

typedef struct {
    long a, b;          // where the tile's first row of `a`, and its matrix of `b`, start
    index row, column;  // of its first output
    int rows, columns;  // that lie inside the result
} Tile;

// Tiles go down bands of BAND tile rows, so that those running together share their factors in the cache.
#define BAND 16

INLINE Tile my_tile(const Problem p) {
    const uint down = CEIL_DIV(p.rows, TILE_ROWS), across = CEIL_DIV(p.columns, TILE_COLUMNS);
    const uint matrix = (uint)get_group_id(0) / (down * across), id = (uint)get_group_id(0) % (down * across);
    const uint top = id / (BAND * across) * BAND, height = min((uint)BAND, down - top), within = id % (BAND * across);
    const long row = (long)(top + within % height) * TILE_ROWS;
    Tile tile;
    tile.a = p.a_start + (matrix * p.rows + row) * p.a_pitch;
    tile.b = p.b_start + matrix * p.b_step;
    tile.row = p.first_row + matrix * p.rows + row;
    tile.column = (index)(within / height) * TILE_COLUMNS;
    tile.rows = min((long)TILE_ROWS, p.rows - row);
    tile.columns = min((long)TILE_COLUMNS, p.columns - tile.column);
    return tile;
}
