//! The API of Hugging Face's hub and of its mirrors.

use std::collections::{BTreeMap, HashSet};
use std::fs;

use serde::Deserialize;
use ureq::http::header;

use super::http::{Client, Failure};
use super::remote::{Checksum, RemoteFile, Revision, is_hex};
use crate::checkpoint::locate::HubId;
use crate::checkpoint::locate::variables::Variables;

#[derive(Deserialize)]
struct Info {
    sha: String,
}

#[derive(Deserialize)]
struct Entry {
    r#type: String,
    path: String,
    #[serde(default)]
    size: u64,
    #[serde(default)]
    oid: String,
    lfs: Option<Large>,
}

/// A file for which Git holds only a pointer.
#[derive(Deserialize)]
struct Large {
    #[serde(default)]
    oid: String,
}

pub(super) fn client(variables: &Variables) -> Client {
    let saved = || {
        let path = variables.path("HF_TOKEN_PATH").unwrap_or_else(|| variables.hugging_face_home().join("token"));
        Some(fs::read_to_string(path).ok()?.trim().to_owned()).filter(|token| !token.is_empty())
    };
    let given = variables.text("HF_TOKEN").or_else(|| variables.text("HUGGING_FACE_HUB_TOKEN"));
    let is_withheld = variables.switch("HF_HUB_DISABLE_IMPLICIT_TOKEN") == Some(true);
    let token = given.map(String::from).or_else(saved).filter(|_| !is_withheld);
    let credentials = Vec::from_iter(token.map(|token| (header::AUTHORIZATION, format!("Bearer {token}"))));
    Client::new(variables.text("HF_ENDPOINT").unwrap_or("https://huggingface.co"), credentials, variables)
}

/// A branch is first resolved to a commit, so that all files are of one even if it moves meanwhile.
pub(super) fn list(client: &Client, id: &HubId, revision: &str) -> Result<Revision, Failure> {
    let commit = if is_hex(revision, 40) {
        revision.to_owned()
    } else {
        client.json::<Info>(&client.url(&format!("api/models/{id}/revision/{revision}"), &[])?)?.0.sha
    };
    if !is_hex(&commit, 40) {
        return Err(Failure::Lasting(format!("the hub gives {commit:?} as the commit of {revision}")));
    }
    let mut page = client.url(&format!("api/models/{id}/tree/{commit}"), &[("recursive", "true")])?;
    let (mut files, mut queries) = (BTreeMap::new(), HashSet::new());
    loop {
        let (entries, link) = client.json::<Vec<Entry>>(&page)?;
        for Entry { path, size, oid, lfs, .. } in entries.into_iter().filter(|entry| entry.r#type == "file") {
            let url = client.url(&format!("{id}/resolve/{commit}/{path}"), &[])?;
            let checksum = lfs.map_or_else(|| Checksum::git_blob(&oid), |large| Checksum::sha256(&large.oid));
            files.insert(path, RemoteFile { url, size, checksum });
        }
        match link.as_deref().and_then(next_query) {
            // A mirror passes on the hub's own address, which its users cannot reach, so only the query is taken.
            Some(query) if queries.insert(query.to_owned()) => page.set_query(Some(query)),
            _ => return Ok(Revision { name: commit, files }),
        }
    }
}

/// The query of the next page, from a header such as `<https://host/path?cursor=a>; rel="next"`.
fn next_query(link: &str) -> Option<&str> {
    let mut links = link.split('<').filter_map(|link| link.split_once('>'));
    Some(links.find(|(_, relation)| relation.contains("next"))?.0.split_once('?')?.1)
}
