//! The locks that keep two runs on one machine off each other's GPUs.
//!
//! A lock is a name among the abstract Unix sockets. Any user can take one, it needs no file, and
//! the kernel frees it when the last process that inherited it has ended.

use std::io::{self, ErrorKind};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::thread;
use std::time::{Duration, Instant};

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use tightknit_topology::Topology;

const SELECTION_LOCK_NAME: &str = "choosing";
/// How long a run waits for the selection lock. Choosing GPUs takes milliseconds, so a run that
/// holds the lock for longer has been suspended.
const SELECTION_TIMEOUT: Duration = Duration::from_secs(30);
const SELECTION_POLL_INTERVAL: Duration = Duration::from_millis(2);

const FNV_OFFSET_BASIS: u64 = 0xCBF2_9CE4_8422_2325;
const FNV_PRIME: u64 = 0x100_0000_01B3;

/// A lock that is held until it is dropped.
pub(crate) struct Lock {
    socket: UnixDatagram,
}

impl Lock {
    /// Takes the lock of a GPU. Returns `None` if another process holds it.
    pub fn try_gpu(topology: &Topology, gpu: usize) -> io::Result<Option<Self>> {
        Self::try_named(&gpu_lock_name(topology, gpu))
    }

    /// Waits for the lock that a run holds while it chooses its GPUs.
    ///
    /// A run that is choosing briefly locks every free GPU. Runs take turns, so that none mistakes
    /// that for a claim.
    pub fn await_selection() -> io::Result<Self> {
        let start = Instant::now();
        while start.elapsed() < SELECTION_TIMEOUT {
            if let Some(lock) = Self::try_named(SELECTION_LOCK_NAME)? {
                return Ok(lock);
            }
            thread::sleep(SELECTION_POLL_INTERVAL);
        }
        Err(io::Error::other(format!(
            "another run has been choosing its own for {SELECTION_TIMEOUT:?}; resume or end it"
        )))
    }

    /// Lets child processes inherit the lock, so that ranks hold it even if their launcher dies.
    pub fn make_inheritable(self) -> io::Result<Self> {
        fcntl(&self.socket, FcntlArg::F_SETFD(FdFlag::empty()))?;
        Ok(self)
    }

    fn try_named(name: &str) -> io::Result<Option<Self>> {
        match UnixDatagram::bind_addr(&socket_address(name)?) {
            Ok(socket) => Ok(Some(Self { socket })),
            Err(error) if error.kind() == ErrorKind::AddrInUse => Ok(None),
            Err(error) => Err(error),
        }
    }
}

/// The real GPUs that runs on this machine have locked, perhaps before they start a process there.
pub(crate) fn locked_gpus(topology: &Topology) -> Vec<usize> {
    if topology.is_simulated() {
        return Vec::new();
    }
    (0..topology.gpu_count()).filter(|&gpu| is_locked(&gpu_lock_name(topology, gpu))).collect()
}

/// Tests a lock by connecting to its socket, which does not take the lock.
fn is_locked(name: &str) -> bool {
    let Ok(address) = socket_address(name) else { return false };
    let Ok(socket) = UnixDatagram::unbound() else { return false };
    socket.connect_addr(&address).is_ok()
}

fn socket_address(name: &str) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("tightknit/{name}"))
}

/// A real GPU is named by its UUID. Any other is named by its index and its topology, so that runs
/// that simulate the same links and processors share their GPUs.
fn gpu_lock_name(topology: &Topology, index: usize) -> String {
    let uuid = topology.gpu(index).and_then(|gpu| gpu.uuid.as_ref());
    match uuid {
        Some(uuid) if !topology.is_simulated() => format!("gpu/{}", uuid.to_ascii_lowercase()),
        _ => format!("gpu/{:x}-{index}", topology_hash(topology)),
    }
}

/// Hashes the links and the processors with FNV-1a, since every version must get the same name.
fn topology_hash(topology: &Topology) -> u64 {
    let mut text = String::new();
    for (_, _, link) in topology.links() {
        text += &link.kind().to_string();
    }
    for gpu in topology.gpus() {
        text += gpu.cpu_affinity.as_deref().unwrap_or_default();
    }
    let mut hash = FNV_OFFSET_BASIS;
    for byte in text.bytes() {
        hash = (hash ^ u64::from(byte)).wrapping_mul(FNV_PRIME);
    }
    hash
}
