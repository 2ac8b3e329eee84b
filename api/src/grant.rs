//! An allocation as callers see it, with the environment that each container needs.

use tightknit_client::{self as wire, env};
use tightknit_scheduler::cluster::{Allocation, Cluster, Container, State};

/// How the allocation's ranks reach their clique. Lists leave the secret out.
pub(crate) struct Access<'a> {
    pub url: &'a str,
    pub secret: Option<&'a str>,
}

pub(crate) fn view(
    cluster: &Cluster,
    allocation: &Allocation,
    access: &Access,
    reason: Option<String>,
) -> wire::Allocation {
    let containers = &allocation.containers;
    let mut view = wire::Allocation::default();
    view.id = allocation.id.to_string();
    view.state = match allocation.state {
        State::Queued => wire::State::Queued,
        State::Granted => wire::State::Granted,
        State::Expired => wire::State::Expired,
        State::Released => wire::State::Released,
        _ => wire::State::Unknown,
    };
    view.reason = reason;
    if !containers.is_empty() {
        let optimal = containers.iter().all(|container| container.optimal);
        view.cost = Some(containers.iter().map(|container| container.cost).sum());
        view.optimal = Some(optimal);
        view.lower_bound =
            (!optimal).then(|| containers.iter().map(|container| container.lower_bound).sum());
    }

    let size = clique_size(allocation);
    let mut first_rank = 0;
    // A repeated request must not show GPUs that another job may hold by now.
    for container in containers.iter().filter(|_| allocation.state != State::Released) {
        let mut shown = wire::Container::default();
        shown.node = container.node.to_string();
        shown.gpus = container.gpus.iter().collect();
        shown.simulated = container.simulated;
        // Once a grant has ended, nothing should be started on its GPUs.
        if allocation.state == State::Granted {
            let devices = devices(container, first_rank);
            let clique = [
                (env::URL, access.url.to_owned()),
                (env::CLIQUE, view.id.clone()),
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
        first_rank += container.gpus.len();
        view.containers.push(shown);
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
