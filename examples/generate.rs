//! Streams a completion: `cargo run --release --example generate [MODEL]`.

use std::io::Write;

use ascend_llm::{Engine, Request};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let model = std::env::args().nth(1).unwrap_or("test-data/tiny-qwen3-moe".into());
    let engine = Engine::builder(model).max_batch(1).build()?;
    for event in engine.submit(Request::text("The capital of France is").max_tokens(32))? {
        print!("{}", event?.text());
        std::io::stdout().flush()?;
    }
    println!();
    Ok(())
}
