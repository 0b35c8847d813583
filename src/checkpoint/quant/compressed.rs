//! The config of the compressed-tensors library.

use std::collections::BTreeMap;

use super::fp8::{Fp8Scales, block_size};
use super::names::Names;
use super::scheme::{WHOLE_ROW, group_size, int_type, require_one_of};
use super::{Activations, Form};
use crate::checkpoint::Result;
use crate::checkpoint::json::Object;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Compressed {
    /// By the name of a module or of a class.
    named: BTreeMap<String, Target>,
    /// In the order of their text.
    patterns: Vec<(Names, Target)>,
}

/// The weights of one of `config_groups`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Target {
    Int {
        /// A static input's scale and offset are placeholders: each module has its own.
        form: Form,
        /// Whether groups are made of scattered columns.
        act_order: bool,
    },
    Fp8(Fp8Scales),
}

impl Compressed {
    pub fn parse(json: &Object) -> Result<Self> {
        require_folded_transforms(&json.object("transform_config")?.object("config_groups")?)?;
        require_one_of(&json.object("sparsity_config")?, "format", &["dense"], "use a checkpoint stored dense")?;
        require_known_format(json)?;
        let (groups, mut named, mut patterns) = (json.object("config_groups")?, BTreeMap::new(), BTreeMap::new());
        for (name, _) in groups.entries() {
            let group = groups.object(name)?;
            // A group without weights is for attention's inputs, which stay floats.
            if !group.is_set("weights") {
                continue;
            }
            let target = Target::parse(&group)?;
            let invalid = || group.bad_value("targets", "a list of module names or `re:` patterns");
            for text in group.get("targets").and_then(|list| list.as_array()).ok_or_else(invalid)? {
                let text = text.as_str().ok_or_else(invalid)?;
                if text.starts_with("re:") {
                    patterns.insert(text.to_owned(), (Names::new([text], "re:").ok_or_else(invalid)?, target));
                } else {
                    named.insert(text.to_owned(), target);
                }
            }
        }
        Ok(Self { named, patterns: patterns.into_values().collect() })
    }

    /// The group that the library takes: by the module's name, else by the first pattern, else by its class.
    pub fn target(&self, path: &str) -> Option<Target> {
        let matched = || self.patterns.iter().find(|(names, _)| names.has(path)).map(|(_, target)| target);
        let tails = path.match_indices('.').map(|(dot, _)| &path[dot + 1..]);
        let by_tail_or_class = || tails.chain(["Linear"]).find_map(|name| self.named.get(name));
        self.named.get(path).or_else(matched).or_else(by_tail_or_class).copied()
    }
}

impl Target {
    fn parse(json: &Object) -> Result<Self> {
        require_known_format(json)?;
        let weights = json.object("weights")?;
        if weights.text("type")? == Some("float") {
            return fp8_scales(&weights).map(Self::Fp8);
        }
        let fix = "use integer weights with a scale per channel or per group";
        require_one_of(&weights, "type", &["int"], fix)?;
        let group = match (weights.text("strategy")?, group_size(&weights, "group_size")?) {
            (Some("channel"), _) => WHOLE_ROW,
            (Some("group") | None, Some(size)) => size,
            _ => return Err(weights.unsupported("strategy", fix)),
        };
        let form = Form {
            int: int_type(&weights, "num_bits")?,
            group,
            zero_points: weights.flag("symmetric")? == Some(false),
            activations: activations(&json.object("input_activations")?)?,
        };
        // The other orders, `weight` and `static`, are undone before the weights are saved.
        let act_order =
            weights.get("actorder").is_some_and(|order| order == true || order == "group" || order == "dynamic");
        Ok(Self::Int { form, act_order })
    }
}

fn fp8_scales(weights: &Object) -> Result<Fp8Scales> {
    let fix = "float weights must be symmetric FP8, with a scale per tensor, channel, group or block";
    if weights.count("num_bits", 1..=64)?.is_some_and(|bits| bits != 8) {
        return Err(weights.unsupported("num_bits", fix));
    }
    if weights.flag("symmetric")? == Some(false) {
        return Err(weights.unsupported("symmetric", fix));
    }
    match (weights.text("strategy")?, group_size(weights, "group_size")?, block_size(weights, "block_structure")?) {
        (Some("group") | None, Some(size), _) => Ok(Fp8Scales::Blocks([1, size])),
        (Some("tensor" | "channel") | None, ..) => Ok(Fp8Scales::TensorOrRows),
        (Some("block"), _, Some(block)) => Ok(Fp8Scales::Blocks(block)),
        _ => Err(weights.unsupported("strategy", fix)),
    }
}

fn require_known_format(json: &Object) -> Result<()> {
    let formats = ["pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision", "dense"];
    require_one_of(json, "format", &formats, "use a pack-quantized, int-quantized or float-quantized checkpoint")
}

/// A rotation of the weights is in the files. One of the activations would have to be run at every step.
fn require_folded_transforms(groups: &Object) -> Result<()> {
    for (name, group) in groups.entries() {
        let is_folded =
            |step: &serde_json::Value| step["location"] == "weight_input" || step["location"] == "weight_output";
        if !group["apply"].as_array().is_some_and(|steps| steps.iter().all(is_folded)) {
            return Err(groups.unsupported(name, "use a checkpoint whose rotations are all folded into its weights"));
        }
    }
    Ok(())
}

fn activations(json: &Object) -> Result<Activations> {
    if json.entries().next().is_none() {
        return Ok(Activations::Float);
    }
    let fix = "activations can be int8, either symmetric and dynamic per token or static per tensor";
    require_one_of(json, "type", &["int"], fix)?;
    if json.count("num_bits", 1..=64)?.is_some_and(|bits| bits != 8) {
        return Err(json.unsupported("num_bits", fix));
    }
    if json.flag("dynamic")? != Some(true) {
        require_one_of(json, "strategy", &["tensor"], fix)?;
        return Ok(Activations::Static { scale: 1.0, offset: 0.0 });
    }
    require_one_of(json, "strategy", &["token"], fix)?;
    match json.flag("symmetric")? {
        Some(false) => Err(json.unsupported("symmetric", fix)),
        _ => Ok(Activations::Dynamic),
    }
}
