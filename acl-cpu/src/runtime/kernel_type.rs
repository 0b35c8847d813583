//! Which kind of kernel a card picks for a call, where that depends on what a task update can change.

use acl_sys::Operator;

use crate::ops::{Arg, Args};

/// Of the largest chips. With at most half as many pairs of sequence and KV head, paged decoding outside TND runs one
/// cube core beside each vector core.
const VECTOR_CORES: i64 = 48;
/// Past this many tokens it may instead split each sequence over cores, two vector cores to a cube core.
const SPLITS_PAST: i64 = 1024;

/// A task update must keep it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum KernelType {
    Usual,
    /// The sources show another kernel (`IFATiling::EnableC1V1`), and not whether the runtime takes it for the same type.
    OneToOne,
}

impl KernelType {
    pub fn of(operator: Operator, args: &Args) -> Self {
        if !matches!(operator, Operator::FusedInferAttentionScore | Operator::FusedInferAttentionScoreV4) {
            return Self::Usual;
        }
        let arg = |name: &str| {
            let is_named = |param: &acl_sys::Param| param.name.trim_end_matches("Optional") == name;
            operator.params().iter().position(is_named).map_or(&Arg::Null, |index| &args[index])
        };
        let names = ["inputLayout", "query", "queryRope", "blockTable", "actualSeqLengthsKv", "numKeyValueHeads"];
        match names.map(arg) {
            [
                Arg::Str(layout),
                Arg::Tensor(query),
                Arg::Null,
                Arg::Tensor(_),
                Arg::IntArray(lengths),
                &Arg::Int(heads),
            ] if layout.starts_with("BS")
                && query.dims[1] == 1
                && 2 * query.dims[0] * heads <= VECTOR_CORES
                && lengths.iter().all(|&length| length <= SPLITS_PAST) =>
            {
                Self::OneToOne
            }
            _ => Self::Usual,
        }
    }
}
