//! Files of `numpy.save`.

use std::path::Path;

use super::{Array, NPY_START, Parsed, unsupported};
use crate::acl::DType;

/// It is written as `{'descr': '<f4', 'fortran_order': False, 'shape': (1, 12, 128), }`.
struct Header<'a> {
    descr: &'a str,
    is_fortran: bool,
    shape: Vec<usize>,
}

impl<'a> Header<'a> {
    /// Also gives the data after it.
    fn split(file: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let (text, data) = match *file.strip_prefix(NPY_START)? {
            [1, _, a, b, ref rest @ ..] => rest.split_at_checked(u16::from_le_bytes([a, b]).into())?,
            [2 | 3, _, a, b, c, d, ref rest @ ..] => rest.split_at_checked(u32::from_le_bytes([a, b, c, d]) as usize)?,
            _ => return None,
        };
        let text = str::from_utf8(text).ok()?;
        let value = |key: &str| Some(text.split_once(&format!("'{key}':"))?.1.trim_start());
        let axes = value("shape")?.strip_prefix('(')?.split_once(')')?.0.split(',').map(str::trim);
        let header = Self {
            descr: value("descr")?.strip_prefix('\'')?.split_once('\'')?.0,
            is_fortran: value("fortran_order")?.starts_with("True"),
            shape: axes.filter(|axis| !axis.is_empty()).map(|axis| axis.parse().ok()).collect::<Option<_>>()?,
        };
        Some((header, data))
    }
}

pub(super) fn read(path: &Path) -> Parsed<Array> {
    let file = std::fs::read(path).map_err(|cause| format!("cannot be read: {cause}"))?;
    let (header, data) = Header::split(&file).ok_or("is not a .npy file of a plain array")?;
    let dtype = match header.descr {
        "<f4" => DType::F32,
        "<f2" => DType::F16,
        // NumPy has no bf16, and saves that of `ml_dtypes` as two plain bytes.
        "<V2" | "|V2" => DType::Bf16,
        "<i8" => DType::I64,
        "<i4" => DType::I32,
        "|i1" => DType::I8,
        "|u1" => DType::U8,
        "|b1" => DType::Bool,
        other => return Err(unsupported(other)),
    };
    let (shape, size) = (header.shape, dtype.size());
    if shape.iter().try_fold(size, |bytes, &axis| bytes.checked_mul(axis)) != Some(data.len()) {
        return Err(format!("has {} bytes of data, which do not make {dtype} {shape:?}; save it again", data.len()));
    }
    // In Fortran's order the first axis is the fastest.
    let element = |mut index: usize| {
        let mut offset = 0;
        for &axis in shape.iter().rev() {
            (offset, index) = (offset * axis + index % axis, index / axis);
        }
        &data[offset * size..][..size]
    };
    let bytes =
        if header.is_fortran { (0..data.len() / size).flat_map(element).copied().collect() } else { data.to_vec() };
    Ok(Array { dtype, shape, bytes })
}
