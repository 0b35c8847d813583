//! Time to first token for a 2,000-token prefix and 16 tokens of its own, new and then repeated.
//!
//! `cargo bench --bench prefix_cache -- [MODEL]`

use std::time::Instant;

use ascend_llm::{Engine, Request};

fn main() -> ascend_llm::Result<()> {
    let model = std::env::args().skip(1).find(|argument| !argument.starts_with("--"));
    let engine =
        Engine::builder(model.as_deref().unwrap_or("HuggingFaceTB/SmolLM2-135M-Instruct")).max_batch(1).build()?;
    let vocab_size = engine.config().vocab_size as u32;
    let ids = |seed: u32, len: u32| (0..len).map(move |position| (seed + position * 7919) % vocab_size);
    let time = |prefix, suffix| -> ascend_llm::Result<_> {
        let request = Request::ids(Vec::from_iter(ids(prefix, 2000).chain(ids(suffix, 16)))).max_tokens(1);
        let start = Instant::now();
        let completion = engine.submit(request.temperature(0.0))?.wait()?;
        Ok((start.elapsed(), completion.cached_tokens))
    };
    println!("{}", engine.device());
    // A warm-up.
    time(0, 0)?;
    for prefix in 1..=3 {
        let ((new, _), (repeated, cached)) = (time(prefix, 1)?, time(prefix, 2)?);
        let ratio = new.div_duration_f64(repeated);
        println!("new {new:.2?}, repeated {repeated:.0?} with {cached} tokens cached: {ratio:.1} times sooner");
    }
    Ok(())
}
