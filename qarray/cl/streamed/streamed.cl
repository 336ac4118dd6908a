// Rows times weights that are read once, as they lie, and decoded in registers:
//
//     epilogue(matrix * rows + i, j,
//              sum over k of a[i][k] * scale[k / BLOCK][j] * (codes[k][j] - offset[k / BLOCK][j]))
//
// Codes have PACKED_BITS bits in memory, and BITS in local memory; 16 are floats.
// With K_CONTIGUOUS a column's lie side by side and columns are `pitch` apart;
// otherwise rows do and are. A row of `a` is the sum of PLANES rows of float16, or with BFLOAT of bfloat16. Without a
// BLOCK the scale is the epilogue's business. With EXACT, `a` is bytes, and the sums are those of the raw codes, in
// int32. With HAS_INTERCEPT, each weight also has intercept[k / BLOCK][j] added.
// A 4-bit code may index a TABLE of such floats, and an 8-bit one may be a float with a FRACTION of so many bits.
//
// A work-group takes ROWS x GROUP outputs and `tile_k` values of k. Where the depth has several `parts`, the
// last group to end a tile adds them up, always in the same order. With TRANSPOSED the epilogue's rows are columns.

// Tiles go down bands of BAND tile rows, so that those running together share their factors in the cache.
#define BAND 16

INLINE Task task_at(const Sizes s, uint number) {
    const uint down = CEIL_DIV(s.rows, ROWS), across = CEIL_DIV(s.columns, GROUP);
    Task task;
    task.tiles = (uint)s.matrices * down * across, task.tile = number % task.tiles, task.part = number / task.tiles;
    const uint id = task.tile % (down * across), top = id / (BAND * across) * BAND, within = id % (BAND * across);
    const uint high = min((uint)BAND, down - top);
    task.matrix = task.tile / (down * across);
    task.row = (long)(top + within % high) * ROWS, task.height = min((long)ROWS, s.rows - task.row);
    task.column = (long)(within / high) * GROUP, task.width = min((long)GROUP, s.columns - task.column);
    task.first = task.part * s.tile_k, task.length = min(s.tile_k, s.depth - task.first);
    return task;
}

#define FOUR JOIN(SUM, 4)

// Whether this group is the tile's last, and so now has the sums of all its parts. The count goes back to zero.
INLINE bool add_parts(SUM sums[2][ROWS / 2], const Sizes s, const Task task, global FOUR *parts, global uint *ended,
                      local volatile uint *before) {
    const long apart = (long)task.tiles * (ROWS / 4 * GROUP);
    parts += (long)task.tile * (ROWS / 4 * GROUP) + ME;
    EACH_FOUR parts[task.part * apart + (m * ROWS / 8 + r / 4) * GROUP] = vload4(0, sums[m] + r);
    PTX("fence.acq_rel.gpu;");
    meet();
    if (ME == 0) {
        uint count;
        asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                     : "=r"(count) : "l"((ulong)(ended + task.tile)), "r"((uint)s.parts - 1) : "memory");
        *before = count;
    }
    meet();
    if (*before != (uint)s.parts - 1) return false;
    EACH_FOUR UNROLL for (int i = 0; i < 4; i++) sums[m][r + i] = 0;
#if ROWS <= 16
    #pragma unroll 4
#else
    #pragma unroll 1
#endif
    for (int part = 0; part < (int)s.parts; part++, parts += apart)
        EACH_FOUR {
            uint x[4];
            asm volatile("ld.global.cg.v4.b32 {%0, %1, %2, %3}, [%4];" : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                         : "l"((ulong)(parts + (m * ROWS / 8 + r / 4) * GROUP)));
            UNROLL for (int i = 0; i < 4; i++) sums[m][r + i] += JOIN(as_, SUM)(x[i]);
        }
    return true;
}

// The sums go through local memory, so that neighbouring threads store neighbouring vectors.
#define TILE_M (TRANSPOSED ? GROUP : ROWS)
#define TILE_N (TRANSPOSED ? ROWS : GROUP)
#define TILE_PITCH (TILE_N + 4)
#define AT_ONCE (GROUP / (TILE_N / LANES))
#if EXACT && BITS == 4
#define UNSCALED(x) (x >> 4)
#else
#define UNSCALED(x) x
#endif

// Where a thread's sums[m][r + i] belongs.
#define OWN_ROW (2 * r + ME % 4 * 2 + i % 2)
#define OWN_COLUMN column_at(ME / 4 * 4 + 2 * m + i / 2)
#define OWN_SUM tile[TRANSPOSED ? OWN_COLUMN * TILE_PITCH + OWN_ROW : OWN_ROW * TILE_PITCH + OWN_COLUMN]

#if HAS_INTERCEPT && !WARPGROUPS
// Of the first plane, which is the one that may not be finite.
INLINE float row_value(const Sizes s, const Task task, const Factors f, int row, long k) {
    global const uint4 *line = f.a + s.a_start + task.matrix * s.a_step + (task.row + row) * s.a_pitch;
    return BFLOAT ? as_float((uint)((global const ushort *)line)[k] << 16) : vload_half(k, (global const half *)line);
}

INLINE float weight_at(const Sizes s, const Task task, const Factors f, long k, long column) {
#define AT_BLOCK(name) \
    f.name##s[s.name##_start + task.matrix * s.name##_step + column * s.name##_j + k / BLOCK * s.name##_k]
    const long at = s.start + task.matrix * s.step + (K_CONTIGUOUS ? column * s.pitch + k : k * s.pitch + column);
    const int code = raised_code(f.codes, at, PACKED_BITS) - (SIGNED << PACKED_BITS - 1);
    return (code - (HAS_OFFSET ? AT_BLOCK(offset) : 0)) * AT_BLOCK(scale) + AT_BLOCK(intercept);
}

INLINE void mend(const float sums[2][ROWS / 2], const Sizes s, const Task task, const Factors f, local float *tile) {
    bool has_nan = false;
    EACH_FOUR UNROLL for (int i = 0; i < 4; i++) has_nan |= isnan(sums[m][r + i]);
    if (has_nan) ROLLED for (int n = 0; n < ROWS; n++) {
        const int m = n / (ROWS / 2), r = n % (ROWS / 2) / 4 * 4, i = n % 4;
        if (OWN_ROW < task.height && OWN_COLUMN < task.width)
            MEND(OWN_SUM, s.depth, row_value(s, task, f, OWN_ROW, k),
                 weight_at(s, task, f, k, task.column + OWN_COLUMN));
    }
}
#else
#define mend(sums, s, task, f, tile)
#endif

INLINE void finish(SUM sums[2][ROWS / 2], const Sizes s, const Task task, const Factors f, local SUM *tile,
                   epilogue_PARAMETERS) {
    meet();
    EACH_FOUR UNROLL for (int i = 0; i < 4; i++) OWN_SUM = sums[m][r + i];
    mend(sums, s, task, f, tile);
    meet();
    const int height = TRANSPOSED ? task.width : task.height, width = TRANSPOSED ? task.height : task.width;
    const index top = TRANSPOSED ? task.matrix * s.columns + task.column : task.matrix * s.rows + task.row;
    const index left = TRANSPOSED ? task.row : task.column;
    // A thread keeps to its columns, so what the epilogue reads for them is loaded once.
    const int j = ME % (TILE_N / LANES) * LANES, count = min(LANES, width - j);
#define EACH_VECTOR(count)                                                               \
    for (int i = ME / (TILE_N / LANES); i < height; i += AT_ONCE) {                      \
        V(SUM) x;                                                                        \
        UNROLL for (int v = 0; v < LANES; v += 4)                                        \
            LANE(FOUR, x, v / 4) = *(local FOUR *)(tile + i * TILE_PITCH + j + v);       \
        epilogue(epilogue_ARGUMENTS, top + i, left + j, count, UNSCALED(x));             \
    }
    if (ME >= AT_ONCE * (TILE_N / LANES)) return;
    if (count == LANES) SEVERAL_LOADS EACH_VECTOR(LANES)
    else if (count > 0) ROLLED EACH_VECTOR(count)
}

#define TILE_BYTES (4 * TILE_M * TILE_PITCH)

kernel __attribute__((reqd_work_group_size(THREADS, 1, 1))) void streamed(
    SLICE, const Sizes s, global const uint4 *a, global const uint4 *codes, global const float *restrict scales,
    global const CODE *restrict offsets, global const float *restrict intercepts, global const float *restrict units,
    global FOUR *parts, global uint *ended, epilogue_PARAMETERS) {
    DECLARE_LOCAL(memory, (PIPELINE_BYTES > TILE_BYTES ? PIPELINE_BYTES : TILE_BYTES) + BOUNDARY);
    const uint skipped = -(uint)(size_t)memory % BOUNDARY;
    const Task task = task_at(s, GROUP_ID);
    const uint base = (uint)(size_t)memory + skipped;
    const Factors factors = {a, codes, scales, offsets, intercepts, units};
#if WARPGROUPS
    if (get_local_id(0) < STAGES) start_barrier(FULL(ME), GROUP), start_barrier(EMPTY(ME), GROUP / 32);
    barrier(CLK_LOCAL_MEM_FENCE);
    if (get_local_id(0) >= GROUP) {
        produce(base, s, task, factors);
        return;
    }
#endif
    SUM sums[2][ROWS / 2];
    multiply_task(sums, base, s, task, factors);
    local SUM *tile = (local SUM *)(memory + skipped);
    if (s.parts == 1 || add_parts(sums, s, task, parts, ended, (local uint *)tile))
        finish(sums, s, task, factors, tile, epilogue_ARGUMENTS);
}
