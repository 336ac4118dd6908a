// On a CPU, `a` comes as it lies. A tile's rows are brought into private memory a K_BLOCK at a time, with A_SHIFT added
// and as wide as a word has room for. With ROW_SUMS the epilogue also gets the sum of a row's codes.

// Room for a last whole vector, which also keeps the rows out of each other's cache sets.
#define A_PITCH ((K_BLOCK + 64) / RUN)
#if RUN == 2
#define GATHERED short
#elif (A_SIGNED && A_SHIFT == 0) || A_SHIFT < 0
#define GATHERED char
#else
#define GATHERED uchar
#endif
typedef V(A_CODE) __attribute__((aligned(1))) Codes;
typedef V(GATHERED) __attribute__((aligned(1))) Gathered;

// A last vector backs up, so as not to read past the end.
INLINE void move(global const A_CODE *from, long count, GATHERED *to) {
#define MOVE(i) *(Gathered *)(to + (i)) = CONVERT(GATHERED, *(global const Codes *)(from + (i))) + (GATHERED)A_SHIFT
    if (count >= LANES) {
        long i = 0;
        ROLLED for (; i + 4 * LANES <= count; i += 4 * LANES) UNROLL for (int j = 0; j < 4; j++) MOVE(i + j * LANES);
        ROLLED for (; i < count - LANES; i += LANES) MOVE(i);
        MOVE(count - LANES);
    } else {
        ROLLED for (int i = 0; i < count; i++) to[i] = from[i] + A_SHIFT;
    }
}

#define MOVE_AS(n, from, to)                                                                        \
    {                                                                                               \
        typedef A_CODE __attribute__((ext_vector_type(n))) Narrow;                                  \
        typedef GATHERED __attribute__((ext_vector_type(n))) Wide;                                  \
        typedef Narrow __attribute__((aligned(1))) From;                                            \
        typedef Wide __attribute__((aligned(1))) To;                                                \
        *(To *)(to) = __builtin_convertvector(*(global const From *)(from), Wide) + (GATHERED)A_SHIFT; \
    }

// The same in whole cache lines, which may read and write up to 63 codes more.
INLINE void move_lines(global const A_CODE *from, long count, GATHERED *to) {
    long i = 0;
    ROLLED do MOVE_AS(64, from + i, to + i) while ((i += 64) < count);
}

// `count` codes of one row, from `within` that segment on.
INLINE void gather(const Problem p, global const A_CODE *a, const Row row, long segment, long within, long count,
                   GATHERED *to) {
    ROLLED for (; count > 0; segment++, within = 0) {
        const long n = min(p.length - within, count), along = row.along + within;
        const long at = row.start + segment * p.segment_stride + within;
        const bool is_on_a_line = (ulong)(row.line + segment * p.segment_step) < p.lines;
        if (__builtin_expect(is_on_a_line && along >= 0 && along + n <= p.line_length && at + n + 64 <= p.a_end, 1)) {
            move_lines(a + at, n, to);
        } else {
            const long skipped = max(-along, 0L), end = is_on_a_line ? min(n, p.line_length - along) : 0;
            ROLLED for (int i = 0; i < n; i += LANES) *(Gathered *)(to + i) = (GATHERED)(p.fill + A_SHIFT);
            move(a + at + skipped, end - skipped, to + skipped);
        }
        to += n, count -= n;
    }
}

// All of a row that lies inside its image. The segments of a first layer are short, since it has so few channels.
INLINE void gather_whole(const Problem p, global const A_CODE *from, GATHERED *to) {
    if (p.length <= 2 * LANES)
        ROLLED for (long k = 0; k < p.depth; k += p.length, from += p.segment_stride) MOVE_AS(32, from, to + k)
    else
        ROLLED for (long k = 0; k < p.depth; k += p.length, from += p.segment_stride)
            move_lines(from, p.length, to + k);
}

// A lane's share of a K block fits a short.
INLINE int sum_of(const GATHERED *row, int count) {
    V(short) sums = 0;
    _Pragma("unroll 2") for (long i = 0; i < count; i += LANES) sums += CONVERT(short, *(const Gathered *)(row + i));
    const V(int) wide = CONVERT(int, sums);
    const int8 eight = wide.lo + wide.hi;
    const int4 four = eight.lo + eight.hi;
    return four.x + four.y + four.z + four.w - A_SHIFT * count;
}

// Each row is followed by 64 zeros.
INLINE void gather_rows(const Problem p, const Tile tile, global const A_CODE *a, int first, int count, int *left,
                        int *row_sums) {
    const int segment = first < p.length ? 0 : first / (int)p.length, within = first - segment * p.length;
    const long last_segment = (int)p.depth / (int)p.length - 1;
    const long reach = max(last_segment * p.segment_stride, 0L) + p.length + 64;
    Row from;
    ROLLED for (int i = 0, further = 0; i < tile.rows; i++, further--) {
        GATHERED *row = (GATHERED *)(left + i * A_PITCH);
        if (further) from.start += p.a_pitch, from.along += p.x_step;
        else from = row_at(p, tile.a_row + i), further = p.width - REMAINDER(tile.a_row + i, p.width);
        if (PACKS) ROLLED for (int k = 0; k < count; k += 64) PREFETCH(a + from.start + 3 * p.a_pitch + first + k);
        const bool is_inside = from.line >= 0 && from.line + last_segment * p.segment_step < p.lines && from.along >= 0
                            && from.along + p.length <= p.line_length && from.start + reach <= p.a_end;
        if (count == p.depth && is_inside) gather_whole(p, a + from.start, row);
        else gather(p, a, from, segment, within, count, row);
        UNROLL for (int j = 0; j < 64; j += LANES) *(Gathered *)(row + count + j) = 0;
        if (ROW_SUMS) row_sums[i] = (first ? row_sums[i] : 0) + sum_of(row, count);
    }
}

#if ROW_SUMS
#define ROW_SUM(i) , SPLAT(int, row_sums[i])
#else
#define ROW_SUM(i)
#endif
