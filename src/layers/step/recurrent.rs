//! What a layer of linear attention keeps of each sequence.

use super::{LayerCache, Step};
use crate::acl::Tensor;
use crate::{Error, Result};

impl LayerCache {
    pub(in crate::layers) fn convolve(&mut self, _step: &Step, _rows: &Tensor, _weight: &Tensor) -> Result<Tensor> {
        Err(Error::Unsupported("this cache holds no recurrent state".into()))
    }

    pub(in crate::layers) fn delta_rule(
        &mut self,
        _step: &Step,
        _qkv: [&Tensor; 3],
        _beta: &Tensor,
        _log_decay: &Tensor,
    ) -> Result<Tensor> {
        Err(Error::Unsupported("this cache holds no recurrent state".into()))
    }
}
