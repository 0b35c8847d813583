//! Mounts the OpenAI API under `/llm` in an axum service that has routes of its own.
//!
//! ```sh
//! cargo run --example mount_server
//! curl http://127.0.0.1:8000/llm/v1/completions -d '{"prompt": "The capital of France is"}'
//! ```

use ascend_llm::Engine;
use ascend_llm::serve::Server;
use axum::Router;
use axum::routing::get;
use tokio::net::TcpListener;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let engine = Engine::builder("test-data/tiny-qwen3-moe").max_batch(8).build()?;
    let app = Router::new()
        .route("/", get(async || "Ask the model at /llm/v1.\n"))
        .nest("/llm", Server::new(engine).model_name("tiny").router());

    let listener = TcpListener::bind("127.0.0.1:8000").await?;
    println!("listening on http://{}", listener.local_addr()?);
    axum::serve(listener, app).with_graceful_shutdown(async { drop(tokio::signal::ctrl_c().await) }).await?;
    Ok(())
}
