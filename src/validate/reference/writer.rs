//! Writing our own taps as a dump, as they come, so that none is held in memory.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::path::Path;

use serde_json::{Map, json};

use super::dump::{Dump, FORMAT, PROBES, STATES, TOKEN_IDS, probe_tensors};
use super::{Reference, routing};
use crate::Result;
use crate::error::ensure;
use crate::validate::files::PendingFile;
use crate::validate::tap::{Listener, Mode, PROBE_OUTPUT, PROBE_TENSORS, Tap};

pub(crate) struct DumpWriter<'a> {
    golden: &'a Dump,
    file: PendingFile,
    /// The header is written last, when it is known which taps came, into room left for all of the golden ones.
    data_start: usize,
    starts: HashMap<String, usize>,
    data_len: usize,
}

impl<'a> DumpWriter<'a> {
    pub(crate) fn create(path: &Path, golden: &'a Dump) -> Result<Self> {
        let copied: usize = golden.metadata.values().map(|value| json!(value).to_string().len()).sum();
        let names = golden
            .taps()
            .iter()
            .chain(golden.states())
            .map(|tap| tap.name.clone())
            .chain(probe_tensors(&golden.probes));
        let entries: usize = names.map(|name| name.len() + 256).sum();
        let data_start = (copied + entries + 8192).next_multiple_of(64);
        let mut writer =
            Self { golden, file: PendingFile::create(path)?, data_start, starts: HashMap::new(), data_len: 0 };
        writer.put(TOKEN_IDS, 0, &golden.token_ids().iter().map(|&id| id as f32).collect::<Vec<_>>())?;
        Ok(writer)
    }

    /// Stores the rows of `name` from `first_token` on, if the golden dump has that tensor.
    fn put(&mut self, name: &str, first_token: usize, values: &[f32]) -> Result<()> {
        let Some(stored) = self.golden.stored(name) else { return Ok(()) };
        let start = *self.starts.entry(name.into()).or_insert(self.data_len);
        self.data_len = self.data_len.max(start + stored.offset(stored.rows));
        self.file.write_at(self.data_start + start + stored.offset(first_token), &stored.dtype.encode(values))
    }

    pub(crate) fn finish(mut self, layers: &BTreeSet<usize>, device: &str) -> Result<()> {
        let (golden, mut probes) = (self.golden, self.golden.probes.clone());
        probes.retain(|block, _| self.starts.contains_key(&format!("{block}{PROBE_OUTPUT}")));
        let [taps, states] = [golden.taps(), golden.states()]
            .map(|all| Vec::from_iter(all.iter().filter(|tap| self.starts.contains_key(&tap.name))));
        let mut metadata = json!({
            "format": FORMAT,
            "version": golden.metadata["version"],
            "model": golden.metadata["model"],
            "steps": golden.metadata["steps"],
            "layers": json!(layers).to_string(),
            "taps": json!(taps).to_string(),
            PROBES: json!(probes).to_string(),
            "noise_dtype": golden.metadata["noise_dtype"],
            "producer": format!("ascend-llm {} on {device}", env!("CARGO_PKG_VERSION")),
        });
        if !states.is_empty() {
            metadata[STATES] = json!(json!(states).to_string());
        }
        if let Some(routing) = golden.metadata.get(routing::KEY) {
            metadata[routing::KEY] = json!(routing);
        }
        let mut header = Map::from_iter([("__metadata__".into(), metadata)]);
        for (name, &start) in &self.starts {
            let Some(stored) = golden.stored(name) else { continue };
            let (shape, offsets) =
                ([&[stored.rows], &stored.shape[..]].concat(), [start, start + stored.offset(stored.rows)]);
            let entry = json!({ "dtype": stored.dtype.to_stored(), "shape": shape, "data_offsets": offsets });
            header.insert(name.clone(), entry);
        }
        let room = self.data_start - size_of::<u64>();
        let mut bytes = [&(room as u64).to_le_bytes(), json!(header).to_string().as_bytes()].concat();
        ensure!(bytes.len() <= self.data_start, "the saved dump's header outgrew its {room} bytes, which is a bug");
        bytes.resize(self.data_start, b' ');
        self.file.write_at(0, &bytes)?;
        self.file.commit()
    }
}

fn is_saved(mode: Mode, name: &str) -> bool {
    mode == Mode::Accumulated || PROBE_TENSORS.iter().any(|part| name.ends_with(part))
}

/// Writes to `dump` what the accumulated run carries on with, once `listener` has decided that, and the probes.
pub(crate) struct Saving<'a, 'g> {
    pub(crate) dump: &'a mut DumpWriter<'g>,
    pub(crate) listener: &'a mut dyn Listener,
}

impl Listener for Saving<'_, '_> {
    fn input(&mut self, mode: Mode, name: &str, tokens: Range<usize>) -> Result<Vec<f32>> {
        let values = self.listener.input(mode, name, tokens.clone())?;
        if is_saved(mode, name) {
            self.dump.put(name, tokens.start, &values)?;
        }
        Ok(values)
    }

    fn has_probe(&self, block: &str) -> bool {
        self.listener.has_probe(block)
    }

    fn has_state(&self, name: &str) -> bool {
        self.listener.has_state(name)
    }

    fn tap(&mut self, tap: Tap) -> Result<Option<Vec<f32>>> {
        if tap.mode == Mode::Isolated {
            if is_saved(tap.mode, tap.name) {
                self.dump.put(tap.name, 0, &tap.values)?;
            }
            return self.listener.tap(tap);
        }
        let (name, first_token, own) = (tap.name, tap.tokens.start, tap.values.clone());
        let replacement = self.listener.tap(tap)?;
        self.dump.put(name, first_token, replacement.as_ref().unwrap_or(&own))?;
        Ok(replacement)
    }
}
