//! The config of the compressed-tensors library.

use super::names::Names;
use super::scheme::{WHOLE_ROW, group_size, int_type, require_one_of, require_unset};
use super::{Activations, Form};
use crate::checkpoint::Result;
use crate::checkpoint::json::Object;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Compressed(Vec<Target>);

/// One of `config_groups`.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Target {
    modules: Names,
    /// A static input's scale and offset are placeholders: each module has its own.
    pub form: Form,
    /// Whether groups are made of scattered columns.
    pub act_order: bool,
}

impl Compressed {
    pub fn parse(json: &Object) -> Result<Self> {
        require_unset(json, &["kv_cache_scheme"], "use a checkpoint whose KV cache is not quantised")?;
        require_unset(json, &["transform_config"], "use a checkpoint without rotations")?;
        require_one_of(&json.object("sparsity_config")?, "format", &["dense"], "use a checkpoint stored dense")?;
        require_int_format(json)?;
        let groups = json.object("config_groups")?;
        let targets = groups.entries().map(|(name, _)| Target::parse(&groups.object(name)?));
        Ok(Self(targets.collect::<Result<_>>()?))
    }

    /// The group that names the module, else the one for every linear module.
    pub fn target(&self, path: &str) -> Option<&Target> {
        [path, "Linear"].into_iter().find_map(|name| self.0.iter().find(|target| target.modules.has(name)))
    }
}

impl Target {
    fn parse(json: &Object) -> Result<Self> {
        require_int_format(json)?;
        require_unset(json, &["output_activations"], "use a checkpoint whose outputs are not quantised")?;
        let (weights, fix) = (json.object("weights")?, "use integer weights with a scale per channel or per group");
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
        Ok(Self { modules: Names::parse(json, "targets")?, form, act_order })
    }
}

fn require_int_format(json: &Object) -> Result<()> {
    let formats = ["pack-quantized", "int-quantized", "naive-quantized", "mixed-precision"];
    require_one_of(json, "format", &formats, "use a pack-quantized or int-quantized checkpoint")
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
