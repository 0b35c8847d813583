//! Device tensors and their views.

use std::ffi::c_void;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::device::Handle;
use super::dtype::DType;
use super::error::{Error, Result, require};
use super::pool::{Block, Lifetime};
use super::stream::Stream;

/// CANN's operators take no more axes.
pub(super) const MAX_RANK: usize = 8;
/// Far above any device's memory, and low enough that no size computed from a valid tensor overflows.
const MAX_ELEMENTS: usize = 1 << 48;

pub(super) type Dims = SmallVec<[usize; 4]>;

/// What keeps a buffer's memory.
enum Claim {
    Own(Block),
    /// The memory of the stream's graphs, which stays as it would for one more graph.
    Graphs,
    /// Something else does.
    None,
}

struct Buffer {
    claim: Claim,
    address: Handle,
    bytes: usize,
    stream: Stream,
}

impl Drop for Buffer {
    fn drop(&mut self) {
        match std::mem::replace(&mut self.claim, Claim::None) {
            Claim::Own(block) => self.stream.give_back(block),
            Claim::Graphs => self.stream.pool().graph_destroyed(),
            Claim::None => {}
        }
    }
}

/// A strided view of device memory. Clones and views share the memory, so an in-place operator shows through all.
///
/// ```
/// # use ascend_llm::acl::*;
/// # let device = Device::open(DeviceSpec::Cpu)?;
/// # let stream = Stream::new(&device)?;
/// let matrix = Tensor::from_slice(&stream, &[1, 2, 3, 4, 5, 6], &[2, 3])?;
/// let last_column = matrix.narrow(1, 2, 1)?;
/// ops::add_scalar_in_place(&last_column, 10.0)?;
/// assert_eq!(matrix.to_vec::<i32>()?, [1, 2, 13, 4, 5, 16]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct Tensor {
    buffer: Arc<Buffer>,
    dtype: DType,
    shape: Dims,
    strides: Dims,
    offset: usize,
    /// Whether the memory is in FRACTAL_NZ. Only weights are, and those never leave the crate.
    pub(super) is_nz: bool,
}

/// The number of elements, if the shape is one that a tensor may have.
fn checked_len(shape: &[usize]) -> Result<usize> {
    let extent = shape.iter().try_fold(1usize, |product, &dim| product.checked_mul(dim.max(1)));
    require!(shape.len() <= MAX_RANK, "the shape {shape:?} has more than {MAX_RANK} axes");
    require!(extent.is_some_and(|extent| extent <= MAX_ELEMENTS), "the shape {shape:?} is too large");
    Ok(shape.iter().product())
}

fn checked_bytes(shape: &[usize], dtype: DType) -> Result<usize> {
    let bytes = dtype.bytes_for(checked_len(shape)?);
    let is_even = shape.last().is_some_and(|len| len % 2 == 0);
    require!(dtype != DType::I4 || is_even, "the last axis of an i4 tensor must be even, but the shape is {shape:?}");
    Ok(bytes)
}

fn row_major(shape: &[usize]) -> Dims {
    let mut strides = Dims::from_elem(1, shape.len());
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis] * shape[axis].max(1);
    }
    strides
}

impl Tensor {
    /// A tensor whose contents are unspecified, from the stream's pool.
    ///
    /// # Errors
    /// If the device is out of memory, the shape has more than 8 axes or 2^48 elements, or the last axis of an i4
    /// tensor is odd.
    pub fn empty(stream: &Stream, shape: &[usize], dtype: DType) -> Result<Self> {
        Self::allocate(stream, shape, dtype, Lifetime::Brief)
    }

    /// Like [`empty`](Self::empty), for weights and caches: allocated at its exact size, and freed rather than pooled.
    ///
    /// # Errors
    /// As [`empty`](Self::empty).
    pub fn resident(stream: &Stream, shape: &[usize], dtype: DType) -> Result<Self> {
        Self::allocate(stream, shape, dtype, Lifetime::Resident)
    }

    fn allocate(stream: &Stream, shape: &[usize], dtype: DType, lifetime: Lifetime) -> Result<Self> {
        let bytes = checked_bytes(shape, dtype)?;
        let block = stream.allocate(bytes, lifetime)?;
        Ok(Self::over(
            Buffer { address: block.address, claim: Claim::Own(block), bytes, stream: stream.clone() },
            shape,
            dtype,
        ))
    }

    /// A contiguous tensor over device memory that the caller owns, such as another framework's. Nothing is copied, and
    /// dropping the tensor frees nothing.
    ///
    /// # Safety
    /// `address` must be memory of `stream`'s device, large enough for the tensor. It must stay allocated until the
    /// tensor, its views and every [`Graph`](super::Graph) that uses them are dropped, and `stream` has been
    /// synchronised since. Work of other streams on it must be ordered against `stream`'s, by events or by waiting.
    ///
    /// # Errors
    /// If `address` is null or not aligned to 32 bytes, or the shape is one that [`empty`](Self::empty) refuses.
    pub unsafe fn from_device_ptr(
        stream: &Stream,
        address: *mut c_void,
        shape: &[usize],
        dtype: DType,
    ) -> Result<Self> {
        require!(
            !address.is_null() && address.addr().is_multiple_of(32),
            "the device address {address:?} is null or not aligned to 32 bytes; give the start of the allocation, and \
             take a view with as_strided"
        );
        let bytes = checked_bytes(shape, dtype)?;
        Ok(Self::over(
            Buffer { address: Handle(address), claim: Claim::None, bytes, stream: stream.clone() },
            shape,
            dtype,
        ))
    }

    fn over(buffer: Buffer, shape: &[usize], dtype: DType) -> Self {
        let (shape, strides) = (Dims::from_slice(shape), row_major(shape));
        Self { buffer: Arc::new(buffer), dtype, shape, strides, offset: 0, is_nz: false }
    }

    /// The device address of the first element, from which the [`strides`](Self::strides) count. The host cannot read it.
    ///
    /// It is valid while this tensor or a view of it lives. Work queued on the tensor's own stream may outlast that,
    /// since the stream reuses memory in order. For work on another stream, or in a graph, keep the tensor until the
    /// work has run.
    pub fn device_ptr(&self) -> *mut c_void {
        self.base().0.wrapping_byte_add(self.span().start)
    }

    /// A new tensor on the same stream, to take an operator's result.
    pub(super) fn output(&self, shape: &[usize], dtype: DType) -> Result<Self> {
        Self::empty(self.stream(), shape, dtype)
    }

    pub(super) fn output_like(&self) -> Result<Self> {
        self.output(&self.shape, self.dtype)
    }

    /// The stream that orders all work on it.
    pub fn stream(&self) -> &Stream {
        &self.buffer.stream
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The shape, as an array of `N` lengths.
    ///
    /// # Errors
    /// If it has another number of axes.
    pub fn dims<const N: usize>(&self) -> Result<[usize; N]> {
        self.shape().try_into().map_err(|_| Error::Invalid(format!("expected a tensor with {N} axes, but got {self}")))
    }

    /// The step along each axis, in elements.
    pub fn strides(&self) -> &[usize] {
        &self.strides
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// Whether the strides are row-major, axes of length 1 aside. A card copies most other inputs before using them.
    pub fn is_contiguous(&self) -> bool {
        let mut expected = 1;
        let mut axes = self.shape.iter().zip(&self.strides).rev();
        self.is_empty() || axes.all(|(&dim, &stride)| (dim == 1 || stride == expected, expected *= dim).0)
    }

    /// A view of `len` entries from `start` along `axis`.
    ///
    /// # Errors
    /// If the range is not within the axis, or would split a byte of i4.
    pub fn narrow(&self, axis: usize, start: usize, len: usize) -> Result<Self> {
        let fits = !self.is_nz && self.shape.get(axis).is_some_and(|&dim| start <= dim && len <= dim - start);
        require!(fits, "cannot take {len} entries from {start} along axis {axis} of {self}");
        let mut view = self.clone();
        view.shape[axis] = len;
        if !view.is_empty() {
            view.offset += start * self.strides[axis];
        }
        view.in_whole_bytes()
    }

    /// A view with two axes swapped.
    ///
    /// # Errors
    /// If it lacks either axis.
    pub fn transpose(&self, first: usize, second: usize) -> Result<Self> {
        require!(first.max(second) < self.shape.len(), "cannot swap axes {first} and {second} of {self}");
        let mut view = self.clone();
        view.shape.swap(first, second);
        view.strides.swap(first, second);
        Ok(view)
    }

    /// A view of a contiguous tensor in another shape. It never copies; see [`ops::contiguous`](super::ops::contiguous).
    ///
    /// # Errors
    /// If it is not contiguous, the sizes differ, or the view would split a byte of i4.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        require!(checked_len(shape)? == self.len(), "cannot view {self} as {shape:?}: the sizes differ");
        require!(self.is_contiguous(), "cannot view {self} as {shape:?}: make it contiguous first");
        self.view(Dims::from_slice(shape), row_major(shape), self.offset)
    }

    /// Any view of the memory that this tensor shares. `strides` and `offset` count elements, the latter from the start
    /// of that memory.
    ///
    /// # Errors
    /// If the view reaches outside that memory or would split a byte of i4. One whose elements coincide can be made and
    /// read, but no operator writes to it.
    pub fn as_strided(&self, shape: &[usize], strides: &[usize], offset: usize) -> Result<Self> {
        let last = shape.iter().zip(strides).try_fold(offset, |last, (&dim, &stride)| {
            last.checked_add(dim.saturating_sub(1).checked_mul(stride)?).filter(|_| stride <= MAX_ELEMENTS)
        });
        let end = last.map(|last| last.saturating_add(checked_len(shape).map_or(usize::MAX, |len| len.min(1))));
        require!(
            shape.len() == strides.len() && end.is_some_and(|end| end <= self.storage_len()),
            "the view {shape:?} with strides {strides:?} at offset {offset} does not fit in {} elements",
            self.storage_len()
        );
        self.view(Dims::from_slice(shape), Dims::from_slice(strides), offset)
    }

    /// Of the memory as it lies, tiled or not.
    fn view(&self, shape: Dims, strides: Dims, offset: usize) -> Result<Self> {
        Self { buffer: self.buffer.clone(), dtype: self.dtype, shape, strides, offset, is_nz: false }.in_whole_bytes()
    }

    /// Refuses a view of int4 unless it is made of even runs of neighbours that start on a byte.
    fn in_whole_bytes(self) -> Result<Self> {
        if self.dtype == DType::I4 && !self.is_empty() {
            let axes = self.shape.iter().zip(&self.strides);
            let mut odd = axes.filter(|&(&dim, stride)| dim > 1 && stride % 2 == 1);
            let has_runs = matches!((odd.next(), odd.next()), (Some((dim, 1)), None) if dim % 2 == 0);
            require!(
                has_runs && self.offset.is_multiple_of(2),
                "the view {self} at offset {} would split a byte; cut the packed axis at even places",
                self.offset
            );
        }
        Ok(self)
    }

    /// The same bytes read as another type of the same size.
    ///
    /// # Errors
    /// If the sizes differ.
    pub fn view_as(&self, dtype: DType) -> Result<Self> {
        require!(
            dtype.bytes_for(2) == self.dtype.bytes_for(2),
            "cannot view {self} as {dtype}, which has another size"
        );
        Ok(Self { dtype, ..self.clone() })
    }

    pub(super) fn was_made_in_capture(&self, id: u64) -> bool {
        matches!(&self.buffer.claim, Claim::Own(block) if block.capture == Some(id))
    }

    /// The same view without a claim on the memory, for a graph, whose memory outlives its tasks anyway.
    pub(super) fn unowned(&self) -> Self {
        self.with_claim(Claim::None)
    }

    /// A graph's result, whose memory later captures may use too. Like any, it must be read before the next replay.
    pub(crate) fn shared_with_graphs(self) -> Self {
        if !matches!(&self.buffer.claim, Claim::Own(block) if block.capture.is_some()) {
            return self;
        }
        self.stream().pool().graph_added();
        self.with_claim(Claim::Graphs)
    }

    fn with_claim(&self, claim: Claim) -> Self {
        let Buffer { address, bytes, ref stream, .. } = *self.buffer;
        Self { buffer: Arc::new(Buffer { claim, address, bytes, stream: stream.clone() }), ..self.clone() }
    }

    pub(super) fn offset(&self) -> usize {
        self.offset
    }

    /// The start of the shared memory. CANN wants this and an offset: a moved pointer would lose its alignment.
    pub(super) fn base(&self) -> Handle {
        self.buffer.address
    }

    pub(super) fn storage_len(&self) -> usize {
        2 * self.buffer.bytes / self.dtype.bytes_for(2)
    }

    /// The bytes of the shared memory from the first element to the last.
    pub(super) fn span(&self) -> Range<usize> {
        let reach: usize =
            self.shape.iter().zip(&self.strides).map(|(dim, stride)| dim.saturating_sub(1) * stride).sum();
        let len = if self.is_empty() { 0 } else { reach + 1 };
        self.dtype.bytes_for(self.offset)..self.dtype.bytes_for(self.offset + len)
    }

    /// Whether two positions may be one element. Axes that interleave without colliding count too.
    pub(super) fn repeats_elements(&self) -> bool {
        if self.is_contiguous() {
            return false;
        }
        let mut axes: SmallVec<[_; 4]> = self.strides.iter().zip(&self.shape).filter(|(_, dim)| **dim > 1).collect();
        axes.sort_unstable();
        let mut reach = 0;
        axes.into_iter().any(|(&stride, dim)| (stride <= reach, reach += (dim - 1) * stride).0)
    }

    /// By address, since tensors over a caller's memory share it without sharing a buffer.
    pub(super) fn overlaps(&self, other: &Self) -> bool {
        let [ours, theirs] = [self, other].map(|tensor| {
            let (base, span) = (tensor.base().0.addr(), tensor.span());
            base + span.start..base + span.end
        });
        ours.start < theirs.end && theirs.start < ours.end
    }
}

impl fmt::Display for Tensor {
    /// As `bf16[4, 128]`, with the strides if they are not row-major.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape())?;
        if self.is_nz {
            return f.write_str(" in NZ");
        }
        if self.is_contiguous() { Ok(()) } else { write!(f, " strides {:?}", self.strides()) }
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({self})")
    }
}
