//! Which keys a query sees: `sparseMode`, `attenMask`, `preTokens` and `nextTokens`.

use super::Path;
use super::batch::Batch;
use super::layout::{Keys, Layout, Queries};
use crate::kernels::{Mask, Sequence};
use crate::ops::prelude::*;

/// The side of the compressed mask, whatever the sequence length.
const SIDE: usize = 2048;
/// From this many queries, reading the whole compressed mask costs little beside the attention itself.
const QUERIES_FOR_FULL_CHECK: usize = 256;

/// What the arguments say about a mask.
pub(super) enum Visibility {
    All,
    /// A rule, which a card applies by cutting tiles from `triangle`.
    Compressed {
        triangle: Input,
        rule: Mask<'static>,
    },
    /// One entry per query and key.
    Full {
        hidden: Input,
        sequence_stride: usize,
        row_stride: usize,
        /// How far before and after its own position a query can see at all.
        reach: Option<(i64, i64)>,
    },
}

impl Visibility {
    pub fn new(call: &mut Call, path: Path, q: &Queries, k: &Keys, batch: &Batch) -> Result<Self> {
        let mask = call.optional("attenMask", |mask| mask.typed(&[Dtype::Bool, Dtype::I8, Dtype::U8]))?;
        let mut tokens = |name| call.int(name).clamp(i32::MIN.into(), i32::MAX.into());
        let (before, after) = (tokens("preTokens"), tokens("nextTokens"));
        let mode = call.int("sparseMode");
        require!(matches!(mode, 0..=4), "sparseMode is {mode}, but must be in 0..=4");
        let keys = if k.block_size.is_some() { batch.longest_kv() } else { k.tokens };

        if path == Path::Decode {
            // CANN 8.1 ignores the mode here and takes any mask for a plain one: a triangle then hides the past.
            require!(
                mode < 2 || call.is_8_1(),
                "sparseMode is {mode}, but one query per request goes to another kernel outside TND; pass 0 and no mask"
            );
            return mask.map_or(Ok(Self::All), |mask| Self::one_row_each(call, mask, q.batch, keys));
        }
        if q.layout == Layout::Tnd || path == Path::Latent {
            require!(
                mode >= 3 || (mode == 0 && mask.is_none()),
                "TND and MLA take sparseMode 3 or 4, or 0 without a mask"
            );
        }
        if path == Path::Latent && q.layout != Layout::Tnd {
            let wanted = if q.tokens == 1 { 0 } else { 3 };
            require!(
                mode == wanted,
                "sparseMode is {mode}, but MLA with {} queries per request takes {wanted}",
                q.tokens
            );
        }
        let Some(mask) = mask else {
            require!(mode == 0, "sparseMode {mode} needs attenMask");
            return Ok(Self::All);
        };
        let rule = match mode {
            0 => return Self::full(call, mask, q, keys, Some((before, after))),
            1 => return Self::full(call, mask, q, keys, None),
            2 => Mask::CausalTopLeft,
            3 => Mask::CausalBottomRight,
            _ => {
                require!(before + after >= 0, "preTokens, {before}, and nextTokens, {after}, leave no key visible");
                Mask::Band { before, after }
            }
        };
        let most_axes = if path == Path::Latent { 2 } else { 4 };
        require!(
            mask.rank() <= most_axes && mask.shape.ends_with(&[SIDE, SIDE]) && mask.count() == SIDE * SIDE,
            "attenMask has shape {:?}, but sparseMode {mode} takes [{SIDE}, {SIDE}] whatever the sequence length",
            mask.shape
        );
        Ok(Self::Compressed { triangle: call.read(mask), rule })
    }

    fn one_row_each(call: &mut Call, mask: Operand, requests: usize, keys: usize) -> Result<Self> {
        let (rows, width) = match *mask.shape {
            [rows, width] | [rows, 1, width] | [rows, 1, 1, width] => (rows, width),
            _ => (0, 0),
        };
        require!(
            (rows == requests || (rows > requests && call.is_8_1())) && width >= keys,
            "attenMask has shape {:?}, but with one query per request it must be [{requests}, 1, 1, {keys} or more]",
            mask.shape
        );
        Ok(Self::Full { hidden: call.read(mask), sequence_stride: width, row_stride: 0, reach: None })
    }

    fn full(call: &mut Call, mask: Operand, q: &Queries, keys: usize, reach: Option<(i64, i64)>) -> Result<Self> {
        let (masks, rows, width) = match *mask.shape {
            [rows, width] => (1, rows, width),
            [masks, rows, width] | [masks, 1, rows, width] => (masks, rows, width),
            _ => (0, 0, 0),
        };
        require!(
            (masks == 1 || masks == q.batch) && rows >= q.tokens && width >= keys,
            "attenMask has shape {:?}, but must be at least [{}, {keys}], shared or one for each of {} requests",
            mask.shape,
            q.tokens,
            q.batch
        );
        let sequence_stride = if masks == 1 { 0 } else { rows * width };
        let reach = reach.filter(|&(before, after)| before < q.tokens as i64 || after < keys as i64);
        Ok(Self::Full { hidden: call.read(mask), sequence_stride, row_stride: width, reach })
    }

    /// The mask for the kernel, or a fault if its contents would make a card's result wrong or undefined.
    pub fn mask<'a>(&self, run: &'a Run, batch: &Batch) -> Result<Mask<'a>, String> {
        match *self {
            Self::All => Ok(Mask::None),
            Self::Compressed { triangle, rule } => {
                if run.strict {
                    verify_triangle(run.read(triangle), batch.query_count() >= QUERIES_FOR_FULL_CHECK)?;
                }
                Ok(rule)
            }
            Self::Full { hidden, sequence_stride, row_stride, reach } => {
                let hidden = run.read::<u8>(hidden);
                if let Some(reach) = reach {
                    for (b, sequence) in batch.sequences.iter().enumerate() {
                        for i in 0..sequence.query_len {
                            verify_reach(&hidden[b * sequence_stride + i * row_stride..][..sequence.kv_len], i, reach)?;
                        }
                    }
                }
                Ok(Mask::Explicit { hidden, sequence_stride, row_stride })
            }
        }
    }
}

/// Faults unless the mask is 1 exactly above its diagonal. Unless `every_row`, it checks a sample that a mask which is
/// inverted, shifted, transposed, partly uploaded or never written cannot pass.
fn verify_triangle(mask: &[u8], every_row: bool) -> Result<(), String> {
    let (rows, _) = mask.as_chunks::<SIDE>();
    for (i, row) in rows.iter().enumerate().filter(|(i, _)| every_row || i % 89 == 0) {
        let (visible, hidden) = row.split_at(i + 1);
        verify!(
            *visible == [0; SIDE][..visible.len()] && *hidden == [1; SIDE][..hidden.len()],
            "row {i} of attenMask is not 0 up to the diagonal and 1 (hidden) after it, so a card's result would be wrong"
        );
    }
    Ok(())
}

/// A card skips whole tiles beyond the reach of query `i`, so a key there is seen or not as the tiles fall.
fn verify_reach(hidden: &[u8], i: usize, (before, after): (i64, i64)) -> Result<(), String> {
    for (j, _) in hidden.iter().enumerate().filter(|(_, hidden)| **hidden == 0) {
        verify!(
            (-before..=after).contains(&(j as i64 - i as i64)),
            "attenMask shows key {j} to query {i}, beyond preTokens {before} and nextTokens {after}; pass 2147483647"
        );
    }
    Ok(())
}

/// Whether query `i` of sequence `b`, which has keys, sees none of them.
pub(super) fn hides_all(mask: &Mask, b: usize, sequence: &Sequence, i: usize) -> bool {
    let keys = sequence.kv_len as i64;
    let diagonal = i as i64 + keys - sequence.query_len as i64;
    match *mask {
        Mask::None | Mask::CausalTopLeft => false,
        Mask::CausalBottomRight => diagonal < 0,
        Mask::Band { before, after } => diagonal + after < 0 || diagonal - before >= keys,
        Mask::Explicit { hidden, sequence_stride, row_stride } => {
            !hidden[b * sequence_stride + i * row_stride..][..sequence.kv_len].contains(&0)
        }
    }
}
