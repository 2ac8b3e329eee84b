//! Runs a campaign's rounds, each until all its tests have ended.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use tightknit_client as wire;
use tightknit_scheduler::cluster::{AllocationId, State};
use tightknit_scheduler::measure::{Campaign, Judgement, Test};

use super::Run;
use super::roster::Roster;
use super::test_job::{Ending, TestJob, TestSettings};
use crate::ledger::Ledger;
use crate::problem::Problem;
use crate::writer::Writer;

/// How soon the end of a test is seen, and how soon a test yields to a job.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// Every test's ranks meet at the service, so not all of a large round start at once.
const MAX_RUNNING_TESTS: usize = 1024;
/// How many tests one call of the writer looks after.
const TESTS_PER_CALL: usize = 16;
/// More new queued allocations than this at one time stop all tests without a closer look.
const MAX_NEWCOMERS: usize = 16;

/// All that the tests have shown. Nodes go by their positions among the entrants.
#[derive(Default)]
pub(super) struct Findings {
    pub judgement: Judgement,
    /// The best result of each pair of a node's GPUs.
    pub pairs: BTreeMap<usize, BTreeMap<(usize, usize), u32>>,
    /// Why a node missed a test.
    pub absences: BTreeMap<usize, String>,
}

pub(super) struct Rounds<'a> {
    writer: &'a Writer,
    run: &'a Run,
    settings: TestSettings,
    campaign: Campaign,
    /// The allocations before this sequence number have been looked at.
    next_sequence: u64,
    pub roster: Roster,
    pub findings: Findings,
    pub tests: Vec<wire::MeasuredTest>,
    pub gpu_time: Duration,
}

/// What one pass over the tests does to each.
struct Orders {
    settings: TestSettings,
    stops_all: bool,
    /// The allocations that have begun to wait since the last pass.
    newcomers: Vec<AllocationId>,
    others_run: bool,
}

impl Orders {
    fn carry_out(&self, test: &mut TestJob, ledger: &mut Ledger) {
        let newcomers = self.newcomers.iter().filter_map(|id| ledger.cluster.allocation(id));
        let mut queued = newcomers.filter(|allocation| allocation.state == State::Queued);
        if self.stops_all || queued.any(|allocation| test.hinders(ledger, allocation)) {
            test.stop(ledger);
        } else if test.job.is_none() {
            test.start(ledger, &self.settings, self.others_run);
        }
        test.follow(ledger);
    }
}

impl<'a> Rounds<'a> {
    pub fn new(writer: &'a Writer, run: &'a Run, roster: Roster, settings: TestSettings) -> Self {
        Self {
            writer,
            run,
            settings,
            campaign: roster.campaign(),
            next_sequence: 0,
            roster,
            findings: Findings::default(),
            tests: Vec::new(),
            gpu_time: Duration::ZERO,
        }
    }

    pub async fn run(&mut self) -> Result<(), Problem> {
        self.next_sequence = self.writer.call(|ledger| Ok(ledger.cluster.next_sequence())).await?;
        while !self.run.is_cancelled() {
            let round = self.campaign.next_round();
            if round.is_empty() {
                self.findings.judgement = self.campaign.judge();
                return Ok(());
            }
            self.run_round(round).await?;
        }
        Err(Problem::conflict("cancelled", "it was cancelled"))
    }

    async fn run_round(&mut self, round: Vec<Test>) -> Result<(), Problem> {
        self.show_round(round.len());
        let mut waiting = VecDeque::from(round);
        let mut open: Vec<(Test, TestJob)> = Vec::new();
        loop {
            if self.run.is_cancelled() {
                waiting.clear();
            }
            let room = waiting.len().min(MAX_RUNNING_TESTS - open.len());
            open.extend(waiting.drain(..room).map(|test| (test, self.job_for(test))));
            open = self.pass_over(open).await?;
            if open.is_empty() && waiting.is_empty() {
                return Ok(());
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    fn show_round(&self, tests: usize) {
        let mut view = self.run.view();
        view.rounds = self.campaign.rounds();
        view.tests_in_round = tests;
        view.tests_ended = 0;
    }

    fn job_for(&self, test: Test) -> TestJob {
        let names = test.nodes().into_iter().map(|node| self.roster.entrants[node].clone());
        let names = Vec::from_iter(names);
        let kind = self.roster.nodes[&names[0]].kind.clone();
        TestJob::new(names, kind)
    }

    /// Starts, stops or looks at each test, and returns those that have not ended.
    async fn pass_over(
        &mut self,
        mut tests: Vec<(Test, TestJob)>,
    ) -> Result<Vec<(Test, TestJob)>, Problem> {
        let newcomers = self.read_newcomers().await?;
        let orders = Arc::new(Orders {
            settings: self.settings.clone(),
            stops_all: self.run.is_cancelled() || newcomers.len() > MAX_NEWCOMERS,
            newcomers,
            // On its first pass a test cannot know, since its neighbours start in the same pass.
            others_run: tests.iter().any(|(_, job)| job.job.is_some() || !job.has_been_tried),
        });
        let mut open = Vec::new();
        while !tests.is_empty() {
            let mut some = Vec::from_iter(tests.drain(..tests.len().min(TESTS_PER_CALL)));
            let orders = Arc::clone(&orders);
            let call = move |ledger: &mut Ledger| {
                for (_, job) in &mut some {
                    orders.carry_out(job, ledger);
                }
                Ok(some)
            };
            for (test, mut job) in self.writer.call(call).await? {
                match job.ending.take() {
                    Some(ending) => self.record(test, &job, ending),
                    None => open.push((test, job)),
                }
            }
        }
        Ok(open)
    }

    /// The allocations that have begun to wait since the last call.
    async fn read_newcomers(&mut self) -> Result<Vec<AllocationId>, Problem> {
        let first = self.next_sequence;
        let read = move |ledger: &mut Ledger| {
            let queued = ledger.cluster.live_from(first).filter(|it| it.state == State::Queued);
            let ids = queued.take(MAX_NEWCOMERS + 1).map(|allocation| allocation.id.clone());
            Ok((ids.collect(), ledger.cluster.next_sequence()))
        };
        let newcomers;
        (newcomers, self.next_sequence) = self.writer.call(read).await?;
        Ok(newcomers)
    }

    fn record(&mut self, test: Test, job: &TestJob, ending: Ending) {
        let mut view = wire::MeasuredTest::default();
        view.round = self.campaign.rounds();
        view.nodes = job.nodes.iter().map(ToString::to_string).collect();
        view.job = job.job.map(|id| id.to_string());
        match ending {
            Ending::Measured(result) => {
                self.campaign.record(test, Ok(result.kilobytes_per_second));
                view.kilobytes_per_second = Some(result.kilobytes_per_second);
                if let Test::Within(node) = test {
                    let pairs = self.findings.pairs.entry(node).or_default();
                    for (a, b, speed) in result.pairs {
                        let best = pairs.entry((a, b)).or_default();
                        *best = speed.max(*best);
                    }
                }
            }
            Ending::Failed(problem) => {
                self.campaign.record(test, Err(&problem));
                view.problem = Some(problem);
            }
            Ending::Unavailable(position, obstacle) => {
                let node = test.nodes()[position];
                self.campaign.withdraw(node);
                self.findings.absences.insert(node, obstacle.reason().into());
                view.problem = Some(format!("{}: {}", job.nodes[position], obstacle.reason()));
            }
            Ending::Interrupted(cause) => {
                for node in test.nodes() {
                    self.findings.absences.insert(node, cause.clone());
                }
                view.problem = Some(cause);
            }
        }
        self.tests.push(view);
        self.gpu_time += job.gpu_time;
        self.run.view().tests_ended += 1;
    }
}
