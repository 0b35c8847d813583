//! The assistant's turn in no API's terms: what is left for a dialect is to spell it.

use super::tools::{Tools, forced_calls};
use super::{Ending, Part, ReplyParser, ToolCall};
use crate::checkpoint::ChatTemplate;

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum TurnEvent {
    Reasoning(String),
    Text(String),
    Call(ToolCall),
    /// The last event.
    End(Finish),
}

/// Why a turn ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Finish {
    /// The model has answered.
    Stop,
    /// The model waits for the results of its calls.
    ToolCalls,
    /// A limit on tokens cut it short.
    Length,
}

/// Turns one choice's text into events. Calls come out alike, whether the model chose them or a schema forced them.
#[derive(Clone)]
pub(crate) struct Turn {
    parser: ReplyParser,
    calls: Calls,
}

#[derive(Clone)]
struct Calls {
    /// The output so far, if a schema makes it calls and not text.
    forced: Option<String>,
    /// Any past this many are dropped.
    limit: usize,
    made: usize,
}

impl Turn {
    /// The turn that follows `prompt`, which `template` rendered.
    pub fn new(template: &ChatTemplate, prompt: &str, tools: &Tools) -> Self {
        let limit = if tools.may_be_parallel { usize::MAX } else { 1 };
        Self {
            parser: ReplyParser::new(template, prompt).tools(tools.to_parse()),
            calls: Calls { forced: tools.are_forced().then(String::new), limit, made: 0 },
        }
    }

    /// The events that this text settles.
    pub fn push(&mut self, text: &str) -> Vec<TurnEvent> {
        self.calls.events(self.parser.push(text))
    }

    /// What was held back, and the end. The turn `is_cut` if it ran into a limit on tokens.
    pub fn finish(self, is_cut: bool, ending: Ending) -> Vec<TurnEvent> {
        let Self { parser, mut calls } = self;
        let mut events = calls.events(parser.end(ending));
        if let Some(text) = calls.forced.take().filter(|text| !text.is_empty()) {
            match forced_calls(&text) {
                Some(forced) => events.extend(forced.into_iter().filter_map(|call| calls.count(call))),
                // It was cut short.
                None => events.push(TurnEvent::Text(text)),
            }
        }
        events.push(TurnEvent::End(match (is_cut, calls.made) {
            (true, _) => Finish::Length,
            (false, 0) => Finish::Stop,
            (false, _) => Finish::ToolCalls,
        }));
        events
    }
}

impl Calls {
    fn events(&mut self, parts: Vec<Part>) -> Vec<TurnEvent> {
        let event = |part| match (part, &mut self.forced) {
            (Part::Reasoning(text), _) => Some(TurnEvent::Reasoning(text)),
            (Part::Content(text), None) => Some(TurnEvent::Text(text)),
            (Part::Content(text), Some(forced)) => {
                *forced += &text;
                None
            }
            (Part::ToolCall(call), _) => self.count(call),
        };
        parts.into_iter().filter_map(event).collect()
    }

    fn count(&mut self, call: ToolCall) -> Option<TurnEvent> {
        self.made += 1;
        (self.made <= self.limit).then_some(TurnEvent::Call(call))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::reply::ToolChoice;

    const CALL: &str = r#"{"name": "f", "arguments": {"x": 1}}"#;

    fn events(choice: ToolChoice, may_be_parallel: bool, text: &str, is_cut: bool) -> Vec<TurnEvent> {
        let template = ChatTemplate::from_dir("test-data/tiny-qwen3-moe").unwrap();
        let tools = Tools { given: Some(vec![json!({"name": "f"})]), choice, may_be_parallel };
        let mut turn = Turn::new(&template, "", &tools);
        let mut events = turn.push(text);
        events.extend(turn.finish(is_cut, if is_cut { Ending::Cut } else { Ending::Whole }));
        events
    }

    fn call() -> TurnEvent {
        TurnEvent::Call(ToolCall::new("f", r#"{"x": 1}"#.into()).unwrap())
    }

    #[test]
    fn chosen_and_forced_calls_come_out_alike() {
        let chosen = format!("<think>Hm</think><tool_call>{CALL}</tool_call><tool_call>{CALL}</tool_call>");
        let forced = format!("<think>Hm</think>[{CALL}, {CALL}]");
        let (thought, end) = (|| TurnEvent::Reasoning("Hm".into()), || TurnEvent::End(Finish::ToolCalls));
        for (choice, text) in [(ToolChoice::Auto, chosen), (ToolChoice::Required, forced)] {
            assert_eq!(events(choice, true, &text, false), [thought(), call(), call(), end()]);
            assert_eq!(events(choice, false, &text, false), [thought(), call(), end()]);
        }
    }

    #[test]
    fn a_forced_call_that_is_cut_short_is_text() {
        let text = TurnEvent::Text(CALL[..20].into());
        assert_eq!(events(ToolChoice::Named(0), true, &CALL[..20], true), [text, TurnEvent::End(Finish::Length)]);
    }
}
