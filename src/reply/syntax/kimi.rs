//! Kimi K2's calls: `<|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{"x": 1}<|tool_call_end|>`.

use super::section::{Section, Tags};
use crate::reply::ToolCall;

pub(super) const KIMI: Section = Section::start(&Tags {
    openings: ["<|tool_calls_section_begin|>", "<|tool_call_begin|>"],
    inner: ["<|tool_call_argument_begin|>", "<|tool_call_end|>"],
    section_end: "<|tool_calls_section_end|>",
    call,
});

/// The name is only in the id. The template writes a past call as its id alone, so that must be kept.
fn call(id: &str, after: &str, arguments: String) -> Option<ToolCall> {
    let name = id.strip_prefix("functions.").unwrap_or(id);
    let numbered = name.rsplit_once(':').filter(|(_, index)| index.parse::<u64>().is_ok());
    let call = ToolCall::new(numbered.map_or(name, |(name, _)| name), arguments)?;
    after.is_empty().then(|| ToolCall { id: Some(id.into()), ..call })
}
