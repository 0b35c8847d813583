//! Small checkpoint folders that a test writes and then spoils.

use std::collections::BTreeMap;
use std::fmt::{Debug, Display};
use std::fs;
use std::path::{Path, PathBuf};

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use tempfile::TempDir;

/// A temporary folder, with a name as awkward as real ones.
pub struct Folder(TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(TempDir::with_prefix("模型 folder ").unwrap())
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    pub fn write_json(&self, name: &str, json: &Value) -> PathBuf {
        self.write(name, json.to_string())
    }
}

/// A Qwen3-MoE config with a dense layer and a sparse one, and with `changes` on top.
pub fn config_with(changes: Value) -> Value {
    let mut config = json!({
        "model_type": "qwen3_moe", "vocab_size": 10, "hidden_size": 6, "intermediate_size": 7,
        "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8,
        "max_position_embeddings": 512, "mlp_only_layers": [0], "num_experts": 2, "num_experts_per_tok": 1,
        "moe_intermediate_size": 5,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config
}

/// Tensors by name: the type, the shape, and the byte that fills the data.
#[derive(Clone, Default)]
pub struct Tensors(pub BTreeMap<String, (Dtype, Vec<usize>, u8)>);

impl Tensors {
    /// Those of [`config_with`] no changes, each filled with a byte of its own.
    pub fn of_default_config() -> Self {
        let mut tensors = Self::default();
        let mut add = |name: String, shape: &[usize]| tensors.set(&format!("{name}.weight"), shape);
        add("model.embed_tokens".into(), &[10, 6]);
        add("model.norm".into(), &[6]);
        add("lm_head".into(), &[10, 6]);
        for layer in 0..2 {
            for (name, size) in [
                ("input_layernorm", 6),
                ("post_attention_layernorm", 6),
                ("self_attn.q_norm", 8),
                ("self_attn.k_norm", 8),
            ] {
                add(format!("model.layers.{layer}.{name}"), &[size]);
            }
            for (name, shape) in [("q", [16, 6]), ("k", [8, 6]), ("v", [8, 6]), ("o", [6, 16])] {
                add(format!("model.layers.{layer}.self_attn.{name}_proj"), &shape);
            }
        }
        add("model.layers.1.mlp.gate".into(), &[2, 6]);
        for (mlp, width) in [("0.mlp", 7), ("1.mlp.experts.0", 5), ("1.mlp.experts.1", 5)] {
            for (name, shape) in [("gate", [width, 6]), ("up", [width, 6]), ("down", [6, width])] {
                add(format!("model.layers.{mlp}.{name}_proj"), &shape);
            }
        }
        tensors
    }

    pub fn set(&mut self, name: &str, shape: &[usize]) {
        let fill = self.0.len() as u8;
        self.0.insert(name.into(), (Dtype::BF16, shape.into(), fill));
    }

    pub fn bytes(&self, name: &str) -> Vec<u8> {
        let (dtype, shape, fill) = &self.0[name];
        vec![*fill; shape.iter().product::<usize>() * dtype.bitsize() / 8]
    }

    pub fn to_safetensors(&self) -> Vec<u8> {
        let data: Vec<_> = self.0.keys().map(|name| self.bytes(name)).collect();
        let views = self.0.iter().zip(&data);
        let views = views
            .map(|((name, (dtype, shape, _)), data)| (name, TensorView::new(*dtype, shape.clone(), data).unwrap()));
        safetensors::serialize(views, None).unwrap()
    }
}

/// Asserts that `result` is an error whose message has every one of `words`.
#[track_caller]
pub fn assert_refused<T: Debug, E: Display>(result: Result<T, E>, words: &[&str]) {
    match result {
        Ok(value) => panic!("expected an error with {words:?}, but got {value:?}"),
        Err(error) => assert!(words.iter().all(|word| error.to_string().contains(word)), "{words:?} not in: {error}"),
    }
}
