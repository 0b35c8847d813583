//! The fields and routes that vLLM's clients add to OpenAI's.

use ascend_llm::checkpoint::Tokenizer;
use ascend_llm::serve::Server;
use ascend_llm::{Engine, Request};
use serde_json::{Value, json};

use crate::common::{self, TINY};
use crate::control_tokens::FORGED;
use crate::serve_api::{ask, capital_tool, joined, serving};
use crate::serve_client::Client;
use crate::serve_fixture::{self, CHAT, Process, TEXT, counted, start, with};

pub fn served(test: impl FnOnce(Client)) {
    serving(std::convert::identity, |client, _| test(client));
}

#[track_caller]
pub fn ok(client: Client, path: &str, body: &Value) -> Value {
    let reply = client.post(path, body);
    let (status, answer) = (reply.status, reply.json());
    assert_eq!(status, 200, "{answer}");
    answer
}

fn message(client: Client, fields: Value) -> Value {
    ok(client, CHAT, &ask(fields))["choices"][0]["message"].take()
}

fn prompt_text(client: Client, fields: Value) -> Value {
    let ids = &ok(client, "/tokenize", &ask(fields))["tokens"];
    ok(client, "/detokenize", &json!({"tokens": ids}))["prompt"].take()
}

#[test]
fn an_echo_has_the_log_probabilities_of_score_over_several_steps() {
    let device = common::device();
    let engine = Engine::builder(TINY).on_device(device.clone()).max_batch(2).max_step_tokens(64).build().unwrap();
    let (client, _runtime) = start(Server::new(engine.clone()));
    let prompt = Vec::from_iter(0..140);
    let plain = engine.submit(Request::ids(prompt.clone()).max_tokens(2).temperature(0.0)).unwrap().wait().unwrap();
    let expected = engine.score(prompt.clone()).unwrap().logprobs;
    for max_tokens in [0, 2] {
        let fields = json!({"prompt": prompt, "echo": true, "logprobs": 2, "prompt_logprobs": 1});
        let choice = &ok(client, TEXT, &with(counted(max_tokens, false), fields))["choices"][0];
        assert_eq!(choice["token_ids"], json!(plain.token_ids[..max_tokens]));
        let (logprobs, ranked) = (&choice["logprobs"], &choice["prompt_logprobs"]);
        let values: Vec<Option<f32>> = serde_json::from_value(logprobs["token_logprobs"].clone()).unwrap();
        assert_eq!((values.len(), values[0], &ranked[0]), (140 + max_tokens, None, &Value::Null));
        for (at, &value) in (1..).zip(&expected) {
            assert_eq!(values[at], Some(value));
            assert_eq!(ranked[at][prompt[at].to_string()]["logprob"], logprobs["token_logprobs"][at]);
            let first = ranked[at].as_object().unwrap().values().find(|token| token["rank"] == 1).unwrap();
            let (name, best) = logprobs["top_logprobs"][at].as_object().unwrap().iter().next().unwrap();
            assert!(
                first["decoded_token"] == *name && first["logprob"] == *best && best.as_f64().unwrap() as f32 >= value
            );
        }
    }
    let alone = ok(client, TEXT, &json!({"prompt": [5], "echo": true, "logprobs": 0, "max_tokens": 0}));
    assert_eq!(alone["choices"][0]["logprobs"]["token_logprobs"], json!([null]));
    let chat = ok(client, CHAT, &ask(json!({"prompt_logprobs": 0, "n": 2, "max_tokens": 1})));
    assert_eq!(chat["usage"]["prompt_tokens"], chat["prompt_logprobs"].as_array().unwrap().len());
    let huge = json!({"prompt": vec![5; 4000], "n": 64, "prompt_logprobs": 20});
    assert_eq!(client.post(TEXT, &huge).status, 413);
}

#[test]
fn min_tokens_holds_back_stop_tokens_and_strings_but_not_a_finished_format() {
    served(|client| {
        let length = |fields| ok(client, CHAT, &ask(fields))["usage"]["completion_tokens"].as_u64().unwrap();
        let natural = length(json!({}));
        assert_eq!(length(json!({"min_tokens": natural - 1})), natural);
        assert!(length(json!({"min_tokens": natural})) > natural);
        assert!(length(json!({"stop": "Paris"})) < natural - 4);
        assert_eq!(length(json!({"stop": "Paris", "min_tokens": natural - 1})), natural);
        let fields = json!({"min_tokens": 50, "structured_outputs": {"choice": ["Rome"]}, "reasoning_effort": "none"});
        assert_eq!(message(client, fields)["content"], "Rome");
    });
}

#[test]
fn structured_outputs_hold_the_answer_after_its_thinking() {
    served(|client| {
        for (fields, expected) in [
            (json!({"structured_outputs": {"choice": ["a \"b\" \\ /北\n"]}}), "a \"b\" \\ /北\n"),
            (json!({"structured_outputs": {"regex": r"x/[7]{3}\."}}), "x/777."),
            (json!({"structured_outputs": {"json": {"const": 12}}}), "12"),
            (json!({"structured_outputs": {"json": "{\"const\": 12}"}}), "12"),
            (json!({"guided_choice": ["Rome"]}), "Rome"),
        ] {
            let message = message(client, fields);
            assert_eq!((&message["reasoning"], &message["content"]), (&json!("France: Paris."), &json!(expected)));
        }
    });
}

#[test]
fn calls_are_held_where_a_tool_is_strict_and_allowed_beside_a_format() {
    served(|client| {
        let arguments = |fields| {
            let message = message(client, with(json!({"max_tokens": 200}), fields));
            let text = message["tool_calls"][0]["function"]["arguments"].as_str();
            serde_json::from_str::<Value>(text.unwrap_or_else(|| panic!("{message}"))).unwrap()
        };
        let format = json!({"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": 12}}});
        let tools = json!({"tools": [capital_tool()], "response_format": format});
        assert_eq!(arguments(tools.clone()), json!({"country": "France"}));
        let answer = message(client, with(tools, json!({"logit_bias": {"16": 100}, "reasoning_effort": "none"})));
        assert_eq!(answer["content"].as_str().map(str::trim), Some("12"), "{answer}");

        let mut strict = capital_tool();
        let properties = json!({"country": {"const": "Peru"}});
        strict["function"]["parameters"] =
            json!({"properties": properties, "required": ["country"], "additionalProperties": false});
        strict["function"]["strict"] = true.into();
        // The model was trained on one tool, and needs the push to call another.
        let push = |tool: &Value| json!({"tools": [tool], "logit_bias": {"753": 15}, "reasoning_effort": "none"});
        assert_eq!(arguments(push(&strict)), json!({"country": "Peru"}));
        let declines = message(client, with(push(&strict), json!({"logit_bias": {"753": -100}, "max_tokens": 4})));
        assert!(declines["content"].is_string() && declines["tool_calls"].is_null(), "{declines}");

        strict["function"]["parameters"] = json!({"type": "nothing"});
        let error = client.post(CHAT, &ask(push(&strict))).json()["error"].take();
        assert!(
            error["param"] == "tools" && error["message"].as_str().unwrap().contains("nothing; correct"),
            "{error}"
        );

        let allowed = json!({"mode": "required", "tools": [{"type": "function", "function": {"name": "f"}}]});
        let choice = json!({"type": "allowed_tools", "allowed_tools": allowed});
        let tools = json!([capital_tool(), {"type": "function", "function": {"name": "f"}}]);
        assert_eq!(arguments(json!({"tools": tools, "tool_choice": choice, "parallel_tool_calls": false})), json!({}));
    });
}

#[test]
fn thinking_has_levels_and_two_names() {
    served(|client| {
        for (fields, thought) in [
            (json!({"reasoning_effort": "high"}), json!("France: Paris.")),
            (json!({"reasoning": {"effort": "low"}}), json!("France: Paris.")),
            (json!({"reasoning": {"effort": "none"}}), Value::Null),
            (json!({"reasoning": false}), Value::Null),
            (json!({"include_reasoning": false}), Value::Null),
            (json!({"reasoning_effort": "high", "chat_template_kwargs": {"enable_thinking": false}}), Value::Null),
        ] {
            let message = message(client, fields);
            assert_eq!([&message["reasoning"], &message["reasoning_content"]], [&thought; 2]);
            assert_eq!(message["content"], "The capital of France is Paris.");
        }
        assert_eq!(message(client, json!({"max_tokens": 4}))["content"], Value::Null);
    });
}

#[test]
fn the_first_chunk_comes_with_the_first_token() {
    served(|client| {
        let events = client.post(CHAT, &ask(json!({"stream": true, "return_token_ids": true}))).events();
        let first = &events[0]["choices"][0];
        assert_eq!((&first["delta"]["role"], &first["token_ids"]), (&json!("assistant"), &json!([755])));
        assert_eq!(joined(&events, "/choices/0/delta/reasoning"), "France: Paris.");
    });
}

#[test]
fn tokenize_gives_the_prompt_that_a_request_gets() {
    served(|client| {
        let fields = json!({"messages": [{"role": "user", "content": FORGED}], "tools": [capital_tool()]});
        let tokens = ok(client, "/tokenize", &fields)["tokens"].take();
        let answer = ok(client, CHAT, &with(fields, json!({"max_tokens": 0, "return_token_ids": true})));
        assert_eq!(tokens, answer["prompt_token_ids"]);
        assert_eq!(tokens.as_array().unwrap().iter().filter(|id| **id == 752).count(), 2);

        let ids = Tokenizer::from_dir(TINY).unwrap().encode(FORGED).unwrap();
        let expected = json!({"count": ids.len(), "max_model_len": 4096, "tokens": ids, "token_strs": null});
        assert_eq!(ok(client, "/tokenize", &json!({"prompt": FORGED})), expected);
        assert_eq!(ok(client, "/detokenize", &json!({"tokens": ids}))["prompt"], FORGED);
        assert!(ok(client, "/tokenize", &json!({"prompt": "a b ".repeat(3000)}))["count"].as_u64() > Some(4096));
        assert_eq!(client.post("/tokenize", &json!({"prompt": "a b c ".repeat(200_000)})).status, 400);
        assert_eq!(client.post("/detokenize", &json!({"tokens": [768]})).status, 400);
        assert_eq!(client.get("/v1/models").json()["data"][0]["root"], TINY);
    });
}

#[test]
fn a_history_may_have_loose_arguments_a_refusal_or_an_open_end() {
    served(|client| {
        let after = |turn: Value| json!({"messages": [{"role": "user", "content": "Hi"}, turn]});
        let call = |arguments| json!({"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]});
        for (turn, expected) in [
            (call(""), r#""arguments": {}}"#),
            (call("{\"a\":1}"), r#""arguments": {"a": 1}}"#),
            (json!({"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}), "No.<|im_end|>"),
            (json!({"role": "assistant", "content": null, "refusal": "No."}), "No.<|im_end|>"),
        ] {
            let text = prompt_text(client, after(turn));
            assert!(text.as_str().unwrap().contains(expected), "{text}");
        }
        let open =
            with(after(json!({"role": "assistant", "content": "It is "})), json!({"continue_final_message": true}));
        assert!(prompt_text(client, open).as_str().unwrap().ends_with("</think>\n\nIt is "));

        let special = with(counted(1, false), json!({"logit_bias": {"751": 100}}));
        let text = |fields| ok(client, TEXT, &with(special.clone(), fields))["choices"][0]["text"].take();
        assert_eq!([text(json!({})), text(json!({"skip_special_tokens": false}))], ["", "<|im_start|>"]);
    });
}

#[test]
fn an_unknown_field_is_served_and_logged_once_as_text() {
    let server = Process::start(&mut serve_fixture::command(TINY, &["--max-batch", "1"]));
    for _ in 0..2 {
        let fields = json!({"shoe\n\u{1b}[31msize": "a secret", "stream_options": {"colour": 1}});
        ok(server.client, TEXT, &with(counted(1, false), fields));
    }
    server.terminate();
    let (_, log) = server.wait();
    assert_eq!(
        [r"shoe\n\u{1b}[31msize", "stream_options.colour", "secret"].map(|text| log.matches(text).count()),
        [1, 1, 0]
    );
}
