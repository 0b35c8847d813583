//! The device memory that a rank's share of a model will take, known before anything is loaded.

use super::Footprint;
use super::loader::Loader;
use crate::Result;
use crate::acl::{Device, Stream};

impl Loader<'_> {
    /// The device memory that `load` would take for weights, found by running it on a device that holds nothing. The
    /// first rank also warns of any that the card cannot hold as compactly as the checkpoint does.
    pub(crate) fn footprint<T>(&self, load: impl FnOnce(&Loader) -> Result<T>) -> Result<Footprint> {
        let stream = Stream::new(&Device::without_memory()?)?;
        let rehearsal = self.rehearsing_on(&stream);
        load(&rehearsal)?;
        let total = rehearsal.loaded.take();
        // `plan` loads several cut-down models, whose figures would mislead.
        let speaks = !self.is_weightless() && self.communicator().is_none_or(|all| all.rank() == 0);
        if speaks && !total.widened.is_empty() {
            let costs = total.widened.iter().map(|(reason, bytes)| {
                let [stored, held] = bytes.map(|bytes| bytes as f64 / 1e9);
                format!("{} and take {held:.3} GB in place of {stored:.3} GB", reason.describe(self.dtype()))
            });
            let share = if self.communicator().is_some() { " on each rank" } else { "" };
            let costs = costs.collect::<Vec<_>>().join("; ");
            tracing::warn!("the card has no operator for some weights as they are stored, so{share} {costs}");
        }
        Ok(total)
    }
}
