//! The service's settings.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tightknit_client::Access;
use tightknit_scheduler::cluster::Queues;
use tightknit_topology::shared::DomainLabels;
use tightknit_topology::{Domains, Weights};

use crate::auth::Authenticator;

/// How to run the service.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Config {
    /// The address to listen on. Port 0 takes any free port.
    pub listen: SocketAddr,
    /// Where the state is kept.
    pub storage: Storage,
    /// Link weights for all nodes, which override those in the nodes' topologies.
    pub weights: Option<Weights>,
    /// Queues that replace the stored ones.
    pub queues: Option<Queues>,
    /// Domains that replace the stored ones.
    pub domains: Option<Domains>,
    /// The labels that name a node's domains.
    pub domain_labels: DomainLabels,
    /// The URL that grants give to their ranks. By default it is made from `listen`.
    pub advertise_url: Option<String>,
    /// The URL at which other replicas reach this one. By default it is made from `listen`.
    pub peer_url: Option<String>,
    /// The token file. Without one, every caller may do everything.
    pub tokens_file: Option<PathBuf>,
    /// Checks the tokens that are not in the token file.
    pub authenticator: Option<Arc<dyn Authenticator>>,
    /// The certificate with which to serve HTTPS.
    pub tls: Option<TlsConfig>,
    /// Allows listening beyond loopback with neither tokens nor client certificates.
    pub allow_unauthenticated: bool,
    /// The most open connections. Any more are turned away.
    pub max_connections: usize,
    /// How many bytes of events are kept, for the event stream and the audit trail.
    pub journal_bytes: usize,
    /// The queue of the jobs that measure nodes; `None` is `default`.
    pub measure_queue: Option<String>,
    /// Set if the service measures nodes by itself.
    pub automatic_measuring: Option<AutomaticMeasuring>,
}

/// When the service measures nodes by itself.
#[derive(Debug, Clone, Copy)]
pub struct AutomaticMeasuring {
    /// A node is due once its last test is this old.
    pub every: Duration,
    /// The share of all GPU time that the tests may take, between 0 and 1.
    pub share: f64,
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
    /// `etcd://host:port[,host:port…][/prefix]`, or `etcds://` for TLS. A certificate authority in
    /// `tls` turns TLS on too.
    pub url: String,
    /// etcd's certificate authority, and the service's client certificate. The token is not used.
    pub tls: Access,
    /// The user to log in as.
    pub user: Option<String>,
    /// A file with the user's password.
    pub password_file: Option<PathBuf>,
    /// How often the leader compacts etcd. This drops all history that is older than the interval,
    /// including that of other programs' keys.
    pub compact_every: Option<Duration>,
}

/// The service's certificate. All files are PEM.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct TlsConfig {
    /// The certificate chain. A follower also shows it to the leader, as a client certificate.
    pub cert_file: PathBuf,
    /// The certificate's key.
    pub key_file: PathBuf,
    /// If set, every client needs a certificate from this authority.
    pub client_ca_file: Option<PathBuf>,
    /// The authority of the other replicas' certificates. By default it is `client_ca_file`, or
    /// else the public authorities.
    pub peer_ca_file: Option<PathBuf>,
}

impl TlsConfig {
    /// Settings that ask clients for no certificate.
    pub fn new(cert_file: PathBuf, key_file: PathBuf) -> Self {
        Self { cert_file, key_file, client_ca_file: None, peer_ca_file: None }
    }
}

impl Config {
    /// The defaults: no tokens, no TLS, up to 50,000 connections, and 32 MiB of events.
    pub fn new(listen: SocketAddr, storage: Storage) -> Self {
        Self {
            listen,
            storage,
            weights: None,
            queues: None,
            domains: None,
            domain_labels: DomainLabels::default(),
            advertise_url: None,
            peer_url: None,
            tokens_file: None,
            authenticator: None,
            tls: None,
            allow_unauthenticated: false,
            max_connections: 50_000,
            journal_bytes: 32 << 20,
            measure_queue: None,
            automatic_measuring: None,
        }
    }
}
