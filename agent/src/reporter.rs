//! Keeps the service told of one node, through any outage of either.

use std::time::{Duration, Instant};

use tightknit_client::shared::random_token;
use tightknit_client::{Client, Error as CallError, Fault, Report};
use tightknit_topology::Topology;

use crate::backoff::LoggingBackoff;
use crate::error::AgentError;

/// The service waits three times as long before it calls an agent silent.
const REPORT_TIME: Duration = Duration::from_secs(10);
const CALL_TIME: Duration = Duration::from_secs(8);

/// Registers a node and reports on it.
pub struct Reporter {
    /// What is to be told next.
    pub report: Report,
    pub(crate) client: Client,
    node: String,
    registered: Option<Topology>,
    has_registered: bool,
    reported: Option<(Report, Instant)>,
    next_call: Instant,
    backoff: LoggingBackoff,
}

impl Reporter {
    /// One for the node of this name.
    pub fn new(client: Client, node: &str) -> Result<Self, AgentError> {
        let mut report = Report::default();
        report.instance = random_token().map_err(AgentError::host("get random bytes"))?;
        Ok(Self {
            report,
            client: client.with_timeout(CALL_TIME).with_retry_time(Duration::ZERO),
            node: node.into(),
            registered: None,
            has_registered: false,
            reported: None,
            next_call: Instant::now(),
            backoff: LoggingBackoff::new(),
        })
    }

    /// Sends the report if it is news or due. Call it at least every few seconds. It fails only
    /// while a first registration is refused for good.
    pub fn send_if_due(&mut self, topology: &Topology) -> Result<(), AgentError> {
        self.tell_with_address(topology, || None)
    }

    pub(crate) fn tell_with_address(
        &mut self,
        topology: &Topology,
        address: impl FnOnce() -> Option<String>,
    ) -> Result<(), AgentError> {
        let is_told =
            |(last, time): &(Report, Instant)| *last == self.report && time.elapsed() < REPORT_TIME;
        if self.reported.as_ref().is_some_and(is_told) || Instant::now() < self.next_call {
            return Ok(());
        }
        let outcome = self.register(topology).and_then(|()| {
            self.report.launch_address = address();
            self.client.report(&self.node, &self.report)
        });
        let Err(error) = outcome else {
            (self.reported, self.backoff) =
                (Some((self.report.clone(), Instant::now())), LoggingBackoff::new());
            return Ok(());
        };
        let problem = if let CallError::Refused(problem) = &error { Some(problem) } else { None };
        if let Some(problem) = problem.filter(|problem| {
            !self.has_registered && matches!(problem.status, 400 | 401 | 403 | 422)
        }) {
            self.next_call = Instant::now() + self.backoff.longest_pause();
            return Err(AgentError::BadRequest(format!(
                "cannot register node {}: {}",
                self.node, problem.detail
            )));
        }
        // The service may have lost the node, or have another topology under its name.
        self.registered
            .take_if(|_| problem.is_some_and(|problem| matches!(problem.status, 404 | 409 | 422)));
        (self.reported, self.next_call) =
            (None, Instant::now() + self.backoff.pause_after("report", &error));
        Ok(())
    }

    fn register(&mut self, topology: &Topology) -> Result<(), CallError> {
        if self.registered.as_ref() == Some(topology) {
            return Ok(());
        }
        if let Err(error) = self.client.enlist_node(&self.node, topology) {
            if matches!(&error, CallError::Refused(problem) if problem.code == "gpu_in_use") {
                let _ = self.report_changed_gpus();
            }
            return Err(error);
        }
        if !self.has_registered || self.registered.is_some() {
            tracing::info!(
                node = self.node,
                gpus = topology.gpu_count(),
                simulated = topology.is_simulated(),
                "registered"
            );
        }
        (self.registered, self.has_registered) = (Some(topology.clone()), true);
        Ok(())
    }

    /// The service's indices are not this machine's any more, so it can only be told of all or none.
    /// That lets it release what has expired, after which the new topology is taken.
    fn report_changed_gpus(&self) -> Result<(), CallError> {
        let (all, mut report) = (0..self.client.node(&self.node)?.gpu_count, self.report.clone());
        report.faults =
            all.clone().map(|gpu| Fault::new(gpu, "the node's GPUs have changed")).collect();
        report.busy = all.filter(|_| !self.report.busy.is_empty()).collect();
        report.tenants.clear();
        self.client.report(&self.node, &report)
    }
}
