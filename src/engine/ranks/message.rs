//! What ranks say to each other.

use std::sync::Arc;
use std::sync::mpsc::Sender;

use serde::{Deserialize, Serialize};

use crate::engine::limits::Sizing;
use crate::engine::runner::{Want, Work};
use crate::engine::sampler::Need;

pub(super) type Outbox = Sender<Arc<Message>>;

/// `Identity`, `Heartbeat` and `Failed` must keep their form, so that two versions can tell that they differ.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Message {
    /// What must be the same on every rank, as names and values.
    Identity(Vec<(String, String)>),
    Sizing(Sizing),
    RootInfo(Vec<u8>),
    /// A follower's offer, or rank 0's answer.
    Number(usize),
    Step(Plan),
    Heartbeat,
    Failed {
        rank: usize,
        cause: String,
    },
    /// Rank 0 has ended, or a follower has in reply.
    Stop,
}

/// One step, as much of it as a follower needs.
pub(in crate::engine) type Plan = Vec<Planned>;

/// A piece of [`Work`] that owns its contents.
#[derive(Debug, Serialize, Deserialize)]
pub(in crate::engine) struct Planned {
    tokens: Vec<u32>,
    draft: Vec<u32>,
    past: usize,
    blocks: Vec<u32>,
    logits: Logits,
}

/// Which of a sequence's rows go through the output head. What is then done with them is rank 0's business.
#[derive(Debug, Serialize, Deserialize)]
enum Logits {
    None,
    Sampled,
    Scored,
}

impl Planned {
    pub fn new(work: &Work) -> Self {
        let logits = match work.want {
            Want::Nothing => Logits::None,
            Want::Next(_) => Logits::Sampled,
            Want::Logprobs(_) => Logits::Scored,
        };
        let Work { tokens, draft, past, blocks, .. } = *work;
        Self { tokens: tokens.into(), draft: draft.into(), past, blocks: blocks.into(), logits }
    }

    pub fn work(&self) -> Work<'_> {
        let want = match self.logits {
            Logits::None => Want::Nothing,
            Logits::Sampled => Want::Next(Need::Best),
            Logits::Scored => Want::Logprobs(&self.tokens),
        };
        Work { tokens: &self.tokens, draft: &self.draft, past: self.past, blocks: &self.blocks, want }
    }
}
