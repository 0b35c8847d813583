use std::sync::Arc;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;
use crate::acl::{DType, Device, Operator, faulty};
use crate::checkpoint::Checkpoint;
use crate::executor::Order;
use crate::group::{Group, run_ranks};
use crate::layers::{Backdrop, Loader};

const QWEN3_VOCABULARY: usize = 151_936;
const PLAIN: Choice = {
    let mut choice = Choice::GREEDY;
    choice.temperature = 1.0;
    choice
};

/// What each of so many `ranks` chooses from `rows` in bf16, and the ids that it leaves on the device.
fn on_ranks(ranks: usize, rows: &[&[f32]], choices: &[Choice], earlier: &[i32]) -> Vec<(Vec<Option<u32>>, Vec<i32>)> {
    let instance = acl_cpu::Instance::new(acl_cpu::Options::default().strict(true).memory(2 << 30).devices(ranks));
    let devices: Vec<_> = (0..ranks).map(|index| Device::on_cpu_index(&instance, index).unwrap()).collect();
    let rank = |stream: &Stream, group: &Arc<Group<Order>>| {
        let vocab = Share::part(rows[0].len(), group.rank(), ranks);
        let chooser = Chooser::unchecked(stream, vocab, group.connect(stream)?.as_ref())?;
        let own = |row: &&[f32]| [&row[vocab.range()], &vec![0.0; vocab.len - vocab.range().len()]].concat();
        let logits: Vec<f32> = rows.iter().map(own).collect::<Vec<_>>().concat();
        let logits = Tensor::from_f32(stream, &logits, &[rows.len(), vocab.len], DType::Bf16)?;
        let earlier = Tensor::from_slice(stream, earlier, &[earlier.len()])?;
        let tokens = chooser.choose(&logits, &Vec::from_iter(choices), Some(&earlier))?;
        Ok((tokens.download()?()?, tokens.ids.to_vec::<i32>()?))
    };
    let results = run_ranks(&devices, rank, rank).unwrap();
    assert!(instance.violations().is_empty(), "{:?}", instance.violations());
    results
}

fn on_device(ranks: usize, rows: &[&[f32]], choices: &[Choice], earlier: &[i32]) -> Vec<Option<u32>> {
    let results = on_ranks(ranks, rows, choices, earlier);
    assert!(results.iter().all(|result| *result == results[0]), "the ranks differ");
    assert!(results[0].1.iter().all(|&id| (0..rows[0].len() as i32).contains(&id)));
    results[0].0.clone()
}

/// Values that bf16 holds, many of which tie.
fn random_row(random: &mut ChaCha8Rng, width: usize) -> Vec<f32> {
    (0..width).map(|_| (random.random_range(-1.0f32..1.0).powi(5) * 32.0).round() / 4.0 - 6.0).collect()
}

fn random_choice(random: &mut ChaCha8Rng, row: &[f32], earlier: &[i32]) -> Choice {
    let width = row.len();
    // Settings bite only on likely tokens.
    let likely: Vec<u32> = (0..width as u32).filter(|&id| row[id as usize] > 0.0).chain([0]).take(6).collect();
    let number = random.random();
    let mut pick = |values: &[f32]| values[random.random_range(0..values.len())];
    let mut choice = Choice {
        temperature: pick(&[0.0, 0.6, 1.0, 1.0, 3.0]),
        top_k: Some(pick(&[0.0, 0.0, 0.0, 1.0, 5.0, 20.0, 1100.0]) as usize).filter(|&k| k > 0 && k < width),
        top_p: pick(&[1.0, 0.95, 0.3]),
        min_p: pick(&[0.0, 0.0, 0.05]),
        mask: (pick(&[0.0, 0.0, 1.0]) > 0.0).then(|| Mask::from_fn(width, |id| id % 3 != 1)),
        number,
        ..Choice::GREEDY
    };
    if pick(&[0.0, 1.0]) > 0.0 {
        let (repetition, frequency, presence) = (pick(&[1.0, 1.3, 0.5]), pick(&[0.0, 0.7, -0.7]), pick(&[1.5, -1.5]));
        choice.penalties = Penalties { repetition, frequency, presence };
        for _ in 0..pick(&[0.0, 1.0, 3.0]) as usize {
            let index = pick(&[0.0, 1.0, 2.0]) as usize;
            let known = Unseen::Known(likely[index % likely.len()]);
            choice.unseen.push(if pick(&[0.0, 1.0]) > 0.0 { known } else { Unseen::OnDevice(index % earlier.len()) });
        }
    }
    let listed = likely.iter().filter(|&&id| id > 0).skip(1).take(pick(&[0.0, 4.0]) as usize);
    choice.adjustments.extend(listed.map(|&id| Adjustment {
        id,
        bias: pick(&[0.0, 4.0, -3.0]),
        times_output: pick(&[0.0, 2.0]) as u32,
        is_in_prompt: pick(&[0.0, 1.0]) > 0.0,
        is_barred: pick(&[0.0, 0.0, 1.0]) > 0.0,
    }));
    choice
}

/// The first widths leave a rank only padding, and pad both the shares and the blocks.
#[test]
fn a_number_picks_the_hosts_token_under_any_settings_in_one_batch() {
    let mut random = ChaCha8Rng::seed_from_u64(4);
    for (width, ranks, rows) in [(5, 4, 40), (1301, 1, 200), (1301, 2, 200), (256, 4, 100), (QWEN3_VOCABULARY, 2, 10)] {
        let row = random_row(&mut random, width);
        let earlier: Vec<_> = (0..width as i32).filter(|&id| row[id as usize] > 0.0).chain([0]).take(3).collect();
        let choices: Vec<_> = (0..rows).map(|_| random_choice(&mut random, &row, &earlier)).collect();
        for (choice, got) in choices.iter().zip(on_device(ranks, &vec![&row[..]; rows], &choices, &earlier)) {
            let on_host =
                |shift| host::choose(&row, &Choice { number: choice.number + shift, ..choice.clone() }, &earlier);
            assert!(
                [0.0, -2e-6, 2e-6].into_iter().any(|shift| on_host(shift) == got),
                "{got:?} of {width}: {choice:?}"
            );
        }
    }
}

const PROBABILITIES: [f32; 5] = [0.1, 0.4, 0.05, 0.3, 0.15];

/// On the host and on the device, with other numbers for each, every token's count must be within four standard
/// deviations of its share of `weights`, and the two must pass a chi-squared test of homogeneity at 1 in 10,000.
#[track_caller]
fn assert_follows(choice: Choice, weights: [f64; 5]) {
    const DRAWS: usize = 4_000;
    let (mut random, row) = (ChaCha8Rng::seed_from_u64(7), PROBABILITIES.map(f32::ln));
    let mut choices = || Vec::from_iter((0..DRAWS).map(|_| Choice { number: random.random(), ..choice.clone() }));
    let hosts: Vec<_> = choices().iter().map(|choice| host::choose(&row, choice, &[])).collect();
    let devices = on_device(1, &[&row[..]; DRAWS], &choices(), &[]);
    let mut chi_squared = 0.0;
    for (id, weight) in (0..).zip(weights) {
        let counts = [&hosts, &devices].map(|tokens| tokens.iter().filter(|&&token| token == Some(id)).count() as f64);
        let (p, [a, b]) = (weight / weights.iter().sum::<f64>(), counts);
        let (expected, deviation) = (p * DRAWS as f64, (p * (1.0 - p) * DRAWS as f64).sqrt());
        assert!(
            counts.iter().all(|count| (count - expected).abs() <= 4.0 * deviation),
            "{id}: {counts:?}, not {expected}"
        );
        chi_squared += (a - b).powi(2) / (a + b).max(1.0);
    }
    assert!(chi_squared < 23.5, "{chi_squared}");
}

#[test]
fn draws_follow_each_setting() {
    assert_follows(PLAIN, [0.1, 0.4, 0.05, 0.3, 0.15]);
    assert_follows(Choice { temperature: 0.5, ..PLAIN }, [0.01, 0.16, 0.0025, 0.09, 0.0225]);
    assert_follows(Choice { top_k: Some(2), ..PLAIN }, [0.0, 0.4, 0.0, 0.3, 0.0]);
    assert_follows(Choice { top_p: 0.75, ..PLAIN }, [0.0, 0.4, 0.0, 0.3, 0.15]);
    assert_follows(Choice { min_p: 0.2, ..PLAIN }, [0.1, 0.4, 0.0, 0.3, 0.15]);
    let mask = Some(Mask::from_fn(5, |id| id != 1));
    assert_follows(Choice { mask, ..PLAIN }, [0.1, 0.0, 0.05, 0.3, 0.15]);
    let adjustments = vec![Adjustment { id: 2, bias: 4f32.ln(), ..Adjustment::default() }];
    assert_follows(Choice { adjustments, ..PLAIN }, [0.1, 0.4, 0.2, 0.3, 0.15]);

    let unseen = [1, 1, 3].map(Unseen::Known);
    let penalised = |penalties| Choice { unseen: unseen.into(), penalties, ..PLAIN };
    // Doubling a negative logit squares the probability, once for a token seen twice.
    assert_follows(penalised(Penalties { repetition: 2.0, ..Penalties::NONE }), [0.1, 0.16, 0.05, 0.09, 0.15]);
    assert_follows(penalised(Penalties { frequency: 2f32.ln(), ..Penalties::NONE }), [0.1, 0.1, 0.05, 0.15, 0.15]);
    assert_follows(penalised(Penalties { presence: 2f32.ln(), ..Penalties::NONE }), [0.1, 0.2, 0.05, 0.15, 0.15]);
}

#[test]
fn top_p_sees_the_distribution_after_temperature_and_top_k() {
    assert_follows(Choice { top_k: Some(3), top_p: 0.75, ..PLAIN }, [0.0, 0.4, 0.0, 0.3, 0.0]);
    assert_follows(Choice { temperature: 0.5, top_p: 0.75, ..PLAIN }, [0.0, 0.16, 0.0, 0.09, 0.0]);
}

#[track_caller]
fn assert_picks(row: &[f32], choices: &[Choice], expected: &[Option<u32>]) {
    assert_eq!(Vec::from_iter(choices.iter().map(|choice| host::choose(row, choice, &[]))), expected);
    for ranks in [1, 2] {
        assert_eq!(on_device(ranks, &vec![row; choices.len()], choices, &[]), expected, "{ranks}");
    }
}

#[test]
fn extreme_settings_and_numbers_pick_tokens_that_are_left() {
    let (row, tiny, last) =
        ([f32::NEG_INFINITY, 1.0, 2.0, 1.0, f32::NEG_INFINITY], f32::from_bits(1), 1f64.next_down());
    let choices = [
        Choice { temperature: tiny, number: last, ..PLAIN },
        Choice { top_p: tiny, number: last, ..PLAIN },
        Choice { min_p: 1.0, ..PLAIN },
        Choice { number: 0.0, ..PLAIN },
        Choice { number: last, ..PLAIN },
        // Every weight rounds to 1, and top-k still goes by the logits.
        Choice { temperature: f32::MAX, top_k: Some(2), number: last, ..PLAIN },
    ];
    assert_picks(&row, &choices, &[2, 2, 2, 1, 3, 2].map(Some));
    assert_picks(&[0.0; 4], &[Choice { top_p: 0.5, number: last, ..PLAIN }], &[Some(1)]);
}

#[test]
fn the_penalty_divides_positive_logits_also_when_greedy() {
    let adjustments = vec![Adjustment { is_in_prompt: true, ..Adjustment::default() }];
    let choice = Choice { adjustments, penalties: Penalties { repetition: 1.5, ..Penalties::NONE }, ..Choice::GREEDY };
    assert_picks(&[3.0, 2.5, 1.0], &[choice], &[Some(1)]);
}

/// Each of the tail's weights is too small to change a running sum in f32, and together they hold 0.23% of the probability.
#[test]
fn the_tail_of_a_vocabulary_keeps_its_probability() {
    let mut row = vec![-18.0; QWEN3_VOCABULARY];
    row[0] = 0.0;
    let choices = [1.0, 0.9995].map(|top_p| Choice { top_p, number: 0.999, ..PLAIN });
    for (choice, got) in choices.iter().zip(on_device(1, &[&row, &row], &choices, &[])) {
        let expected = host::choose(&row, choice, &[]).unwrap();
        assert!(expected > 50_000 && got.unwrap().abs_diff(expected) < 1_000, "{got:?}, not {expected}");
    }
}

#[test]
fn a_row_that_is_no_distribution_fails_alone() {
    let mask = Some(Mask::from_fn(2000, |id| id < 1999));
    let drawn = [PLAIN, Choice { top_p: 0.5, ..PLAIN }, Choice { top_k: Some(3), ..PLAIN }];
    let sound: Vec<f32> = (0..2000).map(|id| if id == 7 { 0.0 } else { f32::NEG_INFINITY }).collect();
    let ending_in = |last| [&sound[..1999], &[last]].concat();
    for ranks in [1, 2] {
        let fails = |row: &[f32], choice: &Choice| {
            assert_eq!(host::choose(row, choice, &[]), None);
            let got = on_device(ranks, &[row, &sound], &[choice.clone(), choice.clone()], &[]);
            assert_eq!(got, [None, Some(7)], "{choice:?} on {ranks}");
        };
        fails(&ending_in(f32::NAN), &Choice::GREEDY);
        fails(&ending_in(f32::NAN), &Choice { mask: mask.clone(), ..PLAIN });
        for row in [ending_in(-f32::NAN), ending_in(f32::INFINITY), vec![f32::NEG_INFINITY; 2000]] {
            drawn.iter().for_each(|choice| fails(&row, choice));
        }
    }
}

/// At Qwen3's vocabulary, on a device that only checks and counts.
#[test]
fn greedy_and_top_k_rows_neither_sort_nor_gather_a_vocabulary() {
    const ROWS: usize = 16;
    let cost = |ranks: usize, choice: Choice| {
        let instance = acl_cpu::Instance::new(acl_cpu::Options::default().dry_run(true));
        let device = Device::on_cpu(&instance).unwrap();
        let (stream, vocab) = (Stream::new(&device).unwrap(), Share::part(QWEN3_VOCABULARY, 0, ranks));
        let join = || Communicator::new(&device, &acl::RootInfo::new(&device).unwrap(), 0, ranks).unwrap();
        let chooser = Chooser::unchecked(&stream, vocab, (ranks > 1).then(join).as_ref()).unwrap();
        let logits = Tensor::empty(&stream, &[ROWS, vocab.len], DType::Bf16).unwrap();
        let before = instance.counters().bytes_in_use;
        chooser.choose(&logits, &[&choice; ROWS], None).unwrap().download().unwrap()().unwrap();
        let counters = instance.counters();
        assert!(device.counters().download_bytes <= 8 * ROWS as u64);
        let copies = (counters.peak_bytes - before) / (ROWS * QWEN3_VOCABULARY * size_of::<f32>());
        assert!(copies == 0 || choice.kept().is_none(), "only whole rows are worked on in f32");
        (counters.operator_launches, counters.collective_bytes as usize / ROWS)
    };
    let top_k = Choice { top_k: Some(20), top_p: 0.95, ..PLAIN };
    let choices = [Choice::GREEDY, top_k, PLAIN, Choice { top_p: 0.9, ..PLAIN }];
    let [alone, shared] = [1, 8].map(|ranks| choices.clone().map(|choice| cost(ranks, choice)));
    let share = 2 * QWEN3_VOCABULARY / 8 + 5;
    let expected = [[(4, 0), (44, 0), (33, 0), (64, 0)], [(15, 8), (49, 20 * 8 + 4), (34, share), (65, share)]];
    assert_eq!([alone, shared], expected, "operator calls, and the bytes that a rank sends for a row");
}

#[test]
fn the_check_at_load_is_far_from_every_boundary() {
    let (row, earlier, trials) = check::trials(1000);
    for (name, choice) in trials {
        let shifted = |by: f64| {
            let top_p = if choice.top_p < 1.0 { choice.top_p + by as f32 } else { 1.0 };
            let min_p = choice.min_p * (1.0 + by as f32);
            host::choose(&row, &Choice { number: choice.number + by, top_p, min_p, ..choice.clone() }, &earlier)
        };
        assert!(shifted(0.0).is_some() && shifted(-1e-3) == shifted(1e-3), "{name}");
    }
}

#[test]
fn the_host_chooses_where_an_operator_is_missing_or_wrong() {
    let checkpoint = Checkpoint::open("test-data/tiny-qwen3-moe").unwrap();
    let devices =
        [(faulty::lacking(&[]), true), (faulty::lacking(&[Operator::Sort]), false), (faulty::unstable_sort(), false)];
    for (index, (device, is_on_device)) in devices.into_iter().enumerate() {
        let stream = Stream::new(&device).unwrap();
        let backdrop = Backdrop::new(&Loader::new(&stream, &checkpoint).unwrap()).unwrap();
        let chooser = Chooser::new(&backdrop, &Group::alone()).unwrap();
        assert_eq!((chooser.is_on_device, chooser.wrong_result().is_some()), (is_on_device, index == 2));
        assert_eq!(chooser.disagreement(&stream, DType::Bf16).unwrap(), None);
    }
}
