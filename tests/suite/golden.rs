//! `Golden`, as a test in another crate uses it.

use std::path::Path;

use ascend_llm::Result;
use ascend_llm::acl::{DType, Tensor, ops};
use ascend_llm::layers::{Attention, Backdrop, Batch, RmsNorm, SparseMoe};
use ascend_llm::validate::{Golden, Report, Verdict};

use crate::common::{self, TINY};
use crate::validate::{GOLDEN, perturb, tiny_with};

fn with_verdict(report: &Report, verdict: Verdict) -> Vec<&str> {
    report.taps().iter().filter(|tap| tap.verdict() == verdict).map(|tap| tap.name.as_str()).collect()
}

#[test]
fn our_experts_pass_with_no_code_about_ties() -> Result<()> {
    let golden = Golden::open(TINY, GOLDEN)?;
    let mut ties = 0;
    for path in (0..4).map(|layer| format!("model.layers.{layer}.mlp")) {
        let experts = SparseMoe::load(&golden.loader()?, &path)?;
        let report = golden.check(&path, |step, x| experts.forward(step, x))?;
        assert!(report.passed() && report.taps().len() == 4, "{report}");
        assert_eq!(report.device(), golden.loader()?.stream().device().to_string());
        ties += with_verdict(&report, Verdict::NearTie).len();
    }
    assert!(ties > 0, "the dump no longer has a tie");
    Ok(())
}

/// Stands for a layer of someone's own that taps nothing: ours, on steps that nobody observes.
fn check_untapped(model: &Path, path: &str) -> Result<Report> {
    let device = common::device();
    let golden = Golden::open_on(&device, model, GOLDEN)?;
    let (loader, mut cache, mut past) = (golden.loader()?, golden.cache()?, 0);
    let backdrop = Backdrop::new(&loader)?;
    golden.check(path, |_, x| {
        let (mut batch, tokens) = (Batch::new(), x.shape()[0]);
        batch.push(&vec![0; tokens], past, &[0], tokens);
        past += tokens;
        if path.ends_with("mlp") {
            SparseMoe::load(&loader, path)?.forward(&backdrop.step(&batch)?, x)
        } else {
            Attention::load(&loader, path)?.forward(&backdrop.step(&batch)?, x, &mut cache)
        }
    })
}

#[test]
fn a_layer_that_taps_nothing_passes_and_its_tie_is_reported() -> Result<()> {
    let mut ties = 0;
    for layer in 0..4 {
        for module in ["self_attn", "mlp"] {
            let report = check_untapped(TINY.as_ref(), &format!("model.layers.{layer}.{module}"))?;
            assert!(report.passed() && report.taps().len() == 1, "{report}");
            // A floor that is far too high would pass too.
            assert!(report.taps()[0].isolated.as_ref().unwrap().ratio().unwrap() > 0.4, "{report}");
            ties += with_verdict(&report, Verdict::NearTie).len();
        }
    }
    assert!(ties > 0);
    Ok(())
}

#[test]
fn a_faulty_layer_that_taps_nothing_fails() -> Result<()> {
    for (module, weight) in [("self_attn", "v_proj"), ("mlp", "experts.3.down_proj")] {
        let path = format!("model.layers.2.{module}");
        let report = check_untapped(tiny_with(&format!("{path}.{weight}"), perturb(0.15)).path(), &path)?;
        assert!(!report.passed(), "{report}");
    }
    Ok(())
}

#[test]
fn what_is_returned_counts_and_not_what_was_tapped() -> Result<()> {
    let (golden, path) = (Golden::open(TINY, GOLDEN)?, "model.layers.1.input_layernorm");
    let norm = RmsNorm::load(&golden.loader()?, path, 128)?;
    assert!(golden.check(path, |step, x| norm.forward(step, x))?.passed());
    let doubled = golden.check(path, |step, x| {
        let y = norm.forward(step, x)?;
        Ok(ops::add(&y, &y)?)
    })?;
    assert_eq!(with_verdict(&doubled, Verdict::Failed), [path]);
    Ok(())
}

#[test]
fn an_own_tap_is_checked_and_a_misspelt_one_is_named() -> Result<()> {
    let (golden, path) = (Golden::open(TINY, GOLDEN)?, "model.layers.0.self_attn");
    let report = golden.check(path, |step, x| {
        // Without an axis of heads, and wrong.
        let q = Tensor::from_f32(x.stream(), &vec![1.0; x.shape()[0] * 512], &[x.shape()[0], 512], DType::Bf16)?;
        assert_eq!(step.tap(path, "q_proj", q)?.shape()[1], 512);
        step.tap(path, "qproj", x.clone())
    })?;
    assert_eq!(report.first_failure().unwrap().name, format!("{path}.q_proj"));
    assert!(report.to_string().contains("such as model.layers.0.self_attn.qproj"), "{report}");
    Ok(())
}

#[test]
fn misuse_is_explained() -> Result<()> {
    let golden = Golden::open(TINY, GOLDEN)?;
    for (module, expected) in [
        ("model.layers.0.mlp.experts", "cannot be checked alone"),
        ("model.layers.9.mlp", "lacks the input or the output of model.layers.9.mlp"),
        ("lm_head", "must have a row of 768 values"),
    ] {
        let error = golden.check(module, |_, x| Ok(x.clone())).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
    let sometimes = golden.check("model.layers.0", |step, x| match x.shape()[0] {
        1 => step.tap("model.layers.0", "input_layernorm", x.clone()),
        _ => Ok(x.clone()),
    });
    assert!(sometimes.unwrap_err().to_string().contains("not tapped once in each step"));
    Ok(())
}
