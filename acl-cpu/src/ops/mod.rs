//! One contract per operator: what Atlas A2 accepts, and the kernel call that computes it.
#![allow(dead_code, unused_imports)]

mod args;
mod error;
mod profile;

use std::ops::Range;

use acl_sys::Operator;

pub(crate) use args::{Arg, Args, Dims, Scalar, Tensor};
pub(crate) use error::{Fault, Refusal};
pub use profile::{ParseProfileError, Profile};

use crate::kernels::ThreadPool;

/// Phase one: checks `args` against the operator's contract. It reads no device memory.
pub(crate) fn plan(operator: Operator, _args: &Args, _profile: Profile) -> Result<Plan, Refusal> {
    Err(Refusal { status: error::NO_KERNEL, message: format!("{operator}: not implemented by the CPU device") })
}

/// The addresses that a plan touches through one argument. Never empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Access {
    /// The parameter's C name.
    pub name: &'static str,
    pub bytes: Range<usize>,
    pub writes: bool,
}

/// A checked call, which can run any number of times.
pub(crate) struct Plan(Operator);

impl Plan {
    pub fn operator(&self) -> Operator {
        self.0
    }

    pub fn workspace_size(&self) -> usize {
        0
    }

    /// How many copy, cast and transpose kernels a card would launch beside the operator's own.
    pub fn hidden_copies(&self) -> usize {
        0
    }

    /// All the memory that `run` touches, apart from the workspace.
    pub fn accesses(&self) -> impl Iterator<Item = Access> {
        std::iter::empty()
    }

    /// Computes the outputs. If `strict`, the workspace and whatever is unspecified are left holding NaNs.
    ///
    /// # Safety
    /// Every range of `accesses`, and `workspace_size` bytes at `workspace`, must be live memory that no other thread
    /// writes, or reads where this plan writes, until the call returns.
    pub unsafe fn run(&self, _pool: &ThreadPool, _workspace: *mut u8, _strict: bool) -> Result<(), Fault> {
        Ok(())
    }
}
