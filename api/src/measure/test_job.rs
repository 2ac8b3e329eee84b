//! One test as a job: starting it, and finding out how it ended. All of this runs on the writer.

use std::sync::Arc;
use std::time::Duration;

use tightknit_client::shared::random_token;
use tightknit_client::{AllocationRequest, JobRequest, TestResult, env};
use tightknit_scheduler::cluster::{Allocation, AllocationSpec, NodeName};
use tightknit_scheduler::jobs::{EndCause, JobCommand, JobId};
use tightknit_scheduler::measure::Kind;

use super::roster::Obstacle;
use crate::convert::job_request::{Submitter, submission};
use crate::ledger::Ledger;
use crate::problem::Problem;
use crate::writer::Writer;

/// NCCL can take most of a minute to start on a large machine.
const TIMEOUT_SECONDS: u32 = 240;
const SIMULATED_TIMEOUT_SECONDS: u32 = 60;
/// How long a test waits for the GPUs of an ended job to be reported idle.
const HELD_BACK_PATIENCE: Duration = Duration::from_secs(15);

/// What all tests of a measurement share.
#[derive(Clone)]
pub(super) struct TestSettings {
    pub queue: Option<Arc<str>>,
    pub timeout_seconds: Option<u32>,
}

impl TestSettings {
    /// Refuses a queue that takes no allocations.
    pub async fn check(&self, writer: &Writer) -> Result<(), Problem> {
        let spec = AllocationSpec { queue: self.queue.clone(), ..AllocationSpec::new(1) };
        writer.call(move |ledger| Ok(ledger.cluster.check_priority(&spec)?)).await
    }
}

/// One test, from its plan to its end.
pub(super) struct TestJob {
    pub nodes: Vec<NodeName>,
    pub kind: Kind,
    pub job: Option<JobId>,
    /// When the test was first found unable to start.
    waiting_since: Option<Duration>,
    pub has_been_tried: bool,
    pub gpu_time: Duration,
    pub ending: Option<Ending>,
}

pub(super) enum Ending {
    Measured(TestResult),
    /// The test failed or hung.
    Failed(String),
    /// The node at this position cannot take part.
    Unavailable(usize, Obstacle),
    /// The test made way for a job, or its queue had no room for it.
    Interrupted(String),
}

impl TestJob {
    pub fn new(nodes: Vec<NodeName>, kind: Kind) -> Self {
        Self {
            nodes,
            kind,
            job: None,
            waiting_since: None,
            has_been_tried: false,
            gpu_time: Duration::ZERO,
            ending: None,
        }
    }

    /// Simulated nodes share one network path among their GPUs, so one rank on each tests it.
    fn gpus_per_node(&self) -> usize {
        if self.kind.is_simulated && self.nodes.len() > 1 { 1 } else { self.kind.gpus }
    }

    /// Starts the test if its nodes are idle. `others_run` says whether the end of another test may
    /// yet make room in the queue.
    pub fn start(&mut self, ledger: &mut Ledger, settings: &TestSettings, others_run: bool) {
        if ledger.are_tests_paused() {
            return;
        }
        self.has_been_tried = true;
        for (position, name) in self.nodes.iter().enumerate() {
            let removed = Some(Obstacle::Lasting("it has been removed"));
            let Some(obstacle) = ledger.cluster.node(name).map_or(removed, |it| Obstacle::of(&it))
            else {
                continue;
            };
            let waited = ledger.now.saturating_sub(*self.waiting_since.get_or_insert(ledger.now));
            if obstacle != Obstacle::HeldBack || waited > HELD_BACK_PATIENCE {
                self.ending = Some(Ending::Unavailable(position, obstacle));
            }
            return;
        }
        match self.submit(ledger, settings) {
            Ok(job) => self.job = Some(job),
            Err(_) if others_run => {}
            Err(refusal) => self.ending = Some(Ending::Interrupted(refusal.detail)),
        }
    }

    fn submit(&self, ledger: &mut Ledger, settings: &TestSettings) -> Result<JobId, Problem> {
        let is_simulated = self.kind.is_simulated;
        let default = if is_simulated { SIMULATED_TIMEOUT_SECONDS } else { TIMEOUT_SECONDS };
        let timeout_seconds = settings.timeout_seconds.unwrap_or(default);

        let mut allocation = AllocationRequest::new(self.gpus_per_node());
        allocation.containers = Some(self.nodes.len());
        allocation.queue = settings.queue.as_deref().map(String::from);
        allocation.priority = Some(i32::MIN);
        allocation.max_run_seconds = Some(timeout_seconds);
        allocation.mix_models = Some(true);
        allocation.span_zones = Some(true);
        let mut request = JobRequest::new(allocation, ["measure-rank", "test"]);
        // Host memory says nothing about the links of simulated GPUs.
        if self.nodes.len() == 1 && !is_simulated {
            request.command.push("--pairs".into());
        }
        request.name = Some("measure".into());
        request.directory = Some("/".into());
        request.immediate = true;
        request.requeue = Some(false);
        request.grace_seconds = Some(0);
        // A rank gives up before the job's time is over, since the rank can name the cause.
        request.env.insert(env::TIMEOUT_SECONDS.into(), (timeout_seconds / 2).to_string());
        if !is_simulated {
            request.env.insert(env::TRANSPORT.into(), "nccl".into());
        }

        let secret = random_token().map_err(|_| Problem::unavailable("no random bytes"))?;
        let submitter = Submitter { name: None, idempotency_key: None, secret };
        let (mut spec, mut command) = submission(request, submitter)?;
        spec.allocation.one_on_each = self.nodes.clone();
        command.options.is_test = true;
        let job = ledger.submit(spec, command)?;
        ledger.add_test(job);
        Ok(job)
    }

    /// Notes the test's end, if its job has ended.
    pub fn follow(&mut self, ledger: &mut Ledger) {
        let Some(id) = self.job else { return };
        let Ok(status) = ledger.job(id) else {
            self.ending = Some(Ending::Interrupted("its job is no longer kept".into()));
            return;
        };
        if status.ended_ms.is_none() {
            return;
        }
        let Some(attempt) = status.job.and_then(|job| job.attempts.last()).cloned() else {
            self.ending = Some(Ending::Interrupted("its job did not start".into()));
            return;
        };
        let gpus = (self.gpus_per_node() * self.nodes.len()) as u64;
        self.gpu_time =
            Duration::from_millis(attempt.ended_ms.saturating_sub(attempt.started_ms) * gpus);

        self.ending = Some(match (ledger.take_test_result(id), &attempt.cause) {
            (Some(result), _) => Ending::Measured(result),
            (
                None,
                EndCause::Cancelled
                | EndCause::Released
                | EndCause::Preempted(_)
                | EndCause::Drained(_),
            ) => Ending::Interrupted("it made way".into()),
            (None, EndCause::RunLimit) => Ending::Failed(format!("job {id} hung")),
            (None, _) => Ending::Failed(format!("job {id} failed: {attempt}")),
        });
    }

    /// Whether the test is in the way of a queued allocation.
    pub fn hinders(&self, ledger: &Ledger, queued: &Allocation) -> bool {
        let Ledger { cluster, now, .. } = ledger;
        let job = self.job.and_then(|id| ledger.job(id).ok()?.job);
        let own = job.and_then(|job| cluster.allocation(job.allocation()?));
        own.is_some_and(|own| cluster.fills_limit_of(own, queued, *now))
            || self.nodes.iter().any(|node| cluster.could_use(queued, node, *now))
    }

    /// Ends the test as soon as can be.
    pub fn stop(&mut self, ledger: &mut Ledger) {
        match self.job {
            // Only a job that is no longer kept is refused, and `follow` sees that.
            Some(id) => drop(ledger.handle(JobCommand::Cancel(id))),
            None => self.ending = Some(Ending::Interrupted("it made way".into())),
        }
    }
}
