use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::*;
use crate::acl::{Device, Stream};
use crate::checkpoint::Checkpoint;
use crate::group::run_ranks;
use crate::model::BLOCK_SIZE;

const TINY: &str = "test-data/tiny-qwen3-moe";

/// Runs `drive` on rank 0's executor. Returns its result, the graphs replayed and the taps that followers saw.
fn on_ranks<T: Default + Send>(
    ranks: usize,
    options: LoadOptions,
    drive: impl FnOnce(&mut Executor) -> Result<T>,
) -> (T, u64, usize) {
    on_ranks_of(Path::new(TINY), 256 << 20, ranks, options, drive)
}

fn on_ranks_of<T: Default + Send>(
    model: &Path,
    memory: usize,
    ranks: usize,
    options: LoadOptions,
    drive: impl FnOnce(&mut Executor) -> Result<T>,
) -> (T, u64, usize) {
    let checkpoint = Arc::new(Checkpoint::open(model).unwrap());
    let instance = acl_cpu::Instance::new(acl_cpu::Options::default().strict(true).memory(memory).devices(2));
    let devices: Vec<_> = (0..ranks).map(|index| Device::on_cpu_index(&instance, index).unwrap()).collect();
    let load = |stream: &Stream, group: &Arc<Group<Order>>| {
        Executor::load(
            RankSetup { stream: stream.clone(), checkpoint: checkpoint.clone(), options, cores: Default::default() },
            group,
            &mut |_, _| {},
        )
    };
    let taps = AtomicUsize::new(0);
    let follow = |stream: &Stream, group: &Arc<Group<Order>>| {
        load(stream, group)?.follow(&mut |_: &str, tensor: Tensor| {
            taps.fetch_add(1, Relaxed);
            Ok(tensor)
        })?;
        Ok(T::default())
    };
    let mut results = run_ranks(&devices, |stream, group| drive(&mut load(stream, group)?), follow).unwrap();
    assert!(instance.violations().is_empty(), "{:?}", instance.violations());
    (results.remove(0), instance.counters().graph_replays, taps.into_inner())
}

fn options() -> LoadOptions {
    let sizing = Sizing { kv_blocks: Some(8), max_batch: 8, ..Sizing::default() }.with_step_tokens(32);
    LoadOptions { expert_parallel: false, deterministic: false, eager: false, sizing }
}

fn row(answer: &Answer) -> Vec<f32> {
    let Answer::Row(row) = answer else { panic!("{answer:?} is no row") };
    row.to_vec()
}

/// The logits after each of four decode steps, whose tokens alternate between two ranks' shares of the embedding.
fn decode(executor: &mut Executor, mut taps: Option<&mut dyn Observer>) -> Result<Vec<Vec<f32>>> {
    let mut rows = Vec::new();
    for (past, token) in [5, 700, 9, 600].into_iter().enumerate() {
        let mut plan = StepPlan::default();
        plan.push(&[token], &[], past, &[0], Read::Row);
        let taps = taps.as_mut().map(|taps| &mut **taps as &mut dyn Observer);
        rows.push(row(&executor.launch(&plan, taps)?.wait()?[0]));
    }
    Ok(rows)
}

#[test]
fn ranks_replay_their_sums_inside_the_graph() {
    for expert_parallel in [false, true] {
        let run =
            |eager| on_ranks(2, LoadOptions { expert_parallel, eager, ..options() }, |executor| decode(executor, None));
        let ((replayed, replays, _), (eager, eager_replays, _)) = (run(false), run(true));
        assert_eq!(
            (replayed, replays, eager_replays),
            (eager, 2 * (8 + 4), 0),
            "each rank replays 8 buckets at the start, and 4 steps"
        );
    }
}

/// The table is so wide that the last row is uploaded on its own.
#[test]
fn a_replay_sees_the_blocks_that_rows_have_gained() {
    const ROWS: u32 = 64;
    let model = tempfile::tempdir().unwrap();
    let config = std::fs::read_to_string(Path::new(TINY).join("config.json")).unwrap();
    let mut config: serde_json::Value = serde_json::from_str(&config).unwrap();
    config["max_position_embeddings"] = 40_960.into();
    std::fs::write(model.path().join("config.json"), config.to_string()).unwrap();
    std::fs::copy(Path::new(TINY).join("model.safetensors"), model.path().join("model.safetensors")).unwrap();

    let drive = |executor: &mut Executor| {
        let mut logits = Vec::new();
        // The lone row's graph writes over the indices of the others'.
        for (step, rows) in [ROWS, ROWS, ROWS, ROWS, 1, ROWS].into_iter().enumerate() {
            let mut plan = StepPlan::default();
            for index in 0..rows {
                let past = step + if index == ROWS - 1 { BLOCK_SIZE - 3 } else { 0 };
                plan.push(&[5 + index + step as u32], &[], past, &[2 * index, 2 * index + 1], Read::Row);
            }
            logits.extend(executor.launch(&plan, None)?.wait()?.iter().map(row));
        }
        Ok(logits)
    };
    let sizing = Sizing { kv_blocks: Some(320), max_batch: ROWS as usize, ..Sizing::default() }.with_step_tokens(64);
    let run = |eager| on_ranks_of(model.path(), 1 << 30, 1, LoadOptions { eager, sizing, ..options() }, drive);
    let ((replayed, replays, _), (eager, ..)) = (run(false), run(true));
    assert!(replays >= 4, "{replays} replays");
    assert!(replayed == eager);
}

#[test]
fn an_observed_step_is_eager_and_tapped_on_every_rank() {
    let mut taps = 0;
    let ((), replays, followers_taps) = on_ranks(2, options(), |executor| {
        let replayed = decode(executor, None)?;
        let mut count = |_: &str, tensor: Tensor| {
            taps += 1;
            Ok(tensor)
        };
        assert_eq!(decode(executor, Some(&mut count))?, replayed);
        Ok(())
    });
    assert!(taps > 0);
    assert_eq!((replays, followers_taps), (2 * (8 + 4), taps));
}

/// The same two tokens in every sequence, so each answer can be worked out from the whole rows of the last.
#[test]
fn reads_of_every_kind_share_a_step() {
    let with_logprobs = |k| Read::Token(Choice { logprobs: Some(k), ..Choice::GREEDY });
    let reads = [
        Read::Token(Choice { temperature: 1e6, top_k: Some(2), number: 0.25, ..Choice::GREEDY }),
        Read::greedy(),
        Read::Score { targets: vec![9, 40], k: 1 },
        Read::Nothing,
        with_logprobs(3),
        with_logprobs(0),
    ];
    let mut plan = StepPlan::default();
    for (block, read) in (0..).zip(reads) {
        plan.push(&[5, 9], &[], 0, &[block], read);
    }
    plan.push(&[5], &[9], 0, &[7], Read::Row);
    let plan: StepPlan = serde_json::from_str(&serde_json::to_string(&plan).unwrap()).unwrap();

    for ranks in [1, 2] {
        let ((on_device, answers), ..) = on_ranks(ranks, options(), |executor| {
            let step = executor.launch(&plan, None)?;
            Ok((step.tokens().unwrap().to_vec::<i32>()?, step.wait()?))
        });
        let [
            Answer::Token(Some(Chosen { token: drawn, logprobs: None })),
            Answer::Token(Some(Chosen { token: best, logprobs: None })),
            Answer::Scores(scores),
            Answer::Nothing,
            Answer::Token(Some(Chosen { logprobs: Some(of_best), .. })),
            Answer::Token(Some(Chosen { logprobs: Some(_), .. })),
            first,
            second,
        ] = &answers[..]
        else {
            panic!("{answers:?}")
        };
        let (first, second) = (row(first), row(second));
        let mut ids: Vec<_> = (0..second.len() as u32).collect();
        ids.sort_by(|&a, &b| second[b as usize].total_cmp(&second[a as usize]));
        assert_eq!((*best, *drawn), (ids[0], ids[0].min(ids[1])));
        assert_eq!(on_device, [drawn, best, best, best].map(|&id| id as i32));
        assert!(of_best.top.iter().map(|top| top.0).eq(ids[..3].iter().copied()));

        let logprob = |row: &[f32], id: u32| row[id as usize] - row.iter().map(|logit| logit.exp()).sum::<f32>().ln();
        let (got, expected) =
            ([scores[0].logprob, scores[1].logprob, of_best.logprob], [(&first, 9), (&second, 40), (&second, *best)]);
        assert_eq!(scores[1].top, [(*best, of_best.logprob)]);
        approx::assert_abs_diff_eq!(got[..], expected.map(|(row, id)| logprob(row, id))[..], epsilon = 1e-4);
    }
}

/// A dry run of two layers as wide as Qwen3-235B's, with only as much memory free as sizing keeps for steps.
#[test]
fn graphs_of_every_size_fit_in_what_sizing_keeps_free() {
    let dir = tempfile::tempdir().unwrap();
    let config = serde_json::json!({
        "model_type": "qwen3_moe", "torch_dtype": "bfloat16", "vocab_size": 1024, "hidden_size": 4096,
        "num_hidden_layers": 2, "intermediate_size": 12288, "num_attention_heads": 64, "num_key_value_heads": 4,
        "head_dim": 128, "max_position_embeddings": 262_144, "num_experts": 128, "num_experts_per_tok": 8,
        "moe_intermediate_size": 1536, "norm_topk_prob": true, "tie_word_embeddings": false,
    });
    std::fs::write(dir.path().join("config.json"), config.to_string()).unwrap();
    let checkpoint = Checkpoint::without_weights(dir.path(), &Overrides::default()).unwrap();
    let blocks = Vec::from_iter(0..16);
    let prompt = |tokens: usize| {
        let mut plan = StepPlan::default();
        plan.push(&vec![0; tokens], &[], 0, &blocks, Read::greedy());
        plan
    };
    let rising = Vec::from_iter([2, 8, 16, 32, 48, 64, 96, 192].into_iter().chain((128..=2048).step_by(128)));
    for is_rising in [true, false] {
        let instance = acl_cpu::Instance::new(acl_cpu::Options::default().dry_run(true).memory(32 << 30));
        let stream = Stream::new(&Device::on_cpu(&instance).unwrap()).unwrap();
        let free = || stream.release_cached_memory().and_then(|()| stream.device().memory()).unwrap().free;
        let model = Model::load_weightless(&stream, checkpoint.config(), None).unwrap();
        let reserve = Sizing::default().budget(&model, free()).activations;
        let mut executor = Executor::new(model, 2048, true, &Group::alone()).unwrap();
        let _ballast = Tensor::resident(&stream, &[(free() - reserve) / 4], crate::acl::DType::I32).unwrap();
        let mut run = |sizes: &[usize]| {
            let before = instance.counters().graph_replays;
            for &tokens in sizes.iter().flat_map(|tokens| [tokens; 2]) {
                executor.launch(&prompt(tokens), None).unwrap().wait().unwrap();
            }
            assert_eq!(instance.counters().graph_replays - before, sizes.len() as u64);
        };
        if is_rising {
            run(&rising);
        } else {
            run(&[2048]);
            let before = free();
            run(&[1920, 1792, 1664, 1536, 1408]);
            let taken = before - free();
            assert!(taken < 5 * 2048 * 4096 * 2, "five smaller graphs took {taken} bytes, as if each kept its result");
        }
    }
}

#[test]
fn a_wide_models_long_prompt_is_replayed_only_for_a_card() {
    let dir = tempfile::tempdir().unwrap();
    let config = serde_json::json!({
        "model_type": "qwen3", "torch_dtype": "bfloat16", "vocab_size": 64, "hidden_size": 1024,
        "num_hidden_layers": 1, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2,
        "head_dim": 128, "max_position_embeddings": 512, "tie_word_embeddings": false,
    });
    std::fs::write(dir.path().join("config.json"), config.to_string()).unwrap();
    let checkpoint = Checkpoint::without_weights(dir.path(), &Overrides::default()).unwrap();
    let graph_rows = |dry_run: bool| {
        let instance = acl_cpu::Instance::new(acl_cpu::Options::default().dry_run(dry_run).memory(1 << 30));
        let stream = Stream::new(&Device::on_cpu(&instance).unwrap()).unwrap();
        let model = Model::load_weightless(&stream, checkpoint.config(), None).unwrap();
        let executor = Executor::new(model, 8, true, &Group::alone()).unwrap();
        [&[128][..], &[1, 129], &[128, 1]].map(|pieces| {
            let mut batch = crate::model::Batch::new();
            pieces.iter().for_each(|&tokens| batch.push(&vec![0; tokens], 0, &[0, 1], 1));
            executor.replayer.graph_rows(&executor.model, &batch)
        })
    };
    assert_eq!(graph_rows(true), [Some(128), Some(192), Some(192)]);
    assert_eq!(graph_rows(false), [Some(128), None, Some(192)]);
}

#[test]
fn a_kind_of_graph_that_the_device_replays_wrongly_is_given_up() {
    use crate::acl::faulty::{AttentionCall, wrong_attention};
    use crate::model::Batch;

    let checkpoint = Arc::new(Checkpoint::open(TINY).unwrap());
    let replayed = |fault: fn(&AttentionCall) -> bool| {
        let drive = |stream: &Stream, group: &Arc<Group<Order>>| {
            let (stream, checkpoint, cores) = (stream.clone(), checkpoint.clone(), Default::default());
            let setup = RankSetup { stream, checkpoint, options: options(), cores };
            let mut executor = Executor::load(setup, group, &mut |_, _| {})?;
            executor.replayer.try_out(&executor.model, group)?;
            Ok([1, 5].map(|tokens| {
                let mut batch = Batch::new();
                batch.push(&vec![0; tokens], 0, &[0], 1);
                executor.replayer.graph_rows(&executor.model, &batch).is_some()
            }))
        };
        run_ranks(&[wrong_attention(fault)], drive, |_, _| Ok([false; 2])).unwrap()[0]
    };
    assert_eq!(replayed(|_| false), [true, true]);
    assert_eq!(replayed(|call| call.is_update && call.query_lengths[0] > 1), [true, false]);
    assert_eq!(replayed(|call| call.is_update), [false, false]);
}
