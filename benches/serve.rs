//! Throughput through HTTP over the library's: the same engine and requests, in alternating rounds.
//!
//! `cargo bench --bench serve -- [MODEL [CLIENTS [TOKENS [ROUNDS]]]]`
//!
//! The clients are threads of this process, so their work counts against HTTP.

#[path = "../tests/suite/serve_client.rs"]
mod client;

use std::error::Error;
use std::thread;
use std::time::Instant;

use ascend_llm::serve::Server;
use ascend_llm::{Engine, Message, Request};
use serde_json::json;

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1).filter(|argument| !argument.starts_with("--"));
    let model = arguments.next().unwrap_or_else(|| "HuggingFaceTB/SmolLM2-135M-Instruct".into());
    let mut count = |default: usize| arguments.next().map_or(Ok(default), |text| text.parse());
    let (clients, tokens, rounds) = (count(16)?, count(64)?, count(7)?.max(1));
    let engine = Engine::builder(model).max_batch(clients).prefix_cache(false).build()?;

    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0"))?;
    let http = client::Client(listener.local_addr()?);
    runtime.spawn(Server::new(engine.clone()).run(listener, std::future::pending()));

    let library = |question: Message| {
        let request = Request::chat([question]).max_tokens(tokens).temperature(0.0).ignore_eos(true);
        engine.submit(request).and_then(|generation| generation.wait()).unwrap().token_ids.len() as u64
    };
    let post = |question: Message, stream: bool| {
        let body = json!({
            "messages": [question], "max_tokens": tokens, "temperature": 0, "ignore_eos": true,
            "stream": stream, "stream_options": {"include_usage": true},
        });
        let reply = http.post("/v1/chat/completions", &body);
        assert_eq!(reply.status, 200);
        let last = if stream { reply.events().pop().unwrap() } else { reply.json() };
        last["usage"]["completion_tokens"].as_u64().unwrap()
    };
    let ways: [&(dyn Fn(Message) -> u64 + Sync); 3] =
        [&library, &|question| post(question, false), &|question| post(question, true)];
    let rate = |way: usize| {
        let start = Instant::now();
        let generated: u64 = thread::scope(|scope| {
            let ask = |index| scope.spawn(move || ways[way](Message::user(format!("Tell me story number {index}."))));
            (0..clients).map(ask).collect::<Vec<_>>().into_iter().map(|client| client.join().unwrap()).sum()
        });
        assert_eq!(generated, (clients * tokens) as u64);
        generated as f64 / start.elapsed().as_secs_f64()
    };

    println!("{}; {clients} clients, {tokens} tokens each", engine.device());
    // A warm-up.
    rate(0);
    let mut ratios = [Vec::new(), Vec::new()];
    for round in 0..rounds {
        let mut rates = [0.0; 3];
        (round..round + 3).for_each(|turn| rates[turn % 3] = rate(turn % 3));
        let [library, plain, streamed] = rates;
        println!("tokens/s: library {library:.1}, plain {plain:.1}, streamed {streamed:.1}");
        ratios[0].push(plain / library);
        ratios[1].push(streamed / library);
    }
    for (name, mut ratios) in ["plain", "streamed"].into_iter().zip(ratios) {
        ratios.sort_by(f64::total_cmp);
        let (median, least, most) = (ratios[rounds / 2], ratios[0], ratios[rounds - 1]);
        println!("{name} over the library: median {median:.3}, from {least:.3} to {most:.3}");
    }
    Ok(())
}
