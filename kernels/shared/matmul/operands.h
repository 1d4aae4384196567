// What the matrix-vector and the tiled kernels share: their operands, and the activations.
//
// A pair is one slot of one token, numbered `token * slots + slot`. Tokens count from the start
// of a chunk.

template <int N> struct Floats { float at[N]; };

// `Matrices` for a kernel. The first three fields count bytes.
struct DeviceMatrices {
    u64 offset, expert_stride, row_stride;
    u64 scale_offset, bias_offset, bias_stride;
    u32 format, block_bytes, n, k;
    u32 has_scale, has_bias;
    u32 aligned;  // dense rows start on 16 bytes, and 8 divides k
    u32 exact;
};

// The buffers of one `DeviceMatrices`.
struct MatrixData {
    const DEVICE u8* weights;
    const DEVICE float* scale;
    const DEVICE float* bias;
};

#define MATRIX_BUFFERS(a, b, c, name) \
    IN(a, u8, name##_weights), IN(b, float, name##_scale), IN(c, float, name##_bias)
#define MATRIX_DATA(name) MatrixData{name##_weights, name##_scale, name##_bias}

FN MatrixData either(bool second, MatrixData a, MatrixData b) {
    return MatrixData{second ? b.weights : a.weights, second ? b.scale : a.scale,
                      second ? b.bias : a.bias};
}

FN bool is_dense(CONSTANT DeviceMatrices& m) { return m.format <= BF16; }

// Dense row `row`, or the panel that holds quantised row `row`. Rows past the end read the last.
FN const DEVICE u8* find_row(CONSTANT DeviceMatrices& m, MatrixData data, u32 expert, u32 row) {
    const u32 last = lesser(row, m.n - 1), index = is_dense(m) ? last : last / PANEL_ROWS;
    return data.weights + m.offset + expert * m.expert_stride + index * m.row_stride;
}

FN float scale_of(CONSTANT DeviceMatrices& m, MatrixData data, u32 expert) {
    return m.has_scale ? data.scale[m.scale_offset + expert] : 1.0f;
}

FN float bias_of(CONSTANT DeviceMatrices& m, MatrixData data, u32 expert, u32 row) {
    return m.has_bias && row < m.n ? data.bias[m.bias_offset + expert * m.bias_stride + row] : 0.0f;
}

// Which expert each pair goes to, and with what weight.
struct Picks {
    DeviceRows ids, weights;
    u64 first_token;
    u32 slots, first_id, experts, unused;
};

// `picks.experts` for an id that is out of range.
FN u32 local_expert(CONSTANT Picks& picks, i64 id) { return u32(lesser(u64(id) - picks.first_id, u64(picks.experts))); }

// The same for one slot; 0 if there are no ids.
FN u32 picked_expert(CONSTANT Picks& picks, const DEVICE u8* ids, u32 token, u32 slot) {
    if (picks.ids.dtype == DTYPE_NONE) return 0;
    const u64 index = row_start(picks.ids, picks.first_token + token) + slot * picks.ids.step;
    return local_expert(picks, load_id(ids, picks.ids.dtype, index));
}

// 1 if there are no weights.
FN float picked_weight(CONSTANT Picks& picks, const DEVICE u8* weights, u32 token, u32 slot) {
    if (picks.weights.dtype == DTYPE_NONE) return 1.0f;
    const u64 start = row_start(picks.weights, picks.first_token + token);
    return load_float(weights, picks.weights.dtype, start + slot * picks.weights.step);
}

// The shared expert's weight.
FN float sigmoid_of_logit(CONSTANT DeviceRows& rows, const DEVICE u8* logits, u64 token) {
    if (rows.dtype == DTYPE_NONE) return 1.0f;
    return 1.0f / (1.0f + exp32(-((const DEVICE float*)logits)[row_start(rows, token)]));
}

// Activations: `per_token` rows for each token, which its slots take in turn.
struct Inputs {
    DeviceRows rows;
    u64 first_token, per_token;
};

FN u64 input_start(CONSTANT Inputs& xs, u32 token, u32 slot) {
    const u32 turn = slot < xs.per_token ? slot : slot % u32(xs.per_token);
    return row_start(xs.rows, (xs.first_token + token) * xs.per_token + turn);
}

FN Floats<8> widen(Words<4> bits, bool f16) {
    Floats<8> values;
    UNROLL for (int i = 0; i < 8; i++) {
        const u16 entry = u16(bits.at[i / 2] >> (16 * (i % 2)));
        values.at[i] = f16 ? f16_to_float(entry) : bf16_to_float(entry);
    }
    return values;
}

FN Floats<8> join(Words<4> first, Words<4> second) {
    Floats<8> values;
    UNROLL for (int i = 0; i < 4; i++) {
        values.at[i] = bits_to_float(first.at[i]);
        values.at[4 + i] = bits_to_float(second.at[i]);
    }
    return values;
}

// Entries `column..column + 8` of a row of `len` that starts at element `start`; zeros past its end.
FN Floats<8> load_eight(const DEVICE u8* buffer, u32 dtype, u64 start, u64 step, u32 column, u32 len) {
    const bool single = dtype == DTYPE_F32;
    const u32 size = single ? 4 : 2;
    const u64 offset = (start + column * step) * size;
    if (step == 1 && offset % 16 == 0 && column + 8 <= len) {
        const DEVICE Words<4>* words = (const DEVICE Words<4>*)(buffer + offset);
        return single ? join(words[0], words[1]) : widen(words[0], dtype == DTYPE_F16);
    }
    Floats<8> values;
    UNROLL for (int i = 0; i < 8; i++) {
        values.at[i] = 0.0f;
        if (column + i >= len) continue;
        const DEVICE u8* entry = buffer + offset + i * step * size;
        if (single) values.at[i] = *(const DEVICE float*)entry;
        else if (dtype == DTYPE_F16) values.at[i] = f16_to_float(*(const DEVICE u16*)entry);
        else values.at[i] = bf16_to_float(*(const DEVICE u16*)entry);
    }
    return values;
}

template <int R> struct DenseBlock { Floats<8> rows[R]; };

// Columns `column..column + 8` of `R` aligned dense rows; `column` is less than k. All are
// requested before any is used.
template <int R>
FN DenseBlock<R> load_aligned(CONSTANT DeviceMatrices& m, MatrixData data, u32 expert, u32 row, u32 column) {
    DenseBlock<R> block;
    if (m.format == F32) {
        UNROLL for (int r = 0; r < R; r++) {
            const DEVICE Words<4>* words = (const DEVICE Words<4>*)find_row(m, data, expert, row + r);
            block.rows[r] = join(words[column / 4], words[column / 4 + 1]);
        }
    } else {
        Words<4> bits[R];
        UNROLL for (int r = 0; r < R; r++) {
            bits[r] = ((const DEVICE Words<4>*)find_row(m, data, expert, row + r))[column / 8];
        }
        UNROLL for (int r = 0; r < R; r++) block.rows[r] = widen(bits[r], m.format == F16);
    }
    return block;
}

// The same for any dense rows.
template <int R>
FN DenseBlock<R> load_dense(CONSTANT DeviceMatrices& m, MatrixData data, u32 expert, u32 row, u32 column) {
    if (m.aligned) return load_aligned<R>(m, data, expert, row, column);
    const u32 dtype = DTYPE_F32 + m.format, shift = m.format == F32 ? 2 : 1;
    DenseBlock<R> block;
    UNROLL for (int r = 0; r < R; r++) {
        const u64 start = u64(find_row(m, data, expert, row + r) - data.weights) >> shift;
        block.rows[r] = load_eight(data.weights, dtype, start, 1, column, m.k);
    }
    return block;
}

// The first `count` of two or four values, or all of them, from element `index` on.
template <int N> FN void store_adjacent(DEVICE u8* buffer, u32 dtype, u64 index, Floats<N> values, u32 count) {
    if (index % N != 0 || count < N) {
        UNROLL for (int i = 0; i < N; i++) {
            if (u32(i) < count) store_float(buffer, dtype, index + i, values.at[i]);
        }
    } else if (dtype == DTYPE_F32) {
        Words<N> words;
        UNROLL for (int i = 0; i < N; i++) words.at[i] = float_to_bits(values.at[i]);
        *(DEVICE Words<N>*)(buffer + 4 * index) = words;
    } else {
        Words<N / 2> words;
        UNROLL for (int i = 0; i < N; i += 2) {
            words.at[i / 2] = dtype == DTYPE_F16 ? pack_f16(values.at[i], values.at[i + 1]) : pack_bf16(values.at[i], values.at[i + 1]);
        }
        *(DEVICE Words<N / 2>*)(buffer + 2 * index) = words;
    }
}

// The bits of the largest magnitude. As an integer, a NaN is larger than any number.
FN u32 largest_bits(Floats<8> values, u32 largest) {
    UNROLL for (int i = 0; i < 8; i++) largest = greater(largest, float_to_bits(values.at[i]) & 0x7fffffffu);
    return largest;
}

// Signed bytes that stand for multiples of `largest / 127`. They are all zero if that is not
// finite, which makes every product NaN, or if it is too small to invert.
FN Words<2> round_to_bytes(Floats<8> values, float largest) {
    const bool usable = largest > 1e-36f && largest < infinity();
    const float inverse = 127.0f / largest;
    Words<2> codes = {{0, 0}};
    UNROLL for (int i = 0; i < 8; i++) {
        // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
        const u32 code = float_to_bits(fma32(values.at[i], inverse, 12582912.0f)) & 255;
        codes.at[i / 4] |= code << (8 * (i % 4));
    }
    UNROLL for (int i = 0; i < 2; i++) codes.at[i] = usable ? codes.at[i] : 0;
    return codes;
}

enum : u32 { NO_ACTIVATION, SILU, GELU_TANH, RELU2, SWIGLU_OAI };

// Where the gate projection comes from: nowhere, `parts[0]` with up in `parts[1]`, or an earlier
// launch that left it in the output.
enum : u32 { UNGATED, GATE_FUSED, GATE_IN_OUTPUT };

// One or two products of the same input, and what becomes of them. Pair p's result starts at
// element `out_offset + p * out_stride`.
struct Pass {
    DeviceMatrices parts[2];
    u64 out_offset, out_stride;
    u32 out_dtype, gating, activation;
    float alpha, limit;
    u32 row_blocks;  // blocks that cover the rows of one matrix
};

// Any activation, without a branch. `up` counts only in a gated pass. Limits are comparisons,
// which keep a NaN.
FN float apply_curve(CONSTANT Pass& pass, float gate, float up) {
    // (1 + tanh(z)) / 2 is sigmoid(2 z).
    const bool gelu = pass.activation == GELU_TANH;
    const float linear = gelu ? 1.5957691216f : pass.alpha, cubic = gelu ? 1.5957691216f * 0.044715f : 0.0f;
    const float least = pass.activation == RELU2 ? 0.0f : -infinity();
    const float g = gate > pass.limit ? pass.limit : gate < least ? least : gate;
    const float u = up > pass.limit ? pass.limit : up < -pass.limit ? -pass.limit : up;
    const float sigmoid = quick_inverse(1.0f + quick_exp(-g * fma32(cubic * g, g, linear)));
    return g * (pass.activation == RELU2 ? g : sigmoid) * (pass.gating == UNGATED ? 1.0f : u + (pass.activation == SWIGLU_OAI ? 1.0f : 0.0f));
}

FN float activate(CONSTANT Pass& pass, float gate, float up) {
    return pass.activation == NO_ACTIVATION ? gate : apply_curve(pass, gate, up);
}
