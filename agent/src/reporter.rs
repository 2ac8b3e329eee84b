//! Registers one node with the service and keeps reporting on it, through any outage.

use std::time::{Duration, Instant};

use tightknit_client::shared::random_token;
use tightknit_client::{Client, Error as CallError, Fault, MigInstance, Node, Report};
use tightknit_topology::Topology;

use crate::backoff::LoggingBackoff;
use crate::error::AgentError;
use crate::gpu_monitor::UtilizationMeter;

/// How often an unchanged report is sent again. The service waits three times as long before it
/// calls an agent silent.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(10);
const CALL_TIMEOUT: Duration = Duration::from_secs(8);

/// Registers a node and reports on it.
pub struct Reporter {
    /// The report that is sent next.
    pub report: Report,
    /// Read for each report that is sent. It changes all the time, so it never makes one due.
    pub utilization: UtilizationMeter,
    /// The `KEY=VALUE` labels that the node is registered with.
    pub(crate) labels: Vec<String>,
    client: Client,
    node: String,
    /// The topology that the service is believed to have. `None` if the node must be registered.
    registered_topology: Option<Topology>,
    has_ever_registered: bool,
    /// `None` before the first report, and after a failure.
    last_sent: Option<SentReport>,
    /// No call is made before this time.
    next_attempt: Instant,
    backoff: LoggingBackoff,
}

struct SentReport {
    report: Report,
    sent_at: Instant,
}

impl Reporter {
    /// A reporter for the node of this name.
    pub fn new(client: Client, node: &str) -> Result<Self, AgentError> {
        let mut report = Report::default();
        report.instance = random_token().map_err(AgentError::host("get random bytes"))?;
        Ok(Self {
            report,
            utilization: UtilizationMeter::default(),
            labels: Vec::new(),
            client: client.with_timeout(CALL_TIMEOUT).with_retry_time(Duration::ZERO),
            node: node.into(),
            registered_topology: None,
            has_ever_registered: false,
            last_sent: None,
            next_attempt: Instant::now(),
            backoff: LoggingBackoff::new(),
        })
    }

    /// The client, with a short timeout and no retries of its own.
    pub(crate) fn client(&self) -> &Client {
        &self.client
    }

    /// Whether the service is believed to have the node.
    pub(crate) fn is_registered(&self) -> bool {
        self.registered_topology.is_some()
    }

    /// Sends the report if it has changed or a heartbeat is due. Call this at least every few
    /// seconds. It fails only while the first registration is refused for good.
    pub fn send_if_due(&mut self, topology: &Topology) -> Result<(), AgentError> {
        self.send_with_address_if_due(topology, || None)
    }

    /// As [`Self::send_if_due`], for an agent that may start ranks. `launch_address` is called only
    /// when a report is due, because it may have to resolve the service's name.
    pub(crate) fn send_with_address_if_due(
        &mut self,
        topology: &Topology,
        launch_address: impl FnOnce() -> Option<String>,
    ) -> Result<(), AgentError> {
        if !self.is_due() {
            return Ok(());
        }
        // A refused registration can send a report too.
        self.report.launch_address = launch_address();
        if let Err(error) = self.register(topology) {
            return self.handle_failure(&error);
        }
        let mut report = self.report.clone();
        report.utilization = self.utilization.read(Instant::now());
        if let Err(error) = self.client.report(&self.node, &report) {
            return self.handle_failure(&error);
        }
        self.last_sent = Some(SentReport { report: self.report.clone(), sent_at: Instant::now() });
        self.backoff.reset();
        Ok(())
    }

    fn is_due(&self) -> bool {
        if Instant::now() < self.next_attempt {
            return false;
        }
        let Some(last) = &self.last_sent else { return true };
        last.report != self.report || last.sent_at.elapsed() >= HEARTBEAT_INTERVAL
    }

    /// Schedules the next attempt. Fails if the first registration is refused for good.
    fn handle_failure(&mut self, error: &CallError) -> Result<(), AgentError> {
        if let CallError::Refused(problem) = error {
            if !self.has_ever_registered && matches!(problem.status, 400 | 401 | 403 | 422) {
                self.next_attempt = Instant::now() + self.backoff.longest_pause();
                let message = format!("cannot register node {}: {}", self.node, problem.detail);
                return Err(AgentError::BadRequest(message));
            }
            // The service may have lost the node, or have another topology under its name.
            if matches!(problem.status, 404 | 409 | 422) {
                self.registered_topology = None;
            }
        }
        self.last_sent = None;
        self.next_attempt = Instant::now() + self.backoff.pause_after("report", error);
        Ok(())
    }

    /// Registers the node, unless the service has this topology already.
    fn register(&mut self, topology: &Topology) -> Result<(), CallError> {
        if self.registered_topology.as_ref() == Some(topology) {
            return Ok(());
        }
        if let Err(error) = self.client.enlist_labelled_node(&self.node, topology, &self.labels) {
            if let CallError::Refused(problem) = &error
                && matches!(problem.code.as_str(), "gpu_in_use" | "instance_in_use")
            {
                let has_lost_gpu = problem.code == "gpu_in_use";
                // If this fails too, the next attempt repeats it.
                let _ = self.report_changed_devices(topology, has_lost_gpu);
            }
            return Err(error);
        }
        let topology_has_changed = self.registered_topology.is_some();
        if !self.has_ever_registered || topology_has_changed {
            tracing::info!(
                node = self.node,
                gpus = topology.gpu_count(),
                simulated = topology.is_simulated(),
                "registered"
            );
        }
        self.registered_topology = Some(topology.clone());
        self.has_ever_registered = true;
        Ok(())
    }

    /// Reports on a node whose new `topology` is refused because an allocation holds an old GPU or
    /// MIG instance. That lets the service end such allocations, and then accept the topology.
    fn report_changed_devices(
        &self,
        topology: &Topology,
        has_lost_gpu: bool,
    ) -> Result<(), CallError> {
        let old = self.client.node(&self.node)?;
        let mut report = self.report.clone();
        report.tenants.clear();
        fit_to_old_instances(&mut report, &old, topology);
        // A missing instance alone must not cost the other GPUs their jobs.
        if has_lost_gpu || old.gpu_count != topology.gpu_count() {
            fit_to_old_gpus(&mut report, &old);
        }
        self.client.report(&self.node, &report)
    }
}

fn is_gone(instance: &MigInstance, topology: &Topology) -> bool {
    topology.mig_instances().all(|each| each.uuid != instance.uuid)
}

/// The service's GPU indices no longer match this machine's, so all GPUs are called faulty, and
/// either all or none busy.
fn fit_to_old_gpus(report: &mut Report, old: &Node) {
    let gpus = 0..old.gpu_count;
    report.faults =
        gpus.clone().map(|gpu| Fault::new(gpu, "the node's GPUs have changed")).collect();
    if !report.busy.is_empty() {
        report.busy = gpus.collect();
    }
}

/// Leaves out the instances that the service does not know, and calls faulty those that are gone.
fn fit_to_old_instances(report: &mut Report, old: &Node, new: &Topology) {
    let is_known = |uuid: &String| old.mig_instances.iter().any(|each| each.uuid == *uuid);
    report.mig_busy.retain(is_known);
    report.mig_faults.retain(|uuid, _| is_known(uuid));
    for instance in &old.mig_instances {
        if is_gone(instance, new) {
            report.mig_faults.insert(instance.uuid.clone(), "the MIG instance is gone".into());
        }
    }
}
