//! Describes an allocation in words.

use tightknit_client::{Allocation, Container, RunnerUp};
use tightknit_topology::shared::aligned;

use crate::failure::Failure;
use crate::output::{self, Format, counted, json_name, node_and_gpus};

/// The table lists this many containers and counts the rest. JSON lists them all.
const MAX_LISTED_CONTAINERS: usize = 32;

pub(super) fn print(allocation: &Allocation, format: Format) -> Result<(), Failure> {
    match format {
        Format::Table => output::print(fact_table(allocation)),
        Format::Json => output::json(allocation),
    }
}

/// Rows of a heading and a value.
#[derive(Default)]
struct Facts {
    rows: Vec<Vec<String>>,
}

impl Facts {
    fn add(&mut self, heading: &str, value: impl Into<String>) {
        self.rows.push(vec![heading.into(), value.into()]);
    }

    fn add_if_known(&mut self, heading: &str, value: Option<impl Into<String>>) {
        if let Some(value) = value {
            self.add(heading, value);
        }
    }
}

fn fact_table(allocation: &Allocation) -> String {
    let mut facts = Facts::default();
    let id = if allocation.id.is_empty() { "none; this is a dry run" } else { &allocation.id };
    facts.add("Allocation", id);
    facts.add("State", json_name(allocation.state));
    facts.add("Queue", queue_and_user(allocation));
    facts.add_if_known("Pods", pods(allocation));
    facts.add_if_known("Lease", allocation.ttl_seconds.map(|seconds| format!("{seconds} s")));
    facts.add("GPUs", gpu_count(allocation));
    facts.add_if_known("Level", allocation.level.as_ref());
    facts.add_if_known("Cost", cost(allocation));
    for (index, line) in container_lines(&allocation.containers).into_iter().enumerate() {
        facts.add(if index == 0 { "Where" } else { "" }, line);
    }
    facts.add_if_known("In line", allocation.position.map(|position| format!("number {position}")));
    facts.add_if_known("Reason", allocation.reason.as_ref());
    if !allocation.faults.is_empty() {
        facts.add("Faults", allocation.faults.join("; "));
    }
    facts.add_if_known("Why here", allocation.explanation.as_ref());
    facts.add_if_known("Runner-up", allocation.runner_up.as_ref().map(runner_up));
    aligned(&facts.rows)
}

fn queue_and_user(allocation: &Allocation) -> String {
    let mut text = format!("{}, priority {}", allocation.queue, allocation.priority);
    if let Some(user) = &allocation.user {
        text += &format!(", user {user}");
    }
    text
}

fn cost(allocation: &Allocation) -> Option<String> {
    let mut text = allocation.cost?.to_string();
    if let Some(ideal) = allocation.ideal_cost {
        text += &format!(", ideal {ideal}");
        if let Some(bound) = allocation.lower_bound {
            text += &format!("; the best there was costs at least {bound}");
        }
    }
    Some(text)
}

fn container_lines(containers: &[Container]) -> Vec<String> {
    let mut lines = Vec::new();
    for container in containers.iter().take(MAX_LISTED_CONTAINERS) {
        lines.push(node_and_gpus(&container.node, &container.gpus));
    }
    if containers.len() > MAX_LISTED_CONTAINERS {
        lines.push(format!("and {} more", containers.len() - MAX_LISTED_CONTAINERS));
    }
    lines
}

fn runner_up(runner_up: &RunnerUp) -> String {
    let location = match &runner_up.gpus {
        Some(gpus) => node_and_gpus(&runner_up.place, gpus),
        None => runner_up.place.clone(),
    };
    format!("{location} at cost {}; {}", runner_up.cost, runner_up.lost_because)
}

/// The first pod's name and a count of the others. `None` unless the allocation is a gang of pods.
pub(super) fn pods(allocation: &Allocation) -> Option<String> {
    let (first, others) = allocation.pods.split_first()?;
    if others.is_empty() {
        return Some(first.name.clone());
    }
    Some(format!("{} and {} more", first.name, others.len()))
}

pub(super) fn gpu_count(allocation: &Allocation) -> String {
    let is_simulated = allocation.containers.iter().any(|container| container.simulated);
    let suffix = if is_simulated { " simulated" } else { "" };
    format!("{}{suffix}", allocation.total_gpus)
}

/// Where the allocation is, in a few words: its position in the queue, or its nodes.
pub(super) fn location(allocation: &Allocation) -> String {
    if let Some(position) = allocation.position {
        return format!("number {position} in line");
    }
    if let [only] = allocation.containers.as_slice() {
        return node_and_gpus(&only.node, &only.gpus);
    }
    let containers = counted(allocation.containers.len(), "container");
    let domain = allocation.place.as_deref().unwrap_or("the cluster");
    format!("{containers} in {domain}")
}
