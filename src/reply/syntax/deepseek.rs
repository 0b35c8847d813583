//! DeepSeek's calls. V3.1 writes `<｜tool▁call▁begin｜>f<｜tool▁sep｜>{"x": 1}<｜tool▁call▁end｜>`. V3 and R1 write
//! `function` before the separator, and after it the name and the arguments in a Markdown code block.

use super::section::{Section, Tags};
use crate::reply::ToolCall;

pub(super) const DEEPSEEK: Section = Section::start(&Tags {
    openings: ["<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>"],
    inner: ["<｜tool▁sep｜>", "<｜tool▁call▁end｜>"],
    section_end: "<｜tool▁calls▁end｜>",
    call,
});

fn call(before: &str, after: &str, arguments: String) -> Option<ToolCall> {
    match (before, after) {
        (name, "") | ("function", name) => ToolCall::new(name, arguments),
        _ => None,
    }
}
