use crate::failure::Failure;
use crate::service::Remote;

#[derive(clap::Args)]
pub struct Args {
    /// The allocation
    id: String,
    #[command(flatten)]
    remote: Remote,
}

pub fn run(Args { id, remote }: Args) -> Result<(), Failure> {
    super::text::show(&remote.client()?.explain(&id)?, remote.format)
}
