//! The root info: where a hub is, and the token that admits a rank to it.

use std::collections::BTreeMap;
use std::ffi::c_char;
use std::fs::File;
use std::io::Read;
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;
use std::time::Instant;

use acl_sys::{HCCL_E_PARA, HCCL_E_SYSCALL, HCCL_E_TCP_CONNECT, HcclRootInfo};

use super::hub::{self, Hub};
use super::{error, misuse, settings, tcp};
use crate::runtime::thread::Caller;
use crate::runtime::{Result, lock};

/// Opens the text of a root info. The number is the version of everything that crosses a connection.
const FORMAT: &str = "acl-cpu-hccl-2";

/// The hubs that still admit ranks, by token.
static OPEN: Mutex<BTreeMap<u128, Arc<Hub>>> = Mutex::new(BTreeMap::new());

pub(super) struct Root {
    process: u64,
    pub token: u128,
    pub address: SocketAddr,
}

fn random() -> Result<u128> {
    let mut bytes = [0; 16];
    let read = File::open("/dev/urandom").and_then(|mut source| source.read_exact(&mut bytes));
    read.map_err(|cause| error(HCCL_E_SYSCALL, format!("cannot read /dev/urandom: {cause}")))?;
    Ok(u128::from_le_bytes(bytes))
}

/// Unlike the system's, it differs between hosts and containers.
pub(super) fn process_id() -> Result<u64> {
    static ID: OnceLock<Result<u64>> = OnceLock::new();
    ID.get_or_init(|| Ok(random()? as u64)).clone()
}

impl Root {
    fn encode(&self) -> HcclRootInfo {
        let text = format!("{FORMAT} {:x} {:x} {}", self.process, self.token, self.address);
        let mut info = HcclRootInfo { internal: [0; _] };
        info.internal.iter_mut().zip(text.bytes()).for_each(|(out, byte)| *out = byte as c_char);
        info
    }

    pub fn parse(info: &HcclRootInfo) -> Result<Self> {
        let parse = || {
            let text = str::from_utf8(bytemuck::cast_slice(&info.internal)).ok()?.trim_end_matches('\0');
            let [FORMAT, process, token, address] = text.split(' ').collect::<Vec<_>>()[..] else { return None };
            let (process, token) = (u64::from_str_radix(process, 16).ok()?, u128::from_str_radix(token, 16).ok()?);
            Some(Self { process, token, address: address.parse().ok()? })
        };
        parse().ok_or_else(|| misuse(HCCL_E_PARA, "the root info is not from this version of the CPU device"))
    }

    /// The hub, if this process holds it.
    pub fn local_hub(&self) -> Result<Option<Arc<Hub>>> {
        let find = || lock(&OPEN).get(&self.token).cloned().ok_or_else(hub::already_used);
        (self.process == process_id()?).then(find).transpose()
    }
}

/// `HcclGetRootInfo`. The port stays open until all ranks have joined, or for the connect time-out.
pub(crate) fn create() -> Result<HcclRootInfo> {
    let shared = Caller::get()?.shared;
    let (process, token) = (process_id()?, random()?);
    if shared.options.dry_run {
        return Ok(Root { process, token, address: (settings::LOOPBACK, 0).into() }.encode());
    }
    let (host, timeout) = (settings::host_address()?, settings::connect_timeout(&shared.options)?);
    let unusable = |cause| {
        error(HCCL_E_TCP_CONNECT, format!("cannot listen on {host}: {cause}; check HCCL_IF_IP and HCCL_SOCKET_IFNAME"))
    };
    let listener = TcpListener::bind((host, 0)).map_err(unusable)?;
    let address = listener.set_nonblocking(true).and_then(|()| listener.local_addr()).map_err(unusable)?;
    let hub = Arc::<Hub>::default();
    lock(&OPEN).insert(token, hub.clone());
    let listening = thread::Builder::new().name("acl-cpu-root".into()).spawn(move || {
        let start = Instant::now();
        while !hub.is_complete() && start.elapsed() < timeout {
            tcp::admit_next(&listener, &hub, token);
        }
        lock(&OPEN).remove(&token);
    });
    listening.map_err(unusable).inspect_err(|_| _ = lock(&OPEN).remove(&token))?;
    Ok(Root { process, token, address }.encode())
}
