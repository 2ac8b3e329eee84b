//! Asks a service for GPUs of this machine.

use std::io::{self, Write};
use std::thread;
use std::time::Duration;

use tightknit_client::{
    self as wire, Allocation, AllocationRequest, Client, Container, Error as CallError, State,
};
use tightknit_scheduler::{GpuSet, Policy, Require};
use tightknit_topology::Topology;

use super::eligible::{Eligibility, Exclusion};
use super::retry::retry_through_restart;
use super::visible::VisibleGpus;
use crate::error::AgentError;

/// The length of each long poll while a run waits. A signal is noticed only between two polls.
const WAIT_POLL: Duration = Duration::from_secs(1);

/// The request to a service that matches these options of the solver.
pub(super) fn request_for(
    gpus: usize,
    policy: Policy,
    require: Option<Require>,
) -> AllocationRequest {
    let mut request = AllocationRequest::new(gpus);
    if policy == Policy::Spread {
        request.policy = Some(wire::Policy::Spread);
    }
    request.require = require.map(|require| match require {
        Require::Socket => wire::Require::Socket.into(),
        _ => wire::Require::Nvlink.into(),
    });
    request
}

/// This machine as a node of a service.
pub(super) struct ServiceNode<'a> {
    pub url: &'a str,
    pub node: &'a str,
    /// The topology that was read on this machine, if any.
    pub topology: Option<&'a Topology>,
}

impl ServiceNode<'_> {
    pub fn allocate(
        &self,
        request: &AllocationRequest,
        idempotency_key: &str,
    ) -> Result<Allocation, AgentError> {
        let client =
            Client::new(self.url).map_err(|error| AgentError::BadRequest(error.to_string()))?;
        // A service that is down is reported at once. Only a request that the service may have
        // granted is worth repeating.
        self.check_reachable(&client)?;
        retry_through_restart(|| client.allocate(request, Some(idempotency_key)), || false)
            .map_err(|error| self.explain_refusal(error))
    }

    /// Waits while an allocation is queued. `take_stop_signal` is asked about once a second.
    pub fn await_grant(
        &self,
        mut allocation: Allocation,
        mut take_stop_signal: impl FnMut() -> Option<i32>,
    ) -> Result<Allocation, AgentError> {
        if allocation.state != State::Queued {
            return Ok(allocation);
        }
        let reason = allocation.reason.as_deref().unwrap_or_default();
        let _ = writeln!(io::stderr(), "waiting: allocation {}: {reason}", allocation.id);
        let client = Client::new(self.url).map_err(AgentError::service("wait for GPUs"))?;
        while allocation.state == State::Queued {
            if let Some(signal) = take_stop_signal() {
                return Err(AgentError::Interrupted(signal));
            }
            match client.await_change(&allocation, WAIT_POLL) {
                Ok(changed) => allocation = changed,
                // The service may be restarting, and keeps its queue if so.
                Err(error) if error.is_transient() => thread::sleep(WAIT_POLL),
                Err(error) => return Err(AgentError::service("wait for GPUs")(error)),
            }
        }
        if allocation.state != State::Granted {
            return Err(AgentError::NoFit("the allocation was released while it waited".into()));
        }
        Ok(allocation)
    }

    fn check_reachable(&self, client: &Client) -> Result<(), AgentError> {
        let Err(error) = client.queues() else { return Ok(()) };
        if matches!(&error, CallError::Refused(problem) if matches!(problem.status, 401 | 403)) {
            return Err(AgentError::service("allocate")(error));
        }
        let problem =
            format!("{error}; check that {} is the service's URL, with no path", self.url);
        Err(AgentError::cannot("allocate", problem))
    }

    fn explain_refusal(&self, error: CallError) -> AgentError {
        let Self { url, node, .. } = self;
        match error {
            CallError::Refused(problem) if problem.status == 409 => {
                AgentError::NoFit(format!("on node {node}, {}", problem.detail))
            }
            CallError::Refused(problem) if problem.code == "not_found" => {
                AgentError::BadRequest(format!(
                    "the service has no node {node}; name this machine's with --node, or register \
                     it: tightknit nodes add {node} [FILE] --service {url}"
                ))
            }
            other => AgentError::service("allocate")(other),
        }
    }

    /// Refuses a grant with GPUs that this process must not use. A request cannot name GPUs, so the
    /// service does not know which those are.
    pub fn check_eligible(
        &self,
        container: &Container,
        eligibility: Eligibility,
    ) -> Result<(), AgentError> {
        let mut exclusions = match self.topology {
            Some(topology) => eligibility.exclusions(topology),
            None if VisibleGpus::are_restricted() => {
                eligibility.exclusions(&self.registered_topology()?)
            }
            None => return Ok(()),
        };
        let granted = GpuSet::from_indices(container.gpus.iter().copied()).unwrap_or_default();
        for exclusion in &mut exclusions {
            exclusion.gpus = exclusion.gpus & granted;
        }
        let causes = Exclusion::explain(&exclusions);
        if causes.is_empty() {
            return Ok(());
        }
        Err(AgentError::NoFit(format!(
            "the service granted GPU {granted}{causes}; a service chooses among all of a node's \
             GPUs, so unset CUDA_VISIBLE_DEVICES, and run an agent to report faults"
        )))
    }

    fn registered_topology(&self) -> Result<Topology, AgentError> {
        Client::new(self.url)
            .and_then(|client| client.topology(self.node))
            .map_err(AgentError::host("read the node's topology"))
    }
}
