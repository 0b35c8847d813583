//! The objects that an instance's main lock guards.

use std::ops::Range;
use std::sync::Arc;

use acl_sys::{ACL_ERROR_RT_NO_STREAM_RESOURCE, ACL_ERROR_RT_STREAM_CONTEXT};

use super::capture::Capture;
use super::collective::Communicator;
use super::context::{Context, Device};
use super::event::Event;
use super::graph::{Graph, Group};
use super::handle::{Kind, Table};
use super::stream::Stream;
use super::task::Task;
use super::thread::Caller;
use super::{Error, Handle, Result};

/// Of an Atlas A2 device.
const MAX_STREAMS: usize = 1984;

pub(super) struct State {
    pub devices: Vec<Device>,
    pub contexts: Table<Context>,
    pub streams: Table<Stream>,
    pub events: Table<Event>,
    pub graphs: Table<Arc<Graph>>,
    pub groups: Table<Arc<Group>>,
    pub communicators: Table<Arc<Communicator>>,
    pub captures: Vec<Capture>,
    /// Host threads that wait for a stream.
    pub waiting_hosts: usize,
    /// Workers that wait for an external event.
    pub waiting_workers: usize,
    /// What was still live when its context ended.
    abandoned: Vec<String>,
}

impl State {
    pub fn new(instance: usize, devices: usize) -> Self {
        Self {
            devices: vec![Device::default(); devices],
            contexts: Table::new(Kind::Context, instance),
            streams: Table::new(Kind::Stream, instance),
            events: Table::new(Kind::Event, instance),
            graphs: Table::new(Kind::Graph, instance),
            groups: Table::new(Kind::TaskGroup, instance),
            communicators: Table::new(Kind::Communicator, instance),
            captures: Vec::new(),
            waiting_hosts: 0,
            waiting_workers: 0,
            abandoned: Vec::new(),
        }
    }

    /// Checks a stream argument, and replaces NULL with the context's default stream.
    pub fn resolve(&self, caller: &Caller, stream: Handle) -> Result<Handle> {
        if stream.is_null() {
            return Ok(self.contexts.get(caller.context)?.default_stream);
        }
        if self.streams.get(stream)?.context != caller.context {
            let message = "the stream belongs to another context than this thread's current one";
            return Err(Error::misuse(ACL_ERROR_RT_STREAM_CONTEXT, message));
        }
        Ok(stream)
    }

    /// Takes `count` of the device's streams, for a stream or a graph.
    pub fn reserve_streams(&mut self, device: usize, count: usize) -> Result {
        if self.devices[device].streams + count > MAX_STREAMS {
            let message = format!("too few of the {MAX_STREAMS} streams of device {device} are free; graphs take some");
            return Err(Error::new(ACL_ERROR_RT_NO_STREAM_RESOURCE, message));
        }
        self.devices[device].streams += count;
        Ok(())
    }

    /// Every task that has been queued and has not finished.
    pub fn queued(&self) -> impl Iterator<Item = &Task> {
        self.streams.values().flat_map(Stream::queued)
    }

    /// The name of a queued task that would race with reading `bytes` now, or with writing them.
    pub fn queued_conflict(&self, bytes: &Range<usize>, writes: bool) -> Option<&'static str> {
        self.queued().find_map(|task| task.conflict(bytes, writes))
    }

    /// The tasks of every graph, finished or still being captured.
    pub fn captured(&self) -> impl Iterator<Item = &Task> {
        let finished = self.graphs.values().flat_map(|graph| &graph.tasks);
        finished.chain(self.captures.iter().flat_map(|capture| &capture.tasks))
    }

    pub fn leaks(&self) -> Vec<String> {
        let live = self.contexts.iter().flat_map(|(context, _)| self.owned_by(context));
        self.abandoned.iter().cloned().chain(live).collect()
    }

    fn owned_by(&self, handle: Handle) -> Vec<String> {
        let Some(context) = self.contexts.find(handle) else { return Vec::new() };
        let streams = self.streams.iter().filter(|&(stream, _)| stream != context.default_stream);
        let streams = streams.map(|(_, stream)| (stream.context, "a stream"));
        let events = self.events.values().map(|event| (event.context, "an event"));
        let graphs = self.graphs.values().map(|graph| (graph.context, "a graph"));
        let captures = self.captures.iter().map(|capture| (capture.context, "an unfinished capture"));
        let communicators = self.communicators.values().map(|communicator| (communicator.context, "a communicator"));
        let all = streams.chain(events).chain(graphs).chain(captures).chain(communicators);
        let owned = all.filter(|&(owner, _)| owner == handle);
        owned.map(|(_, what)| format!("{what} on device {}", context.device)).collect()
    }

    /// Lists what `context` still owns as leaked, and drops all of it but streams and communicators.
    pub fn abandon(&mut self, context: Handle) {
        self.abandoned.extend(self.owned_by(context));
        while let Some(index) = self.captures.iter().position(|capture| capture.context == context) {
            self.discard_capture(index);
        }
        for graph in self.graphs.handles_where(|graph| graph.context == context) {
            let _ = self.remove_graph(graph);
        }
        for event in self.events.handles_where(|event| event.context == context) {
            let _ = self.remove_event(event);
        }
    }
}
