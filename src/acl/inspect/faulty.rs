//! Devices with one thing wrong that no [`acl_cpu::Fault`] describes, for testing the tools that should find it.

mod attention;
mod upload;

use std::ffi::c_void;
use std::sync::LazyLock;

use acl_cpu::{Instance, Options};
use acl_sys::{Api, Operator, aclOpExecutor, aclTensor, aclnnStatus, aclrtStream};

pub(crate) use self::attention::{AttentionCall, wrong_attention};
pub(crate) use self::upload::wrong_upload;
use crate::acl::Device;

static SOUND: LazyLock<Api> = LazyLock::new(|| Instance::new(Options::default()).api());

fn spoiled(spoil: impl FnOnce(&mut Api)) -> Device {
    Device::spoiled(&Instance::new(Options::default().strict(true).memory(256 << 20)), 0, spoil)
}

/// `ranks` devices of one instance, of which only `rank` has the fault of `faulty`.
pub(crate) fn among(ranks: usize, rank: usize, faulty: &Device) -> Vec<Device> {
    let instance = Instance::new(Options::default().strict(true).memory(256 << 20).devices(ranks));
    let spoil = |index| move |api: &mut Api| *api = if index == rank { *faulty.bind().unwrap() } else { *SOUND };
    (0..ranks).map(|index| Device::spoiled(&instance, index, spoil(index))).collect()
}

/// RmsNorm ignores its epsilon and takes a large one.
pub(crate) fn wrong_epsilon() -> Device {
    unsafe extern "C" fn plan(
        x: *const aclTensor,
        gamma: *const aclTensor,
        _epsilon: f64,
        y: *const aclTensor,
        rstd: *const aclTensor,
        workspace: *mut u64,
        executor: *mut *mut aclOpExecutor,
    ) -> aclnnStatus {
        // SAFETY: the caller's arguments are passed on.
        unsafe { SOUND.aclnnRmsNormGetWorkspaceSize.unwrap()(x, gamma, 0.1, y, rstd, workspace, executor) }
    }
    spoiled(|api| api.aclnnRmsNormGetWorkspaceSize = Some(plan))
}

/// Sort does not keep equal values in their order.
pub(crate) fn unstable_sort() -> Device {
    unsafe extern "C" fn plan(
        x: *const aclTensor,
        _stable: bool,
        dim: i64,
        descending: bool,
        values: *mut aclTensor,
        indices: *mut aclTensor,
        workspace: *mut u64,
        executor: *mut *mut aclOpExecutor,
    ) -> aclnnStatus {
        let sound = SOUND.aclnnSortGetWorkspaceSize.unwrap();
        // SAFETY: the caller's arguments are passed on.
        unsafe { sound(x, false, dim, descending, values, indices, workspace, executor) }
    }
    spoiled(|api| api.aclnnSortGetWorkspaceSize = Some(plan))
}

/// Phase two of `operator` runs nothing and returns `STATUS`.
pub(crate) fn idle<const STATUS: aclnnStatus>(operator: Operator) -> Device {
    unsafe extern "C" fn launch<const STATUS: aclnnStatus>(
        _: *mut c_void,
        _: u64,
        executor: *mut aclOpExecutor,
        _: aclrtStream,
    ) -> aclnnStatus {
        // SAFETY: phase two consumes the executor.
        unsafe { SOUND.aclDestroyAclOpExecutor.unwrap()(executor) };
        STATUS
    }
    spoiled(|api| {
        *match operator {
            Operator::GroupedMatmulV4 => &mut api.aclnnGroupedMatmulV4,
            Operator::WeightQuantBatchMatmulV2 => &mut api.aclnnWeightQuantBatchMatmulV2,
            Operator::Matmul => &mut api.aclnnMatmul,
            Operator::SplitWithSize => &mut api.aclnnSplitWithSize,
            Operator::ScatterPaKvCache => &mut api.aclnnScatterPaKvCache,
            Operator::IndexSelect => &mut api.aclnnIndexSelect,
            Operator::FusedInferAttentionScoreV4 => &mut api.aclnnFusedInferAttentionScoreV4,
            _ => panic!("{operator} cannot be made idle"),
        } = Some(launch::<STATUS>);
    })
}

pub(crate) fn lacking(operators: &[Operator]) -> Device {
    spoiled(|api| operators.iter().for_each(|&operator| api.remove(operator)))
}

/// GroupedMatmulV4 takes floats and W8A8 only.
pub(crate) fn no_weight_only_experts() -> Device {
    type List = *const acl_sys::aclTensorList;
    type Outputs = *mut acl_sys::aclTensorList;
    unsafe extern "C" fn plan(
        x: List,
        weight: List,
        bias: List,
        scale: List,
        offset: List,
        antiquant_scale: List,
        antiquant_offset: List,
        token_scale: List,
        groups: *const aclTensor,
        act_input: List,
        act_scale: List,
        act_offset: List,
        split: i64,
        group_type: i64,
        list_type: i64,
        act: i64,
        out: Outputs,
        features: Outputs,
        scales_out: Outputs,
        workspace: *mut u64,
        executor: *mut *mut aclOpExecutor,
    ) -> aclnnStatus {
        if !antiquant_scale.is_null() {
            return acl_sys::ACLNN_ERR_PARAM_INVALID;
        }
        let sound = SOUND.aclnnGroupedMatmulV4GetWorkspaceSize.unwrap();
        // SAFETY: the caller's arguments are passed on.
        unsafe {
            sound(
                x,
                weight,
                bias,
                scale,
                offset,
                antiquant_scale,
                antiquant_offset,
                token_scale,
                groups,
                act_input,
                act_scale,
                act_offset,
                split,
                group_type,
                list_type,
                act,
                out,
                features,
                scales_out,
                workspace,
                executor,
            )
        }
    }
    spoiled(|api| api.aclnnGroupedMatmulV4GetWorkspaceSize = Some(plan))
}

/// Phase one of AddRmsNorm accepts anything.
pub(crate) fn lenient() -> Device {
    unsafe extern "C" fn plan(
        x1: *const aclTensor,
        x2: *const aclTensor,
        gamma: *const aclTensor,
        epsilon: f64,
        y: *const aclTensor,
        rstd: *const aclTensor,
        sum: *const aclTensor,
        workspace: *mut u64,
        executor: *mut *mut aclOpExecutor,
    ) -> aclnnStatus {
        let sound = SOUND.aclnnAddRmsNormGetWorkspaceSize.unwrap();
        // SAFETY: the caller's arguments are passed on.
        unsafe { sound(x1, x2, gamma, epsilon, y, rstd, sum, workspace, executor) };
        acl_sys::ACLNN_SUCCESS
    }
    spoiled(|api| api.aclnnAddRmsNormGetWorkspaceSize = Some(plan))
}

/// One of `instance`'s devices, whose all-gather succeeds and does nothing.
pub(crate) fn idle_all_gather(instance: &acl_cpu::Instance, index: usize) -> Device {
    use acl_sys::{HCCL_SUCCESS, HcclComm, HcclDataType, HcclResult, aclrtStream};

    extern "C" fn idle(
        _: *mut c_void,
        _: *mut c_void,
        _: u64,
        _: HcclDataType,
        _: HcclComm,
        _: aclrtStream,
    ) -> HcclResult {
        HCCL_SUCCESS
    }
    Device::spoiled(instance, index, |api| api.HcclAllGather = Some(idle))
}
