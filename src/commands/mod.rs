pub mod allocations;
pub mod bench;
pub mod demo;
pub mod doctor;
pub mod health;
mod local_service;
pub mod nodes;
pub mod place;
pub mod queues;
pub mod rank;
pub mod run;
pub mod selftest;
pub mod serve;
pub mod simulate;
pub mod topo;

use std::os::unix::process::CommandExt;
use std::process::Command;

/// A rank's line of JSON. With NCCL_DEBUG set, NCCL prints around it.
fn report_in<T: serde::de::DeserializeOwned>(output: &str) -> Option<T> {
    output.lines().find_map(|line| serde_json::from_str(line).ok())
}

/// This very binary, even if an upgrade has replaced its file.
fn this_program() -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("tightknit");
    command
}
