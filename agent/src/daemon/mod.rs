//! The agent: registers its node, reports on it, and starts the ranks that the service gives it.
//!
//! One thread waits on the service for work, one watches the GPUs' health, and the main loop turns
//! what they bring into processes and reports.

mod account;
mod output;
mod senses;
mod tasks;

use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::{Duration, Instant};

use tightknit_client::shared::random_token;
use tightknit_client::{Client, Error as CallError, Fault, Report, Work};
use tightknit_topology::Topology;

pub use account::Account;
pub use senses::Gpus;
use senses::Senses;
use tasks::Tasks;
pub use tasks::{Launching, run_task};

use crate::JobError;

const LOOK_TIME: Duration = Duration::from_millis(250);
/// The service waits three times as long before it calls an agent silent.
const REPORT_TIME: Duration = Duration::from_secs(10);
const CALL_TIME: Duration = Duration::from_secs(8);
const WORK_WAIT: Duration = Duration::from_secs(50);
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// A node's agent.
#[non_exhaustive]
pub struct Agent {
    /// The node's name at the service.
    pub node: String,
    /// Its GPUs.
    pub gpus: Gpus,
    /// With this, it starts ranks.
    pub launching: Option<Launching>,
    client: Client,
}

/// Pauses that double, with jitter so that the agents of a cluster do not all return at once.
struct Backoff {
    pause: Duration,
    last_problem: Option<String>,
}

impl Backoff {
    fn new() -> Self {
        Self { pause: FIRST_PAUSE, last_problem: None }
    }

    fn after(&mut self, action: &str, error: &CallError) -> Duration {
        if self.last_problem.replace(error.to_string()) != self.last_problem {
            tracing::warn!("cannot {action}: {error}; trying again");
        }
        self.pause = (2 * self.pause).min(LONGEST_PAUSE);
        self.pause.mul_f64(0.5 + fastrand::f64() / 2.0)
    }
}

impl Agent {
    /// One that only reports.
    pub fn new(client: Client, node: &str, gpus: Gpus) -> Self {
        let client = client.with_timeout(CALL_TIME).with_retry_time(Duration::ZERO);
        Self { client, node: node.into(), gpus, launching: None }
    }

    /// Runs until `should_stop` says so, and then stops the ranks that it started. It outlasts any
    /// outage of the service, but not a first registration that is refused for good.
    pub fn run(self, should_stop: impl Fn() -> bool) -> Result<(), JobError> {
        let Self { client, node, gpus, launching } = self;
        let (mut senses, mut report) = (Senses::start(gpus)?, Report::default());
        report.instance = random_token().map_err(JobError::host("get random bytes"))?;
        let mut tasks = Tasks::new(&client, &node, &report.instance, launching)?;
        let (sender, works) = mpsc::channel();
        let (own_client, own_node) = (client.clone(), node.clone());
        thread::Builder::new()
            .name("work".into())
            .spawn(move || await_work(&own_client, &own_node, &sender))
            .map_err(JobError::host("start a thread"))?;

        let (mut registered, mut has_registered) = (None::<Topology>, false);
        let (mut reported, mut next_call, mut backoff) =
            (None::<(Report, Instant)>, Instant::now(), Backoff::new());
        while !should_stop() {
            if let Ok(work) = works.recv_timeout(LOOK_TIME) {
                tasks.follow(&work.tasks, senses.topology());
                report.endings = work.endings;
            }
            // The look comes after the work, so it is later than every ending that the report names.
            let (faults, busy) = senses.look(tasks.busy_gpus());
            if faults != report.faults {
                tracing::warn!(?faults, "the faulty GPUs have changed");
            }
            (report.faults, report.busy) = (faults, busy);
            let is_due = reported
                .as_ref()
                .is_none_or(|(last, time)| *last != report || time.elapsed() >= REPORT_TIME);
            if !is_due || Instant::now() < next_call {
                continue;
            }
            let outcome = (|| {
                if registered.as_ref() != Some(senses.topology()) {
                    client.enlist_node(&node, senses.topology()).inspect_err(|error| {
if matches!(error, CallError::Refused(problem) if problem.code == "gpu_in_use") {
let _ = report_changed_gpus(&client, &node, &report);
}
})?;
                    tracing::info!(
                        node,
                        gpus = senses.topology().gpu_count(),
                        simulated = senses.topology().is_simulated(),
                        "registered"
                    );
                    (registered, has_registered) = (Some(senses.topology().clone()), true);
                }
                report.launch_address = tasks.address();
                client.report(&node, &report)
            })();
            match outcome {
                Ok(()) => {
                    (reported, backoff) = (Some((report.clone(), Instant::now())), Backoff::new())
                }
                Err(CallError::Refused(problem))
                    if !has_registered && matches!(problem.status, 400 | 401 | 403 | 422) =>
                {
                    return Err(JobError::BadRequest(format!(
                        "cannot register node {node}: {}",
                        problem.detail
                    )));
                }
                Err(error) => {
                    // The service may have lost the node, or have another topology under its name.
                    registered.take_if(|_| matches!(&error, CallError::Refused(problem) if matches!(problem.status, 404 | 422)));
                    (reported, next_call) =
                        (None, Instant::now() + backoff.after("report", &error));
                }
            }
        }
        tracing::info!("stopping, and so are the ranks that it started");
        tasks.stop_all();
        Ok(())
    }
}

/// The service's indices are not this machine's any more, so it can only be told of all or none.
/// That lets it release what has expired, after which the new topology is taken.
fn report_changed_gpus(client: &Client, node: &str, seen: &Report) -> Result<(), CallError> {
    let (all, mut report) = (0..client.node(node)?.gpu_count, seen.clone());
    report.faults =
        all.clone().map(|gpu| Fault::new(gpu, "the node's GPUs have changed")).collect();
    report.busy = all.filter(|_| !seen.busy.is_empty()).collect();
    client.report(node, &report)
}

fn await_work(client: &Client, node: &str, works: &Sender<Work>) {
    let (mut revision, mut backoff) = (None::<String>, Backoff::new());
    loop {
        match client.work(node, revision.as_deref(), WORK_WAIT) {
            Ok(work) if revision.as_ref() == Some(&work.revision) => thread::sleep(FIRST_PAUSE),
            Ok(work) => {
                (revision, backoff) = (Some(work.revision.clone()), Backoff::new());
                if works.send(work).is_err() {
                    return;
                }
            }
            // The node is about to be registered.
            Err(CallError::Refused(problem)) if problem.status == 404 => {
                thread::sleep(2 * LOOK_TIME)
            }
            Err(error) => thread::sleep(backoff.after("ask for work", &error)),
        }
    }
}
