//! A case as a safetensors file.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::path::Path;

use acl_sys::Operator;
use safetensors::SafeTensors;
use safetensors::tensor::TensorView;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::{Case, Stored};
use crate::acl::error::require;
use crate::acl::{DType, Error, Result};

/// A file without a `version` is of version 1.
const FORMAT_VERSION: u32 = 1;
const EXPECTED: &str = "expect.";

impl Case {
    /// Reads a case from a file.
    ///
    /// # Errors
    /// If it cannot be read or is no case; [`Error::Unsupported`] if it needs an operator or dtype that this version
    /// lacks.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let in_file = |error: &dyn Display| Error::Invalid(format!("{}: {error}", path.display()));
        // Reading a pipe or a device could go on for ever.
        if !std::fs::metadata(path).map_err(|error| in_file(&error))?.is_file() {
            return Err(in_file(&"not a file"));
        }
        let bytes = std::fs::read(path).map_err(|error| in_file(&error))?;
        Self::from_bytes(&bytes).map_err(|error| if error.is_not_implemented() { error } else { in_file(&error) })
    }

    pub(crate) fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let unreadable = |error| Error::Invalid(format!("not a safetensors file: {error}"));
        let metadata = SafeTensors::read_metadata(bytes).map_err(unreadable)?.1.metadata().clone().unwrap_or_default();
        let version: u32 = field(&metadata, "version")?;
        require!(version <= FORMAT_VERSION, "the case has format version {version}; upgrade ascend-llm to read it");
        let name = metadata.get("op").ok_or_else(|| Error::Invalid("not an operator case: it has no `op`".into()))?;
        let operator = Operator::from_name(name)
            .ok_or_else(|| Error::Unsupported(format!("ascend-llm does not declare the operator {name:?}")))?;
        let int4: Vec<String> = field(&metadata, "int4")?;

        let (mut inputs, mut expected) = (BTreeMap::new(), BTreeMap::new());
        for (name, view) in SafeTensors::deserialize(bytes).map_err(unreadable)?.iter() {
            let dtype = DType::from_stored(view.dtype())
                .ok_or_else(|| Error::Unsupported(format!("ascend-llm has no {} tensors", view.dtype())))?;
            let mut stored = Stored { dtype, shape: view.shape().into(), bytes: view.data().into() };
            if int4.iter().any(|packed| packed == name) {
                (stored.dtype, stored.shape) = (DType::I4, vec![2 * stored.bytes.len()]);
            }
            match name.strip_prefix(EXPECTED) {
                Some(name) => expected.insert(name.to_owned(), stored),
                None => inputs.insert(name.to_owned(), stored),
            };
        }
        Ok(Self {
            operator,
            inputs,
            expected,
            args: field(&metadata, "args")?,
            views: field(&metadata, "views")?,
            causal_mask: metadata.get("causal_mask").cloned(),
            ignored: field(&metadata, "ignore")?,
            valid_rows: field(&metadata, "valid_rows")?,
            ties: field(&metadata, "ties")?,
            tolerance: field(&metadata, "tolerance")?,
            refusal: metadata.get("status").cloned(),
            source: metadata.get("source").cloned(),
        })
    }

    /// Writes it to a file that [`read`](Self::read) takes, replacing any that is there.
    ///
    /// # Errors
    /// If the file cannot be written.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let failed = |error| Error::Invalid(format!("cannot write {}: {error}", path.display()));
        std::fs::write(path, self.to_bytes()?).map_err(failed)
    }

    pub(crate) fn to_bytes(&self) -> Result<Vec<u8>> {
        let failed = |error: &dyn Display| Error::Invalid(format!("cannot store the case: {error}"));
        let int4: Vec<_> =
            self.inputs.iter().filter(|(_, stored)| stored.dtype == DType::I4).map(|(name, _)| name).collect();
        let structured = [
            ("version", json!(FORMAT_VERSION)),
            ("args", json!(self.args)),
            ("views", json!(self.views)),
            ("int4", json!(int4)),
            ("ignore", json!(self.ignored)),
            ("valid_rows", json!(self.valid_rows)),
            ("ties", json!(self.ties)),
            ("tolerance", json!(self.tolerance)),
        ];
        let plain = [
            ("op", Some(self.operator.to_string())),
            ("causal_mask", self.causal_mask.clone()),
            ("status", self.refusal.clone()),
            ("source", self.source.clone()),
        ];
        let metadata = structured.map(|(key, value)| (key, Some(value.to_string()))).into_iter().chain(plain);
        let metadata = metadata.filter_map(|(key, value)| Some((key.to_owned(), value?))).collect();

        let mut tensors = Vec::new();
        for (prefix, group) in [("", &self.inputs), (EXPECTED, &self.expected)] {
            for (name, stored) in group {
                let shape = if stored.dtype == DType::I4 { vec![stored.bytes.len()] } else { stored.shape.clone() };
                let view = TensorView::new(stored.dtype.to_stored(), shape, &stored.bytes);
                tensors.push((format!("{prefix}{name}"), view.map_err(|error| failed(&error))?));
            }
        }
        safetensors::serialize(tensors, Some(metadata)).map_err(|error| failed(&error))
    }
}

fn field<T: DeserializeOwned + Default>(metadata: &HashMap<String, String>, key: &str) -> Result<T> {
    let Some(text) = metadata.get(key) else { return Ok(T::default()) };
    serde_json::from_str(text).map_err(|error| Error::Invalid(format!("its `{key}` is malformed: {error}")))
}
