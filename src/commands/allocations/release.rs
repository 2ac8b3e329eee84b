//! `tightknit release`: ends allocations, and stops at the first that fails.

use serde_json::json;

use crate::args::ServiceArgs;
use crate::failure::Failure;
use crate::output::{self, Format};

#[derive(clap::Args)]
pub struct Args {
    /// The allocations, granted or waiting
    #[arg(value_name = "ID", required = true)]
    ids: Vec<String>,
    #[command(flatten)]
    service: ServiceArgs,
}

pub fn run(args: Args) -> Result<(), Failure> {
    let client = args.service.client()?;
    for id in &args.ids {
        client.release(id).map_err(|error| Failure::from(error).with_context(id))?;
        if let Format::Table = args.service.format {
            output::line(format!("Released {id}."))?;
        }
    }
    match args.service.format {
        Format::Table => Ok(()),
        Format::Json => output::json(&json!({"released": args.ids})),
    }
}
