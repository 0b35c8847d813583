//! Files of `torch.save`. `pytorch-reader` interprets their pickles as data, and runs nothing that they name.

use std::error::Error;
use std::fs::File;
use std::io::{Cursor, Read, Write};
use std::path::Path;

use pytorch_reader::{DType as TorchType, MAX_PICKLE_SIZE, PytorchReader, Tensor};
use zip::read::{ArchiveOffset, Config};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::{Array, Entries, Parsed, unsupported};
use crate::acl::DType;

/// The tensors of a file that holds a dict.
pub(super) fn list(path: &Path) -> Parsed<Entries> {
    let mut entries = Entries::new();
    for (name, tensor) in open(path)?.into_tensors() {
        let name = name.strip_prefix("x.").ok_or("holds one tensor; save a dict of tensors, or give their folder")?;
        entries.insert(name.into(), Box::new(move || array(&tensor)));
    }
    Ok(entries)
}

/// The tensor of a file that holds just that, or a tuple that starts with it.
pub(super) fn read_one(path: &Path) -> Parsed<Array> {
    let reader = open(path)?;
    array(reader.get("x").or(reader.get("x.0")).ok_or("is not a tensor")?)
}

fn open(path: &Path) -> Parsed<PytorchReader> {
    let reader = in_a_dict(path).and_then(|bytes| Ok(PytorchReader::from_bytes(bytes, None)?));
    let fix = "save plain tensors and tuples with PyTorch 1.6 or later, and no cache or whole model's output";
    reader.map_err(|cause| format!("cannot be read as a file of `torch.save` ({cause}); {fix}"))
}

/// The same archive with its object as the value of `x`, because the reader takes only a dict.
fn in_a_dict(path: &Path) -> Result<Vec<u8>, Box<dyn Error>> {
    // Left to find the start itself, `zip` is misled by PyTorch's zip64 records if the file's stem has 21 characters.
    let mut archive = ZipArchive::with_config(Config { archive_offset: ArchiveOffset::Known(0) }, File::open(path)?)?;
    let mut copy = ZipWriter::new(Cursor::new(Vec::new()));
    for index in 0..archive.len() {
        let entry = archive.by_index(index)?;
        let name = String::from_utf8_lossy(entry.name_raw()).into_owned();
        if !name.ends_with("data.pkl") {
            copy.raw_copy_file(entry)?;
            continue;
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

fn array(tensor: &Tensor) -> Parsed<Array> {
    let dtype = match tensor.dtype() {
        TorchType::F32 => DType::F32,
        TorchType::F16 => DType::F16,
        TorchType::BF16 => DType::Bf16,
        TorchType::I64 => DType::I64,
        TorchType::I32 => DType::I32,
        TorchType::I8 => DType::I8,
        TorchType::U8 => DType::U8,
        TorchType::Bool => DType::Bool,
        other => return Err(unsupported(other)),
    };
    let bytes = tensor.read().map_err(|cause| format!("cannot be read: {cause}"))?;
    Ok(Array { dtype, shape: tensor.shape().into(), bytes })
}
