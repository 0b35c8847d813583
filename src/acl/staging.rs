//! Pinned host buffers for copies. CANN reads or writes one when the stream gets to the copy, not when it is queued.

use std::collections::VecDeque;

use super::device::{Device, Handle};
use super::error::{Result, log_failure};
use super::event::Event;
use super::stream::Stream;

/// Uploads are cut into pieces of this size, so that filling one overlaps with copying another.
pub(super) const CHUNK_BYTES: usize = 2 << 20;
/// Past either limit an upload waits for an earlier one instead of pinning more memory.
const MOST_BYTES_IN_FLIGHT: usize = 4 * CHUNK_BYTES;
const MOST_BUFFERS_IN_FLIGHT: usize = 256;

/// A position in a stream: the number of tasks queued up to and including one.
pub(super) type Ticket = u64;

#[derive(Debug)]
pub(super) struct Pinned {
    pub(super) address: Handle,
    pub(super) capacity: usize,
    device: Device,
    /// Recorded after the latest upload of a whole chunk. Smaller buffers are never waited on singly, and have none.
    pub(super) copied: Option<Event>,
}

impl Pinned {
    fn allocate(device: &Device, bytes: usize) -> Result<Self> {
        let capacity = capacity_for(bytes);
        let copied = (capacity == CHUNK_BYTES).then(|| Event::new(device)).transpose()?;
        let api = device.bind()?;
        let mut address = Handle::NULL;
        // SAFETY: the pointer is to a local.
        unsafe { call!(api, aclrtMallocHost(&mut address.0, capacity)) }?;
        // SAFETY: the allocation has `capacity` bytes. Rust may not borrow them uninitialised.
        unsafe { address.0.cast::<u8>().write_bytes(0, capacity) };
        Ok(Self { address, capacity, device: device.clone(), copied })
    }

    /// # Safety
    /// No queued copy may still use the buffer.
    pub(super) unsafe fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the bytes are initialised, and the caller rules out the device's access.
        unsafe { std::slice::from_raw_parts_mut(self.address.0.cast(), self.capacity) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: a buffer with a queued copy stays in `Staging::in_flight` until the stream has passed it.
        log_failure(
            self.device.bind_for_cleanup().and_then(|api| unsafe { call!(api, aclrtFreeHost(self.address.0)) }),
        );
    }
}

fn capacity_for(bytes: usize) -> usize {
    bytes.max(4096).next_power_of_two()
}

#[derive(Debug)]
struct InFlight {
    buffer: Pinned,
    ticket: Ticket,
    has_event: bool,
}

/// One stream's pinned buffers.
#[derive(Debug, Default)]
pub(super) struct Staging {
    idle: Vec<Pinned>,
    in_flight: VecDeque<InFlight>,
}

impl Staging {
    /// A buffer of at least `bytes` that no copy uses.
    pub(super) fn take(&mut self, device: &Device, bytes: usize) -> Result<Pinned> {
        match self.idle.iter().rposition(|buffer| buffer.capacity == capacity_for(bytes)) {
            Some(index) => Ok(self.idle.swap_remove(index)),
            None => Pinned::allocate(device, bytes),
        }
    }

    /// Waits for the oldest copies until there is room for another. False if only draining the stream can make room.
    pub(super) fn make_room(&mut self, stream: &Stream) -> Result<bool> {
        while self.in_flight.len() >= MOST_BUFFERS_IN_FLIGHT
            || self.in_flight.iter().map(|copy| copy.buffer.capacity).sum::<usize>() >= MOST_BYTES_IN_FLIGHT
        {
            let mut recorded = self.in_flight.iter().filter(|copy| copy.has_event);
            let oldest = recorded.find_map(|copy| Some((copy.buffer.copied.as_ref()?, copy.ticket)));
            let Some((copied, ticket)) = oldest else { return Ok(false) };
            stream.wait_until(copied)?;
            self.passed(ticket);
        }
        Ok(true)
    }

    /// Keeps `buffer` untouched until the stream has passed `ticket`.
    pub(super) fn lend(&mut self, buffer: Pinned, ticket: Ticket, has_event: bool) {
        self.in_flight.push_back(InFlight { buffer, ticket, has_event });
    }

    /// Takes back a buffer that no copy uses.
    pub(super) fn give_back(&mut self, buffer: Pinned) {
        self.idle.push(buffer);
    }

    pub(super) fn passed(&mut self, ticket: Ticket) {
        while let Some(index) = self.in_flight.iter().position(|copy| copy.ticket <= ticket) {
            self.idle.extend(self.in_flight.remove(index).map(|copy| copy.buffer));
        }
    }

    pub(super) fn release_idle(&mut self) {
        self.idle.clear();
    }
}
