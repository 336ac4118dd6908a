// The step of microkernel.cl on VNNI: sums += a[0] * b[0] + ... + a[3] * b[3].
//
// vpdpbusd multiplies unsigned bytes by signed ones, so `a` is shifted to the sign that `b` lacks. It is written
// as assembly because PoCL compiles for a generic CPU, which need not have it.

#define RUN 4
#ifndef B_CODE  // any other kernel has its own panels, of unsigned bytes
#define B_CODE uchar
#define B_SPACE
#endif
// With WORD_PAIRS it is vpdpwssd, which multiplies pairs of int16.
#if WORD_PAIRS
#define MNEMONIC "vpdpwssd"
#else
#define MNEMONIC "vpdpbusd"
#endif

typedef int16 Columns;

INLINE Columns load_columns(B_SPACE const B_CODE *p) { return *(B_SPACE const int16 *)p; }

#if B_SIGNED
#define DOT(name, sums, a, b) __asm__(name " %2, %1, %0" : "+" REGISTER(sums) : REGISTER(a), REGISTER(b))
#else
#define DOT(name, sums, a, b) __asm__(name " %2, %1, %0" : "+" REGISTER(sums) : REGISTER(b), REGISTER(a))
#endif

#if defined(HAS_AVX512_VNNI) && defined(__AVX512F__)
#define HELD_ROWS 12
#define PANELS MOST_PANELS
#define REGISTER "v"

INLINE int16 add_lanes(int16 sums, int16 words, Columns columns) {
    DOT(MNEMONIC, sums, words, columns);
    return sums;
}
#else
#define HELD_ROWS 6
#define REGISTER "x"
#ifdef HAS_AVX512_VNNI
#define INSTRUCTION MNEMONIC
#else
#define INSTRUCTION "%{vex%} " MNEMONIC
#endif

INLINE int16 add_lanes(int16 sums, int16 words, Columns columns) {
    int8 left = sums.lo, right = sums.hi;
    DOT(INSTRUCTION, left, words.lo, columns.lo);
    DOT(INSTRUCTION, right, words.hi, columns.hi);
    return (int16)(left, right);
}
#endif

INLINE int16 add_dots(int16 sums, int word, Columns columns) { return add_lanes(sums, (int16)word, columns); }
