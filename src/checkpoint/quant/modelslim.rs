//! msModelSlim's `quant_model_description.json`, which gives each tensor's type.

use std::collections::HashMap;
use std::fmt;

use super::scheme::{WHOLE_ROW, require_unset};
use super::{Activations, Form, IntType};
use crate::checkpoint::Result;
use crate::checkpoint::json::Object;
use crate::checkpoint::weights::stays_inside;

const TYPES: &str = "the supported msModelSlim types are FLOAT, W8A16, W8A8, W8A8_DYNAMIC, W8A8_MIX and W4A8_DYNAMIC";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    W8A16,
    /// Also `W8A8_MIX`, which holds what both this and the dynamic kind need.
    W8A8Static,
    W8A8Dynamic,
    W4A8Dynamic,
}

#[derive(PartialEq)]
pub(super) struct Description {
    /// By module. `None` is float.
    kinds: HashMap<String, Option<Kind>>,
    group: usize,
    /// The file that holds the matrix by which the residual stream is rotated, if it is.
    pub rotation_file: Option<String>,
}

impl Description {
    pub fn parse(json: &Object) -> Result<Self> {
        // The matrix of a rotation that is folded into the weights is saved only for draft models.
        let (optional, rotations) =
            (json.object("optional")?, "use a checkpoint whose rotations are all folded into its weights");
        let is_folded = |value: &serde_json::Value| {
            value.as_object().is_some_and(|keys| keys.keys().all(|key| key == "rotation_map"))
        };
        for (key, _) in optional.entries().filter(|&(key, value)| key != "quarot" || !is_folded(value)) {
            require_unset(&optional, &[key], rotations)?;
        }
        let rotation_map = optional.object("quarot")?.object("rotation_map")?;
        let rotation_file = rotation_map.parse("global_rotation", "a file inside the model's folder", |name| {
            name.as_str().filter(|name| stays_inside(name)).map(String::from)
        })?;
        let metadata = json.object("metadata")?;
        if let Some((key, _)) = metadata.entries().find(|(key, _)| key.to_lowercase().contains("rot")) {
            require_unset(&metadata, &[key], rotations)?;
        }
        let mut kinds = HashMap::new();
        for (name, kind) in json.entries() {
            let Some(module) = name.strip_suffix(".weight") else { continue };
            let kind = match kind.as_str() {
                Some("FLOAT") => None,
                Some("W8A16") => Some(Kind::W8A16),
                Some("W8A8" | "W8A8_MIX") => Some(Kind::W8A8Static),
                Some("W8A8_DYNAMIC") => Some(Kind::W8A8Dynamic),
                Some("W4A8_DYNAMIC") => Some(Kind::W4A8Dynamic),
                _ => return Err(json.unsupported(name, TYPES)),
            };
            kinds.insert(module.into(), kind);
        }
        if let Some((name, _)) = json.entries().find(|(name, _)| name.ends_with(".weight_scale_second")) {
            return Err(json.unsupported(name, "use a W4A8 checkpoint with one level of scales"));
        }
        let group = json.get("group_size").and_then(|size| size.as_u64()).filter(|size| (1..1 << 20).contains(size));
        Ok(Self { kinds, group: group.map_or(WHOLE_ROW, |size| size as usize), rotation_file })
    }

    pub fn kind(&self, path: &str) -> Option<Kind> {
        *self.kinds.get(path)?
    }

    /// A module that is not listed is taken to be like its counterpart in the first layer and expert.
    pub fn expected(&self, path: &str) -> Option<Form> {
        let first = || path.split('.').map(|part| part.parse::<usize>().map_or(part, |_| "0")).collect::<Vec<_>>();
        let kind = (*self.kinds.get(path).or_else(|| self.kinds.get(&first().join(".")))?)?;
        Some(kind.form(if kind == Kind::W8A16 { self.group } else { WHOLE_ROW }))
    }

    pub fn group(&self) -> usize {
        self.group
    }
}

impl fmt::Debug for Description {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} modules", self.kinds.len())
    }
}

impl Kind {
    /// A static input's scale and offset are placeholders: each module has its own.
    pub fn form(self, group: usize) -> Form {
        let (int, activations) = match self {
            Self::W8A16 => (IntType::Int8, Activations::Float),
            Self::W8A8Static => (IntType::Int8, Activations::Static { scale: 1.0, offset: 0.0 }),
            Self::W8A8Dynamic => (IntType::Int8, Activations::Dynamic),
            Self::W4A8Dynamic => (IntType::Int4, Activations::Dynamic),
        };
        Form { int, group, zero_points: false, activations }
    }
}
