//! The model on a CPU device of our own, to work out what a reference does not say: noise floors, and experts.
//!
//! A floor comes from the twin alone, and never from its distance to the reference. So no fault can raise one.

mod ties;
mod trace;

use std::collections::{BTreeSet, HashMap};

use acl_cpu::{Instance, Options, Profile};
pub(super) use trace::Trace;
use trace::Tracer;

use super::drive::{self, Route, Stage};
use super::judge::{ONE_ROUNDING, roundoff};
use super::reference::GroupedRouting;
use super::tap::{EXPERT_IDS, block_of_ids};
use crate::Result;
use crate::acl::{DType, Device, Stream};
use crate::checkpoint::Checkpoint;
use crate::difference::Difference;
use crate::weights::Loader;

/// How far each value is moved to measure a floor, in roundoffs. It is large enough to drown the twin's own roundings,
/// and small enough for the model to answer in proportion.
const SHAKE: f64 = 2.0;
/// Where a few huge values make up a tap, one draw of their errors can cancel.
const DRAWS: u64 = 3;
/// A token with one huge value errs in about one direction, and the draws can all underrate that by luck.
const HUGE_VALUE_MARGIN: f64 = 2.0;

/// The values that a run carries on with in place of its own, by tap. They include the first stage's input.
pub(super) type Anchors = HashMap<String, Vec<f32>>;

/// Each tap's relative L2 error: of all tokens, and of the worst.
pub(super) type Noise = HashMap<String, [f64; 2]>;

/// The experts to use in place of the router's, given the tap of the choice and the token.
type Choices<'a> = &'a dyn Fn(&str, usize) -> Option<Vec<f32>>;

pub(super) struct Twin<'a> {
    checkpoint: &'a Checkpoint,
    stream: Stream,
    token_ids: &'a [u32],
    stages: BTreeSet<Stage>,
    routing: Option<GroupedRouting>,
    pub(super) dtype: DType,
}

impl<'a> Twin<'a> {
    /// `stages` have no gap.
    pub(super) fn new(checkpoint: &'a Checkpoint, token_ids: &'a [u32], stages: BTreeSet<Stage>) -> Result<Self> {
        // Not from the environment, whose settings are for the device under test.
        let stream = Stream::new(&Device::on_cpu(&Instance::new(Options::default().profile(Profile::Current)))?)?;
        let dtype = Loader::new(&stream, checkpoint)?.dtype();
        Ok(Self { checkpoint, stream, token_ids, stages, routing: GroupedRouting::of(checkpoint)?, dtype })
    }

    pub(super) fn routing(&self) -> Option<&GroupedRouting> {
        self.routing.as_ref()
    }

    pub(super) fn run(&self, anchors: &Anchors) -> Result<Trace> {
        self.trace(anchors, &|_, _| None, 0.0, 0)
    }

    /// `shake` is in roundoffs.
    fn trace(&self, anchors: &Anchors, choices: Choices, shake: f64, seed: u64) -> Result<Trace> {
        let route = Route {
            token_ids: self.token_ids,
            steps: &[self.token_ids.len()],
            stages: self.stages.clone(),
            isolated: BTreeSet::new(),
            fuses_stages: false,
            logits_from: 0,
        };
        let mut tracer = Tracer::new(anchors, choices, self.routing.is_some(), shake * roundoff(self.dtype), seed);
        drive::listen(&Loader::new(&self.stream, self.checkpoint)?, &route, &mut tracer, &mut |_, _| {})?;
        Ok(tracer.finish())
    }

    /// What rounding at every tap adds up to since the last anchor. `plain` is the run with these `anchors`.
    pub(super) fn floors(&self, anchors: &Anchors, plain: &Trace) -> Result<Noise> {
        let choices = |ids: &str, token| Some(plain.row(ids, token).to_vec());
        let inherited = self.spread(anchors, plain, &choices, SHAKE)?;
        let share = ONE_ROUNDING / (SHAKE.powi(2) + 2.0 * ONE_ROUNDING.powi(2)).sqrt();
        let floors = inherited.into_iter().map(|(name, errors)| {
            let own = ONE_ROUNDING * roundoff(self.dtype) * plain.roundings(&name).sqrt();
            (name, errors.map(|error| (share * error).hypot(own)))
        });
        Ok(floors.collect())
    }

    /// How far another sound run is from `plain`, if its rounding also decides the ties of the blocks in `open`.
    pub(super) fn floors_with_ties(&self, anchors: &Anchors, plain: &Trace, open: &BTreeSet<String>) -> Result<Noise> {
        let is_open = |ids: &str| block_of_ids(ids).is_some_and(|block| open.contains(block));
        // Any less would be rounded away.
        self.spread(anchors, plain, &|ids, token| (!is_open(ids)).then(|| plain.row(ids, token).to_vec()), 0.75)
    }

    /// The root mean square distance of shaken runs from `plain`.
    fn spread(&self, anchors: &Anchors, plain: &Trace, choices: Choices, shake: f64) -> Result<Noise> {
        let tokens = self.token_ids.len();
        let mut differences: HashMap<_, _> =
            plain.names().map(|name| (name, vec![Difference::default(); tokens])).collect();
        for seed in 0..DRAWS {
            let shaken = self.trace(anchors, choices, shake, seed)?;
            for (name, differences) in differences.iter_mut().filter(|(name, _)| !name.ends_with(EXPERT_IDS)) {
                for (token, sum) in differences.iter_mut().enumerate() {
                    *sum = sum.merge(Difference::between(shaken.row(name, token), plain.row(name, token)));
                }
            }
        }
        let margins =
            Vec::from_iter((0..tokens).map(|token| if plain.has_huge_value(token) { HUGE_VALUE_MARGIN } else { 1.0 }));
        Ok(differences.into_iter().map(|(name, tokens)| (name.into(), summary(&tokens, &margins))).collect())
    }
}

/// As in a dump, a token with a few huge values does not stand for all. What is not finite fails by itself.
fn summary(tokens: &[Difference], margins: &[f64]) -> [f64; 2] {
    let finite = |value: f64| if value.is_finite() { value } else { 0.0 };
    let squares =
        Vec::from_iter(tokens.iter().zip(margins).map(|(token, margin)| finite(token.relative_l2() * margin).powi(2)));
    let norms = || tokens.iter().map(Difference::expected_squared);
    let whole = norms().zip(&squares).map(|(norm, square)| norm * square).sum::<f64>() / norms().sum::<f64>();
    let typical = squares.iter().sum::<f64>() / squares.len() as f64;
    [finite(whole).max(typical), squares.into_iter().fold(0.0, f64::max)].map(f64::sqrt)
}
