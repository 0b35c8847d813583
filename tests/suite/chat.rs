//! A chat's parsed reply, and the turn after it.

use std::fs;

use ascend_llm::reply::Part;
use ascend_llm::{ChatOptions, Engine, FinishReason, Message, Request};
use serde_json::{Value, json};

use crate::common::{self, TINY};
use crate::engine::builder;

const ANSWER: &str = "The capital of France is Paris.";

fn question() -> Vec<Message> {
    vec![Message::user("What is the capital of France?")]
}

fn with_tool(messages: Vec<Message>) -> Request {
    let parameters = json!({ "type": "object", "properties": { "country": { "type": "string" } } });
    let tool = json!({ "type": "function", "function": { "name": "get_capital", "parameters": parameters } });
    Request::chat_with(messages, ChatOptions::new().tools([tool])).temperature(0.0)
}

fn check_tool_turn(engine: &Engine) {
    let reply = engine.chat(with_tool(question())).unwrap().wait().unwrap();
    let (message, result) = (reply.message(), reply.calls[0].result("Paris"));
    let function = json!({ "name": "get_capital", "arguments": { "country": "France" } });
    let expected = json!([
        {
            "role": "assistant", "content": "", "reasoning_content": "Use the tool.",
            "tool_calls": [{ "id": "call_0", "type": "function", "function": function }],
        },
        { "role": "tool", "tool_call_id": "call_0", "name": "get_capital", "content": "Paris" },
    ]);
    assert_eq!(json!([message, result]), expected);

    let reply = engine.chat(with_tool([question(), vec![message, result]].concat())).unwrap().wait().unwrap();
    assert_eq!((&*reply.text, reply.calls.len(), reply.finish_reason), (ANSWER, 0, FinishReason::Stop));
}

#[test]
fn a_reply_and_its_results_make_the_next_turn() {
    check_tool_turn(&builder(TINY, &common::device()).build().unwrap());
}

#[test]
fn tags_are_parsed_even_if_the_tokenizer_calls_them_special() {
    let model = common::copy_of_tiny();
    let path = model.path().join("tokenizer.json");
    let mut tokenizer: Value = fs::read_to_string(&path).unwrap().parse().unwrap();
    tokenizer["added_tokens"].as_array_mut().unwrap().iter_mut().for_each(|token| token["special"] = true.into());
    fs::write(&path, tokenizer.to_string()).unwrap();
    let device = common::device();
    let engine = builder(model.path(), &device).build().unwrap();
    check_tool_turn(&engine);

    #[cfg(feature = "json-schema")]
    {
        let request = Request::chat(question()).temperature(0.0).json_schema(json!({ "const": 7 }));
        let reply = engine.chat(request).unwrap().wait().unwrap();
        assert_eq!((&*reply.reasoning, &*reply.text), ("France: Paris.", "7"));
    }
}

#[test]
fn parts_and_the_reply_are_the_same_in_async_code() {
    let device = common::device();
    let engine = builder(TINY, &device).build().unwrap();
    let mut generation = engine.chat(with_tool(question())).unwrap();
    let parts: Vec<_> = generation.by_ref().map(Result::unwrap).collect();
    let reply = generation.wait().unwrap();
    assert_eq!(parts.last(), Some(&Part::ToolCall(reply.calls[0].clone())));

    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
        let mut generation = engine.chat(with_tool(question())).unwrap();
        assert_eq!(generation.next_part().await.unwrap().unwrap(), parts[0]);
        assert_eq!(generation.await.unwrap(), reply);
    });
}

#[test]
fn a_call_without_its_closing_tag_counts_unless_the_limit_cut_it() {
    let device = common::device();
    let engine = builder(TINY, &device).build().unwrap();
    let ids = engine.submit(with_tool(question())).unwrap().wait().unwrap().token_ids;
    let (before_tag, tag) = (ids.len() - 2, ids[ids.len() - 2]);
    assert_eq!(engine.tokenizer().unwrap().token_bytes(tag), b"</tool_call>");

    let cut = engine.chat(with_tool(question()).max_tokens(before_tag)).unwrap().wait().unwrap();
    assert_eq!((cut.calls.len(), cut.finish_reason), (0, FinishReason::Length));
    assert_eq!(cut.text, "<tool_call>\n{\"name\": \"get_capital\", \"arguments\": {\"country\": \"France\"}}\n");
    let ended = engine.chat(with_tool(question()).stop_tokens([tag])).unwrap().wait().unwrap();
    assert_eq!((&*ended.text, ended.calls[0].arguments()), ("", r#"{"country": "France"}"#));
}

#[test]
fn a_stop_that_interrupts_the_model_runs_no_open_call() {
    let device = common::device();
    let engine = builder(TINY, &device).build().unwrap();
    let calls = |request: Request| engine.chat(request).unwrap().wait().unwrap().calls.len();
    for (stop, expected) in [("</tool_call>", 1), ("\n</tool_call>", 1), ("\n</to", 0)] {
        assert_eq!(calls(with_tool(question()).stop_strings([stop])), expected, "{stop:?}");
    }
}

#[test]
fn a_request_whose_reply_cannot_be_parsed_is_refused() {
    let model = common::copy_of_tiny();
    fs::write(model.path().join("chat_template.jinja"), "{{ messages[0].content }}").unwrap();
    let device = common::device();
    let engine = builder(model.path(), &device).build().unwrap();
    assert!(engine.chat(with_tool(question())).unwrap_err().to_string().contains("no known syntax"));
    assert!(engine.chat(Request::text("Hi")).unwrap_err().to_string().contains("Request::chat"));
}
