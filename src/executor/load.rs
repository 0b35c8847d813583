//! A rank's start: agree on the job, make the communicator, load the weights and size the cache.

use std::collections::HashSet;
use std::sync::Arc;

use hmac_sha256::Hash;

use super::{Executor, Order, Sizing};
use crate::Result;
use crate::acl::{MemoryInfo, Stream};
use crate::checkpoint::Checkpoint;
use crate::group::{Cores, Group, out_of_step};
use crate::layers::CacheSize;
use crate::model::{BLOCK_SIZE, Model, Sharding};
use crate::tuner::Tuner;
use crate::weights::Loader;

/// How much of each tensor goes into the weights' fingerprint, and of how many evenly spaced tensors.
const SAMPLED_BYTES: usize = 256;
const SAMPLED_TENSORS: usize = 256;

/// The builder's settings that every rank needs.
#[derive(Clone, Copy)]
pub(crate) struct LoadOptions {
    pub expert_parallel: bool,
    pub deterministic: bool,
    pub eager: bool,
    /// Only rank 0's counts.
    pub sizing: Sizing,
}

/// What one rank is to load, and where.
pub(crate) struct RankSetup {
    pub stream: Stream,
    pub checkpoint: Arc<Checkpoint>,
    pub options: LoadOptions,
    /// For the thread that runs its steps.
    pub cores: Cores,
}

impl Executor {
    /// Loads this rank's part of the model, and returns once every rank has.
    pub fn load(setup: RankSetup, group: &Arc<Group<Order>>, progress: &mut dyn FnMut(u64, u64)) -> Result<Self> {
        let RankSetup { stream, checkpoint, options, .. } = &setup;
        if options.deterministic {
            stream.device().set_deterministic()?;
        }
        let sizing = agree(group, &setup)?;
        let before = stream.device().memory()?;
        // HCCL waits only minutes for a rank to join, and loading can take longer, so this comes first.
        let sharding = group.connect(stream)?.map(|all| Sharding::new(all).expert_parallel(options.expert_parallel));
        stream.stop_on_fault()?;
        // The CPU device's times say nothing of a card's, and a timed choice can differ from run to run.
        let timed_on = Some(stream.device().clone()).filter(|device| device.is_card() && !options.deterministic);
        let voters = group.clone();
        let tuner = Tuner::new(timed_on, move |number| voters.minimum(number));
        let loader = Loader::new(stream, checkpoint)?.sharded(sharding)?.tuned_by(tuner);
        let model = if sizing.head_is_optional && checkpoint.config().draft.is_some() {
            load_head_if_room(loader, sizing, before, group, progress)?
        } else {
            Model::load_with(loader, progress)?
        };
        let free = stream.device().memory()?.free;
        let sizing = sizing.after_weights(before, free).fitted(&model, free);
        let max_step_tokens = group.minimum(sizing.max_step_tokens)?;
        let sizing = sizing.with_step_tokens(max_step_tokens);
        let CacheSize { blocks, slots } = sizing.cache_size(&model)?;
        let size = CacheSize { blocks: group.minimum(blocks)?, slots: group.minimum(slots)? };
        let overrides = checkpoint.overrides().clone();
        let with_states = if checkpoint.config().linear.is_some() { size.slots } else { usize::MAX };
        let mut executor = Self { overrides, max_step_tokens, ..Self::new(model, size, !options.eager, group)? }
            .with_mixed_graphs(group.all(sizing.has_mixed_graphs)?);
        // The built-in device's replays are held to eager steps by the tests.
        if group.all(stream.device().is_installed_cann())? {
            executor.replayer.try_out(&executor.model, group)?;
        }
        executor.with_graphs_ready(sizing.max_batch.min(sizing.max_step_tokens).min(with_states))
    }
}

/// The model, with its draft head if that leaves every rank the blocks that were asked for, or else a whole context's.
fn load_head_if_room(
    loader: Loader,
    sizing: Sizing,
    before: MemoryInfo,
    group: &Group<Order>,
    progress: &mut dyn FnMut(u64, u64),
) -> Result<Model> {
    let (layers, weights_fit) = (0..loader.config().num_layers, group.all(Model::fits_with_draft_head(&loader)?)?);
    let mut model = Model::load_range(loader, layers, weights_fit, progress)?;
    let free = model.stream().device().memory()?.free;
    let needed = sizing.kv_blocks.unwrap_or(model.config().max_context.div_ceil(BLOCK_SIZE));
    let cache = sizing.after_weights(before, free).fitted(&model, free).cache_size(&model);
    if !group.all(weights_fit && cache.is_ok_and(|cache| cache.blocks >= needed))? {
        model.drop_draft_head()?;
        if group.rank() == 0 {
            tracing::warn!(
                "the model's MTP layer would take memory that the cache needs, so drafts come from lookup; to use it, \
                 lower --max-model-len or --kv-blocks, or give --draft-method mtp"
            );
        }
    }
    Ok(model)
}

/// Checks that all ranks run the same thing, and returns rank 0's sizing once they all have the model at hand.
fn agree(group: &Group<Order>, setup: &RankSetup) -> Result<Sizing> {
    group.agree(|| identity(setup))?;
    let mut sizing = setup.options.sizing;
    group.broadcast(|| Order::Load(sizing));
    if group.rank() > 0 {
        let Some(Order::Load(leaders)) = group.next_broadcast()? else { return Err(out_of_step()) };
        sizing = leaders;
    }
    group.all(true)?;
    Ok(sizing)
}

/// What must be the same in every process. The version is first, since the rest may differ in form if that does.
fn identity(RankSetup { stream, checkpoint, options, .. }: &RankSetup) -> Result<Vec<(String, String)>> {
    let identity = [
        ("version", concat!(env!("CARGO_PKG_VERSION"), " (", env!("ASCEND_LLM_COMMIT"), ")").into()),
        ("device", if stream.device().is_card() { "an NPU" } else { "the CPU" }.into()),
        ("max_model_len", checkpoint.config().max_context.to_string()),
        ("draft head", checkpoint.config().draft_name().into()),
        ("config's fingerprint", digest(Hash::hash(format!("{:?}", checkpoint.config()).as_bytes()))),
        ("weights' fingerprint", weights_fingerprint(checkpoint)?),
        ("expert_parallel", options.expert_parallel.to_string()),
        ("deterministic", options.deterministic.to_string()),
        ("eager", options.eager.to_string()),
    ];
    Ok(identity.map(|(name, value): (&str, String)| (name.into(), value)).into())
}

/// Two fine-tunes of one model differ in nothing but their values, so a few of those are read.
pub(super) fn weights_fingerprint(checkpoint: &Checkpoint) -> Result<String> {
    let weights = checkpoint.weights();
    let mut sample = Hash::new();
    sample.update(weights.total_bytes().to_le_bytes());
    for name in sampled(weights.names()) {
        let bytes = weights.get(name)?.bytes();
        sample.update(name);
        sample.update(&bytes[..bytes.len().min(SAMPLED_BYTES)]);
    }
    Ok(digest(sample.finalize()))
}

/// Evenly spaced names, and the first of each kind: nearly all are experts', and a fine-tune may leave those alone.
fn sampled<'a>(names: impl ExactSizeIterator<Item = &'a str>) -> Vec<&'a str> {
    let (step, mut kinds) = (names.len() / SAMPLED_TENSORS + 1, HashSet::new());
    let kind = |name: &str| name.replace(|symbol: char| symbol.is_ascii_digit(), "");
    names.enumerate().filter(|&(index, name)| kinds.insert(kind(name)) || index % step == 0).map(|it| it.1).collect()
}

fn digest(hash: [u8; 32]) -> String {
    hash[..8].iter().map(|byte| format!("{byte:02x}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fingerprint_samples_every_kind_of_tensor() {
        let mut names: Vec<_> = (0..10_000).map(|expert| format!("layers.0.experts.{expert}.weight")).collect();
        names.insert(1, "layers.0.q_proj.weight".into());
        let sample = sampled(names.iter().map(String::as_str));
        assert!(sample.contains(&"layers.0.q_proj.weight") && sample.len() <= SAMPLED_TENSORS + 1);
    }
}
