//! A few of transformers' module outputs, with no floors, against sound cards and cards with a fault below the ABI.
//! Files that PyTorch itself writes are in `scripts/tests/test_other_tensors.py`.

use safetensors::tensor::TensorView;
use tempfile::NamedTempFile;

use crate::acl::{DType, Device, faulty};
use crate::checkpoint::Checkpoint;
use crate::validate::reference::{Dump, Reference};
use crate::validate::{Report, Validation, Verdict};

const TINY: &str = "test-data/tiny-qwen3-moe";
const TOKENS: usize = 16;

fn dump() -> Dump {
    Dump::open("test-data/golden/tiny-qwen3-moe.safetensors".as_ref()).unwrap()
}

fn in_each_layer(modules: &[&str]) -> Vec<String> {
    (0..4).flat_map(|layer| modules.iter().map(move |module| format!("model.layers.{layer}{module}"))).collect()
}

/// With a batch axis, and without the tokens.
fn hooked(modules: &[String], edit: impl Fn(&mut Vec<f32>)) -> NamedTempFile {
    let tensors = Vec::from_iter(modules.iter().map(|module| {
        let tap = if module.ends_with("self_attn") { format!("{module}.o_proj") } else { module.clone() };
        let mut values = dump().rows(&tap, 0..TOKENS).unwrap();
        edit(&mut values);
        let dtype = if tap.ends_with(".expert_ids") { DType::I32 } else { DType::F32 };
        (module, dtype.to_stored(), vec![1, TOKENS, values.len() / TOKENS], dtype.encode(&values))
    }));
    let views = tensors
        .iter()
        .map(|(name, dtype, shape, bytes)| (*name, TensorView::new(*dtype, shape.clone(), bytes).unwrap()));
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, safetensors::serialize(views, None).unwrap()).unwrap();
    file
}

fn validation(file: &NamedTempFile) -> Validation {
    Validation::new(TINY, file.path()).prompt_ids(dump().token_ids())
}

fn validate(modules: &[String], device: &Device) -> Report {
    validation(&hooked(modules, |_| {})).run(device).unwrap()
}

fn sound() -> Device {
    faulty::lacking(&[])
}

#[test]
fn any_subset_passes_and_a_tie_is_a_tie() {
    let mut ties = 0;
    for modules in [
        in_each_layer(&[".input_layernorm", ".self_attn", ".post_attention_layernorm", ".mlp"]),
        in_each_layer(&[".input_layernorm"]),
        vec!["model.embed_tokens".into(), "model.layers.1".into()],
        // Here the first search keeps a wrong choice for one token, for the effect of an earlier token's right one.
        vec!["model.layers.3".into()],
        vec!["lm_head".into()],
    ] {
        let report = validate(&modules, &sound());
        assert!(report.passed(), "{report}");
        let (tied, listed): (Vec<_>, Vec<_>) = report.taps.iter().partition(|tap| tap.verdict() == Verdict::NearTie);
        assert_eq!(Vec::from_iter(listed.iter().map(|tap| tap.name.clone())), modules);
        // Floors that are far too high would pass too.
        assert!(listed.last().unwrap().isolated.as_ref().unwrap().ratio().unwrap() > 0.4, "{report}");
        ties += tied.len();
    }
    assert!(ties > 0);
}

#[test]
fn a_fault_of_the_card_is_found_where_it_is() {
    let modules = in_each_layer(&[".self_attn", ".mlp"]);
    let report = validate(&modules, &faulty::wrong_epsilon());
    assert_eq!(report.first_failure().unwrap().name, "model.layers.0.input_layernorm", "{report}");

    let (checkpoint, block) = (Checkpoint::open(TINY).unwrap(), "model.layers.2.mlp");
    let expert = dump().row(&format!("{block}.expert_ids"), 0).unwrap()[0] as usize;
    let weight = checkpoint.weights().get(&format!("{block}.experts.{expert}.down_proj.weight")).unwrap();
    let wrong = Vec::from_iter(DType::Bf16.decode(weight.bytes()).into_iter().map(|value| value * 0.85));
    let report = validate(&modules, &faulty::wrong_upload(weight.bytes(), &DType::Bf16.encode(&wrong)));
    let first = report.first_failure().unwrap();
    assert_eq!((first.name.as_str(), first.isolated.clone().unwrap().worst.unwrap().expert), (block, Some(expert)));
}

/// The twin agrees with the card here, so only the file can show it.
#[test]
fn one_token_that_differs_from_the_file_fails_and_is_no_tie() {
    for module in ["model.layers.1.self_attn", "model.layers.3.mlp"] {
        let file = hooked(&[module.into()], |values| values[5 * 128..6 * 128].iter_mut().for_each(|x| *x *= 1.3));
        let report = validation(&file).run(&sound()).unwrap();
        let first = report.first_failure().unwrap();
        assert_eq!((first.name.as_str(), first.isolated.clone().unwrap().worst.unwrap().token), (module, 5));
    }
}

#[test]
fn experts_that_the_files_own_logits_rule_out_are_no_tie() {
    let modules = ["model.layers.0.mlp.gate".to_owned(), "model.layers.0.mlp.expert_ids".to_owned()];
    let report = validate(&modules, &sound());
    assert!(report.passed() && report.unused.is_empty(), "{report}");
    // The ids are the tensor with two values for each token.
    let file = hooked(&modules, |values| {
        if values.len() == 2 * TOKENS {
            values.iter_mut().for_each(|id| *id = (*id + 1.0) % 8.0);
        }
    });
    let error = validation(&file).run(&sound()).unwrap_err().to_string();
    assert!(error.contains("do not have the largest of its router's logits"), "{error}");
}

#[test]
fn chosen_layers_start_from_their_input() {
    let file = hooked(&in_each_layer(&[""]), |_| {});
    let report = validation(&file).layers([2]).run(&sound()).unwrap();
    assert!(report.passed() && report.taps.iter().all(|tap| tap.layer == Some(2)), "{report}");
}

#[test]
fn tensors_that_cannot_serve_are_refused() {
    let modules = ["model.layers.0.mlp".to_owned()];
    let (file, with_nan) = (hooked(&modules, |_| {}), hooked(&modules, |values| values[7] = f32::NAN));
    for (validation, expected) in [
        (Validation::new(TINY, file.path()), "has no `input_ids`"),
        (
            validation(&file).prompt_ids([1, 2]),
            "as f32 [1, 16, 128], but the model computes 128 floats for each of the 2",
        ),
        (validation(&file).prompt_ids([768]), "outside the model's vocabulary"),
        (validation(&file).layers([1]), "no tensor of the chosen layers"),
        (validation(&with_nan), "NaN or infinite"),
    ] {
        let error = validation.run(&sound()).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}
