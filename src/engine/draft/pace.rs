//! Chooses the length of drafts that yields the most tokens a second, from how often guesses have been right and how long
//! steps have taken. That length may be 0.

use std::time::Duration;

/// A rate is that of about so many of the latest trials.
const WINDOW: f64 = 32.0;
/// What a guess that has never been tried is expected to yield, if those before it were right.
const PRIOR_RATE: f64 = 0.7;
/// What a guess is taken to add to a step until that is measured, and at least. It is low, so that it seldom decides.
const PRIOR_COST: f64 = 0.05;
/// A lone sequence that drafts well keeps every guess that is at least this likely to be accepted.
const SURE_RATE: f64 = 0.8;
/// First guesses that are right less often are worth no step, nor even the upkeep of a head's cache.
const HOPELESS_RATE: f64 = 0.1;
/// Drafts go on until so many have been tried. A head that is given up gets gaps in its cache, and may not guess well
/// again, so a few early misses must not decide.
const LEAST_TRIALS: usize = 24;

/// A probe tries another length for two steps, since the first may capture a graph or wait for the one before.
const PROBE_STEPS: usize = 2;
/// The steps between probes double from the first of these to the second.
const FIRST_INTERVAL: usize = 4;
const LAST_INTERVAL: usize = 64;

/// The share of trials that went well, with older ones fading.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Rate {
    right: f64,
    tried: f64,
}

impl Rate {
    pub fn add(&mut self, right: usize, tried: usize) {
        let kept = (1.0 - 1.0 / WINDOW).powf(tried as f64);
        *self = Self { right: self.right * kept + right as f64, tried: self.tried * kept + tried as f64 };
    }

    /// As if there had also been `weight` trials at the rate `prior`.
    pub fn with_prior(self, prior: f64, weight: f64) -> f64 {
        (self.right + prior * weight) / (self.tried + weight)
    }
}

/// An engine's choice of how long drafts may be.
#[derive(Debug)]
pub(in super::super) struct Pace {
    /// For each place in a draft, how often it was right when those before it were. A sequence without a draft is a
    /// miss here, since it gains nothing from the step's extra time.
    rates: Vec<Rate>,
    /// Of the drafts that were made.
    first_guesses: Rate,
    trials: usize,
    /// By the logarithm of the number of sequences.
    loads: Vec<Load>,
    is_fixed: bool,
}

/// What is known of steps with about so many sequences.
///
/// Their time drifts with the contexts and the machine. So it is kept as a level, which the usual steps follow, times a
/// cost for each length, which a probe measures against the steps just before it.
#[derive(Clone, Debug)]
struct Load {
    level: Option<f64>,
    costs: Vec<Option<f64>>,
    best: usize,
    /// Steps since the last probe ended, and how many there are to be.
    since_probe: usize,
    interval: usize,
    probes: usize,
}

impl Pace {
    /// If it `is_fixed`, drafts always have `max_draft` tokens, so that no step depends on a clock.
    pub fn new(max_draft: usize, is_fixed: bool) -> Self {
        let rates = vec![Rate::default(); max_draft];
        Self { rates, first_guesses: Rate::default(), trials: 0, loads: Vec::new(), is_fixed }
    }

    /// The longest draft for the next step, which has so many `sequences`. It is called once a step.
    pub fn depth(&mut self, sequences: usize, is_lone_and_good: bool) -> usize {
        let most = self.rates.len();
        if self.is_fixed || most == 0 {
            return most;
        }
        let mut chance = 1.0;
        let (mut yields, mut sure) = (vec![1.0], 0);
        for (place, rate) in self.rates.iter().enumerate() {
            chance *= rate.with_prior(PRIOR_RATE, 1.0);
            yields.push(yields[place] + chance);
            sure += usize::from(chance >= SURE_RATE);
        }
        let allowed = if is_lone_and_good { sure.max(1) } else { usize::from(self.trials < LEAST_TRIALS) }..=most;
        // Noise in the times must not make drafts look free, or keep hopeless ones going.
        let candidates = if self.is_hopeful() { allowed.clone() } else { *allowed.start()..=*allowed.start() };
        let load = self.load(sequences);
        let least_cost = |depth: usize| load.cost(0) * (1.0 + PRIOR_COST * depth as f64);
        let speed = |depth: &usize| yields[*depth] / load.cost(*depth).max(least_cost(*depth));
        let best = candidates.max_by(|a, b| speed(a).total_cmp(&speed(b))).unwrap_or(most);
        load.best = best;

        let others: Vec<_> = [0, best.saturating_sub(1), best + 1]
            .into_iter()
            .filter(|depth| *depth != best && allowed.contains(depth))
            .collect();
        load.next_probe().and_then(|probe| others.get(probe % others.len().max(1)).copied()).unwrap_or(best)
    }

    /// Whether the next step of so many `sequences` may have drafts, as far as that can be told now.
    pub fn may_draft(&mut self, sequences: usize) -> bool {
        !self.rates.is_empty() && (self.is_fixed || self.load(sequences).may_draft())
    }

    /// Whether a head should keep its cache whole although no draft is asked of it.
    pub fn is_hopeful(&self) -> bool {
        self.trials < LEAST_TRIALS || self.first_guesses.with_prior(PRIOR_RATE, 1.0) >= HOPELESS_RATE
    }

    /// Takes how many guesses were `accepted` for each sequence of a step whose drafts could have `depth` tokens, or
    /// `None` if it had no draft.
    pub fn record_drafts(&mut self, depth: usize, accepted: &[Option<usize>]) {
        let reached = |place| accepted.iter().filter(|accepted| accepted.unwrap_or(0) >= place).count();
        let tried = accepted.iter().flatten().count();
        self.first_guesses.add(reached(1), tried);
        self.trials += tried;
        for (place, rate) in self.rates[..depth].iter_mut().enumerate() {
            rate.add(reached(place + 1), reached(place));
        }
    }

    /// Takes the time of a step that held no prompt.
    pub fn record_time(&mut self, sequences: usize, depth: usize, time: Duration) {
        if !self.rates.is_empty() {
            self.load(sequences).record(depth, time.as_secs_f64().max(1e-9));
        }
    }

    fn load(&mut self, sequences: usize) -> &mut Load {
        let (index, most) = (sequences.max(1).ilog2() as usize, self.rates.len());
        while self.loads.len() <= index {
            let costs = vec![None; most + 1];
            self.loads.push(Load {
                level: None,
                costs,
                best: most,
                since_probe: 0,
                interval: FIRST_INTERVAL,
                probes: 0,
            });
        }
        &mut self.loads[index]
    }
}

impl Load {
    /// Between two measured lengths, it is on the line through them.
    fn cost(&self, depth: usize) -> f64 {
        let measured = |at: usize| self.costs[at].map(|cost| (at as f64, cost));
        let (below, above) = ((0..=depth).rev().find_map(measured), (depth..self.costs.len()).find_map(measured));
        let (depth, prior) = (depth as f64, |depth: f64| 1.0 + PRIOR_COST * depth);
        match (below, above) {
            (Some((low, from)), Some((high, to))) if low < high => from + (to - from) * (depth - low) / (high - low),
            (Some((at, cost)), _) | (_, Some((at, cost))) => cost * prior(depth) / prior(at),
            (None, None) => prior(depth),
        }
    }

    fn record(&mut self, depth: usize, seconds: f64) {
        // One step that the host was slow to serve says little.
        let towards = |old: f64, new: f64, weight: f64| old + weight * (new.min(2.0 * old) - old);
        match (self.level, self.costs[depth]) {
            (None, _) => (self.level, self.costs[depth]) = (Some(seconds), Some(1.0)),
            (Some(level), None) => self.costs[depth] = Some(seconds / level),
            (Some(level), Some(cost)) if depth == self.best => self.level = Some(towards(level, seconds / cost, 0.3)),
            (Some(level), Some(cost)) => self.costs[depth] = Some(towards(cost, seconds / level, 0.5)),
        }
    }

    /// Counts a step, and gives the number of the probe that it belongs to, if any.
    fn next_probe(&mut self) -> Option<usize> {
        self.since_probe += 1;
        let probe = (self.since_probe > self.interval).then_some(self.probes);
        if self.since_probe == self.interval + PROBE_STEPS {
            (self.since_probe, self.interval) = (0, LAST_INTERVAL.min(2 * self.interval));
            self.probes += 1;
        }
        probe
    }

    fn may_draft(&self) -> bool {
        self.best > 0 || self.since_probe >= self.interval
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};

    use super::*;
    use crate::engine::draft::Drafter;

    /// Runs `steps` on a device whose time doubles meanwhile, and jitters. Returns the speed as a multiple of that
    /// without drafts, and the lengths chosen.
    fn simulate(pace: &mut Pace, sequences: usize, rate: f64, guess_cost: f64, steps: usize) -> (f64, Vec<usize>) {
        let (mut random, mut own) = (rand_chacha::ChaCha8Rng::seed_from_u64(1), Drafter::new(4, true));
        let (mut tokens, mut time, mut depths) = (0, 0.0, Vec::new());
        for step in 0..steps {
            let depth = pace.depth(sequences, sequences == 1 && own.drafts_well());
            let mut accept = |_| (0..depth).take_while(|_| random.random_bool(rate)).count();
            let accepted: Vec<_> = (0..sequences).map(&mut accept).collect();
            let cost = 1.0 + guess_cost * depth as f64;
            let seconds = 0.01 * cost * (1.0 + step as f64 / steps as f64) * random.random_range(0.95..1.05);
            pace.record_drafts(depth, &Vec::from_iter(accepted.iter().map(|&count| (depth > 0).then_some(count))));
            pace.record_time(sequences, depth, Duration::from_secs_f64(seconds));
            if depth > 0 {
                own.record(depth, accepted[0]);
            }
            (tokens, time) = (tokens + sequences + accepted.iter().sum::<usize>(), time + cost);
            depths.push(depth);
        }
        (tokens as f64 / sequences as f64 / time, depths)
    }

    #[test]
    fn the_speed_is_near_that_of_the_best_length() {
        for (sequences, rate, guess_cost) in
            [(1, 0.0, 0.5), (1, 0.3, 0.5), (1, 0.7, 0.1), (64, 0.7, 0.9), (64, 0.6, 0.3), (64, 0.9, 0.1), (8, 0.0, 0.2)]
        {
            let speed = |depth: i32| {
                (0..=depth).map(|place| f64::powi(rate, place)).sum::<f64>() / (1.0 + guess_cost * f64::from(depth))
            };
            let best = (0..=4).map(speed).fold(0.0, f64::max);
            let (got, _) = simulate(&mut Pace::new(4, false), sequences, rate, guess_cost, 600);
            assert!(got > 0.9 * best, "{got} of {best} for {sequences} at {rate} and {guess_cost}");
        }
    }

    #[test]
    fn a_lone_sequence_that_drafts_well_goes_on_whatever_it_costs_and_whatever_came_before() {
        let mut pace = Pace::new(4, false);
        simulate(&mut pace, 1, 0.0, 2.0, LEAST_TRIALS);
        let (_, depths) = simulate(&mut pace, 1, 0.0, 2.0, 300);
        assert!(depths.iter().filter(|&&depth| depth == 0).count() > 270 && !pace.is_hopeful());
        assert!(!simulate(&mut pace, 1, 0.85, 2.0, 600).1.contains(&0));
    }

    #[test]
    fn wrong_drafts_stop_even_if_the_clock_says_that_they_save_time() {
        let (_, depths) = simulate(&mut Pace::new(4, false), 1, 0.0, -0.1, LEAST_TRIALS + 300);
        assert!(depths[LEAST_TRIALS..].iter().filter(|&&depth| depth > 0).count() < 30, "{depths:?}");
    }

    #[test]
    fn a_head_that_begins_badly_is_not_given_up() {
        let mut pace = Pace::new(4, false);
        let (_, depths) = simulate(&mut pace, 1, 0.0, 0.3, 20);
        assert!(!depths.contains(&0) && pace.is_hopeful(), "{depths:?}");
    }

    #[test]
    fn sequences_without_a_draft_pause_drafts_but_not_the_head() {
        let (mut pace, mut accepted) = (Pace::new(4, false), [None; 64]);
        accepted[0] = Some(4);
        (0..LEAST_TRIALS).for_each(|_| pace.record_drafts(4, &accepted));
        assert_eq!((pace.depth(64, false), pace.is_hopeful()), (0, true));
    }

    #[test]
    fn drafts_resume_when_they_pay_again_and_each_batch_size_has_its_own_times() {
        let mut pace = Pace::new(4, false);
        assert!(simulate(&mut pace, 64, 0.1, 0.3, 200).0 < 1.0);
        assert!(simulate(&mut pace, 64, 0.9, 0.3, 600).0 > 1.6);
        assert!(simulate(&mut pace, 256, 0.9, 1.5, 600).0 > 0.95);
        assert!(simulate(&mut pace, 64, 0.9, 0.3, 50).0 > 1.7);
        assert_eq!(simulate(&mut Pace::new(4, true), 64, 0.0, 1.0, 50).1, [4; 50]);
    }
}
