// Tiles of 16 pairs by 16 dense rows, for a product that would give the GPU too few larger ones,
// such as a layer's gate projection. Nothing is rounded. A warp sums 8 rows for 8 pairs, and its
// lanes share out the columns. Inputs and weights are aligned to 16 bytes.

enum : u32 { NARROW_WIDTH = 16 };

// Each step halves a lane's sums, and the other half goes to its partner.
template <int KEPT> FN void trade_sums(PRIVATE float* sums, u32 lane) {
    const bool upper = lane & KEPT / 2;
    UNROLL for (int i = 0; i < KEPT; i++) {
        const float low = sums[i], high = sums[KEPT + i];
        sums[i] = (upper ? high : low) + shuffle_xor(upper ? low : high, KEPT / 2);
    }
}

FN void multiply_narrow(CONSTANT TileArgs& args, Thread t, Tile tile, const DEVICE u8* xs) {
    CONSTANT DeviceMatrices& m = args.pass.parts[0];
    const u32 first_row = t.warp % 2 * 8, first_pair = t.warp / 2 * 8, dtype = args.xs.rows.dtype;
    float sums[64] = {};
    NO_UNROLL for (u32 column = 8 * t.lane; column < m.k; column += 8 * WARP) {
        Words<4> raw[8][2];
        UNROLL for (int p = 0; p < 8; p++) {
            const u64 entry = tile.pairs[first_pair + p].start + column;
            const DEVICE Words<4>* words =
                (const DEVICE Words<4>*)(xs + entry * (dtype == DTYPE_F32 ? 4 : 2));
            raw[p][0] = words[0];
            if (dtype == DTYPE_F32) raw[p][1] = words[1];
        }
        const DenseBlock<8> block =
            load_aligned<8>(m, tile.first, tile.expert, tile.top + first_row, column);
        UNROLL for (int p = 0; p < 8; p++) {
            const Floats<8> values = dtype == DTYPE_F32 ? join(raw[p][0], raw[p][1])
                                                        : widen(raw[p][0], dtype == DTYPE_F16);
            UNROLL for (int i = 0; i < 64; i++) {
                sums[8 * p + i % 8] =
                    fma32(block.rows[i % 8].at[i / 8], values.at[i / 8], sums[8 * p + i % 8]);
            }
        }
    }
    trade_sums<32>(sums, t.lane);
    trade_sums<16>(sums, t.lane);
    trade_sums<8>(sums, t.lane);
    trade_sums<4>(sums, t.lane);
    trade_sums<2>(sums, t.lane);
    SHARED float* out =
        (SHARED float*)tile.memory + (first_pair + t.lane / 4) * sums_stride<NARROW_WIDTH>();
    UNROLL for (int i = 0; i < 2; i++) out[first_row + 2 * (t.lane % 4) + i] = sums[i];
}

TILE_KERNEL(tile_narrow, NARROW_WIDTH, 2, multiply_narrow)
