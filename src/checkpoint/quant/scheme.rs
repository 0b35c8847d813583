//! What a checkpoint's config files say of its quantisation.

use std::sync::Arc;

use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

use super::auto_round::AutoRound;
use super::compressed::{Compressed, Target};
use super::fp8::{Fp8Scales, block_size};
use super::modelslim::Description;
use super::names::Names;
use super::{Activations, Form, IntModule, IntType};
use crate::checkpoint::json::{Object, as_count};
use crate::checkpoint::module::{Module, Role};
use crate::checkpoint::{Error, Result, files};

const SUPPORTED: &str = "the supported schemes are msModelSlim, compressed-tensors, gptq, awq, auto-round and fp8";
/// The group size of a module with one scale per row.
pub(super) const WHOLE_ROW: usize = 1 << 30;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Scheme {
    pub(super) method: Method,
    /// Modules that the config says are left in float.
    skipped: Names,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Method {
    Gptq(Gptq),
    Awq {
        group: usize,
    },
    AutoRound(AutoRound),
    Fp8(Fp8Scales),
    Compressed(Compressed),
    ModelSlim(Arc<Description>),
    /// The files hold floats, which are quantised as they are read.
    WhileLoading(IntType),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Gptq {
    pub form: Form,
    /// The first version of the format stores each zero point less one.
    pub zeros_less_one: bool,
    /// Whether some modules have a width or a group size of their own.
    pub varies: bool,
    /// Whether groups are made of scattered columns.
    pub act_order: bool,
    head: bool,
}

impl Gptq {
    /// As AutoRound packs it. Its rules can give any module a form of its own.
    pub fn of_auto_round(form: Form, zeros_less_one: bool) -> Self {
        Self { form, zeros_less_one, varies: true, act_order: false, head: false }
    }
}

impl Scheme {
    /// The scheme of the model whose `config.json` this is, if it has one or is to be quantised to `int` as it loads.
    pub(in crate::checkpoint) fn find(config: &Object, int: Option<IntType>) -> Result<Option<Self>> {
        let refuse = |what, fix| Err(Error::unsupported(config.path(), what, fix));
        match (Self::stored(config)?, int) {
            (stored, None) => Ok(stored),
            (Some(_), Some(_)) => {
                refuse("quantising a quantised checkpoint", "use it as it is, or start from the bf16 release")
            }
            (None, Some(IntType::Int2)) => {
                refuse("quantising to int2", "it needs calibration, so use int8, int4 or a 2-bit GPTQ checkpoint")
            }
            (None, Some(int)) => Ok(Some(Self { method: Method::WhileLoading(int), skipped: Names::default() })),
        }
    }

    fn stored(config: &Object) -> Result<Option<Self>> {
        // msModelSlim leaves config.json as it was, and describes its work in a file beside it.
        let names = files::list(config.path().parent().unwrap_or(config.path()));
        if let Some(name) = files::modelslim_description(&names) {
            let description = Description::parse(&Object::read(&config.path().with_file_name(name))?)?;
            return Ok(Some(Self::modelslim(description)));
        }
        for key in ["quantization_config", "compression_config", "quantization"] {
            let block = config.object(key)?;
            if block.get("quant_method").is_some() {
                return Self::parse(&block).map(Some);
            }
            if block.entries().next().is_some() {
                return Err(config.unsupported(key, SUPPORTED));
            }
        }
        if !names.contains(files::GPTQ_CONFIG) {
            return Ok(None);
        }
        Self::parse(&Object::read(&config.path().with_file_name(files::GPTQ_CONFIG))?).map(Some)
    }

    /// The type that float weights are to be quantised to, if the files are not quantised themselves.
    pub fn while_loading(&self) -> Option<IntType> {
        if let Method::WhileLoading(int) = self.method { Some(int) } else { None }
    }

    pub(super) fn modelslim(description: Description) -> Self {
        Self { method: Method::ModelSlim(Arc::new(description)), skipped: Names::default() }
    }

    pub(super) fn parse(json: &Object) -> Result<Self> {
        // Only AutoGPTQ's own file can lack the method.
        let (method, skipped) = match json.text("quant_method")?.unwrap_or("gptq").to_lowercase().as_str() {
            "gptq" => gptq(json)?,
            "awq" => (awq(json)?, Names::parse(json, "modules_to_not_convert")?),
            "auto-round" | "auto_round" | "intel/auto-round" => {
                (Method::AutoRound(AutoRound::parse(json)?), Names::default())
            }
            "fp8" | "fbgemm_fp8" => (fp8(json)?, Names::default()),
            "compressed-tensors" => (Method::Compressed(Compressed::parse(json)?), Names::parse(json, "ignore")?),
            _ => return Err(json.unsupported("quant_method", SUPPORTED)),
        };
        Ok(Self { method, skipped })
    }

    /// Whether norms and linear modules may have a bias that the config does not mention. msModelSlim's outlier
    /// smoothing shifts a norm's output, and has the projections that follow cancel the shift.
    pub(in crate::checkpoint) fn adds_biases(&self) -> bool {
        matches!(self.method, Method::ModelSlim(_))
    }

    pub(in crate::checkpoint) fn rotation_file(&self) -> Option<&str> {
        if let Method::ModelSlim(description) = &self.method { description.rotation_file.as_deref() } else { None }
    }

    /// The integers that the config alone leads one to expect of `module`, without values.
    pub fn expected(&self, module: &Module) -> Option<IntModule<'static>> {
        let &Module { ref path, shape, role, .. } = module;
        let (is_head, is_router) = (role == Role::Head, role == Role::Router);
        let form = match &self.method {
            _ if role == Role::Embedding || self.skipped.has(path) => None,
            Method::Gptq(gptq) => (!is_router && (gptq.head || !is_head)).then_some(gptq.form),
            &Method::Awq { group } => (!is_router && !is_head).then_some(awq_form(group)),
            Method::AutoRound(auto_round) => auto_round.form(path),
            Method::Fp8(_) => None,
            Method::Compressed(compressed) => match compressed.target(path) {
                Some(Target::Int { form, .. }) => Some(form),
                _ => None,
            },
            Method::ModelSlim(description) => description.expected(path),
            &Method::WhileLoading(int) => Form::quantizing(module, int),
        };
        let act_order = match &self.method {
            Method::Gptq(gptq) => gptq.act_order,
            Method::Compressed(compressed) => {
                matches!(compressed.target(path), Some(Target::Int { act_order: true, .. }))
            }
            _ => false,
        };
        let form = form?;
        let column_groups = (act_order && form.group < shape[1]).then(|| typical_order(module, form.group));
        Some(IntModule { shape, form, column_groups, source: None })
    }
}

/// Each column's group in an order like a calibration's, so that a rank's groups get about as much padding.
fn typical_order(module: &Module, group: usize) -> Vec<u32> {
    let mut groups: Vec<_> = (0..module.shape[1]).map(|column| (column / group) as u32).collect();
    // Experts are many, and widened whatever their order.
    if module.role != Role::Expert {
        groups.shuffle(&mut ChaCha8Rng::seed_from_u64(0));
    }
    groups
}

pub(super) fn awq_form(group: usize) -> Form {
    Form { int: IntType::Int4, group, zero_points: true, activations: Activations::Float }
}

pub(super) fn int_type(json: &Object, key: &str) -> Result<IntType> {
    let bits = json.count(key, 1..=64)?.ok_or_else(|| json.bad_value(key, "2, 4 or 8"))?;
    IntType::from_bits(bits).ok_or_else(|| json.unsupported(key, "use a checkpoint with 2, 4 or 8 bits"))
}

pub(super) fn group_size(json: &Object, key: &str) -> Result<Option<usize>> {
    json.parse(key, "a positive whole number, or -1", |value| match value.as_i64() {
        Some(-1) => Some(WHOLE_ROW),
        _ => as_count(value).filter(|size| (1..=WHOLE_ROW).contains(size)),
    })
}

/// Refuses a string under `key` other than those `allowed`, whatever its case.
pub(super) fn require_one_of(json: &Object, key: &str, allowed: &[&str], fix: &'static str) -> Result<()> {
    match json.text(key)? {
        Some(text) if !allowed.contains(&text.to_lowercase().as_str()) => Err(json.unsupported(key, fix)),
        _ => Ok(()),
    }
}

/// Refuses any of `keys` that is set to something other than false, zero or nothing.
pub(super) fn require_unset(json: &Object, keys: &[&str], fix: &'static str) -> Result<()> {
    keys.iter().find(|key| json.is_set(key)).map_or(Ok(()), |key| Err(json.unsupported(key, fix)))
}

fn gptq(json: &Object) -> Result<(Method, Names)> {
    let (format, fix) =
        (json.spelling("checkpoint_format", "format"), "use a checkpoint in the gptq or gptq_v2 format");
    require_one_of(json, format, &["gptq", "gptq_v2"], fix)?;
    require_one_of(json, "pack_dtype", &["int32"], "use a checkpoint packed into int32")?;
    require_unset(json, &["is_marlin_format", "adapter", "rotation"], fix)?;
    let rules = json.object("dynamic")?;
    let skipped = Names::new(rules.entries().map(|(rule, _)| rule).filter(|rule| rule.starts_with("-:")), "-:");
    let gptq = Gptq {
        form: Form {
            int: int_type(json, "bits")?,
            group: group_size(json, "group_size")?.unwrap_or(128),
            zero_points: json.flag("sym")? == Some(false),
            activations: Activations::Float,
        },
        zeros_less_one: !json.text(format)?.is_some_and(|name| name.eq_ignore_ascii_case("gptq_v2")),
        varies: rules.entries().next().is_some(),
        act_order: json.flag("desc_act")? == Some(true) && json.flag("static_groups")? != Some(true),
        head: json.flag("lm_head")? == Some(true),
    };
    Ok((Method::Gptq(gptq), skipped.ok_or_else(|| json.bad_value("dynamic", "an object whose keys are patterns"))?))
}

fn awq(json: &Object) -> Result<Method> {
    let fix = "use an AWQ checkpoint with 4 bits in the gemm layout";
    for key in ["version", "format", "checkpoint_format"] {
        require_one_of(json, key, &["gemm"], fix)?;
    }
    if json.text("backend")? == Some("llm-awq") {
        return Err(json.unsupported("backend", fix));
    }
    let bits = json.spelling("bits", "w_bit");
    if json.count(bits, 1..=64)?.is_some_and(|bits| bits != 4) {
        return Err(json.unsupported(bits, fix));
    }
    Ok(Method::Awq { group: group_size(json, json.spelling("group_size", "q_group_size"))?.unwrap_or(128) })
}

fn fp8(json: &Object) -> Result<Method> {
    require_one_of(json, "fmt", &["e4m3"], "use an FP8 checkpoint with e4m3 weights")?;
    Ok(Method::Fp8(block_size(json, "weight_block_size")?.map_or(Fp8Scales::TensorOrRows, Fp8Scales::Blocks)))
}
