//! A block under GGUF's names, from the file's metadata and its tensors' shapes.

use candle_core::quantized::gguf_file::Value;
use candle_core::{Result, bail};

use crate::load::block::{Epilogue, Inputs, Matrices, Mlp, MoeBlock, Place};
use crate::load::family::{Family, Grouping, SharedKind, SharedWidth, Stacking, Variant};
use crate::load::gguf::{Gguf, whole_number};
use crate::load::source::Source;
use crate::ops::router::Router;
use crate::spec::{GroupScore, Scoring};

/// Keys that change the block unless they are 0, and that no family here has.
const OTHER_KEYS: [&str; 5] = [
    "swiglu_clamp_exp",
    "swiglu_clamp_shexp",
    "hash_layer_count",
    "expert_group_scale",
    "experts_per_group",
];

/// One layer of a GGUF file.
pub(in crate::load) struct GgufLayer<'a> {
    file: &'a Gguf,
    architecture: &'a str,
    family: &'static Family,
    index: usize,
}

impl<'a> GgufLayer<'a> {
    /// `family` takes the place of the one that the file's architecture names.
    pub fn new(file: &'a Gguf, family: Option<&'static Family>, index: usize) -> Result<Self> {
        let Some(Value::String(architecture)) = file.metadata("general.architecture") else {
            bail!("missing key general.architecture")
        };
        Family::refuse_known("architecture", architecture)?;
        let family = family.map_or_else(|| Family::of_architecture(architecture), Ok)?;
        Ok(Self { file, architecture, family, index })
    }

    /// The model's layers, less those for multi-token prediction, which follow the others.
    pub fn layer_count(&self) -> Result<usize> {
        let extra = self.size("nextn_predict_layers")?.unwrap_or(0);
        Ok(self.required("block_count", Self::size)?.saturating_sub(extra))
    }

    /// The names of the layer's tensors.
    pub fn names(&self) -> Vec<&'a str> {
        self.file.files().names_under(&self.name("")).unwrap_or_default()
    }

    /// Whether it has any part of a MoE block.
    pub fn has_experts(&self) -> bool {
        let is_routed = |name: &&str| name.contains(".ffn_gate_inp.") || name.contains("_exps.");
        self.names().iter().any(is_routed) || self.has("ffn_up.0.weight")
    }

    /// Whether the metadata counts it among the dense layers at the start.
    pub fn is_stated_dense(&self) -> Result<bool> {
        Ok(self.size("leading_dense_block_count")?.is_some_and(|dense| self.index < dense))
    }

    /// E and H.
    pub fn sizes(&self) -> Result<(usize, usize)> {
        let gate = self.name("ffn_gate_inp.weight");
        if !self.has_experts() {
            bail!("missing tensor {gate}: the layer is dense, or the model has no such layer")
        }
        let (count, hidden) = match *self.file.files().dims(&gate)? {
            [count @ (1..), hidden @ (1..)] => (count, hidden),
            ref dims => bail!("expected {gate} of shape [E, H], got {dims:?}"),
        };
        if let Some(stated) = self.size("expert_count")?.filter(|&stated| stated != count) {
            bail!("expert_count is {stated}, but {gate} has {count} rows")
        }
        Ok((count, hidden))
    }

    pub fn describe(&self) -> Result<MoeBlock> {
        let (family, (count, hidden)) = (self.family, self.sizes()?);
        for key in OTHER_KEYS {
            if let Some(value) = self.number(key)?.filter(|&value| value != 0.0) {
                bail!("{}.{key} is {value}, which is not supported", self.architecture)
            }
        }
        let is_gemma = family.variant == Variant::Gemma4;
        let norms = ["ffn_gate_inp.scale", "pre_ffw_norm_2.weight"].map(|leaf| self.name(leaf));
        let eps = is_gemma.then(|| self.required("attention.layer_norm_rms_epsilon", Self::number));
        let shared = self.has_shared()?.then(|| self.mlp("shexp")).transpose()?;
        let is_gated = family.shared.is_some_and(|shared| shared.kind == SharedKind::Gated);
        let shared_gate = self.optional("ffn_gate_inp_shexp.weight", is_gated);
        // The decoder layer's own norm, and Gemma's parallel MLP.
        let beside = if is_gemma { &["norm", "gate", "up", "down"][..] } else { &["norm"] };
        let beside = beside.iter().flat_map(|stem| {
            ["weight", "bias", "scale"].map(|leaf| self.name(&format!("ffn_{stem}.{leaf}")))
        });
        let gate_bias = self.optional("ffn_gate_inp.bias", family.variant == Variant::GptOss);
        Ok(MoeBlock {
            count,
            hidden,
            gate: Matrices::linear(self.name("ffn_gate_inp.weight"), gate_bias),
            router: self.router()?,
            selection_bias: self.optional("exp_probs_b.bias", family.gguf.needs_selection_bias),
            routed: self.mlp("exps")?,
            shared_gate: shared_gate
                .filter(|_| shared.is_some())
                .map(|name| Matrices::linear(name, None)),
            shared,
            latent: self.latent()?,
            norms: eps.transpose()?.map(|eps| (norms, eps)),
            activation: family.activation.1,
            weighs_input: family.variant == Variant::Llama4,
            prefix: self.name(""),
            scope: vec![self.name("ffn_"), self.name("exp_probs_")],
            unneeded: beside.collect(),
        })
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
            Some(Value::Array(each)) => match each.get(self.index) {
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

    fn is_positive(&self, key: &str) -> Result<bool> {
        Ok(self.size(key)?.is_some_and(|size| size > 0))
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
        format!("blk.{}.{leaf}", self.index)
    }

    fn has(&self, leaf: &str) -> bool {
        self.file.contains(&self.name(leaf))
    }

    fn optional(&self, leaf: &str, is_needed: bool) -> Option<String> {
        (is_needed || self.has(leaf)).then(|| self.name(leaf))
    }

    fn router(&self) -> Result<Router> {
        let stored = self.family.gguf;
        let function = self.size("expert_gating_func")?;
        let scoring = match function {
            None | Some(0) if self.implies_sigmoid()? => Scoring::Sigmoid,
            None | Some(0) => self.family.scoring,
            // 3 is a softmax of the picked logits alone.
            Some(1 | 3) => Scoring::Softmax,
            Some(2) => Scoring::Sigmoid,
            Some(4) => Scoring::SqrtSoftplus,
            Some(other) => bail!("expected expert_gating_func from 1 to 4, got {other}"),
        };
        let stated = self.value("expert_weights_norm", "a bool", |flag| flag.to_bool().ok())?;
        let renormalize = function == Some(3) || stated.or(stored.renormalize).unwrap_or(false);
        let scale =
            self.number("expert_weights_scale")?.filter(|&scale| scale != 0.0).unwrap_or(1.0);
        let mut router = Router::top_k(self.required("expert_used_count", Self::size)?)
            .scoring(scoring)
            .renormalize(renormalize)
            .scale(scale);
        let mut drops_groups = false;
        if let Some(groups @ 2..) = self.size("expert_group_count")? {
            // The file does not say how groups score. Only DeepSeek-V2 has both groups and softmax.
            let score =
                if scoring == Scoring::Softmax { GroupScore::Max } else { GroupScore::TopTwoSum };
            let keep = self.required("expert_group_used_count", Self::size)?;
            drops_groups = keep != groups;
            if self.family.grouping != Grouping::None {
                router = router.groups(groups, keep, score);
            }
        }
        // Where the architecture fixes a setting, llama.cpp would pass over a key that disagrees.
        let fixed = stored.renormalize;
        let conflicts = [
            ("expert_gating_func", !stored.stores_scoring && scoring != self.family.scoring),
            ("expert_weights_norm", fixed.is_some_and(|fixed| stated == Some(!fixed))),
            ("expert_gating_func", fixed == Some(false) && renormalize),
            ("expert_weights_scale", fixed.is_some() && scale != 1.0),
            ("expert_group_count", self.family.grouping == Grouping::None && drops_groups),
        ];
        if let Some((key, _)) = conflicts.iter().find(|(_, conflicts)| *conflicts) {
            bail!("{}.{key} asks for routing that this family does not have", self.architecture)
        }
        Ok(router)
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

    fn has_shared(&self) -> Result<bool> {
        let is_present = |name: &&str| self.has(&format!("ffn_{name}_shexp.weight"));
        Ok(["gate", "up", "down"].iter().any(is_present)
            || self.is_positive("expert_shared_count")?
            || match self.family.shared.map(|shared| shared.width) {
                Some(SharedWidth::Routed | SharedWidth::Key(_)) => true,
                Some(SharedWidth::KeyOr(..)) => {
                    self.is_positive("expert_shared_feed_forward_length")?
                }
                Some(SharedWidth::Multiple(..)) | None => false,
            })
    }

    fn latent(&self) -> Result<Option<(usize, [Matrices; 2])>> {
        if !self.is_positive("moe_latent_size")? && !self.has("ffn_latent_down.weight") {
            return Ok(None);
        }
        let both = ["ffn_latent_down", "ffn_latent_up"].map(|stem| self.matrices(stem, false));
        Ok(Some((self.rows(&both[0])?, both)))
    }

    /// N, which is never 0: reading the matrices refuses any shape that does not fit.
    fn rows(&self, matrices: &Matrices) -> Result<usize> {
        let dims = self.file.files().dims(&matrices.weight.name(0))?;
        Ok(dims.iter().rev().nth(1).map_or(1, |&rows| rows.max(1)))
    }

    fn place(stem: &str, name: String) -> Place {
        if stem.ends_with("_exps") { Place::Stack(name) } else { Place::Single(name) }
    }

    fn epilogue(&self, stem: &str, needs_bias: bool) -> Epilogue {
        let needs_scale = self.family.variant == Variant::Gemma4 && stem == "ffn_down_exps";
        let place = |leaf, is_needed| {
            self.optional(&format!("{stem}.{leaf}"), is_needed).map(|name| Self::place(stem, name))
        };
        Epilogue { scale: place("scale", needs_scale), bias: place("bias", needs_bias) }
    }

    fn matrices(&self, stem: &str, needs_bias: bool) -> Matrices {
        let leaf = format!("{stem}.weight");
        // Old files have a tensor for each expert.
        let old = stem.strip_suffix("_exps").filter(|old| self.has(&format!("{old}.0.weight")));
        let weight = match old.filter(|_| !self.has(&leaf)) {
            Some(old) => Place::Each(self.name(&format!("{old}.")), ".weight".to_owned()),
            None => Self::place(stem, self.name(&leaf)),
        };
        Matrices { weight, epilogue: self.epilogue(stem, needs_bias) }
    }

    /// The routed (`exps`) or the shared (`shexp`) experts.
    fn mlp(&self, set: &str) -> Result<Mlp> {
        let stem = |projection: &str| format!("ffn_{projection}_{set}");
        let needs_bias = self.family.variant == Variant::GptOss;
        let (width, inputs) = if self.has(&format!("{}.weight", stem("gate_up"))) {
            let both = self.matrices(&stem("gate_up"), false);
            // Fused gate and up have one bias, or one each, and so for scales.
            let halves = ["gate", "up"].map(|half| {
                let Epilogue { scale, bias } = self.epilogue(&stem(half), needs_bias);
                let scale = scale.filter(|_| both.epilogue.scale.is_none());
                Epilogue { scale, bias: bias.filter(|_| both.epilogue.bias.is_none()) }
            });
            (self.rows(&both)?.div_ceil(2), Inputs::Fused { both, halves })
        } else {
            let is_gated = self.family.variant != Variant::Nemotron;
            let [gate, up] = ["gate", "up"].map(|name| self.matrices(&stem(name), needs_bias));
            let up_rows = self.rows(&up)?;
            // The gate is read first, so it sets the width that the others must have.
            let width = if is_gated { self.rows(&gate)? } else { up_rows };
            (width, Inputs::Apart { gate: is_gated.then_some(gate), up })
        };
        let down = self.matrices(&stem("down"), needs_bias);
        Ok(Mlp { width, inputs, down, stacking: Stacking::Rows, absence: None })
    }
}
