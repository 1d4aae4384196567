//! A layer's attention, with its projections.

use candle_core::{D, Module, Result, Tensor};
use candle_moe_ops::nn::{CausalAttention, KvCache, Linear, RmsNorm};

use super::rope::Rotation;
use super::{Config, Family, Weights};

/// Queries, keys and values.
enum Projections {
    Apart([Linear; 3]),
    /// In one matrix, with the width of each.
    Fused(Linear, [usize; 3]),
}

impl Projections {
    fn part(&self, xs: &Tensor) -> Result<[Tensor; 3]> {
        match self {
            Self::Apart([q, k, v]) => Ok([xs.apply(q)?, xs.apply(k)?, xs.apply(v)?]),
            Self::Fused(all, [q, k, v]) => {
                let all = xs.apply(all)?;
                let part = |first, width| all.narrow(D::Minus1, first, width);
                Ok([part(0, *q)?, part(*q, *k)?, part(q + k, *v)?])
            }
        }
    }
}

pub struct Attention {
    projections: Projections,
    query_norm: Option<RmsNorm>,
    key_norm: Option<RmsNorm>,
    attention: CausalAttention,
    output: Linear,
    head_dim: usize,
}

impl Attention {
    pub fn load(weights: &Weights, layer: usize) -> anyhow::Result<Self> {
        let config @ &Config { family, hidden, heads, kv_heads, head_dim, .. } = &weights.config;
        let name = |part: &str| format!("model.layers.{layer}.self_attn.{part}");
        let linear = |part: &str, width: usize| weights.linear(&name(part), (width, hidden));
        let widths @ [q, k, v] = [heads, kv_heads, kv_heads].map(|heads| heads * head_dim);
        let projections = match weights.has_linear(&name("qkv_proj")) {
            true => Projections::Fused(linear("qkv_proj", q + k + v)?, widths),
            false => Projections::Apart([
                linear("q_proj", q)?,
                linear("k_proj", k)?,
                linear("v_proj", v)?,
            ]),
        };
        let norm = |part| (family == Family::Qwen3).then(|| weights.norm(&name(part), head_dim));
        let mut attention = CausalAttention::new().scale(config.attention_scale);
        if let Some(&Some(keys)) = config.windows.iter().cycle().nth(layer) {
            attention = attention.sliding_window(keys);
        }
        if family == Family::GptOss {
            attention = attention.sinks(&weights.vector(&name("sinks"), heads)?);
        }
        Ok(Self {
            projections,
            query_norm: norm("q_norm").transpose()?,
            key_norm: norm("k_norm").transpose()?,
            attention,
            output: weights.linear(&name("o_proj"), (hidden, q))?,
            head_dim,
        })
    }

    /// Adds the tokens `xs` `[B, L, H]` to `cache`, and returns the output for the last `rows` of them.
    pub(super) fn forward(
        &self,
        xs: &Tensor,
        rotation: &Rotation,
        rows: usize,
        cache: &mut KvCache,
    ) -> Result<Tensor> {
        let (batch, len, _) = xs.dims3()?;
        let heads = |xs: Tensor, norm: Option<&RmsNorm>| {
            norm.forward(&xs.reshape((batch, len, (), self.head_dim))?)?.transpose(1, 2)
        };
        let [q, k, v] = self.projections.part(xs)?;
        let q = rotation.apply(&heads(q, self.query_norm.as_ref())?)?;
        let k = rotation.apply(&heads(k, self.key_norm.as_ref())?)?;
        let (k, v) = cache.append(&k, &heads(v, None)?)?;
        let ys = self.attention.forward(&q.narrow(2, len - rows, rows)?, &k, &v)?;
        ys.transpose(1, 2)?.flatten_from(2)?.apply(&self.output)
    }
}
