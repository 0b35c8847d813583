//! Quantising a float checkpoint: `--quantize`, the `quantize` command and their library forms.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;

use ascend_llm::checkpoint::{Checkpoint, IntType, Overrides, Quantization};
use ascend_llm::{Engine, Request};
use serde_json::Value;

use crate::cli::{self, Run};
use crate::common::{self, TINY};
use crate::sharding;

const FRANCE: &str = "The capital of France is";

fn quantize(model: impl AsRef<Path>, to: &str, out: impl AsRef<Path>) -> Run {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ascend-llm"));
    command.args(["quantize", "--to", to]).arg("--model").arg(model.as_ref()).arg("--out").arg(out.as_ref());
    command.output().unwrap().into()
}

fn names(dir: impl AsRef<Path>) -> Vec<String> {
    let mut names: Vec<_> =
        fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

fn logprobs(model: impl AsRef<Path>, quantize: Option<IntType>) -> Vec<f32> {
    let device = common::device_with_memory(common::ROOMY);
    let mut builder = Engine::builder(model.as_ref()).on_device(device.clone()).kv_blocks(1);
    if let Some(int) = quantize {
        builder = builder.quantize(int);
    }
    let engine = builder.build().unwrap();
    engine.score(Request::ids((0..48).map(|at| at * at * 31 % 500).collect::<Vec<u32>>())).unwrap().logprobs
}

/// Checks that the files give what quantising while loading gives, and that this is near the float model.
pub fn check_round_trip(model: &Path) {
    let float = logprobs(model, None);
    let [int8, int4] = [IntType::Int8, IntType::Int4].map(|int| {
        let out = tempfile::tempdir().unwrap();
        let mut progress = (0, 1);
        let quantization = Quantization::new(model, int).max_shard_bytes(150_000);
        let bytes = quantization.on_progress(|done, total| progress = (done, total)).write(out.path()).unwrap();
        assert_eq!(progress, (bytes, bytes));
        let shards = names(out.path()).into_iter().filter(|name| name.ends_with(".safetensors"));
        let header =
            |name| safetensors::SafeTensors::read_metadata(&fs::read(out.path().join(name)).unwrap()).unwrap().1;
        assert_eq!(shards.map(|name| header(name).data_len() as u64).sum::<u64>(), bytes);
        assert!(out.path().join("model.safetensors.index.json").exists());
        let written = logprobs(out.path(), None);
        assert_eq!(written, logprobs(model, Some(int)), "{}, {int:?}", model.display());
        common::relative_l2(&written, &float)
    });
    assert!(0.0 < int8 && int8 < 0.03 && int8 < int4 && int4 < 0.2, "{}: {int8} and {int4}", model.display());
}

#[test]
fn written_files_and_quantising_while_loading_give_the_same_model() {
    check_round_trip(Path::new(TINY));
}

#[test]
#[ignore = "needs the output of scripts/make_random_models.py in ASCEND_LLM_RANDOM_MODELS"]
fn every_layout_of_float_checkpoint_can_be_quantised() {
    for model in common::random_models() {
        if !model.ends_with("deepseek") {
            check_round_trip(&model);
            continue;
        }
        // Its MTP layer is all NaN, so that reading it shows. `quantize` keeps such a layer, and so must refuse this one.
        let (mtp, copy, out) = ("model.layers.3.", common::copy_of(&model), tempfile::tempdir().unwrap());
        let refusal = Quantization::new(&model, IntType::Int8).write(out.path()).unwrap_err().to_string();
        assert!(refusal.contains(mtp) && refusal.contains("NaN"), "{refusal}");
        let bytes = fs::read(model.join("model.safetensors")).unwrap();
        let mut tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap().tensors();
        tensors.retain(|(name, _)| !name.starts_with(mtp));
        fs::write(copy.path().join("model.safetensors"), safetensors::serialize(tensors, None).unwrap()).unwrap();
        check_round_trip(copy.path());
    }
}

/// Four ranks split the experts' groups of 32.
#[test]
fn ranks_that_quantise_their_own_shares_get_the_written_integers() {
    let out = tempfile::tempdir().unwrap();
    Quantization::new(TINY, IntType::Int4).write(out.path()).unwrap();
    let overrides = Overrides::new().quantize(IntType::Int4);
    let checkpoints = [Checkpoint::open_with(TINY, &overrides), Checkpoint::open(out.path())];
    let [while_loading, written] = checkpoints.map(Result::unwrap).map(|checkpoint| {
        common::with_cpu_devices(common::strict_options(), 4, |devices, _| {
            sharding::on_ranks(devices, |stream, rank| {
                sharding::logits(&sharding::load(stream, &checkpoint, rank), &[5, 80, 300, 7, 412])
            })
        })
    });
    assert_eq!(while_loading, written);
}

#[test]
fn the_command_writes_a_model_that_can_chat_and_is_not_quantised_again() {
    let scratch = tempfile::tempdir().unwrap();
    let out = scratch.path().join("new/tiny-int4");
    assert_eq!(quantize(TINY, "int4", &out).succeeds().stdout, "");
    assert_eq!(names(&out), names(TINY));
    let permissions = |dir: &Path| fs::metadata(dir).unwrap().permissions();
    assert_eq!(permissions(&out), permissions(out.parent().unwrap()), "it is as readable as any new folder");
    let question = ["--chat", "--prompt", "What is the capital of Japan?", "--temperature", "0"];
    assert!(cli::run("generate", &out, &question).succeeds().stdout.contains("Tokyo"));

    quantize(&out, "int8", scratch.path().join("new/again")).fails_with("quantising a quantised checkpoint");
    cli::run("score", &out, &["--prompt", FRANCE, "--quantize", "int8"]).fails_with("quantising a quantised");
    assert_eq!(names(scratch.path().join("new")), ["tiny-int4"]);
}

#[test]
fn the_command_overwrites_nothing() {
    let (model, scratch) = (common::copy_of_tiny(), tempfile::tempdir().unwrap());
    let at = |name: &str| scratch.path().join(name);
    symlink(model.path(), at("link")).unwrap();
    symlink(at("gone"), at("dangling")).unwrap();
    fs::write(at("file"), "kept").unwrap();
    for (input, out, problem) in [
        (model.path().to_owned(), model.path().to_owned(), "is the model being quantised"),
        (model.path().into(), at("link"), "is the model being quantised"),
        (at("link"), model.path().join("."), "is the model being quantised"),
        (at("link"), scratch.path().into(), "is not empty"),
        (at("link"), at("file"), "is not a folder"),
        (at("link"), at("file/below"), "cannot write"),
        (at("link"), at("dangling"), "is a link to nothing"),
    ] {
        quantize(input, "int8", out).fails_with(problem);
    }
    assert_eq!(quantize(TINY, "int2", at("out")).status, Some(2));
    assert!(Quantization::new(TINY, IntType::Int2).write(at("out")).unwrap_err().to_string().contains("int2"));
    assert_eq!(names(scratch.path()), ["dangling", "file", "link"]);
    assert_eq!(names(model.path()), names(TINY));
}

#[test]
fn a_folder_that_exists_is_filled_and_not_replaced() {
    let out = tempfile::tempdir().unwrap();
    fs::set_permissions(&out, fs::Permissions::from_mode(0o700)).unwrap();
    let identity = || fs::metadata(&out).map(|folder| (folder.ino(), folder.mode())).unwrap();
    let before = identity();
    Quantization::new(TINY, IntType::Int8).write(&out).unwrap();
    assert_eq!((identity(), names(&out)), (before, names(TINY)));
}

#[test]
fn a_file_that_appears_in_the_output_meanwhile_is_kept() {
    let out = tempfile::tempdir().unwrap();
    let theirs = out.path().join("config.json");
    let quantization = Quantization::new(TINY, IntType::Int8).on_progress(|_, _| fs::write(&theirs, "kept").unwrap());
    assert!(quantization.write(&out).unwrap_err().to_string().contains("is not empty"));
    assert_eq!((names(&out), fs::read(&theirs).unwrap()), (vec!["config.json".into()], b"kept".into()));
}

#[test]
fn licences_are_copied_under_any_usual_name() {
    let (model, out) = (common::copy_of_tiny(), tempfile::tempdir().unwrap());
    let terms =
        ["LICENSE.txt", "Licence.md", "MODEL_LICENSE", "NOTICE", "COPYING", "USE_POLICY.md", "LICENSES/data/MIT.txt"];
    fs::create_dir_all(model.path().join("LICENSES/data")).unwrap();
    std::os::unix::fs::symlink("..", model.path().join("LICENSES/data/up")).unwrap();
    terms.iter().chain(&["optimizer.pt"]).for_each(|name| fs::write(model.path().join(name), name).unwrap());
    Quantization::new(model.path(), IntType::Int8).write(&out).unwrap();
    assert_eq!(terms.map(|name| fs::read_to_string(out.path().join(name)).unwrap()), terms);
    assert!(!out.path().join("optimizer.pt").exists());
}

#[test]
fn a_weight_that_is_not_finite_is_named_and_leaves_nothing_behind() {
    let (model, scratch) = (common::copy_of_tiny(), tempfile::tempdir().unwrap());
    let (name, path) = ("model.layers.3.self_attn.v_proj.weight", model.path().join("model.safetensors"));
    let mut file = fs::read(&path).unwrap();
    let (header_len, header) = safetensors::SafeTensors::read_metadata(&file).unwrap();
    let end = 8 + header_len + header.info(name).unwrap().data_offsets.1;
    file[end - 2..end].copy_from_slice(&half::bf16::NAN.to_le_bytes());
    fs::write(path, file).unwrap();
    quantize(model.path(), "int4", scratch.path().join("out")).fails_with(name);
    assert_eq!(names(scratch.path()), [""; 0]);
    cli::run("score", model.path(), &["--prompt", FRANCE, "--quantize", "int8"]).fails_with(name);
}

#[test]
fn validate_shows_the_error_that_quantisation_adds_to_each_layer() {
    let golden = common::repository_path("test-data/golden/tiny-qwen3-moe.safetensors");
    let [float, int8, int4] = [&[][..], &["--quantize", "int8"], &["--quantize", "int4"]].map(|flags| {
        let run = cli::run("validate", TINY, &[&["--golden", golden.to_str().unwrap(), "--json"], flags].concat());
        serde_json::from_str::<Value>(&run.stdout).expect(&run.stderr)
    });
    for layer in 0..4 {
        let errors = |module: &str| {
            let name = format!("model.layers.{layer}.{module}");
            [&float, &int8, &int4].map(|report| {
                let tap = report["taps"].as_array().unwrap().iter().find(|tap| tap["name"] == name).expect(&name);
                tap["isolated"]["relative_l2"].as_f64().unwrap()
            })
        };
        for module in ["self_attn.q_proj", "self_attn.o_proj", "mlp"] {
            let [float, int8, int4] = errors(module);
            assert!(float < int8 && 3.0 * int8 < int4 && int4 < 0.2, "{layer}, {module}: {float}, {int8}, {int4}");
        }
        let [float, _, int4] = errors("input_layernorm");
        assert_eq!(float, int4, "a norm is not quantised, and is fed the golden input");
    }
}
