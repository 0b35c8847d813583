//! Whose process is at the other end of a loopback connection. Any local user can reach a loopback port, so a job
//! without a secret asks the kernel.

use std::fs;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, TcpStream};

use super::launch::SECRET_VARIABLE;

const TABLES: [&str; 2] = ["/proc/net/tcp", "/proc/net/tcp6"];
/// A table is not read at one instant, so it can miss a socket while others come and go.
const ATTEMPTS: usize = 3;

/// Fails unless one user owns both ends. `PermissionDenied` is a refusal, which trying again would not change.
pub(super) fn check_same_user(socket: &TcpStream) -> io::Result<()> {
    let refusal = |reason| Err(io::Error::new(ErrorKind::PermissionDenied, reason));
    let (here, there) = (socket.local_addr()?, socket.peer_addr()?);
    for _ in 0..ATTEMPTS {
        let table: String = TABLES.iter().flat_map(fs::read_to_string).collect();
        if table.is_empty() {
            return refusal(format!("this system does not tell who owns a connection; set {SECRET_VARIABLE}"));
        }
        match owner(&table, here, there).zip(owner(&table, there, here)) {
            Some((ours, theirs)) if ours == theirs => return Ok(()),
            Some((_, theirs)) => {
                return refusal(format!(
                    "it belongs to another user ({theirs}); give each job a port of its own, or all ranks of one job \
                     the same {SECRET_VARIABLE}"
                ));
            }
            None => {}
        }
    }
    Err(io::Error::other(format!("the owner of its connection cannot be found; set {SECRET_VARIABLE}")))
}

/// The user of the socket from `local` to `remote`. One that its process has closed has no inode, and shows as root's.
fn owner(table: &str, local: SocketAddr, remote: SocketAddr) -> Option<u32> {
    let is = |text, expected: SocketAddr| address(text) == Some((expected.ip().to_canonical(), expected.port()));
    table.lines().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, from, to, _, _, _, _, user, _, inode, ..] if inode != "0" && is(from, local) && is(to, remote) => {
            user.parse().ok()
        }
        _ => None,
    })
}

/// The kernel prints an address as 32-bit words in its own byte order.
fn address(text: &str) -> Option<(IpAddr, u16)> {
    let (words, port) = text.split_once(':')?;
    let word = |at| Some(u32::from_str_radix(words.get(at..at + 8)?, 16).ok()?.to_ne_bytes());
    let bytes = (0..words.len()).step_by(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    let ip = match <[u8; 4]>::try_from(&bytes[..]) {
        Ok(v4) => IpAddr::from(v4),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?),
    };
    Some((ip.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}

#[cfg(all(test, target_endian = "little"))]
mod tests {
    use super::*;

    #[test]
    fn each_end_has_its_own_owner_and_a_closed_one_has_none() {
        let table = "\
            sl local_address rem_address st tx_queue rx_queue tr tm->when retrnsmt uid timeout inode
            0: 0100007F:733D 0100007F:C350 01 00000000:00000000 00:00000000 00000000 1000 0 71 1
            1: 0000000000000000FFFF00000100007F:C350 0000000000000000FFFF00000100007F:733D 01 0:0 0:0 0 1001 0 72 1
            2: 0100007F:C351 0100007F:733D 05 00000000:00000000 03:00001770 00000000 0 0 0 3";
        let at = |port| SocketAddr::from(([127, 0, 0, 1], port));
        let owners = [(29501, 50000), (50000, 29501), (50001, 29501)].map(|(from, to)| owner(table, at(from), at(to)));
        assert_eq!(owners, [Some(1000), Some(1001), None]);
    }
}
