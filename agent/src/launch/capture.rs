//! Ranks whose output is their result.

use std::io::{self, Read};

use std::process::{Command, ExitStatus, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use tightknit_client::{Container, env};

use super::process::{Process, with_grant};

const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// How much of the end of a rank's output is kept.
const KEPT_OUTPUT_BYTES: usize = 64 << 10;
/// A child that left its rank's group can hold the output open.
const OUTPUT_GRACE: Duration = Duration::from_secs(1);

/// Why the ranks did not all succeed. By then none of them is running.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages explain the variants and their fields")]
pub enum LaunchError {
    #[error("cannot run the rank of GPU {gpu}: {cause}")]
    #[non_exhaustive]
    Process { gpu: usize, cause: io::Error },
    #[error("the rank of GPU {gpu} ended with {status}")]
    #[non_exhaustive]
    Failed { gpu: usize, status: ExitStatus },
    #[error("the rank of GPU {gpu} did not finish within {timeout:?}")]
    #[non_exhaustive]
    TimedOut { gpu: usize, timeout: Duration },
}

/// Runs `command` once for each GPU, with the container's environment and `LOCAL_RANK`, and
/// returns the last 64 KiB of each one's standard output, by local index.
///
/// When one fails or the time is up, all are killed. They also die with the calling process.
pub fn run_ranks(
    container: &Container,
    command: impl Fn() -> Command,
    timeout: Duration,
) -> Result<Vec<String>, LaunchError> {
    let started = Instant::now();
    let start = |(local_index, &gpu): (usize, &usize)| {
        let mut command = command();
        with_grant(&mut command, &container.env).env(env::LOCAL_RANK, local_index.to_string());
        Rank::start(gpu, command).map_err(|cause| LaunchError::Process { gpu, cause })
    };
    let ranks = container.gpus.iter().enumerate().map(start).collect::<Result<Vec<_>, _>>()?;
    loop {
        let mut running = None;
        for Rank { gpu, process, .. } in &ranks {
            let gpu = *gpu;
            match process.status().map_err(|cause| LaunchError::Process { gpu, cause })? {
                Some(status) if !status.success() => {
                    return Err(LaunchError::Failed { gpu, status });
                }
                Some(_) => {}
                None => running = running.or(Some(gpu)),
            }
        }
        match running {
            None => break,
            Some(gpu) if started.elapsed() >= timeout => {
                return Err(LaunchError::TimedOut { gpu, timeout });
            }
            Some(_) => thread::sleep(POLL_INTERVAL),
        }
    }
    ranks.iter().for_each(|rank| rank.process.signal(Signal::SIGKILL));
    Ok(ranks
        .iter()
        .map(|rank| rank.output.recv_timeout(OUTPUT_GRACE).unwrap_or_default())
        .collect())
}

struct Rank {
    gpu: usize,
    process: Process,
    output: mpsc::Receiver<String>,
}

impl Rank {
    fn start(gpu: usize, mut command: Command) -> io::Result<Self> {
        let mut process =
            Process::start(command.stdin(Stdio::null()).stdout(Stdio::piped()), None)?;
        let stdout = process.child.stdout.take().expect("it was asked for");
        let (sender, output) = mpsc::channel();
        thread::Builder::new().spawn(move || sender.send(tail(stdout)))?;
        Ok(Self { gpu, process, output })
    }
}

fn tail(mut source: impl Read) -> String {
    let mut kept = Vec::new();
    while source
        .by_ref()
        .take(KEPT_OUTPUT_BYTES as u64)
        .read_to_end(&mut kept)
        .is_ok_and(|read| read > 0)
    {
        kept.drain(..kept.len().saturating_sub(KEPT_OUTPUT_BYTES));
    }
    String::from_utf8_lossy(&kept).into_owned()
}
