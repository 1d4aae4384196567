//! The product that both gradients of `mul_mat_id` are made of: a few rows of scalars times a block.
//!
//! Both sum along the rows of their right operand, so a tile holds outputs in its lanes and takes
//! each left value as a broadcast. The block is packed once, as f32, into strips one tile wide. It
//! stays in L2 and streams past the left rows, which stay in L1.

use super::{BLANK, PIECE, Piece, read};
use crate::cpu::buffer::Strided;
use crate::cpu::simd::{LANES, Lanes, Simd, floats_mut};

/// The most rows and columns of a block: 256 KiB.
pub(super) const DEPTH: usize = 256;
pub(super) const WIDTH: usize = PIECE;
/// Left rows in a tile. Their sums take 12 registers, or 24 of NEON's.
pub(super) const HEIGHT: usize = 6;
/// Rows by which the prefetching of a block's source leads its packing.
pub(super) const ROWS_AHEAD: usize = 4;
/// The same for the block itself, on its way from L2.
const VECTORS_AHEAD: usize = 8;

pub(super) type Tile = [Piece; HEIGHT];
pub(super) const BLANK_TILE: Tile = [BLANK; HEIGHT];

/// Vectors across a strip.
const fn strip_vectors<S: Simd>() -> usize {
    if S::PART_LANES == LANES { 2 } else { 1 }
}

pub(super) struct PackedBlock {
    vectors: Vec<Lanes>,
    /// Vectors from one strip to the next: odd, so that a row's parts do not share a set of L1.
    stride: usize,
}

impl PackedBlock {
    /// Room for `depth` rows of `width` columns.
    pub fn new<S: Simd>(depth: usize, width: usize) -> Self {
        let stride = (depth.next_multiple_of(LANES) * strip_vectors::<S>()) | 1;
        let strips = width.div_ceil(LANES * strip_vectors::<S>());
        Self { vectors: vec![Lanes::ZERO; strips * stride], stride }
    }

    #[inline(always)]
    fn place<S: Simd>(&self, row: usize, vector: usize) -> usize {
        let across = strip_vectors::<S>();
        vector / across * self.stride + row * across + vector % across
    }

    /// # Safety
    /// `source` is readable for `width` floats.
    #[inline(always)]
    pub unsafe fn pack_row<S: Simd>(
        &mut self,
        s: S,
        row: usize,
        (source, width): (Strided, usize),
        spare: &mut Piece,
    ) {
        // SAFETY: the caller's promise.
        for (vector, lanes) in unsafe { read(s, source, (0, width), 0.0, spare) }.iter().enumerate()
        {
            let place = self.place::<S>(row, vector);
            s.store(&mut self.vectors[place], s.load(lanes));
        }
    }

    /// Packs 16 rows from `first` on, given a vector for each column. There are 16 or a multiple.
    #[inline(always)]
    pub fn pack_columns<S: Simd>(&mut self, first: usize, columns: &[Lanes]) {
        for (vector, square) in columns.as_chunks::<LANES>().0.iter().enumerate() {
            let place = self.place::<S>(first, vector);
            let rows = floats_mut(&mut self.vectors[place..]);
            let rows = &mut rows[..((LANES - 1) * strip_vectors::<S>() + 1) * LANES];
            for row in 0..LANES {
                for (column, lanes) in square.iter().enumerate() {
                    rows[row * strip_vectors::<S>() * LANES + column] = lanes.0[row];
                }
            }
        }
    }

    /// `tile[i] = Σ left[i * ROW + d * STEP] * row d`, for `height` of `i` and `depth` of `d`.
    /// `left` has room for [`HEIGHT`] rows, whatever `height` is. Meanwhile `width` floats at each
    /// of `ahead` are prefetched, a strip at a time.
    pub fn multiply<S: Simd, const ROW: usize, const STEP: usize>(
        &self,
        s: S,
        left: &[f32],
        (height, depth, width): (usize, usize, usize),
        ahead: &[*const u8],
        tile: &mut Tile,
    ) {
        match height {
            0..=2 => self.tiles::<S, 2, ROW, STEP>(s, left, (depth, width), ahead, tile),
            3..=4 => self.tiles::<S, 4, ROW, STEP>(s, left, (depth, width), ahead, tile),
            _ => self.tiles::<S, HEIGHT, ROW, STEP>(s, left, (depth, width), ahead, tile),
        }
    }

    fn tiles<S: Simd, const H: usize, const ROW: usize, const STEP: usize>(
        &self,
        s: S,
        left: &[f32],
        (depth, width): (usize, usize),
        ahead: &[*const u8],
        tile: &mut Tile,
    ) {
        assert!(depth > 0 && (H - 1) * ROW + (depth - 1) * STEP < left.len());
        s.run(
            #[inline(always)]
            move || {
                let across = const { strip_vectors::<S>() };
                for strip in 0..width.div_ceil(LANES * across) {
                    for row in ahead {
                        for v in 0..across {
                            s.prefetch(row.wrapping_add((strip * across + v) * size_of::<Lanes>()));
                        }
                    }
                    let rows = &self.vectors[strip * self.stride..][..depth * across];
                    let (mut sums, mut at) = ([[s.splat(0.0); 2]; H], left.as_ptr());
                    for row in rows.chunks_exact(across) {
                        for lanes in row {
                            s.prefetch(
                                std::ptr::from_ref(lanes).wrapping_add(VECTORS_AHEAD).cast(),
                            );
                        }
                        let right = [s.load(&row[0]), s.load(&row[across - 1])];
                        for (i, sums) in sums.iter_mut().enumerate() {
                            // SAFETY: the assertion above.
                            let value = s.splat(unsafe { at.add(i * ROW).read() });
                            for v in 0..across {
                                sums[v] = s.mul_add(value, right[v], sums[v]);
                            }
                        }
                        at = at.wrapping_add(STEP);
                    }
                    for (out, sums) in tile.iter_mut().zip(sums) {
                        for v in 0..across {
                            s.store(&mut out[strip * across + v], sums[v]);
                        }
                    }
                }
            },
        );
    }
}
