//! Where and as whom a process joins its clique.

mod variables;

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use tightknit_client::Client;

use crate::Error;
use crate::error::check_rank;

pub(crate) const MAX_RANKS: usize = 4096;
pub(crate) const MAX_SECRET_BYTES: usize = 256;
/// The longest name of an abstract Unix socket that rank 0 may listen on.
const MAX_SOCKET_NAME_BYTES: usize = 100;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);
pub(crate) const MAX_TIMEOUT: Duration = Duration::from_secs(7 * 24 * 3600);

/// Called during long waits. It says whether the program wants to give up.
pub(crate) type Interrupt = Arc<dyn Fn() -> bool + Send + Sync>;

/// What carries data between ranks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// NCCL, for GPU memory.
    Nccl,
    /// Shared memory, between ranks that share a host and its network namespace.
    Shm,
    /// TCP.
    Tcp,
}

impl FromStr for Transport {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        for transport in [Self::Nccl, Self::Shm, Self::Tcp] {
            if name.eq_ignore_ascii_case(&transport.to_string()) {
                return Ok(transport);
            }
        }
        Err(Error::Argument(format!("{name:?} is no transport; use `shm`, `tcp` or `nccl`")))
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Nccl => "nccl",
            Self::Shm => "shm",
            Self::Tcp => "tcp",
        })
    }
}

/// Who hosts the rendezvous.
#[derive(Clone)]
pub(crate) enum RendezvousHost {
    Service { client: Client, clique: String },
    Root(RootAddress),
}

/// Where rank 0 hosts the rendezvous.
#[derive(Clone)]
pub(crate) enum RootAddress {
    /// `host:port`.
    Tcp(String),
    /// The name of an abstract Unix socket, which is written `@name`.
    Local(String),
}

impl RootAddress {
    fn parse(address: &str) -> Option<Self> {
        if let Some(name) = address.strip_prefix('@') {
            if name.is_empty() || name.len() > MAX_SOCKET_NAME_BYTES {
                return None;
            }
            return Some(Self::Local(name.into()));
        }
        let (host, port) = address.rsplit_once(':')?;
        let port: u16 = port.parse().ok()?;
        if host.is_empty() || host.contains('/') || port == 0 {
            return None;
        }
        Some(Self::Tcp(address.into()))
    }

    /// The address without any `@`.
    pub fn name(&self) -> &str {
        match self {
            Self::Tcp(name) | Self::Local(name) => name,
        }
    }
}

impl fmt::Display for RootAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => f.write_str(address),
            Self::Local(name) => write!(f, "@{name}"),
        }
    }
}

/// Where and as whom a process joins its clique.
#[derive(Clone)]
pub struct JoinOptions {
    pub(crate) host: RendezvousHost,
    pub(crate) secret: String,
    pub(crate) size: usize,
    pub(crate) rank: usize,
    /// The generation to join, if not whichever forms next.
    pub(crate) generation: Option<u64>,
    /// The CUDA ordinal of this rank's GPU, unless it has none or a simulated one.
    pub(crate) gpu: Option<usize>,
    /// How many GPUs the grant gave this rank's container; 0 without a grant.
    pub(crate) granted_gpus: usize,
    /// `(rank, weight)` for the link to each lower rank on this node.
    pub(crate) link_weights: Vec<(usize, u32)>,
    /// `None` picks the best transport that works.
    pub(crate) transport: Option<Transport>,
    /// The address on which to listen for the other ranks, if it is not to be worked out.
    pub(crate) address: Option<IpAddr>,
    pub(crate) timeout: Duration,
    pub(crate) interrupt: Option<Interrupt>,
    /// The abstract Unix socket on which `tightknit run` hears of a lost rank.
    pub(crate) launcher_socket: Option<String>,
}

impl JoinOptions {
    /// Joins the clique of this `name` on the service at `url`. The first rank to come fixes its
    /// size and secret.
    pub fn on_service(
        url: &str,
        name: &str,
        secret: &str,
        rank: usize,
        size: usize,
    ) -> Result<Self, Error> {
        let client = Client::new(url).map_err(|error| Error::Argument(error.to_string()))?;
        Self::new(RendezvousHost::Service { client, clique: name.into() }, secret, rank, size)
    }

    /// Joins with no service. Rank 0 listens at `address`: `host:port`, or `@name` for ranks that
    /// share a network namespace.
    pub fn at_root(address: &str, secret: &str, rank: usize, size: usize) -> Result<Self, Error> {
        let Some(root) = RootAddress::parse(address) else {
            let problem = format!("{address:?} is no address; give `host:port` or `@name`");
            return Err(Error::Argument(problem));
        };
        Self::new(RendezvousHost::Root(root), secret, rank, size)
    }

    fn new(host: RendezvousHost, secret: &str, rank: usize, size: usize) -> Result<Self, Error> {
        if !(1..=MAX_RANKS).contains(&size) {
            return Err(Error::Argument(format!(
                "the size is {size}; a clique has 1 to {MAX_RANKS} ranks"
            )));
        }
        if !(1..=MAX_SECRET_BYTES).contains(&secret.len()) {
            return Err(Error::Argument(format!(
                "the secret must have 1 to {MAX_SECRET_BYTES} bytes"
            )));
        }
        check_rank("rank", rank, size)?;
        Ok(Self {
            host,
            secret: secret.into(),
            size,
            rank,
            generation: None,
            gpu: None,
            granted_gpus: 0,
            link_weights: Vec::new(),
            transport: None,
            address: None,
            timeout: DEFAULT_TIMEOUT,
            interrupt: None,
            launcher_socket: None,
        })
    }

    /// Sets how long joining may take, and then any wait in which nothing moves: at most a week.
    #[must_use]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout: timeout.min(MAX_TIMEOUT), ..self }
    }

    /// Insists on NCCL, or on one transport for host memory and no NCCL.
    #[must_use]
    pub fn with_transport(self, transport: Transport) -> Self {
        Self { transport: Some(transport), ..self }
    }

    /// Asks for this generation, and is refused if it has formed without this process.
    #[must_use]
    pub(crate) fn with_generation(self, generation: u64) -> Self {
        Self { generation: Some(generation), ..self }
    }

    /// Has long waits call `interrupt` on the waiting thread, and end the clique if it says `true`.
    #[must_use]
    pub fn with_interrupt(self, interrupt: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self { interrupt: Some(Arc::new(interrupt)), ..self }
    }

    pub(crate) fn check_interrupt(&self) -> Result<(), Error> {
        match &self.interrupt {
            Some(is_interrupted) if is_interrupted() => Err(Error::Interrupted),
            _ => Ok(()),
        }
    }
}

impl fmt::Debug for JoinOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = match &self.host {
            RendezvousHost::Service { clique, .. } => clique,
            RendezvousHost::Root(root) => root.name(),
        };
        write!(f, "JoinOptions(rank {} of {} at {place})", self.rank, self.size)
    }
}
