//! What goes on in the mixed cluster, one call at a time, and what each thing costs the writer.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::json;
use tightknit_client as wire;

use super::nodes::{GPUS_PER_NODE, Node};
use super::requests::{self, SUBMIT};
use crate::harness::{Connection, Service, ThreadClock};

/// About as many jobs as a step ends, so that the line keeps its length.
const SUBMISSIONS_PER_STEP: usize = 4;
/// The time that the writer gets to fall asleep after a reply, which updates its clock.
const SETTLE_TIME: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Operation {
    Submit,
    Release,
    IdleReport,
    FaultReport,
    Heartbeat,
    Join,
    Leave,
}

impl Operation {
    pub fn label(self) -> &'static str {
        match self {
            Self::Submit => "Submit",
            Self::Release => "Release",
            Self::IdleReport => "Report GPUs idle, and serve the line",
            Self::FaultReport => "Report a fault, or its end",
            Self::Heartbeat => "Report nothing new",
            Self::Join => "Join: register, label, report",
            Self::Leave => "Leave: cordon, remove",
        }
    }
}

/// The writer's CPU time for each occurrence of each operation.
pub type Costs = BTreeMap<Operation, Vec<Duration>>;

pub struct Churn {
    pub costs: Costs,
    connection: Connection,
    node_count: usize,
    random: fastrand::Rng,
    writer_clock: ThreadClock,
    /// What the writer's clock showed at the last lap.
    last_reading: Duration,
}

impl Churn {
    pub async fn new(service: &Service, node_count: usize, seed: u64) -> Self {
        let writer_clock = service.writer_clock();
        Self {
            costs: Costs::new(),
            connection: service.connect().await,
            node_count,
            random: fastrand::Rng::with_seed(seed),
            last_reading: writer_clock.read(),
            writer_clock,
        }
    }

    /// Does every operation at least once, on random nodes.
    pub async fn step(&mut self) {
        self.end_a_job().await;
        self.submit_jobs().await;
        self.fail_a_gpu().await;
        self.replace_a_node().await;
    }

    async fn end_a_job(&mut self) {
        let node = self.random_node();
        let Some(id) = self.allocations_on(node).await.pop() else { return };
        let path = format!("/v1/allocations/{id}");
        let job: wire::Allocation = self.connection.call(&format!("GET {path}"), "").await.json();
        self.lap().await;
        self.connection.call(&format!("DELETE {path}"), "").await;
        self.count(Operation::Release).await;

        for container in &job.containers {
            let node = Node::named(&container.node);
            let report = node.next_report(&mut self.connection).await;
            self.lap().await;
            node.send_report(&mut self.connection, &report).await;
            self.count(Operation::IdleReport).await;
        }
    }

    async fn submit_jobs(&mut self) {
        self.lap().await;
        for _ in 0..SUBMISSIONS_PER_STEP {
            self.connection.call(SUBMIT, &requests::waiting(self.random.usize(..))).await;
            self.count(Operation::Submit).await;
        }
    }

    async fn fail_a_gpu(&mut self) {
        let node = self.random_node();
        let healthy = node.next_report(&mut self.connection).await;
        let mut faulty = healthy.clone();
        faulty["faults"] = json!([{"gpu": self.random.usize(..GPUS_PER_NODE), "reason": "Xid 79"}]);
        self.lap().await;
        for (report, operation) in [
            (&faulty, Operation::FaultReport),
            (&healthy, Operation::FaultReport),
            (&healthy, Operation::Heartbeat),
        ] {
            node.send_report(&mut self.connection, report).await;
            self.count(operation).await;
        }
    }

    /// A node leaves once its jobs have ended. It joins again, and gets jobs from the line.
    async fn replace_a_node(&mut self) {
        let node = self.random_node();
        self.lap().await;
        self.connection.call(&format!("PATCH {}", node.path()), r#"{"state": "cordoned"}"#).await;
        let cordon_cost = self.lap().await;
        for id in self.allocations_on(node).await {
            self.connection.call(&format!("DELETE /v1/allocations/{id}"), "").await;
        }
        self.lap().await;
        self.connection.call(&format!("DELETE {}", node.path()), "").await;
        let removal_cost = self.lap().await;
        self.costs.entry(Operation::Leave).or_default().push(cordon_cost + removal_cost);

        node.enlist(&mut self.connection).await;
        node.label(&mut self.connection).await;
        node.heartbeat(&mut self.connection).await;
        self.count(Operation::Join).await;
    }

    fn random_node(&mut self) -> Node {
        Node(self.random.usize(..self.node_count))
    }

    async fn allocations_on(&mut self, node: Node) -> Vec<String> {
        let reply = self.connection.call(&format!("GET {}", node.path()), "").await;
        reply.json::<wire::Node>().allocations.into_keys().collect()
    }

    /// Counts the writer's time since the last lap as the cost of one operation.
    async fn count(&mut self, operation: Operation) {
        let cost = self.lap().await;
        self.costs.entry(operation).or_default().push(cost);
    }

    /// The writer's CPU time since the last lap.
    async fn lap(&mut self) -> Duration {
        tokio::time::sleep(SETTLE_TIME).await;
        let previous = std::mem::replace(&mut self.last_reading, self.writer_clock.read());
        self.last_reading - previous
    }
}
