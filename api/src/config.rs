use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tightknit_client::Access;
use tightknit_scheduler::cluster::Queues;
use tightknit_topology::{Domains, Weights};

use crate::auth::Voucher;

/// How to run the service.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Config {
    /// The address to listen on. Port 0 takes any free port.
    pub listen: SocketAddr,
    /// Where the state is kept.
    pub storage: Storage,
    /// Weights for all nodes, in place of those that their topologies carry.
    pub weights: Option<Weights>,
    /// Queues in place of the stored ones.
    pub queues: Option<Queues>,
    /// Domains in place of the stored ones.
    pub domains: Option<Domains>,
    /// The URL that grants give their ranks, if it is not that of `listen`.
    pub advertise_url: Option<String>,
    /// The URL at which other replicas reach this one, if it is not that of `listen`.
    pub peer_url: Option<String>,
    /// The file of tokens. Without one, every caller may do everything.
    pub tokens_file: Option<PathBuf>,
    /// Who is asked about tokens that are not in that file.
    #[doc(hidden)]
    pub voucher: Option<Arc<dyn Voucher>>,
    /// Serves HTTPS.
    pub tls: Option<TlsConfig>,
    /// Allows an address off loopback with neither tokens nor client certificates.
    pub allow_unauthenticated: bool,
    /// More open connections than this are turned away.
    pub max_connections: usize,
    /// How many bytes of events are kept, for the event stream and the audit trail.
    pub journal_bytes: usize,
}

/// Where the state is kept.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Storage {
    /// In memory, for a service that ends with its job.
    Memory,
    /// In a folder, for a single service.
    Folder(PathBuf),
    /// In etcd, for several replicas.
    Etcd(Box<EtcdConfig>),
}

/// How to reach etcd.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct EtcdConfig {
    /// `etcd://host:port[,host:port…][/prefix]`, or `etcds://` for TLS. An authority in `tls` means TLS too.
    pub url: String,
    /// Its authority and our certificate. The token is not used.
    pub tls: Access,
    /// The user to log in as.
    pub user: Option<String>,
    /// A file with that user's password.
    pub password_file: Option<PathBuf>,
    /// This often, the leader has etcd drop all history that is older than that, of other keys too.
    pub compact_every: Option<Duration>,
}

/// The service's certificate. All files are PEM.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct TlsConfig {
    /// Its chain. A replica shows it to the leader too.
    pub cert_file: PathBuf,
    /// Its key.
    pub key_file: PathBuf,
    /// With this, every client needs a certificate from this authority.
    pub client_ca_file: Option<PathBuf>,
    /// The authority of the other replicas' certificates, if it is not that of the clients or a public one.
    pub peer_ca_file: Option<PathBuf>,
}

impl TlsConfig {
    /// With no client certificates.
    pub fn new(cert_file: PathBuf, key_file: PathBuf) -> Self {
        Self { cert_file, key_file, client_ca_file: None, peer_ca_file: None }
    }
}

impl Config {
    /// With no tokens or TLS, room for 50,000 connections, and 32 MiB of events.
    pub fn new(listen: SocketAddr, storage: Storage) -> Self {
        Self {
            listen,
            storage,
            weights: None,
            queues: None,
            domains: None,
            advertise_url: None,
            peer_url: None,
            tokens_file: None,
            voucher: None,
            tls: None,
            allow_unauthenticated: false,
            max_connections: 50_000,
            journal_bytes: 32 << 20,
        }
    }
}
