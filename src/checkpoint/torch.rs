//! Files of `torch.save`. `pytorch-reader` interprets their pickles as data, and runs nothing that they name.

use std::fs::File;
use std::io::{Cursor, Read, Write};
use std::path::Path;

use pytorch_reader::{DType, MAX_PICKLE_SIZE, PytorchReader};
use safetensors::Dtype;
use zip::read::{ArchiveOffset, Config};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::files::{self, DOWNLOAD_AGAIN};
use super::{Error, Result, Weights};

const SAVE_AGAIN: &str =
    "download it again, or save the `state_dict()` with PyTorch 1.6 or later or as model.safetensors";

/// The file's object, under the name `x`, if its entries inflate to at most so many bytes. The error follows the file's
/// name in a message.
pub(crate) fn open(path: &Path, most_inflated: u64) -> Result<PytorchReader, String> {
    let reader = in_a_dict(path, most_inflated).and_then(|bytes| Ok(PytorchReader::from_bytes(bytes, None)?));
    reader.map_err(|cause| format!("cannot be read as a file of `torch.save` ({cause})"))
}

/// The same archive with its object as the value of `x`, because the reader takes only a dict.
fn in_a_dict(path: &Path, most_inflated: u64) -> Result<Vec<u8>, Box<dyn std::error::Error>> {
    // Left to find the start itself, `zip` is misled by PyTorch's zip64 records if the file's stem has 21 characters.
    let mut archive = ZipArchive::with_config(Config { archive_offset: ArchiveOffset::Known(0) }, File::open(path)?)?;
    let mut copy = ZipWriter::new(Cursor::new(Vec::new()));
    let (mut room, mut inflated_room, mut pickles) = (path.metadata()?.len(), most_inflated, 0);
    for index in 0..archive.len() {
        let entry = archive.by_index(index)?;
        // Entries that overlap would be copied many times over.
        room = room.checked_sub(entry.compressed_size()).ok_or("its entries are larger than it is")?;
        inflated_room = inflated_room.checked_sub(entry.size()).ok_or("it is compressed")?;
        let name = String::from_utf8_lossy(entry.name_raw()).into_owned();
        if !name.ends_with("data.pkl") {
            copy.raw_copy_file(entry)?;
            continue;
        }
        // Each would be inflated and kept.
        pickles += 1;
        if pickles > 1 {
            return Err("it holds several pickles".into());
        }
        let mut pickle = Vec::new();
        entry.take(MAX_PICKLE_SIZE).read_to_end(&mut pickle)?;
        let [0x80, protocol, object @ .., b'.'] = &pickle[..] else { return Err("its pickle is damaged".into()) };
        copy.start_file(name, SimpleFileOptions::default().compression_method(CompressionMethod::Stored))?;
        // PROTO, then EMPTY_DICT and BINUNICODE "x", the object, and SETITEM and STOP.
        copy.write_all(&[&[0x80, *protocol][..], b"}X\x01\0\0\0x", object, b"s."].concat())?;
    }
    Ok(copy.finish()?.into_inner())
}

/// Reads a `state_dict` into memory, since the file holds views, which need not be contiguous.
pub(super) fn read_weights(path: &Path) -> Result<Weights> {
    let (_, file_bytes) = files::open(path)?;
    // A view can repeat its storage without end, and an entry can be compressed. Tied weights repeat it once.
    let most_bytes = file_bytes.saturating_mul(2);
    let tensors = open(path, most_bytes).map_err(|problem| Error::bad_file(path, problem, SAVE_AGAIN))?.into_tensors();
    let bytes = tensors.values().map(|tensor| tensor.byte_len()).fold(0, usize::saturating_add);
    if bytes as u64 > most_bytes {
        return Err(Error::bad_file(path, format!("has {file_bytes} bytes, but tensors of {bytes}"), SAVE_AGAIN));
    }
    let tensors = tensors.into_iter().map(|(name, tensor)| {
        let name = name.strip_prefix("x.").unwrap_or(&name).to_owned();
        let dtype = match tensor.dtype() {
            DType::BF16 => Dtype::BF16,
            DType::F16 => Dtype::F16,
            DType::F32 => Dtype::F32,
            DType::I64 => Dtype::I64,
            DType::I32 => Dtype::I32,
            DType::Bool => Dtype::BOOL,
            other => return Err(Error::bad_file(path, format!("holds {name:?} as {other:?}"), SAVE_AGAIN)),
        };
        let damaged = |cause| Error::bad_file(path, format!("is damaged ({cause})"), DOWNLOAD_AGAIN);
        Ok((name, dtype, tensor.shape().to_vec(), tensor.read().map_err(damaged)?))
    });
    Weights::in_memory(path, bytes, tensors)
}
