//! A turn as a list of blocks, each of which opens, grows and closes before the next. Anthropic's content blocks and
//! the output items of OpenAI's responses are spellings of these.

use super::dialect::random_id;
use crate::reply::{Finish, Turn, TurnEvent};
use crate::{Event, FinishReason};

#[derive(PartialEq, Eq)]
pub(super) enum Kind {
    Reasoning,
    Text,
    /// Of the tool with this name.
    Call(String),
}

pub(super) struct Block {
    pub kind: Kind,
    /// Random digits, for a dialect to put its prefix before.
    pub id: String,
    /// A call's is its arguments.
    pub text: String,
    /// The id that the model gave a call. Its template needs that one back.
    own_id: Option<String>,
}

impl Block {
    pub fn call_id(&self, prefix: &str) -> String {
        self.own_id.clone().unwrap_or_else(|| format!("{prefix}{}", self.id))
    }
}

pub(super) enum Change {
    Opened,
    Grew(String),
    Closed,
}

pub(super) struct Blocks {
    /// `None` after the last event.
    turn: Option<Turn>,
    pub all: Vec<Block>,
    /// What a stream has yet to tell, with the index of each block.
    pub changes: Vec<(usize, Change)>,
    pub finish: Option<Finish>,
    /// The stop string that ended the turn.
    pub stop_string: Option<String>,
    /// Those up to the end of the thinking's text.
    pub reasoning_tokens: usize,
    tokens: usize,
}

impl Blocks {
    pub fn new(turn: Turn) -> Self {
        let (all, changes) = Default::default();
        Self { turn: Some(turn), all, changes, finish: None, stop_string: None, reasoning_tokens: 0, tokens: 0 }
    }

    pub fn push(&mut self, event: &Event) {
        let Some(mut turn) = self.turn.take() else { return };
        self.tokens += usize::from(event.token_id().is_some());
        self.stop_string = event.stop_string().map(Into::into);
        let mut events = turn.push(event.text());
        match event.finish_reason() {
            Some(reason) => events.extend(turn.finish(reason == FinishReason::Length, event.ending())),
            None => self.turn = Some(turn),
        }
        for event in events {
            match event {
                TurnEvent::Reasoning(text) => {
                    self.reasoning_tokens = self.tokens;
                    self.write(Kind::Reasoning, text);
                }
                TurnEvent::Text(text) => self.write(Kind::Text, text),
                TurnEvent::Call(call) => {
                    self.write(Kind::Call(call.name().into()), call.arguments().into());
                    self.all.last_mut().expect("it was just written").own_id = call.id;
                }
                TurnEvent::End(finish) => {
                    self.close();
                    self.finish = Some(finish);
                }
            }
        }
    }

    fn write(&mut self, kind: Kind, text: String) {
        if matches!(kind, Kind::Call(_)) || self.all.last().is_none_or(|last| last.kind != kind) {
            self.close();
            self.changes.push((self.all.len(), Change::Opened));
            self.all.push(Block { kind, id: random_id(""), text: String::new(), own_id: None });
        }
        let index = self.all.len() - 1;
        self.all[index].text += &text;
        self.changes.push((index, Change::Grew(text)));
    }

    fn close(&mut self) {
        self.changes.extend(self.all.len().checked_sub(1).map(|index| (index, Change::Closed)));
    }
}
