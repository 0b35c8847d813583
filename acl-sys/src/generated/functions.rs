// Generated from include/cann.h by examples/regenerate.rs. Do not edit.

/// Calls a macro with `fn name(param: type, ..) -> type;` for every function.
/// The types are named as this crate exports them.
#[doc(hidden)]
#[macro_export]
macro_rules! for_each_function {
    ($callback:ident) => {
        $callback! {
            fn aclInit(configPath: *const ::core::ffi::c_char) -> aclError;
            fn aclFinalize() -> aclError;
            fn aclrtGetVersion(majorVersion: *mut i32, minorVersion: *mut i32, patchVersion: *mut i32) -> aclError;
            fn aclsysGetCANNVersion(name: aclCANNPackageName, version: *mut aclCANNPackageVersion) -> aclError;
            fn aclGetRecentErrMsg() -> *const ::core::ffi::c_char;
            fn aclrtGetSocName() -> *const ::core::ffi::c_char;
            fn aclrtGetDeviceCount(count: *mut u32) -> aclError;
            fn aclrtSetDevice(deviceId: i32) -> aclError;
            fn aclrtGetDevice(deviceId: *mut i32) -> aclError;
            fn aclrtResetDevice(deviceId: i32) -> aclError;
            fn aclrtSynchronizeDevice() -> aclError;
            fn aclrtSetSysParamOpt(opt: aclSysParamOpt, value: i64) -> aclError;
            fn aclrtCtxSetSysParamOpt(opt: aclSysParamOpt, value: i64) -> aclError;
            fn aclrtCreateContext(context: *mut aclrtContext, deviceId: i32) -> aclError;
            fn aclrtDestroyContext(context: aclrtContext) -> aclError;
            fn aclrtSetCurrentContext(context: aclrtContext) -> aclError;
            fn aclrtGetCurrentContext(context: *mut aclrtContext) -> aclError;
            fn aclrtCreateStream(stream: *mut aclrtStream) -> aclError;
            fn aclrtDestroyStream(stream: aclrtStream) -> aclError;
            fn aclrtSynchronizeStream(stream: aclrtStream) -> aclError;
            fn aclrtSynchronizeStreamWithTimeout(stream: aclrtStream, timeout: i32) -> aclError;
            fn aclrtStreamQuery(stream: aclrtStream, status: *mut aclrtStreamStatus) -> aclError;
            fn aclrtStreamWaitEvent(stream: aclrtStream, event: aclrtEvent) -> aclError;
            fn aclrtSetStreamFailureMode(stream: aclrtStream, mode: u64) -> aclError;
            fn aclrtCreateEvent(event: *mut aclrtEvent) -> aclError;
            fn aclrtCreateEventWithFlag(event: *mut aclrtEvent, flag: u32) -> aclError;
            fn aclrtCreateEventExWithFlag(event: *mut aclrtEvent, flag: u32) -> aclError;
            fn aclrtDestroyEvent(event: aclrtEvent) -> aclError;
            fn aclrtRecordEvent(event: aclrtEvent, stream: aclrtStream) -> aclError;
            fn aclrtResetEvent(event: aclrtEvent, stream: aclrtStream) -> aclError;
            fn aclrtQueryEventStatus(event: aclrtEvent, status: *mut aclrtEventRecordedStatus) -> aclError;
            fn aclrtSynchronizeEvent(event: aclrtEvent) -> aclError;
            fn aclrtSynchronizeEventWithTimeout(event: aclrtEvent, timeout: i32) -> aclError;
            fn aclrtEventElapsedTime(ms: *mut f32, startEvent: aclrtEvent, endEvent: aclrtEvent) -> aclError;
            fn aclrtMalloc(devPtr: *mut *mut ::core::ffi::c_void, size: usize, policy: aclrtMemMallocPolicy) -> aclError;
            fn aclrtFree(devPtr: *mut ::core::ffi::c_void) -> aclError;
            fn aclrtMallocHost(hostPtr: *mut *mut ::core::ffi::c_void, size: usize) -> aclError;
            fn aclrtFreeHost(hostPtr: *mut ::core::ffi::c_void) -> aclError;
            fn aclrtMemcpy(dst: *mut ::core::ffi::c_void, destMax: usize, src: *const ::core::ffi::c_void, count: usize, kind: aclrtMemcpyKind) -> aclError;
            fn aclrtMemcpyAsync(dst: *mut ::core::ffi::c_void, destMax: usize, src: *const ::core::ffi::c_void, count: usize, kind: aclrtMemcpyKind, stream: aclrtStream) -> aclError;
            fn aclrtMemset(devPtr: *mut ::core::ffi::c_void, maxCount: usize, value: i32, count: usize) -> aclError;
            fn aclrtMemsetAsync(devPtr: *mut ::core::ffi::c_void, maxCount: usize, value: i32, count: usize, stream: aclrtStream) -> aclError;
            fn aclrtGetMemInfo(attr: aclrtMemAttr, free: *mut usize, total: *mut usize) -> aclError;
            fn aclmdlRICaptureBegin(stream: aclrtStream, mode: aclmdlRICaptureMode) -> aclError;
            fn aclmdlRICaptureEnd(stream: aclrtStream, modelRI: *mut aclmdlRI) -> aclError;
            fn aclmdlRICaptureThreadExchangeMode(mode: *mut aclmdlRICaptureMode) -> aclError;
            fn aclmdlRICaptureTaskGrpBegin(stream: aclrtStream) -> aclError;
            fn aclmdlRICaptureTaskGrpEnd(stream: aclrtStream, handle: *mut aclrtTaskGrp) -> aclError;
            fn aclmdlRICaptureTaskUpdateBegin(stream: aclrtStream, handle: aclrtTaskGrp) -> aclError;
            fn aclmdlRICaptureTaskUpdateEnd(stream: aclrtStream) -> aclError;
            fn aclmdlRIExecuteAsync(modelRI: aclmdlRI, stream: aclrtStream) -> aclError;
            fn aclmdlRIDestroy(modelRI: aclmdlRI) -> aclError;
            fn aclnnInit(configPath: *const ::core::ffi::c_char) -> aclnnStatus;
            fn aclnnFinalize() -> aclnnStatus;
            fn aclDataTypeSize(dataType: aclDataType) -> usize;
            fn aclCreateTensor(viewDims: *const i64, viewDimsNum: u64, dataType: aclDataType, stride: *const i64, offset: i64, format: aclFormat, storageDims: *const i64, storageDimsNum: u64, tensorData: *mut ::core::ffi::c_void) -> *mut aclTensor;
            fn aclCreateScalar(value: *mut ::core::ffi::c_void, dataType: aclDataType) -> *mut aclScalar;
            fn aclCreateIntArray(value: *const i64, size: u64) -> *mut aclIntArray;
            fn aclCreateFloatArray(value: *const f32, size: u64) -> *mut aclFloatArray;
            fn aclCreateBoolArray(value: *const bool, size: u64) -> *mut aclBoolArray;
            fn aclCreateTensorList(value: *const *const aclTensor, size: u64) -> *mut aclTensorList;
            fn aclDestroyTensor(tensor: *const aclTensor) -> aclnnStatus;
            fn aclDestroyScalar(scalar: *const aclScalar) -> aclnnStatus;
            fn aclDestroyIntArray(array: *const aclIntArray) -> aclnnStatus;
            fn aclDestroyFloatArray(array: *const aclFloatArray) -> aclnnStatus;
            fn aclDestroyBoolArray(array: *const aclBoolArray) -> aclnnStatus;
            fn aclDestroyTensorList(array: *const aclTensorList) -> aclnnStatus;
            fn aclDestroyAclOpExecutor(executor: *mut aclOpExecutor) -> aclnnStatus;
            fn aclnnRmsNormGetWorkspaceSize(x: *const aclTensor, gamma: *const aclTensor, epsilon: f64, yOut: *const aclTensor, rstdOut: *const aclTensor, workspaceSize: *mut u64, executor: *mut *mut aclOpExecutor) -> aclnnStatus;
            fn aclnnRmsNorm(workspace: *mut ::core::ffi::c_void, workspaceSize: u64, executor: *mut aclOpExecutor, stream: aclrtStream) -> aclnnStatus;
            fn aclnnAddRmsNormGetWorkspaceSize(x1: *const aclTensor, x2: *const aclTensor, gamma: *const aclTensor, epsilon: f64, yOut: *const aclTensor, rstdOut: *const aclTensor, xOut: *const aclTensor, workspaceSize: *mut u64, executor: *mut *mut aclOpExecutor) -> aclnnStatus;
            fn aclnnAddRmsNorm(workspace: *mut ::core::ffi::c_void, workspaceSize: u64, executor: *mut aclOpExecutor, stream: aclrtStream) -> aclnnStatus;
            fn aclnnMatmulGetWorkspaceSize(self_: *const aclTensor, mat2: *const aclTensor, out: *mut aclTensor, cubeMathType: i8, workspaceSize: *mut u64, executor: *mut *mut aclOpExecutor) -> aclnnStatus;
            fn aclnnMatmul(workspace: *mut ::core::ffi::c_void, workspaceSize: u64, executor: *mut aclOpExecutor, stream: aclrtStream) -> aclnnStatus;
            fn aclnnFusedInferAttentionScoreGetWorkspaceSize(query: *const aclTensor, key: *const aclTensorList, value: *const aclTensorList, pseShift: *const aclTensor, attenMask: *const aclTensor, actualSeqLengths: *const aclIntArray, actualSeqLengthsKv: *const aclIntArray, deqScale1: *const aclTensor, quantScale1: *const aclTensor, deqScale2: *const aclTensor, quantScale2: *const aclTensor, quantOffset2: *const aclTensor, antiquantScale: *const aclTensor, antiquantOffset: *const aclTensor, blockTable: *const aclTensor, queryPaddingSize: *const aclTensor, kvPaddingSize: *const aclTensor, numHeads: i64, scaleValue: f64, preTokens: i64, nextTokens: i64, inputLayout: *mut ::core::ffi::c_char, numKeyValueHeads: i64, sparseMode: i64, innerPrecise: i64, blockSize: i64, antiquantMode: i64, softmaxLseFlag: bool, attentionOut: *const aclTensor, softmaxLse: *const aclTensor, workspaceSize: *mut u64, executor: *mut *mut aclOpExecutor) -> aclnnStatus;
            fn aclnnFusedInferAttentionScore(workspace: *mut ::core::ffi::c_void, workspaceSize: u64, executor: *mut aclOpExecutor, stream: aclrtStream) -> aclnnStatus;
            fn aclnnFusedInferAttentionScoreV4GetWorkspaceSize(query: *const aclTensor, key: *const aclTensorList, value: *const aclTensorList, pseShiftOptional: *const aclTensor, attenMaskOptional: *const aclTensor, actualSeqLengthsOptional: *const aclIntArray, actualSeqLengthsKvOptional: *const aclIntArray, deqScale1Optional: *const aclTensor, quantScale1Optional: *const aclTensor, deqScale2Optional: *const aclTensor, quantScale2Optional: *const aclTensor, quantOffset2Optional: *const aclTensor, antiquantScaleOptional: *const aclTensor, antiquantOffsetOptional: *const aclTensor, blockTableOptional: *const aclTensor, queryPaddingSizeOptional: *const aclTensor, kvPaddingSizeOptional: *const aclTensor, keyAntiquantScaleOptional: *const aclTensor, keyAntiquantOffsetOptional: *const aclTensor, valueAntiquantScaleOptional: *const aclTensor, valueAntiquantOffsetOptional: *const aclTensor, keySharedPrefixOptional: *const aclTensor, valueSharedPrefixOptional: *const aclTensor, actualSharedPrefixLenOptional: *const aclIntArray, queryRopeOptional: *const aclTensor, keyRopeOptional: *const aclTensor, keyRopeAntiquantScaleOptional: *const aclTensor, dequantScaleQueryOptional: *const aclTensor, learnableSinkOptional: *const aclTensor, numHeads: i64, scaleValue: f64, preTokens: i64, nextTokens: i64, inputLayout: *mut ::core::ffi::c_char, numKeyValueHeads: i64, sparseMode: i64, innerPrecise: i64, blockSize: i64, antiquantMode: i64, softmaxLseFlag: bool, keyAntiquantMode: i64, valueAntiquantMode: i64, queryQuantMode: i64, attentionOut: *const aclTensor, softmaxLse: *const aclTensor, workspaceSize: *mut u64, executor: *mut *mut aclOpExecutor) -> aclnnStatus;
            fn aclnnFusedInferAttentionScoreV4(workspace: *mut ::core::ffi::c_void, workspaceSize: u64, executor: *mut aclOpExecutor, stream: aclrtStream) -> aclnnStatus;
            fn aclnnGroupedMatmulV4GetWorkspaceSize(x: *const aclTensorList, weight: *const aclTensorList, biasOptional: *const aclTensorList, scaleOptional: *const aclTensorList, offsetOptional: *const aclTensorList, antiquantScaleOptional: *const aclTensorList, antiquantOffsetOptional: *const aclTensorList, perTokenScaleOptional: *const aclTensorList, groupListOptional: *const aclTensor, activationInputOptional: *const aclTensorList, activationQuantScaleOptional: *const aclTensorList, activationQuantOffsetOptional: *const aclTensorList, splitItem: i64, groupType: i64, groupListType: i64, actType: i64, out: *mut aclTensorList, activationFeatureOutOptional: *mut aclTensorList, dynQuantScaleOutOptional: *mut aclTensorList, workspaceSize: *mut u64, executor: *mut *mut aclOpExecutor) -> aclnnStatus;
            fn aclnnGroupedMatmulV4(workspace: *mut ::core::ffi::c_void, workspaceSize: u64, executor: *mut aclOpExecutor, stream: aclrtStream) -> aclnnStatus;
            fn aclnnGroupedMatmulV5GetWorkspaceSize(x: *const aclTensorList, weight: *const aclTensorList, biasOptional: *const aclTensorList, scaleOptional: *const aclTensorList, offsetOptional: *const aclTensorList, antiquantScaleOptional: *const aclTensorList, antiquantOffsetOptional: *const aclTensorList, perTokenScaleOptional: *const aclTensorList, groupListOptional: *const aclTensor, activationInputOptional: *const aclTensorList, activationQuantScaleOptional: *const aclTensorList, activationQuantOffsetOptional: *const aclTensorList, splitItem: i64, groupType: i64, groupListType: i64, actType: i64, tuningConfigOptional: *mut aclIntArray, out: *mut aclTensorList, activationFeatureOutOptional: *mut aclTensorList, dynQuantScaleOutOptional: *mut aclTensorList, workspaceSize: *mut u64, executor: *mut *mut aclOpExecutor) -> aclnnStatus;
            fn aclnnGroupedMatmulV5(workspace: *mut ::core::ffi::c_void, workspaceSize: u64, executor: *mut aclOpExecutor, stream: aclrtStream) -> aclnnStatus;
            fn aclnnWeightQuantBatchMatmulV2GetWorkspaceSize(x: *const aclTensor, weight: *const aclTensor, antiquantScale: *const aclTensor, antiquantOffsetOptional: *const aclTensor, quantScaleOptional: *const aclTensor, quantOffsetOptional: *const aclTensor, biasOptional: *const aclTensor, antiquantGroupSize: ::core::ffi::c_int, y: *const aclTensor, workspaceSize: *mut u64, executor: *mut *mut aclOpExecutor) -> aclnnStatus;
            fn aclnnWeightQuantBatchMatmulV2(workspace: *mut ::core::ffi::c_void, workspaceSize: u64, executor: *mut aclOpExecutor, stream: aclrtStream) -> aclnnStatus;
            fn aclnnQuantMatmulV4GetWorkspaceSize(x1: *const aclTensor, x2: *const aclTensor, scale: *const aclTensor, offset: *const aclTensor, pertokenScaleOptional: *const aclTensor, bias: *const aclTensor, transposeX1: bool, transposeX2: bool, out: *const aclTensor, workspaceSize: *mut u64, executor: *mut *mut aclOpExecutor) -> aclnnStatus;
            fn aclnnQuantMatmulV4(workspace: *mut ::core::ffi::c_void, workspaceSize: u64, executor: *mut aclOpExecutor, stream: aclrtStream) -> aclnnStatus;
            fn aclnnDynamicQuantGetWorkspaceSize(x: *const aclTensor, smoothScalesOptional: *const aclTensor, yOut: *const aclTensor, scaleOut: *const aclTensor, workspaceSize: *mut u64, executor: *mut *mut aclOpExecutor) -> aclnnStatus;
            fn aclnnDynamicQuant(workspace: *mut ::core::ffi::c_void, workspaceSize: u64, executor: *mut aclOpExecutor, stream: aclrtStream) -> aclnnStatus;
            fn aclnnAscendQuantV3GetWorkspaceSize(x: *const aclTensor, scale: *const aclTensor, offset: *const aclTensor, sqrtMode: bool, roundMode: *const ::core::ffi::c_char, dstType: i32, axis: i32, y: *const aclTensor, workspaceSize: *mut u64, executor: *mut *mut aclOpExecutor) -> aclnnStatus;
            fn aclnnAscendQuantV3(workspace: *mut ::core::ffi::c_void, workspaceSize: u64, executor: *mut aclOpExecutor, stream: aclrtStream) -> aclnnStatus;
            fn aclnnDequantSwigluQuantGetWorkspaceSize(x: *const aclTensor, weightScaleOptional: *const aclTensor, activationScaleOptional: *const aclTensor, biasOptional: *const aclTensor, quantScaleOptional: *const aclTensor, quantOffsetOptional: *const aclTensor, groupIndexOptional: *const aclTensor, activateLeft: bool, quantModeOptional: *mut ::core::ffi::c_char, yOut: *const aclTensor, scaleOut: *const aclTensor, workspaceSize: *mut u64, executor: *mut *mut aclOpExecutor) -> aclnnStatus;
            fn aclnnDequantSwigluQuant(workspace: *mut ::core::ffi::c_void, workspaceSize: u64, executor: *mut aclOpExecutor, stream: aclrtStream) -> aclnnStatus;
            fn aclnnMoeGatingTopKSoftmaxGetWorkspaceSize(x: *const aclTensor, finishedOptional: *const aclTensor, k: i64, yOut: *const aclTensor, expertIdxOut: *const aclTensor, rowIdxOut: *const aclTensor, workspaceSize: *mut u64, executor: *mut *mut aclOpExecutor) -> aclnnStatus;
            fn aclnnMoeGatingTopKSoftmax(workspace: *mut ::core::ffi::c_void, workspaceSize: u64, executor: *mut aclOpExecutor, stream: aclrtStream) -> aclnnStatus;
            fn aclnnMoeGatingTopKSoftmaxV2GetWorkspaceSize(x: *const aclTensor, finishedOptional: *const aclTensor, k: i64, renorm: i64, outputSoftmaxResultFlag: bool, yOut: *const aclTensor, expertIdxOut: *const aclTensor, softmaxResultOutOptional: *const aclTensor, workspaceSize: *mut u64, executor: *mut *mut aclOpExecutor) -> aclnnStatus;
            fn aclnnMoeGatingTopKSoftmaxV2(workspace: *mut ::core::ffi::c_void, workspaceSize: u64, executor: *mut aclOpExecutor, stream: aclrtStream) -> aclnnStatus;
            fn aclnnMoeGatingTopKGetWorkspaceSize(x: *const aclTensor, biasOptional: *const aclTensor, k: i64, kGroup: i64, groupCount: i64, groupSelectMode: i64, renorm: i64, normType: i64, outFlag: bool, routedScalingFactor: f64, eps: f64, yOut: *const aclTensor, expertIdxOut: *const aclTensor, outOut: *const aclTensor, workspaceSize: *mut u64, executor: *mut *mut aclOpExecutor) -> aclnnStatus;
            fn aclnnMoeGatingTopK(workspace: *mut ::core::ffi::c_void, workspaceSize: u64, executor: *mut aclOpExecutor, stream: aclrtStream) -> aclnnStatus;
            fn aclnnMoeInitRoutingV2GetWorkspaceSize(x: *const aclTensor, expertIdx: *const aclTensor, activeNumOptional: i64, expertCapacityOptional: i64, expertNumOptional: i64, dropPadModeOptional: i64, expertTokensCountOrCumsumFlagOptional: i64, expertTokensBeforeCapacityFlagOptional: bool, expandedXOut: *const aclTensor, expandedRowIdxOut: *const aclTensor, expertTokensCountOrCumsumOutOptional: *const aclTensor, expertTokensBeforeCapacityOutOptional: *const aclTensor, workspaceSize: *mut u64, executor: *mut *mut aclOpExecutor) -> aclnnStatus;
            fn aclnnMoeInitRoutingV2(workspace: *mut ::core::ffi::c_void, workspaceSize: u64, executor: *mut aclOpExecutor, stream: aclrtStream) -> aclnnStatus;
            fn aclnnMoeInitRoutingV3GetWorkspaceSize(x: *const aclTensor, expertIdx: *const aclTensor, scaleOptional: *const aclTensor, offsetOptional: *const aclTensor, activeNum: i64, expertCapacity: i64, expertNum: i64, dropPadMode: i64, expertTokensNumType: i64, expertTokensNumFlag: bool, quantMode: i64, activeExpertRangeOptional: *const aclIntArray, rowIdxType: i64, expandedXOut: *const aclTensor, expandedRowIdxOut: *const aclTensor, expertTokensCountOrCumsumOut: *const aclTensor, expandedScaleOut: *const aclTensor, workspaceSize: *mut u64, executor: *mut *mut aclOpExecutor) -> aclnnStatus;
            fn aclnnMoeInitRoutingV3(workspace: *mut ::core::ffi::c_void, workspaceSize: u64, executor: *mut aclOpExecutor, stream: aclrtStream) -> aclnnStatus;
            fn aclnnMoeFinalizeRoutingV2GetWorkspaceSize(expandedX: *const aclTensor, expandedRowIdx: *const aclTensor, x1Optional: *const aclTensor, x2Optional: *const aclTensor, biasOptional: *const aclTensor, scalesOptional: *const aclTensor, expertIdxOptional: *const aclTensor, dropPadMode: i64, out: *const aclTensor, workspaceSize: *mut u64, executor: *mut *mut aclOpExecutor) -> aclnnStatus;
            fn aclnnMoeFinalizeRoutingV2(workspace: *mut ::core::ffi::c_void, workspaceSize: u64, executor: *mut aclOpExecutor, stream: aclrtStream) -> aclnnStatus;
            fn aclnnMoeTokenUnpermuteGetWorkspaceSize(permutedTokens: *const aclTensor, sortedIndices: *const aclTensor, probsOptional: *const aclTensor, paddedMode: bool, restoreShapeOptional: *const aclIntArray, out: *const aclTensor, workspaceSize: *mut u64, executor: *mut *mut aclOpExecutor) -> aclnnStatus;
            fn aclnnMoeTokenUnpermute(workspace: *mut ::core::ffi::c_void, workspaceSize: u64, executor: *mut aclOpExecutor, stream: aclrtStream) -> aclnnStatus;
            fn aclnnSwiGluGetWorkspaceSize(x: *const aclTensor, dim: i64, out: *const aclTensor, workspaceSize: *mut u64, executor: *mut *mut aclOpExecutor) -> aclnnStatus;
            fn aclnnSwiGlu(workspace: *mut ::core::ffi::c_void, workspaceSize: u64, executor: *mut aclOpExecutor, stream: aclrtStream) -> aclnnStatus;
            fn aclnnApplyRotaryPosEmbGetWorkspaceSize(queryRef: *mut aclTensor, keyRef: *mut aclTensor, cos: *const aclTensor, sin: *const aclTensor, layout: i64, workspaceSize: *mut u64, executor: *mut *mut aclOpExecutor) -> aclnnStatus;
            fn aclnnApplyRotaryPosEmb(workspace: *mut ::core::ffi::c_void, workspaceSize: u64, executor: *mut aclOpExecutor, stream: aclrtStream) -> aclnnStatus;
            fn aclnnScatterNdUpdateGetWorkspaceSize(varRef: *mut aclTensor, indices: *const aclTensor, updates: *const aclTensor, workspaceSize: *mut u64, executor: *mut *mut aclOpExecutor) -> aclnnStatus;
            fn aclnnScatterNdUpdate(workspace: *mut ::core::ffi::c_void, workspaceSize: u64, executor: *mut aclOpExecutor, stream: aclrtStream) -> aclnnStatus;
            fn aclnnScatterPaKvCacheGetWorkspaceSize(key: *const aclTensor, keyCacheRef: *mut aclTensor, slotMapping: *const aclTensor, value: *const aclTensor, valueCacheRef: *mut aclTensor, compressLensOptional: *const aclTensor, compressSeqOffsetOptional: *const aclTensor, seqLensOptional: *const aclTensor, cacheModeOptional: *mut ::core::ffi::c_char, scatterModeOptional: *mut ::core::ffi::c_char, stridesOptional: *const aclIntArray, offsetsOptional: *const aclIntArray, workspaceSize: *mut u64, executor: *mut *mut aclOpExecutor) -> aclnnStatus;
            fn aclnnScatterPaKvCache(workspace: *mut ::core::ffi::c_void, workspaceSize: u64, executor: *mut aclOpExecutor, stream: aclrtStream) -> aclnnStatus;
            fn aclnnIndexSelectGetWorkspaceSize(self_: *const aclTensor, dim: i64, index: *const aclTensor, out: *mut aclTensor, workspaceSize: *mut u64, executor: *mut *mut aclOpExecutor) -> aclnnStatus;
            fn aclnnIndexSelect(workspace: *mut ::core::ffi::c_void, workspaceSize: u64, executor: *mut aclOpExecutor, stream: aclrtStream) -> aclnnStatus;
            fn aclnnSiluGetWorkspaceSize(self_: *const aclTensor, out: *mut aclTensor, workspaceSize: *mut u64, executor: *mut *mut aclOpExecutor) -> aclnnStatus;
            fn aclnnSilu(workspace: *mut ::core::ffi::c_void, workspaceSize: u64, executor: *mut aclOpExecutor, stream: aclrtStream) -> aclnnStatus;
            fn aclnnMulGetWorkspaceSize(self_: *const aclTensor, other: *const aclTensor, out: *mut aclTensor, workspaceSize: *mut u64, executor: *mut *mut aclOpExecutor) -> aclnnStatus;
            fn aclnnMul(workspace: *mut ::core::ffi::c_void, workspaceSize: u64, executor: *mut aclOpExecutor, stream: aclrtStream) -> aclnnStatus;
            fn aclnnDivGetWorkspaceSize(self_: *const aclTensor, other: *const aclTensor, out: *mut aclTensor, workspaceSize: *mut u64, executor: *mut *mut aclOpExecutor) -> aclnnStatus;
            fn aclnnDiv(workspace: *mut ::core::ffi::c_void, workspaceSize: u64, executor: *mut aclOpExecutor, stream: aclrtStream) -> aclnnStatus;
            fn aclnnNegGetWorkspaceSize(self_: *const aclTensor, out: *mut aclTensor, workspaceSize: *mut u64, executor: *mut *mut aclOpExecutor) -> aclnnStatus;
            fn aclnnNeg(workspace: *mut ::core::ffi::c_void, workspaceSize: u64, executor: *mut aclOpExecutor, stream: aclrtStream) -> aclnnStatus;
            fn aclnnAddGetWorkspaceSize(self_: *const aclTensor, other: *const aclTensor, alpha: *const aclScalar, out: *mut aclTensor, workspaceSize: *mut u64, executor: *mut *mut aclOpExecutor) -> aclnnStatus;
            fn aclnnAdd(workspace: *mut ::core::ffi::c_void, workspaceSize: u64, executor: *mut aclOpExecutor, stream: aclrtStream) -> aclnnStatus;
            fn aclnnInplaceAddsGetWorkspaceSize(selfRef: *const aclTensor, other: *const aclScalar, alpha: *const aclScalar, workspaceSize: *mut u64, executor: *mut *mut aclOpExecutor) -> aclnnStatus;
            fn aclnnInplaceAdds(workspace: *mut ::core::ffi::c_void, workspaceSize: u64, executor: *mut aclOpExecutor, stream: aclrtStream) -> aclnnStatus;
            fn aclnnAddcmulGetWorkspaceSize(self_: *const aclTensor, tensor1: *const aclTensor, tensor2: *const aclTensor, value: *const aclScalar, out: *mut aclTensor, workspaceSize: *mut u64, executor: *mut *mut aclOpExecutor) -> aclnnStatus;
            fn aclnnAddcmul(workspace: *mut ::core::ffi::c_void, workspaceSize: u64, executor: *mut aclOpExecutor, stream: aclrtStream) -> aclnnStatus;
            fn aclnnCastGetWorkspaceSize(self_: *const aclTensor, dtype: aclDataType, out: *mut aclTensor, workspaceSize: *mut u64, executor: *mut *mut aclOpExecutor) -> aclnnStatus;
            fn aclnnCast(workspace: *mut ::core::ffi::c_void, workspaceSize: u64, executor: *mut aclOpExecutor, stream: aclrtStream) -> aclnnStatus;
            fn aclnnInplaceZeroGetWorkspaceSize(selfRef: *mut aclTensor, workspaceSize: *mut u64, executor: *mut *mut aclOpExecutor) -> aclnnStatus;
            fn aclnnInplaceZero(workspace: *mut ::core::ffi::c_void, workspaceSize: u64, executor: *mut aclOpExecutor, stream: aclrtStream) -> aclnnStatus;
            fn aclnnInplaceCopyGetWorkspaceSize(selfRef: *mut aclTensor, src: *const aclTensor, workspaceSize: *mut u64, executor: *mut *mut aclOpExecutor) -> aclnnStatus;
            fn aclnnInplaceCopy(workspace: *mut ::core::ffi::c_void, workspaceSize: u64, executor: *mut aclOpExecutor, stream: aclrtStream) -> aclnnStatus;
            fn aclnnReduceSumGetWorkspaceSize(self_: *const aclTensor, dims: *const aclIntArray, keepDims: bool, dtype: aclDataType, out: *mut aclTensor, workspaceSize: *mut u64, executor: *mut *mut aclOpExecutor) -> aclnnStatus;
            fn aclnnReduceSum(workspace: *mut ::core::ffi::c_void, workspaceSize: u64, executor: *mut aclOpExecutor, stream: aclrtStream) -> aclnnStatus;
            fn aclnnArgsortGetWorkspaceSize(self_: *const aclTensor, dim: i64, descending: bool, out: *mut aclTensor, workspaceSize: *mut u64, executor: *mut *mut aclOpExecutor) -> aclnnStatus;
            fn aclnnArgsort(workspace: *mut ::core::ffi::c_void, workspaceSize: u64, executor: *mut aclOpExecutor, stream: aclrtStream) -> aclnnStatus;
            fn aclnnArgMaxGetWorkspaceSize(self_: *const aclTensor, dim: i64, keepdim: bool, out: *mut aclTensor, workspaceSize: *mut u64, executor: *mut *mut aclOpExecutor) -> aclnnStatus;
            fn aclnnArgMax(workspace: *mut ::core::ffi::c_void, workspaceSize: u64, executor: *mut aclOpExecutor, stream: aclrtStream) -> aclnnStatus;
            fn aclnnTopkGetWorkspaceSize(self_: *const aclTensor, k: i64, dim: i64, largest: bool, sorted: bool, valuesOut: *mut aclTensor, indicesOut: *mut aclTensor, workspaceSize: *mut u64, executor: *mut *mut aclOpExecutor) -> aclnnStatus;
            fn aclnnTopk(workspace: *mut ::core::ffi::c_void, workspaceSize: u64, executor: *mut aclOpExecutor, stream: aclrtStream) -> aclnnStatus;
            fn aclnnSoftmaxGetWorkspaceSize(self_: *const aclTensor, dim: i64, out: *mut aclTensor, workspaceSize: *mut u64, executor: *mut *mut aclOpExecutor) -> aclnnStatus;
            fn aclnnSoftmax(workspace: *mut ::core::ffi::c_void, workspaceSize: u64, executor: *mut aclOpExecutor, stream: aclrtStream) -> aclnnStatus;
            fn aclnnLogSoftmaxGetWorkspaceSize(self_: *const aclTensor, dim: i64, out: *mut aclTensor, workspaceSize: *mut u64, executor: *mut *mut aclOpExecutor) -> aclnnStatus;
            fn aclnnLogSoftmax(workspace: *mut ::core::ffi::c_void, workspaceSize: u64, executor: *mut aclOpExecutor, stream: aclrtStream) -> aclnnStatus;
            fn aclnnApplyTopKTopPGetWorkspaceSize(logits: *const aclTensor, p: *const aclTensor, k: *const aclTensor, out: *mut aclTensor, workspaceSize: *mut u64, executor: *mut *mut aclOpExecutor) -> aclnnStatus;
            fn aclnnApplyTopKTopP(workspace: *mut ::core::ffi::c_void, workspaceSize: u64, executor: *mut aclOpExecutor, stream: aclrtStream) -> aclnnStatus;
            fn aclnnFusedInferAttentionScoreV4GetMaxWorkspaceSize(query: *const aclTensor, tensorListKey: *const aclTensorList, tensorListValue: *const aclTensorList, pseShiftOptional: *const aclTensor, attenMaskOptional: *const aclTensor, actualSeqLengthsOptional: *const aclIntArray, actualSeqLengthsKvOptional: *const aclIntArray, deqScale1Optional: *const aclTensor, quantScale1Optional: *const aclTensor, deqScale2Optional: *const aclTensor, quantScale2Optional: *const aclTensor, quantOffset2Optional: *const aclTensor, antiquantScaleOptional: *const aclTensor, antiquantOffsetOptional: *const aclTensor, blockTableOptional: *const aclTensor, queryPaddingSizeOptional: *const aclTensor, kvPaddingSizeOptional: *const aclTensor, keyAntiquantScaleOptional: *const aclTensor, keyAntiquantOffsetOptional: *const aclTensor, valueAntiquantScaleOptional: *const aclTensor, valueAntiquantOffsetOptional: *const aclTensor, tensorKeySharedPrefixOptional: *const aclTensor, tensorValueSharedPrefixOptional: *const aclTensor, actualSharedPrefixLenOptional: *const aclIntArray, queryRopeOptional: *const aclTensor, keyRopeOptional: *const aclTensor, keyRopeAntiquantScaleOptional: *const aclTensor, dequantScaleQueryOptional: *const aclTensor, learnableSinkOptional: *const aclTensor, numHeads: i64, scaleValue: f64, preTokens: i64, nextTokens: i64, inputLayout: *mut ::core::ffi::c_char, numKeyValueHeads: i64, sparseMode: i64, innerPrecise: i64, blockSize: i64, antiquantMode: i64, softmaxLseFlag: bool, keyAntiquantMode: i64, valueAntiquantMode: i64, queryQuantMode: i64, attentionOut: *const aclTensor, softmaxLse: *const aclTensor, workspaceSize: *mut u64, executor: *mut *mut aclOpExecutor) -> aclnnStatus;
            fn HcclSetConfig(config: HcclConfig, configValue: HcclConfigValue) -> HcclResult;
            fn HcclGetRootInfo(rootInfo: *mut HcclRootInfo) -> HcclResult;
            fn HcclCommInitRootInfo(nRanks: u32, rootInfo: *const HcclRootInfo, rank: u32, comm: *mut HcclComm) -> HcclResult;
            fn HcclCommDestroy(comm: HcclComm) -> HcclResult;
            fn HcclAllReduce(sendBuf: *mut ::core::ffi::c_void, recvBuf: *mut ::core::ffi::c_void, count: u64, dataType: HcclDataType, op: HcclReduceOp, comm: HcclComm, stream: aclrtStream) -> HcclResult;
            fn HcclAllGather(sendBuf: *mut ::core::ffi::c_void, recvBuf: *mut ::core::ffi::c_void, sendCount: u64, dataType: HcclDataType, comm: HcclComm, stream: aclrtStream) -> HcclResult;
            fn HcclGetErrorString(code: HcclResult) -> *const ::core::ffi::c_char;
        }
    };
}

/// Calls a macro with `Variant phase_two phase_one(param: type, ..);` for every operator, leaving out
/// the closing `workspaceSize` and `executor`.
/// The types are named as this crate exports them.
#[doc(hidden)]
#[macro_export]
macro_rules! for_each_operator {
    ($callback:ident) => {
        $callback! {
            RmsNorm aclnnRmsNorm aclnnRmsNormGetWorkspaceSize(x: *const aclTensor, gamma: *const aclTensor, epsilon: f64, yOut: *const aclTensor, rstdOut: *const aclTensor);
            AddRmsNorm aclnnAddRmsNorm aclnnAddRmsNormGetWorkspaceSize(x1: *const aclTensor, x2: *const aclTensor, gamma: *const aclTensor, epsilon: f64, yOut: *const aclTensor, rstdOut: *const aclTensor, xOut: *const aclTensor);
            Matmul aclnnMatmul aclnnMatmulGetWorkspaceSize(self_: *const aclTensor, mat2: *const aclTensor, out: *mut aclTensor, cubeMathType: i8);
            FusedInferAttentionScore aclnnFusedInferAttentionScore aclnnFusedInferAttentionScoreGetWorkspaceSize(query: *const aclTensor, key: *const aclTensorList, value: *const aclTensorList, pseShift: *const aclTensor, attenMask: *const aclTensor, actualSeqLengths: *const aclIntArray, actualSeqLengthsKv: *const aclIntArray, deqScale1: *const aclTensor, quantScale1: *const aclTensor, deqScale2: *const aclTensor, quantScale2: *const aclTensor, quantOffset2: *const aclTensor, antiquantScale: *const aclTensor, antiquantOffset: *const aclTensor, blockTable: *const aclTensor, queryPaddingSize: *const aclTensor, kvPaddingSize: *const aclTensor, numHeads: i64, scaleValue: f64, preTokens: i64, nextTokens: i64, inputLayout: *mut ::core::ffi::c_char, numKeyValueHeads: i64, sparseMode: i64, innerPrecise: i64, blockSize: i64, antiquantMode: i64, softmaxLseFlag: bool, attentionOut: *const aclTensor, softmaxLse: *const aclTensor);
            FusedInferAttentionScoreV4 aclnnFusedInferAttentionScoreV4 aclnnFusedInferAttentionScoreV4GetWorkspaceSize(query: *const aclTensor, key: *const aclTensorList, value: *const aclTensorList, pseShiftOptional: *const aclTensor, attenMaskOptional: *const aclTensor, actualSeqLengthsOptional: *const aclIntArray, actualSeqLengthsKvOptional: *const aclIntArray, deqScale1Optional: *const aclTensor, quantScale1Optional: *const aclTensor, deqScale2Optional: *const aclTensor, quantScale2Optional: *const aclTensor, quantOffset2Optional: *const aclTensor, antiquantScaleOptional: *const aclTensor, antiquantOffsetOptional: *const aclTensor, blockTableOptional: *const aclTensor, queryPaddingSizeOptional: *const aclTensor, kvPaddingSizeOptional: *const aclTensor, keyAntiquantScaleOptional: *const aclTensor, keyAntiquantOffsetOptional: *const aclTensor, valueAntiquantScaleOptional: *const aclTensor, valueAntiquantOffsetOptional: *const aclTensor, keySharedPrefixOptional: *const aclTensor, valueSharedPrefixOptional: *const aclTensor, actualSharedPrefixLenOptional: *const aclIntArray, queryRopeOptional: *const aclTensor, keyRopeOptional: *const aclTensor, keyRopeAntiquantScaleOptional: *const aclTensor, dequantScaleQueryOptional: *const aclTensor, learnableSinkOptional: *const aclTensor, numHeads: i64, scaleValue: f64, preTokens: i64, nextTokens: i64, inputLayout: *mut ::core::ffi::c_char, numKeyValueHeads: i64, sparseMode: i64, innerPrecise: i64, blockSize: i64, antiquantMode: i64, softmaxLseFlag: bool, keyAntiquantMode: i64, valueAntiquantMode: i64, queryQuantMode: i64, attentionOut: *const aclTensor, softmaxLse: *const aclTensor);
            GroupedMatmulV4 aclnnGroupedMatmulV4 aclnnGroupedMatmulV4GetWorkspaceSize(x: *const aclTensorList, weight: *const aclTensorList, biasOptional: *const aclTensorList, scaleOptional: *const aclTensorList, offsetOptional: *const aclTensorList, antiquantScaleOptional: *const aclTensorList, antiquantOffsetOptional: *const aclTensorList, perTokenScaleOptional: *const aclTensorList, groupListOptional: *const aclTensor, activationInputOptional: *const aclTensorList, activationQuantScaleOptional: *const aclTensorList, activationQuantOffsetOptional: *const aclTensorList, splitItem: i64, groupType: i64, groupListType: i64, actType: i64, out: *mut aclTensorList, activationFeatureOutOptional: *mut aclTensorList, dynQuantScaleOutOptional: *mut aclTensorList);
            GroupedMatmulV5 aclnnGroupedMatmulV5 aclnnGroupedMatmulV5GetWorkspaceSize(x: *const aclTensorList, weight: *const aclTensorList, biasOptional: *const aclTensorList, scaleOptional: *const aclTensorList, offsetOptional: *const aclTensorList, antiquantScaleOptional: *const aclTensorList, antiquantOffsetOptional: *const aclTensorList, perTokenScaleOptional: *const aclTensorList, groupListOptional: *const aclTensor, activationInputOptional: *const aclTensorList, activationQuantScaleOptional: *const aclTensorList, activationQuantOffsetOptional: *const aclTensorList, splitItem: i64, groupType: i64, groupListType: i64, actType: i64, tuningConfigOptional: *mut aclIntArray, out: *mut aclTensorList, activationFeatureOutOptional: *mut aclTensorList, dynQuantScaleOutOptional: *mut aclTensorList);
            WeightQuantBatchMatmulV2 aclnnWeightQuantBatchMatmulV2 aclnnWeightQuantBatchMatmulV2GetWorkspaceSize(x: *const aclTensor, weight: *const aclTensor, antiquantScale: *const aclTensor, antiquantOffsetOptional: *const aclTensor, quantScaleOptional: *const aclTensor, quantOffsetOptional: *const aclTensor, biasOptional: *const aclTensor, antiquantGroupSize: ::core::ffi::c_int, y: *const aclTensor);
            QuantMatmulV4 aclnnQuantMatmulV4 aclnnQuantMatmulV4GetWorkspaceSize(x1: *const aclTensor, x2: *const aclTensor, scale: *const aclTensor, offset: *const aclTensor, pertokenScaleOptional: *const aclTensor, bias: *const aclTensor, transposeX1: bool, transposeX2: bool, out: *const aclTensor);
            DynamicQuant aclnnDynamicQuant aclnnDynamicQuantGetWorkspaceSize(x: *const aclTensor, smoothScalesOptional: *const aclTensor, yOut: *const aclTensor, scaleOut: *const aclTensor);
            AscendQuantV3 aclnnAscendQuantV3 aclnnAscendQuantV3GetWorkspaceSize(x: *const aclTensor, scale: *const aclTensor, offset: *const aclTensor, sqrtMode: bool, roundMode: *const ::core::ffi::c_char, dstType: i32, axis: i32, y: *const aclTensor);
            DequantSwigluQuant aclnnDequantSwigluQuant aclnnDequantSwigluQuantGetWorkspaceSize(x: *const aclTensor, weightScaleOptional: *const aclTensor, activationScaleOptional: *const aclTensor, biasOptional: *const aclTensor, quantScaleOptional: *const aclTensor, quantOffsetOptional: *const aclTensor, groupIndexOptional: *const aclTensor, activateLeft: bool, quantModeOptional: *mut ::core::ffi::c_char, yOut: *const aclTensor, scaleOut: *const aclTensor);
            MoeGatingTopKSoftmax aclnnMoeGatingTopKSoftmax aclnnMoeGatingTopKSoftmaxGetWorkspaceSize(x: *const aclTensor, finishedOptional: *const aclTensor, k: i64, yOut: *const aclTensor, expertIdxOut: *const aclTensor, rowIdxOut: *const aclTensor);
            MoeGatingTopKSoftmaxV2 aclnnMoeGatingTopKSoftmaxV2 aclnnMoeGatingTopKSoftmaxV2GetWorkspaceSize(x: *const aclTensor, finishedOptional: *const aclTensor, k: i64, renorm: i64, outputSoftmaxResultFlag: bool, yOut: *const aclTensor, expertIdxOut: *const aclTensor, softmaxResultOutOptional: *const aclTensor);
            MoeGatingTopK aclnnMoeGatingTopK aclnnMoeGatingTopKGetWorkspaceSize(x: *const aclTensor, biasOptional: *const aclTensor, k: i64, kGroup: i64, groupCount: i64, groupSelectMode: i64, renorm: i64, normType: i64, outFlag: bool, routedScalingFactor: f64, eps: f64, yOut: *const aclTensor, expertIdxOut: *const aclTensor, outOut: *const aclTensor);
            MoeInitRoutingV2 aclnnMoeInitRoutingV2 aclnnMoeInitRoutingV2GetWorkspaceSize(x: *const aclTensor, expertIdx: *const aclTensor, activeNumOptional: i64, expertCapacityOptional: i64, expertNumOptional: i64, dropPadModeOptional: i64, expertTokensCountOrCumsumFlagOptional: i64, expertTokensBeforeCapacityFlagOptional: bool, expandedXOut: *const aclTensor, expandedRowIdxOut: *const aclTensor, expertTokensCountOrCumsumOutOptional: *const aclTensor, expertTokensBeforeCapacityOutOptional: *const aclTensor);
            MoeInitRoutingV3 aclnnMoeInitRoutingV3 aclnnMoeInitRoutingV3GetWorkspaceSize(x: *const aclTensor, expertIdx: *const aclTensor, scaleOptional: *const aclTensor, offsetOptional: *const aclTensor, activeNum: i64, expertCapacity: i64, expertNum: i64, dropPadMode: i64, expertTokensNumType: i64, expertTokensNumFlag: bool, quantMode: i64, activeExpertRangeOptional: *const aclIntArray, rowIdxType: i64, expandedXOut: *const aclTensor, expandedRowIdxOut: *const aclTensor, expertTokensCountOrCumsumOut: *const aclTensor, expandedScaleOut: *const aclTensor);
            MoeFinalizeRoutingV2 aclnnMoeFinalizeRoutingV2 aclnnMoeFinalizeRoutingV2GetWorkspaceSize(expandedX: *const aclTensor, expandedRowIdx: *const aclTensor, x1Optional: *const aclTensor, x2Optional: *const aclTensor, biasOptional: *const aclTensor, scalesOptional: *const aclTensor, expertIdxOptional: *const aclTensor, dropPadMode: i64, out: *const aclTensor);
            MoeTokenUnpermute aclnnMoeTokenUnpermute aclnnMoeTokenUnpermuteGetWorkspaceSize(permutedTokens: *const aclTensor, sortedIndices: *const aclTensor, probsOptional: *const aclTensor, paddedMode: bool, restoreShapeOptional: *const aclIntArray, out: *const aclTensor);
            SwiGlu aclnnSwiGlu aclnnSwiGluGetWorkspaceSize(x: *const aclTensor, dim: i64, out: *const aclTensor);
            ApplyRotaryPosEmb aclnnApplyRotaryPosEmb aclnnApplyRotaryPosEmbGetWorkspaceSize(queryRef: *mut aclTensor, keyRef: *mut aclTensor, cos: *const aclTensor, sin: *const aclTensor, layout: i64);
            ScatterNdUpdate aclnnScatterNdUpdate aclnnScatterNdUpdateGetWorkspaceSize(varRef: *mut aclTensor, indices: *const aclTensor, updates: *const aclTensor);
            ScatterPaKvCache aclnnScatterPaKvCache aclnnScatterPaKvCacheGetWorkspaceSize(key: *const aclTensor, keyCacheRef: *mut aclTensor, slotMapping: *const aclTensor, value: *const aclTensor, valueCacheRef: *mut aclTensor, compressLensOptional: *const aclTensor, compressSeqOffsetOptional: *const aclTensor, seqLensOptional: *const aclTensor, cacheModeOptional: *mut ::core::ffi::c_char, scatterModeOptional: *mut ::core::ffi::c_char, stridesOptional: *const aclIntArray, offsetsOptional: *const aclIntArray);
            IndexSelect aclnnIndexSelect aclnnIndexSelectGetWorkspaceSize(self_: *const aclTensor, dim: i64, index: *const aclTensor, out: *mut aclTensor);
            Silu aclnnSilu aclnnSiluGetWorkspaceSize(self_: *const aclTensor, out: *mut aclTensor);
            Mul aclnnMul aclnnMulGetWorkspaceSize(self_: *const aclTensor, other: *const aclTensor, out: *mut aclTensor);
            Div aclnnDiv aclnnDivGetWorkspaceSize(self_: *const aclTensor, other: *const aclTensor, out: *mut aclTensor);
            Neg aclnnNeg aclnnNegGetWorkspaceSize(self_: *const aclTensor, out: *mut aclTensor);
            Add aclnnAdd aclnnAddGetWorkspaceSize(self_: *const aclTensor, other: *const aclTensor, alpha: *const aclScalar, out: *mut aclTensor);
            InplaceAdds aclnnInplaceAdds aclnnInplaceAddsGetWorkspaceSize(selfRef: *const aclTensor, other: *const aclScalar, alpha: *const aclScalar);
            Addcmul aclnnAddcmul aclnnAddcmulGetWorkspaceSize(self_: *const aclTensor, tensor1: *const aclTensor, tensor2: *const aclTensor, value: *const aclScalar, out: *mut aclTensor);
            Cast aclnnCast aclnnCastGetWorkspaceSize(self_: *const aclTensor, dtype: aclDataType, out: *mut aclTensor);
            InplaceZero aclnnInplaceZero aclnnInplaceZeroGetWorkspaceSize(selfRef: *mut aclTensor);
            InplaceCopy aclnnInplaceCopy aclnnInplaceCopyGetWorkspaceSize(selfRef: *mut aclTensor, src: *const aclTensor);
            ReduceSum aclnnReduceSum aclnnReduceSumGetWorkspaceSize(self_: *const aclTensor, dims: *const aclIntArray, keepDims: bool, dtype: aclDataType, out: *mut aclTensor);
            Argsort aclnnArgsort aclnnArgsortGetWorkspaceSize(self_: *const aclTensor, dim: i64, descending: bool, out: *mut aclTensor);
            ArgMax aclnnArgMax aclnnArgMaxGetWorkspaceSize(self_: *const aclTensor, dim: i64, keepdim: bool, out: *mut aclTensor);
            Topk aclnnTopk aclnnTopkGetWorkspaceSize(self_: *const aclTensor, k: i64, dim: i64, largest: bool, sorted: bool, valuesOut: *mut aclTensor, indicesOut: *mut aclTensor);
            Softmax aclnnSoftmax aclnnSoftmaxGetWorkspaceSize(self_: *const aclTensor, dim: i64, out: *mut aclTensor);
            LogSoftmax aclnnLogSoftmax aclnnLogSoftmaxGetWorkspaceSize(self_: *const aclTensor, dim: i64, out: *mut aclTensor);
            ApplyTopKTopP aclnnApplyTopKTopP aclnnApplyTopKTopPGetWorkspaceSize(logits: *const aclTensor, p: *const aclTensor, k: *const aclTensor, out: *mut aclTensor);
        }
    };
}
