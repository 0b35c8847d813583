//! Golden dumps and operator cases, each read and then run.

use std::path::Path;
use std::sync::LazyLock;

use ascend_llm::acl::{Case, Stream};
use ascend_llm::validate::Validation;
use serde_json::{Value, json};

use crate::choices::Choices;
use crate::model::Model;
use crate::tensors::Tensors;
use crate::{DEVICE, Outcome, listing, repository_path};

const MAX_CASE_BYTES: u64 = 48 << 10;
const WIDTH: usize = 16;
const MODEL: Model = Model { vocab: 768, hidden: WIDTH, head_dim: WIDTH, kv_heads: 2, experts: 8, width: 16 };

/// The tiny model's dump, cut down to [`MODEL`] and three tokens. Its values are then wrong, which is no error.
static DUMP: LazyLock<Tensors> = LazyLock::new(|| {
    let is_kept = |name: &str| !name.contains("layers.") || name.contains("layers.0");
    let mut dump = Tensors::read(&repository_path("test-data/golden/tiny-qwen3-moe.safetensors"));
    dump.retain(is_kept);
    for entry in dump.header.as_object_mut().unwrap().values_mut() {
        let Some(shape) = entry.get_mut("shape").and_then(Value::as_array_mut) else { continue };
        shape[0] = json!(3);
        shape.iter_mut().filter(|axis| **axis == 128).for_each(|axis| *axis = json!(WIDTH));
    }
    let metadata = &mut dump.header["__metadata__"];
    let [mut model, mut taps] = ["model", "taps"].map(|key| metadata[key].as_str().unwrap().parse::<Value>().unwrap());
    ["hidden_size", "head_dim"].iter().for_each(|key| model[key] = json!(WIDTH));
    (model["num_layers"], model["expert_width"], model["sparse_layers"]) = (json!(1), json!(MODEL.width), json!([0]));
    taps.as_array_mut().unwrap().retain(|tap| is_kept(tap["name"].as_str().unwrap()));
    for (key, value) in [("model", model), ("taps", taps), ("steps", json!([2, 1])), ("layers", json!([0]))] {
        metadata[key] = value.to_string().into();
    }
    dump
});

static CASES: LazyLock<Vec<Tensors>> = LazyLock::new(|| {
    let mut paths = listing(&repository_path("test-data/vectors"));
    paths.retain(|path| path.extension().is_some_and(|end| end == "safetensors"));
    paths.retain(|path| path.metadata().unwrap().len() <= MAX_CASE_BYTES);
    paths.iter().map(|path| Tensors::read(path)).collect()
});

pub fn golden(choices: &mut Choices, dir: &Path) -> Outcome {
    let path = dir.join("golden");
    DUMP.clone().write_edited(choices, &path);
    MODEL.write(dir);
    let report = Validation::new(dir, path).save_taps(dir.join("taps")).run(&DEVICE)?;
    assert!(report.to_json().parse::<Value>().is_ok() && !report.to_string().is_empty());
    assert!(!report.to_html().is_empty());
    Ok(())
}

pub fn case(choices: &mut Choices, dir: &Path) -> Outcome {
    let path = dir.join("case");
    choices.pick(&CASES).write_edited(choices, &path);
    let case = Case::read(&path)?;
    case.save(&path)?;
    assert_eq!(Case::read(&path).expect("a saved case reads back").operator(), case.operator());
    case.check(&Stream::new(&DEVICE).unwrap())?;
    Ok(())
}
