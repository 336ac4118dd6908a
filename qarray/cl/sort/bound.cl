// select.cl for a work-group that keeps a few keys.
//
// Any `size` keys give a bound that the best must reach. The first is from each work-item's greatest. Should too many
// keys reach it, those that there was room for give a higher one.

INLINE int greater_than(KEY key, local const KEY *held, int count) {
    int found = 0;
    for (int i = 0; i < count; i++) found += held[i] > key;
    return found;
}

kernel void select_keys(SLICE, const Sizes s, global KEY *restrict best, keys_PARAMETERS) {
    RETURN_IF_IDLE;
    local KEY held[ROOM], bound;
    local int reached;
    const int me = get_local_id(0);
    const index row = GROUP_ID / s.parts, part = GROUP_ID % s.parts;
    const index first = part * s.span, end = min(first + s.span, s.columns);
    const int size = min(s.most, (long)end - first);
    KEY greatest = LOWEST;
    int offered = end - first > GROUP && size <= GROUP ? GROUP : 0;
    if (offered) EACH_VECTOR(EACH_LANE(i, count) greatest = max(greatest, LANE(KEY, x, i)))
    held[me] = greatest;
    if (me == 0) bound = LOWEST;
    do {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (me == 0) reached = 0;
        for (int i = me; i < min(offered, ROOM); i += GROUP)
            if (greater_than(held[i], held, min(offered, ROOM)) == size - 1 && held[i] > LOWEST) bound = held[i];
        barrier(CLK_LOCAL_MEM_FENCE);
        const KEY least = bound;
        EACH_VECTOR(EACH_LANE(i, count) if (LANE(KEY, x, i) >= least) {
            const int place = atomic_inc(&reached);
            if (place < ROOM) held[place] = LANE(KEY, x, i);
        })
        barrier(CLK_LOCAL_MEM_FENCE);
        offered = reached;
    } while (offered > ROOM);
    for (int i = me; i < offered; i += GROUP) {
        const int place = greater_than(held[i], held, offered);
        if (place < size) best[s.start + row * s.pitch + part * s.most + place] = held[i];
    }
}
