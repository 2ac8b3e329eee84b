use serde_json::json;

use crate::failure::Failure;
use crate::output::{self, Format};
use crate::service::Remote;

#[derive(clap::Args)]
pub struct Args {
    /// The allocations, granted or waiting
    #[arg(value_name = "ID", required = true)]
    ids: Vec<String>,
    #[command(flatten)]
    remote: Remote,
}

pub fn run(Args { ids, remote }: Args) -> Result<(), Failure> {
    let client = remote.client()?;
    for id in &ids {
        client.release(id).map_err(|error| Failure::from(error).about(id))?;
        if let Format::Table = remote.format {
            output::line(format!("Released {id}."))?;
        }
    }
    match remote.format {
        Format::Table => Ok(()),
        Format::Json => output::json(&json!({"released": ids})),
    }
}
