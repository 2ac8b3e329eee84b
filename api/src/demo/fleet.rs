//! The demo's nodes, their domains and queues, and what their agents report.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use serde_json::json;
use tightknit_scheduler::cluster::{
    Agent, Command, NodeAdmission, NodeName, NodeSettings, NodeStatus, Owner, Queues, Report,
};
use tightknit_scheduler::{GpuSet, Request};
use tightknit_topology::{Domains, LinkType, Topology};

use crate::ledger::{ClusterSettings, Ledger};
use crate::problem::Problem;

pub(super) const NODE_GPUS: usize = 8;
const QUEUES: &str = "
grace_seconds: 10
queues:
- name: research
  guaranteed: 60%
  queues: [{name: language, guaranteed: 60%}, {name: vision, guaranteed: 40%}]
- {name: serving, guaranteed: 25%, maximum: 30%, preemptible: false}
- {name: default, maximum: 20%}
";
/// One node in this many has each quirk. In a smaller cluster, exactly one node has each.
const QUIRK_PERIOD: usize = 331;
const FAULTY_GPU: usize = 5;
/// The GPU that has lost some of its NVLinks on a node with [`Quirk::WeakNvlink`].
const WEAK_GPU: usize = 3;
/// At each report, a tenant leaves with a chance of one in this many.
const TENANT_LEAVES_ONE_IN: u8 = 40;

/// Something unusual about a node, for a visitor to find.
#[derive(Clone, Copy, PartialEq)]
enum Quirk {
    FaultyGpu,
    WeakNvlink,
    Cordoned,
    OwnedBy(Owner),
}

pub(super) struct Fleet {
    nodes: usize,
    nodes_per_rack: usize,
    rng: fastrand::Rng,
}

impl Fleet {
    pub fn new(nodes: usize) -> Self {
        let nodes_per_rack = if nodes <= 128 { 8 } else { 32 };
        Self { nodes, nodes_per_rack, rng: fastrand::Rng::with_seed(1) }
    }

    /// Registers the nodes with these indices.
    pub fn register(&self, indices: Range<usize>, ledger: &mut Ledger) -> Result<(), Problem> {
        for index in indices {
            let name = NodeName::new(&self.node_name(index))?;
            let topology = self.topology(index).map_err(Problem::invalid)?;
            ledger.execute(Command::Register(name.clone(), Arc::new(topology)))?;
            if self.quirk(index) == Some(Quirk::Cordoned) {
                let settings = NodeSettings {
                    admission: NodeAdmission::Cordoned,
                    note: Some("firmware update".into()),
                    ..NodeSettings::default()
                };
                ledger.execute(Command::Configure(name, settings))?;
            }
        }
        Ok(())
    }

    /// Sets the domains and the queues.
    pub fn configure(&self, ledger: &mut Ledger) -> Result<(), Problem> {
        let domains = self.domains().map_err(Problem::invalid)?;
        let queues = Queues::parse(QUEUES.as_bytes()).map_err(Problem::invalid)?;
        ledger.configure(ClusterSettings { domains: Some(domains), queues: Some(queues) })?;
        Ok(())
    }

    /// Racks of nodes, under about as many spines as each spine has racks.
    fn domains(&self) -> Result<Domains, tightknit_topology::Error> {
        let nodes: Vec<String> = (0..self.nodes).map(|index| self.node_name(index)).collect();
        let rack_count = self.nodes.div_ceil(self.nodes_per_rack);
        let racks: Vec<String> =
            (0..rack_count).map(|index| numbered("rack", index, rack_count)).collect();
        let racks_per_spine = rack_count.isqrt() + 1;
        let spine_count = rack_count.div_ceil(racks_per_spine);

        let mut entries = Vec::new();
        for (index, spine_racks) in racks.chunks(racks_per_spine).enumerate() {
            let name = numbered("spine", index, spine_count);
            entries.push(json!({"name": name, "level": "spine", "domains": spine_racks}));
        }
        for (name, rack_nodes) in racks.iter().zip(nodes.chunks(self.nodes_per_rack)) {
            entries.push(json!({"name": name, "level": "rack", "nodes": rack_nodes}));
        }
        let document = json!({"domains": entries}).to_string();
        let (domains, _warnings) = Domains::parse(document.as_bytes())?;
        Ok(domains)
    }

    /// Sends a report for each node that has an agent.
    pub fn report(&mut self, ledger: &mut Ledger) {
        for index in 0..self.nodes {
            let Some(quirk) = self.quirk(index) else { continue };
            let Ok(name) = NodeName::new(&self.node_name(index)) else { continue };
            let Some(node) = ledger.cluster.node(&name) else { continue };
            let Some(report) = self.report_of(&node, quirk) else { continue };
            // A visitor may have replaced the node with one that the report does not fit.
            let _ = ledger.execute(Command::Report(name, report));
        }
    }

    /// `None` if the quirk needs no agent.
    fn report_of(&mut self, node: &NodeStatus, quirk: Quirk) -> Option<Report> {
        let mut report = Report {
            agent: Agent { instance: "simulated".into(), ..Agent::default() },
            release_epoch: node.health.release_epoch,
            ..Report::default()
        };
        match quirk {
            Quirk::WeakNvlink | Quirk::Cordoned => return None,
            Quirk::FaultyGpu => {
                report.faults.insert(FAULTY_GPU, "simulated Xid 48: a double-bit ECC error".into());
            }
            Quirk::OwnedBy(owner) => {
                report.owner = owner;
                report.tenants = self.next_tenants(node, owner);
            }
        }
        Some(report)
    }

    /// Most of a node's tenants, and a new one if it fits.
    fn next_tenants(&mut self, node: &NodeStatus, owner: Owner) -> BTreeMap<String, GpuSet> {
        let mut tenants = BTreeMap::new();
        for (name, tenant) in &node.health.tenants {
            let leaves = self.rng.u8(..TENANT_LEAVES_ONE_IN) == 0;
            if !leaves {
                tenants.insert(name.clone(), tenant.gpus);
            }
        }
        let request = Request::new(self.rng.usize(1..=3), node.free);
        let prefix = if owner == Owner::Kubelet { "notebooks/kernel-" } else { "container_" };
        let name = format!("{prefix}{}", self.rng.u32(10_000..100_000));
        if let Ok(placement) = node.solver.place(&request) {
            tenants.insert(name, placement.gpus);
        }
        tenants
    }

    fn node_name(&self, index: usize) -> String {
        numbered("sim", index, self.nodes)
    }

    fn quirk(&self, index: usize) -> Option<Quirk> {
        let period = self.nodes.min(QUIRK_PERIOD);
        let quirks = [
            (period / 6, Quirk::WeakNvlink),
            (period / 4, Quirk::FaultyGpu),
            (period * 5 / 8, Quirk::Cordoned),
            (period - 2, Quirk::OwnedBy(Owner::Kubelet)),
            (period - 1, Quirk::OwnedBy(Owner::NodeManager)),
        ];
        for (offset, quirk) in quirks {
            if index % period == offset {
                return Some(quirk);
            }
        }
        None
    }

    /// The racks take turns: a cube mesh, an NVSwitch, and bridged pairs.
    fn topology(&self, index: usize) -> Result<Topology, tightknit_topology::Error> {
        if self.quirk(index) == Some(Quirk::WeakNvlink) {
            return simulated(Topology::from_links(NODE_GPUS, weak_nvswitch_link)?, "H100");
        }
        let rack = index / self.nodes_per_rack;
        match rack % 3 {
            0 => simulated(Topology::simulated_mesh(), "V100"),
            1 => simulated(Topology::from_links(NODE_GPUS, |_, _| nvlink(18))?, "H100"),
            _ => simulated(Topology::from_links(NODE_GPUS, bridged_pairs_link)?, "A40"),
        }
    }
}

fn simulated(topology: Topology, model: &str) -> Result<Topology, tightknit_topology::Error> {
    topology.into_simulated().with_model(Some(model))
}

fn weak_nvswitch_link(a: usize, b: usize) -> LinkType {
    if a == WEAK_GPU || b == WEAK_GPU { nvlink(12) } else { nvlink(18) }
}

/// Two sockets of four GPUs, with an NVLink bridge on each pair of neighbours.
fn bridged_pairs_link(a: usize, b: usize) -> LinkType {
    if a / 2 == b / 2 {
        nvlink(4)
    } else if a / 4 == b / 4 {
        LinkType::SameSocket
    } else {
        LinkType::CrossSocket
    }
}

fn nvlink(count: u8) -> LinkType {
    LinkType::nvlink(count).unwrap_or(LinkType::CrossSocket)
}

/// A name such as `rack-07`. The number is padded, so that names sort in numeric order.
fn numbered(kind: &str, index: usize, count: usize) -> String {
    let width = count.to_string().len();
    format!("{kind}-{:0width$}", index + 1)
}
