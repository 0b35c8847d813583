//! One safetensors file in compressed-tensors' `pack-quantized` format.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::io::{Seek, SeekFrom, Write};
use std::path::Path;

use safetensors::Dtype;
use serde_json::json;

use super::{Quantizer, encode_scale};
use crate::checkpoint::module::Module;
use crate::checkpoint::quant::{Form, IntType};
use crate::checkpoint::{Error, FloatType, Result, StoredTensor};

/// The key under which each file's metadata has the version of this writer's layout.
pub(super) const VERSION_KEY: &str = "ascend_llm_quantized_version";
const VERSION: &str = "1";

/// Something whose tensors stay together in one file.
pub(super) enum Item<'a> {
    Copied(StoredTensor<'a>),
    Quantized { module: Module, form: Form },
}

pub(super) struct Entry {
    pub name: String,
    dtype: Dtype,
    shape: Vec<usize>,
}

impl Entry {
    pub fn bytes(&self) -> u64 {
        (self.shape.iter().product::<usize>() * self.dtype.bitsize() / 8) as u64
    }
}

impl Item<'_> {
    pub fn name(&self) -> &str {
        match self {
            Self::Copied(tensor) => tensor.name(),
            Self::Quantized { module, .. } => &module.path,
        }
    }

    /// `float` is the type of the scales.
    pub fn entries(&self, float: FloatType) -> Vec<Entry> {
        match self {
            Self::Copied(tensor) => {
                vec![Entry { name: tensor.name().into(), dtype: tensor.dtype(), shape: tensor.shape().into() }]
            }
            &Self::Quantized { module: Module { ref path, shape: [outputs, inputs], .. }, form } => {
                let entry =
                    |name, dtype, shape: &[usize]| Entry { name: format!("{path}.{name}"), dtype, shape: shape.into() };
                let float = if float == FloatType::F16 { Dtype::F16 } else { Dtype::BF16 };
                vec![
                    entry("weight_packed", Dtype::I32, &[outputs, form.int.bytes(inputs).div_ceil(4)]),
                    entry("weight_scale", float, &[outputs, inputs.div_ceil(form.group)]),
                    entry("weight_shape", Dtype::I64, &[2]),
                ]
            }
        }
    }

    /// Gives `put` the bytes of each of the [`entries`](Self::entries), in their order.
    fn contents(&self, quantizer: &Quantizer, mut put: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let module = match self {
            Self::Copied(tensor) => return put(tensor.bytes()),
            Self::Quantized { module, .. } => module,
        };
        let shape @ [outputs, inputs] = module.shape;
        let module = quantizer.module(module)?.expect("the item has the quantiser's form");
        let block = module.read(0..outputs, 0..inputs)?;
        // A field holds the value plus half the range, which flips its top bit.
        let top_bits = if module.form.int == IntType::Int8 { 0x80 } else { 0x88 };
        let mut packed = Vec::with_capacity(outputs * module.form.int.bytes(inputs).next_multiple_of(4));
        for row in block.codes.rows() {
            packed.extend(row.iter().map(|byte| byte ^ top_bits));
            packed.resize(packed.len().next_multiple_of(4), 0);
        }
        put(&packed)?;
        put(&block.scales.iter().flat_map(|&scale| encode_scale(scale, quantizer.float)).collect::<Vec<_>>())?;
        put(shape.map(|size| (size as i64).to_le_bytes()).as_flattened())
    }
}

/// Writes `items` one at a time, and tells `advance` of the bytes of each tensor. Errors call the file `path`.
pub(super) fn write(
    file: &mut (impl Write + Seek),
    path: &Path,
    items: &[Item],
    quantizer: &Quantizer,
    advance: &mut dyn FnMut(u64),
) -> Result<()> {
    let mut entries: Vec<_> = items.iter().flat_map(|item| item.entries(quantizer.float)).collect();
    // With the widest types first, every tensor is aligned to its elements.
    entries.sort_by_key(|entry| Reverse(entry.dtype.bitsize()));
    let mut header = json!({"__metadata__": {"format": "pt", VERSION_KEY: VERSION}});
    let (mut starts, mut end) = (HashMap::new(), 0);
    for entry in &entries {
        let start = end;
        end += entry.bytes();
        header[&entry.name] = json!({"dtype": entry.dtype, "shape": entry.shape, "data_offsets": [start, end]});
        starts.insert(&entry.name, start);
    }
    let mut header = header.to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');
    let header = [&(header.len() as u64).to_le_bytes()[..], &header].concat();

    let mut put = |at: u64, bytes: &[u8]| {
        file.seek(SeekFrom::Start(at)).and_then(|_| file.write_all(bytes)).map_err(|cause| Error::write(path, cause))
    };
    put(0, &header)?;
    for item in items {
        let mut entries = item.entries(quantizer.float).into_iter();
        item.contents(quantizer, |bytes| {
            let entry = entries.next().filter(|entry| entry.bytes() == bytes.len() as u64);
            put(header.len() as u64 + starts[&entry.expect("the contents match the entries").name], bytes)?;
            advance(bytes.len() as u64);
            Ok(())
        })?;
    }
    Ok(())
}
