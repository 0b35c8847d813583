//! A hybrid model behind the server, with Qwen's own templates.

use std::fs;

use ascend_llm::serve::Server;
use serde_json::{Value, json};

use crate::checkpoint_fixture::Folder;
use crate::checkpoint_released::released;
use crate::common;
use crate::engine::builder;
use crate::hybrid_fixture::{Kind, write, write_with};
use crate::serve_client::Client;
use crate::serve_fixture::{CHAT, start, with};

const HIDDEN: usize = 64;
const THOUGHT: &str = "A tool knows.\n</think>\n\n";
const CALL: &str = "Let me look.\n\n<tool_call>\n<function=get_capital>\n<parameter=country>\nFrance\n</parameter>\n\
                    <parameter=exact>\nTrue\n</parameter>\n</function>\n</tool_call>";
/// The first id that the tiny tokenizer leaves free, and its `<|im_end|>`.
const FREE: usize = 757;
const END_OF_TURN: usize = 752;

/// A model that follows any prompt with [`THOUGHT`] and [`CALL`], as a token each, and then ends its turn.
fn scripted(template: &str) -> Folder {
    let model = write_with(Kind::Moe, |name, values| {
        let is_table = name.contains("embed_tokens") || name.contains("lm_head");
        if is_table || ["o_proj", "out_proj", "down_proj"].iter().any(|output| name.contains(output)) {
            values.fill(0.0);
        }
        if name.contains("embed_tokens") {
            let place = |token: usize| if token < FREE { 0 } else { token - FREE + 1 };
            values.chunks_mut(HIDDEN).enumerate().for_each(|(token, row)| row[place(token)] = 1.0);
        } else if is_table {
            (0..3).zip([FREE, FREE + 1, END_OF_TURN]).for_each(|(place, next)| values[next * HIDDEN + place] = 9.0);
        }
    });
    let mut tokenizer: Value = serde_json::from_slice(&fs::read(model.path().join("tokenizer.json")).unwrap()).unwrap();
    let added = tokenizer["added_tokens"].as_array_mut().unwrap();
    for (id, text) in [(FREE, THOUGHT), (FREE + 1, CALL)] {
        added.push(with(added[0].clone(), json!({"id": id, "content": text, "special": false})));
    }
    model.write_json("tokenizer.json", &tokenizer);
    model.write("chat_template.jinja", fs::read(released("templates").join(template)).unwrap());
    model
}

fn serving(model: &Folder, test: impl FnOnce(Client)) {
    let device = common::cpu_device(common::strict_options().profile(acl_cpu::Profile::Current).strict(false));
    let engine = builder(model.path(), &device).kv_blocks(32).max_batch(2).build().unwrap();
    let (client, _runtime) = start(Server::new(engine));
    test(client);
}

fn prompt_of(client: Client, chat: &Value) -> String {
    let tokens = &client.post("/tokenize", chat).json()["tokens"];
    client.post("/detokenize", &json!({"tokens": tokens})).json()["prompt"].as_str().unwrap().into()
}

#[test]
fn an_image_is_refused_in_every_api() {
    serving(&write(Kind::Moe), |client| {
        let of = |part: Value| json!([{"role": "user", "content": [part]}]);
        for (path, body, words) in [
            (
                CHAT,
                json!({"messages": of(json!({"type": "image_url", "image_url": {"url": "data:,"}}))}),
                "images, audio and files are not supported",
            ),
            ("/v1/messages", json!({"max_tokens": 1, "messages": of(json!({"type": "image"}))}), "not supported"),
            ("/v1/responses", json!({"input": of(json!({"type": "input_image"}))}), "not supported"),
        ] {
            let reply = client.post(path, &body);
            let (status, text) = (reply.status, reply.text());
            assert!(status == 400 && text.contains("image") && text.contains(words), "{path}: {status} {text}");
        }
    });
}

#[test]
#[ignore = "needs ../shared/checkpoints"]
fn thinking_calls_and_the_end_of_a_turn_follow_qwens_templates() {
    let properties = json!({"country": {"type": "string"}, "exact": {"type": "boolean"}});
    let tool = json!({"name": "get_capital", "parameters": {"type": "object", "properties": properties}});
    let question = json!({"role": "user", "content": "Capital?"});
    let chat = json!({"messages": [question], "tools": [{"type": "function", "function": tool}], "max_tokens": 9});
    for (template, flag) in [("qwen3.5.jinja", "True"), ("qwen3.6.jinja", "true")] {
        serving(&scripted(template), |client| {
            let reply = client.post(CHAT, &chat).json();
            let (choice, message) = (&reply["choices"][0], &reply["choices"][0]["message"]);
            assert_eq!(
                [&message["reasoning_content"], &message["content"]],
                ["A tool knows.", "Let me look."],
                "{reply}"
            );
            let call = &message["tool_calls"][0];
            let arguments: Value = call["function"]["arguments"].as_str().unwrap().parse().unwrap();
            assert_eq!(arguments, json!({"country": "France", "exact": true}));
            assert_eq!(
                (&choice["finish_reason"], &reply["usage"]["completion_tokens"]),
                (&json!("tool_calls"), &json!(3))
            );

            // The next prompt has the turn as the model wrote it.
            let result = json!({"role": "tool", "tool_call_id": call["id"], "content": "Paris"});
            let next = with(chat.clone(), json!({"messages": [question, message, result]}));
            let turns = format!(
                "<|im_start|>assistant\n<think>\n{THOUGHT}{}<|im_end|>\n<|im_start|>user\n<tool_response>\nParis\n\
                 </tool_response><|im_end|>\n<|im_start|>assistant\n<think>\n",
                CALL.replace("True", flag)
            );
            let prompt = prompt_of(client, &next);
            assert!(prompt.ends_with(&turns), "{prompt}");

            let unthinking = with(chat.clone(), json!({"chat_template_kwargs": {"enable_thinking": false}}));
            assert!(prompt_of(client, &unthinking).ends_with("assistant\n<think>\n\n</think>\n\n"));
            assert!(client.post(CHAT, &unthinking).json()["choices"][0]["message"]["reasoning_content"].is_null());
        });
    }
}

#[test]
fn system_messages_are_fitted_to_a_template_that_takes_only_a_first() {
    let model = write(Kind::Dense);
    model.write(
        "chat_template.jinja",
        "{% for m in messages %}{% if m.role == 'system' and not loop.first %}{{ raise_exception('not first') }}\
         {% endif %}{{ m.role }}: {{ m.content }};{% endfor %}",
    );
    serving(&model, |client| {
        let turns = [("system", "a"), ("developer", "b"), ("user", "c"), ("system", "d")];
        let chat = json!({"messages": turns.map(|(role, content)| json!({"role": role, "content": content}))});
        assert_eq!(prompt_of(client, &chat), "system: a\n\nb;user: c;user: d;");
        assert_eq!(client.post(CHAT, &with(chat, json!({"max_tokens": 1}))).status, 200);
    });
}
