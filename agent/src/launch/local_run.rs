//! A run on this machine, from its allocation to its release.

use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use tightknit_client::{AllocationRequest, Container};
use tightknit_scheduler::{GpuSet, Policy, Request, Require};
use tightknit_topology::{MAX_GPUS, Topology};

use super::cleanup::ServiceAllocation;
use super::eligible::Eligibility;
use super::launcher::Launcher;
use super::local_grant;
use super::notice::NoticeWatch;
use super::rank_env::{Master, RankLayout};
use super::service_grant::{ServiceNode, request_for};
use super::supervise::{Ending, StopRule};
use crate::error::AgentError;

const MAX_GRACE: Duration = Duration::from_secs(24 * 3600);

/// Where a run gets its GPUs.
#[derive(Debug)]
pub enum GpuSource {
    /// From this machine, by locking them. There is no service.
    Machine(Topology),
    /// From a service, which is asked for GPUs of this machine.
    Service {
        /// The service's URL.
        url: String,
        /// This machine's name at the service.
        node: String,
        /// This machine's topology, if it is known. It serves to pin the ranks and lock the GPUs.
        topology: Option<Topology>,
    },
}

impl GpuSource {
    fn topology(&self) -> Option<&Topology> {
        match self {
            Self::Machine(topology) => Some(topology),
            Self::Service { topology, .. } => topology.as_ref(),
        }
    }
}

/// A command to run once for each GPU, on this machine.
#[derive(Debug)]
pub struct LocalRun {
    /// Where the GPUs come from.
    pub source: GpuSource,
    /// How many GPUs each container has.
    pub gpus: usize,
    /// How many containers there are. Each sees only its own GPUs.
    pub containers: usize,
    /// Pack or spread.
    pub policy: Policy,
    /// A condition on the links among all the run's GPUs.
    pub require: Option<Require>,
    /// Which of this machine's GPUs the run may take.
    pub eligibility: Eligibility,
    /// Whether a process is started for each container, and not for each GPU.
    pub is_per_container: bool,
    /// What else to ask of a service, such as a queue. Its size and node are filled in.
    pub request: Option<AllocationRequest>,
    /// How long ranks that were told to stop may take. By default that is 30 s after a signal, and
    /// 5 s after a rank's failure.
    pub grace: Option<Duration>,
}

impl LocalRun {
    /// One container of the cheapest `gpus` GPUs.
    pub fn new(source: GpuSource, gpus: usize) -> Self {
        Self {
            source,
            gpus,
            containers: 1,
            policy: Policy::Pack,
            require: None,
            eligibility: Eligibility::default(),
            is_per_container: false,
            request: None,
            grace: None,
        }
    }

    /// Allocates GPUs, shows them to `on_grant`, runs `rank_command` for each, and releases them.
    ///
    /// The run takes over this process's signals and output. `guard_command` must start a process
    /// that calls [`run_guard`](crate::run_guard), which cleans up if this process is killed.
    pub fn run(
        &self,
        rank_command: impl Fn() -> Command,
        guard_command: Command,
        on_grant: impl Fn(&Container),
    ) -> Result<Ending, AgentError> {
        let mut launcher = Launcher::new(guard_command)?;
        let outcome = self.allocate_and_supervise(&mut launcher, rank_command, on_grant);
        launcher.finish(outcome)
    }

    /// Does all but clean up. Whatever must be cleaned up is recorded in `launcher`.
    fn allocate_and_supervise(
        &self,
        launcher: &mut Launcher,
        rank_command: impl Fn() -> Command,
        on_grant: impl Fn(&Container),
    ) -> Result<Ending, AgentError> {
        let containers = match self.allocate(launcher) {
            Err(AgentError::Interrupted(signal)) => return Ok(Ending::Interrupted(signal)),
            outcome => outcome?,
        };
        if let Some(signal) = launcher.take_stop_signal() {
            return Ok(Ending::Interrupted(signal));
        }
        for container in &containers {
            on_grant(container);
        }
        let grace = self.grace.map(|grace| grace.min(MAX_GRACE));
        let rule = StopRule { grace, has_outside_deadline: Arc::default() };
        let notice_watch =
            launcher.allocation().map(|held| NoticeWatch::start(held, &rule)).transpose();
        let _notice_watch = notice_watch.map_err(AgentError::host("watch the allocation"))?;

        let layout = RankLayout {
            gpus_per_group: self.gpus,
            run_id: launcher.run_id().into(),
            topology: self.source.topology(),
            master: Master::on_loopback().map_err(AgentError::host("find a free port"))?,
            is_set: &|name| std::env::var_os(name).is_some(),
        };
        for container in &containers {
            let processes = if self.is_per_container {
                layout.groups_of(container)
            } else {
                layout.ranks_of(container)
            };
            for rank in processes {
                launcher.start_rank(&rank, rank_command())?;
            }
        }
        launcher.supervise(&rule)
    }

    /// Gets and locks the GPUs. They are asked for as one container, which
    /// [`RankLayout`] then splits.
    fn allocate(&self, launcher: &mut Launcher) -> Result<Vec<Container>, AgentError> {
        let total_gpus = self.gpus.saturating_mul(self.containers);
        if !(1..=MAX_GPUS).contains(&total_gpus) {
            return Err(AgentError::BadRequest(format!(
                "the job asks for {total_gpus} GPUs; one machine gives 1 to {MAX_GPUS}"
            )));
        }
        let containers = match &self.source {
            GpuSource::Machine(topology) => {
                let mut request = Request::new(total_gpus, GpuSet::EMPTY);
                request.policy = self.policy;
                request.require = self.require;
                let grant = local_grant::claim(topology, request, self.eligibility)?;
                launcher.hold_locks(grant.locks);
                return Ok(vec![grant.container]);
            }
            GpuSource::Service { url, node, topology } => {
                let service = ServiceNode { url, node, topology: topology.as_ref() };
                vec![self.allocate_at_service(&service, total_gpus, launcher)?]
            }
        };
        if let Some(topology) = self.source.topology() {
            launcher.hold_locks(local_grant::lock_granted(topology, &containers)?);
        }
        Ok(containers)
    }

    fn allocate_at_service(
        &self,
        service: &ServiceNode,
        total_gpus: usize,
        launcher: &mut Launcher,
    ) -> Result<Container, AgentError> {
        let request = self.request(service.node, total_gpus);
        let allocation = service.allocate(&request, launcher.run_id())?;
        // Recorded at once, so that a grant that is refused below is released.
        launcher.record_allocation(ServiceAllocation::new(service.url, allocation.id.clone()));
        let allocation = service.await_grant(allocation, || launcher.take_stop_signal())?;
        let container = allocation.containers.into_iter().next();
        let Some(container) = container.filter(|first| first.gpus.len() == total_gpus) else {
            let problem = "it lacks the GPUs that were asked for";
            return Err(AgentError::cannot("use the grant", problem));
        };
        service.check_eligible(&container, self.eligibility)?;
        Ok(container)
    }

    fn request(&self, node: &str, total_gpus: usize) -> AllocationRequest {
        let plain = || request_for(total_gpus, self.policy, self.require);
        let mut request = self.request.clone().unwrap_or_else(plain);
        request.gpus = total_gpus;
        request.containers = None;
        request.node = Some(node.into());
        request
    }
}
