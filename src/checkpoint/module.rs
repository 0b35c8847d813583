//! One matrix of a model, and where the files keep it.

/// What a matrix does, which decides whether it is quantised and whether it can take a bias.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// The token embedding, also where it serves as the head.
    Embedding,
    /// A projection of attention or of a dense MLP.
    Projection,
    /// Latent attention's projection up to keys and values, which the device holds head by head, as floats.
    LatentUp,
    /// A router, or a gate with one output for each head or token. It is small, and its errors go far.
    Router,
    /// A projection of one routed expert.
    Expert,
    Head,
}

/// A linear module or an embedding.
#[derive(Clone, Debug)]
pub(crate) struct Module {
    /// What the names of its tensors start with, such as `model.layers.0.self_attn.q_proj`.
    pub path: String,
    /// `[outputs, inputs]`
    pub shape: [usize; 2],
    pub role: Role,
    /// Whether the config gives it a bias. A quantiser may have added or absorbed one.
    pub bias: bool,
    /// The weight of the norm whose output it reads, if it reads one.
    pub input_norm: Option<String>,
    /// Where an expert is in files that stack the experts.
    pub stacked: Option<Stacked>,
}

/// The place of one matrix in a tensor that holds several.
#[derive(Clone, Debug)]
pub(crate) struct Stacked {
    pub tensor: String,
    /// `[experts, the outputs of one expert's matrices together, inputs]`
    pub shape: [usize; 3],
    /// How many matrices come before it.
    pub index: usize,
}

impl Module {
    pub fn new(path: impl Into<String>, shape: [usize; 2], role: Role) -> Self {
        Self { path: path.into(), shape, role, bias: false, input_norm: None, stacked: None }
    }

    /// The name of its float matrix, where that is stored alone.
    pub fn weight_name(&self) -> String {
        format!("{}.weight", self.path)
    }

    pub fn bias_name(&self) -> String {
        format!("{}.bias", self.path)
    }
}
