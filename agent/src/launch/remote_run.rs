//! A run whose ranks the nodes' agents start: allocates, launches, follows the nodes, and releases.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use signal_hook::consts::{SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use tightknit_client::{Allocation, AllocationRequest, Client, Exit, Launch};

use super::cleanup;
use super::process::signal_exit_code;
use super::remote_watch::{self, Update};
use crate::error::AgentError;

/// The allocation's lease. If this process is killed, the ranks are stopped this long after.
const LEASE_SECONDS: u32 = 60;
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// After one node has failed, the others get this long to report the failure themselves.
const FAILURE_REPORT_TIME: Duration = Duration::from_secs(1);
/// The time, on top of the ranks' grace, that the agents get to report the ranks' end.
const EXIT_REPORT_TIME: Duration = Duration::from_secs(15);
const DEFAULT_GRACE_SECONDS: u32 = 30;

/// How a remote run failed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RemoteFailure {
    /// The exit code, as a shell gives it.
    pub code: u8,
    /// The first thing that went wrong.
    pub cause: String,
}

/// Runs `launch` on the GPUs that `request` is granted, on nodes whose agents start ranks. Returns
/// `None` if every rank succeeded.
///
/// The run takes over this process's signals and output.
pub fn run_remotely(
    client: &Client,
    mut request: AllocationRequest,
    launch: &Launch,
    on_grant: impl FnOnce(&Allocation),
) -> Result<Option<RemoteFailure>, AgentError> {
    let stop_signal = StopSignal::catch().map_err(AgentError::host("catch signals"))?;
    request.require.get_or_insert_default().launcher = true;
    request.ttl_seconds = Some(LEASE_SECONDS);
    let allocation = client.allocate(&request, None).map_err(AgentError::service("allocate"))?;
    on_grant(&allocation);

    let outcome = launch_and_follow(client, &allocation, launch, &stop_signal);
    // Releasing is safe while ranks still run, since their agents hold the GPUs back. If the
    // release fails, the lease ends the allocation.
    let released = cleanup::release(client, &allocation.id, || stop_signal.is_pending());
    let failure = outcome?;
    released.map_err(AgentError::host("release the GPUs before their lease ends"))?;
    Ok(failure)
}

fn launch_and_follow(
    client: &Client,
    allocation: &Allocation,
    launch: &Launch,
    stop_signal: &StopSignal,
) -> Result<Option<RemoteFailure>, AgentError> {
    client.launch(&allocation.id, launch).map_err(AgentError::service("launch"))?;
    let updates =
        remote_watch::start(client, &allocation.id).map_err(AgentError::host("start a thread"))?;
    let grace_seconds = launch.grace_seconds.unwrap_or(DEFAULT_GRACE_SECONDS);
    let run = RemoteRun {
        client,
        allocation_id: &allocation.id,
        grace: Duration::from_secs(grace_seconds.into()),
        running_nodes: allocation.containers.iter().map(|each| each.node.clone()).collect(),
        phase: Phase::Running,
        failure: None,
        shown_faults: BTreeSet::new(),
    };
    Ok(run.follow(&updates, stop_signal))
}

/// The latest signal that asked the run to stop.
struct StopSignal {
    /// The signal's number, or 0 if none is pending.
    number: Arc<AtomicUsize>,
}

impl StopSignal {
    fn catch() -> io::Result<Self> {
        let number = Arc::new(AtomicUsize::new(0));
        for signal in [SIGINT, SIGQUIT, SIGTERM] {
            signal_hook::flag::register_usize(signal, Arc::clone(&number), signal as usize)?;
        }
        // These signals cannot be passed on to the ranks, and must not end the run.
        for signal in [SIGUSR1, SIGUSR2] {
            signal_hook::flag::register(signal, Arc::default())?;
        }
        Ok(Self { number })
    }

    fn is_pending(&self) -> bool {
        self.number.load(Relaxed) != 0
    }

    fn take(&self) -> Option<i32> {
        match self.number.swap(0, Relaxed) {
            0 => None,
            signal => Some(signal as i32),
        }
    }
}

/// A run that has been launched.
struct RemoteRun<'a> {
    client: &'a Client,
    allocation_id: &'a str,
    grace: Duration,
    /// The nodes whose exit is still awaited.
    running_nodes: BTreeSet<String>,
    phase: Phase,
    /// The first failure.
    failure: Option<RemoteFailure>,
    /// The faults of which the user has been warned.
    shown_faults: BTreeSet<String>,
}

enum Phase {
    Running,
    /// Something has failed, and the ranks are about to be stopped.
    Failed {
        stop_at: Instant,
    },
    /// The agents have been told to stop the ranks.
    Stopping {
        give_up_at: Instant,
    },
}

impl RemoteRun<'_> {
    /// Returns when every node has exited, or when the rest is left to the agents.
    fn follow(
        mut self,
        updates: &Receiver<Update>,
        stop_signal: &StopSignal,
    ) -> Option<RemoteFailure> {
        while !self.running_nodes.is_empty() {
            match updates.recv_timeout(POLL_INTERVAL) {
                Ok(Update::NodeExited { node, exit }) => self.handle_exit(&node, exit),
                Ok(Update::Allocation(allocation)) => self.handle_allocation(*allocation),
                Ok(Update::WatchFailed { cause }) => {
                    self.fail(1, cause, Duration::ZERO);
                    return self.failure;
                }
                Err(_) => {}
            }
            if let Some(signal) = stop_signal.take() {
                // A second Ctrl-C leaves the rest to the agents.
                if signal == SIGINT && matches!(self.phase, Phase::Stopping { .. }) {
                    break;
                }
                let cause = "the job was told to stop".into();
                self.fail(signal_exit_code(signal), cause, Duration::ZERO);
            }
            match self.phase {
                Phase::Failed { stop_at } if stop_at <= Instant::now() => self.stop_ranks(),
                Phase::Stopping { give_up_at } if give_up_at <= Instant::now() => break,
                _ => {}
            }
        }
        if !self.running_nodes.is_empty() {
            let _ = writeln!(
                io::stderr(),
                "warning: some ranks still run; their agents kill them when their grace ends"
            );
        }
        self.failure
    }

    fn handle_exit(&mut self, node: &str, exit: Exit) {
        let was_running = self.running_nodes.remove(node);
        let code = exit.code;
        if was_running && code != 0 {
            let problem = exit.problem.unwrap_or(format!("the ranks ended with code {code}"));
            self.fail(code, format!("on node {node}, {problem}"), FAILURE_REPORT_TIME);
        }
    }

    fn handle_allocation(&mut self, allocation: Allocation) {
        for fault in &allocation.faults {
            if self.shown_faults.insert(fault.clone()) {
                let _ = writeln!(io::stderr(), "warning: {fault}");
            }
        }
        // A silent agent is among the allocation's faults, and will never report an exit.
        if !allocation.faults.is_empty() {
            for node in self.silent_nodes() {
                self.fail(1, format!("the agent of node {node} is silent"), Duration::ZERO);
                self.running_nodes.remove(&node);
            }
        }
        // An allocation has a reason once it has been given notice or has ended.
        if let Some(reason) = allocation.reason {
            self.fail(signal_exit_code(SIGTERM), reason, Duration::ZERO);
        }
    }

    fn silent_nodes(&self) -> Vec<String> {
        let is_silent = |name: &str| {
            self.client.node(name).is_ok_and(|node| node.agent.as_deref() == Some("silent"))
        };
        self.running_nodes.iter().filter(|name| is_silent(name)).cloned().collect()
    }

    /// Records the run's first failure, and has the ranks stopped after `delay`.
    fn fail(&mut self, code: u8, cause: String, delay: Duration) {
        if self.failure.is_none() {
            self.failure = Some(RemoteFailure { code, cause });
            self.phase = Phase::Failed { stop_at: Instant::now() + delay };
        }
    }

    fn stop_ranks(&mut self) {
        // If this call fails, the release stops the ranks.
        let _ = self.client.stop_launch(self.allocation_id);
        self.phase = Phase::Stopping { give_up_at: Instant::now() + self.grace + EXIT_REPORT_TIME };
    }
}
