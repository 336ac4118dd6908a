// How the weights of streamed.cl get from a stage to the tensor cores' registers.
//
// A warp has 32 columns, and its thread t = 4 * g + q has four of them. For each column and each SPAN of k, the
// thread gets four words, one from each quarter of the span. A word holds the q-th two weights of that quarter as
// 16-bit floats, or with EXACT the q-th four as bytes. There a nibble becomes the upper half of its byte.
//
// With a BLOCK, scales and offsets hold for a RUN of k. Those of the next stage wait in registers, and are then put
// in local memory in the form that is used: [stage][scales, zeros, intercepts][run][thread's g][its four columns].

#define SPAN (64 / ROW_BYTES)
#define RUNS (STEP / RUN)
#define RUN_BYTES (4 * (GROUP + 8))
#define HAS_ZEROS (HAS_OFFSET || HAS_INTERCEPT)
#define PARAMETER_BYTES (BLOCK ? (1 + HAS_ZEROS + HAS_INTERCEPT) * RUNS * RUN_BYTES : 0)
#define PER_HALF (K_CONTIGUOUS ? 1 : 16 / BITS)

#if SIGNED
#define CODE char
#define WEIGHTS_PTX ".s8"
#else
#define CODE uchar
#define WEIGHTS_PTX ".u8"
#endif

typedef struct {
    global const uint4 *a, *codes;
    global const float *scales;
    global const CODE *offsets;
    global const float *intercepts, *units;
} Factors;

// The column that is number `place % 4` for the threads with g = place % 32 / 4, in warp place / 32.
INLINE int column_at(int place) {
    const int j = place % 4;
    return place / 32 * 32 + (j / PER_HALF * 8 + place % 32 / 4) * PER_HALF + j % PER_HALF;
}

// Four blocks of 8 lines by 16 bytes. Threads 8i..8i+7 give the addresses of block i's lines.
#define LOAD_BLOCKS(how, to, address)                                                    \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"((to)[0]), "=r"((to)[1]), "=r"((to)[2]), "=r"((to)[3]) : "r"(address))

INLINE uint bytes_of(uint x, uint y, uint selector) {
    asm("prmt.b32 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(selector));
    return x;
}

// Of a pair of codes, each is in the low bits of a half word, with any bits above it.
INLINE void load_codes(uint w[4][4], uint stage, const int k) {
    const int t = ME % 32, q = t % 4, left = ME / 32 * 32;
#if K_CONTIGUOUS
#define AT(eights, line, piece) (stage + 8 * (eights) * LINE + piece_at(left + (line), k * BITS / 128 + (piece)))
    UNROLL for (int j = 0; j < 4; j++) {
#if BITS == 8 * ROW_BYTES
        uint x[4];  // in the order of an instruction's registers
        LOAD_BLOCKS("", x, AT(j / 2 * 2, t % 16, j % 2 * 2 + t / 16));
        UNROLL for (int i = 0; i < 4; i++) w[j / 2 * 2 + i % 2][j % 2 * 2 + i / 2] = x[i];
#elif BITS == 4 * ROW_BYTES
        UNROLL for (int i = 0; i < 4; i += 2) {
            const uint4 x = load_piece(AT(j, t / 4, i / 2));
            w[j][i] = bytes_of(x.x, x.y, 0x1100 + 0x2222 * q), w[j][i + 1] = bytes_of(x.z, x.w, 0x1100 + 0x2222 * q);
        }
        if (EXACT) UNROLL for (int i = 0; i < 4; i++) w[j][i] = (w[j][i] << 4 & 0x00f000f0) | (w[j][i] & 0xf000f000);
#else
        const uint4 x = load_piece(AT(j, t / 4, 0));
        const uint words[4] = {x.x, x.y, x.z, x.w};
        UNROLL for (int i = 0; i < 4; i++) w[j][i] = bytes_of(words[i], 0, 0x4440 + q) * 0x1001;
#endif
    }
#else
    UNROLL for (int piece = 0; piece < 4 / PER_HALF; piece++) {
        const uint corner = stage + k * LINE + piece_at(t, left * BITS / 128 + piece);
        uint x[8];
        LOAD_BLOCKS(".trans", x, corner);
        if (EXACT) LOAD_BLOCKS(".trans", x + 4, corner + 32 * LINE);
        UNROLL for (int j = 0; j < PER_HALF; j++)
            UNROLL for (int i = 0; i < 4; i++) {
                uint word = EXACT ? bytes_of(x[2 * i], x[2 * i + 1], j * BITS < 8 ? 0x6420 : 0x7531) : x[i] >> j * BITS;
                if (EXACT && BITS == 4) word = (j % 2 ? word : word << 4) & 0xf0f0f0f0;
                w[piece * PER_HALF + j][i] = word;
            }
    }
#endif
}

#if BFLOAT
#define HALVES "bf16"
#define MAGIC 0x43004300u  // twice 128, whose last bit counts 1
#define MINUS_ONES 0xbf80bf80u
#else
#define HALVES "f16"
#define MAGIC 0x64006400u  // twice 1024
#define MINUS_ONES 0xbc00bc00u
#endif
#define BIAS (SIGNED ? 1 << (BITS - 1) : 0)

INLINE uint fma_pairs(uint x, uint y, uint z) {
    asm("fma.rn." HALVES "x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z));
    return x;
}

// (x & mask) ^ bits
INLINE uint masked(uint x, uint mask, uint bits) {
    asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(x) : "r"(mask), "r"(bits));
    return x;
}

#ifdef TABLE
constant uint table[] = {TABLE};
#endif

// What `steps` takes for an offset.
INLINE uint zeros_of(int offset) {
#ifdef TABLE
    return table[ME % 16];
#endif
    if (BFLOAT && BITS == 8) return (as_uint((float)(offset + BIAS - 128)) >> 16) * 0x10001;
    return MAGIC + (offset + BIAS) * 0x10001;
}

// `code - offset`, exactly. A code becomes the low bits of MAGIC; bfloat16 has room for only seven of them.
INLINE uint steps(uint pair, uint zeros) {
#if defined(TABLE)
    // Thread t has entry t % 16 in the place of an offset.
    uint low, high;
    asm volatile("shfl.sync.idx.b32 %0, %1, %2, 31, -1;" : "=r"(low) : "r"(zeros), "r"(pair));
    asm volatile("shfl.sync.idx.b32 %0, %1, %2, 31, -1;" : "=r"(high) : "r"(zeros), "r"(pair >> 16));
    return bytes_of(low, high, 0x5410);
#elif defined(FRACTION)
    // A float8 is put where a wider float has its exponent and fraction, and multiplied by the difference in bias.
    const uint size = pair & 0x007f007f, special = (size + (127 - LAST_FINITE) * 0x10001) >> 7 & 0x10001;
    const uint digits = BFLOAT ? 7 : 10, bias = BFLOAT ? 127 : 15;
    const uint moved = size << digits - FRACTION | pair << 8 & 0x80008000 | special * (2 * bias + 1 << digits);
    return fma_pairs(moved, (2 * bias + 1 - (64 >> FRACTION) << digits) * 0x10001, 0x80008000);
#endif
    if (EXACT || BITS == 16) return pair;
    if (!BFLOAT || BITS == 4)
        return fma_pairs(zeros, MINUS_ONES, masked(pair, ((1 << BITS) - 1) * 0x10001u, MAGIC | BIAS * 0x10001));
    const uint top = masked(pair, 0x00800080, MAGIC | (128 - BIAS) * 0x10001);
    const uint centred = fma_pairs(top, MINUS_ONES, masked(pair, 0x007f007f, MAGIC));
    return SIGNED && !HAS_ZEROS ? centred : fma_pairs(zeros, MINUS_ONES, centred);
}

// Threads share out a stage's parameters so that neighbours read neighbours.
#define RUN_OF(i) (SCALES_K_CONTIGUOUS ? ME % RUNS : (i))
#define PLACE_OF(i) (SCALES_K_CONTIGUOUS ? ME / RUNS + (i) * (GROUP / RUNS) : ME)
#define COLUMN_OF(place) (task.column + min(column_at(place), task.width - 1))

// A thread's share of the next stage's parameters, and where their columns start.
typedef struct {
    float scales[RUNS], intercepts[RUNS], factors[RUNS];
    int offsets[RUNS];
    ulong scale_columns[RUNS], offset_columns[RUNS], intercept_columns[RUNS];
} Waiting;

INLINE void find_parameters(Waiting *to, const Sizes s, const Task task, const Factors f) {
    UNROLL for (int i = 0; i < RUNS; i++) {
        const long column = COLUMN_OF(PLACE_OF(i));
        to->scale_columns[i] = (ulong)(f.scales + s.scale_start + task.matrix * s.scale_step + column * s.scale_j);
        to->offset_columns[i] = (ulong)(f.offsets + s.offset_start + task.matrix * s.offset_step + column * s.offset_j);
        asm("" : "+l"(to->scale_columns[i]));
        asm("" : "+l"(to->offset_columns[i]));
        if (HAS_INTERCEPT) {
            const long at = s.intercept_start + task.matrix * s.intercept_step + column * s.intercept_j;
            to->intercept_columns[i] = (ulong)(f.intercepts + at);
            asm("" : "+l"(to->intercept_columns[i]));
        }
        if (WARPGROUPS) to->factors[i] = 1 / f.units[task.matrix * s.columns + column];
    }
}

#define LOAD_AT(type, to, base, block, stride)                                                               \
    asm volatile("{.reg .b64 at; mad.wide.s32 at, %2, %3, %1; ld.global.nc.L2::128B" type " %0, [at];}"      \
                 : to : "l"(base), "r"(block), "r"((int)(stride)))

INLINE void fetch_parameters(Waiting *to, const Sizes s, const Task task, int k) {
    UNROLL for (int i = 0; i < RUNS; i++) {
        const uint block = ((uint)task.first + min(k + RUN_OF(i) * RUN, task.length - 1)) / max(BLOCK, 1);
        LOAD_AT(".f32", "=f"(to->scales[i]), to->scale_columns[i], block, 4 * s.scale_k);
        if (HAS_OFFSET) LOAD_AT(WEIGHTS_PTX, "=r"(to->offsets[i]), to->offset_columns[i], block, s.offset_k);
        if (HAS_INTERCEPT) LOAD_AT(".f32", "=f"(to->intercepts[i]), to->intercept_columns[i], block, 4 * s.intercept_k);
    }
}

// With WARPGROUPS a scale or an intercept is a pair of float16, in its column's unit.
INLINE uint in_unit(float x, float factor) {
    uint word = as_uint(x);
    if (WARPGROUPS) asm("cvt.rn.f16x2.f32 %0, %1, %1;" : "=r"(word) : "f"(x * factor));
    return word;
}

// Beside an intercept, the offset becomes the code nearest zero, and the intercept its value, so they can't cancel.
INLINE void store_parameters(uint parameters, const Waiting *from) {
    UNROLL for (int i = 0; i < RUNS; i++) {
        const uint at = parameters + RUN_OF(i) * RUN_BYTES + 4 * PLACE_OF(i);
        const float scale = from->scales[i], factor = WARPGROUPS ? from->factors[i] : 1;
        int offset = HAS_OFFSET ? from->offsets[i] : 0;
        store_word(at, in_unit(scale, factor));
        if (HAS_INTERCEPT) {
            const float zero = offset - native_divide(from->intercepts[i], scale);
            const float nearest = rint(fmin(fmax(zero, (float)-BIAS), (float)((1 << BITS) - 1 - BIAS)));
            store_word(at + 2 * RUNS * RUN_BYTES, in_unit((nearest - offset) * scale + from->intercepts[i], factor));
            offset = (int)nearest;
        }
        if (HAS_ZEROS) store_word(at + RUNS * RUN_BYTES, zeros_of(offset));
    }
}

// The parameters of a thread's columns.
typedef struct { uint scales[4], zeros[4], intercepts[4]; } Columns;

INLINE Columns columns_of(const Sizes s, const Task task, const Factors f) {
    Columns columns;
    UNROLL for (int j = 0; j < 4; j++) {
        const long at = s.offset_start + task.matrix * s.offset_step + COLUMN_OF(ME / 4 * 4 + j) * s.offset_j;
        columns.zeros[j] = zeros_of(HAS_OFFSET && !BLOCK ? f.offsets[at] : 0), columns.scales[j] = 0;
        columns.intercepts[j] = 0;
    }
    return columns;
}

INLINE void load_parameters(Columns *to, uint parameters, const int k) {
    if (!BLOCK || k % RUN) return;
    const uint at = parameters + k / RUN * RUN_BYTES + ME / 4 * 16;
    uint4 x = load_piece(at);
    to->scales[0] = x.x, to->scales[1] = x.y, to->scales[2] = x.z, to->scales[3] = x.w;
    if (!HAS_ZEROS) return;
    x = load_piece(at + RUNS * RUN_BYTES);
    to->zeros[0] = x.x, to->zeros[1] = x.y, to->zeros[2] = x.z, to->zeros[3] = x.w;
    if (!HAS_INTERCEPT) return;
    x = load_piece(at + 2 * RUNS * RUN_BYTES);
    to->intercepts[0] = x.x, to->intercepts[1] = x.y, to->intercepts[2] = x.z, to->intercepts[3] = x.w;
}

// A thread's sums[j / 2][4 * r + 2 * (j % 2) + i] is that of its column j and row 8 * r + 2 * q + i.
#define EACH_FOUR UNROLL for (int m = 0; m < 2; m++) UNROLL for (int r = 0; r < ROWS / 2; r += 4)
#if EXACT
#define SUM int
#define IN_PLACE "+r"
#if A_SIGNED
#define FACTORS WEIGHTS_PTX ".s8"
#else
#define FACTORS WEIGHTS_PTX ".u8"
#endif
#else
#define SUM float
#define IN_PLACE "+f"
#define FACTORS "." HALVES "." HALVES
#endif
