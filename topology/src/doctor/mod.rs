//! What is wrong with a node, each finding with its evidence, its cost and its fix.

mod against;
mod driver;
mod finding;
mod links;
mod pcie;
mod twins;

pub use finding::{Check, Finding, Severity};

use crate::device::Withheld;
use crate::read::Reading;

impl Reading {
    /// Examines the node, faults first. With a known-good `reference`, whatever falls short of it
    /// is a fault, and an oddity that it shares is only advice.
    pub fn diagnose(&self, reference: Option<&Self>) -> Vec<Finding> {
        let mut findings = examine(self);
        if let Some(reference) = reference {
            let accepted = examine(reference);
            for finding in &mut findings {
                if accepted.contains(finding) {
                    finding.severity = Severity::Advice;
                }
            }
            findings.extend(against::compare(&self.topology, &reference.topology));
        }
        findings.sort_by_key(|finding| finding.severity);
        findings
    }
}

/// Runs the checks that need no other node.
fn examine(reading: &Reading) -> Vec<Finding> {
    let node = &reading.topology;
    let mut findings = Vec::new();
    findings.extend(driver::withheld(node, Withheld::Lost));
    findings.extend(driver::faults(reading));
    findings.extend(links::asymmetric(reading));
    findings.extend(pcie::p2p_off(reading));
    findings.extend(pcie::p2p_slower_than_off(reading));
    findings.extend(pcie::p2p_unknown(node));
    findings.extend(links::slow_links(node));
    findings.extend(pcie::narrow_links(reading));
    findings.extend(driver::withheld(node, Withheld::Mig));
    findings.extend(driver::no_imex_channel(reading));
    findings.extend(driver::processes_unlisted(reading));
    findings.extend(pcie::far_from_nics(node));
    findings.extend(links::fewer_nvlinks(node));
    findings
}
