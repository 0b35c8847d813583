//! What the server answers. `scripts/tests/test_openai_client.py` asks more, through OpenAI's own client.

use std::collections::HashSet;
use std::io::Write;

use ascend_llm::checkpoint::Tokenizer;
use ascend_llm::serve::Server;
use ascend_llm::{Engine, Request};
use serde_json::{Value, json};

use crate::cli::{self, Run};
use crate::common::{self, TINY};
use crate::serve_client::{Client, Reply};
use crate::serve_fixture::{self, CHAT, Process, TEXT, counted, start, with};

pub fn serving(adjust: impl FnOnce(Server) -> Server, test: impl FnOnce(Client, &Engine)) {
    let device = common::device();
    let engine = Engine::builder(TINY).on_device(device.clone()).max_batch(4).max_queue(4).build().unwrap();
    let (client, _runtime) = start(adjust(Server::new(engine.clone())));
    test(client, &engine);
}

pub fn ask(fields: Value) -> Value {
    let messages = json!([{"role": "user", "content": "What is the capital of France?"}]);
    with(json!({"messages": messages, "temperature": 0, "max_tokens": 64}), fields)
}

pub fn capital_tool() -> Value {
    let parameters = json!({"type": "object", "properties": {"country": {"type": "string"}}});
    json!({"type": "function", "function": {"name": "get_capital", "parameters": parameters}})
}

pub fn joined(events: &[Value], pointer: &str) -> String {
    events.iter().filter_map(|event| event.pointer(pointer)?.as_str()).collect()
}

#[test]
fn a_chat_has_its_thinking_and_calls_apart_whole_and_streamed() {
    serving(std::convert::identity, |client, _| {
        let answer = client.post(CHAT, &ask(json!({}))).json();
        let (content, thought) = ("The capital of France is Paris.", "France: Paris.");
        let expected =
            json!({"role": "assistant", "content": content, "reasoning": thought, "reasoning_content": thought});
        assert_eq!(
            answer["choices"],
            json!([{"index": 0, "message": expected, "logprobs": null, "finish_reason": "stop"}])
        );

        let streamed = client.post(CHAT, &ask(json!({"stream": true, "stream_options": {"include_usage": true}})));
        assert!(streamed.head.contains("content-type: text/event-stream"));
        let events = streamed.events();
        for field in ["role", "content", "reasoning_content"] {
            assert_eq!(joined(&events, &format!("/choices/0/delta/{field}")), expected[field]);
        }
        assert_eq!(joined(&events, "/choices/0/finish_reason"), "stop");
        let last = events.last().unwrap();
        assert_eq!((&last["choices"], &last["usage"]), (&json!([]), &answer["usage"]));

        let choice = &client.post(CHAT, &ask(json!({"tools": [capital_tool()]}))).json()["choices"][0];
        assert_eq!((&choice["finish_reason"], &choice["message"]["content"]), (&json!("tool_calls"), &Value::Null));
        let function = json!({"name": "get_capital", "arguments": r#"{"country": "France"}"#});
        assert_eq!(choice["message"]["tool_calls"][0]["function"], function);
    });
}

#[test]
fn completions_are_the_librarys_with_a_seed_for_each_choice() {
    serving(std::convert::identity, |client, engine| {
        let fields = json!({"prompt": [[5, 6], [7]], "n": 3, "temperature": 5, "top_k": -1, "top_p": 1, "seed": -3});
        let body = with(counted(8, false), fields);
        let answer = client.post(TEXT, &body).json();
        assert_eq!(answer["choices"], client.post(TEXT, &body).json()["choices"]);
        let choices = answer["choices"].as_array().unwrap();
        assert_eq!(choices.iter().map(|choice| &choice["token_ids"]).collect::<HashSet<_>>().len(), 6);
        assert_eq!((&choices[3]["index"], &choices[3]["prompt_token_ids"]), (&json!(3), &json!([7])));
        assert_eq!((&answer["usage"]["prompt_tokens"], &answer["usage"]["total_tokens"]), (&json!(3), &json!(51)));

        let request = Request::ids([5, 6]).max_tokens(8).ignore_eos(true).temperature(5.0).top_k(0).top_p(1.0);
        let expected = engine.submit(request.seed((-3i64).cast_unsigned())).unwrap().wait().unwrap();
        assert_eq!(
            (&choices[0]["token_ids"], &choices[0]["text"]),
            (&json!(expected.token_ids), &json!(expected.text))
        );
    });
}

#[test]
fn each_choice_follows_the_schema_on_its_own_and_a_count_may_have_a_point() {
    serving(std::convert::identity, |client, _| {
        let words = ["one", "two", "three", "four"];
        let format = json!({"type": "json_schema", "json_schema": {"name": "x", "schema": {"enum": words}}});
        let fields = json!({"prompt": [5], "n": 8.0, "max_tokens": 16.0, "temperature": 100, "top_k": 0, "seed": 1});
        let answer = client.post(TEXT, &with(fields, json!({"response_format": format}))).json();
        let word = |choice: &Value| serde_json::from_str::<String>(choice["text"].as_str().unwrap()).unwrap();
        let chosen: Vec<_> = answer["choices"].as_array().unwrap().iter().map(word).collect();
        assert!(chosen.len() == 8 && chosen.iter().all(|word| words.contains(&word.as_str())), "{chosen:?}");
        assert!(chosen.iter().any(|word| *word != chosen[0]), "{chosen:?}");
    });
}

#[test]
fn usage_and_metrics_count_tokens_and_prefix_hits() {
    serving(std::convert::identity, |client, _| {
        let body = with(counted(3, false), json!({"prompt": Vec::from_iter(0..130)}));
        let cached = || client.post(TEXT, &body).json()["usage"]["prompt_tokens_details"]["cached_tokens"].clone();
        assert_eq!([cached(), cached()], [0, 128]);
        client.wait_for_load(0, 0);
        for (name, expected) in [
            ("prefix_cache_hits_total", 128.0),
            ("prompt_tokens_total", 260.0),
            ("generation_tokens_total", 6.0),
            ("time_to_first_token_seconds_count", 2.0),
            ("time_per_output_token_seconds_count", 4.0),
            ("kv_cache_cached_blocks", 1.0),
            ("http_responses_total{status=\"200\"}", 2.0),
        ] {
            assert_eq!(client.metric(name), expected, "{name}");
        }
    });
}

#[test]
fn a_bad_request_is_refused_with_its_field_named() {
    serving(
        |server| server.model_name("a/b"),
        |client, _| {
            let schema = |schema| json!({"type": "json_schema", "json_schema": {"name": "x", "schema": schema}});
            let turn = |role, content| json!({"messages": [{"role": role, "content": content}]});
            let chats = [
                (json!({"temperature": -1}), "temperature"),
                (json!({"temperature": "hot"}), "temperature"),
                (json!({"min_tokens": 65}), "min_tokens"),
                (json!({"modalities": ["audio"]}), "modalities"),
                (json!({"reasoning_effort": "great"}), "reasoning_effort"),
                (json!({"n": 0}), "n"),
                (json!({"n": 9}), "n"),
                (json!({"stop": ["a", 1]}), "stop[1]"),
                (json!({"stop": [""]}), "stop"),
                (json!({"stop_token_ids": [768]}), "stop_token_ids"),
                (json!({"logit_bias": {"1": 101}}), "logit_bias"),
                (json!({"top_logprobs": 2}), "top_logprobs"),
                (json!({"logprobs": true, "top_logprobs": 21}), "top_logprobs"),
                (json!({"messages": []}), "messages"),
                (json!({"messages": null}), "messages"),
                (turn("robot", json!("Hi")), "messages[0].role"),
                (turn("user", json!([{"type": "image_url"}])), "messages[0]"),
                (json!({"chat_template_kwargs": {"tools": []}}), "chat_template_kwargs"),
                (json!({"tools": [{"type": "custom"}]}), "tools[0]"),
                (json!({"tool_choice": "required"}), "tool_choice"),
                (
                    json!({"tools": [capital_tool()], "tool_choice": {"type": "function", "function": {"name": "f"}}}),
                    "tool_choice",
                ),
                (json!({"guided_regex": "a", "response_format": {"type": "json_object"}}), "guided_regex"),
                (json!({"structured_outputs": {"regex": "("}}), "structured_outputs.regex"),
                (json!({"structured_outputs": {"grammar": "root ::= \"a\""}}), "structured_outputs.grammar"),
                (json!({"continue_final_message": true, "add_generation_prompt": true}), "continue_final_message"),
                (json!({"response_format": {"type": "json_schema"}}), "response_format"),
                (json!({"response_format": schema(json!({"type": "nothing"}))}), "response_format"),
            ];
            let texts = [
                (json!({"prompt": []}), "prompt"),
                (json!({"prompt": ["a", ""]}), "prompt"),
                (json!({"prompt": [1, "a"]}), "prompt[1]"),
                (json!({"prompt": [768]}), "prompt"),
                (json!({"suffix": "x"}), "suffix"),
                (json!({"best_of": 2}), "best_of"),
                (json!({"prompt_logprobs": 21}), "prompt_logprobs"),
            ];
            let chats = chats.map(|(fields, param)| (CHAT, ask(fields), param));
            let texts = texts.map(|(fields, param)| (TEXT, with(counted(1, true), fields), param));
            for (path, body, param) in chats.into_iter().chain(texts) {
                let reply = client.post(path, &body);
                assert_eq!(reply.status, 400, "{body}");
                let error = &reply.json()["error"];
                assert_eq!(
                    (&error["param"], &error["type"]),
                    (&json!(param), &json!("invalid_request_error")),
                    "{error}"
                );
            }
            // The second is counted only as far as the context.
            for (words, message) in [(5_000, "the prompt has"), (500_000, "the prompt is over")] {
                let error = &client.post(CHAT, &ask(turn("user", json!("a b ".repeat(words))))).json()["error"];
                assert_eq!(error["code"], "context_length_exceeded");
                assert!(error["message"].as_str().unwrap().starts_with(message), "{error}");
            }
            for (reply, status) in [
                (client.post(CHAT, &ask(json!({"model": "other"}))), 404),
                (client.post(CHAT, &json!([])), 400),
                (client.get("/v1/models/other"), 404),
                (client.get("/v1/embeddings"), 404),
                (client.get(CHAT), 405),
            ] {
                assert_eq!(reply.status, status);
                assert!(reply.json()["error"]["message"].is_string());
            }

            let idle =
                json!({"user": "u", "store": true, "min_tokens": 0, "length_penalty": 1.0, "audio": null, "n": 8});
            assert_eq!(client.post(CHAT, &ask(with(idle, json!({"model": "a/b", "max_tokens": 1})))).status, 200);
            assert_eq!(client.get("/v1/models/a/b").json()["max_model_len"], 4096);
        },
    );
}

#[test]
fn a_body_over_the_limit_gets_a_413_however_it_is_sent() {
    serving(
        |server| server.max_body_bytes(100),
        |client, _| {
            assert_eq!(client.post(TEXT, &json!({"prompt": "a".repeat(8 << 20)})).status, 413);
            for rest in [
                "Content-Length: 101\r\n\r\n".into(),
                format!("Transfer-Encoding: chunked\r\n\r\n65\r\n{:101}\r\n", ""),
            ] {
                let mut socket = client.connect();
                write!(socket, "POST {TEXT} HTTP/1.1\r\n{rest}").unwrap();
                assert_eq!(Reply::read(socket).status, 413);
            }
            assert_eq!(
                Reply::read(client.send("POST /v1/completions", "", &format!("{:100}", r#"{"prompt": "a"}"#))).status,
                200
            );
        },
    );
}

#[test]
fn the_key_guards_v1_and_shows_nowhere() {
    let protect = |server: Server| {
        let server = server.api_key("sesame");
        assert!(!format!("{server:?}").contains("sesame"));
        server
    };
    serving(protect, |client, _| {
        let status =
            |key: &str| Reply::read(client.send("GET /v1/models", &format!("Authorization: {key}\r\n"), "")).status;
        assert_eq!(["Bearer sesame", "bearer sesame"].map(status), [200; 2]);
        assert_eq!(["Bearer sesam", "Bearer sesame1", "Bearer", "sesame", "Digest sesame"].map(status), [401; 5]);
        assert_eq!(client.post(TEXT, &counted(1, false)).json()["error"]["code"], "invalid_api_key");
        assert_eq!(client.post(CHAT, &ask(json!({}))).status, 401);
        assert_eq!(["/v1/models/x", "/health", "/metrics"].map(|path| client.get(path).status), [401, 200, 200]);
    });
}

#[test]
fn the_router_nests_in_another_service() {
    serving(std::convert::identity, |_, engine| {
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let client = Client(listener.local_addr().unwrap());
        let app = axum::Router::new().nest("/{team}", Server::new(engine.clone()).router()).fallback(async || "mine");
        runtime.spawn(axum::serve(listener, app).into_future());
        assert_eq!(client.post("/red/v1/completions", &counted(2, false)).json()["usage"]["completion_tokens"], 2);
        assert_eq!(client.get("/red/v1/models/any").json()["id"], "any");
        assert_eq!(client.get("/red/other").text(), "mine");
    });
}

#[test]
#[ignore = "needs ../shared/checkpoints"]
fn the_released_templates_render_exactly_through_http_and_the_command() {
    let shared = common::repository_path("../shared/checkpoints");
    let cases: Vec<Value> = serde_json::from_slice(&std::fs::read(shared.join("chat-cases.json")).unwrap()).unwrap();
    let templates: HashSet<_> = cases.iter().map(|case| case["template"].as_str().unwrap()).collect();
    assert!(!templates.is_empty());
    let tokenizer = Tokenizer::from_dir(TINY).unwrap();
    let prompt = |ids: &Value| {
        let ids = ids.as_array().unwrap().iter().map(|id| id.as_u64().unwrap() as u32);
        String::from_utf8(ids.flat_map(|id| tokenizer.token_bytes(id)).copied().collect()).unwrap()
    };
    let body = |case: &Value| {
        json!({
            "messages": case["messages"], "tools": case["tools"], "chat_template_kwargs": case["kwargs"],
            "add_generation_prompt": case["add_generation_prompt"], "max_tokens": 0,
        })
    };
    for template in templates {
        let model = common::copy_of_tiny();
        std::fs::write(model.path().join("chat_template.jinja"), std::fs::read(shared.join(template)).unwrap())
            .unwrap();
        let cases: Vec<_> = cases.iter().filter(|case| case["template"] == template).collect();
        let input = model.path().join("input.jsonl");
        std::fs::write(&input, cases.iter().map(|case| body(case).to_string() + "\n").collect::<String>()).unwrap();
        let mut generate = cli::command("generate", &model, &["--input", input.to_str().unwrap()]);
        let output = Run::from(generate.output().unwrap()).succeeds().stdout;
        assert_eq!(output.lines().count(), cases.len());

        let server = Process::start(&mut serve_fixture::command(&model, &["--max-batch", "1"]));
        for (case, line) in cases.into_iter().zip(output.lines()) {
            let line: Value = serde_json::from_str(line).unwrap();
            assert_eq!(prompt(&line["prompt_ids"]), case["expected"], "{} by the command", case["name"]);
            let answer = server.client.post(CHAT, &with(body(case), json!({"return_token_ids": true}))).json();
            assert!(answer["error"].is_null(), "{}: {answer}", case["name"]);
            // Only the server parses a past call's arguments, which the template then writes with its own spacing.
            let expected = case["expected"].as_str().unwrap().replace(r#"{"city":"北京"}"#, r#"{"city": "北京"}"#);
            assert_eq!(prompt(&answer["prompt_token_ids"]), expected, "{} by HTTP", case["name"]);
        }
    }
}
