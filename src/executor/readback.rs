//! From a step's final hidden state to its answers. Each kind of read is one function, which queues its operators and
//! downloads and returns what to do with those once they have arrived.

use std::sync::Arc;

use super::chooser::{Choice, Chooser, select_rows};
use super::step::{Answer, Chosen, Read, Scored, SharedRow};
use crate::Result;
use crate::acl::{DType, Stream, Tensor, ops, pooled_bytes};
use crate::layers::whole_rows;
use crate::model::Model;

/// Scoring makes this many logits at a time, 64 MB in f32. A whole step's would take gigabytes.
const SCORED_LOGITS: usize = 1 << 24;

/// How many rows are scored at a time.
pub(super) fn scored_rows(vocab_size: usize) -> usize {
    (SCORED_LOGITS / vocab_size).max(1)
}

/// The memory that scoring so many `rows` takes: their logits in f32, before and after a softmax. Several ranks gather
/// theirs first, and copy them once or twice.
pub(super) fn scoring_bytes(model: &Model, rows: usize) -> usize {
    let (logits, backdrop) = (rows * model.config().vocab_size, model.backdrop());
    let gathered = backdrop.communicator().map_or(0, |_| 3 * pooled_bytes(logits * backdrop.dtype().size()));
    2 * pooled_bytes(logits * size_of::<f32>()) + gathered
}

/// Waits for some downloads, and fills in the step's answers that they belong to.
type Readback = Box<dyn FnOnce(&mut [Answer]) -> Result<()> + Send>;

/// One row of the final hidden state, and what it is there for.
#[derive(Clone, Copy)]
struct Row<'a> {
    index: usize,
    read: &'a Read,
    answer: usize,
    /// Its position among the rows of its read.
    offset: usize,
}

/// A step that the device may still be running.
#[must_use]
pub(crate) struct InFlight {
    stream: Stream,
    answers: usize,
    tokens: Option<Tensor>,
    readbacks: Vec<Readback>,
}

impl InFlight {
    /// Queues the output head and the choice of tokens, which every rank takes part in, and the other reads if this rank
    /// `downloads`. `earlier` holds the tokens that are [`Unseen::OnDevice`](super::Unseen::OnDevice), in i32.
    pub(super) fn queue(
        model: &Model,
        chooser: &Chooser,
        hidden: &Tensor,
        reads: &[Read],
        earlier: Option<&Tensor>,
        downloads: bool,
    ) -> Result<Self> {
        let (mut chosen, mut choices, mut entire, mut scored) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        let rows =
            reads.iter().enumerate().flat_map(|(answer, read)| (0..read.rows()).map(move |at| (answer, read, at)));
        for (index, (answer, read, offset)) in rows.enumerate() {
            let row = Row { index, read, answer, offset };
            match read {
                Read::Token(choice) => {
                    chosen.push(row);
                    choices.push(choice);
                }
                Read::Row => entire.push(row),
                _ => scored.push(row),
            }
        }
        let of = |rows: &[Row]| select_rows(hidden, &Vec::from_iter(rows.iter().map(|row| row.index)));
        let mut step =
            Self { stream: model.stream().clone(), answers: reads.len(), tokens: None, readbacks: Vec::new() };
        if !chosen.is_empty() {
            let logits = model.own_logits(&of(&chosen)?)?;
            let tokens = chooser.choose(&logits, &choices, earlier)?;
            if downloads {
                let store = |answer: &mut Answer, token: Option<u32>| {
                    *answer = Answer::Token(token.map(|token| Chosen { token, logprobs: None }));
                };
                step.readbacks.push(then(&chosen, tokens.download()?, store));
            }
            step.add_logprobs(model, &logits, &tokens.ids, &chosen, downloads)?;
            step.tokens = Some(tokens.ids);
        }
        let kinds = [(entire, whole as fn(&Tensor, &[Row]) -> Result<Readback>), (scored, scores)];
        for (rows, readback) in kinds {
            for rows in rows.chunks(scored_rows(model.config().vocab_size)) {
                let logits = model.logits(&of(rows)?)?;
                step.readbacks.extend(downloads.then(|| readback(&logits, rows)).transpose()?);
            }
        }
        Ok(step)
    }

    /// Adds to the answers of those `rows` that want log-probabilities. `logits` are this rank's, one row for each.
    fn add_logprobs(
        &mut self,
        model: &Model,
        logits: &Tensor,
        ids: &Tensor,
        rows: &[Row],
        downloads: bool,
    ) -> Result<()> {
        let wants = |&index: &usize| matches!(rows[index].read, Read::Token(Choice { logprobs: Some(_), .. }));
        let (wanting, width) = (Vec::from_iter((0..rows.len()).filter(wants)), model.config().vocab_size);
        for indices in wanting.chunks(scored_rows(width)) {
            let logits = whole_rows(select_rows(logits, indices)?, width, model.backdrop().communicator())?;
            if downloads {
                let rows: Vec<_> = indices.iter().map(|&index| rows[index]).collect();
                let places = ops::add(&select_rows(ids, indices)?, &places_in(&logits, rows.iter().map(|_| 0))?)?;
                let store = |answer: &mut Answer, scored: Scored| match answer {
                    Answer::Token(Some(chosen)) if !scored.logprob.is_nan() => chosen.logprobs = Some(scored),
                    _ => *answer = Answer::Token(None),
                };
                self.readbacks.push(then(&rows, logprobs(&logits, &places, &rows)?, store));
            }
        }
        Ok(())
    }

    /// The token of each [`Read::Token`] in order, in i32 on the device, unless there is no such read. They are the same on
    /// every rank, and always within the vocabulary.
    pub fn tokens(&self) -> Option<&Tensor> {
        self.tokens.as_ref()
    }

    /// One answer for each read, in order. A follower's are all [`Answer::Nothing`].
    pub fn wait(self) -> Result<Vec<Answer>> {
        if self.readbacks.is_empty() {
            self.stream.synchronize()?;
        }
        self.answers()
    }

    /// Like [`wait`](Self::wait), but it waits only for downloads that have not arrived.
    pub(super) fn answers(self) -> Result<Vec<Answer>> {
        let mut answers = vec![Answer::Nothing; self.answers];
        for readback in self.readbacks {
            readback(&mut answers)?;
        }
        Ok(answers)
    }
}

/// Once `wait` has given a value for each of `rows`, hands each to `store` with its row's answer.
fn then<T, Values: IntoIterator<Item = T>>(
    rows: &[Row],
    wait: impl FnOnce() -> Result<Values> + Send + 'static,
    store: impl Fn(&mut Answer, T) + Send + 'static,
) -> Readback {
    let indices: Vec<usize> = rows.iter().map(|row| row.answer).collect();
    Box::new(move |answers| {
        for (index, value) in indices.into_iter().zip(wait()?) {
            store(&mut answers[index], value);
        }
        Ok(())
    })
}

/// Tokens and their values, largest first.
type Ranking = Vec<(u32, f32)>;

/// Queues the download of each row's `k` largest values, and returns the wait for them.
fn largest(matrix: &Tensor, k: usize) -> Result<impl FnOnce() -> Result<Vec<Ranking>> + use<>> {
    let (values, ids) = ops::top_k(matrix, k)?;
    let (values, ids) = (values.download()?, ids.download()?);
    Ok(move || {
        let all: Ranking = ids.wait::<i64>()?.into_iter().map(|id| id as u32).zip(values.wait_f32()?).collect();
        Ok(all.chunks(k).map(Vec::from).collect())
    })
}

fn whole(logits: &Tensor, rows: &[Row]) -> Result<Readback> {
    let (width, logits) = (logits.shape()[1], logits.download()?);
    let wait = move || {
        let rows = Arc::new(logits.wait_f32()?);
        Ok((0..).step_by(width).map(move |at| SharedRow { rows: rows.clone(), range: at..at + width }))
    };
    Ok(then(rows, wait, |answer, row| *answer = Answer::Row(row)))
}

/// Where one token of each row lies in the flattened `logits`.
fn places_in(logits: &Tensor, tokens: impl Iterator<Item = u32>) -> Result<Tensor> {
    let places: Vec<_> = tokens.enumerate().map(|(row, id)| (row * logits.shape()[1] + id as usize) as i32).collect();
    Ok(Tensor::from_slice(logits.stream(), &places, &[places.len()])?)
}

/// Queues the log-probabilities at `places`, and returns the wait for them. Every row gets as many alternatives as the one
/// that asks for most.
fn logprobs(logits: &Tensor, places: &Tensor, rows: &[Row]) -> Result<impl FnOnce() -> Result<Vec<Scored>> + use<>> {
    let all = ops::log_softmax(&ops::cast(logits, DType::F32)?)?;
    let chosen = ops::index_select(&all.reshape(&[all.len()])?, 0, places)?.download()?;
    let asked = |row: &Row| match *row.read {
        Read::Token(Choice { logprobs: Some(k), .. }) | Read::Score { k, .. } => k,
        _ => 0,
    };
    let k = rows.iter().map(asked).fold(0, usize::max).min(all.shape()[1]);
    let tops = (k > 0).then(|| largest(&all, k)).transpose()?;
    Ok(move || {
        let mut tops = tops.map(|wait| wait()).transpose()?.unwrap_or_default().into_iter();
        let scored = move |logprob| Scored { logprob, top: tops.next().unwrap_or_default() };
        Ok(chosen.wait::<f32>()?.into_iter().map(scored).collect())
    })
}

/// A long read is spread over several calls, each of which adds to its answer.
fn scores(logits: &Tensor, rows: &[Row]) -> Result<Readback> {
    let target = |row: &Row| if let Read::Score { targets, .. } = row.read { targets[row.offset] } else { 0 };
    let store = |answer: &mut Answer, scored| match answer {
        Answer::Scores(scores) => scores.push(scored),
        _ => *answer = Answer::Scores(vec![scored]),
    };
    Ok(then(rows, logprobs(logits, &places_in(logits, rows.iter().map(target))?, rows)?, store))
}
