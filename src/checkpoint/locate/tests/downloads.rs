//! Downloads from stand-in hubs.

use std::net::TcpListener;
use std::thread;

use super::mock::{COMMIT, Mock, sha256};
use super::*;

const HUBS: [Hub; 2] = [Hub::HuggingFace, Hub::ModelScope];
const CUT: &str = "HTTP/1.1 200 OK\r\ncontent-length: 12\r\n\r\nsec";
const DAMAGED: &str = "HTTP/1.1 200 OK\r\ncontent-length: 12\r\n\r\nsecond shaRd";
const BUSY: &str = "HTTP/1.1 503 Service Unavailable\r\n\r\n";

fn start(hub: Hub) -> (TempDir, Mock, Sources) {
    let (root, mock) = (TempDir::new().unwrap(), Mock::start());
    let sources = mock.sources(&root, hub);
    (root, mock, sources)
}

fn read(dir: &Path, name: &str) -> String {
    fs::read_to_string(dir.join(name)).unwrap()
}

#[test]
fn just_the_needed_files_are_fetched_once_even_inside_a_runtime() {
    let folders = [format!("{REPO}/snapshots/{COMMIT}"), "ms/models/Owner--Model-0.6B/snapshots/master".into()];
    for (hub, folder) in HUBS.into_iter().zip(folders) {
        let (root, mock, sources) = start(hub);
        let mut progress = Vec::new();
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let located = async { sources.locate(Path::new(ID), &mut |done, total| progress.push((done, total))) };
        let dir = runtime.block_on(located).unwrap();
        assert_eq!(dir, root.path().join(folder));
        let texts = [files::TOOL_CHAT_TEMPLATE, files::TOKENIZER_CONFIG, files::TOKENIZER, "LICENSE"];
        let order = [&[files::CONFIG, files::WEIGHTS_INDEX][..], &texts, &["one", "two"]].concat();
        assert_eq!(mock.state().fetched, order);
        order.iter().for_each(|name| assert_eq!(read(&dir, name), mock.state().files[name]));
        assert!(progress.is_sorted() && progress[0] == (0, 41) && progress.ends_with(&[(41, 41)]), "{progress:?}");
        assert!(!mock.state().storage_saw_token);

        mock.state().requests = 0;
        assert_eq!(find(&sources, ID), Ok(dir));
        assert_eq!(mock.state().requests, 0);
    }
}

#[test]
fn a_config_is_fetched_alone_and_once_and_the_rest_can_follow() {
    for hub in HUBS {
        let (_root, mock, sources) = start(hub);
        let config = sources.locate_config(Path::new(ID)).unwrap();
        assert_eq!(mock.state().fetched, [files::CONFIG]);
        mock.state().requests = 0;
        assert_eq!(sources.locate_config(Path::new(ID)).unwrap(), config);
        assert_eq!(mock.state().requests, 0);
        let dir = find(&sources, ID).unwrap();
        assert!(dir.join(files::CONFIG) == config && dir.join("two").is_file());
    }
}

#[test]
fn the_cache_has_the_layout_of_huggingface_hub() {
    let (root, _mock, sources) = start(Hub::HuggingFace);
    let dir = find(&sources, ID).unwrap();
    let link = |name| fs::read_link(dir.join(name)).unwrap().display().to_string();
    // As `printf {} | git hash-object --stdin` prints it.
    assert_eq!(link(files::TOKENIZER_CONFIG), "../../blobs/9e26dfeeb6e641a33dae4961196235bdb965b21b");
    assert_eq!(link("two"), format!("../../blobs/{}", sha256("second shard")));
    assert_eq!(read(&root.path().join(REPO), "refs/main"), COMMIT);
    assert_eq!(read(&root.path().join(REPO), &format!(".no_exist/{COMMIT}/{}", files::CHAT_TEMPLATE)), "");
}

#[test]
fn a_transfer_that_fails_is_resumed_or_repeated() {
    let whole_again = "HTTP/1.1 200 OK\r\ncontent-length: 12\r\n\r\nsecond";
    let error_page = "HTTP/1.1 200 OK\r\ncontent-length: 5\r\n\r\nsorry";
    let wrong_part = "HTTP/1.1 206 Partial Content\r\ncontent-range: bytes 7-11/12\r\n\r\nshard";
    for hub in HUBS {
        for (faults, last) in [
            (&[CUT][..], "two@3"),
            (&[CUT, whole_again], "two@6"),
            (&[CUT, error_page, BUSY], "two@3"),
            (&[CUT, wrong_part], "two"),
            (&[CUT, "HTTP/1.1 416 Range Not Satisfiable\r\n\r\n"], "two"),
            (&[BUSY, BUSY, BUSY, CUT, BUSY, BUSY, BUSY], "two@3"),
            (&["HTTP/1.1 403 Forbidden\r\n\r\nlink expired"], "two"),
            (&["HTTP/1.1 200 OK\r\n\r\nsecond shard and more"], "two"),
            (&[DAMAGED], "two"),
        ] {
            let (_root, mock, sources) = start(hub);
            mock.state().faults.extend(faults.iter().map(|&fault| ("two", fault)));
            assert_eq!(read(&find(&sources, ID).unwrap(), "two"), "second shard", "{faults:?}");
            assert_eq!(mock.state().fetched.last().unwrap(), last, "{faults:?}");
        }
    }
}

#[test]
fn a_damaged_file_is_never_cached_and_a_later_run_carries_on() {
    let tokens = "HTTP/1.1 200 OK\r\ncontent-length: 6\r\n\r\nTokens";
    for hub in HUBS {
        for (name, fault, problem, rest) in [
            ("two", DAMAGED, "two arrived damaged", &["two"][..]),
            ("two", CUT, "try again", &["two@3"]),
            (files::TOKENIZER, tokens, "tokenizer.json arrived damaged", &[files::TOKENIZER, "LICENSE", "one", "two"]),
        ] {
            let (root, mock, sources) = start(hub);
            mock.state().faults.extend([(name, fault); 5]);
            assert!(find(&sources, ID).unwrap_err().contains(problem), "{problem}");
            assert!(find(&offline(&root), ID).unwrap_err().contains("is incomplete"));
            mock.state().fetched.clear();
            assert_eq!(read(&find(&sources, ID).unwrap(), name), mock.state().files[name]);
            assert_eq!(mock.state().fetched, rest);
        }
    }
}

#[test]
fn what_an_earlier_download_left_is_checked_before_it_is_used() {
    let (root, _mock, sources) = start(Hub::HuggingFace);
    fs::write(fill(&root, &format!("{REPO}/blobs"), &[]).join(sha256("first shard")), "first shaRd").unwrap();
    assert_eq!(read(&find(&sources, ID).unwrap(), "one"), "first shard");

    let (_root, _mock, sources) = start(Hub::HuggingFace);
    let dir = find(&sources, ID).unwrap();
    fs::write(dir.join("one"), "first shaRd").unwrap();
    fs::remove_file(dir.join("two")).unwrap();
    assert_eq!(read(&find(&sources, ID).unwrap(), "one"), "first shard");

    let (_root, mock, sources) = start(Hub::ModelScope);
    mock.state().faults.extend([("two", CUT); 5]);
    find(&sources, ID).unwrap_err();
    mock.state().files.extend([("one", "newer shard"), ("two", "latest shard")]);
    let dir = find(&sources, ID).unwrap();
    assert_eq!([read(&dir, "one"), read(&dir, "two")], ["newer shard", "latest shard"]);
}

#[test]
fn ranks_that_share_a_cache_fetch_each_file_once() {
    for hub in HUBS {
        let (_root, mock, sources) = start(hub);
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| assert_eq!(read(&find(&sources, ID).unwrap(), "two"), "second shard"));
            }
        });
        assert_eq!(mock.state().fetched.len(), 8);
    }
}

#[test]
fn main_is_fetched_beside_another_branch() {
    let (root, _mock, sources) = start(Hub::HuggingFace);
    fill(&root, &format!("{REPO}/snapshots/abc"), &WHOLE);
    set_ref(&root, "experiment", "abc");
    assert!(find(&sources, ID).unwrap().ends_with(COMMIT));
}

#[test]
fn a_copy_that_is_named_for_its_branch_is_not_fetched_again() {
    let (root, mock, sources) = start(Hub::HuggingFace);
    let dir = fill(&root, &format!("{REPO}/snapshots/main"), &WHOLE);
    assert_eq!(find(&sources, ID), Ok(dir));
    assert!(mock.state().fetched.is_empty());
}

#[test]
fn cached_weights_gain_the_files_that_they_lack() {
    for hub in HUBS {
        for name in [files::TOKENIZER, files::TOOL_CHAT_TEMPLATE] {
            let (root, mock, sources) = start(hub);
            let dir = find(&sources, ID).unwrap();
            fs::remove_file(dir.join(name)).unwrap();
            assert_eq!(find(&offline(&root), ID).as_ref(), Ok(&dir));
            assert_eq!(find(&mock.sources_with(&root, &[]), ID).as_ref(), Ok(&dir), "a hub that refuses");
            assert_eq!(read(&find(&sources, ID).unwrap(), name), mock.state().files[name]);
        }
    }
}

#[test]
fn the_token_is_found_as_python_finds_it() {
    let mock = Mock::start();
    for (set, saved, is_accepted) in [
        (&[("HUGGING_FACE_HUB_TOKEN", " secret")][..], "", true),
        (&[("HF_TOKEN", "secret"), ("HUGGING_FACE_HUB_TOKEN", "old")], "old", true),
        (&[("HF_HOME", "~")], "secret\r\n", true),
        (&[("HF_TOKEN_PATH", "~/token")], "secret", true),
        (&[("HF_HOME", "~"), ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")], "secret", false),
        (&[("HF_TOKEN", "secret"), ("VLLM_USE_MODELSCOPE", "1")], "", false),
        (&[("MODELSCOPE_API_TOKEN", "secret")], "", false),
        (&[("HF_TOKEN", "secret\nmore")], "", false),
    ] {
        let root = TempDir::new().unwrap();
        fs::write(root.path().join("token"), saved).unwrap();
        let found = find(&mock.sources_with(&root, set), ID);
        assert_eq!(found.is_ok(), is_accepted, "{set:?}: {found:?}");
        assert!(!format!("{found:?}").contains("secret"));
    }
}

#[test]
fn an_unusable_model_costs_no_weights() {
    for (name, content, problem) in [
        (files::CONFIG, r#"{"model_type": "gpt2"}"#, "gpt2"),
        ("quant_model_description.json", r#"{"lm_head.weight": "W4A4"}"#, "W4A4"),
        (files::WEIGHTS_INDEX, r#"{"weight_map": {"a": "one", "b": "../two"}}"#, "inside the model's folder"),
        (files::WEIGHTS_INDEX, r#"{"weight_map": {"a": "one", "b": "three"}}"#, "three is missing"),
    ] {
        let (_root, mock, sources) = start(Hub::HuggingFace);
        mock.state().files.insert(name, content);
        assert!(find(&sources, ID).unwrap_err().contains(problem), "{problem}");
        assert!(!mock.state().fetched.contains(&"one".into()));
    }
}

#[test]
fn paths_and_offline_lookups_never_reach_the_hub() {
    let (root, mock, sources) = start(Hub::HuggingFace);
    // Tests run in the crate's folder, which has `src`.
    for path in
        ["/no/model", "./model", "../model", "~/model", "a/b/c", "a/b/", "model", "模型/a", "src/no-such-model", ""]
    {
        assert!(find(&sources, path).unwrap_err().contains("folder"), "{path}");
    }
    for switch in ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"] {
        assert!(find(&mock.sources_with(&root, &[(switch, "Yes")]), ID).unwrap_err().contains("unset HF_HUB_OFFLINE"));
    }
    assert_eq!(mock.state().requests, 0);
}

#[test]
fn a_hub_that_refuses_or_stays_silent_is_explained() {
    for (hub, fix) in HUBS.into_iter().zip(["set HF_TOKEN", "set MODELSCOPE_API_TOKEN"]) {
        let (_root, _mock, sources) = start(hub);
        assert!(find(&sources, "Owner/Other").unwrap_err().contains(fix));
    }
    let (root, silent) = (TempDir::new().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
    let endpoint = format!("http://user:password@{}", silent.local_addr().unwrap());
    let error =
        find(&sources(&root, &[("HF_ENDPOINT", &endpoint), ("HF_HUB_DOWNLOAD_TIMEOUT", "0.05")]), ID).unwrap_err();
    assert!(error.contains("sent nothing") && !error.contains("password"), "{error}");
}

#[test]
fn a_draft_head_may_be_a_pytorch_file_and_nothing_else_passes_for_one() {
    let (_root, mock, sources) = start(Hub::HuggingFace);
    let sources = Sources { kind: Kind::DraftHead, ..sources };
    assert!(find(&sources, ID).unwrap_err().contains("must be an EAGLE3 head"));
    assert_eq!(mock.state().fetched, [files::CONFIG]);

    mock.state().files.insert(files::CONFIG, r#"{"architectures": ["LlamaForCausalLMEagle3"]}"#);
    mock.state().files.remove(files::WEIGHTS_INDEX);
    mock.state().fetched.clear();
    let dir = find(&sources, ID).unwrap();
    assert_eq!(mock.state().fetched, [files::CONFIG, "LICENSE", files::TORCH_WEIGHTS]);
    mock.state().requests = 0;
    assert_eq!(find(&sources, ID), Ok(dir));
    assert_eq!(mock.state().requests, 0);
}
