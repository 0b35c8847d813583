//! The books of the cache in which CANN keeps generated operators' plans. No plan is kept here, only its place.
//!
//! A call enters the cache, marked as in use, before tiling sees it, and a refusal leaves the mark for good. The cache
//! evicts only its oldest entry, so once a marked one is the oldest it grows with every new call.

use std::collections::{BTreeMap, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};

use acl_sys::Operator;

use crate::ops::{Arg, Args, Scalar, Tensor};

/// The default of `ACLNN_CACHE_LIMIT`.
const LIMIT: usize = 10_000;

#[derive(Default)]
pub(super) struct PlanCache {
    /// By the time of last use. An entry that was refused has no key, since no call can match it.
    entries: BTreeMap<u64, Option<u64>>,
    last_use: HashMap<u64, u64>,
    clock: u64,
    pinned: u64,
}

impl PlanCache {
    /// Notes a call that tiling accepted.
    pub fn keep(&mut self, key: u64) {
        match self.last_use.insert(key, self.clock) {
            Some(earlier) => _ = self.entries.remove(&earlier),
            None => self.make_room(),
        }
        self.push(Some(key));
    }

    /// Notes one that it refused.
    pub fn pin(&mut self) {
        self.make_room();
        self.push(None);
        self.pinned += 1;
    }

    fn make_room(&mut self) {
        while self.entries.len() >= LIMIT
            && let Some((_, &Some(key))) = self.entries.first_key_value()
        {
            self.entries.pop_first();
            self.last_use.remove(&key);
        }
    }

    fn push(&mut self, key: Option<u64>) {
        self.entries.insert(self.clock, key);
        self.clock += 1;
    }

    pub fn len(&self) -> u64 {
        self.entries.len() as u64
    }

    pub fn pinned(&self) -> u64 {
        self.pinned
    }
}

/// All of a call but its addresses.
pub(super) fn key(operator: Operator, args: &Args) -> u64 {
    let hasher = &mut DefaultHasher::new();
    let layout = |tensor: &Tensor, hasher: &mut DefaultHasher| {
        (tensor.dtype, tensor.format, &tensor.dims, &tensor.strides, tensor.offset).hash(hasher);
    };
    operator.name().hash(hasher);
    for arg in args {
        std::mem::discriminant(arg).hash(hasher);
        match arg {
            Arg::Null => {}
            Arg::Tensor(tensor) => layout(tensor, hasher),
            Arg::TensorList(members) => members.iter().flatten().for_each(|tensor| layout(tensor, hasher)),
            Arg::IntArray(values) => values.hash(hasher),
            Arg::Str(text) => text.hash(hasher),
            Arg::Int(value) | Arg::Scalar(Scalar::Int(value)) => value.hash(hasher),
            Arg::Float(value) | Arg::Scalar(Scalar::Float(value)) => value.to_bits().hash(hasher),
            Arg::Bool(value) | Arg::Scalar(Scalar::Bool(value)) => value.hash(hasher),
        }
    }
    hasher.finish()
}
