//! Prints nodes, their tenants and their findings, as tables or as JSON.

use std::collections::BTreeMap;
use std::fmt::Display;

use serde_json::json;
use tightknit_client::{Node, NodeFinding, NodeState, Owner};
use tightknit_scheduler::Policy;
use tightknit_scheduler::shared::VersusIdeal;

use crate::args::{format_span, now_ms};
use crate::failure::Failure;
use crate::output::{self, Format, gpu_list, json_name};

const NODE_HEADINGS: [&str; 14] = [
    "NODE",
    "STATE",
    "GPUS",
    "FREE",
    "RESERVED",
    "FREE CORES",
    "FREE MIB",
    "JOBS",
    "OWNER",
    "MODEL",
    "DOMAINS",
    "LABELS",
    "AGENT",
    "NOTE",
];
const FINDING_HEADINGS: [&str; 3] = ["NODE", "SEVERITY", "FINDING"];
const TENANT_HEADINGS: [&str; 4] = ["NODE", "TENANT", "GPUS", "COST"];

pub(super) fn print_nodes(nodes: &[Node], format: Format) -> Result<(), Failure> {
    match format {
        Format::Json => output::json(&json!({"items": nodes})),
        Format::Table if nodes.is_empty() => {
            output::line("No node is registered. Add one with `tightknit nodes add NAME [FILE]`.")
        }
        Format::Table => output::print(output::table(NODE_HEADINGS, nodes.iter().map(node_row))),
    }
}

fn node_row(node: &Node) -> [String; 14] {
    let simulated = if node.simulated { " simulated" } else { "" };
    let reserved = if node.reserved.is_empty() { String::new() } else { gpu_list(&node.reserved) };
    let is_owned_by_service = node.owner == Owner::Service;
    let jobs = if is_owned_by_service { node.allocations.len() } else { node.tenants.len() };
    let owner = if is_owned_by_service { String::new() } else { json_name(node.owner) };
    let labels: Vec<String> =
        node.labels.iter().map(|(name, value)| format!("{name}={value}")).collect();
    let agent = match &node.agent {
        Some(state) if node.launcher => format!("{state}, launches"),
        Some(state) => state.clone(),
        None => String::new(),
    };
    [
        node.name.clone(),
        state(node),
        format!("{}{simulated}", node.gpu_count),
        gpu_list(&node.free),
        reserved,
        free_of(node.free_cpus, node.cpus),
        free_of(node.free_host_memory_mib, node.host_memory_mib),
        jobs.to_string(),
        owner,
        node.models.join(", "),
        node.domains.join(" < "),
        labels.join(","),
        agent,
        notes(node).join("; "),
    ]
}

/// Such as `12/64`, or nothing if the node's amount is unknown.
fn free_of<T: Display>(free: Option<T>, total: Option<T>) -> String {
    free.zip(total).map(|(free, total)| format!("{free}/{total}")).unwrap_or_default()
}

/// A node whose agent is silent takes no jobs, so it is not shown as open.
fn state(node: &Node) -> String {
    match (node.state, node.agent.as_deref()) {
        (NodeState::Open, Some("silent")) => "silent".into(),
        (state, Some("silent")) => format!("{},silent", json_name(state)),
        (state, _) => json_name(state),
    }
}

/// The operator's note, whatever keeps GPUs from being granted, and the idle ones.
fn notes(node: &Node) -> Vec<String> {
    let mut notes = Vec::new();
    if let Some(note) = &node.note {
        notes.push(note.clone());
    }
    if node.unconfirmed {
        notes.push("unconfirmed since a restore".into());
    }
    if let Some(reason) = &node.no_limits {
        notes.push(format!("limits are not enforced: {reason}"));
    }
    for fault in &node.faults {
        notes.push(format!("GPU {} is faulty: {}", fault.gpu, fault.reason));
    }
    notes.extend(slow_notes(node));
    if node.doctor_faults > 0 {
        notes.push(format!("`doctor` finds {}", output::counted(node.doctor_faults, "fault")));
    }
    if !node.busy.is_empty() {
        notes.push(format!("busy outside any allocation: {}", gpu_list(&node.busy)));
    }
    if !node.held_back.is_empty() {
        notes.push(format!("not yet reported idle: {}", gpu_list(&node.held_back)));
    }
    if !node.idle.is_empty() {
        notes.push(format!("held but doing no work: {}", gpu_list(&node.idle)));
    }
    for sliced in &node.sliced {
        notes.push(format!("{} of GPU {} is booked", sliced.booked, sliced.gpu));
    }
    notes.extend(mig_notes(node));
    notes
}

/// The faulty MIG instances, and how many of each profile are free.
fn mig_notes(node: &Node) -> Vec<String> {
    let mut notes = Vec::new();
    let mut free_and_all = BTreeMap::<&str, (usize, usize)>::new();
    for instance in &node.mig_instances {
        if let Some(fault) = &instance.fault {
            notes.push(format!("{} is faulty: {fault}", instance.uuid));
        }
        let is_in_use = instance.allocation.is_some() || instance.busy || instance.held_back;
        let (free, all) = free_and_all.entry(&instance.profile).or_default();
        *free += usize::from(!is_in_use && instance.fault.is_none());
        *all += 1;
    }
    for (profile, (free, all)) in free_and_all {
        notes.push(format!("{free} of {all} MIG {profile} free"));
    }
    notes
}

/// The links that were measured slow, with their figures' age, and a test that failed.
pub fn slow_notes(node: &Node) -> Vec<String> {
    let Some(measured) = &node.measured else { return Vec::new() };
    let mut notes = Vec::new();
    for (lead, speed) in [
        ("slow between its GPUs", &measured.gpus),
        ("slow to other nodes", &measured.network),
        ("slow rack uplink", &measured.uplink),
    ] {
        let Some(speed) = speed.as_ref().filter(|speed| speed.slow) else { continue };
        let median = u64::from(speed.median.unwrap_or(0).max(1));
        let percent = 100 * u64::from(speed.kilobytes_per_second) / median;
        let age = format_span(now_ms().saturating_sub(speed.measured_ms));
        notes.push(format!("{lead} ({percent} % of the median, {age} ago)"));
    }
    notes.extend(measured.problem.iter().map(|problem| format!("not measured: {problem}")));
    notes
}

pub(super) fn print_findings(findings: &[NodeFinding], format: Format) -> Result<(), Failure> {
    let row = |finding: &NodeFinding| {
        let simulated = if finding.simulated { " (simulated)" } else { "" };
        [format!("{}{simulated}", finding.node), finding.severity.clone(), finding.summary.clone()]
    };
    match format {
        Format::Json => output::json(&json!({"items": findings})),
        Format::Table if findings.is_empty() => output::line(
            "No node's topology has a finding. `tightknit doctor --service URL` also shows\n\
             faulty GPUs and slow links.",
        ),
        Format::Table => output::print(output::table(FINDING_HEADINGS, findings.iter().map(row))),
    }
}

/// Prints the pods and YARN containers that have GPUs.
pub(super) fn print_tenants(nodes: &[Node], format: Format) -> Result<(), Failure> {
    match format {
        Format::Json => output::json(&json!({"items": tenant_objects(nodes)})),
        Format::Table if nodes.iter().all(|node| node.tenants.is_empty()) => {
            output::line("No pod or YARN container has GPUs.")
        }
        Format::Table => output::print(output::table(TENANT_HEADINGS, tenant_rows(nodes))),
    }
}

/// Each tenant's JSON, with its node's name added.
fn tenant_objects(nodes: &[Node]) -> Vec<serde_json::Value> {
    let mut objects = Vec::new();
    for node in nodes {
        for tenant in &node.tenants {
            let mut object = json!(tenant);
            object["node"] = json!(node.name);
            objects.push(object);
        }
    }
    objects
}

fn tenant_rows(nodes: &[Node]) -> Vec<[String; 4]> {
    let mut rows = Vec::new();
    for node in nodes {
        for tenant in &node.tenants {
            rows.push([
                node.name.clone(),
                tenant.name.clone(),
                gpu_list(&tenant.gpus),
                VersusIdeal::by_cost(tenant.cost, tenant.ideal_cost, Policy::Pack).to_string(),
            ]);
        }
    }
    rows
}
