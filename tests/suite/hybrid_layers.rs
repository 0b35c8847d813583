//! A layer of each kind at Qwen3.5-35B-A3B's size, against transformers. `scripts/fixtures/hybrid_layers.py` describes
//! the files.

use std::collections::BTreeMap;
use std::path::Path;

use acl_cpu::Profile;
use ascend_llm::acl::{Stream, Tensor};
use ascend_llm::checkpoint::Checkpoint;
use ascend_llm::model::{Batch, Model};

use crate::{common, sharding, validate};

/// A prompt, a chunk that crosses into a second block, and single tokens.
const STEPS: [usize; 6] = [120, 16, 1, 1, 1, 1];
const HIDDEN: usize = 2048;

/// Holds what attention and the experts add to twice the error of transformers' bf16 run.
fn check(model: &Model, dir: &Path, label: &str) {
    let reference = dir.join("reference.safetensors");
    let ids: Vec<u32> = validate::values(&reference, "token_ids");
    let (mut cache, mut ours, mut start) = (model.new_cache(2).unwrap(), BTreeMap::<_, Vec<f32>>::new(), 0);
    let mut observer = |name: &str, tensor: Tensor| {
        let results = [("o_proj", "attention"), ("out_proj", "attention"), ("mlp", "mlp")];
        if let Some((_, result)) = results.into_iter().find(|(tap, _)| name.ends_with(tap)) {
            ours.entry(result).or_default().extend(tensor.to_f32()?);
        }
        Ok(tensor)
    };
    for len in STEPS {
        let mut batch = Batch::new();
        batch.push(&ids[start..start + len], start, &[1, 0], len);
        model.forward_observed(&batch, &mut cache, &mut observer).unwrap();
        start += len;
    }
    // One flipped expert would swamp a few tokens' error, so only attention is also judged on the single ones.
    for (name, first) in [("attention", 0), ("attention", STEPS[0] + STEPS[1]), ("mlp", 0)] {
        let [exact, rounded] = ["f32", "bf16"].map(|run| validate::values::<f32>(&reference, &format!("{name}.{run}")));
        let error = |run: &[f32]| common::relative_l2(&run[first * HIDDEN..], &exact[first * HIDDEN..]);
        let ratio = error(&ours[name]) / error(&rounded);
        let summary = format!("{label}, {name} from token {first}: {ratio:.2} times transformers' bf16 error");
        println!("{summary}");
        assert!(ratio <= 2.0, "{summary}");
    }
}

fn check_layer(kind: &str) {
    let dir = common::folders_in("ASCEND_LLM_HYBRID_LAYERS").into_iter().find(|dir| dir.ends_with(kind)).unwrap();
    let checkpoint = Checkpoint::open(&dir).unwrap();
    // Strict mode would fill all the experts' memory once more.
    let options = || common::strict_options().profile(Profile::Current).strict(false).memory(6 << 30);
    let device = common::cpu_device(options());
    check(&Model::load(&Stream::new(&device).unwrap(), &checkpoint, &mut |_, _| {}).unwrap(), &dir, kind);
    common::with_cpu_devices_of(options(), 2, |devices, _| {
        sharding::on_ranks(devices, |stream, sharding| {
            check(&sharding::load(stream, &checkpoint, sharding), &dir, &format!("{kind}, 2 ranks"));
        })
    });
}

#[test]
#[ignore = "needs the output of scripts/make_fixtures.py hybrid-layers in ASCEND_LLM_HYBRID_LAYERS"]
fn a_layer_of_linear_attention_agrees_with_transformers() {
    check_layer("linear_attention");
}

#[test]
#[ignore = "needs the output of scripts/make_fixtures.py hybrid-layers in ASCEND_LLM_HYBRID_LAYERS"]
fn a_layer_of_full_attention_agrees_with_transformers() {
    check_layer("full_attention");
}
