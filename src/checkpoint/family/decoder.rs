//! The modules that a config implies, under the names that transformers gives them.

use super::Hybrid;
use crate::checkpoint::spec::{
    AttentionSpec, DeltaNetInputs, DeltaNetSpec, DenseSpec, ExpertsSpec, LatentSpec, LayerSpec, MixerSpec, MlpSpec,
    ModelSpec, Module, NormSpec, Role, SparseSpec,
};
use crate::checkpoint::{Config, LatentConfig, LinearConfig, MoeConfig, Router};

/// What the norms of latent attention's two latents add to the mean square, whatever `rms_norm_eps` is.
const LATENT_EPSILON: f64 = 1e-6;

/// The name of a layer, whether or not the model runs it.
pub(in crate::checkpoint) fn layer_path(index: usize) -> String {
    format!("model.layers.{index}")
}

impl Config {
    /// The model's modules. It takes time in proportion to the layers, so keep the result.
    pub(crate) fn spec(&self) -> ModelSpec {
        let embedding_path = String::from("model.embed_tokens");
        let embedding = Module::new(self.stored(&embedding_path), [self.vocab_size, self.hidden_size], Role::Embedding);
        ModelSpec {
            layers: (0..self.num_layers)
                .map(|index| self.layer_at(layer_path(index), self.is_linear(index), self.is_sparse(index)))
                .collect(),
            norm: self.norm("model.norm".into(), self.hidden_size),
            head: if self.tie_word_embeddings { embedding.clone() } else { self.untied_head() },
            is_tied: self.tie_word_embeddings,
            embedding,
            embedding_path,
        }
    }

    /// The head as a module of its own, which the files and configs of a tied model may name too.
    pub(crate) fn untied_head(&self) -> Module {
        Module::new("lm_head", [self.vocab_size, self.hidden_size], Role::Head)
    }

    /// The name in the files of what the taps call `path`.
    fn stored(&self, path: &str) -> String {
        match path.strip_prefix("model.").filter(|_| self.is_nested) {
            Some(rest) => format!("model.language_model.{rest}"),
            None => path.into(),
        }
    }

    pub(crate) fn layer_at(&self, path: String, is_linear: bool, is_sparse: bool) -> LayerSpec {
        let norms = ["input_layernorm", "post_attention_layernorm"]
            .map(|name| self.norm(format!("{path}.{name}"), self.hidden_size));
        let (mixer, mlp) = (format!("{path}.self_attn"), format!("{path}.mlp"));
        let mixer = match (self.linear.filter(|_| is_linear), self.latent) {
            (Some(linear), _) => MixerSpec::DeltaNet(self.delta_net(format!("{path}.linear_attn"), linear, &norms[0])),
            (None, Some(latent)) => MixerSpec::Latent(self.latent_attention(mixer, latent, &norms[0])),
            (None, None) => MixerSpec::Grouped(self.attention(mixer, &norms[0])),
        };
        let mlp = match self.moe.as_ref().filter(|_| is_sparse) {
            Some(moe) => MlpSpec::Sparse(self.sparse(mlp, &path, moe, &norms[1])),
            None => MlpSpec::Dense(self.dense(mlp, self.intermediate_size, self.mlp_bias, &norms[1])),
        };
        LayerSpec { stored: self.stored(&path), path, norms, mixer, mlp }
    }

    pub(crate) fn norm(&self, path: String, width: usize) -> NormSpec {
        let is_zero_centred = self.architecture.is_hybrid();
        NormSpec { stored: self.stored(&path), path, width, epsilon: self.rms_norm_eps, is_zero_centred }
    }

    fn attention(&self, path: String, input: &NormSpec) -> AttentionSpec {
        let &Self { hidden_size, num_heads, num_kv_heads, head_dim, attention_bias: bias, .. } = self;
        let (stored, is_gated) = (self.stored(&path), self.architecture.is_hybrid());
        let qkv = [
            ("q_proj", if is_gated { 2 * num_heads } else { num_heads }),
            ("k_proj", num_kv_heads),
            ("v_proj", num_kv_heads),
        ];
        let head_norm = |name| self.norm(format!("{path}.{name}"), head_dim);
        AttentionSpec {
            qkv: qkv.map(|(name, heads)| Module { bias, ..after_norm(&stored, name, heads * head_dim, input) }),
            is_gated,
            qk_norms: self.qk_norm.then(|| ["q_norm", "k_norm"].map(head_norm)),
            output: Module { bias, ..projection(&stored, "o_proj", [hidden_size, num_heads * head_dim]) },
            head_dim,
            scale: self.multipliers.attention.unwrap_or((head_dim as f64).powf(-0.5)),
            path,
        }
    }

    fn latent_attention(&self, path: String, config: LatentConfig, input: &NormSpec) -> LatentSpec {
        let LatentConfig { query_rank, kv_rank, plain_dim, rotary_dim, value_dim, .. } = config;
        let &Self { hidden_size, num_heads, attention_bias: bias, .. } = self;
        let norm = |name, width| NormSpec { epsilon: LATENT_EPSILON, ..self.norm(format!("{path}.{name}"), width) };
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

    fn delta_net(&self, path: String, config: LinearConfig, input: &NormSpec) -> DeltaNetSpec {
        let (stored, [queries, keys, values], heads) = (self.stored(&path), config.channels(), config.value_heads);
        let wide = |name, outputs| after_norm(&stored, name, outputs, input);
        let gate = |name, outputs| Module { role: Role::Router, ..wide(name, outputs) };
        let inputs = if self.architecture.family().hybrid == Some(Hybrid::Interleaved) {
            DeltaNetInputs::Interleaved([
                wide("in_proj_qkvz", queries + keys + 2 * values),
                gate("in_proj_ba", 2 * heads),
            ])
        } else {
            let (qkv, z) = (wide("in_proj_qkv", queries + keys + values), wide("in_proj_z", values));
            DeltaNetInputs::Separate([qkv, z, gate("in_proj_b", heads), gate("in_proj_a", heads)])
        };
        DeltaNetSpec {
            config,
            inputs,
            conv: format!("{stored}.conv1d.weight"),
            log_rate: format!("{stored}.A_log"),
            step_bias: format!("{stored}.dt_bias"),
            norm: NormSpec { is_zero_centred: false, ..self.norm(format!("{path}.norm"), config.value_dim) },
            output: projection(&stored, "out_proj", [self.hidden_size, values]),
            path,
        }
    }

    fn dense(&self, path: String, width: usize, bias: bool, input: &NormSpec) -> DenseSpec {
        let stored = self.stored(&path);
        DenseSpec {
            gate_up: ["gate_proj", "up_proj"].map(|name| Module { bias, ..after_norm(&stored, name, width, input) }),
            down: Module { bias, ..projection(&stored, "down_proj", [self.hidden_size, width]) },
            path,
        }
    }

    fn sparse(&self, path: String, layer: &str, moe: &MoeConfig, input: &NormSpec) -> SparseSpec {
        let (names, hidden, width) = (self.moe_names, self.hidden_size, moe.expert_width);
        let block = self.stored(&format!("{layer}.{}", names.block));
        let router = Module { role: Role::Router, ..after_norm(&block, names.router, moe.num_experts, input) };
        let experts = |projections, stacked, shape, input_norm| ExpertsSpec {
            path: format!("{block}.experts"),
            projections,
            stacked: format!("{block}.{stacked}"),
            count: moe.num_experts,
            shape,
            input_norm,
        };
        let is_gated = self.architecture.is_hybrid();
        let shared = format!("{path}.{}", if is_gated { "shared_expert" } else { "shared_experts" });
        let shared_gate = || Module { role: Role::Router, ..after_norm(&block, "shared_expert_gate", 1, input) };
        let has_choice_bias = matches!(moe.router, Router::GroupedSigmoid { .. });
        SparseSpec {
            path,
            config: moe.clone(),
            choice_bias: has_choice_bias.then(|| format!("{}.e_score_correction_bias", router.path)),
            router,
            gate_up: experts(&["gate_proj", "up_proj"], names.gate_up, [width, hidden], Some(input.weight_name())),
            down: experts(&["down_proj"], names.down, [hidden, width], None),
            shared: (moe.shared_width > 0).then(|| self.dense(shared, moe.shared_width, false, input)),
            shared_gate: is_gated.then(shared_gate),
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
