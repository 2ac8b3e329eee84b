//! Keeps the service's ledger in step with a NodeManager, which owns its node's GPUs.

use std::collections::BTreeMap;
use std::thread;
use std::time::Duration;

use tightknit_agent::shared::Reporter;
use tightknit_client::{Client, Fault, Owner};

use crate::{Error, Machine, NodeManager};

const POLL_TIME: Duration = Duration::from_secs(1);

/// Reports the NodeManager's containers as the tenants of `node` until `should_stop` says so.
///
/// While the NodeManager cannot be read nothing is reported: its containers may well run on, so the
/// service keeps the last ones and shows the node as silent.
pub fn follow(
    machine: &Machine,
    node_manager: &NodeManager,
    service: Client,
    node: &str,
    should_stop: impl Fn() -> bool,
) -> Result<(), Error> {
    let mut reporter = Reporter::new(service, node)?;
    reporter.report.owner = Owner::NodeManager;
    let mut last_problem = None;
    while !should_stop() {
        match node_manager.assignments() {
            Ok(assignments) => {
                if last_problem.take().is_some() {
                    tracing::info!("the NodeManager answers again");
                }
                let (sight, mut tenants) = (machine.sight(), BTreeMap::<_, Vec<_>>::new());
                for (container, device) in assignments {
                    // A GPU that has left the bus has no index at the service either.
                    if let Some(index) = sight.index_of(&device) {
                        tenants.entry(container).or_default().push(index);
                    }
                }
                reporter.report.tenants = tenants;
                reporter.report.faults =
                    sight.faults.iter().map(|(&gpu, reason)| Fault::new(gpu, reason)).collect();
                reporter.tell(&sight.topology)?;
            }
            Err(problem) if last_problem.as_ref() == Some(&problem) => {}
            Err(problem) => {
                tracing::warn!("{problem}; trying again");
                last_problem = Some(problem);
            }
        }
        thread::sleep(POLL_TIME);
    }
    Ok(())
}
