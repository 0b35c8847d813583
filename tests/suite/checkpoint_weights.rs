//! Opening a folder: weights in each layout, generation defaults, and what can be wrong with the files.

use std::fs;

use ascend_llm::checkpoint::{ChatTemplate, Checkpoint, FloatType, GenerationConfig, Result, StreamDecoder, Tokenizer};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use safetensors::Dtype;
use serde_json::{Map, Value, json};

use crate::checkpoint_fixture::{Folder, Tensors, assert_refused, config_with};

const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";
const KEYS: &str = "model.layers.1.self_attn.k_proj.weight";
const INDEX: &str = "model.safetensors.index.json";
const SHARDS: [&str; 2] = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];

fn single(changes: Value, tensors: &Tensors) -> Folder {
    let folder = Folder::new();
    folder.write_json("config.json", &config_with(changes));
    folder.write("model.safetensors", tensors.to_safetensors());
    folder
}

/// Every layer spans both shards.
fn sharded() -> Folder {
    let (folder, mut shards, mut weight_map) = (Folder::new(), [Tensors::default(), Tensors::default()], Map::new());
    for (position, (name, tensor)) in Tensors::of_default_config().0.into_iter().enumerate() {
        weight_map.insert(name.clone(), SHARDS[position % 2].into());
        shards[position % 2].0.insert(name, tensor);
    }
    folder.write_json("config.json", &config_with(json!({})));
    folder.write_json(INDEX, &json!({"weight_map": weight_map}));
    for (name, shard) in SHARDS.into_iter().zip(shards) {
        folder.write(name, shard.to_safetensors());
    }
    folder
}

fn open(folder: &Folder) -> Result<Checkpoint> {
    Checkpoint::open(folder.path())
}

fn edited(changes: Value, edit: impl FnOnce(&mut Tensors)) -> Result<Checkpoint> {
    let mut tensors = Tensors::of_default_config();
    edit(&mut tensors);
    open(&single(changes, &tensors))
}

#[test]
fn single_sharded_and_linked_folders_hold_the_same_tensors() {
    let tensors = Tensors::of_default_config();
    let (single, sharded, linked) = (single(json!({}), &tensors), sharded(), Folder::new());
    for entry in sharded.path().read_dir().unwrap().flatten() {
        std::os::unix::fs::symlink(entry.path(), linked.path().join(entry.file_name())).unwrap();
    }
    for stray in ["consolidated.safetensors", "._model-00001-of-00002.safetensors", "pytorch_model.bin"] {
        sharded.write(stray, "stray");
    }
    single.write(INDEX, "left from an earlier save");
    for folder in [&single, &sharded, &linked] {
        let checkpoint = open(folder).unwrap();
        let weights = checkpoint.weights();
        assert!(weights.names().eq(tensors.0.keys()));
        for (name, (_, shape, _)) in &tensors.0 {
            let stored = weights.get(name).unwrap();
            assert_eq!((stored.shape(), stored.bytes()), (&shape[..], &tensors.bytes(name)[..]));
        }
        assert_eq!(weights.total_bytes(), tensors.0.keys().map(|name| tensors.bytes(name).len() as u64).sum::<u64>());
        assert!(!checkpoint.has_tokenizer());
        assert_refused(checkpoint.tokenizer(), &["tokenizer.json is missing", "token ids"]);
        assert_refused(checkpoint.chat_template(), &["chat_template.jinja is missing"]);
    }
}

#[test]
fn what_is_loaded_can_be_shared_between_threads() {
    const fn shareable<T: Send + Sync + 'static>() {}
    shareable::<(Checkpoint, Tokenizer, StreamDecoder, ChatTemplate, ascend_llm::checkpoint::Error)>();
}

#[test]
fn fused_experts_are_checked_too() {
    let fused = |gate_up_rows| {
        edited(json!({}), |tensors| {
            tensors.0.retain(|name, _| !name.contains(".experts."));
            tensors.set("model.layers.1.mlp.experts.gate_up_proj", &[2, gate_up_rows, 6]);
            tensors.set("model.layers.1.mlp.experts.down_proj", &[2, 6, 5]);
        })
    };
    assert!(fused(10).unwrap().weights().contains("model.layers.1.mlp.experts.down_proj"));
    assert_refused(fused(5), &["gate_up_proj", "[2, 5, 6]", "[2, 10, 6]"]);
}

#[test]
fn a_tie_is_settled_as_transformers_does() {
    let tied = |edit: fn(&mut Tensors)| {
        let checkpoint = edited(json!({"tie_word_embeddings": true}), edit).unwrap();
        assert!(checkpoint.weights().contains(EMBEDDING));
        (checkpoint.config().tie_word_embeddings, checkpoint.weights().contains(HEAD))
    };
    assert_eq!(tied(|t| drop(t.0.remove(HEAD))), (true, false));
    assert_eq!(tied(|t| drop(t.0.remove(EMBEDDING))), (true, false));
    assert_eq!(tied(|t| drop(t.0.insert(HEAD.into(), t.0[EMBEDDING].clone()))), (true, false));
    assert_eq!(tied(|_| {}), (false, true), "a head that differs is used");
}

#[test]
fn every_tensor_is_required_with_its_shape() {
    for name in Tensors::of_default_config().0.keys() {
        assert_refused(edited(json!({}), |t| drop(t.0.remove(name))), &[name, "is not in", "model.safetensors"]);
        assert_refused(edited(json!({}), |t| t.set(name, &[3, 3])), &[name, "model.safetensors is [3, 3]"]);
    }
    assert_refused(edited(json!({"attention_bias": true}), |_| {}), &["model.layers.0.self_attn.q_proj.bias"]);
    assert_refused(edited(json!({"model_type": "llama", "mlp_bias": true}), |_| {}), &["0.mlp.gate_proj.bias"]);
}

#[test]
fn types_come_from_the_header_and_must_be_floats() {
    let with_type = |dtype| edited(json!({}), |t| t.0.get_mut(KEYS).unwrap().0 = dtype);
    assert_eq!(with_type(Dtype::F32).unwrap().weights().get(KEYS).unwrap().float_type().unwrap(), FloatType::F32);
    assert_refused(with_type(Dtype::I8), &[KEYS, "is I8"]);
}

#[test]
fn unused_tensors_are_refused_unless_they_play_no_part() {
    assert_refused(edited(json!({}), |t| t.set("model.norm.bias", &[6])), &["model.norm.bias", "has no place"]);
    assert_refused(edited(json!({"num_hidden_layers": 1}), |_| {}), &["model.layers.1.", "unused tensors: 15"]);
    let attention = |name| format!("model.layers.0.self_attn.{name}");
    let caches =
        ["rotary_emb.inv_freq", "k_scale", "v_zero_point", "k_proj.kv_cache_offset", "fa_q.scale"].map(attention);
    let heads = ["v_head.summary.weight", "value_head.bias", "score.weight", "mtp.fc.weight"].map(String::from);
    for spare in caches.iter().chain(&heads) {
        assert!(!edited(json!({}), |t| t.set(spare, &[4])).unwrap().weights().contains(spare));
    }
    for needed in ["sinks", "o_proj.heads_rotation", "k_proj.weight_scale", "q_proj.lora_A.weight"].map(attention) {
        assert_refused(edited(json!({}), |t| t.set(&needed, &[4])), &[&needed, "has no place"]);
    }
}

#[test]
fn a_damaged_shard_is_named_with_its_fault() {
    let folder = sharded();
    let path = folder.path().join(SHARDS[1]);
    let whole = fs::read(&path).unwrap();
    for (content, problem) in [
        (&b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"[..], "git lfs pull"),
        (&whole[..whole.len() - 1], "is truncated"),
        (&whole[..20], "is truncated"),
        (b"", "is truncated"),
        (&[&whole[..], b"!"].concat(), "its header describes"),
        (b"<!DOCTYPE html><html>", "starts with \"<!DOCTYP\""),
        (&[0; 64], "damaged safetensors header"),
    ] {
        fs::write(&path, content).unwrap();
        assert_refused(open(&folder), &[SHARDS[1], problem]);
    }
    fs::remove_file(&path).unwrap();
    assert_refused(open(&folder), &[SHARDS[1], "is missing", "1 of 2 shards"]);
    std::os::unix::fs::symlink("../../blobs/gone", &path).unwrap();
    assert_refused(open(&folder), &[SHARDS[1], "is a link to a file that does not exist"]);
}

#[test]
fn an_index_cannot_lead_out_of_its_folder() {
    let (folder, other) = (sharded(), sharded());
    let outside = other.path().join(SHARDS[0]);
    for shard in [json!(outside), json!("../x.safetensors"), json!("a/../../x.safetensors"), json!(""), json!(1)] {
        folder.write_json(INDEX, &json!({"weight_map": {HEAD: shard}}));
        assert_refused(open(&folder), &[INDEX, HEAD, "inside the model's folder"]);
    }
    folder.write_json(INDEX, &json!({}));
    assert_refused(open(&folder), &[INDEX, "`weight_map`"]);
}

#[test]
fn other_formats_are_recognised() {
    for (file, with_config, words) in [
        ("qwen3-q4_0.gguf", false, ["qwen3-q4_0.gguf", "GGUF"]),
        ("pytorch_model.bin", true, ["pytorch_model.bin", "safetensors"]),
        (SHARDS[0], true, [INDEX, "is missing"]),
        ("README.md", true, ["model.safetensors", "is missing"]),
        ("model.safetensors", false, ["config.json", "is missing"]),
    ] {
        let folder = Folder::new();
        folder.write(file, "");
        if with_config {
            folder.write_json("config.json", &config_with(json!({})));
        }
        assert_refused(open(&folder), &words);
    }
}

#[test]
fn generation_defaults_follow_the_file() {
    let folder = single(json!({"eos_token_id": [3, 4, 151_645]}), &Tensors::of_default_config());
    let mut greedy = GenerationConfig::default();
    greedy.stop_tokens = vec![3, 4];
    assert_eq!(open(&folder).unwrap().generation(), &greedy);

    let read = |json: Value| {
        folder.write_json("generation_config.json", &json);
        open(&folder).map(|checkpoint| checkpoint.generation().clone())
    };
    assert_eq!(read(json!({"temperature": 0.6, "top_k": -1, "top_p": null})).unwrap(), greedy);
    assert_eq!(read(json!({"do_sample": true})).unwrap().temperature, 1.0);
    let g = read(json!({
        "do_sample": true, "temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.1, "repetition_penalty": 1.05,
        "max_new_tokens": 9, "eos_token_id": 4,
    }))
    .unwrap();
    assert_eq!((g.temperature, g.top_p, g.min_p, g.repetition_penalty), (0.6, 0.95, 0.1, 1.05));
    assert_eq!((g.top_k, g.max_new_tokens, g.stop_tokens), (Some(20), Some(9), vec![4, 3]));
    assert_refused(read(json!({"top_p": 95})), &["generation_config.json", "`top_p`", "95"]);
}

#[test]
fn the_tokenizers_end_token_is_a_stop_token() {
    let vocabulary = json!({"type": "WordLevel", "vocab": {"a": 0, "</s>": 1, "<end>": 2}, "unk_token": "a"});
    let added = json!({
        "id": 2, "content": "<end>", "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
    });
    let tokenizer = json!({"model": vocabulary, "added_tokens": [added]});
    for (file, settings, tokenizer, expected) in [
        ("tokenizer_config.json", json!({"eos_token": "<end>"}), Some(&tokenizer), &[4, 2][..]),
        ("special_tokens_map.json", json!({"eos_token": {"content": "</s>"}}), Some(&tokenizer), &[4, 1]),
        (
            "tokenizer_config.json",
            json!({"eos_token": "x", "added_tokens_decoder": {"7": {"content": "x"}}}),
            None,
            &[4, 7],
        ),
        ("tokenizer_config.json", json!({"eos_token": "<end>"}), Some(&json!("damaged")), &[4]),
    ] {
        let folder = single(json!({"eos_token_id": 4}), &Tensors::of_default_config());
        folder.write_json(file, &settings);
        if let Some(tokenizer) = tokenizer {
            folder.write_json("tokenizer.json", tokenizer);
        }
        assert_eq!(open(&folder).unwrap().generation().stop_tokens, expected, "{settings}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_changed_byte_gives_an_error_that_names_the_folder_or_whole_tensors(
        file in prop::sample::select(&["config.json", INDEX, SHARDS[0]][..]),
        position: prop::sample::Index,
        byte in prop_oneof![b'0'..=b'9', any::<u8>()],
    ) {
        let folder = sharded();
        let mut content = fs::read(folder.path().join(file)).unwrap();
        *position.get_mut(&mut content) = byte;
        folder.write(file, content);
        match open(&folder) {
            Err(error) => prop_assert!(error.to_string().contains("模型 folder"), "{error}"),
            Ok(checkpoint) => for name in checkpoint.weights().names() {
                let tensor = checkpoint.weights().get(name).unwrap();
                prop_assert_eq!(tensor.bytes().len(), 2 * tensor.shape().iter().product::<usize>());
            },
        }
    }
}
