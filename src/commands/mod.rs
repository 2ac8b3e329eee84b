pub mod agent;
pub mod allocations;
pub mod audit;
pub mod backup;
pub mod bench;
pub mod demo;
pub mod doctor;
pub mod health;
pub mod history;
pub mod kube;
mod local_service;
pub mod manual;
pub mod nodes;
pub mod place;
pub mod queues;
pub mod rank;
pub mod run;
mod run_remote;
pub mod selftest;
pub mod serve;
pub mod simulate;
mod storage;
pub mod token;
pub mod topo;
pub mod yarn;

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use crate::failure::Failure;

/// A rank's report, which is the JSON that ends one of its lines. NCCL and its plugins log to the
/// same output, and may leave a line of theirs unfinished before it.
fn report_in<T: serde::de::DeserializeOwned>(output: &str) -> Option<T> {
    for line in output.lines() {
        for (start, _) in line.match_indices('{') {
            if let Ok(report) = serde_json::from_str(&line[start..]) {
                return Some(report);
            }
        }
    }
    None
}

/// This very binary, even if an upgrade has replaced its file.
fn this_program(subcommand: &str) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("tightknit").arg(subcommand);
    command
}

pub fn host_name() -> String {
    nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
}

/// The flag is set once one of these signals has come.
fn catch_signals(signals: &[i32]) -> Result<Arc<AtomicBool>, Failure> {
    let flag = Arc::new(AtomicBool::new(false));
    for &signal in signals {
        signal_hook::flag::register(signal, Arc::clone(&flag)).map_err(Failure::failed)?;
    }
    Ok(flag)
}
