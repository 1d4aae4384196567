//! A block under GGUF's names, from the file's metadata and its tensors' shapes.

use candle_core::quantized::gguf_file::Value;
use candle_core::{Result, bail};

use crate::load::block::{Epilogue, Inputs, LatentSpace, Matrices, Mlp, MoeBlock, Place};
use crate::load::family::{
    ActivationRule, Clamp, Family, GPT_OSS_ALPHA, GPT_OSS_LIMIT, Grouping, Picking, Renormalize,
    SPARSEMIXER_JITTER, SharedWeight, SharedWidth, Stacking,
};
use crate::load::fitting::unknown_architecture;
use crate::load::gguf::{Gguf, whole_number};
use crate::load::model::{activation_named, clamped, situ};
use crate::load::source::Source;
use crate::ops::router::Router;
use crate::spec::{Activation, GroupScore, Scoring};

/// Keys that change the block unless they are 0, and that no family here has.
const OTHER_KEYS: [&str; 3] =
    ["expert_group_scale", "experts_per_group", "router_logit_softcapping"];
/// The key of a latent space's width and the stem of its tensors, in Nemotron's and Kimi's spelling.
const LATENT: [(&str, &str); 2] =
    [("moe_latent_size", "ffn_latent"), ("expert_latent_length", "ffn_routed")];
const SITU_BETA: &str = "activation.situ_beta";
const NORM_EPS: &str = "attention.layer_norm_rms_epsilon";

/// One layer of a GGUF file.
pub(in crate::load) struct GgufLayer<'a> {
    file: &'a Gguf,
    architecture: &'a str,
    pub family: &'static Family,
    index: usize,
}

impl<'a> GgufLayer<'a> {
    /// `family` takes the place of the one that the file's architecture names.
    pub fn new(file: &'a Gguf, family: Option<&'static Family>, index: usize) -> Result<Self> {
        let Some(Value::String(architecture)) = file.metadata("general.architecture") else {
            bail!("missing key general.architecture")
        };
        Family::refuse_known("architecture", architecture, family)?;
        let Some(family) = family.or_else(|| Family::of_architecture(architecture)) else {
            return Err(unknown_architecture(architecture, file));
        };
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
        OTHER_KEYS.into_iter().try_for_each(|key| self.refuse_unless_zero(key))?;
        let norms = ["ffn_gate_inp.scale", "pre_ffw_norm_2.weight"].map(|leaf| self.name(leaf));
        let eps = family.input_norms.map(|_| self.required(NORM_EPS, Self::number));
        let [routed_activation, shared_activation] = self.activations()?;
        let shared =
            self.has_shared()?.then(|| self.mlp("shexp", shared_activation)).transpose()?;
        let weight = family.shared.map(|shared| shared.weight);
        let shared_gate =
            self.optional("ffn_gate_inp_shexp.weight", weight == Some(SharedWeight::Gate));
        let averages_shared = shared.is_some() && weight == Some(SharedWeight::Average);
        let others = ["ffn_norm"].iter().chain(family.gguf.others).flat_map(|stem| {
            ["weight", "bias", "scale"].map(|leaf| self.name(&format!("{stem}.{leaf}")))
        });
        let token_table = self.token_table()?;
        // Hy3's has no suffix.
        let bias = self
            .optional("exp_probs_b", false)
            .or(self.optional("exp_probs_b.bias", family.gguf.needs_selection_bias));
        Ok(MoeBlock {
            count,
            hidden,
            gate: Matrices::linear(
                self.name("ffn_gate_inp.weight"),
                self.optional("ffn_gate_inp.bias", family.has_biases),
            ),
            router: self.router(if averages_shared { 0.5 } else { 1.0 })?,
            selection_bias: bias.filter(|_| token_table.is_none()),
            token_table,
            routed: self.mlp("exps", routed_activation)?,
            identity_experts: 0,
            shared_gate: shared_gate
                .filter(|_| shared.is_some())
                .map(|name| Matrices::linear(name, None)),
            averages_shared,
            shared,
            latent: self.latent()?,
            norms: eps.transpose()?.map(|eps| (norms, eps)),
            weighs_input: family.weighs_input,
            prefix: self.name(""),
            scope: vec![self.name("ffn_"), self.name("exp_probs_")],
            unneeded: others.collect(),
        })
    }

    fn refuse_unless_zero(&self, key: &str) -> Result<()> {
        match self.number(key)?.filter(|&value| value != 0.0) {
            Some(value) => {
                bail!("{}.{key} is {value}, which this family does not have", self.architecture)
            }
            None => Ok(()),
        }
    }

    /// Of the routed and of the shared experts.
    fn activations(&self) -> Result<[Activation; 2]> {
        let plain = match self.family.activation {
            ActivationRule::Fixed(activation) => Some(activation),
            ActivationRule::SwigluOai => {
                Some(Activation::SwigluOai { alpha: GPT_OSS_ALPHA, limit: GPT_OSS_LIMIT })
            }
            ActivationRule::Named(_, name) => activation_named(name),
            ActivationRule::SoftCaps => None,
        };
        let activation = match plain {
            Some(activation) => self.refuse_unless_zero(SITU_BETA).and(Ok(activation))?,
            None => situ(
                self.required(SITU_BETA, Self::number)?,
                self.number("activation.situ_linear_beta")?,
            ),
        };
        let (clamp, [routed, shared]) =
            (self.family.clamp, ["swiglu_clamp_exp", "swiglu_clamp_shexp"]);
        let none = |key| self.refuse_unless_zero(key).and(Ok(None));
        let limits = match clamp {
            Clamp::None => [none(routed)?, none(shared)?],
            Clamp::Before { is_shared: false } => [self.number(routed)?, none(shared)?],
            Clamp::Before { is_shared: true } => {
                [self.number(routed)?, self.number(shared)?.or(self.number(routed)?)]
            }
            Clamp::After => [self.number(routed)?, self.number(shared)?],
        };
        let activations = limits.map(|limit| clamped(activation, clamp, limit));
        activations.iter().try_for_each(|each| each.check(self.architecture))?;
        Ok(activations)
    }

    fn token_table(&self) -> Result<Option<(String, [usize; 2])>> {
        if !matches!(self.family.picking, Picking::ByTokenAtFirst(_)) {
            return self.refuse_unless_zero("hash_layer_count").and(Ok(None));
        }
        if self.size("hash_layer_count")?.unwrap_or(0) <= self.index {
            return Ok(None);
        }
        let name = self.name("ffn_gate_tid2eid.weight");
        let ids = self.file.files().dims(&name)?.first().map_or(1, |&ids| ids.max(1));
        Ok(Some((name, [ids, self.required("expert_used_count", Self::size)?])))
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

    /// Its weights are multiplied by `share` too.
    fn router(&self, share: f64) -> Result<Router> {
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
        let is_of_picks = matches!(self.family.renormalize, Renormalize::ByKeyUnlessSoftmax)
            && scoring == Scoring::Softmax;
        let renormalize =
            function == Some(3) || is_of_picks || stated.unwrap_or(stored.renormalize);
        let scale =
            self.number("expert_weights_scale")?.filter(|&scale| scale != 0.0).unwrap_or(1.0);
        let top_k = self.required("expert_used_count", Self::size)?;
        let is_mixer = self.family.picking == Picking::Sparsemixer;
        let router = match is_mixer {
            true => Router::sparsemixer(SPARSEMIXER_JITTER),
            false => Router::top_k(top_k).scoring(scoring).renormalize(renormalize),
        };
        let mut router = router.scale(scale * share);
        let mut drops_groups = false;
        if let Some(groups @ 2..) = self.size("expert_group_count")? {
            // The file does not say how groups score. DeepSeek-V2 and V3 share an architecture.
            let is_v2 = self.family.grouping == Grouping::ByMethod && scoring == Scoring::Softmax;
            let score = if is_v2 { GroupScore::Max } else { GroupScore::TopTwoSum };
            let keep = self.required("expert_group_used_count", Self::size)?;
            drops_groups = keep != groups;
            if self.family.grouping != Grouping::None {
                router = router.groups(groups, keep, score);
            }
        }
        // Where the architecture fixes a setting, llama.cpp would pass over a key that disagrees.
        let fixed = (!stored.stores_renormalize).then_some(stored.renormalize);
        let conflicts = [
            ("expert_gating_func", !stored.stores_scoring && scoring != self.family.scoring),
            ("expert_weights_norm", fixed.is_some_and(|fixed| stated == Some(!fixed))),
            ("expert_gating_func", fixed == Some(false) && renormalize),
            // llama.cpp then adds the bias to the logits.
            ("expert_gating_func", function == Some(3) && self.has("exp_probs_b.bias")),
            ("expert_weights_scale", !stored.stores_scale && scale != 1.0),
            ("expert_used_count", is_mixer && top_k != 2),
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
                Some(SharedWidth::Routed | SharedWidth::Key(_) | SharedWidth::Positive(_)) => true,
                Some(SharedWidth::KeyOr(..)) => {
                    self.is_positive("expert_shared_feed_forward_length")?
                }
                Some(SharedWidth::Multiple(..)) | None => false,
            })
    }

    fn latent(&self) -> Result<Option<LatentSpace>> {
        for (key, stem) in LATENT {
            if self.is_positive(key)? || self.has(&format!("{stem}_down.weight")) {
                let linears =
                    ["down", "up"].map(|end| self.matrices(&format!("{stem}_{end}"), false));
                let norm = self.optional(&format!("{stem}_norm.weight"), false);
                let norm =
                    norm.map(|name| Result::Ok((name, self.required(NORM_EPS, Self::number)?)));
                return Ok(Some(LatentSpace {
                    width: self.rows(&linears[0])?,
                    linears,
                    norm: norm.transpose()?,
                }));
            }
        }
        Ok(None)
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
        let needs_scale = self.family.expert_scale.is_some() && stem == "ffn_down_exps";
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
    fn mlp(&self, set: &str, activation: Activation) -> Result<Mlp> {
        let stem = |projection: &str| format!("ffn_{projection}_{set}");
        let needs_bias = self.family.has_biases;
        let has = |projection| self.has(&format!("{}.weight", stem(projection)));
        // Granite's newer files have the shared expert's gate in its up.
        let is_in_up = set == "shexp" && self.architecture == "granite_swa" && !has("gate");
        let (width, inputs) = if is_in_up {
            let both = self.matrices(&stem("up"), false);
            (self.rows(&both)?.div_ceil(2), Inputs::Fused { both, halves: Default::default() })
        } else if has("gate_up") {
            let both = self.matrices(&stem("gate_up"), false);
            // Fused gate and up have one bias, or one each, and so for scales.
            let halves = ["gate", "up"].map(|half| {
                let Epilogue { scale, bias } = self.epilogue(&stem(half), needs_bias);
                let scale = scale.filter(|_| both.epilogue.scale.is_none());
                Epilogue { scale, bias: bias.filter(|_| both.epilogue.bias.is_none()) }
            });
            (self.rows(&both)?.div_ceil(2), Inputs::Fused { both, halves })
        } else {
            let is_gated = self.family.is_gated;
            let [gate, up] = ["gate", "up"].map(|name| self.matrices(&stem(name), needs_bias));
            let up_rows = self.rows(&up)?;
            // The gate is read first, so it sets the width that the others must have.
            let width = if is_gated { self.rows(&gate)? } else { up_rows };
            (width, Inputs::Apart { gate: is_gated.then_some(gate), up })
        };
        let down = self.matrices(&stem("down"), needs_bias);
        Ok(Mlp { width, inputs, down, stacking: Stacking::Rows, activation, absence: None })
    }
}
