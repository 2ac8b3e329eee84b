//! `tightknit serve`: runs the service until it is told to stop, and reloads its files on SIGHUP.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tightknit_api::{AutomaticMeasuring, Config, Reloader, Role, Server, Storage, TlsConfig};
use tightknit_kubernetes::ServiceAccounts;
use tightknit_scheduler::cluster::Queues;
use tightknit_topology::Domains;
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::args::{DomainLabelsArg, StorageArgs, WeightsArg, parse_address, parse_seconds};
use crate::failure::Failure;
use crate::logging::LogArgs;
use crate::{allocator, input, process, runtime};

#[derive(clap::Args)]
#[command(after_help = "SIGHUP reads the files of queues, domains, tokens and certificates again.")]
pub struct Args {
    /// The address and port to listen on
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:7450")]
    #[arg(value_parser = parse_address)]
    listen: SocketAddr,
    /// The URL at which ranks reach this service, or a comma-separated list of its replicas
    /// [default: that of --listen]
    #[arg(long, value_name = "URL")]
    advertise_url: Option<String>,
    /// The URL at which other replicas reach this one [default: that of --listen]
    #[arg(long, value_name = "URL")]
    peer_url: Option<String>,
    #[command(flatten)]
    weights: WeightsArg,
    #[command(flatten)]
    cluster_files: ClusterFileArgs,
    #[command(flatten)]
    labels: DomainLabelsArg,
    /// Refuse connections beyond this many
    #[arg(long, value_name = "N", default_value_t = 50_000)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    max_connections: u32,
    /// How much to keep of the latest events, for their stream and the audit trail
    #[arg(long, value_name = "MIB", default_value_t = 32)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=1024))]
    journal_mib: u16,
    #[command(flatten)]
    log: LogArgs,
    #[command(flatten)]
    measuring: MeasuringArgs,
    #[command(flatten)]
    security: SecurityArgs,
    #[command(flatten)]
    storage: StorageArgs,
}

#[derive(Clone, clap::Args)]
struct ClusterFileArgs {
    /// A YAML tree of queues [default: those last loaded]
    #[arg(long, value_name = "FILE")]
    queues: Option<PathBuf>,
    /// Slurm's topology, the output of ibnetdiscover, or our YAML of domains [default: those last
    /// loaded]
    #[arg(long, value_name = "FILE")]
    domains: Option<PathBuf>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Measuring")]
struct MeasuringArgs {
    /// Measure idle nodes that are new, repaired, blamed by a failed job, or not measured for this
    /// long, as in 7d [default: only when asked]
    #[arg(long, value_name = "TIME", value_parser = parse_seconds)]
    measure_every: Option<u32>,
    /// The most of all GPU time that this may take
    #[arg(long, value_name = "PERCENT", default_value_t = 1.0, value_parser = parse_percent)]
    measure_share: f64,
    /// The queue of the jobs that measure [default: default]
    #[arg(long, value_name = "NAME")]
    measure_queue: Option<String>,
}

fn parse_percent(text: &str) -> Result<f64, &'static str> {
    let percent = text.trim().trim_end_matches('%').parse().ok();
    let is_share = |percent: &f64| *percent > 0.0 && *percent <= 100.0;
    percent.filter(is_share).ok_or("give a percentage above 0 and up to 100")
}

#[derive(clap::Args)]
#[command(next_help_heading = "Security")]
struct SecurityArgs {
    /// The file that `tightknit token` writes; without one, every caller may do everything
    #[arg(long, value_name = "FILE")]
    tokens: Option<PathBuf>,
    /// Accept the token of a pod of this Kubernetes ServiceAccount as that of the pod's node
    #[arg(long, value_name = "NAMESPACE/NAME", requires = "tokens")]
    kube_node_account: Option<String>,
    /// Accept the tokens of this Kubernetes ServiceAccount as an admin's
    #[arg(long, value_name = "NAMESPACE/NAME", requires = "tokens")]
    kube_admin_account: Option<String>,
    /// Serve HTTPS with this certificate chain
    #[arg(long, value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// The certificate's key
    #[arg(long, value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// Require a client certificate from this certificate authority (CA)
    #[arg(long, value_name = "FILE")]
    client_ca: Option<PathBuf>,
    /// The CA of the other replicas' certificates [default: --client-ca, or else the public ones]
    #[arg(long, value_name = "FILE")]
    peer_ca: Option<PathBuf>,
    /// Listen beyond loopback, although anyone who reaches the port can then book and release GPUs
    #[arg(long)]
    allow_unauthenticated: bool,
}

pub fn run(args: Args) -> Result<(), Failure> {
    // This is not left to `runtime::for_service`, which `selftest` calls after starting a thread.
    allocator::map_large_blocks_directly();
    args.log.start();
    let storage = args.storage.storage()?;
    if let Storage::Folder(folder) = &storage {
        tracing::info!("keeping the state in {}", folder.display());
    }
    let mut config = Config::new(args.listen, storage);
    config.weights = args.weights.load()?;
    let cluster = args.cluster_files.read()?;
    config.queues = cluster.queues;
    config.domains = cluster.domains;
    config.domain_labels = args.labels.domain_labels;
    config.advertise_url = args.advertise_url;
    config.peer_url = args.peer_url;
    config.max_connections = args.max_connections as usize;
    config.journal_bytes = usize::from(args.journal_mib) << 20;
    let MeasuringArgs { measure_every, measure_share, measure_queue } = args.measuring;
    config.measure_queue = measure_queue;
    config.automatic_measuring = measure_every.map(|seconds| AutomaticMeasuring {
        every: Duration::from_secs(seconds.into()),
        share: measure_share / 100.0,
    });

    let runtime = runtime::for_service()?;
    runtime.block_on(serve(config, args.security, args.cluster_files))
}

async fn serve(
    mut config: Config,
    security: SecurityArgs,
    cluster_files: ClusterFileArgs,
) -> Result<(), Failure> {
    // SIGHUP is caught from here on, so that it cannot end a service that is still starting.
    let hangups = signal(SignalKind::hangup()).map_err(Failure::failed)?;
    security.apply(&mut config).await?;
    let server = Server::start(config).await.map_err(Failure::bad_input)?;
    tokio::spawn(reload_on_hangup(hangups, server.reloader(), cluster_files));
    server.run(process::stop_signal()?).await.map_err(Failure::failed)
}

async fn reload_on_hangup(mut hangups: Signal, reloader: Reloader, cluster_files: ClusterFileArgs) {
    while hangups.recv().await.is_some() {
        // Credentials load on their own, so that a bad file of queues cannot keep a revoked token
        // alive.
        match reloader.load_credentials() {
            Ok(()) => tracing::info!("the tokens and certificates are reloaded"),
            Err(error) => tracing::error!("the tokens and certificates stay as they were: {error}"),
        }
        if let Err(failure) = cluster_files.clone().reload(&reloader).await {
            tracing::error!("the settings stay as they were: {}", failure.message);
        }
    }
}

/// The content of the files that [`ClusterFileArgs`] names.
struct ClusterFiles {
    queues: Option<Queues>,
    domains: Option<Domains>,
}

impl ClusterFileArgs {
    fn read(&self) -> Result<ClusterFiles, Failure> {
        Ok(ClusterFiles {
            queues: self.queues.as_deref().map(input::read_queues).transpose()?,
            domains: self.domains.as_deref().map(input::read_domains).transpose()?,
        })
    }

    async fn reload(self, reloader: &Reloader) -> Result<(), Failure> {
        let reading = tokio::task::spawn_blocking(move || self.read());
        let files = reading.await.map_err(Failure::failed)??;
        reloader.load(files.queues, files.domains).await.map_err(Failure::bad_input)
    }
}

impl SecurityArgs {
    async fn apply(self, config: &mut Config) -> Result<(), Failure> {
        let accounts = self.service_accounts();
        if !accounts.is_empty() {
            config.authenticator = Some(Arc::new(ServiceAccounts::new(accounts).await?));
        }
        config.tls = self.tls()?;
        config.tokens_file = self.tokens;
        config.allow_unauthenticated = self.allow_unauthenticated;
        Ok(())
    }

    /// The Kubernetes ServiceAccounts whose tokens are accepted, each with its role.
    fn service_accounts(&self) -> Vec<(String, Role)> {
        let mut accounts = Vec::new();
        if let Some(name) = &self.kube_node_account {
            accounts.push((name.clone(), Role::Node));
        }
        if let Some(name) = &self.kube_admin_account {
            accounts.push((name.clone(), Role::Admin));
        }
        accounts
    }

    fn tls(&self) -> Result<Option<TlsConfig>, Failure> {
        match (&self.tls_cert, &self.tls_key) {
            (Some(cert), Some(key)) => {
                let mut tls = TlsConfig::new(cert.clone(), key.clone());
                tls.client_ca_file = self.client_ca.clone();
                tls.peer_ca_file = self.peer_ca.clone();
                Ok(Some(tls))
            }
            (None, None) if self.client_ca.is_none() && self.peer_ca.is_none() => Ok(None),
            _ => Err(Failure::bad_input("TLS needs both --tls-cert and --tls-key")),
        }
    }
}
