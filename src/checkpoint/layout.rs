//! The tensors that a config implies, checked against those that the files hold.

use std::collections::HashSet;

use super::{Config, Error, MoeConfig, Result, Weights};

const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

/// Checks that the weights are those of the config's model, no fewer and no more, and drops the redundant ones.
pub(super) fn reconcile(config: &mut Config, weights: &mut Weights) -> Result<()> {
    // Old versions of transformers saved the RoPE frequencies, which follow from the config.
    let buffers: Vec<_> =
        weights.names().filter(|name| name.ends_with(".rotary_emb.inv_freq")).map(String::from).collect();
    buffers.iter().for_each(|name| weights.remove(name));
    if config.tie_word_embeddings {
        settle_tie(config, weights);
    }

    let mut check = Check { config, weights, used: HashSet::new() };
    check.model()?;
    let mut unused = weights.names().filter(|name| !check.used.contains(name));
    match unused.next() {
        None => Ok(()),
        Some(name) => Err(Error::UnusedTensor {
            name: name.escape_debug().to_string(),
            path: weights.get(name)?.file().into(),
            count: 1 + unused.count(),
        }),
    }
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

struct Check<'a> {
    config: &'a Config,
    weights: &'a Weights,
    used: HashSet<&'a str>,
}

impl Check<'_> {
    fn model(&mut self) -> Result<()> {
        let config = self.config;
        let hidden = config.hidden_size;
        self.tensor(EMBEDDING, &[config.vocab_size, hidden])?;
        for index in 0..config.num_layers {
            let layer = format!("model.layers.{index}");
            self.tensor(&format!("{layer}.input_layernorm.weight"), &[hidden])?;
            self.attention(&format!("{layer}.self_attn"))?;
            self.tensor(&format!("{layer}.post_attention_layernorm.weight"), &[hidden])?;
            match &config.moe {
                Some(moe) if config.is_sparse(index) => self.experts(&format!("{layer}.mlp"), moe)?,
                _ => self.mlp(&format!("{layer}.mlp"), config.intermediate_size, config.mlp_bias)?,
            }
        }
        self.tensor("model.norm.weight", &[hidden])?;
        if !config.tie_word_embeddings {
            self.tensor(HEAD, &[config.vocab_size, hidden])?;
        }
        Ok(())
    }

    fn attention(&mut self, path: &str) -> Result<()> {
        let &Config { hidden_size, num_heads, num_kv_heads, head_dim, attention_bias, qk_norm, .. } = self.config;
        self.linear(path, "q_proj", [num_heads * head_dim, hidden_size], attention_bias)?;
        self.linear(path, "k_proj", [num_kv_heads * head_dim, hidden_size], attention_bias)?;
        self.linear(path, "v_proj", [num_kv_heads * head_dim, hidden_size], attention_bias)?;
        self.linear(path, "o_proj", [hidden_size, num_heads * head_dim], attention_bias)?;
        if qk_norm {
            self.tensor(&format!("{path}.q_norm.weight"), &[head_dim])?;
            self.tensor(&format!("{path}.k_norm.weight"), &[head_dim])?;
        }
        Ok(())
    }

    fn mlp(&mut self, path: &str, width: usize, bias: bool) -> Result<()> {
        let hidden = self.config.hidden_size;
        self.linear(path, "gate_proj", [width, hidden], bias)?;
        self.linear(path, "up_proj", [width, hidden], bias)?;
        self.linear(path, "down_proj", [hidden, width], bias)
    }

    fn experts(&mut self, path: &str, moe: &MoeConfig) -> Result<()> {
        let (hidden, experts, width) = (self.config.hidden_size, moe.num_experts, moe.expert_width);
        self.tensor(&format!("{path}.gate.weight"), &[experts, hidden])?;
        let (gate_up, down) = (format!("{path}.experts.gate_up_proj"), format!("{path}.experts.down_proj"));
        if self.weights.contains(&gate_up) || self.weights.contains(&down) {
            self.tensor(&gate_up, &[experts, 2 * width, hidden])?;
            return self.tensor(&down, &[experts, hidden, width]);
        }
        (0..experts).try_for_each(|expert| self.mlp(&format!("{path}.experts.{expert}"), width, false))
    }

    fn linear(&mut self, path: &str, name: &str, [outputs, inputs]: [usize; 2], bias: bool) -> Result<()> {
        self.tensor(&format!("{path}.{name}.weight"), &[outputs, inputs])?;
        if bias {
            self.tensor(&format!("{path}.{name}.bias"), &[outputs])?;
        }
        Ok(())
    }

    fn tensor(&mut self, name: &str, shape: &[usize]) -> Result<()> {
        let tensor = self.weights.get_shaped(name, shape)?;
        tensor.float_type()?;
        self.used.insert(tensor.name());
        Ok(())
    }
}
