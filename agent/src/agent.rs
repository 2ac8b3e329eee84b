//! The agent's main loop: registers its node, reports on it, and runs the tasks that it is given.
//!
//! One thread long-polls the service for work, and another watches the GPUs. The main loop turns
//! what they bring into processes and reports.

use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

use tightknit_client::{Client, Error as CallError, Work};

use crate::backoff::LoggingBackoff;
use crate::error::AgentError;
use crate::gpu_monitor::{GpuMonitor, Gpus};
use crate::reporter::Reporter;
use crate::tasks::{TaskConfig, TaskManager};

/// How often the main loop polls the GPUs while no new work comes.
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// How long the service may hold a request for work open.
const WORK_LONG_POLL: Duration = Duration::from_secs(50);
/// The pause after a long poll that brought no change, in case it returned at once.
const UNCHANGED_WORK_PAUSE: Duration = Duration::from_millis(100);
/// The pause before asking again for the work of a node that the service does not know yet.
const UNREGISTERED_PAUSE: Duration = Duration::from_millis(500);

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

    /// Runs until `should_stop` says so, and then stops the ranks that the agent started.
    ///
    /// The agent outlasts any outage of the service. It fails if its first registration is refused
    /// for good.
    pub fn run(self, should_stop: impl Fn() -> bool) -> Result<(), AgentError> {
        let mut monitor = GpuMonitor::start(self.gpus)?;
        let mut reporter = Reporter::new(self.client, &self.node)?;
        reporter.labels = self.labels;
        reporter.utilization = monitor.utilization();
        let client = reporter.client().clone();
        let instance = &reporter.report.instance;
        let mut tasks = TaskManager::new(&client, &self.node, instance, self.task_config)?;
        let new_work = start_polling_for_work(client, self.node)?;

        while !should_stop() {
            if let Ok(work) = new_work.recv_timeout(POLL_INTERVAL) {
                tasks.reconcile(&work.tasks, monitor.topology());
                reporter.report.endings = work.endings;
            }
            // The GPUs are polled after the work is taken in, so the status is later than every
            // release that `report.endings` counts.
            tasks.reap();
            let status = monitor.poll_with_busy(&tasks.busy_gpus());
            reporter.report.faults = status.faults;
            reporter.report.busy = status.busy;
            reporter.send_with_address_if_due(monitor.topology(), || tasks.launch_address())?;
        }
        tracing::info!("stopping, and so are the ranks that it started");
        tasks.stop_all();
        Ok(())
    }
}

/// Starts the thread that passes on each new revision of the node's work.
fn start_polling_for_work(client: Client, node: String) -> Result<Receiver<Work>, AgentError> {
    let (sender, receiver) = mpsc::channel();
    thread::Builder::new()
        .name("work".into())
        .spawn(move || poll_for_work(&client, &node, &sender))
        .map_err(AgentError::host("start a thread"))?;
    Ok(receiver)
}

fn poll_for_work(client: &Client, node: &str, new_work: &Sender<Work>) {
    let mut revision: Option<String> = None;
    let mut backoff = LoggingBackoff::new();
    loop {
        match client.work(node, revision.as_deref(), WORK_LONG_POLL) {
            Ok(work) if revision.as_ref() == Some(&work.revision) => {
                thread::sleep(UNCHANGED_WORK_PAUSE);
            }
            Ok(work) => {
                revision = Some(work.revision.clone());
                backoff.reset();
                if new_work.send(work).is_err() {
                    // The main loop has ended.
                    return;
                }
            }
            // The main loop is about to register the node.
            Err(CallError::Refused(problem)) if problem.status == 404 => {
                thread::sleep(UNREGISTERED_PAUSE);
            }
            Err(error) => thread::sleep(backoff.pause_after("ask for work", &error)),
        }
    }
}
