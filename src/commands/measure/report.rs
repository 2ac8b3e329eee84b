//! A cluster's measurement in words.

use std::collections::BTreeSet;

use tightknit_client::{Figure, MeasuredNode, MeasuredRack, Measurement, Verdict};
use tightknit_scheduler::shared::listed;

use super::gigabytes;
use crate::output::{self, counted};

pub(super) const NODE_HEADINGS: [&str; 6] =
    ["NODE", "RACK", "KIND", "WITHIN GB/s", "BETWEEN GB/s", "VERDICT"];
pub(super) const RACK_HEADINGS: [&str; 3] = ["RACK", "UPLINK GB/s", "VERDICT"];

pub(super) fn text(measurement: &Measurement) -> String {
    let mut sections = Vec::new();
    if !measurement.nodes.is_empty() {
        sections.push(output::table(NODE_HEADINGS, measurement.nodes.iter().map(node_row)));
    }
    if !measurement.racks.is_empty() {
        sections.push(output::table(RACK_HEADINGS, measurement.racks.iter().map(rack_row)));
    }
    sections.push(summary(measurement).join("\n") + "\n");
    sections.join("\n")
}

pub(super) fn node_row(node: &MeasuredNode) -> [String; 6] {
    [
        node.name.clone(),
        node.rack.clone().unwrap_or_default(),
        node.kind.clone(),
        figure(&node.gpus),
        figure(&node.network),
        node_verdict(node),
    ]
}

pub(super) fn rack_row(rack: &MeasuredRack) -> [String; 3] {
    let verdict = match rack.uplink.verdict {
        Verdict::Slow => "SLOW uplink",
        Verdict::TooFew if rack.slower_than_within => {
            "slower than within a rack, and too few racks to tell whose uplink it is"
        }
        other => words(other),
    };
    [rack.name.clone(), figure(&rack.uplink), verdict.into()]
}

/// A figure as a share of its median.
pub(super) fn share(figure: &Figure) -> Option<f64> {
    Some(f64::from(figure.kilobytes_per_second?) / f64::from(figure.median?.max(1)))
}

/// As in `11.50 (48 %)`.
fn figure(figure: &Figure) -> String {
    let speed = figure.kilobytes_per_second.map(gigabytes).unwrap_or_default();
    match share(figure) {
        Some(share) => format!("{speed} ({:.0} %)", 100.0 * share),
        None => speed,
    }
}

fn words(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Fine => "fine",
        Verdict::Slow => "SLOW",
        Verdict::Unconfirmed => "low, but not confirmed",
        Verdict::TooFew => "too few to judge",
        Verdict::Failed => "test failed",
        _ => "not measured",
    }
}

/// The gravest of a node's two verdicts.
fn gravest(node: &MeasuredNode) -> Verdict {
    use Verdict::{Failed, Fine, Slow, TooFew, Unconfirmed, Untested};
    let own = [node.gpus.verdict, node.network.verdict];
    let mut in_order = [Slow, Failed, Unconfirmed, TooFew, Fine].into_iter();
    in_order.find(|verdict| own.contains(verdict)).unwrap_or(Untested)
}

fn node_verdict(node: &MeasuredNode) -> String {
    let mut text = match (node.gpus.verdict, node.network.verdict) {
        (Verdict::Slow, Verdict::Slow) => "SLOW within and between",
        (Verdict::Slow, _) => "SLOW between its GPUs",
        (_, Verdict::Slow) => "SLOW to other nodes",
        _ => words(gravest(node)),
    }
    .to_owned();
    if let Some(problem) = &node.problem {
        text += &format!(": {problem}");
    }
    if node.slow && gravest(node) != Verdict::Slow {
        text += "; still marked slow";
    }
    text
}

/// The findings, a sentence each.
pub(super) fn summary(measurement: &Measurement) -> Vec<String> {
    let nodes = &measurement.nodes;
    let with = |verdict| Vec::from_iter(nodes.iter().filter(|node| gravest(node) == verdict));
    let names = |nodes: &[&MeasuredNode]| listed(nodes.iter().map(|node| &node.name));
    let measured = Vec::from_iter(nodes.iter().filter(|node| gravest(node) != Verdict::Untested));
    if measured.is_empty() {
        return vec![
            "No node was measured. It takes two idle GPUs, and agents that start ranks.".into(),
        ];
    }

    let carrier = |node: &&MeasuredNode| {
        if node.simulated { "host memory, on simulated GPUs" } else { "NCCL" }
    };
    let carriers = Vec::from_iter(BTreeSet::from_iter(measured.iter().map(carrier)));
    let mut lines = vec![format!(
        "Measured {} of {} in {}, over {}. Percentages are of the median of each kind.",
        measured.len(),
        counted(nodes.len(), "node"),
        counted(measurement.rounds, "round"),
        carriers.join(" and "),
    )];
    let slow = Vec::from_iter(nodes.iter().filter(|node| node.slow));
    if !slow.is_empty() {
        lines.push(format!("Slow, and now taken last: {}.", names(&slow)));
    } else if !with(Verdict::Fine).is_empty() {
        lines.push("No node is slow.".into());
    }
    let slow_racks = Vec::from_iter(measurement.racks.iter().filter(|rack| rack.slow));
    if !slow_racks.is_empty() {
        lines.push(format!("Slow uplinks: {}.", listed(slow_racks.iter().map(|rack| &rack.name))));
    }
    for (verdict, lead) in [
        (Verdict::Failed, "Tests failed or hung on"),
        (Verdict::Unconfirmed, "No repeat could confirm the low figures of"),
        (Verdict::TooFew, "It takes three nodes of a kind, so there are too few to judge"),
    ] {
        let concerned = with(verdict);
        if !concerned.is_empty() {
            lines.push(format!("{lead} {}.", names(&concerned)));
        }
    }
    lines
}
