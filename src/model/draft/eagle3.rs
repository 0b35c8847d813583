//! An EAGLE3 head: a dense layer that attends over a token's embedding and a mixture of the model's layers, side by side.

use crate::Result;
use crate::acl::{DType, Tensor, ops};
use crate::checkpoint::draft::Eagle3Config;
use crate::checkpoint::spec::{LayerSpec, MixerSpec, MlpSpec};
use crate::layers::{Attention, Embedding, Head, LayerCache, Linear, Loader, Mlp, Residual, RmsNorm, Step};

#[derive(Debug)]
pub(in crate::model) struct Eagle3 {
    /// Undoes the rotation of the model's residual stream. Folding it into `fc` and the embedding would save a small
    /// product, but take a second embedding, and cannot be done across a norm.
    rotation: Option<Linear>,
    tap_norms: Vec<RmsNorm>,
    input_norm: Option<RmsNorm>,
    fc: Linear,
    embed_tokens: Option<Embedding>,
    input_layernorm: RmsNorm,
    hidden_norm: RmsNorm,
    self_attn: Attention,
    post_attention_layernorm: RmsNorm,
    mlp: Mlp,
    norm: RmsNorm,
    lm_head: Option<Head>,
    /// The model's id for each of `lm_head`'s rows, if they differ.
    pub(super) token_ids: Option<Tensor>,
    norm_before_residual: bool,
    norm_output: bool,
}

impl Eagle3 {
    /// `loader` is the model's.
    pub(super) fn load(loader: &Loader, config: &Eagle3Config) -> Result<Self> {
        let (spec, contents) = (config.spec(), config.contents);
        let LayerSpec { norms, mixer: MixerSpec::Grouped(attention), mlp: MlpSpec::Dense(mlp), .. } =
            &spec.model.layers[0]
        else {
            unreachable!("a head's layer is Llama's or Qwen3's")
        };
        let lm_head = loader.for_head(config, config.draft_vocab_size, |loader| {
            contents.has_lm_head.then(|| Head::load(loader, None)).transpose()
        })?;
        loader.for_head(config, config.layer.vocab_size, |loader| {
            let norm = |spec| RmsNorm::from_spec(loader, spec);
            let token_ids = || {
                loader.filled(&[config.draft_vocab_size], DType::I32, |fill| {
                    // No vocabulary has an id that f32 would round.
                    let ids = config.token_ids(fill.weights())?;
                    fill.floats(&Vec::from_iter(ids.into_iter().map(|id| id as f32)))
                })
            };
            Ok(Self {
                rotation: spec.rotation.as_ref().map(|module| Linear::load_whole(loader, module)).transpose()?,
                tap_norms: spec.tap_norms.iter().map(norm).collect::<Result<_>>()?,
                input_norm: spec.input_norm.as_ref().map(norm).transpose()?,
                fc: Linear::load_whole(loader, &spec.fc)?,
                embed_tokens: contents.has_embedding.then(|| Embedding::load(loader)).transpose()?,
                input_layernorm: norm(&norms[0])?,
                hidden_norm: norm(&spec.hidden_norm)?,
                self_attn: Attention::from_spec(loader, attention)?,
                post_attention_layernorm: norm(&norms[1])?,
                mlp: Mlp::from_spec(loader, mlp, loader.shares().mlp_width)?,
                norm: norm(&spec.model.norm)?,
                lm_head,
                token_ids: contents.maps_tokens.then(token_ids).transpose()?,
                norm_before_residual: config.norm_before_residual,
                norm_output: config.norm_output,
            })
        })
    }

    /// Each of `taps` and the result are `[tokens, hidden]`.
    pub(super) fn features(&self, taps: &[Tensor]) -> Result<Tensor> {
        let prepare = |(index, tap): (usize, &Tensor)| {
            let tap = self.unrotated(tap.clone())?;
            self.tap_norms.get(index).map_or(Ok(tap.clone()), |norm| norm.apply(&tap))
        };
        let joined = ops::concat(&taps.iter().enumerate().map(prepare).collect::<Result<Vec<_>>>()?, 1)?;
        match &self.input_norm {
            Some(norm) => self.fc.forward(&norm.apply(&joined)?),
            None => self.fc.forward(&joined),
        }
    }

    /// The hidden state of the wanted rows, if there are any. `embed_tokens` is the model's.
    pub(super) fn forward(
        &self,
        step: &Step,
        embed_tokens: &Embedding,
        features: &Tensor,
        cache: &mut LayerCache,
    ) -> Result<Option<Tensor>> {
        let embedded = match &self.embed_tokens {
            Some(own) => own.forward(step)?,
            None => self.unrotated(embed_tokens.forward(step)?)?,
        };
        let normed = self.hidden_norm.forward(step, features)?;
        let joined = ops::concat(&[&self.input_layernorm.forward(step, &embedded)?, &normed], 1)?;
        let attended = self.self_attn.forward(step, &joined, cache)?;
        if !step.wants_results() {
            return Ok(None);
        }
        let mut hidden = Residual::from_tensor(step, if self.norm_before_residual { &normed } else { features })?;
        hidden.add(step, attended, "draft.attention_residual")?;
        hidden.keep_wanted_rows(step)?;
        let x = hidden.normed(step, &self.post_attention_layernorm)?;
        hidden.add(step, self.mlp.forward(step, &x)?, "draft.layer")?;
        if self.norm_output { hidden.normed(step, &self.norm) } else { hidden.into_tensor(step) }.map(Some)
    }

    /// `lm_head` is the model's.
    pub(super) fn logits(&self, hidden: &Tensor, lm_head: &Head) -> Result<Tensor> {
        let normed = if self.norm_output { hidden.clone() } else { self.norm.apply(hidden)? };
        self.lm_head.as_ref().unwrap_or(lm_head).forward(&normed)
    }

    fn unrotated(&self, x: Tensor) -> Result<Tensor> {
        self.rotation.as_ref().map_or(Ok(x.clone()), |rotation| rotation.forward(&x))
    }
}
