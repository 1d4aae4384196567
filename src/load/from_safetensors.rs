//! A layer from the tensors of a Hugging Face checkpoint.

use std::ops::Range;

use candle_core::{Result, Tensor, bail};
use candle_nn::var_builder::ShardedVarBuilder;
use candle_nn::{Init, Linear, VarBuilder};

use super::checkpoint::{Checkpoint, Part, RANDOM};
use super::config::{Model, MoeConfig};
use super::family::{SharedKind, Stacking, Variant};
use super::shard::{Files, checked_range, placed};
use super::within;
use crate::layer::{Latent, MoeLayer};
use crate::ops::experts::Experts;
use crate::ops::router::Router;
use crate::tensors::copy;
use crate::weights::ExpertWeights;

const ZEROS: Init = Init::Const(0.0);
const ONES: Init = Init::Const(1.0);

/// The names of gate, up and down where each expert has tensors of its own.
const PER_EXPERT: [[&str; 3]; 2] = [["gate_proj", "up_proj", "down_proj"], ["w1", "w3", "w2"]];

impl MoeLayer {
    /// Loads the MoE block that `vb` points at, such as `model.layers.3.mlp`, in any layout that
    /// transformers reads or writes.
    ///
    /// Experts take `vb`'s type unless [`MoeConfig::quantize`] chose a format; gpt-oss's MXFP4
    /// stays MXFP4. Routers and biases are never rounded. Granite's `shared_mlp`, which lies beside the
    /// block, is included. For Gemma 4, `vb` points at the decoder layer; the result takes the
    /// residual, and leaves the parallel MLP and the output norms to the caller.
    ///
    /// Over a `VarMap`, the layer shares the stacked variables, makes those that are absent, and
    /// sees each optimiser step. It shares the stacked tensors of `VarBuilder::from_tensors` too, if
    /// they have `vb`'s type and device.
    ///
    /// # Errors
    /// If a tensor is missing or has a wrong shape, the router's options do not fit, the chosen
    /// format cannot take a width, or variables that track gradients would have to be copied.
    pub fn load(config: &MoeConfig, vb: VarBuilder) -> Result<Self> {
        let layer = config.block().and_then(|(model, count, top_k)| {
            let tensors = Checkpoint::new(vb, model.encoding, config.format);
            Block { model, count, held: 0..count, stacks: tensors.clone(), tensors }.load(top_k)
        });
        within("MoeLayer::load", layer)
    }

    /// As [`load`](Self::load), but reads only `len` routed experts, from the `first` on. The
    /// outputs of shards that cover a layer sum to the layer's: each has the whole router, and only
    /// the one with expert 0 has the shared expert.
    ///
    /// `vb` is candle's builder for parts of tensors. A plain one would read all of a stack.
    ///
    /// ```no_run
    /// # use candle_core::{DType, Device};
    /// use candle_moe_ops::{MoeConfig, MoeLayer};
    /// use candle_nn::var_builder::ShardedSafeTensors;
    /// let config = MoeConfig::from_json(&std::fs::read_to_string("config.json")?)?;
    /// let files = ["model.safetensors"];
    /// // SAFETY: nothing changes the file while it is mapped.
    /// let vb = unsafe { ShardedSafeTensors::var_builder(&files, DType::BF16, &Device::Cpu)? };
    /// let half = config.expert_count()? / 2;
    /// let lower = MoeLayer::load_shard(&config, vb.pp("model.layers.0.mlp"), 0, half)?;
    /// # candle_core::Result::Ok(())
    /// ```
    ///
    /// # Errors
    /// As for `load`, and if the range is empty or passes the last expert.
    pub fn load_shard(
        config: &MoeConfig,
        vb: ShardedVarBuilder,
        first: usize,
        len: usize,
    ) -> Result<Self> {
        let layer = config.block().and_then(|(model, count, top_k)| {
            let held = checked_range(first, len, count)?;
            let [tensors, stacks] = [Files::whole(&vb), Files::stacks(&vb, held.clone(), count)]
                .map(|vb| Checkpoint::new(vb, model.encoding, config.format));
            Block { model, count, held, tensors, stacks }.load(top_k)
        });
        within("MoeLayer::load_shard", layer)
    }
}

struct Block<'a> {
    model: &'a Model,
    count: usize,
    /// The routed experts to load.
    held: Range<usize>,
    tensors: Checkpoint<'a>,
    /// For tensors with an entry for each expert: here they have only the `held` entries.
    stacks: Checkpoint<'a>,
}

impl Block<'_> {
    fn load(&self, top_k: usize) -> Result<MoeLayer> {
        let Self { model, held, tensors, stacks, .. } = self;
        let (hidden, variant) = (model.hidden, model.family.variant);
        let (gate, router) = (self.gate()?, self.router(top_k)?);
        let (inputs, mut down) = self.routed()?;
        if variant == Variant::Gemma4 {
            down = down.scale(&stacks.small("router.per_expert_scale", &[held.len()], ONES)?)?;
        }
        let mut experts = placed(self.experts(inputs, down)?, held, self.count)?;
        if variant == Variant::Llama4 {
            experts = experts.weigh_input();
        }
        let latent = model.latent.map(|width| {
            let tensors = &tensors.unrounded();
            Result::Ok(Latent {
                down: tensors.linear("fc1_latent_proj", width, hidden, model.has_linear_bias)?,
                // The shards' outputs are summed, so only one of them may add a bias.
                up: match held.start {
                    0 => tensors.linear("fc2_latent_proj", hidden, width, model.has_linear_bias)?,
                    _ => tensors.unbiased("fc2_latent_proj", hidden, width)?,
                },
            })
        });
        let mut layer = MoeLayer::with_latent(gate, router, experts, latent.transpose()?)?;
        if variant == Variant::Gemma4 {
            layer = layer.input_norms(
                tensors.small("router.scale", &[hidden], ONES)?,
                tensors.small("pre_feedforward_layernorm_2.weight", &[hidden], ONES)?,
                model.norm_eps,
            )?;
        }
        if held.start == 0 { self.add_shared(layer) } else { Ok(layer) }
    }

    fn gate(&self) -> Result<Linear> {
        let names = self.model.family.router;
        let found = names.iter().find(|name| self.tensors.has(&format!("{name}.weight")));
        let name = found.unwrap_or(&names[0]);
        let dims = [self.count, self.model.hidden];
        let weight = self.tensors.small(&format!("{name}.weight"), &dims, RANDOM)?;
        let bias = (self.model.family.variant == Variant::GptOss)
            .then(|| self.tensors.small(&format!("{name}.bias"), &[self.count], ZEROS));
        Ok(Linear::new(weight, bias.transpose()?))
    }

    fn router(&self, top_k: usize) -> Result<Router> {
        let model = self.model;
        let mut router = Router::top_k(top_k)
            .scoring(model.scoring)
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
            true => self.tensors.small(name, &[1, self.count], ZEROS)?.squeeze(0),
            false => self.tensors.small(name, &[self.count], ZEROS),
        }
    }

    fn is_gated(&self) -> bool {
        self.model.family.variant != Variant::Nemotron
    }

    /// `inputs` are gate and up, both in one stack, or up alone.
    fn experts(&self, inputs: Vec<ExpertWeights>, down: ExpertWeights) -> Result<Experts> {
        let experts = match &inputs[..] {
            [gate, up] => Experts::new(gate.clone(), up.clone(), down)?,
            [both] if self.is_gated() => {
                let is_interleaved = self.model.family.stacking == Stacking::Interleaved;
                Experts::split(both.clone(), is_interleaved, down)?
            }
            up => Experts::ungated(up[0].clone(), down)?,
        };
        Ok(experts.activation(self.model.activation))
    }

    /// The routed experts' input projections and their down projection.
    fn routed(&self) -> Result<(Vec<ExpertWeights>, ExpertWeights)> {
        let Self { model, held, tensors, stacks, .. } = self;
        let count = held.len();
        let (width, hidden) = (model.width, model.latent.unwrap_or(model.hidden));
        let first = |[_, up, _]: [&str; 3]| format!("experts.{}.{up}.weight", held.start);
        if let Some(names) = PER_EXPERT.into_iter().find(|&names| tensors.has(&first(names))) {
            let inputs = names[usize::from(!self.is_gated())..2].iter();
            let inputs = inputs.map(|name| tensors.per_expert(name, held, (width, hidden)));
            let inputs = inputs.collect::<Result<_>>()?;
            return Ok((inputs, tensors.per_expert(names[2], held, (hidden, width))?));
        }
        // Beside Granite's router, a fresh `VarMap` gets Granite's names, and so can load its files.
        let is_granite = tensors.has("router.layer.weight") && !tensors.has("experts.gate_up_proj");
        let (input, down) = if is_granite || tensors.has("input_linear.weight") {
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
            Stacking::ByShape if width != hidden => stacks.has_shape(down, &[count, width, hidden]),
            Stacking::ByShape => stacks.has_shape(input, &[count, hidden, 2 * width]),
        };
        let down_dims = if transposed { [count, width, hidden] } else { [count, hidden, width] };
        let stacks = &stacks.unwidened(down, &down_dims)?;
        // A `VarMap` makes the stacked tensors that it lacks, so they are asked for even if absent.
        let is_present = tensors.has(input) || tensors.has_mxfp4(input);
        match self.stacked(stacks, input, (count, parts.len() * width, hidden), transposed, parts) {
            Ok(inputs) => {
                let down =
                    self.stacked(stacks, down, (count, hidden, width), transposed, &[Part::Whole])?;
                Ok((inputs, down[0].clone()))
            }
            Err(error) if is_present => Err(error),
            Err(error) => bail!(
                "found no experts as {}, {} or {}: {error}",
                tensors.path(input),
                first(PER_EXPERT[0]),
                first(PER_EXPERT[1]),
            ),
        }
    }

    fn stacked(
        &self,
        tensors: &Checkpoint,
        name: &str,
        (count, n, k): (usize, usize, usize),
        transposed: bool,
        parts: &[Part],
    ) -> Result<Vec<ExpertWeights>> {
        if self.model.family.variant != Variant::GptOss {
            return tensors.stacked(name, &[count, n, k], transposed, parts);
        }
        let weights = match tensors.has_mxfp4(name) {
            true => tensors.mxfp4(name, (count, n, k), parts.len())?,
            false => tensors.stacked(name, &[count, n, k], transposed, parts)?,
        };
        let name = format!("{name}_bias");
        let bias = tensors.small(&name, &[count, n], ZEROS)?;
        if let [whole] = &weights[..] {
            return Ok(vec![whole.clone().bias(&bias)?]);
        }
        let is_shared = tensors.holds(&name, &[count, n], &bias);
        let biased = |(each, part): (ExpertWeights, &Part)| {
            let view = part.of(&bias, 1)?;
            each.bias(&if is_shared { view } else { copy::contiguous(&view)? })
        };
        weights.into_iter().zip(parts).map(biased).collect()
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
                beside.linear(&name("output_linear"), hidden, width, false)?,
            )
        } else {
            let inputs = PER_EXPERT[0][usize::from(!self.is_gated())..2].iter();
            let linear = |leaf, n, k| tensors.linear(&name(leaf), n, k, model.has_linear_bias);
            let inputs = inputs.map(|leaf| linear(leaf, width, hidden));
            (inputs.collect::<Result<_>>()?, linear("down_proj", hidden, width)?)
        };
        let gate = (shared.kind == SharedKind::Gated)
            .then(|| tensors.small("shared_expert_gate.weight", &[1, hidden], RANDOM));
        let gate = gate.transpose()?.map(|weight| Linear::new(weight, None));
        layer.shared(self.experts(inputs, down)?, gate)
    }
}
