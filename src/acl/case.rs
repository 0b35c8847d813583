//! One stored call of one operator with its expected results, in the format of `test-data/vectors/README.md`.

use std::collections::{BTreeMap, HashMap};
use std::ffi::CString;
use std::path::Path;

use acl_sys::{Operator, Param, ParamKind};
use safetensors::SafeTensors;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::dtype::DType;
use super::error::{Error, Result, require};
use super::launch::{Arg, Role, launch};
use super::ops::CausalMask;
use super::stream::Stream;
use super::tensor::Tensor;

/// A file without a `version` is of version 1.
const FORMAT_VERSION: u32 = 1;

#[derive(Clone, Debug)]
struct Stored {
    dtype: DType,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

#[derive(Clone, Debug, Deserialize)]
struct View {
    shape: Vec<usize>,
    strides: Vec<usize>,
    offset: usize,
}

#[derive(Clone, Debug, Default, Deserialize)]
struct Tolerance {
    rel_l2: f64,
}

/// A stand-alone test of one operator call, which any device can run.
#[derive(Clone, Debug)]
pub struct Case {
    operator: Operator,
    tensors: BTreeMap<String, Stored>,
    args: BTreeMap<String, Value>,
    views: BTreeMap<String, View>,
    causal_mask: Option<String>,
    ignored: Vec<String>,
    valid_rows: BTreeMap<String, usize>,
    tolerance: Tolerance,
    /// The status of an expected refusal, or `nonzero`.
    refusal: Option<String>,
}

/// An argument that owns what [`Arg`] borrows.
enum Owned {
    Plain(Arg<'static>),
    /// With each tensor's name in the file.
    Tensors(Vec<String>, Vec<Tensor>, Role),
    Ints(Vec<i64>),
    Str(CString),
}

impl Case {
    /// Reads a case from a file.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let in_file = |error: &dyn std::error::Error| Error::Invalid(format!("{}: {error}", path.display()));
        Self::from_bytes(&std::fs::read(path).map_err(|error| in_file(&error))?).map_err(|error| in_file(&error))
    }

    pub(crate) fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let unreadable = |error| Error::Invalid(format!("not a safetensors file: {error}"));
        let metadata = SafeTensors::read_metadata(bytes).map_err(unreadable)?.1.metadata().clone().unwrap_or_default();
        let version: u32 = json(&metadata, "version")?;
        require!(version <= FORMAT_VERSION, "the case has format version {version}; upgrade ascend-llm to read it");
        let name = metadata.get("op").map_or("", String::as_str);
        let operator = Operator::from_name(name).ok_or_else(|| {
            Error::Invalid(format!("its `op`, {name:?}, is not an operator that ascend-llm declares"))
        })?;
        require!(!metadata.contains_key("int4"), "int4 tensors are not supported");

        let mut tensors = BTreeMap::new();
        for (name, view) in SafeTensors::deserialize(bytes).map_err(unreadable)?.iter() {
            let dtype = DType::from_stored(view.dtype())
                .ok_or_else(|| Error::Invalid(format!("{name} has the unsupported dtype {}", view.dtype())))?;
            tensors.insert(name.to_owned(), Stored { dtype, shape: view.shape().into(), bytes: view.data().into() });
        }
        Ok(Self {
            operator,
            tensors,
            args: json(&metadata, "args")?,
            views: json(&metadata, "views")?,
            causal_mask: metadata.get("causal_mask").cloned(),
            ignored: json(&metadata, "ignore")?,
            valid_rows: json(&metadata, "valid_rows")?,
            tolerance: json(&metadata, "tolerance")?,
            refusal: metadata.get("status").cloned(),
        })
    }

    /// The operator that it calls.
    pub fn operator(&self) -> Operator {
        self.operator
    }

    /// Runs the call, and returns the largest relative L2 error of its results. A wrong result, or a call accepted that
    /// should have been refused, is an [`Error::Mismatch`].
    pub fn check(&self, stream: &Stream) -> Result<f64> {
        // A call that should be refused must not run if it is not.
        let stream = if self.refusal.is_some() { &Stream::for_probing(stream.device())? } else { stream };
        let params = self.operator.params();
        let owned = params.iter().map(|param| self.argument(stream, param)).collect::<Result<Vec<_>>>()?;
        let args: Vec<_> = params.iter().zip(&owned).map(|(param, owned)| (param.name, owned.borrow(param))).collect();
        match (launch(self.operator, &args), self.refusal.as_deref()) {
            (result, None) => result?,
            (Err(Error::Operator { status, .. }), Some(expected))
                if [&status.to_string(), "nonzero"].contains(&expected) =>
            {
                return Ok(0.0);
            }
            (Err(error @ Error::Missing { .. }), _) => return Err(error),
            (result, Some(expected)) => {
                let outcome = result.err().map_or("it was accepted".into(), |error| error.to_string());
                return Err(Error::Mismatch(format!("expected a refusal with status {expected}, but {outcome}")));
            }
        }
        let mut errors = Vec::new();
        for argument in &owned {
            if let Owned::Tensors(names, tensors, Role::Output | Role::InPlace) = argument {
                for (name, tensor) in names.iter().zip(tensors).filter(|(name, _)| !self.ignored.contains(name)) {
                    errors.push(self.compare(name, tensor)?);
                }
            }
        }
        errors.into_iter().reduce(f64::max).ok_or_else(|| Error::Invalid("the case expects no result".into()))
    }

    fn argument(&self, stream: &Stream, param: &Param) -> Result<Owned> {
        let name = param.name;
        if self.causal_mask.as_deref() == Some(name) {
            return Ok(Owned::Tensors(vec![name.into()], vec![CausalMask::new(stream)?.0], Role::Input));
        }
        let is_stored = |name: &String| self.tensors.contains_key(name) || self.expected(name).is_some();
        let names: Vec<String> = match param.kind {
            ParamKind::Tensor => [name.to_owned()].into_iter().filter(is_stored).collect(),
            ParamKind::TensorList => (0..).map(|index| format!("{name}.{index}")).take_while(is_stored).collect(),
            _ => return self.value(param),
        };
        let role = match names.first() {
            None => return Ok(Owned::Plain(Arg::None)),
            Some(first) if self.expected(first).is_none() => Role::Input,
            Some(first) if self.tensors.contains_key(first) => Role::InPlace,
            Some(_) => Role::Output,
        };
        let tensors = names.iter().map(|name| self.upload(stream, name)).collect::<Result<_>>()?;
        Ok(Owned::Tensors(names, tensors, role))
    }

    fn value(&self, param: &Param) -> Result<Owned> {
        let value = self.args.get(param.name).unwrap_or(&Value::Null);
        let scalar_type = || serde_json::from_value(value["dtype"].clone()).ok().and_then(DType::from_stored);
        match param.kind {
            _ if value.is_null() => Some(Owned::Plain(Arg::None)),
            ParamKind::IntArray => serde_json::from_value(value.clone()).ok().map(Owned::Ints),
            ParamKind::Str => value.as_str().and_then(|text| CString::new(text).ok()).map(Owned::Str),
            ParamKind::Scalar => {
                value["scalar"].as_f64().zip(scalar_type()).map(|(x, dtype)| Owned::Plain(Arg::Scalar(x, dtype)))
            }
            ParamKind::Int => value.as_i64().map(Arg::Int).map(Owned::Plain),
            ParamKind::Float => value.as_f64().map(Arg::Float).map(Owned::Plain),
            ParamKind::Bool => value.as_bool().map(Arg::Bool).map(Owned::Plain),
            _ => None,
        }
        .ok_or_else(|| Error::Invalid(format!("the argument {} must be {:?}, not {value}", param.name, param.kind)))
    }

    fn expected(&self, name: &str) -> Option<&Stored> {
        self.tensors.get(&format!("expect.{name}"))
    }

    fn upload(&self, stream: &Stream, name: &str) -> Result<Tensor> {
        let Some(stored) = self.tensors.get(name) else {
            // All ones is NaN or -1, so that an output left unwritten cannot pass on what the pool last held.
            let expected = &self.tensors[&format!("expect.{name}")];
            return Tensor::from_bytes(stream, &vec![0xFF; expected.bytes.len()], &expected.shape, expected.dtype);
        };
        let tensor = Tensor::from_bytes(stream, &stored.bytes, &stored.shape, stored.dtype)?;
        self.views
            .get(name)
            .map_or(Ok(tensor.clone()), |view| tensor.as_strided(&view.shape, &view.strides, view.offset))
    }

    fn compare(&self, name: &str, tensor: &Tensor) -> Result<f64> {
        let expected =
            self.expected(name).filter(|stored| (stored.dtype, &*stored.shape) == (tensor.dtype(), tensor.shape()));
        let expected = expected.ok_or_else(|| Error::Invalid(format!("expect.{name} must be {tensor}")))?;
        let rows = expected.shape.first().copied().unwrap_or(1).max(1);
        let len = expected.bytes.len() / rows * self.valid_rows.get(name).map_or(rows, |&valid| valid.min(rows));
        let (got, want) = (&tensor.to_bytes()?[..len], &expected.bytes[..len]);
        let (got_values, want_values) = (expected.dtype.decode(got), expected.dtype.decode(want));

        if !expected.dtype.is_float() {
            let Some(byte) = got.iter().zip(want).position(|(got, want)| got != want) else { return Ok(0.0) };
            let at = byte / expected.dtype.size();
            return Err(Error::Mismatch(format!(
                "{name} has {} at element {at}, not {}",
                got_values[at], want_values[at]
            )));
        }
        let (mut difference, mut norm) = (0.0, 0.0);
        for (&got, &want) in got_values.iter().zip(&want_values) {
            if !(want == f32::NEG_INFINITY && got == want) {
                difference += (f64::from(got) - f64::from(want)).powi(2);
                norm += f64::from(want).powi(2);
            }
        }
        let (error, limit) = ((difference / norm.max(f64::MIN_POSITIVE)).sqrt(), self.tolerance.rel_l2);
        if error <= limit {
            Ok(error)
        } else {
            Err(Error::Mismatch(format!("{name} is off by {error:.2e} in relative L2, over the limit of {limit:.0e}")))
        }
    }
}

impl Owned {
    fn borrow(&self, param: &Param) -> Arg<'_> {
        match self {
            Self::Plain(arg) => *arg,
            Self::Tensors(_, tensors, role) if param.kind == ParamKind::Tensor => Arg::Tensor(&tensors[0], *role),
            Self::Tensors(_, tensors, role) => Arg::List(tensors, *role),
            Self::Ints(values) => Arg::Ints(values),
            Self::Str(text) => Arg::Str(text),
        }
    }
}

fn json<T: DeserializeOwned + Default>(metadata: &HashMap<String, String>, key: &str) -> Result<T> {
    let Some(text) = metadata.get(key) else { return Ok(T::default()) };
    serde_json::from_str(text).map_err(|error| Error::Invalid(format!("its `{key}` is malformed: {error}")))
}
