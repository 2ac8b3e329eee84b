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
use crate::post::Interrupt;
use crate::rendezvous::{MAX_RANKS, MAX_SECRET_BYTES};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);
pub(crate) const MAX_TIMEOUT: Duration = Duration::from_secs(7 * 24 * 3600);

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
        let is_named = |transport: &Self| name.eq_ignore_ascii_case(&transport.to_string());
        let unknown =
            || Error::Argument(format!("{name:?} is no transport; use `shm`, `tcp` or `nccl`"));
        [Self::Nccl, Self::Shm, Self::Tcp].into_iter().find(is_named).ok_or_else(unknown)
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
pub(crate) enum Venue {
    Service {
        client: Client,
        clique: String,
    },
    /// Rank 0, at `host:port`.
    Root(String),
    /// Rank 0, at an abstract Unix socket.
    LocalRoot(String),
}

impl Venue {
    fn root(address: &str) -> Option<Self> {
        match address.strip_prefix('@') {
            Some(name) => (1..=100).contains(&name.len()).then(|| Self::LocalRoot(name.into())),
            None => {
                let (host, port) = address.rsplit_once(':')?;
                let usable = !host.is_empty()
                    && !host.contains('/')
                    && port.parse::<u16>().is_ok_and(|port| port > 0);
                usable.then(|| Self::Root(address.into()))
            }
        }
    }
}

/// Where and as whom a process joins its clique.
#[derive(Clone)]
pub struct JoinOptions {
    pub(crate) venue: Venue,
    pub(crate) secret: String,
    pub(crate) size: usize,
    pub(crate) rank: usize,
    pub(crate) generation: Option<u64>,
    /// The CUDA ordinal of this rank's GPU, unless it has none or a simulated one.
    pub(crate) gpu: Option<usize>,
    /// How many GPUs the grant gave this rank's container; 0 without a grant.
    pub(crate) granted_gpus: usize,
    /// The weight of the link to each lower rank on this node.
    pub(crate) link_weights: Vec<(usize, u32)>,
    pub(crate) transport: Option<Transport>,
    pub(crate) address: Option<IpAddr>,
    pub(crate) timeout: Duration,
    pub(crate) interrupt: Option<Interrupt>,
    /// Where `tightknit run` hears of a lost rank.
    pub(crate) launcher: Option<String>,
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
        Self::new(Venue::Service { client, clique: name.into() }, secret, rank, size)
    }

    /// Joins with no service. Rank 0 listens at `address`: `host:port`, or `@name` for ranks that
    /// share a network namespace.
    pub fn at_root(address: &str, secret: &str, rank: usize, size: usize) -> Result<Self, Error> {
        let unusable =
            || Error::Argument(format!("{address:?} is no address; give `host:port` or `@name`"));
        Self::new(Venue::root(address).ok_or_else(unusable)?, secret, rank, size)
    }

    fn new(venue: Venue, secret: &str, rank: usize, size: usize) -> Result<Self, Error> {
        if !(1..=MAX_RANKS).contains(&size) {
            return Err(Error::Argument(format!(
                "the size is {size}; a clique has 1 to {MAX_RANKS} ranks"
            )));
        } else if !(1..=MAX_SECRET_BYTES).contains(&secret.len()) {
            return Err(Error::Argument(format!(
                "the secret must have 1 to {MAX_SECRET_BYTES} bytes"
            )));
        }
        check_rank("rank", rank, size)?;
        Ok(Self {
            venue,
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
            launcher: None,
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
        if self.interrupt.as_ref().is_some_and(|interrupt| interrupt()) {
            Err(Error::Interrupted)
        } else {
            Ok(())
        }
    }
}

impl fmt::Debug for JoinOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Venue::Service { clique: place, .. } | Venue::Root(place) | Venue::LocalRoot(place)) =
            &self.venue;
        write!(f, "JoinOptions(rank {} of {} at {place})", self.rank, self.size)
    }
}
