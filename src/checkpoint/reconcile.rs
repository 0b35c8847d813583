//! The tensors that a model's spec lists, checked against those that the files hold.

use std::collections::HashSet;

use super::draft::{Eagle3Config, Eagle3Spec, MtpSpec, TOKEN_OFFSETS};
use super::quant::{Scheme, Stored};
use super::spec::{LayerSpec, MixerSpec, MlpSpec, ModelSpec, Module, NormSpec, Role, SparseSpec};
use super::{Config, Error, FloatType, Result, Weights, spare};

/// Checks that the weights are those of the config's model, no fewer and no more, and drops the redundant ones. Gives
/// the type of the embedding.
pub(super) fn reconcile(config: &mut Config, weights: &mut Weights) -> Result<FloatType> {
    spare::remove(config, weights);
    settle_nesting(config, weights);
    settle_moe_names(config, weights);
    if config.tie_word_embeddings {
        settle_tie(config, weights);
    }

    let spec = config.spec();
    let mtp = config.mtp();
    require_exactly(config.quantization.as_ref(), weights, |check| {
        check.model(&spec)?;
        mtp.iter().try_for_each(|mtp| check.mtp(mtp))
    })?;
    weights.get(&spec.embedding.weight_name())?.float_type()
}

/// The same for an EAGLE3 head, whose map of tokens has been checked.
pub(super) fn reconcile_eagle3(config: &Eagle3Config, weights: &mut Weights) -> Result<()> {
    let Eagle3Spec { rotation, tap_norms, input_norm, fc, hidden_norm, model } = &config.spec();
    let embedding = config.contents.has_embedding.then_some(&model.embedding);
    let head = config.contents.has_lm_head.then_some(&model.head);
    require_exactly(None, weights, |check| {
        check.used.insert(TOKEN_OFFSETS);
        [fc].into_iter().chain(rotation).chain(embedding).chain(head).try_for_each(|module| check.floats(module))?;
        [hidden_norm, &model.norm]
            .into_iter()
            .chain(tap_norms)
            .chain(input_norm)
            .try_for_each(|norm| check.norm(norm))?;
        check.layer(&model.layers[0])
    })
}

/// Refuses any tensor that `list` does not account for.
fn require_exactly(
    scheme: Option<&Scheme>,
    weights: &mut Weights,
    list: impl FnOnce(&mut Check) -> Result<()>,
) -> Result<()> {
    let mut check = Check { scheme, weights, used: HashSet::new(), redundant: Vec::new() };
    list(&mut check)?;
    let mut unused = weights.names().filter(|name| !check.used.contains(name));
    if let Some(name) = unused.next() {
        return Err(Error::UnusedTensor {
            name: name.escape_debug().to_string(),
            path: weights.get(name)?.file().into(),
            count: 1 + unused.count(),
        });
    }
    drop(unused);
    check.redundant.into_iter().for_each(|name| weights.remove(&name));
    Ok(())
}

/// transformers saves a hybrid's text model under the names that it was loaded from, whichever config it then writes.
fn settle_nesting(config: &mut Config, weights: &Weights) {
    let other = Config { is_nested: !config.is_nested, ..config.clone() };
    if config.architecture.is_hybrid() && weights.contains(&other.spec().norm.weight_name()) {
        *config = other;
    }
}

/// Takes those of the family's names under which the files have a router, else the released ones.
fn settle_moe_names(config: &mut Config, weights: &Weights) {
    let has_router = |&moe_names: &_| {
        let mut layers = Config { moe_names, ..config.clone() }.spec().layers.into_iter();
        layers
            .any(|layer| matches!(layer.mlp, MlpSpec::Sparse(sparse) if weights.contains(&sparse.router.weight_name())))
    };
    if let Some(names) = config.architecture.moe_names().iter().copied().find(has_router) {
        config.moe_names = names;
    }
}

/// Follows transformers: either name can hold a tied matrix, and a head that differs from the embedding is used.
fn settle_tie(config: &mut Config, weights: &mut Weights) {
    let (head_name, embedding_name) = (config.untied_head().weight_name(), config.spec().embedding.weight_name());
    let Ok(head) = weights.get(&head_name) else { return };
    let Ok(embedding) = weights.get(&embedding_name) else { return weights.rename(&head_name, &embedding_name) };
    if head.equals(embedding) {
        weights.remove(&head_name);
    } else {
        tracing::warn!(
            "config.json sets `tie_word_embeddings`, but {head_name} differs from the embedding, and is used"
        );
        config.tie_word_embeddings = false;
    }
}

struct Check<'a> {
    scheme: Option<&'a Scheme>,
    weights: &'a Weights,
    used: HashSet<&'a str>,
    /// Biases that must not be added, or need not be, and copies of norms.
    redundant: Vec<String>,
}

impl Check<'_> {
    fn model(&mut self, spec: &ModelSpec) -> Result<()> {
        self.floats(&spec.embedding)?;
        spec.layers.iter().try_for_each(|layer| self.layer(layer))?;
        self.norm(&spec.norm)?;
        if spec.is_tied { Ok(()) } else { self.linear(&spec.head) }
    }

    fn layer(&mut self, layer: &LayerSpec) -> Result<()> {
        layer.norms.iter().try_for_each(|norm| self.norm(norm))?;
        layer.mixer.modules().into_iter().try_for_each(|module| self.linear(module))?;
        layer.mixer.norms().into_iter().try_for_each(|norm| self.norm(norm))?;
        if let MixerSpec::DeltaNet(spec) = &layer.mixer {
            self.tensor(&spec.conv, &spec.conv_shape())?;
            [&spec.log_rate, &spec.step_bias]
                .iter()
                .try_for_each(|name| self.tensor(name, &[spec.config.value_heads]))?;
        }
        match &layer.mlp {
            MlpSpec::Dense(dense) => dense.modules().try_for_each(|module| self.linear(module))?,
            MlpSpec::Sparse(sparse) => self.sparse(sparse)?,
        }
        Ok(())
    }

    fn mtp(&mut self, spec: &MtpSpec) -> Result<()> {
        spec.input_norms.iter().chain([&spec.norm]).try_for_each(|norm| self.norm(norm))?;
        self.linear(&spec.projection)?;
        self.layer(&spec.layer)
    }

    fn sparse(&mut self, spec: &SparseSpec) -> Result<()> {
        match &spec.choice_bias {
            Some(bias) => {
                self.floats(&spec.router)?;
                self.tensor(bias, &[spec.config.num_experts])?;
            }
            None => self.linear(&spec.router)?,
        }
        spec.shared
            .iter()
            .flat_map(|shared| shared.modules())
            .chain(&spec.shared_gate)
            .try_for_each(|module| self.linear(module))?;
        let stacks = [&spec.gate_up, &spec.down];
        if stacks.iter().any(|stack| self.weights.contains(&stack.stacked)) {
            return stacks.iter().try_for_each(|stack| self.tensor(&stack.stacked, &stack.stacked_shape()));
        }
        spec.expert_modules().try_for_each(|module| self.linear(&module))
    }

    fn floats(&mut self, module: &Module) -> Result<()> {
        self.tensor(&module.weight_name(), &module.shape)
    }

    fn linear(&mut self, module: &Module) -> Result<()> {
        let find = |scheme| Stored::find(scheme, self.weights, &module.path, module.shape);
        let stored = self.scheme.map(find).transpose()?.flatten();
        match &stored {
            Some(stored) => self.used.extend(&stored.tensors),
            None => self.floats(module)?,
        }
        let (bias, width) = (module.bias_name(), module.shape[0]);
        if stored.is_some_and(|stored| stored.holds_bias()) {
            return if self.weights.contains(&bias) { self.discard(bias, width) } else { Ok(()) };
        }
        if module.bias {
            return self.tensor(&bias, &[width]);
        }
        // These two are run without biases.
        let can_add = !matches!(module.role, Role::Expert | Role::LatentUp);
        self.added_bias(bias, width, can_add)
    }

    fn norm(&mut self, norm: &NormSpec) -> Result<()> {
        self.tensor(&norm.weight_name(), &[norm.width])?;
        self.added_bias(norm.bias_name(), norm.width, true)?;
        ["weight", "bias"].into_iter().try_for_each(|part| self.smoothed_copy(&norm.stored, part, norm.width))
    }

    /// msModelSlim's exports for MindIE hold a smoothed norm twice, the second time under `module`. In some that are
    /// older, the first is the norm before smoothing, and which one a projection needs is not recorded.
    fn smoothed_copy(&mut self, norm: &str, part: &str, width: usize) -> Result<()> {
        let name = format!("{norm}.module.{part}");
        let is_smoothed = self.scheme.is_some_and(Scheme::adds_biases);
        let Some(copy) = self.weights.find(&name).filter(|_| is_smoothed) else { return Ok(()) };
        let is_redundant = match self.weights.find(&format!("{norm}.{part}")) {
            Some(own) => (own.dtype(), own.bytes()) == (copy.dtype(), copy.bytes()),
            None => copy.is_all_zero(),
        };
        if !is_redundant {
            let what = format!("{name}, which differs from {norm}.{part},");
            return Err(Error::unsupported(copy.file(), what, "export the model again with a current msModelSlim"));
        }
        self.discard(name, width)
    }

    /// Accounts for a bias that a quantiser may have put where the config has none.
    fn added_bias(&mut self, name: String, width: usize, can_add: bool) -> Result<()> {
        match self.weights.find(&name) {
            Some(bias) if self.scheme.is_some() && bias.is_all_zero() => self.discard(name, width),
            Some(_) if self.scheme.is_some_and(Scheme::adds_biases) && can_add => self.tensor(&name, &[width]),
            _ => Ok(()),
        }
    }

    fn discard(&mut self, name: String, width: usize) -> Result<()> {
        self.tensor(&name, &[width])?;
        self.redundant.push(name);
        Ok(())
    }

    fn tensor(&mut self, name: &str, shape: &[usize]) -> Result<()> {
        let tensor = self.weights.get_shaped(name, shape)?;
        tensor.float_type()?;
        self.used.insert(tensor.name());
        Ok(())
    }
}
