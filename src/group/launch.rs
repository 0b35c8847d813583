//! A process's place in a job that a launcher started.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::num::NonZeroUsize;
use std::time::Duration;

use crate::acl::{Device, DeviceSpec};
use crate::{Error, Result};

pub(super) const SECRET_VARIABLE: &str = "ASCEND_LLM_SECRET";
/// Whoever overhears a handshake can test guesses at leisure.
const MIN_SECRET_BYTES: usize = 16;
const MAX_RANKS: usize = 1024;
const DEFAULT_MASTER_PORT: usize = 29500;

/// The rank, the number of ranks, and the same two on this host: from torchrun, Open MPI and MPICH.
const LAUNCHERS: [[&str; 4]; 3] = [
    ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"],
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
];

/// This process's place in a job of one process for each device, on any number of hosts.
///
/// Every process builds the same engine. Rank 0 gets it, and the others serve it:
///
/// ```no_run
/// use ascend_llm::{Engine, Launch};
///
/// let builder = Engine::builder("/models/Qwen3-235B-A22B");
/// let engine = match Launch::from_env()? {
///     Some(launch) if launch.rank() > 0 => return builder.launch(launch).follow(),
///     Some(launch) => builder.launch(launch).build()?,
///     None => builder.tensor_parallel(8).build()?,
/// };
/// # Ok::<(), ascend_llm::Error>(())
/// ```
#[derive(Clone)]
pub struct Launch {
    pub(super) rank: usize,
    pub(super) ranks: usize,
    local_rank: usize,
    local_ranks: usize,
    pub(super) host: String,
    pub(super) port: u16,
    pub(super) secret: Option<Vec<u8>>,
    pub(super) join_timeout: Duration,
}

impl Launch {
    /// Rank `rank` of `ranks`, whose rank 0 listens on `host` and `port`.
    pub fn new(rank: usize, ranks: usize, host: impl Into<String>, port: u16) -> Self {
        let (host, join_timeout) = (host.into(), Duration::from_secs(120));
        Self { rank, ranks, local_rank: 0, local_ranks: 1, host, port, secret: None, join_timeout }
    }

    /// Reads the variables that `torchrun` or `mpirun` set, and `ASCEND_LLM_PORT` and `ASCEND_LLM_SECRET`. It is `None`
    /// if no launcher started several processes. `docs/guide/multi-card.md` lists the variables.
    ///
    /// # Errors
    /// If a variable is out of range, or the job spans hosts without `MASTER_ADDR` or a secret.
    pub fn from_env() -> Result<Option<Self>> {
        Self::from_variables(|name| std::env::var_os(name).map(|value| value.to_string_lossy().into_owned()))
    }

    fn from_variables(lookup: impl Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let text = |name: &str| lookup(name).filter(|value| !value.is_empty());
        let number = |name: &'static str| {
            let bad = |value| Error::BadSetting { name, value: format!("{value:?}"), expected: "from 0 to 65535" };
            text(name).map(|value| value.trim().parse::<u16>().map(usize::from).map_err(|_| bad(value))).transpose()
        };
        let is_used = |[rank, ranks, ..]: &[&str; 4]| text(rank).is_some() && text(ranks).is_some();
        let Some(names) = LAUNCHERS.into_iter().find(is_used) else { return Ok(None) };
        let [rank, ranks, local_rank, local_ranks] = names.map(number);
        let (Some(rank), Some(ranks @ (0 | 2..))) = (rank?, ranks?) else { return Ok(None) };
        let local_ranks = local_ranks?.unwrap_or(1);

        let host = if local_ranks == ranks { Some(Ipv4Addr::LOCALHOST.to_string()) } else { text("MASTER_ADDR") };
        let host = host.ok_or_else(|| {
            Error::Join("the job spans several hosts, so MASTER_ADDR must be set to the address of rank 0's".into())
        })?;
        let port = match number("ASCEND_LLM_PORT")? {
            Some(port) => port,
            // torchrun itself listens on MASTER_PORT.
            None => number("MASTER_PORT")?.unwrap_or(DEFAULT_MASTER_PORT) + 1,
        };
        let launch = Self::new(rank, ranks, host, port.try_into().unwrap_or(0));
        let mut launch = launch.local_rank(local_rank?.unwrap_or(0), local_ranks);
        launch.secret = text(SECRET_VARIABLE).map(String::into_bytes);
        launch.check()?;
        Ok(Some(launch))
    }

    /// Which of the `local_ranks` processes on this host it is, and so which of the host's devices it takes. The
    /// default is the first and only one.
    #[must_use]
    pub fn local_rank(self, local_rank: usize, local_ranks: usize) -> Self {
        Self { local_rank, local_ranks, ..self }
    }

    /// At least 16 bytes that every rank must hold. It is never sent. Only a job on a loopback address can do without,
    /// and then admits only processes of the same user.
    #[must_use]
    pub fn secret(self, secret: impl Into<Vec<u8>>) -> Self {
        Self { secret: Some(secret.into()), ..self }
    }

    /// How long a process waits for the others to start, two minutes by default. Loading has no time limit.
    #[must_use]
    pub fn join_timeout(self, join_timeout: Duration) -> Self {
        Self { join_timeout, ..self }
    }

    /// This process's rank, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many processes the job has.
    pub fn ranks(&self) -> usize {
        self.ranks
    }

    pub(super) fn check(&self) -> Result<()> {
        let Self { rank, ranks, local_rank, local_ranks, .. } = *self;
        let problem = match &self.secret {
            _ if rank >= ranks || ranks > MAX_RANKS => {
                format!("there is no rank {rank} of {ranks}; ranks count from 0, and a job has at most {MAX_RANKS}")
            }
            _ if self.port == 0 => "the job needs a port from 1 to 65535; set ASCEND_LLM_PORT".into(),
            _ if local_rank > rank || local_ranks > ranks => {
                format!("rank {rank} of {ranks} cannot be number {local_rank} of {local_ranks} on its host")
            }
            Some(secret) if secret.len() < MIN_SECRET_BYTES => format!(
                "{SECRET_VARIABLE} must have at least {MIN_SECRET_BYTES} bytes; make one with `openssl rand -hex 32`"
            ),
            None if !self.ip().is_some_and(|ip| ip.is_loopback()) => format!(
                "a job at {} can be reached from other hosts, so it needs a secret; set {SECRET_VARIABLE} to the same \
                 value on every host, such as the output of `openssl rand -hex 32`",
                self.address()
            ),
            _ => return Ok(()),
        };
        Err(Error::Join(problem))
    }

    /// Rank 0's address, unless it takes a resolver to know.
    pub(super) fn ip(&self) -> Option<IpAddr> {
        if self.host == "localhost" {
            return Some(Ipv4Addr::LOCALHOST.into());
        }
        self.host.trim_start_matches('[').trim_end_matches(']').parse().ok()
    }

    pub(super) fn is_on_one_host(&self) -> bool {
        self.local_ranks == self.ranks || self.ip().is_some_and(|ip| ip.is_loopback())
    }

    pub(super) fn address(&self) -> String {
        format!("{} port {}", self.host, self.port)
    }

    /// Opens this process's device among those that `specs` gives the host, and touches no other.
    pub(crate) fn open_device(&self, specs: &[DeviceSpec], threads: Option<usize>) -> Result<Device> {
        let cores = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
        let share = (self.local_ranks > 1).then(|| (cores / self.local_ranks).max(1));
        let open = |spec| Device::open_with(spec, threads.or(share));
        let npu = |first: u32| open(DeviceSpec::Npu(first.saturating_add(self.local_rank as u32)));
        Ok(match *specs {
            [DeviceSpec::Npu(first)] => npu(first),
            [DeviceSpec::Auto] => npu(0).or_else(|error| {
                // Too few NPUs is an error: nobody who has one wants the CPU instead.
                if open(DeviceSpec::Npu(0)).is_ok() { Err(error) } else { open(DeviceSpec::Auto) }
            }),
            [spec] => open(spec),
            _ => open(*specs.get(self.local_rank).ok_or_else(|| {
                Error::InvalidInput(format!("{} devices are listed, but this host has more ranks", specs.len()))
            })?),
        }?)
    }
}

impl fmt::Debug for Launch {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "Launch(rank {} of {} at {})", self.rank, self.ranks, self.address())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &str) -> Result<Option<Launch>> {
        let pairs: Vec<_> = variables.split(' ').filter_map(|pair| pair.split_once('=')).collect();
        Launch::from_variables(|name| pairs.iter().find(|pair| pair.0 == name).map(|pair| pair.1.into()))
    }

    #[test]
    fn each_launchers_variables_are_understood() {
        let secret = "ASCEND_LLM_SECRET=0123456789abcdef";
        for [rank, ranks, local_rank, local_ranks] in LAUNCHERS {
            let place = format!("{rank}=9 {ranks}=16 {local_rank}=1 {local_ranks}=8");
            let launch = read(&format!("{place} MASTER_ADDR=first MASTER_PORT=7000 {secret}")).unwrap().unwrap();
            assert_eq!(format!("{launch:?}"), "Launch(rank 9 of 16 at first port 7001)");
            assert_eq!((launch.local_rank, launch.local_ranks), (1, 8));
        }
        let one_host = read("RANK=1 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_ADDR=first ASCEND_LLM_PORT=9").unwrap();
        assert_eq!(one_host.unwrap().address(), "127.0.0.1 port 9");
        for alone in ["", "RANK=3", "RANK=0 WORLD_SIZE=1"] {
            assert!(read(alone).unwrap().is_none(), "{alone}");
        }
    }

    #[test]
    fn what_is_wrong_with_the_variables_is_named() {
        for (variables, expected) in [
            ("RANK=x WORLD_SIZE=2", r#"RANK is "x""#),
            ("RANK=2 WORLD_SIZE=2 MASTER_ADDR=::1", "no rank 2 of 2"),
            ("RANK=0 WORLD_SIZE=2", "MASTER_ADDR must be set"),
            ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT=65535", "set ASCEND_LLM_PORT"),
            ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=first", "needs a secret"),
            ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=0.0.0.0", "needs a secret"),
            ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=first ASCEND_LLM_SECRET=hunter2", "at least 16 bytes"),
        ] {
            let message = read(variables).unwrap_err().to_string();
            assert!(message.contains(expected) && !message.contains("hunter2"), "{variables}: {message}");
        }
    }
}
