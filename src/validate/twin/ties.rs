//! Finds which of the experts that nearly tie a reference chose, when it does not say.
//!
//! The first anchor after a block of experts is its *witness*. Where a token is far from that, the twin tries each other
//! choice that rounding could have led to, and keeps one that brings the token closer.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::{Anchors, Noise, Trace, Twin};
use crate::Result;
use crate::difference::Difference;
use crate::validate::judge::roundoff;
use crate::validate::reference::best;
use crate::validate::tap::{EXPERT_IDS, ROUTER_LOGITS, block_of_ids, is_layer_output};

/// Each tries one other choice for every token and witness, in at most two runs.
const ROUNDS: usize = 8;
/// The multiple of its floor from which a token's error may be another choice of experts.
const SUSPECT: f64 = 2.0;
/// How far two logits may be apart and still change places, in floors of their difference. The likeliest come first.
const GAPS: [f64; 4] = [0.5, 1.0, 2.0, 4.0];

struct Block {
    path: String,
    witness: String,
    /// The number of anchored layer outputs before it. A wrong choice reaches no further than the next.
    stretch: usize,
}

/// The tap of a choice, and a token.
type Place = (String, usize);

#[derive(Clone)]
struct Choice {
    ids: Vec<f32>,
    /// Logits within rounding of the twin's that lead to it.
    logits: Vec<f32>,
}

struct Search<'a> {
    twin: &'a Twin<'a>,
    anchors: &'a Anchors,
    floors: &'a Noise,
    kept: HashMap<Place, Choice>,
    tried: HashSet<(Place, BTreeSet<usize>)>,
}

impl Twin<'_> {
    /// Turns the run `plain` into the one whose experts best explain `anchors`. Also gives the blocks that had more ties
    /// than could be tried.
    pub(crate) fn settle_ties(
        &self,
        anchors: &Anchors,
        mut plain: Trace,
        floors: &Noise,
    ) -> Result<(Trace, BTreeSet<String>)> {
        let blocks = blocks(&plain, anchors);
        let mut search = Search { twin: self, anchors, floors, kept: HashMap::new(), tried: HashSet::new() };
        for _ in 0..ROUNDS {
            let trials = search.trials(&blocks, &plain);
            if trials.is_empty() {
                break;
            }
            let mut choices = search.kept.clone();
            choices.extend(trials.iter().map(|(_, place, choice)| (place.clone(), choice.clone())));
            let (trial, count) = (search.run(&choices)?, trials.len());
            let is_closer =
                |witness, token| search.error(&trial, witness, token) < search.error(&plain, witness, token);
            let better = Vec::from_iter(trials.into_iter().filter(|(witness, place, _)| is_closer(witness, place.1)));
            let kept = better.len();
            search.kept.extend(better.into_iter().map(|(_, place, choice)| (place, choice)));
            if kept > 0 {
                plain = if kept == count { trial } else { search.run(&search.kept)? };
            }
        }
        let witnesses: HashSet<_> = search.trials(&blocks, &plain).into_iter().map(|(witness, ..)| witness).collect();
        if witnesses.is_empty() {
            return Ok((search.retry_alone(&blocks, plain)?, BTreeSet::new()));
        }
        let open = blocks.iter().filter(|block| witnesses.contains(block.witness.as_str()));
        Ok((plain, open.map(|block| block.path.clone()).collect()))
    }
}

/// Those whose choice is not an anchor, and that have a witness.
fn blocks(trace: &Trace, anchors: &Anchors) -> Vec<Block> {
    let is_anchor = |name: &&str| anchors.contains_key(*name);
    let is_layer = |name: &&str| is_layer_output(name);
    let blocks = trace.names().filter(|name| !is_anchor(name)).filter_map(block_of_ids).filter_map(|path| {
        let witness = trace.names().skip_while(|&name| name != path).find(is_anchor)?.into();
        let stretch = trace.names().take_while(|&name| name != path).filter(is_anchor).filter(is_layer).count();
        Some(Block { path: path.into(), witness, stretch })
    });
    blocks.collect()
}

impl Search<'_> {
    fn run(&self, choices: &HashMap<Place, Choice>) -> Result<Trace> {
        self.twin.trace(self.anchors, &|ids, token| Some(choices.get(&(ids.into(), token))?.ids.clone()), 0.0, 0)
    }

    fn anchor_row(&self, name: &str, token: usize) -> Option<&[f32]> {
        let values = self.anchors.get(name)?;
        values.chunks(values.len() / self.twin.token_ids.len()).nth(token)
    }

    fn error(&self, trace: &Trace, witness: &str, token: usize) -> f64 {
        let expected = self.anchor_row(witness, token);
        expected.map_or(0.0, |expected| Difference::between(trace.row(witness, token), expected).relative_l2())
    }

    /// The next choices to try, each with its witness. No two of one token can reach the same witness.
    fn trials<'b>(&mut self, blocks: &'b [Block], trace: &Trace) -> Vec<(&'b str, Place, Choice)> {
        let mut trials = Vec::new();
        for token in 0..self.twin.token_ids.len() {
            let mut disturbed = None;
            for blocks in blocks.chunk_by(|a, b| a.witness == b.witness) {
                let Block { path, witness, stretch } = &blocks[0];
                let is_suspect = self.error(trace, witness, token) > SUSPECT * self.floors[witness][0];
                if !is_suspect || disturbed == Some(stretch) {
                    continue;
                }
                if let Some((place, choice)) = self.likeliest_untried(blocks, token, trace) {
                    trials.push((witness.as_str(), place, choice));
                    // An anchor on the block's own output keeps its choice from all that follows.
                    disturbed = (witness != path).then_some(stretch);
                }
            }
        }
        trials
    }

    /// Attention carries one token's trial to the tokens after it, so a choice can be kept or dropped for another's
    /// effect. This gives each token that is still far off some runs of its own, from the first token on.
    fn retry_alone(&mut self, blocks: &[Block], mut plain: Trace) -> Result<Trace> {
        self.tried.clear();
        let mut runs = 0;
        for token in 0..self.twin.token_ids.len() {
            for blocks in blocks.chunk_by(|a, b| a.witness == b.witness) {
                let Block { path, witness, .. } = &blocks[0];
                let limit = SUSPECT * self.floors[witness][1];
                let is_here = |place: &Place| {
                    place.1 == token && blocks.iter().any(|block| block_of_ids(&place.0) == Some(block.path.as_str()))
                };
                let mut may_undo = self.kept.keys().any(is_here);
                while runs < ROUNDS && witness != path && self.error(&plain, witness, token) > limit {
                    let mut choices = self.kept.clone();
                    if std::mem::take(&mut may_undo) {
                        choices.retain(|place, _| !is_here(place));
                    } else {
                        let Some((place, choice)) = self.likeliest_untried(blocks, token, &plain) else { break };
                        choices.insert(place, choice);
                    }
                    let trial = self.run(&choices)?;
                    runs += 1;
                    if self.error(&trial, witness, token) < self.error(&plain, witness, token) {
                        self.kept = choices;
                        plain = trial;
                    }
                }
            }
        }
        Ok(plain)
    }

    fn likeliest_untried(&mut self, blocks: &[Block], token: usize, trace: &Trace) -> Option<(Place, Choice)> {
        let mut ways = GAPS.iter().flat_map(|&gap| blocks.iter().map(move |block| (block, gap)));
        ways.find_map(|(block, gap)| self.untried(&block.path, token, gap, trace))
    }

    /// A new choice that follows from moving one more of the token's logits by `gap` floors.
    fn untried(&mut self, block: &str, token: usize, gap: f64, trace: &Trace) -> Option<(Place, Choice)> {
        let (place, logits_tap) = ((format!("{block}{EXPERT_IDS}"), token), format!("{block}{ROUTER_LOGITS}"));
        let (own, noise) = match self.anchor_row(&logits_tap, token) {
            Some(given) => (given.to_vec(), 0.0),
            None => (trace.row(&logits_tap, token).to_vec(), self.floors[&logits_tap][1]),
        };
        let mean_square = own.iter().map(|&logit| f64::from(logit).powi(2)).sum::<f64>() / own.len() as f64;
        let set = |ids: &[f32]| BTreeSet::from_iter(ids.iter().map(|&id| id as usize));
        let current = set(trace.row(&place.0, token));
        let mut logits = self.kept.get(&place).map_or(&own, |kept| &kept.logits).clone();
        for (expert, &logit) in own.iter().enumerate() {
            let reach = gap * (noise * (2.0 * mean_square).sqrt() + roundoff(self.twin.dtype) * f64::from(logit.abs()));
            let before = logits[expert];
            for moved in [logit + reach as f32, logit - reach as f32] {
                logits[expert] = moved;
                let ids = match &self.twin.routing {
                    Some(routing) => routing.choose(block, &logits, current.len()),
                    None => best(logits.iter().map(|&logit| logit.into()), current.len()),
                };
                let ids = Vec::from_iter(ids.into_iter().map(|id| id as f32));
                if set(&ids) != current && self.tried.insert((place.clone(), set(&ids))) {
                    return Some((place, Choice { ids, logits }));
                }
            }
            logits[expert] = before;
        }
        None
    }
}
