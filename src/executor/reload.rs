//! New weights on every rank, or on none.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::load::weights_fingerprint;
use super::{Executor, Order};
use crate::checkpoint::{self, Checkpoint};
use crate::error::ensure;
use crate::{Error, Result};

/// How a follower finds rank 0's checkpoint on its own host, and knows it for the same.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Reload {
    model: PathBuf,
    fingerprint: String,
}

impl Executor {
    /// On rank 0, replaces every rank's weights with those of `checkpoint`, which was opened as `model`. The inner error
    /// is a refusal, which has changed nothing. After the outer one, no step may run.
    pub fn reload(&mut self, model: &Path, checkpoint: &Checkpoint) -> Result<Result<()>> {
        let fingerprint = match self.model.check_reload(checkpoint).and_then(|()| weights_fingerprint(checkpoint)) {
            Ok(fingerprint) => fingerprint,
            Err(refusal) => return Ok(Err(refusal)),
        };
        self.group.broadcast(|| Order::Reload(Reload { model: model.into(), fingerprint }));
        Ok(self.reload_if_all_can(Some(checkpoint))?.map_err(|rank| {
            Error::InvalidInput(format!(
                "rank {rank} cannot reload {}, and its log says why; give every host the same files",
                model.display()
            ))
        }))
    }

    pub(super) fn follow_reload(&mut self, Reload { model, fingerprint }: &Reload) -> Result<()> {
        let open = || {
            let checkpoint = Checkpoint::open_with(checkpoint::locate(model)?, &self.overrides)?;
            ensure!(weights_fingerprint(&checkpoint)? == *fingerprint, "its weights are not rank 0's");
            self.model.check_reload(&checkpoint).map(|()| checkpoint)
        };
        let checkpoint = open().inspect_err(|error| {
            tracing::warn!("rank {} cannot reload {}: {error}", self.group.rank(), model.display());
        });
        self.reload_if_all_can(checkpoint.ok().as_ref()).map(drop)
    }

    /// The inner error is the first rank that has no checkpoint.
    fn reload_if_all_can(&mut self, checkpoint: Option<&Checkpoint>) -> Result<std::result::Result<(), usize>> {
        let (rank, ranks) = (self.group.rank(), self.group.ranks());
        let unable = self.group.minimum(if checkpoint.is_some() { ranks } else { rank })?;
        let Some(checkpoint) = checkpoint.filter(|_| unable == ranks) else { return Ok(Err(unable)) };
        self.model.reload(checkpoint)?;
        // The caller may delete the files once it is answered.
        self.group.all(true)?;
        Ok(Ok(()))
    }
}
