//! What a validation writes: figures that agree with each other, and no file in place of an input.

use std::fs;

use ascend_llm::validate::{Report, Validation};

use crate::common::{self, TINY};
use crate::validate::{GOLDEN, dump_with, edit_values, perturb, tiny_with};

fn largest(ratios: &[(usize, f64)]) -> usize {
    ratios.iter().max_by(|(_, a), (_, b)| a.total_cmp(b)).unwrap().0
}

fn validate(validation: Validation) -> Report {
    validation.run(&common::device()).unwrap()
}

#[test]
fn summary_table_and_plot_agree_when_one_token_fails() {
    let (dir, name) = (tempfile::tempdir().unwrap(), "model.layers.1.self_attn.o_proj");
    let golden = dump_with(GOLDEN, dir.path(), |_| {});
    edit_values(&golden, name, |values: &mut [f32]| values[9 * 128..][..128].iter_mut().for_each(|x| *x *= 1.016));
    let report = validate(Validation::new(TINY, golden).layers([1]));
    let run = report.first_failure().unwrap().isolated.clone().unwrap();
    let (ratio, text, page) = (run.worst_token_ratio.unwrap(), report.to_string(), report.to_html());
    assert!(run.ratio().unwrap() < 3.0 && ratio > 4.5 && largest(&run.by_token) == 9, "{report}");

    assert!(
        text.contains(&format!("is {ratio:.1} times")) && text.contains(&format!("{ratio:.1} (token 9)")),
        "{text}"
    );
    assert!(text.lines().any(|line| line.starts_with(name) && line.contains(&format!(" {ratio:.2} "))), "{text}");
    for words in [
        format!(r#"title="{name}">{ratio:.1}</a>"#),
        format!(r#"<td class="passed">{:.2}</td><td class="failed">{ratio:.2}</td>"#, run.ratio().unwrap()),
        format!("{name}: {:.2e} in its worst token", ratio * run.token_floor.unwrap()),
        format!("<title>token 9: {ratio:.2}</title>"),
    ] {
        assert!(page.contains(&words), "{words}");
    }
}

#[test]
fn a_faulty_expert_has_the_largest_error() {
    let model = tiny_with("model.layers.2.mlp.experts.3.down_proj", perturb(0.3));
    let report = validate(Validation::new(model.path(), GOLDEN).layers([2]));
    let tap = report.first_failure().unwrap();
    assert_eq!([tap.isolated.as_ref().unwrap(), &tap.conditions[0].1].map(|run| largest(&run.by_expert)), [3, 3]);
    assert!(report.to_string().contains("By expert") && report.to_html().contains("<title>expert 3: "), "{report}");
}

#[cfg(unix)]
#[test]
fn no_file_of_the_model_is_replaced() {
    // As in a hub cache, the weights are a link.
    let (model, blobs) = (common::copy_of_tiny(), tempfile::tempdir().unwrap());
    let [weights, config] = ["model.safetensors", "config.json"].map(|name| model.path().join(name));
    let blob = blobs.path().join("blob");
    fs::rename(&weights, &blob).unwrap();
    std::os::unix::fs::symlink(&blob, &weights).unwrap();
    let validation = || Validation::new(model.path(), GOLDEN).layers([0]);
    for path in [&weights, &config, &blob] {
        for validation in [validation().save_taps(path), validation().save_html(path)] {
            let error = validation.run(&common::device()).unwrap_err().to_string();
            assert!(error.contains("is a file of the model and would be overwritten"), "{error}");
        }
    }
    // A report beside the model can be written again.
    (0..2).for_each(|_| assert!(validate(validation().save_html(model.path().join("report.html"))).passed()));
}
