//! Stores what a measurement has found, and makes its report.

use std::collections::BTreeMap;
use std::sync::Arc;

use tightknit_client as wire;
use tightknit_scheduler::cluster::{Command, Measurement, NodeName, PairSpeed};
use tightknit_scheduler::measure::{Figure, NodeVerdict, Verdict};

use super::roster::Roster;
use super::round::Findings;
use crate::convert;
use crate::ledger::Ledger;
use crate::problem::Problem;
use crate::writer::Writer;

/// How many nodes' results one call of the writer stores.
const NODES_PER_CALL: usize = 32;

/// What is new about one node.
struct Update {
    name: NodeName,
    verdict: Option<NodeVerdict>,
    /// Whether the node missed a test that its verdict needed.
    is_still_due: bool,
    pairs: Vec<PairSpeed>,
    /// Every node of a rack has its uplink's figure, whether or not the node was tested.
    uplink: Option<Figure>,
}

impl Update {
    fn applied_to(self, mut stored: Measurement, now_ms: u64) -> Measurement {
        if let Some(NodeVerdict { gpus, network, .. }) = self.verdict {
            if !self.is_still_due {
                stored.tested_ms = Some(now_ms);
                stored.problem = None;
            }
            stored.gpus = gpus.update(stored.gpus, now_ms);
            stored.network = network.update(stored.network, now_ms);
            stored.problem = gpus.problem.or(network.problem).or(stored.problem);
        }
        if !self.pairs.is_empty() {
            stored.pairs = self.pairs;
        }
        if let Some(uplink) = self.uplink {
            stored.uplink = uplink.update(stored.uplink, now_ms);
        }
        stored
    }

    /// Returns whether the node is slow afterwards.
    fn store(self, ledger: &mut Ledger) -> Result<bool, Problem> {
        let name = self.name.clone();
        let Some(node) = ledger.cluster.node(&name) else { return Ok(false) };
        let old = node.measurement().map(|old| Measurement::clone(old)).unwrap_or_default();
        let new = self.applied_to(old, ledger.now.as_millis() as u64);
        let is_slow = new.is_slow();
        ledger.execute(Command::SetMeasurement(name, Arc::new(new)))?;
        Ok(is_slow)
    }
}

/// Stores the findings a few nodes at a time, and returns the report's nodes and racks.
pub(super) async fn store(
    writer: &Writer,
    roster: &Roster,
    findings: &Findings,
) -> Result<(Vec<wire::MeasuredNode>, Vec<wire::MeasuredRack>), Problem> {
    let mut updates = updates(roster, findings).into_iter().peekable();
    let mut is_slow = BTreeMap::new();
    while updates.peek().is_some() {
        let some = Vec::from_iter(updates.by_ref().take(NODES_PER_CALL));
        let call = move |ledger: &mut Ledger| {
            let stored =
                some.into_iter().map(|update| Ok((update.name.clone(), update.store(ledger)?)));
            stored.collect::<Result<Vec<_>, Problem>>()
        };
        is_slow.extend(writer.call(call).await?);
    }
    let racks = findings.judgement.uplinks.iter().map(convert::measure::rack);
    Ok((report_nodes(roster, findings, &is_slow), racks.collect()))
}

fn verdicts_by_name<'a>(
    roster: &'a Roster,
    findings: &'a Findings,
) -> BTreeMap<&'a NodeName, &'a NodeVerdict> {
    let verdicts = findings.judgement.nodes.iter();
    verdicts.map(|verdict| (&roster.entrants[verdict.node], verdict)).collect()
}

fn is_untested(verdict: &NodeVerdict) -> bool {
    verdict.gpus.verdict == Verdict::Untested && verdict.network.verdict == Verdict::Untested
}

fn is_in_doubt(verdict: &NodeVerdict) -> bool {
    verdict.gpus.verdict == Verdict::Unconfirmed
        || matches!(verdict.network.verdict, Verdict::Untested | Verdict::Unconfirmed)
}

fn updates(roster: &Roster, findings: &Findings) -> Vec<Update> {
    let verdicts = verdicts_by_name(roster, findings);
    let uplinks = findings.judgement.uplinks.iter();
    let uplinks = BTreeMap::from_iter(uplinks.map(|it| ((&it.kind, &it.rack), &it.figure)));
    let mut updates = Vec::new();
    for (name, node) in &roster.nodes {
        // A node that missed a test is still due. One that had nobody to be tested with is not.
        let verdict = verdicts.get(name).copied();
        let is_still_due =
            verdict.is_some_and(|it| is_in_doubt(it) && findings.absences.contains_key(&it.node));
        let verdict = verdict.filter(|verdict| !(is_still_due && is_untested(verdict)));
        let uplink = node.rack.as_ref().and_then(|rack| uplinks.get(&(&node.kind, rack)).copied());
        if verdict.is_none() && uplink.is_none() {
            continue;
        }
        let pairs = verdict.and_then(|verdict| findings.pairs.get(&verdict.node));
        updates.push(Update {
            name: name.clone(),
            verdict: verdict.cloned(),
            is_still_due,
            pairs: pairs.into_iter().flatten().map(|(&(a, b), &speed)| (a, b, speed)).collect(),
            uplink: uplink.cloned(),
        });
    }
    updates
}

fn report_nodes(
    roster: &Roster,
    findings: &Findings,
    is_slow: &BTreeMap<NodeName, bool>,
) -> Vec<wire::MeasuredNode> {
    let verdicts = verdicts_by_name(roster, findings);
    let mut views = Vec::new();
    for name in &roster.asked {
        let node = &roster.nodes[name];
        let was_slow = node.stored.as_ref().is_some_and(|stored| stored.is_slow());
        let mut view = wire::MeasuredNode::default();
        view.name = name.to_string();
        view.slow = is_slow.get(name).copied().unwrap_or(was_slow);
        view.kind = convert::measure::kind(&node.kind);
        view.simulated = node.kind.is_simulated;
        view.rack = node.rack.as_deref().map(String::from);
        match verdicts.get(name) {
            Some(NodeVerdict { node, gpus, network }) => {
                view.gpus = convert::measure::figure(gpus);
                view.network = convert::measure::figure(network);
                let is_open = matches!(network.verdict, Verdict::Untested | Verdict::Unconfirmed);
                let absence = findings.absences.get(node).filter(|_| is_open);
                view.problem =
                    gpus.problem.as_ref().or(network.problem.as_ref()).or(absence).cloned();
            }
            None => view.problem = node.obstacle.map(|obstacle| obstacle.reason().into()),
        }
        views.push(view);
    }
    views
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::time::{Duration, Instant};

    use tightknit_scheduler::cluster::{AllocationId, AllocationSpec};
    use tightknit_topology::Topology;

    use super::*;
    use crate::ledger::AllocationKeys;
    use crate::measure::roster::{Seen, read_nodes};
    use crate::{Config, Server, Storage};

    /// Registers nodes, and makes up a measurement in which every hundredth is slow.
    async fn measured_cluster(writer: &Writer, count: usize) -> (Roster, Findings) {
        let topology = Arc::new(Topology::simulated_mesh());
        let register = move |ledger: &mut Ledger| {
            for node in 0..count {
                let name = NodeName::new(&format!("n{node:05}"))?;
                ledger.execute(Command::Register(name, Arc::clone(&topology)))?;
            }
            Ok(())
        };
        assert!(writer.call(register).await.is_ok());
        let Ok(mut nodes) = read_nodes(writer).await else { panic!("the nodes were not read") };
        for node in nodes.values_mut() {
            node.obstacle = None;
        }
        let Ok(roster) = Roster::new(nodes, &BTreeSet::new()) else { panic!("no roster") };
        let mut campaign = roster.campaign();
        loop {
            let round = campaign.next_round();
            if round.is_empty() {
                return (roster, Findings { judgement: campaign.judge(), ..Findings::default() });
            }
            for test in round {
                let is_slow = test.nodes().iter().any(|node| node % 100 == 0);
                campaign.record(test, Ok(if is_slow { 100 } else { 1000 }));
            }
        }
    }

    #[test]
    fn a_node_stays_due_if_it_missed_a_test_that_its_verdict_needed() {
        use Verdict::{Fine, Unconfirmed, Untested};
        let nodes = [(NodeName::new("n0").unwrap(), Seen::default())];
        let roster = Roster::new(nodes.into(), &BTreeSet::new()).unwrap();
        let figure = |verdict| Figure { verdict, best: Some(1), median: Some(1), problem: None };
        for (gpus, network, was_absent, tested_ms) in [
            (Fine, Untested, true, None),
            (Fine, Unconfirmed, true, None),
            (Unconfirmed, Fine, true, None),
            (Fine, Fine, true, Some(7)),
            (Fine, Untested, false, Some(7)),
        ] {
            let mut findings = Findings::default();
            let verdict = NodeVerdict { node: 0, gpus: figure(gpus), network: figure(network) };
            findings.judgement.nodes.push(verdict);
            findings.absences.extend(was_absent.then(|| (0, "it is busy".into())));
            let update = updates(&roster, &findings).remove(0);
            let stored = update.applied_to(Measurement::default(), 7);
            assert_eq!(stored.tested_ms, tested_ms, "{gpus:?}, {network:?}");
            assert_eq!(stored.gpus.is_some(), gpus == Fine);
        }
    }

    /// The time of one durable grant, which is then released.
    async fn time_grant(writer: &Writer) -> Duration {
        let keys = AllocationKeys { secret: String::new(), idempotency_key: None };
        let start = Instant::now();
        let granted = writer.call(|ledger| ledger.allocate(AllocationSpec::new(4), keys)).await;
        let time = start.elapsed();
        let Ok::<AllocationId, _>(id) = granted else { panic!("the grant was refused") };
        assert!(writer.execute(Command::Release(id)).await.is_ok());
        time
    }

    /// The times of grants before the results of `count` nodes are stored, and meanwhile.
    async fn grants_around_storing(count: usize, storage: Storage) -> [Vec<Duration>; 2] {
        let config = Config::new(([127, 0, 0, 1], 0).into(), storage);
        let server = Server::start(config).await.unwrap();
        let writer = server.writer();
        let (roster, findings) = measured_cluster(&writer, count).await;
        let mut before = Vec::new();
        for _ in 0..count / 64 {
            before.push(time_grant(&writer).await);
        }

        let storer = writer.clone();
        let storing = tokio::spawn(async move { store(&storer, &roster, &findings).await.ok() });
        let mut meanwhile = Vec::new();
        while !storing.is_finished() {
            meanwhile.push(time_grant(&writer).await);
        }
        let (nodes, _) = storing.await.unwrap().unwrap();
        assert_eq!(nodes.iter().filter(|node| node.slow).count(), count / 100);
        [before, meanwhile]
    }

    #[tokio::test]
    async fn grants_go_on_while_results_are_stored() {
        let [_, meanwhile] = grants_around_storing(600, Storage::Memory).await;
        assert!(meanwhile.len() >= 3, "{meanwhile:?}");
    }

    #[tokio::test]
    #[ignore = "a benchmark"]
    async fn time_grants_while_the_results_of_12_500_nodes_are_stored() {
        let folder = tempfile::tempdir().unwrap();
        let times = grants_around_storing(12_500, Storage::Folder(folder.path().into())).await;
        for (when, mut times) in ["before", "meanwhile"].into_iter().zip(times) {
            times.sort_unstable();
            let count = times.len();
            println!(
                "{when}: {count} grants, median {:?}, longest {:?}",
                times[count / 2],
                times[count - 1]
            );
        }
    }
}
