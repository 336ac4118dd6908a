// Makes the panels of blocks.cl from 4-bit weights as they lie:
//
//     [panel][k / 8][LANES columns] words, each with eight codes in the order of k, which count from 0
//
// With K_CONTIGUOUS a column's codes lie side by side, and columns are `pitch` apart; otherwise rows do and are. What a
// panel has past the matrix's last column or row is any code: it meets zeros, or is dropped.

typedef struct { long start, step, pitch, columns, depth; } Codes;
typedef uchar16 __attribute__((aligned(1))) Sixteen;

#define FETCH(at) __builtin_prefetch((const char *)(size_t)(b + ((at) >> 1)), 0, 2 + K_CONTIGUOUS)
#define FROM_ZERO(x) ((x) ^ (NIBBLES_SIGNED ? 0x88888888u : 0))

// 32 codes from `at` on, of which `count` must be there to read. Only with ODD may they start inside a byte.
INLINE uchar16 nibbles_at(global const uchar *b, long at, long count) {
    global const uchar *p = b + (at >> 1);
    uchar16 x = 0;
    if (count < 32 && (count <= 0 || !IS_WITHIN_PAGE(p, 17))) {
        ROLLED for (int i = 0; i < count; i++)
            LANE(uchar, x, i / 2) |= (b[(at + i) >> 1] >> 4 * ((at + i) & 1) & 15) << 4 * (i & 1);
        return x;
    }
    const ulong odd = ODD ? at & 1 : 0;
    const ulong2 early = as_ulong2(*(global const Sixteen *)p), late = as_ulong2(*(global const Sixteen *)(p + odd));
    return as_uchar16(early >> 4 * odd | late << 4 * odd);
}

#if K_CONTIGUOUS
DEFINE_TRANSPOSE(transpose_words, uint8)

INLINE void pack_square(global const uchar *b, const long *lines, long k, long count, uint8 *to) {
    uint8 x[8];
    UNROLL for (int i = 0; i < 8; i++)
        x[i] = (uint8)(as_uint4(nibbles_at(b, lines[i] + k, count)),
                       as_uint4(nibbles_at(b, lines[i] + k + 32, count - 32)));
    transpose_words(x);
    UNROLL for (int i = 0; i < 8; i++) to[k / 4 + 2 * i] = FROM_ZERO(x[i]);
}

// The panels are `apart`.
INLINE void pack_slab(global const uchar *b, long corner, long pitch, long length, int width, V(uint) *slab,
                      long apart) {
    ROLLED for (int j = 0; j < width; j += 8) {
        uint8 *to = (uint8 *)(slab + j / LANES * apart) + j / 8 % 2;
        long lines[8], k = 0;
        UNROLL for (int i = 0; i < 8; i++) lines[i] = corner + min(j + i, width - 1) * pitch;
        ROLLED for (; k + 64 <= length; k += 64) {
            UNROLL for (int i = 0; i < 4; i++) FETCH(lines[i] + (k & 64 ? 36 : 32) * pitch + k);
            pack_square(b, lines, k, 64, to);
        }
        if (k < length) pack_square(b, lines, k, length - k, to);
    }
}
#else
// Eight rows of 32 columns. The even rows give the low nibbles of each byte.
INLINE void pack_words(global const uchar *b, const long *lines, long j, long count, V(uint) *to, long apart) {
    uint16 x[2];
    UNROLL for (int h = 0; h < 2; h++) {
        ushort16 pairs[2];
        UNROLL for (int i = 0; i < 2; i++)
            pairs[i] = INTERLEAVE(ushort16, nibbles_at(b, lines[4 * i + h] + j, count),
                                  nibbles_at(b, lines[4 * i + h + 2] + j, count));
        x[h] = FROM_ZERO(INTERLEAVE(uint16, pairs[0], pairs[1]));
    }
    const uint16 even = (x[0] & 0x0f0f0f0fu) | (x[1] << 4 & 0xf0f0f0f0u);
    const uint16 odd = (x[0] >> 4 & 0x0f0f0f0fu) | (x[1] & 0xf0f0f0f0u);
    to[0] = ((uint16)(even.lo, odd.lo)).s08192a3b4c5d6e7f, to[apart] = ((uint16)(even.hi, odd.hi)).s08192a3b4c5d6e7f;
}

INLINE void pack_slab(global const uchar *b, long corner, long pitch, long length, int width, V(uint) *slab,
                      long apart) {
    ROLLED for (long k = 0; k < length; k += 8) {
        long lines[8];
        UNROLL for (int i = 0; i < 8; i++) lines[i] = corner + min(k + i, length - 1) * pitch, FETCH(lines[i] + 256);
        int j = 0;
        ROLLED for (; j + 32 <= width; j += 32) pack_words(b, lines, j, 32, slab + j / LANES * apart + k / 8, apart);
        if (j < width) pack_words(b, lines, j, width - j, slab + j / LANES * apart + k / 8, apart);
    }
}
#endif

// Weights that are used again and again are `kept` as panels, in pairs, after a line whose first word is 1.
#define IS_KEPT(kept) (*(global const int *)(kept) != 0)
#define KEPT_PITCH (CEIL_DIV(codes.depth, 256) * 32 + 1)

INLINE V(uint) *kept_panel(const Codes codes, global const uchar *kept, long matrix, long column) {
    return (V(uint) *)(size_t)kept + 1 + (matrix * CEIL_DIV(codes.columns, 32) * 2 + column / LANES) * KEPT_PITCH;
}

#ifdef KEEPS
kernel void keep(SLICE, const Codes codes, global const uchar *restrict b, global uchar *restrict kept) {
    RETURN_IF_IDLE;
    const long across = CEIL_DIV(codes.columns, 128), matrix = GROUP_ID / across, column = GROUP_ID % across * 128;
    const long corner = codes.start + matrix * codes.step + column * (K_CONTIGUOUS ? codes.pitch : 1);
    if (GROUP_ID == 0) *(global int *)kept = 1;
    pack_slab(b, corner, codes.pitch, codes.depth, min(128L, codes.columns - column),
              kept_panel(codes, kept, matrix, column), KEPT_PITCH);
}
#endif
