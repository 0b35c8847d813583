//! One stored call of one operator with its expected results, in the format of `test-data/vectors/README.md`.

mod compare;
mod file;
mod record;
mod shrink;
mod stored;

use std::collections::BTreeMap;
use std::ffi::CString;

use acl_sys::{Operator, Param, ParamKind};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::acl::dtype::DType;
use crate::acl::error::{Error, Result};
use crate::acl::launch::{Arg, OwnedArg, Role, launch};
use crate::acl::ops::CausalMask;
use crate::acl::stream::Stream;
use crate::acl::tensor::Tensor;
use stored::{Stored, View};

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
struct Tolerance {
    rel_l2: f64,
    /// Whether a few int8 results may be one step off. Real activations fall on or beside a half, where the order of a
    /// kernel's divisions decides.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    int8_ties: bool,
}

/// An index output may name other entries of the input `scores`, if their values differ by no more than `within`.
#[derive(Clone, Debug, Deserialize, Serialize)]
struct Ties {
    scores: String,
    within: f64,
}

/// A stand-alone test of one operator call, which any device can run.
///
/// ```
/// # use ascend_llm::acl::*;
/// # let device = Device::open(DeviceSpec::Cpu)?;
/// # let stream = Stream::new(&device)?;
/// let case = Case::read("test-data/vectors/aclnnRmsNorm.bf16-rows.safetensors")?;
/// assert_eq!(case.operator(), Operator::RmsNorm);
/// case.check(&stream)?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Case {
    operator: Operator,
    inputs: BTreeMap<String, Stored>,
    expected: BTreeMap<String, Stored>,
    args: BTreeMap<String, Value>,
    views: BTreeMap<String, View>,
    causal_mask: Option<String>,
    ignored: Vec<String>,
    valid_rows: BTreeMap<String, usize>,
    ties: BTreeMap<String, Ties>,
    tolerance: Tolerance,
    /// The status of an expected refusal, or `nonzero`.
    refusal: Option<String>,
    /// Where the expected values come from.
    source: Option<String>,
}

/// What one run of a call wrote, by name.
pub(crate) struct Results(BTreeMap<String, Stored>);

impl Case {
    /// The operator that it calls.
    pub fn operator(&self) -> Operator {
        self.operator
    }

    /// Runs the call, and returns the largest relative L2 error of its results.
    ///
    /// # Errors
    /// [`Error::Mismatch`] for a wrong result, or a call accepted that should have been refused. Any other error is the
    /// device's, or a flaw in the case.
    pub fn check(&self, stream: &Stream) -> Result<f64> {
        let Some(expected) = self.refusal.as_deref() else { return self.compare(&self.run(stream)?) };
        // A call that should be refused must not run if it is not. But this operator may refuse only when launched.
        let new_stream = if self.operator == Operator::MoeInitRoutingV3 { Stream::new } else { Stream::for_probing };
        let outcome = match self.queue(&new_stream(stream.device())?) {
            Ok(_) => "it was accepted".into(),
            Err(error) if error.is_not_implemented() => return Err(error),
            Err(Error::Operator { status, .. }) if [&status.to_string(), "nonzero"].contains(&expected) => {
                return Ok(0.0);
            }
            Err(error @ Error::Operator { .. }) => error.to_string(),
            Err(error) => return Err(error),
        };
        Err(Error::Mismatch(format!("expected a refusal with status {expected}, but {outcome}")))
    }

    pub(crate) fn expects_refusal(&self) -> bool {
        self.refusal.is_some()
    }

    /// The same call of another version of the operator, whose further parameters are left NULL or zero.
    pub(crate) fn for_version(self, operator: Operator) -> Self {
        let rename = |name: String| {
            let stem = name.split('.').next().unwrap_or_default();
            let same = |param: &&Param| param.name.trim_end_matches("Optional") == stem.trim_end_matches("Optional");
            let param = operator.params().iter().find(same);
            param.map_or(name.clone(), |param| format!("{}{}", param.name, &name[stem.len()..]))
        };
        fn keys<T>(map: BTreeMap<String, T>, rename: impl Fn(String) -> String) -> BTreeMap<String, T> {
            map.into_iter().map(|(name, value)| (rename(name), value)).collect()
        }
        Self {
            operator,
            inputs: keys(self.inputs, rename),
            expected: keys(self.expected, rename),
            args: keys(self.args, rename),
            views: keys(self.views, rename),
            causal_mask: self.causal_mask.map(rename),
            ignored: self.ignored.into_iter().map(rename).collect(),
            valid_rows: keys(self.valid_rows, rename),
            ties: keys(self.ties, rename),
            ..self
        }
    }

    fn run(&self, stream: &Stream) -> Result<Results> {
        let mut results = BTreeMap::new();
        for (param, argument) in self.operator.params().iter().zip(self.queue(stream)?) {
            if let (tensors, Role::Output | Role::InPlace) = argument.borrow().tensors() {
                for (name, tensor) in self.stored_names(param).into_iter().zip(tensors) {
                    results.insert(name, Stored::elements_of(tensor)?);
                }
            }
        }
        Ok(Results(results))
    }

    fn queue(&self, stream: &Stream) -> Result<Vec<OwnedArg>> {
        let params = self.operator.params();
        let owned = params.iter().map(|param| self.argument(stream, param)).collect::<Result<Vec<_>>>()?;
        let args: Vec<_> = params.iter().zip(&owned).map(|(param, owned)| (param.name, owned.borrow())).collect();
        launch(self.operator, &args)?;
        drop(args);
        Ok(owned)
    }

    fn argument(&self, stream: &Stream, param: &Param) -> Result<OwnedArg> {
        if self.causal_mask.as_deref() == Some(param.name) {
            return Ok(OwnedArg::Tensor(CausalMask::new(stream)?.0, Role::Input));
        }
        if !matches!(param.kind, ParamKind::Tensor | ParamKind::TensorList) {
            return self.value(param);
        }
        let names = self.stored_names(param);
        let role = match names.first() {
            None => return Ok(OwnedArg::Plain(Arg::None)),
            Some(first) if !self.expected.contains_key(first) => Role::Input,
            Some(first) if self.inputs.contains_key(first) => Role::InPlace,
            Some(_) => Role::Output,
        };
        Ok(match param.kind {
            ParamKind::Tensor => OwnedArg::Tensor(self.upload(stream, param.name)?, role),
            _ => OwnedArg::List(names.iter().map(|name| self.upload(stream, name)).collect::<Result<_>>()?, role),
        })
    }

    /// What the file calls the tensors of `param`.
    fn stored_names(&self, param: &Param) -> Vec<String> {
        let is_stored = |name: &String| self.inputs.contains_key(name) || self.expected.contains_key(name);
        match param.kind {
            ParamKind::TensorList => {
                (0..).map(|index| format!("{}.{index}", param.name)).take_while(is_stored).collect()
            }
            _ => [param.name.to_owned()].into_iter().filter(is_stored).collect(),
        }
    }

    fn value(&self, param: &Param) -> Result<OwnedArg> {
        let value = self.args.get(param.name).unwrap_or(&Value::Null);
        let scalar_type = || serde_json::from_value(value["dtype"].clone()).ok().and_then(DType::from_stored);
        match param.kind {
            _ if value.is_null() => Some(OwnedArg::Plain(Arg::None)),
            ParamKind::IntArray => serde_json::from_value(value.clone()).ok().map(OwnedArg::Ints),
            ParamKind::Str => value.as_str().and_then(|text| CString::new(text).ok()).map(OwnedArg::Str),
            ParamKind::Scalar => {
                value["scalar"].as_f64().zip(scalar_type()).map(|(x, dtype)| OwnedArg::Plain(Arg::Scalar(x, dtype)))
            }
            ParamKind::Int => value.as_i64().map(Arg::Int).map(OwnedArg::Plain),
            ParamKind::Float => value.as_f64().map(Arg::Float).map(OwnedArg::Plain),
            ParamKind::Bool => value.as_bool().map(Arg::Bool).map(OwnedArg::Plain),
            _ => None,
        }
        .ok_or_else(|| Error::Invalid(format!("the argument {} must be {:?}, not {value}", param.name, param.kind)))
    }

    fn upload(&self, stream: &Stream, name: &str) -> Result<Tensor> {
        let Some(stored) = self.inputs.get(name) else {
            // All ones is NaN or -1, so that an output left unwritten cannot pass on what the pool last held.
            let expected = &self.expected[name];
            return Tensor::from_bytes(
                stream,
                &vec![0xFF; expected.len() * expected.dtype.size()],
                &expected.shape,
                expected.dtype,
            );
        };
        let tensor = Tensor::from_bytes(stream, &stored.bytes, &stored.shape, stored.dtype)?;
        let Some(view) = self.views.get(name) else { return Ok(tensor) };
        let tensor = tensor.as_strided(&view.shape, &view.strides, view.offset)?;
        if view.nz { tensor.into_nz() } else { Ok(tensor) }
    }
}
