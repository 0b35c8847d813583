//! Accepting connections, and draining them at the end.

use std::io::ErrorKind;
use std::pin::pin;
use std::time::{Duration, Instant};

use axum::Router;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::connection;
use crate::serve::Shared;

/// How long requests that outlast the drain have to send their error.
const GRACE_PERIOD: Duration = Duration::from_secs(1);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
const BETWEEN_WARNINGS: Duration = Duration::from_secs(60);

pub(in crate::serve) async fn run(
    shared: &Shared,
    router: Router,
    listener: TcpListener,
    shutdown: impl Future<Output = ()>,
) {
    let (is_draining, mut connections) = (watch::Sender::new(false), JoinSet::new());
    let (mut shutdown, mut last_warning) = (pin!(shutdown), None);
    loop {
        tokio::select! {
            socket = accept(&listener, &mut last_warning) => {
                let client_timeout = shared.server.client_timeout;
                connections.spawn(connection::serve(socket, router.clone(), client_timeout, is_draining.subscribe()));
            }
            Some(_) = connections.join_next() => {}
            () = &mut shutdown => break,
        }
    }
    drop(listener);
    is_draining.send_replace(true);
    if timeout(shared.server.drain_timeout, join_all(&mut connections)).await.is_err() {
        tracing::warn!("the drain ran out of time; connections still open: {}", connections.len());
        shared.is_overdue.send_replace(true);
        let _ = timeout(GRACE_PERIOD, join_all(&mut connections)).await;
        connections.shutdown().await;
    }
}

/// Waits out errors, such as having no file descriptor left.
async fn accept(listener: &TcpListener, last_warning: &mut Option<Instant>) -> TcpStream {
    loop {
        match listener.accept().await {
            Ok((socket, _)) => return socket,
            Err(error) if matches!(error.kind(), ErrorKind::ConnectionAborted | ErrorKind::ConnectionReset) => {}
            Err(error) => {
                if last_warning.is_none_or(|time| time.elapsed() > BETWEEN_WARNINGS) {
                    *last_warning = Some(Instant::now());
                    tracing::warn!("new clients must wait: {error}; raise the limit on open files (ulimit -n)");
                }
                sleep(ACCEPT_RETRY).await;
            }
        }
    }
}

async fn join_all(connections: &mut JoinSet<()>) {
    while connections.join_next().await.is_some() {}
}
