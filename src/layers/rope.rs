//! The cosines and sines of rotary position embedding.

use super::loader::Loader;
use crate::Result;
use crate::acl::{Tensor, Writer, ops};

/// One row per position, `[context, head_dim]`, with each frequency in both halves.
#[derive(Debug)]
pub(super) struct RopeTables {
    cos: Tensor,
    sin: Tensor,
}

/// The rows for one step's tokens, `[tokens, head_dim]`.
#[derive(Debug)]
pub(super) struct Angles {
    pub(super) cos: Tensor,
    pub(super) sin: Tensor,
}

impl RopeTables {
    pub(super) fn bytes(loader: &Loader) -> usize {
        2 * loader.config().max_context * loader.config().head_dim * loader.dtype().size()
    }

    pub(super) fn new(loader: &Loader) -> Result<Self> {
        let (stream, config, dtype) = (loader.stream(), loader.config(), loader.dtype());
        let (frequencies, factor) = (config.rope.inverse_frequencies(), config.rope.attention_factor());
        let table = |function: fn(f32) -> f32| -> Result<Tensor> {
            let table = Tensor::resident(stream, &[config.max_context, config.head_dim], dtype)?;
            if loader.is_weightless() {
                return Ok(table);
            }
            let mut writer = Writer::new(&table)?;
            for position in 0..config.max_context {
                // The angle is an f32 product, as it was when the model was trained.
                let half: Vec<f32> = frequencies.iter().map(|f| function(position as f32 * f) * factor).collect();
                writer.put(&dtype.encode(&half).repeat(2))?;
            }
            writer.finish()?;
            Ok(table)
        };
        Ok(Self { cos: table(f32::cos)?, sin: table(f32::sin)? })
    }

    pub(super) fn at(&self, positions: &Tensor) -> Result<Angles> {
        Ok(Angles {
            cos: ops::index_select(&self.cos, 0, positions)?,
            sin: ops::index_select(&self.sin, 0, positions)?,
        })
    }
}
