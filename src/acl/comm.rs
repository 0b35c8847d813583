//! Collectives between devices, over HCCL.

use std::ffi::{CStr, c_char, c_void};
use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use acl_sys::{Api, HcclDataType, HcclRootInfo};

use super::aiv::AivClaim;
use super::device::{Device, Handle};
use super::dtype::DType;
use super::error::{Error, Result, log_failure, recent_message, require};
use super::ops;
use super::tensor::Tensor;

/// Like `call!`, for HCCL's own statuses.
macro_rules! call_hccl {
    ($api:expr, $name:ident($($arg:expr),* $(,)?)) => {
        match $api.$name {
            Some(function) => check($api, stringify!($name), function($($arg),*)),
            None => Err(Error::Missing { function: stringify!($name) }),
        }
    };
}

fn check(api: &Api, function: &'static str, status: acl_sys::HcclResult) -> Result<()> {
    if status == acl_sys::HCCL_SUCCESS {
        return Ok(());
    }
    let mut message = recent_message(api);
    // SAFETY: the function takes any status.
    let meaning = api.HcclGetErrorString.map(|describe| unsafe { describe(status) }).filter(|text| !text.is_null());
    if let (true, Some(text)) = (message.is_empty(), meaning) {
        // SAFETY: HCCL returns a C string that it keeps.
        message = unsafe { CStr::from_ptr(text) }.to_string_lossy().into();
    }
    Err(Error::Runtime { function, status: status as i32, message })
}

/// Where the ranks of one [`Communicator`] meet. One rank makes it, and the caller carries its bytes to the others.
///
/// It serves one communicator, and whoever holds it can join: send it only to the job's ranks.
#[derive(Clone)]
pub struct RootInfo(Box<HcclRootInfo>);

impl RootInfo {
    /// Opens the meeting place in this process. All ranks must join within `HCCL_CONNECT_TIMEOUT`.
    ///
    /// # Errors
    /// If the installation has no HCCL, or HCCL cannot listen.
    pub fn new(device: &Device) -> Result<Self> {
        device.require_hccl()?;
        let api = device.bind()?;
        let mut info = Box::new(HcclRootInfo { internal: [0; _] });
        // SAFETY: the pointer is to a live struct.
        unsafe { call_hccl!(api, HcclGetRootInfo(&mut *info)) }?;
        Ok(Self(info))
    }

    /// What [`from_bytes`](Self::from_bytes) takes.
    pub fn as_bytes(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0.internal)
    }

    /// Another rank's root info. Only the length is checked here; HCCL trusts the rest, so take it only from a peer
    /// that you trust.
    ///
    /// # Errors
    /// If the length is wrong.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let (expected, given) = (size_of::<HcclRootInfo>(), bytes.len());
        require!(given == expected, "a root info has {expected} bytes, not {given}");
        Ok(Self(Box::new(HcclRootInfo { internal: std::array::from_fn(|index| bytes[index] as c_char) })))
    }
}

impl fmt::Debug for RootInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("RootInfo(..)")
    }
}

/// One rank's membership of a group of devices. Clones share it.
///
/// All ranks must call the same collectives in the same order, on the same shapes and dtypes. Each call returns once it
/// is queued. A card does not notice that another rank has died, so a wait for its stream would last for
/// `HCCL_EXEC_TIMEOUT`: give the stream an [`AbortSignal`](super::AbortSignal).
///
/// In a [capture](super::Graph::capture) a collective sets up links, and so blocks until every rank has captured it.
///
/// Dropping it never waits. Queued work and graphs keep it alive for as long as they need it.
///
/// ```
/// # use ascend_llm::acl::*;
/// let devices = Device::open_group(&[DeviceSpec::Cpu], 2, Some(1))?;
/// let root = RootInfo::new(&devices[0])?;
/// let sum = |rank: usize| {
///     let communicator = Communicator::new(&devices[rank], &root, rank, 2)?;
///     let part = Tensor::from_slice(&Stream::new(&devices[rank])?, &[1.0 + rank as f32], &[1])?;
///     communicator.all_reduce_sum(&part)?;
///     part.to_f32()
/// };
/// let (first, second) = std::thread::scope(|scope| {
///     let other = scope.spawn(|| sum(1));
///     (sum(0), other.join().unwrap())
/// });
/// assert_eq!([first?, second?], [[3.0], [3.0]]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct Communicator(Arc<Inner>);

struct Inner {
    /// HCCL takes one call at a time.
    raw: Mutex<Handle>,
    rank: usize,
    ranks: usize,
    device: Device,
    /// Given up only once the communicator is destroyed.
    aiv: Option<AivClaim>,
}

impl Communicator {
    /// Joins as `rank` of `ranks`, each on a device of its own. It blocks until all have joined, so each rank needs its
    /// own thread or process. Before CANN 9.0, threads do not work with `HCCL_OP_EXPANSION_MODE=AIV`.
    ///
    /// # Errors
    /// If there is no such rank or no HCCL, the ranks disagree, or one does not join in time.
    pub fn new(device: &Device, root_info: &RootInfo, rank: usize, ranks: usize) -> Result<Self> {
        Self::join(device, root_info, rank, ranks, None)
    }

    /// As [`new`](Self::new), and with a claim in AIV mode. Either all ranks have one or none has.
    pub(crate) fn join(
        device: &Device,
        root_info: &RootInfo,
        rank: usize,
        ranks: usize,
        aiv: Option<AivClaim>,
    ) -> Result<Self> {
        require!(rank < ranks && u32::try_from(ranks).is_ok(), "there is no rank {rank} among {ranks} ranks");
        device.require_hccl()?;
        let (api, mut raw) = (device.bind()?, Handle::NULL);
        let (count, root, own) = (ranks as u32, &*root_info.0, rank as u32);
        // SAFETY: the pointers are to live structs and to a local.
        unsafe {
            match aiv.as_ref().map(AivClaim::config) {
                Some(config) => call_hccl!(api, HcclCommInitRootInfoConfig(count, root, own, &config, &mut raw.0)),
                None => call_hccl!(api, HcclCommInitRootInfo(count, root, own, &mut raw.0)),
            }
        }?;
        Ok(Self(Arc::new(Inner { raw: Mutex::new(raw), rank, ranks, device: device.clone(), aiv })))
    }

    /// Whether we asked for its collectives to run on the vector cores.
    pub(crate) fn is_aiv(&self) -> bool {
        self.0.aiv.is_some()
    }

    /// This rank, from 0.
    pub fn rank(&self) -> usize {
        self.0.rank
    }

    /// How many ranks there are.
    pub fn ranks(&self) -> usize {
        self.0.ranks
    }

    /// Replaces a contiguous tensor with the sum of every rank's.
    ///
    /// # Errors
    /// If the tensor is not contiguous, is on another device, or is of u8, bool or i4.
    pub fn all_reduce_sum(&self, tensor: &Tensor) -> Result<()> {
        require!(tensor.is_contiguous(), "{tensor} must be contiguous to be summed over ranks");
        require!(!matches!(tensor.dtype(), DType::U8 | DType::Bool | DType::I4), "HCCL cannot sum {tensor}");
        let (buffer, count, dtype) = describe(tensor);
        self.queue(tensor, tensor, |api, raw, stream| {
            // SAFETY: the buffer holds `count` elements, and `queue` keeps all else alive. torch_npu reduces in place.
            unsafe {
                call_hccl!(api, HcclAllReduce(buffer, buffer, count, dtype, acl_sys::HCCL_REDUCE_SUM, raw, stream))
            }
        })
    }

    /// Every rank's tensor, stacked in rank order as `[ranks, ..]`.
    ///
    /// # Errors
    /// If the tensor is on another device, or memory runs out.
    pub fn all_gather(&self, tensor: &Tensor) -> Result<Tensor> {
        let part = ops::contiguous(tensor)?;
        let all = part.output(&[&[self.ranks()], part.shape()].concat(), part.dtype())?;
        let ((send, count, dtype), (receive, ..)) = (describe(&part), describe(&all));
        self.queue(&part, &all, |api, raw, stream| {
            // SAFETY: the buffers hold `count` elements and `ranks` times that, and `queue` keeps all else alive.
            unsafe { call_hccl!(api, HcclAllGather(send, receive, count, dtype, raw, stream)) }
        })?;
        Ok(all)
    }

    fn queue(
        &self,
        input: &Tensor,
        output: &Tensor,
        collective: impl FnOnce(&Api, acl_sys::HcclComm, acl_sys::aclrtStream) -> Result<()>,
    ) -> Result<()> {
        let stream = input.stream();
        require!(stream.device().is(&self.0.device), "{input} is on another device than the communicator");
        if input.is_empty() || stream.plans_only() {
            return Ok(());
        }
        let mut queue = stream.queue();
        stream.make_room(&mut queue)?;
        queue.queued += 1;
        stream.count_collective(&mut queue, [input, output], self.ranks());
        let in_use = match &mut queue.recording {
            Some(recording) => {
                require!(recording.ranks_are_ready.as_ref().is_none_or(|ask| ask()), "another rank cannot capture");
                recording.retain(input);
                recording.retain(output);
                &mut recording.communicators
            }
            None => &mut queue.communicators,
        };
        if !in_use.iter().any(|other| Arc::ptr_eq(&other.0, &self.0)) {
            in_use.push(self.clone());
        }
        let raw = self.0.raw.lock().unwrap_or_else(PoisonError::into_inner);
        collective(stream.device().bind()?, raw.0, stream.raw())
    }
}

/// The first element's address, the count and the type of a contiguous tensor.
fn describe(tensor: &Tensor) -> (*mut c_void, u64, HcclDataType) {
    let dtype = match tensor.dtype() {
        DType::F32 => acl_sys::HCCL_DATA_TYPE_FP32,
        DType::F16 => acl_sys::HCCL_DATA_TYPE_FP16,
        DType::Bf16 => acl_sys::HCCL_DATA_TYPE_BFP16,
        DType::I8 => acl_sys::HCCL_DATA_TYPE_INT8,
        DType::U8 | DType::Bool | DType::I4 => acl_sys::HCCL_DATA_TYPE_UINT8,
        DType::I32 => acl_sys::HCCL_DATA_TYPE_INT32,
        DType::I64 => acl_sys::HCCL_DATA_TYPE_INT64,
    };
    // Int4 travels as bytes.
    let count = tensor.span().len() / tensor.dtype().size();
    (tensor.base().0.wrapping_byte_add(tensor.span().start), count as u64, dtype)
}

impl Drop for Inner {
    fn drop(&mut self) {
        let raw = self.raw.get_mut().unwrap_or_else(PoisonError::into_inner).0;
        // SAFETY: every stream and graph that may still use the communicator holds a clone, so none is left.
        log_failure(self.device.bind_for_cleanup().and_then(|api| unsafe { call_hccl!(api, HcclCommDestroy(raw)) }));
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Communicator(rank {} of {} on {})", self.rank(), self.ranks(), self.0.device)
    }
}

impl Device {
    /// Asks for kernels and reductions that give the same bits on every run, which can be slower. Call it on every
    /// device before the process's first operator and [`Communicator`]: CANN reads the setting then, and keeps it.
    ///
    /// # Errors
    /// If CANN or HCCL refuses the setting.
    pub fn set_deterministic(&self) -> Result<()> {
        self.use_deterministic_kernels()?;
        if self.require_hccl().is_err() {
            return Ok(());
        }
        let api = self.bind()?;
        // SAFETY: the arguments are plain values.
        unsafe { call_hccl!(api, HcclSetConfig(acl_sys::HCCL_DETERMINISTIC, acl_sys::HcclConfigValue { value: 1 })) }
    }
}
