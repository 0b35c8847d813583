//! Capturing and replaying so that all ranks use a graph or none does. A replay is padded and has links of its own.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::acl::{self, Graph, Lengths, Stream};
use crate::executor::Order;
use crate::group::Group;
use crate::{Error, Result};

/// The graph of `run`, if every rank can capture it and update it to each of `lengths`.
///
/// The ranks vote before each collective and at the end. One that has failed votes no, once, and that ends the voting.
pub(super) fn capture<T>(
    stream: &Stream,
    group: &Arc<Group<Order>>,
    run: impl FnOnce() -> Result<T>,
    lengths: &[Lengths],
) -> Result<Option<(Graph, T)>> {
    let (voters, is_on) = (group.clone(), Arc::new(AtomicBool::new(true)));
    let vote = move |yes: bool| {
        is_on.store(is_on.load(Relaxed) && voters.all(yes).unwrap_or(false), Relaxed);
        is_on.load(Relaxed)
    };
    let vote_for_collective = vote.clone();
    let captured = Graph::capture(stream, || {
        Graph::check_ranks_with(stream, move || vote_for_collective(true));
        run()
    });
    let captured = captured.and_then(|(graph, output)| {
        lengths.iter().try_for_each(|&lengths| graph.check_lengths(lengths))?;
        Ok((graph, output))
    });
    let error = match captured {
        Ok(captured) => return group.check().map(|()| vote(true).then_some(captured)),
        Err(error) => error,
    };
    if matches!(&error, Error::Device(acl::Error::Runtime { function, .. }) if function.starts_with("Hccl")) {
        group.vote_no_or_fail(only_with_eager(&error).to_string())?;
    } else {
        vote(false);
    }
    group.check()?;
    tracing::warn!("capturing a step failed, so its like run eagerly from now on: {error}");
    Ok(None)
}

/// How a replay went.
pub(super) enum Outcome {
    Launched,
    /// Every rank must run the step eagerly. It has the reason, unless that is another rank's.
    Refused(Option<acl::Error>),
    /// On a rank that is alone, the work has run with an update missing.
    Spoilt(acl::Error),
    /// Those are in the graph's collectives, which a rank that has a refusal here can answer only by replaying it.
    LaunchedBySome(Option<acl::Error>),
}

/// A vote costs a round trip between the ranks. So they take one only where a card is known to refuse: in a graph's
/// first replay, when it takes its hardware queues, and when the tokens divide in a new way.
pub(super) fn replay(graph: &Graph, lengths: Lengths, is_first: bool, group: &Group<Order>) -> Result<Outcome> {
    let (prepared, is_alone) = (graph.prepare(lengths), group.ranks() == 1);
    if (is_alone || is_first || lengths.query.is_some()) && !group.all(prepared.is_ok())? {
        return Ok(Outcome::Refused(prepared.err()));
    }
    let refusal = match prepared?.launch() {
        Ok(()) => None,
        Err(error @ acl::Error::Runtime { function: "aclmdlRIExecuteAsync", .. }) if is_first || is_alone => {
            Some(error)
        }
        Err(error) if is_alone => return Ok(Outcome::Spoilt(error)),
        Err(error) => return Err(error.into()),
    };
    if refusal.is_none() && !is_first || group.all(refusal.is_none())? {
        return Ok(Outcome::Launched);
    }
    Ok(if group.all(refusal.is_some())? { Outcome::Refused(refusal) } else { Outcome::LaunchedBySome(refusal) })
}

pub(super) fn only_with_eager(error: &Error) -> Error {
    Error::Unsupported(format!("a graph failed on this rank alone, so run with --eager: {error}"))
}
