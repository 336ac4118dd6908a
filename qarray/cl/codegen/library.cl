// Calls into the driver's library, on pieces of a vector that are at most CALL_BYTES wide. See target.cl.
//
//     CALL(float, exp, x)  is  (float16)(exp(x.lo), exp(x.hi))  where a piece has 8 of the 16 lanes
//
// Operators need no library, and take whole vectors.

#if 4 * LANES <= CALL_BYTES
#define PIECES_float 1
#define FLOAT_PIECE LANES
#elif CALL_BYTES == 32
#define PIECES_float 2
#define FLOAT_PIECE 8
#elif LANES == 8
#define PIECES_float 2
#define FLOAT_PIECE 4
#else
#define PIECES_float 4
#define FLOAT_PIECE 4
#endif

#if 8 * LANES <= CALL_BYTES
#define PIECES_double 1
#elif 8 * LANES == 2 * CALL_BYTES
#define PIECES_double 2
#elif 8 * LANES == 4 * CALL_BYTES
#define PIECES_double 4
#else
#define PIECES_double 8
#endif

#define UNARY(f, piece, x, y, z) f((x) piece)
#define BINARY(f, piece, x, y, z) f((x) piece, (y) piece)
#define TERNARY(f, piece, x, y, z) f((x) piece, (y) piece, (z) piece)
#define IN_1(ARITY, f, piece, x, y, z) ARITY(f, piece, x, y, z)
#define IN_2(ARITY, f, piece, x, y, z) IN_1(ARITY, f, piece.lo, x, y, z), IN_1(ARITY, f, piece.hi, x, y, z)
#define IN_4(ARITY, f, piece, x, y, z) IN_2(ARITY, f, piece.lo, x, y, z), IN_2(ARITY, f, piece.hi, x, y, z)
#define IN_8(ARITY, f, piece, x, y, z) IN_4(ARITY, f, piece.lo, x, y, z), IN_4(ARITY, f, piece.hi, x, y, z)
#define IN_PIECES(T, ARITY, f, x, y, z) JOIN(IN_, PIECES_##T)(ARITY, f, , x, y, z)

#define CALL(T, f, x) ((V(T))(IN_PIECES(T, UNARY, f, x, , )))
#define CALL_2(T, f, x, y) ((V(T))(IN_PIECES(T, BINARY, f, x, y, )))
#define FMA(x, y, z) ((V(float))(IN_PIECES(float, TERNARY, fma, x, y, z)))

#if defined(HAS_AVX2) && defined(__AVX512F__) && LANES == 16
#define NEAREST(x) as_int16(__builtin_ia32_cvtps2dq512_mask(x, (int16)0, 0xFFFF, 4))  // 4: the usual rounding
#elif defined(HAS_AVX2) && defined(__AVX__) && LANES == 16
#define NEAREST_8(x) as_int8(__builtin_ia32_cvtps2dq256(x))
#define NEAREST(x) ((int16)(NEAREST_8((x).lo), NEAREST_8((x).hi)))
#else
#define NEAREST(x) ((V(int))(IN_PIECES(float, UNARY, JOIN(JOIN(convert_int, FLOAT_PIECE), _rte), x, , )))
#endif

// Halves are only a format in memory, which needs no cl_khr_fp16.
INLINE V(float) load_halves(global const half *p) {
    V(float) x;
    UNROLL for (int i = 0; i < PIECES_float; i++)
        LANE(JOIN(float, FLOAT_PIECE), x, i) = JOIN(vload_half, FLOAT_PIECE)(i, p);
    return x;
}

INLINE void store_halves(global half *p, V(float) x) {
    UNROLL for (int i = 0; i < PIECES_float; i++)
        JOIN(JOIN(vstore_half, FLOAT_PIECE), _rte)(LANE(JOIN(float, FLOAT_PIECE), x, i), i, p);
}
