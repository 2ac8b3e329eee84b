//! Which nodes take part in a measurement.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;
use std::sync::Arc;

use tightknit_scheduler::cluster::{
    Level, Measurement, NodeAdmission, NodeName, NodeStatus, Owner,
};
use tightknit_scheduler::measure::{Campaign, Entrant, Kind, StoredFigures};

use crate::convert::capabilities;
use crate::problem::Problem;
use crate::writer::Writer;

/// When only some nodes are measured, this many others of each of their racks serve as partners,
/// and as many from each of this many other racks.
const PARTNERS_PER_RACK: usize = 2;
const PARTNER_RACKS: usize = 2;

/// A node as it stood when the measurement began.
#[derive(Default)]
pub(super) struct Seen {
    pub kind: Kind,
    /// The node's innermost domain, if that is a rack or an NVLink domain.
    pub rack: Option<Arc<str>>,
    pub obstacle: Option<Obstacle>,
    pub stored: Option<Arc<Measurement>>,
}

pub(super) type SeenNodes = BTreeMap<NodeName, Seen>;

/// Why a node cannot be tested now.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Obstacle {
    /// Its last job has ended, and its agent has yet to report the GPUs idle.
    HeldBack,
    Lasting(&'static str),
}

impl Obstacle {
    pub fn of(node: &NodeStatus) -> Option<Self> {
        let health = node.health;
        let agent = health.agent.as_ref().filter(|agent| agent.launch_address.is_some());
        let usable = node.topology.gpus().filter(|gpu| gpu.withheld.is_none()).count();
        let reason = match agent {
            _ if health.owner != Owner::Service => "its GPUs belong to a kubelet or NodeManager",
            _ if health.silent => "its agent is silent",
            None => "it has no agent that starts ranks",
            Some(agent) if !capabilities::of_agent(agent).measures() => "its agent is too old",
            _ if health.unconfirmed || node.settings.admission != NodeAdmission::Open => {
                "it takes no jobs"
            }
            _ if usable == 0 => "it has no whole GPU",
            _ if !health.faults.is_empty() => "it has a faulty GPU",
            _ if !node.holders.is_empty() || !node.reserved.is_empty() => "it is busy",
            _ if !health.held_back.is_empty() => return Some(Self::HeldBack),
            _ if node.free.len() < usable => "it is busy",
            _ => return None,
        };
        Some(Self::Lasting(reason))
    }

    pub fn reason(self) -> &'static str {
        match self {
            Self::HeldBack => "its GPUs are not yet reported idle",
            Self::Lasting(reason) => reason,
        }
    }
}

impl Seen {
    pub fn is_testable(&self) -> bool {
        !matches!(self.obstacle, Some(Obstacle::Lasting(_)))
    }

    fn may_be_partner(&self) -> bool {
        self.obstacle.is_none()
            && self
                .stored
                .as_ref()
                .is_some_and(|stored| !stored.is_slow() && stored.problem.is_none())
    }

    fn has_slow_uplink(&self) -> bool {
        self.stored.as_ref().is_some_and(|stored| stored.slow_links().uplink)
    }
}

pub(super) async fn read_nodes(writer: &Writer) -> Result<SeenNodes, Problem> {
    let scan = writer.scan_nodes(None, SeenNodes::new(), |nodes, node| {
        let is_rack = node.domain_levels.first().is_some_and(|&level| level <= Level::Rack);
        let seen = Seen {
            kind: Kind::of(node.topology),
            rack: node.domains.first().filter(|_| is_rack).cloned(),
            obstacle: Obstacle::of(node),
            stored: node.measurement().cloned(),
        };
        nodes.insert(node.name.clone(), seen);
        ControlFlow::Continue(())
    });
    scan.await
}

/// All nodes, and the part that each has in one measurement.
pub(super) struct Roster {
    pub nodes: SeenNodes,
    /// The nodes that the report is about.
    pub asked: BTreeSet<NodeName>,
    /// Those of them that can be tested, and then their partners.
    pub entrants: Vec<NodeName>,
}

impl Roster {
    /// No `names` means all nodes.
    pub fn new(nodes: SeenNodes, names: &BTreeSet<NodeName>) -> Result<Self, Problem> {
        if let Some(unknown) = names.iter().find(|&name| !nodes.contains_key(name)) {
            let detail = format!("there is no node {unknown}; `tightknit nodes` lists them");
            return Err(Problem::invalid(detail));
        }
        let asked = if names.is_empty() { nodes.keys().cloned().collect() } else { names.clone() };
        let entrants = asked.iter().filter(|&name| nodes[name].is_testable()).cloned().collect();
        let mut roster = Self { nodes, asked, entrants };
        let partners = roster.partners();
        roster.entrants.extend(partners);
        Ok(roster)
    }

    fn partners(&self) -> Vec<NodeName> {
        let mut wanted = BTreeMap::new();
        let mut other_racks_wanted = BTreeMap::new();
        for node in self.entrants.iter().map(|name| &self.nodes[name]) {
            wanted.insert((&node.kind, &node.rack), PARTNERS_PER_RACK);
            other_racks_wanted.insert(&node.kind, PARTNER_RACKS);
        }
        let mut partners = Vec::new();
        for (name, node) in &self.nodes {
            if self.asked.contains(name) || !node.may_be_partner() {
                continue;
            }
            let Some(other_racks) = other_racks_wanted.get_mut(&node.kind) else { continue };
            // Behind a slow uplink, a node is a good partner only for its rack mates.
            if node.has_slow_uplink() && !wanted.contains_key(&(&node.kind, &node.rack)) {
                continue;
            }
            let in_rack = wanted.entry((&node.kind, &node.rack)).or_insert_with(|| {
                let is_wanted = *other_racks > 0;
                *other_racks = other_racks.saturating_sub(1);
                if is_wanted { PARTNERS_PER_RACK } else { 0 }
            });
            if *in_rack > 0 {
                *in_rack -= 1;
                partners.push(name.clone());
            }
        }
        partners
    }

    /// A campaign among the entrants, with the stored figures of all other nodes to compare with.
    pub fn campaign(&self) -> Campaign {
        let taking_part = BTreeSet::from_iter(&self.entrants);
        let absent = self.nodes.iter().filter(|(name, _)| !taking_part.contains(name));
        let incomplete_racks = BTreeSet::from_iter(absent.map(|(_, it)| (&it.kind, &it.rack)));
        let entrant = |name: &NodeName| {
            let node = &self.nodes[name];
            let is_only_partner = !self.asked.contains(name);
            let stored = node.stored.as_ref().and_then(|stored| stored.network);
            Entrant {
                kind: node.kind.clone(),
                rack: node.rack.clone(),
                is_only_partner,
                stored_network: stored
                    .filter(|_| is_only_partner)
                    .map(|it| it.kilobytes_per_second),
                has_absent_rack_mates: node.rack.is_some()
                    && incomplete_racks.contains(&(&node.kind, &node.rack)),
            }
        };
        let entrants: Vec<Entrant> = self.entrants.iter().map(entrant).collect();

        let mut counted_racks = BTreeSet::from_iter(entrants.iter().map(|it| (&it.kind, &it.rack)));
        let mut figures = BTreeMap::<Kind, StoredFigures>::new();
        for (name, node) in &self.nodes {
            let Some(stored) = &node.stored else { continue };
            let of_kind = figures.entry(node.kind.clone()).or_default();
            if !taking_part.contains(name) || !self.asked.contains(name) {
                of_kind.gpus.extend(stored.gpus.map(|speed| speed.kilobytes_per_second));
            }
            if !taking_part.contains(name) {
                of_kind.network.extend(stored.network.map(|speed| speed.kilobytes_per_second));
            }
            if let Some(uplink) = stored.uplink
                && counted_racks.insert((&node.kind, &node.rack))
            {
                of_kind.uplinks.push(uplink.kilobytes_per_second);
            }
        }
        Campaign::new(&entrants, figures)
    }
}

#[cfg(test)]
mod tests {
    use tightknit_scheduler::cluster::Speed;
    use tightknit_scheduler::measure::Verdict;

    use super::*;

    fn name(node: &str) -> NodeName {
        NodeName::new(node).unwrap()
    }

    /// The racks `a` to `d` of two nodes each. The uplinks of `a` and `b` are slow.
    fn nodes() -> SeenNodes {
        let speed = |is_slow| {
            let kilobytes_per_second = if is_slow { 100 } else { 1000 };
            Some(Speed { kilobytes_per_second, median: Some(1000), is_slow, measured_ms: 0 })
        };
        let mut nodes = SeenNodes::new();
        for node in ["a0", "a1", "b0", "b1", "c0", "c1", "d0", "d1"] {
            let rack = &node[..1];
            let stored = Measurement {
                network: speed(false),
                uplink: speed(rack < "c"),
                problem: (node == "d1").then(|| "it hung".into()),
                ..Measurement::default()
            };
            let stored = Some(Arc::new(stored));
            nodes.insert(name(node), Seen { rack: Some(rack.into()), stored, ..Seen::default() });
        }
        nodes
    }

    #[test]
    fn partners_have_passed_their_tests_and_are_reached_by_no_other_racks_slow_uplink() {
        let roster = Roster::new(nodes(), &[name("a0")].into()).unwrap();
        assert_eq!(roster.entrants, ["a0", "a1", "c0", "c1", "d0"].map(name));
    }

    #[test]
    fn a_node_behind_a_slow_uplink_is_not_called_slow() {
        let busy = Some(Obstacle::Lasting("it is busy"));
        for (obstacle, verdict) in [(None, Verdict::Fine), (busy, Verdict::Unconfirmed)] {
            let mut nodes = nodes();
            nodes.get_mut(&name("a1")).unwrap().obstacle = obstacle;
            let roster = Roster::new(nodes, &[name("a0")].into()).unwrap();
            let is_in_a = |&node: &usize| roster.entrants[node] < name("b0");
            let mut campaign = roster.campaign();
            while let round @ [_, ..] = campaign.next_round().as_slice() {
                for &test in round {
                    let leaves_a = test.nodes().into_iter().filter(is_in_a).count() == 1;
                    campaign.record(test, Ok(if leaves_a { 100 } else { 1000 }));
                }
            }
            assert_eq!(campaign.judge().nodes[0].network.verdict, verdict);
        }
    }
}
