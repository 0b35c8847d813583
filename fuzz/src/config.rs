//! `config.json` and `generation_config.json`.

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use ascend_llm::checkpoint::{Checkpoint, Config, Error};
use serde_json::{Value, json};

use crate::choices::Choices;
use crate::edit::write_edited;
use crate::{Outcome, repository_path};

fn read(name: &str) -> Value {
    fs::read_to_string(repository_path("test-data").join(name)).unwrap().parse().unwrap()
}

static GENERATION: LazyLock<Value> = LazyLock::new(|| read("tiny-qwen3-moe/generation_config.json"));
static CONFIGS: LazyLock<[Value; 4]> = LazyLock::new(|| {
    let llama3 = json!({ "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0 });
    let yarn = json!({ "type": "yarn", "factor": null, "beta_fast": 32, "beta_slow": 1, "truncate": false });
    [
        read("tiny-qwen3-moe/config.json"),
        read("seeded-deepseek/model.json")["config"].take(),
        json!({ "architectures": ["LlamaForCausalLM"], "rope_scaling": llama3, "sliding_window": 4096 }),
        json!({ "model_type": "qwen3", "rope_scaling": yarn, "use_sliding_window": true, "max_window_layers": 32 }),
    ]
});

pub fn run(choices: &mut Choices, dir: &Path) -> Outcome {
    let (path, start) = (dir.join("config.json"), choices.pick(&*CONFIGS));
    write_edited(choices, &path, start);
    let config = Config::from_file(&path).inspect_err(|error| assert!(error.to_string().contains("config.json")))?;
    assert!(config.num_heads.is_multiple_of(config.num_kv_heads) && config.max_context > 0, "{config:?}");
    assert!(config.moe.iter().all(|moe| (1..=moe.num_experts).contains(&moe.top_k)), "{config:?}");
    let mut rope = config.rope.inverse_frequencies().into_iter().chain([config.rope.attention_factor()]);
    assert!(rope.all(f32::is_finite), "{config:?}");

    write_edited(choices, &dir.join("generation_config.json"), GENERATION.clone());
    match Checkpoint::open(dir).expect_err("there are no weights") {
        Error::MissingFile { .. } => Ok(()),
        error => Err(error.into()),
    }
}
