//! Converts a node to its wire form.

use std::collections::BTreeSet;

use tightknit_client as wire;
use tightknit_scheduler::cluster::{NodeAdmission, NodeName, NodeStatus, Owner};
use tightknit_scheduler::shared::VersusIdeal;
use tightknit_scheduler::{GpuSet, Policy, Solver};
use tightknit_topology::{Reading, Topology};

pub(crate) fn to_wire(node: &NodeStatus) -> wire::Node {
    let mut view = wire::Node::default();
    view.name = node.name.to_string();
    view.state = state(node);
    view.note = node.settings.note.clone();
    view.labels = node.settings.labels.clone();
    view.domains = node.domains.iter().map(ToString::to_string).collect();
    view.gpu_count = node.topology.gpu_count();
    view.simulated = node.topology.is_simulated();
    view.models = distinct_models(node.topology);

    view.free = node.free.iter().collect();
    view.reserved = node.reserved.iter().collect();
    view.idle = node.idle.iter().flat_map(|held| held.gpus.iter()).collect();
    view.idle.sort_unstable();
    super::resources::add_to_node(&mut view, node);
    for (id, gpus) in &node.holders {
        view.allocations.insert(id.to_string(), gpus.iter().collect());
    }

    let health = node.health;
    if let Some(agent) = &health.agent {
        let agent_state = if health.silent { "silent" } else { "reporting" };
        view.agent = Some(agent_state.into());
        view.launcher = agent.launch_address.is_some();
        view.no_limits = agent.no_limits.clone();
    }
    view.owner = owner(health.owner);
    for (name, held) in &health.tenants {
        view.tenants.push(tenant(name, held.gpus, node.solver));
    }
    for (&gpu, reason) in &health.faults {
        view.faults.push(wire::Fault::new(gpu, reason));
    }
    view.slow = node.measurement().is_some_and(|measurement| measurement.is_slow());
    view.measured = node.measurement().map(|measurement| super::measure::node_speeds(measurement));
    view.doctor_faults = node.doctor_faults();
    view.unconfirmed = health.unconfirmed;
    view.busy = health.busy.iter().collect();
    view.held_back = health.held_back.keys().copied().collect();
    view
}

/// The reply to a node's registration.
pub(crate) fn registered(name: &NodeName, reading: &Reading) -> wire::RegisteredNode {
    let mut view = wire::RegisteredNode::default();
    view.name = name.to_string();
    view.gpu_count = reading.topology.gpu_count();
    view.simulated = reading.topology.is_simulated();
    view.warnings = reading.warnings.iter().map(ToString::to_string).collect();
    view
}

pub(crate) fn state(node: &NodeStatus) -> wire::NodeState {
    match node.settings.admission {
        NodeAdmission::Open => wire::NodeState::Open,
        NodeAdmission::Cordoned => wire::NodeState::Cordoned,
        NodeAdmission::Draining(_) if node.holders.is_empty() => wire::NodeState::Drained,
        NodeAdmission::Draining(_) => wire::NodeState::Draining,
    }
}

fn owner(owner: Owner) -> wire::Owner {
    match owner {
        Owner::Service => wire::Owner::Service,
        Owner::Kubelet => wire::Owner::Kubelet,
        Owner::NodeManager => wire::Owner::NodeManager,
    }
}

fn tenant(name: &str, gpus: GpuSet, solver: &Solver) -> wire::Tenant {
    let mut view = wire::Tenant::default();
    view.name = name.to_owned();
    view.gpus = gpus.iter().collect();
    view.cost = solver.cost(gpus);
    view.ideal_cost = solver.best_cost(gpus.len(), solver.gpus()).unwrap_or(view.cost);
    let versus_ideal = VersusIdeal::by_cost(view.cost, view.ideal_cost, Policy::Pack);
    view.versus_ideal = Some(versus_ideal.to_string());
    view
}

fn distinct_models(topology: &Topology) -> Vec<String> {
    let models: BTreeSet<String> = topology.gpus().filter_map(|gpu| gpu.model.clone()).collect();
    models.into_iter().collect()
}
