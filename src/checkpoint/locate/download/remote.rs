//! A model's files as a hub lists them.

use std::collections::BTreeMap;

use aws_lc_rs::digest::{self, Context};
use url::Url;

/// One revision of a model.
pub(super) struct Revision {
    /// The name of its folder in the cache.
    pub name: String,
    pub files: BTreeMap<String, RemoteFile>,
}

pub(super) struct RemoteFile {
    pub url: Url,
    pub size: u64,
    /// A hub hides it from those who may not fetch the file, and a mirror may leave it out.
    pub checksum: Option<Checksum>,
}

/// In lower-case hexadecimal, so it is also safe as a file's name.
pub(super) enum Checksum {
    Sha256(String),
    /// The id that Git gives a file's content.
    GitBlob(String),
}

impl Checksum {
    pub fn sha256(text: &str) -> Option<Self> {
        is_hex(text, 64).then(|| Self::Sha256(text.to_lowercase()))
    }

    pub fn git_blob(text: &str) -> Option<Self> {
        is_hex(text, 40).then(|| Self::GitBlob(text.to_lowercase()))
    }

    pub fn hex(&self) -> &str {
        let (Self::Sha256(hex) | Self::GitBlob(hex)) = self;
        hex
    }
}

pub(super) fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}

/// Tells whether the bytes that it is given are those of a file.
pub(super) struct Verifier<'a> {
    file: &'a RemoteFile,
    digest: Context,
    pub seen: u64,
}

impl<'a> Verifier<'a> {
    pub fn new(file: &'a RemoteFile) -> Self {
        let mut digest = Context::new(&digest::SHA256);
        if let Some(Checksum::GitBlob(_)) = file.checksum {
            digest = Context::new(&digest::SHA1_FOR_LEGACY_USE_ONLY);
            digest.update(format!("blob {}\0", file.size).as_bytes());
        }
        Self { file, digest, seen: 0 }
    }

    pub fn matches(&self) -> bool {
        let hex: String = self.digest.clone().finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        self.seen == self.file.size && self.file.checksum.as_ref().is_none_or(|checksum| checksum.hex() == hex)
    }

    pub fn update(&mut self, bytes: &[u8]) {
        self.digest.update(bytes);
        self.seen += bytes.len() as u64;
    }
}

impl std::io::Write for Verifier<'_> {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
