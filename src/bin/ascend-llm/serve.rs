//! `ascend-llm serve`.

use std::net::{SocketAddr, ToSocketAddrs};
use std::num::NonZeroUsize;
use std::time::Duration;
use std::{env, io};

use ascend_llm::serve::Server;
use tokio::net::TcpSocket;
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::args::{DEFAULT_MAX_BATCH, EngineArgs};
use crate::output::note;
use crate::{Error, Result, load};

const KEY_VARIABLES: [&str; 2] = ["ASCEND_LLM_API_KEY", "VLLM_API_KEY"];
/// Connections that the kernel holds until they are accepted.
const BACKLOG: u32 = 4096;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    engine: EngineArgs,
    /// The address to listen on; 0.0.0.0 lets other hosts in
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 takes a free one
    #[arg(long, default_value_t = 8000)]
    port: u16,
    /// Require this key under /v1; other users can read a flag, so prefer ASCEND_LLM_API_KEY or VLLM_API_KEY
    #[arg(long, value_name = "KEY", allow_hyphen_values = true)]
    api_key: Option<String>,
    /// The model's name in the API [default: --model as given]
    #[arg(long, value_name = "NAME")]
    served_model_name: Option<String>,
    /// How many requests may wait beyond --max-batch; more get a 429 [default: 4096]
    #[arg(long, value_name = "N")]
    max_queue: Option<usize>,
    /// A larger body gets a 413 [default: 4 MiB, and 32 bytes for each token of the context]
    #[arg(long, value_name = "BYTES")]
    max_body_bytes: Option<NonZeroUsize>,
    /// How long a client may stay idle, take to send a request, or leave an answer unread [default: 60]
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u64).range(1..))]
    client_timeout: Option<u64>,
    /// How long open requests may go on after SIGTERM or Ctrl-C [default: 25]
    #[arg(long, value_name = "SECONDS")]
    drain_timeout: Option<u64>,
}

pub fn run(args: &Args) -> Result {
    load::follow_if_launched(&args.engine.model, args.engine.eager)?;
    let key = api_key(args)?;
    let cannot_listen = |cause| Error::Listen { host: args.host.clone(), port: args.port, cause };
    // A port in use shows now, before the long load. Until the socket listens, clients are refused and not left hanging.
    let socket = bind(&args.host, args.port).map_err(cannot_listen)?;

    let max_batch = args.engine.max_batch.map_or(DEFAULT_MAX_BATCH, NonZeroUsize::get);
    let engine = load::engine(&args.engine, |builder| {
        let builder = builder.max_batch(max_batch).require_tokenizer(true);
        if let Some(requests) = args.max_queue { builder.max_queue(requests) } else { builder }
    })?;
    if let Err(error) = engine.chat_template() {
        note(format_args!("warning: only /v1/completions will work: {error}"));
    }
    let name = args.served_model_name.clone().unwrap_or_else(|| args.engine.model.model.display().to_string());
    let mut server = Server::new(engine.clone()).model_name(&name);
    if let Some(key) = &key {
        server = server.api_key(key);
    }
    if let Some(bytes) = args.max_body_bytes {
        server = server.max_body_bytes(bytes.get());
    }
    if let Some(seconds) = args.client_timeout {
        server = server.client_timeout(Duration::from_secs(seconds));
    }
    if let Some(seconds) = args.drain_timeout {
        server = server.drain_timeout(Duration::from_secs(seconds));
    }

    let serve = async {
        let signals = Signals([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]);
        let listener = socket.listen(BACKLOG)?;
        let address = listener.local_addr()?;
        if key.is_none() && !address.ip().is_loopback() {
            note("warning: anyone who can reach this port can use the model; set ASCEND_LLM_API_KEY");
        }
        note(format_args!("serving {name} at http://{address}"));
        server.run(listener, signals.shutdown()).await;
        Ok(())
    };
    // The threads only move bytes, and a host with cards has hundreds of cores.
    let threads = std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(4).min(8));
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build();
    runtime.and_then(|runtime| runtime.block_on(serve)).map_err(cannot_listen)?;
    Ok(engine.health()?)
}

fn api_key(args: &Args) -> Result<Option<String>> {
    let from_flag = args.api_key.clone().map(|key| ("--api-key", key.into()));
    let found = from_flag.or_else(|| KEY_VARIABLES.into_iter().find_map(|name| Some((name, env::var_os(name)?))));
    let Some((source, key)) = found else { return Ok(None) };
    // An empty key is usually a shell variable that was never set, which must not leave the server open.
    let key = key.to_str().map(str::trim).filter(|key| !key.is_empty() && !key.contains(char::is_control));
    key.map(|key| Some(key.into())).ok_or(Error::BadKey(source))
}

fn bind(host: &str, port: u16) -> io::Result<TcpSocket> {
    let addresses = (host.trim_matches(['[', ']']), port).to_socket_addrs()?;
    let address = addresses.min_by_key(SocketAddr::is_ipv6).ok_or(io::ErrorKind::AddrNotAvailable)?;
    let socket = if address.is_ipv6() { TcpSocket::new_v6() } else { TcpSocket::new_v4() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    Ok(socket)
}

struct Signals([Signal; 2]);

impl Signals {
    async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }

    /// Waits for the first signal, and has a second end the process.
    async fn shutdown(mut self) {
        self.next().await;
        note("finishing the open requests; signal again to stop at once");
        tokio::spawn(async move {
            self.next().await;
            crate::exit::at_once(1)
        });
    }
}
