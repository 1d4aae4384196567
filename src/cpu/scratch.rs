//! Working memory for kernels whose smallest calls take less time than an aligned allocation.

use std::mem::MaybeUninit;

use super::simd::Lanes;

const STACK_VECTORS: usize = 64;

/// On the stack if it fits.
pub(super) struct Vectors {
    on_stack: [MaybeUninit<Lanes>; STACK_VECTORS],
    on_heap: Vec<Lanes>,
}

impl Vectors {
    #[inline(always)]
    pub fn new() -> Self {
        Self { on_stack: [const { MaybeUninit::uninit() }; STACK_VECTORS], on_heap: Vec::new() }
    }

    #[inline(always)]
    pub fn zeroed(&mut self, len: usize) -> &mut [Lanes] {
        let Some(vectors) = self.on_stack.get_mut(..len) else {
            self.on_heap = vec![Lanes::ZERO; len];
            return &mut self.on_heap;
        };
        vectors.fill(MaybeUninit::new(Lanes::ZERO));
        // SAFETY: all of them have just been written.
        unsafe { vectors.assume_init_mut() }
    }
}
