//! Element-wise arithmetic and activations, with PyTorch's broadcasting and type promotion.

use super::Scalar;
use super::plan::Output;
use super::prelude::*;
use crate::kernels::broadcast;
use crate::kernels::dtype::{Lane, with_lane};
use crate::kernels::strided::Walk;

/// Inputs broadcast against each other, and the output of their common shape.
struct Elementwise<const N: usize> {
    dtype: Dtype,
    walk: Walk<N>,
    inputs: [(Dtype, Input); N],
    out: Output,
}

impl<const N: usize> Elementwise<N> {
    /// Binds `inputs` and the parameter `out`, to be computed in `dtype`.
    fn new(call: &mut Call, inputs: [Operand; N], dtype: Dtype) -> Result<Self> {
        let out = call.tensor("out")?;
        Self::onto(call, inputs, dtype, out)
    }

    fn onto(call: &mut Call, inputs: [Operand; N], dtype: Dtype, out: Operand) -> Result<Self> {
        Self::mixed(call, inputs, [dtype; N], dtype, out)
    }

    /// Each input is first converted to its entry of `dtypes`, and the result is of `dtype`.
    fn mixed(call: &mut Call, inputs: [Operand; N], dtypes: [Dtype; N], dtype: Dtype, out: Operand) -> Result<Self> {
        let shape = inputs.iter().try_fold(Shape::default(), |shape, input| shape.broadcast(&input.shape))?;
        let out = out.shaped(&shape)?.holding(dtype)?;
        let strides = inputs.each_ref().map(|input| input.shape.broadcast_strides(&shape));
        let walk = Walk::new(&shape, strides.each_ref().map(|strides| &**strides));
        let inputs = std::array::from_fn(|i| (dtypes[i], call.read_as(inputs[i], dtypes[i])));
        Ok(Self { dtype, walk, inputs, out: call.write_as(out, dtype) })
    }

    fn kernel<L: Lane>(self, f: impl Fn([L; N]) -> L + Send + Sync + 'static) -> Kernel {
        Box::new(move |run| {
            let inputs = self.inputs.map(|(dtype, input)| (dtype, run.read::<u8>(input)));
            broadcast::map(run.pool, &self.walk, inputs, (self.dtype, run.write::<u8>(self.out)), &f);
            Ok(())
        })
    }
}

/// The scalar parameter `name` in the lane of `dtype`.
fn scalar<L: Lane>(call: &mut Call, name: &str, dtype: Dtype) -> Result<L> {
    let mut lane = [L::zeroed()];
    match call.scalar(name)? {
        Scalar::Float(value) if dtype.is_float() => L::load(Dtype::F64, bytemuck::bytes_of(&value), &mut lane),
        Scalar::Float(value) => refuse!(Invalid, "{name} is the float {value}, but the tensors are {dtype}"),
        Scalar::Int(value) => L::load(Dtype::I64, bytemuck::bytes_of(&value), &mut lane),
        Scalar::Bool(value) => L::load(Dtype::Bool, &[value.into()], &mut lane),
    }
    Ok(lane[0])
}

pub(super) fn add(call: &mut Call) -> Result<Kernel> {
    scaled_sum(call, false)
}

pub(super) fn sub(call: &mut Call) -> Result<Kernel> {
    scaled_sum(call, true)
}

fn scaled_sum(call: &mut Call, subtracts: bool) -> Result<Kernel> {
    let (x, y) = (call.tensor("self")?, call.tensor("other")?);
    let dtype = x.dtype.promote(y.dtype);
    with_lane!(dtype, L => {
        let alpha: L = scalar(call, "alpha", dtype)?;
        let alpha = if subtracts { -alpha } else { alpha };
        Ok(Elementwise::new(call, [x, y], dtype)?.kernel::<L>(move |[x, y]| x + alpha * y))
    })
}

pub(super) fn s_where(call: &mut Call) -> Result<Kernel> {
    let condition = call.tensor("condition")?.typed(&[Dtype::Bool, Dtype::U8])?;
    let (x, y) = (call.tensor("self")?, call.tensor("other")?);
    let (dtype, out) = (x.dtype.promote(y.dtype), call.tensor("out")?);
    let choice = Elementwise::mixed(call, [condition, x, y], [Dtype::Bool, dtype, dtype], dtype, out)?;
    Ok(with_lane!(choice.dtype, L => {
        let zero = <L as bytemuck::Zeroable>::zeroed();
        choice.kernel::<L>(move |[condition, x, y]| if condition == zero { y } else { x })
    }))
}

pub(super) fn ge_tensor(call: &mut Call) -> Result<Kernel> {
    let (x, y, out) = (call.tensor("self")?, call.tensor("other")?, call.tensor("out")?);
    let dtype = Some(x.dtype.promote(y.dtype)).filter(|&dtype| dtype != Dtype::Bool).unwrap_or(Dtype::I8);
    let comparison = Elementwise::mixed(call, [x, y], [dtype; 2], Dtype::Bool, out)?;
    Ok(with_lane!(dtype, L => {
        let mut truths = [<L as bytemuck::Zeroable>::zeroed(); 2];
        L::load(Dtype::Bool, &[0, 1], &mut truths);
        let [no, yes] = truths;
        comparison.kernel::<L>(move |[x, y]| if x >= y { yes } else { no })
    }))
}

pub(super) fn mul(call: &mut Call) -> Result<Kernel> {
    let (x, y) = (call.tensor("self")?, call.tensor("other")?);
    let product = Elementwise::new(call, [x, y], x.dtype.promote(y.dtype))?;
    Ok(with_lane!(product.dtype, L => product.kernel::<L>(|[x, y]| x * y)))
}

pub(super) fn div(call: &mut Call) -> Result<Kernel> {
    let (x, y) = (call.tensor("self")?, call.tensor("other")?);
    let dtype = Some(x.dtype.promote(y.dtype)).filter(|dtype| dtype.is_float()).unwrap_or(Dtype::F32);
    let quotient = Elementwise::new(call, [x, y], dtype)?;
    Ok(if dtype == Dtype::F64 {
        quotient.kernel::<f64>(|[x, y]| x / y)
    } else {
        quotient.kernel::<f32>(|[x, y]| x / y)
    })
}

pub(super) fn addcmul(call: &mut Call) -> Result<Kernel> {
    let (x, a, b) = (call.tensor("self")?, call.tensor("tensor1")?, call.tensor("tensor2")?);
    let dtype = x.dtype.promote(a.dtype).promote(b.dtype);
    require!(dtype != Dtype::Bool, "the tensors may not all be Bool");
    with_lane!(dtype, L => {
        let value: L = scalar(call, "value", dtype)?;
        Ok(Elementwise::new(call, [x, a, b], dtype)?.kernel::<L>(move |[x, a, b]| x + value * a * b))
    })
}

pub(super) fn neg(call: &mut Call) -> Result<Kernel> {
    use Dtype::*;
    let x = call.tensor("self")?.typed(&[F16, BF16, F32, F64, I8, I32, I64])?;
    let negation = Elementwise::new(call, [x], x.dtype)?;
    Ok(with_lane!(x.dtype, L => negation.kernel::<L>(|[x]| -x)))
}

pub(super) fn inplace_adds(call: &mut Call) -> Result<Kernel> {
    let x = call.tensor("selfRef")?;
    let dtype = x.dtype;
    with_lane!(dtype, L => {
        let addend = scalar::<L>(call, "other", dtype)? * scalar::<L>(call, "alpha", dtype)?;
        let x = call.update(x);
        Ok(Box::new(move |run| {
            broadcast::map_in_place::<L>(run.pool, dtype, run.write(x), |x| x + addend);
            Ok(())
        }))
    })
}

pub(super) fn silu(call: &mut Call) -> Result<Kernel> {
    let x = call.tensor("self")?.typed(FLOATS)?;
    call.tensor("out")?.like(&x)?;
    let Elementwise { dtype, inputs: [(_, x)], out, .. } = Elementwise::new(call, [x], x.dtype)?;
    Ok(Box::new(move |run| {
        with_float!(dtype, T => kernels::silu::<T>(run.pool, run.read(x), run.write(out)));
        Ok(())
    }))
}

pub(super) fn sigmoid(call: &mut Call) -> Result<Kernel> {
    use Dtype::*;
    let (x, out) = (call.tensor("self")?, call.tensor("out")?.typed(&[F16, BF16, F32, F64])?);
    let dtype = if x.dtype.is_float() { x.dtype } else { out.dtype };
    Ok(Elementwise::onto(call, [x], dtype, out)?.kernel::<f64>(|[x]| 1.0 / (1.0 + (-x).exp())))
}

pub(super) fn softplus(call: &mut Call) -> Result<Kernel> {
    let x = call.tensor("self")?.typed(FLOATS)?;
    let (beta, threshold): (f64, f64) = (scalar(call, "beta", x.dtype)?, scalar(call, "threshold", x.dtype)?);
    let softplus = move |[x]: [f64; 1]| if beta * x > threshold { x } else { (beta * x).exp().ln_1p() / beta };
    Ok(Elementwise::new(call, [x], x.dtype)?.kernel(softplus))
}

pub(super) fn exp(call: &mut Call) -> Result<Kernel> {
    use Dtype::*;
    let x = call.tensor("self")?.typed(&[F16, BF16, F32, F64, Bool, I64])?;
    let dtype = if x.dtype.is_float() { x.dtype } else { F32 };
    let power = Elementwise::new(call, [x], dtype)?;
    if dtype != F32 {
        return Ok(power.kernel::<f64>(|[x]| x.exp()));
    }
    Ok(Box::new(move |run| {
        kernels::exp(run.pool, run.read(power.inputs[0].1), run.write(power.out));
        Ok(())
    }))
}

pub(super) fn gelu(call: &mut Call) -> Result<Kernel> {
    use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};
    let x = call.tensor("x")?.typed(FLOATS)?;
    let y = call.tensor("y")?.like(&x)?;
    let gelu = Elementwise::onto(call, [x], x.dtype, y)?;
    // Any other value means the exact form.
    Ok(if call.int("approximate") == 1 {
        gelu.kernel::<f64>(|[x]| 0.5 * x * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh()))
    } else {
        gelu.kernel::<f64>(|[x]| 0.5 * x * libm::erfc(-x * FRAC_1_SQRT_2))
    })
}

pub(super) fn swi_glu(call: &mut Call) -> Result<Kernel> {
    let x = call.tensor("x")?.typed(FLOATS)?.contiguous()?.at_least_1d();
    let axis = x.axis(call.int("dim"))?;
    require!(x.shape[axis] % 2 == 0, "axis {axis} of x, of shape {:?}, cannot be halved", x.shape);
    let out = call.tensor("out")?.is(x.dtype, &x.shape.with(axis, x.shape[axis] / 2))?.contiguous()?;

    let (dtype, width) = (x.dtype, out.shape[axis..].iter().product());
    let (x, out) = (call.read(x), call.write(out));
    Ok(Box::new(move |run| {
        with_float!(dtype, T => kernels::swiglu::<T>(run.pool, run.read(x), width, run.write(out)));
        Ok(())
    }))
}
