//! Converts an allocation to its wire form, with the environment that each container needs.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use tightknit_client::{self as wire, env};
use tightknit_scheduler::cluster::{
    Allocation, AllocationSpec, Bottleneck, Cause, Cluster, Container, ExplainedRunnerUp,
    Interruption, NodeName, Preemption, State,
};

use super::resources;

use crate::ledger::short_id;

/// How an allocation's ranks reach their clique.
pub(crate) struct CliqueEndpoint<'a> {
    /// The service's URL.
    pub url: &'a str,
    /// `None` in lists, and for a caller who does not control the allocation.
    pub secret: Option<&'a str>,
}

/// An allocation as callers see it. Without an `endpoint`, its containers have no environment.
pub(crate) fn to_wire(
    cluster: &Cluster,
    allocation: &Allocation,
    endpoint: Option<&CliqueEndpoint>,
    now: Duration,
) -> wire::Allocation {
    let spec = &allocation.spec;
    let mut view = wire::Allocation::default();
    view.id = allocation.id.to_string();
    view.short_id = short_id(&view.id).map(String::from);
    view.state = state(allocation.state);
    view.queue = spec.queue_name().into();
    view.user = spec.user.as_deref().map(String::from);
    view.priority = spec.priority;
    view.total_gpus = spec.total_gpus();
    resources::add_to_allocation(&mut view, spec);
    view.ttl_seconds = spec.ttl_seconds;
    view.max_run_seconds = spec.max_run_seconds;
    view.submitted_ms = allocation.submitted_ms;
    view.granted_ms = allocation.granted_ms;
    view.faults = cluster.explain_faults(allocation);
    view.cause = cause(allocation).map(String::from);
    if let Some(utilization) = cluster.utilization(allocation) {
        view.utilization_percent = Some(utilization.percent);
        view.idle_seconds = Some(utilization.idle_time.as_secs());
        view.idle_gpus = Some(utilization.idle_gpus);
    }

    let notice_due_ms = allocation.notice.as_ref().map(|notice| notice.due_ms);
    view.revision = revision((view.state as u8, notice_due_ms, &view.faults));
    if let Some(due_ms) = notice_due_ms
        && allocation.state == State::Granted
    {
        view.notice_seconds = Some(Duration::from_millis(due_ms).saturating_sub(now).as_secs());
    }

    if let Some(wait) = cluster.explain_wait(allocation, now) {
        view.position = Some(wait.position);
        view.expected_start_ms = wait.expected_start.map(|start| start.as_millis() as u64);
        view.reason = Some(wait.reason);
    } else {
        view.reason = cluster.explain_ending(allocation, now);
    }

    if let Some(cost) = allocation.cost() {
        view.cost = Some(cost.value);
        view.optimal = Some(cost.optimal);
        if !cost.optimal {
            view.lower_bound = Some(cost.lower_bound);
        }
    }
    if let Some(placement) = &allocation.placement {
        view.level = Some(placement.level.to_string());
        view.place = placement.place.as_deref().map(String::from);
        view.ideal_cost = Some(placement.ideal_cost);
        view.versus_ideal = Some(placement.versus_ideal(spec.policy).to_string());
        view.limited_by = placement.limited_by();
        view.bottleneck = placement.bottleneck.as_ref().map(bottleneck);
        view.ideal_nics = placement.ideal_nics;
    }

    for member in spec.members().iter() {
        view.pods.push(wire::Pod::new(member.name.clone(), member.uid.clone()));
    }
    view.containers = containers(cluster, allocation, endpoint, None);
    view
}

/// An allocation with the explanation of its placement, and without the containers' environment.
pub(crate) fn explained(
    cluster: &Cluster,
    allocation: &Allocation,
    now: Duration,
) -> wire::Allocation {
    let mut view = to_wire(cluster, allocation, None, now);
    if let Some(explanation) = cluster.explain_placement(allocation) {
        view.explanation = Some(explanation.summary);
        view.runner_up = explanation.runner_up.map(runner_up);
    }
    view
}

/// What a request would come to: its explained allocation, and whom that would preempt.
pub(crate) fn dry_run(
    cluster: &Cluster,
    allocation: &Allocation,
    now: Duration,
) -> wire::Allocation {
    let mut view = explained(cluster, allocation, now);
    let found = cluster.would_preempt(allocation, now);
    view.would_preempt = found.map(|found| preemption(cluster, &found, &allocation.spec));
    view
}

fn preemption(
    cluster: &Cluster,
    preemption: &Preemption,
    spec: &AllocationSpec,
) -> wire::Preemption {
    let victims = preemption.victims.iter().filter_map(|id| cluster.allocation(id));
    let mut view = wire::Preemption::default();
    view.victims = victims.map(victim).collect();
    view.containers =
        preemption.placement.iter().map(|each| container_without_env(each, spec)).collect();
    view
}

fn victim(allocation: &Allocation) -> wire::Victim {
    let spec = &allocation.spec;
    let mut view = wire::Victim::default();
    view.id = allocation.id.to_string();
    view.queue = spec.queue_name().into();
    view.user = spec.user.as_deref().map(String::from);
    view.priority = spec.priority;
    view.total_gpus = spec.total_gpus();
    view
}

/// An allocation's containers: all of them, or those on the node `only_on`.
pub(crate) fn containers(
    cluster: &Cluster,
    allocation: &Allocation,
    endpoint: Option<&CliqueEndpoint>,
    only_on: Option<&NodeName>,
) -> Vec<wire::Container> {
    // A repeated request must not show GPUs that another job may hold by now.
    if allocation.state == State::Released {
        return Vec::new();
    }
    // A container gets its environment only while something may be started on its GPUs.
    let clique_variables = match endpoint {
        Some(endpoint) if allocation.state == State::Granted => {
            Some(clique_variables(allocation, endpoint))
        }
        _ => None,
    };
    let mut views = Vec::new();
    for (index, container) in allocation.containers.iter().enumerate() {
        if only_on.is_some_and(|node| *node != container.node) {
            continue;
        }
        let mut view = container_without_env(container, &allocation.spec);
        if let Some(clique_variables) = &clique_variables {
            let first_rank = index * allocation.spec.gpus.max(1);
            view.env = device_variables(cluster, container, first_rank);
            for (name, value) in resources::variables(&view) {
                view.env.insert(name.into(), value);
            }
            for (name, value) in clique_variables {
                view.env.insert(name.to_string(), value.clone());
            }
        }
        views.push(view);
    }
    views
}

fn container_without_env(container: &Container, spec: &AllocationSpec) -> wire::Container {
    let mut view = wire::Container::default();
    view.node = container.node.to_string();
    view.gpus = container.gpus.iter().collect();
    view.nics = container.nics.clone();
    view.simulated = container.simulated;
    resources::add_to_container(&mut view, container, spec);
    view
}

/// The size of an allocation's clique: one rank for each GPU, and for each container without one.
/// The grant tells the ranks this size, and the rendezvous refuses any other.
pub(crate) fn clique_size(allocation: &Allocation) -> usize {
    allocation.containers.iter().map(|container| container.gpus.len().max(1)).sum()
}

/// A short text that changes when `facts` do. Long polls compare it to tell whether there is news.
pub(crate) fn revision(facts: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    facts.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}

fn state(state: State) -> wire::State {
    match state {
        State::Queued => wire::State::Queued,
        State::Granted => wire::State::Granted,
        State::Expired => wire::State::Expired,
        State::Preempted => wire::State::Preempted,
        State::Released => wire::State::Released,
    }
}

/// The word for what has cut an allocation short; `None` while it is granted, and if nothing has.
pub(super) fn cause(allocation: &Allocation) -> Option<&'static str> {
    let of_notice = |cause: &Cause| match cause {
        Cause::Drain => "drained",
        Cause::Priority(_) | Cause::Reclaim(_) => "preempted",
        Cause::Idle => "idle",
    };
    if allocation.state == State::Preempted {
        return Some(of_notice(&allocation.notice.as_ref()?.cause));
    }
    Some(match allocation.interruption.as_deref()? {
        Interruption::Notice(cause) => of_notice(cause),
        Interruption::RunLimit => "timed_out",
        Interruption::Lease => "lease_expired",
        Interruption::SilentAgent(_) => "node_lost",
        Interruption::Fault(..) => "gpu_fault",
    })
}

fn bottleneck(bottleneck: &Bottleneck) -> wire::Bottleneck {
    let mut view = wire::Bottleneck::default();
    view.node = bottleneck.node.to_string();
    view.nics = bottleneck.nics;
    view.assumed = bottleneck.is_assumed;
    view
}

fn runner_up(runner_up: ExplainedRunnerUp) -> wire::RunnerUp {
    let mut view = wire::RunnerUp::default();
    view.place = runner_up.place;
    view.gpus = runner_up.gpus.map(|gpus| gpus.iter().collect());
    view.cost = runner_up.cost;
    view.versus_ideal = Some(runner_up.versus_ideal.to_string());
    view.lost_because = runner_up.because.into();
    view
}

/// The variables that all containers of an allocation share.
fn clique_variables(
    allocation: &Allocation,
    endpoint: &CliqueEndpoint,
) -> Vec<(&'static str, String)> {
    let mut variables = vec![
        (env::URL, endpoint.url.to_owned()),
        (env::CLIQUE, allocation.id.to_string()),
        (env::CLIQUE_SIZE, clique_size(allocation).to_string()),
    ];
    if let Some(secret) = endpoint.secret {
        variables.push((env::CLIQUE_SECRET, secret.to_owned()));
    }
    variables
}

/// The variables that describe one container's GPUs and ranks.
fn device_variables(
    cluster: &Cluster,
    container: &Container,
    first_rank: usize,
) -> BTreeMap<String, String> {
    let mut devices = env::Devices::default();
    devices.gpus = container.gpus.iter().collect();
    devices.uuids = container.uuids.clone();
    devices.simulated = container.simulated;
    devices.first_rank = first_rank;
    devices.ring =
        if container.ring.is_empty() { devices.gpus.clone() } else { container.ring.clone() };

    let mut variables = BTreeMap::new();
    for (name, value) in devices.variables() {
        variables.insert(name.to_owned(), value);
    }
    if let Some(solver) = cluster.solver(&container.node) {
        let weights = devices.link_weights(|a, b| solver.weight(a, b));
        variables.insert(env::LINK_WEIGHTS.to_owned(), weights);
    }
    variables
}
