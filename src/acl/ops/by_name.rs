//! Calls of any aclnn operator, by its name.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::fmt;
use std::sync::{Mutex, PoisonError};

use acl_sys::{Api, Cann, LaunchFn, Operator, RawArg, Undeclared};

use crate::acl::error::require;
use crate::acl::launch::{Arg, Call, Callee, Executor, Role, launch};
use crate::acl::{DType, Error, Result, Tensor};

/// Starts a call of the operator `name`, such as `aclnnSoftplus`, whether or not this crate wraps it.
///
/// Add one argument for each parameter of `<name>GetWorkspaceSize`, in order and without the last two, and
/// [launch](CallBuilder::launch) it. Like any other operator, it runs on its tensors' stream, takes its workspace from
/// the stream's pool, is counted, and can be captured into a [`Graph`](crate::acl::Graph).
///
/// The name is looked up as torch_npu does: in the packages of `ASCEND_CUSTOM_OPP_PATH`, in those installed under
/// `ASCEND_OPP_PATH`, and then in CANN's libraries. The built-in CPU device has only the [`Operator`]s.
///
/// ```
/// # use ascend_llm::acl::*;
/// # let stream = Stream::new(&Device::open(DeviceSpec::Cpu)?)?;
/// let x = Tensor::from_slice(&stream, &[1, 2, 3, 4], &[2, 2])?;
/// let sums = Tensor::empty(&stream, &[2], DType::I64)?;
/// let call = ops::call("aclnnReduceSum").input(&x).ints(&[0]).bool(false).dtype(DType::I64).output(&sums);
/// // SAFETY: these are the parameters in `aclnn_reduce_sum.h`.
/// unsafe { call.launch() }?;
/// assert_eq!(sums.to_vec::<i64>()?, [4, 6]);
/// # Ok::<(), Error>(())
/// ```
pub fn call(name: &str) -> CallBuilder<'_> {
    CallBuilder { name, args: Vec::new() }
}

/// An operator and its arguments so far, made by [`call`]. Each method adds one, for a parameter of the C type shown.
#[derive(Clone)]
#[must_use = "nothing runs until it is launched"]
pub struct CallBuilder<'a> {
    name: &'a str,
    args: Vec<Arg<'a>>,
}

impl<'a> CallBuilder<'a> {
    fn with(mut self, arg: Arg<'a>) -> Self {
        self.args.push(arg);
        self
    }

    /// An `aclTensor*` that is read.
    pub fn input(self, tensor: &'a Tensor) -> Self {
        self.with(Arg::input(tensor))
    }

    /// An `aclTensor*` that is written, or updated in place.
    pub fn output(self, tensor: &'a Tensor) -> Self {
        self.with(Arg::output(tensor))
    }

    /// An `aclTensorList*` that is read.
    pub fn inputs(self, tensors: &'a [Tensor]) -> Self {
        self.with(Arg::List(tensors, Role::Input))
    }

    /// An `aclTensorList*` that is written.
    pub fn outputs(self, tensors: &'a [Tensor]) -> Self {
        self.with(Arg::List(tensors, Role::Output))
    }

    /// NULL, for any optional pointer.
    pub fn null(self) -> Self {
        self.with(Arg::None)
    }

    /// An `aclScalar*` that holds `value` as `dtype`.
    pub fn scalar(self, value: f64, dtype: DType) -> Self {
        self.with(Arg::Scalar(value, dtype))
    }

    /// An integer of any width.
    pub fn int(self, value: i64) -> Self {
        self.with(Arg::Int(value))
    }

    /// An `aclDataType`.
    pub fn dtype(self, dtype: DType) -> Self {
        self.int(dtype.to_acl().into())
    }

    /// A `double`.
    pub fn double(self, value: f64) -> Self {
        self.with(Arg::Float(value))
    }

    /// A `float`.
    pub fn float(self, value: f32) -> Self {
        self.with(Arg::Single(value))
    }

    /// A `bool`.
    pub fn bool(self, value: bool) -> Self {
        self.with(Arg::Bool(value))
    }

    /// A `char*`, such as `c"TND"`.
    pub fn string(self, text: &'a CStr) -> Self {
        self.with(Arg::Str(text))
    }

    /// An `aclIntArray*`.
    pub fn ints(self, values: &'a [i64]) -> Self {
        self.with(Arg::Ints(values))
    }

    /// An `aclFloatArray*`.
    pub fn floats(self, values: &'a [f32]) -> Self {
        self.with(Arg::Floats(values))
    }

    /// An `aclBoolArray*`.
    pub fn bools(self, values: &'a [bool]) -> Self {
        self.with(Arg::Bools(values))
    }

    /// Queues the call.
    ///
    /// # Safety
    /// The arguments must be those of the operator's C prototype, in number, order and type. Only an [`Operator`]'s
    /// can be checked.
    ///
    /// # Errors
    /// [`Error::NoSuchOperator`] if the name is not found, and [`Error::NamedOperator`] if an operator that this crate
    /// does not declare refuses the call. Otherwise as [every operator](crate::acl::ops#errors), and if there are more
    /// than 8 floats and doubles or 62 other arguments.
    pub unsafe fn launch(&self) -> Result<()> {
        let name = self.name;
        let Some(tensor) = self.args.iter().find_map(|arg| arg.tensors().0.first()) else {
            return Err(Error::Invalid(format!("{name} was given no tensor, so it has no stream to run on")));
        };
        match find(name, tensor.stream().device().cann())? {
            Found::Declared(operator) => {
                let (params, given) = (operator.params(), self.args.len());
                let names = params.iter().map(|param| param.name);
                require!(
                    params.len() == given,
                    "{name} takes {} arguments ({}), but was given {given}",
                    params.len(),
                    names.collect::<Vec<_>>().join(", ")
                );
                launch(operator, &names.zip(self.args.iter().copied()).collect::<Vec<_>>())
            }
            Found::Undeclared(phases) => self.launch_undeclared(phases),
        }
    }

    fn launch_undeclared(&self, phases: Undeclared) -> Result<()> {
        let positions: Vec<_> = (1..=self.args.len()).map(|position| format!("#{position}")).collect();
        let args: Vec<_> = positions.iter().map(String::as_str).zip(self.args.iter().copied()).collect();
        let call = Call { operator: Named { name: self.name, phases }, args: &args };
        call.queue_on(call.check_tensors()?)
    }
}

impl fmt::Debug for CallBuilder<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}({})", self.name, self.args.iter().map(Arg::to_string).collect::<Vec<_>>().join(", "))
    }
}

#[derive(Clone, Copy)]
enum Found {
    Declared(Operator),
    Undeclared(Undeclared),
}

fn find(name: &str, cann: Option<&Cann>) -> Result<Found> {
    /// A process has one CANN, and never closes a library.
    static KNOWN: Mutex<BTreeMap<String, Found>> = Mutex::new(BTreeMap::new());
    let declared = || Operator::from_name(name).map(Found::Declared);
    let missing = |reason| Error::NoSuchOperator { name: name.into(), reason };
    // A package is linked to an installed CANN, which could not read the built-in device's descriptors.
    let Some(cann) = cann else {
        return declared().ok_or_else(|| {
            missing(
                "the built-in CPU device has only the operators that this crate declares, and loads no custom \
                 package; open an NPU, or the CPU device installed as CANN"
                    .into(),
            )
        });
    };
    let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(found) = known.get(name) {
        return Ok(*found);
    }
    let (custom, problems) = Undeclared::in_custom_packages(name);
    // SAFETY: CANN's libraries stay open, and an operator's symbols are its two phases.
    let stock = || unsafe { Undeclared::resolve(name, |symbol| cann.symbol(symbol)) }.map(Found::Undeclared);
    let found = custom.map(Found::Undeclared).or_else(declared).or_else(stock).ok_or_else(|| {
        let problems: String = problems.iter().map(|problem| format!("; {problem}")).collect();
        missing(format!(
            "neither a package in ASCEND_CUSTOM_OPP_PATH or ASCEND_OPP_PATH nor CANN in {} has both it and \
             {name}GetWorkspaceSize; check the name, and that its package is installed{problems}",
            cann.root().display()
        ))
    })?;
    problems.iter().for_each(|problem| tracing::warn!("a custom package was not searched for {name}: {problem}"));
    known.insert(name.into(), found);
    Ok(found)
}

/// Made only by [`CallBuilder::launch`], whose caller vouches for the prototype.
#[derive(Clone, Copy)]
struct Named<'a> {
    name: &'a str,
    phases: Undeclared,
}

impl Callee for Named<'_> {
    fn declared(self) -> Option<Operator> {
        None
    }

    fn phase_two(self, _: &Api) -> Result<LaunchFn> {
        Ok(self.phases.launch)
    }

    unsafe fn phase_one(self, _: &Api, args: &[RawArg], size: &mut u64, executor: &mut Executor) -> Option<i32> {
        // SAFETY: our caller vouches for the pointers, and `launch`'s for their kinds.
        unsafe { self.phases.plan(args, size, executor) }
    }

    fn failure(self, arguments: String, status: i32, message: String) -> Error {
        Error::NamedOperator { name: self.name.into(), arguments, status, message }
    }
}

impl fmt::Display for Named<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::c_void;

    use super::*;
    use crate::acl::{Device, Graph, Stream};

    /// The CPU device's `aclnnRmsNorm`, as if we did not know its prototype. It needs a workspace.
    #[test]
    fn an_undeclared_operator_is_launched_counted_captured_and_reported_like_any_other() {
        let instance = acl_cpu::Instance::new(acl_cpu::Options::default().strict(true));
        let (api, device) = (instance.api(), Device::on_cpu(&instance).unwrap());
        let lookup = |symbol: &str| match symbol {
            "aclnnOwn" => api.aclnnRmsNorm.map(|function| function as *const c_void),
            _ => api.aclnnRmsNormGetWorkspaceSize.map(|function| function as *const c_void),
        };
        // SAFETY: these are an operator's two phases, and every call below has its parameters.
        let phases = unsafe { Undeclared::resolve("aclnnOwn", lookup) }.unwrap();
        let stream = Stream::new(&device).unwrap();
        let [x, weight, y] =
            [[3.0f32, 3.0], [1.0, 2.0], [0.0; 2]].map(|values| Tensor::from_slice(&stream, &values, &[2]).unwrap());
        let rstd = Tensor::empty(&stream, &[1], DType::F32).unwrap();
        let norm = |epsilon| {
            call("aclnnOwn").input(&x).input(&weight).double(epsilon).output(&y).output(&rstd).launch_undeclared(phases)
        };

        norm(7.0).unwrap();
        assert_eq!((y.to_f32().unwrap(), device.counters().operator_calls), (vec![0.75, 1.5], 1));
        let (graph, ()) = Graph::capture(&stream, || norm(0.0)).unwrap();
        x.write(&[-4.0f32, 4.0]).unwrap();
        graph.replay(&[]).unwrap();
        assert_eq!(y.to_f32().unwrap(), [-1.0, 2.0]);

        let error = norm(-1.0).unwrap_err();
        assert!(error.to_string().starts_with("aclnnOwn(#1: f32[2], #2: f32[2], #3: -1.0,"), "{error}");
        assert!(matches!(error, Error::NamedOperator { .. }) && error.status().is_some());

        let api = device.bind().unwrap();
        let arrays = [("#1", Arg::Floats(&[0.5])), ("#2", Arg::Bools(&[true]))];
        crate::acl::descriptors::Descriptors::new(api).describe_in_order(&arrays).unwrap();
        drop((graph, x, weight, y, rstd, stream));
        assert_eq!((instance.leaks(), instance.violations()), (vec![], vec![]));
    }
}
