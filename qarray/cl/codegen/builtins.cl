// The built-in functions that the kernels call, for PoCL. Its own header declares every one that OpenCL has, and
// reading that takes longer than compiling a kernel. Only vectors of up to CALL_BYTES are declared, so a call
// with a wider one does not compile.

#ifdef HAS_OWN_HEADER
#define BUILTIN __attribute__((overloadable))
#define PURE __attribute__((overloadable, const))

size_t PURE get_global_id(uint);
size_t PURE get_local_id(uint);
size_t PURE get_local_size(uint);
size_t PURE get_group_id(uint);
size_t PURE get_num_groups(uint);
void BUILTIN __attribute__((convergent)) barrier(cl_mem_fence_flags);

#define DECLARE_ORDER(T) T PURE min(T, T); T PURE max(T, T);
DECLARE_ORDER(int) DECLARE_ORDER(uint) DECLARE_ORDER(long) DECLARE_ORDER(ulong)
int BUILTIN atomic_inc(volatile local int *);
uint BUILTIN atomic_and(volatile global uint *, uint);
uint BUILTIN atomic_or(volatile global uint *, uint);

#define DECLARE_MATH(T)                                                                                    \
    T PURE floor(T), PURE ceil(T), PURE trunc(T), PURE rint(T), PURE sqrt(T), PURE cbrt(T);  \
    T PURE exp(T), PURE exp2(T), PURE expm1(T), PURE log(T), PURE log2(T), PURE log10(T), PURE log1p(T);   \
    T PURE sin(T), PURE cos(T), PURE tan(T), PURE sinh(T), PURE cosh(T), PURE tanh(T);                     \
    T PURE asin(T), PURE acos(T), PURE atan(T), PURE asinh(T), PURE acosh(T), PURE atanh(T);               \
    T PURE atan2(T, T), PURE hypot(T, T), PURE pow(T, T), PURE copysign(T, T);
#define DECLARE_VECTORS(floats, doubles)                               \
    DECLARE_MATH(float##floats) DECLARE_MATH(double##doubles)          \
    float##floats PURE fma(float##floats, float##floats, float##floats); \
    double##doubles PURE fma(double##doubles, double##doubles, double##doubles); \
    int##floats PURE convert_int##floats##_rte(float##floats);         \
    float##floats BUILTIN vload_half##floats(size_t, const global half *); \
    void BUILTIN vstore_half##floats##_rte(float##floats, size_t, global half *);

#pragma OPENCL EXTENSION cl_khr_fp64 : enable
DECLARE_VECTORS(4, 2)
#if CALL_BYTES >= 32
DECLARE_VECTORS(8, 4)
#endif
#if CALL_BYTES >= 64
DECLARE_VECTORS(16, 8)
#endif
float BUILTIN vload_half(size_t, const global half *);
void BUILTIN vstore_half_rte(float, size_t, global half *);
#endif
