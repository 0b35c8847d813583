//! Gives each expert of a layer one row of its own, whatever the router would choose.

use std::cell::Cell;

use crate::Result;
use crate::acl::Tensor;
use crate::checkpoint::spec::SparseSpec;
use crate::layers::{Backdrop, Batch, Residual};
use crate::model::DecoderLayer;
use crate::validate::tap::{EXPERT_IDS, EXPERT_WEIGHTS};

/// The block's output when expert `e` gets row `e` of `input` with the weight `weights[e]`, and this rank's term of that
/// if it is a sum over ranks. `norm` is the tap that the block reads.
pub(super) fn probe_experts(
    backdrop: &Backdrop,
    layer: &DecoderLayer,
    norm: &str,
    block: &SparseSpec,
    [input, weights]: [&[f32]; 2],
) -> Result<(Vec<f32>, Option<Vec<f32>>)> {
    let (experts, top_k) = (block.config.num_experts, block.config.top_k);
    // A row's other slots go to the experts that follow, with no weight.
    let slots = (0..experts).flat_map(|row| (0..top_k).map(move |slot| (row, slot)));
    let (ids, weights): (Vec<_>, Vec<_>) =
        slots.map(|(row, slot)| (((row + slot) % experts) as f32, if slot == 0 { weights[row] } else { 0.0 })).unzip();

    let mut output = Vec::new();
    let mut observer = |name: &str, tensor: Tensor| -> Result<Tensor> {
        let values = match name.strip_prefix(block.path.as_str()) {
            _ if name == norm => input,
            Some(EXPERT_IDS) => &ids,
            Some(EXPERT_WEIGHTS) => &weights,
            Some("") => {
                output = tensor.to_f32()?;
                return Ok(tensor);
            }
            _ => return Ok(tensor),
        };
        Ok(Tensor::from_f32(tensor.stream(), values, tensor.shape(), tensor.dtype())?)
    };
    let term = Cell::new(None);
    let keep_term = |tensor: &Tensor| -> Result<()> {
        term.set(Some(tensor.to_f32()?));
        Ok(())
    };
    let mut batch = Batch::new();
    (0..experts as u32).for_each(|row| batch.push(&[0], 0, &[row], 1));
    let step = backdrop.step(&batch)?.observed_by(&mut observer).showing_terms(&keep_term);
    layer.feed_forward(&step, &mut Residual::from_f32(backdrop, input)?)?;
    drop(step);
    Ok((output, term.take()))
}
