//! Weights in FRACTAL_NZ and the fused W8A8 operators, against their plain twins.

use std::fs;
use std::path::Path;
use std::process::Command;

use acl_cpu::{Fault, Options, Profile};
use ascend_llm::acl::{Case, Operator, Stream, Tensor};
use ascend_llm::checkpoint::Checkpoint;
use ascend_llm::model::{Batch, Model};
use ascend_llm::validate::{AgainstCpu, Validation};
use ascend_llm::{Engine, EngineBuilder, Request};
use serde_json::Value;

use crate::checkpoint_fixture::{Folder, assert_refused};
use crate::common::{self, TINY};
use crate::hybrid_fixture::{self, Kind};
use crate::quantised_fixture::{Files, Style, Twins};
use crate::quantised_ranks::INT8_INPUTS;
use crate::random_head::{random_head, with_mtp};
use crate::sharding::{load, logits, on_ranks};
use crate::{deepseek, engine, granite};

use Operator::*;

const TOKENS: [u32; 6] = [3, 49, 17, 0, 25, 8];
const GOLDEN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/test-data/golden/tiny-qwen3-moe.safetensors");

fn options(prefers_nz: bool) -> Options {
    common::strict_options().profile(Profile::Current).prefers_nz(prefers_nz)
}

/// Huawei's recipe: static attention after a norm with a bias. The other norms have none, and MLPs are dynamic.
fn w8a8() -> Twins {
    let mut twins = Twins::new(64, Value::Null, |path| match path {
        _ if path.contains("self_attn") => Style::SlimStatic(1.0 / 32.0),
        _ if path.ends_with("_proj") => Style::SlimDynamic,
        _ => Style::Float,
    });
    twins.quantised.0.retain(|name, _| !name.ends_with("norm.bias") || name.contains("input_layernorm"));
    twins
}

/// The logits of `model` on a device that refuses some operators, and how often one step calls each of `counted`.
fn run<const N: usize>(
    model: &Path,
    options: Options,
    refused: &[Operator],
    counted: [Operator; N],
) -> (Vec<f32>, [u64; N]) {
    let device = common::cpu_device(options);
    let inject = |fault| device.cpu.as_ref().unwrap().inject(fault).unwrap();
    let _refusals = Vec::from_iter(
        refused.iter().map(|operator| inject(Fault::call(&format!("{operator}GetWorkspaceSize")).lasting())),
    );
    let model = Model::load(&Stream::new(&device).unwrap(), &Checkpoint::open(model).unwrap(), &mut |_, _| {}).unwrap();
    let counters = counted.map(|operator| inject(Fault::task(operator.name()).after(u64::MAX)));
    (logits(&model, &TOKENS), counters.map(|counter| counter.matches()))
}

#[test]
fn tiles_give_the_bits_of_plain_floats_and_only_where_they_are_wanted() {
    let counted = [MatmulWeightNz, GroupedMatmulWeightNz, Matmul, GroupedMatmulV4];
    let (expected, calls) = run(Path::new(TINY), options(false), &[], counted);
    assert_eq!(calls, [0, 0, 13, 8]);
    // A router's eight outputs are less than a tile.
    assert_eq!(run(Path::new(TINY), options(true), &[], counted), (expected.clone(), [9, 8, 4, 0]));
    assert_eq!(run(Path::new(TINY), options(true), &[MatmulWeightNz], counted), (expected, [0, 8, 13, 0]));
}

#[test]
fn each_weight_that_is_not_whole_tiles_stays_plain() {
    // Gate and up are 80 outputs, and down has 40 inputs. The head has 50 outputs, and the router 4.
    let folder = Twins::new(40, Value::Null, |_| Style::Float).float_folder();
    let counted = [MatmulWeightNz, GroupedMatmulWeightNz, Matmul, GroupedMatmulV4];
    let (expected, _) = run(folder.path(), options(false), &[], counted);
    assert_eq!(run(folder.path(), options(true), &[], counted), (expected, [6, 1, 2, 1]));
}

#[test]
fn w8a8_takes_each_fast_path_that_the_device_does() {
    let twins = w8a8();
    let (folder, (expected, [])) =
        (twins.quantised_folder(), run(twins.float_folder().path(), options(false), &[], []));
    let fused = [AddRmsNormQuantV2, AddRmsNormDynamicQuant, GroupedMatmulSwigluQuantWeightNZ];
    let counted =
        [QuantMatmulWeightNz, GroupedMatmulWeightNz, fused[0], fused[1], fused[2], AscendQuantV3, DynamicQuant, SwiGlu];
    let mut results = Vec::new();
    for (options, refused, calls) in [
        (options(true), &[][..], [6, 1, 1, 1, 1, 3, 1, 1]),
        (options(false), &[], [0, 0, 1, 1, 0, 3, 2, 2]),
        (options(true), &[GroupedMatmulWeightNz], [6, 0, 1, 1, 0, 3, 2, 2]),
        (options(true), &fused, [6, 2, 0, 0, 0, 4, 3, 2]),
        (options(true).profile(Profile::Cann8_1), &[], [6, 0, 0, 1, 0, 4, 3, 2]),
    ] {
        let (got, made) = run(folder.path(), options, refused, counted);
        let error = common::relative_l2(&got, &expected);
        assert!(made == calls && error < INT8_INPUTS, "{made:?} in place of {calls:?}, and an error of {error}");
        results.push(got);
    }
    assert_eq!(results[1], results[2], "tiles alone change no bit");
}

#[test]
fn static_norms_fuse_in_f16_and_without_a_bias() {
    let mut twins = Twins::new(64, Value::Null, |path| match path {
        _ if path.contains("0.mlp") => Style::SlimStatic(1.0 / 32.0),
        _ => Style::Float,
    });
    twins.quantised.0.retain(|name, _| !name.ends_with("norm.bias"));
    let (expected, []) = run(twins.float_folder().path(), options(false), &[], []);
    let (in_bf16, embedding) = (twins.quantised_folder(), "model.embed_tokens.weight");
    let (_, shape, bytes) = twins.quantised.0[embedding].clone();
    let halves = bytes.chunks(2).map(|pair| half::f16::from_f32(half::bf16::from_le_bytes([pair[0], pair[1]]).into()));
    twins.quantised.put(embedding.into(), safetensors::Dtype::F16, &shape, &Vec::from_iter(halves));
    let in_f16 = twins.quantised_folder();
    common::edit_config(in_f16.path(), "dtype", "float16");
    common::edit_config(in_f16.path(), "torch_dtype", "float16");
    let [bf16, f16] = [in_bf16, in_f16].map(|folder| {
        let (got, calls) = run(folder.path(), options(true), &[], [AddRmsNormQuant, QuantMatmulWeightNz]);
        assert_eq!(calls, [1, 2]);
        assert!(common::relative_l2(&got, &expected) < INT8_INPUTS);
        got
    });
    assert_ne!(bf16, f16);
}

#[test]
fn ranks_tile_their_own_shares() {
    let twins = w8a8();
    let (folder, (expected, [])) =
        (twins.quantised_folder(), run(twins.float_folder().path(), options(false), &[], []));
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    for expert_parallel in [false, true] {
        common::with_cpu_devices(options(true), 2, |devices, instance| {
            let fused = instance.inject(Fault::task(GroupedMatmulSwigluQuantWeightNZ.name()).after(u64::MAX)).unwrap();
            let results = on_ranks(devices, |stream, sharding| {
                logits(&load(stream, &checkpoint, sharding.expert_parallel(expert_parallel)), &TOKENS)
            });
            let error = common::relative_l2(&results[0], &expected);
            assert!(error < INT8_INPUTS, "expert parallel {expert_parallel}: {error}");
            assert_eq!(fused.matches(), 4, "each rank's trial and step");
        });
    }
}

#[test]
fn an_observer_sees_and_replaces_the_floats_of_a_norm_that_would_be_fused() {
    let (folder, device) = (w8a8().quantised_folder(), common::cpu_device(options(false)));
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    let model = Model::load(&Stream::new(&device).unwrap(), &checkpoint, &mut |_, _| {}).unwrap();
    let (mut batch, mut gate_up) = (Batch::new(), Vec::new());
    batch.push(&TOKENS, 0, &[0], 1);
    let mut observer = |name: &str, tensor: Tensor| {
        match name {
            "model.layers.0.post_attention_layernorm" => {
                assert_eq!(tensor.dtype(), ascend_llm::acl::DType::Bf16);
                tensor.zero()?;
            }
            "model.layers.0.mlp.gate_up_proj" => gate_up = tensor.to_f32()?,
            _ => {}
        }
        Ok(tensor)
    };
    model.forward_observed(&batch, &mut model.new_cache(1).unwrap(), &mut observer).unwrap();
    assert_eq!(gate_up, vec![0.0; TOKENS.len() * 2 * 192]);
}

#[test]
fn tiles_are_reloaded_in_place_under_their_graphs() {
    let (mut twins, device) = (w8a8(), common::cpu_device(options(true)));
    let old = twins.quantised_folder();
    for (name, (_, _, bytes)) in twins.quantised.0.iter_mut().filter(|(name, _)| name.contains("mlp.experts")) {
        bytes.rotate_left(if name.ends_with("weight") { 7 } else { 0 });
    }
    let new = twins.quantised_folder();
    let build = |folder: &Folder, eager| {
        let builder = Engine::builder(folder.path()).on_device((*device).clone()).kv_blocks(2).max_model_len(16);
        builder.max_batch(1).eager(eager).require_tokenizer(false).build().unwrap()
    };
    let answer = |engine: &Engine| {
        let request = Request::ids(TOKENS).temperature(0.0).ignore_eos(true).max_tokens(4).logprobs(1);
        engine.submit(request).unwrap().wait().unwrap()
    };
    let (expected, engine) = (answer(&build(&new, true)), build(&old, false));
    assert_ne!(answer(&engine), expected);
    let before = device.counters();
    engine.reload(new.path()).unwrap();
    assert_eq!(device.counters().device_allocations, before.device_allocations);
    assert_eq!(answer(&engine), expected);
    assert!(device.counters().graph_replays > before.graph_replays);

    // The tensors have the same shapes in the same order, but the second is now a norm's weight and the third its bias.
    let mut with_bias_on = |norm: &str| {
        twins.quantised.0.retain(|name, _| !name.ends_with("_norm.bias"));
        twins.quantised.put_bf16(format!("model.layers.0.self_attn.{norm}.bias"), &[64], &[0.5; 64]);
        twins.quantised_folder()
    };
    let (on_queries, on_keys) = (with_bias_on("q_norm"), with_bias_on("k_norm"));
    assert_refused(build(&on_queries, true).reload(on_keys.path()), &["differ in their biases"]);
}

/// A copy of `model` with other values in every matrix.
fn with_other_matrices(model: &Path) -> tempfile::TempDir {
    const FILE: &str = "model.safetensors";
    let (copy, folder, mut files) = (common::copy_of(model), Folder::new(), Files::read(&model.join(FILE)));
    files.0.values_mut().filter(|(_, shape, _)| shape.len() > 1).for_each(|(_, _, bytes)| bytes.rotate_left(4));
    files.write(&folder, FILE);
    fs::copy(folder.path().join(FILE), copy.path().join(FILE)).unwrap();
    copy
}

/// An engine that drafts in graphs gives the same bits with tiles as without, before a reload and after. The referee
/// then sees the products by tiles.
fn check_a_cards_path(model: &Path, ranks: usize, configure: impl Fn(EngineBuilder) -> EngineBuilder) {
    let (tiled, earlier) = ([MatmulWeightNz, GroupedMatmulWeightNz], with_other_matrices(model));
    let [expected, got] = [false, true].map(|prefers_nz| {
        common::with_cpu_devices_of(options(prefers_nz).memory(ranks * common::ROOMY), ranks, |devices, instance| {
            let builder = Engine::builder(earlier.path()).on_devices(devices.to_vec()).require_tokenizer(false);
            let builder = builder.deterministic(true).speculate(2).max_model_len(32).max_batch(1).kv_blocks(8);
            let engine = configure(builder).build().unwrap();
            let answer = || engine::run(&engine, engine::greedy(Request::ids(TOKENS), 7).logprobs(1));
            let before = answer();
            engine.reload(model).unwrap();
            let calls = tiled.map(|operator| instance.inject(Fault::task(operator.name()).after(u64::MAX)).unwrap());
            let (replays, after) = (devices[0].counters().graph_replays, answer());
            assert_eq!(calls.map(|calls| calls.matches() > 0), [prefers_nz; 2]);
            assert!(devices[0].counters().graph_replays > replays && engine.stats().drafted_tokens > 0);
            [before, after]
        })
    });
    assert_ne!(expected[0], expected[1]);
    assert_eq!(got, expected);

    let agreement = AgainstCpu::new().run(&Checkpoint::open(model).unwrap(), &common::cpu_device(options(true)));
    let agreement = agreement.unwrap();
    let was_seen = |operator: Operator| agreement.operators.iter().any(|row| row.operator == operator.name());
    assert!(agreement.passed && tiled.into_iter().all(was_seen), "{agreement}");
}

#[test]
fn a_hybrid_and_its_mtp_layer_take_tiles() {
    check_a_cards_path(with_mtp(hybrid_fixture::write(Kind::Moe).path()).path(), 1, |builder| builder);
}

#[test]
fn latent_attention_and_its_mtp_layer_take_tiles() {
    check_a_cards_path(with_mtp(deepseek::model().path()).path(), 2, |builder| builder.expert_parallel(true));
}

#[test]
fn granite_and_an_eagle3_head_take_tiles() {
    let [model, _] = granite::twins(granite::RELEASED);
    let head = random_head(model.path(), 0);
    check_a_cards_path(model.path(), 2, |builder| builder.draft_model(head.path()));
}

#[test]
fn validate_passes_and_referees_every_fast_path() {
    let device = common::cpu_device(options(true));
    let report = Validation::new(TINY, GOLDEN).layers([0]).run(&device).unwrap();
    assert!(report.passed(), "{report}");

    let folder = w8a8().quantised_folder();
    let agreement = AgainstCpu::new().run(&Checkpoint::open(folder.path()).unwrap(), &device).unwrap();
    assert!(agreement.passed, "{agreement}");
    for operator in [
        QuantMatmulWeightNz,
        GroupedMatmulWeightNz,
        GroupedMatmulSwigluQuantWeightNZ,
        AddRmsNormQuantV2,
        AddRmsNormDynamicQuant,
    ] {
        assert!(agreement.operators.iter().any(|row| row.operator == operator.name()), "{operator}: {agreement}");
    }
}

/// Runs the command in `folder`, on a device on which `operator` writes nothing.
#[track_caller]
fn assert_prints(folder: &Path, operator: Operator, arguments: &[&str], passes: bool, words: &[&str]) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ascend-llm"));
    command.args(arguments).args(["--device", "cpu"]).current_dir(folder).env("ACL_CPU_PROFILE", "current");
    let output = command.env("ACL_CPU_PREFERS_NZ", "1").env("ACL_CPU_PLANT", format!("wrong:{operator}")).output();
    let output = output.unwrap();
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.success() == passes && words.iter().all(|words| printed.contains(words)), "{printed}");
}

#[test]
fn a_wrong_product_by_tiles_is_passed_over_by_the_engine_and_found_by_the_tools() {
    let folder = tempfile::tempdir().unwrap();
    let prints = |arguments, passes, words| assert_prints(folder.path(), MatmulWeightNz, arguments, passes, words);
    let generate = ["generate", "--model", TINY, "--prompt", "The capital of France is", "--temperature", "0"];
    prints(&generate[..], true, &["Paris", "not using aclnnMatmulWeightNz for floats [1024, 128]"][..]);
    let validate = ["validate", "--model", TINY, "--layers", "0", "--golden", GOLDEN];
    prints(&validate, false, &["first at model.layers.0.self_attn.q_proj"]);
    prints(&["doctor"], false, &["aclnnMatmulWeightNz.bf16", "will not use aclnnMatmulWeightNz for floats"]);
}

#[test]
fn a_wrong_call_on_tiles_is_saved_as_a_small_case() {
    let (quantised, device) = (w8a8().quantised_folder(), common::cpu_device(options(false)));
    for (operator, model, weight_bytes) in [
        (MatmulWeightNz, TINY, 1024 * 128 * 2),
        (GroupedMatmulWeightNz, TINY, 8 * 128 * 128 * 2),
        (GroupedMatmulSwigluQuantWeightNZ, quantised.path().to_str().unwrap(), 4 * 128 * 256),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let arguments = ["validate", "--model", model, "--against", "cpu", "--prompt-ids", "3,49,17"];
        assert_prints(folder.path(), operator, &arguments, false, &["in NZ"]);
        let file = folder.path().join("ascend-llm-case.safetensors");
        assert!(file.metadata().unwrap().len() < weight_bytes / 2, "{operator} has all of its weight");
        let case = Case::read(file).unwrap();
        assert_eq!((case.operator(), case.check(&Stream::new(&device).unwrap()).unwrap()), (operator, 0.0));
    }
}

#[test]
fn the_referee_finds_a_wrong_fused_norm_between_two_layers() {
    let (folder, model) = (tempfile::tempdir().unwrap(), w8a8().quantised_folder());
    let arguments = ["validate", "--model", model.path().to_str().unwrap(), "--against", "cpu"];
    assert_prints(folder.path(), AddRmsNormQuantV2, &arguments, false, &["model.layers.1.self_attn", "x1: bf16"]);
}
