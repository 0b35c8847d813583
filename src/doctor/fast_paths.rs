//! Tiled weights and the fused W8A8 operators against their plain twins. Unlike the cases, this tries our own tiling too.

use super::{Check, Outcome, Subject};
use crate::difference::PROBE_LIMIT;
use crate::weights::FastPath;
use crate::{Error, acl};

pub(super) fn checks(subject: &Subject) {
    for path in FastPath::examples() {
        subject.log.check(&path.to_string(), |name| match path.distance(subject.device, subject.dtype()) {
            Ok(distance) if distance <= PROBE_LIMIT => Check::of(name, acl::Result::Ok(Some(distance))),
            Ok(distance) => Check::failed(name, format!("the engine will not use {}", path.wrong_result(distance))),
            Err(Error::Device(error @ (acl::Error::Missing { .. } | acl::Error::Operator { .. }))) => {
                Check { outcome: Outcome::NotOffered, ..Check::failed(name, error) }
            }
            Err(error) => Check::failed(name, error),
        });
    }
}
