//! The shard index, safetensors headers, and the tensors that a config implies.

use std::path::Path;

use ascend_llm::checkpoint::Checkpoint;
use serde_json::json;

use crate::Outcome;
use crate::choices::Choices;
use crate::edit::write_edited;
use crate::model::{FLOAT, LAYER, Model, float};

pub fn run(choices: &mut Choices, dir: &Path) -> Outcome {
    let (model, is_fused) = (Model { hidden: 4, head_dim: 2, width: 3, ..Model::SMALL }, choices.flag());
    let mut tensors = model.tensors(float);
    if is_fused {
        tensors.retain(|name| !name.contains(".experts."));
        tensors.add(format!("{LAYER}.mlp.experts.gate_up_proj"), "BF16", &[2, 6, 4], FLOAT);
        tensors.add(format!("{LAYER}.mlp.experts.down_proj"), "BF16", &[2, 4, 3], FLOAT);
    }
    if choices.flag() {
        tensors.write_edited(choices, &dir.join("model.safetensors"));
    } else {
        let mut index = json!({ "metadata": { "total_size": 0 }, "weight_map": {} });
        for (file, is_mlp) in [("model-1.safetensors", false), ("model-2.safetensors", true)] {
            let mut shard = tensors.clone();
            shard.retain(|name| name.contains(".mlp.") == is_mlp);
            shard.names().for_each(|name| index["weight_map"][name] = file.into());
            shard.write_edited(choices, &dir.join(file));
        }
        write_edited(choices, &dir.join("model.safetensors.index.json"), index);
    }
    write_edited(choices, &dir.join("config.json"), model.config());

    let checkpoint = Checkpoint::open(dir)?;
    for name in checkpoint.weights().names() {
        let tensor = checkpoint.weights().get(name).unwrap();
        assert!(tensor.file().starts_with(dir) && !tensor.file().iter().any(|part| part == ".."), "{tensor:?}");
        assert!(tensor.bytes().len() >= tensor.shape().iter().product(), "{tensor:?}");
    }
    Ok(())
}
