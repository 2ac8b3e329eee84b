use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use tightknit_agent::{Account, Agent, Launching};

use crate::failure::Failure;
use crate::node::{AccessArgs, GpuArgs, NameArg};
use crate::output::LogArgs;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    node: NameArg,
    #[command(flatten)]
    access: AccessArgs,
    #[command(flatten)]
    gpus: GpuArgs,
    #[command(flatten)]
    log: LogArgs,
    #[command(flatten)]
    launch: LaunchArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Starting the ranks of `run --remote` (off by default)")]
struct LaunchArgs {
    /// Start them under this account
    #[arg(long, value_name = "ACCOUNT")]
    launch_as: Option<String>,
    /// Start them under the account with the name of the user's token
    #[arg(long)]
    launch_as_owner: bool,
    /// Let --launch-as be root, although whoever may allocate then has root here
    #[arg(long)]
    allow_root: bool,
    /// Where other nodes reach them [default: our address on the route to the service]
    #[arg(long, value_name = "ADDRESS")]
    address: Option<String>,
    /// Kill ranks this long after they were told to stop, whatever their job asks for
    #[arg(long, value_name = "SECONDS", default_value_t = 120)]
    max_grace_seconds: u32,
}

pub fn run(args: Args) -> Result<(), Failure> {
    args.log.start();
    let gpus = args.gpus.gpus()?;
    let mut agent = Agent::new(args.access.client()?, &args.node.name(), gpus);
    agent.launching = args.launch.account()?.map(|account| {
        let mut launching = Launching::new(account, || super::this_program("task"));
        (launching.address, launching.ca_file) = (args.launch.address, args.access.ca_file());
        launching.max_grace = Duration::from_secs(args.launch.max_grace_seconds.into());
        launching
    });
    // An operator who sends it expects a reload, and not the end of the node's jobs.
    super::catch_signals(&[SIGHUP])?;
    let is_told_to_stop = super::catch_signals(&[SIGINT, SIGTERM])?;
    Ok(agent.run(|| is_told_to_stop.load(Relaxed))?)
}

impl LaunchArgs {
    fn account(&self) -> Result<Option<Account>, Failure> {
        match (self.launch_as.clone(), self.launch_as_owner, self.allow_root) {
            (None, is_on, false) => Ok(is_on.then_some(Account::Owner)),
            (Some(name), false, false) => Ok(Some(Account::Named(name))),
            (Some(name), false, true) => Ok(Some(Account::NamedOrRoot(name))),
            _ => Err(Failure::bad_input(
                "give --launch-as or --launch-as-owner, and --allow-root only with the first",
            )),
        }
    }
}
