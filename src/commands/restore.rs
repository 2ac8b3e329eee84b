//! `tightknit restore`: puts a backup into the store of a stopped service.

use std::path::PathBuf;

use tightknit_api::Error;

use crate::args::StorageArgs;
use crate::failure::Failure;
use crate::input;
use crate::output::{self, counted};

const MAX_BACKUP_BYTES: usize = 4 << 30;

#[derive(clap::Args)]
#[command(
    after_help = "Jobs granted after the backup may still be running, so each node takes no \
                        job until its agent reports or `nodes confirm` confirms it."
)]
pub struct Args {
    /// What `backup` wrote; `-` is standard input
    file: PathBuf,
    /// Overwrite a store that is not empty
    #[arg(long)]
    replace: bool,
    #[command(flatten)]
    storage: StorageArgs,
}

pub fn run(args: Args) -> Result<(), Failure> {
    let storage = args.storage.storage()?;
    let backup =
        input::read_large(&args.file, MAX_BACKUP_BYTES, "pass what `tightknit backup` wrote")?;
    let node_count = match tightknit_api::restore(&storage, &backup, args.replace) {
        Ok(node_count) => node_count,
        Err(error @ Error::Settings(_)) => return Err(input::bad_file(&args.file, error)),
        Err(error) => return Err(Failure::bad_input(error)),
    };
    output::line(format!(
        "Restored {}. Each takes no job until its agent reports, or `tightknit nodes confirm` \
         vouches for it.",
        counted(node_count, "node")
    ))
}
