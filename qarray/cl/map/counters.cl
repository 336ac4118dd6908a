// checked(t) = t, or 0 for NaN, and if it `clamps` within a quarter of low..high. It counts what rounding t to a code
// will lose: a value is beyond the grid if it is outside by more than `slack`. See _ir/losses.py.
//
// A vector that lies within low..high costs one test, once the counters are settled: some value has `enough` steps, and
// some has moved far enough from its old ones. A work-item keeps its own counters, and adds them to a Slot at last.

typedef struct { int beyond, not_finite, is_settled, unused, reach, before, moved, error; } Slot;
typedef struct { long first, later; } SlotNumber;

#ifdef HAS_OWN_HEADER
int BUILTIN atomic_add(volatile global int *, int), BUILTIN atomic_max(volatile global int *, int);
float PURE fabs(float), PURE fmin(float, float), PURE fmax(float, float), PURE rint(float);
#endif

// Another work-item may be writing the field. An old value only costs time, and all who mark it write the same.
#define PEEK(field) (slot->field)
#define MARK(field) slot->field = 1

// Lanes beyond `count` repeat the last, so only the counts need leave them out.
#if LOOPS
// A work-item that takes many vectors keeps counters for each lane.
typedef V(int) Count;
typedef V(float) Most;
#define AS_COUNT(x) AS(int, x)
#define FOLD(f, total, x) EACH_LANE(i, LANES) total = f(total, LANE(int, x, i))
#else
// One that takes a single vector is short of registers.
typedef int Count;
typedef float Most;
#define AS_COUNT as_int
#define FOLD(f, total, x) total = x
#endif

typedef struct { Count beyond, not_finite; Most reach, before, moved, error; bool is_used, is_settled; } Counters;

INLINE Counters new_counters(global const Slot *slot) {
    return (Counters){(Count)0, (Count)0, (Most)0, (Most)0, (Most)0, (Most)0, false, PEEK(is_settled) != 0};
}

#if LOOPS
#define ANY_4(m) (as_int(CONVERT(char, m)) != 0)
#define ANY_8(m) (as_long(CONVERT(char, m)) != 0)
#define ANY_16(m) ((as_long2(CONVERT(char, m)).x | as_long2(CONVERT(char, m)).y) != 0)
#ifdef HAS_POCL
#define ANY JOIN(ANY_, LANES)
#else
#define ANY any
#endif

// Whether low <= t <= high in every lane. 2 and 13 are x86's names for <= and >=.
#if defined(HAS_AVX2) && defined(__AVX512F__) && LANES == 16
#define ALL_WITHIN(t, low, high) \
    (__builtin_ia32_cmpps512_mask(t, high, 2, __builtin_ia32_cmpps512_mask(t, low, 13, 0xFFFF, 4), 4) == 0xFFFF)
#elif defined(HAS_AVX2) && defined(__AVX__) && LANES == 16
#define WITHIN_8(t, low, high) ((low <= t) & (t <= high))
#define ALL_WITHIN(t, low, high) \
    (__builtin_ia32_movmskps256(as_float8(WITHIN_8(t.lo, low.lo, high.lo) & WITHIN_8(t.hi, low.hi, high.hi))) == 0xFF)
#else
#define ALL_WITHIN(t, low, high) !ANY(~((low <= t) & (t <= high)))
#endif

INLINE V(float) checked(Counters *counters, int count, V(float) t, V(float) value, V(float) low, V(float) high,
                        V(float) slack, V(float) clamps, V(float) old, V(float) enough, V(float) far_enough) {
    const bool measures = enough.s0 > 0 && !counters->is_settled;
    const V(float) least = low - 0.25f, most = high + 0.25f;
    if (__builtin_expect(!measures && ALL_WITHIN(t, least, most), true)) return t;
    const V(int) none = 0, one = LANE_NUMBERS < count ? (V(int))1 : none;
    const V(int) outside = low - slack <= t ? (t <= high + slack ? none : one) : one;
    counters->beyond += ABS_float(value) < INFINITY ? outside : none;
    counters->not_finite += ABS_float(value) < INFINITY ? none : outside;
    counters->is_used = true;
    t = t == t ? t : SPLAT(float, 0);
    if (clamps.s0 > 0) t = AT_MOST(float, AT_LEAST(float, t, low), high);
    if (measures) {
        const V(float) size = ABS_float(t), small = AT_MOST(float, size, SPLAT(float, 0x1p22f));
        const V(float) error = small - ((small + 0x1p23f) - 0x1p23f), change = t - old;
        counters->reach = AT_LEAST(float, size, counters->reach);
        counters->before = AT_LEAST(float, ABS_float(old), counters->before);
        counters->moved = AT_LEAST(float, ABS_float(change), counters->moved);
        counters->error = AT_LEAST(float, ABS_float(error), counters->error);
        counters->is_settled = ANY(counters->reach >= enough) && ANY(counters->moved >= far_enough);
    }
    return t;
}
#else
INLINE V(float) checked(Counters *counters, int count, V(float) t, V(float) value, V(float) low, V(float) high,
                        V(float) slack, V(float) clamps, V(float) old, V(float) enough, V(float) far_enough) {
    const bool measures = enough.s0 > 0 && !counters->is_settled;
    V(float) spare = (high - low) * 0.5f + 0.25f, apart = t - (high + low) * 0.5f;
    bool is_within = true;
    EACH_LANE(i, LANES) is_within &= fabs(LANE(float, apart, i)) <= LANE(float, spare, i);
    if (!is_within) {
        counters->is_used = true;
        EACH_LANE(i, LANES) {
            const float x = LANE(float, t, i), least = LANE(float, low, i), most = LANE(float, high, i);
            const bool counted = !(least - slack.s0 <= x && x <= most + slack.s0) && i < count;
            const bool is_finite = fabs(LANE(float, value, i)) < INFINITY;
            counters->beyond += counted && is_finite;
            counters->not_finite += counted && !is_finite;
            const float number = x == x ? x : 0;
            LANE(float, t, i) = clamps.s0 > 0 ? fmin(fmax(number, least), most) : number;
        }
    }
    if (measures) {
        counters->is_used = true;
        EACH_LANE(i, LANES) {
            const float x = LANE(float, t, i), before = LANE(float, old, i);
            counters->reach = fmax(counters->reach, fabs(x));
            counters->before = fmax(counters->before, fabs(before));
            counters->moved = fmax(counters->moved, fabs(x - before));
            counters->error = fmax(counters->error, fabs(x - rint(x)));
        }
        counters->is_settled = counters->reach >= enough.s0 && counters->moved >= far_enough.s0;
    }
    return t;
}
#endif

// Floats that are not negative are ordered as their bits are.
#define BOTH(a, b) ((a) + (b))
#define ADD_LANES(field)                        \
    {                                           \
        Count x = counters.field;               \
        int sum = 0;                            \
        FOLD(BOTH, sum, x);                     \
        if (sum) atomic_add(&slot->field, sum); \
    }
#define KEEP_MOST(field)                                        \
    {                                                           \
        Count x = AS_COUNT(counters.field);                     \
        int most = 0;                                           \
        FOLD(max, most, x);                                     \
        if (most > PEEK(field)) atomic_max(&slot->field, most); \
    }

INLINE void hand_in(const Counters counters, global Slot *slot) {
    if (!counters.is_used) return;
    ADD_LANES(beyond) ADD_LANES(not_finite)
    if (!counters.is_settled) {
        KEEP_MOST(reach) KEEP_MOST(before) KEEP_MOST(moved) KEEP_MOST(error)
    } else if (!PEEK(is_settled)) {
        MARK(is_settled);
    }
}
