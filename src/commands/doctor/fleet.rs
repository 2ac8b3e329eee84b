//! `tightknit doctor --service`: examines every node, alone and beside the majority of its kind.

use std::collections::BTreeMap;

use serde::Serialize;
use tightknit_client::shared::all_pages;
use tightknit_client::{Client, Error, Node};
use tightknit_topology::{Finding, LinkType, Reading, Severity, Topology};

use super::finding_text;
use crate::commands::nodes::slow_notes;
use crate::failure::Failure;
use crate::output::{self, Format, counted};

/// With fewer nodes of a kind, there is no majority to speak of.
const MIN_NODES_OF_KIND: usize = 3;

#[derive(Serialize)]
struct Report {
    faults: usize,
    nodes: Vec<NodeReport>,
}

#[derive(Serialize)]
struct NodeReport {
    name: String,
    simulated: bool,
    slow: bool,
    /// The node that stood for the majority.
    compared_with: Option<String>,
    /// What the agent reports, and what measuring has found. Each counts as a fault.
    reported: Vec<String>,
    findings: Vec<Finding>,
}

pub(super) fn examine(client: &Client, format: Format) -> Result<(), Failure> {
    let nodes = read_nodes(client)?;
    let mut kinds = BTreeMap::<_, Vec<&(Node, Reading)>>::new();
    for entry in &nodes {
        kinds.entry((entry.0.simulated, &entry.0.models)).or_default().push(entry);
    }
    let majorities = BTreeMap::from_iter(kinds.iter().map(|(kind, all)| (*kind, majority(all))));

    let mut report = Report { faults: 0, nodes: Vec::new() };
    for (node, reading) in &nodes {
        let reference = majorities[&(node.simulated, &node.models)];
        let reference =
            reference.filter(|(_, it)| Build::of(&it.topology) != Build::of(&reading.topology));
        let mut findings = reading.diagnose(None);
        if let Some((_, reference)) = reference {
            // A fault that the majority shares is still a fault, so only the comparison is taken.
            let mut compared = reading.diagnose(Some(reference));
            compared
                .retain(|finding| finding.check == tightknit_topology::Check::WorseThanReference);
            findings.splice(0..0, compared);
        }
        let gpu_faults =
            node.faults.iter().map(|it| format!("GPU {} is faulty: {}", it.gpu, it.reason));
        let reported = Vec::from_iter(gpu_faults.chain(slow_notes(node)));
        report.faults += reported.len();
        report.faults += findings.iter().filter(|it| it.severity == Severity::Fault).count();
        report.nodes.push(NodeReport {
            name: node.name.clone(),
            simulated: node.simulated,
            slow: node.slow,
            compared_with: reference.map(|(other, _)| other.name.clone()),
            reported,
            findings,
        });
    }

    match format {
        Format::Json => output::json(&report)?,
        Format::Table => output::print(report_text(&report))?,
    }
    if report.faults > 0 {
        return Err(Failure::failed(format!("the nodes have {}", counted(report.faults, "fault"))));
    }
    Ok(())
}

fn read_nodes(client: &Client) -> Result<Vec<(Node, Reading)>, Failure> {
    let nodes = all_pages(|cursor| {
        let page = client.nodes(cursor)?;
        Ok((page.items, page.next))
    })?;
    let mut read = Vec::new();
    for node in nodes {
        match client.topology(&node.name) {
            Ok(topology) => read.push((node, Reading::from(topology))),
            // The node has been removed meanwhile.
            Err(Error::Refused(problem)) if problem.status == 404 => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(read)
}

/// All of a node that should be the same throughout its kind.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Build {
    links: Vec<(LinkType, Option<bool>, u32)>,
    /// Each GPU's memory, PCIe lanes and PCIe generation, and its path to a NIC.
    gpus: Vec<([Option<u32>; 3], Option<LinkType>)>,
    nics: usize,
}

impl Build {
    fn of(node: &Topology) -> Self {
        let gpus = node.gpus().enumerate().map(|(index, gpu)| {
            ([gpu.memory_mib, gpu.pcie_width, gpu.pcie_generation], node.nearest_nic(index))
        });
        Self {
            links: node
                .links()
                .map(|(.., link)| (link.kind(), link.p2p(), link.weight()))
                .collect(),
            gpus: gpus.collect(),
            nics: node.nics().len(),
        }
    }
}

/// The first node of the build that over half of these nodes have.
fn majority<'a>(nodes: &[&'a (Node, Reading)]) -> Option<&'a (Node, Reading)> {
    let mut by_build = BTreeMap::<Build, Vec<&(Node, Reading)>>::new();
    for &entry in nodes {
        by_build.entry(Build::of(&entry.1.topology)).or_default().push(entry);
    }
    let most = by_build.into_values().max_by_key(Vec::len)?;
    (nodes.len() >= MIN_NODES_OF_KIND && 2 * most.len() > nodes.len()).then(|| most[0])
}

/// Nodes with the same findings share a section.
fn report_text(report: &Report) -> String {
    let mut sections = BTreeMap::<String, Vec<String>>::new();
    for node in &report.nodes {
        let mut text: String = node.reported.iter().map(|it| format!("FAULT   {it}\n\n")).collect();
        text.extend(node.findings.iter().map(finding_text));
        if text.is_empty() {
            continue;
        }
        if let Some(other) = &node.compared_with {
            text.insert_str(
                0,
                &format!("The reference is {other}, which is like most of its kind.\n"),
            );
        }
        let simulated = if node.simulated { " (simulated)" } else { "" };
        sections.entry(text).or_default().push(format!("{}{simulated}", node.name));
    }
    let mut text = String::new();
    for (findings, names) in sections {
        text += &format!("== {}\n{findings}", names.join(", "));
    }
    let summary = if report.faults == 0 { "sound".into() } else { counted(report.faults, "fault") };
    text + &format!("{}, {summary}.\n", counted(report.nodes.len(), "node"))
}
