// The 8-bit product on the tensor cores of compute capability 8.0 and later. See staging.cl.
//
// Eight warps share a 128 x 128 tile, each making 64 x 32 sums from 16 x 8 x 32 pieces. Two stages take turns.

// Four blocks of 8 lines by 16 bytes. Threads 8i..8i+7 give the addresses of block i's lines.
INLINE void load_blocks(uint *to, uint address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address));
}

INLINE void multiply(int *sums, const uint *a, const uint *b) {
    asm volatile("mma.sync.aligned.m16n8k32.row.col.s32" A_PTX B_PTX ".s32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void matmul(SLICE, const Problem p, global const char *a, global const char *b, epilogue_PARAMETERS) {
    local char memory[2 * STAGE_BYTES + 128];
    const uint base = ((uint)(size_t)memory + 127) & ~127u;
    const Tile tile = tile_at(p, GROUP_ID);
    const Source source = source_of(p, tile, a, b);
    const int warp = get_local_id(0) / 32, t = get_local_id(0) % 32, top = warp / 4 * 64, left = warp % 4 * 32;

    int sums[4][16];
    UNROLL for (int i = 0; i < 64; i++) sums[i / 16][i % 16] = 0;
    fetch_stage(base, p, source, 0);
    for (int step = 0; step * LINE < (int)p.depth; step++) {
        PTX("cp.async.wait_all;");
        barrier(CLK_LOCAL_MEM_FENCE);
        if ((step + 1) * LINE < (int)p.depth)
            fetch_stage(base + (step + 1) % 2 * STAGE_BYTES, p, source, (step + 1) * LINE);
        const uint stage = base + step % 2 * STAGE_BYTES;
        UNROLL for (int piece = 0; piece < PIECES; piece += 2) {
            uint rows[4], columns[8];
            UNROLL for (int j = 0; j < 2; j++) {
                const int line = TILE_ROWS + left + 16 * j + t / 16 * 8 + t % 8;
                load_blocks(columns + 4 * j, stage + place_in_stage(line, piece + t / 8 % 2));
            }
            UNROLL for (int i = 0; i < 4; i++) {
                load_blocks(rows, stage + place_in_stage(top + 16 * i + t % 16, piece + t / 16));
                UNROLL for (int j = 0; j < 4; j++) multiply(sums[i] + 4 * j, rows, columns + 2 * j);
            }
        }
    }
    UNROLL for (int i = 0; i < 4; i++) finish_rows(sums[i], tile, top + 16 * i, left, epilogue_ARGUMENTS);
}
