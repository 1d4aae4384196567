//! One layer's MoE block as plain data: its sizes, its routing and the name of each tensor.

use super::family::Stacking;
use crate::ops::router::Router;
use crate::spec::Activation;

pub(super) struct MoeBlock {
    /// E and H.
    pub count: usize,
    pub hidden: usize,
    /// The weight `[E, H]` and the bias that give the logits.
    pub gate: Matrices,
    /// Without its selection bias.
    pub router: Router,
    pub selection_bias: Option<String>,
    /// The table `[V, k]` that gives each token id its experts.
    pub token_table: Option<(String, [usize; 2])>,
    pub routed: Mlp,
    /// The gate has this many rows more than E, for experts that give back their input.
    pub identity_experts: usize,
    pub shared: Option<Mlp>,
    /// The weight `[1, H]` whose sigmoid weighs the shared expert.
    pub shared_gate: Option<Matrices>,
    /// The shared expert weighs a half. The router's scale has the other half.
    pub averages_shared: bool,
    pub latent: Option<LatentSpace>,
    /// The weights of the router's and the experts' RMS norms, and their epsilon.
    pub norms: Option<([String; 2], f64)>,
    /// Routing weights multiply the experts' input.
    pub weighs_input: bool,
    /// How the names within the block start.
    pub prefix: String,
    /// A tensor whose name starts with one of these is the block's, so it must be described above,
    /// or be `unneeded`.
    pub scope: Vec<String>,
    /// Tensors within the scope that the model's own block does not read either.
    pub unneeded: Vec<String>,
}

/// A narrower space in which the routed experts work.
pub(super) struct LatentSpace {
    pub width: usize,
    /// Into it and out of it.
    pub linears: [Matrices; 2],
    /// The weight of an RMS norm before the second, and its epsilon.
    pub norm: Option<(String, f64)>,
}

/// The routed experts, or the shared one.
pub(super) struct Mlp {
    /// F.
    pub width: usize,
    pub inputs: Inputs,
    pub down: Matrices,
    pub stacking: Stacking,
    pub activation: Activation,
    /// If the source has none of these tensors, what to say should it not make them either.
    pub absence: Option<String>,
}

pub(super) enum Inputs {
    Apart {
        gate: Option<Matrices>,
        up: Matrices,
    },
    /// Gate and up in one matrix. GGUF may give each half a scale and a bias of its own.
    Fused {
        both: Matrices,
        halves: [Epilogue; 2],
    },
}

/// A linear layer, or one projection of each expert of an [`Mlp`].
#[derive(Clone)]
pub(super) struct Matrices {
    pub weight: Place,
    pub epilogue: Epilogue,
}

/// What follows a product.
#[derive(Clone, Default)]
pub(super) struct Epilogue {
    pub scale: Option<Place>,
    pub bias: Option<Place>,
}

/// Where the experts' matrices, biases or scales lie.
#[derive(Clone)]
pub(super) enum Place {
    /// In one tensor, whose first dimension is E.
    Stack(String),
    /// In a tensor for each expert, named with its id between these two.
    Each(String, String),
    /// There is one expert, and this is its tensor.
    Single(String),
}

impl Place {
    /// The tensor that holds this expert's values.
    pub fn name(&self, expert: usize) -> String {
        match self {
            Self::Stack(name) | Self::Single(name) => name.clone(),
            Self::Each(before, after) => format!("{before}{expert}{after}"),
        }
    }

    /// All its tensors, among `count` routed experts.
    pub fn names(&self, count: usize) -> impl Iterator<Item = String> {
        let tensors = if matches!(self, Self::Each(..)) { count } else { 1 };
        (0..tensors).map(|expert| self.name(expert))
    }
}

impl Epilogue {
    fn places(&self) -> impl Iterator<Item = &Place> {
        self.scale.iter().chain(&self.bias)
    }
}

impl Matrices {
    pub fn linear(weight: String, bias: Option<String>) -> Self {
        let epilogue = Epilogue { bias: bias.map(Place::Single), scale: None };
        Self { weight: Place::Single(weight), epilogue }
    }

    fn places(&self) -> impl Iterator<Item = &Place> {
        [&self.weight].into_iter().chain(self.epilogue.places())
    }
}

impl Mlp {
    pub fn is_gated(&self) -> bool {
        !matches!(self.inputs, Inputs::Apart { gate: None, .. })
    }

    fn matrices(&self) -> impl Iterator<Item = &Matrices> {
        let (gate, up) = match &self.inputs {
            Inputs::Apart { gate, up } => (gate.as_ref(), up),
            Inputs::Fused { both, .. } => (None, both),
        };
        gate.into_iter().chain([up, &self.down])
    }

    pub fn weights(&self) -> impl Iterator<Item = &Place> {
        self.matrices().map(|matrices| &matrices.weight)
    }

    fn places(&self) -> impl Iterator<Item = &Place> {
        let halves =
            if let Inputs::Fused { halves, .. } = &self.inputs { &halves[..] } else { &[] };
        self.matrices().flat_map(Matrices::places).chain(halves.iter().flat_map(Epilogue::places))
    }
}

impl MoeBlock {
    /// The weights of its linear layers and experts.
    pub fn matrix_names(&self) -> impl Iterator<Item = String> {
        let latent = self.latent.iter().flat_map(|latent| &latent.linears);
        let linears =
            latent.chain([&self.gate]).chain(&self.shared_gate).map(|linear| &linear.weight);
        let mlps = [&self.routed].into_iter().chain(&self.shared).flat_map(Mlp::weights);
        mlps.chain(linears).flat_map(|place| place.names(self.count))
    }

    /// Every tensor that the whole block is read from, less what a packing adds to a matrix.
    pub fn names(&self) -> impl Iterator<Item = String> {
        let latent = self.latent.iter().flat_map(|latent| &latent.linears);
        let linears =
            latent.chain([&self.gate]).chain(&self.shared_gate).flat_map(Matrices::places);
        let mlps = [&self.routed].into_iter().chain(&self.shared).flat_map(Mlp::places);
        let norms = self.norms.iter().flat_map(|(weights, _)| weights);
        let norms =
            norms.chain(self.latent.iter().flat_map(|latent| &latent.norm).map(|norm| &norm.0));
        let table = self.token_table.iter().map(|table| &table.0);
        let small = norms.chain(&self.selection_bias).chain(table).cloned();
        small.chain(mlps.chain(linears).flat_map(|place| place.names(self.count)))
    }
}
