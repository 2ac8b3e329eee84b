//! The demo's users: they keep the cluster nearly full, and release each job once it has run its time.

use std::time::Duration;

use tightknit_client::shared::random_token;
use tightknit_scheduler::Require;
use tightknit_scheduler::cluster::{AllocationId, Command, Demand, State};

use super::fleet::NODE_GPUS;
use crate::ledger::{Credentials, Ledger};
use crate::problem::Problem;

/// Each queue, its team, and the per cent of the cluster that the team wants. `default` wants more
/// than its maximum, so some jobs always wait.
const TEAMS: [(&str, &str, usize); 4] = [
    ("serving", "inference", 14),
    ("vision", "perception", 26),
    ("language", "pretraining", 22),
    ("default", "analytics", 27),
];
/// GPUs in a container, and containers.
const SIZES: [(usize, usize); 8] = [(1, 1), (1, 1), (2, 1), (2, 1), (3, 1), (4, 1), (8, 1), (8, 2)];
const MAX_SUBMITTED_AT_ONCE: usize = 100;

pub(super) struct Load {
    nodes: usize,
    /// With how long each runs.
    jobs: Vec<(AllocationId, Duration)>,
    has_filled: bool,
    rng: fastrand::Rng,
}

impl Load {
    pub fn new(nodes: usize) -> Self {
        Self { nodes, jobs: Vec::new(), has_filled: false, rng: fastrand::Rng::with_seed(2) }
    }

    /// Whether every team has once had all that it wants, granted or waiting.
    pub fn has_filled(&self) -> bool {
        self.has_filled
    }

    pub fn tick(&mut self, ledger: &mut Ledger) -> Result<(), Problem> {
        let is_over = |(id, run): &mut (AllocationId, Duration)| {
            ledger.cluster.allocation(id).is_none_or(|job| match job.state {
                State::Queued => false,
                State::Granted => {
                    Duration::from_millis(job.granted_ms.unwrap_or(0)) + *run <= ledger.now
                }
                _ => true,
            })
        };
        for (id, _) in Vec::from_iter(self.jobs.extract_if(.., is_over)) {
            ledger.execute(Command::Release(id))?;
        }

        let mut all_are_content = true;
        for (queue, team, per_cent) in TEAMS {
            let wanted = self.nodes * NODE_GPUS * per_cent / 100;
            let wants_more = |ledger: &Ledger| {
                let mut queues = ledger.cluster.queues();
                queues.any(|own| *own.name == *queue && own.held + own.waiting_gpus < wanted)
            };
            for _ in 0..MAX_SUBMITTED_AT_ONCE {
                if wants_more(ledger) {
                    self.submit(queue, team, ledger)?;
                }
            }
            all_are_content &= !wants_more(ledger);
        }
        self.has_filled |= all_are_content;
        Ok(())
    }

    fn submit(&mut self, queue: &str, team: &str, ledger: &mut Ledger) -> Result<(), Problem> {
        // A larger cluster gets larger and longer jobs, so that about as many come and go each second.
        let scale = 1 + self.nodes / 250;
        let (gpus, containers) = SIZES[self.rng.usize(..SIZES.len())];
        let mut demand = Demand::new(gpus);
        demand.containers =
            if gpus == NODE_GPUS { containers * self.rng.usize(1..=scale) } else { 1 };
        demand.require = (gpus == 4).then_some(Require::Nvlink);
        (demand.queue, demand.user, demand.wait) = (Some(queue.into()), Some(team.into()), true);
        let run = Duration::from_secs(self.rng.u64(5..120 * scale as u64));
        let secret = random_token().map_err(Problem::invalid)?;
        // A user who is refused, say after a visitor has changed the queues, tries another job.
        let submitted = ledger.allocate(demand, Credentials { secret, idempotency_key: None });
        self.jobs.extend(submitted.map(|id| (id, run)));
        Ok(())
    }
}
