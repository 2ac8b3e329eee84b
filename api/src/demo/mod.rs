//! A simulated cluster for `tightknit demo --serve`. The demo plays the agents and the users; the
//! service and its decisions are the real ones.

mod fleet;
mod workload;

use std::time::Duration;

use crate::ledger::Ledger;
use crate::problem::Problem;
use crate::server::Server;
use crate::writer::Writer;
use fleet::Fleet;
use workload::Workload;

const TICK: Duration = Duration::from_secs(1);
/// How many nodes one call of the writer registers, so that the call ends well within its deadline.
const NODES_AT_ONCE: usize = 500;

/// A simulated cluster in a running service.
pub struct Demo {
    writer: Writer,
    fleet: Fleet,
    workload: Workload,
}

impl Demo {
    /// Registers the nodes at an empty service, and fills them with jobs.
    pub async fn start(server: &Server, nodes: usize) -> Result<Self, String> {
        let mut demo = Self {
            writer: server.writer(),
            fleet: Fleet::new(nodes),
            workload: Workload::new(nodes),
        };
        for first in (0..nodes).step_by(NODES_AT_ONCE) {
            let indices = first..nodes.min(first + NODES_AT_ONCE);
            demo = demo.on_writer(|demo, ledger| demo.fleet.register(indices, ledger)).await?;
        }
        demo = demo.on_writer(|demo, ledger| demo.fleet.configure(ledger)).await?;
        while !demo.workload.has_filled_cluster() {
            demo = demo.on_writer(Self::tick).await?;
        }
        Ok(demo)
    }

    /// Lets jobs come and go. Returns only on a failure, with its cause.
    pub async fn run(mut self) -> String {
        loop {
            tokio::time::sleep(TICK).await;
            match self.on_writer(Self::tick).await {
                Ok(demo) => self = demo,
                Err(cause) => return cause,
            }
        }
    }

    fn tick(&mut self, ledger: &mut Ledger) -> Result<(), Problem> {
        self.fleet.report(ledger);
        self.workload.tick(ledger)
    }

    /// Moves the demo to the writer thread, runs `work` there, and brings the demo back.
    async fn on_writer(
        mut self,
        work: impl FnOnce(&mut Self, &mut Ledger) -> Result<(), Problem> + Send + 'static,
    ) -> Result<Self, String> {
        let writer = self.writer.clone();
        let call = move |ledger: &mut Ledger| {
            work(&mut self, ledger)?;
            Ok(self)
        };
        let outcome = writer.call(call).await;
        outcome.map_err(|problem| format!("the simulation stopped: {}", problem.detail))
    }
}
