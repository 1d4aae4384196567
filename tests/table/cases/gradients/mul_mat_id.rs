use anyhow::{Context, Result};
use candle_core::DType::{self, BF16, F32, I32, I64, U32};
use candle_core::Tensor;
use candle_moe_ops::{Format, mul_mat_id};
use support::compare::{exactly, nmse, same_bits, values};
use support::formats::{self, FORMATS, block_len, random_blocks};

use super::Case;
use super::checks::{all_zero, bound, check, compare, gradients};
use super::stack::Stack;
use crate::backend::Backend;
use crate::cases::for_seeds;
use crate::cases::mul_mat_id::from_blocks;
use crate::inputs::{ACTIVATION_TYPES, ID_TYPES, NAN, Random, VIEWS, View, leave_garbage, tensor};

/// One of each kind of format that has no encoder.
const LOADED: [Format; 4] = [Format::IQ2XS, Format::NVFP4, Format::F8G128, Format::Int4G128F32Zero];

pub fn cases() -> Vec<Vec<Case>> {
    vec![
        cases![Nothing, formats::unpackers(); product_through_frozen_weights],
        cases![Nothing, FORMATS.into_iter().chain(LOADED); product_with_an_adapter],
        cases![Nothing;
            product_with_everything_trained, product_at_the_edges_of_tiles, product_in_random_shapes_and_layouts,
            product_gives_an_idle_expert_zeros, product_adds_repeated_ids, product_ignores_invalid_ids,
            product_of_nothing, product_through_a_transposed_variable, product_repeats_bit_for_bit,
        ],
        cases![Speed; product_of_many_tokens],
    ]
}

/// A product whose inputs are `xs` `[T, C, K]`, then the parts of `stack`.
struct Product {
    stack: Stack,
    inputs: Vec<Tensor>,
    ids: Tensor,
    seed: Tensor,
}

impl Product {
    fn new(
        random: &mut Random,
        stack: Stack,
        ids: Tensor,
        per_token: usize,
        dtype: DType,
    ) -> Result<Self> {
        let ((tokens, slots), (_, n, k)) = (ids.dims2()?, stack.dims);
        let inputs =
            [vec![random.normal(&[tokens, per_token, k], 1.0, dtype)?], stack.draw(random, dtype)?]
                .concat();
        Ok(Self { stack, inputs, ids, seed: random.normal(&[tokens, slots, n], 1.0, dtype)? })
    }

    fn dense(
        dims: (usize, usize, usize),
        extras: bool,
        ids: Tensor,
        per_token: usize,
    ) -> Result<Self> {
        Self::new(&mut Random::new(1), Stack { dims, frozen: None, extras }, ids, per_token, F32)
    }

    fn op(&self, backend: &Backend, view: View, inputs: &[Tensor]) -> Result<Tensor> {
        let weights = self.stack.actual(backend, &mut inputs[1..].iter())?;
        Ok(mul_mat_id(&weights, &inputs[0], &view.of(backend, &self.ids)?)?)
    }

    fn gradients(&self, backend: &Backend, view: View) -> Result<Vec<Tensor>> {
        gradients(backend, view, &self.inputs, &|t| self.op(backend, view, t), &self.seed)
    }

    fn expected(&self) -> Result<impl Fn(&[Vec<f64>]) -> Vec<f64>> {
        let (ids, slots, per_token) =
            (values(&self.ids)?, self.ids.dim(1)?, self.inputs[0].dim(1)?);
        Ok(move |v: &[Vec<f64>]| {
            self.stack.expected(&mut v[1..].iter()).mul_mat_id(&v[0], per_token, &ids, slots)
        })
    }

    fn check(&self, backend: &Backend, view: View) -> Result<Vec<Tensor>> {
        let op = |t: &[Tensor]| self.op(backend, view, t);
        check(backend, view, &self.inputs, (&op, &self.expected()?), &self.seed).context(format!(
            "{:?} by {:?} with ids {:?}, {view:?}",
            self.stack.dims, self.inputs[0], self.ids
        ))
    }

    /// Compares every entry of the gradients of `xs` and of the matrices, if they have one, with
    /// plain sums. The stack has no extras.
    fn check_sums(&self, backend: &Backend) -> Result<()> {
        let inputs = self.inputs.iter().map(values).collect::<Result<Vec<_>>>()?;
        let (matrices, seed) = (self.stack.expected(&mut inputs[1..].iter()), values(&self.seed)?);
        let ((_, n, k), slots, per_token) =
            (self.stack.dims, self.ids.dim(1)?, self.inputs[0].dim(1)?);
        let mut expected = [vec![0.0; inputs[0].len()], vec![0.0; matrices.values.len()]];
        for (pair, id) in values(&self.ids)?.into_iter().enumerate() {
            let x = (pair / slots * per_token + pair % slots % per_token) * k;
            for (row, grad) in (id as usize * n..).zip(&seed[pair * n..][..n]) {
                for column in 0..k {
                    expected[0][x + column] += grad * matrices.values[row * k + column];
                    expected[1][row * k + column] += grad * inputs[0][x + column];
                }
            }
        }
        let got = self.gradients(backend, View::Contiguous)?;
        let compared =
            got.iter().zip(&expected).try_for_each(|(got, expected)| nmse(got, expected, 1e-10));
        compared.context(format!(
            "{:?} by {:?} with ids {:?}",
            self.stack.dims, self.inputs[0], self.ids
        ))
    }
}

/// The gradient of `xs` is exact, even where the forward pass rounds.
fn product_through_frozen_weights(backend: &Backend, format: Format) -> Result<()> {
    let (mut random, block) = (Random::new(1), block_len(format));
    for (n, k, per_token) in
        [(37, 290usize.next_multiple_of(block), 1), (262, 30usize.next_multiple_of(block), 2)]
    {
        let blocks = random_blocks(&mut random.0, format, 3 * n * k);
        let frozen = from_blocks(&blocks, format, (3, n, k))?;
        let (stack, ids) = (
            Stack { dims: (3, n, k), frozen: Some(frozen), extras: false },
            random.ids(&[7, 2], 3, U32)?,
        );
        Product::new(&mut random, stack, ids, per_token, F32)?.check_sums(backend)?;
    }
    Ok(())
}

fn product_with_an_adapter(backend: &Backend, format: Format) -> Result<()> {
    let (mut random, dims) = (Random::new(2), (2, 9, 20usize.next_multiple_of(block_len(format))));
    let frozen = random.weights(format, dims)?;
    let (bound, ids) = (frozen.bound, random.ids(&[6, 2], 2, U32)?);
    let product =
        Product::new(&mut random, Stack { dims, frozen: Some(frozen), extras: true }, ids, 1, F32)?;
    product.check(backend, View::Contiguous)?;
    let inputs =
        product.inputs.iter().map(|input| backend.put(input)).collect::<Result<Vec<_>>>()?;
    let expected =
        product.expected()?(&product.inputs.iter().map(values).collect::<Result<Vec<_>>>()?);
    nmse(&product.op(backend, View::Contiguous, &inputs)?, &expected, bound)
}

fn product_with_everything_trained(backend: &Backend) -> Result<()> {
    for dtype in ACTIVATION_TYPES {
        for per_token in 1..=4 {
            let mut random = Random::new(per_token as u64);
            let (stack, ids) = (
                Stack { dims: (3, 7, 10), frozen: None, extras: true },
                random.ids(&[5, 3], 3, I64)?,
            );
            Product::new(&mut random, stack, ids, per_token, dtype)?
                .check(backend, View::Contiguous)?;
        }
    }
    Ok(())
}

fn product_at_the_edges_of_tiles(backend: &Backend) -> Result<()> {
    let mut random = Random::new(3);
    for (dims, tokens, per_token) in [
        ((2, 64, 128), 64, 1),
        ((2, 65, 129), 70, 2),
        ((1, 17, 9), 400, 1),
        ((3, 1, 1), 5, 1),
        ((2, 530, 24), 3, 1),
        ((9, 15, 523), 4, 2),
    ] {
        Product::dense(dims, false, random.ids(&[tokens, 2], dims.0, U32)?, per_token)?
            .check_sums(backend)?;
    }
    let (stack, ids) =
        (Stack { dims: (1, 8, 16), frozen: None, extras: false }, random.ids(&[300, 2], 1, U32)?);
    Product::new(&mut random, stack, ids, 1, BF16)?.check_sums(backend)
}

fn product_through_a_transposed_variable(backend: &Backend) -> Result<()> {
    let mut random = Random::new(7);
    for (dims, dtype) in
        backend.sizes(&[((2, 19, 37), F32), ((2, 8, 16), BF16)], &[((2, 270, 300), F32)])
    {
        let (stack, ids) =
            (Stack { dims, frozen: None, extras: true }, random.ids(&[5, 2], 3, U32)?);
        let product = Product::new(&mut random, stack, ids, 1, dtype)?;
        let swapped = |mut inputs: Vec<Tensor>| -> Result<_> {
            inputs
                .iter_mut()
                .skip(1)
                .filter(|input| input.rank() == 3)
                .try_for_each(|input| input.t().map(|view| *input = view))?;
            Ok(inputs)
        };
        let op = |t: &[Tensor]| product.op(backend, View::Contiguous, &swapped(t.to_vec())?);
        let stored = swapped(product.inputs.clone())?;
        let got = swapped(gradients(backend, View::Contiguous, &stored, &op, &product.seed)?)?;
        compare(&got, &product.inputs, &product.expected()?, &product.seed, bound(dtype))
            .context(format!("{dims:?}"))?;
    }
    Ok(())
}

fn product_of_many_tokens(backend: &Backend) -> Result<()> {
    let mut random = Random::new(4);
    for (dims, tokens, slots) in [
        ((8, 300, 520), 300, 4),
        ((9, 12, 270), 700, 4),
        ((2, 24, 40), 20_000, 2),
        ((300, 20, 36), 2000, 8),
    ] {
        Product::dense(dims, false, random.ids(&[tokens, slots], dims.0, U32)?, 1)?
            .check_sums(backend)?;
    }
    Ok(())
}

fn product_in_random_shapes_and_layouts(backend: &Backend) -> Result<()> {
    for_seeds(backend, 40, |random| {
        let dims = (random.between(2, 4), random.between(2, 20), random.between(2, 40));
        let (shape, id_type) =
            ([random.between(3, 9), random.between(1, 3)], random.pick(&ID_TYPES));
        let (stack, ids) = (
            Stack { dims, frozen: None, extras: random.chance(0.5) },
            random.ids(&shape, dims.0 + 1, id_type)?,
        );
        let (per_token, dtype, view) =
            (random.between(1, 3), random.pick(&ACTIVATION_TYPES), random.pick(&VIEWS));
        Product::new(random, stack, ids, per_token, dtype)?.check(backend, view).map(drop)
    })
}

fn product_gives_an_idle_expert_zeros(backend: &Backend) -> Result<()> {
    let product = Product::dense((3, 20, 33), true, tensor(&[0., 2., 2., 0.], (2, 2), U32)?, 1)?;
    leave_garbage(backend, 3 * 20 * 33)?;
    product.check(backend, View::Contiguous)?[1..]
        .iter()
        .try_for_each(|gradient| all_zero(&gradient.get(1)?))
}

fn product_adds_repeated_ids(backend: &Backend) -> Result<()> {
    let mut product = Product::dense((2, 1, 2), false, tensor(&[1.; 3], (1, 3), U32)?, 1)?;
    product.inputs =
        vec![tensor(&[3., 5.], (1, 1, 2), F32)?, tensor(&[9., 9., 1., -2.], (2, 1, 2), F32)?];
    product.seed = tensor(&[1., 2., 4.], (1, 3, 1), F32)?;
    let got = product.gradients(backend, View::Contiguous)?;
    exactly(&got[0], &[7., -14.])?;
    exactly(&got[1], &[0., 0., 21., 35.])
}

/// Even if the token's input, and the gradient that arrives for the slot, are NaN.
fn product_ignores_invalid_ids(backend: &Backend) -> Result<()> {
    for (dtype, bad) in [(U32, 4e9), (I32, -1.), (I64, -1.), (I64, 2f64.powi(32))] {
        for per_token in [1, 2] {
            let mut product = Product::dense(
                (2, 5, 6),
                true,
                tensor(&[0., bad, 2., bad, 1., 0.], (3, 2), dtype)?,
                per_token,
            )?;
            let (mut xs, mut seed) = (values(&product.inputs[0])?, values(&product.seed)?);
            xs[6 * per_token..][..6 * per_token].fill(NAN);
            seed[5..20].fill(NAN);
            product.inputs[0] = tensor(&xs, product.inputs[0].shape(), F32)?;
            product.seed = tensor(&seed, product.seed.shape(), F32)?;
            all_zero(&product.check(backend, View::Contiguous)?[0].get(1)?)?;
        }
    }
    Ok(())
}

fn product_of_nothing(backend: &Backend) -> Result<()> {
    for (dims, tokens, slots) in [
        ((2, 3, 4), 0, 2),
        ((2, 3, 4), 3, 0),
        ((2, 0, 4), 3, 2),
        ((0, 3, 4), 3, 2),
        ((2, 3, 0), 3, 2),
    ] {
        let product = Product::dense(dims, true, Random::new(5).ids(&[tokens, slots], 2, U32)?, 1)?;
        let got = product
            .gradients(backend, View::Contiguous)
            .context(format!("{dims:?}, {tokens} by {slots}"))?;
        compare(&got, &product.inputs, &product.expected()?, &product.seed, 1e-10)?;
    }
    Ok(())
}

fn product_repeats_bit_for_bit(backend: &Backend) -> Result<()> {
    let tokens = if backend.emulated { 150 } else { 3000 };
    let product = Product::dense((2, 24, 40), true, Random::new(6).ids(&[tokens, 3], 2, U32)?, 1)?;
    let first = product.gradients(backend, View::Contiguous)?;
    for _ in 0..if backend.emulated { 1 } else { 5 } {
        let again = product.gradients(backend, View::Contiguous)?;
        again.iter().zip(&first).try_for_each(|(again, first)| same_bits(again, first))?;
    }
    Ok(())
}
