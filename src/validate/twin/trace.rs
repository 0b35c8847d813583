//! One run of the twin: what it carries on with at each tap, and what it keeps.

use std::collections::HashMap;
use std::ops::Range;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::{Anchors, Choices};
use crate::validate::judge::match_slots;
use crate::validate::reference::reweigh;
use crate::validate::tap::{
    EXPERT_IDS, EXPERT_WEIGHTS, Listener, Mode, ROUTER_LOGITS, Tap, block_of_ids, is_layer_output,
};
use crate::{Error, Result};

/// What was computed at each tap, before an anchor took its place. A choice of experts is the one that was used.
#[derive(Default)]
pub(crate) struct Trace {
    order: Vec<String>,
    /// The shape of a token's row, and all rows.
    taps: HashMap<String, (Vec<usize>, Vec<f32>)>,
}

impl Trace {
    /// In execution order.
    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.order.iter().map(String::as_str)
    }

    pub(crate) fn shape(&self, name: &str) -> Option<&[usize]> {
        Some(&self.taps.get(name)?.0)
    }

    pub(crate) fn row(&self, name: &str, token: usize) -> &[f32] {
        let (shape, values) = &self.taps[name];
        let width = shape.iter().product();
        &values[token * width..][..width]
    }

    /// The name, row shape and values of each tap, in execution order.
    pub(crate) fn into_taps(mut self) -> impl Iterator<Item = (String, Vec<usize>, Vec<f32>)> {
        self.order.into_iter().filter_map(move |name| self.taps.remove(&name).map(|(shape, rows)| (name, shape, rows)))
    }

    /// Whether one value is nine tenths of some layer's output for `token`, as in a trained model's first token.
    pub(super) fn has_huge_value(&self, token: usize) -> bool {
        self.names().filter(|name| is_layer_output(name)).any(|name| {
            let squares = self.row(name, token).iter().map(|&value| f64::from(value).powi(2));
            squares.clone().fold(0.0, f64::max) > 0.9 * squares.sum::<f64>()
        })
    }

    /// How many roundings a tap stands for. Inside the experts, gate, up and their product have no tap.
    pub(super) fn roundings(&self, name: &str) -> f64 {
        if self.taps.contains_key(&format!("{name}{EXPERT_IDS}")) { 5.0 } else { 1.0 }
    }
}

/// Listens to a run of one step.
pub(super) struct Tracer<'a> {
    anchors: &'a Anchors,
    choices: Choices<'a>,
    is_grouped: bool,
    /// The share of itself by which each value is moved, up or down.
    shake: f64,
    random: ChaCha8Rng,
    trace: Trace,
    /// The router's own choice in the latest block.
    own_ids: Vec<f32>,
}

impl<'a> Tracer<'a> {
    pub(super) fn new(anchors: &'a Anchors, choices: Choices<'a>, is_grouped: bool, shake: f64, seed: u64) -> Self {
        let random = ChaCha8Rng::seed_from_u64(seed);
        Self { anchors, choices, is_grouped, shake, random, trace: Trace::default(), own_ids: Vec::new() }
    }

    pub(super) fn finish(self) -> Trace {
        self.trace
    }

    fn shaken(&mut self, name: &str, mut values: Vec<f32>) -> Vec<f32> {
        let shake = (self.shake * self.trace.roundings(name).sqrt()) as f32;
        for values in values.chunks_mut(64).filter(|_| shake > 0.0) {
            let signs: u64 = self.random.random();
            for (bit, value) in values.iter_mut().enumerate() {
                *value *= if signs >> bit & 1 == 0 { 1.0 + shake } else { 1.0 - shake };
            }
        }
        values
    }

    /// Makes the router's `weights` those of the experts that are used, as the recorder does in the judged run.
    fn align(&self, block: &str, weights: &mut [f32], top_k: usize) {
        let [ids_tap, logits_tap] = [EXPERT_IDS, ROUTER_LOGITS].map(|tap| format!("{block}{tap}"));
        let logits = self.anchors.get(&logits_tap).unwrap_or(&self.trace.taps[&logits_tap].1);
        let logits = logits.chunks(logits.len() * top_k / weights.len());
        for (token, ((weights, own), logits)) in
            weights.chunks_mut(top_k).zip(self.own_ids.chunks(top_k)).zip(logits).enumerate()
        {
            let ids = self.trace.row(&ids_tap, token);
            let aligned = Vec::from_iter(match_slots(own, ids).into_iter().map(|slot| weights[slot]));
            weights.copy_from_slice(&aligned);
            if self.is_grouped && ids.iter().any(|id| !own.contains(id)) {
                reweigh(weights, ids, logits);
            }
        }
    }
}

impl Listener for Tracer<'_> {
    fn input(&mut self, _: Mode, name: &str, _: Range<usize>) -> Result<Vec<f32>> {
        let values =
            self.anchors.get(name).ok_or_else(|| Error::InvalidInput(format!("a run cannot start at {name}")))?;
        Ok(self.shaken(name, values.clone()))
    }

    fn tap(&mut self, Tap { name, shape, mut values, .. }: Tap) -> Result<Option<Vec<f32>>> {
        let anchor = self.anchors.get(name);
        let carried = if block_of_ids(name).is_some() {
            self.own_ids = std::mem::take(&mut values);
            for (token, ids) in anchor.unwrap_or(&self.own_ids).chunks(shape[0]).enumerate() {
                values.extend((self.choices)(name, token).unwrap_or_else(|| ids.to_vec()));
            }
            values.clone()
        } else {
            if let Some(block) = name.strip_suffix(EXPERT_WEIGHTS) {
                self.align(block, &mut values, shape[0]);
            }
            self.shaken(name, anchor.unwrap_or(&values).clone())
        };
        self.trace.order.push(name.into());
        self.trace.taps.insert(name.into(), (shape.into(), values));
        Ok(Some(carried))
    }
}
