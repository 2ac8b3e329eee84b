//! `tightknit explain`: prints why an allocation waits, or why it is where it is.

use super::text;
use crate::args::ServiceArgs;
use crate::failure::Failure;

#[derive(clap::Args)]
pub struct Args {
    /// The allocation
    id: String,
    #[command(flatten)]
    service: ServiceArgs,
}

pub fn run(args: Args) -> Result<(), Failure> {
    let allocation = args.service.client()?.explain(&args.id)?;
    text::print(&allocation, args.service.format)
}
