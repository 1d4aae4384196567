// Kernels that are wrong on purpose, and a sound one. Each runs as two blocks of 64 threads, on 128
// inputs and outputs, with 256 bytes of shared memory.

struct ProbeArgs {
    u32 len, shift;
};

#define PROBE(name) KERNEL(name, 64, 1, ProbeArgs, IN(1, float, xs), OUT(2, float, out))

// Reverses each block's values twice, through shared memory.
FN void reverse_twice(Thread t, const DEVICE float* xs, DEVICE float* out, u32 skipped_barrier) {
    SHARED float* tile = (SHARED float*)t.shared;
    float value = xs[t.block_x * t.threads + t.index];
    for (u32 round = 0; round < 2; round++) {
        tile[t.index] = value;
        if (skipped_barrier != 1) block_barrier();
        value = tile[t.threads - 1 - t.index];
        if (skipped_barrier != 2) block_barrier();
    }
    out[t.block_x * t.threads + t.index] = shuffle_xor(shuffle(value, t.lane ^ 5), 5);
}

#if VARIANT_runs
PROBE(sound) { reverse_twice(THIS_THREAD, xs, out, 0); }
PROBE(no_barrier_after_write) { reverse_twice(THIS_THREAD, xs, out, 1); }
PROBE(no_barrier_after_read) { reverse_twice(THIS_THREAD, xs, out, 2); }
PROBE(reads_unwritten_shared) {
    const Thread t = THIS_THREAD;
    const u32 at = t.block_x * t.threads + t.index;
    out[at] = xs[at] + 0.0f * ((SHARED float*)t.shared)[t.index];
}
PROBE(reads_unwritten_output) {
    const u32 at = THIS_THREAD.block_x * 64 + THIS_THREAD.index;
    out[at] += xs[at];
}
PROBE(reads_past_buffer) { out[0] = xs[args.len]; }
PROBE(writes_before_buffer) { out[-(i32)args.shift] = 0.0f; }
PROBE(writes_past_shared) { ((SHARED float*)THIS_THREAD.shared)[64] = 0.0f; }
PROBE(writes_input) { ((DEVICE float*)xs)[0] = 0.0f; }
PROBE(misaligned_load) { out[0] = bits_to_float(load16((const DEVICE u8*)(xs + args.shift)).x); }
PROBE(divergent_barrier) {
    if (THIS_THREAD.warp == 0) block_barrier();
}
PROBE(divergent_shuffle) {
    if (THIS_THREAD.lane < 16) out[0] = shuffle_xor(xs[0], 1);
}
KERNEL(wrong_binding, 64, 1, ProbeArgs, OUT(1, float, xs), OUT(2, float, out)) {}
KERNEL(wrong_bound, 32, 1, ProbeArgs, IN(1, float, xs), OUT(2, float, out)) {}
#elif VARIANT_wrong_space
PROBE(probe) { ((SHARED float*)out)[0] = 0.0f; }
#elif VARIANT_no_space
FN void clear(float* value) { *value = 0.0f; }
PROBE(probe) { clear(out); }
#elif VARIANT_remote_method
struct Cell {
    float value;
    void clear() { value = 0.0f; }
};
PROBE(probe) { ((DEVICE Cell*)out)->clear(); }
#elif VARIANT_lambda
PROBE(probe) { out[0] = [] { return 0.0f; }(); }
#elif VARIANT_recursion
u32 odd(u32 n);
u32 even(u32 n) { return n == 0 ? 1 : odd(n - 1); }
u32 odd(u32 n) { return n == 0 ? 0 : even(n - 1); }
PROBE(probe) { out[0] = even(args.len); }
#elif VARIANT_long_long
PROBE(probe) { out[0] = (float)(long long)args.len; }
#elif VARIANT_wide_float
PROBE(probe) { out[0] = (double)xs[0]; }
#elif VARIANT_using_directive
using namespace metal;
#elif VARIANT_using_declaration
PROBE(probe) { using metal::fabs; }
#elif VARIANT_unqualified
PROBE(probe) { out[0] = fabs(xs[0]); }
#elif VARIANT_qualified_cast
PROBE(probe) { out[0] = metal::as_type<float>(args.len); }
#elif VARIANT_found_by_argument
PROBE(probe) { threadgroup_barrier(metal::mem_flags::mem_none); }
#elif VARIANT_library_parameter
template <class T> FN void plus(T) {}
PROBE(probe) { plus(metal::make_filled_simdgroup_matrix<float, 8, 8>(0.0f)); }
#elif VARIANT_reserved_type
FN void packed_half8() {}
#elif VARIANT_reserved_word
PROBE(probe) { const u32 fragment = 0; }
#elif VARIANT_reserved_macro
enum : u32 { M_PI_F };
#endif
