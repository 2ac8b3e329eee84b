//! `tightknit health`: prints a line of JSON for each change of a GPU's health.

use tightknit_agent::health::HealthWatcher;

use crate::args::HealthArgs;
use crate::failure::Failure;
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    health: HealthArgs,
}

/// Runs until the reader of standard output has gone.
pub fn run(args: Args) -> Result<(), Failure> {
    let classes = args.health.xid_classes()?;
    let watcher =
        HealthWatcher::start(classes, args.health.probe_interval()).map_err(Failure::failed)?;
    loop {
        for change in watcher.poll().map_err(Failure::failed)? {
            if output::stream_json(&change).is_err() {
                return Ok(());
            }
        }
    }
}
