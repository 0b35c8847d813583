//! A conversation with a tool: `cargo run --release --example tool_turn [MODEL]`.

use ascend_llm::{ChatOptions, Engine, Message, Request};
use serde_json::{Value, json};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let model = std::env::args().nth(1).unwrap_or("test-data/tiny-qwen3-moe".into());
    let engine = Engine::builder(model).max_batch(1).build()?;
    let parameters = json!({ "type": "object", "properties": { "country": { "type": "string" } } });
    let tool = json!({ "type": "function", "function": { "name": "get_capital", "parameters": parameters } });
    let options = ChatOptions::new().tools([tool]);
    let ask = |messages| engine.chat(Request::chat_with(messages, options.clone()).temperature(0.0))?.wait();

    let mut messages = vec![Message::user("What is the capital of France?")];
    let reply = ask(messages.clone())?;
    messages.push(reply.message());
    for call in &reply.calls {
        println!("{}({})", call.name(), call.arguments());
        let arguments: Value = call.arguments().parse()?;
        messages.push(call.result(if arguments["country"] == "France" { "Paris" } else { "unknown" }));
    }
    println!("{}", ask(messages)?.text);
    Ok(())
}
