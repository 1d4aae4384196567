// Models of the wrappers in kernels/cuda/wgmma/instructions.h.

struct Signal {
    u16 count, missing;
    u32 phase;
};

inline void init_signal(Signal* signal, u32 count) { *signal = {u16(count), u16(count), 0}; }

inline void arrive(Signal* signal) {
    emu_progress();
    if (--signal->missing == 0) *signal = {signal->count, signal->count, signal->phase + 1};
}

inline void arrive_after_copies(Signal* signal) {
    commit_copies();
    wait_for_copies<0>();
    arrive(signal);
}

inline void await_phase(Signal* signal, u32 parity) {
    while (signal->phase % 2 == parity) emu_yield();
}

template <int COUNT> inline void lower_registers() {}
template <int COUNT> inline void raise_registers() {}

inline u64 describe(const u8* rows) {
    if (shared_address(rows) % 1024 != 0) emu_fail("swizzled rows must start on a multiple of 1,024 bytes");
    return (u64)rows / 16;
}

inline void publish_to_products() {}
template <class T> inline void pin(T&) {}

// A product runs only when it is awaited. So sums that are read too soon, and operands that are
// overwritten too soon, give wrong results.
struct PendingProducts {
    struct Product {
        float* c;
        const u32* a_words;  // null if `a` is in shared memory
        u64 a, b;
        u16 n, is_f16;
        u32 batch;
    } products[16];
    u32 started, done, batches, open;
};

inline PendingProducts& pending_products() { return *(PendingProducts*)(&pending_copies() + 1); }

inline void open_products() { pending_products().open = true; }

inline void commit_products() {
    pending_products().batches++;
    pending_products().open = false;
}

inline void start_product(float* c, const u32* a_words, u64 a, u64 b, u16 n, bool is_f16) {
    PendingProducts& pending = pending_products();
    if (!pending.open) emu_fail("a product needs open_products first");
    if (pending.started - pending.done == 16) emu_fail("more products in flight than are modelled");
    pending.products[pending.started++ % 16] = {c, a_words, a, b, n, is_f16, pending.batches};
}

typedef float Depth __attribute__((ext_vector_type(16)));
typedef u16 DepthBits __attribute__((ext_vector_type(16)));

inline Depth widen_depth(DepthBits bits, bool is_f16) {
    typedef _Float16 Halves __attribute__((ext_vector_type(16)));
    typedef u32 Wide __attribute__((ext_vector_type(16)));
    if (is_f16) return __builtin_convertvector(__builtin_bit_cast(Halves, bits), Depth);
    return __builtin_bit_cast(Depth, __builtin_convertvector(bits, Wide) << 16);
}

// The swizzle flips bits 4 to 6 of an address by bits 7 to 9.
inline Depth described_row(u64 descriptor, u32 row, bool is_f16) {
    DepthBits bits;
    for (u32 half = 0; half < 2; half++) {
        const u64 plain = 16 * descriptor + 128 * row + 16 * half;
        __builtin_memcpy((u8*)&bits + 16 * half, (const u8*)(plain ^ (plain >> 3 & 0x70)), 16);
    }
    return widen_depth(bits, is_f16);
}

inline void run_product(const PendingProducts::Product& product) {
    const u32 lane = emu_lane(), first_row = emu_thread() / 32 % 4 * 16 + lane / 4;
    Depth rows[2];
    if (product.a_words) {
        const u32(*lanes)[4] = (const u32(*)[4])emu_gather(product.a_words, 16) + lane / 4 * 4;
        for (u32 h = 0; h < 2; h++) {
            u32 words[8];
            for (u32 word = 0; word < 8; word++) words[word] = lanes[word % 4][word / 4 * 2 + h];
            rows[h] = widen_depth(__builtin_bit_cast(DepthBits, words), product.is_f16);
        }
    } else {
        for (u32 h = 0; h < 2; h++) rows[h] = described_row(product.a, first_row + 8 * h, product.is_f16);
    }
    for (u32 own = 0; own < product.n / 4u; own++) {
        const Depth column = described_row(product.b, own / 2 * 8 + 2 * (lane % 4) + own % 2, product.is_f16);
        for (u32 h = 0; h < 2; h++) {
            const Depth terms = rows[h] * column;
            const auto eight = terms.lo + terms.hi;
            const auto four = eight.lo + eight.hi;
            product.c[own / 2 * 4 + 2 * h + own % 2] += (four.x + four.y) + (four.z + four.w);
        }
    }
}

template <int PENDING> inline void await_products() {
    PendingProducts& pending = pending_products();
    for (; pending.done < pending.started; pending.done++) {
        if (pending.products[pending.done % 16].batch + PENDING >= pending.batches) break;
        run_product(pending.products[pending.done % 16]);
    }
    emu::warp_barrier();
}

template <int N> struct Wgmma {
    static void f16(float* c, u64 a, u64 b) { start_product(c, nullptr, a, b, N, true); }
    static void bf16(float* c, u64 a, u64 b) { start_product(c, nullptr, a, b, N, false); }
    static void bf16(float* c, const u32 (&a)[4], u64 b) { start_product(c, a, 0, b, N, false); }
};
