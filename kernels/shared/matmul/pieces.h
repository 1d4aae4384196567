// One lane's step in a matrix-vector product: four adjacent rows times a piece of the input, in
// floats.
//
// Each 16-byte load from a panel is one word of all four rows. A piece is 8 entries for dense
// weights, and a run of 32 for quantised ones.

// One row of activations.
struct Vector {
    const DEVICE u8* buffer;
    u64 start, step;
    u32 dtype;
};

FN u32 count_pieces(CONSTANT DeviceMatrices& m) {
    return is_dense(m) ? (m.k + 7) / 8 : m.k / RUN_LEN;
}

FN Floats<4> dense_piece(CONSTANT DeviceMatrices& m, MatrixData data, u32 expert, u32 row, Vector x,
                         u32 piece) {
    const DenseBlock<4> block = load_dense<4>(m, data, expert, row, 8 * piece);
    const Floats<8> values = load_eight(x.buffer, x.dtype, x.start, x.step, 8 * piece, m.k);
    Floats<4> sums = {{0.0f, 0.0f, 0.0f, 0.0f}};
    UNROLL for (int r = 0; r < 4; r++) {
        UNROLL for (int i = 0; i < 8; i++) {
            sums.at[r] = fma32(block.rows[r].at[i], values.at[i], sums.at[r]);
        }
    }
    return sums;
}

FN Floats<4> exact_piece(Run<4, 4> run, Vector x, u32 piece, u32 len) {
    Floats<4> sums = {{0.0f, 0.0f, 0.0f, 0.0f}};
    UNROLL for (int eighth = 0; eighth < 4; eighth++) {
        const int h = eighth / 2;
        const Floats<8> values =
            load_eight(x.buffer, x.dtype, x.start, x.step, RUN_LEN * piece + 8 * eighth, len);
        float total = 0.0f;
        UNROLL for (int i = 0; i < 8; i++) total += values.at[i];
        UNROLL for (int r = 0; r < 4; r++) {
            float sum = 0.0f;
            UNROLL for (int i = 0; i < 8; i++) {
                sum = fma32(code_value(run.codes[h][2 * (eighth % 2) + i / 4][r], i % 4),
                            values.at[i], sum);
            }
            sums.at[r] += run.scale[h][r] * sum + run.offset[h][r] * total;
        }
    }
    return sums;
}

// FP8 takes half of a run's words at a time, as all of them would not fit the registers.
FN Floats<4> float8_piece(CONSTANT DeviceMatrices& m, const DEVICE u8* panel, u32 row, Vector x,
                          u32 piece) {
    Floats<4> sums = {{0.0f, 0.0f, 0.0f, 0.0f}};
    NO_UNROLL for (u32 word = 0; word < 4; word += 2) {
        const Run<4, 2> run = decode_float8<4, 2>(m.format, m.block_bytes, panel, piece, row, word);
        UNROLL for (int h = 0; h < 2; h++) {
            const Floats<8> values = load_eight(x.buffer, x.dtype, x.start, x.step,
                                                RUN_LEN * piece + 16 * h + 4 * word, m.k);
            UNROLL for (int r = 0; r < 4; r++) {
                float sum = 0.0f;
                UNROLL for (int i = 0; i < 8; i++) {
                    sum = fma32(float8_value(run.codes[h][i / 4][r], i % 4), values.at[i], sum);
                }
                sums.at[r] += run.scale[h][r] * sum;
            }
        }
    }
    return sums;
}
