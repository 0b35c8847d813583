//! Raw goldens: little-endian files with no header, as a few lines of NumPy write them.
//!
//! They carry no noise floor, so compare them with a [`Difference`](crate::validate::Difference) and a limit of your own, as
//! `examples/layer0_attention.rs` does. A file must not change while it is being read.

use std::path::Path;

use crate::Result;
use crate::acl::DType;
use crate::error::ensure;
use crate::validate::files::{map, refusal};

/// Reads a `token_ids.bin`: an int32 count, then that many int32 ids.
///
/// # Errors
/// If the file cannot be read, its size does not match its count, or it has no id or a negative one.
pub fn read_token_ids(path: impl AsRef<Path>) -> Result<Vec<u32>> {
    let path = path.as_ref();
    let bytes = map(path)?;
    let (words, rest) = bytes.as_chunks();
    let words: Vec<_> = words.iter().copied().map(i32::from_le_bytes).collect();
    match &words[..] {
        [count @ (1..), ids @ ..] if *count as usize == ids.len() && rest.is_empty() => {
            let id = |&id| u32::try_from(id).map_err(|_| refusal(path, format!("has the negative token id {id}")));
            ids.iter().map(id).collect()
        }
        _ => Err(refusal(
            path,
            format!("has {} bytes, which are not an int32 count and that many int32 ids", bytes.len()),
        )),
    }
}

/// Reads a row-major tensor of `shape`, stored as bf16, f16 or f32.
///
/// # Errors
/// If the file cannot be read, or its size does not match `shape` and `dtype`.
pub fn read_tensor(path: impl AsRef<Path>, shape: &[usize], dtype: DType) -> Result<Vec<f32>> {
    ensure!(dtype.is_float(), "a raw golden tensor is bf16, f16 or f32, not {dtype}");
    let bytes = map(path.as_ref())?;
    let (len, needed) = (bytes.len(), shape.iter().fold(dtype.size(), |size, &axis| size.saturating_mul(axis)));
    if len != needed {
        let problem =
            format!("has {len} bytes, but {dtype} {shape:?} takes {needed}; check its dtype, tokens and model");
        return Err(refusal(path.as_ref(), problem));
    }
    Ok(dtype.decode(&bytes))
}
