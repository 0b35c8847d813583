//! Copies between host and device. All go through pinned memory in stream order: `aclrtMemcpy` waits for no stream.

use std::ffi::c_void;

use acl_sys::Operator;

use super::dtype::{DType, Element};
use super::error::{Error, Result, require};
use super::launch::{Arg, launch};
use super::nz::Tiler;
use super::ops;
use super::staging::{CHUNK_BYTES, Pinned, Ticket};
use super::stream::Stream;
use super::tensor::Tensor;

const LARGEST_MEMSET: usize = 1 << 20;

impl Tensor {
    /// Queues an upload of `values`, row-major, into a new tensor.
    ///
    /// # Errors
    /// As [`empty`](Self::empty) and [`write`](Self::write).
    pub fn from_slice<T: Element>(stream: &Stream, values: &[T], shape: &[usize]) -> Result<Self> {
        Self::from_bytes(stream, bytemuck::cast_slice(values), shape, T::DTYPE)
    }

    /// Like [`from_slice`](Self::from_slice), converting to `dtype` on the host.
    ///
    /// # Errors
    /// As [`from_slice`](Self::from_slice).
    pub fn from_f32(stream: &Stream, values: &[f32], shape: &[usize], dtype: DType) -> Result<Self> {
        Self::from_bytes(stream, &dtype.encode(values), shape, dtype)
    }

    /// Like [`from_slice`](Self::from_slice), from little-endian bytes that need not be aligned.
    ///
    /// # Errors
    /// As [`from_slice`](Self::from_slice).
    pub fn from_bytes(stream: &Stream, bytes: &[u8], shape: &[usize], dtype: DType) -> Result<Self> {
        let tensor = Self::empty(stream, shape, dtype)?;
        tensor.write_bytes(bytes)?;
        Ok(tensor)
    }

    /// Queues an upload of `values` over this contiguous tensor.
    ///
    /// # Errors
    /// If the tensor is not contiguous, `values` is of another type or number, or the stream is being captured. It may
    /// wait for earlier uploads, and so report a fault. After an error the tensor may be partly written.
    pub fn write<T: Element>(&self, values: &[T]) -> Result<()> {
        require!(T::DTYPE == self.dtype(), "cannot write {} values to {self}", T::DTYPE);
        self.write_bytes(bytemuck::cast_slice(values))
    }

    pub(crate) fn write_bytes(&self, bytes: &[u8]) -> Result<()> {
        let mut writer = Writer::new(self)?;
        writer.put(bytes)?;
        writer.finish()
    }

    /// Queues setting every byte of this contiguous tensor to zero.
    ///
    /// # Errors
    /// If it is not contiguous.
    pub fn zero(&self) -> Result<()> {
        let (address, len) = self.contiguous_bytes()?;
        if len == 0 {
            return Ok(());
        }
        // `aclrtMemsetAsync` fills up to 64 MiB of host memory and uploads that. An operator is what torch uses.
        if len > LARGEST_MEMSET && self.dtype() != DType::I4 {
            return launch(Operator::InplaceZero, &[("selfRef", Arg::in_place(&self.reshape(&[self.len()])?))]);
        }
        let stream = self.stream();
        let mut queue = stream.queue();
        let api = stream.device().bind()?;
        queue.recording.iter_mut().for_each(|recording| recording.retain(self));
        queue.queued += 1;
        // SAFETY: the range is this tensor's, whose memory outlives the task.
        unsafe { call!(api, aclrtMemsetAsync(address, len, 0, len, stream.raw())) }
    }

    /// Queues a copy to the host of what this tensor holds once the work queued so far has run.
    ///
    /// # Errors
    /// If the stream is being captured, or memory runs out.
    pub fn download(&self) -> Result<Download> {
        let packed = ops::contiguous(self)?;
        let (address, len) = packed.contiguous_bytes()?;
        let stream = self.stream();
        let mut queue = stream.idle_queue("copy to the host")?;
        let buffer = queue.staging.take(stream.device(), len)?;
        let (api, kind) = (stream.device().bind()?, acl_sys::ACL_MEMCPY_DEVICE_TO_HOST);
        if len > 0 {
            // SAFETY: the source is a live tensor's, and `Download` keeps the buffer until the copy has run.
            unsafe {
                call!(api, aclrtMemcpyAsync(buffer.address.0, buffer.capacity, address, len, kind, stream.raw()))
            }?;
        }
        stream.device().tally().download_bytes.add(len as u64);
        queue.queued += 1;
        let ticket = queue.queued;
        Ok(Download { buffer: Some(buffer), ticket, len, dtype: self.dtype(), stream: stream.clone() })
    }

    /// Waits for the stream and returns the elements, row-major. `T` must match the dtype.
    ///
    /// # Errors
    /// As [`download`](Self::download) and [`Download::wait`].
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.download()?.wait()
    }

    /// Like [`to_vec`](Self::to_vec) for any dtype, converted on the host.
    ///
    /// # Errors
    /// As [`download`](Self::download) and [`Stream::synchronize`].
    pub fn to_f32(&self) -> Result<Vec<f32>> {
        self.download()?.wait_f32()
    }

    pub(crate) fn to_bytes(&self) -> Result<Vec<u8>> {
        self.download()?.read(<[u8]>::to_vec)
    }

    fn contiguous_bytes(&self) -> Result<(*mut c_void, usize)> {
        require!(self.is_contiguous(), "{self} must be contiguous to be written from the host");
        Ok((self.device_ptr(), self.span().len()))
    }
}

/// A copy to the host that may not have run yet. Dropping it discards the data.
///
/// ```
/// # use ascend_llm::acl::*;
/// # let device = Device::open(DeviceSpec::Cpu)?;
/// # let stream = Stream::new(&device)?;
/// let x = Tensor::from_slice(&stream, &[1, 2], &[2])?;
/// let before = x.download()?;
/// x.write(&[3, 4])?;
/// assert_eq!(before.wait::<i32>()?, [1, 2]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
pub struct Download {
    /// `None` once read.
    buffer: Option<Pinned>,
    ticket: Ticket,
    len: usize,
    dtype: DType,
    stream: Stream,
}

impl Download {
    /// Synchronises the stream, unless that has been done since the copy was queued. `T` must match the tensor's dtype.
    ///
    /// # Errors
    /// If `T` does not match, or as [`Stream::synchronize`].
    pub fn wait<T: Element>(self) -> Result<Vec<T>> {
        require!(T::DTYPE == self.dtype, "cannot read a {} tensor as {}", self.dtype, T::DTYPE);
        self.read(|bytes| {
            let mut values = vec![<T as bytemuck::Zeroable>::zeroed(); bytes.len() / size_of::<T>()];
            bytemuck::cast_slice_mut(&mut values).copy_from_slice(bytes);
            values
        })
    }

    /// Like [`wait`](Self::wait) for any dtype, converted on the host.
    ///
    /// # Errors
    /// As [`Stream::synchronize`].
    pub fn wait_f32(self) -> Result<Vec<f32>> {
        let dtype = self.dtype;
        self.read(|bytes| dtype.decode(bytes))
    }

    fn read<R>(mut self, convert: impl FnOnce(&[u8]) -> R) -> Result<R> {
        let mut queue = self.stream.queue();
        // Not an event: on a card, waiting for one can succeed although a kernel before it has faulted.
        if queue.synchronized < self.ticket {
            self.stream.drain(&mut queue)?;
        }
        let mut buffer = self.buffer.take().ok_or_else(|| Error::Invalid("the download was already read".into()))?;
        // SAFETY: the stream has passed the copy.
        let result = convert(&unsafe { buffer.bytes() }[..self.len]);
        queue.staging.give_back(buffer);
        Ok(result)
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        if let Some(buffer) = self.buffer.take() {
            self.stream.queue().staging.lend(buffer, self.ticket, false);
        }
    }
}

/// Fills a contiguous tensor or a tiled weight from its first row to its last, piece by piece, so that the host never
/// holds a whole copy of it.
pub(crate) struct Writer<'a> {
    tensor: &'a Tensor,
    address: *mut c_void,
    len: usize,
    sent: usize,
    /// The buffer being filled, and how many bytes it holds.
    chunk: Option<(Pinned, usize)>,
    tiler: Option<Tiler>,
}

impl<'a> Writer<'a> {
    pub(crate) fn new(tensor: &'a Tensor) -> Result<Self> {
        let (tiler, stored) = tensor.is_nz.then(|| Tiler::of(tensor)).transpose()?.unzip();
        let (address, len) = stored.as_ref().unwrap_or(tensor).contiguous_bytes()?;
        Ok(Self { tensor, address, len, sent: 0, chunk: None, tiler })
    }

    pub(crate) fn put(&mut self, bytes: &[u8]) -> Result<()> {
        let Some(mut tiler) = self.tiler.take() else { return self.put_as_stored(bytes) };
        let outcome = tiler.put(bytes, |strip| self.put_as_stored(strip));
        self.tiler = Some(tiler);
        outcome
    }

    fn put_as_stored(&mut self, mut bytes: &[u8]) -> Result<()> {
        let taken = self.sent + self.chunk.as_ref().map_or(0, |(_, filled)| *filled);
        require!(bytes.len() <= self.len - taken, "{} has {} bytes, but more were given", self.tensor, self.len);
        while !bytes.is_empty() {
            let chunk_len = CHUNK_BYTES.min(self.len - self.sent);
            let (mut buffer, filled) = match self.chunk.take() {
                Some(chunk) => chunk,
                None => (self.idle_buffer(chunk_len)?, 0),
            };
            let (piece, rest) = bytes.split_at(bytes.len().min(chunk_len - filled));
            // SAFETY: the buffer was idle, and no copy has been queued from it since.
            (unsafe { buffer.bytes() })[filled..][..piece.len()].copy_from_slice(piece);
            bytes = rest;
            if filled + piece.len() == chunk_len {
                self.send(buffer, chunk_len)?;
            } else {
                self.chunk = Some((buffer, filled + piece.len()));
            }
        }
        Ok(())
    }

    pub(crate) fn finish(self) -> Result<()> {
        require!(self.sent == self.len, "{} has {} bytes, but fewer were given", self.tensor, self.len);
        require!(self.tiler.as_ref().is_none_or(Tiler::is_empty), "{} was given more than its rows", self.tensor);
        Ok(())
    }

    fn idle_buffer(&self, len: usize) -> Result<Pinned> {
        let stream = self.tensor.stream();
        let mut queue = stream.queue();
        if !queue.staging.make_room(stream)? {
            stream.drain(&mut queue)?;
        }
        queue.staging.take(stream.device(), len)
    }

    fn send(&mut self, buffer: Pinned, len: usize) -> Result<()> {
        let stream = self.tensor.stream();
        let mut queue = stream.idle_queue("copy from the host")?;
        let api = stream.device().bind()?;
        let (target, kind) = (self.address.wrapping_byte_add(self.sent), acl_sys::ACL_MEMCPY_HOST_TO_DEVICE);
        // SAFETY: `put` keeps the range inside the tensor, and the buffer is lent out until the copy has run.
        unsafe { call!(api, aclrtMemcpyAsync(target, len, buffer.address.0, len, kind, stream.raw())) }?;
        self.sent += len;
        queue.queued += 1;
        // A step's small inputs skip the event: the wait for its tokens frees their buffer.
        let event = buffer.copied.as_ref().filter(|_| len == CHUNK_BYTES);
        let recorded = event.map(|event| stream.record_locked(&mut queue, event));
        let ticket = queue.queued;
        queue.staging.lend(buffer, ticket, matches!(recorded, Some(Ok(()))));
        recorded.unwrap_or(Ok(()))
    }
}
