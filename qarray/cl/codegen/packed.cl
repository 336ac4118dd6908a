// The loads and stores of codes that share bytes. See access.cl.
//
// Code `at` has `bits` bits from bit `at * bits` on, counting from the first byte's lowest. `sign` is its top bit if it
// is signed, and otherwise 0. An output whose rows and vectors are whole bytes is stored as runs. In any other the rest
// of a byte may belong to another work-item, so the host calls it strided, and all of it is written by atomics.

// Nibbles have their own, quicker forms.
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

INLINE int read_bits(global const uchar *p, long at, const int bits, const int sign) {
    const long first = at * bits;
    const int both = p[first >> 3] | p[(first + bits - 1) >> 3] << 8;
    return ((both >> (first & 7) & ((1 << bits) - 1)) ^ sign) - sign;
}

INLINE void write_bits(global uchar *p, long at, int x, const int bits) {
    const long first = at * bits;
    const ulong mask = ((1UL << bits) - 1) << (first & 31), placed = (ulong)x << (first & 31) & mask;
    volatile global uint *word = (volatile global uint *)p + (first >> 5);
    atomic_and(word, ~(uint)mask), atomic_or(word, (uint)placed);
    if (mask >> 32) atomic_and(word + 1, ~(uint)(mask >> 32)), atomic_or(word + 1, (uint)(placed >> 32));
}

// A vector's codes, which start at bit `skip` of the first byte. Only their own bytes are read.
INLINE V(int) load_bits(global const uchar *p, int skip, const int bits, const int sign) {
    V(int) x;
#if defined(HAS_POCL) && LANES == 16
    // Each lane gets the word that holds its four codes, and shifts its own to the top.
    if (skip == 0 && bits == 1) return (V(int))(p[0] | p[1] << 8) >> LANE_NUMBERS & 1;
    if (skip == 0) {
#define BYTE_OF(four) (4 * (four) * bits / 8 < 2 * bits - 4 ? 4 * (four) * bits / 8 : 2 * bits - 4)
        const int16 bytes = (int16)((int4)BYTE_OF(0), (int4)BYTE_OF(1), (int4)BYTE_OF(2), (int4)BYTE_OF(3));
        x = (int16)(WORD_AT(BYTE_OF(0)), WORD_AT(BYTE_OF(1)), WORD_AT(BYTE_OF(2)), WORD_AT(BYTE_OF(3)));
        x <<= 32 + 8 * bytes - (LANE_NUMBERS + 1) * bits;
        return sign ? x >> (32 - bits) : as_int16(as_uint16(x) >> (32 - bits));
    }
#endif
    UNROLL for (int i = 0; i < LANES; i++) {
        const int first = skip + i * bits;
        LANE(int, x, i) = (p[first >> 3] | p[(first + bits - 1) >> 3] << 8) >> (first & 7);
    }
    return ((x & ((1 << bits) - 1)) ^ sign) - sign;
}

INLINE void store_bits(global uchar *p, int count, V(int) x, const int bits) {
    UNROLL for (int first = 0; first < LANES; first += 8) {
        ulong eight = 0;
        UNROLL for (int i = 0; i < 8 && i < LANES; i++)
            eight |= (ulong)(LANE(int, x, first + i) & ((1 << bits) - 1)) << i * bits;
        UNROLL for (int i = 0; i < bits; i++)
            if (first * bits + 8 * i < count * bits) p[first / 8 * bits + i] = eight >> 8 * i;
    }
}

#define DEFINE_PACKED_RUNS(T, bits, sign, access, skip)                                                 \
    INLINE V(int) load_##access##_##T(global const T *p, index at, int count) {                         \
        if (count < LANES) return load_partial_##T(p, at, 1, count);                                    \
        return load_bits(p + ((long)at * bits >> 3), skip, bits, sign);                                 \
    }                                                                                                   \
    INLINE void store_##access##_##T(global T *p, index at, int count, V(int) x) {                      \
        store_bits(p + ((long)at * bits >> 3), count, x, bits);                                         \
    }
#define DEFINE_PACKED_ACCESS(T, bits, sign)                                                             \
    typedef uchar T;                                                                                    \
    INLINE int read_##T(global const T *p, long at) { return read_bits(p, at, bits, sign); }            \
    INLINE void write_##T(global T *p, long at, int x) { write_bits(p, at, x, bits); }                  \
    DEFINE_LANE_ACCESS(T, int)                                                                          \
    DEFINE_PACKED_RUNS(T, bits, sign, run, (at & 7) * bits & 7)                                         \
    DEFINE_PACKED_RUNS(T, bits, sign, aligned, 0)
