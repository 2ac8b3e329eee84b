use std::path::PathBuf;

use tightknit_api::{Role, issue_token};

use crate::failure::Failure;
use crate::output;

#[derive(clap::Args)]
#[command(
    after_help = "The token is printed once. To revoke it, delete its line. The service reads the file again on SIGHUP."
)]
pub struct Args {
    /// Whose it is: a user's or a node's name
    name: String,
    /// What it allows
    #[arg(long, value_enum, ignore_case = true)]
    role: RoleArg,
    /// A user's queues, which include those in them; `*` is all [default: default]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    queues: Vec<String>,
    /// The file of `serve --tokens`, to which its hash is added
    #[arg(long, value_name = "FILE")]
    file: PathBuf,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum RoleArg {
    /// Sees all but secrets
    Reader,
    /// Also holds allocations of its own, in its queues
    User,
    /// Registers and reports the node of its name
    Node,
    /// Does everything
    Admin,
}

pub fn run(args: Args) -> Result<(), Failure> {
    let role = match args.role {
        RoleArg::Reader => Role::Reader,
        RoleArg::User => Role::User,
        RoleArg::Node => Role::Node,
        RoleArg::Admin => Role::Admin,
    };
    let queues = Vec::from_iter(args.queues.iter().map(|queue| queue.trim().to_owned()));
    output::line(issue_token(&args.file, &args.name, role, &queues).map_err(Failure::bad_input)?)
}
