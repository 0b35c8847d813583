//! FP8 weights and their scales, which Atlas A2 can only run as wider floats.

use std::ops::Range;
use std::sync::Arc;
use std::sync::LazyLock;

use super::scheme::WHOLE_ROW;
use super::unpack::Floats;
use crate::checkpoint::Result;
use crate::checkpoint::json::{Object, as_count};

/// Which weights share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fp8Scales {
    Blocks([usize; 2]),
    /// All of them or each row's, as the number of scales shows.
    TensorOrRows,
}

pub(super) fn block_size(json: &Object, key: &str) -> Result<Option<[usize; 2]>> {
    json.parse(key, "two positive whole numbers", |value| {
        let sizes = value.as_array()?.iter().map(|size| as_count(size).filter(|size| (1..=WHOLE_ROW).contains(size)));
        sizes.collect::<Option<Vec<_>>>()?.try_into().ok()
    })
}

/// Every E4M3 code's value: a bias of 7, subnormals, and NaN in place of infinities.
static E4M3: LazyLock<[f32; 256]> = LazyLock::new(|| {
    std::array::from_fn(|code| {
        let (exponent, mantissa) = (code >> 3 & 0xF, code & 7);
        let magnitude = match (exponent, mantissa) {
            (15, 7) => f32::NAN,
            (0, _) => mantissa as f32 / 512.0,
            _ => ((8 + mantissa) << exponent) as f32 / 1024.0,
        };
        if code < 0x80 { magnitude } else { -magnitude }
    })
});

#[derive(Clone)]
pub(crate) struct Fp8Module<'a> {
    pub(super) codes: &'a [u8],
    pub(super) inputs: usize,
    pub(super) block: [usize; 2],
    pub(super) scales: Floats<'a>,
    /// Each row's place in `codes`, if that is not its own number.
    pub(super) order: Option<Arc<[usize]>>,
}

impl Fp8Module<'_> {
    pub(super) fn reordered(self, order: Arc<[usize]>) -> Self {
        Self { order: Some(order), ..self }
    }

    pub(super) fn dequantize(&self, rows: Range<usize>, columns: Range<usize>) -> Vec<f32> {
        let ([height, width], values) = (self.block, &*E4M3);
        let mut weights = Vec::with_capacity(rows.len() * columns.len());
        for row in rows.map(|row| self.order.as_ref().map_or(row, |order| order[row])) {
            let codes = &self.codes[row * self.inputs..];
            for block in columns.start / width..columns.end.div_ceil(width) {
                let scale = self.scales.get(row / height * self.inputs.div_ceil(width) + block);
                let codes = &codes[columns.start.max(block * width)..columns.end.min((block + 1) * width)];
                weights.extend(codes.iter().map(|&code| values[usize::from(code)] * scale));
            }
        }
        weights
    }
}
