//! The agent's main loop: registers its node, reports on it, and runs the tasks that it is given.
//!
//! One thread long-polls the service for work, one hears of supervisors that end, and one watches
//! the GPUs. The main loop turns what they bring into processes and reports.

use std::sync::mpsc::{self, SendError, Sender};
use std::thread::{self, Thread};
use std::time::Duration;

use nix::sys::sysinfo::sysinfo;
use signal_hook::consts::SIGCHLD;
use signal_hook::iterator::Signals;
use tightknit_client::{Client, Decimal, Error as CallError, LogOrder, Work};

use crate::backoff::LoggingBackoff;
use crate::error::AgentError;
use crate::gpu_monitor::{GpuMonitor, Gpus};
use crate::reporter::Reporter;
use crate::tasks::{TaskConfig, TaskManager, allowed_cores};

/// How often the main loop polls the GPUs while no new work comes.
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// How long the service may hold a request for work open.
const WORK_LONG_POLL: Duration = Duration::from_secs(50);
/// The pause after a long poll that brought no change, in case it returned at once.
const UNCHANGED_WORK_PAUSE: Duration = Duration::from_millis(100);
/// The pause before asking again for the work of a node that the service does not know yet. The
/// node's registration cuts it short.
const UNREGISTERED_PAUSE: Duration = Duration::from_millis(500);
/// The rest of the machine's memory is left to the system.
const BOOKABLE_MEMORY_PERCENT: u64 = 95;

/// A node's agent.
pub struct Agent {
    client: Client,
    /// The node's name at the service.
    node: String,
    gpus: Gpus,
    labels: Vec<String>,
    /// `None` for an agent that only reports.
    task_config: Option<TaskConfig>,
}

impl Agent {
    /// An agent that only reports.
    pub fn new(client: Client, node: &str, gpus: Gpus) -> Self {
        Self { client, node: node.into(), gpus, labels: Vec::new(), task_config: None }
    }

    /// Makes the agent register its node with these `KEY=VALUE` labels, which name its domains.
    pub fn with_labels(mut self, labels: &[String]) -> Self {
        self.labels = labels.to_vec();
        self
    }

    /// Makes the agent start ranks too, if there is a `task_config`.
    pub fn with_task_config(mut self, task_config: Option<TaskConfig>) -> Self {
        self.task_config = task_config;
        self
    }

    /// Runs until `should_stop` says so. The tasks run on, and the next agent takes them over.
    ///
    /// The agent outlasts any outage of the service. It fails if its first registration is refused
    /// for good.
    pub fn run(self, should_stop: impl Fn() -> bool) -> Result<(), AgentError> {
        let mut monitor = GpuMonitor::start(self.gpus)?;
        let mut reporter = Reporter::new(self.client, &self.node)?;
        reporter.labels = self.labels;
        reporter.utilization = monitor.utilization();
        let client = reporter.client().clone();
        let mut tasks = TaskManager::new(&client, &self.node, self.task_config)?;
        if let Some(instance) = tasks.instance() {
            reporter.report.instance = instance.into();
        }
        reporter.report.no_limits = tasks.no_limits().map(String::from);
        reporter.report.cpus = Some(Decimal::from_thousandths(1000 * allowed_cores().len() as u64));
        reporter.report.host_memory_mib = bookable_memory_mib();
        let (sender, wakeups) = mpsc::channel();
        start_watching_children(sender.clone())?;
        let work_poller = start_polling_for_work(client, self.node, sender)?;

        while !should_stop() {
            let first = wakeups.recv_timeout(POLL_INTERVAL).ok();
            for wakeup in first.into_iter().chain(wakeups.try_iter()) {
                match wakeup {
                    Wakeup::Work(work) => {
                        tasks.reconcile(&work.tasks, monitor.topology());
                        reporter.report.endings = work.endings;
                    }
                    Wakeup::Logs(orders) => tasks.send_logs(orders),
                    Wakeup::ChildEnded => {}
                }
            }
            // The GPUs are polled after the work is taken in, so the status is later than every
            // release that `report.endings` counts, and than every exit in the report.
            tasks.reap();
            reporter.report.exits = tasks.exits();
            reporter.report.running = tasks.running_without_own_device();
            let status = monitor.poll_with_busy(&tasks.busy_gpus(), &tasks.busy_instances());
            reporter.report.faults = status.faults;
            reporter.report.busy = status.busy;
            reporter.report.mig_faults = status.mig_faults;
            reporter.report.mig_busy = status.mig_busy;
            reporter.report.overuses = tasks.overuses(monitor.processes());
            let was_registered = reporter.is_registered();
            reporter.send_with_address_if_due(monitor.topology(), || tasks.launch_address())?;
            if reporter.is_registered() && !was_registered {
                // The poller may be in its `UNREGISTERED_PAUSE`, which would delay the first job.
                work_poller.unpark();
            }
        }
        tracing::info!(running_tasks = tasks.running_count(), "stopping; the tasks run on");
        Ok(())
    }
}

fn bookable_memory_mib() -> Option<u64> {
    Some((sysinfo().ok()?.ram_total() >> 20) * BOOKABLE_MEMORY_PERCENT / 100)
}

/// What the other threads bring the main loop.
enum Wakeup {
    /// A new revision of the node's work.
    Work(Work),
    Logs(Vec<LogOrder>),
    ChildEnded,
}

fn start_watching_children(wakeups: Sender<Wakeup>) -> Result<(), AgentError> {
    let mut signals = Signals::new([SIGCHLD]).map_err(AgentError::host("catch signals"))?;
    let watch = move || {
        let _ = signals.forever().try_for_each(|_| wakeups.send(Wakeup::ChildEnded));
    };
    start_thread("children", watch).map(drop)
}

fn start_polling_for_work(
    client: Client,
    node: String,
    wakeups: Sender<Wakeup>,
) -> Result<Thread, AgentError> {
    // The poll ends only when the main loop has.
    let poll = move || {
        let _ = poll_for_work(&client, &node, &wakeups);
    };
    start_thread("work", poll)
}

fn start_thread(name: &str, work: impl FnOnce() + Send + 'static) -> Result<Thread, AgentError> {
    let started = thread::Builder::new().name(name.into()).spawn(work);
    let handle = started.map_err(AgentError::host("start a thread"))?;
    Ok(handle.thread().clone())
}

fn poll_for_work(
    client: &Client,
    node: &str,
    wakeups: &Sender<Wakeup>,
) -> Result<(), SendError<Wakeup>> {
    let mut revision: Option<String> = None;
    let mut backoff = LoggingBackoff::new();
    loop {
        match client.work(node, revision.as_deref(), WORK_LONG_POLL) {
            Ok(mut work) => {
                backoff.reset();
                let logs = std::mem::take(&mut work.logs);
                if revision.as_ref() != Some(&work.revision) {
                    revision = Some(work.revision.clone());
                    wakeups.send(Wakeup::Work(work))?;
                } else if logs.is_empty() {
                    thread::sleep(UNCHANGED_WORK_PAUSE);
                }
                if !logs.is_empty() {
                    wakeups.send(Wakeup::Logs(logs))?;
                }
            }
            // The main loop is about to register the node.
            Err(CallError::Refused(problem)) if problem.status == 404 => {
                thread::park_timeout(UNREGISTERED_PAUSE);
            }
            Err(error) => thread::sleep(backoff.pause_after("ask for work", &error)),
        }
    }
}
