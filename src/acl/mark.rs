//! Waiting for part of a stream's work, while the rest runs on.

use super::error::Result;
use super::event::Event;
use super::staging::Ticket;
use super::stream::Stream;

/// The end of a stream's queue at some moment.
///
/// Only a stream that [stops on a fault](Stream::stop_on_fault) may be waited for in this way. On any other, a card
/// passes the event although a kernel before it has faulted, and reports nothing.
#[must_use]
pub(crate) struct Mark {
    event: Event,
    ticket: Ticket,
    stream: Stream,
}

impl Stream {
    pub(crate) fn mark(&self) -> Result<Mark> {
        let mut queue = self.idle_queue("record an event")?;
        let event = self.record_spare_event(&mut queue)?;
        Ok(Mark { event, ticket: queue.queued, stream: self.clone() })
    }
}

impl Mark {
    /// Blocks until the work before it has run. The downloads among that can then be read without a further wait.
    pub(crate) fn wait(self) -> Result<()> {
        let mut queue = self.stream.queue();
        if queue.synchronized < self.ticket {
            self.stream.wait_until(&self.event)?;
            queue.synchronized = self.ticket;
            queue.staging.passed(self.ticket);
        }
        queue.spare_events.push(self.event);
        Ok(())
    }
}
