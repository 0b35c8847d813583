//! Comparing two saved runs.

use std::path::Path;

use ascend_llm::validate::{Diff, Validation};

use crate::common::{self, TINY};
use crate::validate::{GOLDEN, dump_with, edit_values, perturb, tiny_with};

fn first(a: impl AsRef<Path>, b: impl AsRef<Path>, tolerance: Option<f64>) -> Option<String> {
    Diff::between(a, b, tolerance).unwrap().first_difference().map(String::from)
}

#[test]
fn the_first_tap_that_differs_is_named() {
    let (dir, module) = (tempfile::tempdir().unwrap(), "model.layers.1.self_attn.v_proj");
    let save = |name: &str, model: &Path, layers: &[usize]| {
        let validation = Validation::new(model, GOLDEN).layers(layers.to_vec()).save_taps(dir.path().join(name));
        drop(validation.run(&common::device()).unwrap());
        dir.path().join(name)
    };
    let [before, again] = ["before", "again"].map(|name| save(name, TINY.as_ref(), &[1, 2]));
    assert_eq!(first(&before, again, None), None);
    let after = save("after", tiny_with(module, perturb(0.02)).path(), &[1, 2]);
    assert_eq!(
        [None, Some(0.005), Some(0.5)].map(|tolerance| first(&before, &after, tolerance)),
        [Some(module.into()), Some(module.into()), None]
    );
    let fewer = save("fewer", TINY.as_ref(), &[1]);
    assert_eq!(first(fewer, &before, Some(0.5)).unwrap(), "model.layers.2.input_layernorm");
}

#[test]
fn one_bit_counts_and_no_tolerance_covers_a_nan_or_another_token() {
    let dir = tempfile::tempdir().unwrap();
    let changed = |name: &str, edit: fn(u32) -> u32| {
        let copy = dump_with(GOLDEN, dir.path(), |_| {});
        edit_values(&copy, name, |bits: &mut [u32]| bits[3] = edit(bits[3]));
        assert_eq!(first(&copy, &copy, None), None);
        [None, Some(1e-6)].map(|tolerance| first(GOLDEN, &copy, tolerance).is_some_and(|first| first == name))
    };
    assert_eq!(changed("model.norm", |bits| bits ^ 1), [true, false]);
    assert_eq!(changed("model.norm", |_| f32::NAN.to_bits()), [true, true]);
    assert_eq!(changed("token_ids", |id| id + 1), [true, true]);
}

#[cfg(feature = "cli")]
#[test]
fn the_command_exits_with_its_verdict() {
    let dir = tempfile::tempdir().unwrap();
    let copy = dump_with(GOLDEN, dir.path(), |_| {});
    edit_values(&copy, "lm_head", |values: &mut [f32]| values[0] += 0.01);
    let run = |flags: &[&str]| {
        let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_ascend-llm"));
        let output = command.args(["diff", GOLDEN]).arg(&copy).args(flags).output().unwrap();
        (output.status.code().unwrap(), String::from_utf8(output.stdout).unwrap())
    };
    for (flags, status, words) in [
        (&[][..], 1, "DIFFERENT: first at lm_head"),
        (&["--json"], 1, r#""first_difference":"lm_head""#),
        (&["--tolerance", "0.01"], 0, "EQUAL"),
        (&["--tolerance", "-1"], 2, ""),
    ] {
        let (got, stdout) = run(flags);
        assert!(got == status && stdout.contains(words), "{flags:?}: {got} {stdout}");
    }
}
