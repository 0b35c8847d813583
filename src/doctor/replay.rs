//! Checks of the two things that the engine does around operators: replaying them, and asking before it calls.

use std::fmt::Display;

use super::Subject;
use super::report::{Check, Outcome};
use crate::acl::{Device, Error, Graph, Result, Stream, Tensor, ops};
use crate::executor::replay_trial::{DECODE, MIXED, replay_against_eager};
use crate::layers::{AttentionKernel, Kernel};

pub(super) fn checks(subject: &Subject) {
    for (name, steps) in [("graph replay against eager", DECODE), ("graph replay of mixed steps", MIXED)] {
        subject.log.check(name, |name| {
            let not_offered = |why: &dyn Display| Check { outcome: Outcome::NotOffered, ..Check::failed(name, why) };
            if !Graph::is_offered(subject.device) {
                return not_offered(&"this release cannot capture attention, so every step runs eagerly");
            }
            match replay_against_eager(subject.device, steps) {
                // A symbol does not tell that the release takes the call, and the engine has then chosen another.
                Ok(Err(refusal)) if !subject.has_chosen(Kernel::Attention(AttentionKernel::Tnd)) => {
                    not_offered(&refusal)
                }
                Ok(Err(refusal)) if steps == MIXED => not_offered(&format!("such steps run eagerly: {refusal}")),
                result => Check::of(name, result.flatten().map(Some)),
            }
        });
    }
    subject.log.check("a call that was first only probed", |name| Check::of(name, probe_then_run(subject.device)));
}

/// CANN caches plans by shape, and one that was never launched must not be served from that cache empty.
fn probe_then_run(device: &Device) -> Result<Option<f64>> {
    let negate = |stream: Stream| ops::neg(&Tensor::from_slice(&stream, &[1.5f32; 77], &[7, 11])?);
    negate(Stream::for_probing(device)?)?;
    if negate(Stream::new(device)?)?.to_f32()? == [-1.5; 77] {
        return Ok(None);
    }
    Err(Error::Mismatch("aclnnNeg gave a wrong result after a discarded plan of the same shape".into()))
}
