//! Draft heads that a test writes itself, for any model. Few of their drafts are accepted.

use std::fs;
use std::path::Path;

use ascend_llm::checkpoint::Checkpoint;
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use safetensors::Dtype;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::checkpoint_fixture::Folder;
use crate::common;
use crate::hybrid_fixture::{self, Kind};
use crate::quantised_fixture::Files;
use crate::random_model::random_weights;

/// A head that was trained for [`common::TINY`], beside prompts that it has not seen.
pub const TINY_HEAD: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/test-data/tiny-eagle3");

/// An EAGLE3 head in the flat format, which knows every second token of `target` and divides among four ranks.
pub fn random_head(target: impl AsRef<Path>, seed: u64) -> Folder {
    let (config, files) = random_head_parts(target.as_ref(), seed);
    write_head(&config, &files)
}

pub fn random_head_parts(target: &Path, seed: u64) -> (Value, Files) {
    let target = Checkpoint::open(target).unwrap().config().clone();
    let (hidden, vocab) = (target.hidden_size, target.vocab_size / 2);
    let (mut random, mut files) = (ChaCha8Rng::seed_from_u64(seed), Files::default());
    for (name, shape) in [
        ("fc", &[hidden, 3 * hidden][..]),
        ("midlayer.input_layernorm", &[hidden]),
        ("midlayer.hidden_norm", &[hidden]),
        ("midlayer.self_attn.q_proj", &[256, 2 * hidden]),
        ("midlayer.self_attn.k_proj", &[64, 2 * hidden]),
        ("midlayer.self_attn.v_proj", &[64, 2 * hidden]),
        ("midlayer.self_attn.o_proj", &[hidden, 256]),
        ("midlayer.post_attention_layernorm", &[hidden]),
        ("midlayer.mlp.gate_proj", &[64, hidden]),
        ("midlayer.mlp.up_proj", &[64, hidden]),
        ("midlayer.mlp.down_proj", &[hidden, 64]),
        ("norm", &[hidden]),
        ("lm_head", &[vocab, hidden]),
    ] {
        files.put_bf16(format!("{name}.weight"), shape, &random_weights(&mut random, shape, 1.0));
    }
    files.put("d2t".into(), Dtype::I64, &[vocab], &Vec::from_iter(0..vocab as i64));
    let config = json!({
        "architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama", "num_hidden_layers": 1,
        "hidden_size": hidden, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 1,
        "head_dim": 64, "vocab_size": target.vocab_size, "draft_vocab_size": vocab,
    });
    (config, files)
}

pub fn write_head(config: &Value, files: &Files) -> Folder {
    let folder = Folder::new();
    files.write(&folder, "model.safetensors");
    folder.write_json("config.json", config);
    folder
}

/// A copy of a DeepSeek-V3 or hybrid model in one file, with an MTP layer made of a layer of full attention.
pub fn with_mtp(model: impl AsRef<Path>) -> TempDir {
    let (copy, checkpoint) = (common::copy_of(model.as_ref()), Checkpoint::open(model).unwrap());
    let (config, path) = (checkpoint.config(), copy.path().join("model.safetensors"));
    let last = (0..config.num_layers).rfind(|&layer| !config.is_linear(layer)).unwrap();
    let (hidden, last) = (config.hidden_size, format!(".layers.{last}."));
    let own = format!("model.layers.{}", config.num_layers);
    let (owner, layer, names) = match config.latent {
        Some(_) => (&*own, &*own, ["enorm", "hnorm", "shared_head.norm", "eh_proj"]),
        None => ("mtp", "mtp.layers.0", ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", "fc"]),
    };
    let (mut random, mut files) = (ChaCha8Rng::seed_from_u64(0), Files::read(&path));
    for (name, tensor) in files.0.clone() {
        files.0.extend(name.split_once(&last).map(|(_, rest)| (format!("{layer}.{rest}"), tensor)));
    }
    for (name, shape) in names.into_iter().zip([&[hidden][..], &[hidden], &[hidden], &[hidden, 2 * hidden]]) {
        files.put_bf16(format!("{owner}.{name}.weight"), shape, &random_weights(&mut random, shape, 1.0));
    }
    let folder = Folder::new();
    files.write(&folder, "model.safetensors");
    fs::copy(folder.path().join("model.safetensors"), path).unwrap();
    if config.latent.is_some() {
        common::edit_config(copy.path(), "num_nextn_predict_layers", 1);
    }
    copy
}

/// The dense hybrid, with an MTP layer that guesses that the last token repeats: it hands on the embedding, which is tied.
pub fn hybrid_with_repeating_mtp() -> Folder {
    let model = hybrid_fixture::write(Kind::Dense);
    let hidden = Checkpoint::open(model.path()).unwrap().config().hidden_size;
    let mut projection = vec![0.0; hidden * 2 * hidden];
    projection.iter_mut().step_by(2 * hidden + 1).for_each(|diagonal| *diagonal = 16.0);
    let mut files = Files::read(&with_mtp(model.path()).path().join("model.safetensors"));
    files.put_bf16("mtp.fc.weight".to_owned(), &[hidden, 2 * hidden], &projection);
    files.write(&model, "model.safetensors");
    model
}
