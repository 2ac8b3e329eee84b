//! A simulated cluster for `tightknit demo --serve`. It plays the agents and the users; the service
//! and its decisions are the real ones.

mod fleet;
mod load;

use std::time::Duration;

use crate::Server;
use crate::ledger::Ledger;
use crate::problem::Problem;
use crate::writer::Writer;
use fleet::Fleet;
use load::Load;

const TICK: Duration = Duration::from_secs(1);
/// So that each call of the writer ends well within its deadline.
const NODES_AT_ONCE: usize = 500;

/// A simulated cluster in a running service.
pub struct Demo {
    writer: Writer,
    fleet: Fleet,
    load: Load,
}

impl Demo {
    /// Registers the nodes at an empty service, and fills them with jobs.
    pub async fn start(server: &Server, nodes: usize) -> Result<Self, String> {
        let mut demo =
            Self { writer: server.writer(), fleet: Fleet::new(nodes), load: Load::new(nodes) };
        for first in (0..nodes).step_by(NODES_AT_ONCE) {
            let some = first..nodes.min(first + NODES_AT_ONCE);
            demo = demo.step(|demo, ledger| demo.fleet.register(some, ledger)).await?;
        }
        demo = demo.step(|demo, ledger| demo.fleet.configure(ledger)).await?;
        while !demo.load.has_filled() {
            demo = demo.step(Self::tick).await?;
        }
        Ok(demo)
    }

    /// Lets jobs come and go. It ends only with the cause of a failure.
    pub async fn run(mut self) -> String {
        loop {
            tokio::time::sleep(TICK).await;
            match self.step(Self::tick).await {
                Ok(demo) => self = demo,
                Err(cause) => return cause,
            }
        }
    }

    fn tick(&mut self, ledger: &mut Ledger) -> Result<(), Problem> {
        self.fleet.report(ledger);
        self.load.tick(ledger)
    }

    async fn step(
        mut self,
        work: impl FnOnce(&mut Self, &mut Ledger) -> Result<(), Problem> + Send + 'static,
    ) -> Result<Self, String> {
        let writer = self.writer.clone();
        let outcome = writer.call(move |ledger| work(&mut self, ledger).map(|()| self)).await;
        outcome.map_err(|problem| format!("the simulation stopped: {}", problem.detail))
    }
}
