//! The reserve for activations, against what steps take of a card's memory.

use acl_cpu::{Instance, Options};

use crate::acl::{Device, Stream};
use crate::checkpoint::Config;
use crate::executor::{Choice, Executor, Read, Sizing, StepPlan};
use crate::group::Group;
use crate::model::{BLOCK_SIZE, Model};

/// Layers share their activations, so two stand for all.
#[test]
fn steps_in_any_order_fit_the_reserve_with_nothing_to_spare() {
    let mut config = Config::qwen3_30b_a3b();
    config.num_layers = 2;
    let costly = Choice { temperature: 1.0, top_p: 0.9, min_p: 0.1, logprobs: Some(1), ..Choice::GREEDY };
    for (max_step_tokens, descending) in [(64, false), (2048, false), (2048, true), (8192, false), (8192, true)] {
        let instance = Instance::new(Options::default().dry_run(true).memory(8 << 30));
        let device = Device::on_cpu(&instance).unwrap();
        let model = Model::load_weightless(&Stream::new(&device).unwrap(), &config, None).unwrap();
        let sizing = Sizing { max_step_tokens, memory_utilization: 1.0, ..Sizing::default() };
        let blocks = sizing.budget(&model, device.memory().unwrap().free).share();
        let mut executor = Executor::new(model, blocks, true, &Group::alone()).unwrap();

        // Each is so many sequences of so many tokens.
        let sizes = (0..=13).map(|power| 1usize << power);
        let mut steps: Vec<_> =
            sizes.flat_map(|size| [(1, size), (size, 1), (size, 2), (size, 8), (size, 32)]).collect();
        steps.retain(|&(sequences, tokens)| sequences <= sizing.max_batch && sequences * tokens <= max_step_tokens);
        if descending {
            steps.reverse();
        }
        for &(sequences, tokens) in steps.iter().chain(&steps) {
            let (mut plan, held) = (StepPlan::default(), tokens.div_ceil(BLOCK_SIZE));
            for sequence in 0..sequences {
                let blocks: Vec<_> = (0..held).map(|block| (sequence * held + block) as u32).collect();
                // A row in the middle that is read differently makes the others be copied.
                let read = if sequence == 1 { Read::greedy() } else { Read::Token(costly.clone()) };
                plan.push(&vec![0; tokens], &[], 0, &blocks, read);
            }
            let what = format!("{sequences} x {tokens} of {max_step_tokens} tokens, descending: {descending}");
            executor.launch(&plan, None).and_then(|step| step.wait()).unwrap_or_else(|error| panic!("{what}: {error}"));
            assert!(
                sequences * tokens > 2048 || executor.graph_rows(&plan).is_some(),
                "a capture ran out of memory at {what}"
            );
        }
    }
}
