// C's remainder, for PoCL, whose own may never return from a vector of doubles with a zero or a NaN in it.
//
//     r = r - trunc(r / y) y,  from r = x,  until |r| < |y|
//
// A fused multiply-add makes each step exact. One is enough unless the quotient has more bits than the type does.
// Where it would overflow, a multiple of y takes the place of y.

#ifdef HAS_POCL
#define DEFINE_FMOD(T, BITS, FAR)                                                                     \
    INLINE V(T) fmod_##T(V(T) x, V(T) y) {                                                            \
        const V(T) size = ABS_##T(x), divisor = ABS_##T(y);                                           \
        const V(BITS) is_usual = (size >= divisor) & (size < INFINITY) & (divisor > 0);               \
        const V(T) step = is_usual ? divisor : SPLAT(T, 1);                                           \
        V(T) rest = is_usual ? size : SPLAT(T, 0);                                                    \
        do {                                                                                          \
            V(T) multiple = step;                                                                     \
            UNROLL for (int i = 0; i < 2; i++)                                                        \
                multiple = ABS_##T(rest) * (1 / FAR) > multiple ? multiple * FAR : multiple;          \
            const V(T) quotient = rest / multiple, whole = CALL(T, trunc, quotient);                  \
            rest = (V(T))(IN_PIECES(T, TERNARY, fma, -whole, multiple, rest));                        \
        } while (is_any(CONVERT(int, ABS_##T(rest) >= step)));                                        \
        rest = is_usual ? (rest < 0 ? rest + step : ABS_##T(rest)) : size < divisor ? size : SPLAT(T, NAN); \
        return AS(BITS, x) < 0 ? -rest : rest;                                                        \
    }
DEFINE_FMOD(float, int, 0x1p100f)
#ifdef HAS_FLOAT64
DEFINE_FMOD(double, long, 0x1p1000)
#endif
#define FMOD(T, x, y) fmod_##T(x, y)
#else
#define FMOD(T, x, y) CALL_2(T, fmod, x, y)
#endif
