//! Settings in a model's files, as the command applies them or says that it does not.

use std::path::Path;

use ascend_llm::acl::{DType, Stream};
use ascend_llm::checkpoint::{Checkpoint, Overrides, Tokenizer};
use ascend_llm::layers::Loader;
use ascend_llm::{Engine, Request};
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::checkpoint_fixture::{Folder, Tensors, assert_refused, config_with};
use crate::cli::{self, Run};
use crate::common;
use crate::random_model::random_model;

fn generate(model: &Path, flags: &[&str]) -> Run {
    cli::run("generate", model, &[&["--prompt-ids", "3,4,5", "--max-tokens", "24"], flags].concat())
}

#[test]
fn the_files_penalties_are_defaults_that_a_request_can_turn_off() {
    let folder = random_model(16, 1.0);
    let tokens = |settings: Value, flags: &[&str]| {
        folder.write_json("generation_config.json", &settings);
        generate(folder.path(), flags).succeeds().stdout
    };
    let usual = tokens(json!({}), &[]);
    for (key, flag) in [("presence_penalty", "--presence-penalty"), ("frequency_penalty", "--frequency-penalty")] {
        let asked = tokens(json!({}), &[flag, "2"]);
        assert_ne!(asked, usual);
        assert_eq!(tokens(json!({key: 2}), &[]), asked);
        assert_eq!(tokens(json!({key: 2}), &[flag, "0"]), usual);
    }
}

#[test]
fn each_setting_that_is_not_applied_is_named_and_no_other() {
    let folder = random_model(16, 1.0);
    let settings = json!({
        "num_beams": 4, "max_length": 9, "epsilon_cutoff": 0.02, "forced_eos_token_id": 0, "new_idea": true,
        "typical_p": 1.0, "eta_cutoff": 0.0, "bad_words_ids": [], "use_cache": true, "transformers_version": "5",
    });
    folder.write_json("generation_config.json", &settings);
    for (key, value) in
        [("residual_multiplier", json!(0.5)), ("initializer_range", json!(0.02)), ("_name_or_path", json!("x"))]
    {
        common::edit_config(folder.path(), key, value);
    }
    let said = generate(folder.path(), &[]).succeeds().stderr;
    let named: Vec<_> = said.lines().filter_map(|line| Some(line.split_once("not applied: ")?.1)).collect();
    let generation = "`num_beams`, `epsilon_cutoff`, `forced_eos_token_id`, `new_idea`";
    assert_eq!(named, ["`residual_multiplier`", generation], "{said}");
}

#[test]
fn a_context_that_needs_dual_chunk_attention_is_refused_by_name() {
    let folder = random_model(16, 1.0);
    common::edit_config(folder.path(), "dual_chunk_attention_config", json!({"chunk_size": 64, "local_size": 8}));
    let open = |tokens| Checkpoint::open_with(folder.path(), &Overrides::new().max_context(tokens));
    assert_eq!(open(56).unwrap().config().max_context, 56);
    assert_refused(open(57), &["dual_chunk_attention_config", "56 tokens"]);
    assert!(generate(folder.path(), &[]).succeeds().stderr.contains("dual_chunk_attention_config"));
}

#[test]
fn a_model_runs_in_f16_only_if_its_files_hold_that_and_its_config_names_no_other() {
    let device = common::device();
    for (stored, declared, expected) in [
        (Dtype::F16, json!("float16"), DType::F16),
        (Dtype::F16, Value::Null, DType::F16),
        (Dtype::F16, json!("bfloat16"), DType::Bf16),
        (Dtype::F16, json!("float32"), DType::Bf16),
        (Dtype::BF16, json!("float16"), DType::Bf16),
    ] {
        let (folder, mut tensors) = (Folder::new(), Tensors::of_default_config());
        tensors.0.values_mut().for_each(|tensor| tensor.0 = stored);
        folder.write("model.safetensors", tensors.to_safetensors());
        folder.write_json("config.json", &config_with(json!({"dtype": declared})));
        let (stream, checkpoint) = (Stream::new(&device).unwrap(), Checkpoint::open(folder.path()).unwrap());
        assert_eq!(Loader::new(&stream, &checkpoint).unwrap().dtype(), expected, "{stored}, {declared}");
    }
}

#[test]
fn the_files_lengths_and_stop_strings_are_defaults() {
    let folder = common::copy_of_tiny();
    let device = common::device();
    let run = |settings: Value, request: Request| {
        std::fs::write(folder.path().join("generation_config.json"), settings.to_string()).unwrap();
        let engine = Engine::builder(folder.path()).on_device(device.clone()).kv_blocks(4).build().unwrap();
        engine.submit(request).unwrap().wait().unwrap()
    };
    let tokenizer = Tokenizer::from_dir(folder.path()).unwrap();
    let (ends, opens) = (tokenizer.encode("<|im_end|>").unwrap()[0], tokenizer.encode("<|im_start|>").unwrap()[0]);
    let wanting = |id| Request::ids([3, 4, 5]).logit_bias([(id, 100.0)]);
    for (settings, request, tokens) in [
        (json!({"min_new_tokens": 4, "min_length": 30}), wanting(ends), 5),
        (json!({"min_length": 5}), wanting(ends), 3),
        (json!({"min_length": 2}), wanting(ends), 1),
        (json!({"min_new_tokens": 4}), wanting(ends).min_tokens(0), 1),
        (json!({"min_new_tokens": 4}), wanting(ends).max_tokens(2), 2),
        (json!({"max_length": 7}), wanting(opens), 4),
        (json!({"max_length": 7, "max_new_tokens": 6}), wanting(opens), 6),
        (json!({"max_length": 7}), wanting(opens).max_tokens(9), 9),
        (json!({"max_length": 3, "min_new_tokens": 2}), wanting(ends), 3),
        (json!({"max_length": 20, "min_new_tokens": 20}), wanting(ends), 21),
        (json!({"stop_strings": "<|im_start|>"}), wanting(opens).max_tokens(9), 1),
    ] {
        assert_eq!(run(settings.clone(), request).token_ids.len(), tokens, "{settings}");
    }

    let repeating = wanting(tokenizer.encode("a").unwrap()[0]).max_tokens(5);
    for (request, tokens, text) in [
        (repeating.clone(), 3, ""),
        (repeating.clone().stop_strings(["b"]), 3, ""),
        (repeating.ignore_eos(true), 5, "aaaaa"),
    ] {
        let output = run(json!({"stop_strings": ["", "aaa"]}), request);
        assert_eq!((output.token_ids.len(), output.text.as_str()), (tokens, text));
    }
}
