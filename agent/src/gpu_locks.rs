//! A GPU's lock is a name among the abstract Unix sockets. Any user can take one, it needs no file,
//! and the kernel frees it when the last process that inherited it has ended.

use std::io::{self, ErrorKind};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::{Duration, Instant};

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use tightknit_topology::Topology;

/// Choosing takes milliseconds, so a run that is at it for longer has been stopped.
const TURN_TIME: Duration = Duration::from_secs(30);

pub(crate) struct Lock(UnixDatagram);

impl Lock {
    fn address(name: &str) -> io::Result<SocketAddr> {
        SocketAddr::from_abstract_name(format!("tightknit/{name}"))
    }

    /// `None` if another process has it.
    pub(crate) fn take(name: &str) -> io::Result<Option<Self>> {
        match UnixDatagram::bind_addr(&Self::address(name)?) {
            Err(error) if error.kind() == ErrorKind::AddrInUse => Ok(None),
            bound => bound.map(|socket| Some(Self(socket))),
        }
    }

    /// Has the ranks hold it too, so that it outlasts their launcher.
    pub(crate) fn make_inheritable(self) -> io::Result<Self> {
        fcntl(&self.0, FcntlArg::F_SETFD(FdFlag::empty()))?;
        Ok(self)
    }
}

/// Runs take turns, so that none takes another's look at a GPU for a claim.
pub(crate) fn await_turn() -> io::Result<Lock> {
    let since = Instant::now();
    while since.elapsed() < TURN_TIME {
        match Lock::take("choosing")? {
            Some(turn) => return Ok(turn),
            None => std::thread::sleep(Duration::from_millis(2)),
        }
    }
    Err(io::Error::other(format!(
        "another run has been choosing its own for {TURN_TIME:?}; resume or end it"
    )))
}

/// A simulated GPU is the same for all runs on a machine with the same links and processors.
pub(crate) fn lock_name(topology: &Topology, index: usize) -> String {
    let identity = match topology.gpu(index).and_then(|gpu| gpu.uuid.as_ref()) {
        Some(uuid) if !topology.is_simulated() => {
            return format!("gpu/{}", uuid.to_ascii_lowercase());
        }
        _ => (topology.links().map(|(_, _, link)| link.kind().to_string()))
            .chain(topology.gpus().map(|gpu| gpu.cpu_affinity.clone().unwrap_or_default())),
    };
    // FNV-1a, since every version must come to the same name.
    let hash =
        identity.flat_map(String::into_bytes).fold(0xCBF2_9CE4_8422_2325, |hash: u64, byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01B3)
        });
    format!("gpu/{hash:x}-{index}")
}

/// The real GPUs that a run on this machine has locked. It may not have a process on them yet.
pub(crate) fn locked_gpus(topology: &Topology) -> Vec<usize> {
    let is_locked = |&gpu: &usize| {
        let address = Lock::address(&lock_name(topology, gpu));
        address.and_then(|address| UnixDatagram::unbound()?.connect_addr(&address)).is_ok()
    };
    (0..topology.gpu_count()).filter(|_| !topology.is_simulated()).filter(is_locked).collect()
}
