//! Gated DeltaNet: linear attention over a recurrent state.

use std::ops::Range;

use super::linear::{Linear, SplitLinear};
use super::lookup::no_such_mixer;
use super::norm::RmsNorm;
use super::step::{LayerCache, Shard, Step};
use crate::Result;
use crate::acl::{DType, Tensor, ops};
use crate::checkpoint::LinearConfig;
use crate::checkpoint::spec::{DeltaNetInputs, DeltaNetSpec, MixerSpec};
use crate::weights::{Loader, Part, Share};

/// Added to the sum of squares of a query or key head.
const L2_EPSILON: f64 = 1e-6;

/// Linear attention as in Qwen3-Next. Each value head has a matrix that maps keys to values. A token lets it decay,
/// corrects it towards its own value, and reads it with its query. There are no positions.
#[derive(Debug)]
pub struct GatedDeltaNet {
    path: String,
    config: LinearConfig,
    /// To `q | k | v`, the output's gate `z`, the correction's strength `b` and the decay's step `a`.
    in_proj: SplitLinear<4>,
    /// `[conv_width, channels]`, from the oldest token to the newest.
    conv_weight: Tensor,
    /// The weight with which an RMS norm gives heads of unit length.
    l2_weight: Tensor,
    /// `[value_heads]`, in f32: what a step's softplus is multiplied by, and what is added to the step first.
    rate: Tensor,
    step_bias: Tensor,
    norm: RmsNorm,
    out_proj: Linear,
    key_heads: Share,
    value_heads: Share,
}

impl GatedDeltaNet {
    /// Loads the module at `path`, such as `model.layers.0.linear_attn`.
    ///
    /// # Errors
    /// Also if that layer has another kind of attention.
    pub fn load(loader: &Loader, path: &str) -> Result<Self> {
        match loader.spec().mixer(path) {
            Some(MixerSpec::DeltaNet(spec)) => Self::from_spec(loader, spec),
            _ => Err(no_such_mixer(loader, path)),
        }
    }

    pub(crate) fn from_spec(loader: &Loader, spec: &DeltaNetSpec) -> Result<Self> {
        let LinearConfig { key_dim, value_dim, conv_width, .. } = spec.config;
        let (key_heads, value_heads) = (loader.shares().linear_key_heads, loader.shares().linear_value_heads);
        let hidden = Share::all(loader.config().hidden_size);
        let channels = channels(spec.config, key_heads, value_heads);
        let conv_weight = loader.filled(&[conv_width, channels.len()], loader.dtype(), |fill| {
            let stored = fill.stored(&spec.conv, &spec.conv_shape())?;
            let offsets =
                (0..conv_width).flat_map(|tap| channels.iter().map(move |channel| channel * conv_width + tap));
            fill.floats(&Vec::from_iter(offsets.map(|offset| stored[offset])))
        })?;
        let per_head = |name: &str, convert: fn(f32) -> f32| {
            loader.filled(&[value_heads.len], DType::F32, |fill| {
                let stored = fill.stored(name, &[value_heads.whole])?;
                fill.floats(&Vec::from_iter(stored[value_heads.range()].iter().copied().map(convert)))
            })
        };
        let l2_weight = vec![(key_dim as f32).sqrt().recip(); key_dim];
        Ok(Self {
            path: spec.path.clone(),
            config: spec.config,
            in_proj: SplitLinear::load(loader, input_parts(spec, &channels, value_heads), hidden)?,
            conv_weight,
            l2_weight: loader.filled(&[key_dim], DType::F32, |fill| fill.floats(&l2_weight))?,
            rate: per_head(&spec.log_rate, |log_rate| -log_rate.exp())?,
            step_bias: per_head(&spec.step_bias, |bias| bias)?,
            norm: RmsNorm::from_spec(loader, &spec.norm)?.over_heads(Shard::of(value_heads)),
            out_proj: Linear::load_parts(loader, &[Part::new(&spec.output, hidden)], value_heads.times(value_dim))?,
            key_heads,
            value_heads,
        })
    }

    /// `x` and the result are `[tokens, hidden]`. Each sequence's state in `cache` moves on by its tokens.
    pub fn forward(&self, step: &Step, x: &Tensor, cache: &mut LayerCache) -> Result<Tensor> {
        let tap_k = |name, tensor| step.tap_shard(&self.path, name, Shard::of(self.key_heads), tensor);
        let tap_v = |name, tensor| step.tap_shard(&self.path, name, Shard::of(self.value_heads), tensor);
        let ([tokens, _], LinearConfig { key_dim, value_dim, .. }) = (x.dims()?, self.config);
        let by_token = |x: &Tensor| x.reshape(&[tokens, x.len() / tokens]);

        let [mut qkv, z, b, a] = self.in_proj.forward(step, x)?;
        if step.is_observed() {
            let [q, k, v] = self.heads(step, &qkv, ["in_proj_q", "in_proj_k", "in_proj_v"])?;
            qkv = ops::concat(&[by_token(&q)?, by_token(&k)?, by_token(&v)?], 1)?;
        }
        let z = tap_v("in_proj_z", z.reshape(&[tokens, self.value_heads.len, value_dim])?)?;
        let (b, a) = (tap_v("in_proj_b", b)?, tap_v("in_proj_a", a)?);

        let convolved = cache.convolve(step, &qkv, &self.conv_weight)?;
        let [q, k, v] = self.heads(step, &convolved, ["q_conv", "k_conv", "v_conv"])?;
        let unit_length = |x: &Tensor| ops::rms_norm(x, &self.l2_weight, L2_EPSILON / key_dim as f64);
        let (q, k) = (tap_k("q_norm", unit_length(&q)?)?, tap_k("k_norm", unit_length(&k)?)?);
        let beta = tap_v("beta", ops::sigmoid(&b)?)?;
        let time_step = ops::softplus(&ops::add(&ops::cast(&a, DType::F32)?, &self.step_bias)?)?;
        let log_decay = tap_v("log_decay", ops::mul(&time_step, &self.rate)?)?;

        let heads = tap_v("attention", cache.delta_rule(step, [&q, &k, &v], &beta, &log_decay)?)?;
        let gated = self.norm.forward_gated(step, &heads, &z)?;
        let partial = self.out_proj.forward(&by_token(&gated)?)?;
        step.tap(&self.path, "out_proj", step.sum_over_ranks(partial)?)
    }

    /// Cuts `[tokens, channels]` into contiguous queries, keys and values, `[tokens, heads, width]`, and taps them.
    fn heads(&self, step: &Step, qkv: &Tensor, names: [&str; 3]) -> Result<[Tensor; 3]> {
        let ([tokens, _], key) = (qkv.dims()?, (self.key_heads, self.config.key_dim));
        let kinds = [key, key, (self.value_heads, self.config.value_dim)];
        let parts = step.kernels().split.run(qkv, &kinds.map(|(heads, dim)| heads.len * dim))?;
        let tapped = |kind: usize| {
            let (heads, dim) = kinds[kind];
            step.tap_shard(&self.path, names[kind], Shard::of(heads), parts[kind].reshape(&[tokens, heads.len, dim])?)
        };
        Ok([tapped(0)?, tapped(1)?, tapped(2)?])
    }
}

/// A rank's channels among those of all queries, all keys and all values.
fn channels(config: LinearConfig, key_heads: Share, value_heads: Share) -> Vec<usize> {
    let (keys, values) = (key_heads.times(config.key_dim), value_heads.times(config.value_dim));
    let after = |first: usize, rows: Range<usize>| first + rows.start..first + rows.end;
    keys.range().chain(after(keys.whole, keys.range())).chain(after(2 * keys.whole, values.range())).collect()
}

/// A rank's rows of `q | k | v`, `z`, `b` and `a`, wherever the checkpoint has them.
fn input_parts(spec: &DeltaNetSpec, channels: &[usize], value_heads: Share) -> [Part; 4] {
    let (config, values) = (spec.config, value_heads.times(spec.config.value_dim));
    match &spec.inputs {
        DeltaNetInputs::Separate([qkv, z, b, a]) => [
            Part::of_rows(qkv, channels.iter().copied()),
            Part::new(z, values),
            Part::new(b, value_heads),
            Part::new(a, value_heads),
        ],
        DeltaNetInputs::Interleaved([qkvz, ba]) => {
            let group = config.value_heads / config.key_heads;
            let (key, value) = (config.key_dim, group * config.value_dim);
            let qkvz_rows = by_kind(config.key_heads, &[key, key, value, value]);
            let ba_rows = by_kind(config.key_heads, &[group, group]);
            let z_rows = &qkvz_rows[qkvz_rows.len() - values.whole..];
            let gate = |rows: &[usize]| Part::of_rows(ba, value_heads.range().map(|head| rows[head]));
            [
                Part::of_rows(qkvz, channels.iter().map(|&channel| qkvz_rows[channel])),
                Part::of_rows(qkvz, values.range().map(|row| z_rows[row])),
                gate(&ba_rows),
                gate(&ba_rows[value_heads.whole..]),
            ]
        }
    }
}

/// The rows of a module that has runs of these `widths` for each of its `heads`: every head's first run, then every
/// head's second, and so on.
fn by_kind(heads: usize, widths: &[usize]) -> Vec<usize> {
    let stride: usize = widths.iter().sum();
    let runs = (0..widths.len()).map(|kind| (widths[..kind].iter().sum::<usize>(), widths[kind]));
    runs.flat_map(|(first, width)| {
        (0..heads).flat_map(move |head| (0..width).map(move |row| head * stride + first + row))
    })
    .collect()
}
