//! What ranks say to each other.

use std::sync::Arc;
use std::sync::mpsc::Sender;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub(super) type Outbox<M> = Sender<Arc<Message<M>>>;

/// What rank 0 can [broadcast](super::Group::broadcast). It is serialised only between processes.
pub(crate) trait Payload: Serialize + DeserializeOwned + Clone + Send + Sync + 'static {}

impl<M: Serialize + DeserializeOwned + Clone + Send + Sync + 'static> Payload for M {}

/// `Identity`, `Heartbeat` and `Failed` must keep their form, so that two versions can tell that they differ.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Message<M> {
    /// What must be the same on every rank, as names and values.
    Identity(Vec<(String, String)>),
    RootInfo(Vec<u8>),
    /// A follower's offer, or rank 0's answer.
    Number(usize),
    Broadcast(M),
    Heartbeat,
    Failed {
        rank: usize,
        cause: String,
    },
    /// Rank 0 has ended, or a follower has in reply.
    Stop,
}
