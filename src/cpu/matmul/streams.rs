//! The order in which quantised panels are read, and their prefetching.
//!
//! The panels are cut into [`STREAMS`] shares that are read side by side, a chunk of each in turn,
//! since memory serves several streams faster than one. A panel's chunks keep their order.

use super::Product;
use crate::cpu::simd::{CACHE_LINE, Simd};

const STREAMS: usize = 2;
/// Runs by which prefetching leads. A block's scales may lie at its end, so one block is too few.
const AHEAD: usize = 16;

/// Runs `first..first + runs` of a panel, which lie from `start` on.
#[derive(Clone, Copy)]
pub(super) struct Chunk {
    pub panel: usize,
    pub first: usize,
    pub runs: usize,
    pub start: *const u8,
    /// To be walked, meanwhile, for as many bytes as the chunk has.
    pub ahead: Walk,
}

/// Calls `body` with each chunk of at most `most` runs.
#[inline(always)]
pub(super) fn for_each_chunk(
    product: Product,
    run_bytes: usize,
    most: usize,
    mut body: impl FnMut(Chunk),
) {
    let (panels, all_runs) = (product.panels(), product.k / 32);
    let share = panels.div_ceil(STREAMS);
    let apart = share * product.stride;
    for row in 0..share {
        for first in (0..all_runs).step_by(most) {
            let (runs, offset) =
                (most.min(all_runs - first), row * product.stride + first * run_bytes);
            let ahead = offset + AHEAD * run_bytes;
            let at = match ahead.checked_sub(apart) {
                Some(beyond) => product.next.wrapping_add(beyond),
                None => product.weights.wrapping_add(ahead),
            };
            let (mut ahead, mut panel) = (Walk { at, apart }, row);
            let mut start = product.weights.wrapping_add(offset);
            while panel < panels {
                body(Chunk { panel, first, runs, start, ahead });
                ahead.skip(runs * run_bytes);
                (panel, start) = (panel + share, start.wrapping_add(apart));
            }
        }
    }
}

/// A place in every stream. Bytes are counted over them all. A walk must leave no gaps: those halve
/// the speed of the CPU's own prefetcher.
#[derive(Clone, Copy)]
pub(super) struct Walk {
    at: *const u8,
    apart: usize,
}

impl Walk {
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
