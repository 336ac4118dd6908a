// The sums of microkernel.cl on Intel's AMX, which multiplies 16 rows of 64 bytes by a panel, whatever their signs.
//
// Tiles 0 to 3 hold 32 x 32 sums, 4 and 5 their rows, and 6 and 7 their two panels.

#define RUN 4
#define HELD_ROWS 32
#define FEW 16
#define PANELS 2
#define SPARE 15
#define TILE_WORDS 16

#if A_SIGNED && B_SIGNED
#define INSTRUCTION "tdpbssd"
#elif A_SIGNED
#define INSTRUCTION "tdpbsud"
#elif B_SIGNED
#define INSTRUCTION "tdpbusd"
#else
#define INSTRUCTION "tdpbuud"
#endif
#define LOAD_TILE(t, p, pitch) \
    __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #t :: "r"(p), "r"((long)(pitch)) : "memory")
#define STORE_TILE(t, p) __asm__ volatile("tilestored %%tmm" #t ", (%0,%1,1)" :: "r"(p), "r"(128L) : "memory")
#define ZERO_TILE(t, p) __asm__ volatile("tilezero %%tmm" #t ::)
#define CONTINUE_TILE(t, p) LOAD_TILE(t, p, 128)
#define DOT(sums, a, b) __asm__ volatile(INSTRUCTION " %%tmm" #b ", %%tmm" #a ", %%tmm" #sums ::)

// The thread gets its earlier configuration back, since llama.cpp sets its own only once. Zeros release the tiles.
INLINE void end_tiles(const uint16 *earlier) { __asm__ volatile("ldtilecfg (%0)" :: "r"(earlier) : "memory"); }

// A configuration is the palette, then each tile's bytes in a row, and its rows.
INLINE void start_tiles(uint16 *earlier) {
    const uint16 shapes = (uint16)(1, 0, 0, 0, (uint4)0x00400040, (uint4)0, 0x10101010, 0x10101010, 0, 0);
    __asm__ volatile("sttilecfg (%0); ldtilecfg (%1)" :: "r"(earlier), "r"(&shapes) : "memory");
}

#define EACH_TILE(DO)                            \
    {                                            \
        DO(0, &result[0][0]);                    \
        DO(1, &result[0][1]);                    \
        if (height == HELD_ROWS) DO(2, &result[16][0]); \
        if (height == HELD_ROWS) DO(3, &result[16][1]); \
    }

// As in microkernel.cl. Rows and panels go on to a multiple of TILE_WORDS.
INLINE void multiply(const int height, const int *a, long pitch, B_SPACE const B_CODE *panel, long apart, long words,
                     bool adds, V(int) (*result)[PANELS]) {
    if (adds) EACH_TILE(CONTINUE_TILE) else EACH_TILE(ZERO_TILE)
    ROLLED for (long k = 0; k < words; k += TILE_WORDS) {
        LOAD_TILE(4, a + k, 4 * pitch);
        LOAD_TILE(6, panel + 64 * k, 64);
        DOT(0, 4, 6);
        LOAD_TILE(7, panel + apart + 64 * k, 64);
        DOT(1, 4, 7);
        if (height < HELD_ROWS) continue;
        LOAD_TILE(5, a + 16 * pitch + k, 4 * pitch);
        DOT(2, 5, 6);
        DOT(3, 5, 7);
    }
    EACH_TILE(STORE_TILE)
}
