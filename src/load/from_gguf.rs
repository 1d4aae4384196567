//! A layer from the tensors and metadata of a GGUF file.

use std::ops::Range;

use candle_core::quantized::gguf_file::Value;
use candle_core::{Device, Result, Tensor, bail};
use candle_nn::Linear;

use super::family::{Family, Grouping, SharedKind, SharedWidth, Variant};
use super::gguf::{Gguf, whole_number};
use super::shard::{checked_range, placed};
use super::within;
use crate::layer::{Latent, MoeLayer};
use crate::ops::experts::Experts;
use crate::ops::router::Router;
use crate::spec::{GroupScore, Scoring};
use crate::weights::ExpertWeights;

impl MoeLayer {
    /// Loads the MoE block of `blk.{layer}`, each projection in the format that the file gives it.
    ///
    /// A layer has such a block if the file [contains](Gguf::contains)
    /// `blk.{layer}.ffn_gate_inp.weight`. The block computes what [`MoeLayer::load`]'s does.
    ///
    /// # Errors
    /// If the architecture is not supported, the layer is dense, or a key or a tensor is missing,
    /// has a wrong shape or has a type that is no [`Format`](crate::Format).
    pub fn from_gguf(file: &Gguf, layer: usize, device: &Device) -> Result<Self> {
        let loaded = Block::new(file, layer, device).and_then(|block| block.load());
        within(format_args!("MoeLayer::from_gguf: layer {layer}"), loaded)
    }

    /// As [`from_gguf`](Self::from_gguf), but reads only `len` routed experts, from the `first` on.
    /// The result is what [`load_shard`](Self::load_shard) gives. The key `ARCHITECTURE.expert_count`
    /// of the file's [metadata](Gguf::metadata) says how many there are.
    ///
    /// # Errors
    /// As for `from_gguf`, and if the range is empty or passes the last expert.
    pub fn from_gguf_shard(
        file: &Gguf,
        layer: usize,
        first: usize,
        len: usize,
        device: &Device,
    ) -> Result<Self> {
        let loaded = Block::new(file, layer, device).and_then(|block| {
            Block { held: checked_range(first, len, block.count)?, ..block }.load()
        });
        within(format_args!("MoeLayer::from_gguf_shard: layer {layer}"), loaded)
    }
}

struct Block<'a> {
    file: &'a Gguf,
    architecture: &'a str,
    family: &'static Family,
    layer: usize,
    device: &'a Device,
    count: usize,
    hidden: usize,
    /// The routed experts to load.
    held: Range<usize>,
}

impl<'a> Block<'a> {
    fn new(file: &'a Gguf, layer: usize, device: &'a Device) -> Result<Self> {
        let Some(Value::String(architecture)) = file.metadata("general.architecture") else {
            bail!("missing key general.architecture")
        };
        let family = Family::of_architecture(architecture)?;
        let gate_name = format!("blk.{layer}.ffn_gate_inp.weight");
        if !file.contains(&gate_name) {
            bail!("missing tensor {gate_name}: the layer is dense, or the model has no such layer")
        }
        let (count, hidden) = match *file.dims(&gate_name)? {
            [count @ (1..), hidden @ (1..)] => (count, hidden),
            ref dims => bail!("expected {gate_name} of shape [E, H], got {dims:?}"),
        };
        let block =
            Self { file, architecture, family, layer, device, count, hidden, held: 0..count };
        if let Some(stated) = block.size("expert_count")?.filter(|&stated| stated != count) {
            bail!("expert_count is {stated}, but {gate_name} has {count} rows")
        }
        Ok(block)
    }

    /// The architecture's `key`, or this layer's entry if it has one for each layer.
    fn value<T>(
        &self,
        key: &str,
        expected: &str,
        convert: fn(&Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let key = format!("{}.{key}", self.architecture);
        let value = match self.file.metadata(&key) {
            None => return Ok(None),
            Some(Value::Array(each)) => match each.get(self.layer) {
                Some(value) => value,
                None => bail!("{key} has entries for only {} layers", each.len()),
            },
            Some(value) => value,
        };
        match convert(value) {
            Some(value) => Ok(Some(value)),
            None => bail!("expected {key} to be {expected}, got {:.80}", format!("{value:?}")),
        }
    }

    fn size(&self, key: &str) -> Result<Option<usize>> {
        self.value(key, "a whole number", whole_number)
    }

    fn number(&self, key: &str) -> Result<Option<f64>> {
        self.value(key, "a number", |value| match *value {
            Value::F32(number) => Some(number.into()),
            Value::F64(number) => Some(number),
            _ => whole_number(value).map(|number| number as f64),
        })
    }

    fn required<T>(&self, key: &str, read: fn(&Self, &str) -> Result<Option<T>>) -> Result<T> {
        match read(self, key)? {
            Some(value) => Ok(value),
            None => bail!("missing key {}.{key}", self.architecture),
        }
    }

    fn name(&self, leaf: &str) -> String {
        format!("blk.{}.{leaf}", self.layer)
    }

    fn has(&self, leaf: &str) -> bool {
        self.file.contains(&self.name(leaf))
    }

    /// The tensor `leaf` as F32 `dims`. Converters differ over dimensions of size 1.
    fn tensor(&self, leaf: &str, dims: &[usize]) -> Result<Tensor> {
        let name = self.name(leaf);
        let stored = self.file.dims(&name)?;
        if !stored.iter().filter(|&&size| size != 1).eq(dims.iter().filter(|&&size| size != 1)) {
            bail!("expected {name} of shape {dims:?}, got {stored:?}")
        }
        self.file.tensor(&name, self.device)?.reshape(dims)
    }

    fn optional(&self, leaf: &str, dims: &[usize], is_needed: bool) -> Result<Option<Tensor>> {
        (is_needed || self.has(leaf)).then(|| self.tensor(leaf, dims)).transpose()
    }

    fn load(&self) -> Result<MoeLayer> {
        let (variant, count, hidden) = (self.family.variant, self.count, self.hidden);
        let gate = Linear::new(
            self.tensor("ffn_gate_inp.weight", &[count, hidden])?,
            self.optional("ffn_gate_inp.bias", &[count], variant == Variant::GptOss)?,
        );
        let router = self.router(count)?;
        let latent = self.latent(hidden)?;
        let inner = latent.as_ref().map_or(hidden, |latent| latent.down.dims().1);
        let mut experts = placed(self.experts("exps", inner)?, &self.held, count)?;
        if variant == Variant::Llama4 {
            experts = experts.weigh_input();
        }
        let mut layer = MoeLayer::with_latent(gate, router, experts, latent)?;
        if variant == Variant::Gemma4 {
            layer = layer.input_norms(
                self.tensor("ffn_gate_inp.scale", &[hidden])?,
                self.tensor("pre_ffw_norm_2.weight", &[hidden])?,
                self.required("attention.layer_norm_rms_epsilon", Self::number)?,
            )?;
        }
        if self.held.start == 0 { self.add_shared(layer, hidden) } else { Ok(layer) }
    }

    fn router(&self, count: usize) -> Result<Router> {
        let stored = self.family.gguf;
        let (mut renormalize, scale) = match stored.renormalize {
            Some(renormalize) => (renormalize, None),
            None => {
                let flag = self.value("expert_weights_norm", "a bool", |flag| flag.to_bool().ok());
                (flag?.unwrap_or(false), self.number("expert_weights_scale")?)
            }
        };
        let function = if stored.stores_scoring { self.size("expert_gating_func")? } else { None };
        let scoring = match function {
            None | Some(0) if self.implies_sigmoid()? => Scoring::Sigmoid,
            None | Some(0) => self.family.scoring,
            Some(1) => Scoring::Softmax,
            Some(2) => Scoring::Sigmoid,
            // A softmax of the picked logits alone.
            Some(3) => {
                renormalize = true;
                Scoring::Softmax
            }
            Some(4) => Scoring::SqrtSoftplus,
            Some(other) => bail!("expected expert_gating_func from 1 to 4, got {other}"),
        };
        let mut router = Router::top_k(self.required("expert_used_count", Self::size)?)
            .scoring(scoring)
            .renormalize(renormalize)
            .scale(scale.filter(|&scale| scale != 0.0).unwrap_or(1.0));
        if self.family.grouping != Grouping::None
            && let Some(groups @ 2..) = self.size("expert_group_count")?
        {
            // The file does not say how groups score. Only DeepSeek-V2 has both groups and softmax.
            let score =
                if scoring == Scoring::Softmax { GroupScore::Max } else { GroupScore::TopTwoSum };
            let keep = self.required("expert_group_used_count", Self::size)?;
            router = router.groups(groups, keep, score);
        }
        Ok(match self.optional("exp_probs_b.bias", &[count], stored.needs_selection_bias)? {
            Some(bias) => router.selection_bias(&bias),
            None => router,
        })
    }

    /// A `deepseek2` file lacks its gating function if the model's config had no `scoring_func`.
    /// V2 has no selection bias, so one marks V3's routing; so do the sizes of GLM-4.7 Lite.
    fn implies_sigmoid(&self) -> Result<bool> {
        if self.architecture != "deepseek2" {
            return Ok(false);
        }
        if self.has("exp_probs_b.bias") {
            return Ok(true);
        }
        let tokens = match self.file.metadata("tokenizer.ggml.tokens") {
            Some(Value::Array(tokens)) => Some(tokens.len()),
            _ => None,
        };
        Ok(matches!(self.size("block_count")?, Some(47 | 48))
            && self.size("vocab_size")?.or(tokens) == Some(154_880))
    }

    fn latent(&self, hidden: usize) -> Result<Option<Latent>> {
        let is_stated = self.size("moe_latent_size")?.is_some_and(|size| size > 0);
        if !is_stated && !self.has("ffn_latent_down.weight") {
            return Ok(None);
        }
        let down = self.projection("ffn_latent_down", None, hidden)?;
        let up = self.projection("ffn_latent_up", Some(hidden), down.dims().1)?;
        Ok(Some(Latent { down, up }))
    }

    /// How many matrices the projection `stem` must have, and which of them to load.
    fn matrices(&self, stem: &str) -> (usize, Range<usize>) {
        if stem.ends_with("_exps") { (self.count, self.held.clone()) } else { (1, 0..1) }
    }

    /// The matrices of `{stem}.weight`, which must be `n` by `k`, with any scale and bias.
    fn projection(&self, stem: &str, n: Option<usize>, k: usize) -> Result<ExpertWeights> {
        let (name, (count, held)) = (self.name(&format!("{stem}.weight")), self.matrices(stem));
        let old_stem = stem.strip_suffix("_exps").filter(|_| !self.file.contains(&name));
        let (weights, found) = match old_stem.filter(|stem| self.has(&format!("{stem}.0.weight"))) {
            Some(stem) => {
                let names = (0..count).map(|expert| self.name(&format!("{stem}.{expert}.weight")));
                self.file.stack(names, Some(held), self.device)?
            }
            None => self.file.stack([name.clone()], Some(held), self.device)?,
        };
        let dims = (found, weights.dims().1, weights.dims().2);
        let expected = (count, n.unwrap_or(dims.1.max(1)), k);
        if dims != expected {
            bail!("expected {name} of shape {expected:?}, got {dims:?}")
        }
        self.scaled_and_biased(stem, weights)
    }

    fn scaled_and_biased(&self, stem: &str, mut weights: ExpertWeights) -> Result<ExpertWeights> {
        let ((count, held), n) = (self.matrices(stem), weights.dims().1);
        let variant = self.family.variant;
        let entries = |all: Tensor| all.narrow(0, held.start, held.len())?.force_contiguous();
        let needs_scale = variant == Variant::Gemma4 && stem == "ffn_down_exps";
        if let Some(scale) = self.optional(&format!("{stem}.scale"), &[count], needs_scale)? {
            weights = weights.scale(&entries(scale)?)?;
        }
        // The shards' outputs are summed, so only one of them may add this bias.
        if stem == "ffn_latent_up" && self.held.start > 0 {
            return Ok(weights);
        }
        // Fused gate and up have one bias, or one each.
        let needs_bias = variant == Variant::GptOss
            && match stem {
                "ffn_gate_up_exps" => false,
                "ffn_gate_exps" | "ffn_up_exps" if self.has("ffn_gate_up_exps.weight") => {
                    !self.has("ffn_gate_up_exps.bias")
                }
                _ => true,
            };
        match self.optional(&format!("{stem}.bias"), &[count, n], needs_bias)? {
            Some(bias) => weights.bias(&entries(bias)?),
            None => Ok(weights),
        }
    }

    /// The routed (`exps`) or the shared (`shexp`) experts.
    fn experts(&self, set: &str, hidden: usize) -> Result<Experts> {
        let stem = |projection: &str| format!("ffn_{projection}_{set}");
        let (gate, up) = if self.has(&format!("{}.weight", stem("gate_up"))) {
            let fused = self.projection(&stem("gate_up"), None, hidden)?;
            let rows = fused.dims().1;
            if !rows.is_multiple_of(2) {
                bail!("expected an even number of rows in {}, got {rows}", stem("gate_up"))
            }
            let half =
                |name, first| self.scaled_and_biased(&stem(name), fused.rows(first, rows / 2)?);
            (Some(half("gate", 0)?), half("up", rows / 2)?)
        } else {
            let up = self.projection(&stem("up"), None, hidden)?;
            let gate = (self.family.variant != Variant::Nemotron)
                .then(|| self.projection(&stem("gate"), Some(up.dims().1), hidden));
            (gate.transpose()?, up)
        };
        let down = self.projection(&stem("down"), Some(hidden), up.dims().1)?;
        let experts = match gate {
            Some(gate) => Experts::new(gate, up, down)?,
            None => Experts::ungated(up, down)?,
        };
        Ok(experts.activation(self.family.activation.1))
    }

    fn add_shared(&self, layer: MoeLayer, hidden: usize) -> Result<MoeLayer> {
        let shared = self.family.shared;
        let is_needed = match shared.map(|shared| shared.width) {
            Some(SharedWidth::Routed | SharedWidth::Key(_)) => true,
            Some(SharedWidth::KeyOr(..)) => {
                self.size("expert_shared_feed_forward_length")?.is_some_and(|width| width > 0)
            }
            Some(SharedWidth::Multiple(..)) => {
                self.size("expert_shared_count")?.is_some_and(|count| count > 0)
            }
            None => false,
        };
        let is_present = |name: &&str| self.has(&format!("ffn_{name}_shexp.weight"));
        if !is_needed && !["gate", "up", "down"].iter().any(is_present) {
            return Ok(layer);
        }
        let is_gated = shared.is_some_and(|shared| shared.kind == SharedKind::Gated);
        let gate = self.optional("ffn_gate_inp_shexp.weight", &[1, hidden], is_gated)?;
        layer.shared(self.experts("shexp", hidden)?, gate.map(|gate| Linear::new(gate, None)))
    }
}
