//! The gradients of a softmax, in two passes over a row: one sums, and the other writes.
//!
//! A logit's gradient is `y * (g - Σ y g)`, or `g - exp(y) * Σ g` for a log-softmax. The row kernel
//! takes any call. The other two take those that need only `y` and `g`, and hand it each row in
//! which something is not finite. The choice does not depend on the layout or on the batch.

mod columns;
mod double;
mod rows;

use candle_core::DType;

use crate::cpu::buffer::Buffer;
use crate::cpu::simd::Simd;
use crate::spec::{SoftmaxGradientSpec, SoftmaxOperand};

/// A call's spec and memory. Only [`run`] makes one, so the spec's views lie within the buffers.
#[derive(Clone, Copy)]
struct SoftmaxGradientCall<'a> {
    spec: &'a SoftmaxGradientSpec,
    buffers: &'a [Buffer],
    out: Buffer,
}

/// # Safety
/// `buffers` are the live storages of `spec`. `out` is writable, of the spec's size, which is not 0,
/// and no one else uses it.
pub(super) unsafe fn run<S: Simd>(
    s: S,
    spec: &SoftmaxGradientSpec,
    buffers: &[Buffer],
    out: Buffer,
) {
    let call = SoftmaxGradientCall { spec, buffers, out };
    let is_simple = !spec.needs_logits() && !spec.wanted.is_per_row();
    if is_simple && spec.out_dtype == DType::F64 {
        double::run(s, call);
    } else if is_simple && columns::suits(&spec.forward) {
        columns::run(s, call);
    } else {
        rows::run(s, call);
    }
}

impl SoftmaxGradientCall<'_> {
    /// The result for an entry that takes no part.
    #[inline(always)]
    fn nothing(self) -> f32 {
        if self.spec.forward.log { f32::NEG_INFINITY } else { 0.0 }
    }

    /// From a logit's gradient to the operand's, apart from a softcap.
    #[inline(always)]
    fn factor(self) -> f64 {
        if self.spec.wanted == SoftmaxOperand::Input { self.spec.forward.scale } else { 1.0 }
    }
}
