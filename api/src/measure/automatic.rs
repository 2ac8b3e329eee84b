//! Measures the nodes that are due, when nobody has asked.

use std::collections::BTreeSet;
use std::time::Duration;

use tightknit_scheduler::cluster::NodeName;
use tightknit_scheduler::measure::Budget;
use tokio::sync::watch;
use tokio::time::Instant;

use super::roster::{Roster, SeenNodes, read_nodes};
use super::test_job::TestSettings;
use super::{Measurer, Run, add_run};
use crate::config::AutomaticMeasuring;
use crate::ledger::Ledger;
use crate::problem::Problem;
use crate::store::Lead;

/// How often the leader looks for nodes that are due.
const LOOK_INTERVAL: Duration = Duration::from_secs(5);
/// A measurement takes this many due nodes even if the savings cover fewer, so that it can judge.
const MIN_NODES: usize = 8;

/// Never returns.
pub(crate) async fn measure_by_itself(
    measurer: Measurer,
    policy: AutomaticMeasuring,
    lead: watch::Receiver<Lead>,
) {
    let start = Instant::now();
    let mut budget = Budget::new(policy.share, Duration::ZERO);
    loop {
        tokio::time::sleep(LOOK_INTERVAL).await;
        let is_leader = matches!(*lead.borrow(), Lead::Own(_));
        if is_leader
            && let Err(problem) = measure_due_nodes(&measurer, policy, &mut budget, start).await
        {
            tracing::warn!("cannot measure the nodes that are due: {}", problem.detail);
        }
    }
}

async fn measure_due_nodes(
    measurer: &Measurer,
    policy: AutomaticMeasuring,
    budget: &mut Budget,
    start: Instant,
) -> Result<(), Problem> {
    let read = |ledger: &mut Ledger| {
        Ok((ledger.now, ledger.cluster.usable_gpus(), ledger.nodes_to_retest()))
    };
    let (now, gpus, retests) = measurer.writer.call(read).await?;
    budget.accrue(gpus, start.elapsed());
    let Some(affordable_gpus) = budget.affordable_gpus() else { return Ok(()) };

    let nodes = read_nodes(&measurer.writer).await?;
    let stale_ms = now.saturating_sub(policy.every).as_millis() as u64;
    let due = due_nodes(&nodes, &retests, stale_ms, affordable_gpus);
    if due.is_empty() {
        return Ok(());
    }
    let settings = TestSettings { queue: measurer.default_queue.clone(), timeout_seconds: None };
    settings.check(&measurer.writer).await?;
    let roster = Roster::new(nodes, &due)?;
    let run = {
        let mut runs = measurer.runs();
        if runs.iter().any(|run| !run.view().ended) {
            return Ok(());
        }
        add_run(&mut runs, Run { is_automatic: true, ..Run::default() })
    };
    budget.spend(measurer.clone().carry_out(run, roster, settings).await);
    Ok(())
}

/// The idle nodes to measure next: first the `retests`, then the new ones, and then those that were
/// last tested before `stale_ms`, the oldest first.
fn due_nodes(
    nodes: &SeenNodes,
    retests: &BTreeSet<NodeName>,
    stale_ms: u64,
    affordable_gpus: usize,
) -> BTreeSet<NodeName> {
    let mut due = Vec::new();
    for (name, node) in nodes.iter().filter(|(_, node)| node.obstacle.is_none()) {
        let tested_ms = node.stored.as_ref().and_then(|stored| stored.tested_ms);
        let is_retest = retests.contains(name);
        if is_retest || tested_ms.is_none_or(|tested_ms| tested_ms <= stale_ms) {
            due.push((!is_retest, tested_ms, name));
        }
    }
    due.sort_unstable();

    let mut chosen = BTreeSet::new();
    let mut gpus = 0;
    for (.., name) in due {
        gpus += nodes[name].kind.gpus;
        if gpus > affordable_gpus && chosen.len() >= MIN_NODES {
            break;
        }
        chosen.insert(name.clone());
    }
    chosen
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use tightknit_scheduler::cluster::Measurement;

    use super::*;
    use crate::measure::roster::{Obstacle, Seen};

    #[test]
    fn retests_come_first_and_fresh_or_busy_nodes_never() {
        let name = |node: u64| NodeName::new(&format!("n{node:02}")).unwrap();
        let mut nodes = SeenNodes::new();
        for node in 0..30 {
            let stored = Measurement { tested_ms: Some(node), ..Measurement::default() };
            let mut seen = Seen { stored: Some(Arc::new(stored)), ..Seen::default() };
            seen.kind.gpus = 8;
            nodes.insert(name(node), seen);
        }
        nodes.get_mut(&name(0)).unwrap().obstacle = Some(Obstacle::Lasting("it is busy"));
        nodes.get_mut(&name(28)).unwrap().stored = None;
        let retests = [name(29)].into();

        let expected = |last_stale| (1..=last_stale).chain([28, 29]).map(name).collect();
        assert_eq!(due_nodes(&nodes, &retests, 20, 0), expected(6));
        assert_eq!(due_nodes(&nodes, &retests, 20, 80), expected(8));
        assert_eq!(due_nodes(&nodes, &retests, 20, 8000), expected(20));
    }
}
