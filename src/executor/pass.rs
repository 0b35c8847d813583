//! One forward pass of the model or of its draft head, some of whose tokens may be only on the device.

use super::chooser::select_rows;
use crate::Result;
use crate::acl::{Tensor, ops};
use crate::layers::{Backdrop, Observer, StepIndices};
use crate::model::{Batch, KvCache, Model};

/// What a pass runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Part {
    Target,
    /// The target, which also gives the features that its draft head takes.
    Tapped,
    Head,
}

#[derive(Clone, Debug)]
pub(super) struct Output {
    /// Of the wanted rows.
    pub hidden: Tensor,
    /// Of every row, from [`Part::Tapped`].
    pub features: Option<Tensor>,
}

/// Tokens on the device that take the place of some of a batch's.
#[derive(Clone, Copy)]
pub(super) struct Feed<'a> {
    /// Ids, in i32.
    pub tokens: &'a Tensor,
    /// Each a row of the batch, and the element of `tokens` that it gets.
    pub rows: &'a [[u32; 2]],
    /// [`Backdrop::embedding_rows`]
    pub embedding_rows: Option<&'a Tensor>,
}

pub(super) struct Pass<'a> {
    pub part: Part,
    pub batch: &'a Batch,
    pub feed: Option<Feed<'a>>,
    /// The input of [`Part::Head`], with a row for each token.
    pub features: Option<&'a Tensor>,
    pub is_eager: bool,
}

impl Part {
    pub fn backdrop(self, model: &Model) -> &Backdrop {
        if self == Self::Head { model.draft_backdrop() } else { model.backdrop() }
    }

    /// A head has no recurrent state, even if its model does.
    pub fn pack(self, model: &Model, batch: &Batch, table_width: usize) -> Result<StepIndices> {
        let pack = if self == Self::Head { Backdrop::pack_for_attention } else { Backdrop::pack };
        pack(self.backdrop(model), batch, table_width)
    }

    /// Queues the layers' calls and no copy, so that it can be captured.
    pub fn run(
        self,
        model: &Model,
        indices: &Tensor,
        packed: StepIndices,
        features: Option<&Tensor>,
        cache: &mut KvCache,
        taps: Option<&mut dyn Observer>,
    ) -> Result<Output> {
        let mut step = self.backdrop(model).step_on(indices, packed)?;
        if let Some(taps) = taps {
            step = step.observed_by(taps);
        }
        let (hidden, features) = match features {
            Some(features) => (model.draft(&step, features, cache)?, None),
            None if self == Self::Tapped => model.run_tapped(&step, cache).map(|(hidden, all)| (hidden, Some(all)))?,
            None => (model.run(&step, cache)?, None),
        };
        Ok(Output { hidden, features })
    }
}

impl<'a> Pass<'a> {
    pub fn new(part: Part, batch: &'a Batch) -> Self {
        Self { part, batch, feed: None, features: None, is_eager: false }
    }

    pub fn run_eagerly(&self, model: &Model, cache: &mut KvCache, taps: Option<&mut dyn Observer>) -> Result<Output> {
        let packed = self.part.pack(model, self.batch, 0)?;
        let indices = Tensor::from_slice(model.stream(), packed.indices(), &[packed.indices().len()])?;
        self.feed_into(&indices)?;
        self.part.run(model, &indices, packed, self.features, cache, taps)
    }

    /// Writes the feed over the embedding rows with which a step's uploaded `indices` begin.
    pub fn feed_into(&self, indices: &Tensor) -> Result<()> {
        let Some(Feed { tokens, rows, embedding_rows }) = self.feed.filter(|feed| !feed.rows.is_empty()) else {
            return Ok(());
        };
        let fed = embedding_rows.map_or_else(|| Ok(tokens.clone()), |table| ops::index_select(table, 0, tokens))?;
        // In steady decoding every sequence keeps its row.
        if (0..).zip(rows).all(|(row, &pair)| pair == [row; 2]) {
            return Ok(ops::copy_into(&indices.narrow(0, 0, rows.len())?, &fed.narrow(0, 0, rows.len())?)?);
        }
        // A gather, since the scatter takes no i32.
        let own = indices.narrow(0, 0, self.batch.len())?;
        let mut sources: Vec<_> = (0..own.len() as i32).collect();
        rows.iter().for_each(|&[row, token]| sources[row as usize] = own.len() as i32 + token as i32);
        let sources = Tensor::from_slice(own.stream(), &sources, &[own.len()])?;
        Ok(ops::copy_into(&own, &ops::index_select(&ops::concat(&[&own, &fed], 0)?, 0, &sources)?)?)
    }
}

impl Output {
    /// Cuts the results for every row of a padded `batch` down to those that it asked for.
    pub fn wanted_by(self, batch: &Batch) -> Result<Self> {
        let features = self.features.map(|features| features.narrow(0, 0, batch.len())).transpose()?;
        if batch.wants_every_row() {
            return Ok(Self { hidden: self.hidden.narrow(0, 0, batch.len())?, features });
        }
        let (mut rows, mut end) = (Vec::new(), 0);
        for sequence in batch.sequences() {
            end += sequence.tokens.len();
            rows.extend(end - sequence.wanted_rows..end);
        }
        Ok(Self { hidden: select_rows(&self.hidden, &rows)?, features })
    }
}
