//! A Qwen3-MoE of one layer, small enough to be written for every input.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::choices::Choices;
use crate::tensors::Tensors;

pub const LAYER: &str = "model.layers.0";
/// 1/128 in bf16, and 1 in f16.
pub const FLOAT: &[u8] = &[0, 0x3C];

#[derive(Clone, Copy)]
pub struct Model {
    pub vocab: usize,
    pub hidden: usize,
    pub head_dim: usize,
    pub kv_heads: usize,
    pub experts: usize,
    pub width: usize,
}

impl Model {
    pub const SMALL: Self = Self { vocab: 16, hidden: 32, head_dim: 16, kv_heads: 1, experts: 2, width: 32 };

    pub fn config(self) -> Value {
        json!({
            "model_type": "qwen3_moe", "vocab_size": self.vocab, "hidden_size": self.hidden, "intermediate_size": 256,
            "num_hidden_layers": 1, "num_attention_heads": 2 * self.kv_heads, "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim, "num_experts": self.experts, "num_experts_per_tok": 2, "norm_topk_prob": true,
            "moe_intermediate_size": self.width, "max_position_embeddings": 8, "tie_word_embeddings": false,
        })
    }

    /// `projection` adds the tensors of the module at a path, of shape `[outputs, inputs]`.
    pub fn tensors(self, mut projection: impl FnMut(&mut Tensors, &str, [usize; 2])) -> Tensors {
        let (Self { vocab, hidden, head_dim, experts, width, .. }, mut tensors) = (self, Tensors::new());
        let mut add = |path: String, shape: &[usize]| tensors.add(path + ".weight", "BF16", shape, FLOAT);
        add("model.embed_tokens".into(), &[vocab, hidden]);
        add("model.norm".into(), &[hidden]);
        add("lm_head".into(), &[vocab, hidden]);
        add(format!("{LAYER}.mlp.gate"), &[experts, hidden]);
        for (wide, narrow) in [("input", "q"), ("post_attention", "k")] {
            add(format!("{LAYER}.{wide}_layernorm"), &[hidden]);
            add(format!("{LAYER}.self_attn.{narrow}_norm"), &[head_dim]);
        }
        let keys = self.kv_heads * head_dim;
        let attention = [("q", [2 * keys, hidden]), ("k", [keys, hidden]), ("v", [keys, hidden])];
        for (name, shape) in attention.into_iter().chain([("o", [hidden, 2 * keys])]) {
            projection(&mut tensors, &format!("{LAYER}.self_attn.{name}_proj"), shape);
        }
        for expert in 0..experts {
            for (name, shape) in [("gate", [width, hidden]), ("up", [width, hidden]), ("down", [hidden, width])] {
                projection(&mut tensors, &format!("{LAYER}.mlp.experts.{expert}.{name}_proj"), shape);
            }
        }
        tensors
    }

    pub fn write(self, dir: &Path) {
        fs::write(dir.join("config.json"), self.config().to_string()).unwrap();
        self.tensors(float).write_edited(&mut Choices::new(&[]), &dir.join("model.safetensors"));
    }
}

pub fn float(tensors: &mut Tensors, path: &str, shape: [usize; 2]) {
    tensors.add(format!("{path}.weight"), "BF16", &shape, FLOAT);
}
