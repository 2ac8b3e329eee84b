//! An allocation as callers see it, with the environment that each container needs.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use tightknit_client::{self as wire, env};
use tightknit_scheduler::cluster::{Allocation, Cluster, Container, NodeName, State};

use crate::ledger::Ledger;

/// How the allocation's ranks reach their clique. Lists leave the secret out.
pub(crate) struct Access<'a> {
    pub url: &'a str,
    pub secret: Option<&'a str>,
}

pub(crate) fn view(
    ledger: &Ledger,
    allocation: &Allocation,
    access: Option<&Access>,
) -> wire::Allocation {
    let (cluster, Allocation { containers, demand, .. }) = (&ledger.cluster, allocation);
    let mut view = wire::Allocation::default();
    view.id = allocation.id.to_string();
    view.state = match allocation.state {
        State::Queued => wire::State::Queued,
        State::Granted => wire::State::Granted,
        State::Expired => wire::State::Expired,
        State::Preempted => wire::State::Preempted,
        State::Released => wire::State::Released,
        _ => wire::State::Unknown,
    };
    (view.queue, view.user) = (demand.queue_name().into(), demand.user.as_deref().map(Into::into));
    view.ttl_seconds = demand.ttl_seconds;
    view.faults = cluster.faults_of(allocation);
    view.revision = revision((
        view.state as u8,
        allocation.notice.as_ref().map(|notice| notice.due_ms),
        &view.faults,
    ));
    (view.priority, view.total_gpus) = (demand.priority, demand.total_gpus());
    (view.position, view.reason) = match cluster.wait_of(allocation, ledger.now) {
        Some(wait) => (Some(wait.position), Some(wait.reason)),
        None => (None, cluster.ending_of(allocation, ledger.now)),
    };
    let notice = allocation.notice.as_ref().filter(|_| allocation.state == State::Granted);
    view.notice_seconds = notice
        .map(|notice| Duration::from_millis(notice.due_ms).saturating_sub(ledger.now).as_secs());
    // An allocation that was stored without grounds has one container.
    let grounds = allocation.grounds.as_deref();
    let cost = grounds.map(|grounds| (grounds.cost, grounds.optimal, grounds.lower_bound));
    if let Some((cost, optimal, lower_bound)) =
        cost.or(containers.first().map(|only| (only.cost, only.optimal, only.lower_bound)))
    {
        (view.cost, view.optimal, view.lower_bound) =
            (Some(cost), Some(optimal), (!optimal).then_some(lower_bound));
    }
    if let Some(grounds) = grounds {
        (view.level, view.place) =
            (Some(grounds.level.to_string()), grounds.place.as_deref().map(Into::into));
        view.ideal_cost = Some(grounds.ideal_cost);
    }

    let members = demand.pods.iter().flat_map(|pods| pods.members.iter().cloned());
    view.pods = members.map(|(name, uid)| wire::Pod::new(name, uid)).collect();
    view.containers = self::containers(cluster, allocation, access, None);
    view
}

/// A short text that differs when the facts do.
pub(crate) fn revision(facts: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    facts.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}

/// An allocation's containers: all, or those on one node.
pub(crate) fn containers(
    cluster: &Cluster,
    allocation: &Allocation,
    access: Option<&Access>,
    on: Option<&NodeName>,
) -> Vec<wire::Container> {
    let (size, mut all) = (clique_size(allocation), Vec::new());
    let first_ranks = (0..).step_by(allocation.demand.gpus.max(1));
    // A repeated request must not show GPUs that another job may hold by now.
    let is_shown = |(container, _): &(&Container, usize)| {
        allocation.state != State::Released && on.is_none_or(|node| *node == container.node)
    };
    for (container, first_rank) in allocation.containers.iter().zip(first_ranks).filter(is_shown) {
        let mut shown = wire::Container::default();
        shown.node = container.node.to_string();
        shown.gpus = container.gpus.iter().collect();
        shown.simulated = container.simulated;
        // Once a grant has ended, nothing should be started on its GPUs.
        if let Some(access) = access.filter(|_| allocation.state == State::Granted) {
            let devices = devices(container, first_rank);
            let clique = [
                (env::URL, access.url.to_owned()),
                (env::CLIQUE, allocation.id.to_string()),
                (env::CLIQUE_SIZE, size.to_string()),
            ];
            let secret = access.secret.map(|secret| (env::CLIQUE_SECRET, secret.to_owned()));
            let weights = cluster.solver(&container.node).map(|solver| {
                (env::LINK_WEIGHTS, devices.link_weights(|a, b| solver.weight(a, b)))
            });
            let variables =
                devices.variables().into_iter().chain(clique).chain(secret).chain(weights);
            shown.env = variables.map(|(name, value)| (name.to_owned(), value)).collect();
        }
        all.push(shown);
    }
    all
}

/// The view with why a grant is where it is, and without what would start a job.
pub(crate) fn explained(ledger: &Ledger, allocation: &Allocation) -> wire::Allocation {
    let mut view = view(ledger, allocation, None);
    if let Some(account) = ledger.cluster.account_of(allocation) {
        view.explanation = Some(account.summary);
        view.runner_up = account.runner_up.map(|rival| {
            let mut shown = wire::RunnerUp::default();
            (shown.place, shown.gpus) = (rival.place, rival.gpus.map(|gpus| gpus.iter().collect()));
            (shown.cost, shown.lost_because) = (rival.cost, rival.because.into());
            shown
        });
    }
    view
}

/// One rank for each GPU. The grant tells ranks this size, and the rendezvous holds them to it.
pub(crate) fn clique_size(allocation: &Allocation) -> usize {
    allocation.containers.iter().map(|container| container.gpus.len()).sum()
}

fn devices(container: &Container, first_rank: usize) -> env::Devices {
    let mut devices = env::Devices::default();
    devices.gpus = container.gpus.iter().collect();
    devices.ring = if container.ring.is_empty() { &devices.gpus } else { &container.ring }.clone();
    (devices.uuids, devices.simulated, devices.first_rank) =
        (container.uuids.clone(), container.simulated, first_rank);
    devices
}
