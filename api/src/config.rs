use std::net::SocketAddr;
use std::path::PathBuf;

use tightknit_scheduler::cluster::Queues;
use tightknit_topology::{Domains, Weights};

/// How to run the service.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Config {
    /// The address to listen on. Port 0 takes any free port.
    pub listen: SocketAddr,
    /// The folder for the store. `None` keeps it in memory, for a service that ends with its job.
    pub data_dir: Option<PathBuf>,
    /// Weights for all nodes, in place of those that their topologies carry.
    pub weights: Option<Weights>,
    /// Queues in place of the stored ones.
    pub queues: Option<Queues>,
    /// Domains in place of the stored ones.
    pub domains: Option<Domains>,
    /// The URL that grants give their ranks, if it is not that of `listen`.
    pub advertise_url: Option<String>,
    /// Allows an address off loopback, where anyone who reaches it can book and release GPUs.
    pub allow_unauthenticated: bool,
}

impl Config {
    /// A service that keeps its state in `data_dir`.
    pub fn new(listen: SocketAddr, data_dir: PathBuf) -> Self {
        Self { data_dir: Some(data_dir), ..Self::in_memory(listen) }
    }

    /// A service that leaves nothing behind.
    pub fn in_memory(listen: SocketAddr) -> Self {
        Self {
            listen,
            data_dir: None,
            weights: None,
            queues: None,
            domains: None,
            advertise_url: None,
            allow_unauthenticated: false,
        }
    }
}
