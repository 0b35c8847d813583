//! Accepting connections, and draining them at the end.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::serve::Listener;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::{Shared, connection, error, routes};

/// How long requests that outlast the drain have to send their error.
const TIME_TO_SAY_SO: Duration = Duration::from_secs(1);

pub(super) async fn run(shared: Arc<Shared>, mut listener: TcpListener, shutdown: impl Future<Output = ()>) {
    let router = routes(shared.clone()).fallback(error::no_route);
    let (is_draining, mut connections) = (watch::Sender::new(false), JoinSet::new());
    let mut shutdown = pin!(shutdown);
    loop {
        tokio::select! {
            // axum's `accept` waits out errors, such as having no file descriptor left.
            (socket, _) = Listener::accept(&mut listener) => {
                let patience = shared.server.client_timeout;
                connections.spawn(connection::serve(socket, router.clone(), patience, is_draining.subscribe()));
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
        let _ = timeout(TIME_TO_SAY_SO, join_all(&mut connections)).await;
        connections.shutdown().await;
    }
}

async fn join_all(connections: &mut JoinSet<()>) {
    while connections.join_next().await.is_some() {}
}
