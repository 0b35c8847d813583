//! Ranks in another process than the hub. Each socket has a thread that reads it and one that writes it, so that a
//! stream only ever waits on a channel.
//!
//! A rank opens with the token and its introduction. All numbers are 64 bits, little-endian. Nothing is encrypted.

use std::io::{self, BufReader, BufWriter, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use acl_sys::{HCCL_E_REMOTE, HCCL_E_TCP_CONNECT};

use super::hub::{Hub, Introduction, Outlet, Reply};
use super::root::Root;
use super::{Call, Kind, error};
use crate::runtime::{Error, Result};

/// For connecting, for the opening words, and for a write to a peer that has stopped reading.
const PATIENCE: Duration = Duration::from_secs(20);
const ACCEPT_POLL_MILLIS: i32 = 100;

const REDUCE: u64 = 0;
const GATHER: u64 = 1;
const TIME_OUT: u64 = 2;

pub(super) enum Request {
    Contribute(Call, Vec<u8>),
    TimeOut(Duration),
}

fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    thread::Builder::new().name("acl-cpu-link".into()).spawn(work)
}

fn write_frame(socket: &TcpStream, words: &[u64], payload: &[u8]) -> io::Result<()> {
    let mut out = BufWriter::new(socket);
    words.iter().try_for_each(|word| out.write_all(&word.to_le_bytes()))?;
    out.write_all(payload)?;
    out.flush()
}

fn read_words<const N: usize>(input: &mut impl Read) -> io::Result<[u64; N]> {
    let mut words = [[0; 8]; N];
    input.read_exact(words.as_flattened_mut())?;
    Ok(words.map(u64::from_le_bytes))
}

/// Memory grows with what arrives, not with what was announced.
fn read_payload(input: &mut impl Read, len: u64) -> io::Result<Vec<u8>> {
    let mut payload = Vec::with_capacity(len.min(16 << 20) as usize);
    let read = input.take(len).read_to_end(&mut payload)?;
    if read as u64 == len { Ok(payload) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}

impl Request {
    fn write(&self, socket: &TcpStream) -> io::Result<()> {
        match self {
            Self::Contribute(Call { kind, dtype, count }, part) => {
                let (tag, op) = if let Kind::Reduce(op) = *kind { (REDUCE, op) } else { (GATHER, 0) };
                write_frame(socket, &[tag, op.into(), (*dtype).into(), *count], part)
            }
            Self::TimeOut(waited) => write_frame(socket, &[TIME_OUT, 0, 0, waited.as_millis() as u64], &[]),
        }
    }

    fn read(input: &mut impl Read) -> io::Result<Self> {
        let [tag, op, dtype, count] = read_words(input)?;
        let kind = match tag {
            REDUCE => Kind::Reduce(op as u32),
            GATHER => Kind::Gather,
            TIME_OUT => return Ok(Self::TimeOut(Duration::from_millis(count))),
            _ => return Err(io::ErrorKind::InvalidData.into()),
        };
        let call = Call { kind, dtype: dtype as u32, count };
        let len = call.part_bytes().map_err(|_| io::ErrorKind::InvalidData)?;
        Ok(Self::Contribute(call, read_payload(input, len as u64)?))
    }
}

fn write_reply(socket: &TcpStream, reply: &Reply) -> io::Result<()> {
    let (status, is_misuse, payload) = match reply {
        Ok(result) => (0, false, &result[..]),
        Err(error) => (error.status, error.is_misuse, error.message.as_bytes()),
    };
    write_frame(socket, &[status as u64, is_misuse.into(), payload.len() as u64], payload)
}

fn read_reply(input: &mut impl Read) -> io::Result<Reply> {
    let [status, is_misuse, len] = read_words(input)?;
    let payload = read_payload(input, len)?;
    if status == 0 {
        return Ok(Ok(Arc::new(payload)));
    }
    Ok(Err(Error {
        status: status as i32,
        message: String::from_utf8_lossy(&payload).into(),
        is_misuse: is_misuse != 0,
    }))
}

/// Waits briefly for a caller, and serves it on a thread of its own.
pub(super) fn admit_next(listener: &TcpListener, hub: &Arc<Hub>, token: u128) {
    let mut awaited = libc::pollfd { fd: listener.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    // SAFETY: the pointer is to one local entry.
    unsafe { libc::poll(&mut awaited, 1, ACCEPT_POLL_MILLIS) };
    if let Ok((socket, _)) = listener.accept() {
        let hub = hub.clone();
        // A caller that cannot be served sees its connection close.
        let _ = spawn(move || _ = serve(socket, &hub, token));
    }
}

fn serve(socket: TcpStream, hub: &Hub, token: u128) -> io::Result<()> {
    socket.set_nonblocking(false)?;
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(PATIENCE))?;
    socket.set_write_timeout(Some(PATIENCE))?;
    let mut input = BufReader::new(socket.try_clone()?);
    let [low, high, rank, ranks, device @ ..] = read_words::<7>(&mut input)?;
    if u128::from(high) << 64 | u128::from(low) != token {
        return Ok(());
    }
    socket.set_read_timeout(None)?;
    let (rank, (outlet, replies)) = (rank as u32, mpsc::channel());
    // It ends when the hub fails and drops the outlet.
    hub.add_courier(spawn(move || {
        if replies.iter().try_for_each(|reply| write_reply(&socket, &reply)).is_err() {
            let _ = socket.shutdown(Shutdown::Both);
        }
    })?);
    if let Err(refusal) = hub.join(Introduction { rank, ranks: ranks as u32, device }, outlet.clone()) {
        let _ = outlet.send(Err(refusal));
        return Ok(());
    }
    drop(outlet);
    while let Ok(request) = Request::read(&mut input) {
        match request {
            Request::Contribute(call, part) => hub.contribute(rank, call, part),
            Request::TimeOut(waited) => hub.time_out(waited),
        }
    }
    hub.leave(rank);
    Ok(())
}

/// A rank's connection to a hub.
pub(super) struct Connection {
    socket: TcpStream,
    requests: Sender<Request>,
}

impl Connection {
    /// The hub's replies go to `outlet`.
    pub fn open(root: &Root, introduction: Introduction, outlet: Outlet) -> Result<Self> {
        Self::connect(root, introduction, outlet).map_err(|cause| {
            let message = format!(
                "cannot reach the root at {}: {cause}; a root info serves one communicator, and across hosts the \
                 root needs HCCL_IF_IP or HCCL_SOCKET_IFNAME",
                root.address
            );
            error(HCCL_E_TCP_CONNECT, message)
        })
    }

    fn connect(root: &Root, Introduction { rank, ranks, device }: Introduction, outlet: Outlet) -> io::Result<Self> {
        let socket = TcpStream::connect_timeout(&root.address, PATIENCE)?;
        socket.set_nodelay(true)?;
        let opening = [root.token as u64, (root.token >> 64) as u64, rank.into(), ranks.into()];
        write_frame(&socket, &[&opening[..], &device].concat(), &[])?;
        let (mut input, output) = (BufReader::new(socket.try_clone()?), socket.try_clone()?);
        let (requests, queued) = mpsc::channel::<Request>();
        let connection = Self { socket, requests };
        spawn(move || _ = queued.iter().try_for_each(|request| request.write(&output)))?;
        spawn(move || {
            while let Ok(reply) = read_reply(&mut input) {
                let _ = outlet.send(reply);
            }
            let _ = outlet.send(Err(error(HCCL_E_REMOTE, "the root's process has gone, or refused the root info")));
        })?;
        Ok(connection)
    }

    /// A broken connection shows in the reply.
    pub fn send(&self, request: Request) {
        let _ = self.requests.send(request);
    }

    pub fn close(&self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.close();
    }
}
