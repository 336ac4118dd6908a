// A list that is sure to have the `most` greatest keys so far, among others and in no order.
//
// Whatever beats its floor is appended. Once it is full, the floor rises until little more than `most` are left. That
// takes a fraction of a heap's time for each key.

#define ROOM(most) (2 * (most) + 2 * LANES)

// No key beats the floor if its score is below the `least`.
typedef struct { long floor; float least; int count; } List;

static __attribute__((noinline)) void raise_floor(List *list, global long *keys, int most) {
    long low = LONG_MAX, high = LONG_MIN;
    for (int i = 0; i < list->count; i++) low = min(keys[i], low), high = max(keys[i], high);
    ROLLED for (int left = list->count; left > most + most / 4;) {
        const long middle = low + ((ulong)high - (ulong)low + 1) / 2;
        int reaching = 0;
        for (int i = 0; i < list->count; i++) reaching += keys[i] >= middle;
        if (reaching >= most) low = middle, left = reaching;
        else high = middle - 1;
    }
    int kept = 0;
    ROLLED for (int i = 0; i < list->count; i++) keys[kept] = keys[i], kept += keys[kept] >= low;
    const int rank = low >> 32;
    *list = (List){low, as_float(rank < 0 ? rank ^ INT_MAX : rank), kept};
}

INLINE void append(List *list, global long *keys, int most, V(long) x, int count) {
    ROLLED for (uint lanes = LANES_THAT(x > list->floor) & (1 << count) - 1; lanes; lanes &= lanes - 1)
        keys[list->count++] = LANE(long, x, LOWEST_BIT(lanes));
    if (list->count > ROOM(most) - LANES) raise_floor(list, keys, most);
}
