//! A block under transformers' names, from `config.json`.

use std::collections::{BTreeMap, BTreeSet};

use candle_core::Result;

use crate::load::block::{Epilogue, Inputs, Matrices, Mlp, MoeBlock, Place};
use crate::load::config::{Model, MoeConfig};
use crate::load::family::{Family, Shared, SharedKind, SharedWidth, Stacking, Variant};
use crate::load::packing;
use crate::load::source::{Role, Source, TensorFiles};
use crate::load::within;
use crate::ops::router::Router;

/// The names of gate, up and down where each is a `Linear`.
const LINEARS: [[&str; 3]; 2] = [["gate_proj", "up_proj", "down_proj"], ["w1", "w3", "w2"]];
/// The stacks of gate and up, of up alone, and of down.
const STACKS: [&str; 3] = ["experts.gate_up_proj", "experts.up_proj", "experts.down_proj"];
/// MLX stacks each projection: the module that has them, and their names.
const MLX_STACKS: [(&str, [&str; 3]); 4] = [
    ("switch_mlp", LINEARS[0]),
    ("switch_mlp", ["gate_proj", "fc1", "fc2"]),
    ("experts", LINEARS[0]),
    ("experts.switch_glu", LINEARS[0]),
];
/// Granite's gate and up, and its down.
const GRANITE: [&str; 2] = ["input_linear", "output_linear"];
const LATENT: [&str; 2] = ["fc1_latent_proj", "fc2_latent_proj"];
const SHARED_GATE: &str = "shared_expert_gate";
const GEMMA_NORMS: [&str; 2] = ["router.scale", "pre_feedforward_layernorm_2.weight"];
const GEMMA_EXPERT_SCALE: &str = "router.per_expert_scale";

/// The block of `config`'s layer. Its names start with `prefix`, which is empty or ends in a dot. The
/// experts' layout is taken from `sample`, since a shard's files may lack the others.
pub(in crate::load) fn describe(
    config: &MoeConfig,
    source: &dyn Source,
    prefix: &str,
    sample: usize,
) -> Result<MoeBlock> {
    let (model, count, top_k) = config.block()?;
    let (family, names) = (model.family, Names { model, source, prefix });
    let weights: Vec<_> = family.router.iter().map(|name| format!("{name}.weight")).collect();
    let gate = names.first_present(&weights);
    let gate_bias = format!("{}bias", gate.trim_end_matches("weight"));
    let mut router = Router::top_k(top_k)
        .scoring(model.scoring)
        .renormalize(model.renormalize)
        .scale(model.scale);
    if let Some(groups) = model.groups {
        router = router.groups(groups.count, groups.keep, groups.score);
    }
    let shared = family.shared.filter(|_| model.shared_width > 0);
    let is_gemma = family.variant == Variant::Gemma4;
    let linear = |leaf| names.linear(&names.path(leaf), model.has_linear_bias);
    Ok(MoeBlock {
        count,
        hidden: model.hidden,
        gate: Matrices::linear(gate, (family.variant == Variant::GptOss).then_some(gate_bias)),
        router,
        selection_bias: model
            .has_selection_bias
            .then(|| names.first_present(family.selection_bias)),
        routed: names.routed(sample),
        shared: shared.map(|shared| names.shared(shared, model.shared_width)),
        shared_gate: (shared.is_some_and(|shared| shared.kind == SharedKind::Gated))
            .then(|| Matrices::linear(names.path(&format!("{SHARED_GATE}.weight")), None)),
        latent: model.latent.map(|width| (width, LATENT.map(linear))),
        norms: is_gemma.then(|| (GEMMA_NORMS.map(|leaf| names.path(leaf)), model.norm_eps)),
        activation: model.activation,
        weighs_input: family.variant == Variant::Llama4,
        prefix: prefix.to_owned(),
        scope: match is_gemma {
            // Its block is the decoder layer itself.
            true => ["router.", "experts."].map(|start| names.path(start)).into(),
            false => shared_modules(prefix, true).chain([prefix.to_owned()]).collect(),
        },
        unneeded: names.unneeded()?,
    })
}

/// The module of the shared expert, ending in a dot.
fn shared_module(shared: Shared, prefix: &str) -> String {
    let parent = prefix.trim_end_matches('.').rfind('.').map_or("", |dot| &prefix[..=dot]);
    format!("{}{}.", if shared.kind == SharedKind::Beside { parent } else { prefix }, shared.name)
}

/// The modules of any family's shared expert: those that lie beside the block, or those within it.
fn shared_modules(prefix: &str, is_beside: bool) -> impl Iterator<Item = String> {
    let all = Family::all().filter_map(|family| family.shared);
    let chosen = all.filter(|shared| (shared.kind == SharedKind::Beside) == is_beside);
    let modules = chosen.map(|shared| shared_module(shared, prefix));
    modules.collect::<BTreeSet<_>>().into_iter()
}

struct Names<'a> {
    model: &'a Model,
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

    fn is_gated(&self) -> bool {
        self.model.family.variant != Variant::Nemotron
    }

    /// A `VarMap` makes a bias that it lacks if the config says that there is one.
    fn linear(&self, module: &str, needs_bias: bool) -> Matrices {
        let bias = Some(format!("{module}.bias"));
        let bias = bias.filter(|bias| needs_bias || self.source.contains(bias));
        Matrices::linear(format!("{module}.weight"), bias)
    }

    /// Three `Linear`s, or two where there is no gate.
    fn apart(&self, width: usize, [gate, up, down]: [Matrices; 3]) -> Mlp {
        let inputs = Inputs::Apart { gate: self.is_gated().then_some(gate), up };
        Mlp { width, inputs, down, stacking: Stacking::Rows, absence: None }
    }

    fn routed(&self, sample: usize) -> Mlp {
        let has_sample = |leaf, end| self.has(&format!("experts.{sample}.{leaf}.{end}"));
        let mut mlp =
            match LINEARS.iter().find(|each| each.iter().any(|leaf| has_sample(leaf, "weight"))) {
                Some(leaves) => {
                    let place =
                        |leaf, end| Place::Each(self.path("experts."), format!(".{leaf}.{end}"));
                    let linear = |leaf| {
                        let bias = has_sample(leaf, "bias").then(|| place(leaf, "bias"));
                        Matrices {
                            weight: place(leaf, "weight"),
                            epilogue: Epilogue { bias, scale: None },
                        }
                    };
                    self.apart(self.model.width, leaves.each_ref().map(linear))
                }
                // A `VarMap` makes the stacks that it lacks, so they are asked for even if absent.
                None => self.mlx_stacks().unwrap_or_else(|| self.stacks(sample)),
            };
        if self.model.family.variant == Variant::Gemma4 {
            mlp.down.epilogue.scale = Some(Place::Stack(self.path(GEMMA_EXPERT_SCALE)));
        }
        mlp
    }

    fn mlx_stacks(&self) -> Option<Mlp> {
        let is_there =
            |(module, [_, up, _]): &&(&str, [&str; 3])| self.has(&format!("{module}.{up}.weight"));
        let (module, leaves) = MLX_STACKS.iter().find(is_there)?;
        let stack = |leaf| {
            let [weight, bias] =
                ["weight", "bias"].map(|end| self.path(&format!("{module}.{leaf}.{end}")));
            let has_bias =
                self.model.family.variant == Variant::GptOss || self.source.contains(&bias);
            let epilogue = Epilogue { bias: has_bias.then_some(Place::Stack(bias)), scale: None };
            Matrices { weight: Place::Stack(weight), epilogue }
        };
        Some(self.apart(self.model.width, leaves.map(stack)))
    }

    fn stacks(&self, sample: usize) -> Mlp {
        let family = self.model.family;
        let granite = GRANITE.map(|module| format!("{module}.weight"));
        // Beside Granite's router, a fresh `VarMap` gets Granite's names, and so can load its files.
        let has_granite_router = family.router[0] == "router.layer" && !self.has("router.weight");
        let is_granite = has_granite_router && !STACKS.iter().any(|stack| self.has(stack));
        let [input, down] = match is_granite || granite.iter().any(|stack| self.has(stack)) {
            true => [granite[0].as_str(), &granite[1]],
            false => [STACKS[usize::from(!self.is_gated())], STACKS[2]],
        };
        let stack = |leaf: &str| {
            let has_bias = family.variant == Variant::GptOss;
            let bias = has_bias.then(|| Place::Stack(self.path(&format!("{leaf}_bias"))));
            Matrices {
                weight: Place::Stack(self.path(leaf)),
                epilogue: Epilogue { bias, scale: None },
            }
        };
        let inputs = match self.is_gated() {
            true => Inputs::Fused { both: stack(input), halves: Default::default() },
            false => Inputs::Apart { gate: None, up: stack(input) },
        };
        let absence = (!self.has(input) && !self.has(down)).then(|| {
            let [linear, short] = LINEARS.map(|[_, up, _]| format!("experts.{sample}.{up}.weight"));
            format!("found no experts as {}, {linear} or {short}", self.path(input))
        });
        let (width, stacking) = (self.model.width, family.stacking);
        Mlp { width, inputs, down: stack(down), stacking, absence }
    }

    fn shared(&self, shared: Shared, width: usize) -> Mlp {
        let module = shared_module(shared, self.prefix);
        let linear = |leaf| self.linear(&format!("{module}{leaf}"), self.model.has_linear_bias);
        if shared.kind != SharedKind::Beside {
            return self.apart(width, LINEARS[0].map(linear));
        }
        let [both, down] = GRANITE.map(linear);
        let inputs = Inputs::Fused { both, halves: Default::default() };
        Mlp { width, inputs, down, stacking: Stacking::Rows, absence: None }
    }

    /// The tensors of the parts that the config turns off.
    fn unneeded(&self) -> Result<Vec<String>> {
        let Model { family, hidden, .. } = *self.model;
        let mut names = Vec::new();
        if !self.model.has_selection_bias {
            names.extend(family.selection_bias.iter().map(|leaf| self.path(leaf)));
        }
        let Some(shared) = family.shared.filter(|_| self.model.shared_width == 0) else {
            return Ok(names);
        };
        // transformers saves a shared expert of width 0 as empty matrices. Any others would be lost.
        for place in self.shared(shared, 0).weights() {
            let name = place.name(0);
            if self.source.contains(&name) {
                let empty = self.source.open(&name, &[&[0, hidden], &[hidden, 0]], Role::Copied);
                within(format_args!("found {name}, but {}", no_shared_expert(shared)), empty)?;
                names.push(name);
            }
        }
        if shared.kind == SharedKind::Gated {
            names.push(self.path(&format!("{SHARED_GATE}.weight")));
        }
        Ok(names)
    }
}

fn no_shared_expert(shared: Shared) -> String {
    use SharedWidth::{Key, KeyOr, Multiple, Routed};
    match shared.width {
        Key(key) | KeyOr(key, _) | Multiple(key, _) => {
            format!("{key} is 0 or absent in the config")
        }
        Routed => "the config has no shared expert".to_owned(),
    }
}

/// Each name that has a meaning in some family, for a source that cannot list its tensors.
pub(in crate::load) fn names_of_any_family(prefix: &str, count: usize) -> Vec<String> {
    let mut modules: Vec<_> = Family::all().flat_map(|family| family.router).copied().collect();
    modules.extend(GRANITE.into_iter().chain(LATENT).chain([SHARED_GATE]));
    let mut modules: Vec<_> = modules.iter().map(|module| format!("{prefix}{module}")).collect();
    // One more than there should be.
    let experts = (0..=count).map(|expert| format!("{prefix}experts.{expert}."));
    let shared = || shared_modules(prefix, false).chain(shared_modules(prefix, true));
    for expert in experts.chain(shared()) {
        modules.extend(LINEARS.as_flattened().iter().map(|leaf| format!("{expert}{leaf}")));
    }
    modules.extend(shared().flat_map(|expert| GRANITE.map(|leaf| format!("{expert}{leaf}"))));
    for (module, leaves) in MLX_STACKS {
        modules.extend(leaves.map(|leaf| format!("{prefix}{module}.{leaf}")));
    }
    modules.sort_unstable();
    modules.dedup();

    let mut leaves: Vec<_> =
        Family::all().flat_map(|family| family.selection_bias).copied().collect();
    // The last is DeepSeek-V4's table from tokens to experts.
    leaves.extend([GEMMA_NORMS[0], GEMMA_EXPERT_SCALE, "gate.tid2eid"]);
    let mut names: Vec<_> = leaves.iter().map(|leaf| format!("{prefix}{leaf}")).collect();
    for stack in STACKS.map(|stack| format!("{prefix}{stack}")) {
        names.extend(packing::spellings(&stack).chain([format!("{stack}_bias")]));
    }
    for module in modules {
        let leaves = packing::CODES.into_iter().chain(["bias", "scale"]);
        names.extend(leaves.map(|leaf| format!("{module}.{leaf}")));
    }
    names
}

/// Splits `model.layers.3.mlp.gate.weight` into 3 and `mlp.gate.weight`.
/// A multi-token prediction model that is stored apart numbers its layers from 0 again, so its
/// tensors are in no layer.
fn split_at_layer(name: &str) -> Option<(usize, &str)> {
    let start = name.find("layers.")? + "layers.".len();
    let (stack, (index, rest)) = (&name[..start], name[start..].split_once('.')?);
    let is_main = !stack.split('.').any(|module| module == "mtp");
    Some((index.parse().ok().filter(|_| is_main)?, rest))
}

/// For each layer that has tensors, the prefixes of the blocks in which it has routed experts.
pub(in crate::load) fn find_blocks(files: &TensorFiles) -> BTreeMap<usize, Vec<String>> {
    let mut layers = BTreeMap::<_, Vec<String>>::new();
    // Granite's shared expert names its matrices like the routed ones.
    let beside: Vec<_> = shared_modules("", true).collect();
    for name in files.names() {
        let Some((index, rest)) = split_at_layer(name) else { continue };
        let prefixes = layers.entry(index).or_default();
        // The block is the decoder layer itself, or a module of it.
        let leaves = [Some(rest), rest.split_once('.').map(|(_, leaf)| leaf)];
        let is_shared = beside.iter().any(|module| rest.starts_with(module));
        let is_routed = |leaf: &&str| {
            leaf.starts_with("experts.")
                || leaf.starts_with("switch_mlp.")
                || (!is_shared && GRANITE.iter().any(|stack| leaf.starts_with(stack)))
        };
        let Some(leaf) = leaves.into_iter().flatten().find(is_routed) else { continue };
        let prefix = &name[..name.len() - leaf.len()];
        if !prefixes.iter().any(|known| known == prefix) {
            prefixes.push(prefix.to_owned());
        }
    }
    layers
}
