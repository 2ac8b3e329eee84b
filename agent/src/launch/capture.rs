//! Runs ranks whose output is their result, such as those of a check or a benchmark.

use std::fmt;
use std::io::{self, Read};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use tightknit_client::{Container, env};

use super::process::{Process, set_grant_env};

const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// How much of the end of a rank's output is kept.
const KEPT_OUTPUT_BYTES: usize = 64 << 10;
/// A child that left its rank's group can hold the output open.
const OUTPUT_GRACE: Duration = Duration::from_secs(1);

/// How many lines of a failed rank's output are shown. NCCL logs some dozens after its warning.
const SHOWN_LINES: usize = 60;

/// The end of what a rank wrote to standard output, which is where NCCL logs. It prints as the end
/// of an error message, or as nothing if the rank wrote nothing.
#[derive(Debug)]
pub struct LastOutput(pub String);

impl fmt::Display for LastOutput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines: Vec<&str> = self.0.lines().filter(|line| !line.trim().is_empty()).collect();
        if lines.is_empty() {
            return Ok(());
        }
        f.write_str("; its last output:")?;
        for line in &lines[lines.len().saturating_sub(SHOWN_LINES)..] {
            write!(f, "\n  {line}")?;
        }
        Ok(())
    }
}

/// Why the ranks did not all succeed. By then none of them is running.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages explain the variants and their fields")]
pub enum LaunchError {
    #[error("cannot run the rank of GPU {gpu}: {cause}")]
    Process { gpu: usize, cause: io::Error },
    #[error("the rank of GPU {gpu} ended with {status}{output}")]
    Failed { gpu: usize, status: ExitStatus, output: LastOutput },
    #[error("the rank of GPU {gpu} did not finish within {timeout:?}{output}")]
    TimedOut { gpu: usize, timeout: Duration, output: LastOutput },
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
    let mut ranks = Vec::new();
    for (local_index, &gpu) in container.gpus.iter().enumerate() {
        let mut command = command();
        set_grant_env(&mut command, &container.env);
        command.env(env::LOCAL_RANK, local_index.to_string());
        let rank =
            Rank::start(gpu, command).map_err(|cause| LaunchError::Process { gpu, cause })?;
        ranks.push(rank);
    }
    while let Some(running) = first_running(&ranks)? {
        if started.elapsed() >= timeout {
            let output = LastOutput(running.kill_and_take_output());
            return Err(LaunchError::TimedOut { gpu: running.gpu, timeout, output });
        }
        thread::sleep(POLL_INTERVAL);
    }
    Ok(ranks.iter().map(Rank::kill_and_take_output).collect())
}

/// The first rank that still runs, or the error of one that has failed.
fn first_running(ranks: &[Rank]) -> Result<Option<&Rank>, LaunchError> {
    let mut running = None;
    for rank in ranks {
        let gpu = rank.gpu;
        match rank.process.status().map_err(|cause| LaunchError::Process { gpu, cause })? {
            None => running = running.or(Some(rank)),
            Some(status) if status.success() => {}
            Some(status) => {
                let output = LastOutput(rank.kill_and_take_output());
                return Err(LaunchError::Failed { gpu, status, output });
            }
        }
    }
    Ok(running)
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
        let stdout = process.child.stdout.take().expect("standard output is piped");
        let (sender, output) = mpsc::channel();
        thread::Builder::new().spawn(move || sender.send(tail(stdout)))?;
        Ok(Self { gpu, process, output })
    }

    /// The output ends only once all that the rank started is gone too.
    fn kill_and_take_output(&self) -> String {
        self.process.signal_group(Signal::SIGKILL);
        self.output.recv_timeout(OUTPUT_GRACE).unwrap_or_default()
    }
}

/// Reads `source` to its end, and returns the last [`KEPT_OUTPUT_BYTES`].
fn tail(mut source: impl Read) -> String {
    let mut kept = Vec::new();
    loop {
        let read = source.by_ref().take(KEPT_OUTPUT_BYTES as u64).read_to_end(&mut kept);
        if matches!(read, Ok(0) | Err(_)) {
            return String::from_utf8_lossy(&kept).into_owned();
        }
        kept.drain(..kept.len().saturating_sub(KEPT_OUTPUT_BYTES));
    }
}
