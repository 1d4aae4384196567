//! Turns bytes into choices, and choices into tensors in any layout.

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor, Var};
use rand::{Rng, SeedableRng, rngs::SmallRng};

use crate::compare::values;

/// Bytes decide shapes, layouts and options, so that a fuzzer can steer them. Entries come from a
/// generator that the first byte seeds. Past the last byte, every choice is the plainest.
pub struct Draw<'a> {
    bytes: std::slice::Iter<'a, u8>,
    pub rng: SmallRng,
    /// Some operand or option is wrong on purpose.
    is_spoilt: bool,
    /// `None` if this call tracks no gradients.
    variables: Option<Vec<Var>>,
}

/// A tensor, and its entries in row-major order.
pub type Operand = (Tensor, Vec<f64>);

impl<'a> Draw<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        let rng = SmallRng::seed_from_u64(bytes.first().map_or(0, |&seed| seed.into()));
        let mut draw = Self { bytes: bytes.iter(), rng, is_spoilt: false, variables: None };
        draw.variables = draw.one_in(3).then(Vec::new);
        draw
    }

    pub fn up_to(&mut self, most: usize) -> usize {
        let mut byte = || usize::from(self.bytes.next().copied().unwrap_or(0));
        (if most < 256 { byte() } else { byte() | byte() << 8 }) % (most + 1)
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.up_to(count - 1) == count - 1
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.up_to(choices.len() - 1)]
    }

    /// Mostly from 1 to `usual`; at times up to `rare`, or 0.
    pub fn size(&mut self, usual: usize, rare: usize) -> usize {
        match self.up_to(23) {
            23 => 0,
            21 | 22 => self.up_to(rare),
            _ => 1 + self.up_to(usual - 1),
        }
    }

    /// `valid`, or at times one of `others`, after which the call may fail.
    pub fn or_spoilt<T: Copy>(&mut self, valid: T, others: &[T]) -> T {
        if !self.one_in(128) {
            return valid;
        }
        self.is_spoilt = true;
        self.pick(others)
    }

    /// What a valid call gave. A spoilt one need only have returned.
    pub fn outcome<T>(&self, result: candle_core::Result<T>) -> Result<Option<T>> {
        if self.is_spoilt { Ok(None) } else { Ok(Some(result?)) }
    }

    pub fn tracks_gradients(&self) -> bool {
        self.variables.as_ref().is_some_and(|variables| !variables.is_empty())
    }

    /// Runs the backward pass, which must reach every operand that tracks gradients.
    pub fn backward(&self, result: &Tensor) -> Result<()> {
        if let Some(variables) = self.variables.as_ref().filter(|_| self.tracks_gradients()) {
            let gradients = result.backward()?;
            ensure!(variables.iter().all(|v| gradients.get(v).is_some()), "a gradient is missing");
        }
        Ok(())
    }

    /// Entries within `±range`, and at times a few of `specials`. It may track gradients.
    pub fn floats(
        &mut self,
        dims: &[usize],
        types: &[DType],
        range: f64,
        specials: &[f64],
    ) -> Result<Operand> {
        let rate = if specials.is_empty() { 0.0 } else { self.pick(&[0.0, 0.0, 0.01, 0.3, 1.0]) };
        let specials = if self.one_in(2) { &specials[..specials.len().min(1)] } else { specials };
        self.tensor(dims, types, |rng| match rng.random_bool(rate) {
            true => specials[rng.random_range(0..specials.len())],
            false => rng.random_range(-range..range),
        })
    }

    /// A view whose axes may each be narrowed, broadcast, stepped or out of order.
    pub fn tensor(
        &mut self,
        dims: &[usize],
        types: &[DType],
        mut entry: impl FnMut(&mut SmallRng) -> f64,
    ) -> Result<Operand> {
        let mut dims = dims.to_vec();
        match (self.or_spoilt(0, &[1, 2, 3, 4]), dims.len()) {
            (1, _) => dims.push(1),
            (2, _) => drop(dims.pop()),
            (3, rank @ 1..) => dims[self.up_to(rank - 1)] += 1,
            (4, rank @ 1..) => dims[self.up_to(rank - 1)] /= 2,
            _ => {}
        }
        let dtype = self.pick(types);
        let dtype = self.or_spoilt(dtype, &[DType::U8, DType::I16, DType::I64, DType::F64]);

        // For each axis and one more, of length 1: the entries before the view, in it, and after it.
        let is_plain = !self.one_in(2);
        let axes =
            dims.iter().chain([&1]).map(|&size| match if is_plain { 0 } else { self.up_to(7) } {
                5 => [1, size, 0],
                6 => [0, size, 1],
                7 => [0, 1, 0],
                _ => [0, size, 0],
            });
        let axes: Vec<_> = axes.collect();
        let last = dims.len();
        let swapped = if is_plain { [0, 0] } else { [self.up_to(last), self.up_to(last)] };
        let mut stored: Vec<usize> = axes.iter().map(|axis| axis.iter().sum()).collect();
        stored.swap(swapped[0], swapped[1]);

        let entries: Vec<_> = (0..stored.iter().product()).map(|_| entry(&mut self.rng)).collect();
        let mut view = Tensor::from_vec(entries, stored, &Device::Cpu)?.to_dtype(dtype)?;
        // candle's own backward passes do not take every empty view.
        let is_tracked = dtype.is_float() && !dims.contains(&0) && self.one_in(2);
        if let Some(variables) = self.variables.as_mut().filter(|_| is_tracked) {
            variables.push(Var::from_tensor(&view)?);
            view = variables[variables.len() - 1].as_tensor().clone();
        }
        view = view.transpose(swapped[0], swapped[1])?;
        for (axis, &[before, len, _]) in axes.iter().enumerate() {
            view = view.narrow(axis, before, len)?;
        }
        let view = view.squeeze(last)?.broadcast_as(dims)?;
        let entries = if view.elem_count() == 0 { Vec::new() } else { values(&view.detach())? };
        Ok((view, entries))
    }

    /// What `body` draws tracks no gradients.
    pub fn frozen<T>(&mut self, body: impl FnOnce(&mut Self) -> T) -> T {
        let variables = self.variables.take();
        let result = body(self);
        self.variables = variables;
        result
    }
}
