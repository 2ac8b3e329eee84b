//! The commands that callers launch on allocations of their own, which are no jobs. An allocation
//! has at most one launch.

use std::collections::{BTreeMap, BTreeSet};

use tightknit_client::{Launch, Output, Outputs, Taken};
use tightknit_scheduler::cluster::{Allocation, AllocationId, Cluster, NodeName, Refusal, State};

use super::outbox::Outbox;
use super::output::OutputRelay;
use super::watchers::Topic;
use crate::convert::capabilities;
use crate::problem::Problem;
use crate::store::{Change, LaunchRecord};

pub(super) struct Launches {
    by_allocation: BTreeMap<AllocationId, ActiveLaunch>,
}

struct ActiveLaunch {
    record: LaunchRecord,
    output: OutputRelay,
    /// The nodes whose ranks have ended.
    exited: BTreeSet<NodeName>,
    /// The first exit code other than 0.
    first_failure: Option<u8>,
}

impl ActiveLaunch {
    fn new(record: LaunchRecord) -> Self {
        Self {
            record,
            output: OutputRelay::default(),
            exited: BTreeSet::new(),
            first_failure: None,
        }
    }

    fn runs_on(&self, node: &NodeName) -> bool {
        self.record.instances.contains_key(node)
    }
}

impl Launches {
    pub fn recover(records: Vec<(AllocationId, LaunchRecord)>) -> Self {
        let mut by_allocation = BTreeMap::new();
        for (id, record) in records {
            by_allocation.insert(id, ActiveLaunch::new(record));
        }
        Self { by_allocation }
    }

    pub fn record(&self, id: &AllocationId) -> Option<&LaunchRecord> {
        Some(&self.by_allocation.get(id)?.record)
    }

    /// Launches a command on an allocation that has none.
    pub fn start(
        &mut self,
        cluster: &Cluster,
        allocation: &Allocation,
        launch: Launch,
        owner: Option<String>,
        outbox: &mut Outbox,
    ) -> Result<(), Problem> {
        if allocation.state != State::Granted {
            return Err(Problem::not_granted(allocation.state));
        }
        let mut instances = BTreeMap::new();
        let mut first_address = None;
        for container in &allocation.containers {
            let launcher = launcher_for(&launch, allocation, &container.node, cluster)?;
            instances.insert(container.node.clone(), launcher.instance.to_owned());
            if first_address.is_none() {
                first_address = Some(launcher.address.to_owned());
            }
        }
        let first_address = first_address.unwrap_or_default();
        let record =
            LaunchRecord { launch, owner, instances, first_address, stop: false, exit_code: None };
        publish(&allocation.id, &record, outbox);
        self.by_allocation.insert(allocation.id.clone(), ActiveLaunch::new(record));
        Ok(())
    }

    /// Tells the agents to stop an allocation's command, if there is one.
    pub fn stop(&mut self, id: &AllocationId, outbox: &mut Outbox) {
        if let Some(launch) = self.by_allocation.get_mut(id)
            && !launch.record.stop
        {
            launch.record.stop = true;
            publish(id, &launch.record, outbox);
        }
    }

    /// Forgets an allocation's launch, if there is one.
    pub fn remove(&mut self, id: &AllocationId, outbox: &mut Outbox) {
        if self.by_allocation.remove(id).is_some() {
            outbox.store(Change::launch(id, None));
            outbox.wake(Topic::OutputOffered(id.clone()));
        }
    }

    /// Notes that a node's ranks have ended, and stores the exit code once those of all nodes have.
    pub fn note_exit(&mut self, id: &AllocationId, node: &NodeName, code: u8, outbox: &mut Outbox) {
        let Some(launch) = self.by_allocation.get_mut(id) else { return };
        if !launch.runs_on(node) || launch.record.exit_code.is_some() {
            return;
        }
        launch.exited.insert(node.clone());
        if code != 0 {
            launch.first_failure.get_or_insert(code);
        }
        if launch.exited.len() == launch.record.instances.len() {
            launch.record.exit_code = Some(launch.first_failure.unwrap_or(0));
            outbox.store(Change::launch(id, Some(&launch.record)));
            outbox.wake(Topic::Allocation(id.clone()));
        }
    }

    /// Keeps a node's output for the reader. Returns how many of the node's chunks have been taken.
    pub fn offer_output(
        &mut self,
        id: &AllocationId,
        node: &NodeName,
        output: Output,
        outbox: &mut Outbox,
    ) -> Result<u64, Problem> {
        if let Some(exit) = &output.exit {
            self.note_exit(id, node, exit.code, outbox);
        }
        let launch = self.by_allocation.get_mut(id).ok_or_else(nothing_launched)?;
        if !launch.runs_on(node) {
            return Err(Refusal::UnknownNode.into());
        }
        let was_kept = launch.output.offer(node, output);
        if was_kept {
            outbox.wake(Topic::OutputOffered(id.clone()));
        }
        Ok(launch.output.taken(node))
    }

    /// Notes what the reader has taken, and returns the output beyond that.
    pub fn take_output(
        &mut self,
        id: &AllocationId,
        taken: &Taken,
        outbox: &mut Outbox,
    ) -> Result<Outputs, Problem> {
        let launch = self.by_allocation.get_mut(id).ok_or_else(nothing_launched)?;
        for (node, &count) in &taken.taken {
            let node = NodeName::new(node)?;
            if !launch.runs_on(&node) {
                continue;
            }
            let has_changed = launch.output.set_taken(node.clone(), count);
            if has_changed {
                outbox.wake(Topic::OutputTaken(id.clone(), node));
            }
        }
        Ok(launch.output.unread())
    }
}

/// An agent that starts ranks.
struct Launcher<'a> {
    instance: &'a str,
    address: &'a str,
}

/// A node's agent, if it can start this launch.
fn launcher_for<'a>(
    launch: &Launch,
    allocation: &Allocation,
    name: &NodeName,
    cluster: &'a Cluster,
) -> Result<Launcher<'a>, Problem> {
    let node = cluster.node(name).ok_or_else(|| no_launcher(name))?;
    let agent = node.health.agent.as_ref().ok_or_else(|| no_launcher(name))?;
    let address = agent.launch_address.as_ref().ok_or_else(|| no_launcher(name))?;
    let capabilities = capabilities::of_agent(agent);
    let mut missing = capabilities.missing_for(launch);
    // An agent from before jobs takes every container to have whole GPUs of its own.
    if !allocation.spec.takes_whole_gpus() && !capabilities.runs_jobs() {
        missing.push("jobs");
    }
    if !missing.is_empty() {
        let detail = format!(
            "the agent of node {name} lacks {}, which this launch needs; upgrade `tightknit agent` \
             on that node",
            missing.join(", ")
        );
        return Err(Problem::conflict("agent_too_old", detail));
    }
    Ok(Launcher { instance: &agent.instance, address })
}

fn no_launcher(name: &NodeName) -> Problem {
    let detail =
        format!("node {name} has no agent that starts ranks; require `launcher` when you allocate");
    Problem::conflict("no_launcher", detail)
}

/// Stores a launch, and wakes the agents of its nodes.
fn publish(id: &AllocationId, record: &LaunchRecord, outbox: &mut Outbox) {
    outbox.store(Change::launch(id, Some(record)));
    for node in record.instances.keys() {
        outbox.wake(Topic::Work(node.clone()));
    }
}

pub(super) fn nothing_launched() -> Problem {
    Problem::not_found("nothing is launched on this allocation")
}
