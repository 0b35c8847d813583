//! Messages, where a template is found, Python's habits, and templates that misbehave.

use ascend_llm::checkpoint::{ChatOptions, ChatTemplate, Message, Result};
use serde_json::{Value, json};

use crate::checkpoint_fixture::{Folder, assert_refused};

fn template(source: &str) -> Result<ChatTemplate> {
    let folder = Folder::new();
    folder.write("chat_template.jinja", source);
    ChatTemplate::from_dir(folder.path())
}

fn render(source: &str, message: Value) -> Result<String> {
    template(source)?.render(&[serde_json::from_value(message).unwrap()], &ChatOptions::new())
}

fn hello() -> Value {
    json!({"role": "user", "content": "Hi"})
}

#[test]
fn the_jinja_file_overrides_the_settings_which_name_the_tokens() {
    let folder = Folder::new();
    let render = |options| ChatTemplate::from_dir(folder.path())?.render(&[Message::user("Hi")], &options);
    let named = json!([{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]);
    folder.write_json("tokenizer_config.json", &json!({"chat_template": named}));
    assert_eq!(render(ChatOptions::new()).unwrap(), "plain");
    assert_eq!(render(ChatOptions::new().tools([json!({})])).unwrap(), "tools");

    let source = "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}{{ pad_token }}";
    folder.write_json(
        "tokenizer_config.json",
        &json!({"chat_template": source, "bos_token": {"content": "<s>"}, "pad_token": null}),
    );
    folder.write_json("special_tokens_map.json", &json!({"eos_token": "</s>"}));
    assert_eq!(render(ChatOptions::new()).unwrap(), "<s>Hi</s>");

    folder.write(
        "chat_template.jinja",
        "\u{feff}  {% if add_generation_prompt %}\r\n{{ mood }}\r\n{% endif %}\r\n{{ messages | length }}\r\n",
    );
    let options = ChatOptions::new().variable("mood", "calm").variable("messages", json!([]));
    assert_eq!(render(options.clone()).unwrap(), "calm\n1");
    assert_eq!(render(options.add_generation_prompt(false)).unwrap(), "1");
}

#[test]
fn values_print_as_in_python() {
    let value = json!({"z": "<é&'\n🦀", "a": [1.0, 1e-5, 1e16, 0.0001, -2, true, null], "e": {}});
    let options = ChatOptions::new().variable("v", value);
    for (source, expected) in [
        ("{{ v | tojson }}", r#"{"z": "<é&'\n🦀", "a": [1.0, 1e-05, 1e+16, 0.0001, -2, true, null], "e": {}}"#),
        ("{{ v.z | tojson(ensure_ascii=True) }}", r#""<\u00e9&'\n\ud83e\udd80""#),
        ("{{ {'b': [1], 'a': []} | tojson(indent=2, sort_keys=True) }}", "{\n  \"a\": [],\n  \"b\": [\n    1\n  ]\n}"),
        ("{{ {'b': [1, 2]} | tojson(separators=(',', ':')) }}", r#"{"b":[1,2]}"#),
        ("{{ v.a[1] }} {{ v.a[1] | string }} {{ ['a', none, true] | string }}", "1e-05 1e-05 ['a', None, True]"),
        (
            "{{ tools is none }} {{ tools is iterable }} {{ 'a' is sequence }} {{ 1 is sequence }}",
            "True False True False",
        ),
        ("{{ ' a,b '.strip().split(',')[::-1] | join }}", "ba"),
        ("a {%- generation %} b {% endgeneration -%} c", "a b c"),
        ("{{ strftime_now('%Y') | length }}", "4"),
    ] {
        assert_eq!(template(source).unwrap().render(&[Message::user("")], &options).unwrap(), expected, "{source}");
    }
}

#[test]
fn filters_methods_and_operators_give_what_jinja2_gives() {
    let file = std::fs::read(crate::common::repository_path("test-data/reference/templates.json")).unwrap();
    let reference: Value = serde_json::from_slice(&file).unwrap();
    let options = ChatOptions::new().variables(reference["variables"].as_object().unwrap().clone());
    let cases = reference["cases"].as_object().unwrap();
    assert!(cases.len() > 100);
    let wrong = cases.iter().filter_map(|(source, expected)| {
        let found = template(source).and_then(|template| template.render(&[Message::user("")], &options));
        (found.as_deref().ok() != expected.as_str()).then(|| format!("{source}\n  gives {found:?}\n  not {expected}\n"))
    });
    let wrong: String = wrong.collect();
    assert!(wrong.is_empty(), "{wrong}");
}

#[test]
fn null_content_prints_as_nothing_and_still_tests_as_none() {
    for (body, expected) in [
        ("[{{ m.content }}]", "[]"),
        ("[{{ m.content | trim }}{{ m['content'] | string ~ m.get('content') }}]", "[]"),
        ("{{ 'no text' if m.content is none }}[{{ m.content }}]{{ m.content | tojson }}", "no text[]null"),
        (
            "{% if m.content is string %}text{% elif m.content is iterable %}parts{% else %}[{{ m.content }}]{% endif %}",
            "[]",
        ),
        ("{{ m.content == none }} {{ none }}", "True None"),
        ("{{ m.content }}{{ m.note }} {{ none }}", "None of it None"),
    ] {
        let source = format!("{{% set m = messages[0] %}}{body}");
        for mut turn in [json!({"role": "assistant", "content": null}), json!({"role": "assistant"})] {
            turn["note"] = "None of it".into();
            assert_eq!(render(&source, turn).unwrap(), expected, "{body}");
        }
    }
}

#[test]
fn a_users_text_stays_text() {
    let text = "{{ 1 + 1 }} {% if %} <b>\r\n";
    assert_eq!(render("{{ messages[0].content }}", json!({"role": "user", "content": text})).unwrap(), text);
}

#[test]
fn openai_messages_keep_their_fields_and_suit_each_template() {
    let call = json!({
        "role": "assistant", "content": null, "reasoning_content": "hm", "refusal": null,
        "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{\"b\":1,\"a\":2}"}}],
    });
    assert_eq!(serde_json::to_value(serde_json::from_value::<Message>(call.clone()).unwrap()).unwrap(), call);
    for (body, expected) in [
        ("{{ f.arguments if f.arguments is string else 'parsed' }}", r#"{"b":1,"a":2}"#),
        ("{{ 'x' + f.arguments }}", r#"x{"b":1,"a":2}"#),
        ("{{ f.arguments | tojson }}", r#""{\"b\":1,\"a\":2}""#),
        ("{% for k, v in f.arguments | items %}{{ k }}={{ v }} {% endfor %}", "b=1 a=2 "),
        ("{{ m.content is none }} {{ 'refusal' in m }}", "True False"),
        ("{{ m.content.strip() + m.reasoning_content }}", "hm"),
    ] {
        let source = format!("{{% set m = messages[0] %}}{{% set f = m.tool_calls[0].function %}}{body}");
        assert_eq!(render(&source, call.clone()).unwrap(), expected, "{body}");
    }
    let parts = json!({"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]});
    assert_eq!(render("{{ messages[0].content }}", parts).unwrap(), "a\nb");
}

#[test]
fn malformed_messages_are_refused() {
    for (message, problem) in [
        (json!({"content": "Hi"}), "`role`"),
        (json!({"role": "user"}), "needs `content`"),
        (json!({"role": "user", "content": 1}), "`content` must be"),
        (json!({"role": "user", "content": [{"type": "image_url"}]}), "image_url"),
        (json!({"role": "assistant", "tool_calls": "f"}), "`tool_calls`"),
    ] {
        assert_refused(serde_json::from_value::<Message>(message), &[problem]);
    }
    assert_refused(template("x").unwrap().render(&[], &ChatOptions::new()), &["at least one"]);
}

#[test]
fn a_template_that_fails_or_runs_away_is_stopped() {
    let repeat = |start: &str, step: &str, end: &str| {
        format!(
            "{{% set n = namespace(x={start}) %}}{{% for i in range(200) %}}{{% set n.x = {step} %}}{{% endfor %}}{end}"
        )
    };
    for (source, problem) in [
        ("\n{% if %}", "line 2"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}", "may be looping"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% for i in range(40) %}{{ 'x' * 1000000 }}{% endfor %}", "wrote more than the limit"),
        (&repeat("'x'", "n.x + n.x", ""), "limit of work"),
        (&repeat("1", "[n.x, n.x]", "{{ n.x | tojson }}"), "too deeply nested"),
        ("{% set n = namespace() %}{% set n.x = n %}{{ n }}", "holds itself"),
        (&repeat("1", "[n.x]", "{{ n.x | string }}"), "too deeply nested"),
        (&format!("{{{{ '}}}}' {} }}}}", "+ 1".repeat(100_000)), "words and signs"),
        (&format!("{{{{ {} 1 }}}}", "not ".repeat(100_000)), "words and signs"),
        (&format!("{{% if a %}}{}{{% endif %}}", "{%- elif a %}".repeat(50_000)), "`elif`s"),
        (&repeat("[1]", "n.x + n.x", ""), "a list of over"),
        ("{{ 'a' | center(10 ** 12) }}", "limit of work"),
        ("{{ ('\\n' * 10000) | indent(10 ** 6, blank=true) }}", "limit of work"),
        ("{{ 'a' + 1 }}", "cannot add number to string"),
        ("{{ messages | random }}", "random"),
        ("{{ {'a b': 1} | xmlattr }}", "white space"),
        ("{{ cycler() }}", "at least one"),
        (&repeat("1", "[n.x]", "{{ n.x | pprint }}"), "too deeply nested"),
        ("{% include 'other.jinja' %}", "not found"),
    ] {
        assert_refused(render(source, hello()), &["chat_template.jinja", problem]);
    }
}

#[test]
fn long_prose_in_a_template_is_no_chain() {
    let prose = "a, b. ".repeat(2000);
    let rendered = render(&format!("{{{{ 'it\\'s {prose}' }}}}{prose}"), hello()).unwrap();
    assert_eq!(rendered, format!("it's {prose}{prose}"));
}
