//! The files of released models, against what transformers makes of them.

use std::fs;
use std::path::{Path, PathBuf};

use approx::assert_relative_eq;
use ascend_llm::checkpoint::{ChatOptions, ChatTemplate, Checkpoint, Config, FloatType, Message, Result, Tokenizer};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::checkpoint_fixture::Folder;

pub fn released(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared/checkpoints").join(name)
}

fn read_json<T: DeserializeOwned>(name: &str) -> T {
    serde_json::from_slice(&fs::read(released(name)).unwrap()).unwrap()
}

fn field<T: DeserializeOwned>(case: &Value, name: &str) -> T {
    serde_json::from_value(case[name].clone()).unwrap()
}

fn config(model: &str) -> Result<Config> {
    Config::from_file(released(model).join("config.json"))
}

#[test]
#[ignore = "needs ../shared/checkpoints"]
fn unquantised_configs_parse() {
    // Hidden size, dense width, layers, heads, KV heads and context; theta; experts and their width.
    let moe_30b = |context| ([2048, 6144, 48, 32, 4, context], 1e6, Some((128, 768)));
    for (model, expected) in [
        ("Qwen3-30B-A3B", moe_30b(40_960)),
        ("resaved-30B-A3B-transformers-5.27", moe_30b(40_960)),
        ("reconstructed-30B-A3B-yarn", moe_30b(131_072)),
        ("Qwen3-235B-A22B", ([4096, 12_288, 94, 64, 4, 40_960], 1e6, Some((128, 1536)))),
        ("Qwen3-235B-A22B-Instruct-2507", ([4096, 12_288, 94, 64, 4, 262_144], 5e6, Some((128, 1536)))),
        ("Qwen3-Coder-480B-A35B-Instruct", ([6144, 8192, 62, 96, 8, 262_144], 1e7, Some((160, 2560)))),
        ("Qwen3-0.6B", ([1024, 3072, 28, 16, 8, 40_960], 1e6, None)),
        ("Qwen3-4B-Thinking-2507", ([2560, 9728, 36, 32, 8, 262_144], 5e6, None)),
        ("Qwen3-8B", ([4096, 12_288, 36, 32, 8, 40_960], 1e6, None)),
        ("Qwen3-32B", ([5120, 25_600, 64, 64, 8, 40_960], 1e6, None)),
        ("Llama-3.1-8B", ([4096, 14_336, 32, 32, 8, 131_072], 5e5, None)),
    ] {
        let c = config(model).unwrap();
        let sizes = [c.hidden_size, c.intermediate_size, c.num_layers, c.num_heads, c.num_kv_heads, c.max_context];
        let experts = c.moe.as_ref().map(|moe| (moe.num_experts, moe.expert_width));
        assert_eq!((sizes, c.rope.theta, experts), expected, "{model}");
        let family = if model.starts_with("Llama") { (128_256, 1e-5, false) } else { (151_936, 1e-6, true) };
        assert_eq!((c.vocab_size, c.rms_norm_eps, c.qk_norm), family, "{model}");
        assert_eq!((c.head_dim, c.dtype, c.attention_bias), (128, FloatType::Bf16, false), "{model}");
        assert_eq!(c.tie_word_embeddings, model.contains("-0.6B") || model.contains("-4B"), "{model}");
        assert!((0..c.num_layers).all(|layer| c.is_sparse(layer) == experts.is_some()), "{model}");
        assert!(c.moe.is_none_or(|moe| moe.top_k == 8 && moe.norm_topk_prob), "{model}");
    }
}

#[test]
#[ignore = "needs ../shared/checkpoints"]
fn quantised_configs_parse() {
    for model in [
        "Qwen3-30B-A3B-FP8",
        "Qwen3-30B-A3B-GPTQ-Int4",
        "Qwen3-32B-AWQ",
        "reconstructed-30B-A3B-compressed-tensors",
        "reconstructed-30B-A3B-modelslim-w8a8",
    ] {
        assert_eq!(config(model).unwrap().vocab_size, 151_936, "{model}");
    }
}

#[test]
#[ignore = "needs ../shared/checkpoints"]
fn rope_scaling_matches() {
    let expected: Map<_, _> = read_json("rope-expected.json");
    assert_eq!(expected.len(), 2);
    for (model, case) in expected {
        let (rope, frequencies) = (config(&model).unwrap().rope, field::<Vec<f32>>(&case, "inv_freq"));
        assert_relative_eq!(rope.inverse_frequencies()[..], frequencies[..], epsilon = 0.0, max_relative = 2e-7);
        assert_eq!(rope.attention_factor(), field::<f32>(&case, "attention_factor"));
    }
}

#[test]
#[ignore = "needs ../shared/checkpoints"]
fn both_expert_layouts_open() {
    let [per_expert, fused] = ["tiny-moe-per-expert", "tiny-moe-fused"].map(|m| Checkpoint::open(released(m)).unwrap());
    let experts = |checkpoint: &Checkpoint, name| {
        checkpoint.weights().get(&format!("model.layers.0.mlp.experts.{name}")).unwrap().bytes().to_vec()
    };
    let first = [experts(&per_expert, "0.gate_proj.weight"), experts(&per_expert, "0.up_proj.weight")].concat();
    assert!(experts(&fused, "gate_up_proj").starts_with(&first));
    assert_eq!(per_expert.weights().total_bytes(), fused.weights().total_bytes());
    assert_eq!(fused.generation().stop_tokens, [127]);
}

pub fn qwen_tokenizer() -> Tokenizer {
    let (folder, mut json) = (Folder::new(), Vec::new());
    lzma_rs::xz_decompress(&mut &fs::read(released("tokenizer/tokenizer.json.xz")).unwrap()[..], &mut json).unwrap();
    folder.write("tokenizer.json", json);
    folder.write_json("tokenizer_config.json", &read_json("tokenizer/tokenizer_config.json"));
    Tokenizer::from_dir(folder.path()).unwrap()
}

#[test]
#[ignore = "needs ../shared/checkpoints"]
fn qwens_tokenizer_gives_the_expected_ids() {
    let tokenizer = qwen_tokenizer();
    assert_eq!(tokenizer.vocab_size(), 151_669);
    assert_eq!(tokenizer.decode(&[151_669, 151_935]).unwrap(), "");

    let cases: Vec<Value> = read_json("tokenizer/encodings.json");
    assert!(!cases.is_empty());
    for case in cases {
        let ids: Vec<u32> = field(&case, "ids");
        assert_eq!(tokenizer.encode(&field::<String>(&case, "text")).unwrap(), ids);
        assert_eq!(tokenizer.decode(&ids).unwrap(), case["decoded_skip_special"]);
        let each: Vec<_> = ids.iter().map(|&id| String::from_utf8_lossy(tokenizer.token_bytes(id))).collect();
        assert_eq!(json!(each), case["decoded_each"]);
    }
}

fn template(name: &str) -> ChatTemplate {
    let folder = Folder::new();
    folder.write("chat_template.jinja", fs::read(released(name)).unwrap());
    ChatTemplate::from_dir(folder.path()).unwrap()
}

#[test]
#[ignore = "needs ../shared/checkpoints"]
fn every_chat_case_renders_exactly() {
    let cases: Vec<Value> = read_json("chat-cases.json");
    assert!(!cases.is_empty());
    for case in cases {
        let mut options = ChatOptions::new()
            .variables(field::<Map<_, _>>(&case, "kwargs"))
            .add_generation_prompt(field(&case, "add_generation_prompt"));
        if let Some(tools) = field::<Option<Vec<Value>>>(&case, "tools") {
            options = options.tools(tools);
        }
        let rendered =
            template(&field::<String>(&case, "template")).render(&field::<Vec<_>>(&case, "messages"), &options);
        assert_eq!(rendered.unwrap(), field::<String>(&case, "expected"), "{}", case["name"]);
    }
}

#[test]
#[ignore = "needs ../shared/checkpoints"]
fn every_template_takes_a_tool_call_as_clients_send_it_and_a_full_context() {
    let call = json!({"role": "assistant", "content": null, "tool_calls": [{"function": {"name": "f", "arguments": "{\"k\": 7}"}}]});
    let turn = [Message::user("word ".repeat(400)), serde_json::from_value(call).unwrap(), Message::tool("ok")];
    let long: Vec<_> = turn.iter().cycle().take(6000).cloned().collect();
    for name in ["", "-first-release", "-instruct-2507", "-thinking-2507", "-coder", "-coder-early"] {
        let prompt = template(&format!("templates/qwen3{name}.jinja")).render(&long, &ChatOptions::new()).unwrap();
        let arguments = if name.contains("coder") { "<parameter=k>\n7\n" } else { "\"arguments\": {\"k\": 7}" };
        assert_eq!(prompt.matches(arguments).count(), 2000, "{name}");
    }
}

#[test]
#[cfg(feature = "hub")]
#[ignore = "downloads 270 MB from the Hugging Face hub"]
fn a_model_loads_by_hub_id() {
    let dir = ascend_llm::checkpoint::locate("HuggingFaceTB/SmolLM2-135M-Instruct").unwrap();
    let checkpoint = Checkpoint::open(dir).unwrap();
    assert_eq!(checkpoint.weights().total_bytes(), 2 * 134_515_008);
    let prompt = checkpoint.chat_template().unwrap().render(&[Message::user("Hi")], &ChatOptions::new()).unwrap();
    assert!(prompt.ends_with("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"), "{prompt}");
    assert!(checkpoint.tokenizer().unwrap().encode_chat(&prompt).unwrap().ends_with(&[2, 198, 1, 520, 9531, 198]));
}
