//! `tightknit token`: makes a token, and adds its hash to the service's file of tokens.

use std::path::PathBuf;

use tightknit_api::{Role, issue_token};

use crate::failure::Failure;
use crate::output;

#[derive(clap::Args)]
#[command(after_help = "The token is printed once. To revoke it, delete its line. \
                  The service reads the file again on SIGHUP.")]
pub struct Args {
    /// The name of the user or the node that the token is for
    name: String,
    /// What the token allows
    #[arg(long, value_enum, ignore_case = true)]
    role: RoleArg,
    /// A user's queues, with the queues below them; `*` is all [default: default]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    queues: Vec<String>,
    /// The file of `serve --tokens`, to which the token's hash is added
    #[arg(long, value_name = "FILE")]
    file: PathBuf,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum RoleArg {
    /// Reads everything except secrets
    Reader,
    /// Also holds allocations of its own, in its queues
    User,
    /// Registers and reports the node that has the token's name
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
    let queues: Vec<String> = args.queues.iter().map(|queue| queue.trim().to_owned()).collect();
    let token = issue_token(&args.file, &args.name, role, &queues).map_err(Failure::bad_input)?;
    output::line(token)
}
