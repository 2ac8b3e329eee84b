//! The agent: registers its node, reports on it, and starts the ranks that the service gives it.
//!
//! One thread waits on the service for work, one watches the GPUs' health, and the main loop turns
//! what they bring into processes and reports.

use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::Duration;

use tightknit_client::{Client, Error as CallError, Work};

use crate::backoff::LoggingBackoff;
use crate::error::AgentError;
use crate::gpu_monitor::{GpuMonitor, Gpus};
use crate::reporter::Reporter;
use crate::tasks::{TaskConfig, Tasks};

const LOOK_TIME: Duration = Duration::from_millis(250);
const UNCHANGED_WORK_PAUSE: Duration = Duration::from_millis(100);
const WORK_WAIT: Duration = Duration::from_secs(50);

/// A node's agent.
#[non_exhaustive]
pub struct Agent {
    /// The node's name at the service.
    pub node: String,
    /// Its GPUs.
    pub gpus: Gpus,
    /// With this, it starts ranks.
    pub launching: Option<TaskConfig>,
    client: Client,
}

impl Agent {
    /// One that only reports.
    pub fn new(client: Client, node: &str, gpus: Gpus) -> Self {
        Self { client, node: node.into(), gpus, launching: None }
    }

    /// Makes the agent start ranks, if there is a `task_config`.
    pub fn with_task_config(mut self, task_config: Option<TaskConfig>) -> Self {
        self.launching = task_config;
        self
    }

    /// Runs until `should_stop` says so, and then stops the ranks that it started. It outlasts any
    /// outage of the service, but not a first registration that is refused for good.
    pub fn run(self, should_stop: impl Fn() -> bool) -> Result<(), AgentError> {
        let Self { client, node, gpus, launching } = self;
        let (mut senses, mut reporter) = (GpuMonitor::start(gpus)?, Reporter::new(client, &node)?);
        let mut tasks = Tasks::new(&reporter.client, &node, &reporter.report.instance, launching)?;
        let (sender, works) = mpsc::channel();
        let (own_client, own_node) = (reporter.client.clone(), node.clone());
        thread::Builder::new()
            .name("work".into())
            .spawn(move || await_work(&own_client, &own_node, &sender))
            .map_err(AgentError::host("start a thread"))?;

        while !should_stop() {
            if let Ok(work) = works.recv_timeout(LOOK_TIME) {
                tasks.follow(&work.tasks, senses.topology());
                reporter.report.endings = work.endings;
            }
            // The look comes after the work, so it is later than every ending that the report names.
            let status = senses.look(tasks.busy_gpus());
            reporter.report.faults = status.faults;
            reporter.report.busy = status.busy;
            reporter.tell_with_address(senses.topology(), || tasks.address())?;
        }
        tracing::info!("stopping, and so are the ranks that it started");
        tasks.stop_all();
        Ok(())
    }
}

fn await_work(client: &Client, node: &str, works: &Sender<Work>) {
    let (mut revision, mut backoff) = (None::<String>, LoggingBackoff::new());
    loop {
        match client.work(node, revision.as_deref(), WORK_WAIT) {
            Ok(work) if revision.as_ref() == Some(&work.revision) => {
                thread::sleep(UNCHANGED_WORK_PAUSE)
            }
            Ok(work) => {
                (revision, backoff) = (Some(work.revision.clone()), LoggingBackoff::new());
                if works.send(work).is_err() {
                    return;
                }
            }
            // The node is about to be registered.
            Err(CallError::Refused(problem)) if problem.status == 404 => {
                thread::sleep(2 * LOOK_TIME)
            }
            Err(error) => thread::sleep(backoff.pause_after("ask for work", &error)),
        }
    }
}
