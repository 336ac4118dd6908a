// A row of floats, or two ROWS of float16, times integer weights of 2 to 8 BITS that lie along the depth:
//
//     epilogue(i, j, sum over k of left(i, k) * (scale * (codes[j][k] - offset) + intercept))
//
// The weights go from memory straight to the tensor cores' registers. A warp has 32 columns, and a TEAM of warps shares
// their depth. Thread 4 * g + q has four of the columns, and every fourth chunk of 32 codes. The `parameters` hold for
// each RUN of a chunk.
//
// An instruction would add up the products of four threads, whose scales differ. So each q gets two of its eight
// rows to itself, which are zero for the others. Those two SLOTS hold the ROWS, or the two PLANES of float16 whose sum
// is a float row, in a power of two for each chunk. The rows wait in local memory, a K_BLOCK at a time.

typedef struct { long start, pitch, rows, columns, chunks; } Sizes;  // the first two are in pieces

#define SLOTS (ROWS * PLANES)
#define K_BLOCK (512 / SLOTS)  // in chunks
#define RUNS (32 / RUN)
#define EACH_SLOT UNROLL for (int r = 0; r < SLOTS; r++)
#define EACH_COLUMN UNROLL for (int j = 0; j < 4; j++)
#define EACH_RUN UNROLL for (int run = 0; run < RUNS; run++)

#if BITS % 4 == 0
typedef uint4 Piece;
#elif BITS % 2 == 0
typedef uint2 Piece;
#else
typedef uint Piece;
#endif
#define PIECES (int)(4 * BITS / sizeof(Piece))

typedef struct { Piece codes[4][PIECES]; V(float) scale[RUNS], offset[RUNS], intercept[RUNS]; } Chunk;
// Of 16 values of a row: their pairs (k, k + 8) in each plane, their power of two, and their sum.
typedef struct { uint4 pairs[2 * K_BLOCK][2][SLOTS]; float2 units_and_sums[2 * K_BLOCK][ROWS]; } Rows;

INLINE uint bytes_of(uint x, uint y, uint selector) {
    asm("prmt.b32 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(selector));
    return x;
}

INLINE float other(float x, int distance) {
    asm volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, -1;" : "+f"(x) : "r"(distance));
    return x;
}

// `code - offset` of codes k and k + 8, exactly. Each is masked into the fraction of a power of two whose last bit
// there is worth 1. `k` is a constant wherever this is inlined.
INLINE uint steps_at(const Piece *pieces, const int k, int offset) {
    const uint *words = (const uint *)pieces;
    const int byte = k * BITS / 8, shift = k * BITS % 8, place = shift + BITS > 10 ? 0 : shift;
    uint x[2], selector = 0;
    UNROLL for (int h = 0; h < 2; h++) {
        const int at = byte + h * BITS, crosses = at % 4 == 3 && shift + BITS > 8;
        x[h] = crosses ? bytes_of(words[at / 4], words[at / 4 + 1], 0x43) : words[at / 4];
        selector |= (crosses ? 0x10 : at % 4 + (at + 1) % 4 * 16) + h * 0x44 << 8 * h;
    }
    const uint power = (25 - place << 10) * 0x10001, sign = (SIGNED << BITS - 1 << place) * 0x10001;
    uint pair = bytes_of(x[0], x[1], selector) >> shift - place;
    asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(pair) : "r"(((1 << BITS) - 1 << place) * 0x10001), "r"(power | sign));
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(power + offset * (0x10001 << place)));
    return pair;
}

// Every warp goes round equally often, since neighbours find their chunk's peak together.
INLINE void stage_rows(local Rows *to, const Sizes s, int first, int chunks, left_PARAMETERS) {
    ROLLED for (int at = get_local_id(0); at / 32 * 32 < 2 * chunks; at += GROUP) UNROLL for (int r = 0; r < ROWS; r++) {
        float x[16], peak = 0, sum = 0, unit = 1;
        UNROLL for (int i = 0; i < 16; i += 4)
            left(left_ARGUMENTS, r, 32 * first + 16 * min(at, 2 * chunks - 1) + i, 4, (V(float) *)(x + i));
        UNROLL for (int i = 0; i < 16; i++) sum += x[i], peak = fmax(peak, fabs(x[i]) < INFINITY ? fabs(x[i]) : 0);
        if (PLANES > 1) {
            const int exponent = max(as_int(fmax(peak, other(peak, 1))) >> 23, 15) - 14;
            unit = as_float(exponent << 23);
            UNROLL for (int i = 0; i < 16; i++) x[i] *= as_float(254 - exponent << 23);
        }
        UNROLL for (int plane = 0; plane < PLANES; plane++) {
            uint pairs[8];
            UNROLL for (int i = 0; i < 8; i++) {
                float rounded[2];
                asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pairs[i]) : "f"(x[i]), "f"(x[i + 8]));
                asm("{.reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high;}"
                    : "=f"(rounded[0]), "=f"(rounded[1]) : "r"(pairs[i]));
                UNROLL for (int h = 0; h < 2; h++)
                    x[i + 8 * h] = fabs(rounded[h]) < INFINITY ? x[i + 8 * h] - rounded[h] : 0;
            }
            UNROLL for (int h = 0; h < 2; h++) to->pairs[at][h][r + plane] = vload4(h, pairs);
        }
        if (PLANES > 1 || HAS_INTERCEPT) to->units_and_sums[at][r] = (float2)(unit, sum);
    }
}

// `x` stays zero in the threads that hold no row.
INLINE void add_chunk(const Chunk *w, local const Rows *rows, int chunk, uint x[16], float totals[SLOTS][4]) {
    const int g = get_local_id(0) % 32 / 4;
    UNROLL for (int i = 0; i < 16; i += 4)
        asm volatile("{.reg .pred p; setp.ne.s32 p, %5, 0; @p ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];}"
                     : "+r"(x[i]), "+r"(x[i + 1]), "+r"(x[i + 2]), "+r"(x[i + 3])
                     : "r"((uint)(size_t)&rows->pairs[2 * chunk + i / 8][i / 4 % 2][g % 2]),
                       "r"((int)(g / 2 == get_local_id(0) % 4 && g % 2 < SLOTS)));
    EACH_RUN {
        float sums[4][2];
        EACH_COLUMN sums[j][0] = sums[j][1] = 0;
        UNROLL for (int i = run * RUN / 2; i < (run + 1) * RUN / 2; i += 2) UNROLL for (int j = 0; j < 4; j += 2) {
#define STEPS(j, i) "r"(steps_at(w->codes[j], (i) / 8 * 16 + (i) % 8, (int)LANE(float, w->offset[run], j)))
            asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                         "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                         : "+f"(sums[j][0]), "+f"(sums[j][1]), "+f"(sums[j + 1][0]), "+f"(sums[j + 1][1])
                         : STEPS(j, i), STEPS(j + 1, i), STEPS(j, i + 1), STEPS(j + 1, i + 1), "r"(x[i]), "r"(x[i + 1]));
        }
        UNROLL for (int r = 0; r < ROWS; r++) {
            const float2 early = rows->units_and_sums[2 * chunk + run][r], late = rows->units_and_sums[2 * chunk + 1][r];
            EACH_COLUMN {
                const float sum = PLANES > 1 ? (sums[j][0] + sums[j][1]) * early.x : sums[j][r];
                totals[r][j] = fma(sum, LANE(float, w->scale[run], j), totals[r][j]);
                if (HAS_INTERCEPT)
                    totals[r][j] = fma(RUNS > 1 ? early.y : early.y + late.y, LANE(float, w->intercept[run], j), totals[r][j]);
            }
        }
    }
}

// Columns past the last are copies of it.
INLINE void fetch(Chunk *w, const Sizes s, global const Piece *codes, index column, int chunk, parameters_PARAMETERS) {
    const int count = WHOLE ? 4 : min(4, (int)(s.columns - column));
    EACH_COLUMN UNROLL for (int i = 0; i < PIECES; i++)
        w->codes[j][i] = codes[(uint)(min(j, count - 1) * (int)s.pitch + chunk * PIECES) + (long)i];
    EACH_RUN parameters(parameters_ARGUMENTS, 32 * chunk + RUN * run, column, count, w->scale + run, w->offset + run,
                        w->intercept + run);
}

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void gemv(
    SLICE, const Sizes s, global const Piece *restrict codes, left_PARAMETERS, parameters_PARAMETERS,
    epilogue_PARAMETERS) {
    local Rows rows;
    const int me = get_local_id(0), q = me % 4, member = me / 32 % TEAM;
    const index wanted = (GROUP_ID * (GROUP / 32 / TEAM) + me / 32 / TEAM) * 32 + me % 32 / 4 * 4;
    const index column = min(wanted, ((index)s.columns - 1) / 4 * 4);
    codes += s.start + column * s.pitch;
    global const char *ahead = (global const char *)(codes + min(q, (int)(s.columns - column) - 1) * s.pitch);
    float totals[SLOTS][4];
    uint x[16];
    EACH_SLOT EACH_COLUMN totals[r][j] = 0;
    UNROLL for (int i = 0; i < 16; i++) x[i] = 0;
    ROLLED for (int first = 0; first < (int)s.chunks; first += K_BLOCK) {
        const int chunks = min(K_BLOCK, (int)s.chunks - first), share = CEIL_DIV(chunks, 4 * TEAM) * 4;
        const int start = member * share, end = min(start + share, chunks);
        Chunk next;
        fetch(&next, s, codes, column, first + min(start + q, chunks - 1), parameters_ARGUMENTS);
        if (first) barrier(CLK_LOCAL_MEM_FENCE);
        stage_rows(&rows, s, first, chunks, left_ARGUMENTS);
        barrier(CLK_LOCAL_MEM_FENCE);
        ROLLED for (int chunk = start; chunk < end; chunk += 4) {
            const Chunk now = next;
            if (chunk + 4 < end)
                fetch(&next, s, codes, column, first + min(chunk + 4 + q, end - 1), parameters_ARGUMENTS);
            asm volatile("prefetch.global.L2 [%0];" :: "l"((ulong)(ahead + (first + min(chunk + 16, end - 1)) * 4 * BITS)));
            float added[SLOTS][4];
            EACH_SLOT EACH_COLUMN added[r][j] = totals[r][j];
            add_chunk(&now, &rows, min(chunk + q, end - 1), x, added);
            if (chunk + q < end) EACH_SLOT EACH_COLUMN totals[r][j] = added[r][j];
        }
    }

    local float4 *shared = (local float4 *)&rows;
    barrier(CLK_LOCAL_MEM_FENCE);
    UNROLL for (int r = 0; r < ROWS; r++) {
        UNROLL for (int distance = 1; distance < 4; distance *= 2) EACH_COLUMN totals[r][j] += other(totals[r][j], distance);
        if (q == 0) shared[r * (GROUP / 4) + me / 4] = vload4(0, totals[r]);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    if (member == 0 && q < ROWS && wanted < s.columns) {
        float4 sums = 0;
        UNROLL for (int i = 0; i < TEAM; i++) sums += shared[q * (GROUP / 4) + me / 4 + 8 * i];
        epilogue(epilogue_ARGUMENTS, q, column, WHOLE ? 4 : min(4, (int)(s.columns - column)), sums);
    }
}
