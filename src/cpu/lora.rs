//! A LoRA adapter inside the passes of `Experts`.
//!
//! A short pass multiplies each pair's input by `a`, and keeps the few results. The job that has some
//! rows of the expert's own product then adds the same rows of `b` times those.

use candle_core::Result;

use super::buffer::Buffer;
use super::grouping::Group;
use super::matmul::Weights;
use super::matmul::inputs::{InputEncoding, Inputs};
use super::simd::{Lanes, Simd, floats_mut};
use crate::spec::LowRank;

/// One projection's adapter, with a chunk's pairs.
pub(super) struct Adapter<'a> {
    a: Weights<'a>,
    b: Weights<'a>,
    /// `a · x` for each pair.
    reduced: Inputs,
}

/// A thread's room for the steps of an [`Adapter`].
#[derive(Default)]
pub(super) struct Scratch {
    xs: Vec<*const u8>,
    results: Vec<Lanes>,
}

impl Scratch {
    /// Takes `xs`, and makes room for `vectors` results for each.
    fn prepare(&mut self, xs: impl Iterator<Item = *const u8>, vectors: usize) {
        self.xs.clear();
        self.xs.extend(xs);
        self.results.resize(self.results.len().max(self.xs.len() * vectors), Lanes::ZERO);
    }
}

impl<'a> Adapter<'a> {
    /// Scratch for each pair.
    pub fn pair_bytes(factors: &LowRank) -> usize {
        InputEncoding::F32.row_bytes(factors.a.n)
    }

    /// # Safety
    /// `buffers` are the storages that `factors` were validated against, live and unchanged for `'a`.
    pub unsafe fn new(factors: &'a LowRank, buffers: &'a [Buffer], pairs: usize) -> Result<Self> {
        // SAFETY: the caller's promise.
        let [a, b] = [&factors.a, &factors.b].map(|spec| unsafe { Weights::new(spec, buffers) });
        Ok(Self { a, b, reduced: Inputs::new(InputEncoding::F32, pairs, factors.a.n)? })
    }

    /// Keeps `gain * a · x` for each pair of `group`, with a gain of 1 if `gains` is empty.
    ///
    /// # Safety
    /// `xs` are those pairs' written rows of F32 `Inputs`, and no other call has this group.
    pub unsafe fn reduce<S: Simd>(
        &self,
        s: S,
        group: &Group,
        (xs, gains): (impl Iterator<Item = *const u8>, &[f32]),
        scratch: &mut Scratch,
    ) {
        let a = self.a.slice(group.expert, 0, self.a.spec.n);
        scratch.prepare(xs, a.vectors());
        // Reading `a` fetches the start of `b`, which the next pass needs.
        let b = self.b.slice(group.expert, 0, self.b.spec.n);
        // SAFETY: the caller's promise; an adapter's factors take F32 inputs.
        unsafe { a.multiply(s, &scratch.xs, gains, Some(&b), &mut scratch.results) };
        let results = scratch.results.chunks_exact_mut(a.vectors());
        s.run(
            #[inline(always)]
            || {
                for (pair, values) in group.pairs.clone().zip(results) {
                    floats_mut(values)[a.len()..].fill(0.0);
                    // SAFETY: the values are this pair's row, which the caller alone has.
                    unsafe { self.reduced.write(s, pair, 0, values) };
                }
            },
        );
    }

    /// Adds to `out`, which has up to `len` rows from `first` on of each pair's product.
    ///
    /// # Safety
    /// [`reduce`](Self::reduce) has run on `group`.
    pub unsafe fn add<S: Simd>(
        &self,
        s: S,
        group: &Group,
        (first, len): (usize, usize),
        out: &mut [Lanes],
        scratch: &mut Scratch,
    ) {
        let b = self.b.slice(group.expert, first, len);
        // The kernel's own prefetching leads by one block, which for rows this short is too little.
        b.prefetch(s);
        scratch.prepare(group.pairs.clone().map(|pair| self.reduced.row(pair)), b.vectors());
        let terms = &mut scratch.results[..scratch.xs.len() * b.vectors()];
        // SAFETY: the caller's promise; an adapter's factors take F32 inputs.
        unsafe { b.multiply(s, &scratch.xs, &[], None, terms) };
        s.run(
            #[inline(always)]
            || {
                for (sum, term) in out.iter_mut().zip(&*terms) {
                    s.store(sum, s.add(s.load(sum), s.load(term)));
                }
            },
        );
    }
}
