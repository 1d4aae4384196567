// One warp runs one instruction on the registers that the test gives it.

struct ProbeArgs { u32 words; };  // for each lane

template <class T, class Mma> FN void probe_mma(Mma mma, const u32* given, u32* got) {
    const u32 a[4] = {given[0], given[1], given[2], given[3]};
    T c[4];
    for (int i = 0; i < 4; i++) c[i] = T(i32(given[6 + i]));
    mma(c, a, given[4], given[5]);
    for (int i = 0; i < 4; i++) got[i] = u32(i32(c[i]));
}

#define PROBE_MMA(name, T)                                                      \
    KERNEL(probe_##name, 32, 1, ProbeArgs, IN(1, u32, given), OUT(2, u32, got)) { \
        const Thread t = THIS_THREAD;                                           \
        probe_mma<T>(name, given + args.words * t.lane, got + 4 * t.lane);      \
    }

PROBE_MMA(mma_f16, float)
PROBE_MMA(mma_bf16, float)
PROBE_MMA(mma_int8, i32)

// Each lane's row travels through shared memory, at a place that is not its lane's.
template <int PENDING> FN void probe_rows(const ProbeArgs& args, Thread t, const u32* given, u32* got) {
    u8* row = t.shared + 16 * (t.lane * 7 % WARP);
    copy_async(row, (const u8*)(given + args.words * t.lane), true);
    commit_copies();
    wait_for_copies<PENDING>();
    block_barrier();
    u32 words[4];
    load_matrices(words, row);
    for (int i = 0; i < 4; i++) got[4 * t.lane + i] = words[i];
}

KERNEL(probe_ldmatrix, 32, 1, ProbeArgs, IN(1, u32, given), OUT(2, u32, got)) {
    probe_rows<0>(args, THIS_THREAD, given, got);
}

KERNEL(probe_early_read, 32, 1, ProbeArgs, IN(1, u32, given), OUT(2, u32, got)) {
    probe_rows<1>(args, THIS_THREAD, given, got);
}
