//! Downloads from a stand-in hub on the loopback interface.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use serde_json::json;

use super::*;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[derive(Default)]
struct MockHub {
    files: BTreeMap<&'static str, &'static str>,
    /// What to answer, once, in place of the second shard.
    fault: Option<&'static str>,
    requests: usize,
    fetched: Vec<String>,
}

impl MockHub {
    fn start(root: &TempDir) -> (Sources, Arc<Mutex<Self>>) {
        let files = BTreeMap::from([
            (files::CONFIG, r#"{"model_type": "qwen3"}"#),
            (files::WEIGHTS_INDEX, r#"{"weight_map": {"a": "one", "b": "two"}}"#),
            (files::TOKENIZER, "tokens"),
            (files::TOKENIZER_CONFIG, "{}"),
            ("one", "first shard"),
            ("two", "second shard"),
            ("pytorch_model.bin", "not needed"),
        ]);
        let hub = Arc::new(Mutex::new(Self { files, ..Self::default() }));
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (sources, served) = (online(root, &listener), hub.clone());
        thread::spawn(move || listener.incoming().flatten().for_each(|stream| served.lock().unwrap().serve(stream)));
        (sources, hub)
    }

    fn serve(&mut self, mut stream: TcpStream) {
        let lines: Vec<_> =
            BufReader::new(&stream).lines().map_while(Result::ok).take_while(|l| !l.is_empty()).collect();
        let mut request = lines[0].split([' ', '?']);
        let (is_get, path) = (request.next() == Some("GET"), request.next().unwrap());
        let name = path.rsplit('/').next().unwrap();
        self.requests += 1;
        let body = if !path.contains(ID) || !lines.iter().any(|line| line.ends_with("Bearer secret")) {
            return stream.write_all(b"HTTP/1.1 401 Unauthorized\r\nconnection: close\r\n\r\n").unwrap();
        } else if path.starts_with("/api/") {
            let entry =
                |(path, body): (&&str, &&str)| json!({"type": "file", "oid": "", "path": path, "size": body.len()});
            json!(self.files.iter().map(entry).collect::<Vec<_>>()).to_string()
        } else if let Some(fault) = self.fault.take_if(|_| is_get && name == "two") {
            return stream.write_all(fault.as_bytes()).unwrap();
        } else {
            self.fetched.extend(is_get.then(|| name.into()));
            self.files[name].into()
        };
        let headers = format!("etag: \"{name}\"\r\nx-repo-commit: {COMMIT}\r\ncontent-length: {}", body.len());
        let body = if is_get { &body } else { "" };
        write!(stream, "HTTP/1.1 200 OK\r\nconnection: close\r\n{headers}\r\n\r\n{body}").unwrap();
    }
}

fn online(root: &TempDir, listener: &TcpListener) -> Sources {
    let mut sources = Sources { offline: false, ..offline(root) };
    sources.hub.endpoint = format!("http://{}", listener.local_addr().unwrap());
    sources
}

#[test]
fn just_the_needed_files_are_fetched_once_even_inside_a_runtime() {
    let root = TempDir::new().unwrap();
    let (sources, hub) = MockHub::start(&root);
    let mut progress = Vec::new();
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let dir =
        runtime.block_on(async { sources.locate(Path::new(ID), &mut |done, total| progress.push((done, total))) });
    let dir = dir.unwrap();
    assert_eq!(dir, root.path().join(REPO).join("snapshots").join(COMMIT));
    let order = [files::CONFIG, files::WEIGHTS_INDEX, files::TOKENIZER_CONFIG, files::TOKENIZER, "one", "two"];
    assert_eq!(hub.lock().unwrap().fetched, order);
    assert!(progress.is_sorted() && progress[0] == (0, 31) && progress.ends_with(&[(31, 31)]), "{progress:?}");

    hub.lock().unwrap().requests = 0;
    assert_eq!(find(&sources, ID), Ok(dir));
    assert_eq!(hub.lock().unwrap().requests, 0);
}

#[test]
fn an_interrupted_or_spoilt_download_is_completed() {
    for fault in
        ["HTTP/1.1 200 OK\r\ncontent-length: 12\r\n\r\nsec", "HTTP/1.1 403 Forbidden\r\n\r\nlink expired, sorry"]
    {
        let root = TempDir::new().unwrap();
        let (sources, hub) = MockHub::start(&root);
        hub.lock().unwrap().fault = Some(fault);
        assert!(find(&sources, ID).unwrap_err().contains("try again"));
        assert!(find(&offline(&root), ID).unwrap_err().contains("is incomplete"));
        assert_eq!(fs::read_to_string(find(&sources, ID).unwrap().join("two")).unwrap(), "second shard");
        assert_eq!(hub.lock().unwrap().fetched.iter().filter(|name| *name == "one").count(), 1);
    }
}

#[test]
fn cached_weights_gain_their_tokenizer() {
    let root = TempDir::new().unwrap();
    let (sources, _hub) = MockHub::start(&root);
    let dir = find(&sources, ID).unwrap();
    fs::remove_file(dir.join(files::TOKENIZER)).unwrap();
    assert_eq!(find(&offline(&root), ID).as_ref(), Ok(&dir));
    assert!(find(&sources, ID).unwrap().join(files::TOKENIZER).is_file());
}

#[test]
fn an_unusable_model_costs_no_weights() {
    for (name, content, problem) in [
        (files::CONFIG, r#"{"model_type": "gpt2"}"#, "gpt2"),
        ("quant_model_description.json", r#"{"lm_head.weight": "W4A4"}"#, "W4A4"),
        (files::WEIGHTS_INDEX, r#"{"weight_map": {"a": "one", "b": "../two"}}"#, "inside the model's folder"),
        (files::WEIGHTS_INDEX, r#"{"weight_map": {"a": "one", "b": "three"}}"#, "three is missing"),
    ] {
        let root = TempDir::new().unwrap();
        let (sources, hub) = MockHub::start(&root);
        hub.lock().unwrap().files.insert(name, content);
        assert!(find(&sources, ID).unwrap_err().contains(problem), "{problem}");
        assert!(!hub.lock().unwrap().fetched.contains(&"one".into()));
    }
}

#[test]
fn paths_and_offline_lookups_never_reach_the_hub() {
    let root = TempDir::new().unwrap();
    let (mut sources, hub) = MockHub::start(&root);
    // Tests run in the crate's folder, which has `src`.
    for path in
        ["/no/model", "./model", "../model", "~/model", "a/b/c", "a/b/", "model", "模型/a", "src/no-such-model", ""]
    {
        assert!(find(&sources, path).unwrap_err().contains("folder"), "{path}");
    }
    sources.offline = true;
    assert!(find(&sources, ID).unwrap_err().contains("unset HF_HUB_OFFLINE"));
    assert_eq!(hub.lock().unwrap().requests, 0);
}

#[test]
fn a_hub_that_refuses_or_stays_silent_is_explained() {
    let root = TempDir::new().unwrap();
    assert!(find(&MockHub::start(&root).0, "Owner/Other").unwrap_err().contains("set HF_TOKEN"));

    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut sources = online(&root, &silent);
    sources.hub.patience = Duration::from_millis(50);
    assert!(find(&sources, ID).unwrap_err().contains("sent nothing for 50ms"));
}
