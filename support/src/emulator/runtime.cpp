// Runs one launch on the calling thread, one cluster of blocks at a time, with a fiber for each GPU thread.
//
// A warp runs all the way to its next block barrier before another starts: taking turns sooner
// hides missing barriers. Blocks, warps and lanes go forwards or backwards, so that no kernel can
// rely on their order.

#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include <emulator.h>

// The twin of `RawLaunch` in runtime.rs.
struct Launch {
    void (*kernel)(void* const* parameters);
    void* const* parameters;
    uint8_t* shared;
    uint32_t shared_bytes, threads, grid[3], cluster, backwards;
    uintptr_t fault_address;
    char error[256];
};

namespace {

constexpr uint32_t WARP = 32, MAX_CLUSTER = 8, MAX_THREADS = MAX_CLUSTER * 1024, MAX_EXCHANGE = 256, STATE_BYTES = 4096;
constexpr size_t PAGE = 4096, MAX_SHARED_BYTES = 256 << 10, STACK_BYTES = 256 << 10;

enum class Stop : uint8_t { Barrier, ClusterBarrier, Exchange, Yield, Exit, Failure };

struct Fiber {
    void* stack_pointer;
    EmuPlace place;
    uint32_t exchange_bytes;
    Stop stop;
    bool has_state;
};

struct Machine {
    Launch* launch;
    void* scheduler;
    Fiber* current;
    uint32_t guarded_stacks;
    // Lanes that have moved on deposit into one side while the rest still read the other.
    uint32_t side;
    uint32_t rank;  // of the running block in its cluster
    bool progressed;
    Fiber fibers[MAX_THREADS];
    alignas(16) uint8_t deposits[2][WARP * MAX_EXCHANGE];
    alignas(16) uint8_t states[MAX_THREADS][STATE_BYTES];
    // The shared memory of the cluster's blocks while another runs.
    alignas(16) uint8_t parked[MAX_CLUSTER][MAX_SHARED_BYTES];
    alignas(PAGE) uint8_t stacks[MAX_THREADS][STACK_BYTES];
};

__attribute__((tls_model("initial-exec"))) thread_local Machine* running;

// Saves where to go on in `*from`, and goes on from `to`. The compiler saves the registers.
__attribute__((always_inline)) inline void swap_stacks(void** from, void* to) {
    asm volatile(
        "lea 1f(%%rip), %%rax\n push %%rbp\n push %%rax\n mov %%rsp, (%0)\n"
        "mov %1, %%rsp\n pop %%rax\n pop %%rbp\n jmp *%%rax\n 1:"
        : "+D"(from), "+S"(to)
        :
        : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "xmm0",
          "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11",
          "xmm12", "xmm13", "xmm14", "xmm15", "memory", "cc");
}

__attribute__((always_inline)) inline void suspend(Stop stop) {
    running->current->stop = stop;
    swap_stacks(&running->current->stack_pointer, running->scheduler);
}

void fiber_main() {
    running->launch->kernel(running->launch->parameters);
    suspend(Stop::Exit);
}

bool report(const Fiber& fiber, const char* why) {
    const EmuPlace& at = fiber.place;
    snprintf(running->launch->error, sizeof(Launch::error), "block (%u, %u, %u), thread %u: %s",
             at.block[0], at.block[1], at.block[2], at.index, why);
    return false;
}

struct sigaction previous_actions[NSIG];

void on_signal(int signal, siginfo_t* info, void*) {
    if (!running || !running->current) {
        // Not a kernel's fault: it recurs on return, and goes to the earlier handler.
        sigaction(signal, &previous_actions[signal], nullptr);
        return;
    }
    if (signal == SIGILL) emu_fail("a misaligned access, or an index past a local array");
    if (signal == SIGFPE) emu_fail("an integer division by zero");
    running->launch->fault_address = (uintptr_t)info->si_addr;
    emu_fail("an illegal access");
}

__attribute__((constructor)) void catch_faults() {
    struct sigaction action = {};
    action.sa_sigaction = on_signal;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;
    const int signals[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE};
    for (int signal : signals) sigaction(signal, &action, &previous_actions[signal]);
}

// Runs a warp until all its lanes are at a barrier, yield or have ended.
bool run_warp(Machine& machine, Fiber* lanes, bool backwards) {
    do {
        for (uint32_t turn = 0; turn < WARP; turn++) {
            Fiber& fiber = lanes[backwards ? WARP - 1 - turn : turn];
            machine.current = &fiber;
            swap_stacks(&machine.scheduler, fiber.stack_pointer);
            machine.current = nullptr;
            if (fiber.stop == Stop::Failure) return false;
        }
        for (uint32_t lane = 1; lane < WARP; lane++) {
            if (lanes[lane].stop != lanes->stop || lanes[lane].exchange_bytes != lanes->exchange_bytes)
                return report(lanes[lane], "the lanes of a warp diverge at a barrier or a shuffle");
        }
        machine.side ^= 1;
        machine.progressed |= lanes->stop != Stop::Yield;
    } while (lanes->stop == Stop::Exchange);
    return true;
}

// Runs a block until all its threads are at a cluster barrier or have ended.
bool run_block(Machine& machine, Fiber* fibers, bool backwards) {
    const uint32_t threads = machine.launch->threads, warps = threads / WARP;
    do {
        for (bool first = true, waiting = true; waiting; first = false) {
            waiting = machine.progressed = false;
            for (uint32_t turn = 0; turn < warps; turn++) {
                Fiber* lanes = fibers + WARP * (backwards ? warps - 1 - turn : turn);
                if ((first || lanes->stop == Stop::Yield) && !run_warp(machine, lanes, backwards)) return false;
                waiting |= lanes->stop == Stop::Yield;
            }
            if (waiting && !first && !machine.progressed) return report(*fibers, "the warps of a block wait for each other");
        }
        for (uint32_t index = WARP; index < threads; index += WARP) {
            if (fibers[index].stop != fibers->stop) return report(fibers[index], "the warps of a block diverge at a barrier");
        }
    } while (fibers->stop == Stop::Barrier);
    return true;
}

// The cluster's blocks are those from `y` on.
bool run_cluster(Machine& machine, uint32_t x, uint32_t y, uint32_t z, bool backwards) {
    const Launch& launch = *machine.launch;
    for (uint32_t index = 0; index < launch.cluster * launch.threads; index++) {
        // Staggered, so that the stacks' tops do not all fall in one cache set.
        void** top = (void**)(machine.stacks[index] + STACK_BYTES - index % 61 * 320) - 3;
        top[0] = (void*)fiber_main;
        top[1] = top[2] = nullptr;
        const EmuPlace place = {index % launch.threads, launch.threads, {x, y + index / launch.threads, z}, launch.shared};
        machine.fibers[index] = {top, place, 0, Stop::Barrier, false};
    }
    const bool parks = launch.cluster > 1;
    for (uint32_t rank = 0; rank < launch.cluster; rank++) memset(parks ? machine.parked[rank] : launch.shared, 0xff, launch.shared_bytes);
    do {
        for (uint32_t turn = 0; turn < launch.cluster; turn++) {
            const uint32_t rank = machine.rank = backwards ? launch.cluster - 1 - turn : turn;
            if (parks) memcpy(launch.shared, machine.parked[rank], launch.shared_bytes);
            if (!run_block(machine, machine.fibers + rank * launch.threads, backwards)) return false;
            if (parks) memcpy(machine.parked[rank], launch.shared, launch.shared_bytes);
        }
        for (uint32_t rank = 1; rank < launch.cluster; rank++) {
            const Fiber& fiber = machine.fibers[rank * launch.threads];
            if (fiber.stop != machine.fibers->stop) return report(fiber, "the blocks of a cluster diverge at a barrier");
        }
    } while (machine.fibers->stop == Stop::ClusterBarrier);
    return true;
}

pthread_key_t machine_key;

__attribute__((constructor)) void free_machines_at_exit() {
    pthread_key_create(&machine_key, [](void* machine) {
        running = nullptr;
        munmap(machine, sizeof(Machine));
    });
}

// One for each host thread. Only the pages that are touched take memory.
Machine& this_machine() {
    if (!running) {
        void* pages = mmap(nullptr, sizeof(Machine), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (pages == MAP_FAILED) abort();
        madvise(pages, sizeof(Machine), MADV_NOHUGEPAGE);
        pthread_setspecific(machine_key, running = (Machine*)pages);
    }
    return *running;
}

}  // namespace

extern "C" bool emu_launch(Launch* launch) {
    Machine& machine = this_machine();
    machine.launch = launch;
    while (machine.guarded_stacks < launch->cluster * launch->threads) mprotect(machine.stacks[machine.guarded_stacks++], PAGE, PROT_NONE);
    const uint64_t across = launch->grid[0], down = launch->grid[1] / launch->cluster, blocks = across * down * launch->grid[2];
    for (uint64_t turn = 0; turn < blocks; turn++) {
        const uint64_t block = launch->backwards ? blocks - 1 - turn : turn;
        if (!run_cluster(machine, block % across, block / across % down * launch->cluster, block / across / down, (block ^ launch->backwards) & 1))
            return false;
    }
    return true;
}

const EmuPlace* emu_place() { return &running->current->place; }
unsigned emu_thread() { return running->current->place.index; }
unsigned emu_lane() { return running->current->place.index % WARP; }

void emu_fail(const char* why) {
    report(*running->current, why);
    suspend(Stop::Failure);
    abort();
}

void emu_barrier() {
    running->current->exchange_bytes = 0;
    suspend(Stop::Barrier);
}

void emu_cluster_barrier() {
    running->current->exchange_bytes = 0;
    suspend(Stop::ClusterBarrier);
}

void emu_yield() {
    running->current->exchange_bytes = 0;
    suspend(Stop::Yield);
}

void emu_progress() { running->progressed = true; }

void* emu_in_block(unsigned rank, void* place, unsigned bytes) {
    const Launch& launch = *running->launch;
    const size_t offset = (uint8_t*)place - launch.shared;
    if (rank >= launch.cluster || offset > launch.shared_bytes || offset + bytes > launch.shared_bytes) {
        emu_fail("an access outside the cluster's shared memory");
    }
    return rank == running->rank ? place : running->parked[rank] + offset;
}

const void* emu_gather(const void* mine, unsigned bytes) {
    if (bytes > MAX_EXCHANGE) emu_fail("an exchange of more than 256 bytes");
    uint8_t* all = running->deposits[running->side];
    if (bytes == 4) memcpy(all + emu_lane() * 4, mine, 4);
    else if (bytes > 0) memcpy(all + emu_lane() * bytes, mine, bytes);
    running->current->exchange_bytes = bytes;
    suspend(Stop::Exchange);
    return all;
}

void emu_exchange(const void* mine, unsigned bytes, void* all) { memcpy(all, emu_gather(mine, bytes), WARP * bytes); }

void* emu_thread_state() {
    uint8_t* state = running->states[running->current - running->fibers];
    if (!running->current->has_state) memset(state, 0, STATE_BYTES);
    running->current->has_state = true;
    return state;
}
