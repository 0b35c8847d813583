//! The assistant's message, whole or streamed.

use std::mem;

use axum::response::sse;
use serde::Serialize;
use serde_json::{Value, json};

use super::{Anthropic, request};
use crate::Event;
use crate::engine::request::json::Fields;
use crate::reply::Finish;
use crate::serve::admission::{Admitted, Submitted};
use crate::serve::blocks::{Block, Blocks, Change, Kind};
use crate::serve::choices::Usage;
use crate::serve::dialect::{Answer, Dialect, random_id, typed_event};
use crate::serve::error::Result;

pub(super) struct MessageAnswer {
    id: String,
    model: String,
    is_streamed: bool,
    has_started: bool,
    blocks: Blocks,
}

impl MessageAnswer {
    fn message(&self, content: Vec<Value>, ending: &Value, usage: Usage) -> Value {
        json!({
            "id": self.id, "type": "message", "role": "assistant", "model": self.model, "content": content,
            "stop_reason": ending["stop_reason"], "stop_sequence": ending["stop_sequence"], "usage": token_counts(usage),
        })
    }

    fn ending(&self) -> Value {
        let (reason, sequence) = match (self.blocks.finish, &self.blocks.stop_string) {
            (Some(Finish::Length), _) => ("max_tokens", None),
            (Some(Finish::ToolCalls), _) => ("tool_use", None),
            (_, Some(string)) => ("stop_sequence", Some(string)),
            (_, None) => ("end_turn", None),
        };
        json!({"stop_reason": reason, "stop_sequence": sequence})
    }
}

impl Answer for MessageAnswer {
    fn start(mut fields: Fields, admitted: &mut Admitted) -> Result<(Self, Submitted)> {
        let model = admitted.shared().model_name(fields.take("model")?)?;
        let is_streamed = fields.take("stream")?.unwrap_or(false);
        let (turn, submitted) = request::read(fields)?.submit(admitted, "messages")?;
        Ok((
            Self { id: random_id("msg_"), model, is_streamed, has_started: false, blocks: Blocks::new(turn) },
            submitted,
        ))
    }

    fn is_streamed(&self) -> bool {
        self.is_streamed
    }

    fn push(&mut self, _: usize, event: &Event) {
        self.blocks.push(event);
    }

    fn into_whole(self, usage: Usage) -> impl Serialize {
        self.message(self.blocks.all.iter().map(|block| content_block(block, true)).collect(), &self.ending(), usage)
    }

    fn continue_stream(&mut self, _: usize, usage: Usage) -> Vec<sse::Event> {
        let mut events = Vec::new();
        if !mem::replace(&mut self.has_started, true) {
            events.push(json!({"type": "message_start", "message": self.message(Vec::new(), &Value::Null, usage)}));
        }
        for (index, change) in mem::take(&mut self.blocks.changes) {
            let block = &self.blocks.all[index];
            let delta = |delta: Value| json!({"type": "content_block_delta", "index": index, "delta": delta});
            if matches!((&change, &block.kind), (Change::Closed, Kind::Reasoning)) {
                events.push(delta(json!({"type": "signature_delta", "signature": block.id})));
            }
            events.push(match (change, &block.kind) {
                (Change::Opened, _) => {
                    json!({"type": "content_block_start", "index": index, "content_block": content_block(block, false)})
                }
                (Change::Grew(text), Kind::Reasoning) => delta(json!({"type": "thinking_delta", "thinking": text})),
                (Change::Grew(text), Kind::Text) => delta(json!({"type": "text_delta", "text": text})),
                (Change::Grew(text), Kind::Call(_)) => delta(json!({"type": "input_json_delta", "partial_json": text})),
                (Change::Closed, _) => json!({"type": "content_block_stop", "index": index}),
            });
        }
        events.iter().map(typed_event).collect()
    }

    fn close_stream(self, outcome: Result<Usage>) -> Vec<sse::Event> {
        match outcome {
            Ok(usage) => vec![
                typed_event(&json!({"type": "message_delta", "delta": self.ending(), "usage": token_counts(usage)})),
                typed_event(&json!({"type": "message_stop"})),
            ],
            Err(error) => vec![typed_event(&Anthropic::error(&error))],
        }
    }
}

/// A block as it is once it `is_whole`, or else as it opens. Clients need a signature, which nothing here checks.
fn content_block(block: &Block, is_whole: bool) -> Value {
    let (text, signature) = if is_whole { (block.text.as_str(), block.id.as_str()) } else { ("", "") };
    match &block.kind {
        Kind::Reasoning => json!({"type": "thinking", "thinking": text, "signature": signature}),
        Kind::Text => json!({"type": "text", "text": text}),
        Kind::Call(name) => {
            let input: serde_json::Map<_, _> = serde_json::from_str(text).unwrap_or_default();
            json!({"type": "tool_use", "id": block.call_id("toolu_"), "name": name, "input": input})
        }
    }
}

/// Here the input's count leaves out what was cached.
fn token_counts(usage: Usage) -> Value {
    json!({
        "input_tokens": usage.prompt - usage.cached, "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": 0, "output_tokens": usage.generated,
    })
}
