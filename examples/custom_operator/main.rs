//! Calls an operator that this crate does not declare, from the custom package that `blend.c` is built into.
//!
//! It needs an NPU, or the CPU device installed as CANN. `docs/guide/own-layer.md` has the commands.

use ascend_llm::acl::{self, DType, Device, DeviceSpec, Result, Stream, Tensor, ops};

fn blend() -> Result<Vec<f32>> {
    let stream = Stream::new(&Device::open(DeviceSpec::Npu(0))?)?;
    let x = Tensor::from_slice(&stream, &[1.0f32, 2.0], &[2])?;
    let y = Tensor::from_slice(&stream, &[40.0f32, 80.0], &[2])?;
    let out = Tensor::empty(&stream, &[2], DType::F32)?;
    // SAFETY: these are the parameters of `aclnnBlendGetWorkspaceSize`.
    unsafe { ops::call("aclnnBlend").scalar(0.25, DType::F32).input(&x).input(&y).output(&out).launch() }?;
    out.to_f32()
}

fn main() -> Result<()> {
    blend().map(|values| println!("{values:?}")).and(acl::finalize())
}
