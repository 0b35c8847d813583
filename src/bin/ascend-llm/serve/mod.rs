//! `ascend-llm serve`.

mod signals;
mod vllm;

use std::ffi::OsString;
use std::net::{SocketAddr, ToSocketAddrs};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;
use std::{env, io};

use ascend_llm::serve::Server;
use ascend_llm::{EngineBuilder, Launch};
use serde_json::{Map, Value};
use tokio::net::TcpSocket;
use tracing::Level;

use self::signals::Signals;
use crate::args::{DEFAULT_MAX_BATCH, EngineArgs};
use crate::output::note;
use crate::{Error, Result, exit, load};

const KEY_VARIABLES: [&str; 2] = ["ASCEND_LLM_API_KEY", "VLLM_API_KEY"];
/// Connections that the kernel holds until they are accepted.
const BACKLOG: u32 = 4096;
const MAX_OPEN_FILES: libc::rlim_t = 1 << 16;

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub struct Args {
    #[command(flatten)]
    engine: EngineArgs,
    /// Run N copies of the model, each on --tp devices of its own
    #[arg(long, value_name = "N", default_value = "1")]
    data_parallel_size: NonZeroUsize,
    /// The share of each device's whole memory for weights, activations and the KV cache, as in vLLM
    #[arg(long, value_name = "SHARE", conflicts_with = "memory_utilization")]
    gpu_memory_utilization: Option<f64>,
    /// A Jinja file to use in place of the model's chat template
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
    /// Values for the template where a request gives none, such as '{"enable_thinking": false}'
    #[arg(long, value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<Map<String, Value>>(text))]
    default_chat_template_kwargs: Option<Map<String, Value>>,
    /// error, warn, info or debug; from info on, each request gets a line
    #[arg(long, value_name = "LEVEL", env = "ASCEND_LLM_LOG_LEVEL", default_value = "info", value_parser = log_level)]
    pub log_level: Level,
    /// The address to listen on; 0.0.0.0 lets other hosts in
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 takes a free one
    #[arg(long, default_value_t = 8000)]
    port: u16,
    /// Require this key of API clients; other users can read a flag, so prefer ASCEND_LLM_API_KEY or VLLM_API_KEY
    #[arg(long, value_name = "KEY", allow_hyphen_values = true)]
    api_key: Option<String>,
    /// The model's name in the API, and any others that it answers to [default: --model as given]
    #[arg(long, value_name = "NAME", num_args = 1..)]
    served_model_name: Vec<String>,
    /// How many requests may wait beyond --max-batch; more get a 429 [default: 4096]
    #[arg(long, value_name = "N")]
    max_queue: Option<usize>,
    /// A larger body gets a 413 [default: 4 MiB, and 32 bytes for each token of the context]
    #[arg(long, value_name = "BYTES")]
    max_body_bytes: Option<NonZeroUsize>,
    /// How long a client may stay idle, take to send a request, or leave an answer unread [default: 60]
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u64).range(1..))]
    client_timeout: Option<u64>,
    /// How long open requests may go on after SIGTERM or Ctrl-C
    #[arg(long, value_name = "SECONDS", default_value_t = 25)]
    drain_timeout: u64,
}

/// The whole command line, with vLLM's flags rewritten if it is `serve`'s. It exits if they ask for what we lack.
pub fn in_our_terms(mut args: Vec<OsString>) -> Vec<OsString> {
    if args.get(1).is_some_and(|command| command == "serve") {
        let translation = vllm::translate(args.split_off(2)).unwrap_or_else(|message| {
            note(format_args!("error: {message}"));
            exit::at_once(2)
        });
        if !translation.unneeded.is_empty() {
            note(format_args!("these flags change nothing here: {}", translation.unneeded.join(" ")));
        }
        args.extend(translation.args);
    }
    args
}

pub fn run(args: &Args) -> Result {
    let (signals, drain) = (Signals::watch().map_err(Error::Signals)?, Duration::from_secs(args.drain_timeout));
    raise_limit_on_open_files();
    let replicas = args.data_parallel_size.get();
    match Launch::from_env()? {
        Some(_) if replicas > 1 => {
            let advice = "--data-parallel-size runs all replicas in one process; start it without a launcher";
            return Err(ascend_llm::Error::Unsupported(advice.into()).into());
        }
        // A launcher signals every rank, and rank 0 needs the others to finish its requests.
        Some(launch) if launch.rank() > 0 => drop(signals.defer("waiting for rank 0 to stop", drain)),
        _ => {}
    }
    load::follow_if_launched(&args.engine.model, args.engine.eager)?;
    let key = api_key(args)?;
    let cannot_listen = |cause| Error::Listen { host: args.host.clone(), port: args.port, cause };
    // A port in use shows now, before the long load. Until the socket listens, clients are refused and not left hanging.
    let socket = bind(&args.host, args.port).map_err(cannot_listen)?;

    let replicas = load::replicas(&args.engine, replicas, |builder| with_server_flags(builder, args))?;
    if let Err(error) = replicas.engines()[0].chat_template() {
        note(format_args!("warning: only /v1/completions will work: {error}"));
    }
    let mut names = args.served_model_name.clone();
    names.extend(names.is_empty().then(|| args.engine.model.model.display().to_string()));
    let mut server = Server::new(replicas.clone()).model_names(&names).drain_timeout(drain);
    if let Some(key) = &key {
        server = server.api_key(key);
    }
    if let Some(bytes) = args.max_body_bytes {
        server = server.max_body_bytes(bytes.get());
    }
    if let Some(seconds) = args.client_timeout {
        server = server.client_timeout(Duration::from_secs(seconds));
    }

    let serve = async {
        let signalled = signals.defer("finishing the open requests", drain);
        let listener = socket.listen(BACKLOG)?;
        let address = listener.local_addr()?;
        if key.is_none() && !address.ip().is_loopback() {
            note("warning: anyone who can reach this port can use the model; set ASCEND_LLM_API_KEY");
        }
        note(format_args!("serving {} at http://{address}", names[0]));
        server.run(listener, async { drop(signalled.await) }).await;
        Ok(())
    };
    // The threads only move bytes, and a host with cards has hundreds of cores.
    let threads = std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(4).min(8));
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build();
    let runtime = runtime.map_err(cannot_listen)?;
    let served = runtime.block_on(serve).map_err(cannot_listen);
    // Dropping it would wait for as long as a schema takes to compile.
    runtime.shutdown_timeout(Duration::from_secs(1));
    served?;
    Ok(replicas.health()?)
}

fn with_server_flags(builder: EngineBuilder, args: &Args) -> EngineBuilder {
    let max_batch = args.engine.sizing.max_batch.map_or(DEFAULT_MAX_BATCH, NonZeroUsize::get);
    let mut builder = builder.max_batch(max_batch).require_tokenizer(true);
    if let Some(requests) = args.max_queue {
        builder = builder.max_queue(requests);
    }
    if let Some(share) = args.gpu_memory_utilization {
        builder = builder.total_memory_utilization(share);
    }
    if let Some(path) = &args.chat_template {
        builder = builder.chat_template(path);
    }
    builder.chat_template_defaults(args.default_chat_template_kwargs.clone().unwrap_or_default())
}

/// It also takes Python's names for the levels.
fn log_level(name: &str) -> std::result::Result<Level, &'static str> {
    match name.to_ascii_lowercase().as_str() {
        "critical" => Ok(Level::ERROR),
        "warning" => Ok(Level::WARN),
        name => name.parse().map_err(|_| "must be error, warn, info or debug"),
    }
}

/// Each client takes a descriptor, and the usual soft limit of 1,024 is less than the queue holds. If the limit stays,
/// the server warns when it is reached.
fn raise_limit_on_open_files() {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls get a pointer to a local.
    unsafe {
        if libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) == 0 {
            limit.rlim_cur = limit.rlim_max.min(MAX_OPEN_FILES).max(limit.rlim_cur);
            libc::setrlimit(libc::RLIMIT_NOFILE, &limit);
        }
    }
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
