//! Rank 0 and a follower prove to each other that they hold the job's secret, without sending it.
//!
//! ```text
//! rank 0:    MAGIC, challenge
//! follower:  challenge, its rank, the number of ranks, proof
//! rank 0:    verdict, proof
//! ```
//!
//! A proof is an HMAC-SHA256 over the speaker's role and all that has been said. Every part has a fixed size. Without
//! a secret anyone could give one, so each side also checks that the other is a process of the same user.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use hmac_sha256::HMAC;
use rand::RngExt;
use rand_chacha::ChaCha20Rng;

use super::launch::{Launch, SECRET_VARIABLE};
use super::owner::check_same_user;

pub(super) const TIME_LIMIT: Duration = Duration::from_secs(10);
const MAGIC: &[u8; 16] = b"ascend-llm ranks";
const GREETING_BYTES: usize = 16 + 32;
const CLAIM_BYTES: usize = 32 + 4 + 4;
const PROOF_BYTES: usize = 32;

const ADMITTED: u8 = 0;
const WRONG_SECRET: u8 = 1;
const WRONG_SIZE: u8 = 2;
const RANK_TAKEN: u8 = 3;

fn challenge() -> [u8; 32] {
    rand::make_rng::<ChaCha20Rng>().random()
}

fn prove(launch: &Launch, parts: &[&[u8]]) -> HMAC {
    let mut mac = HMAC::new(launch.secret.as_deref().unwrap_or_default());
    parts.iter().for_each(|part| mac.update(part));
    mac
}

/// It takes the same time wherever the proof is wrong.
fn is_proved(expected: HMAC, proof: &[u8]) -> bool {
    proof.try_into().is_ok_and(|proof| expected.finalize_verify(proof))
}

/// A connection to rank 0 that has proved nothing yet. It never blocks, so it cannot hold up the others.
pub(super) struct Visitor {
    pub socket: TcpStream,
    greeting: Vec<u8>,
    reply: Vec<u8>,
    arrived: Instant,
}

impl Visitor {
    pub fn greet(mut socket: TcpStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        let greeting = [&MAGIC[..], &challenge()].concat();
        socket.write_all(&greeting)?;
        Ok(Self { socket, greeting, reply: Vec::new(), arrived: Instant::now() })
    }

    /// Its rank once it is admitted, `None` while its reply is incomplete, or why it is turned away.
    pub fn poll(&mut self, launch: &Launch, has_joined: &[bool]) -> io::Result<Option<usize>> {
        let missing = CLAIM_BYTES + PROOF_BYTES - self.reply.len();
        match (&self.socket).take(missing as u64).read_to_end(&mut self.reply) {
            Err(error) if error.kind() == ErrorKind::WouldBlock && self.arrived.elapsed() < TIME_LIMIT => {
                return Ok(None);
            }
            Ok(read) if read == missing => {}
            _ => return Err(io::Error::other("it did not answer the challenge")),
        }
        let (claim, proof) = self.reply.split_at(CLAIM_BYTES);
        let number = |at: usize| u32::from_le_bytes(std::array::from_fn(|byte| claim[at + byte])) as usize;
        let (rank, ranks) = (number(32), number(36));
        if !is_proved(prove(launch, &[b"follower", &self.greeting, claim]), proof) {
            // A stranger gets no proof to guess the secret from.
            self.socket.write_all(&[WRONG_SECRET; 1 + PROOF_BYTES])?;
            return Err(io::Error::other("it does not hold the job's secret"));
        }
        if launch.secret.is_none() {
            check_same_user(&self.socket)?;
        }
        let verdict = match has_joined.get(rank) {
            Some(false) if ranks == launch.ranks => ADMITTED,
            Some(true) if ranks == launch.ranks => RANK_TAKEN,
            _ => WRONG_SIZE,
        };
        let proof = prove(launch, &[b"leader", &self.greeting, claim, &[verdict]]).finalize();
        self.socket.write_all(&[&[verdict][..], &proof].concat())?;
        if verdict != ADMITTED {
            return Err(io::Error::other(format!("the job has no place for a rank {rank} of {ranks}")));
        }
        Ok(Some(rank))
    }
}

/// The follower's side. `PermissionDenied` is a refusal, which trying again would not change.
pub(super) fn introduce(mut socket: &TcpStream, launch: &Launch) -> io::Result<()> {
    let refusal = |reason: String| Err(io::Error::new(ErrorKind::PermissionDenied, reason));
    socket.set_read_timeout(Some(TIME_LIMIT))?;
    let mut greeting = [0; GREETING_BYTES];
    socket.read_exact(&mut greeting)?;
    if !greeting.starts_with(MAGIC) {
        return refusal("another program holds that port; set ASCEND_LLM_PORT to a free one on every host".into());
    }
    if launch.secret.is_none() {
        check_same_user(socket)?;
    }
    let (rank, ranks) = (launch.rank, launch.ranks);
    let claim = [&challenge()[..], &(rank as u32).to_le_bytes(), &(ranks as u32).to_le_bytes()].concat();
    socket.write_all(&[&claim[..], &prove(launch, &[b"follower", &greeting, &claim]).finalize()].concat())?;

    let mut answer = [0; 1 + PROOF_BYTES];
    socket.read_exact(&mut answer)?;
    let (verdict, proof) = answer.split_at(1);
    if !is_proved(prove(launch, &[b"leader", &greeting, &claim, verdict]), proof) {
        return refusal(format!("the secrets differ; give {SECRET_VARIABLE} the same value on every host"));
    }
    match verdict[0] {
        ADMITTED => Ok(()),
        RANK_TAKEN => refusal(format!("another process has already joined as rank {rank}")),
        _ => refusal(format!("its job does not have {ranks} ranks; give each job a port of its own")),
    }
}
