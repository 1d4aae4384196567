// What runtime.cpp offers to the stubs of both vendors' headers, and to models of instructions.
#pragma once

#ifdef __OPENCL_CPP_VERSION__
#define EMU_PRIVATE __private
#define EMU_TEXT const __constant
#else
#define EMU_PRIVATE
#define EMU_TEXT const
#endif

struct EmuPlace {
    unsigned index, threads, block[3];
    EMU_PRIVATE void* shared;
};

extern "C" {
const EMU_PRIVATE EmuPlace* emu_place();
unsigned emu_thread();
unsigned emu_lane();

// Ends the launch with an error.
__attribute__((noreturn)) void emu_fail(EMU_TEXT char* why);

void emu_barrier();
void emu_cluster_barrier();

// Lets the block's other warps run, for a warp that waits on shared memory. Whoever changes what
// such a warp may wait for calls `emu_progress`; without that, waiting is a deadlock.
void emu_yield();
void emu_progress();

// Where `bytes` of shared memory at `place` are in the cluster's block `rank`.
EMU_PRIVATE void* emu_in_block(unsigned rank, EMU_PRIVATE void* place, unsigned bytes);

// Every lane of the warp deposits up to 256 bytes, and gets all 32 deposits, lane 0's first. They
// last until the lane's next exchange or barrier.
const EMU_PRIVATE void* emu_gather(const EMU_PRIVATE void* mine, unsigned bytes);
// The same, copied to `all`.
void emu_exchange(const EMU_PRIVATE void* mine, unsigned bytes, EMU_PRIVATE void* all);

// 4 KB for each thread, zeroed when its block starts.
EMU_PRIVATE void* emu_thread_state();
}

namespace emu {

template <class T> inline T shuffle(T value, unsigned lane) {
    return ((const EMU_PRIVATE T*)emu_gather(&value, sizeof(T)))[lane % 32];
}

inline unsigned largest(unsigned value) {
    const EMU_PRIVATE unsigned* values = (const EMU_PRIVATE unsigned*)emu_gather(&value, 4);
    for (unsigned lane = 0; lane < 32; lane++) value = values[lane] > value ? values[lane] : value;
    return value;
}

inline void warp_barrier() { emu_gather(nullptr, 0); }

}  // namespace emu
