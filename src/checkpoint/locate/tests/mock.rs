//! A stand-in for both hubs on the loopback interface, which redirects to a second server for the weights.

use std::collections::{BTreeMap, VecDeque};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::{Value, json};

use super::*;

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const SHARDS: [&str; 2] = ["one", "two"];

#[derive(Default)]
pub struct State {
    pub files: BTreeMap<&'static str, &'static str>,
    /// What to answer, each once, in place of a file.
    pub faults: VecDeque<(&'static str, &'static str)>,
    pub requests: usize,
    /// Each file that was sent, with `@offset` if it was not from its start.
    pub fetched: Vec<String>,
    pub storage_saw_token: bool,
    hub: String,
    storage: String,
}

pub struct Mock(Arc<Mutex<State>>);

impl Mock {
    pub fn start() -> Self {
        let files = BTreeMap::from([
            (files::CONFIG, r#"{"model_type": "qwen3"}"#),
            (files::WEIGHTS_INDEX, r#"{"weight_map": {"a": "one", "b": "two"}}"#),
            (files::TOOL_CHAT_TEMPLATE, "tools"),
            (files::TOKENIZER, "tokens"),
            (files::TOKENIZER_CONFIG, "{}"),
            ("LICENSE", "terms"),
            ("one", "first shard"),
            ("two", "second shard"),
            ("pytorch_model.bin", "not needed"),
        ]);
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [hub, storage] = listeners.each_ref().map(|listener| format!("http://{}", listener.local_addr().unwrap()));
        let state = Arc::new(Mutex::new(State { files, hub, storage, ..State::default() }));
        for (listener, is_hub) in listeners.into_iter().zip([true, false]) {
            let state = state.clone();
            thread::spawn(move || listener.incoming().flatten().for_each(|to| state.lock().unwrap().serve(to, is_hub)));
        }
        Self(state)
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    /// The token is only that of `hub`, so that the other's would be refused.
    pub fn sources(&self, root: &TempDir, hub: Hub) -> Sources {
        match hub {
            Hub::HuggingFace => self.sources_with(root, &[("HF_TOKEN", "secret\n")]),
            Hub::ModelScope => {
                self.sources_with(root, &[("VLLM_USE_MODELSCOPE", "True"), ("MODELSCOPE_API_TOKEN", "secret")])
            }
        }
    }

    pub fn sources_with(&self, root: &TempDir, set: &[(&str, &str)]) -> Sources {
        let [hugging_face, modelscope] = ["mirror/", "scope"].map(|path| format!("{}/{path}", self.state().hub));
        sources(root, &[&[("HF_ENDPOINT", &*hugging_face), ("MODELSCOPE_ENDPOINT", &*modelscope)], set].concat())
    }
}

impl State {
    fn serve(&mut self, mut stream: TcpStream, is_hub: bool) {
        let head: Vec<_> =
            BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        let target = head[0].split(' ').nth(1).unwrap().replace("%2F", "/");
        let offset = head.iter().find_map(|line| line.strip_prefix("range: bytes=")?.strip_suffix('-')?.parse().ok());
        self.requests += 1;
        let response = if !is_hub {
            self.storage_saw_token |= head.concat().contains("secret");
            self.file(&target[1..], offset)
        } else if head.iter().any(|line| line == "authorization: Bearer secret") && target.contains(ID) {
            self.route(&target.replace(ID, "ID").replace(COMMIT, "COMMIT"), offset)
        } else {
            respond("401 Unauthorized", "", "")
        };
        stream.write_all(response.as_bytes()).unwrap();
    }

    fn route(&mut self, target: &str, offset: Option<usize>) -> String {
        let redirect = |to: String| respond("307 Temporary Redirect", &format!("location: {to}\r\n"), "");
        if let Some(name) = target.strip_prefix("/mirror/ID/resolve/COMMIT/") {
            return redirect(format!("/moved/{ID}/{name}"));
        }
        let modelscope_file = target.strip_prefix("/scope/api/v1/models/ID/repo?Revision=master&FilePath=");
        if let Some(name) = modelscope_file.or(target.strip_prefix("/moved/ID/")) {
            return if SHARDS.contains(&name) {
                redirect(format!("{}/{name}", self.storage))
            } else {
                self.file(name, offset)
            };
        }
        let tree: Vec<_> = self.files.iter().map(|(path, body)| tree_entry(path, body)).collect();
        let (body, headers) = match target {
            "/mirror/api/models/ID/revision/main" => (json!({"sha": COMMIT}), String::new()),
            "/mirror/api/models/ID/tree/COMMIT?recursive=true" => {
                (json!(tree[..3]), format!("link: <{}/tree?cursor=3>; rel=\"next\"\r\n", self.storage))
            }
            "/mirror/api/models/ID/tree/COMMIT?cursor=3" => (json!(tree[3..]), String::new()),
            "/scope/api/v1/models/ID/repo/files?Revision=master&Recursive=True" => {
                let entry = |(path, body): (&&str, &&str)| json!({"Type": "blob", "Path": path, "Size": body.len(), "Sha256": sha256(body)});
                (json!({"Code": 200, "Data": {"Files": Vec::from_iter(self.files.iter().map(entry))}}), String::new())
            }
            _ => return respond("404 Not Found", "", ""),
        };
        respond("200 OK", &headers, &body.to_string())
    }

    fn file(&mut self, name: &str, offset: Option<usize>) -> String {
        if let Some((_, fault)) = self.faults.pop_front_if(|(spoilt, _)| *spoilt == name) {
            return fault.replacen("\r\n", "\r\nconnection: close\r\n", 1);
        }
        let body = self.files[name];
        self.fetched.push(offset.map_or(name.into(), |offset| format!("{name}@{offset}")));
        let Some(offset) = offset else { return respond("200 OK", "", body) };
        let range = format!("content-range: bytes {offset}-{}/{}\r\n", body.len() - 1, body.len());
        respond("206 Partial Content", &range, &body[offset..])
    }
}

fn respond(status: &str, headers: &str, body: &str) -> String {
    format!("HTTP/1.1 {status}\r\nconnection: close\r\n{headers}content-length: {}\r\n\r\n{body}", body.len())
}

fn tree_entry(path: &str, body: &str) -> Value {
    let oid = hex(digest(&SHA1_FOR_LEGACY_USE_ONLY, format!("blob {}\0{body}", body.len()).as_bytes()).as_ref());
    let lfs = SHARDS.contains(&path).then(|| json!({"oid": sha256(body)}));
    json!({"type": "file", "path": path, "size": body.len(), "oid": oid, "lfs": lfs})
}

pub fn sha256(body: &str) -> String {
    hex(digest(&SHA256, body.as_bytes()).as_ref())
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
