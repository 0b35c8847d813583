//! A checkpoint's tensors, mapped from one safetensors file or from the shards that an index lists.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::Range;
use std::path::{Component, Path, PathBuf};

use memmap2::Mmap;
use safetensors::Dtype;
use safetensors::tensor::Metadata;

use super::files::{self, DOWNLOAD_AGAIN, Listing};
use super::json::Object;
use super::module::Module;
use super::{Error, FloatType, Result};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const HEADER_START: usize = size_of::<u64>();

/// The tensors of a checkpoint, by name. Their bytes are read from disk when first touched.
///
/// The files are mapped into memory, so they must not be rewritten in place or cut short while this value lives.
///
/// ```
/// use ascend_llm::checkpoint::{Checkpoint, FloatType};
///
/// let checkpoint = Checkpoint::open("test-data/tiny-qwen3-moe")?;
/// let embedding = checkpoint.weights().get("model.embed_tokens.weight")?;
/// assert_eq!((embedding.shape(), embedding.float_type()?), (&[768, 128][..], FloatType::Bf16));
/// assert_eq!(embedding.bytes().len(), 768 * 128 * 2);
/// # Ok::<(), ascend_llm::checkpoint::Error>(())
/// ```
pub struct Weights {
    /// The index, or the single file.
    listing: PathBuf,
    shards: Vec<Shard>,
    tensors: BTreeMap<String, Entry>,
}

struct Shard {
    path: PathBuf,
    map: Mmap,
}

struct Entry {
    shard: usize,
    dtype: Dtype,
    shape: Vec<usize>,
    range: Range<usize>,
}

impl Weights {
    pub(super) fn none() -> Self {
        Self { listing: PathBuf::new(), shards: Vec::new(), tensors: BTreeMap::new() }
    }

    pub(super) fn open(dir: &Path) -> Result<Self> {
        let names = files::list(dir);
        let index_name = match Listing::among(&names) {
            Some(Listing::Single(name)) => return Self::map(dir.join(name), [dir.join(name)], |_| None),
            Some(Listing::Index(name)) => name,
            None => return Err(explain_weight_files(dir, &names)),
        };
        let index_path = dir.join(index_name);
        let index = Index::read(&index_path)?;
        let shards: Vec<_> = index.shards().into_iter().map(|name| dir.join(name)).collect();
        let missing: Vec<_> = shards.iter().filter(|path| !files::is_present(path)).collect();
        if let Some(first) = missing.first() {
            let (absent, listed) = (missing.len(), shards.len());
            let fix = format!("finish the download (absent: {absent} of {listed} shards in {index_name})");
            return Err(Error::missing_file(first, fix));
        }
        Self::map(index_path, shards, |name| Some(dir.join(index.shard_of.get(name)?)))
    }

    /// `home` says which file's copy counts when a tensor is in several.
    pub(super) fn map(
        listing: PathBuf,
        paths: impl IntoIterator<Item = PathBuf>,
        home: impl Fn(&str) -> Option<PathBuf>,
    ) -> Result<Self> {
        let (mut shards, mut tensors) = (Vec::new(), BTreeMap::new());
        for path in paths {
            let (file, _) = files::open(&path)?;
            // SAFETY: the map is read-only, and `Weights` documents that its files must not change while it lives.
            let map = unsafe { Mmap::map(&file) }.map_err(|cause| Error::io(&path, cause))?;
            let (data_start, header) =
                read_header(&map).map_err(|problem| Error::bad_file(&path, problem, DOWNLOAD_AGAIN))?;
            for (name, info) in header.tensors() {
                if !tensors.contains_key(&name) || home(&name).as_ref() == Some(&path) {
                    let range = data_start + info.data_offsets.0..data_start + info.data_offsets.1;
                    tensors.insert(
                        name,
                        Entry { shard: shards.len(), dtype: info.dtype, shape: info.shape.clone(), range },
                    );
                }
            }
            shards.push(Shard { path, map });
        }
        Ok(Self { listing, shards, tensors })
    }

    /// `tensors` of the file at `path`, each a name, a type, a shape and its elements, which take `bytes` together.
    #[cfg(feature = "tensor-files")]
    pub(super) fn in_memory(
        path: &Path,
        bytes: usize,
        tensors: impl Iterator<Item = Result<(String, Dtype, Vec<usize>, Vec<u8>)>>,
    ) -> Result<Self> {
        let no_memory = |cause| Error::io(path, cause);
        let (mut map, mut entries, mut end) =
            (memmap2::MmapMut::map_anon(bytes).map_err(no_memory)?, BTreeMap::new(), 0);
        for tensor in tensors {
            let (name, dtype, shape, elements) = tensor?;
            let range = end..end + elements.len();
            end = range.end;
            map[range.clone()].copy_from_slice(&elements);
            entries.insert(name, Entry { shard: 0, dtype, shape, range });
        }
        let shard = Shard { path: path.into(), map: map.make_read_only().map_err(no_memory)? };
        Ok(Self { listing: path.into(), shards: vec![shard], tensors: entries })
    }

    /// Adds the tensor that `other` calls `name`, as `new_name`.
    pub(super) fn adopt(&mut self, mut other: Self, name: &str, new_name: &str) -> Result<()> {
        let missing = || Error::MissingTensor { name: name.into(), path: other.listing.clone() };
        let entry = other.tensors.remove(name).ok_or_else(missing)?;
        self.shards.push(other.shards.swap_remove(entry.shard));
        self.tensors.insert(new_name.into(), Entry { shard: self.shards.len() - 1, ..entry });
        Ok(())
    }

    /// Whether there is a tensor of this name.
    pub fn contains(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// Every tensor's name, sorted.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    /// The stored size of all tensors.
    pub fn total_bytes(&self) -> u64 {
        self.tensors.values().map(|entry| entry.range.len() as u64).sum()
    }

    /// The tensor of this name.
    ///
    /// # Errors
    /// If there is none.
    pub fn get(&self, name: &str) -> Result<StoredTensor<'_>> {
        self.find(name).ok_or_else(|| Error::MissingTensor { name: name.into(), path: self.listing.clone() })
    }

    pub(super) fn find(&self, name: &str) -> Option<StoredTensor<'_>> {
        let (name, entry) = self.tensors.get_key_value(name)?;
        Some(StoredTensor { name, entry, shard: &self.shards[entry.shard] })
    }

    /// The tensor of this name, which must have the shape that the config implies.
    pub(crate) fn get_shaped(&self, name: &str, shape: &[usize]) -> Result<StoredTensor<'_>> {
        let tensor = self.get(name)?;
        if tensor.shape() != shape {
            let (found, expected) = (tensor.shape().into(), shape.into());
            return Err(Error::WrongShape { name: name.into(), path: tensor.file().into(), found, expected });
        }
        Ok(tensor)
    }

    /// The floats of `module`, whether it is stored alone or among stacked experts.
    pub(crate) fn matrix(&self, module: &Module) -> Result<Matrix<'_>> {
        let (tensor, index) = match module.stacked.as_ref().filter(|stacked| self.contains(&stacked.tensor)) {
            Some(stacked) => (self.get_shaped(&stacked.tensor, &stacked.shape)?, stacked.index),
            None => (self.get_shaped(&module.weight_name(), &module.shape)?, 0),
        };
        let len = module.shape[0] * module.shape[1] * tensor.dtype().bitsize() / 8;
        Ok(Matrix { tensor, bytes: &tensor.bytes()[index * len..][..len] })
    }

    /// Hides a tensor that is of no use.
    pub(super) fn remove(&mut self, name: &str) {
        self.tensors.remove(name);
    }

    pub(super) fn rename(&mut self, from: &str, to: &str) {
        if let Some(entry) = self.tensors.remove(from) {
            self.tensors.insert(to.into(), entry);
        }
    }
}

impl fmt::Debug for Weights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Weights").field("listing", &self.listing).field("tensors", &self.tensors.len()).finish()
    }
}

/// One module's weights, row by row, and the tensor that they are all or part of.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a> {
    pub tensor: StoredTensor<'a>,
    pub bytes: &'a [u8],
}

/// A tensor as it lies in its file.
#[derive(Clone, Copy)]
pub struct StoredTensor<'a> {
    name: &'a str,
    entry: &'a Entry,
    shard: &'a Shard,
}

impl<'a> StoredTensor<'a> {
    /// Its name in the checkpoint.
    pub fn name(&self) -> &'a str {
        self.name
    }

    /// The file that holds it.
    pub fn file(&self) -> &'a Path {
        &self.shard.path
    }

    /// Its dimensions, outermost first.
    pub fn shape(&self) -> &'a [usize] {
        &self.entry.shape
    }

    /// Its elements, row-major and little-endian. They may not be aligned to their size.
    pub fn bytes(&self) -> &'a [u8] {
        &self.shard.map[self.entry.range.clone()]
    }

    /// The type of its elements, which may differ from the one that the config declares.
    ///
    /// # Errors
    /// If they are not bf16, f16 or f32.
    pub fn float_type(&self) -> Result<FloatType> {
        match self.dtype() {
            Dtype::BF16 => Ok(FloatType::Bf16),
            Dtype::F16 => Ok(FloatType::F16),
            Dtype::F32 => Ok(FloatType::F32),
            _ => Err(self.wrong_dtype("BF16, F16 or F32".into())),
        }
    }

    pub(crate) fn dtype(&self) -> Dtype {
        self.entry.dtype
    }

    pub(super) fn wrong_dtype(&self, expected: String) -> Error {
        Error::WrongDtype {
            name: self.name.into(),
            path: self.file().into(),
            dtype: self.dtype().to_string(),
            expected,
        }
    }

    /// Whether `other` is a copy of it, bit for bit.
    pub(super) fn equals(&self, other: StoredTensor) -> bool {
        (self.dtype(), self.shape(), self.bytes()) == (other.dtype(), other.shape(), other.bytes())
    }

    /// Whether every element is zero, of either sign.
    pub(super) fn is_all_zero(&self) -> bool {
        let sign = if self.float_type().is_ok() { 0x80 } else { 0 };
        let is_zero = |element: &[u8]| {
            element.split_last().is_some_and(|(top, rest)| top & !sign == 0 && rest.iter().all(|&byte| byte == 0))
        };
        self.bytes().chunks(self.dtype().bitsize().div_ceil(8)).all(is_zero)
    }
}

impl fmt::Debug for StoredTensor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {:?}", self.name, self.dtype(), self.shape())
    }
}

/// `model.safetensors.index.json`.
pub(super) struct Index {
    shard_of: BTreeMap<String, String>,
}

impl Index {
    pub fn read(path: &Path) -> Result<Self> {
        let json = Object::read(path)?;
        let weight_map = json.object("weight_map")?;
        let mut shard_of = BTreeMap::new();
        for (tensor, shard) in weight_map.entries() {
            let shard = shard.as_str().filter(|shard| stays_inside(shard));
            let shard = shard.ok_or_else(|| weight_map.bad_value(tensor, "a file inside the model's folder"))?;
            shard_of.insert(tensor.into(), shard.into());
        }
        if shard_of.is_empty() {
            return Err(json.bad_value("weight_map", "an object that gives each tensor's file"));
        }
        Ok(Self { shard_of })
    }

    pub fn shards(&self) -> BTreeSet<&str> {
        self.shard_of.values().map(String::as_str).collect()
    }
}

/// Judged on the name alone: in a hub cache every file is a link that leads out of its folder.
pub(super) fn stays_inside(name: &str) -> bool {
    let path = Path::new(name);
    path.file_name().is_some() && path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}

/// Where a file's data starts and what it holds, or what is wrong with it.
pub(crate) fn read_header(file: &[u8]) -> Result<(usize, Metadata), String> {
    let truncated = |needed: usize| format!("is truncated: it has {} bytes but needs {needed}", file.len());
    let header_len = u64::from_le_bytes(*file.first_chunk().ok_or_else(|| truncated(HEADER_START))?);
    if header_len > MAX_HEADER_BYTES {
        return Err(format!("is not a safetensors file: it starts with \"{}\"", file[..HEADER_START].escape_ascii()));
    }
    let data_start = HEADER_START + header_len as usize;
    let header = file.get(HEADER_START..data_start).ok_or_else(|| truncated(data_start))?;
    // Deserialising checks that the tensors tile the data, each with the size of its shape.
    let header: Metadata =
        serde_json::from_slice(header).map_err(|cause| format!("has a damaged safetensors header ({cause})"))?;
    match data_start.saturating_add(header.data_len()) {
        needed if needed > file.len() => Err(truncated(needed)),
        needed if needed < file.len() => Err(format!("has {} bytes, but its header describes {needed}", file.len())),
        _ => Ok((data_start, header)),
    }
}

/// Says what a folder without safetensors weights holds in their place.
pub(super) fn explain_missing_weights(dir: &Path) -> Error {
    explain_weight_files(dir, &files::list(dir))
}

/// Says why none of `names`, the files of the model at `dir`, are weights that can be loaded.
pub(super) fn explain_weight_files(dir: &Path, names: &BTreeSet<String>) -> Error {
    let find = |start: &str, end: &str| files::find(names, start, end);
    if let Some(shard) = find("model-", ".safetensors") {
        let fix = format!("it lists shards such as {shard}, so download it too");
        return Error::missing_file(&dir.join(files::WEIGHTS_INDEX), fix);
    }
    if let Some(shard) = find("quant_model_weight", ".safetensors") {
        let lacking = match files::modelslim_description(names) {
            Some(_) => "quant_model_weights.safetensors.index.json",
            None => "quant_model_description.json",
        };
        return Error::missing_file(
            &dir.join(lacking),
            format!("msModelSlim writes it beside {shard}, so download it too"),
        );
    }
    if let Some(name) = find("", ".gguf") {
        return gguf_unsupported(&dir.join(name));
    }
    if let Some(name) = find("pytorch_model", ".bin").or_else(|| find("", ".pth")) {
        let fix = "download the model's safetensors files, or write them with transformers' `save_pretrained`";
        return Error::unsupported(&dir.join(name), "PyTorch's pickle format", fix);
    }
    let fix = match find("", ".safetensors") {
        Some(other) => format!("if {other} holds the whole model, give it that name"),
        None => format!("download the weights: this file, or {} and its shards", files::WEIGHTS_INDEX),
    };
    Error::missing_file(&dir.join(files::WEIGHTS), fix)
}

pub(super) fn gguf_unsupported(path: &Path) -> Error {
    Error::unsupported(path, "the GGUF format", "use the model's safetensors checkpoint")
}
