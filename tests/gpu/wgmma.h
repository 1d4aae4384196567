// One warpgroup multiplies by columns 16 `step` to 16 `step` + 15 of 32 staged rows.

struct ProbeArgs { u32 step; };

// `given` has the staged bytes of b, then those of a, then four words of a for each thread.
template <bool IN_REGISTERS> FN void probe_wgmma(const ProbeArgs& args, Thread t, const u32* given, u32* got) {
    enum : u32 { B_WORDS = 32 * 32, WORDS = B_WORDS + 64 * 32 };
    u8* staged = t.shared + -shared_address(t.shared) % 1024;
    for (u32 i = t.index; i < WORDS; i += t.threads) ((u32*)staged)[i] = given[i];
    block_barrier();
    const u32* own = given + WORDS + 4 * t.index;
    const u32 a[4] = {own[0], own[1], own[2], own[3]};
    float c[16] = {};
    open_products();
    if (IN_REGISTERS) Wgmma<32>::bf16(c, a, describe(staged) + 2 * args.step);
    else Wgmma<32>::bf16(c, describe(staged + 4 * B_WORDS) + 2 * args.step, describe(staged) + 2 * args.step);
    commit_products();
    await_products<0>();
    for (int i = 0; i < 16; i++) got[16 * t.index + i] = u32(i32(c[i]));
}

KERNEL(probe_registers, 128, 1, ProbeArgs, IN(1, u32, given), OUT(2, u32, got)) { probe_wgmma<true>(args, THIS_THREAD, given, got); }
KERNEL(probe_shared, 128, 1, ProbeArgs, IN(1, u32, given), OUT(2, u32, got)) { probe_wgmma<false>(args, THIS_THREAD, given, got); }

KERNEL(probe_deadlock, 128, 1, ProbeArgs, IN(1, u32, given), OUT(2, u32, got)) {
    const Thread t = THIS_THREAD;
    if (t.index == 0) init_signal((Signal*)t.shared, t.threads + 1);
    block_barrier();
    arrive((Signal*)t.shared);
    await_phase((Signal*)t.shared, 0);
}
