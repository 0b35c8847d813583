//! What the operator vectors do not cover: refusals, faults, profiles and the rarer modes.
//!
//! Expected values are worked out by hand from each operator's formula.

mod attention;
mod basic;
mod delta_rule;
mod everyday;
mod layers;
mod moe;
mod nz;
mod quant;
mod quant_accuracy;
mod variations;
mod views;

use std::cell::UnsafeCell;
use std::ops::Range;
use std::rc::Rc;

use acl_sys::{self as sys, Operator};

use super::error::Fault;
use super::{Arg, Plan, Profile, Refusal, Scalar, Tensor, plan};
use crate::kernels::ThreadPool;
use crate::kernels::dtype::Dtype::{self, *};
use crate::kernels::dtype::Lane;

const NULL: i32 = sys::ACLNN_ERR_PARAM_NULLPTR;
const INVALID: i32 = sys::ACLNN_ERR_PARAM_INVALID;
const TILING: i32 = sys::ACLNN_ERR_INNER_TILING_ERROR;
const NOT_IMPLEMENTED: i32 = sys::ACLNN_ERR_INNER_FIND_KERNEL_ERROR;

#[repr(align(64))]
struct Line(#[expect(dead_code, reason = "reached through its address")] UnsafeCell<[u8; 64]>);

/// A descriptor that keeps its memory alive.
#[derive(Clone)]
struct Buffer {
    memory: Rc<[Line]>,
    dtype: Dtype,
    count: usize,
    tensor: Tensor,
}

fn zeros(dtype: Dtype, shape: &[usize]) -> Buffer {
    let count = shape.iter().product::<usize>();
    let memory: Rc<[Line]> = (0..(count * dtype.size()).div_ceil(64)).map(|_| Line(UnsafeCell::new([0; 64]))).collect();
    let code = (0..32).find(|&code| super::operand::dtype_of("", code).is_ok_and(|known| known == dtype)).unwrap();
    let tensor = Tensor {
        dtype: code as i32,
        format: sys::ACL_FORMAT_ND,
        dims: shape.iter().map(|&size| size as i64).collect(),
        strides: Default::default(),
        offset: 0,
        storage_dims: [count as i64].into_iter().collect(),
        data: memory.as_ptr().expose_provenance(),
    };
    Buffer { memory, dtype, count, tensor }
}

fn from_fn(dtype: Dtype, shape: &[usize], value: impl Fn(usize) -> f64) -> Buffer {
    let buffer = zeros(dtype, shape);
    buffer.with_bytes(|bytes| f64::store(dtype, &(0..buffer.count).map(value).collect::<Vec<_>>(), bytes));
    buffer
}

fn tensor<V: Copy + Into<f64>>(dtype: Dtype, shape: &[usize], values: &[V]) -> Buffer {
    assert_eq!(values.len(), shape.iter().product::<usize>());
    from_fn(dtype, shape, |i| values[i].into())
}

/// 0, 1, 2 and so on.
fn counting(dtype: Dtype, shape: &[usize]) -> Buffer {
    from_fn(dtype, shape, |i| i as f64)
}

impl Buffer {
    fn addresses(&self) -> Range<usize> {
        let start = self.memory.as_ptr().expose_provenance();
        start..start + self.count * self.dtype.size()
    }

    fn with_bytes<R>(&self, f: impl FnOnce(&mut [u8]) -> R) -> R {
        let bytes = self.addresses();
        // SAFETY: the memory is in `UnsafeCell`s, is alive, and no other slice of it is.
        f(unsafe { std::slice::from_raw_parts_mut(std::ptr::with_exposed_provenance_mut(bytes.start), bytes.len()) })
    }

    fn view(&self, dims: &[i64], strides: &[i64], offset: i64) -> Self {
        self.with(|tensor| (tensor.dims, tensor.strides, tensor.offset) = (dims.into(), strides.into(), offset))
    }

    fn with(&self, edit: impl FnOnce(&mut Tensor)) -> Self {
        let mut edited = self.clone();
        edit(&mut edited.tensor);
        edited
    }

    /// The whole buffer, whatever the view.
    fn values(&self) -> Vec<f64> {
        let mut values = vec![0.0; self.count];
        self.with_bytes(|bytes| f64::load(self.dtype, bytes, &mut values));
        values
    }

    /// Equal to within one rounding to the dtype. NaN must be NaN.
    #[track_caller]
    fn assert_holds<V: Copy + Into<f64>>(&self, expected: &[V]) {
        let (actual, expected) = (self.values(), expected.iter().map(|&v| v.into()).collect::<Vec<f64>>());
        let max_relative = match self.dtype {
            BF16 => 1.0 / 256.0,
            F16 => 1.0 / 2048.0,
            F32 => 1e-6,
            _ => 0.0,
        };
        let agree = |(a, e): (&f64, &f64)| {
            (a.is_nan() && e.is_nan()) || a == e || approx::relative_eq!(a, e, max_relative = max_relative)
        };
        assert!(
            actual.len() == expected.len() && actual.iter().zip(&expected).all(agree),
            "{actual:?} != {expected:?}"
        );
    }
}

/// Something that can be passed for a parameter.
trait Value {
    fn arg(self, kind: sys::ParamKind, kept: &mut Vec<Buffer>) -> Arg;
}

impl Value for Buffer {
    fn arg(self, kind: sys::ParamKind, kept: &mut Vec<Buffer>) -> Arg {
        let tensor = self.tensor.clone();
        kept.push(self);
        if kind == sys::ParamKind::TensorList { Arg::TensorList(vec![Some(tensor)]) } else { Arg::Tensor(tensor) }
    }
}

macro_rules! values {
    ($($type:ty: |$value:ident, $kind:tt, $kept:tt| $arg:expr;)*) => {$(
        impl Value for $type {
            fn arg(self, $kind: sys::ParamKind, $kept: &mut Vec<Buffer>) -> Arg {
                let $value = self;
                $arg
            }
        }
    )*};
}
values! {
    &Buffer: |buffer, kind, kept| buffer.clone().arg(kind, kept);
    &[Buffer]: |list, _, kept| {
        kept.extend_from_slice(list);
        Arg::TensorList(list.iter().map(|buffer| Some(buffer.tensor.clone())).collect())
    };
    Arg: |arg, _, _| arg;
    i64: |value, _, _| Arg::Int(value);
    f64: |value, _, _| Arg::Float(value);
    bool: |value, _, _| Arg::Bool(value);
    &str: |value, _, _| Arg::Str(value.into());
    Scalar: |value, _, _| Arg::Scalar(value);
}

impl<const N: usize> Value for [i64; N] {
    fn arg(self, _: sys::ParamKind, _: &mut Vec<Buffer>) -> Arg {
        Arg::IntArray(self.into())
    }
}

/// One call, in which whatever is not set is NULL or 0.
#[derive(Clone)]
struct Case {
    operator: Operator,
    args: Vec<Arg>,
    kept: Vec<Buffer>,
    profile: Profile,
}

/// `case!(Add, self: &x, ...)` starts a call, and `case!(base; self: &y, ...)` varies one.
macro_rules! case {
    ($operator:ident, $($name:ident: $value:expr),* $(,)?) => {
        Case::new(Operator::$operator)$(.set(stringify!($name), $value))*
    };
    ($base:expr; $($name:ident: $value:expr),* $(,)?) => {
        $base.clone()$(.set(stringify!($name), $value))*
    };
}
use case;

impl Case {
    fn new(operator: Operator) -> Self {
        Self { operator, args: vec![Arg::Null; operator.params().len()], kept: Vec::new(), profile: Profile::Current }
    }

    fn set(mut self, name: &str, value: impl Value) -> Self {
        let params = self.operator.params();
        let i = params.iter().position(|param| param.name.trim_end_matches("Optional") == name).expect(name);
        self.args[i] = value.arg(params[i].kind, &mut self.kept);
        self
    }

    fn on_8_1(&self) -> Self {
        Self { profile: Profile::Cann8_1, ..self.clone() }
    }

    fn plan(&self) -> Result<Plan, Refusal> {
        plan(self.operator, &self.args, self.profile)
    }

    fn owns_memory_of(&self, plan: &Plan) -> bool {
        plan.accesses().all(|access| {
            let holds = |owner: Range<usize>| owner.start <= access.bytes.start && access.bytes.end <= owner.end;
            self.kept.iter().map(Buffer::addresses).any(holds)
        })
    }

    fn execute(&self, plan: &Plan, pool: &ThreadPool, strict: bool) -> Result<(), Fault> {
        assert!(self.owns_memory_of(plan), "a view reaches outside its buffer");
        let workspace = zeros(U8, &[plan.workspace_size()]);
        // SAFETY: every access is within a buffer that `self` keeps alive, and the workspace is large enough.
        unsafe { plan.run(pool, std::ptr::with_exposed_provenance_mut(workspace.addresses().start), strict) }
    }

    #[track_caller]
    fn try_run(&self, strict: bool) -> Result<Plan, Fault> {
        let plan = self.plan().unwrap();
        self.execute(&plan, &ThreadPool::new(2), strict).map(|()| plan)
    }

    /// Runs it in strict mode.
    #[track_caller]
    fn run(&self) -> Plan {
        self.assert_no_variation_panics();
        self.try_run(true).unwrap()
    }

    #[track_caller]
    fn assert_refused(&self, status: i32, words: &str) {
        let refusal = self.plan().err().expect("the call was accepted");
        assert!(refusal.status == status && refusal.message.contains(words), "{refusal:?}");
    }

    /// In strict mode and outside it.
    #[track_caller]
    fn assert_faults(&self, words: &str) {
        for strict in [true, false] {
            let fault = self.try_run(strict).err().expect("the call ran");
            assert!(fault.message.contains(words), "{fault:?}");
        }
    }
}

#[test]
fn every_declared_operator_has_a_contract_that_wants_its_tensors() {
    for &operator in Operator::ALL {
        let refusal = Case::new(operator).plan().err().unwrap();
        let status = if operator == Operator::RecurrentGatedDeltaRule { INVALID } else { NULL };
        assert!(refusal.status == status && refusal.message.starts_with(operator.name()), "{refusal:?}");
    }
}

#[test]
fn profile_8_1_offers_the_operators_in_that_releases_headers() {
    let abi = include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/abi.json"));
    let abi: serde_json::Value = serde_json::from_str(abi).unwrap();
    for &operator in Operator::ALL {
        let releases = abi["functions"][operator.name()]["in"].as_array().unwrap();
        assert_eq!(Profile::Cann8_1.offers(operator), releases.contains(&"8.1.RC1".into()), "{operator}");
    }
    Case::new(Operator::MoeInitRoutingV3).on_8_1().assert_refused(NOT_IMPLEMENTED, "profile 8.1");
}

#[test]
fn profile_next_lacks_only_the_deprecated_operators() {
    let lacking: Vec<_> = Operator::ALL.iter().copied().filter(|&operator| !Profile::Next.offers(operator)).collect();
    assert_eq!(lacking, [Operator::FusedInferAttentionScore, Operator::GroupedMatmulV4]);
}

#[test]
fn profiles_go_by_name() {
    assert_eq!(["8.1", "9.0", "9.1", "current", "next"].map(|name| name.parse::<Profile>().unwrap()), Profile::ALL);
    assert_eq!(Profile::default().to_string(), "current");
    assert!("9".parse::<Profile>().unwrap_err().to_string().contains("8.1, 9.0, 9.1, current, next"));
}
