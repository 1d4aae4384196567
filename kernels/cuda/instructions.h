// One wrapper for each instruction of sm_80 that C++ cannot spell. The emulator has a model of
// each.

#if __CUDA_ARCH__ >= 800

FN u32 shared_address(const u8* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// Starts a copy of 16 bytes to shared memory. If not `present` it reads nothing and writes zeros.
FN void copy_async(u8* to, const u8* from, bool present) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(__cvta_generic_to_global(from)), "r"(present ? 16 : 0)
                 : "memory");
}

// Closes a batch of this thread's copies.
FN void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's last `PENDING` batches.
template <int PENDING> FN void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Four matrices of 8 rows by 16 bytes. Lane l names row l % 8 of matrix l / 8, and gets word l % 4
// of row l / 4 of each.
FN void load_matrices(u32 (&words)[4], const u8* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// c += a * b, for a of 16 rows and b of 8 columns, both 8 words deep. With g = lane / 4 and
// q = lane % 4, a holds word q of rows g and g + 8, then word q + 4 of the same; b0 and b1 are
// words q and q + 4 of column g; c holds columns 2q and 2q + 1 of row g, then of row g + 8.
#define MMA_OPERANDS(c_type)                                                           \
    " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" : c_type(c[0]), \
                                                                         c_type(c[1]), \
                                                                         c_type(c[2]), \
                                                                         c_type(c[3])  \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1)

FN void mma_f16(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32" MMA_OPERANDS("+f"));
}

FN void mma_bf16(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32" MMA_OPERANDS("+f"));
}

FN void mma_int8(i32 (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32" MMA_OPERANDS("+r"));
}

#endif
