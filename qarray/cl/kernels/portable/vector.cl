// Vectors of LANES neighbouring columns, and the loads and stores that generated functions use.
//
// Loads and stores take `count`, the number of lanes that lie inside the array. Lanes beyond it are
// loaded as copies of the last one and are never stored.

// Every float operation rounds on its own, as NumPy's do.
#pragma OPENCL FP_CONTRACT OFF
#ifdef HAS_FLOAT64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("unroll")
#define JOIN_(a, b) a##b
#define JOIN(a, b) JOIN_(a, b)
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

#if WIDE
typedef long index;
typedef ulong uindex;
#else
typedef int index;
typedef uint uindex;
#endif
#define QUOTIENT(a, b) ((index)((uindex)(a) / (uindex)(b)))
#define REMAINDER(a, b) ((index)((uindex)(a) % (uindex)(b)))

#define V(T) JOIN(T, LANES)
#define SPLAT(T, x) ((V(T))((T)(x)))
#define AS(T, x) JOIN(as_, V(T))(x)
#define VLOAD(p) JOIN(vload, LANES)(0, p)
#define VSTORE(x, p) JOIN(vstore, LANES)(x, 0, p)

// PoCL's library functions go lane by lane; Clang's own vector operations do not.
#ifdef HAS_POCL
#define CONVERT(T, x) __builtin_convertvector(x, V(T))
#define UNALIGNED(T) typedef V(T) __attribute__((aligned(1))) unaligned_##T;
#define LOAD_RUN(T, p) (*(global const unaligned_##T *)(p))
#define STORE_RUN(T, p, x) (*(global unaligned_##T *)(p) = (x))
#define LOAD_ALIGNED LOAD_RUN  // users' arrays are used in place, wherever they start
#define STORE_ALIGNED STORE_RUN
#else
#define CONVERT(T, x) JOIN(convert_, V(T))(x)
#define UNALIGNED(T)
#define LOAD_RUN(T, p) VLOAD(p)
#define STORE_RUN(T, p, x) VSTORE(x, p)
#define LOAD_ALIGNED(T, p) (*(global const V(T) *)(p))
#define STORE_ALIGNED(T, p, x) (*(global V(T) *)(p) = (x))
#endif

#if defined(HAS_AVX2) && defined(__AVX__) && LANES == 16
#define NEAREST_8(x) as_int8(__builtin_ia32_cvtps2dq256(x))
#define NEAREST(x) ((int16)(NEAREST_8((x).lo), NEAREST_8((x).hi)))
#else
#define NEAREST(x) JOIN(JOIN(convert_int, LANES), _rte)(x)
#endif

#define MASK_int(m) (m)
#define MASK_float(m) (m)
#define MASK_long(m) CONVERT(long, m)
#define MASK_double(m) CONVERT(long, m)
#define SELECT(T, m, yes, no) (MASK_##T(m) ? (yes) : (no))

#define ABS_int(x) ((x) < 0 ? -(x) : (x))
#define ABS_long ABS_int
#define ABS_float(x) AS(float, AS(int, x) & 0x7fffffff)
#define ABS_double(x) fabs(x)

#define PLUS(T, x, y) ((x) + (y))
#define MAXIMUM(T, x, y) (((x) > (y)) | ((x) != (x)) ? (x) : (y))
// The bound is never NaN, and it is the answer when x is.
#ifdef HAS_POCL
#define AT_LEAST(T, x, bound) ((x) > (bound) ? (x) : (bound))
#define AT_MOST(T, x, bound) ((x) < (bound) ? (x) : (bound))
#else
#define PICK_int(f) f
#define PICK_long(f) f
#define PICK_float(name) f##name
#define PICK_double(name) f##name
#define AT_LEAST(T, x, bound) PICK_##T(max)(x, bound)
#define AT_MOST(T, x, bound) PICK_##T(min)(x, bound)
#endif

// T is the type in memory and U the type in a vector. They differ only for half.
#define DEFINE_LANE_ACCESS(T, U)                                                                            \
    INLINE V(U) load_strided_##T(global const T *p, index stride, int count) {                              \
        V(U) x;                                                                                             \
        UNROLL for (int i = 0; i < LANES; i++) LANE(U, x, i) = read_##T(p + (i < count ? i : count - 1) * stride); \
        return x;                                                                                           \
    }                                                                                                       \
    INLINE V(U) load_blocks_##T(global const T *p, index stride, index block, index column, int count) {    \
        V(U) x;                                                                                             \
        index within = REMAINDER(column, block);                                                            \
        p += QUOTIENT(column, block) * stride;                                                              \
        UNROLL for (int i = 0; i < LANES; i++) {                                                            \
            LANE(U, x, i) = read_##T(p);                                                                    \
            if (++within == block && i + 1 < count) within = 0, p += stride;                                \
        }                                                                                                   \
        return x;                                                                                           \
    }                                                                                                       \
    INLINE V(U) look_up_##T(global const T *p, V(long) positions) {                                         \
        V(U) x;                                                                                             \
        UNROLL for (int i = 0; i < LANES; i++) LANE(U, x, i) = read_##T(p + LANE(long, positions, i));      \
        return x;                                                                                           \
    }                                                                                                       \
    INLINE void store_strided_##T(global T *p, index stride, int count, V(U) x) {                           \
        UNROLL for (int i = 0; i < LANES; i++) if (i < count) write_##T(p + i * stride, LANE(U, x, i));     \
    }
#define LANE(T, x, i) ((T *)&(x))[i]

#define DEFINE_RUN_ACCESS(T, U, access, LOAD, STORE)                                                        \
    INLINE V(U) load_##access##_##T(global const T *p, int count) {                                         \
        if (count == LANES) return LOAD(T, p);                                                              \
        return load_strided_##T(p, 1, count);                                                               \
    }                                                                                                       \
    INLINE void store_##access##_##T(global T *p, int count, V(U) x) {                                      \
        if (count == LANES) STORE(T, p, x);                                                                 \
        else store_strided_##T(p, 1, count, x);                                                             \
    }

#define DEFINE_ACCESS(T)                                                                                    \
    UNALIGNED(T)                                                                                            \
    INLINE T read_##T(global const T *p) { return *p; }                                                     \
    INLINE void write_##T(global T *p, T x) { *p = x; }                                                     \
    DEFINE_LANE_ACCESS(T, T)                                                                                \
    DEFINE_RUN_ACCESS(T, T, run, LOAD_RUN, STORE_RUN)                                                       \
    DEFINE_RUN_ACCESS(T, T, aligned, LOAD_ALIGNED, STORE_ALIGNED)

// Halves are only a format in memory, which needs no cl_khr_fp16.
#define LOAD_HALVES(T, p) JOIN(vload_half, LANES)(0, p)
#define STORE_HALVES(T, p, x) JOIN(JOIN(vstore_half, LANES), _rte)(x, 0, p)
#define DEFINE_HALF_ACCESS                                                                                  \
    INLINE float read_half(global const half *p) { return vload_half(0, p); }                               \
    INLINE void write_half(global half *p, float x) { vstore_half_rte(x, 0, p); }                           \
    DEFINE_LANE_ACCESS(half, float)                                                                         \
    DEFINE_RUN_ACCESS(half, float, run, LOAD_HALVES, STORE_HALVES)                                          \
    DEFINE_RUN_ACCESS(half, float, aligned, LOAD_HALVES, STORE_HALVES)
