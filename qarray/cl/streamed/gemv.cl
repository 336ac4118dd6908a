// A row of floats, or two ROWS of float16, times integer weights of 2 to 8 BITS that lie along the depth:
//
//     epilogue(i, j, sum over k of left(i, k) * (scale * (codes[j][k] - offset) + intercept))
//
// The weights go from memory straight to the tensor cores' registers. A warp has 16 columns, and a TEAM of warps shares
// their depth. In each turn, thread 4 * g + q has two chunks of 32 codes from each of two columns, and is fetching
// those of the next turns, AHEAD in all. The `parameters` hold for each RUN of a chunk.
//
// An instruction would add up the products of four threads, whose scales differ. So each q gets two of its eight
// rows to itself, which are zero for the others. Those two SLOTS hold the ROWS, or the two PLANES of float16 whose sum
// is a float row, in a power of two for each chunk. The rows wait in local memory, a K_BLOCK at a time.
// If WHOLE, the columns come in fours and the chunks in aligned pairs; with LONG_RUNS a pair shares its parameters.

typedef struct { long start, pitch, rows, columns, chunks; } Sizes;  // the first two are in words

#define SLOTS (ROWS * PLANES)
#define K_BLOCK (512 / SLOTS)  // in chunks
#define RUNS (32 / RUN)
#define AHEAD 2
#define EACH_ROW UNROLL for (int r = 0; r < ROWS; r++)
#define EACH_COLUMN UNROLL for (int j = 0; j < 2; j++)
#define EACH_HALF UNROLL for (int half_turn = 0; half_turn < 2; half_turn++)
#define EACH_TURN UNROLL for (int i = 0; i < AHEAD; i++)
#define EACH_RUN UNROLL for (int run = 0; run < RUNS; run++)

// The words that are loaded at once.
#define PIECE (BITS * (1 + WHOLE) % 4 == 0 ? 4 : BITS * (1 + WHOLE) % 2 == 0 ? 2 : 1)

typedef struct { V(float) scale[RUNS], offset[RUNS], intercept[RUNS]; } Parameters;
typedef struct { uint codes[2][2 * BITS]; Parameters of[2]; } Turn;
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
INLINE uint steps_at(const uint *words, const int k, int offset) {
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
    ROLLED for (int at = get_local_id(0); at / 32 * 32 < 2 * chunks; at += GROUP) EACH_ROW {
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
INLINE void add_chunk(const Turn *turn, const int half_turn, local const Rows *rows, int chunk, bool counts, uint x[16],
                      float totals[ROWS][2]) {
    const Parameters *w = turn->of + half_turn;
    const int g = get_local_id(0) % 32 / 4;
    UNROLL for (int i = 0; i < 16; i += 4)
        asm volatile("{.reg .pred p; setp.ne.s32 p, %5, 0; @p ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];}"
                     : "+r"(x[i]), "+r"(x[i + 1]), "+r"(x[i + 2]), "+r"(x[i + 3])
                     : "r"((uint)(size_t)&rows->pairs[2 * chunk + i / 8][i / 4 % 2][g % 2]),
                       "r"((int)(g / 2 == get_local_id(0) % 4 && g % 2 < SLOTS)));
    EACH_RUN {
        float sums[2][2];
        EACH_COLUMN sums[j][0] = sums[j][1] = 0;
        UNROLL for (int i = run * RUN / 2; i < (run + 1) * RUN / 2; i += 2) {
#define STEPS(j, i) \
    "r"(steps_at(turn->codes[j] + BITS * half_turn, (i) / 8 * 16 + (i) % 8, (int)LANE(float, w->offset[run], j)))
            asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                         "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                         : "+f"(sums[0][0]), "+f"(sums[0][1]), "+f"(sums[1][0]), "+f"(sums[1][1])
                         : STEPS(0, i), STEPS(1, i), STEPS(0, i + 1), STEPS(1, i + 1), "r"(x[i]), "r"(x[i + 1]));
        }
        EACH_ROW {
            const float2 early = rows->units_and_sums[2 * chunk + run][r];
            const float2 late = rows->units_and_sums[2 * chunk + 1][r];
            if (counts) EACH_COLUMN {
                const float sum = PLANES > 1 ? (sums[j][0] + sums[j][1]) * early.x : sums[j][r];
                totals[r][j] = fma(sum, LANE(float, w->scale[run], j), totals[r][j]);
                const float plain = RUNS > 1 ? early.y : early.y + late.y;
                if (HAS_INTERCEPT) totals[r][j] = fma(plain, LANE(float, w->intercept[run], j), totals[r][j]);
            }
        }
    }
}

// Weights are read once, so they are the first to leave the caches. That keeps the rows there, and the kernels' code.
INLINE void load_piece(uint *x, global const uint *p) {
#if PIECE == 4
    asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "l"((ulong)p));
#elif PIECE == 2
    asm volatile("ld.global.cs.v2.u32 {%0, %1}, [%2];" : "=r"(x[0]), "=r"(x[1]) : "l"((ulong)p));
#else
    asm volatile("ld.global.cs.u32 %0, [%1];" : "=r"(x[0]) : "l"((ulong)p));
#endif
}

// A turn's two chunks, from `chunk` on. Any past the `last`, and a column past the last, are copies of that.
INLINE void fetch(Turn *turn, const Sizes s, global const uint *codes, index column, int chunk, int last,
                  parameters_PARAMETERS) {
    const int count = WHOLE ? 2 : min(2, (int)(s.columns - column));
    const int at[2] = {min(chunk, last - WHOLE), min(chunk + 1, last)};
    EACH_COLUMN UNROLL for (int i = 0; i < 2 * BITS; i += PIECE) {
        global const uint *line = codes + min(j, count - 1) * s.pitch;
        load_piece(turn->codes[j] + i, WHOLE || i < BITS ? line + at[0] * BITS + i : line + at[1] * BITS + i - BITS);
    }
    EACH_HALF {
        Parameters *to = turn->of + half_turn;
        if (half_turn && LONG_RUNS) *to = turn->of[0];
        else EACH_RUN parameters(parameters_ARGUMENTS, 32 * at[half_turn] + RUN * run, column, count, to->scale + run,
                                 to->offset + run, to->intercept + run);
    }
}

INLINE float row_value(index row, index k, left_PARAMETERS) {
    V(float) x;
    left(left_ARGUMENTS, row, k / 4 * 4, 4, &x);
    return k % 4 == 0 ? x.x : k % 4 == 1 ? x.y : k % 4 == 2 ? x.z : x.w;
}

INLINE float weight_at(const Sizes s, global const uint *codes, index k, index column, parameters_PARAMETERS) {
    V(float) scale, offset, intercept;
    parameters(parameters_ARGUMENTS, k / RUN * RUN, column, 1, &scale, &offset, &intercept);
    return (raised_code(codes + s.start + column * s.pitch, k, BITS) - offset.x) * scale.x + intercept.x;
}

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void gemv(
    SLICE, const Sizes s, global const uint *restrict codes, left_PARAMETERS, parameters_PARAMETERS,
    epilogue_PARAMETERS) {
    local Rows rows;
    const int me = get_local_id(0), q = me % 4, member = me / 32 % TEAM;
    const index corner = (GROUP_ID * (GROUP / 32 / TEAM) + me / 32 / TEAM) * 16;
    const index column = min(corner + me % 32 / 4 * 2, ((index)s.columns - 1) / 2 * 2);
    global const uint *line = codes + s.start + column * s.pitch;
    float totals[ROWS][2];
    uint x[16];
    EACH_ROW EACH_COLUMN totals[r][j] = 0;
    UNROLL for (int i = 0; i < 16; i++) x[i] = 0;
    ROLLED for (int first = 0; first < (int)s.chunks; first += K_BLOCK) {
        const int chunks = min(K_BLOCK, (int)s.chunks - first);
        Turn turns[AHEAD];
#define FETCH(i, chunk)   \
    if ((chunk) < chunks) \
    fetch(turns + i, s, line, column, first + (chunk) + 2 * q, first + chunks - 1, parameters_ARGUMENTS)
        EACH_TURN FETCH(i, 8 * (member + i * TEAM));
        if (first) barrier(CLK_LOCAL_MEM_FENCE);
        stage_rows(&rows, s, first, chunks, left_ARGUMENTS);
        barrier(CLK_LOCAL_MEM_FENCE);
        ROLLED for (int start = 8 * member; start < chunks; start += 8 * TEAM * AHEAD) EACH_TURN {
            const int chunk = start + 8 * TEAM * i;
            if (chunk < chunks) EACH_HALF {
                const int own = chunk + 2 * q + half_turn;
                add_chunk(turns + i, half_turn, &rows, own, own < chunks, x, totals);
            }
            FETCH(i, chunk + 8 * TEAM * AHEAD);
        }
    }

    local float *shared = (local float *)&rows;
    barrier(CLK_LOCAL_MEM_FENCE);
    EACH_ROW EACH_COLUMN {
        UNROLL for (int distance = 1; distance < 4; distance *= 2) totals[r][j] += other(totals[r][j], distance);
        if (q == 0) shared[r * (GROUP / 2) + me / 2 + j] = totals[r][j];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    const int row = me % 32 / 4, count = min((index)4, (index)s.columns - corner - 4 * q);
    if (member == 0 && row < ROWS && count > 0) {
        float4 sums = 0;
        UNROLL for (int i = 0; i < TEAM; i++)
            sums += ((local float4 *)shared)[row * (GROUP / 8) + (me / 32 + i) * 4 + q];
        if (HAS_INTERCEPT) UNROLL for (int j = 0; j < 4; j++) if (j < count)
            MEND(LANE(float, sums, j), 32 * s.chunks, row_value(row, k, left_ARGUMENTS),
                 weight_at(s, codes, k, corner + 4 * q + j, parameters_ARGUMENTS));
        epilogue(epilogue_ARGUMENTS, row, corner + 4 * q, WHOLE ? 4 : count, sums);
    }
}
