//! What allocations and tenants are charged for.
//!
//! An allocation pays for what it holds, from its grant to its release. A tenant pays only for the
//! GPUs that no allocation holds, so the pods of a gang are not counted a second time.

use std::collections::BTreeMap;

use tightknit_scheduler::GpuSet;
use tightknit_scheduler::cluster::{
    Allocation, AllocationId, Cluster, Event, NodeName, NodeStatus, Tenant,
};
use tightknit_topology::Topology;

use crate::store::{AccountKey, Amounts};

/// A whole GPU, in thousandths.
const WHOLE_GPU: f64 = 1000.0;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Payer {
    Allocation(AllocationId),
    /// All tenants of a node.
    Tenants(NodeName),
}

/// What a payer adds to the rate of one account.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Charge {
    pub key: AccountKey,
    pub rate: Amounts,
    /// When the allocation was granted, or the tenant came.
    pub since_ms: u64,
}

/// All charges of each payer that an event concerns. `cluster` is the state before the event.
pub(super) fn after(cluster: &Cluster, event: &Event, now_ms: u64) -> Vec<(Payer, Vec<Charge>)> {
    let mut payers = Vec::new();
    match event {
        Event::Allocation(allocation) => {
            let charges = of_allocation(allocation, cluster, None, now_ms);
            payers.push((Payer::Allocation(allocation.id.clone()), charges));
            if allocation.spec.external_gang.is_some() {
                payers.extend(tenants_around(cluster, allocation));
            }
        }
        Event::Health(name, health) => {
            if let Some(node) = cluster.node(name)
                && node.health.tenants != health.tenants
            {
                let charges = of_tenants(&health.tenants, node.topology, allocated(&node, None));
                payers.push((Payer::Tenants(name.clone()), charges));
            }
        }
        // The node's GPUs may have got another model.
        Event::Node(name, topology) => {
            let Some(node) = cluster.node(name) else { return payers };
            for allocation in node.holders.iter().filter_map(|&(id, _)| cluster.allocation(id)) {
                let charges = of_allocation(allocation, cluster, Some((name, topology)), now_ms);
                payers.push((Payer::Allocation(allocation.id.clone()), charges));
            }
            let charges = of_tenants(&node.health.tenants, topology, allocated(&node, None));
            payers.push((Payer::Tenants(name.clone()), charges));
        }
        Event::NodeRemoved(name) => payers.push((Payer::Tenants(name.clone()), Vec::new())),
        _ => {}
    }
    payers
}

/// Every charge in a cluster, with its payer.
pub(super) fn all(cluster: &Cluster, now_ms: u64) -> Vec<(Payer, Charge)> {
    let mut charges = Vec::new();
    for allocation in cluster.live_from(0) {
        for charge in of_allocation(allocation, cluster, None, now_ms) {
            charges.push((Payer::Allocation(allocation.id.clone()), charge));
        }
    }
    for node in cluster.nodes_from(None) {
        for charge in of_tenants(&node.health.tenants, node.topology, allocated(&node, None)) {
            charges.push((Payer::Tenants(node.name.clone()), charge));
        }
    }
    charges
}

/// The charges of the tenants on the nodes that a gang has or had, once the gang stands like this.
fn tenants_around(cluster: &Cluster, gang: &Allocation) -> Vec<(Payer, Vec<Charge>)> {
    let mut gang_gpus: BTreeMap<&NodeName, GpuSet> = BTreeMap::new();
    for container in cluster.allocation(&gang.id).iter().flat_map(|old| &old.containers) {
        gang_gpus.entry(&container.node).or_default();
    }
    for container in &gang.containers {
        *gang_gpus.entry(&container.node).or_default() |= container.gpus;
    }
    let mut payers = Vec::new();
    for (name, gpus) in gang_gpus {
        let Some(node) = cluster.node(name) else { continue };
        let allocated = allocated(&node, Some(&gang.id)) | gpus;
        let charges = of_tenants(&node.health.tenants, node.topology, allocated);
        payers.push((Payer::Tenants(name.clone()), charges));
    }
    payers
}

/// The GPUs of a node that allocations hold, but for those of the allocation `except`.
fn allocated(node: &NodeStatus, except: Option<&AllocationId>) -> GpuSet {
    let others = node.holders.iter().filter(|&&(id, _)| Some(id) != except);
    others.fold(GpuSet::EMPTY, |all, &(_, gpus)| all | gpus)
}

/// `new_topology` replaces what the cluster has for one node.
fn of_allocation(
    allocation: &Allocation,
    cluster: &Cluster,
    new_topology: Option<(&NodeName, &Topology)>,
    now_ms: u64,
) -> Vec<Charge> {
    let mut rates = RatesByModel::default();
    for container in &allocation.containers {
        let topology = match new_topology {
            Some((name, topology)) if *name == container.node => Some(topology),
            _ => cluster.node(&container.node).map(|node| node.topology),
        };
        if let Some(topology) = topology {
            let of_slice = container.slice.as_ref().map(|slice| slice.share.thousandths() as f64);
            rates.add_gpus(topology, container.gpus, of_slice.unwrap_or(WHOLE_GPU));
            // Cores and memory count for the model of the container's first GPU, or for none.
            let rate = rates.of(topology, container.gpus.iter().next());
            rate.millicores += allocation.spec.amounts.millicpus as f64;
            rate.memory_mib += allocation.spec.amounts.host_memory_mib as f64;
        }
    }
    let spec = &allocation.spec;
    let user = spec.user.as_deref().unwrap_or_default();
    rates.into_charges(user, spec.queue_name(), allocation.granted_ms.unwrap_or(now_ms))
}

/// A pod's namespace counts as its user. No tenant has a queue.
fn of_tenants(
    tenants: &BTreeMap<String, Tenant>,
    topology: &Topology,
    allocated: GpuSet,
) -> Vec<Charge> {
    let mut charges = Vec::new();
    for (name, tenant) in tenants {
        let mut rates = RatesByModel::default();
        rates.add_gpus(topology, tenant.gpus - allocated, WHOLE_GPU);
        let namespace = name.split_once('/').map_or("", |(namespace, _pod)| namespace);
        charges.extend(rates.into_charges(namespace, "", tenant.since_ms));
    }
    charges
}

/// What one allocation or tenant holds, by the model's name and whether it is simulated.
#[derive(Default)]
struct RatesByModel<'a>(BTreeMap<(&'a str, bool), Amounts>);

impl<'a> RatesByModel<'a> {
    /// Adds so many thousandths of each GPU.
    fn add_gpus(&mut self, topology: &'a Topology, gpus: GpuSet, milli_gpus: f64) {
        for gpu in gpus.iter() {
            self.of(topology, Some(gpu)).milli_gpus += milli_gpus;
        }
    }

    /// The rate of a GPU's model, or that of no model.
    fn of(&mut self, topology: &'a Topology, gpu: Option<usize>) -> &mut Amounts {
        let model = gpu.and_then(|gpu| topology.gpu(gpu)?.model.as_deref());
        self.0.entry((model.unwrap_or_default(), topology.is_simulated())).or_default()
    }

    fn into_charges(self, user: &str, queue: &str, since_ms: u64) -> Vec<Charge> {
        let mut charges = Vec::new();
        for ((model, simulated), rate) in self.0 {
            let key = AccountKey {
                user: user.into(),
                queue: queue.into(),
                model: model.into(),
                simulated,
            };
            charges.push(Charge { key, rate, since_ms });
        }
        charges
    }
}
