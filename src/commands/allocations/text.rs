//! An allocation in words.

use tightknit_client::{Allocation, Container, RunnerUp};
use tightknit_topology::shared::aligned;

use crate::failure::Failure;
use crate::output::{self, Format, counted, gpu_list, word};

/// JSON lists them all.
const MAX_LISTED_CONTAINERS: usize = 32;

pub(super) fn show(allocation: &Allocation, format: Format) -> Result<(), Failure> {
    match format {
        Format::Table => output::print(facts(allocation)),
        Format::Json => output::json(allocation),
    }
}

fn facts(allocation: &Allocation) -> String {
    let Allocation { id, containers, .. } = allocation;
    let owner = allocation.user.as_ref().map(|user| format!(", user {user}")).unwrap_or_default();
    let cost = |cost| match (allocation.ideal_cost, allocation.lower_bound) {
        (Some(ideal), Some(bound)) => {
            format!("{cost}, ideal {ideal}; the best there was costs at least {bound}")
        }
        (Some(ideal), None) => format!("{cost}, ideal {ideal}"),
        (None, _) => format!("{cost}"),
    };
    let mut listed = Vec::from_iter(containers.iter().take(MAX_LISTED_CONTAINERS).map(container));
    if containers.len() > listed.len() {
        listed.push(format!("and {} more", containers.len() - listed.len()));
    }
    let containers = listed
        .into_iter()
        .enumerate()
        .map(|(at, text)| (if at == 0 { "Where" } else { "" }, Some(text)));
    let facts = [
        (
            "Allocation",
            Some(if id.is_empty() { "none; this is a dry run".into() } else { id.clone() }),
        ),
        ("State", Some(word(allocation.state))),
        ("Queue", Some(format!("{}, priority {}{owner}", allocation.queue, allocation.priority))),
        ("Pods", pods(allocation)),
        ("Lease", allocation.ttl_seconds.map(|seconds| format!("{seconds} s"))),
        ("GPUs", Some(gpu_count(allocation))),
        ("Level", allocation.level.clone()),
        ("Cost", allocation.cost.map(cost)),
    ];
    let reasons = [
        ("In line", allocation.position.map(|position| format!("number {position}"))),
        ("Reason", allocation.reason.clone()),
        ("Faults", Some(allocation.faults.join("; ")).filter(|faults| !faults.is_empty())),
        ("Why here", allocation.explanation.clone()),
        ("Runner-up", allocation.runner_up.as_ref().map(runner_up)),
    ];
    let rows = facts.into_iter().chain(containers).chain(reasons);
    aligned(&Vec::from_iter(rows.filter_map(|(name, value)| Some(vec![name.into(), value?]))))
}

pub(super) fn pods(allocation: &Allocation) -> Option<String> {
    let (first, rest) = allocation.pods.split_first()?;
    Some(if rest.is_empty() {
        first.name.clone()
    } else {
        format!("{} and {} more", first.name, rest.len())
    })
}

pub(super) fn gpu_count(allocation: &Allocation) -> String {
    let is_simulated = allocation.containers.iter().any(|container| container.simulated);
    format!("{}{}", allocation.total_gpus, if is_simulated { " simulated" } else { "" })
}

pub(super) fn place(allocation: &Allocation) -> String {
    match (allocation.containers.as_slice(), allocation.position) {
        (_, Some(position)) => format!("number {position} in line"),
        ([only], _) => container(only),
        (several, _) => {
            format!(
                "{} in {}",
                counted(several.len(), "container"),
                allocation.place.as_deref().unwrap_or("the cluster")
            )
        }
    }
}

pub(super) fn place_in_line(allocation: &Allocation) -> String {
    format!("{}: {}", place(allocation), allocation.reason.as_deref().unwrap_or_default())
}

fn container(container: &Container) -> String {
    format!("{}:{}", container.node, gpu_list(&container.gpus))
}

fn runner_up(RunnerUp { place, gpus, cost, lost_because, .. }: &RunnerUp) -> String {
    let gpus = gpus.as_ref().map(|gpus| format!(":{}", gpu_list(gpus))).unwrap_or_default();
    format!("{place}{gpus} at cost {cost}; {lost_because}")
}
