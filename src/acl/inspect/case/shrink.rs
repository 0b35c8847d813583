//! Cutting a recorded case down, since a real model's weights make one too large for a bug report.

use std::collections::BTreeMap;
use std::ops::Range;

use acl_sys::Operator;

use super::{Case, Stored, View};
use crate::acl::{DType, Device, Stream};

/// Output columns that a smaller matrix product keeps.
const COLUMNS: usize = 256;
/// Each try is a run on both devices.
const MAX_TRIES: usize = 16;

impl Case {
    /// A part of this recorded case that still fails on `device`, or else the whole.
    pub(crate) fn shrunk(self, device: &Device, reference: &Stream) -> Self {
        let still_fails = |mut part: Self| {
            part.expect_results_of(reference).ok()?;
            part.check(&Stream::new(device).ok()?).is_err().then_some(part)
        };
        let part = (0..MAX_TRIES).map_while(|index| self.part(index)).find_map(still_fails);
        part.unwrap_or(self)
    }

    fn part(&self, index: usize) -> Option<Self> {
        let mut part = Self {
            inputs: BTreeMap::new(),
            expected: self.expected.clone(),
            args: self.args.clone(),
            views: BTreeMap::new(),
            causal_mask: None,
            ignored: Vec::new(),
            valid_rows: BTreeMap::new(),
            ties: BTreeMap::new(),
            tolerance: self.tolerance.clone(),
            refusal: None,
            source: None,
            operator: self.operator,
        };
        match self.operator {
            // One expert and its rows.
            Operator::GroupedMatmulV4 | Operator::GroupedMatmulV5 | Operator::GroupedMatmulWeightNz => {
                let counts = self.group_counts()?;
                let expert = (0..counts.len()).filter(|&expert| counts[expert] > 0).nth(index)?;
                let first_row: usize = counts[..expert].iter().sum();
                let rows = first_row..first_row + counts[expert];
                part.take(self, "x.0", 0, rows.clone())?;
                for name in self.inputs.keys().filter(|name| *name != "x.0") {
                    let per_row = name.starts_with("perTokenScale");
                    part.take(self, name, 0, if per_row { rows.clone() } else { expert..expert + 1 })?;
                }
                part.expected.get_mut("out.0")?.shape[0] = counts[expert];
            }
            Operator::GroupedMatmulSwigluQuantWeightNZ => {
                let ends = [vec![0], self.indices("groupList")?].concat();
                let each = ends.windows(2).map(|ends| ends[0]..ends[1]).enumerate();
                let (expert, rows) = each.filter(|(_, rows)| !rows.is_empty()).nth(index)?;
                for (of_rows, of_experts, result) in
                    [("x", "weight", "output"), ("xScale", "weightScale", "outputScale")]
                {
                    part.take(self, of_rows, 0, rows.clone())?;
                    part.take(self, of_experts, 0, expert..expert + 1)?;
                    part.expected.get_mut(result)?.shape[0] = rows.len();
                }
                let bytes = (rows.len() as i64).to_le_bytes().into();
                part.inputs.insert("groupList".into(), Stored { dtype: DType::I64, shape: vec![1], bytes });
                part.ignored.clone_from(&self.ignored);
            }
            // Some of the outputs.
            Operator::Matmul | Operator::MatmulWeightNz => {
                let [rows, width] = self.expected.get("out")?.shape[..] else { return None };
                let columns = index * COLUMNS..width.min((index + 1) * COLUMNS);
                part.take(self, "self", 0, 0..rows)?;
                part.take(self, "mat2", 1, columns.clone())?;
                part.expected.get_mut("out")?.shape[1] = columns.len();
            }
            // One entry of the table.
            Operator::IndexSelect => {
                let axis = self.args.get("dim")?.as_u64()? as usize;
                let (row, dtype) = (*self.indices("index")?.get(index)?, self.inputs.get("index")?.dtype);
                part.take(self, "self", axis, row..row + 1)?;
                // Along an inner axis the entry's pieces lie far apart.
                let packed = part.inputs.get("self")?.gather(&part.views.remove("self")?);
                part.inputs.insert("self".into(), packed);
                part.inputs.insert("index".into(), Stored { dtype, shape: vec![1], bytes: dtype.encode(&[0.0]) });
                part.expected.get_mut("out")?.shape[axis] = 1;
            }
            _ => return None,
        }
        Some(part)
    }

    /// Takes `range` along `axis` of one of `whole`'s inputs, with the strides that it has there.
    fn take(&mut self, whole: &Self, name: &str, axis: usize, range: Range<usize>) -> Option<()> {
        let stored = whole.inputs.get(name)?;
        let mut view = whole.views.get(name).cloned().unwrap_or_else(|| {
            let strides = (0..stored.shape.len()).map(|axis| stored.shape[axis + 1..].iter().product()).collect();
            View { shape: stored.shape.clone(), strides, offset: 0, nz: false }
        });
        if range.is_empty() || range.end > *view.shape.get(axis)? {
            return None;
        }
        view.shape[axis] = range.len();
        let mut stride = view.strides[axis];
        // The tiles of a run of columns lie together.
        if view.nz && axis == 1 && view.shape.len() == 2 {
            (stride, view.strides) = (view.shape[0], vec![range.len(), 1]);
        }
        let (dtype, start) = (stored.dtype, std::mem::take(&mut view.offset) + range.start * stride);
        let bytes = stored.bytes.get(dtype.bytes_for(start)..dtype.bytes_for(start + view.reach()))?.into();
        self.inputs.insert(name.into(), Stored { dtype, shape: vec![view.reach()], bytes });
        self.views.insert(name.into(), view);
        Some(())
    }
}
