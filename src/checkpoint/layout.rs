//! The tensors that a config implies, checked against those that the files hold.

use std::collections::HashSet;

use super::quant::{Scheme, Stored};
use super::{Config, Error, LatentConfig, MoeConfig, Result, Router, Weights};

const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

/// Checks that the weights are those of the config's model, no fewer and no more, and drops the redundant ones.
pub(super) fn reconcile(config: &mut Config, weights: &mut Weights) -> Result<()> {
    let prediction_layers = config.num_layers..config.num_layers + config.prediction_layers;
    let is_needless = |name: &&str| {
        let layer = name.strip_prefix("model.layers.").and_then(|rest| rest.split_once('.')?.0.parse().ok());
        // Old versions of transformers saved the RoPE frequencies, which follow from the config.
        name.ends_with(".rotary_emb.inv_freq") || layer.is_some_and(|layer| prediction_layers.contains(&layer))
    };
    let needless: Vec<_> = weights.names().filter(is_needless).map(String::from).collect();
    needless.iter().for_each(|name| weights.remove(name));
    if config.tie_word_embeddings {
        settle_tie(config, weights);
    }

    let mut check = Check { config, weights, used: HashSet::new(), redundant: Vec::new() };
    check.model()?;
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

/// Follows transformers: either name can hold a tied matrix, and a head that differs from the embedding is used.
fn settle_tie(config: &mut Config, weights: &mut Weights) {
    let Ok(head) = weights.get(HEAD) else { return };
    let Ok(embedding) = weights.get(EMBEDDING) else { return weights.rename(HEAD, EMBEDDING) };
    if (head.dtype(), head.shape(), head.bytes()) == (embedding.dtype(), embedding.shape(), embedding.bytes()) {
        weights.remove(HEAD);
    } else {
        tracing::warn!("config.json sets `tie_word_embeddings`, but {HEAD} differs from the embedding, and is used");
        config.tie_word_embeddings = false;
    }
}

/// Experts and the up-projection of latents are run without biases.
fn can_add(bias: &str) -> bool {
    !bias.contains(".experts.") && !bias.contains(".kv_b_proj.")
}

struct Check<'a> {
    config: &'a Config,
    weights: &'a Weights,
    used: HashSet<&'a str>,
    /// Biases that must not be added, or need not be, and copies of norms.
    redundant: Vec<String>,
}

impl Check<'_> {
    fn model(&mut self) -> Result<()> {
        let config = self.config;
        let hidden = config.hidden_size;
        self.tensor(EMBEDDING, &[config.vocab_size, hidden])?;
        for index in 0..config.num_layers {
            let layer = format!("model.layers.{index}");
            self.norm(&format!("{layer}.input_layernorm"), hidden)?;
            match config.latent {
                Some(latent) => self.latent_attention(&format!("{layer}.self_attn"), latent)?,
                None => self.attention(&format!("{layer}.self_attn"))?,
            }
            self.norm(&format!("{layer}.post_attention_layernorm"), hidden)?;
            match &config.moe {
                Some(moe) if config.is_sparse(index) => self.experts(&format!("{layer}.mlp"), moe)?,
                _ => self.mlp(&format!("{layer}.mlp"), config.intermediate_size, config.mlp_bias)?,
            }
        }
        self.norm("model.norm", hidden)?;
        if !config.tie_word_embeddings {
            self.linear("lm_head", [config.vocab_size, hidden], false)?;
        }
        Ok(())
    }

    fn attention(&mut self, path: &str) -> Result<()> {
        let &Config { hidden_size, num_heads, num_kv_heads, head_dim, qk_norm, .. } = self.config;
        self.projection(path, "q_proj", [num_heads * head_dim, hidden_size])?;
        self.projection(path, "k_proj", [num_kv_heads * head_dim, hidden_size])?;
        self.projection(path, "v_proj", [num_kv_heads * head_dim, hidden_size])?;
        self.projection(path, "o_proj", [hidden_size, num_heads * head_dim])?;
        if qk_norm {
            self.norm(&format!("{path}.q_norm"), head_dim)?;
            self.norm(&format!("{path}.k_norm"), head_dim)?;
        }
        Ok(())
    }

    fn latent_attention(&mut self, path: &str, latent: LatentConfig) -> Result<()> {
        let LatentConfig { query_rank, kv_rank, plain_dim, rotary_dim, value_dim, .. } = latent;
        let (hidden, heads) = (self.config.hidden_size, self.config.num_heads);
        let query_width = heads * (plain_dim + rotary_dim);
        if let Some(rank) = query_rank {
            self.projection(path, "q_a_proj", [rank, hidden])?;
            self.norm(&format!("{path}.q_a_layernorm"), rank)?;
            self.projection(path, "q_b_proj", [query_width, rank])?;
        } else {
            self.projection(path, "q_proj", [query_width, hidden])?;
        }
        self.projection(path, "kv_a_proj_with_mqa", [kv_rank + rotary_dim, hidden])?;
        self.norm(&format!("{path}.kv_a_layernorm"), kv_rank)?;
        self.projection(path, "kv_b_proj", [heads * (plain_dim + value_dim), kv_rank])?;
        self.projection(path, "o_proj", [hidden, heads * value_dim])
    }

    fn projection(&mut self, attention: &str, name: &str, shape: [usize; 2]) -> Result<()> {
        self.linear(&format!("{attention}.{name}"), shape, self.config.has_attention_bias(name))
    }

    fn mlp(&mut self, path: &str, width: usize, bias: bool) -> Result<()> {
        let hidden = self.config.hidden_size;
        self.linear(&format!("{path}.gate_proj"), [width, hidden], bias)?;
        self.linear(&format!("{path}.up_proj"), [width, hidden], bias)?;
        self.linear(&format!("{path}.down_proj"), [hidden, width], bias)
    }

    fn experts(&mut self, path: &str, moe: &MoeConfig) -> Result<()> {
        let (hidden, experts, width) = (self.config.hidden_size, moe.num_experts, moe.expert_width);
        match moe.router {
            Router::Softmax => self.linear(&format!("{path}.gate"), [experts, hidden], false)?,
            Router::GroupedSigmoid { .. } => {
                self.tensor(&format!("{path}.gate.weight"), &[experts, hidden])?;
                self.tensor(&format!("{path}.gate.e_score_correction_bias"), &[experts])?;
            }
        }
        if moe.shared_width > 0 {
            self.mlp(&format!("{path}.shared_experts"), moe.shared_width, false)?;
        }
        let (gate_up, down) = (format!("{path}.experts.gate_up_proj"), format!("{path}.experts.down_proj"));
        if self.weights.contains(&gate_up) || self.weights.contains(&down) {
            self.tensor(&gate_up, &[experts, 2 * width, hidden])?;
            return self.tensor(&down, &[experts, hidden, width]);
        }
        (0..experts).try_for_each(|expert| self.mlp(&format!("{path}.experts.{expert}"), width, false))
    }

    fn linear(&mut self, path: &str, shape: [usize; 2], has_bias: bool) -> Result<()> {
        let scheme = self.config.quantization.as_ref();
        let stored = scheme.map(|scheme| Stored::find(scheme, self.weights, path, shape)).transpose()?.flatten();
        match &stored {
            Some(stored) => self.used.extend(&stored.tensors),
            None => self.tensor(&format!("{path}.weight"), &shape)?,
        }
        let bias = format!("{path}.bias");
        if stored.is_some_and(|stored| stored.holds_bias()) {
            return if self.weights.contains(&bias) { self.discard(bias, shape[0]) } else { Ok(()) };
        }
        if has_bias {
            return self.tensor(&bias, &[shape[0]]);
        }
        self.added_bias(bias, shape[0])
    }

    fn norm(&mut self, path: &str, width: usize) -> Result<()> {
        self.tensor(&format!("{path}.weight"), &[width])?;
        self.added_bias(format!("{path}.bias"), width)?;
        ["weight", "bias"].into_iter().try_for_each(|part| self.smoothed_copy(path, part, width))
    }

    /// msModelSlim's exports for MindIE hold a smoothed norm twice, the second time under `module`. In some that are
    /// older, the first is the norm before smoothing, and which one a projection needs is not recorded.
    fn smoothed_copy(&mut self, norm: &str, part: &str, width: usize) -> Result<()> {
        let name = format!("{norm}.module.{part}");
        let is_smoothed = self.config.quantization.as_ref().is_some_and(Scheme::adds_biases);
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
    fn added_bias(&mut self, name: String, width: usize) -> Result<()> {
        let scheme = self.config.quantization.as_ref();
        match self.weights.find(&name) {
            Some(bias) if scheme.is_some() && bias.is_all_zero() => self.discard(name, width),
            Some(_) if scheme.is_some_and(Scheme::adds_biases) && can_add(&name) => self.tensor(&name, &[width]),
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
