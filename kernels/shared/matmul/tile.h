// How every tiled product begins and ends. A block multiplies up to `height` pairs of one expert
// by `WIDTH` rows: adjacent rows of one matrix or, in a fused pass, half as many of gate and then
// the same rows of up. Shared memory starts with a `TilePair` for each of the `height` pairs.

// Grid: the row blocks of each tile in turn, so that blocks that run together share their input.
struct TileArgs {
    Pass pass;
    // With weights only if they multiply the input. With no ids, a tile has adjacent tokens.
    DeviceRoute route;
    Inputs xs;
    u64 factor_offset;  // if `has_factors`: the first of the floats in `xs` that scale its rows
    u32 pairs, height, tiles, has_factors;
};

struct TilePair {
    u64 start;  // of its input, in elements
    u32 pair;
    float factor;
};

struct Tile {
    u32 expert, count, top;
    SHARED TilePair* pairs;  // those past `count` repeat the last
    SHARED u8* memory;       // the rest of shared memory
    MatrixData first, second;
};

// The expert, the first place and the pairs of tile `index`.
FN Words<4> tile_entry(CONSTANT TileArgs& args, const DEVICE u32* groups, u32 index) {
    if (args.route.ids.dtype != DTYPE_NONE) return ((const DEVICE Words<4>*)groups)[index];
    const Words<4> run = {
        {0, index * args.height, lesser(args.pairs - index * args.height, args.height), 0}};
    return run;
}

// The pair at `place` in the order of the experts.
FN TilePair tile_pair(CONSTANT TileArgs& args, const DEVICE u32* groups, const DEVICE u8* xs,
                      const DEVICE u8* weights, u32 place) {
    const u32 pair =
        args.route.ids.dtype != DTYPE_NONE ? groups[4 * u64(args.tiles) + place] : place;
    const u32 token = pair / args.route.slots, slot = pair % args.route.slots;
    float factor = pair_weight(args.route, weights, token, slot);
    if (args.has_factors) {
        const u32 per_token = u32(args.xs.per_token);
        factor *=
            ((const DEVICE float*)xs)[args.factor_offset + token * per_token + slot % per_token];
    }
    return TilePair{input_start(args.xs, token, slot), pair, factor};
}

// Finds the block's tile. Returns false if nothing is left to do: it is empty, or its ids are out
// of range and its zeros are written.
template <int WIDTH>
FN bool open_tile(CONSTANT TileArgs& args, Thread t, const DEVICE u32* groups, const DEVICE u8* xs,
                  const DEVICE u8* weights, DEVICE u8* out, PRIVATE Tile& tile) {
    CONSTANT Pass& pass = args.pass;
    const u32 index = t.block_x / pass.row_blocks,
              rows = pass.gating == GATE_FUSED ? WIDTH / 2 : WIDTH;
    const Words<4> entry = tile_entry(args, groups, index);
    tile.expert = entry.at[0];
    tile.count = entry.at[2];
    tile.top = t.block_x % pass.row_blocks * rows;
    tile.pairs = (SHARED TilePair*)t.shared;
    tile.memory = t.shared + args.height * sizeof(TilePair);
    if (tile.count == 0) return false;

    if (t.index < args.height) {
        tile.pairs[t.index] =
            tile_pair(args, groups, xs, weights, entry.at[1] + lesser(t.index, tile.count - 1));
    }
    block_barrier();
    if (tile.expert < args.route.experts) return true;

    for (u32 i = t.index; i < tile.count * rows; i += t.threads) {
        const u32 row = tile.top + i % rows;
        const u64 start = pass.out_offset + tile.pairs[i / rows].pair * pass.out_stride;
        if (row < pass.parts[0].n) store_float(out, pass.out_dtype, start + row, 0.0f);
    }
    return false;
}

// Which part, and which of its rows, row `index` of the tile is.
struct TileRow {
    u32 part, row;
    MatrixData data;
};

template <int WIDTH> FN TileRow tile_row(CONSTANT TileArgs& args, Tile tile, u32 index) {
    const bool second = args.pass.gating == GATE_FUSED && index >= WIDTH / 2;
    return TileRow{second ? 1u : 0u, tile.top + index - (second ? WIDTH / 2 : 0),
                   either(second, tile.first, tile.second)};
}

// Floats from one pair's sums to the next. The padding spreads a fragment over the banks.
template <int WIDTH> FN u32 sums_stride() { return WIDTH + 4; }

// Scales, activates and stores the sums that the block has just written to `tile.memory`.
// A thread keeps to four rows, so that it reads their biases once.
template <int WIDTH>
FN void finish_tile(CONSTANT TileArgs& args, Thread t, Tile tile, DEVICE u8* out) {
    block_barrier();
    CONSTANT Pass& pass = args.pass;
    const bool fused = pass.gating == GATE_FUSED;
    const u32 quads = fused ? WIDTH / 8 : WIDTH / 4, column = 4 * (t.index % quads),
              row = tile.top + column;
    if (row >= pass.parts[0].n) return;
    const u32 count = pass.parts[0].n - row;
    const float scale = scale_of(pass.parts[0], tile.first, tile.expert);
    const float up_scale = fused ? scale_of(pass.parts[1], tile.second, tile.expert) : 0.0f;
    Floats<4> bias, up_bias;
    UNROLL for (int i = 0; i < 4; i++) {
        bias.at[i] = bias_of(pass.parts[0], tile.first, tile.expert, row + i);
        up_bias.at[i] = fused ? bias_of(pass.parts[1], tile.second, tile.expert, row + i) : 0.0f;
    }
    NO_UNROLL for (u32 index = t.index / quads; index < tile.count; index += t.threads / quads) {
        const SHARED Words<4>* sums =
            (const SHARED Words<4>*)(tile.memory + 4 * (index * sums_stride<WIDTH>() + column));
        const u64 place = pass.out_offset + tile.pairs[index].pair * pass.out_stride + row;
        const float factor = tile.pairs[index].factor;
        const Words<4> first = sums[0], second = sums[fused ? WIDTH / 8 : 0];
        Floats<4> values, ups;
        UNROLL for (int i = 0; i < 4; i++) {
            float gate = bits_to_float(first.at[i]) * factor * scale + bias.at[i];
            float up = bits_to_float(second.at[i]) * factor * up_scale + up_bias.at[i];
            if (pass.gating == GATE_IN_OUTPUT && u32(i) < count) {
                up = gate;
                gate = ((DEVICE float*)out)[place + i];
            }
            values.at[i] = gate, ups.at[i] = up;
        }
        activate_all(pass, values, ups);
        store_adjacent(out, pass.out_dtype, place, values, count);
    }
}

// A kernel of 128 threads whose `multiply(args, t, tile, xs)` leaves the tile's sums in
// `tile.memory`, `sums_stride` floats for each pair.
#define TILE_KERNEL(name, WIDTH, blocks, multiply)                                              \
    KERNEL(name, 128, blocks, TileArgs, IN(1, u32, groups), IN(2, u8, xs), IN(3, u8, weights),  \
           MATRIX_BUFFERS(4, 5, 6, first), MATRIX_BUFFERS(7, 8, 9, second), OUT(10, u8, out)) { \
        const Thread t = THIS_THREAD;                                                           \
        Tile tile;                                                                              \
        tile.first = MATRIX_DATA(first);                                                        \
        tile.second = MATRIX_DATA(second);                                                      \
        if (!open_tile<WIDTH>(args, t, groups, xs, weights, out, tile)) return;                 \
        multiply(args, t, tile, xs);                                                            \
        finish_tile<WIDTH>(args, t, tile, out);                                                 \
    }
