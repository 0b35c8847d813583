//! Operators as data, so that code for calling, implementing or saving one is written once for all.

use std::ffi::{c_char, c_void};
use std::ptr;

use crate::Api;
use crate::types::*;

/// Phase two of any operator: queues the planned work on a stream and consumes the executor.
pub type LaunchFn = unsafe extern "C" fn(*mut c_void, u64, *mut aclOpExecutor, aclrtStream) -> aclnnStatus;

/// What a parameter of phase one takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ParamKind {
    /// `aclTensor*`
    Tensor,
    /// `aclTensorList*`
    TensorList,
    /// `aclIntArray*`
    IntArray,
    /// `aclScalar*`
    Scalar,
    /// `char*`
    Str,
    /// An integer of any width, or an `aclDataType`.
    Int,
    /// `double` or `float`
    Float,
    /// `bool`
    Bool,
}

/// One parameter of phase one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Param {
    /// As CANN's header spells it.
    pub name: &'static str,
    /// What it takes.
    pub kind: ParamKind,
}

/// One argument of phase one; see [`ParamKind`]. Pointers may be null.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
#[non_exhaustive]
pub enum RawArg {
    /// NULL, zero or false, whichever the parameter takes.
    Unset,
    Tensor(*const aclTensor),
    TensorList(*const aclTensorList),
    IntArray(*const aclIntArray),
    Scalar(*const aclScalar),
    Str(*const c_char),
    Int(i64),
    Float(f64),
    Bool(bool),
    /// These three are for operators that this crate does not declare.
    #[doc(hidden)]
    Single(f32),
    #[doc(hidden)]
    FloatArray(*const aclFloatArray),
    #[doc(hidden)]
    BoolArray(*const aclBoolArray),
}

/// The C types that phase one's parameters have.
#[doc(hidden)]
pub trait ParamType: Sized {
    /// What a parameter of this type takes.
    const KIND: ParamKind;
    /// `None` if `arg` is of another kind or out of range.
    fn from_raw(arg: RawArg) -> Option<Self>;
    /// The reverse of [`from_raw`](Self::from_raw).
    fn into_raw(self) -> RawArg;
}

macro_rules! param_types {
    ($($type:ty: $kind:ident, $unset:expr, |$value:ident| $from:expr;)*) => {$(
        impl ParamType for $type {
            const KIND: ParamKind = ParamKind::$kind;

            #[inline]
            fn from_raw(arg: RawArg) -> Option<Self> {
                match arg {
                    RawArg::Unset => Some($unset),
                    RawArg::$kind($value) => $from,
                    _ => None,
                }
            }

            #[inline]
            fn into_raw(self) -> RawArg {
                RawArg::$kind(self as _)
            }
        }
    )*};
}
param_types! {
    *const aclTensor: Tensor, ptr::null(), |value| Some(value);
    *mut aclTensor: Tensor, ptr::null_mut(), |value| Some(value.cast_mut());
    *const aclTensorList: TensorList, ptr::null(), |value| Some(value);
    *mut aclTensorList: TensorList, ptr::null_mut(), |value| Some(value.cast_mut());
    *const aclIntArray: IntArray, ptr::null(), |value| Some(value);
    *mut aclIntArray: IntArray, ptr::null_mut(), |value| Some(value.cast_mut());
    *const aclScalar: Scalar, ptr::null(), |value| Some(value);
    *const c_char: Str, ptr::null(), |value| Some(value);
    *mut c_char: Str, ptr::null_mut(), |value| Some(value.cast_mut());
    i64: Int, 0, |value| Some(value);
    i32: Int, 0, |value| value.try_into().ok();
    i8: Int, 0, |value| value.try_into().ok();
    f64: Float, 0.0, |value| Some(value);
    f32: Float, 0.0, |value| Some(value as f32);
    bool: Bool, false, |value| Some(value);
}

/// Undoes bindgen's renaming of a Rust keyword.
macro_rules! c_name {
    (self_) => {
        "self"
    };
    ($name:ident) => {
        stringify!($name)
    };
}

macro_rules! declare_operators {
    ($($variant:ident $launch:ident $plan:ident($($param:ident: $type:ty),*);)*) => {
        /// An aclnn operator, named without the `aclnn` prefix. Its number and its place in the order can change.
        ///
        /// ```
        /// use acl_sys::{Operator, ParamKind};
        ///
        /// let epsilon = Operator::from_name("aclnnRmsNorm").unwrap().params()[2];
        /// assert_eq!((epsilon.name, epsilon.kind), ("epsilon", ParamKind::Float));
        /// ```
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[allow(missing_docs)]
        #[non_exhaustive]
        pub enum Operator {
            $($variant,)*
        }

        impl Operator {
            /// Every operator that this crate declares.
            pub const ALL: &[Operator] = &[$(Self::$variant),*];

            /// The C name, such as `aclnnRmsNorm`.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => stringify!($launch),)*
                }
            }

            /// The parameters of phase one in order, without the closing `workspaceSize` and `executor`.
            pub const fn params(self) -> &'static [Param] {
                match self {
                    $(Self::$variant => &[$(Param { name: c_name!($param), kind: <$type as ParamType>::KIND }),*],)*
                }
            }
        }

        impl Api {
            /// Phase two of `operator`, if the provider has both phases.
            pub fn launcher(&self, operator: Operator) -> Option<LaunchFn> {
                match operator {
                    $(Operator::$variant => self.$plan.and(self.$launch),)*
                }
            }

            /// Takes both phases of `operator` out of the table.
            pub fn remove(&mut self, operator: Operator) {
                match operator {
                    $(Operator::$variant => (self.$plan, self.$launch) = (None, None),)*
                }
            }

            /// Calls phase one of `operator`. `None`, with no call made, if the provider lacks it or `args` do not
            /// fit [`Operator::params`].
            ///
            /// # Safety
            /// Every pointer in `args` must be null or a live descriptor (or C string) of this provider.
            pub unsafe fn plan(
                &self,
                operator: Operator,
                args: &[RawArg],
                workspace_size: &mut u64,
                executor: &mut *mut aclOpExecutor,
            ) -> Option<aclnnStatus> {
                if args.len() != operator.params().len() {
                    return None;
                }
                let mut args = args.iter().copied();
                match operator {
                    // SAFETY: the caller vouches for the pointers, and `from_raw` for the types.
                    $(Operator::$variant => Some(unsafe {
                        self.$plan?($(<$type as ParamType>::from_raw(args.next()?)?,)* workspace_size, executor)
                    }),)*
                }
            }
        }
    };
}
for_each_operator!(declare_operators);

impl Operator {
    /// The operator with this C name.
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|operator| operator.name() == name)
    }
}

impl std::fmt::Display for Operator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(self.name())
    }
}

impl Api {
    /// Whether the provider has `operator`. Only a call of phase one tells whether it takes a given mode.
    pub fn offers(&self, operator: Operator) -> bool {
        self.launcher(operator).is_some()
    }
}
