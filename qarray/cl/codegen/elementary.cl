// Elementary functions of whole float vectors, for a CPU that has fused multiply-adds. PoCL's own are several times
// slower. These are within 4 units in the last place, and have NumPy's special values.
//
// Each splits its argument, and sums a truncated series for the small part:
//
//     exp(x) = 2^n (1 + expm1(r)),  r = x - n log 2
//     log(x) = n log 2 + 2 atanh(s),  s = (m - 1) / (m + 1),  x = 2^n m
//     sin(x) = sin(r) or cos(r), with a sign,  r = x - n pi / 2
//     pow(x, y) = exp2(y log2(x)), with that product in double
//
// Anywhere else OWN calls the driver's library. The functions of doubles are in doubles.cl.

#define OWN(T, f, x) OWN_##T(own_##f, f, x)
#define OWN_2(T, f, x, y) OWN_2_##T(own_##f, f, x, y)

#if !defined(HAS_POCL) || !defined(HAS_FLOAT64) || !(defined(__FMA__) || defined(__aarch64__))
#define OWN_float(own, f, x) CALL(float, f, x)
#define OWN_2_float(own, f, x, y) CALL_2(float, f, x, y)
#define OWN_double(own, f, x) CALL(double, f, x)
#define OWN_2_double(own, f, x, y) CALL_2(double, f, x, y)
#else
#define HAS_OWN_FUNCTIONS
#define OWN_double(own, f, x) own##_double(x)
#define OWN_2_double(own, f, x, y) own##_double(x, y)
#define OWN_float(own, f, x) own(x)
#define OWN_2_float(own, f, x, y) own(x, y)
#define FLOATS(x) SPLAT(float, x)
#define FUSED _Pragma("OPENCL FP_CONTRACT ON")
#define WITH_SIGN_OF(x, size) AS(float, AS(int, size) ^ (AS(int, x) & (int)0x80000000))
#define LOG_2_HIGH 0x1.62e4p-1f
#define LOG_2_LOW 0x1.7f7d1cp-20f

// Comparisons are false for NaN, which therefore stays.
INLINE V(float) within(V(float) x, float low, float high) {
    x = FLOATS(low) > x ? FLOATS(low) : x;
    return FLOATS(high) < x ? FLOATS(high) : x;
}

// The nearest whole number, for |x| < 2^22, as a float and in `n`.
INLINE V(float) whole_part(V(float) x, V(int) *n) {
    const V(float) shifted = x + 0x1.8p23f;
    *n = AS(int, shifted) - 0x4B400000;
    return shifted - 0x1.8p23f;
}

// In two steps, so that the result may be subnormal or infinite.
INLINE V(float) times_power(V(float) x, V(int) n) {
    const V(int) first = n >> 1;
    return x * AS(float, (first + 127) << 23) * AS(float, (n - first + 127) << 23);
}

INLINE V(float) small_expm1(V(float) r) {
    FUSED
    const V(float) tail = ((r * (1.f / 5040) + 1.f / 720) * r + 1.f / 120) * r + 1.f / 24;
    return ((tail * r + 1.f / 6) * r + 0.5f) * (r * r) + r;
}

// exp(x) is 2^n times one more than this.
INLINE V(float) split_exp(V(float) x, V(int) *n) {
    FUSED
    const V(float) whole = whole_part(x * M_LOG2E_F, n);
    return small_expm1(x - whole * LOG_2_HIGH - whole * LOG_2_LOW);
}

INLINE V(float) exp_times_power(V(float) x, int power) {
    V(int) n;
    const V(float) small = split_exp(within(x, -110, 100), &n);
    return times_power(small + 1, n + power);
}

INLINE V(float) own_exp(V(float) x) { return exp_times_power(x, 0); }

INLINE V(float) own_exp2(V(float) x) {
    V(int) n;
    x = within(x, -160, 140);
    const V(float) small = small_expm1((x - whole_part(x, &n)) * M_LN2_F);
    return times_power(small + 1, n);
}

// For -20 <= x <= 20.
INLINE V(float) moderate_expm1(V(float) x) {
    FUSED
    V(int) n;
    const V(float) small = split_exp(x, &n), power = AS(float, (n + 127) << 23);
    return small * power + (power - 1);
}

INLINE V(float) own_expm1(V(float) x) {
    FUSED
    V(int) n;
    const V(float) small = split_exp(within(x, -20, 89), &n), half_power = AS(float, (n + 126) << 23);
    return ABS_float(x) < 0x1p-30f ? x : (small * half_power + (half_power - 0.5f)) * 2;
}

INLINE V(float) own_tanh(V(float) x) {
    const V(float) t = moderate_expm1(within(ABS_float(x) * 2, 0, 20));
    return WITH_SIGN_OF(x, t / (t + 2));
}

INLINE V(float) own_cosh(V(float) x) {
    const V(float) h = exp_times_power(ABS_float(x), -1);
    return h + 0.25f / h;
}

INLINE V(float) own_sinh(V(float) x) {
    FUSED
    const V(float) h = exp_times_power(ABS_float(x), -1), z = x * x;
    const V(float) series = (((z * (1.f / 362880) + 1.f / 5040) * z + 1.f / 120) * z + 1.f / 6) * z * x + x;
    return z < 1 ? series : WITH_SIGN_OF(x, h - 0.25f / h);
}

// A positive x is 2^n times this, which lies between the roots of 1/2 and of 2.
INLINE V(float) significand(V(float) x, V(float) *n) {
    const V(int) is_tiny = x < 0x1p-126f, bits = AS(int, is_tiny ? x * 0x1p24f : x), power = (bits - 0x3F3504F3) >> 23;
    *n = CONVERT(float, power - (is_tiny & 24));
    return AS(float, bits - (power << 23));
}

INLINE V(float) log_near_1(V(float) m) {
    FUSED
    const V(float) f = m - 1, s = f / (m + 1), z = s * s;
    const V(float) tail = (((z * (2.f / 9) + 2.f / 7) * z + 2.f / 5) * z + 2.f / 3) * z;
    return f - s * (f - tail);  // since 2 s = f - s f
}

INLINE V(float) with_special_logs(V(float) x, V(float) y) {
    return x > 0 ? (x < INFINITY ? y : x) : (x == 0 ? FLOATS(-INFINITY) : FLOATS(NAN));
}

#define DEFINE_LOG(f, FORMULA)                                  \
    INLINE V(float) own_##f(V(float) x) {                       \
        FUSED                                                   \
        V(float) n;                                             \
        const V(float) small = log_near_1(significand(x, &n));  \
        return with_special_logs(x, FORMULA);                   \
    }
DEFINE_LOG(log, n * LOG_2_HIGH + (n * LOG_2_LOW + small))
DEFINE_LOG(log2, small * M_LOG2E_F + n)
DEFINE_LOG(log10, n * 0x1.344p-2f + (n * 0x1.3509f8p-18f + small * M_LOG10E_F))

// What the sum with 1 loses is added back, to first order.
INLINE V(float) own_log1p(V(float) x) {
    const V(float) u = x + 1;
    return (u == 1) | (x == INFINITY) ? x : own_log(u) + (u > 0 ? (x - (u - 1)) / u : FLOATS(0));
}

INLINE V(float) own_atanh(V(float) x) {
    const V(float) size = ABS_float(x);
    return WITH_SIGN_OF(x, size > 1 ? FLOATS(NAN) : own_log1p(2 * size / (1 - size)) * 0.5f);
}

INLINE V(float) own_pow(V(float) x, V(float) y) {
    FUSED
    V(float) n;
    V(int) power;
    const V(float) size = ABS_float(x), m = significand(size, &n);
    // The quotient is refined once, since dividing doubles is slow.
    const V(double) f = CONVERT(double, m - 1), inverse = CONVERT(double, 1 / (m + 1)), rough = f * inverse;
    const V(double) s = (f - rough * (f + 2)) * inverse + rough, z = s * s;
    const V(float) w = CONVERT(float, z), tail = ((w * (1.f / 11) + 1.f / 9) * w + 1.f / 7) * w + 1.f / 5;
    const V(double) series = ((CONVERT(double, tail) * z + 1. / 3) * z + 1) * s;
    const V(double) log = series * 0x1.71547652b82fep+1 + CONVERT(double, with_special_logs(size, n));
    const V(double) product = log * CONVERT(double, y);
    const V(float) near = CONVERT(float, product), whole = whole_part(within(near, -160, 140), &power);
    const V(float) rest = ABS_float(near) < 161 ? CONVERT(float, product - CONVERT(double, whole)) : FLOATS(0);
    V(float) found = near == near ? times_power(small_expm1(within(rest, -1, 1) * M_LN2_F) + 1, power) : near;
    // From 2^24 up, every float is even.
    const V(float) modest = ABS_float(y) < 0x1p24f ? y : FLOATS(0);
    const V(int) integer = CONVERT(int, modest), is_whole = CONVERT(float, integer) == modest;
    found = (y == 0) | ((size == 1) & ((y == y) | (x == 1))) ? FLOATS(1) : found;
    found = AS(float, AS(int, found) | (AS(int, x) & is_whole & integer << 31));
    return (x < 0) & (x > -INFINITY) & ~is_whole ? FLOATS(NAN) : found;
}

// The root of the exponent's remainder is guessed from the bits, and two of Halley's steps follow.
INLINE V(float) own_cbrt(V(float) x) {
    FUSED
    const V(float) size = ABS_float(x);
    const V(int) is_tiny = size < 0x1p-90f, is_huge = size > 0x1p90f;
    const V(float) a = size * (is_tiny ? FLOATS(0x1p60f) : is_huge ? FLOATS(0x1p-60f) : FLOATS(1));
    V(float) root = AS(float, CONVERT(int, CONVERT(float, AS(int, a)) * (1.f / 3)) + 0x2A510680);
    UNROLL for (int step = 0; step < 2; step++) {
        const V(float) square = root * root;
        root += root * ((a - square * root) / (square * (2 * root) + a));
    }
    root *= is_tiny ? FLOATS(0x1p-20f) : is_huge ? FLOATS(0x1p20f) : FLOATS(1);
    return (size > 0) & (size < INFINITY) ? WITH_SIGN_OF(x, root) : x;
}

// Of what is left after `n` quarter turns. Three floats hold enough of pi / 2 for angles up to 2^13, and only larger
// ones go to the library: beside such an angle, PoCL 3.1 gets a tiny one wrong.
INLINE void sine_and_cosine(V(float) x, V(int) *n, V(float) *sine, V(float) *cosine) {
    FUSED
    const V(float) whole = whole_part(x * M_2_PI_F, n);
    V(float) r = FMA(whole, FLOATS(-0x1.921fb6p0f), x);
    r = FMA(whole, FLOATS(0x1.777a5cp-25f), r);
    r = FMA(whole, FLOATS(0x1.ee59dap-50f), r);
    const V(float) z = r * r;
    *sine = x == 0 ? x : (((z * (1.f / 362880) - 1.f / 5040) * z + 1.f / 120) * z - 1.f / 6) * (z * r) + r;
    *cosine = ((((z * (-1.f / 3628800) + 1.f / 40320) * z - 1.f / 720) * z + 1.f / 24) * z - 0.5f) * z + 1;
}

#define DEFINE_CIRCULAR(f, FORMULA)                                                             \
    INLINE V(float) own_##f(V(float) x) {                                                       \
        V(int) n;                                                                               \
        V(float) sine, cosine;                                                                  \
        sine_and_cosine(x, &n, &sine, &cosine);                                                 \
        const V(int) is_odd = (n & 1) != 0, is_far = ABS_float(x) > 0x1p13f;                    \
        const V(float) found = FORMULA;                                                         \
        return __builtin_expect(is_any(is_far), false) ? (is_far ? CALL(float, f, x) : found) : found; \
    }
DEFINE_CIRCULAR(sin, WITH_SIGN_OF(n << 30, is_odd ? cosine : sine))
DEFINE_CIRCULAR(cos, WITH_SIGN_OF((n + 1) << 30, is_odd ? sine : cosine))
DEFINE_CIRCULAR(tan, (is_odd ? -cosine : sine) / (is_odd ? sine : cosine))

// atan(t) = pi / 4 + atan((t - 1) / (t + 1)) = pi / 2 - atan(1 / t), so the series needs no more than tan(pi / 8).
INLINE V(float) angle(V(float) y, V(float) x) {
    FUSED
    const V(float) sum = y + x, factor = sum > 0x1p100f ? FLOATS(0.25f) : sum < 0x1p-100f ? FLOATS(0x1p40f) : FLOATS(1);
    y *= factor, x *= factor;
    const V(int) is_steep = y > x * 2.41421356f, is_between = y > x * 0.41421356f;
    const V(float) t = (is_steep ? -x : is_between ? y - x : y) / (is_steep ? y : is_between ? y + x : x), z = t * t;
    const V(float) tail = (((z * (1.f / 17) - 1.f / 15) * z + 1.f / 13) * z - 1.f / 11) * z + 1.f / 9;
    const V(float) small = (((tail * z - 1.f / 7) * z + 1.f / 5) * z - 1.f / 3) * (z * t) + t;
    return small + (is_steep ? FLOATS(M_PI_2_F) : is_between ? FLOATS(M_PI_4_F) : FLOATS(0));
}

INLINE V(float) own_atan(V(float) x) { return WITH_SIGN_OF(x, angle(ABS_float(x), FLOATS(1))); }

INLINE V(float) own_atan2(V(float) y, V(float) x) {
    const V(float) up = ABS_float(y), across = ABS_float(x);
    V(float) found = up == across ? (up == 0 ? FLOATS(0) : FLOATS(M_PI_4_F)) : angle(up, across);
    return WITH_SIGN_OF(y, AS(int, x) < 0 ? M_PI_F - found : found);
}
#endif
