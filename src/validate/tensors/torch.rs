//! Files of `torch.save`.

use std::path::Path;

use pytorch_reader::{DType as TorchType, PytorchReader, Tensor};

use super::{Array, Entries, Parsed, unsupported};
use crate::acl::DType;
use crate::checkpoint::torch;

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
    let fix = "save plain tensors and tuples with PyTorch 1.6 or later, and no cache or whole model's output";
    torch::open(path, u64::MAX).map_err(|problem| format!("{problem}; {fix}"))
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
