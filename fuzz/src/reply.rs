//! Thinking and tool calls in a model's reply.

use std::fs;
use std::path::Path;
use std::sync::OnceLock;

use ascend_llm::checkpoint::ChatTemplate;
use ascend_llm::reply::{Part, ReplyParser};
use serde_json::json;

use crate::Outcome;
use crate::choices::Choices;
use crate::edit::edit;

/// A template only has to mention a syntax.
const TEMPLATES: [&str; 4] = [
    r#"<think></think><tool_call>"arguments":"#,
    "<think></think><tool_call><function=<parameter=",
    "<think></think><｜tool▁call▁begin｜><｜tool▁sep｜>",
    "plain",
];
/// What replies are made of, between bars.
const PIECES: &str = "<think>|</think>|<tool_call>|</tool_call>|<function=f>|<function=|</function>|<parameter=|\
    <parameter=n>|<parameter=o>|<parameter=s>|<parameter=u>|</parameter>|\n| |>|<|{|}|[|]|\"|\\|,|:|1|-0.5e3|true|\
    None|null|世|\u{3000}|<tool_call>\n{\"name\": \"f\", \"arguments\": |}\n</tool_call>|{\"n\": 1}|\"{}\"|\
    <tool_call>\n<function=f>\n|\n</parameter>\n</function>\n</tool_call>|{\"name\":|```|<｜tool▁calls▁begin｜>|\
    <｜tool▁call▁begin｜>|f<｜tool▁sep｜>|<｜tool▁call▁end｜>|<｜tool▁calls▁end｜>";

pub fn run(choices: &mut Choices, dir: &Path) -> Outcome {
    static COMPILED: OnceLock<[ChatTemplate; 4]> = OnceLock::new();
    let templates = COMPILED.get_or_init(|| {
        TEMPLATES.map(|source| {
            fs::write(dir.join("chat_template.jinja"), source).unwrap();
            ChatTemplate::from_dir(dir).unwrap()
        })
    });
    let mut properties = json!({
        "n": { "type": "number" }, "o": { "type": "object" }, "s": { "type": ["string", "null"] },
        "u": { "anyOf": [{ "type": "boolean" }, { "type": "integer" }, { "enum": ["a", 1] }] },
    });
    edit(choices, &mut properties);
    let tool = json!({ "type": "function", "function": { "name": "f", "parameters": { "properties": properties } } });
    let parser = ReplyParser::new(&templates[choices.below(4)], choices.pick(&["", "<think>", "</think>"]));
    let (parser, pieces, mut text) = (parser.tools(&[tool]), Vec::from_iter(PIECES.split('|')), String::new());
    while !choices.is_spent() {
        text += &if choices.below(8) == 7 { choices.text() } else { choices.pick(&pieces).into() };
    }

    let whole = parse(parser.clone(), [text.as_str()]);
    assert_eq!(whole, parse(parser, text.split_inclusive(|_| true)), "{text:?}");
    for part in &whole {
        match part {
            Part::ToolCall(call) => {
                // Unlike a `Value`, this takes any number and depth, as JSON does.
                let arguments = serde_json::from_str::<&serde_json::value::RawValue>(call.arguments());
                assert!(!call.name().is_empty() && arguments.unwrap().get().starts_with('{'), "{text:?}");
            }
            Part::Content(piece) | Part::Reasoning(piece) => assert!(!piece.is_empty(), "{text:?}"),
            _ => {}
        }
    }
    if !text.contains('<') && !text.contains(char::is_whitespace) && !text.is_empty() {
        assert!(matches!(&whole[..], [Part::Content(all) | Part::Reasoning(all)] if *all == text), "{text:?}");
    }
    Ok(())
}

/// The parts, with neighbouring texts of one kind joined.
fn parse<'a>(mut parser: ReplyParser, pieces: impl IntoIterator<Item = &'a str>) -> Vec<Part> {
    let mut parts: Vec<_> = pieces.into_iter().flat_map(|piece| parser.push(piece)).collect();
    parts.extend(parser.finish_whole());
    parts.dedup_by(|next, earlier| match (next, earlier) {
        (Part::Content(more), Part::Content(text)) | (Part::Reasoning(more), Part::Reasoning(text)) => {
            text.push_str(more);
            true
        }
        _ => false,
    });
    parts
}
