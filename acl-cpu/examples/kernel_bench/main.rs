//! Times the CPU kernels on the shapes of Qwen3-30B-A3B and SmolLM2-135M, beside the machine's own limits.
//!
//! `cargo run --release -p ascend-acl-cpu --example kernel_bench -- [THREADS] [NAME_PART|...]`
//!
//! The name `limits` gives those alone. `ACL_CPU_SIMD` picks the instruction set, as it does for the device.
//!
//! Each figure is the best of several runs. Weights and caches are cut in turn from a buffer far larger than the
//! processor's caches, so they come from memory, as they do in a model.

mod limits;
mod memory;

use std::time::{Duration, Instant};

use acl_cpu::kernels::{self, Attention, BlockTable, Heads, HeadsMut, Mask, Sequence, Strides, ThreadPool};
use acl_cpu::kernels::{Bits, Element, IntegerWeights, QuantisedWeights, WeightLayout, Weights};
use half::{bf16, f16};

use self::memory::Memory;

const MEMORY_LEN: usize = 256 << 20;
const SCALES_LEN: usize = 16 << 20;
const PAGE_TOKENS: usize = 128;

struct Bench {
    pool: ThreadPool,
    filter: String,
    memory: Memory,
    scales: Memory,
    short_scales: Memory,
    offsets: Memory,
    zeros: Memory,
    bytes_per_second: f64,
    /// Unknown on processors that `peak_flops` has no loop for.
    flops_per_second: Option<f64>,
}

fn main() -> Result<(), String> {
    let mut args = std::env::args().skip(1);
    let threads = match args.next() {
        Some(text) => text.parse().map_err(|_| format!("THREADS must be a number, not {text}"))?,
        None => std::thread::available_parallelism().map_or(1, usize::from),
    };
    // This refuses an `ACL_CPU_SIMD` that the processor lacks.
    _ = acl_cpu::Options::from_env().map_err(|error| error.to_string())?;
    let bench = Bench::new(ThreadPool::new(threads), args.next().unwrap_or_default());
    for rows in [1, 2, 3, 4, 5, 6, 8, 12, 32, 512] {
        bench.matmul("qwen q_proj", &[rows], 4096, 2048);
    }
    for rows in [1, 512] {
        bench.matmul("qwen k_proj", &[rows], 512, 2048);
        bench.matmul("qwen o_proj", &[rows], 2048, 4096);
        bench.matmul("smol q_proj", &[rows], 576, 576);
        bench.matmul("smol gate_up", &[rows], 3072, 576);
        bench.matmul("smol down", &[rows], 576, 1536);
    }
    let ragged = |mean: usize| (0..32).map(|expert| mean / 2 + expert * 7 % (mean + 1)).collect();
    for groups in [vec![1; 8], ragged(2), ragged(8), ragged(32)] {
        bench.matmul("qwen experts gate_up", &groups, 1536, 2048);
        bench.matmul("qwen experts down", &groups, 2048, 768);
    }
    for rows in [1, 2, 4, 8, 512] {
        bench.quantised("q_proj", &[rows], 4096, 2048);
    }
    bench.quantised("o_proj", &[1], 2048, 4096);
    for groups in [vec![1; 8], ragged(32)] {
        bench.quantised("experts gate_up", &groups, 1536, 2048);
        bench.quantised("experts down", &groups, 2048, 768);
    }
    for (queries, keys) in [(1, 128), (1, 4096), (512, 512), (512, 4096)] {
        bench.attention("qwen attention", [32, 4, 128], queries, keys);
        bench.attention("smol attention", [9, 3, 64], queries, keys);
    }
    for rows in [1, 512] {
        bench.row_kernels(rows, 2048);
    }
    Ok(())
}

impl Bench {
    fn new(pool: ThreadPool, filter: String) -> Self {
        let memory = Memory::new(MEMORY_LEN, |noise| noise);
        let bytes_per_second = limits::peak_bandwidth(&pool, bytemuck::cast_slice(memory.values));
        let flops_per_second = limits::peak_flops(&pool);
        print!(
            "{} threads, {}: memory {:.1} GB/s",
            pool.threads(),
            pool.instruction_set().name(),
            bytes_per_second / 1e9
        );
        println!("{}", flops_per_second.map_or(String::new(), |peak| format!(", FMA peak {:.0} GFLOP/s", peak / 1e9)));
        let scales = Memory::new(SCALES_LEN, |noise| noise / 64.0);
        let short_scales = Memory::new(SCALES_LEN, |noise| (noise * 31.0).round() / 2048.0);
        let offsets = Memory::new(SCALES_LEN, |noise| (noise * 7.0).round());
        let zeros = Memory::new(SCALES_LEN, |_| 0.0);
        Self { pool, filter, memory, scales, short_scales, offsets, zeros, bytes_per_second, flops_per_second }
    }

    fn report(&self, name: &str, bytes: usize, flops: usize, run: impl FnMut()) {
        if !self.filter.split('|').any(|part| name.contains(part)) {
            return;
        }
        let seconds = best_seconds(run);
        let (bytes, flops) = (bytes as f64 / seconds, flops as f64 / seconds);
        print!("{name:50} {:9.1} us {:6.1} GB/s", seconds * 1e6, bytes / 1e9);
        print!(" {:3.0}% {:6.1} GFLOP/s", 100.0 * bytes / self.bytes_per_second, flops / 1e9);
        println!("{}", self.flops_per_second.map_or(String::new(), |peak| format!(" {:3.0}%", 100.0 * flops / peak)));
    }

    fn matmul(&self, name: &str, group_rows: &[usize], n: usize, k: usize) {
        let (rows, len) = (group_rows.iter().sum::<usize>(), group_rows.len() * n * k);
        let (x, mut out) = (self.memory.cold(rows * k), vec![bf16::ZERO; rows * n]);
        self.report(&format!("{name} {rows}x{n}x{k}"), 2 * len, 2 * rows * n * k, || {
            let weights = Weights { data: self.memory.cold(len), layout: WeightLayout::Nk, n, k, bias: None };
            kernels::grouped_matmul(&self.pool, x, weights, group_rows, &mut out);
        });
    }

    /// Scales and offsets are laid out as the dense or the grouped operator takes them, and count as bytes read.
    fn quantised(&self, name: &str, group_rows: &[usize], n: usize, k: usize) {
        let (rows, len, layout) = (group_rows.iter().sum::<usize>(), group_rows.len() * n * k, WeightLayout::Nk);
        let (x, mut out, is_grouped) = (self.memory.cold(rows * k), vec![bf16::ZERO; rows * n], group_rows.len() > 1);
        let scale_layout = if is_grouped { WeightLayout::Kn } else { layout };
        let name = |scheme| format!("quant {scheme} {name} {rows}x{n}x{k}");
        // `--quantize int4` makes short scales, and AWQ has offsets.
        let schemes = [
            ("w8", Bits::Eight, k, &self.scales),
            ("w4/32 short", Bits::Four, 32, &self.short_scales),
            ("w4/128 offsets", Bits::Four, 128, &self.scales),
        ];
        for (scheme, bits, span, all_scales) in schemes {
            let (bytes, count, has_offsets) = (len * bits as usize / 8, len / span, scheme.ends_with("offsets"));
            let all_offsets = if has_offsets { Some(&self.offsets) } else { is_grouped.then_some(&self.zeros) };
            let scale_bytes = count * if all_offsets.is_some() { 4 } else { 2 };
            self.report(&name(scheme), bytes + scale_bytes, 2 * rows * n * k, || {
                let data = bytemuck::cast_slice(self.memory.cold(bytes / 2));
                let (scales, offsets) = (all_scales.cold(count), all_offsets.map(|offsets| offsets.cold(count)));
                let w = QuantisedWeights { data, bits, layout, n, k, span, scales, offsets, scale_layout, bias: None };
                kernels::quantised_matmul(&self.pool, x, w, group_rows, &mut out);
            });
        }
        self.gptq(&name("w4/128 f16"), group_rows, [n, k], scale_layout);
        self.report(&name("w8a8"), len, 2 * rows * n * k, || {
            let w = IntegerWeights { data: bytemuck::cast_slice(self.memory.cold(len / 2)), layout, n, k };
            kernels::integer_matmul(&self.pool, bytemuck::cast_slice(x), w, group_rows, &mut out, &|outputs| {
                outputs.out.iter_mut().zip(outputs.sums).for_each(|(out, &sum)| *out = bf16::from_f32(sum as f32));
            });
        });
    }

    fn gptq(&self, name: &str, group_rows: &[usize], [n, k]: [usize; 2], scale_layout: WeightLayout) {
        let (rows, len, span) = (group_rows.iter().sum::<usize>(), group_rows.len() * n * k, 128);
        let x: Vec<_> = self.memory.cold(rows * k).iter().map(|x| f16::from_f32(Element::to_f32(*x))).collect();
        let (mut out, bits, layout) = (vec![f16::ZERO; rows * n], Bits::Four, WeightLayout::Nk);
        self.report(name, len / 2 + 2 * len / span, 2 * rows * n * k, || {
            // The bits of these bf16 are ordinary f16 too.
            let (data, scales) = (self.memory.cold(len / 4), bytemuck::cast_slice(self.scales.cold(len / span)));
            let (data, offsets) = (bytemuck::cast_slice(data), None);
            let w = QuantisedWeights { data, bits, layout, n, k, span, scales, offsets, scale_layout, bias: None };
            kernels::quantised_matmul(&self.pool, &x, w, group_rows, &mut out);
        });
    }

    fn attention(&self, name: &str, [heads, kv_heads, dim]: [usize; 3], query_len: usize, kv_len: usize) {
        let query_strides = Strides { outer: 0, token: heads * dim, head: dim };
        let cache_strides = Strides { outer: PAGE_TOKENS * kv_heads * dim, token: kv_heads * dim, head: dim };
        let query = Heads { data: self.memory.cold(query_len * heads * dim), dim, strides: query_strides };
        let mut out = query.data.to_vec();
        let blocks: Vec<i32> = (0..).take(kv_len / PAGE_TOKENS).collect();
        let (cache_len, pairs) = (kv_len * kv_heads * dim, query_len * kv_len - query_len * (query_len - 1) / 2);
        self.report(&format!("{name} {query_len} of {kv_len}"), 4 * cache_len, 4 * pairs * heads * dim, || {
            let cache = || Heads { data: self.memory.cold(cache_len), dim, strides: cache_strides };
            let inputs = Attention {
                sequences: &[Sequence { query_start: 0, query_len, kv_start: 0, kv_len }],
                heads,
                kv_heads,
                query,
                key: cache(),
                value: cache(),
                extra: None,
                block_table: Some(BlockTable { blocks: &blocks, row_len: blocks.len(), block_size: PAGE_TOKENS }),
                mask: Mask::CausalBottomRight,
                scale: (dim as f32).sqrt().recip(),
            };
            kernels::attention(&self.pool, &inputs, HeadsMut { data: &mut out, strides: query_strides }, None);
        });
    }

    fn row_kernels(&self, rows: usize, width: usize) {
        let (pool, len) = (&self.pool, rows * width);
        let (pair, gamma, table) = (self.memory.cold(2 * len), self.memory.cold(width), self.memory.cold(rows * 128));
        let (a, b) = pair.split_at(len);
        let (mut y, mut sum, mut rstd, mut ids) = (a.to_vec(), a.to_vec(), vec![0.0; rows], vec![0; rows]);
        let name = |kernel| format!("row {kernel} {rows}x{width}");
        self.report(&name("add_rms_norm"), 8 * len, 0, || {
            kernels::add_rms_norm(pool, [a, b], gamma, 1e-6, &mut y, &mut rstd, &mut sum);
        });
        self.report(&name("rope"), 4 * len, 0, || kernels::rope(pool, &mut y, table, table, 128));
        self.report(&name("swiglu"), 6 * len, 0, || kernels::swiglu(pool, pair, width, &mut y));
        self.report(&name("log_softmax"), 4 * len, 0, || kernels::log_softmax(pool, a, width, &mut y));
        self.report(&name("argmax"), 2 * len, 0, || kernels::argmax(pool, a, width, &mut ids));
    }
}

/// The time of one call, averaged over a few milliseconds, in the best of several such samples.
fn best_seconds(mut run: impl FnMut()) -> f64 {
    let (began, mut best, mut samples) = (Instant::now(), f64::INFINITY, 0);
    while samples < 3 || began.elapsed() < Duration::from_millis(120) {
        let (start, mut calls) = (Instant::now(), 0.0);
        while start.elapsed() < Duration::from_millis(3) {
            run();
            calls += 1.0;
        }
        best = best.min(start.elapsed().as_secs_f64() / calls);
        samples += 1;
    }
    best
}
