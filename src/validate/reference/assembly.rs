//! A dump that is put together in memory.

use std::path::Path;

use memmap2::MmapMut;
use serde_json::{Map, json};

use super::dump::{Dump, FORMAT, TOKEN_IDS, shape_of};
use super::{Floors, GroupedRouting, routing};
use crate::Result;
use crate::acl::DType;
use crate::checkpoint::Config;
use crate::validate::files;
use crate::validate::tap::block_of_ids;

/// One forward pass.
pub(crate) struct Assembly<'a> {
    /// In execution order, each with the shape of a token's row and all the rows.
    pub(crate) taps: Vec<(Floors, Vec<usize>, Vec<f32>)>,
    pub(crate) token_ids: &'a [u32],
    pub(crate) layers: Vec<usize>,
    pub(crate) noise_dtype: DType,
    pub(crate) routing: Option<&'a GroupedRouting>,
    pub(crate) producer: String,
}

impl Assembly<'_> {
    /// Errors call the result `path`.
    pub(crate) fn into_dump(self, path: &Path, config: &Config) -> Result<Dump> {
        let tokens = self.token_ids.len();
        let mut metadata = json!({
            "format": FORMAT,
            // It has no probes.
            "version": "1",
            "model": json!(Map::from_iter(shape_of(config).map(|(key, value)| (key.into(), value)))).to_string(),
            "steps": json!([tokens]).to_string(),
            "layers": json!(self.layers).to_string(),
            "taps": json!(Vec::from_iter(self.taps.iter().map(|(floors, ..)| floors))).to_string(),
            "noise_dtype": if self.noise_dtype == DType::F16 { "fp16" } else { "bf16" },
            "producer": self.producer,
        });
        if let Some(routing) = self.routing {
            metadata[routing::KEY] = json!(routing).to_string().into();
        }
        let ids = (TOKEN_IDS.to_owned(), Vec::new(), self.token_ids.iter().map(|&id| id as f32).collect());
        let taps = self.taps.into_iter().map(|(floors, shape, values)| (floors.name, shape, values));
        let (mut header, mut tensors, mut len) = (json!({ "__metadata__": metadata }), Vec::new(), 0);
        for (name, shape, values) in taps.chain([ids]) {
            let dtype = if name == TOKEN_IDS || block_of_ids(&name).is_some() { DType::I32 } else { DType::F32 };
            let (shape, offsets) = ([&[tokens], &shape[..]].concat(), [len, len + values.len() * dtype.size()]);
            header[name] = json!({ "dtype": dtype.to_stored(), "shape": shape, "data_offsets": offsets });
            len = offsets[1];
            tensors.push((offsets, dtype, values));
        }

        let header = header.to_string();
        let header = [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat();
        let no_room = |cause| files::refusal(path, format!("does not fit in memory with the other taps: {cause}"));
        let mut map = MmapMut::map_anon(header.len() + len).map_err(no_room)?;
        map[..header.len()].copy_from_slice(&header);
        for ([start, end], dtype, values) in tensors {
            map[header.len()..][start..end].copy_from_slice(&dtype.encode(&values));
        }
        Dump::parse(path, map.make_read_only().map_err(no_room)?).map_err(|problem| files::refusal(path, problem))
    }
}
