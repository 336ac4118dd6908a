// The step of microkernel.cl on NEON's dot product: sums += a[0] * b[0] + ... + a[3] * b[3].
//
// sdot and udot multiply bytes of one sign, so `a` is shifted to the sign that `b` has. Twenty-four registers hold
// 6 x 16 sums, four hold the panel's next rows, and one a broadcast word of `a`.

#define RUN 4
#define HELD_ROWS 6

typedef int16 Columns;

INLINE Columns load_columns(B_SPACE const B_CODE *p) { return *(B_SPACE const int16 *)p; }

// PoCL may compile for a generic Armv8.0, whose assembler silently drops these instructions. So they are written as
// their encodings, and a symbol for each register's name gives its number.
#if B_SIGNED
#define OPCODE "0x4e809400"
#else
#define OPCODE "0x6e809400"
#endif
#define NUMBER_REGISTERS                                                                                   \
    ".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n" \
    ".set .Lnumber_v\\n, \\n\n"                                                                            \
    ".endr\n"
#define DOT(sums, b, a) ".inst " OPCODE " | .Lnumber_%" #sums " | (.Lnumber_%" #b " << 5) | (.Lnumber_%" #a " << 16)\n"

INLINE int16 add_lanes(int16 sums, int16 words, Columns columns) {
    int4 s0 = sums.lo.lo, s1 = sums.lo.hi, s2 = sums.hi.lo, s3 = sums.hi.hi;
    __asm__(NUMBER_REGISTERS DOT(0, 4, 8) DOT(1, 5, 9) DOT(2, 6, 10) DOT(3, 7, 11)
            : "+&w"(s0), "+&w"(s1), "+&w"(s2), "+&w"(s3)
            : "w"(columns.lo.lo), "w"(columns.lo.hi), "w"(columns.hi.lo), "w"(columns.hi.hi),
              "w"(words.lo.lo), "w"(words.lo.hi), "w"(words.hi.lo), "w"(words.hi.hi));
    return (int16)(s0, s1, s2, s3);
}

INLINE int16 add_dots(int16 sums, int word, Columns columns) { return add_lanes(sums, (int16)word, columns); }
