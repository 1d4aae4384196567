//! Tensor memory of any type and stride, to and from vectors of f32.

use candle_core::DType;
use half::{bf16, f16};

use super::Buffer;
use crate::cpu::math::{narrow_bf16, widen_bf16};
use crate::cpu::simd::{CACHE_LINE, LANES, Lanes, Simd, floats};
use crate::spec::Rows;

impl Buffer {
    /// The elements from `start` on, `step` apart.
    #[inline(always)]
    pub fn strided(self, start: usize, step: usize) -> Strided {
        Strided { buffer: self, start, step }
    }

    /// Row `row` of a view of this buffer.
    #[inline(always)]
    pub fn row(self, rows: &Rows, row: usize) -> Strided {
        self.strided(rows.start(row), rows.step)
    }
}

/// Row `row` of a spec's view.
#[inline(always)]
pub(in crate::cpu) fn row_of(buffers: &[Buffer], rows: &Rows, row: usize) -> Strided {
    buffers[rows.buffer].row(rows, row)
}

/// Calls `body` with the starts of whole vectors that cover `len` elements, which is at least 16.
/// An overlap at the end is faster than a masked store, and few CPUs can mask 16-bit loads.
#[inline(always)]
fn for_each_vector(len: usize, mut body: impl FnMut(usize)) {
    for index in 0..len / LANES {
        body(index * LANES);
    }
    if !len.is_multiple_of(LANES) {
        body(len - LANES);
    }
}

/// Evenly spaced elements of a buffer.
///
/// Each `unsafe` method needs the elements that it names to lie within the live buffer, and no
/// other thread to write them meanwhile. Those that read need them to have been written, which a new
/// output's have not. Those that write need the buffer to be writable and the elements to be this
/// thread's alone.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Strided {
    buffer: Buffer,
    start: usize,
    step: usize,
}

impl Strided {
    /// The first element and those that follow it in memory, with the step known at compile time.
    #[inline(always)]
    pub fn adjacent(self) -> Self {
        Self { step: 1, ..self }
    }

    #[inline(always)]
    pub fn skip(self, count: usize) -> Self {
        Self { start: self.start + count * self.step, ..self }
    }

    /// The same pattern, `distance` elements of the buffer further on.
    #[inline(always)]
    pub fn moved(self, distance: usize) -> Self {
        Self { start: self.start + distance, ..self }
    }

    #[inline(always)]
    fn at<T>(self, index: usize) -> *mut T {
        self.buffer.start.cast::<T>().wrapping_add(self.start + index * self.step)
    }

    /// The first element's address.
    #[inline(always)]
    pub fn address(self) -> *const u8 {
        self.buffer.address(self.start)
    }

    /// Asks for the first `len` elements, if they are adjacent. They need not exist.
    #[inline(always)]
    pub fn prefetch<S: Simd>(self, s: S, len: usize) {
        let bytes = if self.step == 1 { len * self.buffer.dtype.size_in_bytes() } else { 0 };
        for offset in (0..bytes).step_by(CACHE_LINE) {
            s.prefetch(self.address().wrapping_add(offset));
        }
    }

    /// The first element's address, if the elements are adjacent f32.
    #[inline(always)]
    pub fn adjacent_f32(self) -> Option<*mut f32> {
        (self.buffer.dtype == DType::F32 && self.step == 1).then(|| self.at(0))
    }

    /// # Safety
    /// See [`Strided`]. The buffer holds floats.
    #[inline]
    pub unsafe fn get(self, index: usize) -> f64 {
        // SAFETY: the caller's promise, for the buffer's own type.
        unsafe {
            match self.buffer.dtype {
                DType::F32 => self.at::<f32>(index).read().into(),
                DType::F16 => self.at::<f16>(index).read().into(),
                DType::BF16 => self.at::<bf16>(index).read().into(),
                _ => self.at::<f64>(index).read(),
            }
        }
    }

    /// # Safety
    /// See [`Strided`]. The buffer holds ids.
    #[inline]
    pub unsafe fn id(self, index: usize) -> i64 {
        // SAFETY: the caller's promise, for the buffer's own type.
        unsafe {
            match self.buffer.dtype {
                DType::U32 => self.at::<u32>(index).read().into(),
                DType::I32 => self.at::<i32>(index).read().into(),
                _ => self.at::<i64>(index).read(),
            }
        }
    }

    /// # Safety
    /// See [`Strided`]. The buffer holds `T`.
    #[inline(always)]
    pub unsafe fn set<T>(self, index: usize, value: T) {
        // SAFETY: the caller's promise.
        unsafe { self.at::<T>(index).write(value) }
    }

    /// Up to 16 elements from `first` on, and `fill` after them.
    ///
    /// # Safety
    /// See [`Strided`]. The buffer holds `T`.
    #[inline(always)]
    unsafe fn gather<T: Copy>(self, first: usize, len: usize, fill: T) -> [T; LANES] {
        // SAFETY: the caller's promise, for elements `first..len` alone.
        unsafe {
            if self.step == 1 && first + LANES <= len {
                return self.at::<[T; 1]>(first).cast::<[T; LANES]>().read();
            }
            let mut values = [fill; LANES];
            // With a constant count, this is unrolled and stays in registers.
            if first + LANES <= len {
                for (lane, value) in values.iter_mut().enumerate() {
                    *value = self.at::<T>(first + lane).read();
                }
                return values;
            }
            for (value, index) in values.iter_mut().zip(first..len) {
                *value = self.at::<T>(index).read();
            }
            values
        }
    }

    /// # Safety
    /// See [`Strided`]. The buffer holds `T`.
    #[inline(always)]
    unsafe fn scatter<T: Copy>(self, first: usize, len: usize, values: [T; LANES]) {
        // SAFETY: the caller's promise, for elements `first..len` alone.
        unsafe {
            if self.step == 1 && first + LANES <= len {
                return self.at::<T>(first).cast::<[T; LANES]>().write(values);
            }
            if first + LANES <= len {
                return (0..LANES).for_each(|lane| self.set(first + lane, values[lane]));
            }
            for (&value, index) in values.iter().zip(first..len) {
                self.set(index, value);
            }
        }
    }

    /// Fills `to`, which has `len.div_ceil(16)` vectors, with `len` elements and then `fill`.
    /// Returns a vector whose largest lane is the elements' maximum, or `f32::MIN` if that is
    /// larger. It may count `fill` among them, and an element in two lanes.
    ///
    /// # Safety
    /// See [`Strided`]. The buffer holds floats, and `to` has at most `len.div_ceil(16)` vectors.
    #[inline(always)]
    pub unsafe fn read<S: Simd>(self, s: S, len: usize, fill: f32, to: &mut [Lanes]) -> S::F {
        // SAFETY: the caller's promise, for the buffer's own type.
        unsafe {
            match self.buffer.dtype {
                DType::F32 if self.step == 1 => self.read_floats(s, len, fill, to),
                DType::F16 | DType::BF16 if self.step == 1 && len >= LANES => {
                    self.read_halves(s, len, fill, to)
                }
                _ => s.run(
                    #[inline(always)]
                    move || self.read_any(s, len, fill, to),
                ),
            }
        }
    }

    /// # Safety
    /// As [`read`](Self::read), for adjacent f32.
    #[inline(always)]
    unsafe fn read_floats<S: Simd>(self, s: S, len: usize, fill: f32, to: &mut [Lanes]) -> S::F {
        let (from, mut max) = (self.at::<f32>(0), s.splat(f32::MIN));
        let (whole, rest) = to.split_at_mut(len / LANES);
        // SAFETY: the caller's promise, for the first `len` elements.
        unsafe {
            for (index, lanes) in whole.iter_mut().enumerate() {
                let values = s.read(from.add(index * LANES));
                s.store(lanes, values);
                max = s.max(values, max);
            }
            if let Some(lanes) = rest.first_mut() {
                let tail = std::slice::from_raw_parts(from.add(whole.len() * LANES), len % LANES);
                let values = s.load_partial(tail, fill);
                s.store(lanes, values);
                max = s.max(values, max);
            }
        }
        max
    }

    /// # Safety
    /// As [`read`](Self::read), for at least 16 adjacent F16 or BF16.
    #[inline(always)]
    unsafe fn read_halves<S: Simd>(self, s: S, len: usize, fill: f32, to: &mut [Lanes]) -> S::F {
        let mut max = s.splat(f32::MIN);
        s.store(&mut to[(len - 1) / LANES], s.splat(fill));
        let (is_f16, to) = (self.buffer.dtype == DType::F16, to.as_mut_ptr().cast::<f32>());
        // SAFETY: each vector lies within the `len` elements, for which `to` has room.
        for_each_vector(
            len,
            #[inline(always)]
            |first| unsafe {
                let halves = self.at::<u16>(first).cast::<[u16; LANES]>().read();
                let values = if is_f16 { s.widen_f16(halves) } else { widen_bf16(s, halves) };
                s.write(to.add(first), values);
                max = s.max(values, max);
            },
        );
        max
    }

    /// # Safety
    /// As [`read`](Self::read).
    #[inline(always)]
    unsafe fn read_any<S: Simd>(self, s: S, len: usize, fill: f32, to: &mut [Lanes]) -> S::F {
        let mut max = s.splat(f32::MIN);
        let (half, brain) = (f16::from_f32_const(fill).to_bits(), (fill.to_bits() >> 16) as u16);
        for (index, lanes) in to.iter_mut().enumerate() {
            let first = index * LANES;
            // SAFETY: the caller's promise, for the buffer's own type.
            let values = unsafe {
                match self.buffer.dtype {
                    DType::F32 => s.load(&Lanes(self.gather(first, len, fill))),
                    DType::F16 => s.widen_f16(self.gather(first, len, half)),
                    DType::BF16 => widen_bf16(s, self.gather(first, len, brain)),
                    _ => s.load(&Lanes(self.gather(first, len, f64::from(fill)).map(|x| x as f32))),
                }
            };
            s.store(lanes, values);
            max = s.max(values, max);
        }
        max
    }

    /// Writes `len` elements, each `from[i] * factor`, rounded to the buffer's type. `from` has
    /// at least `len.div_ceil(16)` vectors.
    ///
    /// # Safety
    /// See [`Strided`]. The buffer holds F32, F16 or BF16.
    #[inline(always)]
    pub unsafe fn write<S: Simd>(self, s: S, len: usize, from: &[Lanes], factor: f32) {
        let from = &from[..len.div_ceil(LANES)];
        if self.step != 1 || len < LANES {
            // SAFETY: the caller's promise.
            return s.run(
                #[inline(always)]
                move || unsafe { self.write_any(s, len, from, factor) },
            );
        }
        let (is_f16, from) = (self.buffer.dtype == DType::F16, floats(from).as_ptr());
        // SAFETY: the caller's promise, for the buffer's own type; each vector lies within the `len`
        // elements.
        unsafe {
            if self.buffer.dtype == DType::F32 {
                return for_each_vector(
                    len,
                    #[inline(always)]
                    |first| {
                        s.write(self.at(first), s.mul(s.read(from.add(first)), s.splat(factor)));
                    },
                );
            }
            for_each_vector(
                len,
                #[inline(always)]
                |first| {
                    let values = s.mul(s.read(from.add(first)), s.splat(factor));
                    let halves = if is_f16 { s.narrow_f16(values) } else { narrow_bf16(s, values) };
                    self.at::<u16>(first).cast::<[u16; LANES]>().write(halves);
                },
            );
        }
    }

    /// # Safety
    /// As [`write`](Self::write).
    #[inline(always)]
    unsafe fn write_any<S: Simd>(self, s: S, len: usize, from: &[Lanes], factor: f32) {
        for (index, lanes) in from.iter().enumerate() {
            let (first, values) = (index * LANES, s.mul(s.load(lanes), s.splat(factor)));
            // SAFETY: the caller's promise, for the buffer's own type.
            unsafe {
                match self.buffer.dtype {
                    DType::F16 => self.scatter(first, len, s.narrow_f16(values)),
                    DType::BF16 => self.scatter(first, len, narrow_bf16(s, values)),
                    _ => self.scatter(first, len, s.to_array(values)),
                }
            }
        }
    }

    /// Sets `len` elements to `value`.
    ///
    /// # Safety
    /// As [`write`](Self::write).
    #[inline(always)]
    pub unsafe fn fill(self, len: usize, value: f32) {
        // SAFETY: the caller's promise, for the buffer's own type.
        unsafe {
            match self.buffer.dtype {
                DType::F16 => self.fill_with(len, f16::from_f32_const(value)),
                DType::BF16 => self.fill_with(len, bf16::from_f32(value)),
                _ => self.fill_with(len, value),
            }
        }
    }

    /// # Safety
    /// See [`Strided`]. The buffer holds `T`.
    #[inline(always)]
    unsafe fn fill_with<T: Copy>(self, len: usize, value: T) {
        for first in (0..len).step_by(LANES) {
            // SAFETY: the caller's promise.
            unsafe { self.scatter(first, len, [value; LANES]) };
        }
    }
}
