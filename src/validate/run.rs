//! Everything that runs on the devices: the walk through the layers, and then the executor's steps.

use std::sync::Arc;

use super::drive::{self, Route, StepNotes, Steps};
use super::judge::{Recorder, Records};
use super::reference::{DumpWriter, Reference, Saving};
use crate::Result;
use crate::acl::{DType, Device, Stream};
use crate::checkpoint::Checkpoint;
use crate::executor::Order;
use crate::group::{Group, run_ranks};
use crate::weights::{Loader, Sharding};

pub(super) struct Run<'a> {
    pub(super) checkpoint: &'a Checkpoint,
    pub(super) reference: &'a dyn Reference,
    pub(super) route: &'a Route<'a>,
    pub(super) expert_parallel: bool,
}

/// What one rank, or all together, came to.
pub(super) struct Outcome {
    pub(super) dtype: DType,
    pub(super) records: Records,
    pub(super) notes: StepNotes,
}

impl Run<'_> {
    /// `dump` and `progress` follow rank 0.
    pub(super) fn on(
        &self,
        devices: &[Device],
        dump: Option<&mut DumpWriter>,
        progress: &mut dyn FnMut(usize, usize),
    ) -> Result<Outcome> {
        let ranks = run_ranks(
            devices,
            |stream, group| self.on_rank(stream, group, dump, progress),
            |stream, group| self.on_rank(stream, group, None, &mut |_, _| {}),
        )?;
        let (dtype, mut notes, mut records) = (ranks[0].dtype, StepNotes::default(), Vec::new());
        for rank in ranks {
            notes.is_layer_by_layer |= rank.notes.is_layer_by_layer;
            notes.wrong_results.extend(rank.notes.wrong_results);
            records.push(rank.records);
        }
        Ok(Outcome { dtype, records: Records::merge(&records), notes })
    }

    fn on_rank(
        &self,
        stream: &Stream,
        group: &Arc<Group<Order>>,
        dump: Option<&mut DumpWriter>,
        progress: &mut dyn FnMut(usize, usize),
    ) -> Result<Outcome> {
        let sharding = group.connect(stream)?.map(|ranks| Sharding::new(ranks).expert_parallel(self.expert_parallel));
        let mut loader = Loader::new(stream, self.checkpoint)?.sharded(sharding)?;
        loader.keeps_wrong_kernels = true;
        let (loader, route) = (&loader, self.route);
        let mut recorder = Recorder::new(self.reference);
        let plain = match dump {
            Some(dump) => drive::listen(loader, route, &mut Saving { dump, listener: &mut recorder }, progress)?,
            None => drive::listen(loader, route, &mut recorder, progress)?,
        };
        // Its taps are not saved, since they follow from the reference's hidden states and not from the saved ones.
        if self.checkpoint.config().draft.is_some() {
            drive::run_draft_head(loader, route, &mut recorder)?;
        }
        let mut records = recorder.finish();
        let notes = Steps { loader, route, group, plain: &plain }.run(&mut |row| records.steps.record(&plain, row))?;
        Ok(Outcome { dtype: loader.dtype(), records, notes })
    }
}
