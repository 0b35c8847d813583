//! Int4 experts with a zero point for each group, as AWQ and GPTQ have them. Huawei documents zero points per channel
//! only, and no source shows these on a card. The expected values come from the formula.

use super::{Check, Outcome, Subject};
use crate::acl::ops::{self, GroupedMatmulVersion, QuantisedWeight};
use crate::acl::{DType, Device, Error, Result, Stream, Tensor};
use crate::difference::{Difference, scattered};

const NAME: &str = "zero points per group for int4 experts";
const COUNTS: [usize; 3] = [1, 0, 7];
const N: usize = 64;
const K: usize = 384;
const GROUP_SIZE: usize = 128;
/// In relative L2: that of the weight-only vectors.
const LIMIT: f64 = 8e-3;

pub(super) fn checks(subject: &Subject) {
    subject.log.check(NAME, |name| match error_on(subject.device) {
        Err(error @ (Error::Missing { .. } | Error::Operator { .. })) => {
            Check { outcome: Outcome::NotOffered, ..Check::failed(name, error) }
        }
        result => Check::of(name, result.map(Some)),
    });
}

fn error_on(device: &Device) -> Result<f64> {
    let (stream, experts, rows) = (Stream::new(device)?, COUNTS.len(), COUNTS.iter().sum::<usize>());
    // These have so few bits that every dequantised weight is exact in bf16.
    let (x, values) = (scattered(rows * K, -1.0, 0.125), scattered(experts * N * K, -8.0, 1.0));
    let groups = values.len() / GROUP_SIZE;
    let (offsets, scales) = (scattered(groups, -7.0, 1.0), scattered(groups, 1.0 / 256.0, 1.0 / 256.0));

    let per_group = |values| Tensor::from_f32(&stream, values, &[experts, N, K / GROUP_SIZE], DType::Bf16);
    let packed = Tensor::from_f32(&stream, &values, &[experts, N, K], DType::I4)?;
    let weights = QuantisedWeight::per_group(&packed, &per_group(&scales)?, Some(&per_group(&offsets)?), GROUP_SIZE)?;
    let counts = Tensor::from_slice(&stream, &COUNTS.map(|count| count as i64), &[experts])?;
    let (input, version) =
        (Tensor::from_f32(&stream, &x, &[rows, K], DType::Bf16)?, GroupedMatmulVersion::offered_by(device));
    let got = ops::grouped_weight_quant_matmul(&input, &weights, &counts, version)?.to_f32()?;

    let weight = |at: usize| (values[at] + offsets[at / GROUP_SIZE]) * scales[at / GROUP_SIZE];
    let expert_of_rows = COUNTS.iter().enumerate().flat_map(|(expert, &count)| std::iter::repeat_n(expert, count));
    let mut expected = Vec::new();
    for (x, expert) in x.chunks(K).zip(expert_of_rows) {
        let output = |channel| x.iter().zip(channel * K..).map(|(x, at)| f64::from(x * weight(at))).sum::<f64>() as f32;
        expected.extend((expert * N..(expert + 1) * N).map(output));
    }
    let error = Difference::between(&got, &expected).relative_l2();
    if error <= LIMIT {
        return Ok(error);
    }
    Err(Error::Mismatch(format!(
        "the result is off by {error:.2e} in relative L2, over the limit of {LIMIT:.0e}; on this device use a checkpoint \
         whose experts are symmetric"
    )))
}
