//! Named tensors, in whichever kind of file they were saved. It knows nothing of models.

#[cfg(feature = "tensor-files")]
mod folder;
#[cfg(feature = "tensor-files")]
mod npy;
#[cfg(feature = "tensor-files")]
mod torch;

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use memmap2::Mmap;

use super::files;
use crate::acl::DType;
use crate::{Error, Result, checkpoint};

/// A zip archive, and the pickled magic number of PyTorch before 1.6.
const TORCH_STARTS: [&[u8]; 2] = [b"PK\x03\x04", b"\x80\x02\x8a\x0a"];
const NPY_START: &[u8] = b"\x93NUMPY";

/// A tensor on the host, row-major.
pub(super) struct Array {
    pub(super) dtype: DType,
    pub(super) shape: Vec<usize>,
    pub(super) bytes: Vec<u8>,
}

impl Array {
    pub(super) fn values(&self) -> Vec<f32> {
        self.dtype.decode(&self.bytes)
    }
}

/// The error follows the file's name in a message.
type Parsed<T> = std::result::Result<T, String>;
/// A tensor is read only when it is wanted, since a dump can hold thousands that are not.
type Entries = BTreeMap<String, Box<dyn Fn() -> Parsed<Array>>>;

pub(super) struct Tensors {
    path: PathBuf,
    /// In words, such as "a PyTorch file".
    pub(super) kind: &'static str,
    /// Only a safetensors file has any.
    pub(super) metadata: HashMap<String, String>,
    entries: Entries,
}

impl Tensors {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let map = (!path.is_dir()).then(|| files::map(path)).transpose()?;
        let opened = match map {
            Some(map) if map.starts_with(NPY_START) => Err("is one array; give the folder of .npy files".into()),
            Some(map) if !TORCH_STARTS.iter().any(|start| map.starts_with(start)) => Self::safetensors(path, map),
            _ => {
                Self::other(path).map(|(kind, entries)| Self { path: path.into(), kind, metadata: [].into(), entries })
            }
        };
        opened.map_err(|problem| files::refusal(path, problem))
    }

    fn safetensors(path: &Path, map: Mmap) -> Parsed<Self> {
        let again = |problem| format!("{problem}; save it again, or make a dump with scripts/dump_golden.py");
        let (data_start, header) = checkpoint::read_header(&map).map_err(again)?;
        let (map, mut entries) = (Rc::new(map), Entries::new());
        for (name, info) in header.tensors() {
            let (map, info) = (map.clone(), info.clone());
            let read = move || {
                let dtype = DType::from_stored(info.dtype).ok_or_else(|| unsupported(info.dtype))?;
                let bytes = map[data_start..][info.data_offsets.0..info.data_offsets.1].to_vec();
                Ok(Array { dtype, shape: info.shape.clone(), bytes })
            };
            entries.insert(name, Box::new(read));
        }
        let metadata = header.metadata().clone().unwrap_or_default();
        Ok(Self { path: path.into(), kind: "a safetensors file", metadata, entries })
    }

    #[cfg(feature = "tensor-files")]
    fn other(path: &Path) -> Parsed<(&'static str, Entries)> {
        if path.is_dir() { folder::list(path) } else { Ok(("a PyTorch file", torch::list(path)?)) }
    }

    #[cfg(not(feature = "tensor-files"))]
    fn other(_: &Path) -> Parsed<(&'static str, Entries)> {
        Err("is a PyTorch file or a folder; turn on the `tensor-files` feature of ascend-llm to read it".into())
    }

    /// The items of a tuple, a list or an inner dict are named with a dot and their index or key.
    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    pub(super) fn read(&self, name: &str) -> Result<Array> {
        let read = self.entries.get(name).ok_or_else(|| self.refusal(format!("lacks the tensor {name}")))?;
        read().map_err(|problem| self.refusal(format!("holds {name}, which {problem}")))
    }

    pub(super) fn refusal(&self, problem: String) -> Error {
        files::refusal(&self.path, problem)
    }
}

fn unsupported(dtype: impl std::fmt::Debug) -> String {
    format!("is of the type {dtype:?}; save values as f32, bf16 or fp16, and ids as int32 or int64")
}
