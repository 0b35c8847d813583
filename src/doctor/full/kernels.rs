//! Every candidate sequence, fast or plain and chosen or not, against the one answer that they must all give.

use crate::doctor::{Check, Outcome, Subject};
use crate::layers::{Probe, Rejection};

pub(super) fn checks(subject: &Subject) {
    for job in Probe::jobs(subject.config()) {
        for &kernel in &job.candidates {
            subject.log.check(&format!("{}: {kernel}", job.name), |name| {
                match subject.probe().and_then(|probe| Ok(probe.attempt(kernel)?)) {
                    Ok(Err(why @ Rejection::Wrong(_))) => Check::failed(name, why),
                    // If all are refused, the choice of operators has failed.
                    Ok(Err(why)) => Check { outcome: Outcome::NotOffered, ..Check::failed(name, why) },
                    Ok(Ok(error)) => Check::of(name, crate::Result::Ok(Some(error))),
                    Err(error) => Check::failed(name, error),
                }
            });
        }
    }
}
