//! The `extern "C"` entry points: each converts its arguments, calls the runtime and turns the outcome into a status.
//!
//! None is exported by name, so the crate cannot shadow a real CANN in the same process. Their safety contracts are
//! CANN's: a pointer to host memory is NULL or valid for what the function does with it. Handles are never trusted.

#![allow(non_snake_case, clippy::too_many_arguments)]

/// Defines entry points, and a `register` that puts them in a table. Each body is a closure's, and gives a `Result`.
macro_rules! entry_points {
    ($(fn $name:ident($($param:ident: $type:ty),* $(,)?) -> $returns:ty $body:block)*) => {
        $(unsafe extern "C" fn $name($($param: $type),*) -> $returns {
            super::guard(stringify!($name), || $body)
        })*

        pub(super) fn register(api: &mut Api) {
            $(api.$name = Some($name);)*
        }
    };
}

mod collectives;
mod descriptors;
mod graphs;
mod operators;
mod runtime;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{ptr, slice};

use acl_sys::{ACL_ERROR_INVALID_PARAM, ACL_SUCCESS, Api};

use crate::ops::Profile;
use crate::runtime::{Error, Handle, Result, fault, thread};

/// The entry points of every profile. An operator that the caller's instance lacks is refused at phase one.
pub fn all_entry_points() -> Api {
    table(Profile::Current)
}

pub(crate) fn table(profile: Profile) -> Api {
    let mut api = Api::default();
    runtime::register(&mut api);
    graphs::register(&mut api);
    collectives::register(&mut api);
    descriptors::register(&mut api);
    operators::register(&mut api, profile);
    api
}

/// What an entry point returns: a status, or a pointer or size that is NULL or 0 on failure.
trait Returned {
    type Success;
    fn success(value: Self::Success) -> Self;
    fn failure(status: i32) -> Self;
}

impl Returned for i32 {
    type Success = ();

    fn success((): ()) -> Self {
        ACL_SUCCESS
    }

    fn failure(status: i32) -> Self {
        status
    }
}

impl Returned for usize {
    type Success = Self;

    fn success(size: Self) -> Self {
        size
    }

    fn failure(_: i32) -> Self {
        0
    }
}

impl<T> Returned for *mut T {
    type Success = Handle;

    fn success(handle: Handle) -> Self {
        handle.as_ptr()
    }

    fn failure(_: i32) -> Self {
        ptr::null_mut()
    }
}

impl<T> Returned for *const T {
    type Success = Self;

    fn success(pointer: Self) -> Self {
        pointer
    }

    fn failure(_: i32) -> Self {
        ptr::null()
    }
}

/// Runs the body of the entry point `name`. No panic gets past it.
#[inline]
fn guard<R: Returned>(name: &str, body: impl FnOnce() -> Result<R::Success>) -> R {
    thread::begin_call();
    let body = || fault::at_entry(name).and_then(|()| body());
    match catch_unwind(AssertUnwindSafe(body)).map_err(Error::from_panic).flatten() {
        Ok(value) => R::success(value),
        Err(error) => R::failure(thread::fail(error.within(name))),
    }
}

/// Stores what `make` gives, having first checked that there is somewhere to put it.
///
/// # Safety
/// `out` must be NULL or valid for a write.
unsafe fn store<T>(out: *mut T, make: impl FnOnce() -> Result<T>) -> Result {
    if out.is_null() {
        return Err(Error::misuse(ACL_ERROR_INVALID_PARAM, "the pointer for the result is NULL"));
    }
    let value = make()?;
    // SAFETY: the caller's promise.
    unsafe { out.write(value) };
    Ok(())
}

/// A C array. NULL is empty.
///
/// # Safety
/// `values` must be NULL or valid for `len` reads during `'a`.
unsafe fn array<'a, T>(values: *const T, len: u64) -> &'a [T] {
    // SAFETY: the caller's promise.
    if values.is_null() || len == 0 { &[] } else { unsafe { slice::from_raw_parts(values, len as usize) } }
}
