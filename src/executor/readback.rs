//! From a step's final hidden state to its answers. Each kind of read is one function, which queues its operators and
//! downloads and returns what to do with those once they have arrived.

use std::sync::Arc;

use super::step::{Answer, Logits, Read, Scored, SharedRow};
use crate::Result;
use crate::acl::{DType, Stream, Tensor, ops};
use crate::model::Model;

/// Scoring makes this many logits at a time, 64 MB in f32. A whole step's would take gigabytes.
const SCORED_LOGITS: usize = 1 << 24;

/// How many rows are scored at a time.
pub(super) fn scored_rows(vocab_size: usize) -> usize {
    (SCORED_LOGITS / vocab_size).max(1)
}

/// Waits for some downloads, and fills in the step's answers that they belong to.
type Readback = Box<dyn FnOnce(&mut [Answer]) -> Result<()>>;

/// One row of a matrix on the device, and what it is there for.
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
    readbacks: Vec<Readback>,
}

impl InFlight {
    /// Queues the output head, whose collectives every rank takes part in, and the reads if this rank `downloads`.
    pub(super) fn queue(model: &Model, hidden: &Tensor, reads: &[Read], downloads: bool) -> Result<Self> {
        let (mut sampled, mut scored) = (Vec::new(), Vec::new());
        for (answer, read) in reads.iter().enumerate() {
            for offset in 0..read.rows() {
                let row = Row { index: sampled.len() + scored.len(), read, answer, offset };
                if matches!(read, Read::Score { .. }) { &mut scored } else { &mut sampled }.push(row);
            }
        }
        let stream = model.stream();
        let mut step = Self { stream: stream.clone(), answers: reads.len(), readbacks: Vec::new() };
        let scored = scored.chunks(scored_rows(model.config().vocab_size));
        for rows in [&sampled[..]].into_iter().chain(scored).filter(|rows| !rows.is_empty()) {
            let logits = model.logits(&select(stream, hidden, rows)?)?;
            if downloads {
                step.read(&logits, rows)?;
            }
        }
        Ok(step)
    }

    /// Queues the reads of `rows`, which are those of `logits`. Rows of one kind share their operator calls.
    fn read(&mut self, logits: &Tensor, rows: &[Row]) -> Result<()> {
        let mut queue = |readback: fn(&Stream, &Tensor, &[Row]) -> Result<Readback>, serves: fn(&Read) -> bool| {
            let rows = rows.iter().enumerate().map(|(index, &row)| Row { index, ..row });
            let rows: Vec<_> = rows.filter(|row| serves(row.read)).collect();
            if !rows.is_empty() {
                self.readbacks.push(readback(&self.stream, &select(&self.stream, logits, &rows)?, &rows)?);
            }
            Result::Ok(())
        };
        queue(best, |read| matches!(read, Read::Best))?;
        queue(top, |read| matches!(read, Read::Top { .. }))?;
        queue(best_logprob, |read| matches!(read, Read::Top { normalised: true, .. }))?;
        queue(whole, |read| matches!(read, Read::Row))?;
        queue(scores, |read| matches!(read, Read::Score { .. }))
    }

    /// One answer for each read, in order. A follower's are all [`Answer::Nothing`].
    pub fn wait(self) -> Result<Vec<Answer>> {
        if self.readbacks.is_empty() {
            // Otherwise a long prompt's chunks would all be queued at once, ahead of new requests and cancellations.
            self.stream.synchronize()?;
        }
        let mut answers = vec![Answer::Nothing; self.answers];
        for readback in self.readbacks {
            readback(&mut answers)?;
        }
        Ok(answers)
    }
}

/// The given rows, which ascend. Adjacent ones, the usual case, cost no operator call.
fn select(stream: &Stream, matrix: &Tensor, rows: &[Row]) -> Result<Tensor> {
    let (first, last) = (rows[0].index, rows[rows.len() - 1].index);
    if last - first + 1 == rows.len() {
        return Ok(matrix.narrow(0, first, rows.len())?);
    }
    let indices: Vec<i32> = rows.iter().map(|row| row.index as i32).collect();
    Ok(ops::index_select(matrix, 0, &Tensor::from_slice(stream, &indices, &[rows.len()])?)?)
}

/// Once `wait` has given a value for each of `rows`, hands each to `store` with its row's answer.
fn then<T, Values: IntoIterator<Item = T>>(
    rows: &[Row],
    wait: impl FnOnce() -> Result<Values> + 'static,
    store: impl Fn(&mut Answer, T) + 'static,
) -> Readback {
    let indices: Vec<usize> = rows.iter().map(|row| row.answer).collect();
    Box::new(move |answers| {
        for (index, value) in indices.into_iter().zip(wait()?) {
            store(&mut answers[index], value);
        }
        Ok(())
    })
}

fn store_logits(answer: &mut Answer, logits: Logits) {
    *answer = Answer::Logits(logits);
}

fn log_softmax(logits: &Tensor) -> Result<Tensor> {
    Ok(ops::log_softmax(&ops::cast(logits, DType::F32)?)?)
}

fn best(_: &Stream, logits: &Tensor, rows: &[Row]) -> Result<Readback> {
    let ids = ops::arg_max(logits)?.download()?;
    // An argmax hides NaNs, and a sum keeps them.
    let sums = ops::reduce_sum(logits)?.download()?;
    let checked = |(id, sum): (i32, f32)| if sum.is_nan() { Logits::NotANumber } else { Logits::Best(id as u32) };
    Ok(then(rows, move || Ok(ids.wait()?.into_iter().zip(sums.wait_f32()?).map(checked)), store_logits))
}

/// Every row gets as many as the one that asks for most.
fn widest(rows: &[Row]) -> usize {
    let k = |row: &Row| if let Read::Top { k, .. } | Read::Score { k, .. } = *row.read { k } else { 0 };
    rows.iter().map(k).fold(0, usize::max)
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

fn top(_: &Stream, logits: &Tensor, rows: &[Row]) -> Result<Readback> {
    let store = |answer: &mut Answer, tokens| store_logits(answer, Logits::Top { tokens, best_logprob: None });
    Ok(then(rows, largest(logits, widest(rows))?, store))
}

/// Adds to the answers of [`top`].
fn best_logprob(_: &Stream, logits: &Tensor, rows: &[Row]) -> Result<Readback> {
    let logprobs = ops::top_k(&log_softmax(logits)?, 1)?.0.download()?;
    let store = |answer: &mut Answer, logprob| {
        if let Answer::Logits(Logits::Top { best_logprob, .. }) = answer {
            *best_logprob = Some(logprob);
        }
    };
    Ok(then(rows, move || Ok(logprobs.wait::<f32>()?), store))
}

fn whole(_: &Stream, logits: &Tensor, rows: &[Row]) -> Result<Readback> {
    let (width, logits) = (logits.shape()[1], logits.download()?);
    let wait = move || {
        let rows = Arc::new(logits.wait_f32()?);
        Ok((0..).step_by(width).map(move |at| Logits::Row(SharedRow { rows: rows.clone(), range: at..at + width })))
    };
    Ok(then(rows, wait, store_logits))
}

/// A long read is spread over several calls, each of which adds to its answer.
fn scores(stream: &Stream, logits: &Tensor, rows: &[Row]) -> Result<Readback> {
    let (width, logprobs) = (logits.shape()[1], log_softmax(logits)?);
    let target = |row: &Row| if let Read::Score { targets, .. } = row.read { targets[row.offset] as usize } else { 0 };
    let indices: Vec<i32> = rows.iter().map(target).enumerate().map(|(row, id)| (row * width + id) as i32).collect();
    let indices = Tensor::from_slice(stream, &indices, &[rows.len()])?;
    let chosen = ops::index_select(&logprobs.reshape(&[rows.len() * width])?, 0, &indices)?.download()?;
    let k = widest(rows);
    let tops = (k > 0).then(|| largest(&logprobs, k)).transpose()?;
    let wait = move || {
        let mut tops = tops.map(|wait| wait()).transpose()?.unwrap_or_default().into_iter();
        let scored = move |logprob| Scored { logprob, top: tops.next().unwrap_or_default() };
        Ok(chosen.wait::<f32>()?.into_iter().map(scored))
    };
    let store = |answer: &mut Answer, scored| match answer {
        Answer::Scores(scores) => scores.push(scored),
        _ => *answer = Answer::Scores(vec![scored]),
    };
    Ok(then(rows, wait, store))
}
