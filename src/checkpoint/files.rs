//! The names of a checkpoint's files, and opening them as people really have them.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{ErrorKind, Read, Seek};
use std::path::Path;

use super::{Error, Result};

pub(super) const CONFIG: &str = "config.json";
pub(super) const GENERATION_CONFIG: &str = "generation_config.json";
pub(super) const WEIGHTS: &str = "model.safetensors";
pub(super) const WEIGHTS_INDEX: &str = "model.safetensors.index.json";
/// Read only for a draft head.
pub(super) const TORCH_WEIGHTS: &str = "pytorch_model.bin";
pub(super) const TOKENIZER: &str = "tokenizer.json";
pub(super) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub(super) const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub(super) const CHAT_TEMPLATE: &str = "chat_template.jinja";
pub(super) const TOOL_CHAT_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
pub(super) const GPTQ_CONFIG: &str = "quantize_config.json";
const MODELSLIM_DESCRIPTION: &str = "quant_model_description";

pub(super) const DOWNLOAD_AGAIN: &str = "download or copy it again";

/// Several times the largest tokenizer or shard index in use.
const MAX_TABLE_BYTES: u64 = 256 << 20;
/// For any other text file. Parsed JSON can take 40 times the memory of its text.
const MAX_SETTINGS_BYTES: u64 = 16 << 20;
pub(crate) const LFS_POINTER_START: &[u8] = b"version https://git-lfs";

/// Whether the folder has an entry of this name. A dangling link counts, so that it is reported and not taken for
/// an optional file that the model does not have.
pub(super) fn is_present(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// The names in a folder. One that cannot be read has none.
pub(super) fn list(dir: &Path) -> BTreeSet<String> {
    let dir = if dir.as_os_str().is_empty() { Path::new(".") } else { dir };
    let entries = dir.read_dir().into_iter().flatten().flatten();
    entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect()
}

/// Whether a file or folder holds terms that go with every copy of the model, such as `LICENSE.txt` or `MODEL_LICENSE`.
pub(super) fn is_licence(name: &str) -> bool {
    let name = name.to_ascii_uppercase().replace('-', "_");
    let words = ["LICENSE", "LICENCE", "COPYING", "COPYRIGHT", "NOTICE", "USE_POLICY", "TERMS"];
    !name.starts_with('.') && words.iter().any(|word| name.contains(word))
}

/// The file that marks an msModelSlim checkpoint, among a model's `names`. Some exports add the type to its name.
pub(super) fn modelslim_description(names: &BTreeSet<String>) -> Option<&str> {
    find(names, MODELSLIM_DESCRIPTION, ".json")
}

/// The one file that holds a model's weights, or the index of those that do.
pub(super) enum Listing<'a> {
    Single(&'a str),
    Index(&'a str),
}

impl<'a> Listing<'a> {
    pub fn among(names: &'a BTreeSet<String>) -> Option<Self> {
        let named = |name: &str| names.get(name).map(String::as_str);
        // As in transformers, the single file wins over an index left from an earlier save.
        let usual = || named(WEIGHTS).map(Self::Single).or_else(|| named(WEIGHTS_INDEX).map(Self::Index));
        if modelslim_description(names).is_none() {
            return usual();
        }
        let index = |stem| find(names, stem, ".safetensors.index.json").map(Self::Index);
        let single = || find(names, "quant_model_weight", ".safetensors").filter(|name| !name.contains("-of-"));
        index("quant_model_weight").or_else(|| single().map(Self::Single)).or_else(usual).or_else(|| index(""))
    }
}

/// The first of `names` with this start and end.
pub(super) fn find<'a>(names: &'a BTreeSet<String>, start: &str, end: &str) -> Option<&'a str> {
    names.iter().map(String::as_str).find(|name| name.starts_with(start) && name.ends_with(end))
}

/// Opens a regular file that holds its own content, and gives its length.
pub(super) fn open(path: &Path) -> Result<(File, u64)> {
    let io_error = |cause| Error::io(path, cause);
    // Looked at before it is opened, because opening a named pipe blocks.
    let metadata = fs::metadata(path).map_err(|cause| match cause.kind() {
        ErrorKind::NotFound if is_present(path) => Error::bad_file(
            path,
            "is a link to a file that does not exist",
            "download it again, or copy the folder with its links followed (`cp -rL`)",
        ),
        ErrorKind::NotFound => Error::missing_file(path, DOWNLOAD_AGAIN),
        _ => io_error(cause),
    })?;
    if !metadata.is_file() {
        return Err(Error::bad_file(path, "is not a regular file", DOWNLOAD_AGAIN));
    }
    let mut file = File::open(path).map_err(io_error)?;
    let mut start = [0; LFS_POINTER_START.len()];
    if file.read_exact(&mut start).is_ok() && start == LFS_POINTER_START {
        let fix = "run `git lfs install` and `git lfs pull` in its folder";
        return Err(Error::bad_file(path, "is a Git LFS pointer, not the file itself", fix));
    }
    file.rewind().map_err(io_error)?;
    Ok((file, metadata.len()))
}

/// Reads a UTF-8 file, without the byte order mark that Windows editors add.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let (mut file, len) = open(path)?;
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let is_table = name == TOKENIZER || name.ends_with(".index.json") || name.starts_with(MODELSLIM_DESCRIPTION);
    let limit = if is_table { MAX_TABLE_BYTES } else { MAX_SETTINGS_BYTES };
    if len > limit {
        let problem = format!("has {len} bytes, over the limit of {limit}");
        return Err(Error::bad_file(path, problem, "check that it is the right file"));
    }
    let mut text = String::new();
    file.read_to_string(&mut text).map_err(|cause| match cause.kind() {
        ErrorKind::InvalidData => Error::bad_file(path, "is not UTF-8 text", "save it as UTF-8, or download it again"),
        _ => Error::io(path, cause),
    })?;
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    Ok(text)
}
