use std::env;
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;

use tightknit_api::{Config, Reloader, Server};
use tightknit_scheduler::cluster::Queues;
use tightknit_topology::Domains;
use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};

use crate::failure::Failure;
use crate::input::{self, WeightsArg};
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// The address and port to listen on
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:7450", value_parser = resolve)]
    listen: SocketAddr,
    /// Where to keep the state [default: $XDG_STATE_HOME/tightknit or ~/.local/state/tightknit]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    #[command(flatten)]
    weights: WeightsArg,
    #[command(flatten)]
    files: Files,
    /// The URL at which ranks reach this service [default: that of --listen]
    #[arg(long, value_name = "URL")]
    advertise_url: Option<String>,
    /// Listen off loopback, although anyone who reaches the port can then book and release GPUs
    #[arg(long)]
    allow_unauthenticated: bool,
}

/// What SIGHUP reads again.
#[derive(Clone, clap::Args)]
struct Files {
    /// A YAML tree of queues, read again on SIGHUP [default: those last loaded]
    #[arg(long, value_name = "FILE")]
    queues: Option<PathBuf>,
    /// Slurm's topology.conf or our YAML of domains, read again on SIGHUP [default: those last loaded]
    #[arg(long, value_name = "FILE")]
    domains: Option<PathBuf>,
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

pub fn run(args: Args) -> Result<(), Failure> {
    output::start_logging("info");
    let data_dir = args.data_dir.or_else(default_data_dir);
    let data_dir = data_dir.ok_or_else(|| {
        Failure::bad_input("HOME is not set; say where to keep the state with --data-dir")
    })?;
    let mut config = Config::new(args.listen, data_dir);
    config.weights = args.weights.load()?;
    (config.advertise_url, config.allow_unauthenticated) =
        (args.advertise_url, args.allow_unauthenticated);

    let (queues, domains) = args.files.read()?;
    (config.queues, config.domains) = (queues, domains);

    Runtime::new().map_err(Failure::failed)?.block_on(async {
        let mut hangup = signal(SignalKind::hangup()).map_err(Failure::failed)?;
        let server = Server::start(config).await.map_err(Failure::bad_input)?;
        let reloader = server.reloader();
        tokio::spawn(async move {
            while hangup.recv().await.is_some() {
                match args.files.clone().reload(&reloader).await {
                    Ok(()) => tracing::info!("reloaded"),
                    Err(failure) => {
                        tracing::error!("the settings stay as they were: {}", failure.message)
                    }
                }
            }
        });
        let mut terminate = signal(SignalKind::terminate()).map_err(Failure::failed)?;
        let mut interrupt = signal(SignalKind::interrupt()).map_err(Failure::failed)?;
        let stop = async {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
        };
        server.run(stop).await.map_err(Failure::failed)
    })
}

fn resolve(address: &str) -> Result<SocketAddr, String> {
    let hint = "give an address and a port, like 127.0.0.1:7450";
    let resolved = address.to_socket_addrs().map_err(|error| format!("{error}; {hint}"))?;
    // IPv4 first, since clients try `localhost` there.
    resolved.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| hint.into())
}

fn default_data_dir() -> Option<PathBuf> {
    let state = env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    Some(state.or_else(|| Some(env::home_dir()?.join(".local/state")))?.join("tightknit"))
}
