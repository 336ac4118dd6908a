// Makes the panels of microkernel.cl from a matrix as it lies, a SLAB of columns and a K_BLOCK at a time.
//
// With K_CONTIGUOUS a column's codes lie side by side, and columns are b_pitch apart; otherwise rows do and are. Codes
// have B_BITS bits. What a slab has past the matrix's last column or row is any code: it meets zeros, or is dropped.

typedef ulong __attribute__((aligned(1))) EightBytes;

#define BYTE_OF(at) ((at) * B_BITS >> 3)
#define SIGN_EXTENDED(x) (B_BITS < 8 && B_SIGNED ? (x ^ (uchar)(1 << B_BITS - 1)) - (uchar)(1 << B_BITS - 1) : x)

// `name` gives the `n` codes from a byte on, each in a byte of its own. Codes that share a byte move apart by halves.
#if B_BITS == 2
#define SPREAD uint
#else
#define SPREAD ushort
#endif
#define DEFINE_UNPACKING(name, T, n)                                                   \
    INLINE T name(global const uchar *p) {                                             \
        typedef uchar __attribute__((ext_vector_type(n / sizeof(SPREAD)))) Bytes;      \
        typedef SPREAD __attribute__((ext_vector_type(n / sizeof(SPREAD)))) Spread;    \
        typedef Bytes __attribute__((aligned(1))) UnalignedBytes;                      \
        typedef T __attribute__((aligned(1))) Unaligned;                               \
        if (B_BITS == 8) return *(global const Unaligned *)p;                          \
        Spread x = __builtin_convertvector(*(global const UnalignedBytes *)p, Spread); \
        if (B_BITS == 2) x = (x | x << (SPREAD)12) & (SPREAD)0x000f000f;               \
        x = (x | x << (SPREAD)(8 - B_BITS)) & (SPREAD)(0x01010101u * ((1 << B_BITS) - 1)); \
        return SIGN_EXTENDED(__builtin_astype(x, T));                                  \
    }
DEFINE_UNPACKING(sixteen_codes, uchar16, 16)

// Sixteen codes from `at` on, of which `count` must be there to read. Only nibbles may start inside a byte.
INLINE uchar16 codes_at(global const B_CODE *b, long at, long count) {
    global const uchar *p = (global const uchar *)b + BYTE_OF(at);
    uchar16 x = 0;
    if (count < 16 && !IS_WITHIN_PAGE(p, 16)) {
        ROLLED for (int i = 0; i < count; i++)
            LANE(uchar, x, i) = (uchar)b[BYTE_OF(at + i)] >> ((at + i) * B_BITS & 7) & (1 << B_BITS) - 1;
    } else if (B_BITS == 4) {
        const ulong word = *(global const EightBytes *)p;
        const uchar8 even = as_uchar8(at & 1 ? word >> 4 | (ulong)p[8] << 60 : word), odd = even >> (uchar)4;
        x.even = even & (uchar)15, x.odd = odd;
    } else {
        return sixteen_codes(p);
    }
    return SIGN_EXTENDED(x);
}

#define PANEL_CODES (LANES * K_BLOCK + 64)

// Weights that are used again and again come packed as well, by keep.cl. Their panels come in fours.
#define IS_KEPT(kept) (*(global const int *)(kept) != 0)
#define KEPT_PITCH (LANES * CEIL_DIV(p.depth, 64) * 64 + 64)

INLINE const B_CODE *kept_panel(const Problem p, global const uchar *kept, const Tile tile, int j, int first) {
    const long panel = tile.matrix * CEIL_DIV(p.columns, 4 * LANES) * 4 + (tile.column + j) / LANES;
    return (const B_CODE *)(size_t)(kept + 64 + panel * KEPT_PITCH + first * LANES);
}

// Rows of weights may all fall in one set of the first cache, so they are fetched into the second.
#define FETCH_CODES(at) \
    __builtin_prefetch((const char *)(size_t)(b + BYTE_OF(at)), 0, 2 + K_CONTIGUOUS)

#if K_CONTIGUOUS
#define PACKS_LINES 0
DEFINE_TRANSPOSE(transpose_words, uint8)

// 32 values of k for 8 columns. `count` is a constant where it is 32.
INLINE void pack_square(global const B_CODE *b, const long *lines, long k, long count, uchar *to) {
    uint8 x[8];
    UNROLL for (int i = 0; i < 8; i++) {
        const uchar16 later = count > 16 ? codes_at(b, lines[i] + k + 16, count - 16) : (uchar16)0;
        x[i] = (uint8)(as_uint4(codes_at(b, lines[i] + k, count)), as_uint4(later));
    }
    transpose_words(x);
    UNROLL for (int i = 0; i < 8; i++) {
        uchar *word = to + (k + 4 * i) * LANES;
        if (RUN == 4) *(uint8 *)word = x[i];
        else *(ushort8 *)word = as_ushort16(x[i]).even, *(ushort8 *)(word + 2 * LANES) = as_ushort16(x[i]).odd;
    }
}

INLINE void pack_slab(const Problem p, global const B_CODE *b, long corner, int length, int width, uchar *slab,
                      long apart) {
    ROLLED for (int j = 0; j < width; j += 8) {
        uchar *to = slab + j / LANES * apart + j % LANES * RUN;
        long lines[8], k = 0;
        UNROLL for (int i = 0; i < 8; i++) lines[i] = corner + min(j + i, width - 1) * p.b_pitch;
        ROLLED for (; k + 32 <= length; k += 32) {
            UNROLL for (int i = 0; i < 4; i++) FETCH_CODES(lines[i] + (k & 32 ? 12 : 8) * p.b_pitch + k);
            pack_square(b, lines, k, 32, to);
        }
        if (k < length) pack_square(b, lines, k, length - k, to);
    }
}
#else
INLINE void pack_word(global const B_CODE *b, const long *lines, long j, long count, uchar *to) {
    ushort16 pairs[RUN / 2];
    UNROLL for (int i = 0; i < RUN / 2; i++) {
        const uchar16 x = codes_at(b, lines[2 * i] + j, count), y = codes_at(b, lines[2 * i + 1] + j, count);
        pairs[i] = INTERLEAVE(ushort16, x, y);
    }
#if RUN == 4
    *(uint16 *)to = INTERLEAVE(uint16, pairs[0], pairs[1]);
#else
    *(ushort16 *)to = pairs[0];
#endif
}

// The same for four vectors of columns. AVX-512 takes whole cache lines, which it interleaves within each 16 bytes.
#if defined(__AVX512BW__) && RUN == 4 && B_BITS == 8
#define PACKS_LINES 1
typedef uint16 __attribute__((aligned(1))) Line;
typedef uchar __attribute__((ext_vector_type(64))) LineOfBytes;
typedef ushort __attribute__((ext_vector_type(32))) LineOfPairs;
#define TURNS_4(i, n) i, i + n, i + 1, i + n + 1, i + 2, i + n + 2, i + 3, i + n + 3
#define TURNS_8(i, n) TURNS_4(i, n), TURNS_4(i + 4, n)
#define UNPACK(T, TURNS, n, x, y, h)                                                                   \
    __builtin_astype(__builtin_shufflevector(__builtin_astype(x, T), __builtin_astype(y, T),           \
                                             TURNS(h * n / 8, n), TURNS((h + 2) * n / 8, n),           \
                                             TURNS((h + 4) * n / 8, n), TURNS((h + 6) * n / 8, n)), int16)

INLINE void pack_words(global const B_CODE *b, const long *lines, long j, V(int) *to, int step) {
    uint16 x[4];
    UNROLL for (int i = 0; i < 4; i++) {
        x[i] = (*(global const Line *)(b + lines[i] + j)).s048c159d26ae37bf;
        __asm__("" : "+v"(x[i]));  // merged with what follows, the shuffle would be slower
    }
#define PAIRS(i, h) UNPACK(LineOfBytes, TURNS_8, 64, x[i], x[i + 1], h)
    const int16 pairs[2][2] = {{PAIRS(0, 0), PAIRS(2, 0)}, {PAIRS(0, 1), PAIRS(2, 1)}};
    UNROLL for (int h = 0; h < 2; h++) {
        to[2 * h * step] = UNPACK(LineOfPairs, TURNS_4, 32, pairs[h][0], pairs[h][1], 0);
        to[(2 * h + 1) * step] = UNPACK(LineOfPairs, TURNS_4, 32, pairs[h][0], pairs[h][1], 1);
    }
}
#else
#define PACKS_LINES 0
#endif

// Rows are fetched this many ahead.
#define AHEAD 16

INLINE void pack_slab(const Problem p, global const B_CODE *b, long corner, int length, int width, uchar *slab,
                      long apart) {
    ROLLED for (int k = 0; k < length; k += RUN) {
        uchar *to = slab + k * LANES;
        long lines[RUN], j = 0;
        UNROLL for (int i = 0; i < RUN; i++) lines[i] = corner + min(k + i, length - 1) * p.b_pitch;
        ROLLED for (; j + 4 * LANES <= width; j += 4 * LANES) {
            UNROLL for (int i = 0; i < RUN; i++) FETCH_CODES(lines[i] + AHEAD * p.b_pitch + j);
#if PACKS_LINES
            pack_words(b, lines, j, (V(int) *)to, apart / 64), to += 4 * apart;
#else
            UNROLL for (int i = 0; i < 4; i++, to += apart) pack_word(b, lines, j + i * LANES, LANES, to);
#endif
        }
        UNROLL for (int i = 0; i < RUN; i++) FETCH_CODES(lines[i] + AHEAD * p.b_pitch + width - 1);
        ROLLED for (; j < width; j += LANES, to += apart) pack_word(b, lines, j, width - j, to);
    }
}
#endif
