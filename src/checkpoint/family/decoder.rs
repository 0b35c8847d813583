//! The modules that a config implies, under the names that transformers gives them.

use crate::checkpoint::spec::{
    AttentionSpec, DenseSpec, ExpertsSpec, LatentSpec, LayerSpec, MixerSpec, MlpSpec, ModelSpec, Module, NormSpec,
    Role, SparseSpec,
};
use crate::checkpoint::{Config, LatentConfig, MoeConfig, Router};

/// What the norms of latent attention's two latents add to the mean square, whatever `rms_norm_eps` is.
const LATENT_EPSILON: f64 = 1e-6;

/// The name of a layer, whether or not the model runs it.
pub(in crate::checkpoint) fn layer_path(index: usize) -> String {
    format!("model.layers.{index}")
}

impl Config {
    /// The model's modules. It takes time in proportion to the layers, so keep the result.
    pub(crate) fn spec(&self) -> ModelSpec {
        let embedding = Module::new("model.embed_tokens", [self.vocab_size, self.hidden_size], Role::Embedding);
        ModelSpec {
            layers: (0..self.num_layers).map(|index| self.layer(index)).collect(),
            norm: self.norm("model.norm".into(), self.hidden_size),
            head: if self.tie_word_embeddings { embedding.clone() } else { self.untied_head() },
            is_tied: self.tie_word_embeddings,
            embedding,
        }
    }

    /// The head as a module of its own, which the files and configs of a tied model may name too.
    pub(crate) fn untied_head(&self) -> Module {
        Module::new("lm_head", [self.vocab_size, self.hidden_size], Role::Head)
    }

    fn layer(&self, index: usize) -> LayerSpec {
        let path = layer_path(index);
        let norms = ["input_layernorm", "post_attention_layernorm"]
            .map(|name| self.norm(format!("{path}.{name}"), self.hidden_size));
        let (mixer, mlp) = (format!("{path}.self_attn"), format!("{path}.mlp"));
        let mixer = match self.latent {
            Some(latent) => MixerSpec::Latent(self.latent_attention(mixer, latent, &norms[0])),
            None => MixerSpec::Grouped(self.attention(mixer, &norms[0])),
        };
        let mlp = match self.moe.as_ref().filter(|_| self.is_sparse(index)) {
            Some(moe) => MlpSpec::Sparse(self.sparse(mlp, &path, moe, &norms[1])),
            None => MlpSpec::Dense(self.dense(mlp, self.intermediate_size, self.mlp_bias, &norms[1])),
        };
        LayerSpec { path, norms, mixer, mlp }
    }

    fn norm(&self, path: String, width: usize) -> NormSpec {
        NormSpec { path, width, epsilon: self.rms_norm_eps }
    }

    fn attention(&self, path: String, input: &NormSpec) -> AttentionSpec {
        let &Self { hidden_size, num_heads, num_kv_heads, head_dim, attention_bias: bias, .. } = self;
        let qkv = [("q_proj", num_heads), ("k_proj", num_kv_heads), ("v_proj", num_kv_heads)];
        let head_norm = |name| self.norm(format!("{path}.{name}"), head_dim);
        AttentionSpec {
            qkv: qkv.map(|(name, heads)| Module { bias, ..after_norm(&path, name, heads * head_dim, input) }),
            qk_norms: self.qk_norm.then(|| ["q_norm", "k_norm"].map(head_norm)),
            output: Module { bias, ..projection(&path, "o_proj", [hidden_size, num_heads * head_dim]) },
            head_dim,
            scale: self.multipliers.attention.unwrap_or((head_dim as f64).powf(-0.5)),
            path,
        }
    }

    fn latent_attention(&self, path: String, config: LatentConfig, input: &NormSpec) -> LatentSpec {
        let LatentConfig { query_rank, kv_rank, plain_dim, rotary_dim, value_dim, .. } = config;
        let &Self { hidden_size, num_heads, attention_bias: bias, .. } = self;
        let norm = |name, width| NormSpec { path: format!("{path}.{name}"), width, epsilon: LATENT_EPSILON };
        let down = |name, outputs| Module { bias, ..after_norm(&path, name, outputs, input) };
        let query_down = query_rank.map(|rank| (down("q_a_proj", rank), norm("q_a_layernorm", rank)));
        let (query_name, query_input) = query_down.as_ref().map_or(("q_proj", input), |(_, norm)| ("q_b_proj", norm));
        let kv_norm = norm("kv_a_layernorm", kv_rank);
        let kv_up = after_norm(&path, "kv_b_proj", num_heads * (plain_dim + value_dim), &kv_norm);
        LatentSpec {
            config,
            query: after_norm(&path, query_name, num_heads * (plain_dim + rotary_dim), query_input),
            query_down,
            kv_down: down("kv_a_proj_with_mqa", kv_rank + rotary_dim),
            kv_norm,
            kv_up: Module { role: Role::LatentUp, ..kv_up },
            output: Module { bias, ..projection(&path, "o_proj", [hidden_size, num_heads * value_dim]) },
            scale: ((plain_dim + rotary_dim) as f64).powf(-0.5) * self.rope.latent_score_factor(),
            path,
        }
    }

    fn dense(&self, path: String, width: usize, bias: bool, input: &NormSpec) -> DenseSpec {
        DenseSpec {
            gate_up: ["gate_proj", "up_proj"].map(|name| Module { bias, ..after_norm(&path, name, width, input) }),
            down: Module { bias, ..projection(&path, "down_proj", [self.hidden_size, width]) },
            path,
        }
    }

    fn sparse(&self, path: String, layer: &str, moe: &MoeConfig, input: &NormSpec) -> SparseSpec {
        let (names, hidden, width) = (self.moe_names, self.hidden_size, moe.expert_width);
        let block = format!("{layer}.{}", names.block);
        let router = Module { role: Role::Router, ..after_norm(&block, names.router, moe.num_experts, input) };
        let experts = |projections, stacked, shape, input_norm| ExpertsSpec {
            path: format!("{block}.experts"),
            projections,
            stacked: format!("{block}.{stacked}"),
            count: moe.num_experts,
            shape,
            input_norm,
        };
        let shared = || self.dense(format!("{block}.shared_experts"), moe.shared_width, false, input);
        let has_choice_bias = matches!(moe.router, Router::GroupedSigmoid { .. });
        SparseSpec {
            path,
            config: moe.clone(),
            choice_bias: has_choice_bias.then(|| format!("{}.e_score_correction_bias", router.path)),
            router,
            gate_up: experts(&["gate_proj", "up_proj"], names.gate_up, [width, hidden], Some(input.weight_name())),
            down: experts(&["down_proj"], names.down, [hidden, width], None),
            shared: (moe.shared_width > 0).then(shared),
        }
    }
}

fn projection(block: &str, name: &str, shape: [usize; 2]) -> Module {
    Module::new(format!("{block}.{name}"), shape, Role::Projection)
}

/// A projection of what `norm` gives.
fn after_norm(block: &str, name: &str, outputs: usize, norm: &NormSpec) -> Module {
    Module { input_norm: Some(norm.weight_name()), ..projection(block, name, [outputs, norm.width]) }
}
