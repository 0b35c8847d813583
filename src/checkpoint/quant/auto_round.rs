//! The config of Intel's AutoRound, whose tensors are GPTQ's or AWQ's.

use std::collections::BTreeMap;

use super::names::Names;
use super::scheme::{group_size, int_type, require_one_of};
use super::{Activations, Form, IntType};
use crate::checkpoint::Result;
use crate::checkpoint::json::Object;

const FIX: &str = "use an AutoRound export of integers that is packed for GPTQ, or of 4 bits that is packed for AWQ";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Layout {
    Gptq { zeros_less_one: bool },
    Awq,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct AutoRound {
    pub layout: Layout,
    pub usual: Form,
    /// What the names of quantised modules start with.
    blocks: Vec<String>,
    /// Modules with a form of their own, by name and by pattern. `None` is float.
    named: BTreeMap<String, Option<Form>>,
    matched: Vec<(Names, Option<Form>)>,
}

impl AutoRound {
    pub fn parse(json: &Object) -> Result<Self> {
        let layout = layout(json)?;
        let usual = form(json, json, layout)?.ok_or_else(|| json.unsupported("bits", FIX))?;
        let key = json.spelling("block_name_to_quantize", "to_quant_block_names");
        let blocks = json.get(key).map_or_else(|| vec!["model.layers".into()], block_names);
        let (extra, mut named, mut matched) = (json.object("extra_config")?, BTreeMap::new(), Vec::new());
        for (name, _) in extra.entries() {
            let form = form(&extra.object(name)?, json, layout)?;
            if name.contains(['*', '+', '?', '^', '$', '(', '[', '|', '\\']) {
                let pattern = Names::new([format!(".*(?:{name})").as_str()], "");
                matched.push((pattern.ok_or_else(|| extra.bad_value(name, "under a valid pattern"))?, form));
            } else {
                named.insert(name.to_owned(), form);
            }
        }
        Ok(Self { layout, usual, blocks, named, matched })
    }

    /// The form that the config gives a module, unless it leaves it in float.
    pub fn form(&self, path: &str) -> Option<Form> {
        let matched = || self.matched.iter().find(|(names, _)| names.has(path)).map(|(_, form)| form);
        match self.named.get(path).or_else(matched) {
            Some(&own) => own,
            None => self.blocks.iter().any(|block| path.starts_with(block)).then_some(self.usual),
        }
    }
}

fn layout(json: &Object) -> Result<Layout> {
    // Early versions give the packing as part of the kernel's name.
    let key = json.spelling("packing_format", "backend");
    match json.text(key)?.unwrap_or("auto") {
        "auto_round" | "auto_round:gptqmodel" => Ok(Layout::Gptq { zeros_less_one: false }),
        "auto" | "auto_round:auto_gptq" => Ok(Layout::Gptq { zeros_less_one: true }),
        "auto_round:auto_awq" => Ok(Layout::Awq),
        name if key == "backend" && name.split(':').any(|part| part == "gptq") => {
            Ok(Layout::Gptq { zeros_less_one: true })
        }
        name if key == "backend" && name.split(':').any(|part| part == "awq") => Ok(Layout::Awq),
        _ => Err(json.unsupported(key, FIX)),
    }
}

/// The form that `own` describes, with the keys that it lacks taken from `usual`. `None` is float.
fn form(own: &Object, usual: &Object, layout: Layout) -> Result<Option<Form>> {
    let holder = |key: &str| if own.get(key).is_some() { own } else { usual };
    if holder("bits").count("bits", 1..=64)?.is_some_and(|bits| bits >= 16) {
        return Ok(None);
    }
    require_one_of(holder("data_type"), "data_type", &["int"], FIX)?;
    let int = int_type(holder("bits"), "bits")?;
    if layout == Layout::Awq && int != IntType::Int4 {
        return Err(holder("bits").unsupported("bits", FIX));
    }
    Ok(Some(Form {
        int,
        group: group_size(holder("group_size"), "group_size")?.unwrap_or(128),
        zero_points: holder("sym").flag("sym")? == Some(false),
        activations: Activations::Float,
    }))
}

/// Versions differ: the names are joined by commas, or in a list, or in a list of lists.
fn block_names(value: &serde_json::Value) -> Vec<String> {
    match value.as_array() {
        Some(items) => items.iter().flat_map(block_names).collect(),
        None => value.as_str().into_iter().flat_map(|names| names.split(',')).map(|name| name.trim().into()).collect(),
    }
}
