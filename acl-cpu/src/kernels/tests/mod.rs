//! Every kernel against an `f64` reference, on every instruction set, with one thread and with several.

mod attention;
mod delta_rule;
mod matmul;
mod pool;
mod quantised;
mod rows;
mod sort;

use std::sync::LazyLock;

use proptest::test_runner::{Config, RngSeed};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::element::Encoding;
use super::{Element, InstructionSet, ThreadPool};

/// Bounds the relative error of a short computation in `f32`.
const F32_SLACK: f64 = 8.0 * f32::EPSILON as f64;

/// For each instruction set, a pool of one thread and a pool of three. The portable pair is last.
static POOLS: LazyLock<Vec<[ThreadPool; 2]>> = LazyLock::new(|| {
    let pair = |set| [1, 3].map(|threads| ThreadPool::with_instruction_set(threads, set));
    InstructionSet::detected().into_iter().map(pair).collect()
});

#[test]
fn every_instruction_set_passes_its_self_check() {
    for set in InstructionSet::detected() {
        println!("{}", set.name());
        assert_eq!(set.first_fault(), None, "{}", set.name());
    }
    if cfg!(target_arch = "aarch64") {
        assert_eq!(InstructionSet::available()[0].name(), "NEON");
    }
}

fn config(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..Config::default() }
}

/// Calls a generic function once for each element type.
macro_rules! for_each_element {
    ($check:ident($($arg:expr),*)) => {{
        $check::<half::bf16>($($arg),*);
        $check::<half::f16>($($arg),*);
        $check::<f32>($($arg),*);
    }};
}
use for_each_element;

struct Noise(ChaCha8Rng);

impl Noise {
    fn new(seed: u64) -> Self {
        Self(ChaCha8Rng::seed_from_u64(seed))
    }

    fn values<T: Element>(&mut self, len: usize, amplitude: f32) -> Vec<T> {
        (0..len).map(|_| T::from_f32(self.0.random_range(-amplitude..amplitude))).collect()
    }
}

fn exact<T: Element>(x: T) -> f64 {
    x.to_f32().into()
}

fn nans<T: Element>(len: usize) -> Vec<T> {
    vec![T::from_f32(f32::NAN); len]
}

/// The most that rounding to `T` moves a value of this size.
fn rounding<T: Element>(value: f64) -> f64 {
    let (bits, least_normal) = match T::ENCODING {
        Encoding::Bf16 => (8, -126.0),
        Encoding::F16 => (11, -14.0),
        Encoding::F32 => (24, -126.0),
    };
    value.abs().log2().floor().max(least_normal).exp2() / f64::from(1 << bits)
}

/// The true value of an output, and how far off it may be before its last rounding.
#[derive(Clone, Copy, Debug)]
struct Expected {
    value: f64,
    slack: f64,
}

impl Expected {
    /// An output that must keep the NaN it started with.
    const UNTOUCHED: Self = Self { value: f64::NAN, slack: 0.0 };

    fn exactly(value: f64) -> Self {
        Self { value, slack: 0.0 }
    }

    fn relative(value: f64, slack: f64) -> Self {
        Self { value, slack: slack * value.abs() }
    }
}

/// Runs `kernel` on every pool. Each result must be as expected, agree with the portable one, and not depend on the
/// number of threads.
fn check<T: Element>(expected: &[Expected], kernel: &dyn Fn(&ThreadPool) -> Vec<T>) {
    let close =
        |a: f64, b: f64, bound| a == b || (a.is_nan() && b.is_nan()) || (b.is_finite() && (a - b).abs() <= bound);
    let portable = kernel(&POOLS[POOLS.len() - 1][0]);
    for [alone, threaded] in POOLS.iter() {
        let (name, result) = (alone.instruction_set().name(), kernel(alone));
        assert_eq!(result.len(), expected.len());
        for (at, &Expected { value, slack }) in expected.iter().enumerate() {
            let (got, peer) = (exact(result[at]), exact(portable[at]));
            let bound = slack + rounding::<T>(value.abs() + slack);
            assert!(close(got, value, bound), "{name}, element {at}: {got} is not within {bound} of {value}");
            // Two results can round to different sides of a tie only if the computation has slack.
            let bound = if slack == 0.0 { 0.0 } else { 2.0 * bound };
            assert!(close(got, peer, bound), "{name}, element {at}: {got}, but the portable path gives {peer}");
        }
        let same = bytemuck::cast_slice::<T, u8>(&result) == bytemuck::cast_slice::<T, u8>(&kernel(threaded));
        assert!(same, "{name}: threads change the result");
    }
}
