// Merges neighbouring runs of keys in descending order, and keeps the first `most` of each pair.
//
// A row has `total` keys, in runs of `length` but for the last. A work-item makes `each` keys of one merged run: it
// finds by bisection how many of those before them come from the pair's first run.

typedef struct { long start, pitch, source_pitch, rows, total, length, most, each; } Sizes;

kernel void merge(SLICE, const Sizes s, global const KEY *restrict source, global KEY *restrict merged) {
    RETURN_IF_IDLE;
    const index length = s.length, shares = CEIL_DIV((index)s.most, (index)s.each);
    const index pairs = CEIL_DIV((index)s.total, 2 * length), id = GLOBAL_ID, run = QUOTIENT(id, shares);
    const index row = QUOTIENT(run, pairs), pair = REMAINDER(run, pairs), first = REMAINDER(id, shares) * s.each;
    const index rest = s.total - 2 * pair * length, in_a = min(length, rest), in_b = min(length, rest - in_a);
    const index end = min(min(first + (index)s.each, (index)s.most), in_a + in_b);
    if (row >= s.rows || first >= end) return;
    global const KEY *a = source + row * s.source_pitch + 2 * pair * length, *b = a + in_a;
    index i = max(first - in_b, (index)0), high = min(first, in_a);
    while (i < high) {
        const index middle = (i + high) / 2;
        if (a[middle] > b[first - middle - 1]) i = middle + 1;
        else high = middle;
    }
    merged += s.start + row * s.pitch + pair * s.most;
    for (index at = first; at < end; at++) {
        const bool has_a = i < in_a, has_b = at - i < in_b;
        const KEY x = a[has_a ? i : 0], y = a[has_b ? in_a + at - i : 0];
        const bool takes_a = !has_b | (has_a & (x > y));
        merged[at] = takes_a ? x : y;
        i += takes_a;
    }
}
