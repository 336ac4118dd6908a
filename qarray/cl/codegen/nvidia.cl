// NVIDIA's compiler moves unaligned vectors, and all halves, lane by lane. Here they go as aligned words.
#ifdef HAS_NVIDIA
// Only a kernel that is SKEWED often finds such a vector aligned after all.
#ifndef SKEWED
#define SKEWED 0
#endif

// The word that starts `bytes` into `low`.
INLINE uint word_across(uint low, uint high, uint bytes) {
    asm("shf.r.wrap.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(8 * bytes));
    return low;
}

// `size` is that of a lane, and `count` is a constant.
INLINE void load_words(uint *x, global const void *p, const int size, const int count) {
    global const uint *w = (global const uint *)((ulong)p & ~3UL);
    const uint skip = size < 4 ? (ulong)p & 3 : 0;
    if (SKEWED && count % 4 == 0 && (ulong)p % 16 == 0) {
        UNROLL for (int i = 0; i < count / 4; i++) vstore4(((global const uint4 *)p)[i], i, x);
    } else {
        UNROLL for (int i = 0; i < count; i++)
            x[i] = size < 4 ? word_across(w[i], i + 1 < count || skip ? w[i + 1] : 0, skip) : w[i];
    }
}

INLINE void store_words(const uint *x, global void *p, const int size, const int count) {
    global uchar *bytes = p;
    global uint *w = (global uint *)(((ulong)p + 3) & ~3UL);
    const uint head = size < 4 ? -(ulong)p & 3 : 0;
    if (count % 4 == 0 && (ulong)p % 16 == 0) {
        UNROLL for (int i = 0; i < count; i += 4)
            *(global uint4 *)(w + i) = (uint4)(x[i], x[i + 1], x[i + 2], x[i + 3]);
    } else if (count % 2 == 0 && (ulong)p % 8 == 0) {
        UNROLL for (int i = 0; i < count; i += 2) *(global uint2 *)(w + i) = (uint2)(x[i], x[i + 1]);
    } else {
        UNROLL for (int i = 0; i + 1 < count; i++) w[i] = size < 4 ? word_across(x[i], x[i + 1], head) : x[i];
        const uint last = x[count - 1];
        if (head == 0) w[count - 1] = last;
        if (head & 1) bytes[0] = x[0], bytes[4 * count - 1] = last >> 24;
        if (head & 2) *((global ushort *)w - 1) = x[0] >> 8 * (head & 1);
        if (head == 1 || head == 2) *(global ushort *)(w + count - 1) = last >> 8 * head;
    }
}

#define DEFINE_WORD_MOVES(T)                                                  \
    typedef union { V(T) lanes; uint words[sizeof(T) * LANES / 4]; } words_##T; \
    INLINE V(T) load_by_words_##T(global const T *p) {                        \
        words_##T x;                                                          \
        load_words(x.words, p, sizeof(T), sizeof(T) * LANES / 4);             \
        return x.lanes;                                                       \
    }                                                                         \
    INLINE void store_by_words_##T(global T *p, V(T) lanes) {                 \
        const words_##T x = {lanes};                                          \
        store_words(x.words, p, sizeof(T), sizeof(T) * LANES / 4);            \
    }
#undef LOAD_RUN
#undef STORE_RUN
#define LOAD_RUN(T, p) JOIN(load_by_words_, T)(p)
#define STORE_RUN(T, p, x) JOIN(store_by_words_, T)(p, x)

INLINE V(float) load_half_words(global const half *p, const bool is_aligned) {
    uint words[LANES / 2];
    if (!is_aligned) load_words(words, p, 2, LANES / 2);
    else if (LANES == 4) vstore2(*(global const uint2 *)p, 0, words);
    else UNROLL for (int i = 0; i < LANES / 8; i++) vstore4(((global const uint4 *)p)[i], i, words);
    V(float) x;
    UNROLL for (int i = 0; i < LANES / 2; i++)
        asm("{.reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high;}"
            : "=f"(LANE(float, x, 2 * i)), "=f"(LANE(float, x, 2 * i + 1)) : "r"(words[i]));
    return x;
}

INLINE void store_half_words(global half *p, V(float) x, const bool is_aligned) {
    uint words[LANES / 2];
    UNROLL for (int i = 0; i < LANES / 2; i++)
        asm("{.reg .b16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2; mov.b32 %0, {low, high};}"
            : "=r"(words[i]) : "f"(LANE(float, x, 2 * i)), "f"(LANE(float, x, 2 * i + 1)));
    if (!is_aligned) store_words(words, p, 2, LANES / 2);
    else if (LANES == 4) *(global uint2 *)p = vload2(0, words);
    else UNROLL for (int i = 0; i < LANES / 8; i++) ((global uint4 *)p)[i] = vload4(i, words);
}

#define LOAD_HALVES(T, p) load_half_words(p, false)
#define STORE_HALVES(T, p, x) store_half_words(p, x, false)
#define LOAD_ALIGNED_HALVES(T, p) load_half_words(p, true)
#define STORE_ALIGNED_HALVES(T, p, x) store_half_words(p, x, true)
#else
#define DEFINE_WORD_MOVES(T)
#define LOAD_HALVES(T, p) load_halves(p)
#define STORE_HALVES(T, p, x) store_halves(p, x)
#define LOAD_ALIGNED_HALVES LOAD_HALVES
#define STORE_ALIGNED_HALVES STORE_HALVES
#endif
