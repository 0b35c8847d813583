//! The most that this machine can read and multiply.

use std::hint::black_box;

use acl_cpu::kernels::ThreadPool;

use crate::best_seconds;

const CACHE_LINE: usize = 64;

/// Bytes per second when each thread reads one byte of every cache line, in the best of several ways.
pub fn peak_bandwidth(pool: &ThreadPool, memory: &[u8]) -> f64 {
    let share = memory.len() / pool.threads();
    let time = |read: fn(&[u8]) -> u8| {
        best_seconds(|| pool.run(pool.threads(), |thread| _ = black_box(read(&memory[thread * share..][..share]))))
    };
    let ways = [read::<1, 8192>, read::<2, 4096>, read::<4, 2048>, read::<8, 512>, read::<8, 1024>, read::<16, 512>];
    memory.len() as f64 / ways.map(time).into_iter().fold(f64::INFINITY, f64::min)
}

/// Processors differ in how many streams they need to reach their bandwidth.
fn read<const STREAMS: usize, const PREFETCH_DISTANCE: usize>(memory: &[u8]) -> u8 {
    // An odd number of lines apart, so that the streams meet different sets of the cache.
    let stream = ((memory.len() / STREAMS / CACHE_LINE - 1) | 1) * CACHE_LINE;
    let mut all = 0;
    for at in (0..stream).step_by(CACHE_LINE) {
        for first in 0..STREAMS {
            let byte = &memory[first * stream + at];
            #[cfg(target_arch = "x86_64")]
            // SAFETY: every x86-64 processor has the instruction, which takes any address.
            unsafe {
                use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
                _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(byte).wrapping_add(PREFETCH_DISTANCE).cast());
            }
            all ^= byte;
        }
    }
    all
}

/// In `f32`, with the vectors of the pool's instruction set.
#[cfg(target_arch = "x86_64")]
pub fn peak_flops(pool: &ThreadPool) -> Option<f64> {
    use std::arch::x86_64::*;
    const STEPS: usize = 1 << 20;
    const CHAINS: usize = 12;

    macro_rules! multiply_add {
        ($name:ident, $feature:literal, $splat:ident, $fma:ident) => {
            #[target_feature(enable = $feature)]
            fn $name() {
                let (factor, mut sums) = (black_box($splat(0.5)), black_box([$splat(1.0); CHAINS]));
                for _ in 0..STEPS {
                    for sum in &mut sums {
                        *sum = $fma(*sum, factor, factor);
                    }
                }
                black_box(sums);
            }
        };
    }
    multiply_add!(narrow, "fma", _mm256_set1_ps, _mm256_fmadd_ps);
    multiply_add!(wide, "avx512f", _mm512_set1_ps, _mm512_fmadd_ps);

    let (lanes, multiply_add): (usize, unsafe fn()) = match pool.instruction_set().name() {
        "AVX2" => (8, narrow),
        name if name.starts_with("AVX-512") => (16, wide),
        _ => return None,
    };
    // SAFETY: a pool has only an instruction set that was detected.
    let seconds = best_seconds(|| pool.run(pool.threads(), |_| unsafe { multiply_add() }));
    Some((pool.threads() * STEPS * CHAINS * 2 * lanes) as f64 / seconds)
}

#[cfg(not(target_arch = "x86_64"))]
pub fn peak_flops(_: &ThreadPool) -> Option<f64> {
    None
}
