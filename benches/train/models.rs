//! The same layer in this crate and in stock candle, with its input and every weight trained.

use anyhow::{Context, Result, ensure};
use candle_core::{D, Device, Module, Tensor, Var};
use candle_moe_ops::{ExpertWeights, Experts, Format, MoeLayer, Projection, Router};
use candle_nn::Linear;

const ADAPTER_RANK: usize = 16;

#[derive(Clone, Copy, clap::Args)]
pub struct Shape {
    #[arg(long, default_value_t = 32)]
    pub experts: usize,
    #[arg(long, default_value_t = 8)]
    pub top_k: usize,
    #[arg(long, default_value_t = 1024)]
    pub hidden: usize,
    #[arg(long, default_value_t = 512)]
    pub intermediate: usize,
    #[arg(long, default_value_t = 512)]
    pub tokens: usize,
}

/// A block as candle's models write one, with ops that have a backward.
struct ExpertLoop {
    router: Linear,
    top_k: usize,
    /// Gate, up and down.
    experts: Vec<[Linear; 3]>,
}

impl Module for ExpertLoop {
    fn forward(&self, xs: &Tensor) -> candle_core::Result<Tensor> {
        let scores = candle_nn::ops::softmax(&self.router.forward(xs)?, D::Minus1)?;
        let ids =
            scores.detach().arg_sort_last_dim(false)?.narrow(1, 0, self.top_k)?.contiguous()?;
        let weights = scores.gather(&ids, 1)?;
        let weights = weights.broadcast_div(&weights.sum_keepdim(1)?)?.reshape(((), 1))?;
        let mut work = vec![Vec::new(); self.experts.len()];
        for (pair, expert) in (0u32..).zip(ids.flatten_all()?.to_vec1::<u32>()?) {
            work[expert as usize].push(pair);
        }
        let mut ys = xs.zeros_like()?;
        for ([gate, up, down], pairs) in
            self.experts.iter().zip(work).filter(|work| !work.1.is_empty())
        {
            let tokens =
                Tensor::from_iter(pairs.iter().map(|pair| pair / self.top_k as u32), xs.device())?;
            let weights = weights.index_select(&Tensor::new(pairs, xs.device())?, 0)?;
            let inputs = xs.index_select(&tokens, 0)?;
            let hidden = (gate.forward(&inputs)?.silu()? * up.forward(&inputs)?)?;
            ys = ys.index_add(&tokens, &down.forward(&hidden)?.broadcast_mul(&weights)?, 0)?;
        }
        Ok(ys)
    }
}

pub struct Model {
    layer: Box<dyn Module>,
    xs: Tensor,
    /// The gradient of the layer's output.
    seed: Tensor,
}

fn variable(dims: &[usize], device: &Device) -> Result<Tensor> {
    Ok(Var::rand(-0.035f32, 0.035, dims, device)?.into_inner())
}

/// The router's weights, gate and up, and down.
fn stacked(shape: Shape, device: &Device) -> Result<[Tensor; 3]> {
    let Shape { experts, hidden, intermediate, .. } = shape;
    Ok([
        variable(&[experts, hidden], device)?,
        variable(&[experts, 2 * intermediate, hidden], device)?,
        variable(&[experts, hidden, intermediate], device)?,
    ])
}

fn layer(shape: Shape, router: &Tensor, [gate_up, down]: [ExpertWeights; 2]) -> Result<MoeLayer> {
    let experts = Experts::from_fused(gate_up, down)?;
    Ok(MoeLayer::new(Linear::new(router.clone(), None), Router::top_k(shape.top_k), experts)?)
}

fn dense_layer(shape: Shape, [router, gate_up, down]: &[Tensor; 3]) -> Result<MoeLayer> {
    layer(shape, router, [ExpertWeights::from_tensor(gate_up)?, ExpertWeights::from_tensor(down)?])
}

impl Model {
    fn new(layer: impl Module + 'static, shape: Shape, device: &Device) -> Result<Self> {
        let dims = (shape.tokens, shape.hidden);
        let (xs, seed) =
            (Var::randn(0f32, 1.0, dims, device)?, Tensor::randn(0f32, 1.0, dims, device)?);
        Ok(Self { layer: Box::new(layer), xs: xs.into_inner(), seed })
    }

    pub fn ours(shape: Shape, device: &Device) -> Result<Self> {
        Self::new(dense_layer(shape, &stacked(shape, device)?)?, shape, device)
    }

    pub fn candle(shape: Shape, device: &Device) -> Result<Self> {
        let Shape { experts, top_k, hidden, intermediate, .. } = shape;
        let linear = |n, k| anyhow::Ok(Linear::new(variable(&[n, k], device)?, None));
        let expert = |_| {
            Ok([
                linear(intermediate, hidden)?,
                linear(intermediate, hidden)?,
                linear(hidden, intermediate)?,
            ])
        };
        let (router, experts) =
            (linear(experts, hidden)?, (0..experts).map(expert).collect::<Result<_>>()?);
        Self::new(ExpertLoop { router, top_k, experts }, shape, device)
    }

    pub fn adapters(shape: Shape, device: &Device) -> Result<Self> {
        let Shape { experts, hidden, intermediate, .. } = shape;
        // Copies of one matrix, since a stack of floats would set the peak of memory.
        let frozen = |n, k| {
            let one = ExpertWeights::quantize(&variable(&[1, n, k], &Device::Cpu)?, Format::Q4K)?;
            anyhow::Ok(ExpertWeights::from_bytes(
                &one.to_bytes()?.repeat(experts),
                Format::Q4K,
                (experts, n, k),
                device,
            )?)
        };
        let weights = [frozen(2 * intermediate, hidden)?, frozen(hidden, intermediate)?];
        let mut layer = layer(shape, &variable(&[experts, hidden], device)?, weights)?;
        for projection in [Projection::Gate, Projection::Up, Projection::Down] {
            let (_, n, k) =
                layer.experts().weights(projection).context("the experts are gated")?.dims();
            let (a, b) = (
                variable(&[experts, ADAPTER_RANK, k], device)?,
                variable(&[experts, n, ADAPTER_RANK], device)?,
            );
            layer = layer.adapter(projection, &a, &b, 1.0)?;
        }
        Self::new(layer, shape, device)
    }

    pub fn loss(&self) -> Result<Tensor> {
        Ok((self.layer.forward(&self.xs)? * &self.seed)?.sum_all()?)
    }
}

/// Fails unless this crate's gradients are those of candle's loop over the same weights.
pub fn check(shape: Shape, device: &Device) -> Result<()> {
    let (weights, width) = (stacked(shape, device)?, shape.intermediate);
    let layer = dense_layer(shape, &weights)?;
    let mut model = Model::new(layer.clone(), shape, device)?;
    // Rounding could settle a near tie either way, so such tokens are left out of the loss.
    let logits = layer.route(&model.xs)?.logits().context("a router keeps its logits")?.detach();
    let is_clear = logits.to_vec2::<f32>()?.into_iter().map(|mut row| {
        row.sort_by(|a, b| b.total_cmp(a));
        f32::from(row.get(shape.top_k).is_none_or(|next| row[shape.top_k - 1] - next > 1e-4))
    });
    model.seed = model.seed.broadcast_mul(&Tensor::from_iter(is_clear, device)?.unsqueeze(1)?)?;
    let ours = candle_moe_ops::backward(&model.loss()?)?;

    let matrices = |[gate_up, down]: [&Tensor; 2], expert: usize| -> Result<[Tensor; 3]> {
        let (both, down) = (gate_up.detach().get(expert)?, down.detach().get(expert)?);
        Ok([both.narrow(0, 0, width)?, both.narrow(0, width, width)?, down])
    };
    let of_ours = |variable: &Tensor| ours.get(variable).context("a gradient is missing");
    let (mut experts, mut compared) = (Vec::new(), Vec::new());
    for variable in [&model.xs, &weights[0]] {
        compared.push((variable.clone(), of_ours(variable)?.clone()));
    }
    for expert in 0..shape.experts {
        let [gate, up, down] =
            matrices([&weights[1], &weights[2]], expert)?.map(|matrix| Var::from_tensor(&matrix));
        let variables = [gate?, up?, down?].map(Var::into_inner);
        compared.extend(
            variables
                .iter()
                .cloned()
                .zip(matrices([of_ours(&weights[1])?, of_ours(&weights[2])?], expert)?),
        );
        experts.push(variables.map(|variable| Linear::new(variable, None)));
    }
    let router = Linear::new(weights[0].clone(), None);
    model.layer = Box::new(ExpertLoop { router, top_k: shape.top_k, experts });
    let stock = model.loss()?.backward()?;
    for (variable, got) in compared {
        let expected = stock
            .get(&variable)
            .map_or_else(|| got.zeros_like(), |gradient| Ok(gradient.detach()))?;
        let energy = |tensor: &Tensor| tensor.sqr()?.sum_all()?.to_scalar::<f32>();
        let (error, norm) = (energy(&(&got - &expected)?)?, energy(&expected)?);
        ensure!(
            error <= 1e-9 * norm,
            "the gradient of {variable:?} is wrong: NMSE {:e}",
            error / norm
        );
    }
    Ok(())
}
