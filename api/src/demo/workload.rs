//! The demo's users. They keep the cluster nearly full, and release each job when its time is up.

use std::time::Duration;

use tightknit_client::shared::random_token;
use tightknit_scheduler::Require;
use tightknit_scheduler::cluster::{AllocationId, AllocationSpec, Command, State};

use super::fleet::NODE_GPUS;
use crate::ledger::{AllocationKeys, Ledger};
use crate::problem::Problem;

struct Team {
    queue: &'static str,
    user: &'static str,
    /// How much of the cluster the team wants.
    per_cent: usize,
}

/// The queue `default` wants more than its maximum, so some jobs always wait.
const TEAMS: [Team; 4] = [
    Team { queue: "serving", user: "inference", per_cent: 14 },
    Team { queue: "vision", user: "perception", per_cent: 26 },
    Team { queue: "language", user: "pretraining", per_cent: 22 },
    Team { queue: "default", user: "analytics", per_cent: 27 },
];

struct JobSize {
    /// GPUs in each container.
    gpus: usize,
    containers: usize,
}

/// A job's size is drawn from this list, so a size that is listed twice is twice as common.
const JOB_SIZES: [JobSize; 8] = [
    JobSize { gpus: 1, containers: 1 },
    JobSize { gpus: 1, containers: 1 },
    JobSize { gpus: 2, containers: 1 },
    JobSize { gpus: 2, containers: 1 },
    JobSize { gpus: 3, containers: 1 },
    JobSize { gpus: 4, containers: 1 },
    JobSize { gpus: 8, containers: 1 },
    JobSize { gpus: 8, containers: 2 },
];

/// The most jobs that one team submits in one tick.
const MAX_SUBMITTED_AT_ONCE: usize = 100;

struct Job {
    allocation: AllocationId,
    run_time: Duration,
}

impl Job {
    fn is_over(&self, ledger: &Ledger) -> bool {
        let Some(allocation) = ledger.cluster.allocation(&self.allocation) else { return true };
        match allocation.state {
            State::Queued => false,
            State::Granted => {
                let granted = Duration::from_millis(allocation.granted_ms.unwrap_or(0));
                granted + self.run_time <= ledger.now
            }
            State::Expired | State::Preempted | State::Released => true,
        }
    }
}

pub(super) struct Workload {
    nodes: usize,
    jobs: Vec<Job>,
    has_filled_cluster: bool,
    rng: fastrand::Rng,
}

impl Workload {
    pub fn new(nodes: usize) -> Self {
        let rng = fastrand::Rng::with_seed(2);
        Self { nodes, jobs: Vec::new(), has_filled_cluster: false, rng }
    }

    /// Whether there has been a tick at which every team had all that it wants, granted or waiting.
    pub fn has_filled_cluster(&self) -> bool {
        self.has_filled_cluster
    }

    /// Releases the jobs that are over, and submits new ones.
    pub fn tick(&mut self, ledger: &mut Ledger) -> Result<(), Problem> {
        let finished: Vec<Job> = self.jobs.extract_if(.., |job| job.is_over(ledger)).collect();
        for job in finished {
            ledger.execute(Command::Release(job.allocation))?;
        }

        let mut all_have_enough = true;
        for team in &TEAMS {
            for _ in 0..MAX_SUBMITTED_AT_ONCE {
                if !self.wants_more(team, ledger) {
                    break;
                }
                self.submit(team, ledger)?;
            }
            if self.wants_more(team, ledger) {
                all_have_enough = false;
            }
        }
        if all_have_enough {
            self.has_filled_cluster = true;
        }
        Ok(())
    }

    fn wants_more(&self, team: &Team, ledger: &Ledger) -> bool {
        let wanted = self.nodes * NODE_GPUS * team.per_cent / 100;
        let queue = ledger.cluster.queues().find(|queue| *queue.name == *team.queue);
        queue.is_some_and(|queue| queue.held + queue.waiting_gpus < wanted)
    }

    fn submit(&mut self, team: &Team, ledger: &mut Ledger) -> Result<(), Problem> {
        // A larger cluster gets larger and longer jobs, so that about as many jobs come and go each
        // second at any size.
        let scale = 1 + self.nodes / 250;
        let size = &JOB_SIZES[self.rng.usize(..JOB_SIZES.len())];
        let mut spec = AllocationSpec::new(size.gpus);
        if size.gpus == NODE_GPUS {
            spec.containers = size.containers * self.rng.usize(1..=scale);
        }
        if size.gpus == 4 {
            spec.require = Some(Require::Nvlink);
        }
        spec.queue = Some(team.queue.into());
        spec.user = Some(team.user.into());
        spec.wait = true;
        let run_time = Duration::from_secs(self.rng.u64(5..120 * scale as u64));

        let secret = random_token().map_err(Problem::invalid)?;
        let keys = AllocationKeys { secret, idempotency_key: None };
        // A request may be refused, say after a visitor has changed the queues. The team then tries
        // another job.
        if let Ok(allocation) = ledger.allocate(spec, keys) {
            self.jobs.push(Job { allocation, run_time });
        }
        Ok(())
    }
}
