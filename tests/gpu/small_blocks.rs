//! A Metal pipeline may allow fewer threads than a plan wants. Every op then runs in smaller blocks.

use std::{cell::RefCell, collections::BTreeSet, rc::Rc};

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor, Var};
use candle_moe_ops::hooks::plan::{Kernel, Launch, Plan, Target};
use candle_moe_ops::hooks::{Executor, with_executor};
use candle_moe_ops::{
    ExpertWeights, Experts, Format, Router, Routing, Softmax, mul_mat_id, softmax,
};
use libtest_mimic::Trial;
use support::emulator::Emulator;

use crate::paths::{random, values};

/// An emulated Apple GPU whose kernels have limits, by name.
struct Limited {
    limit: Box<dyn Fn(&str) -> u32>,
    /// The kernels that a plan wanted more threads for.
    refused: RefCell<BTreeSet<String>>,
}

impl Executor for Limited {
    fn target(&self) -> Target {
        Target::APPLE
    }

    fn allowed_threads(&self, kernel: &Kernel, wanted: u32) -> u32 {
        let limit = (self.limit)(&kernel.name);
        if limit < wanted {
            self.refused.borrow_mut().insert(kernel.name.clone());
        }
        limit
    }

    fn run(
        &self,
        plan: &Plan,
        operands: &[&[u8]],
        results: &mut [&mut [u8]],
    ) -> candle_core::Result<()> {
        for Launch { kernel, threads, .. } in &plan.launches {
            assert!(*threads <= (self.limit)(&kernel.name), "{} got {threads}", kernel.name);
        }
        Emulator::new(Target::APPLE).run(plan, operands, results)
    }
}

impl Limited {
    fn new(limit: impl Fn(&str) -> u32 + 'static) -> Rc<Self> {
        Rc::new(Self { limit: Box::new(limit), refused: RefCell::default() })
    }

    /// Each of `op`'s results is within an NMSE of `bound` of the CPU's, which the table checks.
    fn agrees(self: &Rc<Self>, bound: f64, op: impl Fn() -> Result<Vec<Tensor>>) -> Result<()> {
        let all = with_executor(self.clone(), &op)?;
        for (index, (got, expected)) in all.iter().zip(op()?).enumerate() {
            let (got, expected) = (values(got)?, values(&expected)?);
            let error: f64 = got.iter().zip(&expected).map(|(a, b)| (a - b).powi(2)).sum();
            let norm: f64 = expected.iter().map(|value| value * value).sum();
            ensure!(error < bound * norm, "result {index} has an NMSE of {}", error / norm);
        }
        Ok(())
    }

    /// The cases were large enough to meet the limit in each of `kernels`.
    fn has_refused(&self, kernels: &[&str]) -> Result<()> {
        let refused = self.refused.borrow();
        ensure!(kernels.iter().all(|&name| refused.contains(name)), "only {refused:?} shrank");
        Ok(())
    }
}

/// `ys`, then the gradients that a random weighted sum of it gives to `vars`.
fn with_gradients(ys: Tensor, vars: &[&Var]) -> Result<Vec<Tensor>> {
    let mut grads = (&ys * random(ys.dims(), 9)?)?.backward()?;
    let grads = vars.iter().map(|var| grads.remove(var).context("a gradient is missing"));
    [Ok(ys)].into_iter().chain(grads).collect()
}

fn variable(dims: &[usize], seed: u64) -> Result<Var> {
    Ok(Var::from_tensor(&(random(dims, seed)? / 32.0)?)?)
}

/// Three experts in turn, for two slots of each token.
fn ids(tokens: usize) -> Result<Tensor> {
    let ids = (0..2 * tokens as u32).map(|pair| pair % 3);
    Ok(Tensor::from_iter(ids, &Device::Cpu)?.reshape((tokens, 2))?)
}

fn softmax_and_its_gradient(limit: u32) -> Result<()> {
    let gpu = Limited::new(move |_| limit);
    for (dims, dim) in [
        ([5, 100], 1),
        ([2, 7001], 1),
        ([2, 16_000], 1),
        ([32, 16_500], 1),
        ([1, 70_001], 1),
        ([150, 45], 0),
        ([500, 45], 0),
        ([2100, 9], 0),
    ] {
        let (xs, mask) = (variable(&dims, 1)?, random(&dims, 2)?);
        let op = Softmax::new().scale(20.0).mask(&mask);
        let results = || {
            let in_place = xs.detach().force_contiguous()?;
            op.apply_in_place(&in_place, dim)?;
            Ok([with_gradients(op.apply(&xs, dim)?, &[&xs])?, vec![in_place]].concat())
        };
        gpu.agrees(3e-10, results).with_context(|| format!("{dims:?} along {dim}"))?;
    }
    gpu.has_refused(&["softmax_block", "softmax_sweep", "softmax_gradient"])?;
    gpu.has_refused(if limit < 256 { &["softmax_partial", "softmax_finish"] } else { &[] })
}

/// Only one of the two kernels that a row's alignment chooses between has a limit.
fn softmax_bits_do_not_depend_on_the_layout(limit: u32) -> Result<()> {
    let shifted = random(&[8, 16_001], 3)?.narrow(1, 1, 16_000)?;
    let aligned = shifted.force_contiguous()?;
    for kernel in ["softmax_block", "softmax_block_bare"] {
        let gpu =
            Limited::new(move |name| if name == kernel { limit } else { Target::MAX_THREADS });
        let run = |xs| values(&with_executor(gpu.clone(), || softmax(xs, 1))?);
        ensure!(run(&shifted)? == run(&aligned)?, "a limit on {kernel} makes them differ");
        gpu.has_refused(&[kernel])?;
    }
    Ok(())
}

fn router_and_its_gradient(limit: u32) -> Result<()> {
    let logits = variable(&[9, 300], 4)?;
    [4, 200].into_iter().try_for_each(|k| {
        Limited::new(move |_| limit).agrees(3e-10, || {
            let routing = Router::top_k(k).route(&logits)?;
            let ids = routing.ids().to_dtype(DType::F32)?;
            Ok([with_gradients(routing.weights().clone(), &[&logits])?, vec![ids]].concat())
        })
    })
}

fn product_and_its_gradients(limit: u32) -> Result<()> {
    let gpu = Limited::new(move |_| limit);
    for (tokens, k) in [(1, 2048), (800, 8)] {
        let (weights, xs) = (variable(&[3, 9, k], 5)?, variable(&[tokens, 1, k], 6)?);
        gpu.agrees(3e-10, || {
            let ys = mul_mat_id(&ExpertWeights::from_tensor(&weights)?, &xs, &ids(tokens)?)?;
            with_gradients(ys, &[&weights, &xs])
        })?;
    }
    gpu.has_refused(&["group_pairs"])?;
    gpu.has_refused(if limit < 256 { &["matvec_dense", "sum_pairs"] } else { &[] })
}

fn experts_and_their_gradients(limit: u32) -> Result<()> {
    let gpu = Limited::new(move |_| limit);
    // The CPU rounds the activations of quantised weights.
    for (format, bound) in [(Format::F32, 3e-10), (Format::Q8_0, 3e-4)] {
        for (tokens, hidden, width) in [(1, 1024, 32), (1, 32, 1088), (9, 544, 32)] {
            let weights = |n, k, seed| -> Result<_> {
                Ok(ExpertWeights::quantize(&variable(&[3, n, k], seed)?.detach(), format)?)
            };
            let (gate, up) = (weights(width, hidden, 1)?, weights(width, hidden, 2)?);
            let experts = Experts::new(gate, up, weights(hidden, width, 3)?)?;
            let (xs, shares) = (variable(&[tokens, hidden], 7)?, variable(&[tokens, 2], 8)?);
            let routing = Routing::new(shares.as_tensor().clone(), ids(tokens)?)?;
            let results = || {
                let untracked = Routing::new(shares.detach(), routing.ids().clone())?;
                let ys = experts.forward(&xs.detach(), &untracked)?;
                Ok([with_gradients(experts.forward(&xs, &routing)?, &[&xs])?, vec![ys]].concat())
            };
            gpu.agrees(bound, results).with_context(|| format!("{format}, {hidden} by {width}"))?;
        }
    }
    gpu.has_refused(&["matvec_dense", "matvec_floats", "matvec_sum_dense", "matvec_sum_floats"])?;
    gpu.has_refused(&["sum_slots"])
}

fn too_few_threads_is_an_error(limit: u32) -> Result<()> {
    let xs = random(&[2, 8], 1)?;
    let result = with_executor(Limited::new(move |_| limit), || softmax(&xs, 1));
    let error = result.err().context("the call ran")?.to_string();
    let parts = ["softmax: ", "softmax_warp", "128 threads", &format!("at most {limit}")];
    ensure!(parts.iter().all(|part| error.contains(part)), "{error}");
    Ok(())
}

pub fn trials() -> Vec<Trial> {
    macro_rules! named {
        ($($test:ident: $limits:expr),*) => {
            [$($limits.map(|limit| {
                let name = format!("small_blocks::{}_{limit}", stringify!($test));
                crate::emulated(name, move || $test(limit))
            }).into()),*].into_iter().flat_map(|trials: Vec<Trial>| trials).collect()
        };
    }
    named![
        softmax_and_its_gradient: [128, 384],
        softmax_bits_do_not_depend_on_the_layout: [384],
        router_and_its_gradient: [128],
        product_and_its_gradients: [128, 384],
        experts_and_their_gradients: [128],
        too_few_threads_is_an_error: [96]
    ]
}
