// The step of microkernel.cl on cl_khr_integer_dot_product: sums += a[0] * b[0] + ... + a[3] * b[3].
//
// As for VNNI, the host gives `a` the sign that `b` lacks.

#define RUN 4
#define HELD_ROWS 6

typedef V(uint) Columns;

INLINE Columns load_columns(global const B_CODE *p) { return *(global const Columns *)p; }

INLINE V(int) add_dots(V(int) sums, int word, Columns columns) {
    UNROLL for (int j = 0; j < LANES; j++)
#if B_SIGNED
        LANE(int, sums, j) += dot_4x8packed_us_int((uint)word, LANE(uint, columns, j));
#else
        LANE(int, sums, j) += dot_4x8packed_su_int((uint)word, LANE(uint, columns, j));
#endif
    return sums;
}
