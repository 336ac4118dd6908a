// Transposes 8 x 8 elements in registers: two rounds that interleave within each half of a vector, and one that
// exchanges halves.
#define DEFINE_TRANSPOSE(name, T)                                                                     \
    INLINE void name(T *x) {                                                                          \
        T y[8], z[8];                                                                                 \
        UNROLL for (int i = 0; i < 8; i += 2) {                                                       \
            const T p = x[i], q = x[i + 1];                                                           \
            y[i] = (T)(p.s0, q.s0, p.s1, q.s1, p.s4, q.s4, p.s5, q.s5);                               \
            y[i + 1] = (T)(p.s2, q.s2, p.s3, q.s3, p.s6, q.s6, p.s7, q.s7);                           \
        }                                                                                             \
        UNROLL for (int i = 0; i < 4; i++) {                                                          \
            const T p = y[i / 2 * 4 + i % 2], q = y[i / 2 * 4 + i % 2 + 2];                           \
            z[2 * i] = (T)(p.s01, q.s01, p.s45, q.s45), z[2 * i + 1] = (T)(p.s23, q.s23, p.s67, q.s67); \
        }                                                                                             \
        UNROLL for (int i = 0; i < 4; i++) x[i] = (T)(z[i].lo, z[i + 4].lo), x[i + 4] = (T)(z[i].hi, z[i + 4].hi); \
    }

// The 16 lanes of x and of y by turns, as a T. Only Clang has it.
#define INTERLEAVE(T, x, y)                                                                                          \
    __builtin_astype(__builtin_shufflevector(x, y, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23, 8, 24, 9, \
                                             25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31), T)
