//! The demo's nodes, their domains and queues, and what their agents report.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use serde_json::json;
use tightknit_scheduler::cluster::{
    Admission, Command, NodeName, NodeSettings, Owner, Queues, Report,
};
use tightknit_scheduler::{GpuSet, Request};
use tightknit_topology::{Domains, LinkType, Topology};

use crate::ledger::{Ledger, Settings};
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
/// One node in this many has each quirk, and in a small cluster one node does.
const QUIRK_PERIOD: usize = 331;

#[derive(Clone, Copy, PartialEq)]
enum Quirk {
    FaultyGpu,
    WeakNvlink,
    Cordoned,
    OwnedBy(Owner),
}

pub(super) struct Fleet {
    nodes: usize,
    rack_nodes: usize,
    rng: fastrand::Rng,
}

impl Fleet {
    pub fn new(nodes: usize) -> Self {
        Self {
            nodes,
            rack_nodes: if nodes <= 128 { 8 } else { 32 },
            rng: fastrand::Rng::with_seed(1),
        }
    }

    pub fn register(&self, some: Range<usize>, ledger: &mut Ledger) -> Result<(), Problem> {
        for index in some {
            let name = NodeName::new(&self.name(index))?;
            let topology = self.topology(index).map_err(Problem::invalid)?;
            ledger.execute(Command::Register(name.clone(), Arc::new(topology)))?;
            if self.quirk(index) == Some(Quirk::Cordoned) {
                let mut settings = NodeSettings::default();
                (settings.admission, settings.note) =
                    (Admission::Cordoned, Some("firmware update".into()));
                ledger.execute(Command::Configure(name, settings))?;
            }
        }
        Ok(())
    }

    pub fn configure(&self, ledger: &mut Ledger) -> Result<(), Problem> {
        let nodes = Vec::from_iter((0..self.nodes).map(|index| self.name(index)));
        let count = self.nodes.div_ceil(self.rack_nodes);
        let racks = Vec::from_iter((0..count).map(|index| numbered("rack", index, count)));
        let spines = racks.chunks(count.isqrt() + 1);
        let (count, mut domains) = (spines.len(), Vec::new());
        for (index, racks) in spines.enumerate() {
            domains.push(json!({"name": numbered("spine", index, count), "level": "spine", "domains": racks}));
        }
        for (name, nodes) in racks.iter().zip(nodes.chunks(self.rack_nodes)) {
            domains.push(json!({"name": name, "level": "rack", "nodes": nodes}));
        }
        let domains = Domains::parse(json!({"domains": domains}).to_string().as_bytes());
        Ok(ledger.configure(Settings {
            domains: Some(domains.map_err(Problem::invalid)?.0),
            queues: Some(Queues::parse(QUEUES.as_bytes()).map_err(Problem::invalid)?),
        })?)
    }

    /// Reports for the nodes that have an agent.
    pub fn report(&mut self, ledger: &mut Ledger) {
        for index in 0..self.nodes {
            if let Some((name, report)) = self.report_of(index, ledger) {
                // A visitor may have replaced the node with one that the report does not fit.
                let _ = ledger.execute(Command::Report(name, report));
            }
        }
    }

    fn report_of(&mut self, index: usize, ledger: &Ledger) -> Option<(NodeName, Report)> {
        let (quirk, mut report) = (self.quirk(index)?, Report::default());
        let node = ledger.cluster.node(&NodeName::new(&self.name(index)).ok()?)?;
        (report.agent.instance, report.endings) = ("simulated".into(), node.health.endings);
        match quirk {
            Quirk::WeakNvlink | Quirk::Cordoned => return None,
            Quirk::FaultyGpu => {
                report.faults =
                    BTreeMap::from([(5, "simulated Xid 48: a double-bit ECC error".into())])
            }
            Quirk::OwnedBy(owner) => {
                let tenants = node.health.tenants.iter().filter(|_| self.rng.u8(..40) > 0);
                report.owner = owner;
                report.tenants =
                    tenants.map(|(name, tenant)| (name.clone(), tenant.gpus)).collect();
                let request = Request::new(self.rng.usize(1..=3), node.free);
                let placed =
                    node.solver.place(&request).map_or(GpuSet::EMPTY, |placement| placement.gpus);
                let kind = if owner == Owner::Kubelet { "notebooks/kernel-" } else { "container_" };
                report.tenants.insert(format!("{kind}{}", self.rng.u32(10_000..100_000)), placed);
            }
        }
        Some((node.name.clone(), report))
    }

    fn name(&self, index: usize) -> String {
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
        quirks.into_iter().find(|&(at, _)| index % period == at).map(|(_, quirk)| quirk)
    }

    /// Racks take turns at an NVSwitch, a cube mesh and bridged pairs.
    fn topology(&self, index: usize) -> Result<Topology, tightknit_topology::Error> {
        let nvlink = |count| LinkType::nvlink(count).unwrap_or(LinkType::CrossSocket);
        let switched = |weakest| {
            Topology::from_links(NODE_GPUS, |a, b| {
                nvlink(if a == 3 || b == 3 { weakest } else { 18 })
            })
        };
        let pairs = |a: usize, b: usize| match a ^ b {
            1 => nvlink(4),
            2 | 3 => LinkType::SameSocket,
            _ => LinkType::CrossSocket,
        };
        let (topology, model) = match index / self.rack_nodes % 3 {
            _ if self.quirk(index) == Some(Quirk::WeakNvlink) => (switched(12)?, "H100"),
            0 => (Topology::simulated_mesh(), "V100"),
            1 => (switched(18)?, "H100"),
            _ => (Topology::from_links(NODE_GPUS, pairs)?, "A40"),
        };
        topology.into_simulated().with_model(Some(model))
    }
}

/// Padded, so that the order of names is that of their numbers.
fn numbered(kind: &str, index: usize, count: usize) -> String {
    format!("{kind}-{:01$}", index + 1, count.to_string().len())
}
