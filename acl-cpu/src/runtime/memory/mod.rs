//! Device and pinned allocations, and the bounds check that every access passes.

mod block;
mod host;
mod pages;
mod workspaces;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use acl_sys::ACL_ERROR_RT_MEMORY_ALLOCATION;

pub(super) use block::{Block, Place};
pub(super) use host::available_on_host;
pub(super) use workspaces::Workspaces;

use super::task::Use;
use super::thread::Caller;
use super::{Error, MemoryUse, Result};

/// How many freed blocks strict mode holds back, so that a dangling pointer does not land in a new allocation.
const QUARANTINED: usize = 256;

pub(super) struct Memory {
    /// Live blocks by their first address.
    blocks: BTreeMap<usize, Arc<Block>>,
    quarantine: VecDeque<Arc<Block>>,
    /// Of each device.
    capacity: usize,
    used: Vec<MemoryUse>,
    peak: usize,
    abandoned: Vec<String>,
}

/// An allocation of over half of this takes whole ones.
const PAGE: usize = 2 << 20;

/// What `aclrtMalloc` asks the driver for.
fn padded(len: usize) -> usize {
    len.checked_next_multiple_of(32).map_or(usize::MAX, |len| len.saturating_add(32))
}

/// What the driver sets aside for it. This is only counted: the host holds `len` bytes.
fn reserved(len: usize) -> usize {
    match padded(len) {
        small if small <= PAGE / 2 => small,
        large => large.checked_next_multiple_of(PAGE).unwrap_or(usize::MAX),
    }
}

fn describe(block: &Block) -> String {
    match block.place {
        Place::Device(device) => format!("an allocation of {} bytes on device {device}", block.len()),
        Place::Pinned => format!("a pinned allocation of {} bytes", block.len()),
    }
}

impl Memory {
    pub fn new(budget: usize, devices: usize) -> Self {
        Self {
            blocks: BTreeMap::new(),
            quarantine: VecDeque::new(),
            capacity: budget / devices.max(1),
            used: vec![MemoryUse::default(); devices],
            peak: 0,
            abandoned: Vec::new(),
        }
    }

    pub fn in_use(&self) -> usize {
        self.used.iter().map(|used| used.bytes_in_use).sum()
    }

    pub fn by_device(&self) -> &[MemoryUse] {
        &self.used
    }

    fn free(&self, device: usize) -> usize {
        self.capacity - self.used[device].bytes_in_use - self.used[device].communicator_bytes
    }

    pub fn peak(&self) -> usize {
        self.peak
    }

    pub fn leaks(&self) -> Vec<String> {
        self.abandoned.iter().cloned().chain(self.blocks.values().map(|block| describe(block))).collect()
    }

    fn block_at(&self, address: usize) -> Option<&Arc<Block>> {
        self.blocks.range(..=address).next_back().map(|(_, block)| block).filter(|block| address < block.bytes.end)
    }

    pub fn contains(&self, address: usize) -> bool {
        self.block_at(address).is_some()
    }

    pub fn was_freed(&self, address: usize) -> bool {
        self.quarantine.iter().any(|block| block.bytes.contains(&address))
    }

    /// Checks that `bytes` lie in the live allocation that `base` points into.
    pub fn claim(&self, base: usize, bytes: Range<usize>, writes: bool) -> Result<Use> {
        let block = self.block_at(base).ok_or_else(|| self.unknown(base))?;
        if bytes.start < block.bytes.start || bytes.end > block.bytes.end {
            let [start, end] = [bytes.start, bytes.end].map(|address| address as i128 - block.bytes.start as i128);
            return Err(Error::invalid(format!("bytes {start}..{end} are out of range for {}", describe(block))));
        }
        Ok(Use { block: block.clone(), bytes, writes })
    }

    #[cold]
    fn unknown(&self, address: usize) -> Error {
        Error::invalid(match address {
            0 => "the address is NULL".into(),
            _ if self.was_freed(address) => format!("{address:#x} is in memory that was already freed"),
            _ => format!("{address:#x} is in no live allocation: it was freed, or did not come from aclrtMalloc"),
        })
    }

    fn check_room(&self, device: usize, asked: usize, needed: usize) -> Result {
        let free = self.free(device);
        if needed > free {
            let message = format!(
                "out of memory: {asked} bytes were asked for, and CPU device {device} has {free} of {} free",
                self.capacity
            );
            return Err(Error::new(ACL_ERROR_RT_MEMORY_ALLOCATION, message));
        }
        Ok(())
    }

    /// Charges `device` for a communicator's buffers.
    pub fn set_aside(&mut self, device: usize, len: usize) -> Result {
        self.check_room(device, len, len)?;
        self.used[device].communicator_bytes += len;
        Ok(())
    }

    pub fn put_back(&mut self, device: usize, len: usize) {
        let bytes = &mut self.used[device].communicator_bytes;
        *bytes = bytes.saturating_sub(len);
    }

    fn reserve(&mut self, place: Place, len: usize) -> Result {
        let Place::Device(device) = place else { return Ok(()) };
        self.check_room(device, len, reserved(len))?;
        self.used[device].bytes_in_use += reserved(len);
        self.used[device].padding_bytes += reserved(len) - len;
        Ok(())
    }

    fn release(&mut self, place: Place, len: usize) {
        if let Place::Device(device) = place {
            self.used[device].bytes_in_use -= reserved(len);
            self.used[device].padding_bytes -= reserved(len) - len;
        }
    }

    fn remove(&mut self, start: usize) -> Result<Arc<Block>> {
        let block = self.blocks.remove(&start).ok_or_else(|| self.unknown(start))?;
        block.mark_freed();
        self.release(block.place, block.len());
        Ok(block)
    }

    /// Frees what a device still holds when it is reset, and lists it as leaked.
    pub fn abandon(&mut self, device: usize) {
        self.used[device].communicator_bytes = 0;
        let blocks = self.blocks.values().filter(|block| block.place == Place::Device(device));
        for (start, description) in blocks.map(|block| (block.bytes.start, describe(block))).collect::<Vec<_>>() {
            self.abandoned.push(description);
            let _ = self.remove(start);
        }
    }
}

/// Which pair of calls an allocation belongs to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Side {
    Device,
    Host,
}

/// `aclrtMalloc` and `aclrtMallocHost`
pub(crate) fn allocate(side: Side, len: usize) -> Result<usize> {
    let Caller { shared, device, .. } = Caller::get()?;
    if len == 0 {
        return Err(Error::invalid("the size is 0"));
    }
    let place = if side == Side::Device { Place::Device(device) } else { Place::Pinned };
    shared.memory().reserve(place, len)?;
    let hollow = shared.options.dry_run && side == Side::Device;
    let block = if hollow { Block::hollow(place, len) } else { Block::new(place, len, shared.is_strict()) };
    let mut memory = shared.memory();
    let Some(block) = block else {
        memory.release(place, len);
        return Err(Error::new(ACL_ERROR_RT_MEMORY_ALLOCATION, format!("out of memory: the host refused {len} bytes")));
    };
    let start = block.bytes.start;
    memory.blocks.insert(start, Arc::new(block));
    memory.peak = memory.peak.max(memory.in_use());
    let used = &mut memory.used[device];
    used.peak_bytes = used.peak_bytes.max(used.bytes_in_use);
    shared.tally.device_allocations.add(usize::from(side == Side::Device));
    Ok(start)
}

/// `aclrtFree` and `aclrtFreeHost`, which wait for no stream.
pub(crate) fn free(side: Side, start: usize) -> Result {
    let shared = Caller::touching(&[start])?.shared;
    let block = shared.memory().claim(start, start..start, true)?.block;
    if block.bytes.start != start {
        return Err(Error::invalid(format!("{start:#x} is inside {}, not at its start", describe(&block))));
    }
    if (block.place == Place::Pinned) != (side == Side::Host) {
        let right_call = if side == Side::Host { "aclrtFree" } else { "aclrtFreeHost" };
        return Err(Error::invalid(format!("{} needs {right_call}", describe(&block))));
    }
    if !shared.is_strict() {
        let removed = shared.memory().remove(start);
        return removed.map(drop);
    }

    let state = shared.state();
    if let Some(task) = state.queued_conflict(&block.bytes, true) {
        let what = describe(&block);
        return Err(Error::invalid(format!("queued work ({task}) still uses {what}; synchronise before freeing it")));
    }
    if let Some(task) = state.captured().find_map(|task| task.conflict(&block.bytes, true)) {
        let what = describe(&block);
        return Err(Error::invalid(format!("a graph ({task}) still uses {what}; destroy the graph before freeing it")));
    }
    drop((state, block));
    let mut memory = shared.memory();
    let block = memory.remove(start)?;
    // SAFETY: no queued or captured task uses the block, and no new one can claim it.
    unsafe { block.discard_contents() };
    if memory.quarantine.len() == QUARANTINED {
        memory.quarantine.pop_front();
    }
    memory.quarantine.push_back(block);
    Ok(())
}

/// `aclrtGetMemInfo`: free and total bytes.
pub(crate) fn info() -> Result<(usize, usize)> {
    let caller = Caller::get()?;
    let memory = caller.shared.memory();
    Ok((memory.free(caller.device), memory.capacity))
}
