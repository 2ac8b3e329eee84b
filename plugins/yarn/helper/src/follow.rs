//! Reports to the service which containers of a NodeManager have which GPUs.

use std::collections::BTreeMap;
use std::thread;
use std::time::Duration;

use tightknit_agent::shared::Reporter;
use tightknit_client::{Client, Fault, Owner};

use crate::error::Error;
use crate::gpu_state::GpuState;
use crate::gpu_watcher::GpuWatcher;
use crate::node_manager::{Assignment, NodeManager};

const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Reports the NodeManager's containers as the tenants of `node` until `should_stop` says so.
///
/// While the NodeManager cannot be read nothing is reported: its containers may well run on, so the
/// service keeps the last ones and shows the node as silent.
pub fn follow(
    watcher: &GpuWatcher,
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
                if last_problem.is_some() {
                    tracing::info!("the NodeManager answers again");
                }
                last_problem = None;
                send_report(&mut reporter, &watcher.latest(), assignments)?;
            }
            Err(problem) => {
                if last_problem.as_ref() != Some(&problem) {
                    tracing::warn!("{problem}; trying again");
                }
                last_problem = Some(problem);
            }
        }
        thread::sleep(POLL_INTERVAL);
    }
    Ok(())
}

fn send_report(
    reporter: &mut Reporter,
    state: &GpuState,
    assignments: Vec<Assignment>,
) -> Result<(), Error> {
    let mut tenants: BTreeMap<String, Vec<usize>> = BTreeMap::new();
    for Assignment { container, device } in assignments {
        // A GPU that has left the bus has no index at the service either.
        if let Some(index) = state.index_of(&device) {
            tenants.entry(container).or_default().push(index);
        }
    }
    reporter.report.tenants = tenants;
    reporter.report.faults =
        state.faults.iter().map(|(&gpu, reason)| Fault::new(gpu, reason)).collect();
    // YARN hands out no MIG instances, so the service must not show them as free.
    reporter.send_if_due(&state.topology.clone().without_mig_instances())?;
    Ok(())
}
