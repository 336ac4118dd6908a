// float32 division and square roots, correctly rounded on every device.
//
// OpenCL lets both be a few ulps off, and flush subnormals. Unless the driver has promised better and shown it
// (HAS_DIVIDE), its result is only an estimate of the 25 leading bits. The remainder of that estimate is small, so
// 32-bit integers hold it exactly even though its terms wrap; it corrects the estimate and settles the rounding.
// The estimate may be 12 ulps off. OpenCL requires float64 to be correctly rounded.

#define DIVIDE_double(x, y) ((x) / (y))
#define SQRT_double(x) CALL(double, sqrt, x)

#ifdef HAS_DIVIDE
#define DIVIDE_float(x, y) ((x) / (y))
#define SQRT_float(x) CALL(float, sqrt, x)
#else
#define INFINITE_BITS 0x7f800000
#define NAN_BITS 0x7fc00000

// digits * 2^(exponent - 150), with digits in 2^23 .. 2^24.
typedef struct { V(int) digits, exponent; } Unpacked;

INLINE Unpacked unpacked(V(int) magnitude) {
    const V(int) is_subnormal = magnitude < 0x800000;
    const V(int) bits = is_subnormal ? AS(int, CONVERT(float, magnitude)) : magnitude;
    return (Unpacked){(bits & 0x7fffff) | 0x800000, (bits >> 23) - (is_subnormal & 149)};
}

// The bits of the float nearest to digits * 2^(exponent - 151), with digits in 2^24 .. 2^25.
// Where `inexact` is set, the true value is a little more.
INLINE V(int) packed(V(int) digits, V(int) inexact, V(int) exponent) {
    const V(int) lost = exponent > 0 ? SPLAT(int, 0) : exponent > -25 ? 1 - exponent : SPLAT(int, 26);
    const V(int) all = digits << 1 | (inexact & 1), dropped = lost + 2;
    const V(int) kept = (all + (SPLAT(int, 2) << lost) - 1 + (all >> dropped & 1)) >> dropped;
    const V(int) field = exponent > 0 ? (exponent - 1) & 255 : SPLAT(int, 0);
    return exponent > 254 ? SPLAT(int, INFINITE_BITS) : (field << 23) + kept;
}

// (x << shift) - a * b
INLINE V(int) remainder_of(V(int) x, int shift, V(int) a, V(int) b) {
    return AS(int, (AS(uint, x) << shift) - AS(uint, a) * AS(uint, b));
}

// For x within 256 of zero.
INLINE V(int) roughly_nearest(V(float) x) { return CONVERT(int, x + 256.5f) - 256; }

INLINE V(float) DIVIDE_float(V(float) x, V(float) y) {
    const V(int) top = AS(int, x) & 0x7fffffff, bottom = AS(int, y) & 0x7fffffff;
    const Unpacked a = unpacked(top), b = unpacked(bottom);
    const V(int) is_less = a.digits < b.digits, n = is_less ? a.digits << 1 : a.digits, d = b.digits;
    const V(float) reciprocal = 1.0f / CONVERT(float, d);
    V(int) q = CONVERT(int, CONVERT(float, n) * reciprocal * 0x1p24f);
    q += roughly_nearest(CONVERT(float, remainder_of(n, 24, q, d)) * reciprocal);
    const V(int) rest = remainder_of(n, 24, q, d);
    V(int) bits = packed(q + (rest < 0), rest != 0, a.exponent - b.exponent + 127 + is_less);

    const V(int) vanishes = (top == 0) | (bottom == INFINITE_BITS), diverges = (top == INFINITE_BITS) | (bottom == 0);
    bits = diverges ? SPLAT(int, INFINITE_BITS) : bits & ~vanishes;
    const V(int) is_nan = (vanishes & diverges) | (top > INFINITE_BITS) | (bottom > INFINITE_BITS);
    bits = is_nan ? SPLAT(int, NAN_BITS) : bits;
    return AS(float, bits | ((AS(int, x) ^ AS(int, y)) & ~0x7fffffff));
}

INLINE V(float) SQRT_float(V(float) x) {
    const V(int) given = AS(int, x), magnitude = given & 0x7fffffff;
    const Unpacked a = unpacked(magnitude);
    const V(int) power = a.exponent - 127, n = a.digits << (power & 1);
    const V(float) square = CONVERT(float, n) * 0x1p25f, estimate = CALL(float, sqrt, square);
    V(int) root = CONVERT(int, estimate);
    root += roughly_nearest(CONVERT(float, remainder_of(n, 25, root, root)) / (2 * estimate));
    const V(int) rest = remainder_of(n, 25, root, root);
    const V(int) bits = packed(root + (rest < 0), rest != 0, (power >> 1) + 127);
    const V(int) is_own_root = (magnitude == 0) | (given >= INFINITE_BITS);
    return AS(float, is_own_root ? given : given < 0 ? SPLAT(int, NAN_BITS) : bits);
}
#endif

// Division by one number, where the quotient matters only between 2^-20 and 2^20. Given the nearest float to 1 / y,
// one correction makes x / y correctly rounded (Brisebarre, Muller and Raina), as long as nothing overflows or
// underflows. That is far quicker than the above, and than NVIDIA's own division, which is slow above all for zeros.
#if defined(HAS_NVIDIA) || !defined(HAS_DIVIDE)
INLINE V(float) SMALL_DIVIDE(V(float) x, V(float) divisors) {
    const V(float) y = divisors.s0;
    if (y.s0 < 0x1p-60f || y.s0 > 0x1p60f) return DIVIDE_float(x, y);
    const V(float) reciprocal = DIVIDE_float(SPLAT(float, 1), y), estimate = x * reciprocal;
    const V(float) above = AT_LEAST(float, estimate, SPLAT(float, -0x1p30f));
    const V(float) q = AT_MOST(float, above, SPLAT(float, 0x1p30f)), rest = FMA(-q, y, x);
    return FMA(rest, reciprocal, q);
}
#else
#define SMALL_DIVIDE DIVIDE_float
#endif
