//! Biases, penalties and masks on the device. Only the logits that change are gathered, worked on and put back.

use super::inputs::{Arrays, Constants};
use super::{Adjustment, Choice, Penalties, Unseen};
use crate::acl::ops::{self, at_least, index_select, where_cond};
use crate::acl::{DType, Result, Tensor};
use crate::weights::Share;

/// About the memory that [`adjusted`] takes for a row's tokens, beside the row itself.
pub(super) fn working_bytes(tokens: usize, unseen: usize) -> usize {
    (tokens + unseen) * (16 + 3 * unseen) * size_of::<f32>()
}

/// An f32 copy of `logits`, which are the `vocab` share of one row for each of `choices`, after biases and penalties.
///
/// The host cannot tell whether an unseen token is among a row's adjustments. So each is also adjusted as if it were new
/// and written first, and the listed one, if there is one, overwrites it.
pub(super) fn adjusted(
    constants: &Constants,
    logits: &Tensor,
    vocab: Share,
    choices: &[&Choice],
    earlier: Option<&Tensor>,
) -> Result<Tensor> {
    let (rows, width, stream) = (choices.len(), vocab.len, logits.stream());
    // Each row has a spare place at the end, for unseen tokens of other ranks.
    let flat = Tensor::empty(stream, &[rows * (width + 1)], DType::F32)?;
    let scores = flat.narrow(0, 0, rows * width)?.reshape(&[rows, width])?;
    ops::copy_into(&scores, logits)?;

    let depth = choices.iter().map(|choice| choice.unseen.len()).max().unwrap_or(0);
    let (new, own_ids) = (Adjustment::default(), vocab.range());
    let mut entries: Vec<_> = (0..depth * rows).map(|entry| (entry % rows, &new)).collect();
    for (row, choice) in choices.iter().enumerate() {
        let own = choice.adjustments.iter().filter(|token| own_ids.contains(&(token.id as usize)));
        entries.extend(own.map(|token| (row, token)));
    }
    if entries.is_empty() {
        return Ok(scores);
    }

    let (mut arrays, listed) = (Arrays::default(), &entries[depth * rows..]);
    let listed_places = arrays.ints(listed.iter().map(|(row, it)| (row * width + it.id as usize - vocab.start) as i32));
    let addends = arrays.floats(entries.iter().map(|(_, token)| token.addend()));
    let penalised = choices.iter().any(|choice| choice.penalties != Penalties::NONE).then(|| {
        let penalties = || choices.iter().map(|choice| choice.penalties);
        let by_row = (penalties().map(|it| it.repetition).chain(penalties().map(|it| it.frequency)))
            .chain(penalties().map(|it| it.presence));
        let factor = |&(row, token): &(usize, &Adjustment)| {
            if token.is_in_prompt { choices[row].penalties.repetition } else { 1.0 }
        };
        [
            arrays.floats(by_row),
            arrays.ints(entries.iter().map(|&(row, _)| row as i32)),
            arrays.floats(entries.iter().map(|(_, token)| token.times_output as f32)),
            arrays.floats(entries.iter().map(factor)),
        ]
    });
    let uploaded = arrays.upload(stream)?;
    let listed_places = listed_places.of(&uploaded)?;
    let unseen = (depth > 0).then(|| unseen_places(&scores, vocab, choices, depth, earlier)).transpose()?;
    let places = match &unseen {
        Some(unseen) if listed.is_empty() => unseen.clone(),
        Some(unseen) => ops::concat(&[unseen, &listed_places], 0)?,
        None => listed_places,
    };

    let mut values = ops::add(&index_select(&flat, 0, &places)?, &addends.of(&uploaded)?)?;
    if let Some([by_row, entry_rows, times, prompt_factors]) = penalised {
        let (entry_rows, mut times) = (entry_rows.of(&uploaded)?, times.of(&uploaded)?);
        if let Some(unseen) = unseen {
            let others = index_select(&unseen.reshape(&[depth, rows])?, 1, &entry_rows)?;
            times = ops::add(&times, &matches(constants, &others, &places)?)?;
        }
        let penalties = index_select(&by_row.of(&uploaded)?.reshape(&[3, rows])?, 1, &entry_rows)?;
        values = penalise(constants, &values, &penalties, &times, &prompt_factors.of(&uploaded)?)?;
    }
    // One call may not write a place twice.
    let writes = (0..depth).map(|level| (level * rows, rows)).chain([(depth * rows, listed.len())]);
    for (start, len) in writes.filter(|&(_, len)| len > 0) {
        ops::scatter_rows(&flat, &places.narrow(0, start, len)?, &values.narrow(0, start, len)?)?;
    }
    Ok(scores)
}

/// Where each row's first unseen token lies in the flattened `scores`, then each row's second, and so on to `depth`. A
/// row's spare place stands for one that it lacks.
fn unseen_places(
    scores: &Tensor,
    vocab: Share,
    choices: &[&Choice],
    depth: usize,
    earlier: Option<&Tensor>,
) -> Result<Tensor> {
    let (rows, mut arrays) = (choices.len(), Arrays::default());
    let unseen = || (0..depth).flat_map(|level| choices.iter().map(move |choice| choice.unseen.get(level)));
    let known = arrays.ints(unseen().map(|token| if let Some(&Unseen::Known(id)) = token { id as i32 } else { -1 }));
    let sources = arrays.ints(unseen().enumerate().map(|(entry, token)| match token {
        Some(&Unseen::OnDevice(index)) => (depth * rows + index) as i32,
        _ => entry as i32,
    }));
    let offsets = arrays.ints((0..rows).map(|row| (row * vocab.len) as i32 - vocab.start as i32));
    let spares = arrays.ints((0..rows).map(|row| (rows * vocab.len + row) as i32));
    let [first, end] = [vocab.range().start, vocab.range().end].map(|id| arrays.ints([id as i32]));
    let uploaded = arrays.upload(scores.stream())?;

    let mut ids = known.of(&uploaded)?;
    if let Some(earlier) = earlier.filter(|earlier| !earlier.is_empty()) {
        ids = index_select(&ops::concat(&[&ids, earlier], 0)?, 0, &sources.of(&uploaded)?)?;
    }
    let (ids, spares) = (ids.reshape(&[depth, rows])?, spares.of(&uploaded)?);
    let places = ops::add(&ids, &offsets.of(&uploaded)?)?;
    let places = where_cond(&at_least(&ids, &first.of(&uploaded)?)?, &places, &spares)?;
    where_cond(&at_least(&ids, &end.of(&uploaded)?)?, &spares, &places)?.reshape(&[depth * rows])
}

/// How many of each column of `others` equal that entry of `places`, in f32.
fn matches(constants: &Constants, others: &Tensor, places: &Tensor) -> Result<Tensor> {
    let differs = ops::cast(&ops::sub(others, places)?, DType::Bool)?;
    let hits = where_cond(&differs, &constants.zero, &constants.one)?;
    let counts = if hits.shape()[0] == 1 { hits } else { ops::reduce_sum(&ops::contiguous(&hits.transpose(0, 1)?)?)? };
    counts.reshape(places.shape())
}

/// `penalties` is `[3, entries]`. A token that was output no `times` is only scaled, by its entry of `prompt_factors`.
fn penalise(
    constants: &Constants,
    values: &Tensor,
    penalties: &Tensor,
    times: &Tensor,
    prompt_factors: &Tensor,
) -> Result<Tensor> {
    let [repetition, frequency, presence] = [0, 1, 2].map(|row| penalties.narrow(0, row, 1)?.reshape(values.shape()));
    let is_output = at_least(times, &constants.one)?;
    let factors = where_cond(&is_output, &repetition?, prompt_factors)?;
    let scaled =
        where_cond(&at_least(values, &constants.zero)?, &ops::div(values, &factors)?, &ops::mul(values, &factors)?)?;
    let costs = ops::addcmul(&presence?, &frequency?, times, 1.0)?;
    ops::sub(&scaled, &where_cond(&is_output, &costs, &constants.zero)?)
}

/// The f32 `scores`, with minus infinity for the tokens that their rows' masks forbid.
pub(super) fn masked(constants: &Constants, scores: &Tensor, vocab: Share, choices: &[&Choice]) -> Result<Tensor> {
    let mut allowed = Vec::with_capacity(scores.len());
    for choice in choices {
        let ids = vocab.start as u32..(vocab.start + vocab.len) as u32;
        allowed.extend(ids.map(|id| u8::from(choice.mask.as_ref().is_none_or(|mask| mask.allows(id)))));
    }
    let allowed = Tensor::from_bytes(scores.stream(), &allowed, scores.shape(), DType::Bool)?;
    where_cond(&allowed, scores, &constants.minus_infinity)
}
