//! One stream's device memory, kept for reuse because `aclrtMalloc` is slow and `aclrtFree` does not wait.

use super::device::{Device, Handle};
use super::error::{Error, Result, log_failure};

const SMALLEST_BLOCK: usize = 512;
/// From this size on a request may take a larger free block, so that prefills of many lengths share one set of
/// buffers rather than each leaving its own behind.
const SHARED_FROM: usize = 1 << 20;
/// By how many doublings it may be larger. Otherwise a small tensor takes a workspace's block, and a second is needed.
const SHARED_CLASSES: usize = 3;

/// The device memory that an allocation takes. CANN pads it, and gives whole pages to one of over half a page.
pub(crate) fn allocated_bytes(bytes: usize) -> usize {
    const PAGE: usize = 2 << 20;
    let padded = bytes.min(isize::MAX as usize).next_multiple_of(32) + 32;
    if padded > PAGE / 2 { padded.next_multiple_of(PAGE) } else { padded }
}

/// The device memory that an activation or a workspace takes in a pool.
pub(crate) fn pooled_bytes(bytes: usize) -> usize {
    if bytes == 0 { 0 } else { allocated_bytes(1 << size_class(bytes.min(isize::MAX as usize))) }
}

/// One driver allocation. Dropping it frees at once, so it must be kept until the stream has passed it.
#[derive(Debug)]
pub(super) struct Block {
    pub(super) address: Handle,
    pub(super) capacity: usize,
    /// The capture during which it was last handed out.
    pub(super) capture: Option<u64>,
    reusable: bool,
    device: Device,
}

/// How long a tensor is expected to live.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Lifetime {
    /// An activation or workspace: rounded up, and reused when dropped.
    Brief,
    /// A weight or cache: sized exactly, and freed when dropped.
    Resident,
}

impl Block {
    pub(super) fn allocate(device: &Device, bytes: usize, lifetime: Lifetime) -> Result<Self> {
        let reusable = lifetime == Lifetime::Brief;
        let capacity = if reusable { 1 << size_class(bytes) } else { bytes.max(1) };
        let api = device.bind()?;
        device.tally().device_allocations.add_one();
        let mut address = Handle::NULL;
        // SAFETY: the pointer is to a local.
        match unsafe { call!(api, aclrtMalloc(&mut address.0, capacity, acl_sys::ACL_MEM_MALLOC_HUGE_FIRST)) } {
            Ok(()) => Ok(Self { address, capacity, capture: None, reusable, device: device.clone() }),
            Err(error) if error.status() == Some(acl_sys::ACL_ERROR_RT_MEMORY_ALLOCATION) => {
                let memory = device.memory()?;
                Err(Error::OutOfMemory { requested: capacity, free: memory.free, total: memory.total })
            }
            Err(error) => Err(error),
        }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: blocks are dropped only by their stream, after it has been synchronised.
        log_failure(self.device.bind_for_cleanup().and_then(|api| unsafe { call!(api, aclrtFree(self.address.0)) }));
    }
}

/// Sizes are at most `isize::MAX`, which tensors check.
fn size_class(bytes: usize) -> usize {
    bytes.max(SMALLEST_BLOCK).next_power_of_two().trailing_zeros() as usize
}

type SizeClasses = [Vec<Block>; usize::BITS as usize];

/// Blocks that no tensor owns. Queued work may still use them, which is safe for later work on the same stream.
#[derive(Debug)]
pub(super) struct Pool {
    free: SizeClasses,
    /// Blocks whose addresses are written into graphs. Only captures reuse them, and they stay while any graph does.
    in_graphs: SizeClasses,
    /// Resident blocks, waiting for the stream to pass them.
    retired: Vec<Block>,
    capture: Option<u64>,
    graphs: usize,
}

impl Pool {
    pub(super) fn new() -> Self {
        let classes = || std::array::from_fn(|_| Vec::new());
        Self { free: classes(), in_graphs: classes(), retired: Vec::new(), capture: None, graphs: 0 }
    }

    pub(super) fn take(&mut self, bytes: usize) -> Option<Block> {
        let classes = if self.capture.is_some() { &mut self.in_graphs } else { &mut self.free };
        let larger = if bytes < SHARED_FROM { 0 } else { SHARED_CLASSES };
        let block = classes[size_class(bytes)..].iter_mut().take(1 + larger).find_map(Vec::pop);
        block.map(|block| self.hand_out(block))
    }

    /// For a capture on a full device, which cannot wait for the stream and free what eager work has left behind.
    pub(super) fn take_from_eager(&mut self, bytes: usize) -> Option<Block> {
        self.free[size_class(bytes)..].iter_mut().find_map(Vec::pop)
    }

    /// Notes on a block that is about to be used whether a capture is under way.
    pub(super) fn hand_out(&self, mut block: Block) -> Block {
        block.capture = self.capture.filter(|_| block.reusable);
        block
    }

    pub(super) fn give_back(&mut self, block: Block) {
        match block.capture {
            Some(_) => self.in_graphs[size_class(block.capacity)].push(block),
            None if block.reusable => self.free[size_class(block.capacity)].push(block),
            None => self.retired.push(block),
        }
    }

    /// Marks every free block that no graph may use for release as well.
    pub(super) fn retire_all(&mut self) {
        let unused = self.in_graphs.iter_mut().filter(|_| self.graphs == 0);
        self.free.iter_mut().chain(unused).for_each(|class| self.retired.append(class));
    }

    /// The blocks to drop once the work queued so far has run.
    pub(super) fn take_retired(&mut self) -> Vec<Block> {
        std::mem::take(&mut self.retired)
    }

    /// Counts as a graph from here until [`graph_destroyed`](Self::graph_destroyed).
    pub(super) fn begin_capture(&mut self, id: u64) {
        self.capture = Some(id);
        self.graph_added();
    }

    pub(super) fn end_capture(&mut self) {
        self.capture = None;
    }

    pub(super) fn graph_added(&mut self) {
        self.graphs += 1;
    }

    pub(super) fn graph_destroyed(&mut self) {
        self.graphs -= 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_allocation_is_counted_as_the_device_counts_it() {
        let device = Device::on_cpu(&acl_cpu::Instance::new(acl_cpu::Options::default().memory(64 << 20))).unwrap();
        let free = device.memory().unwrap().free;
        for bytes in [1, 33, (1 << 20) - 32, 1 << 20, (2 << 20) - 32, 2 << 20] {
            let _block = Block::allocate(&device, bytes, Lifetime::Resident).unwrap();
            assert_eq!(free - device.memory().unwrap().free, allocated_bytes(bytes), "{bytes}");
        }
    }
}
