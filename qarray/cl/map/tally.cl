// checked(t) = t, or 0 for NaN; and a tally of what rounding t to a code will lose. See _ir/losses.py.
//
// A vector that lies within low..high costs one test, once the tally is settled: some value has `enough` steps, and
// some has moved far enough from its old ones. A work-item keeps its own tally, and at its end adds that to a Slot.

typedef struct { int beyond, not_finite, is_settled, unused, reach, before, moved, error; } Slot;
typedef struct { long first, later; } SlotNumber;
typedef struct {
    V(int) beyond, not_finite;
    V(float) reach, before, moved, error;
    bool is_used, is_settled;
} Tally;

#ifdef HAS_OWN_HEADER
int BUILTIN atomic_add(volatile global int *, int), BUILTIN atomic_max(volatile global int *, int);
#endif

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

// Another work-item may be writing it. An old value only costs time.
#define PEEK(field) (slot->field)

INLINE Tally new_tally(global const Slot *slot) {
    const V(float) zero = 0;
    return (Tally){(V(int))0, (V(int))0, zero, zero, zero, zero, false, PEEK(is_settled) != 0};
}

// Lanes beyond `count` repeat the last, so only the counts need leave them out.
INLINE V(float) checked(Tally *tally, int count, V(float) t, V(float) value, V(float) low, V(float) high,
                        V(float) old, V(float) enough, V(float) far_enough) {
    const bool measures = enough.s0 > 0 && !tally->is_settled;
    if (__builtin_expect(!measures && ALL_WITHIN(t, low, high), true)) return t;
    const V(int) outside = ~((low <= t) & (t <= high));
    const V(int) counted = outside & (LANE_NUMBERS < count), is_finite = ABS_float(value) < INFINITY;
    tally->beyond -= counted & is_finite;
    tally->not_finite -= counted & ~is_finite;
    tally->is_used = true;
    t = t == t ? t : SPLAT(float, 0);
    if (measures) {
        const V(float) size = ABS_float(t), small = AT_MOST(float, size, SPLAT(float, 0x1p22f));
        const V(float) error = small - ((small + 0x1p23f) - 0x1p23f), change = t - old;
        tally->reach = AT_LEAST(float, size, tally->reach);
        tally->before = AT_LEAST(float, ABS_float(old), tally->before);
        tally->moved = AT_LEAST(float, ABS_float(change), tally->moved);
        tally->error = AT_LEAST(float, ABS_float(error), tally->error);
        tally->is_settled = ANY(tally->reach >= enough) && ANY(tally->moved >= far_enough);
    }
    return t;
}

// Floats that are not negative are ordered as their bits are.
#define ADD_LANES(field)                                    \
    {                                                       \
        V(int) x = tally.field;                             \
        int sum = 0;                                        \
        EACH_LANE(i, LANES) sum += LANE(int, x, i);         \
        if (sum) atomic_add(&slot->field, sum);             \
    }
#define KEEP_MOST(field)                                        \
    {                                                           \
        V(int) x = AS(int, tally.field);                        \
        int most = 0;                                           \
        EACH_LANE(i, LANES) most = max(most, LANE(int, x, i));  \
        if (most > PEEK(field)) atomic_max(&slot->field, most); \
    }

INLINE void hand_in(const Tally tally, global Slot *slot) {
    if (!tally.is_used) return;
    if (ANY((tally.beyond | tally.not_finite) != 0)) {
        ADD_LANES(beyond) ADD_LANES(not_finite)
    }
    if (!tally.is_settled) {
        KEEP_MOST(reach) KEEP_MOST(before) KEEP_MOST(moved) KEEP_MOST(error)
    } else if (!PEEK(is_settled)) {
        atomic_max(&slot->is_settled, 1);
    }
}
