//! What joins a head to its model. `tests/suite/draft_logits.rs` holds the heads' logits to outside references.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::Path;

use safetensors::SafeTensors;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::acl::{DType, Device, Stream, Tensor};
use crate::checkpoint::{Checkpoint, DraftMethod, IntType, Overrides};
use crate::difference::Difference;
use crate::model::{Batch, Model};

const TINY: &str = "test-data/tiny-qwen3-moe";
const HEAD: &str = "test-data/tiny-eagle3";
const HIDDEN: usize = 128;
const TOKENS: [u32; 6] = [5, 300, 41, 700, 8, 97];

type Tensors = BTreeMap<String, (DType, Vec<usize>, Vec<f32>)>;

fn read(dir: &str) -> Tensors {
    let bytes = fs::read(Path::new(dir).join("model.safetensors")).unwrap();
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
    tensors.map(|(name, view)| (name, (DType::Bf16, view.shape().into(), DType::Bf16.decode(view.data())))).collect()
}

fn write(path: &Path, tensors: &Tensors) {
    let data = Vec::from_iter(tensors.values().map(|(dtype, _, values)| dtype.encode(values)));
    let views = tensors.iter().zip(&data).map(|((name, (dtype, shape, _)), data)| {
        (name, TensorView::new(dtype.to_stored(), shape.clone(), data).unwrap())
    });
    fs::write(path, safetensors::serialize(views, None).unwrap()).unwrap();
}

fn edited(dir: &str, edit: impl FnOnce(&mut Value, &mut Tensors)) -> TempDir {
    let mut config = serde_json::from_slice(&fs::read(Path::new(dir).join("config.json")).unwrap()).unwrap();
    let (mut tensors, copy) = (read(dir), TempDir::new().unwrap());
    edit(&mut config, &mut tensors);
    fs::write(copy.path().join("config.json"), config.to_string()).unwrap();
    write(&copy.path().join("model.safetensors"), &tensors);
    copy
}

fn eagle3(head: impl AsRef<Path>) -> Overrides {
    Overrides::new().draft_method(DraftMethod::Eagle3(head.as_ref().into()))
}

fn load(model: impl AsRef<Path>, overrides: &Overrides) -> Model {
    let device = Device::on_cpu(&acl_cpu::Instance::new(acl_cpu::Options::default().strict(true))).unwrap();
    let checkpoint = Checkpoint::open_with(model, overrides).unwrap();
    Model::load(&Stream::new(&device).unwrap(), &checkpoint, &mut |_, _| {}).unwrap()
}

fn batch(tokens: &[u32], wanted: usize) -> Batch {
    let mut batch = Batch::new();
    batch.push(tokens, 0, &[0], wanted);
    batch
}

/// The logits and the tokens of the first draft from each of [`TOKENS`] but the last.
fn drafts(model: &Model) -> (Vec<f32>, Vec<i32>) {
    let (mut cache, rows) = (model.new_cache(1).unwrap(), TOKENS.len() - 1);
    let step = model.backdrop().step(&batch(&TOKENS[..rows], 1)).unwrap();
    let (_, features) = model.run_tapped(&step, &mut cache).unwrap();
    let step = model.draft_backdrop().step(&batch(&TOKENS[1..], rows)).unwrap();
    let hidden = model.draft(&step, &features, &mut cache).unwrap();
    (model.draft_logits(&hidden).unwrap().to_f32().unwrap(), model.draft_tokens(&hidden).unwrap().to_vec().unwrap())
}

fn assert_close(ours: &[f32], expected: &[f32], limit: f64) {
    let error = Difference::between(ours, expected).relative_l2();
    assert!(error <= limit, "{error}");
}

/// The trained head with the model's output head as its own, of which it keeps every `step`th row.
fn with_lm_head(step: usize) -> TempDir {
    edited(HEAD, |config, tensors| {
        let rows = read(TINY)["lm_head.weight"].2.chunks(HIDDEN).step_by(step).collect::<Vec<_>>().concat();
        let vocab = rows.len() / HIDDEN;
        let offsets = (0..vocab).map(|token| (token * (step - 1)) as f32).collect();
        tensors.insert("lm_head.weight".into(), (DType::Bf16, vec![vocab, HIDDEN], rows));
        tensors.insert("d2t".into(), (DType::I64, vec![vocab], offsets));
        config["draft_vocab_size"] = json!(vocab);
    })
}

#[test]
fn the_features_are_made_of_the_named_layers_and_leave_the_models_result_alone() {
    let last = edited(HEAD, |config, _| config["eagle_config"]["eagle_aux_hidden_state_layer_ids"] = json!([3, 0, 0]));
    let mtp = edited(TINY, |config, tensors| {
        config["num_nextn_predict_layers"] = json!(1);
        let layer = tensors.iter().filter_map(|(name, x)| Some((name.strip_prefix("model.layers.3.")?, x.clone())));
        let norms = ["enorm.weight", "hnorm.weight", "shared_head.norm.weight"];
        let own = layer.chain(norms.map(|name| (name, tensors["model.norm.weight"].clone())));
        let projection = ("eh_proj.weight", (DType::Bf16, vec![HIDDEN, 2 * HIDDEN], vec![0.0; 2 * HIDDEN * HIDDEN]));
        let own = Vec::from_iter(own.chain([projection]).map(|(name, x)| (format!("model.layers.4.{name}"), x)));
        tensors.extend(own);
    });
    for (model, names) in [
        (load(TINY, &eagle3(HEAD)), &["model.layers.0", "model.layers.1", "model.layers.2"][..]),
        (load(TINY, &eagle3(&last)), &["model.layers.0", "model.layers.0", "model.layers.3"]),
        (load(&mtp, &Overrides::new().draft_method(DraftMethod::Auto)), &["model.norm"]),
    ] {
        let (mut cache, mut seen) = (model.new_cache(1).unwrap(), HashMap::new());
        let mut observer = |name: &str, tensor: Tensor| {
            seen.insert(name.to_owned(), tensor.clone());
            Ok(tensor)
        };
        let all = model.forward_observed(&batch(&TOKENS, TOKENS.len()), &mut cache, &mut observer).unwrap();
        let expected = model.draft_features(&Vec::from_iter(names.iter().map(|&name| seen[name].clone()))).unwrap();
        for wanted in [0, 2] {
            let step = model.backdrop().step(&batch(&TOKENS, wanted)).unwrap();
            let (hidden, features) = model.run_tapped(&step, &mut cache).unwrap();
            assert_eq!(features.to_f32().unwrap(), expected.to_f32().unwrap(), "{names:?}");
            assert_eq!(hidden.shape(), [wanted, HIDDEN]);
            if wanted > 0 {
                assert_close(&hidden.to_f32().unwrap(), &all.to_f32().unwrap()[4 * HIDDEN..], 0.01);
            }
        }
    }
}

#[test]
fn a_reduced_vocabulary_drafts_the_models_own_ids() {
    let (all_logits, _) = drafts(&load(TINY, &eagle3(HEAD)));
    let head = with_lm_head(3);
    let (logits, tokens) = drafts(&load(TINY, &eagle3(&head)));
    assert_close(&logits, &Vec::from_iter(all_logits.into_iter().step_by(3)), 0.01);
    for (row, token) in logits.chunks(256).zip(tokens) {
        assert!(token % 3 == 0 && row.iter().all(|&logit| logit <= row[token as usize / 3]), "{token}");
    }
}

/// A rotation that is not its own transpose, and moves values without rounding them: element `i` becomes `±(i + 1)`.
#[test]
fn a_rotated_model_gives_the_drafts_of_the_plain_one() {
    let sign = |column: usize| if column.is_multiple_of(3) { -1.0 } else { 1.0 };
    let source = |column: usize| (column + HIDDEN - 1) % HIDDEN;
    let rotated = edited(TINY, |_, tensors| {
        for (name, (_, shape, values)) in tensors {
            let (old, width) = (values.clone(), shape[shape.len() - 1]);
            let writes = name.contains("o_proj") || name.contains("down_proj");
            for (index, value) in values.iter_mut().enumerate() {
                let (row, column) = (index / width, index % width);
                if writes {
                    *value = sign(row % HIDDEN) * old[(row - row % HIDDEN + source(row % HIDDEN)) * width + column];
                } else if shape.len() > 1 {
                    *value = sign(column) * old[row * width + source(column)];
                } else if !name.contains("self_attn") {
                    *value = old[source(column)];
                }
            }
        }
    });
    let head = with_lm_head(1);
    let (expected, _) = drafts(&load(TINY, &eagle3(&head)));
    let (unaware, _) = drafts(&load(&rotated, &eagle3(&head)));
    assert!(Difference::between(&unaware, &expected).relative_l2() > 0.3);

    let entry = |index: usize| if index / HIDDEN == source(index % HIDDEN) { sign(index % HIDDEN) } else { 0.0 };
    let matrix = (DType::F32, vec![HIDDEN, HIDDEN], (0..HIDDEN * HIDDEN).map(entry).collect());
    let description = json!({"optional": {"quarot": {"rotation_map": {"global_rotation": "q.safetensors"}}}});
    fs::write(rotated.path().join("quant_model_description.json"), description.to_string()).unwrap();
    let refusal = |head: &Path| Checkpoint::open_with(&rotated, &eagle3(head)).unwrap_err().to_string();
    assert!(refusal(head.path()).contains("q.safetensors is missing"));
    assert!(refusal(Path::new(HEAD)).contains("no `lm_head`"));
    write(&rotated.path().join("q.safetensors"), &[("global_rotation".into(), matrix)].into());
    assert_close(&drafts(&load(&rotated, &eagle3(&head))).0, &expected, 0.02);
}

#[test]
fn a_quantised_model_lends_its_output_head_and_gets_nearly_the_same_drafts() {
    let (expected, _) = drafts(&load(TINY, &eagle3(HEAD)));
    assert_close(&drafts(&load(TINY, &eagle3(HEAD).quantize(IntType::Int8))).0, &expected, 0.05);
}

#[test]
fn the_default_taps_are_low_middle_and_high() {
    let head = edited(HEAD, |config, _| config["eagle_config"] = Value::Null);
    for (layers, taps) in [(48, [2, 24, 45]), (94, [2, 47, 91])] {
        let model = edited(TINY, |config, tensors| {
            config["num_hidden_layers"] = json!(layers);
            tensors.clear();
        });
        let config = crate::checkpoint::Config::read(&model.path().join("config.json"), &eagle3(&head)).unwrap();
        assert_eq!(config.eagle3().unwrap().taps, taps);
    }
}
