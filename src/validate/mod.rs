//! Checks that a device computes what transformers computes, and finds the first module where it does not.
//!
//! `scripts/dump_golden.py` records every intermediate of a model, or *tap*, with the error that 16-bit arithmetic
//! alone causes there, its *noise floor*. A [`Validation`] runs the same tokens on a device twice. In the *isolated*
//! run each module is fed the golden input, so an error is that module's own. In the *accumulated* run errors build up
//! as they do in use. One layer is on the device at a time. Then each expert is probed, and the engine's own executor
//! runs the tokens under each further [`Condition`].
//!
//! [`Golden`] tests a single layer, which may be your own, and [`Diff`] compares two saved runs.
//!
//! ```
//! use ascend_llm::{DeviceSpec, acl::Device, validate::Validation};
//!
//! let device = Device::open(DeviceSpec::Cpu)?;
//! let validation = Validation::new("test-data/tiny-qwen3-moe", "test-data/golden/tiny-qwen3-moe.safetensors");
//! let report = validation.run(&device)?;
//! assert!(report.passed(), "{report}");
//! # Ok::<(), ascend_llm::Error>(())
//! ```

// A driver in `drive` runs the model and hands each `tap` to a listener. The one in `judge` measures it against a
// `reference`, and the verdicts make a `report`. The `twin` completes `foreign` tensors into a reference.
mod against_cpu;
#[cfg(test)]
mod card_tests;
mod diff;
mod drive;
mod files;
mod foreign;
mod golden;
mod judge;
mod prompt;
mod reference;
mod report;
mod run;
mod tap;
mod tensors;
#[cfg(test)]
mod tests;
mod twin;
mod validation;

pub use against_cpu::AgainstCpu;
pub use diff::Diff;
pub use golden::Golden;
pub use reference::raw;
pub use report::{Agreement, Disagreement, Location, Measurement, OperatorAgreement, Report, TapReport, Verdict};
pub use tap::Condition;
pub use validation::Validation;

pub use crate::difference::Difference;
