//! A model that a test writes itself. Unlike a trained one's, its output depends on the whole context.

use half::bf16;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

use crate::checkpoint_fixture::Folder;

const HIDDEN: usize = 32;
const HEAD: usize = 128;

/// A dense Qwen3 of two layers without a tokenizer, whose logits have a standard deviation of about `spread`.
pub fn random_model(vocab: usize, spread: f32) -> Folder {
    random_model_with_experts(vocab, spread, 0)
}

/// Unless there are no `experts`, a Qwen3-MoE whose tokens each go to all of them, so that none can tie.
pub fn random_model_with_experts(vocab: usize, spread: f32, experts: usize) -> Folder {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let mut tensors = Vec::new();
    let mut add = |name: &str, shape: &[usize], gain: f32| {
        tensors.push((format!("{name}.weight"), shape.to_vec(), random_weights(&mut random, shape, gain)));
    };
    add("model.embed_tokens", &[vocab, HIDDEN], 2.0);
    add("model.norm", &[HIDDEN], 1.0);
    add("lm_head", &[vocab, HIDDEN], spread);
    for layer in 0..2 {
        for (name, shape, gain) in [
            ("input_layernorm", &[HIDDEN][..], 1.0),
            ("post_attention_layernorm", &[HIDDEN], 1.0),
            // Sharp attention, so that single far tokens matter.
            ("self_attn.q_norm", &[HEAD], 2.5),
            ("self_attn.k_norm", &[HEAD], 1.0),
            ("self_attn.q_proj", &[2 * HEAD, HIDDEN], 1.0),
            ("self_attn.k_proj", &[HEAD, HIDDEN], 1.0),
            ("self_attn.v_proj", &[HEAD, HIDDEN], 1.0),
            ("self_attn.o_proj", &[HIDDEN, 2 * HEAD], 1.0),
        ] {
            add(&format!("model.layers.{layer}.{name}"), shape, gain);
        }
        let mlp = format!("model.layers.{layer}.mlp");
        for index in 0..experts.max(1) {
            let path = if experts == 0 { mlp.clone() } else { format!("{mlp}.experts.{index}") };
            for (name, gain) in [("gate_proj", 1.0), ("up_proj", 1.0), ("down_proj", 0.5)] {
                add(&format!("{path}.{name}"), &[HIDDEN, HIDDEN], gain);
            }
        }
        if experts > 0 {
            add(&format!("{mlp}.gate"), &[experts, HIDDEN], 1.0);
        }
    }
    let mut config = json!({
        "model_type": "qwen3", "vocab_size": vocab, "hidden_size": HIDDEN, "intermediate_size": HIDDEN,
        "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": HEAD,
        "max_position_embeddings": 4096, "tie_word_embeddings": false,
    });
    if experts > 0 {
        config["model_type"] = json!("qwen3_moe");
        for (key, value) in
            [("num_experts", experts), ("num_experts_per_tok", experts), ("moe_intermediate_size", HIDDEN)]
        {
            config[key] = json!(value);
        }
    }
    write_model(&config, tensors)
}

/// A matrix that scales a vector's length by about `gain`, or a norm's weight of `gain` throughout.
pub fn random_weights(random: &mut ChaCha8Rng, shape: &[usize], gain: f32) -> Vec<f32> {
    let mut value = || match *shape {
        [_, inputs] => gain * (3.0 / inputs as f32).sqrt() * random.random_range(-1.0..1.0),
        _ => gain,
    };
    (0..shape.iter().product()).map(|_| value()).collect()
}

/// Writes tensors, each a name, a shape and values, in bf16.
pub fn write_model(config: &Value, tensors: Vec<(String, Vec<usize>, Vec<f32>)>) -> Folder {
    let encode = |values: &[f32]| Vec::from_iter(values.iter().flat_map(|&value| bf16::from_f32(value).to_le_bytes()));
    let tensors = Vec::from_iter(tensors.into_iter().map(|(name, shape, values)| (name, shape, encode(&values))));
    let views =
        tensors.iter().map(|(name, shape, data)| (name, TensorView::new(Dtype::BF16, shape.clone(), data).unwrap()));
    let folder = Folder::new();
    folder.write("model.safetensors", safetensors::serialize(views, None).unwrap());
    folder.write_json("config.json", config);
    folder
}

pub fn random_ids(seed: u64, len: usize, vocab: u32) -> Vec<u32> {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    (0..len).map(|_| random.random_range(0..vocab)).collect()
}
