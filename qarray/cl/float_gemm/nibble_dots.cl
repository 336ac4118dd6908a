// Sums of products of signed bytes with nibbles, each in a byte of its own, on x86. With VNNI it follows vnni.cl.
//
//     Dots add_lanes(dots, a word of signed bytes for each lane, a word of nibbles for each)
//     Dots add_dots(dots, one word for all lanes, nibbles)
//
// Dots start as NO_DOTS, and their WHOLE is taken after at most DOTS_DEPTH products.

#ifdef HAS_VNNI
typedef int16 Dots;
#define DOTS_DEPTH BLOCK
#define NO_DOTS (Dots)0
#define WHOLE(dots) (dots)
#else
// Eight times two products of a nibble and a byte stay within 16 bits.
typedef struct { short16 left, right; } Dots;
typedef char bytes __attribute__((vector_size(32)));
typedef short shorts __attribute__((vector_size(32)));
#define HELD_ROWS 4
#define DOTS_DEPTH 32
#define NO_DOTS (Dots){(short16)0, (short16)0}
#define PAIRS(b, a) as_short16(__builtin_ia32_pmaddubsw256((bytes)(b), (bytes)(a)))
#define ADD_PAIRS(x) as_int8(__builtin_ia32_pmaddwd256((shorts)(x), (shorts)(short16)1))
#define WHOLE(dots) (int16)(ADD_PAIRS((dots).left), ADD_PAIRS((dots).right))

INLINE Dots add_lanes(Dots sums, int16 words, int16 columns) {
    sums.left += PAIRS(columns.lo, words.lo), sums.right += PAIRS(columns.hi, words.hi);
    __asm__("" : "+x"(sums.left), "+x"(sums.right));  // in any other order, the registers run out
    return sums;
}

INLINE Dots add_dots(Dots sums, int word, int16 columns) { return add_lanes(sums, (int16)word, columns); }
#endif
