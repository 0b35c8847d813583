//! Carries a rank's channels over a TCP connection, and raises the alarm when the other end is gone.
//!
//! A frame is a little-endian `u32` and that many bytes of JSON. Heartbeats come from the writing thread, so a rank
//! that is busy loading still sends them.

use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use super::Group;
use super::alarm::Alarm;
use super::message::{Message, Outbox, Payload};
use crate::{Error, Result};

const HEARTBEAT: Duration = Duration::from_secs(1);
/// A peer that has said nothing for this long is dead: its host is down, cut off or frozen.
const SILENCE: Duration = Duration::from_secs(15);
/// Room for a step of the most tokens that an engine takes.
const MAX_FRAME_BYTES: usize = 256 << 20;

impl<M: Payload> Group<M> {
    /// Makes rank `peer`, at the other end of `socket`, one of this rank's peers.
    pub(super) fn attach(&mut self, socket: TcpStream, peer: usize, inbox: Outbox<M>) -> Result<()> {
        let reading = configure(&socket)
            .map_err(|cause| Error::Join(format!("cannot set up the connection to rank {peer}: {cause}")))?;
        let (outbox, outgoing) = mpsc::channel();
        self.peers.push(outbox.clone());
        self.alarm.listen(Box::new(move |error| {
            if let Error::RankFailed { rank, cause } = error {
                let _ = outbox.send(Arc::new(Message::Failed { rank: *rank, cause: cause.clone() }));
            }
        }));
        let alarm = self.alarm.clone();
        // A failed write needs no report of its own: the reader finds the connection closed or silent.
        self.spawn(format!("ascend-llm-to-{peer}"), move || drop(write_all(socket, &outgoing)))?;
        self.spawn(format!("ascend-llm-from-{peer}"), move || read_all(reading, peer, &inbox, &alarm))
    }
}

fn configure(socket: &TcpStream) -> io::Result<TcpStream> {
    socket.set_nonblocking(false)?;
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(SILENCE))?;
    socket.set_write_timeout(Some(SILENCE))?;
    socket.try_clone()
}

fn write_all<M: Payload>(mut socket: TcpStream, outgoing: &Receiver<Arc<Message<M>>>) -> io::Result<()> {
    let mut frame = Vec::new();
    loop {
        // The alarm's listener keeps the channel open until the last message.
        let message = outgoing.recv_timeout(HEARTBEAT).unwrap_or_else(|_| Arc::new(Message::Heartbeat));
        frame.clear();
        frame.extend([0; 4]);
        serde_json::to_writer(&mut frame, &*message)?;
        let length = u32::try_from(frame.len() - 4).unwrap_or(u32::MAX);
        frame[..4].copy_from_slice(&length.to_le_bytes());
        socket.write_all(&frame)?;
        if matches!(*message, Message::Stop | Message::Failed { .. }) {
            return Ok(());
        }
    }
}

fn read_all<M: Payload>(socket: TcpStream, peer: usize, inbox: &Outbox<M>, alarm: &Alarm) {
    let mut socket = BufReader::new(socket);
    let (rank, cause) = loop {
        match read_frame(&mut socket) {
            Ok(Message::Heartbeat) => {}
            Ok(Message::Failed { rank, cause }) => break (rank, cause),
            Ok(Message::Stop) => return drop(inbox.send(Arc::new(Message::Stop))),
            Ok(message) => drop(inbox.send(Arc::new(message))),
            Err(error) => break (peer, explain(&error)),
        }
    };
    alarm.raise(rank, cause);
}

fn read_frame<M: Payload>(socket: &mut impl Read) -> io::Result<Message<M>> {
    let mut length = [0; 4];
    socket.read_exact(&mut length)?;
    let length = u32::from_le_bytes(length) as usize;
    if length > MAX_FRAME_BYTES {
        return Err(io::Error::new(ErrorKind::InvalidData, format!("it is {length} bytes long")));
    }
    let mut frame = Vec::new();
    if socket.take(length as u64).read_to_end(&mut frame)? < length {
        return Err(ErrorKind::UnexpectedEof.into());
    }
    serde_json::from_slice(&frame).map_err(|error| io::Error::new(ErrorKind::InvalidData, error))
}

fn explain(error: &io::Error) -> String {
    match error.kind() {
        ErrorKind::WouldBlock | ErrorKind::TimedOut => {
            format!("it has been silent for {} s; its host is down, cut off or frozen", SILENCE.as_secs())
        }
        ErrorKind::InvalidData => format!("a message from it cannot be read ({error}); run one version on all hosts"),
        _ => "its connection closed; the process was killed or crashed, and its own output may say why".into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_that_is_too_long_cut_short_or_garbled_is_an_error() {
        let read = |length: u32, body: &[u8]| read_frame::<()>(&mut &[&length.to_le_bytes(), body].concat()[..]);
        assert!(matches!(read(12, br#"{"Number":7}"#), Ok(Message::Number(7))));
        assert!(explain(&read(u32::MAX, b"").unwrap_err()).contains("4294967295 bytes long"));
        assert!(explain(&read(12, br#"{"Num"#).unwrap_err()).contains("connection closed"));
        assert!(explain(&read(7, br#""Dance""#).unwrap_err()).contains("one version"));
    }
}
