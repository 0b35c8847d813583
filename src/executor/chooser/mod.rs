//! Chooses tokens on the device, from stock operators, so that the next step need not wait for the host.
//!
//! It keeps nothing of a sequence: each row comes with its [`Choice`], the random number included. `host` is the plain
//! twin. It is what the operators are checked against at load, and what serves if they fail that check.

mod adjust;
mod check;
mod choice;
mod draw;
mod filter;
mod host;
mod inputs;
mod routes;
#[cfg(test)]
mod tests;

pub(crate) use self::choice::{Adjustment, Choice, Mask, Penalties, Unseen};
use self::inputs::Constants;
use self::routes::{BYTES_A_LOGIT, Demand, Route, in_f32};
use crate::Result;
use crate::acl::{self, Communicator, Stream, Tensor, ops};
use crate::error::ensure;
use crate::layers::whole_rows;
use crate::weights::Share;

/// Rows are taken so many at a time that their tensors fit in this: 73 at Qwen3's vocabulary, if one rank sorts them.
fn memory_limit(vocab_size: usize) -> usize {
    (2048 * vocab_size).clamp(4 << 20, 256 << 20)
}

/// One rank's part in choosing tokens.
#[derive(Debug)]
pub(crate) struct Chooser {
    vocab: Share,
    communicator: Option<Communicator>,
    constants: Constants,
    is_on_device: bool,
    wrong_result: Option<String>,
}

/// One entry for each row.
pub(super) struct Tokens {
    /// Of i32.
    pub ids: Tensor,
    /// NaN for a row whose logits are no distribution.
    pub checks: Tensor,
}

impl Chooser {
    fn unchecked(stream: &Stream, vocab: Share, communicator: Option<&Communicator>) -> Result<Self> {
        let (communicator, constants) = (communicator.cloned(), Constants::new(stream, vocab)?);
        Ok(Self { vocab, communicator, constants, is_on_device: true, wrong_result: None })
    }

    /// The device memory that it holds for good.
    pub(super) fn resident_bytes(vocab_size: usize) -> usize {
        Constants::bytes(vocab_size)
    }

    /// The most that it takes to choose for so many `rows`, beside their logits. The pool may round a size up to twice itself.
    pub(super) fn working_bytes(vocab_size: usize, rows: usize) -> usize {
        let row = BYTES_A_LOGIT * vocab_size + adjust::working_bytes(vocab_size, 1);
        rows.saturating_mul(row).min(memory_limit(vocab_size)) * 2
    }

    /// Queues the choice of a token from each row of `logits`, which are this rank's share of the vocabulary. The ids are the
    /// same on every rank, and within the vocabulary even where their row's check is NaN.
    pub(super) fn choose(&self, logits: &Tensor, choices: &[&Choice], earlier: Option<&Tensor>) -> Result<Tokens> {
        let known = earlier.map_or(0, Tensor::len);
        let is_missing = |token: &Unseen| matches!(*token, Unseen::OnDevice(index) if index >= known);
        ensure!(
            !choices.iter().any(|choice| choice.unseen.iter().any(is_missing)),
            "a row counts a token beyond the {known} earlier ones that came with its step"
        );
        let mut tokens = match self.is_on_device {
            true => self.on_device(logits, choices, earlier)?,
            false => self.on_host(logits, choices, earlier)?,
        };
        // Sums may round differently from card to card, and ranks that fed different tokens would go wrong in silence.
        let is_drawn = choices.iter().any(|choice| choice.kept() != Some(1));
        if let Some(communicator) = self.communicator.as_ref().filter(|_| is_drawn) {
            tokens.ids = communicator.all_gather(&tokens.ids)?.narrow(0, 0, 1)?.reshape(&[choices.len()])?;
        }
        Ok(tokens)
    }

    fn on_device(&self, logits: &Tensor, choices: &[&Choice], earlier: Option<&Tensor>) -> acl::Result<Tokens> {
        self.bar_padding(logits)?;
        let kind = |&row: &usize| (Route::of(choices[row]), choices[row].mask.is_some());
        let mut order: Vec<_> = (0..choices.len()).collect();
        order.sort_by_key(kind);
        let (mut ids, mut checks) = (Vec::new(), Vec::new());
        for mut rest in order.chunk_by(|a, b| kind(a) == kind(b)) {
            let route = kind(&rest[0]).0;
            while !rest.is_empty() {
                let rows;
                (rows, rest) = rest.split_at(self.rows_that_fit(route, rest.iter().map(|&row| choices[row])));
                let own: Vec<_> = rows.iter().map(|&row| choices[row]).collect();
                let tokens = self.along(route, select_rows(logits, rows)?, &own, earlier)?;
                ids.push(tokens.ids);
                checks.push(tokens.checks);
            }
        }
        let (ids, checks) = if ids.len() == 1 {
            (ids.remove(0), checks.remove(0))
        } else {
            let mut places = vec![0; order.len()];
            order.iter().enumerate().for_each(|(place, &row)| places[row] = place);
            let checks = checks.into_iter().map(in_f32).collect::<acl::Result<Vec<_>>>()?;
            (select_rows(&ops::concat(&ids, 0)?, &places)?, select_rows(&ops::concat(&checks, 0)?, &places)?)
        };
        // What a card selects among NaNs is unspecified, and it would not check the id as the next step's index.
        let ids = ops::where_cond(&ops::at_least(&checks, &checks)?, &ids, &self.constants.int_zero)?;
        Ok(Tokens { ids, checks })
    }

    /// How many of the first `choices` are taken together: at least one.
    fn rows_that_fit<'a>(&self, route: Route, choices: impl Iterator<Item = &'a Choice>) -> usize {
        let mut demand = Demand::default();
        let fitting = choices.take_while(|choice| {
            demand = demand.and(choice);
            demand.bytes(route, self.vocab) <= memory_limit(self.vocab.whole)
        });
        fitting.count().max(1)
    }

    /// Overwrites the logits that only make the vocabulary divide among the ranks.
    fn bar_padding(&self, logits: &Tensor) -> acl::Result<()> {
        match self.vocab.range().len() {
            real if real == self.vocab.len => Ok(()),
            real => ops::copy_into(&logits.narrow(1, real, self.vocab.len - real)?, &self.constants.minus_infinity),
        }
    }

    /// Waits for the logits, and uploads what the host makes of them.
    fn on_host(&self, logits: &Tensor, choices: &[&Choice], earlier: Option<&Tensor>) -> acl::Result<Tokens> {
        let (width, mut tokens) = (self.vocab.whole, Vec::new());
        let earlier = earlier.map(Tensor::to_vec::<i32>).transpose()?.unwrap_or_default();
        for choices in choices.chunks((memory_limit(width) / (BYTES_A_LOGIT * width)).max(1)) {
            let own = logits.narrow(0, tokens.len(), choices.len())?;
            let rows = whole_rows(own, width, self.communicator.as_ref())?.to_f32()?;
            tokens.extend(rows.chunks(width).zip(choices).map(|(row, choice)| host::choose(row, choice, &earlier)));
        }
        let ids: Vec<_> = tokens.iter().map(|token| token.unwrap_or(0) as i32).collect();
        let checks: Vec<_> = tokens.iter().map(|token| token.map_or(f32::NAN, |_| 0.0)).collect();
        let (stream, shape) = (logits.stream(), [tokens.len()]);
        Ok(Tokens {
            ids: Tensor::from_slice(stream, &ids, &shape)?,
            checks: Tensor::from_slice(stream, &checks, &shape)?,
        })
    }
}

impl Tokens {
    /// Queues their download, and returns the wait for each row's token, or `None` if its logits were no distribution.
    pub(super) fn download(&self) -> Result<impl FnOnce() -> Result<Vec<Option<u32>>> + use<>> {
        let (ids, checks) = (self.ids.download()?, self.checks.download()?);
        let checked = |(id, check): (i32, f32)| (!check.is_nan()).then_some(id as u32);
        Ok(move || Ok(ids.wait::<i32>()?.into_iter().zip(checks.wait_f32()?).map(checked).collect()))
    }
}

/// The given entries along the first axis. A run, the usual case, costs no operator call.
pub(super) fn select_rows(tensor: &Tensor, rows: &[usize]) -> acl::Result<Tensor> {
    if rows.is_sorted_by(|a, b| a + 1 == *b) {
        return tensor.narrow(0, rows.first().copied().unwrap_or(0), rows.len());
    }
    let indices: Vec<i32> = rows.iter().map(|&row| row as i32).collect();
    ops::index_select(tensor, 0, &Tensor::from_slice(tensor.stream(), &indices, &[rows.len()])?)
}
