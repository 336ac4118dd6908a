// The loads and stores of generated functions, for each type of element and each way its lanes can lie.
//
// `at` counts elements from `p`. `count` is the number of lanes inside the array: those beyond it are loaded as
// copies of the last one and are never stored. T is the type in memory and U the type of a lane.

// Loops over lanes off the usual path, such as in the last, partial vector of a row. Unrolled, they would take much
// of PoCL's compiling time; rolled, a GPU would have to keep the vector in memory.
#ifdef HAS_POCL
#define EACH_LANE(i, count) ROLLED for (int i = 0; i < count; i++)
#else
#define EACH_LANE(i, count) UNROLL for (int i = 0; i < LANES; i++) if (i < count)
#endif

#define DEFINE_LANE_ACCESS(T, U)                                                                                   \
    INLINE V(U) load_partial_##T(global const T *p, index at, index stride, int count) {                           \
        V(U) x = read_##T(p, at + (count - 1) * stride);                                                           \
        EACH_LANE(i, count - 1) LANE(U, x, i) = read_##T(p, at + i * stride);                                      \
        return x;                                                                                                  \
    }                                                                                                              \
    INLINE void store_partial_##T(global T *p, index at, index stride, int count, V(U) x) {                        \
        EACH_LANE(i, count) write_##T(p, at + i * stride, LANE(U, x, i));                                          \
    }                                                                                                              \
    INLINE V(U) load_strided_##T(global const T *p, index at, index stride, int count) {                           \
        if (count < LANES) return load_partial_##T(p, at, stride, count);                                          \
        V(U) x;                                                                                                    \
        UNROLL for (int i = 0; i < LANES; i++) LANE(U, x, i) = read_##T(p, at + i * stride);                       \
        return x;                                                                                                  \
    }                                                                                                              \
    INLINE void store_strided_##T(global T *p, index at, index stride, int count, V(U) x) {                        \
        if (count < LANES) store_partial_##T(p, at, stride, count, x);                                             \
        else UNROLL for (int i = 0; i < LANES; i++) write_##T(p, at + i * stride, LANE(U, x, i));                  \
    }                                                                                                              \
    INLINE V(U) load_blocks_##T(global const T *p, index at, index stride, index block, index column, int count) { \
        V(U) x;                                                                                                    \
        index within = REMAINDER(column, block);                                                                   \
        at += QUOTIENT(column, block) * stride;                                                                    \
        EACH_LANE(i, LANES) {                                                                                      \
            LANE(U, x, i) = read_##T(p, at);                                                                       \
            if (++within == block && i + 1 < count) within = 0, at += stride;                                      \
        }                                                                                                          \
        return x;                                                                                                  \
    }                                                                                                              \
    INLINE V(U) look_up_##T(global const T *p, long at, V(long) positions) {                                       \
        V(U) x;                                                                                                    \
        UNROLL for (int i = 0; i < LANES; i++) LANE(U, x, i) = read_##T(p, at + LANE(long, positions, i));         \
        return x;                                                                                                  \
    }

// The end of a row. A CPU loads a whole vector and drops the rest, unless that would touch another page of memory.
// It stores pieces of 8, 4, 2 and 1 lanes.
#ifdef HAS_POCL
#define IS_WITHIN_PAGE(p, bytes) ((size_t)(p) % 4096 <= 4096 - (bytes))
#define FILLED(U, x, count, last) (CONVERT(U, LANE_NUMBERS) < (U)(count) ? (x) : (V(U))(last))
#define STORE_PIECE(T, p, count, x, n)                                                         \
    if (n < LANES && (count & n) != 0) {                                                       \
        typedef T __attribute__((ext_vector_type(n))) Whole;                                   \
        typedef Whole __attribute__((aligned(1))) Piece;                                       \
        *(global Piece *)(p + (count & -2 * n)) = *(const Piece *)&LANE(T, x, count & -2 * n); \
    }
#define STORE_END(T, p, at, count, x)                                           \
    {                                                                           \
        STORE_PIECE(T, p + at, count, x, 8) STORE_PIECE(T, p + at, count, x, 4) \
        STORE_PIECE(T, p + at, count, x, 2) STORE_PIECE(T, p + at, count, x, 1) \
    }
#else
#define IS_WITHIN_PAGE(p, bytes) false
#define FILLED(U, x, count, last) (x)
#define STORE_END STORE_LANES
#endif
#define STORE_LANES(T, p, at, count, x) store_partial_##T(p, at, 1, count, x);

// Lanes side by side move as one vector.
#define DEFINE_RUN_ACCESS(T, U, BYTES, access, LOAD, STORE, STORE_FEWER)                      \
    INLINE V(U) load_##access##_##T(global const T *p, index at, int count) {                 \
        if (count == LANES) return LOAD(T, p + at);                                           \
        if (!IS_WITHIN_PAGE(p + at, BYTES * LANES)) return load_partial_##T(p, at, 1, count); \
        return FILLED(U, LOAD(T, p + at), count, read_##T(p, at + count - 1));                \
    }                                                                                         \
    INLINE void store_##access##_##T(global T *p, index at, int count, V(U) x) {              \
        if (count == LANES) STORE(T, p + at, x);                                              \
        else STORE_FEWER(T, p, at, count, x)                                                  \
    }

#define DEFINE_ACCESS(T)                                                    \
    INLINE T read_##T(global const T *p, long at) { return p[at]; }         \
    INLINE void write_##T(global T *p, long at, T x) { p[at] = x; }         \
    DEFINE_WORD_MOVES(T)                                                    \
    DEFINE_LANE_ACCESS(T, T)                                                \
    DEFINE_RUN_ACCESS(T, T, sizeof(T), run, LOAD_RUN, STORE_RUN, STORE_END) \
    DEFINE_RUN_ACCESS(T, T, sizeof(T), aligned, LOAD_ALIGNED, STORE_ALIGNED, STORE_END)

#define DEFINE_HALF_ACCESS                                                                      \
    INLINE float read_half(global const half *p, long at) { return vload_half(0, p + at); }     \
    INLINE void write_half(global half *p, long at, float x) { vstore_half_rte(x, 0, p + at); } \
    DEFINE_LANE_ACCESS(half, float)                                                             \
    DEFINE_RUN_ACCESS(half, float, 2, run, LOAD_HALVES, STORE_HALVES, STORE_LANES)              \
    DEFINE_RUN_ACCESS(half, float, 2, aligned, LOAD_ALIGNED_HALVES, STORE_ALIGNED_HALVES, STORE_LANES)

// Nibbles lie two to a byte, the even one low; `sign` is 8 if they are signed. An output whose rows are whole bytes
// is stored as runs. In any other the rest of a byte may belong to another work-item, so the host calls it strided,
// and all of it is written by atomics.
#define HALF_OF_4(T) T##2
#define HALF_OF_8(T) T##4
#define HALF_OF_16(T) T##8
#define HALF_V(T) JOIN(HALF_OF_, LANES)(T)
#ifdef HAS_POCL
typedef HALF_V(uchar) __attribute__((aligned(1))) nibble_run;
#define LOAD_BYTES(p) __builtin_convertvector(*(global const nibble_run *)(p), HALF_V(int))
#define STORE_BYTES(p, x) (*(global nibble_run *)(p) = __builtin_convertvector(x, HALF_V(uchar)))
#else
#define LOAD_BYTES(p) HALF_V(convert_int)(HALF_V(vload)(0, p))
#define STORE_BYTES(p, x) HALF_V(vstore)(HALF_V(convert_uchar)(x), 0, p)
#endif
#if defined(HAS_POCL) && LANES == 16
// Each lane shifts its own nibble to the top of a word. From an odd start, the upper lanes take the word one byte on.
typedef int __attribute__((aligned(1))) nibble_word;
INLINE int16 raised_nibbles(global const uchar *p, int odd) {
#define WORD_AT(i) (int4)*(global const nibble_word *)(p + i)
    const int8 shifts = (int8)(28, 24, 20, 16, 12, 8, 4, 0) + odd * (int8)((int4)-4, (int4)4);
    return (int16)(WORD_AT(0), WORD_AT(odd), WORD_AT(4), WORD_AT(4 + odd)) << (int16)(shifts, shifts);
}
INLINE int16 load_nibbles(global const uchar *p, int odd, int sign) {
    const int16 x = odd ? raised_nibbles(p, 1) : raised_nibbles(p, 0);
    return sign ? x >> 28 : as_int16(as_uint16(x) >> 28);
}
#define TAKES_ODD_NIBBLES true
#else
INLINE V(int) load_nibbles(global const uchar *p, int odd, int sign) {
    const HALF_V(int) bytes = LOAD_BYTES(p);
    V(int) x;
    x.even = bytes & 15;
    x.odd = bytes >> 4;
    return (x ^ sign) - sign;
}
#define TAKES_ODD_NIBBLES false
#endif
#define DEFINE_NIBBLE_RUNS(T, sign, access, is_odd)                                                \
    INLINE V(int) load_##access##_##T(global const T *p, index at, int count) {                    \
        const bool is_whole = count == LANES || IS_WITHIN_PAGE(p + (at >> 1), LANES / 2 + 1);      \
        if (!is_whole || ((is_odd) > TAKES_ODD_NIBBLES)) return load_partial_##T(p, at, 1, count); \
        const V(int) x = load_nibbles(p + (at >> 1), is_odd, sign);                                \
        return count == LANES ? x : FILLED(int, x, count, read_##T(p, at + count - 1));            \
    }                                                                                              \
    INLINE void store_##access##_##T(global T *p, index at, int count, V(int) x) {                 \
        HALF_V(int) bytes = (x.even & 15) | (x.odd & 15) << 4;                                     \
        if (count == LANES) STORE_BYTES(p + (at >> 1), bytes);                                     \
        else EACH_LANE(i, count / 2) p[(at >> 1) + i] = LANE(int, bytes, i);                       \
    }
#define DEFINE_NIBBLE_ACCESS(T, sign)                                                                             \
    typedef uchar T;                                                                                              \
    INLINE int read_##T(global const T *p, long at) { return ((p[at >> 1] >> 4 * (at & 1) & 15) ^ sign) - sign; } \
    INLINE void write_##T(global T *p, long at, int x) {                                                          \
        volatile global uint *word = (volatile global uint *)p + (at >> 3);                                       \
        atomic_and(word, ~(15u << 4 * (at & 7)));                                                                 \
        atomic_or(word, (x & 15u) << 4 * (at & 7));                                                               \
    }                                                                                                             \
    DEFINE_LANE_ACCESS(T, int)                                                                                    \
    DEFINE_NIBBLE_RUNS(T, sign, run, at & 1)                                                                      \
    DEFINE_NIBBLE_RUNS(T, sign, aligned, 0)

// A position is not stored anywhere: it is its own `at`.
#define DEFINE_POSITION_ACCESS                                                      \
    typedef uchar position_t;                                                       \
    INLINE long read_position_t(global const position_t *p, long at) { return at; } \
    INLINE void write_position_t(global position_t *p, long at, long x) {}          \
    DEFINE_LANE_ACCESS(position_t, long)
#define load_run_position_t(p, at, count) ((long)(at) + CONVERT(long, AT_MOST(int, LANE_NUMBERS, (V(int))(count - 1))))
#define load_aligned_position_t load_run_position_t
