//! Converts an agent's capabilities to the form in which the core keeps them, and back.
//!
//! The core keeps `None` for the baseline, so that the record of such an agent stays as release
//! 0.1.0 wrote it.

use std::collections::BTreeSet;

use tightknit_client::shared::Capabilities;
use tightknit_scheduler::cluster::Agent;

pub(crate) fn to_core(capabilities: Capabilities) -> Option<BTreeSet<String>> {
    if capabilities == Capabilities::baseline() { None } else { Some(capabilities.into_names()) }
}

pub(crate) fn of_agent(agent: &Agent) -> Capabilities {
    match &agent.capabilities {
        Some(names) => Capabilities::from_names(names.iter().map(String::as_str)),
        None => Capabilities::baseline(),
    }
}
