//! `tightknit completions` and `tightknit man`, which are made from the flags' own definitions.

use std::path::PathBuf;

use clap::Command;
use clap_complete::Shell;

use crate::failure::Failure;
use crate::output;

#[derive(clap::Args)]
pub struct CompletionArgs {
    shell: Shell,
}

#[derive(clap::Args)]
pub struct ManArgs {
    /// A folder that exists
    folder: PathBuf,
}

pub fn completions(args: CompletionArgs, mut command: Command) -> Result<(), Failure> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "tightknit", &mut script);
    output::print(String::from_utf8_lossy(&script))
}

pub fn man_pages(args: ManArgs, command: Command) -> Result<(), Failure> {
    clap_mangen::generate_to(command, &args.folder).map_err(|error| {
        Failure::failed(format!("cannot write to {}: {error}", args.folder.display()))
    })
}
