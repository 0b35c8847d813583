//! Accepting connections, and draining them at the end.

use std::pin::pin;
use std::time::Duration;

use axum::Router;
use axum::serve::Listener;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::connection;
use crate::serve::Shared;

/// How long requests that outlast the drain have to send their error.
const GRACE_PERIOD: Duration = Duration::from_secs(1);

pub(in crate::serve) async fn run(
    shared: &Shared,
    router: Router,
    mut listener: TcpListener,
    shutdown: impl Future<Output = ()>,
) {
    let (is_draining, mut connections) = (watch::Sender::new(false), JoinSet::new());
    let mut shutdown = pin!(shutdown);
    loop {
        tokio::select! {
            // axum's `accept` waits out errors, such as having no file descriptor left.
            (socket, _) = Listener::accept(&mut listener) => {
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

async fn join_all(connections: &mut JoinSet<()>) {
    while connections.join_next().await.is_some() {}
}
