//! Just enough of an HTTP client to talk to the server, and to hang up on it. The benchmark uses it too.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use serde_json::Value;

#[derive(Debug, Clone, Copy)]
pub struct Client(pub SocketAddr);

impl Client {
    pub fn connect(self) -> TcpStream {
        let socket = TcpStream::connect(self.0).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(300))).unwrap();
        socket
    }

    /// Sends a request without waiting for the answer. Each of `headers` ends its line.
    pub fn send(self, method_and_path: &str, headers: &str, body: &str) -> TcpStream {
        let mut socket = self.connect();
        let head = format!("{method_and_path} HTTP/1.1\r\nHost: test\r\n{headers}Content-Length: {}", body.len());
        socket.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).unwrap();
        socket
    }

    pub fn post(self, path: &str, body: &Value) -> Reply {
        Reply::read(self.send(&format!("POST {path}"), "", &body.to_string()))
    }
}

/// An answer whose head has been read. Dropping it hangs up.
pub struct Reply {
    pub status: u16,
    /// In lower case.
    pub head: String,
    socket: BufReader<TcpStream>,
}

impl Reply {
    pub fn read(socket: TcpStream) -> Self {
        let (mut socket, mut head) = (BufReader::new(socket), String::new());
        while !head.ends_with("\r\n\r\n") {
            assert_ne!(socket.read_line(&mut head).unwrap(), 0, "the connection closed after {head:?}");
        }
        Self { status: head[9..12].parse().unwrap(), head: head.to_lowercase(), socket }
    }

    pub fn text(mut self) -> String {
        let length = self.head.lines().find_map(|line| line.strip_prefix("content-length: ")).unwrap().parse().unwrap();
        self.take(length)
    }

    pub fn json(self) -> Value {
        serde_json::from_str(&self.text()).unwrap()
    }

    /// The next event of a stream, or `None` for `[DONE]`. The server sends each as one chunk.
    pub fn event(&mut self) -> Option<Value> {
        loop {
            let mut size = String::new();
            self.socket.read_line(&mut size).unwrap();
            let size = usize::from_str_radix(size.trim(), 16).expect("the stream was cut off");
            assert_ne!(size, 0, "the stream ended without [DONE]");
            if let Some(data) = self.take(size + 2).strip_prefix("data: ") {
                return (data.trim() != "[DONE]").then(|| serde_json::from_str(data).unwrap());
            }
        }
    }

    pub fn events(mut self) -> Vec<Value> {
        std::iter::from_fn(|| self.event()).collect()
    }

    fn take(&mut self, length: usize) -> String {
        let mut bytes = vec![0; length];
        self.socket.read_exact(&mut bytes).unwrap();
        String::from_utf8(bytes).unwrap()
    }
}
