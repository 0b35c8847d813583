//! Output that is held to a JSON schema.

use std::io::ErrorKind;
use std::net::TcpListener;
use std::{fs, thread};

use ascend_llm::{ChatOptions, Completion, Engine, FinishReason, Message, Request};
use serde_json::{Map, Value, json};

use crate::checkpoint_fixture::assert_refused;
use crate::common::{self, TINY};
use crate::engine::{assert_same_up_to_a_tie, builder, greedy, run, run_together};
use crate::random_model::random_ids;

const FRANCE: &str = "The capital of France is";
const QUESTION: &str = "What is the capital of France?";
const IM_START: u32 = 751;
const IM_END: u32 = 752;
const END_OF_TEXT: u32 = 750;
const THINK: u32 = 755;
const END_THINK: u32 = 756;
/// It has a logit but no text.
const PADDING: u32 = 767;

fn object(properties: Value) -> Value {
    let required: Vec<_> = properties.as_object().unwrap().keys().collect();
    json!({ "type": "object", "properties": properties, "required": required, "additionalProperties": false })
}

fn schema() -> Value {
    let mut schema = object(json!({
        "city": { "type": "string", "maxLength": 6 },
        "n": { "type": "integer", "minimum": 3, "maximum": 40 },
        "tags": { "type": "array", "items": { "$ref": "#/$defs/a%20tag" }, "minItems": 1, "maxItems": 2 },
    }));
    schema["$defs"] = json!({ "a tag": { "enum": ["é", null] } });
    schema
}

#[track_caller]
fn assert_fits(text: &str) {
    let value: Map<String, Value> = serde_json::from_str(text).unwrap_or_else(|error| panic!("{error}: {text:?}"));
    let tags = value["tags"].as_array().unwrap();
    assert!(value.len() == 3 && value["city"].as_str().unwrap().chars().count() <= 6, "{text}");
    assert!((3..=40).contains(&value["n"].as_i64().unwrap()), "{text}");
    assert!((1..=2).contains(&tags.len()) && tags.iter().all(|tag| tag.is_null() || tag == "é"), "{text}");
}

/// The last token is the only one without text.
#[track_caller]
fn assert_stops_properly(completion: &Completion) {
    let (last, rest) = completion.token_ids.split_last().unwrap();
    assert_eq!(completion.finish_reason, FinishReason::Stop, "{:?}", completion.text);
    assert!([IM_END, END_OF_TEXT].contains(last));
    assert!(rest.iter().all(|id| !(END_OF_TEXT..=IM_END).contains(id) && *id <= END_THINK), "{rest:?}");
}

fn held(request: impl Into<Request>) -> Request {
    request.into().json_schema(schema()).max_tokens(900)
}

fn token(engine: &Engine, text: &str) -> u32 {
    let [id] = engine.tokenizer().unwrap().encode(text).unwrap()[..] else { panic!("{text:?} is not one token") };
    id
}

#[test]
fn greedy_and_sampled_output_fits() {
    let device = common::device();
    let engine = builder(TINY, &device).kv_blocks(64).speculate(4).build().unwrap();
    let mut requests = vec![held(FRANCE).temperature(0.0).logprobs(2)];
    requests.extend((0..8).map(|seed| held(FRANCE).seed(seed).repetition_penalty(1.2)));
    requests.extend((0..24).map(|seed| held(FRANCE).seed(seed).temperature(8.0).top_k(0).top_p(1.0)));
    let completions = run_together(&engine, &requests);
    for completion in &completions {
        assert_fits(&completion.text);
        assert_stops_properly(completion);
    }
    assert!(completions.iter().filter(|completion| completion.text != completions[0].text).count() >= 24);
    assert_eq!(engine.stats().drafted_tokens, 0);
}

#[test]
fn no_bias_gets_past_the_schema() {
    let device = common::device();
    let engine = builder(TINY, &device).build().unwrap();
    for stop in [IM_END, END_OF_TEXT] {
        let biases = [(stop, 70.0), (IM_START, 100.0), (PADDING, 100.0)];
        let completion = run(&engine, held(FRANCE).temperature(0.0).logit_bias(biases));
        assert_fits(&completion.text);
        assert_stops_properly(&completion);
        assert_eq!(completion.token_ids.last(), Some(&stop));
    }
    for blank in [" ", "\n"] {
        let request = held(FRANCE).json_schema(json!({ "const": [1] })).logit_bias([(token(&engine, blank), 100.0)]);
        let text = run(&engine, request).text;
        assert_eq!(text.parse::<Value>().unwrap(), json!([1]));
        // Each of the two gaps has at most a newline and 40 of indentation.
        assert!(text.matches(blank).count() == 2 && text.len() <= 3 + 2 * 41, "{text:?}");
    }
}

#[test]
fn the_value_follows_any_thinking() {
    let device = common::device();
    let engine = builder(TINY, &device).build().unwrap();
    let chat = |options| Request::chat_with([Message::user(QUESTION)], options);
    let text = |request: Request| run(&engine, held(request).temperature(0.0)).text;

    let eager_to_stop = chat(ChatOptions::new()).logit_bias([(IM_END, 100.0)]);
    assert_fits(text(eager_to_stop).strip_prefix("<think>\nFrance: Paris.\n</think>\n\n").unwrap());
    let open = format!("<|im_start|>user\n{QUESTION}<|im_end|>\n<|im_start|>assistant\n<think>\n");
    assert_fits(text(open.into()).strip_prefix("France: Paris.\n</think>\n\n").unwrap());

    assert_fits(&text(chat(ChatOptions::new()).logit_bias([(THINK, -100.0)])));
    let eager_to_think = |request: Request| text(request.logit_bias([(THINK, 100.0)]));
    assert_fits(&eager_to_think(chat(ChatOptions::new().variable("enable_thinking", false))));
    assert_fits(&eager_to_think("<|im_start|>user\n<think><|im_end|>\n<|im_start|>assistant\n".into()));
}

#[test]
fn the_template_says_whether_a_model_thinks() {
    let (device, model) = (common::device(), common::copy_of_tiny());
    let turn = "<|im_start|>user\n{{ messages[0].content }}<|im_end|>\n<|im_start|>assistant\n";
    for (ending, thinking) in [("{{ '' }}", ""), ("<think>{{ '\\n' }}", "France: Paris.\n</think>\n\n")] {
        fs::write(model.path().join("chat_template.jinja"), format!("{turn}{ending}")).unwrap();
        let engine = builder(model.path(), &device).build().unwrap();
        let text = run(&engine, held(vec![Message::user(QUESTION)]).temperature(0.0)).text;
        assert_fits(text.strip_prefix(thinking).unwrap());
    }
}

#[test]
fn it_survives_preemption_and_leaves_its_neighbour_alone() {
    let device = common::device();
    let roomy = builder(TINY, &device).build().unwrap();
    let neighbour = greedy(random_ids(0, 110, 500), 60);
    let alone = run(&roomy, neighbour.clone());

    let tight = builder(TINY, &device).kv_blocks(4).build().unwrap();
    let mut requests = vec![neighbour];
    requests.extend((1..4).map(|seed| held(random_ids(seed, 120, 500)).seed(seed).temperature(8.0).max_tokens(380)));
    let completions = run_together(&tight, &requests);
    assert!(tight.stats().preemptions > 0);
    assert_same_up_to_a_tie(&roomy, &alone, &completions[0]);
    completions[1..].iter().for_each(|completion| assert_fits(&completion.text));
}

#[test]
fn a_model_without_a_stop_token_ends_with_the_value() {
    let (device, model) = (common::device(), common::copy_of_tiny());
    fs::remove_file(model.path().join("generation_config.json")).unwrap();
    fs::remove_file(model.path().join("tokenizer_config.json")).unwrap();
    common::edit_config(model.path(), "eos_token_id", Value::Null);
    let completion = run(&builder(model.path(), &device).build().unwrap(), held(FRANCE).temperature(0.0));
    assert_fits(&completion.text);
    assert_eq!(completion.finish_reason, FinishReason::Stop);
    assert!(completion.token_ids.iter().all(|&id| id < END_OF_TEXT));

    fs::remove_file(model.path().join("tokenizer.json")).unwrap();
    assert_refused(builder(model.path(), &device).build().unwrap().submit(held(vec![1])), &["schema", "tokenizer"]);
}

#[test]
fn a_request_that_cannot_go_on_fails_alone() {
    let device = common::device();
    let engine = builder(TINY, &device).build().unwrap();
    let neighbour = engine.submit(held(FRANCE)).unwrap();
    let stuck = held(FRANCE).json_schema(json!({ "const": 7 })).stop_tokens([token(&engine, "7")]);
    assert_refused(engine.submit(stuck).unwrap().wait(), &["only a stop token"]);

    // The matcher follows every alternative at once, and gives up on so many when it reaches them.
    let arrays = (0..2500).map(|n| json!({ "type": "array", "items": { "const": n } }));
    let costly = object(json!({ "a_key_of_several_tokens": { "anyOf": arrays.collect::<Vec<_>>() } }));
    assert_refused(engine.submit(held(FRANCE).json_schema(costly)).unwrap().wait(), &["could not be followed"]);
    assert_fits(&neighbour.wait().unwrap().text);
    engine.health().unwrap();
}

#[test]
fn what_cannot_be_enforced_is_refused_on_submission() {
    let device = common::device();
    let engine = builder(TINY, &device).build().unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let chain = |links: usize, link: fn(Value) -> Value| {
        let links = (0..links)
            .map(|n| (n.to_string(), link(json!({ "type": "object", "$ref": format!("#/$defs/{}", n + 1) }))));
        let mut definitions: Map<_, _> = links.collect();
        definitions.insert(definitions.len().to_string(), json!({}));
        json!({ "$ref": "#/$defs/0", "$defs": definitions })
    };
    let keys = |count, start: &str| (0..count).map(|n| (format!("{start}{n}_"), json!({}))).collect::<Map<_, _>>();
    let draft_7 = "http://json-schema.org/draft-07/schema#";
    for (schema, word) in [
        (json!("object"), "must be an object"),
        (json!({ "type": "text" }), "Invalid type"),
        (json!({ "type": "string", "pattern": "(" }), "regex"),
        (json!({ "oneOf": [{ "const": 1 }, { "enum": [2, 1.0] }] }), "anyOf"),
        (json!({ "type": "integer", "minimum": 2, "maximum": 1 }), "Unsatisfiable"),
        (json!({ "uniqueItems": true, "x-guidance": { "lenient": true } }), "uniqueItems"),
        (json!({ "$schema": draft_7, "dependentRequired": { "a": ["b"] } }), "dependentRequired"),
        (json!({ "oneOf": [{ "type": "integer" }, { "type": "number" }] }), "anyOf"),
        (json!({ "$ref": format!("http://{}/schema.json", listener.local_addr().unwrap()) }), "nothing is fetched"),
        (json!({ "$ref": "#/$defs/missing" }), "#/$defs/missing"),
        (json!({ "$ref": "#" }), "cannot be used"),
        (json!({ "items": { "$id": "inner", "$ref": "#" } }), "$id"),
        (json!({ "description": "a".repeat(300_000) }), "bytes"),
        (chain(2000, |next| next), "levels deep"),
        (chain(30, |next| json!({ "properties": { "a": next, "b": next } })), "values"),
        (json!({ "patternProperties": keys(100, "^k") }), "patterns compared"),
        (
            json!({ "allOf": (0..40).map(|n| json!({ "patternProperties": keys(1, &format!("^{n}")) })).collect::<Vec<_>>() }),
            "values",
        ),
        (json!({ "properties": keys(1000, ""), "anyOf": vec![json!({ "type": "object" }); 1000] }), "values"),
        (json!({ "properties": keys(1000, ""), "minProperties": 1, "additionalProperties": false }), "values"),
        (json!({ "oneOf": (0..5000).map(|n| json!({ "const": n.to_string() })).collect::<Vec<_>>() }), "values"),
    ] {
        assert_refused(engine.submit(held(FRANCE).json_schema(schema)), &["JSON schema", word]);
    }
    assert_refused(engine.submit(held(FRANCE).ignore_eos(true)), &["ignore_eos"]);
    listener.set_nonblocking(true).unwrap();
    assert_eq!(listener.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[test]
fn what_generators_of_schemas_write_is_accepted_and_held() {
    let device = common::device();
    let engine = builder(TINY, &device).build().unwrap();
    let value = |schema: Value| {
        let text = run(&engine, held(FRANCE).json_schema(schema).temperature(0.0).max_tokens(60)).text;
        serde_json::from_str::<Value>(&text).unwrap_or_else(|error| panic!("{error}: {text:?}"))
    };
    assert_eq!(value(json!({ "type": "string", "format": "path", "maxLength": 0 })), "");
    assert_eq!(value(object(json!({ "format": { "const": { "format": "x" } } })))["format"]["format"], "x");
    assert!([json!(1), json!(2)].contains(&value(json!({ "oneOf": [{ "const": 1 }, { "const": 2 }] }))));
    let pets = json!({ "cat": object(json!({ "kind": { "const": "cat" } })), "dog": object(json!({ "kind": { "const": "dog" } })) });
    let union = json!({ "oneOf": [{ "$ref": "#/$defs/cat" }, { "$ref": "#/$defs/dog" }], "$defs": pets });
    assert!(["cat", "dog"].contains(&value(union)["kind"].as_str().unwrap()));
    let large = 1_000_000_000_000_000_000_u64;
    assert!(value(json!({ "type": "integer", "minimum": large, "maximum": u64::MAX })).as_u64() >= Some(large));
    assert!(value(json!({ "type": "integer", "minimum": i64::MIN, "maximum": i64::MAX })).is_i64());
    drop(
        engine
            .submit(held(FRANCE).json_schema(json!({ "type": "number", "minimum": -f64::MAX, "maximum": f32::MAX })))
            .unwrap(),
    );
}

#[test]
fn wide_deep_and_recursive_schemas_compile_from_a_small_stack() {
    let device = common::device();
    let engine = builder(TINY, &device).build().unwrap();
    let wide = object((0..500).map(|n| (n.to_string(), json!(true))).collect());
    let deep = (0..100).fold(json!({}), |items, _| json!({ "type": "array", "items": items }));
    let recursive = json!({ "type": "array", "items": { "$ref": "#" } });
    let submit = move || {
        for (schema, start) in [(wide, "{"), (deep, "["), (recursive, "["), (json!(true), "")] {
            assert!(run(&engine, held(FRANCE).json_schema(schema).max_tokens(3)).text.starts_with(start));
        }
    };
    thread::Builder::new().stack_size(512 << 10).spawn(submit).unwrap().join().unwrap();
}

#[test]
#[ignore = "downloads ibm-granite/granite-3.1-1b-a400m-instruct"]
fn granite_answers_within_a_schema() {
    let device = common::device_with_memory(4 << 30);
    let engine = builder(common::GRANITE, &device).max_model_len(512).build().unwrap();
    let question = vec![Message::user("What is the capital of France? Answer in JSON.")];
    let capital = object(json!({ "capital": { "type": "string" } }));
    let answer = run(&engine, held(question.clone()).json_schema(capital).temperature(0.0).max_tokens(40));
    assert_eq!(answer.text.parse::<Value>().unwrap(), json!({ "capital": "Paris" }));
    let requests: Vec<_> = (0..4).map(|seed| held(question.clone()).temperature(1.0).seed(seed)).collect();
    run_together(&engine, &requests).iter().for_each(|completion| assert_fits(&completion.text));
}
