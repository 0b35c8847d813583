//! The operators around a mixture of experts: choosing experts, sorting rows by expert, and summing them back.
//!
//! A *slot* is one choice of one token. Its token-major number is `token * k + choice`, and its slot-major number
//! `choice * tokens + token`.

mod combine;
mod dispatch;
mod gating;
mod grouped_gating;

pub(super) use combine::{finalize_routing_v2, token_unpermute};
pub(super) use dispatch::{init_routing_v2, init_routing_v3};
pub(super) use gating::{gating_top_k_softmax, gating_top_k_softmax_v2};
pub(super) use grouped_gating::gating_top_k;
