//! The ledger's side of measuring: the results of tests, and the nodes to retest.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use tightknit_client::shared::EventKind;
use tightknit_client::{TestReport, TestResult};
use tightknit_scheduler::cluster::{
    AllocationId, Cluster, Event, Measurement, NodeAdmission, NodeName,
};
use tightknit_scheduler::jobs::{Attempt, JobId};

use super::Ledger;
use super::recorder::Recorder;
use crate::problem::Problem;
use crate::store::Change;

#[derive(Default)]
pub(super) struct Measuring {
    /// By the number of the test's job. They are not stored, since a restart ends a measurement.
    results: BTreeMap<u64, TestResult>,
    /// The nodes that have been repaired or blamed since they were last tested.
    retests: BTreeSet<NodeName>,
}

impl Measuring {
    pub fn recover(retests: Vec<NodeName>) -> Self {
        Self { results: BTreeMap::new(), retests: retests.into_iter().collect() }
    }

    pub fn drop_results(&mut self) {
        self.results.clear();
    }
}

impl Ledger {
    /// Takes the result of the test that runs on an allocation.
    pub fn take_test_report(
        &mut self,
        id: &AllocationId,
        report: TestReport,
    ) -> Result<(), Problem> {
        let unknown = || Problem::not_found("no test with this secret runs on that allocation");
        let job = self.jobs.job_on(id).ok_or_else(unknown)?.id;
        let is_test = self.job_command(job.number).is_some_and(|command| command.options.is_test);
        let secret = &self.keys.of(id).secret;
        if !is_test || verify_slices_are_equal(secret.as_bytes(), report.secret.as_bytes()).is_err()
        {
            return Err(unknown());
        }
        // Nobody may be left to take the result of a test that has been stopped.
        if self.is_unstopped(job) {
            self.outbox.measuring.results.insert(job.number, report.result);
        }
        Ok(())
    }

    /// Hands out a test's result, once.
    pub fn take_test_result(&mut self, job: JobId) -> Option<TestResult> {
        self.outbox.measuring.results.remove(&job.number)
    }

    /// The nodes that have been repaired or blamed since they were last tested.
    pub fn nodes_to_retest(&self) -> BTreeSet<NodeName> {
        self.outbox.measuring.retests.clone()
    }
}

impl Recorder<'_> {
    pub(super) fn record_measurement(
        &mut self,
        cluster: &Cluster,
        name: &NodeName,
        after: &Arc<Measurement>,
    ) {
        self.outbox.store(Change::node_measurement(name, Some(after)));
        let before = cluster.node(name).and_then(|node| node.measurement().cloned());
        let before = before.unwrap_or_default();
        if after.tested_ms != before.tested_ms {
            self.drop_retest(name);
        }

        let was_slow = before.slow_links();
        let is_slow = after.slow_links();
        for (link, was_slow, is_slow) in [
            ("between its GPUs", was_slow.gpus, is_slow.gpus),
            ("to other nodes", was_slow.network, is_slow.network),
            ("its rack's uplink", was_slow.uplink, is_slow.uplink),
        ] {
            if was_slow != is_slow {
                let kind = if is_slow { EventKind::LinkSlow } else { EventKind::LinkCleared };
                self.outbox.node_event(kind, name, self.stamp).detail = Some(link.into());
            }
        }
    }

    /// Notes a node that an event shows to be repaired: it has another topology, has lost a fault,
    /// or is open again.
    pub(super) fn note_repair(&mut self, cluster: &Cluster, event: &Event) {
        let repaired = match event {
            Event::Node(name, _) => Some(name).filter(|name| cluster.has_node(name)),
            Event::Health(name, after) => Some(name).filter(|name| {
                cluster.health(name).is_some_and(|before| before.faults.len() > after.faults.len())
            }),
            Event::NodeSettings(name, after) if after.admission == NodeAdmission::Open => {
                let before = cluster.node(name).map(|node| node.settings.admission);
                Some(name).filter(|_| before != Some(NodeAdmission::Open))
            }
            Event::NodeRemoved(name) => {
                self.drop_retest(name);
                None
            }
            _ => None,
        };
        if let Some(name) = repaired {
            self.add_retest(name);
        }
    }

    /// Notes the node that is blamed for the end of an attempt. A job that fails on its only node
    /// says nothing about that node's links.
    pub(super) fn note_blame(&mut self, job: JobId, attempt: &Attempt) {
        if self.job_commands.get(job.number).is_some_and(|command| command.options.is_test) {
            return;
        }
        let has_failed_among_nodes = attempt.is_own_failure() && attempt.nodes.len() > 1;
        let first_to_fail = attempt.blame.as_ref().filter(|_| has_failed_among_nodes);
        let blamed = attempt.cause.node_at_fault().or(first_to_fail.map(|blame| &blame.node));
        if let Some(name) = blamed {
            self.add_retest(name);
        }
    }

    fn add_retest(&mut self, name: &NodeName) {
        if self.outbox.measuring.retests.insert(name.clone()) {
            self.outbox.store(Change::node_retest(name, true));
        }
    }

    fn drop_retest(&mut self, name: &NodeName) {
        if self.outbox.measuring.retests.remove(name) {
            self.outbox.store(Change::node_retest(name, false));
        }
    }
}
