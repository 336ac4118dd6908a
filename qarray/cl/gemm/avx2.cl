// The step of microkernel.cl on AVX2: sums += a[0] * b[0] + a[1] * b[1], with `a` gathered as int16.
//
// pmaddwd multiplies pairs of int16 and adds each pair into an int32, so nothing saturates. (pmaddubsw is
// faster, but clips its sums to 16 bits.) Twelve registers hold 6 x 16 sums, two hold the panel's next pair
// of rows, and two are left for a broadcast pair of `a` and a product.

#define RUN 2
#define HELD_ROWS 6

typedef struct { short16 left, right; } Columns;
typedef short shorts __attribute__((vector_size(32)));

INLINE Columns load_columns(B_SPACE const B_CODE *p) {
    B_SPACE const V(B_CODE) *halves = (B_SPACE const V(B_CODE) *)p;
    return (Columns){CONVERT(short, halves[0]), CONVERT(short, halves[1])};
}

INLINE int8 dot_pairs(int8 pairs, short16 columns) {
    return as_int8(__builtin_ia32_pmaddwd256((shorts)as_short16(pairs), (shorts)columns));
}

INLINE int16 add_lanes(int16 sums, int16 pairs, Columns columns) {
    return sums + (int16)(dot_pairs(pairs.lo, columns.left), dot_pairs(pairs.hi, columns.right));
}

INLINE int16 add_dots(int16 sums, int word, Columns columns) { return add_lanes(sums, (int16)word, columns); }
