// How the factors of streamed.cl enter local memory. A stage holds STEP values of k:
//
//     rows     [slab][plane][row][128 bytes]     piece i of row n at 16 * (i ^ n % 8), as the tensor cores want
//     weights  [line][LINE bytes]                likewise; a line is a column with K_CONTIGUOUS, else a value of k
//     further  [line][16 bytes]
//
// Copies move whole 16-byte pieces. Unless the weights are ALIGNED, a line is copied from the boundary before its
// start, with one further piece, and is shifted into place once it has come. What lies past the depth comes as zeros.
// Codes that have fewer PACKED_BITS than BITS come that way too, and are widened as they are shifted.

typedef struct {
    long a_start, a_step, a_plane, a_pitch;  // in pieces; a step leads to the next matrix
    long start, step, pitch;                 // in codes
    long scale_start, scale_step, scale_k, scale_j, offset_start, offset_step, offset_k, offset_j;
    long intercept_start, intercept_step, intercept_k, intercept_j;
    long matrices, rows, columns, depth, tile_k, parts;
} Sizes;

// A tile of the result, and the `length` values of k from `first` on.
typedef struct { long matrix, row, column, first; int height, width, length; uint tile, tiles, part; } Task;

#define PTX(text) asm volatile(text ::: "memory")
#define ME ((int)((uint)get_local_id(0) % GROUP))
#define ROW_BYTES (EXACT ? 1 : 2)
#define SLABS (STEP * ROW_BYTES / 128)
#define SLAB_BYTES (PLANES * ROWS * 128)
#define LINE ((K_CONTIGUOUS ? STEP : GROUP) * BITS / 8)
#define LINES (K_CONTIGUOUS ? GROUP : STEP)
#define PIECES (LINE / 16)
#define WIDENS (PACKED_BITS < BITS)
#define WEIGHTS_AT (SLABS * SLAB_BYTES)
#define FURTHER_AT (WEIGHTS_AT + LINES * LINE)
#define STAGE_BYTES (FURTHER_AT + (ALIGNED ? 0 : LINES * 16))

// Eight neighbouring lines have each piece in different banks.
INLINE uint piece_at(uint place, uint piece) {
    return WEIGHTS_AT + place * LINE + 16 * (piece ^ (PIECES < 8 ? place * PIECES / 8 % PIECES : place % 8));
}

// A barrier for the threads that multiply.
INLINE void meet(void) { asm volatile("bar.sync 1, %0;" :: "n"(GROUP) : "memory"); }

INLINE uint4 load_piece(uint address) {
    uint x, y, z, w;
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];" : "=r"(x), "=r"(y), "=r"(z), "=r"(w) : "r"(address));
    return (uint4)(x, y, z, w);
}

INLINE uint load_word(uint address) {
    uint x;
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(x) : "r"(address));
    return x;
}

INLINE void store_word(uint address, uint x) { asm volatile("st.shared.b32 [%0], %1;" :: "r"(address), "r"(x)); }

#define COPY(to, from, wanted, size)                                                                     \
    asm volatile("{.reg .pred wanted; setp.ne.s32 wanted, %2, 0; "                                       \
                 "@wanted cp.async.cg.shared.global.L2::" AHEAD " [%0], [%1], 16" size ";}"              \
                 :: "r"(to), "l"((ulong)(from)), "r"((int)(wanted)), "r"(min(max(bytes, 0), 16)) : "memory")

INLINE void copy_piece(uint to, global const uint4 *from, bool wanted) {
    const int bytes = 16;
    COPY(to, from, wanted, "");
}

// Zeros make up a piece that has fewer `bytes`. This takes several times the instructions.
INLINE void copy_end(uint to, global const uint4 *from, bool wanted, int bytes) { COPY(to, from, wanted, ", %3"); }

// Which line of the weights lies in that place. Transposing bytes takes k = 0, 1, 4, 5, ... and then 2, 3, 6, 7, ...
INLINE int line_at(int place) {
    return EXACT && !K_CONTIGUOUS ? (place & ~14) | (place & 6) << 1 | (place & 8) >> 2 : place;
}

// A thread copies the same piece of COPIES lines. It also copies the further piece of one line of its warp.
#define COPIES (LINES * PIECES / GROUP)
#define PLACE(i) (ME / PIECES + (i) * (GROUP / PIECES))
#define FURTHER_PLACE (ME / 32 * (32 / PIECES) + ME % (32 / PIECES) + ME % 32 / (32 / PIECES) * (GROUP / PIECES))
#define HAS_FURTHER (!ALIGNED && ME % 32 < COPIES * 32 / PIECES)

// Where the first stage lies, in pieces from the task's corner. Later stages lie whole pieces further on. Columns
// outside the weights are copies of the last, and rows outside keep what they held: their sums are never stored.
typedef struct {
    global const uint4 *rows, *weights;
    int corner, pieces[COPIES], shifts[COPIES], further;
} Source;

INLINE long bit_of(const Sizes s, const Task task, int corner, int place) {
    return corner + (K_CONTIGUOUS ? min(line_at(place), task.width - 1) : line_at(place)) * s.pitch * PACKED_BITS;
}

// Where the depth goes on past the stage.
INLINE int piece_of(const Task task, long bit, int piece) {
    return (int)(bit >> 7) + min(piece, (((int)bit & 127) + (K_CONTIGUOUS ? STEP : task.width) * BITS - 1) / 128);
}

INLINE Source source_of(const Sizes s, const Task task, global const uint4 *a, global const uint4 *codes) {
    const long corner = s.start + task.matrix * s.step
                      + (K_CONTIGUOUS ? task.column * s.pitch + task.first : task.first * s.pitch + task.column);
    Source source;
    source.rows = a + s.a_start + task.matrix * s.a_step + (task.row + ME / 8) * s.a_pitch
                + task.first * ROW_BYTES / 16 + ME % 8;
    source.weights = codes + (corner * PACKED_BITS >> 7), source.corner = ALIGNED ? 0 : corner * PACKED_BITS & 127;
    UNROLL for (int i = 0; i < COPIES; i++) {
        const long bit = bit_of(s, task, source.corner, PLACE(i));
        source.pieces[i] = piece_of(task, bit, ME % PIECES), source.shifts[i] = bit;
        asm volatile("" : "+r"(source.pieces[i]));
    }
    source.further = piece_of(task, bit_of(s, task, source.corner, FURTHER_PLACE), PIECES);
    return source;
}

// `base + count`, in the one instruction that a compiler does not find.
INLINE global const uint4 *pieces_on(global const uint4 *base, int count) {
    ulong address;
    asm volatile("mad.wide.s32 %0, %1, 16, %2;" : "=l"(address) : "r"(count), "l"((ulong)base));
    return (global const uint4 *)address;
}

INLINE void fetch_rows(uint stage, const Sizes s, const Task task, const Source source, int k) {
    const int piece = ME % 8, number = ME / 8, rest = (task.length - k) * ROW_BYTES;
    const uint to = stage + number * 128 + 16 * (piece ^ number % 8);
    global const uint4 *from = pieces_on(source.rows, k / (16 / ROW_BYTES));
#define EACH_ROW(LOOP)                                        \
    LOOP for (int plane = 0; plane < PLANES; plane++)         \
        LOOP for (int i = 0; i < ROWS; i += GROUP / 8)        \
            UNROLL for (int slab = 0; slab < SLABS; slab++)
#define ROW_PIECE                                            \
    to + slab * SLAB_BYTES + (plane * ROWS + i) * 128,       \
        pieces_on(from + plane * s.a_plane, i * (int)s.a_pitch) + 8 * slab, number + i < task.height
    if (rest >= STEP * ROW_BYTES) EACH_ROW(UNROLL) copy_piece(ROW_PIECE);
    else if (rest > 0) EACH_ROW(ROLLED) copy_end(ROW_PIECE, rest - 128 * slab - 16 * piece);
}

#if WIDENS
#define EACH_COPY UNROLL
#else
#define EACH_COPY ROLLED
#endif

// From the first stage to the one at `k`.
INLINE long moved_bits(const Sizes s, int k) {
    return (uint)k / STEP * (K_CONTIGUOUS ? 1 : s.pitch) * (STEP * PACKED_BITS);
}

INLINE void fetch_weights(uint stage, const Sizes s, const Task task, const Source source, int k) {
    const int rest = task.length - k;
    global const uint4 *from = source.weights + (moved_bits(s, k) >> 7);
    if (rest >= STEP && !WIDENS) {
        UNROLL for (int i = 0; i < COPIES; i++)
            copy_piece(stage + piece_at(PLACE(i), ME % PIECES), pieces_on(from, source.pieces[i]), true);
        if (!ALIGNED) copy_piece(stage + FURTHER_AT + 16 * FURTHER_PLACE, pieces_on(from, source.further), HAS_FURTHER);
    } else if (rest > 0) {
        EACH_COPY for (int i = 0; i < COPIES + !ALIGNED; i++) {
            const int place = i < COPIES ? PLACE(i) : FURTHER_PLACE, piece = i < COPIES ? ME % PIECES : PIECES;
            const long bit = bit_of(s, task, source.corner + (moved_bits(s, k) & 127), place);
            const int codes = K_CONTIGUOUS ? min(rest, STEP) : task.width;
            const int bytes = (((int)bit & 127) + codes * PACKED_BITS + 7) / 8 - 16 * piece;
            copy_end(stage + (i < COPIES ? piece_at(place, piece) : FURTHER_AT + 16 * place), from + (bit >> 7) + piece,
                     i < COPIES || HAS_FURTHER, K_CONTIGUOUS || line_at(place) < rest ? bytes : 0);
        }
    }
}

INLINE void fetch(uint stage, const Sizes s, const Task task, const Source source, int k) {
    fetch_weights(stage, s, task, source, k);
    fetch_rows(stage, s, task, source, k);
    PTX("cp.async.commit_group;");
}

// A compiler would make this an index, and put the words in memory.
INLINE uint either(uint condition, uint yes, uint no) {
    asm("{.reg .pred p; setp.ne.u32 p, %1, 0; selp.b32 %0, %2, %0, p;}" : "+r"(no) : "r"(condition), "r"(yes));
    return no;
}

INLINE uint funnel(uint low, uint high, uint shift) {
    asm("shf.r.wrap.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(shift));
    return low;
}

// The codes at the bottom of `x`, each in BITS bits of its own. They move apart by halves.
INLINE uint widened(uint x) {
    UNROLL for (int n = 16 / BITS; n > 0; n /= 2) {
        const uint mask = ((1u << n * PACKED_BITS) - 1) * (uint)(0xffffffffUL / ((1UL << 2 * n * BITS) - 1));
        x = (x & mask) | (x << n * (BITS - PACKED_BITS) & mask << n * BITS);
    }
    const uint signs = x & 0xffffffffu / ((1 << BITS) - 1) << (PACKED_BITS - 1);
    return SIGNED ? x + signs * ((2 << (BITS - PACKED_BITS)) - 2) : x;
}

// Where that piece of a line lies, or the further one.
#define PIECE_OF_LINE(i, piece) (stage + ((piece) < PIECES ? piece_at(PLACE(i), piece) : FURTHER_AT + 16 * PLACE(i)))

// One warp has copied all the pieces of a line, so no barrier is needed.
INLINE void align_weights(uint stage, const Sizes s, const Source source, int k) {
    PTX("bar.warp.sync -1;");
    UNROLL for (int i = 0; i < COPIES; i++) {
        const uint at = stage + piece_at(PLACE(i), ME % PIECES);
#if WIDENS
        const uint shift =
            ((source.shifts[i] + (uint)moved_bits(s, k)) & 127) + ME % PIECES * (128 / BITS * PACKED_BITS);
        uint x[5], w[4];
        UNROLL for (uint j = 0; j < 5; j++) {
            const uint word = shift / 32 + min(j, (uint)CEIL_DIV(4 * PACKED_BITS, BITS));
            x[j] = load_word(PIECE_OF_LINE(i, word / 4) + word % 4 * 4);
        }
        UNROLL for (int j = 0; j < 4; j++) x[j] = funnel(x[j], x[j + 1], shift);
        UNROLL for (int j = 0, bit = 0; j < 4; j++, bit += 32 / BITS * PACKED_BITS)
            w[j] = widened(funnel(x[bit / 32], x[bit / 32 + 1], bit));
#else
        const uint shift = source.shifts[i];
        const uint4 x = load_piece(at), y = load_piece(PIECE_OF_LINE(i, ME % PIECES + 1));
        uint w[8] = {x.x, x.y, x.z, x.w, y.x, y.y, y.z, y.w};
        UNROLL for (int j = 0; j < 6; j++) w[j] = either(shift & 64, w[j + 2], w[j]);
        UNROLL for (int j = 0; j < 5; j++) w[j] = either(shift & 32, w[j + 1], w[j]);
        UNROLL for (int j = 0; j < 4; j++) w[j] = funnel(w[j], w[j + 1], shift);
#endif
        PTX("bar.warp.sync -1;");
        asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};"
                     :: "r"(at), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]) : "memory");
    }
}

// Waits for this thread's part of the stage at `k`, after which it has fetched so many `more`.
#define await(stage, s, source, k, more)                             \
    asm volatile("cp.async.wait_group %0;" :: "n"(more) : "memory"); \
    if (!ALIGNED) align_weights(stage, s, source, k)
