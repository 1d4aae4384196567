// Models of the wrappers in kernels/cuda/instructions.h. tests/gpu/instructions.rs checks their
// register layouts against CuTe's.

#if __CUDA_ARCH__ >= 800

inline u32 shared_address(const u8* pointer) { return (u32)(u64)pointer; }

// A copy poisons its target when it starts, and lands only when it is waited for. So a read that
// comes too early, or a stage that is refilled while a slower warp still needs it, gives NaN.
struct PendingCopies {
    struct Copy {
        u8* to;
        const u8* from;  // null for zeros
        u32 batch;
    } copies[128];
    u32 started, landed, batches;
};

inline PendingCopies& pending_copies() { return *(PendingCopies*)emu_thread_state(); }

inline void copy_async(u8* to, const u8* from, bool present) {
    PendingCopies& pending = pending_copies();
    if (((u64)to | (u64)from) % 16 != 0) emu_fail("cp.async needs addresses aligned to 16 bytes");
    if (pending.started - pending.landed == 128) emu_fail("more copies in flight than are modelled");
    pending.copies[pending.started++ % 128] = {to, present ? from : nullptr, pending.batches};
    __builtin_memset(to, 0xff, 16);
}

inline void commit_copies() { pending_copies().batches++; }

template <int PENDING> inline void wait_for_copies() {
    PendingCopies& pending = pending_copies();
    for (; pending.landed < pending.started; pending.landed++) {
        const PendingCopies::Copy& copy = pending.copies[pending.landed % 128];
        if (copy.batch + PENDING >= pending.batches) break;
        if (copy.from) __builtin_memcpy(copy.to, copy.from, 16);
        else __builtin_memset(copy.to, 0, 16);
    }
}

inline void load_matrices(u32 (&words)[4], const u8* row) {
    if ((u64)row % 16 != 0) emu_fail("ldmatrix needs rows aligned to 16 bytes");
    // The row travels, not its address: every lane reads shared memory before any goes on.
    const u32(*rows)[4] = (const u32(*)[4])emu_gather(row, 16);
    const u32 lane = emu_lane();
    for (u32 matrix = 0; matrix < 4; matrix++) words[matrix] = rows[8 * matrix + lane / 4][lane % 4];
}

// `PER_WORD` entries of type T make a word, and `entry` extracts one.
template <int PER_WORD, class T, class Entry>
inline void model_mma(T (&c)[4], const u32 (&a)[4], u32 b0, u32 b1, Entry entry) {
    struct Operands { T a[4][PER_WORD], b[2][PER_WORD]; } mine;
    for (int i = 0; i < PER_WORD; i++) {
        for (int word = 0; word < 4; word++) mine.a[word][i] = entry(a[word], i);
        mine.b[0][i] = entry(b0, i);
        mine.b[1][i] = entry(b1, i);
    }
    const Operands* lanes = (const Operands*)emu_gather(&mine, sizeof mine);
    const u32 lane = emu_lane();
    for (u32 out = 0; out < 4; out++) {
        const Operands *row = lanes + lane / 4 * 4, *column = lanes + (2 * (lane % 4) + out % 2) * 4;
        T sum = 0;
        for (u32 word = 0; word < 8; word++) {
            const T *left = row[word % 4].a[word / 4 * 2 + out / 2], *right = column[word % 4].b[word / 4];
            UNROLL for (int i = 0; i < PER_WORD; i++) sum += left[i] * right[i];
        }
        c[out] += sum;
    }
}

inline void mma_f16(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    model_mma<2>(c, a, b0, b1, [](u32 word, int i) { return f16_to_float(word >> 16 * i); });
}

inline void mma_bf16(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    model_mma<2>(c, a, b0, b1, [](u32 word, int i) { return bf16_to_float(word >> 16 * i); });
}

inline void mma_int8(i32 (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    model_mma<4>(c, a, b0, b1, [](u32 word, int i) { return i32(i8(word >> 8 * i)); });
}

#endif
