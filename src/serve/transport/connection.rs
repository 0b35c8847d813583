//! One client's connection, which it cannot hold without using.

use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::watch;
use tokio::time::{Sleep, sleep};

/// What hyper may buffer for a connection, which also limits a request's head.
const BUFFER_BYTES: usize = 64 << 10;
/// How often a connection with unread bytes is checked for its end.
const HANG_UP_CHECK: Duration = Duration::from_millis(50);

/// A client that breaks the protocol or the connection is nothing to report.
pub(super) async fn serve(socket: TcpStream, router: Router, timeout: Duration, mut draining: watch::Receiver<bool>) {
    // Tokens are small writes, which must not wait for each other.
    let _ = socket.set_nodelay(true);
    let (reader, writer) = socket.into_split();
    let socket = TokioIo::new(Socket { reader: &reader, writer, timeout, stall: None });
    let mut builder = http1::Builder::new();
    // It runs from the end of the last answer, so it also closes idle connections.
    builder.timer(TokioTimer::new()).header_read_timeout(timeout).max_buf_size(BUFFER_BYTES);
    let mut connection = pin!(builder.serve_connection(socket, TowerToHyperService::new(router)));
    let serving = async {
        tokio::select! {
            biased;
            _ = &mut connection => return,
            _ = draining.changed() => connection.as_mut().graceful_shutdown(),
        }
        let _ = connection.await;
    };
    tokio::select! {
        biased;
        () = serving => {}
        () = hang_up(&reader) => {}
    }
}

/// Completes soon after the client has closed its end. hyper sees that only if nothing has followed the request.
async fn hang_up(reader: &OwnedReadHalf) {
    let mut is_closed = false;
    while !is_closed {
        is_closed = reader.ready(Interest::READABLE).await.map_or(true, |ready| ready.is_read_closed());
        sleep(HANG_UP_CHECK).await;
    }
}

/// A socket that can be watched while it is read, and whose writes fail once the peer has taken nothing for too long.
struct Socket<'a> {
    reader: &'a OwnedReadHalf,
    writer: OwnedWriteHalf,
    timeout: Duration,
    stall: Option<Pin<Box<Sleep>>>,
}

impl AsyncRead for Socket<'_> {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        loop {
            ready!(self.reader.as_ref().poll_read_ready(context))?;
            match self.reader.try_read(buffer.initialize_unfilled()) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                read => return Poll::Ready(read.map(|bytes| buffer.advance(bytes))),
            }
        }
    }
}

impl AsyncWrite for Socket<'_> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(self: Pin<&mut Self>, context: &mut Context, parts: &[IoSlice]) -> Poll<io::Result<usize>> {
        let Self { writer, timeout, stall, .. } = self.get_mut();
        let written = Pin::new(writer).poll_write_vectored(context, parts);
        if written.is_ready() {
            *stall = None;
            return written;
        }
        let stall = stall.get_or_insert_with(|| Box::pin(sleep(*timeout)));
        stall.as_mut().poll(context).map(|()| Err(io::ErrorKind::TimedOut.into()))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.writer).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.writer).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use axum::body::Body;
    use axum::routing::get;
    use tokio::io::AsyncWriteExt;
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn a_client_that_stops_reading_is_dropped() {
        let endless = async || Body::from_stream(futures_util::stream::repeat(Ok::<_, Infallible>(&[0; 4096][..])));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        client.write_all(b"GET / HTTP/1.1\r\n\r\n").await.unwrap();
        let ((socket, _), (_sender, draining)) = (listener.accept().await.unwrap(), watch::channel(false));
        let serving = serve(socket, Router::new().route("/", get(endless)), Duration::from_millis(50), draining);
        tokio::time::timeout(Duration::from_secs(30), serving).await.unwrap();
    }
}
