// For kernels of one work-item, which go through the few lanes that pass a test.

// Bit i tells whether the comparison holds in lane i.
#if defined(HAS_AVX2) && defined(__AVX512DQ__)
#define LANES_THAT(holds) (uint)__builtin_ia32_cvtd2mask512(CONVERT(int, holds))
#else
INLINE uint top_bits(V(char) x) {
    const ulong2 halves = (as_ulong2(x) & 0x8080808080808080UL) * 0x0002040810204081UL >> 56;
    return halves.x | halves.y << 8;
}
#define LANES_THAT(holds) top_bits(CONVERT(char, holds))
#endif

#ifdef HAS_POCL
#define LOWEST_BIT __builtin_ctz
#else
#define LOWEST_BIT(x) (31 - clz(x & -x))
#endif
