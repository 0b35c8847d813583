//! Where the expected values come from.

mod assembly;
mod dump;
pub mod raw;
mod routing;
mod writer;

use std::ops::Range;

pub(super) use assembly::Assembly;
pub(super) use dump::Dump;
pub(super) use routing::{GroupedRouting, best, reweigh};
use serde::{Deserialize, Serialize};
pub(super) use writer::{DumpWriter, Saving};

use crate::Error;
use crate::acl::DType;

/// What another implementation computed for one sequence. This is all that the judge knows of it.
pub(super) trait Reference: Sync {
    fn token_ids(&self) -> &[u32];

    /// The number of tokens in each forward pass.
    fn steps(&self) -> &[usize];

    /// Every tap that it holds, in execution order.
    fn taps(&self) -> &[Floors];

    /// The dtype whose rounding the floors measure.
    fn noise_dtype(&self) -> DType;

    /// `None` if experts are chosen by softmax.
    fn grouped_routing(&self) -> Option<&GroupedRouting>;

    /// The shape of one token's row of `tap`.
    fn shape(&self, tap: &str) -> Option<&[usize]>;

    fn rows(&self, tap: &str, tokens: Range<usize>) -> Option<Vec<f32>>;

    /// The error for a reference that cannot serve. `problem` follows its name in the message.
    fn refusal(&self, problem: String) -> Error;

    /// The worst row's floor, if it has a probe of the experts of `block`. The probe's tensors are read like taps.
    fn probe_floor(&self, _block: &str) -> Option<f64> {
        None
    }

    /// The recurrent states that it holds. Their tensors are read like taps, with a row for each kept step.
    fn states(&self) -> &[Floors] {
        &[]
    }

    fn row(&self, tap: &str, token: usize) -> Option<Vec<f32>> {
        self.rows(tap, token..token + 1)
    }

    fn floors(&self, tap: &str) -> Option<&Floors> {
        self.taps().iter().find(|floors| floors.name == tap)
    }
}

/// The relative L2 errors of the reference's own 16-bit run at one tap.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Floors {
    pub(super) name: String,
    pub(super) isolated: f64,
    pub(super) isolated_worst_token: f64,
    pub(super) accumulated: f64,
    pub(super) accumulated_worst_token: f64,
}

impl Floors {
    fn are_valid(&self) -> bool {
        let floors = [self.isolated, self.isolated_worst_token, self.accumulated, self.accumulated_worst_token];
        floors.iter().all(|&floor| floor >= 0.0)
    }
}
