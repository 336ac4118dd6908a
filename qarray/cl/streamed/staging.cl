// How the factors of streamed.cl enter local memory. A stage holds STEP values of k:
//
//     rows     [slab][plane][row][128 bytes]     piece i of row n at 16 * (i ^ n % 8), as the tensor cores want
//     weights  [line][LINE bytes, and 16 more]   a line is a column with DOWN, and otherwise a value of k
//
// Copies move whole 16-byte pieces. Unless the weights are ALIGNED, a line is copied from the boundary before its
// start, with one piece more, and is shifted into place once it has come. What lies past the depth comes as zeros.

typedef struct {
    long a_start, a_step, a_plane, a_pitch;  // in bytes; a step leads to the next matrix
    long start, step, pitch;                 // in codes
    long scale_start, scale_step, scale_k, scale_j, offset_start, offset_step, offset_k, offset_j;
    long matrices, rows, columns, depth, stretch, parts;
} Sizes;

// A tile of the result, and the `length` values of k from `first` on.
typedef struct { long matrix, row, column, first; int height, width, length; uint tile, tiles, part; } Task;

#define PTX(text) asm volatile(text ::: "memory")
#define ME ((int)get_local_id(0))
#define ROW_BYTES (EXACT ? 1 : 2)
#define SLABS (STEP * ROW_BYTES / 128)
#define SLAB_BYTES (PLANES * ROWS * 128)
#define LINE ((DOWN ? STEP : GROUP) * BITS / 8)
#define LINES (DOWN ? GROUP : STEP)
#define PITCH (LINE + 16)
#define PIECES (LINE / 16)
#define WEIGHTS_AT (SLABS * SLAB_BYTES)
#define STAGE_BYTES (WEIGHTS_AT + LINES * PITCH)

INLINE uint4 load_piece(uint address) {
    uint x, y, z, w;
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];" : "=r"(x), "=r"(y), "=r"(z), "=r"(w) : "r"(address));
    return (uint4)(x, y, z, w);
}

INLINE void store_word(uint address, uint x) { asm volatile("st.shared.b32 [%0], %1;" :: "r"(address), "r"(x)); }

// Starts copying up to 16 of `size` bytes, and zeros for the rest, if `wanted`.
INLINE void copy_piece(uint to, global const uchar *from, int size, int wanted) {
    asm volatile("{.reg .pred wanted; setp.ne.s32 wanted, %3, 0; "
                 "@wanted cp.async.cg.shared.global.L2::" AHEAD " [%0], [%1], 16, %2;}"
                 :: "r"(to), "l"((ulong)from), "r"(min(max(size, 0), 16)), "r"(wanted) : "memory");
}

// Rows outside the factor keep what they held, since their sums are never stored.
INLINE void fetch_rows(uint stage, const Sizes s, const Task task, global const uchar *a, int k) {
    const int piece = ME % 8, number = ME / 8;
    a += s.a_start + task.matrix * s.a_step + (task.row + number) * s.a_pitch + task.first * ROW_BYTES + 16 * piece;
    UNROLL for (int slab = 0; slab < SLABS; slab++)
        UNROLL for (int plane = 0; plane < PLANES; plane++)
            UNROLL for (int i = 0; i < ROWS; i += GROUP / 8)
                copy_piece(stage + slab * SLAB_BYTES + (plane * ROWS + number + i) * 128 + 16 * (piece ^ number % 8),
                           a + plane * s.a_plane + i * s.a_pitch + k * ROW_BYTES + 128 * slab,
                           (task.length - k) * ROW_BYTES - 128 * slab - 16 * piece, number + i < task.height);
}

// Which line of the weights lies in that place. Transposing bytes takes k = 0, 1, 4, 5, ... and then 2, 3, 6, 7, ...
INLINE int line_at(int place) {
    return EXACT && !DOWN ? (place & ~14) | (place & 6) << 1 | (place & 8) >> 2 : place;
}

// The position of the line's first bit. Stages are whole pieces apart, so all have the same shift.
INLINE long bit_of(const Sizes s, const Task task, int line) {
    const long corner = DOWN ? task.column * s.pitch + task.first : task.first * s.pitch + task.column;
    return (s.start + task.matrix * s.step + corner + line * s.pitch) * BITS;
}

#define EACH_PLACE UNROLL for (int i = 0, place = ME / PIECES; i < LINES * PIECES / GROUP; i++, place += GROUP / PIECES)

INLINE void fetch_weights(uint stage, const Sizes s, const Task task, global const uchar *codes, int k) {
    const int piece = ME % PIECES;
    codes += DOWN ? k / 8 * BITS : k / 8 * BITS * s.pitch;
    EACH_PLACE {
        const int line = line_at(place);
        const long bit = bit_of(s, task, line);
        const int bytes = ((ALIGNED ? 0 : (int)bit & 127) + (DOWN ? task.length : task.width) * BITS + 7) / 8 - 16 * piece;
        const int size = DOWN ? (line < task.width ? bytes : 0) - k / 8 * BITS : k + line < task.length ? bytes : 0;
        global const uchar *from = codes + ((bit >> 7) + piece) * 16;
        const uint to = stage + WEIGHTS_AT + place * PITCH + 16 * piece;
        copy_piece(to, from, size, true);
        if (!ALIGNED) copy_piece(to + 16, from + 16, size - 16, piece == PIECES - 1);
    }
}

// One warp has copied all the pieces of a line, so no barrier is needed.
INLINE void align_weights(uint stage, const Sizes s, const Task task) {
    PTX("bar.warp.sync -1;");
    EACH_PLACE {
        const uint at = stage + WEIGHTS_AT + place * PITCH + 16 * (ME % PIECES);
        const uint shift = bit_of(s, task, line_at(place));
        const uint4 x = load_piece(at), y = load_piece(at + 16);
        uint w[8] = {x.x, x.y, x.z, x.w, y.x, y.y, y.z, y.w};
        UNROLL for (int j = 0; j < 6; j++) w[j] = shift & 64 ? w[j + 2] : w[j];
        UNROLL for (int j = 0; j < 5; j++) w[j] = shift & 32 ? w[j + 1] : w[j];
        UNROLL for (int j = 0; j < 4; j++)
            asm("shf.r.wrap.b32 %0, %0, %1, %2;" : "+r"(w[j]) : "r"(w[j + 1]), "r"(shift));
        PTX("bar.warp.sync -1;");
        asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};"
                     :: "r"(at), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]) : "memory");
    }
}
