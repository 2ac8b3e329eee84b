use std::io;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;

use signal_hook::consts::{SIGINT, SIGTERM};
use tightknit_yarn::{Device, Error, Machine, NodeManager};

use crate::failure::Failure;
use crate::input::WeightsArg;
use crate::node::{AccessArgs, GpuArgs, NameArg};
use crate::output::{self, LogArgs};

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
        machine: Box<MachineArgs>,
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
    node: NameArg,
    #[command(flatten)]
    access: AccessArgs,
    #[command(flatten)]
    log: LogArgs,
    #[command(flatten)]
    machine: MachineArgs,
}

#[derive(clap::Args)]
pub struct MachineArgs {
    #[command(flatten)]
    weights: WeightsArg,
    #[command(flatten)]
    gpus: GpuArgs,
}

impl MachineArgs {
    fn watch(self) -> Result<Machine, Failure> {
        Machine::watch(self.gpus.gpus()?, self.weights.load()?).map_err(failure)
    }
}

pub fn run(action: Action) -> Result<(), Failure> {
    match action {
        Action::Choose { devices, machine } => {
            output::start_logging("warn");
            tightknit_yarn::choose(&machine.watch()?, &devices, io::stdin().lock(), io::stdout())
        }
        Action::Follow(args) => {
            args.log.start();
            let node_manager =
                NodeManager::new(&args.node_manager, args.node_manager_ca_file).map_err(failure)?;
            let (service, machine) = (args.access.client()?, args.machine.watch()?);
            let is_told_to_stop = super::catch_signals(&[SIGINT, SIGTERM])?;
            tightknit_yarn::follow(&machine, &node_manager, service, &args.node.name(), || {
                is_told_to_stop.load(Relaxed)
            })
        }
    }
    .map_err(failure)
}

fn failure(error: Error) -> Failure {
    match error {
        Error::Service(error) => error.into(),
        Error::BadInput(_) | Error::NoGpus(_) => Failure::bad_input(error),
        _ => Failure::failed(error),
    }
}
