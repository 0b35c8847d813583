//! Which draft heads are taken and which refused, and what they add to a model. `src/model/draft/tests.rs` has their logits.

use std::fs;
use std::path::Path;

use ascend_llm::acl::Stream;
use ascend_llm::checkpoint::{self, Checkpoint, IntType, Overrides, Quantization};
use ascend_llm::model::{BLOCK_SIZE, Model};
use ascend_llm::{DraftMethod, Engine, Error, Request};
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::checkpoint_fixture::assert_refused;
use crate::common::{self, TINY};
use crate::deepseek;
use crate::engine::{builder, greedy, run};
use crate::hybrid_fixture::{self, Kind};
use crate::quantised_fixture::Files;
use crate::random_head::{TINY_HEAD, random_head, random_head_parts, with_mtp, write_head};

fn open(model: impl AsRef<Path>, method: DraftMethod) -> checkpoint::Result<Checkpoint> {
    Checkpoint::open_with(model, &Overrides::new().draft_method(method))
}

fn open_changed(change: impl FnOnce(&mut Value, &mut Files)) -> checkpoint::Result<Checkpoint> {
    let (mut config, mut files) = random_head_parts(Path::new(TINY), 0);
    change(&mut config, &mut files);
    open(TINY, DraftMethod::Eagle3(write_head(&config, &files).path().into()))
}

fn block_bytes(checkpoint: &Checkpoint) -> usize {
    let device = common::device();
    Model::load(&Stream::new(&device).unwrap(), checkpoint, &mut |_, _| {}).unwrap().cache_block_bytes()
}

#[test]
fn another_algorithm_or_a_head_for_another_model_is_refused_by_name() {
    let verifier = json!({"verifier": {"architectures": ["Qwen3ForCausalLM"]}});
    for (key, value, words) in [
        ("architectures", json!(["DFlashDraftModel"]), "DFlashDraftModel"),
        ("architectures", json!(["Qwen3ForCausalLM"]), "must be an EAGLE3 head"),
        ("speculators_model_type", json!("peagle"), "peagle"),
        ("parallel_drafting", json!(true), "`parallel_drafting`"),
        ("quantization_config", json!({"quant_method": "fp8"}), "`quantization_config`"),
        ("eagle_config", json!({"use_aux_hidden_state": false}), "`eagle_config.use_aux_hidden_state`"),
        ("num_hidden_layers", json!(2), "`num_hidden_layers` = 2"),
        ("model_type", json!("qwen3_moe"), "`model_type`"),
        ("sliding_window", json!(512), "`sliding_window`"),
        ("hidden_size", json!(256), "`hidden_size` is 256, but this one's is 128"),
        ("target_hidden_size", json!(64), "`hidden_size` is 64"),
        ("vocab_size", json!(1000), "`vocab_size` is 1000, but this one's is 768"),
        ("draft_vocab_size", json!(769), "at most `vocab_size`"),
        ("eagle_config", json!({"eagle_aux_hidden_state_layer_ids": [0, 4, 1]}), "needs 5 layers, but the model has 4"),
        ("eagle_aux_hidden_state_layer_ids", json!([1, -1, 2]), "layer numbers"),
        ("speculators_config", verifier, "for a Qwen3ForCausalLM, but the model is a qwen3_moe"),
        ("fc_norm", json!(true), "fc_norm.0.weight is not in"),
    ] {
        assert_refused(open_changed(|config, _| config[key] = value), &[words]);
    }
    let wider = |config: &mut Value, _: &mut Files| {
        (config["hidden_size"], config["target_hidden_size"]) = (json!(256), json!(128));
    };
    assert_refused(open_changed(wider), &["`target_hidden_size`", "as wide as its target"]);
    assert_refused(Checkpoint::open(TINY_HEAD), &["draft head", "--draft-model"]);
}

#[test]
fn a_heads_tensors_must_be_those_of_its_config() {
    for name in ["d2t", "lm_head.weight", "midlayer.hidden_norm.weight"] {
        assert_refused(open_changed(|_, files| drop(files.0.remove(name))), &[name, "is not in"]);
    }
    let put = |name: &str, dtype, values: &[i32]| {
        open_changed(|_, files| files.put(name.into(), dtype, &[values.len()], values))
    };
    put("d2t", Dtype::I32, &[384; 384]).unwrap();
    put("t2d", Dtype::I32, &[1; 768]).unwrap();
    assert_refused(put("d2t", Dtype::I32, &[385; 384]), &["385 at 383", "outside the vocabulary of 768"]);
    assert_refused(put("d2t", Dtype::I32, &[-1; 384]), &["-1 at 0"]);
    assert_refused(put("d2t", Dtype::F32, &[1; 384]), &["I64 or I32"]);
    assert_refused(put("mask_hidden", Dtype::F32, &[0]), &["mask_hidden", "has no place"]);
    assert_refused(put("fc.weight", Dtype::F32, &[0]), &["fc.weight", "[128, 384]"]);
}

#[test]
fn a_head_adds_a_layer_of_its_own_shape_to_the_cache() {
    let (plain, head) = (block_bytes(&Checkpoint::open(TINY).unwrap()), random_head(TINY, 0));
    let with_head = block_bytes(&open(TINY, DraftMethod::Eagle3(head.path().into())).unwrap());
    assert_eq!(with_head - plain, BLOCK_SIZE * 2 * 64 * 2);
}

#[test]
fn the_mtp_layer_is_used_if_the_files_hold_it() {
    let (plain, method) = (deepseek::model(), DraftMethod::Auto);
    let (whole, two_layers) = (with_mtp(plain.path()), block_bytes(&open(plain.path(), method.clone()).unwrap()));
    assert_eq!(block_bytes(&open(&whole, method.clone()).unwrap()), two_layers / 2 * 3);
    assert_eq!(block_bytes(&open(&whole, DraftMethod::Lookup).unwrap()), two_layers);

    // transformers saves the key and drops the layer.
    common::edit_config(plain.path(), "num_nextn_predict_layers", 1);
    assert_eq!(block_bytes(&open(plain.path(), method).unwrap()), two_layers);
    assert_refused(open(plain.path(), DraftMethod::Mtp), &["no MTP layer", "--draft-method lookup"]);
}

#[test]
fn a_damaged_mtp_layer_is_refused_only_if_it_was_asked_for() {
    let (plain, name) = (deepseek::model(), "model.layers.2.shared_head.norm.weight");
    let two_layers = block_bytes(&Checkpoint::open(plain.path()).unwrap());
    let mut files = Files::read(&with_mtp(plain.path()).path().join("model.safetensors"));
    files.0.remove(name).unwrap();
    files.write(&plain, "model.safetensors");
    common::edit_config(plain.path(), "num_nextn_predict_layers", 1);
    assert_refused(open(plain.path(), DraftMethod::Mtp), &[name]);
    assert_eq!(block_bytes(&open(plain.path(), DraftMethod::Auto).unwrap()), two_layers);
}

#[test]
fn an_mtp_layer_that_nobody_asked_for_gives_way_to_the_cache() {
    let (model, device) = (with_mtp(hybrid_fixture::write(Kind::Moe).path()), common::device());
    let build = |method, blocks| {
        builder(&model, &device)
            .draft_method(method)
            .max_batch(1)
            .max_step_tokens(128)
            .eager(true)
            .kv_blocks(blocks)
            .build()
    };
    let generates = |engine: &Engine| assert_eq!(run(engine, greedy(Request::ids([5, 6, 7]), 4)).token_ids.len(), 4);
    let Err(Error::NoRoomForCache { blocks, bytes, activations, free, .. }) = build(DraftMethod::Lookup, 1 << 20)
    else {
        panic!("no device has room for so many blocks")
    };
    let tight = ((free - activations) / 5 * 4 / (bytes / blocks as u64)) as usize;
    assert!(matches!(build(DraftMethod::Mtp, tight), Err(Error::NoRoomForCache { .. })));
    let engine = build(DraftMethod::Auto, tight).unwrap();
    generates(&engine);
    engine.reload(model.path()).unwrap();
    generates(&engine);
    drop(engine);

    let engine = build(DraftMethod::Auto, 8).unwrap();
    generates(&engine);
    common::eventually("the layer's draft is counted", || engine.stats().drafted_tokens > 0);
}

#[test]
fn quantize_keeps_deepseeks_mtp_layer() {
    let (model, saved) = (with_mtp(deepseek::model().path()), tempfile::tempdir().unwrap());
    Quantization::new(model.path(), IntType::Int8).write(saved.path()).unwrap();
    let checkpoint = open(&saved, DraftMethod::Mtp).unwrap();
    for name in ["eh_proj.weight", "mlp.experts.0.down_proj.weight_packed"] {
        assert!(checkpoint.weights().contains(&format!("model.layers.2.{name}")), "{name}");
    }
    assert_eq!(block_bytes(&checkpoint), block_bytes(&Checkpoint::open(&saved).unwrap()) / 2 * 3);
}

#[test]
fn a_quantised_model_drafts_with_its_mtp_layer() {
    let (model, saved) = (with_mtp(hybrid_fixture::write(Kind::Moe).path()), tempfile::tempdir().unwrap());
    Quantization::new(model.path(), IntType::Int8).write(saved.path()).unwrap();
    let device = common::device();
    // The one quantises the layer as it loads, and the other has it in float.
    for builder in [builder(&model, &device).quantize(IntType::Int8), builder(&saved, &device)] {
        let engine = builder.draft_method(DraftMethod::Mtp).max_batch(1).eager(true).build().unwrap();
        assert_eq!(run(&engine, greedy(Request::ids([5, 6, 7]), 6)).token_ids.len(), 6);
        common::eventually("a draft is counted", || engine.stats().drafted_tokens > 0);
    }
}

#[test]
fn a_head_that_does_not_divide_among_the_ranks_is_refused() {
    let (mut config, _) = random_head_parts(Path::new(TINY), 0);
    config["intermediate_size"] = json!(63);
    let head = write_head(&config, &Files::default());
    let overrides = Overrides::new().draft_method(DraftMethod::Eagle3(head.path().into()));
    let plan = ascend_llm::plan::Plan::new(TINY).overrides(overrides).tensor_parallel(2);
    assert_refused(plan.run(), &["draft head's MLP width of 63", "rank counts: 1"]);
}

#[test]
fn a_reload_keeps_the_head_and_needs_none_of_its_files() {
    let (device, head) = (common::device(), common::copy_of(Path::new(TINY_HEAD)));
    let engine = builder(TINY, &device).draft_model(head.path()).build().unwrap();
    fs::remove_file(head.path().join("model.safetensors")).unwrap();
    engine.reload(TINY).unwrap();
    assert_eq!(run(&engine, greedy("The capital of France is", 2)).text, " Paris.");
}

#[test]
#[ignore = "needs the released configs in ../shared"]
fn every_published_head_is_planned_with_its_own_model_and_no_other() {
    let dir = |name: &str| common::repository_path("../shared/checkpoints").join(name);
    let plan = |model: &str, head: &str| {
        let overrides = Overrides::new().max_context(4096).draft_method(DraftMethod::Eagle3(dir(head)));
        ascend_llm::plan::Plan::new(dir(model)).overrides(overrides).tensor_parallel(8).run()
    };
    for (model, head) in [
        ("Qwen3-8B", "angelslim-8B-eagle3"),
        ("Qwen3-8B", "redhat-8B-eagle3"),
        ("Qwen3-30B-A3B", "tengyunw-30B-A3B-eagle3"),
        ("Qwen3-30B-A3B", "specforge-30B-A3B-eagle3"),
        ("Qwen3-30B-A3B", "reconstructed-redhat-30B-A3B-eagle3"),
        ("Qwen3-30B-A3B", "nvidia-30B-A3B-Thinking-2507-eagle3"),
    ] {
        assert!(plan(model, head).unwrap().fits, "{head}");
    }
    assert_refused(plan("Qwen3-8B", "specforge-235B-A22B-eagle3"), &["needs 91 layers"]);
    assert_refused(plan("Qwen3-235B-A22B", "redhat-8B-eagle3"), &["Qwen3ForCausalLM"]);
    assert_refused(plan("Qwen3-30B-A3B", "angelslim-8B-eagle3"), &["`hidden_size` is 4096"]);
}
