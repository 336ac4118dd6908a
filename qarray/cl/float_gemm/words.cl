// A few float ROWS times integer weights of 2 to 8 BITS that lie along the depth, for a GPU:
//
//     epilogue(i, j, sum over k of left(i, k) * (scale * (codes[j][k] - offset) + intercept))
//
// A TEAM of work-items shares the depth of LANES columns. Each takes a CHUNK of every column at a time, as whole words
// that go from memory straight to its registers. A code becomes a float where it lies, as in nibbles.cl. The
// `parameters` hold for each RUN of the depth. The team's sums are added in local memory, always in the same order.

typedef struct { long start, pitch, rows, columns, chunks; } Sizes;  // the first two are in words

#define CHUNK (BITS == 8 ? 16 : 32)
#define WORDS (CHUNK * BITS / 32)
#define TEAMS (GROUP / TEAM)
#define EACH_ROW UNROLL for (int r = 0; r < ROWS; r++)
#define EACH_COLUMN UNROLL for (int j = 0; j < LANES; j++)
// So many codes fit in a float's fraction, and the next are shifted down to it.
#define IN_FRACTION (BITS > 5 ? 2 : 4)
#define POWER(i) (float)(1 << (23 - BITS * (i)))

#if WORDS % 4 == 0
typedef uint4 Piece;
#elif WORDS % 2 == 0
typedef uint2 Piece;
#else
typedef uint Piece;
#endif
#define PIECES (int)(4 * WORDS / sizeof(Piece))

// `code - offset`, exactly, where both count from the lowest code. `k` is a constant wherever this is inlined.
INLINE float step_at(const Piece *pieces, const int k, float offset) {
    const uint *words = (const uint *)pieces;
    const int place = k % IN_FRACTION, bit = (k - place) * BITS, mask = ((1 << BITS) - 1) << BITS * place;
    const uint power = as_uint(POWER(place)) | SIGNED << (BITS * (place + 1) - 1);
    uint x = words[bit / 32] >> bit % 32;
    if (bit % 32 + IN_FRACTION * BITS > 32) x |= words[bit / 32 + 1] << (32 - bit % 32);
#ifdef HAS_MMA
    asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(x) : "r"(mask), "r"(power));
#else
    x = (x & mask) ^ power;
#endif
    return as_float(x) - (offset + POWER(place));
}

kernel void float_matmul(SLICE, const Sizes s, global const uint *restrict codes, left_PARAMETERS,
                         parameters_PARAMETERS, epilogue_PARAMETERS) {
    #pragma OPENCL FP_CONTRACT ON
    RETURN_IF_IDLE;
    local float shared[ROWS][GROUP][LANES];
    const int me = get_local_id(0), member = me % TEAM;
    const index column = (GROUP_ID * TEAMS + me / TEAM) * LANES;
    const int count = min((index)LANES, (index)s.columns - column), chunks = count > 0 ? s.chunks : 0;
    global const uint *first = codes + s.start + column * s.pitch;
    float totals[ROWS][LANES];
    EACH_ROW EACH_COLUMN totals[r][j] = 0;
    ROLLED for (int chunk = member; chunk < chunks; chunk += TEAM) {
        Piece words[LANES][PIECES];
        EACH_COLUMN UNROLL for (int i = 0; i < PIECES; i++)
            words[j][i] = ((global const Piece *)(first + (uint)(min(j, count - 1) * (int)s.pitch)))[chunk * PIECES + i];
        UNROLL for (int run = 0; run < CHUNK; run += RUN) {
            V(float) scale, offset, intercept;
            if (count == LANES)
                parameters(parameters_ARGUMENTS, chunk * CHUNK + run, column, LANES, &scale, &offset, &intercept);
            else parameters(parameters_ARGUMENTS, chunk * CHUNK + run, column, count, &scale, &offset, &intercept);
            EACH_ROW {
                float sums[LANES], plain = 0;
                EACH_COLUMN sums[j] = 0;
                UNROLL for (int k = run; k < run + RUN; k += LANES) {
                    V(float) x;
                    left(left_ARGUMENTS, min(r, (int)s.rows - 1), chunk * CHUNK + k, LANES, &x);
                    UNROLL for (int i = 0; i < LANES; i++) {
                        plain += LANE(float, x, i);
                        EACH_COLUMN sums[j] += LANE(float, x, i) * step_at(words[j], k + i, LANE(float, offset, j));
                    }
                }
                EACH_COLUMN totals[r][j] += sums[j] * LANE(float, scale, j);
                if (HAS_INTERCEPT) EACH_COLUMN totals[r][j] += plain * LANE(float, intercept, j);
            }
        }
    }

    // Each work-item adds up one column of LANES neighbours, and then one for each row adds up what the team has left.
    EACH_ROW EACH_COLUMN shared[r][me][j ^ me / 4 % LANES] = totals[r][j];
    barrier(CLK_LOCAL_MEM_FENCE);
    EACH_ROW {
        totals[r][0] = 0;
        UNROLL for (int i = 0; i < LANES; i++) {
            const int other = me / LANES * LANES + (i + me / LANES) % LANES;
            totals[r][0] += shared[r][other][me % LANES ^ other / 4 % LANES];
        }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    EACH_ROW shared[r][me / LANES][me % LANES] = totals[r][0];
    barrier(CLK_LOCAL_MEM_FENCE);
    if (member < s.rows && count > 0) {
        V(float) sums = 0;
        UNROLL for (int i = 0; i < TEAM / LANES; i++)
            EACH_COLUMN LANE(float, sums, j) += shared[member][me / TEAM * (TEAM / LANES) + i][j];
        if (count == LANES) epilogue(epilogue_ARGUMENTS, member, column, LANES, sums);
        else epilogue(epilogue_ARGUMENTS, member, column, count, sums);
    }
#ifdef HAS_POCL
    barrier(CLK_LOCAL_MEM_FENCE);  // or it has every work-item take the first one's way to the end
#endif
}
