//! A layer from the tensors of a Hugging Face checkpoint.

use candle_core::{Result, Tensor, bail};
use candle_nn::{Init, Linear, VarBuilder};

use super::checkpoint::{Checkpoint, Part, RANDOM};
use super::config::{Model, MoeConfig};
use super::family::{SharedKind, Stacking, Variant};
use super::within;
use crate::layer::{Latent, MoeLayer};
use crate::ops::experts::Experts;
use crate::ops::router::Router;
use crate::ops::weights::ExpertWeights;

const ZEROS: Init = Init::Const(0.0);
const ONES: Init = Init::Const(1.0);

/// The names of gate, up and down where each expert has tensors of its own.
const PER_EXPERT: [[&str; 3]; 2] = [["gate_proj", "up_proj", "down_proj"], ["w1", "w3", "w2"]];

impl MoeLayer {
    /// Loads the MoE block that `vb` points at, such as `model.layers.3.mlp`, in any layout that
    /// transformers reads or writes.
    ///
    /// Experts take `vb`'s type unless [`MoeConfig::quantize`] chose a format; gpt-oss's MXFP4
    /// stays MXFP4. Routers and biases are F32. Granite's `shared_mlp`, which lies beside the
    /// block, is included. For Gemma 4, `vb` points at the decoder layer; the result takes the
    /// residual, and leaves the parallel MLP and the output norms to the caller.
    ///
    /// # Errors
    /// If a tensor is missing or has a wrong shape, the router's options do not fit, the chosen
    /// format cannot take a width, or variables that track gradients would have to be copied.
    pub fn load(config: &MoeConfig, vb: VarBuilder) -> Result<Self> {
        let layer = config.block().and_then(|(model, count, top_k)| {
            let tensors = Checkpoint::new(vb, model.encoding, config.format);
            Block { model, count, tensors }.load(top_k)
        });
        within("MoeLayer::load", layer)
    }
}

struct Block<'a> {
    model: &'a Model,
    count: usize,
    tensors: Checkpoint<'a>,
}

impl Block<'_> {
    fn load(&self, top_k: usize) -> Result<MoeLayer> {
        let Self { model, tensors, .. } = self;
        let (hidden, variant) = (model.hidden, model.family.variant);
        let (gate, router) = (self.gate()?, self.router(top_k)?);
        let (inputs, mut down) = self.routed()?;
        if variant == Variant::Gemma4 {
            down = down.scale(&tensors.f32("router.per_expert_scale", &[self.count], ONES)?)?;
        }
        let mut experts = self.experts(inputs, down)?;
        if variant == Variant::Llama4 {
            experts = experts.weigh_input();
        }
        let latent = model.latent.map(|width| {
            Result::Ok(Latent {
                down: tensors.unrounded().linear("fc1_latent_proj", width, hidden)?,
                up: tensors.unrounded().linear("fc2_latent_proj", hidden, width)?,
            })
        });
        let mut layer = MoeLayer::with_latent(gate, router, experts, latent.transpose()?)?;
        if variant == Variant::Gemma4 {
            layer = layer.input_norms(
                tensors.f32("router.scale", &[hidden], ONES)?,
                tensors.f32("pre_feedforward_layernorm_2.weight", &[hidden], ONES)?,
                model.norm_eps,
            )?;
        }
        self.add_shared(layer)
    }

    fn gate(&self) -> Result<Linear> {
        let names = self.model.family.router;
        let found = names.iter().find(|name| self.tensors.has(&format!("{name}.weight")));
        let name = found.unwrap_or(&names[0]);
        let dims = [self.count, self.model.hidden];
        let weight = self.tensors.f32(&format!("{name}.weight"), &dims, RANDOM)?;
        let bias = (self.model.family.variant == Variant::GptOss)
            .then(|| self.tensors.f32(&format!("{name}.bias"), &[self.count], ZEROS));
        Ok(Linear::new(weight, bias.transpose()?))
    }

    fn router(&self, top_k: usize) -> Result<Router> {
        let model = self.model;
        let mut router = Router::top_k(top_k)
            .scoring(model.family.scoring)
            .renormalize(model.renormalize)
            .scale(model.scale);
        if let Some(groups) = model.groups {
            router = router.groups(groups.count, groups.keep, groups.score);
        }
        if model.has_selection_bias {
            router = router.selection_bias(&self.selection_bias()?);
        }
        Ok(router)
    }

    fn selection_bias(&self) -> Result<Tensor> {
        let names = self.model.family.selection_bias;
        let name = names.iter().find(|name| self.tensors.has(name)).unwrap_or(&names[0]);
        match self.tensors.has_shape(name, &[1, self.count]) {
            true => self.tensors.f32(name, &[1, self.count], ZEROS)?.squeeze(0),
            false => self.tensors.f32(name, &[self.count], ZEROS),
        }
    }

    fn is_gated(&self) -> bool {
        self.model.family.variant != Variant::Nemotron
    }

    /// `inputs` are gate and up, or up alone.
    fn experts(&self, inputs: Vec<ExpertWeights>, down: ExpertWeights) -> Result<Experts> {
        let experts = match &inputs[..] {
            [gate, up] => Experts::new(gate.clone(), up.clone(), down)?,
            up => Experts::ungated(up[0].clone(), down)?,
        };
        Ok(experts.activation(self.model.activation))
    }

    /// The routed experts' input projections and their down projection.
    fn routed(&self) -> Result<(Vec<ExpertWeights>, ExpertWeights)> {
        let Self { model, count, ref tensors } = *self;
        let (width, hidden) = (model.width, model.latent.unwrap_or(model.hidden));
        let first = |[_, up, _]: [&str; 3]| format!("experts.0.{up}.weight");
        if let Some(names) = PER_EXPERT.into_iter().find(|&names| tensors.has(&first(names))) {
            let inputs = names[usize::from(!self.is_gated())..2].iter();
            let inputs = inputs.map(|name| tensors.per_expert(name, (count, width, hidden)));
            let inputs = inputs.collect::<Result<_>>()?;
            return Ok((inputs, tensors.per_expert(names[2], (count, hidden, width))?));
        }
        let (input, down) = if tensors.has("input_linear.weight") {
            ("input_linear.weight", "output_linear.weight")
        } else if self.is_gated() {
            ("experts.gate_up_proj", "experts.down_proj")
        } else {
            ("experts.up_proj", "experts.down_proj")
        };
        let parts: &[Part] = match model.family.stacking {
            Stacking::Interleaved => &[Part::Alternate(0), Part::Alternate(1)],
            _ if self.is_gated() => &[Part::Half(0), Part::Half(1)],
            _ => &[Part::Whole],
        };
        let transposed = match model.family.stacking {
            Stacking::Rows => false,
            Stacking::Columns | Stacking::Interleaved => true,
            // One of the two matrices is not square, and its shape tells.
            Stacking::ByShape if width != hidden => {
                tensors.has_shape(down, &[count, width, hidden])
            }
            Stacking::ByShape => tensors.has_shape(input, &[count, hidden, 2 * width]),
        };
        let down_dims = if transposed { [count, width, hidden] } else { [count, hidden, width] };
        let block = Self { tensors: tensors.unwidened(down, &down_dims)?, ..*self };
        // A `VarMap` makes the stacked tensors that it lacks, so they are asked for even if absent.
        let is_present = tensors.has(input) || tensors.has_mxfp4(input);
        match block.stacked(input, (count, parts.len() * width, hidden), transposed, parts) {
            Ok(inputs) => {
                let down =
                    block.stacked(down, (count, hidden, width), transposed, &[Part::Whole])?;
                Ok((inputs, down[0].clone()))
            }
            Err(error) if is_present => Err(error),
            Err(error) => bail!(
                "found no experts as {}, {}, {} or {}: {error}",
                tensors.path(input),
                first(PER_EXPERT[0]),
                first(PER_EXPERT[1]),
                "input_linear.weight"
            ),
        }
    }

    fn stacked(
        &self,
        name: &str,
        (count, n, k): (usize, usize, usize),
        transposed: bool,
        parts: &[Part],
    ) -> Result<Vec<ExpertWeights>> {
        let tensors = &self.tensors;
        if self.model.family.variant != Variant::GptOss {
            return tensors.stacked(name, &[count, n, k], transposed, parts);
        }
        let weights = match tensors.has_mxfp4(name) {
            true => tensors.mxfp4(name, (count, n, k), parts.len())?,
            false => tensors.stacked(name, &[count, n, k], transposed, parts)?,
        };
        let bias = tensors.f32(&format!("{name}_bias"), &[count, n], ZEROS)?;
        weights.into_iter().zip(parts).map(|(each, part)| each.bias(&part.of(&bias, 1)?)).collect()
    }

    fn add_shared(&self, layer: MoeLayer) -> Result<MoeLayer> {
        let Self { model, tensors, .. } = self;
        let (width, hidden) = (model.shared_width, model.hidden);
        let Some(shared) = model.family.shared.filter(|_| width > 0) else { return Ok(layer) };
        let name = |leaf: &str| format!("{}.{leaf}", shared.name);
        let (inputs, down) = if shared.kind == SharedKind::Beside {
            let (beside, halves) = (tensors.parent(), [Part::Half(0), Part::Half(1)]);
            (
                beside.stacked(
                    &name("input_linear.weight"),
                    &[2 * width, hidden],
                    false,
                    &halves,
                )?,
                beside.linear(&name("output_linear"), hidden, width)?,
            )
        } else {
            let inputs = PER_EXPERT[0][usize::from(!self.is_gated())..2].iter();
            let inputs = inputs.map(|leaf| tensors.linear(&name(leaf), width, hidden));
            (inputs.collect::<Result<_>>()?, tensors.linear(&name("down_proj"), hidden, width)?)
        };
        let gate = (shared.kind == SharedKind::Gated)
            .then(|| tensors.f32("shared_expert_gate.weight", &[1, hidden], RANDOM));
        let gate = gate.transpose()?.map(|weight| Linear::new(weight, None));
        layer.shared(self.experts(inputs, down)?, gate)
    }
}
