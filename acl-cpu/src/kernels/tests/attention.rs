use proptest::prelude::*;
use rand::RngExt;
use rand::seq::SliceRandom;

use super::{Expected, F32_SLACK, Noise, check, config, exact, for_each_element, nans, rounding};
use crate::kernels::{Attention, BlockTable, Element, Heads, HeadsMut, Mask, Sequence, Strides, ThreadPool, attention};

#[derive(Clone, Debug)]
struct Case {
    /// Query and KV length of each sequence.
    lengths: Vec<(usize, usize)>,
    group: usize,
    kv_heads: usize,
    /// Of the key, the extra key (0 for none) and the value.
    dims: [usize; 3],
    packed: bool,
    heads_first: bool,
    block_size: Option<usize>,
    mask: MaskKind,
    seed: u64,
}

#[derive(Clone, Copy, Debug)]
enum MaskKind {
    None,
    TopLeft,
    BottomRight,
    Band(i64, i64),
    Explicit,
}

/// A tensor's strides and length.
fn layout(heads_first: bool, [outers, tokens, heads, dim]: [usize; 4]) -> (Strides, usize) {
    let outer = if outers == 1 { 0 } else { tokens * heads * dim };
    let (token, head) = if heads_first { (dim, tokens * dim) } else { (heads * dim, dim) };
    (Strides { outer, token, head }, outers * tokens * heads * dim)
}

/// A tensor of NaNs but for the vectors of the given tokens.
struct Tensor<T>(Vec<T>, usize, Strides);

impl<T: Element> Tensor<T> {
    fn new(noise: &mut Noise, heads_first: bool, shape: [usize; 4], tokens: &[Vec<(usize, usize)>]) -> Self {
        let ((strides, len), [.., heads, dim]) = (layout(heads_first, shape), shape);
        let mut data = nans(len);
        for &(outer, token) in tokens.iter().flatten() {
            for head in 0..heads {
                data[strides.offset(outer, token, head)..][..dim].copy_from_slice(&noise.values(dim, 2.0));
            }
        }
        Self(data, dim, strides)
    }

    fn heads(&self) -> Heads<'_, T> {
        Heads { data: &self.0, dim: self.1, strides: self.2 }
    }

    fn vector(&self, (outer, token): (usize, usize), head: usize) -> impl Iterator<Item = f64> {
        self.0[self.2.offset(outer, token, head)..][..self.1].iter().map(|&x| exact(x))
    }
}

fn check_case<T: Element>(case: &Case) {
    let Case { ref lengths, group, kv_heads, dims: [dim, extra_dim, value_dim], packed, heads_first, .. } = *case;
    let (mut noise, heads, batch) = (Noise::new(case.seed), group * kv_heads, lengths.len());
    let mut sequences = Vec::new();
    let (mut query_start, mut kv_start) = (0, 0);
    for &(query_len, kv_len) in lengths {
        sequences.push(Sequence { query_start, query_len, kv_start, kv_len });
        query_start += if packed { query_len } else { 0 };
        kv_start += if packed && case.block_size.is_none() { kv_len } else { 0 };
    }
    let query_tokens = sequences.iter().map(|s| s.query_start + s.query_len).max().unwrap() + 1;
    let kv_tokens = sequences.iter().map(|s| s.kv_start + s.kv_len).max().unwrap() + 1;
    let outers = if packed { 1 } else { batch };
    let row_len = kv_tokens.div_ceil(case.block_size.unwrap_or(kv_tokens));
    let mut blocks: Vec<i32> = (0..).take(batch * row_len).collect();
    blocks.shuffle(&mut noise.0);

    // The outer index and token of every query and key, by sequence.
    let (mut queries, mut keys) = (Vec::new(), Vec::new());
    for (b, s) in sequences.iter().enumerate() {
        let paged = |j: usize, size: usize| (blocks[b * row_len + j / size] as usize, j % size);
        queries.push((0..s.query_len).map(|i| (b, s.query_start + i)).collect::<Vec<_>>());
        keys.push(Vec::from_iter((0..s.kv_len).map(|j| case.block_size.map_or((b, s.kv_start + j), |n| paged(j, n)))));
    }
    let [cache_outers, cache_tokens] = case.block_size.map_or([outers, kv_tokens], |size| [blocks.len(), size]);
    let [query, extra_query] = [dim, extra_dim]
        .map(|dim| Tensor::<T>::new(&mut noise, heads_first, [outers, query_tokens, heads, dim], &queries));
    let [key, extra_key, value] = case
        .dims
        .map(|dim| Tensor::<T>::new(&mut noise, heads_first, [cache_outers, cache_tokens, kv_heads, dim], &keys));
    let hidden: Vec<u8> = (0..batch * query_tokens * kv_tokens).map(|_| noise.0.random_range(0..3)).collect();
    let scale = 2.0 / ((dim + extra_dim) as f32).sqrt();

    let (out_strides, out_len) = layout(heads_first, [outers, query_tokens, heads, value_dim]);
    let (lse_strides, lse_len) = layout(!packed, [outers, query_tokens, heads, 1]);
    let (mut expected, mut expected_lse) = (vec![Expected::UNTOUCHED; out_len], vec![Expected::UNTOUCHED; lse_len]);
    for (b, s) in sequences.iter().enumerate() {
        for (i, head) in (0..s.query_len).flat_map(|i| (0..heads).map(move |head| (i, head))) {
            let past_diagonal = |j| (j + s.query_len) as i64 - (i + s.kv_len) as i64;
            let visible = (0..s.kv_len).filter(|&j| match case.mask {
                MaskKind::None => true,
                MaskKind::TopLeft => j <= i,
                MaskKind::BottomRight => past_diagonal(j) <= 0,
                MaskKind::Band(before, after) => (-before..=after).contains(&past_diagonal(j)),
                MaskKind::Explicit => hidden[(b * query_tokens + i) * kv_tokens + j] == 0,
            });
            let (place, mut score_slack) = (queries[b][i], F32_SLACK);
            let mut weight = |key_place| {
                let q = query.vector(place, head).chain(extra_query.vector(place, head));
                let k = key.vector(key_place, head / group).chain(extra_key.vector(key_place, head / group));
                let terms = q.zip(k).map(|(q, k)| f64::from(scale) * q * k);
                let (score, size) = terms.fold((0.0, 0.0), |(sum, size), term| (sum + term, size + term.abs()));
                score_slack = score_slack.max(F32_SLACK * size);
                f64::exp(score)
            };
            let weights: Vec<_> = visible.map(|j| (keys[b][j], weight(keys[b][j]))).collect();
            let total: f64 = weights.iter().map(|(_, weight)| weight).sum();
            expected_lse[lse_strides.offset(b, place.1, head)] =
                Expected { value: total.ln(), slack: 2.0 * score_slack };
            let out = &mut expected[out_strides.offset(b, place.1, head)..][..value_dim];
            out.fill(Expected::exactly(0.0));
            for (key_place, weight) in weights {
                let slack = (rounding::<T>(1.0) + 2.0 * score_slack) * weight / total + rounding::<T>(0.0);
                for (out, v) in out.iter_mut().zip(value.vector(key_place, head / group)) {
                    *out = Expected { value: out.value + weight / total * v, slack: out.slack + slack * v.abs() };
                }
            }
        }
    }

    let inputs = Attention {
        sequences: &sequences,
        heads,
        kv_heads,
        query: query.heads(),
        key: key.heads(),
        value: value.heads(),
        extra: (extra_dim > 0).then(|| (extra_query.heads(), extra_key.heads())),
        block_table: case.block_size.map(|block_size| BlockTable { blocks: &blocks, row_len, block_size }),
        mask: match case.mask {
            MaskKind::None => Mask::None,
            MaskKind::TopLeft => Mask::CausalTopLeft,
            MaskKind::BottomRight => Mask::CausalBottomRight,
            MaskKind::Band(before, after) => Mask::Band { before, after },
            MaskKind::Explicit => {
                Mask::Explicit { hidden: &hidden, sequence_stride: query_tokens * kv_tokens, row_stride: kv_tokens }
            }
        },
        scale,
    };
    let run = |pool: &ThreadPool, lse: Option<HeadsMut<f32>>| {
        let mut out = nans::<T>(out_len);
        attention(pool, &inputs, HeadsMut { data: &mut out, strides: out_strides }, lse);
        out
    };
    check(&expected, &|pool| run(pool, None));
    check(&expected_lse, &|pool| {
        let mut lse = nans(lse_len);
        run(pool, Some(HeadsMut { data: &mut lse, strides: lse_strides }));
        lse
    });
}

prop_compose! {
    fn cases()(
        lengths in prop::collection::vec(prop_oneof![(0..4usize, 0..700usize), (0..50usize, 0..150usize)], 1..4),
        (group, kv_heads) in (1..6usize, 1..4usize),
        dims in (1..40usize, prop_oneof![Just(0), 1..12usize], 1..40usize),
        (packed, heads_first) in any::<(bool, bool)>(),
        block_size in prop::sample::select(vec![None, None, Some(5), Some(16), Some(128), Some(192)]),
        mask in prop_oneof![
            Just(MaskKind::None),
            Just(MaskKind::TopLeft),
            Just(MaskKind::BottomRight),
            (-3..300i64, -3..20i64).prop_map(|(before, after)| MaskKind::Band(before, after)),
            Just(MaskKind::Explicit),
        ],
        seed: u64,
    ) -> Case {
        Case { lengths, group, kv_heads, dims: dims.into(), packed, heads_first, block_size, mask, seed }
    }
}

proptest! {
    #![proptest_config(config(64))]

    #[test]
    fn any_layout_and_mask(case in cases()) {
        for_each_element!(check_case(&case));
    }
}

fn paged(lengths: &[(usize, usize)], group: usize, dims: [usize; 3], mask: MaskKind) -> Case {
    let (lengths, block_size) = (lengths.to_vec(), Some(128));
    Case { lengths, group, kv_heads: 1, dims, packed: true, heads_first: false, block_size, mask, seed: 0 }
}

#[test]
fn decode_verify_and_prefill_in_one_batch() {
    let lengths = [(1, 4500), (4, 257), (1, 128), (30, 129), (1, 1)];
    for_each_element!(check_case(&paged(&lengths, 8, [128, 0, 128], MaskKind::BottomRight)));
}

#[test]
fn latent_decode_with_more_heads_than_a_task_has_rows() {
    check_case::<half::bf16>(&paged(&[(1, 270), (2, 20)], 128, [512, 64, 512], MaskKind::BottomRight));
}

#[test]
fn a_band_may_be_unbounded() {
    check_case::<f32>(&paged(&[(9, 40)], 2, [16, 0, 16], MaskKind::Band(i64::MAX, i64::MAX)));
}

/// Attention of `queries` zero queries over two keys, with one head of width one.
fn two_keys(keys: [f32; 2], queries: usize, out_strides: Strides) -> Vec<f32> {
    let (zeros, mut out) = (vec![0.0; queries], vec![0.0; queries]);
    let heads = |data| Heads { data, dim: 1, strides: Strides { outer: 0, token: 1, head: 0 } };
    let inputs = Attention {
        sequences: &[Sequence { query_start: 0, query_len: queries, kv_start: 0, kv_len: 2 }],
        heads: 1,
        kv_heads: 1,
        query: heads(&zeros[..]),
        key: heads(&keys[..]),
        value: heads(&[1.0, 3.0][..]),
        extra: None,
        block_table: None,
        mask: Mask::CausalTopLeft,
        scale: 1.0,
    };
    attention(&ThreadPool::new(1), &inputs, HeadsMut { data: &mut out, strides: out_strides }, None);
    out
}

#[test]
fn a_nan_key_reaches_only_the_queries_that_see_it() {
    let strides = Strides { outer: 0, token: 1, head: 0 };
    let out = two_keys([0.0, f32::NAN], 2, strides);
    assert!(out[0] == 1.0 && out[1].is_nan(), "{out:?}");
    assert!(two_keys([f32::NAN, 0.0], 1, strides)[0].is_nan());
}

#[test]
#[should_panic(expected = "overlap")]
fn overlapping_outputs_panic() {
    two_keys([0.0; 2], 2, Strides { outer: 0, token: 0, head: 0 });
}
