//! An observer that never leaves the device, so that it can be captured into a graph with the step that it watches.

use std::collections::{BTreeMap, HashMap};

use super::script::Row;
use crate::acl::{Stream, Tensor, ops};
use crate::layers::{Observer, Shard};
use crate::validate::drive::PlainRun;
use crate::{Error, Result};

/// Copies each tap aside, and has the step carry on with what the plain run carried on with.
pub(super) struct Rig<'a> {
    plain: &'a PlainRun,
    /// The embedding's tap, and the one whose values take its place.
    input: [&'a str; 2],
    /// The plain run's rows of each tap. They are uploaded in the first step to need them, which is never a capture.
    tables: HashMap<String, Tensor>,
    /// By their number, the tokens of a step's rows and of its wanted rows. A graph reads them afresh in each replay.
    /// The second list is for the taps that move a state, and names a row of zeros for a row that must not.
    tokens: HashMap<usize, Tensor>,
    makes_copies: bool,
    /// Those of the latest step that was not a replay. A replay fills them again.
    pub(super) copies: BTreeMap<String, (Option<Shard>, Tensor)>,
    /// Whether the latest step came by here, as a replay does not.
    pub(super) was_called: bool,
}

impl<'a> Rig<'a> {
    pub(super) fn new(plain: &'a PlainRun, input: [&'a str; 2]) -> Self {
        let (tables, tokens, copies) = Default::default();
        Self { plain, input, tables, tokens, makes_copies: false, copies, was_called: false }
    }

    /// Prepares for a step whose taps each have one of these lists of rows.
    pub(super) fn expect(&mut self, stream: &Stream, lists: [&[Row]; 3], makes_copies: bool) -> Result<()> {
        (self.makes_copies, self.was_called) = (makes_copies, false);
        for rows in lists.into_iter().filter(|rows| !rows.is_empty()) {
            let state_tokens = rows.iter().map(|row| row.state_token().unwrap_or(self.plain.tokens()));
            let tokens: Vec<_> =
                rows.iter().map(|row| row.token).chain(state_tokens).map(|token| token as i32).collect();
            match self.tokens.get(&rows.len()) {
                Some(tensor) => tensor.write(&tokens)?,
                None => drop(self.tokens.insert(rows.len(), Tensor::from_slice(stream, &tokens, &[tokens.len()])?)),
            }
        }
        Ok(())
    }

    fn swap(&mut self, name: &str, shard: Option<Shard>, tensor: Tensor) -> Result<Tensor> {
        if !std::mem::replace(&mut self.was_called, true) {
            self.copies.clear();
        }
        let source = if name == self.input[0] { self.input[1] } else { name };
        let Some(carried) = self.plain.carried(source) else { return Ok(tensor) };
        if self.makes_copies {
            let copy = Tensor::empty(tensor.stream(), tensor.shape(), tensor.dtype())?;
            ops::copy_into(&copy, &tensor)?;
            self.copies.insert(name.into(), (shard, copy));
        }
        if !self.tables.contains_key(name) {
            let (shape, mut values) = ([&[self.plain.tokens() + 1], &tensor.shape()[1..]].concat(), carried.to_vec());
            values.resize(shape.iter().product(), 0.0);
            self.tables.insert(name.into(), Tensor::from_f32(tensor.stream(), &values, &shape, tensor.dtype())?);
        }
        let unplanned =
            || Error::Panic { message: format!("{name} is {tensor}, which has rows that were not planned") };
        let (rows, moves_state) = (tensor.shape()[0], name.ends_with(".beta") || name.ends_with(".log_decay"));
        let tokens = self.tokens.get(&rows).ok_or_else(unplanned)?.narrow(0, usize::from(moves_state) * rows, rows)?;
        Ok(ops::index_select(&self.tables[name], 0, &tokens)?)
    }
}

impl Observer for Rig<'_> {
    fn tap(&mut self, name: &str, tensor: Tensor) -> Result<Tensor> {
        self.swap(name, None, tensor)
    }

    fn tap_shard(&mut self, name: &str, shard: Shard, tensor: Tensor) -> Result<Tensor> {
        self.swap(name, Some(shard), tensor)
    }
}
