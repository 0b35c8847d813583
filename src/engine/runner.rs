//! Runs one step on the device. It knows tokens and blocks, but nothing of requests or scheduling.
//!
//! [`Runner::launch`] only queues work, and [`Launched::wait`] is the step's one wait.

use super::ranks::{Planned, Rank};
use super::sampler::{Logits, Need};
use crate::acl::{DType, Download, Stream, Tensor, ops};
use crate::model::{Batch, Model, Replayer};
use crate::{Error, Result};

/// Scoring makes this many logits at a time, 64 MB in f32. A whole step's would take gigabytes.
const SCORED_LOGITS: usize = 1 << 24;

/// How many rows are scored at a time.
pub(super) fn scored_rows(vocab_size: usize) -> usize {
    (SCORED_LOGITS / vocab_size).max(1)
}

/// One sequence's share of a step.
pub(super) struct Work<'a> {
    pub tokens: &'a [u32],
    /// Guesses that follow them. Each gets an answer of its own, so `want` must be [`Want::Next`].
    pub draft: &'a [u32],
    /// How many tokens precede them in the cache.
    pub past: usize,
    pub blocks: &'a [u32],
    pub want: Want<'a>,
}

/// What the host needs back from a piece of [`Work`].
pub(super) enum Want<'a> {
    /// It only fills the cache.
    Nothing,
    /// The logits after its last token.
    Next(Need),
    /// The log-probability of one given token after each of its tokens.
    Logprobs(&'a [u32]),
}

/// The answer to a [`Want`].
pub(super) enum Answer<'a> {
    Nothing,
    Next(Logits<'a>),
    Logprobs(&'a [f32]),
}

/// Where an answer will be among the step's downloads.
enum Place {
    Nothing,
    Next(Need, usize),
    Logprobs(std::ops::Range<usize>),
}

/// Which rows of a step's output go to which download.
#[derive(Default)]
struct Layout {
    places: Vec<Place>,
    /// Rows of the hidden states.
    sampled: Vec<i32>,
    scored: Vec<i32>,
    /// The token to look up in each scored row.
    targets: Vec<u32>,
    /// Rows of the sampled rows' logits, by what is needed of them.
    best: Vec<i32>,
    top: Vec<i32>,
    whole: Vec<i32>,
    /// The largest k among `top`.
    top_k: usize,
    /// Those of `top` whose likeliest token's log-probability is needed too.
    normalised: Vec<i32>,
}

impl Layout {
    /// Makes room for an answer, and returns how many rows of hidden states it takes.
    fn push(&mut self, want: &Want) -> usize {
        let next_row = (self.sampled.len() + self.scored.len()) as i32;
        let (place, rows) = match *want {
            Want::Nothing => (Place::Nothing, 0),
            Want::Next(need) => {
                let group = match need {
                    Need::Best => &mut self.best,
                    Need::Top(k) | Need::NormalisedTop(k) => {
                        if need == Need::NormalisedTop(k) {
                            self.normalised.push(self.sampled.len() as i32);
                        }
                        self.top_k = self.top_k.max(k);
                        &mut self.top
                    }
                    Need::Row => &mut self.whole,
                };
                group.push(self.sampled.len() as i32);
                self.sampled.push(next_row);
                (Place::Next(need, group.len() - 1), 1)
            }
            Want::Logprobs(targets) => {
                let start = self.targets.len();
                self.scored.extend((next_row..).take(targets.len()));
                self.targets.extend_from_slice(targets);
                (Place::Logprobs(start..self.targets.len()), targets.len())
            }
        };
        self.places.push(place);
        rows
    }
}

/// A model and its cache on one device.
pub(super) struct Runner {
    model: Model,
    replayer: Replayer,
    batch: Batch,
    /// Last, so that the job ends after this rank's work has.
    rank: Rank,
}

impl Runner {
    pub fn new(model: Model, replayer: Replayer, rank: Rank) -> Self {
        Self { model, replayer, batch: Batch::new(), rank }
    }

    /// A runner with a cache of `blocks` blocks, which tells no other rank of its steps.
    pub fn alone(model: Model, blocks: usize, use_graphs: bool) -> Result<Self> {
        let replayer = Replayer::new(&model, blocks, use_graphs)?;
        model.stream().synchronize()?;
        Ok(Self::new(model, replayer, Rank::lead_threads(Vec::new(), None)?))
    }

    pub fn rank(&self) -> &Rank {
        &self.rank
    }

    /// Whether decode steps are replayed as graphs.
    pub fn replays(&self) -> bool {
        self.replayer.is_on()
    }

    /// Queues the forward pass, which rank 0 first sends to the others.
    fn forward<'a>(&mut self, step: impl Iterator<Item = Work<'a>>) -> Result<(Layout, Tensor)> {
        let mut layout = Layout::default();
        self.batch.clear();
        let (mut tokens, mut plan) = (Vec::new(), self.rank.has_followers().then(Vec::new));
        for work in step {
            tokens.clear();
            tokens.extend(work.tokens.iter().chain(work.draft));
            let rows = (0..=work.draft.len()).map(|_| layout.push(&work.want)).sum();
            self.batch.push(&tokens, work.past, work.blocks, rows);
            plan.iter_mut().for_each(|plan| plan.push(Planned::new(&work)));
        }
        plan.into_iter().for_each(|plan| self.rank.send_plan(plan));
        // A replay is padded, so its collectives would not match those of a rank that failed to capture.
        if self.replayer.take_capture_attempt() && !self.rank.all(self.replayer.is_on())? {
            self.replayer.turn_off();
        }
        Ok((layout, self.replayer.forward(&self.model, &self.batch)?))
    }

    /// Runs a follower's part of a step: those calls of [`launch`](Self::launch) that hold collectives.
    pub fn follow<'a>(&mut self, step: impl Iterator<Item = Work<'a>>) -> Result<()> {
        let (layout, hidden) = self.forward(step)?;
        let scored = layout.scored.chunks(scored_rows(self.model.config().vocab_size));
        for rows in [&layout.sampled[..]].into_iter().chain(scored) {
            if let Some(hidden) = self.select(&hidden, rows)? {
                self.model.logits(&hidden)?;
            }
        }
        Ok(self.model.stream().synchronize()?)
    }

    /// Queues a step and its downloads.
    pub fn launch<'a>(&mut self, step: impl Iterator<Item = Work<'a>>) -> Result<Launched> {
        let (layout, hidden) = self.forward(step)?;
        let mut downloads = Downloads::default();
        if let Some(hidden) = self.select(&hidden, &layout.sampled)? {
            let logits = self.model.logits(&hidden)?;
            if let Some(rows) = self.select(&logits, &layout.best)? {
                downloads.best = Some(ops::arg_max(&rows)?.download()?);
                // An argmax hides NaNs, and a sum keeps them.
                downloads.best_row_sums = Some(ops::reduce_sum(&rows)?.download()?);
            }
            if let Some(rows) = self.select(&logits, &layout.top)? {
                let (values, ids) = ops::top_k(&rows, layout.top_k)?;
                downloads.top_values = Some(values.download()?);
                downloads.top_ids = Some(ids.download()?);
            }
            if let Some(rows) = self.select(&logits, &layout.normalised)? {
                let logprobs = ops::log_softmax(&ops::cast(&rows, DType::F32)?)?;
                downloads.best_logprobs = Some(ops::top_k(&logprobs, 1)?.0.download()?);
            }
            if let Some(rows) = self.select(&logits, &layout.whole)? {
                downloads.whole = Some(rows.download()?);
            }
        }
        let vocab_size = self.model.config().vocab_size;
        let at_once = scored_rows(vocab_size);
        for (rows, targets) in layout.scored.chunks(at_once).zip(layout.targets.chunks(at_once)) {
            if let Some(hidden) = self.select(&hidden, rows)? {
                downloads.logprobs.push(self.logprobs(&hidden, targets)?.download()?);
            }
        }
        Ok(Launched { stream: self.model.stream().clone(), layout, vocab_size, downloads })
    }

    /// Hands back the `error` of a launch if further steps can run, and fails if not. Other ranks would be left in the
    /// middle of the step's collectives.
    pub fn recover(&self, error: Error) -> Result<Error> {
        if self.rank.count() > 1 || !matches!(&error, Error::Device(error) if error.is_refusal()) {
            return Err(error);
        }
        self.model.stream().synchronize()?;
        Ok(error)
    }

    /// The given rows, which ascend, or `None` for no rows. Adjacent ones, the usual case, cost no operator call.
    fn select(&self, matrix: &Tensor, rows: &[i32]) -> Result<Option<Tensor>> {
        let (Some(&first), Some(&last)) = (rows.first(), rows.last()) else { return Ok(None) };
        Ok(Some(if (last - first) as usize + 1 == rows.len() {
            matrix.narrow(0, first as usize, rows.len())?
        } else {
            ops::index_select(matrix, 0, &Tensor::from_slice(self.model.stream(), rows, &[rows.len()])?)?
        }))
    }

    /// The log-probability of `targets[i]` after row `i` of `hidden`.
    fn logprobs(&self, hidden: &Tensor, targets: &[u32]) -> Result<Tensor> {
        let vocab_size = self.model.config().vocab_size;
        let logprobs = ops::log_softmax(&ops::cast(&self.model.logits(hidden)?, DType::F32)?)?;
        let places: Vec<i32> = (0..).step_by(vocab_size).zip(targets).map(|(row, &id)| row + id as i32).collect();
        let places = Tensor::from_slice(self.model.stream(), &places, &[places.len()])?;
        Ok(ops::index_select(&logprobs.reshape(&[targets.len() * vocab_size])?, 0, &places)?)
    }
}

#[derive(Default)]
struct Downloads {
    best: Option<Download>,
    best_row_sums: Option<Download>,
    top_values: Option<Download>,
    top_ids: Option<Download>,
    best_logprobs: Option<Download>,
    whole: Option<Download>,
    logprobs: Vec<Download>,
}

/// A step that the device may still be running.
pub(super) struct Launched {
    stream: Stream,
    layout: Layout,
    vocab_size: usize,
    downloads: Downloads,
}

impl Launched {
    pub fn wait(self) -> Result<Answers> {
        let Self { stream, layout, vocab_size, downloads } = self;
        if layout.sampled.is_empty() && layout.scored.is_empty() {
            // Otherwise a long prompt's chunks would all be queued at once, ahead of new requests and cancellations.
            stream.synchronize()?;
        }
        let mut logprobs = Vec::with_capacity(layout.scored.len());
        for download in downloads.logprobs {
            logprobs.extend(download.wait::<f32>()?);
        }
        Ok(Answers {
            best: downloads.best.map_or(Ok(Vec::new()), Download::wait)?,
            best_row_sums: downloads.best_row_sums.map_or(Ok(Vec::new()), Download::wait_f32)?,
            top_values: downloads.top_values.map_or(Ok(Vec::new()), Download::wait_f32)?,
            top_ids: downloads.top_ids.map_or(Ok(Vec::new()), Download::wait)?,
            best_logprobs: downloads.best_logprobs.map_or(Ok(Vec::new()), Download::wait)?,
            whole: downloads.whole.map_or(Ok(Vec::new()), Download::wait_f32)?,
            logprobs,
            layout,
            vocab_size,
        })
    }
}

/// What a step sent back.
pub(super) struct Answers {
    layout: Layout,
    vocab_size: usize,
    best: Vec<i32>,
    best_row_sums: Vec<f32>,
    top_values: Vec<f32>,
    top_ids: Vec<i64>,
    best_logprobs: Vec<f32>,
    whole: Vec<f32>,
    logprobs: Vec<f32>,
}

impl Answers {
    fn best_logprob(&self, top_row: usize) -> Option<f32> {
        let index = self.layout.normalised.binary_search(&self.layout.top[top_row]).ok()?;
        Some(self.best_logprobs[index])
    }

    /// One answer for each piece of work and one for each token of its draft, in order.
    pub fn iter(&self) -> impl Iterator<Item = Answer<'_>> {
        let top_k = self.layout.top_k;
        self.layout.places.iter().map(move |place| match *place {
            Place::Nothing => Answer::Nothing,
            Place::Next(Need::Best, row) if self.best_row_sums[row].is_nan() => Answer::Next(Logits::NotANumber),
            Place::Next(Need::Best, row) => Answer::Next(Logits::Best(self.best[row] as u32)),
            Place::Next(Need::Top(_) | Need::NormalisedTop(_), row) => Answer::Next(Logits::Top {
                values: &self.top_values[row * top_k..][..top_k],
                ids: &self.top_ids[row * top_k..][..top_k],
                best_logprob: self.best_logprob(row),
            }),
            Place::Next(Need::Row, row) => {
                Answer::Next(Logits::Row(&self.whole[row * self.vocab_size..][..self.vocab_size]))
            }
            Place::Logprobs(ref range) => Answer::Logprobs(&self.logprobs[range.clone()]),
        })
    }
}
