// One wrapper for each instruction of sm_90a that the tiles use. The emulator has a model of each.

// A signal in shared memory completes a phase whenever `count` arrivals have come.
typedef u64 Signal;

FN void init_signal(Signal* signal, u32 count) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address((u8*)signal)),
                 "r"(count)
                 : "memory");
}

FN void arrive(Signal* signal) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address((u8*)signal))
                 : "memory");
}

// Arrives once the copies that this thread has started have landed.
FN void arrive_after_copies(Signal* signal) {
    asm volatile(
        "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address((u8*)signal))
        : "memory");
}

// Waits while the running phase has this parity. The first phase is even.
FN void await_phase(Signal* signal, u32 parity) {
    asm volatile(
        "{\n\t.reg .pred done;\n\tagain:\n\t"
        "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n\t@!done bra again;\n\t}" ::"r"(
            shared_address((u8*)signal)),
        "r"(parity)
        : "memory");
}

// A warpgroup is four warps. All of one give up, or take, registers.
template <int COUNT> FN void lower_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT> FN void raise_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Names rows of 128 bytes, laid out by `swizzled` from a multiple of 1,024 bytes. Adding n moves
// on by 16 n bytes: along the rows, or by whole runs of eight.
FN u64 describe(const u8* rows) {
    return (shared_address(rows) >> 4 & 0x3fff) | 1ull << 16 | 64ull << 32 | 1ull << 62;
}

// Lets later products read what ordinary copies wrote to shared memory.
FN void publish_to_products() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Products run in the background, in batches. Their registers are theirs until the batch is
// awaited.
FN void open_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FN void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> FN void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving a use of `value` across this point.
FN void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
FN void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

// c += a * b for a warpgroup, with a of 64 rows and b of N columns, both 16 deep. Each warp has 16
// of the rows. `a`, if in registers, and each four floats of `c` are laid out as for `mma_bf16`.
template <int N> struct Wgmma;

#define SUMS_8(at)                                                                   \
    "+f"(c[at]), "+f"(c[at + 1]), "+f"(c[at + 2]), "+f"(c[at + 3]), "+f"(c[at + 4]), \
        "+f"(c[at + 5]), "+f"(c[at + 6]), "+f"(c[at + 7])
#define SUMS_FOR_32 SUMS_8(0), SUMS_8(8)
#define SUMS_FOR_64 SUMS_FOR_32, SUMS_8(16), SUMS_8(24)
#define SUMS_FOR_96 SUMS_FOR_64, SUMS_8(32), SUMS_8(40)
#define SUMS_FOR_128 SUMS_FOR_96, SUMS_8(48), SUMS_8(56)
#define SUMS_FOR_144 SUMS_FOR_128, SUMS_8(64)
#define TEXT_FOR_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define TEXT_FOR_64 \
    TEXT_FOR_32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define TEXT_FOR_96 \
    TEXT_FOR_64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define TEXT_FOR_128 \
    TEXT_FOR_96 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define TEXT_FOR_144 TEXT_FOR_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define WGMMA_TEXT(N, type) \
    "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." type "." type " {" TEXT_FOR_##N "}, "

// `i0` to `i4` number the operands that follow the sums.
#define WGMMA(N, i0, i1, i2, i3, i4)                                                             \
    template <> struct Wgmma<N> {                                                                \
        static FN void f16(float* c, u64 a, u64 b) {                                             \
            asm volatile(WGMMA_TEXT(N, "f16") "%" #i0 ", %" #i1 ", 1, 1, 1, 0, 0;"               \
                         : SUMS_FOR_##N                                                          \
                         : "l"(a), "l"(b));                                                      \
        }                                                                                        \
        static FN void bf16(float* c, u64 a, u64 b) {                                            \
            asm volatile(WGMMA_TEXT(N, "bf16") "%" #i0 ", %" #i1 ", 1, 1, 1, 0, 0;"              \
                         : SUMS_FOR_##N                                                          \
                         : "l"(a), "l"(b));                                                      \
        }                                                                                        \
        static FN void bf16(float* c, const u32 (&a)[4], u64 b) {                                \
            asm volatile(WGMMA_TEXT(N, "bf16") "{%" #i0 ", %" #i1 ", %" #i2 ", %" #i3 "}, %" #i4 \
                                               ", 1, 1, 1, 0;"                                   \
                         : SUMS_FOR_##N                                                          \
                         : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));                  \
        }                                                                                        \
    };

WGMMA(32, 16, 17, 18, 19, 20)
WGMMA(64, 32, 33, 34, 35, 36)
WGMMA(96, 48, 49, 50, 51, 52)
WGMMA(128, 64, 65, 66, 67, 68)
WGMMA(144, 72, 73, 74, 75, 76)
