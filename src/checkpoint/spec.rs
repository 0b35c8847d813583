//! A model as data: each of its modules with its name, shape and role.
//!
//! [`Config::spec`](super::Config::spec) makes it. The check of the files, the layers, the loader, the quantiser and the
//! validator all read it, so no other code spells a tensor's name. A block's `path` is its name among the taps, which is
//! the same in every family. A [`Module`]'s is its name in the files.

use super::config::{LatentConfig, LinearConfig, MoeConfig};
pub(crate) use super::module::{Module, Role, Stacked};

/// `head(norm(layers(embedding(tokens))))`
#[derive(Clone, Debug)]
pub(crate) struct ModelSpec {
    pub embedding: Module,
    /// The embedding's name among the taps.
    pub embedding_path: String,
    pub layers: Vec<LayerSpec>,
    pub norm: NormSpec,
    /// The embedding again, if the two are tied.
    pub head: Module,
    pub is_tied: bool,
}

/// `h += mixer(norms[0](h)); h += mlp(norms[1](h))`
#[derive(Clone, Debug)]
pub(crate) struct LayerSpec {
    pub path: String,
    /// What the names of its tensors start with.
    pub stored: String,
    pub norms: [NormSpec; 2],
    pub mixer: MixerSpec,
    pub mlp: MlpSpec,
}

/// An RMS norm.
#[derive(Clone, Debug)]
pub(crate) struct NormSpec {
    pub path: String,
    /// Its name in the files.
    pub stored: String,
    pub width: usize,
    pub epsilon: f64,
    /// Whether it multiplies by one more than its weight.
    pub is_zero_centred: bool,
}

/// The part of a layer in which tokens see each other.
#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant, reason = "a model has few layers")]
pub(crate) enum MixerSpec {
    Grouped(AttentionSpec),
    Latent(LatentSpec),
    DeltaNet(DeltaNetSpec),
}

/// Grouped-query attention.
#[derive(Clone, Debug)]
pub(crate) struct AttentionSpec {
    pub path: String,
    pub qkv: [Module; 3],
    /// Whether each head's rows of the query projection are followed by as many for a gate on its output.
    pub is_gated: bool,
    /// The norms of each query and each key head.
    pub qk_norms: Option<[NormSpec; 2]>,
    pub output: Module,
    pub head_dim: usize,
    /// What scores are multiplied by.
    pub scale: f64,
}

/// Multi-head latent attention.
#[derive(Clone, Debug)]
pub(crate) struct LatentSpec {
    pub path: String,
    pub config: LatentConfig,
    /// Absent if queries are projected directly.
    pub query_down: Option<(Module, NormSpec)>,
    pub query: Module,
    pub kv_down: Module,
    pub kv_norm: NormSpec,
    pub kv_up: Module,
    pub output: Module,
    /// What scores are multiplied by.
    pub scale: f64,
}

/// Gated DeltaNet.
#[derive(Clone, Debug)]
pub(crate) struct DeltaNetSpec {
    pub path: String,
    pub config: LinearConfig,
    pub inputs: DeltaNetInputs,
    /// The tensor `[channels, 1, conv_width]`, for all queries, all keys and then all values.
    pub conv: String,
    /// The tensors `[value_heads]` of the decay: the logarithm of its rate, and the bias of its time step.
    pub log_rate: String,
    pub step_bias: String,
    /// Of each value head.
    pub norm: NormSpec,
    pub output: Module,
}

/// The projections to queries, keys, values, the output's gate `z`, the update's strength `b` and the decay's step `a`.
#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant, reason = "a model has few layers")]
pub(crate) enum DeltaNetInputs {
    /// `[q | k | v, z, b, a]`
    Separate([Module; 4]),
    /// `[q, k, v and z of each key head in turn; its b and a likewise]`
    Interleaved([Module; 2]),
}

/// The part of a layer that works on each token alone.
#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant, reason = "a model has few layers")]
pub(crate) enum MlpSpec {
    Dense(DenseSpec),
    Sparse(SparseSpec),
}

/// A gated MLP.
#[derive(Clone, Debug)]
pub(crate) struct DenseSpec {
    pub path: String,
    pub gate_up: [Module; 2],
    pub down: Module,
}

/// A router and its experts.
#[derive(Clone, Debug)]
pub(crate) struct SparseSpec {
    pub path: String,
    pub config: MoeConfig,
    pub router: Module,
    /// The tensor that is added to the scores for the choice alone. Such a router is never quantised.
    pub choice_bias: Option<String>,
    pub gate_up: ExpertsSpec,
    pub down: ExpertsSpec,
    pub shared: Option<DenseSpec>,
    /// Gives one number for each token, whose sigmoid multiplies the shared experts' output.
    pub shared_gate: Option<Module>,
}

/// The matrices of every routed expert that read one input. Their modules are made on demand, as they are very many.
#[derive(Clone, Debug)]
pub(crate) struct ExpertsSpec {
    /// Stored singly, a module is `{path}.{expert}.{projection}`.
    pub path: String,
    pub projections: &'static [&'static str],
    /// The tensor that holds them all otherwise.
    pub stacked: String,
    pub count: usize,
    /// Of one module.
    pub shape: [usize; 2],
    pub input_norm: Option<String>,
}

impl ModelSpec {
    /// Every matrix, once.
    pub fn modules(&self) -> impl Iterator<Item = Module> {
        let head = (!self.is_tied).then(|| self.head.clone());
        [self.embedding.clone()].into_iter().chain(self.layers.iter().flat_map(LayerSpec::modules)).chain(head)
    }

    pub fn mixer(&self, path: &str) -> Option<&MixerSpec> {
        self.layers.iter().map(|layer| &layer.mixer).find(|mixer| mixer.path() == path)
    }

    pub fn mlp(&self, path: &str) -> Option<&MlpSpec> {
        self.layers.iter().map(|layer| &layer.mlp).find(|mlp| mlp.path() == path)
    }

    /// The norm of this name, among the taps or in the files.
    pub fn find_norm(&self, path: &str) -> Option<&NormSpec> {
        let in_layers = self.layers.iter().flat_map(|layer| layer.norms.iter().chain(layer.mixer.norms()));
        in_layers.chain([&self.norm]).find(|norm| norm.path == path || norm.stored == path)
    }

    /// The module that a caller means by `path` and `shape`. One that the model lacks counts as a plain projection.
    pub fn module(&self, path: &str, shape: [usize; 2]) -> Module {
        let is_inside = |layer: &&LayerSpec| path.strip_prefix(&layer.stored).is_some_and(|rest| rest.starts_with('.'));
        let in_layer = self.layers.iter().filter(is_inside).flat_map(LayerSpec::modules);
        let mut candidates = in_layer.chain([&self.embedding, &self.head].map(Module::clone));
        let found = candidates.find(|module| module.path == path && module.shape == shape);
        found.unwrap_or_else(|| Module::new(path, shape, Role::Projection))
    }
}

impl LayerSpec {
    pub fn modules(&self) -> Vec<Module> {
        let mut modules: Vec<_> = self.mixer.modules().into_iter().cloned().collect();
        match &self.mlp {
            MlpSpec::Dense(dense) => modules.extend(dense.modules().cloned()),
            MlpSpec::Sparse(sparse) => {
                modules.push(sparse.router.clone());
                modules.extend(sparse.shared.iter().flat_map(DenseSpec::modules).cloned());
                modules.extend(sparse.shared_gate.clone());
                modules.extend(sparse.expert_modules());
            }
        }
        modules
    }
}

impl NormSpec {
    pub fn weight_name(&self) -> String {
        format!("{}.weight", self.stored)
    }

    /// No config asks for a bias, but a quantiser's smoothing may add one.
    pub fn bias_name(&self) -> String {
        format!("{}.bias", self.stored)
    }
}

impl MixerSpec {
    pub fn path(&self) -> &str {
        match self {
            Self::Grouped(AttentionSpec { path, .. })
            | Self::Latent(LatentSpec { path, .. })
            | Self::DeltaNet(DeltaNetSpec { path, .. }) => path,
        }
    }

    pub fn modules(&self) -> Vec<&Module> {
        match self {
            Self::Grouped(spec) => spec.qkv.iter().chain([&spec.output]).collect(),
            Self::Latent(spec) => {
                let down = spec.query_down.iter().map(|(module, _)| module);
                down.chain([&spec.query, &spec.kv_down, &spec.kv_up, &spec.output]).collect()
            }
            Self::DeltaNet(spec) => match &spec.inputs {
                DeltaNetInputs::Separate(inputs) => inputs.iter().chain([&spec.output]).collect(),
                DeltaNetInputs::Interleaved(inputs) => inputs.iter().chain([&spec.output]).collect(),
            },
        }
    }

    pub fn norms(&self) -> Vec<&NormSpec> {
        match self {
            Self::Grouped(spec) => spec.qk_norms.iter().flatten().collect(),
            Self::Latent(spec) => spec.query_down.iter().map(|(_, norm)| norm).chain([&spec.kv_norm]).collect(),
            Self::DeltaNet(spec) => vec![&spec.norm],
        }
    }
}

impl DeltaNetSpec {
    pub fn conv_shape(&self) -> [usize; 3] {
        [self.config.channels().iter().sum(), 1, self.config.conv_width]
    }
}

impl MlpSpec {
    pub fn path(&self) -> &str {
        match self {
            Self::Dense(DenseSpec { path, .. }) | Self::Sparse(SparseSpec { path, .. }) => path,
        }
    }
}

impl DenseSpec {
    pub fn modules(&self) -> impl Iterator<Item = &Module> {
        self.gate_up.iter().chain([&self.down])
    }
}

impl SparseSpec {
    /// The routed experts' modules, expert by expert.
    pub fn expert_modules(&self) -> impl Iterator<Item = Module> {
        (0..self.config.num_experts).flat_map(|expert| self.gate_up.modules(expert).chain(self.down.modules(expert)))
    }
}

impl ExpertsSpec {
    /// One expert's modules, in the order in which their rows are joined.
    pub fn modules(&self, expert: usize) -> impl Iterator<Item = Module> {
        self.projections.iter().enumerate().map(move |(position, projection)| Module {
            input_norm: self.input_norm.clone(),
            stacked: Some(Stacked {
                tensor: self.stacked.clone(),
                shape: self.stacked_shape(),
                index: expert * self.projections.len() + position,
            }),
            ..Module::new(format!("{}.{expert}.{projection}", self.path), self.shape, Role::Expert)
        })
    }

    pub fn stacked_shape(&self) -> [usize; 3] {
        [self.count, self.projections.len() * self.shape[0], self.shape[1]]
    }
}
