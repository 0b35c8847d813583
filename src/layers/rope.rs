//! The cosines and sines of rotary position embedding.

use crate::Result;
use crate::acl::{DType, Tensor, Writer, ops};
use crate::checkpoint::Config;
use crate::weights::Loader;

/// The cosines and then the sines, `[2, context, rotary_dim]`, with each frequency in both halves of a row. They are one
/// tensor so that one call gathers both.
#[derive(Debug)]
pub(super) struct RopeTables(Tensor);

/// The rows for one step's tokens, `[tokens, rotary_dim]`.
#[derive(Debug)]
pub(super) struct Angles {
    pub(super) cos: Tensor,
    pub(super) sin: Tensor,
}

impl RopeTables {
    pub(super) fn bytes(config: &Config, dtype: DType) -> usize {
        2 * config.max_context * config.rotary_dim() * dtype.size()
    }

    pub(super) fn new(loader: &Loader) -> Result<Self> {
        let (stream, config, dtype) = (loader.stream(), loader.config(), loader.dtype());
        let (frequencies, factor) = (config.rope.inverse_frequencies(), config.rope.attention_factor());
        let tables = Tensor::resident(stream, &[2, config.max_context, config.rotary_dim()], dtype)?;
        if !loader.is_weightless() {
            let mut writer = Writer::new(&tables)?;
            for function in [f32::cos, f32::sin] {
                for position in 0..config.max_context {
                    // The angle is an f32 product, as it was when the model was trained.
                    let half: Vec<f32> = frequencies.iter().map(|f| function(position as f32 * f) * factor).collect();
                    writer.put(&dtype.encode(&half).repeat(2))?;
                }
            }
            writer.finish()?;
        }
        Ok(Self(tables))
    }

    pub(super) fn at(&self, positions: &Tensor) -> Result<Angles> {
        let both = ops::index_select(&self.0, 1, positions)?;
        let table = |index| both.narrow(0, index, 1)?.reshape(&both.shape()[1..]);
        Ok(Angles { cos: table(0)?, sin: table(1)? })
    }
}
