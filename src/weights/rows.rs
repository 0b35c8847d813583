//! Quantised weights from a caller's own packed rows.

use super::int_format::MAX_AXIS;
use super::piece::Piece;
use super::sharding::Share;
use super::stack::{Stack, Storage};
use super::upload::IntUpload;
use super::weight::Weight;
use crate::acl::{DType, Layout, Stream};
use crate::checkpoint::IntType;
use crate::checkpoint::quant::{self, Quantized};
use crate::error::ensure;
use crate::{Error, Result};

/// A matrix of packed integers with one scale per row: `weight = value * scale`.
///
/// | Type | A byte holds | Value |
/// |---|---|---|
/// | [`Int8`](IntType::Int8) | one weight | the byte, as two's complement |
/// | [`Int4`](IntType::Int4) | two, the first in the low nibble | the nibble minus 8 |
/// | [`Int2`](IntType::Int2) | four, the first in the lowest bits | the two bits minus 2 |
///
/// Each row starts on a byte. On the device int2 becomes int4, and scales and weights are rounded to the activations'
/// dtype.
///
/// ```
/// use ascend_llm::acl::{DType, Device, DeviceSpec, Stream, Tensor};
/// use ascend_llm::checkpoint::IntType;
/// use ascend_llm::layers::{Linear, PackedRows};
///
/// let stream = Stream::new(&Device::open(DeviceSpec::Cpu)?)?;
/// let rows = PackedRows::new(IntType::Int4, [2, 2], &[0xa9, 0x7b], &[0.5, 2.0])?; // [[1, 2], [3, -1]]
/// let layer = Linear::from_packed(&stream, rows, DType::Bf16)?;
/// let x = Tensor::from_f32(&stream, &[1.0, 4.0], &[1, 2], DType::Bf16)?;
/// assert_eq!(layer.forward(&x)?.to_f32()?, [4.5, -2.0]);
/// # Ok::<(), ascend_llm::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct PackedRows<'a> {
    int: IntType,
    shape: [usize; 2],
    bytes: &'a [u8],
    scales: &'a [f32],
}

impl<'a> PackedRows<'a> {
    /// `shape` is `[outputs, inputs]`, and `scales` has an entry for each output.
    ///
    /// # Errors
    /// If the shape is empty or has over 65535 inputs once padded to whole bytes, or `bytes` or `scales` has another length than it implies.
    pub fn new(int: IntType, shape: [usize; 2], bytes: &'a [u8], scales: &'a [f32]) -> Result<Self> {
        let [outputs, inputs] = shape;
        let most = if int == IntType::Int8 { MAX_AXIS } else { MAX_AXIS - 1 };
        ensure!(
            outputs > 0 && (1..=most).contains(&inputs),
            "packed rows cannot be {shape:?}: give at least one row, of 1 to {most} weights"
        );
        ensure!(scales.len() == outputs, "{outputs} packed rows need as many scales, but got {}", scales.len());
        let (row, given) = (int.bytes(inputs), bytes.len());
        ensure!(
            given == outputs * row,
            "{outputs} rows of {inputs} {int:?} weights need {row} bytes each, but got {given} in all"
        );
        Ok(Self { int, shape, bytes, scales })
    }

    fn piece(&self) -> Piece<'a> {
        let integers = quant::raw_rows(self.int, self.shape, self.bytes, self.scales);
        Piece::whole("the packed rows", Quantized::Int(integers), self.shape)
    }

    /// The fewest weights whose outputs, side by side, are those of the rows.
    pub(crate) fn upload(self, stream: &Stream, dtype: DType) -> Result<Vec<Weight>> {
        let stacks = Stack::fused(vec![self.piece()], Share::all(self.shape[1]));
        stacks.iter().map(|stack| upload(stream, stack, dtype)).collect()
    }

    pub(crate) fn upload_experts(experts: &[Self], stream: &Stream, dtype: DType) -> Result<Weight> {
        let first = experts.first().ok_or_else(|| Error::InvalidInput("give at least one expert".into()))?;
        for (index, other) in experts.iter().enumerate() {
            let is_alike = (other.int, other.shape) == (first.int, first.shape);
            ensure!(is_alike, "all experts must be alike, but expert 0 is {first:?} and expert {index} is {other:?}");
        }
        let pieces = experts.iter().map(PackedRows::piece).collect();
        upload(stream, &Stack::of_experts(pieces, Share::all(first.shape[1]), experts.len()), dtype)
    }
}

impl std::fmt::Debug for PackedRows<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "PackedRows({:?} {:?})", self.int, self.shape)
    }
}

fn upload(stream: &Stream, stack: &Stack, dtype: DType) -> Result<Weight> {
    ensure!(
        matches!(dtype, DType::F16 | DType::Bf16),
        "a quantised layer's activations must be f16 or bf16, not {dtype}"
    );
    let Storage::Int(format) = &stack.storage else { unreachable!("rows with one scale each have an integer format") };
    Ok(IntUpload { stream, slots: None, dtype, layout: Layout::Nd, format, experts: stack.experts }
        .run(&stack.pieces)?
        .into())
}
