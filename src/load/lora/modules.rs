//! Which of a checkpoint's matrices a module of transformers is.
//!
//! PEFT names a module as transformers holds it in memory. That differs between transformers 4 and 5, and
//! from the names in safetensors and GGUF files.

use std::collections::BTreeMap;
use std::ops::Range;

use candle_core::{Result, bail};

use super::is_end_of;
use super::rows::Rows;
use crate::layer::lora::Site;
use crate::load::block::MoeBlock;
use crate::load::family::{BESIDE, Family, Stacking};
use crate::load::gguf::{Gguf, whole_number};
use crate::load::packing::{self, Encoding};
use crate::load::source::TensorFiles;
use crate::ops::experts::Projection::{self, Down, Gate, Up};

/// What may lead to the text model's layers, beside what does in the files. Anything else leads to another tower's.
const TEXT_PATH: [&str; 6] = ["model", "language_model", "backbone", "transformer", "thinker", ""];
const BLOCKS: [&str; 6] = ["mlp", "block_sparse_moe", "feed_forward", "mixer", "moe", "ffn"];

/// A decoder layer's linear layers, in transformers and in GGUF.
const GGUF_NAMES: [(&str, &str); 11] = [
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_a_proj", "attn_q_a"),
    ("self_attn.q_b_proj", "attn_q_b"),
    ("self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa"),
    ("self_attn.kv_b_proj", "attn_kv_b"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];
/// What an `attn_qkv` holds.
const FUSED: [&str; 3] = ["attn_q", "attn_k", "attn_v"];
/// The architectures whose queries and keys llama.cpp's converter reorders, and those whose linear layers
/// it leaves alone.
const REORDERED: &str = "llama granite granitemoe";
const UNCHANGED: &str = "deepseek2 ernie4_5-moe gemma4 glm4moe gpt-oss hunyuan-moe llama4 minimax-m2 \
    olmoe qwen2moe qwen35moe qwen3moe qwen3next qwen3vlmoe";

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Target {
    /// A stored tensor outside the MoE blocks.
    Linear(String),
    Block(usize, Site),
}

/// One of the checkpoint's matrices `[N, K]`, or a stack of them, and which of a module's rows it has.
#[derive(Clone)]
pub(super) struct Matrix {
    pub target: Target,
    pub n: usize,
    pub k: usize,
    pub rows: Rows,
}

/// A linear layer `[N, K]`, one expert's, or a stack of all experts'.
pub(super) struct Module {
    /// Two if it has gate and up in one.
    pub matrices: Vec<Matrix>,
    pub experts: Range<usize>,
    pub is_stack: bool,
    pub n: usize,
    pub k: usize,
}

impl Module {
    fn of(matrices: Vec<Matrix>) -> Self {
        let (n, k) = (matrices.iter().map(|matrix| matrix.n).sum(), matrices[0].k);
        Self { matrices, experts: 0..1, is_stack: false, n, k }
    }
}

/// What an adapter needs to know of a checkpoint.
pub(in crate::load) struct BaseModel<'a> {
    pub files: &'a TensorFiles,
    pub encoding: &'a Encoding,
    pub gguf: Option<&'a Gguf>,
    pub family: &'static Family,
    pub layer_count: usize,
    /// Its output layer is its embeddings.
    pub is_tied: bool,
    pub blocks: BTreeMap<usize, MoeBlock>,
}

/// Some hybrid models have an `attn_qkv` only in their other kind of layer.
fn has_fused_attention(file: &Gguf) -> bool {
    let has = |end| file.files().names().any(|name| name.ends_with(end));
    has(".attn_qkv.weight") && !has(".attn_q.weight")
}

fn projections(leaf: &str) -> Option<&'static [Projection]> {
    Some(match leaf {
        "gate_proj" | "w1" => &[Gate],
        "up_proj" | "w3" => &[Up],
        "down_proj" | "w2" | "output_linear" => &[Down],
        "gate_up_proj" | "input_linear" => &[Gate, Up],
        _ => return None,
    })
}

impl BaseModel<'_> {
    pub(super) fn block_tensors(&self, layer: usize) -> impl Iterator<Item = String> {
        self.blocks[&layer].matrix_names()
    }

    /// Whether transformers has a stack with the last part of this `name`.
    pub(super) fn has_stack(&self, name: &str) -> bool {
        name.ends_with(".down_proj") || name.ends_with(".gate_up_proj") == self.family.is_gated
    }

    /// Since 0.19, PEFT takes a stack for `[E, N, K]` unless transformers marks it as `[E, K, N]`, which
    /// it does not for Llama 4's.
    pub(super) fn peft_swaps_stacks(&self, is_before_0_19: bool) -> bool {
        match is_before_0_19 {
            true => !self.family.stacks[0].1.transposed()[0],
            false => self.family.model_types.contains(&"llama4"),
        }
    }

    /// How the names of the decoder layers start, in the files or, for GGUF, in transformers.
    fn layers(&self) -> &str {
        let prefix = self.blocks.values().next().map_or("", |block| &block.prefix);
        prefix.find("layers.").map_or("model.layers.", |at| &prefix[..at + "layers.".len()])
    }

    /// The decoder layer that `name` is in, and its name there.
    fn in_layer<'a>(&self, name: &'a str) -> Option<(usize, &'a str)> {
        let (path, rest) = name.split_once("layers.")?;
        let is_text =
            |part| TEXT_PATH.contains(&part) || self.layers().split('.').any(|own| own == part);
        let (index, rest) = rest.split_once('.')?;
        path.split('.').all(is_text).then_some((index.parse().ok()?, rest))
    }

    pub(super) fn module(&self, name: &str) -> Result<Module> {
        if let Some((layer, rest)) = self.in_layer(name)
            && let Some(module) = self.in_block(layer, rest)?
        {
            return Ok(module);
        }
        if name == "lm_head" && self.is_tied {
            bail!("the model ties its output layer to its embeddings, which take no adapter")
        }
        let (stored, rows) = self.stored(name)?;
        if !packing::contains(self.files, &stored) {
            bail!(
                "the model has no {stored}: the adapter is for another model, or another layout of it"
            )
        }
        let block = self.in_layer(name).filter(|(layer, _)| self.blocks.contains_key(layer));
        let is_in_block =
            block.is_some_and(|(layer, _)| self.block_tensors(layer).any(|own| own == stored));
        match packing::dims(self.files, self.encoding, &stored)?.0[..] {
            [n, k] if n * k > 0 && !is_in_block => {
                Ok(Module::of(vec![Matrix { target: Target::Linear(stored), n, k, rows }]))
            }
            _ => bail!("{stored} is no linear layer that can take an adapter"),
        }
    }

    /// The tensor of the linear layer `name`, and the order of its rows.
    fn stored(&self, name: &str) -> Result<(String, Rows)> {
        let Some(file) = self.gguf else {
            let own =
                self.in_layer(name).map(|(layer, rest)| format!("{}{layer}.{rest}", self.layers()));
            return Ok((own.unwrap_or_else(|| name.to_owned()) + ".weight", Rows::All));
        };
        let architecture = file.metadata("general.architecture").map(|name| name.to_string());
        let architecture = architecture.transpose()?.map_or("", String::as_str);
        let is_among = |names: &str| names.split_whitespace().any(|name| name == architecture);
        let known = self.in_layer(name).and_then(|(layer, rest)| {
            Some((layer, GGUF_NAMES.iter().find(|names| names.0 == rest)?.1))
        });
        let (layer, leaf) = match known {
            _ if name == "lm_head" => return Ok(("output.weight".to_owned(), Rows::All)),
            Some(known) if is_among(REORDERED) || is_among(UNCHANGED) => known,
            _ => bail!(
                "it is not known which tensor of a {architecture} GGUF file this is, or how its rows lie: \
                 use the model's safetensors"
            ),
        };
        if FUSED.contains(&leaf) && has_fused_attention(file) {
            bail!(
                "the file has queries, keys and values in one attn_qkv, which takes no adapter: \
                 use a file without that, or other targets"
            )
        }
        let heads =
            |key| file.metadata(&format!("{architecture}.attention.{key}")).and_then(whole_number);
        let rows = match (is_among(REORDERED), leaf, heads("head_count")) {
            (true, "attn_q", Some(count)) => Rows::Paired(count),
            (true, "attn_k", Some(count)) => Rows::Paired(heads("head_count_kv").unwrap_or(count)),
            (true, "attn_q" | "attn_k", None) => {
                bail!("missing key {architecture}.attention.head_count")
            }
            _ => Rows::All,
        };
        Ok((format!("blk.{layer}.{leaf}.weight"), rows))
    }

    /// The part of a MoE block that the module `name` of `layer` is, if it is named like one.
    fn in_block(&self, layer: usize, name: &str) -> Result<Option<Module>> {
        let (Some(block), family) = (self.blocks.get(&layer), self.family) else { return Ok(None) };
        let name = name
            .split_once('.')
            .filter(|(first, _)| BLOCKS.contains(first))
            .map_or(name, |name| name.1);
        let matrix = |site, rows| match block.dims(site) {
            Some((n, k)) => Ok(Matrix { target: Target::Block(layer, site), n, k, rows }),
            None => bail!("the model has no such matrix: the adapter is for another model"),
        };
        let latent =
            family.latent.and_then(|latent| latent.linears.iter().position(|&own| own == name));
        let single = match latent {
            Some(index) => Some([Site::LatentDown, Site::LatentUp][index]),
            None if family.router.contains(&name) => Some(Site::Router),
            None => (name == "shared_expert_gate").then_some(Site::SharedGate),
        };
        if let Some(site) = single {
            return Ok(Some(Module::of(vec![matrix(site, Rows::All)?])));
        }

        let split =
            name.rsplit_once('.').and_then(|(owner, leaf)| Some((owner, projections(leaf)?)));
        let Some((owner, parts)) = split else { return Ok(None) };
        let mut shared = family.shared.iter().flat_map(|shared| shared.modules);
        let expert = owner.strip_prefix("experts.").and_then(|id| id.parse::<usize>().ok());
        let (site, experts): (fn(_) -> _, _) = match expert {
            Some(id) if id < block.count => (Site::Routed, id..id + 1),
            Some(_) => bail!(
                "the layer has only {} experts: the adapter is for another model",
                block.count
            ),
            None if owner == "experts" => (Site::Routed, 0..block.count),
            None if shared.any(|own| own.trim_start_matches(BESIDE) == owner) => {
                (Site::Shared, 0..1)
            }
            None => return Ok(None),
        };
        let rows = |index| match family.stacks[0].1 {
            _ if parts.len() == 1 => Rows::All,
            Stacking::InterleavedColumns => Rows::Alternate(index),
            _ => Rows::Half(index),
        };
        let matrices = (0..).zip(parts).map(|(index, &part)| matrix(site(part), rows(index)));
        Ok(Some(Module {
            experts,
            is_stack: owner == "experts",
            ..Module::of(matrices.collect::<Result<_>>()?)
        }))
    }

    /// transformers 5's names for the modules and stacks that a `LoraConfig` means by `target`.
    pub(super) fn modules_of(&self, target: &str) -> Vec<String> {
        let mut names = Vec::new();
        for (layer, block) in &self.blocks {
            let own = self.parts_of(target, block).into_iter();
            names.extend(own.map(|name| format!("{}{layer}.{name}", self.layers())));
        }
        let mut all = Vec::new();
        match self.gguf {
            Some(file) => {
                let is_fused = has_fused_attention(file);
                for (layer, (own, leaf)) in (0..self.layer_count.min(self.files.names().len()))
                    .flat_map(|layer| GGUF_NAMES.map(|names| (layer, names)))
                {
                    // A target that is fused is to be refused, and not passed over.
                    let leaf = if is_fused && FUSED.contains(&leaf) { "attn_qkv" } else { leaf };
                    if file.contains(&format!("blk.{layer}.{leaf}.weight")) {
                        all.push(format!("model.layers.{layer}.{own}"));
                    }
                }
            }
            None => all.extend(
                self.files.names().filter_map(|name| Some(name.rsplit_once('.')?.0.to_owned())),
            ),
        }
        all.retain(|name| is_end_of(name, target));
        let is_outside_blocks = |(layer, rest): (usize, &str)| {
            layer < self.layer_count && matches!(self.in_block(layer, rest), Ok(None))
        };
        all.retain(|name| self.in_layer(name).is_some_and(is_outside_blocks));
        names.extend(
            all.into_iter().filter(|name| self.gguf.is_some() || self.module(name).is_ok()),
        );
        names.extend((target == "lm_head").then(|| target.to_owned()));
        names
    }

    /// The same within one decoder layer, for the targets that are parts of its `block`.
    fn parts_of(&self, target: &str, block: &MoeBlock) -> Vec<String> {
        let family = self.family;
        let is = |start: &str| family.model_types.iter().any(|name| name.starts_with(start));
        // transformers calls most blocks `mlp`, and a module by the last of its aliases.
        let own = match family.block {
            _ if is("granite") => "block_sparse_moe.".to_owned(),
            _ if family.input_norms.is_some() => String::new(),
            name @ ("feed_forward" | "mixer") => format!("{name}."),
            _ => "mlp.".to_owned(),
        };
        let within = |module: &str, leaves: &[&str]| {
            let module =
                module.strip_prefix(BESIDE).map_or(format!("{own}{module}"), str::to_owned);
            leaves.iter().map(|leaf| format!("{module}.{leaf}")).collect()
        };
        let fused = [if family.is_gated { "gate_up_proj" } else { "up_proj" }, "down_proj"];
        let routed: Vec<_> = within("experts", &fused);
        let shared =
            family.shared.filter(|_| block.shared.is_some()).map_or(Vec::new(), |shared| {
                let leaves =
                    if family.is_gated && !is("minimax_m3") { shared.linears } else { &fused };
                within(shared.modules[shared.modules.len() - 1], leaves)
            });
        // As in PEFT, a projection's name also means the experts' matrix that has it.
        let has_target = |name: &String| {
            let own = name.rsplit('.').next().and_then(projections).unwrap_or_default();
            projections(target).unwrap_or_default().iter().any(|part| own.contains(part))
        };
        match target {
            "router" => Vec::from_iter(family.router.last().map(|name| format!("{own}{name}"))),
            "experts" => routed,
            "shared_expert" => shared,
            _ => routed.into_iter().chain(shared).filter(has_target).collect(),
        }
    }
}

impl MoeBlock {
    /// N and K of the matrices at `site`, if it has any.
    fn dims(&self, site: Site) -> Option<(usize, usize)> {
        let (hidden, latent) = (self.hidden, self.latent.as_ref().map(|latent| latent.width));
        let (mlp, outer, projection) = match site {
            Site::Router => return Some((self.count + self.identity_experts, hidden)),
            Site::SharedGate => return self.shared_gate.as_ref().map(|_| (1, hidden)),
            Site::LatentDown => return Some((latent?, hidden)),
            Site::LatentUp => return Some((hidden, latent?)),
            Site::Routed(projection) => (&self.routed, latent.unwrap_or(hidden), projection),
            Site::Shared(projection) => (self.shared.as_ref()?, hidden, projection),
        };
        match projection {
            Gate if !mlp.is_gated() => None,
            Gate | Up => Some((mlp.width, outer)),
            Down => Some((outer, mlp.width)),
        }
    }
}
