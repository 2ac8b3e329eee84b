use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use tightknit_agent::{Account, Agent, Gpus, Launching};
use tightknit_client::{Access, Client, env};

use super::health::Watch;
use crate::failure::Failure;
use crate::input;
use crate::output::LogArgs;
use crate::service::DEFAULT_URL;

#[derive(clap::Args)]
pub struct Args {
    /// The service, or its replicas parted by commas
    #[arg(long, value_name = "URL", env = env::URL, default_value = DEFAULT_URL)]
    service: String,
    /// This machine's name there [default: its host name]
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// Simulated GPUs to stand in for this machine's: any file that `topo` reads
    #[arg(long, value_name = "FILE")]
    topology: Option<PathBuf>,
    /// While this file exists, it makes simulated GPUs faulty or busy, as in `{faulty: [1], busy: [2]}`
    #[arg(long, value_name = "FILE")]
    simulated_state: Option<PathBuf>,
    /// A file with the node's token [default: the token in $TIGHTKNIT_TOKEN]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// The authority of the service's certificate
    #[arg(long, value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// Our certificate, where the service wants one
    #[arg(long, value_name = "FILE")]
    cert_file: Option<PathBuf>,
    /// Its key
    #[arg(long, value_name = "FILE")]
    key_file: Option<PathBuf>,
    #[command(flatten)]
    log: LogArgs,
    #[command(flatten)]
    watch: Watch,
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
    let gpus = match (&args.topology, args.simulated_state) {
        (Some(path), state) => Gpus::Simulated(input::read_node(path)?.topology, state),
        (None, None) => Gpus::Real(args.watch.classes()?, args.watch.probe_interval()),
        (None, Some(_)) => {
            return Err(Failure::bad_input("--simulated-state is for the GPUs of --topology"));
        }
    };
    let mut access = Access::from_env();
    // Ranks start in another folder.
    let absolute =
        |path: Option<PathBuf>| path.map(|path| std::path::absolute(&path).unwrap_or(path));
    access.token = access.token.filter(|_| args.token_file.is_none());
    (access.token_file, access.ca_file) = (args.token_file, absolute(args.ca_file));
    (access.cert_file, access.key_file) = (args.cert_file, args.key_file);

    let client = Client::with_access(&args.service, access.clone())?;
    let mut agent = Agent::new(client, &args.node.unwrap_or_else(super::host_name), gpus);
    agent.launching = args.launch.account()?.map(|account| {
        let mut launching = Launching::new(account, || super::this_program("task"));
        (launching.address, launching.ca_file) = (args.launch.address, access.ca_file);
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
