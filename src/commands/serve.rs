use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::sync::Arc;

use tightknit_api::{Config, Reloader, Role, Server, TlsConfig};
use tightknit_kubernetes::ServiceAccounts;
use tightknit_scheduler::cluster::Queues;
use tightknit_topology::Domains;
use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};

use super::storage::StorageArgs;
use crate::failure::Failure;
use crate::input::{self, WeightsArg};
use crate::output::LogArgs;

#[derive(clap::Args)]
#[command(after_help = "SIGHUP reads the files of queues, domains, tokens and certificates again.")]
pub struct Args {
    /// The address and port to listen on
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:7450", value_parser = resolve)]
    listen: SocketAddr,
    /// The URL at which ranks reach this service, or its replicas' parted by commas [default: that of --listen]
    #[arg(long, value_name = "URL")]
    advertise_url: Option<String>,
    /// The URL at which other replicas reach this one [default: that of --listen]
    #[arg(long, value_name = "URL")]
    peer_url: Option<String>,
    #[command(flatten)]
    weights: WeightsArg,
    #[command(flatten)]
    files: Files,
    /// Turn away connections past this many
    #[arg(long, value_name = "N", default_value_t = 50_000, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    max_connections: u32,
    /// How much to keep of the latest events, for their stream and the audit trail
    #[arg(long, value_name = "MIB", default_value_t = 32, value_parser = clap::value_parser!(u16).range(1..=1024))]
    journal_mib: u16,
    #[command(flatten)]
    log: LogArgs,
    #[command(flatten)]
    security: Security,
    #[command(flatten)]
    storage: StorageArgs,
}

#[derive(Clone, clap::Args)]
struct Files {
    /// A YAML tree of queues [default: those last loaded]
    #[arg(long, value_name = "FILE")]
    queues: Option<PathBuf>,
    /// Slurm's topology.conf, or our YAML of domains [default: those last loaded]
    #[arg(long, value_name = "FILE")]
    domains: Option<PathBuf>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Security")]
struct Security {
    /// The file that `tightknit token` writes; without one, every caller may do everything
    #[arg(long, value_name = "FILE")]
    tokens: Option<PathBuf>,
    /// Take the token of a pod of this Kubernetes ServiceAccount as that of the pod's node
    #[arg(long, value_name = "NAMESPACE/NAME", requires = "tokens")]
    kube_node_account: Option<String>,
    /// Take the tokens of this one as an admin's
    #[arg(long, value_name = "NAMESPACE/NAME", requires = "tokens")]
    kube_admin_account: Option<String>,
    /// Serve HTTPS with this certificate chain
    #[arg(long, value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// Its key
    #[arg(long, value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// Let in only clients with a certificate from this authority
    #[arg(long, value_name = "FILE")]
    client_ca: Option<PathBuf>,
    /// The authority of the other replicas' certificates [default: --client-ca, or else the public ones]
    #[arg(long, value_name = "FILE")]
    peer_ca: Option<PathBuf>,
    /// Listen off loopback, although anyone who reaches the port can then book and release GPUs
    #[arg(long)]
    allow_unauthenticated: bool,
}

impl Files {
    fn read(&self) -> Result<(Option<Queues>, Option<Domains>), Failure> {
        Ok((
            self.queues.as_deref().map(input::read_queues).transpose()?,
            self.domains.as_deref().map(input::read_domains).transpose()?,
        ))
    }

    async fn reload(self, reloader: &Reloader) -> Result<(), Failure> {
        let (queues, domains) =
            tokio::task::spawn_blocking(move || self.read()).await.map_err(Failure::failed)??;
        reloader.load(queues, domains).await.map_err(Failure::bad_input)
    }
}

impl Security {
    async fn apply(self, config: &mut Config) -> Result<(), Failure> {
        let accounts =
            [(self.kube_node_account, Role::Node), (self.kube_admin_account, Role::Admin)];
        let accounts =
            Vec::from_iter(accounts.into_iter().filter_map(|(name, role)| Some((name?, role))));
        if !accounts.is_empty() {
            config.authenticator = Some(Arc::new(ServiceAccounts::new(accounts).await?));
        }
        (config.tokens_file, config.allow_unauthenticated) =
            (self.tokens, self.allow_unauthenticated);
        match (self.tls_cert, self.tls_key) {
            (Some(cert), Some(key)) => {
                let tls = config.tls.insert(TlsConfig::new(cert, key));
                (tls.client_ca_file, tls.peer_ca_file) = (self.client_ca, self.peer_ca);
                Ok(())
            }
            (None, None) if self.client_ca.is_none() && self.peer_ca.is_none() => Ok(()),
            _ => Err(Failure::bad_input("TLS needs both --tls-cert and --tls-key")),
        }
    }
}

pub fn run(args: Args) -> Result<(), Failure> {
    args.log.start();
    let storage = args.storage.storage()?;
    if let tightknit_api::Storage::Folder(folder) = &storage {
        tracing::info!("keeping the state in {}", folder.display());
    }
    let mut config = Config::new(args.listen, storage);
    (config.weights, (config.queues, config.domains)) = (args.weights.load()?, args.files.read()?);
    (config.advertise_url, config.peer_url) = (args.advertise_url, args.peer_url);
    (config.max_connections, config.journal_bytes) =
        (args.max_connections as usize, usize::from(args.journal_mib) << 20);

    Runtime::new().map_err(Failure::failed)?.block_on(async {
        let mut hangup = signal(SignalKind::hangup()).map_err(Failure::failed)?;
        args.security.apply(&mut config).await?;
        let server = Server::start(config).await.map_err(Failure::bad_input)?;
        let reloader = server.reloader();
        tokio::spawn(async move {
            while hangup.recv().await.is_some() {
                // A bad file of queues must not keep a revoked token alive.
                match reloader.load_credentials() {
                    Ok(()) => tracing::info!("the tokens and certificates are reloaded"),
                    Err(error) => {
                        tracing::error!("the tokens and certificates stay as they were: {error}")
                    }
                }
                if let Err(failure) = args.files.clone().reload(&reloader).await {
                    tracing::error!("the settings stay as they were: {}", failure.message);
                }
            }
        });
        server.run(stop_signal()?).await.map_err(Failure::failed)
    })
}

/// Completes on SIGTERM or SIGINT.
pub fn stop_signal() -> Result<impl Future<Output = ()>, Failure> {
    let mut terminate = signal(SignalKind::terminate()).map_err(Failure::failed)?;
    let mut interrupt = signal(SignalKind::interrupt()).map_err(Failure::failed)?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

pub fn resolve(address: &str) -> Result<SocketAddr, String> {
    let hint = "give an address and a port, like 127.0.0.1:7450";
    let resolved = address.to_socket_addrs().map_err(|error| format!("{error}; {hint}"))?;
    // IPv4 first, since clients try `localhost` there.
    resolved.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| hint.into())
}
