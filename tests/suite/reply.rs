//! Splitting a reply into thinking, content and tool calls.

use std::fs;

use ascend_llm::checkpoint::ChatTemplate;
use ascend_llm::reply::{Part, ReplyParser};
use ascend_llm::{ChatOptions, Message, Request};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use crate::checkpoint_fixture::Folder;
use crate::checkpoint_released::{qwen_tokenizer, released};
use crate::common::{self, TINY};
use crate::engine::builder;

/// Templates that have only what the parser looks for.
const QWEN: &str = r#"<think></think><tool_call>{"name": "f", "arguments": 1}"#;
const CODER: &str = "<tool_call><function=f><parameter=x>";
const DEEPSEEK: &str = "<think></think><｜tool▁call▁begin｜><｜tool▁sep｜>";
const KIMI: &str = "<|tool_call_begin|><|tool_call_argument_begin|>";
const TURN: &str = "<|im_start|>assistant\n";

fn template(source: &str) -> ChatTemplate {
    let folder = Folder::new();
    folder.write("chat_template.jinja", source);
    ChatTemplate::from_dir(folder.path()).unwrap()
}

fn tools() -> Vec<Value> {
    let properties = json!({
        "text": { "type": "string" }, "count": { "type": "integer" }, "flag": { "type": "boolean" },
        "list": { "type": "array" }, "maybe": { "anyOf": [{ "type": "number" }, { "type": "null" }] },
        "place": { "$ref": "#/$defs/Place" }, "level": { "enum": [1, 2] }, "loop": { "$ref": "#/properties/loop" },
    });
    let parameters = json!({ "type": "object", "properties": properties, "$defs": { "Place": { "type": "object" } } });
    vec![json!({ "type": "function", "function": { "name": "f", "parameters": parameters } })]
}

fn parser(source: &str) -> ReplyParser {
    ReplyParser::new(&template(source), TURN).tools(&tools())
}

type Finish = fn(ReplyParser) -> Vec<Part>;

fn parse<'a>(parser: &ReplyParser, pieces: impl IntoIterator<Item = &'a str>) -> Vec<Part> {
    parse_to(ReplyParser::finish, parser, pieces)
}

/// Neighbouring texts of one kind are joined.
fn parse_to<'a>(finish: Finish, parser: &ReplyParser, pieces: impl IntoIterator<Item = &'a str>) -> Vec<Part> {
    let mut parser = parser.clone();
    let parts: Vec<_> = pieces.into_iter().flat_map(|piece| parser.push(piece)).collect();
    let mut joined = Vec::new();
    for part in parts.into_iter().chain(finish(parser)) {
        assert!(!matches!(&part, Part::Reasoning(text) | Part::Content(text) if text.is_empty()));
        match (joined.last_mut(), part) {
            (Some(Part::Reasoning(last)), Part::Reasoning(text)) | (Some(Part::Content(last)), Part::Content(text)) => {
                *last += &text;
            }
            (_, part) => joined.push(part),
        }
    }
    joined
}

fn describe(parts: &[Part]) -> Vec<String> {
    let describe = |part: &Part| match part {
        Part::Reasoning(text) => format!("R:{text}"),
        Part::Content(text) => format!("C:{text}"),
        Part::ToolCall(call) => format!("{}{}", call.name(), call.arguments()),
        _ => unreachable!(),
    };
    parts.iter().map(describe).collect()
}

/// For a reply that gives the same, whether or not it was cut off.
#[track_caller]
fn check(parser: &ReplyParser, text: &str, expected: &[&str]) {
    check_to(ReplyParser::finish, parser, text, expected);
    check_to(ReplyParser::finish_whole, parser, text, expected);
}

/// For a reply that has calls only if the model ended it. Otherwise it is one text, with the prefix `kind`.
#[track_caller]
fn check_if_whole(parser: &ReplyParser, text: &str, expected: &[&str], kind: &str) {
    check_to(ReplyParser::finish_whole, parser, text, expected);
    check_to(ReplyParser::finish, parser, text, &[&format!("{kind}{text}")]);
}

/// Wherever a limit cuts `call`, it is no call.
#[track_caller]
fn check_cuts(parser: &ReplyParser, call: &str) {
    for (at, _) in call.char_indices().skip(1) {
        assert_eq!(describe(&parse(parser, [&call[..at]])), [format!("C:{}", &call[..at])]);
    }
}

/// Checks every split in two.
#[track_caller]
fn check_to(finish: Finish, parser: &ReplyParser, text: &str, expected: &[&str]) {
    for (first, second) in (0..=text.len()).filter_map(|at| text.split_at_checked(at)) {
        assert_eq!(describe(&parse_to(finish, parser, [first, second])), expected, "{first:?} + {second:?}");
    }
}

#[track_caller]
fn check_is_content(parser: &ReplyParser, text: &str) {
    check(parser, text, &[&format!("C:{text}")]);
}

fn tagged(parameters: &[(&str, &str)]) -> String {
    let tags = parameters.iter().map(|(name, value)| format!("<parameter={name}>\n{value}\n</parameter>\n"));
    format!("<tool_call>\n<function=f>\n{}</function>\n</tool_call>", tags.collect::<String>())
}

#[test]
fn the_template_and_the_prompts_end_say_where_thinking_is() {
    let after = |prompt: &str| ReplyParser::new(&template(QWEN), prompt);
    let unopened = after(&format!("<think> in a message{TURN}"));
    check(&unopened, "<think>\n é\n\n<b \n</think>\n\n Hi\n", &["R: é\n\n<b ", "C: Hi\n"]);
    check(&unopened, "\n<think>\n\n</think>\n\nHi </think>", &["C:Hi </think>"]);
    check(&unopened, "<think>\ncut\n</thi", &["R:cut\n</thi"]);
    check(&unopened, "", &[]);
    for text in [" <thin", " <thing>", "Use <think>a</think>", "\n"] {
        check_is_content(&unopened, text);
    }
    check(&after("<think>\n"), "a\n</think>\n\nb", &["R:a", "C:b"]);
    check_is_content(&after("<think>\n\n</think>\n\n"), "<think>a</think>b");
    check_is_content(&parser(CODER), "<think>a</think>b");
}

#[test]
fn text_streams_as_soon_as_it_cannot_be_a_tag() {
    let mut parser = parser(QWEN);
    let pieces = ["<think>\na\n", "</think>\n\nb <tool", "s", " <tool_call> is a tag"];
    let parts = pieces.map(|piece| describe(&parser.push(piece)));
    assert_eq!(parts, [["R:a"], ["C:b"], ["C: <tools"], ["C: <tool_call> is a tag"]]);
}

#[test]
fn json_calls_keep_their_arguments_as_written() {
    let parser = parser(QWEN);
    let arguments = r#"{"text":"\\\" </tool_call> 日本",  "count": 123456789012345678901234567890}"#;
    let call = format!("<tool_call>\n{{\"name\": \"f\", \"arguments\": {arguments}}}\n</tool_call>");
    let parsed = &format!("f{arguments}");
    check(&parser, &format!("<think>\na\n</think>\n\nb\n{call}\n{call}\n"), &["R:a", "C:b", parsed, parsed]);
    check(&parser, &format!("\n{call}\nafter"), &[parsed, "C:\nafter"]);
    check(&parser, &format!("<think>{call}</think>"), &[&format!("R:{call}")]);
    check(&parser, r#"<tool_call>{"name": "g"}</tool_call>"#, &["g{}"]);
    check(&parser, r#"<tool_call>{"arguments": "{\"a\": 1}", "name": "f"}</tool_call>"#, &[r#"f{"a": 1}"#]);

    check_is_content(&parser.clone().tools(&[]), &call);
    for broken in ["<tool_call>", "<tool_call>{", "<tool_call>{\"name\": \"f}\n</tool_call>"] {
        check(&parser, &format!("{broken}{call}"), &[&format!("C:{broken}"), parsed]);
    }
    for body in ["", "{}", "[\"f\", {}]", r#"{"name": "f", "arguments": [1]}"#, r#"{"name": "f", "x": 1}"#] {
        check_is_content(&parser, &format!("a\n<tool_call>\n{body}\n</tool_call>\n"));
    }
    check_cuts(&parser, &call);
}

#[test]
fn json_calls_may_lack_a_tag_or_have_other_keys() {
    let (parser, object, parsed) = (parser(QWEN), r#"{"name": "f", "arguments": {"a": "}"}}"#, r#"f{"a": "}"}"#);
    check_if_whole(&parser, &format!("Yes.\n<tool_call>\n{object}\n"), &["C:Yes.", parsed], "C:");
    check(&parser, &format!("<tool_call>\n{object}\n<tool_call>\n{object}\n</tool_call>"), &[parsed, parsed]);
    check(&parser, &format!("<tool_call>\n{object}\n{object}\n</tool_call>\n</tool_call>"), &[parsed, parsed]);
    check(&parser, &format!("Yes.\n{object}\n</tool_call>"), &["C:Yes.", parsed]);
    for (fields, expected) in [
        (r#""arguments": {"a": 1}, "id": "1""#, r#"f{"a": 1}"#),
        (r#""parameters": {"a": 1}"#, r#"f{"a": 1}"#),
        (r#""type": "function""#, "f{}"),
        (r#""arguments": null"#, "f{}"),
        (r#""arguments": """#, "f{}"),
    ] {
        check(&parser, &format!(r#"<tool_call>{{"name": "f", {fields}}}</tool_call>"#), &[expected]);
    }
    check_is_content(&parser, object);
    check_is_content(&parser, r#"{"name": "unoffered", "arguments": {}}</tool_call>"#);
    check_is_content(&parser, &format!("<tool_call>{object} is how a call starts"));
    check_is_content(&parser, &format!("<tool_call>{}", &object[..object.len() - 1]));
}

#[test]
fn calls_in_thinking_count_only_if_it_is_never_closed() {
    let json = "<tool_call>\n{\"name\": \"f\"}\n</tool_call>";
    let (coder, deepseek) = (tagged(&[]), "<｜tool▁call▁begin｜>f<｜tool▁sep｜>{}<｜tool▁call▁end｜>");
    for (source, call) in [(QWEN, json), (&format!("<think>{CODER}"), &coder), (DEEPSEEK, deepseek)] {
        let parser = ReplyParser::new(&template(source), "<think>\n").tools(&tools());
        check_if_whole(&parser, &format!("Hm.\n\n{call}\n{call}\n"), &["R:Hm.", "f{}", "f{}"], "R:");
        check_if_whole(&parser, &format!("{call} Wait."), &["f{}", "C: Wait."], "R:");
        check(&parser, &format!("Hm.\n{call} No.\n</think>\n\nHi"), &[&format!("R:Hm.\n{call} No."), "C:Hi"]);
        check(
            &parser,
            &format!("{}</think>{call}", &call[..call.find('f').unwrap()]),
            &[&format!("R:{}", &call[..call.find('f').unwrap()]), "f{}"],
        );
        check(&parser, "Use <tool_call> here.", &["R:Use <tool_call> here."]);
    }
    check_to(ReplyParser::finish_whole, &parser(QWEN), "<think>a\n<tool_call>{\"name\": \"f\"}", &["R:a", "f{}"]);
}

#[test]
fn tagged_calls_are_typed_by_the_tools_schema() {
    let parser = parser(CODER);
    for (name, value, expected) in [
        ("text", "12", r#""12""#),
        ("text", "null", r#""null""#),
        ("text", "\n a \"b\"\n", r#""\n a \"b\"\n""#),
        ("text", "a </tool_call> </parameter> b", r#""a </tool_call> </parameter> b""#),
        ("text", "", r#""""#),
        ("count", "123456789012345678901234567890", "123456789012345678901234567890"),
        ("count", "many", r#""many""#),
        ("flag", "True", "true"),
        ("flag", "false", "false"),
        ("list", r#"['None', "it's", 'a\'"', None]"#, r#"["None", "it's", "a'\"", null]"#),
        ("maybe", "None", "null"),
        ("maybe", "1.50", "1.50"),
        ("place", r#"{"a": [1]}"#, r#"{"a": [1]}"#),
        ("level", "2", "2"),
        ("loop", "2", r#""2""#),
        ("undeclared", "2", r#""2""#),
    ] {
        check(&parser, &tagged(&[(name, value)]), &[&format!("f{{\"{name}\": {expected}}}")]);
    }
    let (call, parsed) = (tagged(&[("text", "a"), ("count", "1")]), r#"f{"text": "a", "count": 1}"#);
    check(&parser, &format!("Sure.\n\n{call}\n{}", tagged(&[])), &["C:Sure.", parsed, "f{}"]);
    check_cuts(&parser, &call);
}

#[test]
fn tagged_calls_may_lack_any_of_their_unnamed_tags() {
    let (parser, call) = (parser(CODER), tagged(&[("text", "a"), ("count", "1")]));
    let parsed = r#"f{"text": "a", "count": 1}"#;
    let optional = ["<tool_call>\n", "</parameter>\n", "</function>\n", "</tool_call>"];
    // Every subset but those with no closing tag at all.
    for omitted in 0..14 {
        let tags = optional.iter().enumerate().filter(|(bit, _)| omitted >> bit & 1 == 1);
        let loose = tags.fold(call.clone(), |text, (_, tag)| text.replace(tag, ""));
        check_to(ReplyParser::finish_whole, &parser, &format!("Sure.\n\n{loose}"), &["C:Sure.", parsed]);
        check(&parser, &format!("{loose}\n{call}"), &[parsed, parsed]);
        check_cuts(&parser, &loose);
    }
    let function = "<function=f><parameter=text>a<parameter=count>1</parameter></function>";
    check(&parser, &format!("<tool_call>{function}{function}</tool_call>"), &[parsed, parsed]);
    check(&parser, &format!("{function}\nDone."), &[parsed, "C:\nDone."]);
    check(&parser, &call.replace("count", "text"), &[r#"f{"text": "1"}"#]);
    check(&parser, &tagged(&[("text", "</function> <parameter=x>")]), &[r#"f{"text": "</function> <parameter=x>"}"#]);
    check(&parser, r#"<tool_call> {"name": "f", "arguments": {"a": 1}}</tool_call>"#, &[r#"f{"a": 1}"#]);
    for text in ["<function=g></function>", "Write <function=f> first.", "<tool_call><function=f><parameter=text>a"] {
        check_is_content(&parser, text);
    }
}

#[test]
fn deepseek_and_kimi_write_sections_of_calls() {
    let deepseek = ["<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>", "<｜tool▁calls▁end｜>"];
    let kimi =
        ["<|tool_calls_section_begin|>", "<|tool_call_begin|>", "<|tool_call_end|>", "<|tool_calls_section_end|>"];
    for (source, [section, open, close, end], body) in [
        (DEEPSEEK, deepseek, "get.it<｜tool▁sep｜>ARGUMENTS"),
        (DEEPSEEK, deepseek, "function<｜tool▁sep｜>get.it\n```json\nARGUMENTS\n```"),
        (KIMI, kimi, "functions.get.it:12<|tool_call_argument_begin|>ARGUMENTS"),
        (KIMI, kimi, " get.it:0 <|tool_call_argument_begin|> ARGUMENTS "),
    ] {
        let (parser, arguments) = (parser(source), format!(r#"{{"a": {{"b": "```{close}"}}}}"#));
        let (head, parsed) = (body, &format!("get.it{arguments}"));
        let body = head.replace("ARGUMENTS", &arguments);
        let call = format!("{open}{body}{close}");
        check(&parser, &format!("Wait. {section}{call}\n{call}{end}"), &["C:Wait. ", parsed, parsed]);
        check(&parser, &format!("{call}{end} Done."), &[parsed, "C: Done."]);
        check(&parser, &format!("{section}{body}{open}{body}{end}"), &[parsed, parsed]);
        check(&parser, &format!("{section}{open}{}{close}", head.replace("ARGUMENTS", "")), &["get.it{}"]);
        check(&parser, &format!("{open}x{call}"), &[&format!("C:{open}x"), parsed]);
        check_if_whole(&parser, &format!("{section}{open}{body}"), &[parsed], "C:");
        check_cuts(&parser, &format!("{section}{call}"));
        for broken in ["", "[1]", "{", "{a}"] {
            check_is_content(&parser, &format!("{section}{open}{}{end}", head.replace("ARGUMENTS", broken)));
        }
    }
}

#[test]
fn calls_in_an_unknown_syntax_stay_content() {
    assert!([QWEN, CODER, DEEPSEEK, KIMI].iter().all(|source| ReplyParser::supports_tools(&template(source))));
    for source in ["{{ messages }}", "<tool_call>f<arg_key>x</arg_key>"] {
        assert!(!ReplyParser::supports_tools(&template(source)));
        check_is_content(&parser(source), r#"<tool_call>{"name": "f"}</tool_call>"#);
    }
}

/// A parser that read its backlog again for each piece would not finish.
#[test]
fn long_runs_of_held_text_are_read_once() {
    let starts = ["", "<think>a", "a", "<tool_call>", "<tool_call>{\"", "<tool_call><function=f><parameter=x>"];
    for parser in [parser(QWEN), parser(CODER)] {
        for (start, piece) in starts.into_iter().zip(["\n", "\n", " ", " ", "</tool_call>", "</tool_call>"]) {
            let parts = parse(&parser, [start].into_iter().chain(std::iter::repeat_n(piece, 100_000)));
            assert!(describe(&parts).concat().ends_with(&piece.repeat(100_000)));
        }
    }
}

#[test]
fn any_text_parses_the_same_wherever_it_is_split_and_loses_nothing() {
    let fragments = [
        "<think>|</think>|<tool_call>|</tool_call>|<tool_|</|<|>|\n| |\"|\\|{|}|é|<function=f>|</function>",
        r#"<parameter=text>|</parameter>|<tool_call>{"name": "f", "arguments": {"text": "|"}}</tool_call>"#,
        "<tool_call><function=f><parameter=text>|</parameter></function></tool_call>|{\"name\": \"f\"}",
        "{\"name\":|<｜tool▁calls▁begin｜>|<｜tool▁call▁begin｜>f<｜tool▁sep｜>|{}|<｜tool▁call▁end｜>|<｜tool▁calls▁end｜>|```",
    ];
    let kimi = ["<|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>", "{}<|tool_call_end|>", "<|tool_call"];
    let fragments: Vec<_> = fragments.iter().flat_map(|line| line.split('|')).chain(kimi).collect();
    let parsers = [
        parser(QWEN),
        parser(QWEN).tools(&[]),
        parser(CODER),
        parser(KIMI),
        ReplyParser::new(&template(QWEN), "<think>\n").tools(&tools()),
        ReplyParser::new(&template(DEEPSEEK), "<think>\n").tools(&tools()),
    ];
    let config =
        ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() };
    let texts = prop::collection::vec(prop::sample::select(fragments), 0..12).prop_map(|pieces| pieces.concat());
    proptest!(config, |(text in texts, cuts: u64, is_whole: bool)| {
        let mut index = 0;
        let pieces: Vec<_> = text.split_inclusive(|_| { index += 1; cuts.rotate_left(index) & 1 == 1 }).collect();
        let finish: Finish = if is_whole { ReplyParser::finish_whole } else { ReplyParser::finish };
        for parser in &parsers {
            let whole = parse_to(finish, parser, [&*text]);
            prop_assert_eq!(&parse_to(finish, parser, pieces.iter().copied()), &whole);
            let kept = describe(&whole).concat();
            // A repeated parameter's first value is dropped, as is the language of a code block.
            if text.matches("<parameter=").count() < 2 && !text.contains("```") {
                prop_assert_eq!(kept.matches('é').count(), text.matches('é').count());
            }
            if !text.contains("think>") && !whole.iter().any(|part| matches!(part, Part::ToolCall(_))) {
                prop_assert_eq!(kept.get(2..).unwrap_or("").trim_start_matches('\n'), text.trim_start_matches('\n'));
            }
        }
    });
}

#[test]
fn the_tiny_models_thinking_and_call_reach_the_parser() {
    let device = common::device();
    let engine = builder(TINY, &device).build().unwrap();
    let parameters = json!({ "type": "object", "properties": { "country": { "type": "string" } } });
    let tools = [json!({ "type": "function", "function": { "name": "get_capital", "parameters": parameters } })];
    let messages = [Message::user("What is the capital of France?")];
    let call = r#"get_capital{"country": "France"}"#;
    for (thinks, expected) in [(true, &["R:Use the tool.", call][..]), (false, &[call])] {
        let options = ChatOptions::new().tools(tools.clone()).variable("enable_thinking", thinks);
        let template = engine.chat_template().unwrap();
        let parser = ReplyParser::new(template, &template.render(&messages, &options).unwrap()).tools(&tools);
        let events = engine.submit(Request::chat_with(messages.clone(), options).temperature(0.0)).unwrap();
        let pieces: Vec<_> = events.map(|event| event.unwrap().text().to_owned()).collect();
        assert_eq!(describe(&parse(&parser, pieces.iter().map(String::as_str))), expected);
    }
}

#[test]
#[ignore = "needs ../shared/checkpoints"]
fn qwens_templates_write_a_parsed_reply_back_as_it_was() {
    let arguments = json!({
        "text": " 1\n</tool_call>\n", "count": 3, "flag": true, "list": ["it's", 2, null], "maybe": null,
        "place": { "city": "北京" },
    });
    let call = json!({ "function": { "name": "f", "arguments": arguments } });
    let (tokenizer, question) = (qwen_tokenizer(), Message::user("Is <think> a tag?"));
    for (name, thinks) in [
        ("qwen3", true),
        ("qwen3-first-release", true),
        ("qwen3-thinking-2507", true),
        ("qwen3-instruct-2507", false),
        ("qwen3-coder", false),
        ("qwen3-coder-early", false),
    ] {
        let template = template(&fs::read_to_string(released(&format!("templates/{name}.jinja"))).unwrap());
        assert!(ReplyParser::supports_tools(&template));
        for (content, calls, is_enabled) in [("Yes.\n", 0, true), ("", 1, true), ("Wait.\n", 2, true), ("No", 1, false)]
        {
            let options = ChatOptions::new().tools(tools()).variable("enable_thinking", is_enabled);
            let prompt = template.render(std::slice::from_ref(&question), &options).unwrap();
            let write = |reasoning: &str, content: &str, calls: Vec<Value>| {
                let reply = json!({ "role": "assistant", "reasoning_content": reasoning, "content": content, "tool_calls": calls });
                let messages = [question.clone(), serde_json::from_value(reply).unwrap()];
                let all = template.render(&messages, &options.clone().add_generation_prompt(false)).unwrap();
                all.strip_prefix(&prompt).unwrap().strip_suffix("<|im_end|>\n").unwrap().to_owned()
            };
            let reasoning = if thinks && is_enabled { "Hm.\n\nSo. " } else { "" };
            let text = write(reasoning, content, vec![call.clone(); calls]);

            // Token by token, as the engine's events have it.
            let mut decoder = tokenizer.decoder();
            let pieces = tokenizer.encode_chat(&text).unwrap().into_iter().map(|id| decoder.push(id).unwrap());
            let pieces: Vec<_> = pieces.collect();
            let parser = ReplyParser::new(&template, &prompt).tools(&tools());
            let (mut thought, mut said, mut called) = (String::new(), String::new(), Vec::new());
            for part in parse(&parser, pieces.iter().map(String::as_str)) {
                match part {
                    Part::Reasoning(text) => thought += &text,
                    Part::Content(text) => said += &text,
                    Part::ToolCall(call) => {
                        assert_eq!(call.arguments().parse::<Value>().unwrap(), arguments, "{name}");
                        called.push(json!({ "function": { "name": call.name(), "arguments": call.arguments() } }));
                    }
                    _ => unreachable!(),
                }
            }
            assert_eq!((&*thought, said.trim(), called.len()), (reasoning, content.trim(), calls), "{name}");
            assert_eq!(write(&thought, &said, called), text, "{name}");
        }
    }
}
