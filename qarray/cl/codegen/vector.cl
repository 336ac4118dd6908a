// Vectors of LANES neighbouring columns, and the operations on them that expressions use.

// Every float operation rounds on its own, as NumPy's do.
#pragma OPENCL FP_CONTRACT OFF
#ifdef HAS_FLOAT64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("nounroll")
// A GPU needs several loads under way in each work-item.
#ifdef HAS_NVIDIA
#define SEVERAL_LOADS _Pragma("unroll 4")
#else
#define SEVERAL_LOADS
#endif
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
#define LANE(T, x, i) ((T *)&(x))[i]
#define AS(T, x) JOIN(as_, V(T))(x)
#define LANE_NUMBERS_4 (int4)(0, 1, 2, 3)
#define LANE_NUMBERS_8 (int8)(0, 1, 2, 3, 4, 5, 6, 7)
#define LANE_NUMBERS_16 (int16)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15)
#define LANE_NUMBERS JOIN(LANE_NUMBERS_, LANES)

// Every kernel's first argument. Long work is launched in slices of its work-groups. PoCL finishes compiling at a
// kernel's first launch, so that is an idle one, which has a negative number here.
#define SLICE const long first_group
#ifdef OUTLINED  // see outline.py
#define GROUP_ID group_number
#define GLOBAL_ID GROUP_ID
#define get_local_id(axis) ((size_t)0)
#else
#define GROUP_ID (first_group + get_group_id(0))
#define GLOBAL_ID (first_group * get_local_size(0) + get_global_id(0))
#endif
#ifdef HAS_POCL
#define RETURN_IF_IDLE if (first_group < 0) return
#else
#define RETURN_IF_IDLE
#endif

// The sizes and numbers of a generated function are an argument, or SPILLED to memory if the device has no room.
#ifdef SPILLED
#define GEOMETRY(f) global const f##_geometry *restrict f##_given
#define CONTENT(given) (*given)
#else
#define GEOMETRY(f) const f##_geometry f##_given
#define CONTENT(given) given
#endif

// PoCL's library functions go lane by lane, and cannot take every vector; Clang's own operations have neither fault.
#ifdef HAS_POCL
#define CONVERT(T, x) __builtin_convertvector(x, V(T))
#define UNALIGNED(T) typedef V(T) __attribute__((aligned(1))) unaligned_##T;
UNALIGNED(char) UNALIGNED(uchar) UNALIGNED(short) UNALIGNED(ushort) UNALIGNED(int) UNALIGNED(long) UNALIGNED(float)
#ifdef HAS_FLOAT64
UNALIGNED(double)
#endif
#define LOAD_RUN(T, p) (*(global const JOIN(unaligned_, T) *)(p))
#define STORE_RUN(T, p, x) (*(global JOIN(unaligned_, T) *)(p) = (x))
#define LOAD_ALIGNED LOAD_RUN  // users' arrays are used in place, wherever they start
#define STORE_ALIGNED STORE_RUN
#else
#define CONVERT(T, x) JOIN(convert_, V(T))(x)
#define VLOAD(p) JOIN(vload, LANES)(0, p)
#define VSTORE(x, p) JOIN(vstore, LANES)(x, 0, p)
#define LOAD_RUN(T, p) VLOAD(p)
#define STORE_RUN(T, p, x) VSTORE(x, p)
#define LOAD_ALIGNED(T, p) (*(global const V(T) *)(p))
#define STORE_ALIGNED(T, p, x) (*(global V(T) *)(p) = (x))
#endif

// A CPU waits for memory when elements are wide. A GPU does when they are narrow, and so there is much arithmetic.
#ifdef HAS_POCL
#define PREFETCH(p) __builtin_prefetch((const char *)(size_t)(p))
#else
#define PREFETCH(p)
#endif
#define PREFETCH_WIDE PREFETCH
// Codes are fetched ahead on a CPU too, for a kernel that does not read them in order. CODES_CACHE is the level.
#if defined(CODES_CACHE) && defined(HAS_POCL)
#define PREFETCH_CODES(p) __builtin_prefetch((const char *)(size_t)(p), 0, 4 - CODES_CACHE)
#else
#define PREFETCH_CODES(p)
#endif
#ifdef HAS_NVIDIA
#define PREFETCH_NARROW(p) asm volatile("prefetch.global.L2 [%0];" :: "l"((ulong)(p)))
#else
#define PREFETCH_NARROW PREFETCH_CODES
#endif

#define MASK_int(m) (m)
#define MASK_float(m) (m)
#define MASK_long(m) CONVERT(long, m)
#define MASK_double(m) CONVERT(long, m)
#define SELECT(T, m, yes, no) (MASK_##T(m) ? (yes) : (no))

#define ABS_int(x) ((x) < 0 ? -(x) : (x))
#define ABS_long ABS_int
#define ABS_float(x) AS(float, AS(int, x) & 0x7fffffff)
#define ABS_double(x) AS(double, AS(long, x) & 0x7fffffffffffffffL)

#ifdef HAS_POCL
INLINE bool is_any(V(int) truths) {
    V(char) bytes = CONVERT(char, truths);
    int any = 0;
    UNROLL for (int i = 0; i < LANES / 4; i++) any |= LANE(int, bytes, i);
    return any != 0;
}
#endif

// The entry of the table that the low four bits of each lane name.
INLINE V(float) picked(const float16 table, const V(int) i) {
#if defined(HAS_AVX2) && defined(__AVX512F__) && LANES == 16
    return __builtin_ia32_permvarsf512(table, i);
#elif defined(HAS_AVX2) && defined(__AVX2__) && LANES == 16
#define PICK_OF_8(eight) (float16)(__builtin_ia32_permvarsf256(eight, i.lo), __builtin_ia32_permvarsf256(eight, i.hi))
    return i << 28 < 0 ? PICK_OF_8(table.hi) : PICK_OF_8(table.lo);
#else
#define OF_2(t) ((i & 1) != 0 ? SPLAT(float, t.y) : SPLAT(float, t.x))
#define OF_4(t) ((i & 2) != 0 ? OF_2(t.hi) : OF_2(t.lo))
#define OF_8(t) ((i & 4) != 0 ? OF_4(t.hi) : OF_4(t.lo))
    return (i & 8) != 0 ? OF_8(table.hi) : OF_8(table.lo);
#endif
}

#define PLUS(T, x, y) ((x) + (y))
#define MAXIMUM(T, x, y) ((((x) > (y)) | ((x) != (x))) ? (x) : (y))
// The same on whole vectors, where some devices have an instruction for it.
#define MAXIMA_int(x, y) MAXIMUM(int, x, y)
#define MAXIMA_long MAXIMA_int
#define MAXIMA_double MAXIMA_int
#ifdef HAS_MMA
INLINE V(float) MAXIMA_float(V(float) x, V(float) y) {
    UNROLL for (int i = 0; i < LANES; i++)
        asm("max.NaN.f32 %0, %0, %1;" : "+f"(LANE(float, x, i)) : "f"(LANE(float, y, i)));
    return x;
}
#elif defined(HAS_AVX2) && defined(__AVX512F__) && LANES == 16
INLINE V(float) MAXIMA_float(V(float) x, V(float) y) { return x != x ? x : __builtin_ia32_maxps512(x, y, 4); }
#else
#define MAXIMA_float MAXIMA_int
#endif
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
