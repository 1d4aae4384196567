//! The order in which quantised panels are read, and their prefetching.
//!
//! The panels are cut into [`STREAMS`] shares that are read side by side, a chunk of each in turn,
//! since memory serves several streams faster than one. A panel's chunks keep their order.

use super::Product;
use crate::cpu::simd::{CACHE_LINE, Simd};

const STREAMS: usize = 2;
/// Runs by which prefetching leads. A block's scales may lie at its end, so one block is too few.
const AHEAD: usize = 16;

/// Runs `first..first + runs` of `P` panels, which lie from `starts` on. Where the panels run out,
/// the first stands in.
#[derive(Clone, Copy)]
pub(super) struct Chunk<const P: usize> {
    pub panels: [usize; P],
    pub first: usize,
    pub runs: usize,
    pub starts: [*const u8; P],
    /// To be walked, meanwhile, for as many bytes as the chunk has.
    pub ahead: Prefetcher,
}

/// Calls `body` with each chunk of at most `most` runs, whose panels are in different streams.
#[inline(always)]
pub(super) fn for_each_chunk<const P: usize>(
    product: Product,
    run_bytes: usize,
    most: usize,
    mut body: impl FnMut(Chunk<P>),
) {
    let (count, all_runs) = (product.panels(), product.k / 32);
    let share = count.div_ceil(STREAMS);
    let apart = share * product.stride;
    for row in 0..share {
        for first in (0..all_runs).step_by(most) {
            let runs = most.min(all_runs - first);
            let ahead = row * product.stride + (first + AHEAD) * run_bytes;
            let at = match ahead.checked_sub(apart) {
                Some(beyond) => product.next.wrapping_add(beyond),
                None => product.weights.wrapping_add(ahead),
            };
            let (mut ahead, mut panel) = (Prefetcher { at, apart }, row);
            while panel < count {
                let panels: [_; P] = std::array::from_fn(|p| match panel + p * share {
                    other if other < count => other,
                    _ => panel,
                });
                let starts = std::array::from_fn(|p| {
                    product.weights.wrapping_add(panels[p] * product.stride + first * run_bytes)
                });
                body(Chunk { panels, first, runs, starts, ahead });
                ahead.skip(P * runs * run_bytes);
                panel += P * share;
            }
        }
    }
}

/// A place in every stream. Bytes are counted over them all. It must leave no gaps as it walks: those
/// halve the speed of the CPU's own prefetcher.
#[derive(Clone, Copy)]
pub(super) struct Prefetcher {
    at: *const u8,
    apart: usize,
}

impl Prefetcher {
    /// The step with which `walkers` cover `bytes` between them.
    pub fn pace(bytes: usize, walkers: usize) -> usize {
        bytes.div_ceil(walkers).next_multiple_of(STREAMS)
    }

    #[inline(always)]
    pub fn skip(&mut self, bytes: usize) {
        self.at = self.at.wrapping_add(bytes / STREAMS);
    }

    #[inline(always)]
    fn prefetch<S: Simd>(self, s: S, stream: usize, offset: usize) {
        s.prefetch(self.at.wrapping_add(stream * self.apart + offset));
    }

    /// Prefetches the next `bytes`, and skips them.
    #[inline(always)]
    pub fn step<S: Simd>(&mut self, s: S, bytes: usize) {
        let mut offset = 0;
        loop {
            (0..STREAMS).for_each(|stream| self.prefetch(s, stream, offset));
            offset += CACHE_LINE;
            if offset >= bytes / STREAMS {
                return self.skip(bytes);
            }
        }
    }

    /// Prefetches part `index` of eight of the next `bytes`. Both should be constants.
    #[inline(always)]
    pub fn eighth<S: Simd>(self, s: S, bytes: usize, index: usize) {
        let lines = STREAMS * bytes.div_ceil(STREAMS * CACHE_LINE);
        for line in (index * lines).div_ceil(8)..((index + 1) * lines).div_ceil(8) {
            self.prefetch(s, line % STREAMS, line / STREAMS * CACHE_LINE);
        }
    }
}
