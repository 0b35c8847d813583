//! Matrix products, plain and grouped.

use super::prelude::*;
use super::quant;
use crate::kernels::strided::Walk;
use crate::kernels::{Element, WeightLayout, Weights};

/// The right operand as it is stored, which spares a copy of a transposed one.
fn as_stored(weight: Operand) -> (Operand, WeightLayout) {
    weight.untransposed().map_or((weight, WeightLayout::Kn), |stored| (stored, WeightLayout::Nk))
}

pub(super) fn matmul(call: &mut Call) -> Result<Kernel> {
    let (x, w) = (call.tensor("self")?.typed(FLOATS)?, call.tensor("mat2")?.typed(FLOATS)?);
    let out = call.tensor("out")?.typed(FLOATS)?;
    for operand in [&x, &w] {
        require!(
            (1..=6).contains(&operand.rank()),
            "{} has rank {}, but must have 1 to 6",
            operand.name,
            operand.rank()
        );
    }
    let (dtype, hf32) = match (call.int("cubeMathType"), x.dtype.promote(w.dtype)) {
        (1 | 3, Dtype::F32) => (Dtype::F32, true),
        (0 | 1, dtype) => (dtype, false),
        (2, Dtype::F16 | Dtype::F32) => (Dtype::F16, false),
        (other, dtype) => refuse!(Rule, "cubeMathType {other} is not for {dtype}; use 0"),
    };

    // As in `torch.matmul`, a vector is a matrix whose added axis the result lacks.
    let (x_is_matrix, w_is_matrix) = (x.rank() > 1, w.rank() > 1);
    let (mut x, w) = (if x_is_matrix { x } else { x.unsqueezed(0) }, if w_is_matrix { w } else { w.unsqueezed(1) });
    let split = |shape: Shape| (Shape::of(&shape[..shape.len() - 2]), shape[shape.len() - 2], shape[shape.len() - 1]);
    let ((x_batch, m, k), (w_batch, w_rows, n)) = (split(x.shape), split(w.shape));
    require!(k == w_rows, "self, of shape {:?}, cannot be multiplied by mat2, of shape {:?}", x.shape, w.shape);
    let batch = x_batch.broadcast(&w_batch)?;
    out.shaped(
        &batch.iter().copied().chain(x_is_matrix.then_some(m)).chain(w_is_matrix.then_some(n)).collect::<Shape>(),
    )?;

    // One right operand serves the whole batch in a single product.
    let (m, pairs) = match w_batch.count() {
        1 => (m * batch.count(), Walk::new(&[], [&[], &[]])),
        _ => (m, Walk::new(&batch, [&x_batch.broadcast_strides(&batch), &w_batch.broadcast_strides(&batch)])),
    };
    call.card_workspace.always += partial_sums(&out);
    x.needs_packing &= x.untransposed().is_none();
    let (w, layout) = as_stored(w);
    let (x, w, out) = (call.read_as(x, dtype), call.read_as(w, dtype), call.write_as(out, dtype));
    let product = Product { m, n, k, layout, pairs };
    Ok(Box::new(move |run| {
        if hf32 {
            product.compute(run, &to_hf32(run.read(x)), &to_hf32(run.read(w)), run.write(out));
        } else {
            with_float!(dtype, T => product.compute::<T>(run, run.read(x), run.read(w), run.write(out)));
        }
        Ok(())
    }))
}

pub(super) fn matmul_weight_nz(call: &mut Call) -> Result<Kernel> {
    let (x, w) = (call.tensor("self")?.typed(FLOATS)?, call.weight("mat2")?.typed(FLOATS)?);
    let (dtype, out) = (x.dtype, call.tensor("out")?.typed(FLOATS)?);
    // CANN 8.5 refuses f32, and later releases do not.
    if [x, w, out].iter().any(|operand| operand.dtype == Dtype::F32) || !matches!(call.int("cubeMathType"), 0 | 1) {
        refuse!(NotImplemented, "F32 or a cubeMathType above 1 with a weight in FRACTAL_NZ");
    }
    let ([m, k], [_, n]) = (x.dims("[m, k]")?, w.dims("[k, n]")?);
    let (w, out) = (w.is(dtype, &[k, n])?, out.shaped(&[m, n])?);
    call.card_workspace.always += partial_sums(&out);
    let (x, w, out) = (call.read(x), call.read(w), call.write_as(out, dtype));
    Ok(Box::new(move |run| {
        with_float!(dtype, T => {
            let (data, layout) = run.matrices::<T>(w, WeightLayout::Kn, &[m]);
            kernels::matmul(run.pool, run.read(x), Weights { data: &data[..], layout, n, k, bias: None }, run.write(out));
        });
        Ok(())
    }))
}

/// A card's tiling may split `k`, and then sums the parts in f32. We assume that it does.
fn partial_sums(out: &Operand) -> usize {
    (4 << 20) + out.count().saturating_mul(size_of::<f32>()).min(128 << 20)
}

pub(super) fn batch_matmul(call: &mut Call) -> Result<Kernel> {
    let (x, w, out) = (call.tensor("self")?, call.tensor("mat2")?, call.tensor("out")?);
    if call.int("cubeMathType") == 0 {
        let mixes_halves = x.dtype != w.dtype && x.dtype.size() == 2 && w.dtype.size() == 2;
        require!(
            !mixes_halves && (x.dtype, out.dtype) != (Dtype::F32, Dtype::F16),
            "with cubeMathType 0, {} times {} cannot give {}; cast them first",
            x.dtype,
            w.dtype,
            out.dtype
        );
    }
    x.dims::<3>("[batch, m, k]")?;
    w.dims::<3>("[batch, k, n]")?;
    matmul(call)
}

/// A batch of `[m, k]` by `[k, n]` products.
struct Product {
    m: usize,
    n: usize,
    k: usize,
    layout: WeightLayout,
    /// Which matrix of each operand goes into each result.
    pairs: Walk<2>,
}

impl Product {
    fn compute<T: Element>(&self, run: &Run, x: &[T], w: &[T], out: &mut [T]) {
        let Self { m, n, k, layout, .. } = *self;
        if k == 0 {
            return out.fill(T::zeroed());
        }
        for (i, out) in out.chunks_exact_mut(m * n).enumerate() {
            let [x_index, w_index] = self.pairs.positions(i);
            let weights = Weights { data: &w[w_index * n * k..][..n * k], layout, n, k, bias: None };
            kernels::matmul(run.pool, &x[x_index * m * k..][..m * k], weights, out);
        }
    }
}

/// Rounds away the lower half of each mantissa, as the cube cores' HF32 mode does.
fn to_hf32(values: &[f32]) -> Vec<f32> {
    const DROPPED: u32 = (1 << 12) - 1;
    let round = |x: f32| if x.is_finite() { f32::from_bits((x.to_bits() + DROPPED / 2) & !DROPPED) } else { x };
    values.iter().copied().map(round).collect()
}

const MAX_GROUPS: usize = 1024;
/// The longest innermost stored axis of a grouped or quantised operand.
pub(super) const MAX_ROW: usize = 65535;

/// V4, V5, which adds only a tuning hint, and WeightNz.
pub(super) fn grouped_matmul(call: &mut Call) -> Result<Kernel> {
    let (x, out) = (call.tensor("x")?, call.tensor("out")?);
    if quant::is_quantised(call.descriptor("weight")?.1) {
        return quant::grouped_matmul(call, x, out);
    }
    let (w, dtype) = (call.weight("weight")?, x.typed(FLOATS)?.dtype);
    let [groups, _, n] = w.not_empty()?.dims("[groups, k, n]")?;
    let [m, k] = x.dims("[rows, k]")?;
    w.is(dtype, &[groups, k, n])?;
    out.is(dtype, &[m, n])?;
    let (w, layout) = as_stored(w);
    let list = GroupList::of(call, x, [groups, k, n], layout)?;
    let bias = float_bias(call, dtype, &[groups, n])?;

    let (x, w, out) = (call.read(x), call.read(w), call.write(out));
    Ok(Box::new(move |run| {
        let rows = list.rows(run)?;
        let (used, bias) = (rows.iter().sum::<usize>(), bias.map(|bias| run.floats(bias)));
        with_float!(dtype, T => {
            let (out, spare) = run.write::<T>(out).split_at_mut(used * n);
            let (data, layout) = run.matrices::<T>(w, layout, &rows);
            let weights = Weights { data: &data[..], layout, n, k, bias: bias.as_deref() };
            kernels::grouped_matmul(run.pool, &run.read(x)[..used * k], weights, &rows, out);
            run.leave_unspecified(dtype, spare);
        });
        Ok(())
    }))
}

/// The bias of a product of `dtype`, if there is one.
pub(super) fn float_bias(call: &mut Call, dtype: Dtype, shape: &[usize]) -> Result<Option<Input>> {
    let bias_dtype = if dtype == Dtype::F16 { Dtype::F16 } else { Dtype::F32 };
    Ok(call.optional("bias", |bias| bias.is(bias_dtype, shape))?.map(|bias| call.read(bias)))
}

/// How the rows of `x` are shared among the matrices.
#[derive(Clone, Copy)]
pub(super) struct GroupList {
    /// `None` if there is one matrix for all.
    list: Option<Input>,
    cumulative: bool,
    rows: usize,
}

impl GroupList {
    /// That of a product with a single matrix.
    pub fn whole(rows: usize) -> Self {
        Self { list: None, cumulative: false, rows }
    }

    /// One that holds each group's number of rows.
    pub fn counts(list: Input, rows: usize) -> Self {
        Self { list: Some(list), cumulative: false, rows }
    }

    /// One that holds the row at which each group ends.
    pub fn ends(list: Input, rows: usize) -> Self {
        Self { list: Some(list), cumulative: true, rows }
    }

    /// States the rules that hold for a grouped product of any dtype.
    pub fn of(call: &mut Call, x: Operand, [groups, k, n]: [usize; 3], layout: WeightLayout) -> Result<Self> {
        match call.int("groupType") {
            0 => {}
            2 => refuse!(NotImplemented, "groupType 2"),
            other => refuse!(Rule, "groupType is {other}, but must be 0 with one tensor in each list"),
        }
        let (split_item, list_type, activation) =
            (call.int("splitItem"), call.int("groupListType"), call.int("actType"));
        require!(matches!(split_item, 2 | 3), "splitItem is {split_item}, but must be 2 or 3 with a single output");
        require!(
            matches!(list_type, 0 | 1),
            "groupListType is {list_type}, but must be 0 (running sums) or 1 (counts)"
        );
        if call.takes_nz {
            call.ignore("quantGroupSize");
        }
        if activation != 0 && x.dtype == Dtype::I8 {
            refuse!(NotImplemented, "an actType other than 0");
        }
        require!(activation == 0, "actType is {activation}, but must be 0 with float inputs");
        for name in [
            "activationInput",
            "activationQuantScale",
            "activationQuantOffset",
            "activationFeatureOut",
            "dynQuantScaleOut",
        ] {
            require!(!call.is_given(name), "{name}Optional must be NULL");
        }

        let [rows, _] = x.dims("[rows, k]")?;
        x.shaped(&[rows, k])?;
        require!(groups <= MAX_GROUPS, "there are {groups} groups, and at most {MAX_GROUPS} are allowed");
        require!(x.is_contiguous() || x.untransposed().is_none(), "x may not be transposed");
        let innermost = if layout == WeightLayout::Nk { k } else { k.max(n) };
        require!(innermost <= MAX_ROW, "the innermost stored axes of x and weight may be at most {MAX_ROW} long");
        let Some(list) = call.optional("groupList", |list| list.is(Dtype::I64, &[groups]))? else {
            refuse!(Rule, "groupListOptional is required with a single x");
        };
        if call.declares("tuningConfig")
            && let Some(&[expected, ..]) = call.ints("tuningConfig")
        {
            require!((0..=rows as i64).contains(&expected), "tuningConfig[0] is {expected}, but x has {rows} rows");
        }
        Ok(Self { list: Some(call.read(list)), cumulative: list_type == 0, rows })
    }

    /// How many rows each group has.
    pub fn rows(&self, run: &Run) -> Result<Vec<usize>, String> {
        self.list.map_or_else(|| Ok(vec![self.rows]), |list| group_rows(run.read(list), self.cumulative, self.rows))
    }
}

/// How many of the `rows` rows each group has.
fn group_rows(list: &[i64], cumulative: bool, rows: usize) -> Result<Vec<usize>, String> {
    let (mut counts, mut total) = (Vec::with_capacity(list.len()), 0);
    for (group, &entry) in list.iter().enumerate() {
        let count = if cumulative { entry.saturating_sub(total) } else { entry };
        verify!(count >= 0, "groupList[{group}] is {entry}, which leaves the group {count} rows; check groupListType");
        total = total.saturating_add(count);
        verify!(total <= rows as i64, "groups 0 to {group} have {total} rows, but x has {rows}; check groupListType");
        counts.push(count as usize);
    }
    Ok(counts)
}
