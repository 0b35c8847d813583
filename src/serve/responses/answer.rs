//! A response, whole or streamed.

use std::mem;

use axum::response::sse;
use serde::Serialize;
use serde_json::{Value, json};

use super::request::{Read, read};
use super::tools::{CUSTOM_INPUT, Toolbox};
use crate::Event;
use crate::engine::request::json::Fields;
use crate::reply::Finish;
use crate::serve::admission::{Admitted, Submitted};
use crate::serve::blocks::{Blocks, Change, Kind};
use crate::serve::choices::Usage;
use crate::serve::dialect::{Answer, random_id, typed_event};
use crate::serve::error::Result;
use crate::serve::memory::ParsedSize;
use crate::serve::unix_time;

pub(super) struct ResponseAnswer {
    /// The response as it starts.
    opening: Value,
    toolbox: Toolbox,
    is_streamed: bool,
    events_sent: usize,
    blocks: Blocks,
}

impl ResponseAnswer {
    fn is_cut(&self) -> bool {
        self.blocks.finish == Some(Finish::Length)
    }

    fn ended(&self, usage: Usage) -> Value {
        let ending = json!({
            "status": if self.is_cut() { "incomplete" } else { "completed" },
            "incomplete_details": self.is_cut().then(|| json!({"reason": "max_output_tokens"})),
            "output": Vec::from_iter((0..self.blocks.all.len()).map(|index| self.item(index, true))),
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.generated,
                "output_tokens_details": {"reasoning_tokens": self.blocks.reasoning_tokens},
                "total_tokens": usage.prompt + usage.generated,
            },
        });
        with(self.opening.clone(), ending)
    }

    /// An item as it is once it `is_whole`, or else as it opens.
    fn item(&self, index: usize, is_whole: bool) -> Value {
        let block = &self.blocks.all[index];
        let text = if is_whole { block.text.as_str() } else { "" };
        let content = || Vec::from_iter(is_whole.then(|| part(&block.kind, text)));
        let item = match &block.kind {
            Kind::Reasoning => json!({"type": "reasoning", "summary": [], "content": content()}),
            Kind::Text => json!({"type": "message", "role": "assistant", "content": content()}),
            Kind::Call(shown) => {
                let tool = self.toolbox.find(shown);
                let mut call = match tool.is_custom {
                    true => json!({"type": "custom_tool_call", "input": custom_input(text)}),
                    false => json!({"type": "function_call", "arguments": text}),
                };
                if let Some(namespace) = tool.namespace {
                    call["namespace"] = namespace.into();
                }
                with(call, json!({"call_id": block.call_id("call_"), "name": tool.name}))
            }
        };
        let is_last_text = index + 1 == self.blocks.all.len() && !matches!(block.kind, Kind::Call(_));
        let status = match is_whole {
            false => "in_progress",
            true if is_last_text && self.is_cut() => "incomplete",
            true => "completed",
        };
        with(json!({"id": self.item_id(index), "status": status}), item)
    }

    fn item_id(&self, index: usize) -> String {
        let block = &self.blocks.all[index];
        let prefix = match &block.kind {
            Kind::Reasoning => "rs",
            Kind::Text => "msg",
            Kind::Call(shown) if self.toolbox.find(shown).is_custom => "ctc",
            Kind::Call(_) => "fc",
        };
        format!("{prefix}_{}", block.id)
    }

    /// The events of a change, each as its type after `response.` and its own fields.
    fn spell(&self, index: usize, change: Change) -> Vec<(String, Value)> {
        let block = &self.blocks.all[index];
        let in_item = json!({"output_index": index, "item_id": self.item_id(index)});
        let in_part = || with(in_item.clone(), json!({"content_index": 0}));
        let is_custom = matches!(&block.kind, Kind::Call(shown) if self.toolbox.find(shown).is_custom);
        let (stem, key, place) = match block.kind {
            Kind::Reasoning => ("reasoning_text", "text", in_part()),
            Kind::Text => ("output_text", "text", with(in_part(), json!({"logprobs": []}))),
            Kind::Call(_) if is_custom => ("custom_tool_call_input", "input", in_item.clone()),
            Kind::Call(_) => ("function_call_arguments", "arguments", in_item.clone()),
        };
        let shown = |text: &str| if is_custom { custom_input(text) } else { text.into() };
        let of_item = |name: &str, is_whole| {
            Some((format!("output_item.{name}"), json!({"output_index": index, "item": self.item(index, is_whole)})))
        };
        let of_part = |name: &str, text: &str| {
            let fields = || with(in_part(), json!({"part": part(&block.kind, text)}));
            (!matches!(block.kind, Kind::Call(_))).then(|| (format!("content_part.{name}"), fields()))
        };
        let events = match change {
            Change::Opened => [of_item("added", false), of_part("added", ""), None],
            Change::Grew(text) => {
                [Some((format!("{stem}.delta"), with(place, json!({"delta": shown(&text)})))), None, None]
            }
            Change::Closed => [
                Some((format!("{stem}.done"), with(place, json!({key: shown(&block.text)})))),
                of_part("done", &block.text),
                of_item("done", true),
            ],
        };
        events.into_iter().flatten().collect()
    }

    /// Numbers the events, after those that open the stream if none has been sent.
    fn send(&mut self, events: Vec<(String, Value)>) -> Vec<sse::Event> {
        let names = if self.events_sent == 0 { &["created", "in_progress"][..] } else { &[] };
        let opening = names.iter().map(|&name| (name.to_owned(), json!({"response": self.opening})));
        let numbered = |((name, fields), number): ((String, Value), usize)| {
            typed_event(&with(json!({"type": format!("response.{name}"), "sequence_number": number}), fields))
        };
        let sent: Vec<_> = opening.chain(events).zip(self.events_sent..).map(numbered).collect();
        self.events_sent += sent.len();
        sent
    }
}

impl Answer for ResponseAnswer {
    fn start(mut fields: Fields, admitted: &mut Admitted) -> Result<(Self, Submitted)> {
        let model = admitted.shared().model_name(fields.take("model")?)?;
        let is_streamed = fields.take("stream")?.unwrap_or(false);
        let Read { chat, toolbox, repeated } = read(fields)?;
        let kept = ParsedSize::of(repeated.to_string().as_bytes()).one_copy();
        admitted.keep(kept, "send less in `tools` and `metadata`, which the response repeats")?;
        let (turn, submitted) = chat.submit(admitted, "input")?;
        let heading = json!({
            "id": random_id("resp_"), "object": "response", "created_at": unix_time(), "model": model,
            "status": "in_progress", "output": [], "error": null, "incomplete_details": null, "usage": null,
        });
        let opening = with(heading, repeated);
        Ok((Self { opening, toolbox, is_streamed, events_sent: 0, blocks: Blocks::new(turn) }, submitted))
    }

    fn is_streamed(&self) -> bool {
        self.is_streamed
    }

    fn push(&mut self, _: usize, event: &Event) {
        self.blocks.push(event);
    }

    fn into_whole(self, usage: Usage) -> impl Serialize {
        self.ended(usage)
    }

    fn continue_stream(&mut self, _: usize, _: Usage) -> Vec<sse::Event> {
        let changes = mem::take(&mut self.blocks.changes);
        let events = changes.into_iter().flat_map(|(index, change)| self.spell(index, change)).collect();
        self.send(events)
    }

    fn close_stream(mut self, outcome: Result<Usage>) -> Vec<sse::Event> {
        let response = match outcome {
            Ok(usage) => self.ended(usage),
            Err(error) => {
                let code = if error.status.is_server_error() { "server_error" } else { "invalid_prompt" };
                with(
                    self.opening.clone(),
                    json!({"status": "failed", "error": {"code": code, "message": error.message}}),
                )
            }
        };
        let status = response["status"].as_str().unwrap_or_default().to_owned();
        self.send(vec![(status, json!({"response": response}))])
    }
}

fn part(kind: &Kind, text: &str) -> Value {
    match kind {
        Kind::Reasoning => json!({"type": "reasoning_text", "text": text}),
        _ => json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []}),
    }
}

/// A custom tool's input, from its function's arguments. Ones that lack it go as they are, for the client to refuse.
fn custom_input(arguments: &str) -> String {
    let parsed: Value = serde_json::from_str(arguments).unwrap_or_default();
    parsed[CUSTOM_INPUT].as_str().unwrap_or(arguments).into()
}

/// One object with the fields of another.
fn with(mut object: Value, more: Value) -> Value {
    if let (Value::Object(fields), Value::Object(more)) = (&mut object, more) {
        fields.extend(more);
    }
    object
}
