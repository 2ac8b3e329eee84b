//! Describes an allocation in words.

use tightknit_client::{Allocation, Container, Decimal, RunnerUp, Victim};

use crate::args::{format_span, format_time, now_ms};
use crate::facts::Facts;
use crate::failure::Failure;
use crate::output::{self, Format, counted, json_name, node_and_gpus};

pub(crate) fn print(allocation: &Allocation, format: Format) -> Result<(), Failure> {
    match format {
        Format::Table => output::print(fact_table(allocation)),
        Format::Json => output::json(allocation),
    }
}

fn fact_table(allocation: &Allocation) -> String {
    let mut facts = Facts::default();
    let id = if allocation.id.is_empty() { "none; this is a dry run" } else { &allocation.id };
    facts.add("Allocation", id);
    facts.add_if_known("Job", job(allocation));
    facts.add("State", json_name(allocation.state));
    facts.add_if_known("Cause", allocation.cause.as_ref());
    facts.add(
        "Queue",
        queue_and_user(&allocation.queue, allocation.priority, allocation.user.as_deref()),
    );
    facts.add_if_known("Pods", pods(allocation));
    facts.add_if_known("Lease", allocation.ttl_seconds.map(|seconds| format!("{seconds} s")));
    facts.add_if_known(
        "Run limit",
        allocation.max_run_seconds.map(|seconds| format!("{seconds} s")),
    );
    facts.add("GPUs", gpu_count(allocation));
    facts.add_if_known("Each container", amounts(allocation));
    facts.add_if_known("Utilization", utilization(allocation));
    facts.add_if_known("Level", allocation.level.as_ref());
    facts.add_if_known("Cost", cost_and_proof(allocation));
    facts.add_if_known("Limit", allocation.limited_by.as_ref());
    facts.add_list("Where", &allocation.containers, container);
    facts.add_if_known("In line", allocation.position.map(|position| format!("number {position}")));
    facts.add_if_known("Expected start", allocation.expected_start_ms.map(expected_start));
    facts.add_if_known("Reason", allocation.reason.as_ref());
    if let Some(preemption) = &allocation.would_preempt {
        facts.add_list("Would preempt", &preemption.victims, victim);
        facts.add_list("Would run on", &preemption.containers, container);
    }
    if !allocation.faults.is_empty() {
        facts.add("Faults", allocation.faults.join("; "));
    }
    facts.add_if_known("Why here", allocation.explanation.as_ref());
    facts.add_if_known("Runner-up", allocation.runner_up.as_ref().map(runner_up));
    facts.to_string()
}

pub(crate) fn expected_start(start_ms: u64) -> String {
    format!("{}, in {}", format_time(start_ms), format_span(start_ms.saturating_sub(now_ms())))
}

pub(crate) fn utilization(allocation: &Allocation) -> Option<String> {
    let percent = allocation.utilization_percent?;
    Some(match idleness(allocation) {
        Some(idleness) => format!("{percent}%, {idleness}"),
        None => format!("{percent}%"),
    })
}

/// `None` unless some of the allocation's GPUs are idle.
pub(crate) fn idleness(allocation: &Allocation) -> Option<String> {
    let idle_gpus = allocation.idle_gpus.filter(|&count| count > 0)?;
    if idle_gpus < allocation.total_gpus {
        return Some(format!("{idle_gpus} of {} GPUs idle", allocation.total_gpus));
    }
    Some(format!("idle for {}", format_span(1000 * allocation.idle_seconds?)))
}

pub(crate) fn queue_and_user(queue: &str, priority: i32, user: Option<&str>) -> String {
    let mut text = format!("{queue}, priority {priority}");
    if let Some(user) = user {
        text += &format!(", user {user}");
    }
    text
}

/// The grant beside the ideal. An older service, or a grant that was stored without its ideal, gives
/// only the bare cost.
fn cost(allocation: &Allocation) -> Option<String> {
    allocation.versus_ideal.clone().or(allocation.cost.map(|cost| cost.to_string()))
}

fn cost_and_proof(allocation: &Allocation) -> Option<String> {
    let mut text = cost(allocation)?;
    if allocation.optimal == Some(false) {
        text += ", not proven the best of what was free";
    }
    Some(text)
}

pub(crate) fn container(container: &Container) -> String {
    let gpus = place(container);
    if container.nics.is_empty() {
        return gpus;
    }
    format!("{gpus} via {}", container.nics.join(","))
}

/// A container's node with its GPUs, or its part of one.
pub(crate) fn place(container: &Container) -> String {
    let gpus = node_and_gpus(&container.node, &container.gpus);
    match (&container.mig_uuid, container.gpu_fraction) {
        (Some(uuid), _) => format!("{gpus} ({uuid})"),
        (None, Some(fraction)) => format!("{gpus} ({fraction})"),
        (None, None) if container.gpus.is_empty() => container.node.clone(),
        (None, None) => gpus,
    }
}

/// The cores and host memory of each container, if it books any.
fn amounts(allocation: &Allocation) -> Option<String> {
    let noun = |cpus: Decimal| if cpus.get() == 1.0 { "core" } else { "cores" };
    let cores = allocation.cpus.map(|cpus| format!("{cpus} {}", noun(cpus)));
    let memory = allocation.host_memory_mib.map(|mib| format!("{mib} MiB of host memory"));
    cores.into_iter().chain(memory).reduce(|cores, memory| format!("{cores}, {memory}"))
}

fn victim(victim: &Victim) -> String {
    let owner = queue_and_user(&victim.queue, victim.priority, victim.user.as_deref());
    format!("{} ({} in queue {owner})", victim.id, counted(victim.total_gpus, "GPU"))
}

fn runner_up(runner_up: &RunnerUp) -> String {
    let location = match &runner_up.gpus {
        Some(gpus) => node_and_gpus(&runner_up.place, gpus),
        None => runner_up.place.clone(),
    };
    let cost = runner_up.versus_ideal.clone().unwrap_or_else(|| format!("cost {}", runner_up.cost));
    format!("{location} ({cost}); {}", runner_up.lost_because)
}

/// The id and the name of the job whose attempt the allocation is.
pub(super) fn job(allocation: &Allocation) -> Option<String> {
    let id = allocation.job.as_ref()?;
    Some(match &allocation.job_name {
        Some(name) => format!("{id} ({name})"),
        None => id.clone(),
    })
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
    let slice =
        slice_size(allocation.gpu_fraction, allocation.gpu_memory_mib, allocation.mig.as_deref());
    gpu_amount(allocation.total_gpus, slice, is_simulated)
}

/// The part of a GPU that each container asks for, if it asks for a part.
pub(crate) fn slice_size(
    fraction: Option<Decimal>,
    memory_mib: Option<u32>,
    mig_profile: Option<&str>,
) -> Option<String> {
    let fraction = fraction.map(|fraction| fraction.to_string());
    let memory = memory_mib.map(|mib| format!("{mib} MiB"));
    fraction.or(memory).or(mig_profile.map(String::from))
}

/// So many whole GPUs, or so many slices of this size, as in `2 × 0.5 simulated`.
pub(crate) fn gpu_amount(count: usize, slice: Option<String>, is_simulated: bool) -> String {
    let suffix = if is_simulated { " simulated" } else { "" };
    match (slice, count) {
        (None, count) => format!("{count}{suffix}"),
        (Some(slice), 1) => format!("{slice}{suffix}"),
        (Some(slice), count) => format!("{count} × {slice}{suffix}"),
    }
}

/// Where the allocation is, in a few words: its position in the queue, or its nodes.
pub(crate) fn location(allocation: &Allocation) -> String {
    if let Some(position) = allocation.position {
        return format!("number {position} in line");
    }
    if let [only] = allocation.containers.as_slice() {
        return place(only);
    }
    let containers = counted(allocation.containers.len(), "container");
    let domain = allocation.place.as_deref().unwrap_or("the cluster");
    format!("{containers} in {domain}")
}
