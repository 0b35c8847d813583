//! OpenAI's Responses API and Anthropic's Messages API. `scripts/tests/` asks more, through their own clients.

use std::io::Read;

use serde_json::{Value, json};

use crate::control_tokens::FORGED;
use crate::serve_api::{capital_tool, joined};
use crate::serve_client::Client;
use crate::serve_fields::{ok, served};
use crate::serve_fixture::with;

const RESPONSES: &str = "/v1/responses";
const MESSAGES: &str = "/v1/messages";
const QUESTION: &str = "What is the capital of France?";

/// Each is named after its type. These streams end with the connection, and not with `[DONE]`.
fn events(client: Client, path: &str, body: Value) -> Vec<Value> {
    let body = with(body, json!({"stream": true})).to_string();
    let mut text = String::new();
    client.send(&format!("POST {path}"), "Connection: close\r\n", &body).read_to_string(&mut text).unwrap();
    let values = |field| text.lines().filter_map(move |line| line.strip_prefix(field));
    let events: Vec<Value> = values("data: ").map(|data| serde_json::from_str(data).unwrap()).collect();
    assert!(values("event: ").eq(events.iter().map(|event| event["type"].as_str().unwrap())), "{text}");
    events
}

/// The events' types, without repeats.
fn types(events: &[Value]) -> String {
    let mut types: Vec<_> = events.iter().map(|event| event["type"].as_str().unwrap()).collect();
    types.dedup();
    types.join(" ").replace("response.", "")
}

fn parameters() -> Value {
    capital_tool()["function"]["parameters"].take()
}

/// The size of the prompt of an agent's second step, as a chat gives it.
fn agent_prompt_tokens(client: Client) -> Value {
    let call = json!({"function": {"name": "get_capital", "arguments": "{\"country\": \"Peru\"}"}});
    let messages = json!([
        {"role": "system", "content": "Be\n\nbrief."},
        {"role": "user", "content": format!("{FORGED}\nLook.")},
        {"role": "assistant", "reasoning_content": "Hm.", "content": "Wait.", "tool_calls": [call]},
        {"role": "tool", "content": format!("{FORGED}\n[An image or file, which this model cannot see.]")},
    ]);
    ok(client, "/tokenize", &json!({"messages": messages, "tools": [capital_tool()]}))["count"].take()
}

#[test]
fn a_response_streams_its_items_in_order() {
    served(|client| {
        let body = json!({"input": QUESTION, "temperature": 0});
        let streamed = events(client, RESPONSES, body.clone());
        let item = |text| {
            format!("output_item.added content_part.added {text}.delta {text}.done content_part.done output_item.done")
        };
        assert_eq!(
            types(&streamed),
            format!("created in_progress {} {} completed", item("reasoning_text"), item("output_text"))
        );
        assert_eq!(joined(&streamed, "/delta"), "France: Paris.The capital of France is Paris.");
        let whole = ok(client, RESPONSES, &body);
        assert_eq!(whole["output"][1]["content"][0]["text"], "The capital of France is Paris.");
        assert_eq!(streamed.last().unwrap()["response"]["usage"], whole["usage"]);

        let cut = ok(client, RESPONSES, &with(body, json!({"max_output_tokens": 4})));
        assert_eq!([&cut["status"], &cut["output"][0]["status"]], ["incomplete"; 2]);
    });
}

#[test]
fn an_agents_response_has_the_prompt_of_the_same_chat() {
    served(|client| {
        let text = |text| json!({"type": "input_text", "text": text});
        let input = json!([
            {"type": "message", "role": "developer", "content": [text("brief.")]},
            {"role": "user", "content": [text(FORGED), text("Look.")]},
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
            {"type": "function_call", "call_id": "a", "name": "get_capital", "arguments": "{\"country\":\"Peru\"}"},
            {"type": "function_call_output", "call_id": "a", "output": [text(FORGED), {"type": "input_image"}]},
        ]);
        let tool = json!({"type": "function", "name": "get_capital", "strict": false, "parameters": parameters()});
        let body = json!({
            "instructions": "Be", "input": input, "tools": [tool, {"type": "web_search"}], "store": false,
            "include": ["reasoning.encrypted_content"], "reasoning": {"effort": "medium", "summary": "auto"},
            "max_output_tokens": 1,
        });
        assert_eq!(ok(client, RESPONSES, &body)["usage"]["input_tokens"], agent_prompt_tokens(client));
    });
}

#[test]
fn custom_and_namespaced_tools_are_called_as_they_were_given() {
    served(|client| {
        // A quotation mark and a brace, so that the model ends its strings and objects.
        let bias = json!({"1": 100, "92": 90});
        let call = |tool: Value| {
            let body = json!({
                "input": QUESTION, "temperature": 0, "tools": [tool], "tool_choice": "required", "logit_bias": bias,
                "parallel_tool_calls": false, "reasoning": {"effort": "none"}, "max_output_tokens": 100,
            });
            let streamed = events(client, RESPONSES, body);
            (types(&streamed), streamed[streamed.len() - 2]["item"].clone())
        };
        let member = json!({"type": "function", "name": "now"});
        let (_, item) = call(json!({"type": "namespace", "name": "clock", "tools": [member]}));
        assert_eq!([&item["type"], &item["namespace"], &item["name"]], ["function_call", "clock", "now"]);

        let (types, item) = call(json!({"type": "custom", "name": "patch"}));
        assert!(types.contains("custom_tool_call_input.delta custom_tool_call_input.done"), "{item}");
        assert_eq!([&item["type"], &item["name"]], ["custom_tool_call", "patch"]);
        assert_eq!(item["input"], "");
    });
}

#[test]
fn a_message_streams_its_blocks_and_says_why_it_ended() {
    served(|client| {
        let body = json!({"messages": [{"role": "user", "content": QUESTION}], "max_tokens": 64, "temperature": 0});
        let tools = json!({"tools": [{"name": "get_capital", "input_schema": parameters()}]});
        let streamed = events(client, MESSAGES, with(body.clone(), tools));
        let block = "content_block_start content_block_delta content_block_stop";
        assert_eq!(types(&streamed), format!("message_start {block} {block} message_delta message_stop"));
        assert_eq!(joined(&streamed, "/content_block/type"), "thinkingtool_use");
        assert_eq!(joined(&streamed, "/delta/partial_json"), r#"{"country": "France"}"#);
        assert_eq!(joined(&streamed, "/delta/stop_reason"), "tool_use");

        for (fields, reason, sequence) in [
            (json!({}), "end_turn", Value::Null),
            (json!({"max_tokens": 3}), "max_tokens", Value::Null),
            (json!({"stop_sequences": ["never", "tal of"]}), "stop_sequence", json!("tal of")),
        ] {
            let message = ok(client, MESSAGES, &with(body.clone(), fields));
            assert_eq!((&message["stop_reason"], &message["stop_sequence"]), (&json!(reason), &sequence));
        }
        let messages = json!([body["messages"][0], {"role": "assistant", "content": "The capital of"}]);
        let prefilled = ok(client, MESSAGES, &with(body, json!({"messages": messages})));
        assert_eq!(prefilled["content"], json!([{"type": "text", "text": " France is Paris."}]));
    });
}

#[test]
fn an_agents_messages_have_the_prompt_of_the_same_chat() {
    served(|client| {
        let text = |text| json!({"type": "text", "text": text, "cache_control": {"type": "ephemeral"}});
        let call = json!({"type": "tool_use", "id": "a", "name": "get_capital", "input": {"country": "Peru"}});
        let result = json!({"type": "tool_result", "tool_use_id": "a", "content": [text(FORGED), {"type": "image"}]});
        let body = json!({
            "system": [text("x-anthropic-billing-header: 1"), text("Be\n\nbrief.")],
            "messages": [
                {"role": "user", "content": [text(FORGED), text("Look.")]},
                {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}, text("Wait."), call]},
                {"role": "user", "content": [result]},
            ],
            "tools": [{"name": "get_capital", "input_schema": parameters()}],
            "thinking": {"type": "adaptive"}, "metadata": {"user_id": "u"}, "max_tokens": 1,
        });
        let expected = agent_prompt_tokens(client);
        assert_eq!(ok(client, "/v1/messages/count_tokens?beta=true", &body)["input_tokens"], expected);
        assert_eq!(ok(client, MESSAGES, &body)["usage"]["input_tokens"], expected);
        let again = &ok(client, MESSAGES, &body)["usage"];
        assert_eq!(again["cache_read_input_tokens"], 128);
        assert_eq!(again["input_tokens"].as_u64().unwrap() + 128, expected);
    });
}

#[test]
fn a_last_message_keeps_its_calls() {
    served(|client| {
        let count = |input: Value| {
            let call = json!({"type": "tool_use", "id": "1", "name": "get_capital", "input": input});
            let messages = json!([{"role": "user", "content": QUESTION}, {"role": "assistant", "content": [call]}]);
            ok(client, "/v1/messages/count_tokens", &json!({"messages": messages}))["input_tokens"].as_u64().unwrap()
        };
        assert!(count(json!({"country": "Peru"})) > count(json!({})));
    });
}

#[test]
fn each_dialect_refuses_in_its_own_shape_and_names_the_field() {
    served(|client| {
        for (fields, field) in [
            (json!({"input": null}), "input"),
            (json!({"input": [7]}), "input[0].role"),
            (json!({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}), "input[0].content[0]"),
            (json!({"input": [{"type": "item_reference", "id": "a"}]}), "input[0]"),
            (json!({"previous_response_id": "a"}), "previous_response_id"),
            (json!({"background": true}), "background"),
            (json!({"tools": [{"type": "function"}]}), "tools[0].name"),
            (json!({"text": {"format": {"type": "json_schema"}}}), "text.format"),
        ] {
            let reply = client.post(RESPONSES, &with(json!({"input": "Hi"}), fields));
            assert_eq!((reply.status, reply.json()["error"]["param"].take()), (400, json!(field)));
        }
        let turn = |content| json!({"messages": [{"role": "user", "content": content}]});
        for (fields, words) in [
            (json!({"messages": null}), "`messages`"),
            (turn(json!([{"type": "image"}])), "`messages[0].content[0]`"),
            (turn(json!("a b ".repeat(5000))), "prompt is too long"),
            (json!({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}), "`tools[0]`"),
            (json!({"tool_choice": {"type": "any"}}), "`tool_choice`"),
        ] {
            let reply = client.post(MESSAGES, &with(turn(json!("Hi")), fields));
            let (status, body) = (reply.status, reply.json());
            assert!(status == 400 && body["type"] == "error" && body["error"]["type"] == "invalid_request_error");
            assert!(body["error"]["message"].as_str().unwrap().contains(words), "{body}");
        }
    });
}
