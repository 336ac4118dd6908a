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
    }                                                                                                              \
    INLINE void scatter_##T(global T *p, long at, V(long) positions, V(int) chosen, int count, V(U) x) {           \
        chosen &= LANE_NUMBERS < count;                                                                            \
        SCATTER(T, U)                                                                                              \
    }

// A CPU would often mispredict a branch, so a lane that is not chosen is stored all the same, to a spare place.
#ifdef HAS_POCL
#define SCATTER(T, U)                                                                                    \
    long spare;                                                                                          \
    const V(long) wanted = (positions + at) * (long)sizeof(T) + (long)(size_t)p;                         \
    volatile V(long) addresses = SELECT(long, chosen, wanted, SPLAT(long, (size_t)&spare));              \
    volatile V(U) values = x;                                                                            \
    UNROLL for (int i = 0; i < LANES; i++)                                                               \
        write_##T((global T *)(size_t)LANE(volatile long, addresses, i), 0, LANE(volatile U, values, i));
#else
#define SCATTER(T, U) \
    UNROLL for (int i = 0; i < LANES; i++) \
        if (LANE(int, chosen, i)) write_##T(p, at + LANE(long, positions, i), LANE(U, x, i));
#endif

// A table of `count` floats, which AVX-512 permutes 32 at a time.
INLINE V(float) look_up_among(global const float *p, long at, V(int) positions, const int count) {
    V(float) x;
#if defined(HAS_AVX2) && defined(__AVX512F__) && LANES == 16
#define OF_32(i) \
    __builtin_ia32_vpermi2varps512(LOAD_RUN(float, p + at + (i)), positions, LOAD_RUN(float, p + at + (i) + 16))
#define OF_64(i) ((positions & 32) != 0 ? OF_32((i) + 32) : OF_32(i))
#define OF_128(i) ((positions & 64) != 0 ? OF_64((i) + 64) : OF_64(i))
    if (count == 256) return (positions & 128) != 0 ? OF_128(128) : OF_128(0);
    if (count >= 32) return count == 128 ? OF_128(0) : count == 64 ? OF_64(0) : OF_32(0);
#endif
#if defined(HAS_POCL) && LANES == 16
    if (count == 16) return picked(LOAD_RUN(float, p + at), positions);
#endif
    UNROLL for (int i = 0; i < LANES; i++) LANE(float, x, i) = p[at + LANE(int, positions, i)];
    return x;
}

// The end of a row. A CPU loads a whole vector and drops the rest, unless that would touch another page of memory.
// It stores pieces of 8, 4, 2 and 1 lanes.
#ifdef HAS_POCL
#define IS_WITHIN_PAGE(p, bytes) ((size_t)(p) % 4096 <= 4096 - (bytes))
#define FILLED(U, x, count, last) (CONVERT(U, LANE_NUMBERS) < (U)(count) ? (x) : (V(U))(last))
#define LOAD_RAW LOAD_RUN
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
#define LOAD_RAW(T, p) VLOAD(p)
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

// Scales in fewer bits are read as floats. Only values that they hold are written.
#define DEFINE_NARROW_ACCESS(T, RAW, WIDENED, SHIFT)                                                 \
    typedef RAW T;                                                                                   \
    INLINE float read_##T(global const T *p, long at) { return as_float(WIDENED((int)p[at])); }      \
    INLINE void write_##T(global T *p, long at, float x) { p[at] = as_uint(x) >> SHIFT; }            \
    INLINE V(float) load_whole_##T(global const T *p) {                                              \
        const V(int) raw = CONVERT(int, LOAD_RAW(RAW, p)), bits = WIDENED(raw);                      \
        return AS(float, bits);                                                                      \
    }                                                                                                \
    DEFINE_LANE_ACCESS(T, float)                                                                     \
    DEFINE_RUN_ACCESS(T, float, sizeof(T), run, LOAD_NARROW, STORE_NARROW, STORE_LANES)              \
    DEFINE_RUN_ACCESS(T, float, sizeof(T), aligned, LOAD_NARROW, STORE_NARROW, STORE_LANES)
#define LOAD_NARROW(T, p) load_whole_##T(p)
#define STORE_NARROW(T, p, x) store_partial_##T(p, 0, 1, LANES, x)
#define FROM_BFLOAT(x) ((x) << 16)
#define FROM_POWER(x) ((x) << 23 | ((x) - 1) >> 31 & 1 << 22)  // code 0 is 2**-127

// A position is not stored anywhere: it is its own `at`.
#define DEFINE_POSITION_ACCESS                                                      \
    typedef uchar position_t;                                                       \
    INLINE long read_position_t(global const position_t *p, long at) { return at; } \
    INLINE void write_position_t(global position_t *p, long at, long x) {}          \
    DEFINE_LANE_ACCESS(position_t, long)
#define load_run_position_t(p, at, count) ((long)(at) + CONVERT(long, AT_MOST(int, LANE_NUMBERS, (V(int))(count - 1))))
#define load_aligned_position_t load_run_position_t
