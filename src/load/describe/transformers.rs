//! A block under transformers' names, from `config.json`.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use candle_core::Result;

use crate::load::block::{Epilogue, Inputs, LatentSpace, Matrices, Mlp, MoeBlock, Place};
use crate::load::config::MoeConfig;
use crate::load::family::{
    Aliases, BESIDE, FUSED, Family, INPUT_OUTPUT, NUMBERED, PROJECTIONS, Shared, SharedWeight,
    SharedWidth, Stacking,
};
use crate::load::model::{LayerSettings, Model};
use crate::load::packing;
use crate::load::source::{Role, Source, TensorFiles};
use crate::load::within;
use crate::spec::Activation;

/// The names that an expert's `Linear`s may have. A routed expert has one of the first two.
const LINEARS: [Aliases; 5] = [PROJECTIONS, NUMBERED, FUSED, INPUT_OUTPUT, HY_V4];
/// What transformers makes of `gate_proj` as it saves that family.
const HY_V4: Aliases = &["linear_gate", "up_proj", "down_proj"];
/// MLX stacks each projection: the module that has them, and their names.
const MLX_STACKS: [(&str, Aliases); 5] = [
    ("switch_mlp", PROJECTIONS),
    ("switch_mlp", &["gate_proj", "fc1", "fc2"]),
    ("experts", PROJECTIONS),
    ("experts.switch_glu", PROJECTIONS),
    ("experts.switch_mlp", PROJECTIONS),
];
const SHARED_GATE: &str = "shared_expert_gate";
const TOKEN_TABLE: &str = "gate.tid2eid";

/// The block of `config`'s layer. Its names start with `prefix`, which is empty or ends in a dot. The
/// experts' layout is taken from `sample`, since a shard's files may lack the others.
pub(in crate::load) fn describe(
    config: &MoeConfig,
    source: &dyn Source,
    prefix: &str,
    sample: usize,
) -> Result<MoeBlock> {
    let (model, layer) = config.block()?;
    let (family, names) = (model.family, Names { model, layer: &layer, source, prefix });
    let weights: Vec<_> = family.router.iter().map(|name| format!("{name}.weight")).collect();
    let gate = names.first_present(&weights);
    let gate_bias = format!("{}bias", gate.trim_end_matches("weight"));
    let shared = family.shared.filter(|_| layer.shared_width > 0);
    let latent = model.latent.zip(family.latent).map(|(width, latent)| LatentSpace {
        width,
        linears: latent.linears.map(|leaf| names.linear(&names.path(leaf), model.has_linear_bias)),
        norm: (latent.norm.filter(|_| model.has_latent_norm))
            .map(|(_, module)| (names.path(&format!("{module}.weight")), model.norm_eps)),
    });
    Ok(MoeBlock {
        count: layer.count,
        hidden: model.hidden,
        gate: Matrices::linear(gate, family.has_biases.then_some(gate_bias)),
        router: layer.router.clone(),
        selection_bias: names
            .has_selection_bias()
            .then(|| names.first_present(family.selection_bias)),
        token_table: layer.token_table.map(|dims| (names.path(TOKEN_TABLE), dims)),
        routed: names.routed(sample),
        identity_experts: model.identity_experts,
        shared: shared.map(|shared| names.shared(shared)),
        shared_gate: (shared.is_some_and(|shared| shared.weight == SharedWeight::Gate))
            .then(|| Matrices::linear(names.path(&format!("{SHARED_GATE}.weight")), None)),
        averages_shared: model.averages_shared,
        latent,
        norms: family
            .input_norms
            .map(|leaves| (leaves.map(|leaf| names.path(leaf)), model.norm_eps)),
        weighs_input: family.weighs_input,
        prefix: prefix.to_owned(),
        scope: names.scope(),
        unneeded: names.unneeded()?,
    })
}

/// The path of a shared expert's `module`, ending in a dot.
fn shared_module(module: &str, prefix: &str) -> String {
    let parent = prefix.trim_end_matches('.').rfind('.').map_or("", |dot| &prefix[..=dot]);
    match module.strip_prefix(BESIDE) {
        Some(module) => format!("{parent}{module}."),
        None => format!("{prefix}{module}."),
    }
}

/// The modules of any family's shared expert.
fn shared_modules() -> BTreeSet<&'static str> {
    Family::all()
        .filter_map(|family| family.shared)
        .flat_map(|shared| shared.modules)
        .copied()
        .collect()
}

struct Names<'a> {
    model: &'a Model,
    layer: &'a LayerSettings,
    source: &'a dyn Source,
    prefix: &'a str,
}

impl Names<'_> {
    fn path(&self, leaf: &str) -> String {
        format!("{}{leaf}", self.prefix)
    }

    fn has(&self, leaf: &str) -> bool {
        packing::contains(self.source, &self.path(leaf))
    }

    fn first_present(&self, leaves: &[impl AsRef<str>]) -> String {
        self.path(leaves.iter().find(|leaf| self.has(leaf.as_ref())).unwrap_or(&leaves[0]).as_ref())
    }

    fn has_selection_bias(&self) -> bool {
        self.model.has_selection_bias && self.layer.token_table.is_none()
    }

    /// How the names of the block's tensors start.
    fn scope(&self) -> Vec<String> {
        let family = self.model.family;
        // The block may be the decoder layer itself, which has much else.
        if family.block.is_empty() && !self.prefix.ends_with("mlp.") {
            let own = ["router", "gate", "experts"]
                .iter()
                .chain(family.shared.map_or(&[][..], |shared| shared.modules));
            return own.map(|module| self.path(&format!("{module}."))).collect();
        }
        let beside = shared_modules().into_iter().filter(|module| module.starts_with(BESIDE));
        beside.map(|module| shared_module(module, self.prefix)).chain([self.path("")]).collect()
    }

    /// A `VarMap` makes a bias that it lacks if the config says that there is one.
    fn linear(&self, module: &str, needs_bias: bool) -> Matrices {
        let bias = Some(format!("{module}.bias"));
        let bias = bias.filter(|bias| needs_bias || self.source.contains(bias));
        Matrices::linear(format!("{module}.weight"), bias)
    }

    /// From gate, up and down, or from up and down. The up of gated experts then has the gate too.
    fn mlp(
        &self,
        matrices: impl Iterator<Item = Matrices>,
        (width, activation): (usize, Activation),
    ) -> Mlp {
        let (mut matrices, is_gated) = (matrices.collect::<Vec<_>>(), self.model.family.is_gated);
        let [down, up] = [(); 2].map(|()| matrices.pop().expect("there are two or three"));
        let inputs = match matrices.pop() {
            None if is_gated => Inputs::Fused { both: up, halves: Default::default() },
            gate => Inputs::Apart { gate: gate.filter(|_| is_gated), up },
        };
        Mlp { width, inputs, down, stacking: Stacking::Rows, activation, absence: None }
    }

    fn routed_mlp(&self, matrices: impl Iterator<Item = Matrices>) -> Mlp {
        self.mlp(matrices, (self.layer.width, self.layer.activations[0]))
    }

    fn routed(&self, sample: usize) -> Mlp {
        let has_sample = |leaf: &str, end| self.has(&format!("experts.{sample}.{leaf}.{end}"));
        let mut mlp = match LINEARS[..2]
            .iter()
            .find(|each| each.iter().any(|leaf| has_sample(leaf, "weight")))
        {
            Some(leaves) => {
                let place =
                    |leaf, end| Place::Each(self.path("experts."), format!(".{leaf}.{end}"));
                self.routed_mlp(leaves.iter().map(|leaf| {
                    let bias = has_sample(leaf, "bias").then(|| place(leaf, "bias"));
                    Matrices {
                        weight: place(leaf, "weight"),
                        epilogue: Epilogue { bias, scale: None },
                    }
                }))
            }
            // A `VarMap` makes the stacks that it lacks, so they are asked for even if absent.
            None => self.mlx_stacks().unwrap_or_else(|| self.stacks(sample)),
        };
        mlp.down.epilogue.scale =
            self.model.family.expert_scale.map(|leaf| Place::Stack(self.path(leaf)));
        mlp
    }

    fn mlx_stacks(&self) -> Option<Mlp> {
        let is_there = |(module, leaves): &&(&str, Aliases)| {
            self.has(&format!("{module}.{}.weight", leaves[1]))
        };
        let (module, leaves) = MLX_STACKS.iter().find(is_there)?;
        let stack = |leaf| {
            let [weight, bias] =
                ["weight", "bias"].map(|end| self.path(&format!("{module}.{leaf}.{end}")));
            let has_bias = self.model.family.has_biases || self.source.contains(&bias);
            let epilogue = Epilogue { bias: has_bias.then_some(Place::Stack(bias)), scale: None };
            Matrices { weight: Place::Stack(weight), epilogue }
        };
        Some(self.routed_mlp(leaves.iter().map(stack)))
    }

    fn stacks(&self, sample: usize) -> Mlp {
        let family = self.model.family;
        let present =
            family.stacks.iter().find(|(leaves, _)| leaves.iter().any(|leaf| self.has(leaf)));
        let &(leaves, stacking) = present.unwrap_or(&family.stacks[0]);
        let stack = |leaf: &&str| {
            let bias = family.has_biases.then(|| Place::Stack(self.path(&format!("{leaf}_bias"))));
            Matrices {
                weight: Place::Stack(self.path(leaf)),
                epilogue: Epilogue { bias, scale: None },
            }
        };
        let absence = present.is_none().then(|| {
            let [linear, short] =
                [PROJECTIONS[1], NUMBERED[1]].map(|up| format!("experts.{sample}.{up}.weight"));
            format!("found no experts as {}, {linear} or {short}", self.path(leaves[0]))
        });
        Mlp { stacking, absence, ..self.routed_mlp(leaves.iter().map(stack)) }
    }

    fn shared(&self, shared: Shared) -> Mlp {
        let modules = shared.modules.iter().map(|module| shared_module(module, self.prefix));
        let spellings = modules.flat_map(|module| {
            let linears = [shared.linears].into_iter().chain(LINEARS);
            linears.map(move |leaves| {
                leaves.iter().map(|leaf| format!("{module}{leaf}")).collect::<Vec<_>>()
            })
        });
        // The spelling that the source has most of, and then lacks least of. With none, the first.
        let is_present =
            |linear: &&String| packing::contains(self.source, &format!("{linear}.weight"));
        let linears =
            spellings.min_by_key(|linears| match linears.iter().filter(is_present).count() {
                0 => (Reverse(0), false),
                count => (Reverse(count), count < linears.len()),
            });
        let linears = linears.expect("a shared expert has a module").into_iter();
        let matrices = linears.map(|linear| self.linear(&linear, self.model.has_linear_bias));
        self.mlp(matrices, (self.layer.shared_width, self.layer.activations[1]))
    }

    /// The tensors of the parts that the config turns off, and those that the family never uses.
    fn unneeded(&self) -> Result<Vec<String>> {
        let Model { family, hidden, .. } = *self.model;
        let mut names: Vec<_> = family.unused_tensors.iter().map(|leaf| self.path(leaf)).collect();
        if !self.has_selection_bias() {
            names.extend(family.selection_bias.iter().map(|leaf| self.path(leaf)));
        }
        let Some(shared) = family.shared.filter(|_| self.layer.shared_width == 0) else {
            return Ok(names);
        };
        // transformers saves a shared expert of width 0 as empty matrices. Any others would be lost.
        for place in self.shared(shared).weights() {
            let name = place.name(0);
            if self.source.contains(&name) {
                let empty = self.source.open(&name, &[&[0, hidden], &[hidden, 0]], Role::Copied);
                within(format_args!("found {name}, but {}", no_shared_expert(shared)), empty)?;
                names.push(name);
            }
        }
        if shared.weight == SharedWeight::Gate {
            names.push(self.path(&format!("{SHARED_GATE}.weight")));
        }
        Ok(names)
    }
}

fn no_shared_expert(shared: Shared) -> String {
    use SharedWidth::{Key, KeyOr, Multiple, Positive, Routed};
    let key = match shared.width {
        Key(key) | Positive(key) => key,
        KeyOr(aliases, _) | Multiple(aliases, ..) => aliases[0],
        Routed => return "the config has no shared expert".to_owned(),
    };
    format!("{key} is 0 or absent in the config")
}

/// Each name that has a meaning in some family, for a source that cannot list its tensors.
pub(in crate::load) fn names_of_any_family(prefix: &str, count: usize) -> Vec<String> {
    let (mut linears, mut leaves) = (BTreeSet::from([SHARED_GATE]), BTreeSet::from([TOKEN_TABLE]));
    let mut stacks = BTreeSet::new();
    for family in Family::all() {
        linears.extend(family.router);
        if let Some(latent) = family.latent {
            linears.extend(latent.linears.into_iter().chain(latent.norm.map(|norm| norm.1)));
        }
        leaves.extend(family.selection_bias.iter().chain(family.unused_tensors));
        leaves.extend(
            family.expert_scale.into_iter().chain(family.input_norms.map(|norms| norms[0])),
        );
        for stack in family.stacks.iter().flat_map(|(stacks, _)| *stacks) {
            match stack.strip_suffix(".weight") {
                Some(module) => linears.insert(module),
                None => stacks.insert(*stack),
            };
        }
    }
    let mut modules: Vec<_> = linears.iter().map(|module| format!("{prefix}{module}")).collect();
    // One more than there should be.
    for expert in 0..=count {
        let own = PROJECTIONS.iter().chain(NUMBERED);
        modules.extend(own.map(|leaf| format!("{prefix}experts.{expert}.{leaf}")));
    }
    for expert in shared_modules().into_iter().map(|module| shared_module(module, prefix)) {
        modules.extend(LINEARS.into_iter().flatten().map(|leaf| format!("{expert}{leaf}")));
    }
    for (module, leaves) in MLX_STACKS {
        modules.extend(leaves.iter().map(|leaf| format!("{prefix}{module}.{leaf}")));
    }

    let mut names: Vec<_> = leaves.iter().map(|leaf| format!("{prefix}{leaf}")).collect();
    for stack in stacks.iter().map(|stack| format!("{prefix}{stack}")) {
        names.extend(packing::spellings(&stack).chain([format!("{stack}_bias")]));
    }
    for module in modules {
        let leaves = packing::CODES.into_iter().chain(["bias", "scale"]);
        names.extend(leaves.map(|leaf| format!("{module}.{leaf}")));
    }
    names
}

/// Splits `model.layers.3.mlp.gate.weight` into 3 and `mlp.gate.weight`.
/// A multi-token prediction model that is stored apart numbers its layers from 0 again, and so do the
/// parts of a multimodal model for speech and images. Their tensors are in no layer.
fn split_at_layer(name: &str) -> Option<(usize, &str)> {
    let start = name.find("layers.")? + "layers.".len();
    let (stack, (index, rest)) = (&name[..start], name[start..].split_once('.')?);
    let is_main = !["mtp", "talker", "vision", "visual", "audio"]
        .iter()
        .any(|part| stack.split('.').any(|module| module.starts_with(part)));
    Some((index.parse().ok().filter(|_| is_main)?, rest))
}

/// For each layer that has tensors, the prefixes of the blocks in which it has routed experts.
pub(in crate::load) fn find_blocks(files: &TensorFiles) -> BTreeMap<usize, Vec<String>> {
    let mut layers = BTreeMap::<_, Vec<String>>::new();
    // Stacks that lie in no module `experts` show by their block's name: Step's are named like a dense MLP.
    let mut starts = BTreeSet::new();
    for family in Family::all() {
        let stacks = family.stacks.iter().flat_map(|(stacks, _)| *stacks);
        starts.extend(
            stacks.map(|stack| format!("{}.{}", family.block, stack.trim_end_matches("weight"))),
        );
    }
    for name in files.names() {
        let Some((index, rest)) = split_at_layer(name) else { continue };
        let prefixes = layers.entry(index).or_default();
        // The block is the decoder layer itself, or a module of it.
        let leaves = [Some(rest), rest.split_once('.').map(|(_, leaf)| leaf)];
        let is_stack = starts.iter().any(|start| rest.starts_with(start));
        let is_routed = |leaf: &&str| {
            leaf.starts_with("experts.")
                || leaf.starts_with("switch_mlp.")
                || (is_stack && *leaf != rest)
        };
        let Some(leaf) = leaves.into_iter().flatten().find(is_routed) else { continue };
        let prefix = &name[..name.len() - leaf.len()];
        if !prefixes.iter().any(|known| known == prefix) {
            prefixes.push(prefix.to_owned());
        }
    }
    layers
}
