//! GraniteMoe: the released model against transformers, and small ones against a Llama that computes the same.

use std::collections::BTreeMap;

use acl_cpu::Instance;
use ascend_llm::acl::{Device, Stream, Tensor};
use ascend_llm::checkpoint::{Architecture, Checkpoint, Config};
use ascend_llm::layers::{Attention, Backdrop, Embedding, LatentAttention, Loader, Mlp, SparseMoe};
use ascend_llm::model::{Batch, Model};
use ascend_llm::{Engine, Message, Request};
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use crate::checkpoint_fixture::{Folder, assert_refused};
use crate::engine::{builder, run};
use crate::random_model::{random_ids, random_weights, write_model};
use crate::{accuracy, common, deepseek, quantize, sharding};

const HIDDEN: usize = 128;
const HEAD: usize = 64;
const WIDTH: usize = 32;
const EXPERTS: usize = 4;
const LAYERS: usize = 2;
/// No number of ranks divides it.
const VOCAB: usize = 503;

const EMBEDDING: f32 = 3.0;
const ATTENTION: f32 = 0.3;
const RESIDUAL: f32 = 0.22;
const LOGITS: f32 = 0.6;

/// The router's weight and the two stacks of experts.
pub type Names = [&'static str; 3];
pub const RELEASED: Names = ["router.layer.weight", "input_linear.weight", "output_linear.weight"];
const RESAVED: Names = ["router.weight", "experts.gate_up_proj", "experts.down_proj"];

fn shared_config(model_type: &str) -> Value {
    json!({
        "model_type": model_type, "vocab_size": VOCAB, "hidden_size": HIDDEN, "intermediate_size": WIDTH,
        "num_hidden_layers": LAYERS, "num_attention_heads": HIDDEN / HEAD, "num_key_value_heads": 1,
        "max_position_embeddings": 256,
        // Near the mean square that the norms see, so that the scale of their input matters.
        "rms_norm_eps": 0.05,
    })
}

/// A Granite whose experts are all alike, and a Llama with that MLP and with the multipliers in its weights.
pub fn twins([router, gate_up, down]: Names) -> [Folder; 2] {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let (mut granite, mut llama) = (Vec::new(), Vec::new());
    let mut add = |name: &str, shape: &[usize], gain: f32, factor: f32| {
        let values = random_weights(&mut random, shape, gain);
        llama.push((format!("{name}.weight"), shape.to_vec(), values.iter().map(|value| value * factor).collect()));
        (format!("{name}.weight"), shape.to_vec(), values)
    };
    let table = add("model.embed_tokens", &[VOCAB, HIDDEN], 1.0, EMBEDDING);
    let head = ("lm_head.weight".into(), table.1.clone(), table.2.iter().map(|value| value / LOGITS).collect());
    granite.extend([table, add("model.norm", &[HIDDEN], 1.0, 1.0)]);
    for layer in (0..LAYERS).map(|layer| format!("model.layers.{layer}")) {
        let mut add = |name: &str, shape: &[usize], factor| add(&format!("{layer}.{name}"), shape, 1.0, factor);
        granite.extend([
            add("input_layernorm", &[HIDDEN], 1.0),
            add("post_attention_layernorm", &[HIDDEN], 1.0),
            add("self_attn.q_proj", &[HIDDEN, HIDDEN], ATTENTION * (HEAD as f32).sqrt()),
            add("self_attn.k_proj", &[HEAD, HIDDEN], 1.0),
            add("self_attn.v_proj", &[HEAD, HIDDEN], 1.0),
            add("self_attn.o_proj", &[HIDDEN, HIDDEN], RESIDUAL),
        ]);
        let first = ["mlp.gate_proj", "mlp.up_proj"].map(|name| add(name, &[WIDTH, HIDDEN], 1.0).2).concat();
        let second = add("mlp.down_proj", &[HIDDEN, WIDTH], RESIDUAL).2;
        let name = |name| format!("{layer}.block_sparse_moe.{name}");
        granite.extend([
            (name(router), vec![EXPERTS, HIDDEN], first[..EXPERTS * HIDDEN].to_vec()),
            (name(gate_up), vec![EXPERTS, 2 * WIDTH, HIDDEN], first.repeat(EXPERTS)),
            (name(down), vec![EXPERTS, HIDDEN, WIDTH], second.repeat(EXPERTS)),
        ]);
    }
    llama.push(head);
    let mut config = shared_config("granitemoe");
    let own = json!({
        "num_local_experts": EXPERTS, "tie_word_embeddings": true, "embedding_multiplier": EMBEDDING,
        "attention_multiplier": ATTENTION, "residual_multiplier": RESIDUAL, "logits_scaling": LOGITS,
    });
    config.as_object_mut().unwrap().extend(own.as_object().unwrap().clone());
    [write_model(&config, granite), write_model(&shared_config("llama"), llama)]
}

fn load(device: &Device, folder: &Folder) -> Model {
    Model::load(&Stream::new(device).unwrap(), &Checkpoint::open(folder.path()).unwrap(), &mut |_, _| {}).unwrap()
}

fn tokens() -> Vec<u32> {
    [random_ids(0, 20, VOCAB as u32), vec![VOCAB as u32 - 1]].concat()
}

/// Every tap, and the logits as `lm_head`.
fn taps(model: &Model) -> BTreeMap<String, Vec<f32>> {
    let (mut batch, mut taps, tokens) = (Batch::new(), BTreeMap::new(), tokens());
    batch.push(&tokens, 0, &[0], tokens.len());
    let mut observer = |name: &str, tensor: Tensor| {
        taps.insert(name.to_owned(), tensor.to_f32()?);
        Ok(tensor)
    };
    let hidden = model.forward_observed(&batch, &mut model.new_cache(1).unwrap(), &mut observer).unwrap();
    taps.insert("lm_head".into(), model.logits(&hidden).unwrap().to_f32().unwrap());
    taps
}

/// A few roundings of bf16.
const ROUNDING: f64 = 0.02;

#[test]
fn the_multipliers_act_as_they_would_in_the_weights_and_taps_show_true_values() {
    let device = common::device();
    for names in [RELEASED, RESAVED] {
        let [granite, llama] = twins(names).map(|folder| load(&device, &folder));
        let (ours, expected) = (taps(&granite), taps(&llama));
        for name in
            ["model.embed_tokens", "model.layers.0.attention_residual", "model.layers.1", "model.norm", "lm_head"]
        {
            let error = common::relative_l2(&ours[name], &expected[name]);
            assert!(error < ROUNDING, "{name}: {error}");
        }
        assert_eq!(ours["lm_head"], sharding::logits(&granite, &tokens()), "an observer changes nothing");
    }
}

#[test]
fn single_layers_load_by_the_paths_of_every_family() {
    let ([granite, _], device) = (twins(RELEASED), common::device());
    let expected = taps(&load(&device, &granite));
    let (checkpoint, stream) = (Checkpoint::open(granite.path()).unwrap(), Stream::new(&device).unwrap());
    let loader = Loader::new(&stream, &checkpoint).unwrap();
    let (backdrop, mut batch) = (Backdrop::new(&loader).unwrap(), Batch::new());
    batch.push(&tokens(), 0, &[0], 1);
    let embedded = Embedding::load(&loader).unwrap().forward(&backdrop.step(&batch).unwrap()).unwrap();
    assert!(common::relative_l2(&embedded.to_f32().unwrap(), &expected["model.embed_tokens"]) < ROUNDING);

    SparseMoe::load(&loader, "model.layers.1.mlp").unwrap();
    assert_refused(Mlp::load(&loader, "model.layers.1.mlp"), &["load it as SparseMoe"]);
    assert_refused(LatentAttention::load(&loader, "model.layers.1.self_attn"), &["load it as Attention"]);
    assert_refused(
        Attention::load(&loader, "model.layers.2.self_attn"),
        &["model.layers.2", "model.layers.1.self_attn"],
    );
}

#[test]
fn ranks_share_the_stacked_experts_and_the_tied_head() {
    let [granite, llama] = twins(RELEASED);
    let (checkpoint, device) = (Checkpoint::open(granite.path()).unwrap(), common::device());
    let expected = sharding::logits(&load(&device, &llama), &tokens());
    for expert_parallel in [false, true] {
        let results = common::with_cpu_devices(common::strict_options(), 2, |devices, _| {
            sharding::on_ranks(devices, |stream, ranks| {
                sharding::logits(
                    &sharding::load(stream, &checkpoint, ranks.expert_parallel(expert_parallel)),
                    &tokens(),
                )
            })
        });
        assert!(results.iter().all(|logits| common::relative_l2(logits, &expected) < ROUNDING));
    }
}

#[test]
fn the_multipliers_cost_two_operator_calls_a_step() {
    let [granite, _] = twins(RELEASED);
    let calls = || {
        let device = common::cpu_device(common::strict_options());
        let (model, instance) = (load(&device, &granite), device.cpu.as_ref().unwrap());
        let before = instance.counters().operator_launches;
        sharding::logits(&model, &[7]);
        instance.counters().operator_launches - before
    };
    let with = calls();
    for key in ["embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"] {
        common::edit_config(granite.path(), key, 1);
    }
    assert_eq!(with, calls() + 2);
}

#[test]
fn it_can_be_quantised_and_replayed() {
    let [granite, _] = twins(RELEASED);
    quantize::check_round_trip(granite.path());
    deepseek::check_graph_replay(granite.path(), VOCAB as u32);
}

#[test]
fn absent_keys_take_transformers_defaults_and_impossible_ones_are_refused() {
    let folder = Folder::new();
    let config = Config::from_file(folder.write_json("config.json", &json!({"model_type": "granitemoe"}))).unwrap();
    let moe = config.moe.unwrap();
    assert_eq!((config.architecture, config.num_kv_heads, config.head_dim), (Architecture::GraniteMoe, 32, 128));
    assert_eq!((moe.num_experts, moe.top_k, moe.expert_width), (8, 2, 11_008));
    for (key, value) in
        [("logits_scaling", 0), ("residual_multiplier", -1), ("intermediate_size", 0), ("num_experts_per_tok", 9)]
    {
        let path = folder.write_json("config.json", &json!({"model_type": "granitemoe", key: value}));
        assert_refused(Config::from_file(path), &[key, "must be"]);
    }
}

/// The longest prompt spans two steps, whose rows are scored in several pieces.
fn check_released(engine: &Engine, label: &str) {
    let reference = common::repository_path("test-data/reference/granite-3.1-1b-a400m-instruct.json");
    accuracy::check_engine(engine, reference, label);
    let answer = run(engine, Request::chat([Message::user("What is the capital of Australia?")]).max_tokens(16));
    assert!(answer.text.contains("Canberra"), "{}", answer.text);
}

#[test]
#[ignore = "downloads ibm-granite/granite-3.1-1b-a400m-instruct"]
fn the_released_model_follows_transformers() {
    let device = common::device_with_memory(6 << 30);
    check_released(&builder(common::GRANITE, &device).max_model_len(4096).kv_blocks(32).build().unwrap(), "Granite");
}

#[test]
#[ignore = "downloads ibm-granite/granite-3.1-1b-a400m-instruct"]
fn the_released_model_follows_transformers_on_four_ranks_with_whole_experts() {
    let instance = Instance::new(common::strict_options().strict(false).devices(4).memory(12 << 30));
    let devices = Vec::from_iter((0..4).map(|index| Device::on_cpu_index(&instance, index).unwrap()));
    let builder = Engine::builder(common::GRANITE).on_devices(devices).expert_parallel(true);
    check_released(&builder.max_model_len(4096).kv_blocks(32).build().unwrap(), "Granite on four ranks");
}
