//! The command on files as people really have them, and on broken ones.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::checkpoint_fixture::Folder;
use crate::cli::{Run, command, run};
use crate::common::{TINY, edit_config};

const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const SHARDS: [&str; 2] = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];
const TEMPLATE: &str = "chat_template.jinja";
const NORM: &str = "model.norm.weight";
const LFS_POINTER: &str = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 3566552\n";
const GOLDEN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/test-data/golden/tiny-qwen3-moe.safetensors");

type Change = fn(&Path);

/// The tiny model, in a folder with a space and Chinese in its name.
fn model(change: impl FnOnce(&Path)) -> Folder {
    let folder = Folder::new();
    for name in names(Path::new(TINY)) {
        folder.write(&name, fs::read(Path::new(TINY).join(&name)).unwrap());
    }
    change(folder.path());
    folder
}

fn names(dir: &Path) -> Vec<String> {
    fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

fn write(dir: &Path, name: &str, content: impl AsRef<[u8]>) {
    fs::create_dir_all(dir.join(name).parent().unwrap()).unwrap();
    fs::write(dir.join(name), content).unwrap();
}

fn remove(dir: &Path, name: &str) {
    fs::remove_file(dir.join(name)).unwrap();
}

fn rename(dir: &Path, from: &str, to: &str) {
    fs::rename(dir.join(from), dir.join(to)).unwrap();
}

fn resize(dir: &Path, name: &str, bytes: u64) {
    fs::File::options().write(true).open(dir.join(name)).unwrap().set_len(bytes).unwrap();
}

fn edit_json(dir: &Path, name: &str, edit: impl FnOnce(&mut Value)) {
    let mut json = serde_json::from_slice(&fs::read(dir.join(name)).unwrap()).unwrap();
    edit(&mut json);
    write(dir, name, json.to_string());
}

/// Splits the weights in two, and leaves out the tensor called `without`.
fn shard_without(dir: &Path, without: &str) {
    let bytes = fs::read(dir.join(WEIGHTS)).unwrap();
    let mut tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
    tensors.retain(|(name, _)| name != without);
    let mut index = json!({ "metadata": { "total_size": bytes.len() }, "weight_map": {} });
    for (shard, tensors) in SHARDS.into_iter().zip(tensors.chunks(tensors.len().div_ceil(2))) {
        tensors.iter().for_each(|(name, _)| index["weight_map"][name] = shard.into());
        write(dir, shard, safetensors::serialize(tensors.to_vec(), None).unwrap());
    }
    write(dir, INDEX, format!("{index:#}"));
    remove(dir, WEIGHTS);
}

fn sharded(dir: &Path) -> &Path {
    shard_without(dir, "");
    dir
}

/// A greedy answer, which takes the template, the tokenizer, the weights and the stop tokens to come out right.
fn answer(model: impl AsRef<Path>, variables: &[(&str, &Path)]) -> Value {
    let flags = ["--chat", "--prompt", "What is the capital of Japan?", "--temperature", "0", "--json"];
    let mut command = command("generate", model, &flags);
    let run = Run::from(command.args(["--kv-blocks", "2"]).envs(variables.iter().copied()).output().unwrap());
    assert!(!run.stderr.contains("WARN"), "{}", run.stderr);
    run.json()
}

/// One error with all of `words`, and no sign that the model was loaded.
#[track_caller]
fn assert_refused_early(run: Run, words: &[&str]) {
    let Run { status, stdout, stderr } = run;
    let is_one_error = stderr.starts_with("error: ") && stderr.lines().count() == 1;
    assert!(status == Some(1) && stdout.is_empty() && is_one_error, "{words:?}: {status:?} {stdout} {stderr}");
    assert!(words.iter().all(|word| stderr.contains(word)), "{words:?} not in: {stderr}");
}

#[test]
fn messy_folders_give_the_same_tokens() {
    let cases: [(&str, Change); 6] = [
        ("shards", |dir| _ = sharded(dir)),
        ("saved on Windows", |dir| {
            for name in names(sharded(dir)).iter().filter(|name| !name.ends_with(".safetensors")) {
                let text = fs::read_to_string(dir.join(name)).unwrap().replace('\n', "\r\n");
                let blank_lines = if name == TEMPLATE { "" } else { "\r\n\r\n" };
                write(dir, name, format!("\u{feff}{blank_lines}{text}{blank_lines}"));
            }
        }),
        ("null and extra keys", |dir| {
            let nulls = ["rope_scaling", "quantization_config", "mlp_only_layers", "min_p", "chat_template"];
            for name in ["config.json", "generation_config.json", "tokenizer_config.json"] {
                edit_json(dir, name, |json| {
                    nulls.iter().for_each(|key| json[key] = Value::Null);
                    json["_备注"] = json!({ "trained": [1e30, "夜间"] });
                });
            }
        }),
        ("no generation config", |dir| remove(dir, "generation_config.json")),
        ("the template among the settings", |dir| {
            let template = fs::read_to_string(dir.join(TEMPLATE)).unwrap();
            edit_json(dir, "tokenizer_config.json", |json| json["chat_template"] = template.into());
            remove(dir, TEMPLATE);
        }),
        ("stray files", |dir| {
            sharded(dir);
            let strays = "README.md .DS_Store ._model-00001-of-00002.safetensors model-00001-of-00003.safetensors \
                model.safetensors.incomplete adapter_model.safetensors pytorch_model.bin q4.gguf config.json.bak \
                configuration.json .msc .mv original/model.safetensors .cache/huggingface/download/config.json.lock";
            strays.split(' ').for_each(|name| write(dir, name, LFS_POINTER));
            symlink("nowhere", dir.join("latest")).unwrap();
        }),
    ];
    let clean = answer(TINY, &[]);
    assert!(clean["text"].as_str().unwrap().ends_with("is Tokyo."), "{clean}");
    for (name, change) in cases {
        assert_eq!(answer(model(change).path(), &[]), clean, "{name}");
    }
}

#[test]
fn caches_with_links_give_the_same_tokens() {
    let (files, home) = (model(|dir| _ = sharded(dir)), Folder::new());
    let repository = home.path().join("hf/models--demo--Tiny-0.1B");
    let snapshot = repository.join("snapshots/4d7a");
    write(&repository, "refs/main", "4d7a");
    write(&repository, "snapshots/0ld/config.json", "{}");
    fs::create_dir(&snapshot).unwrap();
    for (blob, name) in names(files.path()).iter().enumerate() {
        write(&repository, &format!("blobs/{blob}"), fs::read(files.path().join(name)).unwrap());
        symlink(format!("../../blobs/{blob}"), snapshot.join(name)).unwrap();
    }
    let owner = home.path().join("ms/hub/models/demo");
    fs::create_dir_all(&owner).unwrap();
    symlink(files.path(), owner.join("Tiny-0___1B")).unwrap();
    symlink("Tiny-0___1B", owner.join("Tiny-0.1B")).unwrap();

    let (clean, id) = (answer(TINY, &[]), PathBuf::from("demo/Tiny-0.1B"));
    for (name, hugging_face, modelscope) in
        [(&id, "hf", "none"), (&id, "none", "ms"), (&repository, "none", "none"), (&snapshot, "none", "none")]
    {
        let [hugging_face, modelscope] = [hugging_face, modelscope].map(|cache| home.path().join(cache));
        assert_eq!(answer(name, &[("HF_HUB_CACHE", &hugging_face), ("MODELSCOPE_CACHE", &modelscope)]), clean);
    }
    assert!(on_no_device("plan", &repository, &[]).succeeds().stdout.contains("4096 tokens: fits"));
}

fn on_no_device(subcommand: &str, model: impl AsRef<Path>, flags: &[&str]) -> Run {
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_ascend-llm"));
    command.args([subcommand, "--model"]).arg(model.as_ref()).args(flags).env("HF_HUB_OFFLINE", "1");
    command.output().unwrap().into()
}

/// Every command that reads the weights refuses the model, and none leaves a file behind.
#[track_caller]
fn assert_refused_by_all(model: &Path, words: &[&str]) {
    let commands = [
        ("generate", &["--prompt", "Hi"][..]),
        ("score", &["--prompt-ids", "1,2"]),
        ("chat", &[]),
        ("validate", &["--golden", GOLDEN]),
        #[cfg(feature = "serve")]
        ("serve", &["--port", "0"]),
    ];
    for (name, flags) in commands {
        assert_refused_early(run(name, model, flags), words);
    }
    let out = Folder::new();
    let flags = ["--to", "int8", "--out", &format!("{}/int8", out.path().display())];
    assert_refused_early(on_no_device("quantize", model, &flags), words);
    assert_eq!(names(out.path()), [""; 0]);
}

#[test]
fn broken_weights_are_refused_by_every_command() {
    fn lead_to(dir: &Path, file: &str) {
        edit_json(sharded(dir), INDEX, |index| index["weight_map"][NORM] = file.into());
    }
    let cases: [(Change, &[&str]); 14] = [
        (|dir| write(dir, WEIGHTS, LFS_POINTER), &[WEIGHTS, "Git LFS pointer", "git lfs pull"]),
        (|dir| write(dir, WEIGHTS, "<!DOCTYPE html>"), &[WEIGHTS, "<!DOCTYP", "download"]),
        (|dir| resize(sharded(dir), SHARDS[1], 100_000), &[SHARDS[1], "truncated", "100000", "download"]),
        (|dir| resize(dir, WEIGHTS, 0), &[WEIGHTS, "truncated", "download"]),
        (|dir| remove(sharded(dir), SHARDS[0]), &[SHARDS[0], "missing", "finish the download"]),
        (|dir| remove(sharded(dir), INDEX), &[INDEX, "missing", "download"]),
        (|dir| shard_without(dir, NORM), &[NORM, INDEX, "one checkpoint"]),
        (|dir| edit_config(dir, "moe_intermediate_size", 32), &["gate_proj", WEIGHTS, "[64, 128]", "[32, 128]"]),
        (|dir| edit_config(dir, "num_hidden_layers", 3), &["model.layers.3.", "no place", "one checkpoint"]),
        (|dir| rename(dir, WEIGHTS, "q4.gguf"), &["q4.gguf", "GGUF", "use the model's safetensors"]),
        (|dir| rename(dir, WEIGHTS, "pytorch_model.bin"), &["pytorch_model.bin", "save_pretrained"]),
        (|dir| lead_to(dir, "../other.safetensors"), &[INDEX, NORM, "../other", "inside the model's folder"]),
        (|dir| lead_to(dir, GOLDEN), &[INDEX, NORM, "inside the model's folder"]),
        (
            |dir| {
                remove(dir, WEIGHTS);
                symlink("../../blobs/4d7a", dir.join(WEIGHTS)).unwrap();
            },
            &[WEIGHTS, "link", "cp -rL"],
        ),
    ];
    for (change, words) in cases {
        assert_refused_by_all(model(change).path(), words);
    }
    let only_gguf = Folder::new();
    assert_refused_by_all(&only_gguf.write("q4.gguf", "GGUF"), &["q4.gguf", "GGUF format"]);
    assert_refused_by_all(only_gguf.path(), &["q4.gguf", "GGUF format"]);
}

#[test]
fn broken_configs_are_refused_by_every_command() {
    let cases: [(Change, &[&str]); 9] = [
        (|dir| remove(dir, "config.json"), &["missing"]),
        (|dir| resize(dir, "config.json", 100), &["not valid JSON", "line 6", "correct it"]),
        (|dir| resize(dir, "config.json", 1 << 30), &["1073741824 bytes", "limit of 16777216"]),
        (|dir| write(dir, "config.json", "[".repeat(100_000)), &["recursion limit"]),
        (|dir| write(dir, "config.json", b"\xFF\xFE{\0}\0"), &["save it as UTF-8"]),
        (|dir| edit_config(dir, "hidden_size", 0), &["`hidden_size`", "is 0", "from 1 to"]),
        (|dir| edit_config(dir, "num_hidden_layers", u64::MAX), &["`num_hidden_layers`", "from 1 to 4096"]),
        (|dir| edit_config(dir, "model_type", "gpt2"), &["gpt2", "qwen3_moe"]),
        (
            |dir| ["hidden_size", "moe_intermediate_size"].iter().for_each(|key| edit_config(dir, key, 1 << 20)),
            &["their width × `hidden_size`", "over the limit"],
        ),
    ];
    for (change, words) in cases {
        let (model, words) = (model(change), [words, &["config.json"]].concat());
        assert_refused_by_all(model.path(), &words);
        assert_refused_early(on_no_device("plan", model.path(), &[]), &words);
    }
    let hot = model(|dir| write(dir, "generation_config.json", r#"{"temperature": "hot"}"#));
    assert_refused_by_all(hot.path(), &["generation_config.json", "`temperature`", "hot", "a number"]);
    assert_refused_early(on_no_device("plan", "demo/Tiny", &[]), &["cannot find model demo/Tiny", "give its folder"]);
}

#[test]
fn a_broken_tokenizer_or_template_is_refused_before_the_load() {
    const LOOP: &str = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}";
    let cases: [(Change, &[&str]); 8] = [
        (|dir| write(dir, "tokenizer.json", LFS_POINTER), &["tokenizer.json", "git lfs pull"]),
        (|dir| rename(dir, "tokenizer.json", "tiktoken.model"), &["tiktoken.model", "convert it", "token ids"]),
        (|dir| rename(dir, "tokenizer.json", "tokenizer.model"), &["tokenizer.json", "save_pretrained"]),
        (|dir| remove(dir, TEMPLATE), &[TEMPLATE, "give a plain prompt"]),
        (|dir| write(dir, TEMPLATE, "\n{% if %}"), &[TEMPLATE, "line 2", "correct it"]),
        (|dir| write(dir, TEMPLATE, "{{ raise_exception('no system turn') }}"), &[TEMPLATE, "no system turn"]),
        (|dir| write(dir, TEMPLATE, LOOP), &[TEMPLATE, "may be looping"]),
        (|dir| write(dir, TEMPLATE, "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}"), &[TEMPLATE, "recursion"]),
    ];
    for (change, words) in cases {
        let model = model(change);
        assert_refused_early(run("generate", model.path(), &["--chat", "--prompt", "Hi"]), words);
        assert_refused_early(run("chat", model.path(), &[]), words);
    }
    let model = model(|dir| remove(dir, TEMPLATE));
    assert_refused_early(run("generate", model.path(), &["--chat", "--input", "-"]), &[TEMPLATE]);
}

#[test]
fn a_tokenizer_that_its_parser_panics_on_is_an_error() {
    let contradict = |json: &mut Value| json["model"]["continuing_subword_prefix"] = "######".into();
    let model = model(|dir| edit_json(dir, "tokenizer.json", contradict));
    let Run { status, stderr, .. } = run("generate", model.path(), &["--prompt", "Hi"]);
    assert!(status == Some(1) && stderr.contains("tokenizer.json is not a valid tokenizer"), "{stderr}");
}

#[test]
fn a_bad_request_is_refused_before_the_load() {
    let huge = "a b ".repeat(25_000);
    let prompts: [(&[&str], &[&str]); 5] = [
        (&["--prompt", ""], &["the prompt is empty"]),
        (&["--prompt-ids", "1,768"], &["token id 768", "position 1", "below 768"]),
        (&["--prompt-ids", "1,2,3,4", "--max-model-len", "3"], &["has 4 tokens", "context of 3", "shorten"]),
        (&["--prompt", &huge], &["has over 4096 tokens", "shorten"]),
        (&["--prompt", &huge, "--chat"], &["has over 4096 tokens", "shorten"]),
    ];
    for (flags, words) in prompts {
        assert_refused_early(run("generate", TINY, flags), words);
        assert_refused_early(run("score", TINY, flags), words);
    }
    let settings: [(&[&str], &str); 5] = [
        (&["--stop-token-ids", "768"], "token id 768"),
        (&["--logit-bias", "768=1"], "token id 768"),
        (&["--json-schema", r#"{"type": "nothing"}"#], "nothing"),
        (&["--kv-blocks", "1", "--max-tokens", "200"], "the cache has 1"),
        (&["--max-model-len", "3"], "allows 2"),
    ];
    for (flags, word) in settings {
        assert_refused_early(run("generate", TINY, &[&["--prompt-ids", "1,2,3"], flags].concat()), &[word]);
    }
    run("score", TINY, &["--prompt-ids", "1,2,3", "--max-model-len", "3"]).succeeds();
}

#[test]
fn a_model_too_big_for_memory_is_refused_before_the_load() {
    let long = model(|dir| edit_config(dir, "max_position_embeddings", 1 << 24));
    for (model, memory, fix) in [(Path::new(TINY), "2M", "--tp"), (long.path(), "1G", "--max-model-len")] {
        let output = command("generate", model, &["--prompt", "Hi"]).env("ACL_CPU_MEMORY", memory).output();
        assert_refused_early(output.unwrap().into(), &["weights take", "GB free", fix]);
    }
}

#[test]
fn broken_request_and_golden_files_are_refused_before_the_load() {
    let (folder, cut) = (Folder::new(), &fs::read(GOLDEN).unwrap()[..500_000]);
    let list = format!("{:#}", json!([{ "prompt": "a" }]));
    let cases: [(_, _, &[u8], _); 4] = [
        ("generate", "--input", list.as_bytes(), "one whole object a line"),
        ("validate", "--golden", LFS_POINTER.as_bytes(), "git lfs pull"),
        ("validate", "--golden", cut, "truncated"),
        ("validate", "--golden", &fs::read(Path::new(TINY).join(WEIGHTS)).unwrap(), "no golden dump"),
    ];
    for (name, flag, content, word) in cases {
        let path = folder.write("我的 file", content);
        assert_refused_early(run(name, TINY, &[flag, path.to_str().unwrap()]), &["我的 file", word]);
    }
    assert_refused_early(run("validate", "demo/Tiny", &["--golden", "absent"]), &["cannot read absent"]);
}

#[test]
fn a_messy_request_file_gives_the_same_tokens() {
    let clean = r#"{"prompt_ids": [5, 6], "max_tokens": 9, "top_k": 7, "seed": 1, "temperature": 3}"#;
    let by_pandas =
        r#"{"prompt":null,"prompt_ids":[5.0,6.0],"max_tokens":9.0,"top_k":7.0,"seed":1.0,"temperature":3.0}"#;
    let folder = Folder::new();
    let input = folder.write("请求 1.jsonl", format!("\u{feff}{clean}\r\n\r\n\u{feff} {clean}\t\n{by_pandas}"));
    let flags = ["--input", input.to_str().unwrap(), "--max-batch", "1", "--kv-blocks", "1"];
    let stdout = run("generate", TINY, &flags).succeeds().stdout;
    assert_eq!(stdout, format!("{}\n", stdout.lines().next().unwrap()).repeat(3));
}

#[test]
fn a_huge_line_fails_alone() {
    let lines = [
        json!({ "prompt": "a b ".repeat(1 << 20) }).to_string(),
        json!({ "prompt": "a b ".repeat(2 << 20) }).to_string(),
        "[".repeat(100_000),
        json!({ "prompt": "Hi" }).to_string(),
    ];
    let folder = Folder::new();
    let input = folder.write("input", lines.join("\n"));
    let flags = ["--max-tokens", "1", "--kv-blocks", "1"];
    let Run { status, stdout, .. } =
        run("generate", TINY, &[&flags[..], &["--input", input.to_str().unwrap()]].concat());
    assert_eq!((status, stdout.lines().count()), (Some(1), 4));
    for (line, word) in stdout.lines().zip(["over 4096 tokens", "limit of 4325376 bytes", "recursion", "token_ids"]) {
        assert!(line.contains(word), "{line}");
    }

    let input = fs::File::open(folder.write("turns", format!("{}\n\u{feff}Hi\r\n", lines[1]))).unwrap();
    let chat = Run::from(command("chat", TINY, &flags).stdin(input).output().unwrap()).succeeds();
    let plain = run("generate", TINY, &[&flags[..], &["--chat", "--prompt", "Hi", "--json"]].concat()).json();
    let prompt = format!("prompt: {} tokens", plain["prompt_ids"].as_array().unwrap().len());
    assert!(chat.stderr.contains("limit of 4325376 bytes") && chat.stderr.contains(&prompt), "{}", chat.stderr);
}
