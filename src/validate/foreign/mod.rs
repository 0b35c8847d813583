//! Other people's tensors as a reference. `docs/guide/other-tensors.md` describes the method.
//!
//! They hold any few taps and no floors. The twin completes them into a dump, so that the judge sees no difference.

mod held;
mod names;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use held::Held;

use super::drive::Stage;
use super::judge::roundoff;
use super::prompt::Prompt;
use super::reference::{Assembly, Dump, Floors};
use super::report::{Report, Verdict};
use super::tap::{EMBEDDING, block_of_ids, input_of_layer, split_name};
use super::tensors::Tensors;
use super::twin::{Noise, Twin};
use crate::Result;
use crate::checkpoint::Checkpoint;

/// transformers in 16 bits rounds about this many times for each time that the engine does.
const REFERENCE_ROUNDINGS: f64 = 2.0;
const NO_MODULE: &str = "is no golden dump, and has no tensor named after a module of this model, such as \
                         model.layers.0.mlp; name them so, or make a dump with scripts/dump_golden.py";

/// Which taps of a completed dump came from the file.
pub(super) struct Origin {
    /// What the file calls each of them.
    names: HashMap<String, String>,
    unused: Vec<String>,
    has_open_ties: bool,
}

/// Opens a golden dump, or completes other tensors into one that holds at least those of `layers` that they reach.
pub(super) fn open(
    path: &Path,
    checkpoint: &Checkpoint,
    prompt: Option<&Prompt>,
    layers: Option<&BTreeSet<usize>>,
) -> Result<(Dump, Option<Origin>)> {
    let tensors = Tensors::open(path)?;
    if !Dump::is_described_by(&tensors.metadata) {
        return complete(path, &tensors, checkpoint, prompt, layers).map(|(dump, origin)| (dump, Some(origin)));
    }
    if prompt.is_some() {
        return Err(tensors.refusal("is a golden dump, which has its own tokens; leave the prompt out".into()));
    }
    let dump = Dump::open(path)?;
    dump.check_model(checkpoint.config())?;
    Ok((dump, None))
}

fn complete(
    path: &Path,
    tensors: &Tensors,
    checkpoint: &Checkpoint,
    prompt: Option<&Prompt>,
    layers: Option<&BTreeSet<usize>>,
) -> Result<(Dump, Origin)> {
    let (config, mut held) = (checkpoint.config(), Held::new(tensors, checkpoint)?);
    let is_chosen =
        |module: &str| layers.is_none_or(|layers| split_name(module).is_some_and(|(n, _)| layers.contains(&n)));
    let nothing_to_check = || match layers {
        None => tensors.refusal(NO_MODULE.into()),
        Some(_) => tensors.refusal("has no tensor of the chosen layers; choose others, or none".into()),
    };
    let modules = held.modules.keys().filter(|module| is_chosen(module));
    let last = modules.filter_map(|module| stage_of(module)).max().ok_or_else(nothing_to_check)?;
    if matches!(last, Stage::Layer(layer) if layer >= config.num_layers) {
        return Err(
            tensors.refusal(format!("is of a model with more than {} layers; check --model", config.num_layers))
        );
    }
    let token_ids = held.token_ids(prompt)?;

    // The layers before the chosen ones need not run if their result is there.
    let first_chosen = layers.and_then(|layers| layers.first().copied());
    let input = first_chosen.map(input_of_layer).filter(|input| held.modules.contains_key(input));
    let first = first_chosen.filter(|_| input.is_some()).map_or(Stage::Embedding, Stage::Layer);
    if let Some(input) = &input {
        held.take(input, token_ids.len(), &[config.hidden_size])?;
    }
    let last = layers.and_then(|layers| layers.last()).map_or(last, |&layer| Stage::Layer(layer)).max(Stage::Layer(0));
    let stages: BTreeSet<_> = Stage::all(config.num_layers).filter(|stage| (first..=last).contains(stage)).collect();
    let twin = Twin::new(checkpoint, &token_ids, stages.clone())?;

    let start = held.values.clone();
    let free = twin.run(&start)?;
    free.names().try_for_each(|tap| held.take(tap, token_ids.len(), free.shape(tap).unwrap_or_default()))?;
    if !held.values.keys().any(|tap| is_chosen(tap)) {
        return Err(nothing_to_check());
    }
    let reference_share = held.narrow_type().map_or(0.0, |dtype| roundoff(dtype) / roundoff(twin.dtype));
    let both_runs = (1.0 + REFERENCE_ROUNDINGS * reference_share.powi(2)).sqrt();
    let scaled =
        |noise: Noise| Noise::from_iter(noise.into_iter().map(|(tap, floors)| (tap, floors.map(|x| x * both_runs))));
    let mut accumulated = scaled(twin.floors(&start, &free)?);
    let anchored = twin.run(&held.values)?;
    let mut isolated = scaled(twin.floors(&held.values, &anchored)?);
    let (anchored, open) = twin.settle_ties(&held.values, anchored, &isolated)?;
    if !open.is_empty() {
        raise(&mut isolated, &twin.floors_with_ties(&held.values, &anchored, &open)?);
        raise(&mut accumulated, &twin.floors_with_ties(&start, &free, &open)?);
    }

    let (unused, inputs) =
        (held.unused(), start.into_iter().map(|(tap, values)| (tap, vec![config.hidden_size], values)));
    let taps = inputs.chain(anchored.into_taps()).map(|(name, shape, own)| {
        let [[isolated, isolated_worst_token], [accumulated, accumulated_worst_token]] =
            [&isolated, &accumulated].map(|noise| noise.get(&name).copied().unwrap_or_default());
        let values = held.values.remove(&name).unwrap_or(own);
        (Floors { name, isolated, isolated_worst_token, accumulated, accumulated_worst_token }, shape, values)
    });
    let assembly = Assembly {
        taps: taps.collect(),
        token_ids: &token_ids,
        layers: (0..config.num_layers).filter(|&layer| stages.contains(&Stage::Layer(layer))).collect(),
        noise_dtype: twin.dtype,
        routing: twin.routing(),
        producer: format!("{}, computed in {}", tensors.kind, held.narrow_type().unwrap_or(crate::acl::DType::F32)),
    };
    Ok((assembly.into_dump(path, config)?, Origin { names: held.names, unused, has_open_ties: !open.is_empty() }))
}

/// `None` for what is no module's output, such as the tokens or a weight.
fn stage_of(module: &str) -> Option<Stage> {
    match split_name(module) {
        Some((layer, _)) => (!module.ends_with(".weight")).then_some(Stage::Layer(layer)),
        None if module == EMBEDDING => Some(Stage::Embedding),
        None => (module != names::TOKEN_IDS).then_some(Stage::Head),
    }
}

fn raise(floors: &mut Noise, others: &Noise) {
    for (tap, floors) in floors {
        *floors = [0, 1].map(|index| floors[index].max(others[tap][index]));
    }
}

impl Origin {
    pub(super) fn holds(&self, tap: &str) -> bool {
        self.names.contains_key(tap)
    }

    /// Gives the file's taps its names, and leaves the others in `report` only if there is something to say of them.
    pub(super) fn relabel(&self, report: &mut Report) {
        let held = report.taps.iter().filter(|tap| self.holds(&tap.name)).count();
        report.taps.retain_mut(|tap| {
            if let Some(name) = self.names.get(&tap.name) {
                tap.name.clone_from(name);
                return true;
            }
            // The twin's values follow the file's wherever it has some, so no one run accumulates to them.
            if block_of_ids(&tap.name).is_none() && tap.isolated.is_some() {
                tap.accumulated = None;
            }
            tap.verdict() != Verdict::Passed
        });
        report.notes.push(format!(
            "Taps compared with the file: {held}. The others are compared with the CPU device, and listed if they fail or tie."
        ));
        if self.has_open_ties {
            report.notes.push(
                "Too many experts tie between the file's tensors to try each, so the floors include what ties do. Save \
                 each layer's `mlp` for a stricter check."
                    .into(),
            );
        }
        report.unused.clone_from(&self.unused);
    }
}
