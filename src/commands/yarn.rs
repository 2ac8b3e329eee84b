//! `tightknit yarn`: the flags of the plugin's helper and of the NodeManager's follower.

use std::io;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;

use signal_hook::consts::{SIGINT, SIGTERM};
use tightknit_yarn::{Device, Error, GpuWatcher, NodeManager};

use crate::args::{AccessArgs, GpuArgs, NodeNameArg, WeightsArg};
use crate::failure::Failure;
use crate::logging::{self, LogArgs};
use crate::process;

#[derive(clap::Subcommand)]
pub enum Action {
    /// Show a NodeManager's containers and their GPUs in the service
    Follow(Box<FollowArgs>),
    /// Answer the plugin's requests for GPUs on standard input; the plugin starts it
    Choose {
        /// The NodeManager's GPUs, as in 0=00000000:3B:00.0,1=… [default: ids are indices]
        #[arg(long, value_name = "LIST", value_delimiter = ',')]
        devices: Vec<Device>,
        #[command(flatten)]
        watcher: Box<WatcherArgs>,
    },
}

#[derive(clap::Args)]
pub struct FollowArgs {
    /// The NodeManager's web address
    #[arg(long, value_name = "URL", default_value = "http://127.0.0.1:8042")]
    node_manager: String,
    /// The authority of its certificate, if it has TLS
    #[arg(long, value_name = "FILE")]
    node_manager_ca_file: Option<PathBuf>,
    #[command(flatten)]
    node: NodeNameArg,
    #[command(flatten)]
    access: AccessArgs,
    #[command(flatten)]
    log: LogArgs,
    #[command(flatten)]
    watcher: WatcherArgs,
}

#[derive(clap::Args)]
pub struct WatcherArgs {
    #[command(flatten)]
    weights: WeightsArg,
    #[command(flatten)]
    gpus: GpuArgs,
}

impl WatcherArgs {
    fn start(self) -> Result<GpuWatcher, Failure> {
        GpuWatcher::start(self.gpus.gpus()?, self.weights.load()?).map_err(failure)
    }
}

pub fn run(action: Action) -> Result<(), Failure> {
    match action {
        Action::Choose { devices, watcher } => choose(&devices, *watcher),
        Action::Follow(args) => follow(*args),
    }
}

fn choose(devices: &[Device], watcher: WatcherArgs) -> Result<(), Failure> {
    logging::start_for_warnings();
    let watcher = watcher.start()?;
    tightknit_yarn::choose(&watcher, devices, io::stdin().lock(), io::stdout()).map_err(failure)
}

fn follow(args: FollowArgs) -> Result<(), Failure> {
    args.log.start();
    let node_manager =
        NodeManager::new(&args.node_manager, args.node_manager_ca_file).map_err(failure)?;
    let service = args.access.client()?;
    let watcher = args.watcher.start()?;
    let got_signal = process::catch_signals(&[SIGINT, SIGTERM])?;
    let should_stop = || got_signal.load(Relaxed);
    tightknit_yarn::follow(&watcher, &node_manager, service, &args.node.name(), should_stop)
        .map_err(failure)
}

fn failure(error: Error) -> Failure {
    match error {
        Error::Agent(error) => error.into(),
        Error::BadInput(_) | Error::NoGpus(_) => Failure::bad_input(error),
        Error::Io(_) => Failure::failed(error),
    }
}
