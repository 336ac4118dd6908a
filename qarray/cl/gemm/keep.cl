// Packs whole matrices as panels.cl packs a slab, for the kernels to find in `kept`:
//
//     a line whose first word is 1, then [matrix][panel][k / RUN][LANES columns][RUN]
//
// A work-item takes the TILE_COLUMNS of one tile.

kernel void keep(SLICE, const Problem p, global const B_CODE *restrict b, global uchar *restrict kept) {
    RETURN_IF_IDLE;
    const Tile tile = tile_at(p, GROUP_ID);
    const long corner = tile.b + tile.column * (K_CONTIGUOUS ? p.b_pitch : 1);
    if (GROUP_ID == 0) *(global int *)kept = 1;
    pack_slab(p, b, corner, p.depth, tile.columns, (uchar *)kept_panel(p, kept, tile, 0, 0), KEPT_PITCH);
}
