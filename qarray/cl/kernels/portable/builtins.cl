// The built-in functions that the kernels call, for PoCL. Its own header declares every one that OpenCL has, and
// reading that takes longer than compiling a kernel. If a program fails to build without it, it is used after all.

#define BUILTIN __attribute__((overloadable))
#define PURE __attribute__((overloadable, const))

size_t PURE get_global_id(uint);
size_t PURE get_local_id(uint);
size_t PURE get_group_id(uint);
size_t PURE get_num_groups(uint);
void BUILTIN __attribute__((convergent)) barrier(cl_mem_fence_flags);

#define DECLARE_ORDER(T) T PURE min(T, T); T PURE max(T, T);
DECLARE_ORDER(int) DECLARE_ORDER(uint) DECLARE_ORDER(long) DECLARE_ORDER(ulong)
uint BUILTIN atomic_and(volatile global uint *, uint);
uint BUILTIN atomic_or(volatile global uint *, uint);

#define DECLARE_MATH(T)                                                                                    \
    T PURE floor(T), PURE ceil(T), PURE trunc(T), PURE rint(T), PURE fabs(T), PURE sqrt(T), PURE cbrt(T);  \
    T PURE exp(T), PURE exp2(T), PURE expm1(T), PURE log(T), PURE log2(T), PURE log10(T), PURE log1p(T);   \
    T PURE sin(T), PURE cos(T), PURE tan(T), PURE sinh(T), PURE cosh(T), PURE tanh(T);                     \
    T PURE asin(T), PURE acos(T), PURE atan(T), PURE asinh(T), PURE acosh(T), PURE atanh(T);               \
    T PURE atan2(T, T), PURE hypot(T, T), PURE pow(T, T), PURE fmod(T, T), PURE copysign(T, T);
#define DECLARE_MOVES(T, n)                             \
    T##n BUILTIN vload##n(size_t, const global T *);    \
    T##n BUILTIN vload##n(size_t, const constant T *);  \
    void BUILTIN vstore##n(T##n, size_t, global T *);
#define DECLARE_VECTORS(n)                                             \
    DECLARE_MATH(float##n) DECLARE_MATH(double##n)                     \
    DECLARE_MOVES(int, n) DECLARE_MOVES(float, n) DECLARE_MOVES(double, n) \
    int##n PURE convert_int##n##_rte(float##n);                        \
    float##n BUILTIN vload_half##n(size_t, const global half *);       \
    void BUILTIN vstore_half##n##_rte(float##n, size_t, global half *);

#pragma OPENCL EXTENSION cl_khr_fp64 : enable
DECLARE_VECTORS(4) DECLARE_VECTORS(8) DECLARE_VECTORS(16)
float BUILTIN vload_half(size_t, const global half *);
void BUILTIN vstore_half_rte(float, size_t, global half *);
