//! Models divided among ranks, held to the same bound against transformers as one device.

use std::path::Path;

use acl_cpu::{Instance, Options, Profile};
use ascend_llm::acl::{AbortSignal, Communicator, Device, RootInfo, Stream};
use ascend_llm::checkpoint::{Checkpoint, Config};
use ascend_llm::model::{BLOCK_SIZE, Batch, Model, Sharding};

use crate::checkpoint_fixture::Folder;
use crate::quantised_fixture::Files;
use crate::random_model::random_model;
use crate::{accuracy, common, validate};

/// Ends the other ranks' waits if this one fails an assertion.
struct AbortOnPanic<'a>(&'a AbortSignal);

impl Drop for AbortOnPanic<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.abort();
        }
    }
}

/// Runs `work` on a thread for each device.
pub fn on_ranks<T: Send>(devices: &[Device], work: impl Fn(&Stream, Sharding) -> T + Sync) -> Vec<T> {
    let (root, abort) = (RootInfo::new(&devices[0]).unwrap(), AbortSignal::new());
    let run = &|rank: usize| {
        let stream = Stream::new(&devices[rank]).unwrap();
        stream.set_abort_signal(&abort).unwrap();
        let _guard = AbortOnPanic(&abort);
        work(&stream, Sharding::new(Communicator::new(&devices[rank], &root, rank, devices.len()).unwrap()))
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..devices.len()).map(|rank| scope.spawn(move || run(rank))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

pub fn load(stream: &Stream, checkpoint: &Checkpoint, sharding: Sharding) -> Model {
    let mut last = (0, 1);
    let model = Model::load_sharded(stream, checkpoint, sharding, &mut |done, total| last = (done, total)).unwrap();
    assert_eq!(last.0, last.1, "the fit check counts other bytes than are loaded");
    model
}

pub fn check(dir: &Path, reference: &Path, longest: usize, ranks: usize, expert_parallel: bool, options: Options) {
    let checkpoint = Checkpoint::open(dir).unwrap();
    let label = format!("{}, {ranks} ranks, expert parallel {expert_parallel}", dir.file_name().unwrap().display());
    common::with_cpu_devices(options, ranks, |devices, _| {
        on_ranks(devices, |stream, sharding| {
            let model = load(stream, &checkpoint, sharding.expert_parallel(expert_parallel));
            accuracy::check_model(&model, reference, longest, &label);
        })
    });
}

/// Leaves the one long prompt to the random models, to stay quick.
fn check_tiny(ranks: usize, expert_parallel: bool, options: Options) {
    let reference = common::repository_path("test-data/reference/tiny-qwen3-moe.json");
    check(Path::new(common::TINY), &reference, 2 * BLOCK_SIZE, ranks, expert_parallel, options);
}

/// Every token's logits, from one step.
pub fn logits(model: &Model, tokens: &[u32]) -> Vec<f32> {
    let mut batch = Batch::new();
    batch.push(tokens, 0, &[0], tokens.len());
    let logits = model.logits(&model.forward(&batch, &mut model.new_cache(1).unwrap()).unwrap()).unwrap();
    assert!(logits.is_contiguous() && logits.shape() == [tokens.len(), model.config().vocab_size], "{logits}");
    logits.to_f32().unwrap()
}

/// The tiny model has two key-value heads, so four ranks hold copies.
#[test]
fn tensor_parallel_ranks_agree_with_transformers() {
    check_tiny(2, false, common::strict_options().strict(false));
    check_tiny(4, false, common::strict_options());
}

#[test]
fn expert_parallel_ranks_agree_with_transformers() {
    check_tiny(2, true, common::strict_options());
    check_tiny(4, true, common::strict_options().strict(false));
}

#[test]
fn ranks_agree_with_transformers_on_cann_8_1() {
    check_tiny(2, false, common::strict_options().profile(Profile::Cann8_1));
    check_tiny(4, true, common::strict_options().profile(Profile::Cann8_1));
}

/// One token has two experts, so in each layer at least two of four ranks have nothing to compute.
#[test]
fn ranks_whose_experts_get_no_token_add_nothing() {
    let checkpoint = Checkpoint::open(common::TINY).unwrap();
    let token = validate::values::<u32>(validate::GOLDEN, "token_ids")[0];
    let expected = &validate::values::<f32>(validate::GOLDEN, "lm_head")[..checkpoint.config().vocab_size];
    let device = common::device();
    let alone = Model::load(&Stream::new(&device).unwrap(), &checkpoint, &mut |_, _| {}).unwrap();
    let noise = common::relative_l2(&logits(&alone, &[token]), expected);
    for profile in [Profile::Current, Profile::Cann8_1] {
        let results = common::with_cpu_devices(common::strict_options().profile(profile), 4, |devices, _| {
            on_ranks(devices, |stream, ranks| logits(&load(stream, &checkpoint, ranks.expert_parallel(true)), &[token]))
        });
        assert!(results.iter().all(|result| *result == results[0]));
        assert!(common::relative_l2(&results[0], expected) <= 2.0 * noise, "{profile}");
    }
}

/// Pruning leaves such counts. Every token goes to all experts, so one that no rank holds, or two do, shows.
#[test]
fn experts_that_the_ranks_do_not_divide_are_shared_unevenly() {
    let read = |name| std::fs::read(Path::new(common::TINY).join(name)).unwrap();
    let (file, mut pruned) = (read("model.safetensors"), Files::default());
    for (name, tensor) in safetensors::SafeTensors::deserialize(&file).unwrap().iter() {
        if name.ends_with("mlp.gate.weight") {
            pruned.put(name.into(), tensor.dtype(), &[7, 128], &tensor.data()[..7 * 128 * 2]);
        } else if !name.contains("experts.7.") {
            pruned.put(name.into(), tensor.dtype(), tensor.shape(), tensor.data());
        }
    }
    let model = Folder::new();
    pruned.write(&model, "model.safetensors");
    model.write("config.json", read("config.json"));
    for key in ["num_experts", "num_local_experts", "num_experts_per_tok"] {
        common::edit_config(model.path(), key, 7);
    }
    let (checkpoint, tokens, device) = (Checkpoint::open(model.path()).unwrap(), [5, 80, 300], common::device());
    let expected = logits(&Model::load(&Stream::new(&device).unwrap(), &checkpoint, &mut |_, _| {}).unwrap(), &tokens);
    for (ranks, profile) in [(2, Profile::Current), (4, Profile::Current), (4, Profile::Cann8_1)] {
        let results = common::with_cpu_devices(common::strict_options().profile(profile), ranks, |devices, _| {
            on_ranks(devices, |stream, ranks| logits(&load(stream, &checkpoint, ranks.expert_parallel(true)), &tokens))
        });
        let error = common::relative_l2(&results[0], &expected);
        assert!(error < 0.02, "{ranks} ranks, {profile}: {error}");
    }
}

#[test]
fn a_vocabulary_that_does_not_divide_keeps_its_size_and_order() {
    let folder = random_model(101, 1.0);
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    let device = common::device();
    let alone = Model::load(&Stream::new(&device).unwrap(), &checkpoint, &mut |_, _| {}).unwrap();
    for tokens in [&[100][..], &[0, 50, 51, 100]] {
        let results = common::with_cpu_devices(common::strict_options(), 2, |devices, _| {
            on_ranks(devices, |stream, sharding| logits(&load(stream, &checkpoint, sharding), tokens))
        });
        assert_eq!(results[0], results[1]);
        // A few roundings of bf16. One misplaced logit would be 0.07 or more.
        let error = common::relative_l2(&results[0], &logits(&alone, tokens));
        assert!(error < 0.02, "{error}");
    }
}

#[test]
fn a_decode_step_costs_two_sums_a_layer_and_no_more_operators() {
    let checkpoint = Checkpoint::open(common::TINY).unwrap();
    let cost = |ranks: usize, expert_parallel: bool| {
        let totals = |steps| {
            let options = common::strict_options().profile(Profile::Current);
            common::with_cpu_devices(options, ranks, |devices, instance: &Instance| {
                on_ranks(devices, |stream, sharding| {
                    let model = load(stream, &checkpoint, sharding.expert_parallel(expert_parallel));
                    (0..steps).for_each(|_| drop(logits(&model, &[7])));
                });
                let counters = instance.counters();
                [counters.operator_launches, counters.hidden_copies, counters.collective_calls]
            })
        };
        let (before, after) = (totals(0), totals(1));
        [0, 1, 2].map(|index| (after[index] - before[index]) / ranks as u64)
    };
    let [operators, copies, 0] = cost(1, false) else { panic!("one rank calls a collective") };
    // Besides the layers', a sum for the embedding and a gather for the logits.
    let collectives = 2 * checkpoint.config().num_layers as u64 + 2;
    assert_eq!([cost(4, false), cost(4, true)], [[operators, copies, collectives]; 2]);
}

#[test]
fn a_rank_holds_only_its_share() {
    let checkpoint = Checkpoint::open(common::TINY).unwrap();
    let sizes = |ranks| {
        common::with_cpu_devices(common::strict_options(), ranks, |devices, _| {
            on_ranks(devices, |stream, sharding| {
                let mut loaded = 0;
                let model = Model::load_sharded(stream, &checkpoint, sharding, &mut |done, _| loaded = done).unwrap();
                (loaded, model.cache_block_bytes())
            })[0]
        })
    };
    let [(whole, block), (half, half_block), (_, copied_block)] = [1, 2, 4].map(sizes);
    assert_eq!(whole, checkpoint.weights().total_bytes());
    assert!(half * 100 < whole * 51, "{half} of {whole}");
    assert_eq!([half_block, copied_block], [block / 2; 2]);
}

#[test]
fn sizes_that_do_not_divide_are_refused_with_the_counts_that_would() {
    let tiny = Checkpoint::open(common::TINY).unwrap().config().clone();
    let refusal = |edit: fn(&mut Config), ranks, expert_parallel| {
        let mut config = tiny.clone();
        edit(&mut config);
        Sharding::check(&config, ranks, expert_parallel).unwrap_err().to_string()
    };
    for (message, size, counts) in [
        (refusal(|_| {}, 3, false), "4 attention heads cannot be divided among 3 ranks", ": 1, 2, 4"),
        (refusal(|_| {}, 0, false), "among 0 ranks", ": 1, 2, 4"),
        (refusal(|c| (c.num_heads, c.num_kv_heads) = (12, 3), 2, false), "3 key-value heads", ": 1"),
        (refusal(|c| c.moe.as_mut().unwrap().expert_width = 6, 4, false), "expert width of 6", ": 1, 2"),
        (refusal(|c| c.moe.as_mut().unwrap().num_experts = 3, 4, true), "3 experts", ": 1, 2"),
        (refusal(|c| (c.moe, c.intermediate_size) = (None, 6), 4, false), "MLP width of 6", ": 1, 2"),
        (refusal(|c| c.moe = None, 2, true), "dense", "turn it off"),
    ] {
        assert!(message.contains(size) && message.ends_with(counts), "{message}");
    }
}

/// `moe` has 8 heads, 2 key-value heads, 8 experts and a vocabulary of 509.
#[test]
#[ignore = "needs the output of scripts/make_random_models.py in ASCEND_LLM_RANDOM_MODELS"]
fn the_random_moe_agrees_with_transformers_on_2_4_and_8_ranks() {
    let dir = common::random_models().into_iter().find(|dir| dir.ends_with("moe")).unwrap();
    for (ranks, expert_parallel) in [2, 4, 8].into_iter().flat_map(|ranks| [(ranks, false), (ranks, true)]) {
        for profile in [Profile::Current, Profile::Cann8_1] {
            let options = common::strict_options().profile(profile);
            check(&dir, &dir.join("reference.json"), usize::MAX, ranks, expert_parallel, options);
        }
    }
}

/// Between them they have biases, tied heads, stacked experts, dense layers and f32 weights.
#[test]
#[ignore = "needs the output of scripts/make_random_models.py in ASCEND_LLM_RANDOM_MODELS"]
fn the_other_random_models_agree_with_transformers_on_2_ranks() {
    let models = common::random_models();
    assert!(models.len() >= 14, "{models:?}");
    for dir in models.iter().filter(|dir| !dir.ends_with("moe")) {
        let has_experts = Checkpoint::open(dir).unwrap().config().moe.is_some();
        for expert_parallel in [false].into_iter().chain(has_experts.then_some(true)) {
            check(dir, &dir.join("reference.json"), usize::MAX, 2, expert_parallel, common::strict_options());
        }
    }
}
