//! Runs measurements: the rounds that `tightknit_scheduler::measure` plans, as jobs on idle nodes.
//!
//! A measurement is a task beside the writer, which it calls for a few nodes at a time, so that no
//! grant waits for it. Only its results are stored: a restart ends it, and the recovered ledger
//! stops its tests.
//!
//! 1. `roster` reads the nodes, and picks those that take part.
//! 2. `round` runs the tests of each round, through `test_job`.
//! 3. `results` stores the verdicts, and makes the report.
//!
//! `automatic` starts measurements that nobody has asked for.

mod automatic;
mod results;
mod roster;
mod round;
mod test_job;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tightknit_client::{self as wire, MeasureRequest};
use tightknit_scheduler::cluster::NodeName;
use tokio::time::Instant;

pub(crate) use automatic::measure_by_itself;
use roster::Roster;
use round::Rounds;
use test_job::TestSettings;

use crate::ledger::Ledger;
use crate::problem::Problem;
use crate::writer::Writer;

/// How many measurements are kept for their callers to read.
const KEPT_RUNS: usize = 4;
const MAX_TIMEOUT_SECONDS: u32 = 3600;
/// How long a request's reply is delayed while tests make way, and how often it is tried meanwhile.
const MAKING_WAY_TIMEOUT: Duration = Duration::from_secs(15);
const MAKING_WAY_INTERVAL: Duration = Duration::from_millis(50);
/// When a measurement ends early: how many of its tests one call of the writer stops, how many of
/// those calls may fail, and the pause after a failure.
const STOPS_PER_CALL: usize = 32;
const MAX_FAILED_STOPS: usize = 10;
const STOP_RETRY_PAUSE: Duration = Duration::from_millis(500);

/// Runs a call that asks for GPUs, and again for as long as tests are making way for it.
pub(crate) async fn call_ahead_of_tests<T: Send + 'static>(
    writer: &Writer,
    call: impl FnOnce(&mut Ledger) -> Result<T, Problem> + Clone + Send + 'static,
) -> Result<T, Problem> {
    let deadline = Instant::now() + MAKING_WAY_TIMEOUT;
    loop {
        match writer.call(call.clone()).await {
            Err(problem) if problem.is_making_way() && Instant::now() < deadline => {}
            outcome => return outcome,
        }
        tokio::time::sleep(MAKING_WAY_INTERVAL).await;
    }
}

/// Starts measurements, and keeps the last few.
#[derive(Clone)]
pub(crate) struct Measurer {
    writer: Writer,
    default_queue: Option<Arc<str>>,
    runs: Arc<Mutex<VecDeque<Arc<Run>>>>,
    /// Held by the measurement whose tests run.
    turn: Arc<tokio::sync::Mutex<()>>,
}

/// One measurement.
#[derive(Default)]
pub(crate) struct Run {
    view: Mutex<wire::Measurement>,
    idempotency_key: Option<Arc<str>>,
    is_automatic: bool,
    is_cancelled: AtomicBool,
}

impl Run {
    pub fn view(&self) -> MutexGuard<'_, wire::Measurement> {
        self.view.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn cancel(&self) {
        self.is_cancelled.store(true, Ordering::Relaxed);
    }

    fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Ordering::Relaxed)
    }
}

impl Measurer {
    pub fn new(writer: Writer, default_queue: Option<&str>) -> Self {
        let default_queue = default_queue.map(Arc::from);
        Self { writer, default_queue, runs: Arc::default(), turn: Arc::default() }
    }

    fn runs(&self) -> MutexGuard<'_, VecDeque<Arc<Run>>> {
        self.runs.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn find(&self, id: &str) -> Result<Arc<Run>, Problem> {
        let run = self.runs().iter().find(|run| run.view().id == id).cloned();
        run.ok_or_else(|| {
            Problem::not_found("there is no such measurement; a restart of the service ends one")
        })
    }

    /// Starts the measurement that a caller asks for. It takes the place of an automatic one.
    pub async fn start(
        &self,
        request: MeasureRequest,
        idempotency_key: Option<Arc<str>>,
    ) -> Result<Arc<Run>, Problem> {
        let MeasureRequest { nodes, queue, timeout_seconds, .. } = request;
        if timeout_seconds.is_some_and(|seconds| !(2..=MAX_TIMEOUT_SECONDS).contains(&seconds)) {
            let detail = format!("`timeout_seconds` must be from 2 to {MAX_TIMEOUT_SECONDS}");
            return Err(Problem::invalid(detail));
        }
        let queue = queue.map(Arc::from).or_else(|| self.default_queue.clone());
        let settings = TestSettings { queue, timeout_seconds };
        settings.check(&self.writer).await?;
        let names = nodes.iter().map(|name| NodeName::new(name));
        let names = names.collect::<Result<BTreeSet<_>, _>>()?;
        let roster = Roster::new(roster::read_nodes(&self.writer).await?, &names)?;

        let mut runs = self.runs();
        let is_repeat = |run: &&Arc<Run>| run.idempotency_key == idempotency_key;
        if let Some(earlier) = runs.iter().find(is_repeat).filter(|_| idempotency_key.is_some()) {
            return Ok(Arc::clone(earlier));
        }
        for run in runs.iter().filter(|run| !run.view().ended) {
            if !run.is_automatic && !run.is_cancelled() {
                let detail = format!("measurement {} is running; wait for its end", run.view().id);
                return Err(Problem::conflict("measuring", detail));
            }
            run.cancel();
        }
        let run = add_run(&mut runs, Run { idempotency_key, ..Run::default() });
        tokio::spawn(self.clone().carry_out(Arc::clone(&run), roster, settings));
        Ok(run)
    }

    /// Runs a measurement to its end, and returns the GPU time that it took.
    async fn carry_out(self, run: Arc<Run>, roster: Roster, settings: TestSettings) -> Duration {
        let _turn = self.turn.lock().await;
        let mut rounds = Rounds::new(&self.writer, &run, roster, settings);
        let outcome = match rounds.run().await {
            Ok(()) => results::store(&self.writer, &rounds.roster, &rounds.findings).await,
            Err(problem) => {
                self.abandon_tests().await;
                Err(problem)
            }
        };

        let mut view = run.view();
        match outcome {
            Ok((nodes, racks)) => {
                let slow = nodes.iter().filter(|node| node.slow).count();
                tracing::info!(nodes = nodes.len(), slow, rounds = view.rounds, "measured");
                view.nodes = nodes;
                view.racks = racks;
            }
            Err(problem) => {
                tracing::warn!("a measurement ended early: {}", problem.detail);
                view.problem = Some(problem.detail);
            }
        }
        view.tests = rounds.tests;
        view.gpu_seconds = rounds.gpu_time.as_secs();
        view.ended = true;
        rounds.gpu_time
    }

    /// Stops the tests that a measurement has left running. The caller holds the turn.
    async fn abandon_tests(&self) {
        let mut failures = 0;
        while failures < MAX_FAILED_STOPS {
            match self.writer.call(|ledger| Ok(ledger.abandon_tests(STOPS_PER_CALL))).await {
                Ok(0) => return,
                Ok(_) => {}
                Err(_) => {
                    failures += 1;
                    tokio::time::sleep(STOP_RETRY_PAUSE).await;
                }
            }
        }
        tracing::warn!("the tests of a measurement could not be stopped, and may run to their end");
    }
}

fn add_run(runs: &mut VecDeque<Arc<Run>>, run: Run) -> Arc<Run> {
    run.view().id = format!("{:016x}", fastrand::u64(..));
    if runs.len() >= KEPT_RUNS {
        // Nobody reads an automatic one, so that goes first.
        let oldest_automatic = runs.iter().position(|run| run.is_automatic);
        runs.remove(oldest_automatic.unwrap_or(0));
    }
    let run = Arc::new(run);
    runs.push_back(Arc::clone(&run));
    run
}
