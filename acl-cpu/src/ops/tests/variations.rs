//! Every call that a test runs is also tried with one argument spoilt, which may be refused or fault but not panic.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::*;

const ODD_INTS: [i64; 8] = [i64::MIN, -2, -1, 0, 1, 2, 3, i64::MAX];

fn spoilt_tensors(tensor: &Tensor) -> Vec<Tensor> {
    let mut all = Vec::new();
    let mut add = |edit: &dyn Fn(&mut Tensor)| {
        let mut tensor = tensor.clone();
        edit(&mut tensor);
        all.push(tensor);
    };
    for axis in 0..tensor.dims.len() {
        [0, 1, 1 << 40].into_iter().for_each(|size| add(&|tensor| tensor.dims[axis] = size));
        add(&|tensor| _ = tensor.dims.remove(axis));
    }
    add(&|tensor| tensor.dims.clear());
    add(&|tensor| tensor.dims.resize(8, 1));
    add(&|tensor| tensor.strides = tensor.dims.iter().map(|_| 0).collect());
    for dtype in
        [sys::ACL_BOOL, sys::ACL_INT4, sys::ACL_INT8, sys::ACL_INT32, sys::ACL_FLOAT16, sys::ACL_BF16, sys::ACL_DOUBLE]
    {
        add(&|tensor| tensor.dtype = dtype);
    }
    all
}

fn spoilt(arg: &Arg) -> Vec<Arg> {
    match arg {
        Arg::Tensor(tensor) => spoilt_tensors(tensor).into_iter().map(Arg::Tensor).collect(),
        Arg::TensorList(list) => {
            list.iter().flatten().flat_map(spoilt_tensors).map(|tensor| Arg::TensorList(vec![Some(tensor)])).collect()
        }
        Arg::IntArray(values) => ODD_INTS.map(|value| Arg::IntArray(vec![value; values.len()])).into(),
        _ => ODD_INTS.map(Arg::Int).into(),
    }
}

impl Case {
    /// Leaves the buffers as it found them.
    pub(super) fn assert_no_variation_panics(&self) {
        let saved: Vec<_> = self.kept.iter().map(|buffer| buffer.with_bytes(|bytes| bytes.to_vec())).collect();
        let (mut varied, pool) = (self.clone(), ThreadPool::new(1));
        for (i, (param, arg)) in self.operator.params().iter().zip(&self.args).enumerate() {
            if matches!(arg, Arg::Null) && param.kind != sys::ParamKind::Int {
                continue;
            }
            for arg in spoilt(arg).into_iter().chain([Arg::Null]) {
                varied.args[i] = arg;
                let attempt = || match varied.plan() {
                    Ok(plan) if self.owns_memory_of(&plan) && plan.workspace_size() < 1 << 24 => {
                        _ = self.execute(&plan, &pool, true);
                    }
                    _ => {}
                };
                let survived = catch_unwind(AssertUnwindSafe(attempt)).is_ok();
                assert!(survived, "{} panicked on {} = {:?}", self.operator, param.name, varied.args[i]);
            }
            varied.args[i] = arg.clone();
        }
        for (buffer, saved) in self.kept.iter().zip(saved) {
            buffer.with_bytes(|bytes| bytes.copy_from_slice(&saved));
        }
    }
}
