// The functions of double vectors that PoCL computes far more slowly than NumPy does. The rest are its own.
//
//     pow(x, y) = exp(y log(x)),  cbrt(x) = exp(log(x) / 3)
//
// The logarithm and the exponential are each kept as the sum of two doubles, and the result is rounded once. So a
// power that a double can hold, such as 10^3, comes out exact.

#ifdef HAS_OWN_FUNCTIONS
#define own_exp_double(x) CALL(double, exp, x)
#define own_exp2_double(x) CALL(double, exp2, x)
#define own_log_double(x) CALL(double, log, x)
#define own_log2_double(x) CALL(double, log2, x)
#define own_log10_double(x) CALL(double, log10, x)
#define own_log1p_double(x) CALL(double, log1p, x)
#define own_sin_double(x) CALL(double, sin, x)
#define own_cos_double(x) CALL(double, cos, x)
#define own_tan_double(x) CALL(double, tan, x)
#define own_tanh_double(x) CALL(double, tanh, x)
#define own_atan_double(x) CALL(double, atan, x)
#define own_atanh_double(x) CALL(double, atanh, x)
#define own_atan2_double(y, x) CALL_2(double, atan2, y, x)

#define DOUBLES(x) SPLAT(double, x)
#define SIGNED_AS(x, size) AS(double, AS(long, size) ^ (AS(long, x) & 1L << 63))
#define TWO_TO(n) AS(double, ((n) + 1023) << 52)
#define LN_2_HIGH 0x1.62e42fefa3800p-1  // its multiples up to 2^11 are exact
#define LN_2_LOW 0x1.ef35793c76730p-45
#define ROUNDER 0x1.8p52                // adding it leaves the nearest whole number in the low bits

typedef struct { V(double) high, low; } Precise;

INLINE V(double) fused(V(double) x, V(double) y, V(double) z) {
    return (V(double))(IN_PIECES(double, TERNARY, fma, x, y, z));
}

// The addend must not have the higher exponent, unless the sum so far is zero.
INLINE void add_precisely(Precise *sum, V(double) addend) {
    const V(double) high = sum->high + addend;
    sum->low += addend - (high - sum->high);
    sum->high = high;
}

INLINE void multiply_precisely(Precise *x, V(double) high, V(double) low) {
    const V(double) product = x->high * high, lost = fused(x->high, high, -product);
    x->low = lost + (x->low * high + x->high * low);
    x->high = product;
}

// Of a positive, finite x = 2^n m:  n log 2 + 2 s + s^3 (2/3 + 2/5 s^2 + ...),  s = (m - 1) / (m + 1).
INLINE void precise_log(V(double) x, Precise *log) {
    const V(long) is_tiny = x < 0x1p-1022, bits = AS(long, is_tiny ? x * 0x1p54 : x);
    const V(long) power = (bits - 0x3FE6A09E667F3BCDL) >> 52;
    const V(double) n = AS(double, power - (is_tiny & 54) + as_long(ROUNDER)) - ROUNDER;
    const V(double) f = AS(double, bits - (power << 52)) - 1, inverse = 1 / (f + 2), s = f * inverse;
    const V(double) s_low = fused(-s, f, f - 2 * s) * inverse, z = s * s;
    V(double) tail = DOUBLES(2. / 25);
    UNROLL for (int k = 23; k >= 5; k -= 2) tail = fused(tail, z, DOUBLES(2. / k));
    Precise cube = {z, fused(s, s, -z) + 2 * s * s_low}, rest = {DOUBLES(2. / 3), DOUBLES(0x1.5555555555555p-55)};
    add_precisely(&rest, tail * z);
    multiply_precisely(&cube, s, s_low);
    multiply_precisely(&cube, rest.high, rest.low);
    log->high = n * LN_2_HIGH, log->low = 2 * s_low + cube.low;
    add_precisely(log, 2 * s);
    add_precisely(log, cube.high);
    add_precisely(log, n * LN_2_LOW);
}

// exp(x) is 2^n times one more than what x becomes. Beyond 800 it is as infinite, or as near zero, as at 800.
INLINE V(long) split_precisely(Precise *x) {
    const V(long) is_far = ABS_double(x->high) > 800;
    const V(double) high = is_far ? SIGNED_AS(x->high, DOUBLES(800)) : x->high, shifted = high * M_LOG2E + ROUNDER;
    const V(double) n = shifted - ROUNDER, near = high - n * LN_2_HIGH;
    const V(double) rest = (is_far ? DOUBLES(0) : x->low) - n * LN_2_LOW, r = near + rest, r_low = rest - (r - near);
    double factor = 1. / 87178291200;  // 1 / 14!
    V(double) tail = DOUBLES(factor);
    UNROLL for (int k = 14; k > 3; k--) tail = fused(tail, r, DOUBLES(factor *= k));
    const V(double) z = r * r;
    x->high = r, x->low = fused(r, r, -z) * 0.5;
    add_precisely(x, z * 0.5);
    add_precisely(x, z * r * tail);
    x->low += r_low * (1 + x->high);
    return AS(long, shifted) - as_long(ROUNDER);
}

// exp(x) 2^power. It is scaled in two steps, so that it may be subnormal or infinite.
INLINE V(double) precise_exp(Precise *x, int power) {
    const V(long) n = split_precisely(x) + power, first = n >> 1;
    Precise sum = {DOUBLES(1), x->low};
    add_precisely(&sum, x->high);
    return (sum.high + sum.low) * TWO_TO(first) * TWO_TO(n - first);
}

INLINE V(double) own_pow_double(V(double) x, V(double) y) {
    const V(double) size = ABS_double(x), exponent = ABS_double(y);
    Precise log;
    precise_log(size, &log);
    log.high = size == 0 ? DOUBLES(-INFINITY) : size < INFINITY ? log.high : size;
    multiply_precisely(&log, y, DOUBLES(0));
    V(double) found = precise_exp(&log, 0);
    found = (y == 0) | ((size == 1) & ((y == y) | (x == 1))) ? DOUBLES(1) : found;
    // From 2^52 up every double is whole, and from 2^53 up it is even.
    const V(double) shifted = exponent < 0x1p52 ? exponent + 0x1p52 : exponent;
    const V(long) is_whole = (exponent >= 0x1p52) | (shifted - 0x1p52 == exponent);
    found = SIGNED_AS(AS(long, x) & is_whole & (exponent < 0x1p53) & AS(long, shifted) << 63, found);
    return (x < 0) & (x > -INFINITY) & ~is_whole ? DOUBLES(NAN) : found;
}

INLINE V(double) own_cbrt_double(V(double) x) {
    const V(double) size = ABS_double(x);
    Precise log;
    precise_log(size, &log);
    multiply_precisely(&log, DOUBLES(1. / 3), DOUBLES(0x1.5555555555555p-56));
    return (size > 0) & (size < INFINITY) ? SIGNED_AS(x, precise_exp(&log, 0)) : x;
}

INLINE V(double) own_expm1_double(V(double) x) {
    Precise small = {x < -40 ? DOUBLES(-40) : x > 710 ? DOUBLES(710) : x, DOUBLES(0)};
    const V(double) half_power = TWO_TO(split_precisely(&small) - 1);
    return ABS_double(x) < 0x1p-60 ? x : fused(small.high + small.low, half_power, half_power - 0.5) * 2;
}

INLINE V(double) half_exp(V(double) x) {
    Precise size = {ABS_double(x), DOUBLES(0)};
    return precise_exp(&size, -1);
}

INLINE V(double) own_cosh_double(V(double) x) {
    const V(double) h = half_exp(x);
    return h + 0.25 / h;
}

INLINE V(double) own_sinh_double(V(double) x) {
    const V(double) h = half_exp(x), z = x * x;
    double factor = 1. / 121645100408832000;  // 1 / 19!
    V(double) tail = DOUBLES(factor);
    UNROLL for (int k = 19; k > 3; k -= 2) tail = fused(tail, z, DOUBLES(factor *= k * (k - 1)));
    return z < 1 ? fused(tail * z, x, x) : SIGNED_AS(x, h - 0.25 / h);
}
#endif
