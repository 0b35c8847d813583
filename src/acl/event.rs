//! Events: points in a stream that the host or another stream can wait for.

use std::time::Duration;

use super::device::{Device, Handle};
use super::error::{Result, log_failure};

/// A point in a stream, set by [`Stream::record`](super::Stream::record). It can be recorded again, and counts as
/// passed until its first record.
///
/// ```
/// # use ascend_llm::acl::*;
/// # let device = Device::open(DeviceSpec::Cpu)?;
/// # let stream = Stream::new(&device)?;
/// let (start, end) = (Event::timed(&device)?, Event::timed(&device)?);
/// stream.record(&start)?;
/// Tensor::empty(&stream, &[1024], DType::F32)?.zero()?;
/// stream.record(&end)?;
/// end.synchronize()?;
/// println!("{:?}", end.since(&start)?);
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
pub struct Event {
    pub(super) raw: Handle,
    pub(super) device: Device,
}

impl Event {
    /// An event for waiting on.
    ///
    /// # Errors
    /// If the device has no event left.
    pub fn new(device: &Device) -> Result<Self> {
        Self::with_flags(device, acl_sys::ACL_EVENT_SYNC)
    }

    /// An event that also notes the time at which the stream passes it.
    ///
    /// # Errors
    /// As [`new`](Self::new).
    pub fn timed(device: &Device) -> Result<Self> {
        Self::with_flags(device, acl_sys::ACL_EVENT_SYNC | acl_sys::ACL_EVENT_TIME_LINE)
    }

    /// An event that a graph waits for and that something outside it records.
    pub(super) fn external(device: &Device) -> Result<Self> {
        let api = device.bind()?;
        let mut raw = Handle::NULL;
        // SAFETY: the pointer is to a local.
        unsafe { call!(api, aclrtCreateEventWithFlag(&mut raw.0, acl_sys::ACL_EVENT_EXTERNAL)) }?;
        Ok(Self { raw, device: device.clone() })
    }

    fn with_flags(device: &Device, flags: u32) -> Result<Self> {
        let api = device.bind()?;
        let mut raw = Handle::NULL;
        // SAFETY: the pointer is to a local.
        unsafe { call!(api, aclrtCreateEventExWithFlag(&mut raw.0, flags)) }?;
        Ok(Self { raw, device: device.clone() })
    }

    /// Blocks until the stream has passed the latest record.
    ///
    /// # Errors
    /// It may report the fault of a kernel before the record, which the stream then does not report again. Only
    /// [`Stream::synchronize`](super::Stream::synchronize) is sure to.
    pub fn synchronize(&self) -> Result<()> {
        let api = self.device.bind()?;
        // SAFETY: the event is live.
        self.device.tally().waiting(|| unsafe { call!(api, aclrtSynchronizeEvent(self.raw.0)) })
    }

    /// Whether the stream has passed the latest record.
    ///
    /// # Errors
    /// If a fault has stopped the device.
    pub fn is_complete(&self) -> Result<bool> {
        let api = self.device.bind()?;
        let mut status = acl_sys::ACL_EVENT_RECORDED_STATUS_NOT_READY;
        // SAFETY: the event is live and the pointer is to a local.
        unsafe { call!(api, aclrtQueryEventStatus(self.raw.0, &mut status)) }?;
        Ok(status == acl_sys::ACL_EVENT_RECORDED_STATUS_COMPLETE)
    }

    /// Device time from `start` to this event. Both must be [`timed`](Self::timed) and complete.
    ///
    /// # Errors
    /// If either is not, or they belong to different devices.
    pub fn since(&self, start: &Event) -> Result<Duration> {
        super::error::require!(self.device.is(&start.device), "the two events belong to different devices");
        let api = self.device.bind()?;
        let mut milliseconds = 0.0;
        // SAFETY: both events are live on this device and the pointer is to a local.
        unsafe { call!(api, aclrtEventElapsedTime(&mut milliseconds, start.raw.0, self.raw.0)) }?;
        Ok(Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is live, and CANN allows destroying one that is still pending.
        log_failure(
            self.device.bind_for_cleanup().and_then(|api| unsafe { call!(api, aclrtDestroyEvent(self.raw.0)) }),
        );
    }
}
