// Wraps KERNEL, to export for each kernel its signature as text and a way to call it.
#pragma once

#include <emulator.h>

#ifdef __OPENCL_CPP_VERSION__
#pragma OPENCL EXTENSION __cl_clang_function_pointers : enable
#endif

namespace emu {

// A parameter comes as an address or, if it is one of Metal's builtins, as one of these numbers,
// which signature.rs picks by its attribute.
enum Builtin : unsigned long { LANE, WARP, WARPS, BLOCK };

template <class T> struct Parameter;
template <class T> struct Parameter<T*> {
    static T* get(unsigned long slot) { return (T*)slot; }
};
template <class T> struct Parameter<T&> {
    static T& get(unsigned long slot) { return *(T*)slot; }
};
template <> struct Parameter<unsigned> {
    static unsigned get(unsigned long slot) {
        return slot == LANE ? emu_lane() : slot == WARP ? emu_thread() / 32 : emu_place()->threads / 32;
    }
};

#ifdef __OPENCL_CPP_VERSION__
typedef unsigned Position __attribute__((ext_vector_type(3)));
template <> struct Parameter<Position> {
    static Position get(unsigned long) {
        return Position{emu_place()->block[0], emu_place()->block[1], emu_place()->block[2]};
    }
};
template <class T> struct Parameter<__private T> : Parameter<T> {};
#endif

template <class, unsigned... Index> struct Indices {};

template <class... P, unsigned... Index>
inline void call(void (*entry)(P...), const EMU_PRIVATE unsigned long* slots, Indices<unsigned, Index...>) {
    entry(Parameter<P>::get(slots[Index])...);
}

template <class... P> inline void call(void (*entry)(P...), const EMU_PRIVATE unsigned long* slots) {
    call(entry, slots, __make_integer_seq<Indices, unsigned, sizeof...(P)>());
}

}  // namespace emu

#define EMU_QUOTE(...) #__VA_ARGS__
#define EMU_KERNEL(name, threads, Args, ...)                                                          \
    __VA_ARGS__;                                                                                      \
    extern "C" void emu_run_##name(const EMU_PRIVATE unsigned long* slots) { emu::call(name, slots); } \
    extern "C" EMU_TEXT char* emu_describe_##name(EMU_PRIVATE unsigned* sizes) {                      \
        sizes[0] = threads, sizes[1] = sizeof(Args);                                                  \
        return EMU_QUOTE(__VA_ARGS__);                                                                \
    }                                                                                                 \
    __VA_ARGS__
#define KERNEL(name, threads, blocks, Args, ...) \
    EMU_KERNEL(name, threads, Args, ENTRY_POINT(name, threads, blocks, Args, __VA_ARGS__))
