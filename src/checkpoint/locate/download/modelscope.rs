//! The API of ModelScope, as its Python client `modelscope-hub` 0.5 uses it.

use std::collections::BTreeMap;

use serde::Deserialize;
use ureq::http::header;

use super::http::{Client, Failure};
use super::remote::{Checksum, RemoteFile, Revision};
use crate::checkpoint::locate::HubId;
use crate::checkpoint::locate::variables::Variables;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Answer {
    data: Option<Data>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Data {
    files: Option<Vec<Entry>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Entry {
    r#type: Option<String>,
    path: String,
    #[serde(default)]
    size: u64,
    sha256: Option<String>,
}

pub(super) fn client(variables: &Variables) -> Client {
    let endpoint = variables.text("MODELSCOPE_ENDPOINT").or_else(|| variables.text("MODELSCOPE_DOMAIN"));
    // Older routes read the cookie, and newer ones the header.
    let credentials = variables.text("MODELSCOPE_API_TOKEN").map(|token| {
        vec![(header::AUTHORIZATION, format!("Bearer {token}")), (header::COOKIE, format!("m_session_id={token}"))]
    });
    Client::new(endpoint.unwrap_or("https://modelscope.cn"), credentials.unwrap_or_default(), variables)
}

/// Files are asked for by branch. If it moves meanwhile, they fail their checksums.
pub(super) fn list(client: &Client, id: &HubId, branch: &str) -> Result<Revision, Failure> {
    let repo = format!("api/v1/models/{id}/repo");
    let listing = client.url(&format!("{repo}/files"), &[("Revision", branch), ("Recursive", "True")])?;
    // A refusal can come with the status 200.
    let entries = client.json::<Answer>(&listing)?.0.data.and_then(|data| data.files).ok_or(Failure::Refused)?;
    let mut files = BTreeMap::new();
    for Entry { path, size, sha256, .. } in entries.into_iter().filter(|entry| entry.r#type.as_deref() != Some("tree"))
    {
        let url = client.url(&repo, &[("Revision", branch), ("FilePath", &path)])?;
        files.insert(path, RemoteFile { url, size, checksum: sha256.as_deref().and_then(Checksum::sha256) });
    }
    Ok(Revision { name: branch.into(), files })
}
