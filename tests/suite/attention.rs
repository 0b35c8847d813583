//! FusedInferAttentionScore against PyTorch, whose results `scripts/fixtures/attention.py` recorded.

use acl_cpu::Profile;
use ascend_llm::acl::ops::{Attend, Attended, AttentionLayout, CausalMask};
use ascend_llm::acl::{DType, Device, Error, Operator, Stream, Tensor};
use half::{bf16, f16};
use rand::SeedableRng;
use rand::seq::SliceRandom;
use safetensors::SafeTensors;

use crate::common;

const LAYOUTS: [AttentionLayout; 4] =
    [AttentionLayout::Bsh, AttentionLayout::Bsnd, AttentionLayout::Bnsd, AttentionLayout::Tnd];
const VERSIONS: [Operator; 2] = [Operator::FusedInferAttentionScore, Operator::FusedInferAttentionScoreV4];
const BLOCK: usize = 128;
/// Fills whatever no sequence owns. It is far outside the inputs' range, so reading it shows.
const PADDING: f32 = 24.0;
const LSE_TOLERANCE: f32 = 1e-3;

#[test]
fn attention_matches_pytorch() {
    let device = common::device();
    check_every_case(&device, (!device.is_card()).then(chosen_profile));
}

#[test]
fn the_other_profiles_match_pytorch_or_refuse_what_their_release_does() {
    let with_own_attention = [Profile::Cann8_1, Profile::Current, Profile::Next];
    for profile in with_own_attention.into_iter().filter(|&profile| profile != chosen_profile()) {
        check_every_case(&common::cpu_device(common::strict_options().profile(profile)), Some(profile));
    }
}

fn chosen_profile() -> Profile {
    let name = std::env::var("ACL_CPU_PROFILE").unwrap_or_default();
    if name.trim().is_empty() { Profile::default() } else { name.trim().parse().unwrap() }
}

/// A card has no `profile`: it may refuse what any release does, but must run each case in some way.
fn check_every_case(device: &Device, profile: Option<Profile>) {
    let stream = Stream::new(device).unwrap();
    let mask = CausalMask::new(&stream).unwrap();
    let cases = read_cases();
    assert_eq!(cases.len(), 49);
    for case in &cases {
        for dtype in [DType::F16, DType::Bf16] {
            let inputs = Inputs::new(&stream, case, dtype);
            let cache = inputs.paged();
            let mut ran = 0;
            for layout in LAYOUTS {
                let query = inputs.laid_out(&inputs.query, &case.query_lengths, case.heads, layout);
                for (keys, paged) in [(&inputs.unpaged(layout), false), (&cache, true)] {
                    for (version, lse) in VERSIONS.into_iter().flat_map(|version| [(version, false), (version, true)]) {
                        let mode = Mode { version, layout, dtype, paged, lse };
                        let what = format!("{} as {mode:?} under {profile:?}", case.name);
                        let refuses = |&profile: &Profile| mode.is_refused(profile, case.dim);
                        match mode.launch(case, &query, keys, &mask) {
                            Ok(result) => {
                                assert!(!profile.iter().any(refuses), "{what} was not refused");
                                compare(case, mode, &result, &what);
                                ran += 1;
                            }
                            Err(error) => {
                                let expected = profile.as_ref().map_or(Profile::ALL.iter().any(refuses), refuses);
                                let is_refusal = matches!(error, Error::Missing { .. } | Error::Operator { .. });
                                assert!(expected && is_refusal, "{what}: {error}");
                            }
                        }
                    }
                }
            }
            assert!(ran > 0, "{} in {dtype} was refused in every mode", case.name);
        }
    }
}

#[derive(serde::Deserialize)]
struct Case {
    name: String,
    heads: usize,
    kv_heads: usize,
    dim: usize,
    query_lengths: Vec<usize>,
    kv_lengths: Vec<usize>,
    causal: bool,
    /// `[tokens, heads, dim]`
    #[serde(skip)]
    output: Vec<f32>,
    /// `[tokens, heads]`
    #[serde(skip)]
    lse: Vec<f32>,
}

fn read_cases() -> Vec<Case> {
    let bytes = std::fs::read(common::repository_path("test-data/reference/attention.safetensors")).unwrap();
    let (_, header) = SafeTensors::read_metadata(&bytes).unwrap();
    let mut listing: serde_json::Value =
        serde_json::from_str(&header.metadata().as_ref().unwrap()["attention"]).unwrap();
    assert_eq!(listing["version"], 1);
    let file = SafeTensors::deserialize(&bytes).unwrap();
    let floats = |name: String| {
        file.tensor(&name).unwrap().data().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect()
    };
    let complete = |case: Case| Case {
        output: floats(format!("{}.output", case.name)),
        lse: floats(format!("{}.lse", case.name)),
        ..case
    };
    serde_json::from_value::<Vec<Case>>(listing["cases"].take()).unwrap().into_iter().map(complete).collect()
}

/// One of the ways to ask for a case.
#[derive(Clone, Copy, Debug)]
struct Mode {
    version: Operator,
    layout: AttentionLayout,
    dtype: DType,
    paged: bool,
    lse: bool,
}

impl Mode {
    fn is_refused(self, profile: Profile, dim: usize) -> bool {
        let is_v1 = self.version == Operator::FusedInferAttentionScore;
        let beyond_first_tnd_kernel = self.paged || self.dtype == DType::F16 || dim == 64;
        match profile {
            Profile::Cann8_1 => !is_v1 || (self.layout == AttentionLayout::Tnd && beyond_first_tnd_kernel),
            Profile::Next => is_v1,
            _ => false,
        }
    }

    fn launch(self, case: &Case, query: &Tensor, keys: &Keys, mask: &CausalMask) -> Result<Attended, Error> {
        let scale = (case.dim as f64).powf(-0.5);
        let mut call =
            Attend::new(self.layout, query, &keys.key, &keys.value, case.heads, scale).kv_heads(case.kv_heads);
        let is_even = [&case.query_lengths, &case.kv_lengths].iter().all(|all| all.iter().all(|&n| n == all[0]));
        if !is_even || self.paged || self.layout == AttentionLayout::Tnd {
            call = call.lengths(&case.query_lengths, &case.kv_lengths);
        }
        if let Some(table) = &keys.block_table {
            call = call.paged(table);
        }
        if case.causal {
            call = call.causal(mask);
        }
        if self.lse {
            call = call.with_log_sum_exp();
        }
        if self.version == Operator::FusedInferAttentionScore { call.launch_v1() } else { call.launch_v4() }
    }
}

struct Keys {
    key: Tensor,
    value: Tensor,
    block_table: Option<Tensor>,
}

/// A case's inputs on the host, each `[tokens, heads, dim]` as the bits of `dtype`.
struct Inputs<'a> {
    stream: &'a Stream,
    case: &'a Case,
    dtype: DType,
    query: Vec<u16>,
    key: Vec<u16>,
    value: Vec<u16>,
}

impl<'a> Inputs<'a> {
    fn new(stream: &'a Stream, case: &'a Case, dtype: DType) -> Self {
        let levels: Vec<u16> = (-64..64).map(|level| bits(level as f32 / 32.0, dtype)).collect();
        // The script's `noise`.
        let noise = |seed: u32, lengths: &[usize], heads: usize| {
            let mix = |x: u32| (x ^ (x >> 16)).wrapping_mul(0x45D_9F3B);
            let count = lengths.iter().sum::<usize>() * heads * case.dim;
            (0..count as u32).map(|i| levels[(mix(mix(i + (seed << 24))) >> 25) as usize]).collect()
        };
        let [key, value] = [2, 3].map(|seed| noise(seed, &case.kv_lengths, case.kv_heads));
        Self { stream, case, dtype, query: noise(1, &case.query_lengths, case.heads), key, value }
    }

    /// Uploads a tensor of `shape` that has the n-th head of `packed` as its `rows[n]`-th.
    fn scatter(&self, packed: &[u16], rows: impl Iterator<Item = usize>, shape: &[usize]) -> Tensor {
        let dim = self.case.dim;
        let mut all = [bits(PADDING, self.dtype)].repeat(shape.iter().product());
        rows.zip(packed.chunks(dim)).for_each(|(row, head)| all[row * dim..][..dim].copy_from_slice(head));
        Tensor::from_bytes(self.stream, bytemuck::cast_slice(&all), shape, self.dtype).unwrap()
    }

    fn laid_out(&self, packed: &[u16], lengths: &[usize], heads: usize, layout: AttentionLayout) -> Tensor {
        let (batch, longest, dim) = (lengths.len(), *lengths.iter().max().unwrap(), self.case.dim);
        let shape = match layout {
            AttentionLayout::Bsh => vec![batch, longest, heads * dim],
            AttentionLayout::Bsnd => vec![batch, longest, heads, dim],
            AttentionLayout::Bnsd => vec![batch, heads, longest, dim],
            _ => vec![lengths.iter().sum(), heads, dim],
        };
        self.scatter(packed, rows(layout, lengths, heads).into_iter(), &shape)
    }

    fn unpaged(&self, layout: AttentionLayout) -> Keys {
        let Case { kv_lengths, kv_heads, .. } = self.case;
        let [key, value] = [&self.key, &self.value].map(|packed| self.laid_out(packed, kv_lengths, *kv_heads, layout));
        Keys { key, value, block_table: None }
    }

    /// Caches whose blocks are dealt out in shuffled order. Block 0, with which tables are padded, is no one's.
    fn paged(&self) -> Keys {
        let Case { kv_lengths, kv_heads, dim, .. } = self.case;
        let needed: Vec<usize> = kv_lengths.iter().map(|length| length.div_ceil(BLOCK)).collect();
        let (blocks, width) = (needed.iter().sum::<usize>() + 2, *needed.iter().max().unwrap());
        let mut free: Vec<i32> = (1..blocks as i32).collect();
        free.shuffle(&mut rand_chacha::ChaCha8Rng::seed_from_u64(self.key.len() as u64));
        let (mut table, mut slots) = (vec![0; needed.len() * width], Vec::new());
        for ((row, &count), &length) in table.chunks_mut(width).zip(&needed).zip(kv_lengths) {
            row[..count].fill_with(|| free.pop().unwrap());
            slots.extend((0..length).map(|token| row[token / BLOCK] as usize * BLOCK + token % BLOCK));
        }
        let [key, value] = [&self.key, &self.value].map(|packed| {
            let rows = slots.iter().flat_map(|slot| slot * kv_heads..(slot + 1) * kv_heads);
            self.scatter(packed, rows, &[blocks, BLOCK, kv_heads * dim])
        });
        let table = Tensor::from_slice(self.stream, &table, &[needed.len(), width]).unwrap();
        Keys { key, value, block_table: Some(table) }
    }
}

fn bits(value: f32, dtype: DType) -> u16 {
    if dtype == DType::F16 { f16::from_f32(value).to_bits() } else { bf16::from_f32(value).to_bits() }
}

/// Where `layout` has each head of each token of each sequence, counted in heads.
fn rows(layout: AttentionLayout, lengths: &[usize], heads: usize) -> Vec<usize> {
    let longest = *lengths.iter().max().unwrap();
    let tokens = lengths.iter().enumerate().flat_map(|(sequence, &length)| (0..length).map(move |t| (sequence, t)));
    let all = tokens.flat_map(|(sequence, token)| (0..heads).map(move |head| (sequence, token, head)));
    let row = |(packed, (sequence, token, head))| match layout {
        AttentionLayout::Tnd => packed,
        AttentionLayout::Bnsd => (sequence * heads + head) * longest + token,
        _ => (sequence * longest + token) * heads + head,
    };
    all.enumerate().map(row).collect()
}

/// Judges each token alone, so that one wrong token cannot hide among many right ones.
fn compare(case: &Case, mode: Mode, result: &Attended, what: &str) {
    // The largest relative error of one rounding to the dtype.
    let noise = if mode.dtype == DType::F16 { f16::EPSILON.to_f64() } else { bf16::EPSILON.to_f64() } / 2.0;
    let output = result.output.to_f32().unwrap();
    let places = rows(mode.layout, &case.query_lengths, case.heads);
    assert_eq!(places.len() * case.dim, case.output.len());
    for (token, (heads, expected)) in
        places.chunks(case.heads).zip(case.output.chunks(case.heads * case.dim)).enumerate()
    {
        let got = heads.iter().map(|row| &output[row * case.dim..][..case.dim]).collect::<Vec<_>>().concat();
        let (cosine, error) = (cosine(&got, expected), common::relative_l2(&got, expected));
        assert!(cosine >= 0.999 && error <= noise, "{what}, token {token}: cosine {cosine}, relative L2 {error}");
    }

    assert_eq!(result.log_sum_exp.is_some(), mode.lse);
    if let Some(lse) = &result.log_sum_exp {
        let lse = lse.to_f32().unwrap();
        let layout = if mode.layout == AttentionLayout::Tnd { mode.layout } else { AttentionLayout::Bnsd };
        for (row, expected) in rows(layout, &case.query_lengths, case.heads).into_iter().zip(&case.lse) {
            assert!((lse[row] - expected).abs() <= LSE_TOLERANCE, "{what}: log-sum-exp {}, not {expected}", lse[row]);
        }
    }
}

fn cosine(a: &[f32], b: &[f32]) -> f64 {
    let (mut ab, mut aa, mut bb) = (0.0, 0.0, 0.0);
    for (&a, &b) in a.iter().zip(b) {
        let (a, b) = (f64::from(a), f64::from(b));
        (ab, aa, bb) = (ab + a * b, aa + a * a, bb + b * b);
    }
    ab / (aa * bb).sqrt()
}
