//! How the processes of a job find each other.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::Group;
use super::alarm::{Alarm, OnFailure};
use super::handshake::{self, Visitor};
use super::launch::Launch;
use super::message::{Outbox, Payload};
use crate::{Error, Result};

/// Past this many unfinished handshakes the oldest is dropped, so strays cannot keep a rank out.
const MAX_VISITORS: usize = 128;
const MAX_WARNINGS: usize = 16;
/// After a failure, how long rank 0 still admits ranks, to tell them of it.
const LAST_CALL: Duration = Duration::from_secs(5);

impl<M: Payload> Group<M> {
    /// Joins the job. For rank 0 it returns when all the others have, and the port is closed again.
    pub fn join(launch: &Launch, on_failure: Option<OnFailure>) -> Result<Arc<Self>> {
        launch.check()?;
        let (mut group, inbox) = Self::new(launch.rank, launch.ranks, Alarm::new(on_failure));
        group.spans_processes = true;
        group.is_on_one_host = launch.is_on_one_host();
        if launch.rank > 0 {
            group.attach(connect(launch)?, 0, inbox)?;
        } else if launch.ranks > 1 {
            group.admit(&listen(launch)?, launch, &inbox).map_err(|error| group.fail(error))?;
        }
        Ok(Arc::new(group))
    }

    fn admit(&mut self, listener: &TcpListener, launch: &Launch, inbox: &Outbox<M>) -> Result<()> {
        let mut has_joined: Vec<bool> = (0..launch.ranks).map(|rank| rank == 0).collect();
        let (start, mut failed_at, mut visitors, mut warnings) = (Instant::now(), None, VecDeque::new(), 0);
        while let Some(missing) = has_joined.iter().position(|joined| !joined) {
            if self.alarm.is_raised() && failed_at.get_or_insert_with(Instant::now).elapsed() > LAST_CALL {
                break;
            }
            if start.elapsed() > launch.join_timeout {
                let cause = format!(
                    "it did not join within {} s, as {} of {} ranks did; check that it started and can reach {}",
                    launch.join_timeout.as_secs(),
                    self.peers.len() + 1,
                    launch.ranks,
                    launch.address()
                );
                return Err(self.alarm.raise(missing, cause));
            }
            let arrivals = listener.incoming().take(MAX_VISITORS / 2).map_while(io::Result::ok);
            visitors.extend(arrivals.flat_map(Visitor::greet));
            visitors.drain(..visitors.len().saturating_sub(MAX_VISITORS));
            for mut visitor in std::mem::take(&mut visitors) {
                match visitor.poll(launch, &has_joined) {
                    Ok(None) => visitors.push_back(visitor),
                    Ok(Some(rank)) => {
                        has_joined[rank] = true;
                        self.attach(visitor.socket, rank, inbox.clone())?;
                    }
                    Err(reason) if warnings < MAX_WARNINGS => {
                        warnings += 1;
                        let origin = visitor.socket.peer_addr().map_or("a stranger".into(), |peer| peer.to_string());
                        tracing::warn!("turned away a connection from {origin}: {reason}");
                    }
                    Err(_) => {}
                }
            }
            sleep(Duration::from_millis(5));
        }
        self.check()
    }
}

fn listen(launch: &Launch) -> Result<TcpListener> {
    let bind = || {
        // A host's own name often resolves to loopback on that host alone, so a name means every interface.
        let ip = match launch.ip() {
            Some(ip) => ip,
            None if (&*launch.host, launch.port).to_socket_addrs()?.any(|address| address.is_ipv4()) => {
                IpAddr::V4(Ipv4Addr::UNSPECIFIED)
            }
            None => IpAddr::V6(Ipv6Addr::UNSPECIFIED),
        };
        let listener = TcpListener::bind((ip, launch.port))?;
        listener.set_nonblocking(true).map(|()| listener)
    };
    bind().map_err(|cause| {
        Error::Join(format!(
            "rank 0 cannot listen on {}: {cause}; MASTER_ADDR must be its host, and ASCEND_LLM_PORT a free port",
            launch.address()
        ))
    })
}

/// Rank 0 may start later, so it tries until it is refused or out of time.
fn connect(launch: &Launch) -> Result<TcpStream> {
    let start = Instant::now();
    loop {
        let problem = match try_connect(launch) {
            Ok(socket) => return Ok(socket),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => error.to_string(),
            Err(error) if start.elapsed() > launch.join_timeout => format!(
                "no answer in {} s ({error}); check that it started, and that no firewall blocks the port",
                launch.join_timeout.as_secs()
            ),
            Err(_) => {
                sleep(Duration::from_millis(100));
                continue;
            }
        };
        return Err(Error::Join(format!("rank {} cannot join rank 0 at {}: {problem}", launch.rank, launch.address())));
    }
}

fn try_connect(launch: &Launch) -> io::Result<TcpStream> {
    let addresses = match launch.ip() {
        Some(ip) => vec![(ip, launch.port).into()],
        None => (&*launch.host, launch.port).to_socket_addrs()?.collect(),
    };
    let mut socket = Err(ErrorKind::AddrNotAvailable.into());
    for address in addresses {
        socket = socket.or_else(|_: io::Error| TcpStream::connect_timeout(&address, handshake::TIME_LIMIT));
    }
    let socket = socket?;
    handshake::introduce(&socket, launch)?;
    Ok(socket)
}
