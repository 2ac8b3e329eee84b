//! A job on this machine, from its allocation to its release.

use std::io;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use tightknit_client::shared::random_token;
use tightknit_client::{self as wire, AllocationRequest, Client, Container, Task, env};
use tightknit_scheduler::{GpuSet, Policy, Request, Require};
use tightknit_topology::{MAX_GPUS, Topology};

use super::cleanup::{Guard, Remains};
use super::eligible::{Eligibility, Exclusion};
use super::local_grant;
use super::notice::NoticeWatch;
use super::process::{Process, with_grant};
use super::rank_env::{Master, Seat, seats};
use super::relay::{Sink, relay};
use super::retry::retry_through_restart;
use super::supervise::{Ending, Inbox, ROUND, supervise};
use super::visible::VisibleGpus;
use crate::error::AgentError;
use crate::gpu_locks::Lock;

const MAX_GRACE: Duration = Duration::from_secs(24 * 3600);

/// Who gives a job its GPUs.
#[derive(Debug)]
#[non_exhaustive]
pub enum GpuSource {
    /// Nobody: it locks GPUs of this machine.
    Machine(Topology),
    /// The service at a URL, on the node of a name. This machine's topology, if known, pins the ranks.
    Service {
        /// The service's URL.
        url: String,
        /// This machine's name at the service.
        node: String,
        /// This machine's topology.
        topology: Option<Topology>,
    },
    /// The service has granted them already, and this machine's agent passes its part on.
    Granted(Box<Task>, Topology),
}

/// A command to run once for each GPU, on this machine.
#[derive(Debug)]
#[non_exhaustive]
pub struct LocalRun {
    /// Who gives the GPUs.
    pub source: GpuSource,
    /// GPUs in each container.
    pub gpus: usize,
    /// How many containers, each of which sees only its own GPUs.
    pub containers: usize,
    /// Pack or spread.
    pub policy: Policy,
    /// A condition on the links among all its GPUs.
    pub require: Option<Require>,
    /// Which of this machine's GPUs it may take.
    pub eligibility: Eligibility,
    /// At a service: its queue.
    pub queue: Option<String>,
    /// At a service: whose it is.
    pub user: Option<String>,
    /// At a service: its priority within the queue.
    pub priority: Option<i32>,
    /// How long ranks that were told to stop may take: by default 30 s after a signal, 5 s after a failure.
    pub grace: Option<Duration>,
}

impl LocalRun {
    /// One container of the cheapest `gpus` GPUs.
    pub fn new(source: impl Into<GpuSource>, gpus: usize) -> Self {
        Self {
            source: source.into(), // TEMPORARY-ALIAS
            gpus,
            containers: 1,
            policy: Policy::Pack,
            require: None,
            eligibility: Eligibility::default(),
            queue: None,
            user: None,
            priority: None,
            grace: None,
        }
    }

    /// Allocates, tells `granted`, runs `command` for each GPU, and releases.
    ///
    /// It takes over this process's signals and output. `guard` must start a process that calls
    /// [`guard`](super::run_guard), which clears the job away if this one is killed.
    pub fn run(
        &self,
        command: impl Fn() -> Command,
        guard: Command,
        granted: impl Fn(&Container),
    ) -> Result<Ending, AgentError> {
        let run_id = random_token().map_err(AgentError::host("get random bytes"))?;
        let mut inbox = Inbox::open(&run_id).map_err(AgentError::host("catch signals"))?;
        let mut guard = Guard::start(guard).map_err(AgentError::host("start the job's guard"))?;
        let mut remains = Remains { run_id, ..Remains::default() };
        let mut relays =
            Relays { was_told_to_end: Arc::clone(&inbox.was_told_to_end), ..Relays::default() };
        let (mut ranks, mut _locks) = (Vec::new(), Vec::new());
        let outcome = (|| {
            let containers;
            (containers, _locks) = self.allocate(&mut remains, &mut guard)?;
            if let Some(signal) = inbox.ending_signal() {
                return Ok(Ending::Interrupted(signal));
            }
            containers.iter().for_each(granted);
            let watch = remains.allocation.as_ref().map(|(url, id)| NoticeWatch::start(url, id));
            let _watch = watch.transpose().map_err(AgentError::host("watch the allocation"))?;
            let master = match &self.source {
                GpuSource::Granted(task, _) => Master::of(task),
                _ => Master::local().map_err(AgentError::host("find a free port"))?,
            };
            let seats_of =
                |container| seats(container, self.gpus, &remains.run_id, self.topology(), &master);
            let seats = Vec::from_iter(containers.iter().flat_map(seats_of));
            let sinks = Arc::new((Sink::new(io::stdout()), Sink::new(io::stderr())));
            for seat @ &Seat { rank, .. } in &seats {
                let mut process = start(seat, command(), &remains.run_id)?;
                remains.groups.push(process.group());
                guard.inform(&remains);
                let (stdout, stderr) = process
                    .child
                    .stdout
                    .take()
                    .zip(process.child.stderr.take())
                    .expect("they were asked for");
                ranks.push((seat.gpu, process));
                let [to_stdout, to_stderr] = [&sinks; 2].map(Arc::clone);
                relays.start(move |ended, told| relay(rank, stdout, &to_stdout.0, ended, told))?;
                relays.start(move |ended, told| relay(rank, stderr, &to_stderr.1, ended, told))?;
            }
            supervise(
                seats.first().map_or(0, |seat| seat.rank),
                &ranks,
                &mut inbox,
                self.grace.map(|grace| grace.min(MAX_GRACE)),
            )
            .map_err(AgentError::host("watch the ranks"))
        })();
        let cleared = remains.clear(|| inbox.ending_signal().is_some());
        drop((guard, ranks, _locks));
        let relayed = relays.finish(&mut inbox);
        cleared.and(outcome).and_then(|ending| relayed.map(|()| ending))
    }

    fn topology(&self) -> Option<&Topology> {
        match &self.source {
            GpuSource::Machine(topology) | GpuSource::Granted(_, topology) => Some(topology),
            GpuSource::Service { topology, .. } => topology.as_ref(),
        }
    }

    fn allocate(
        &self,
        remains: &mut Remains,
        guard: &mut Guard,
    ) -> Result<(Vec<Container>, Vec<Lock>), AgentError> {
        let count = self.gpus.saturating_mul(self.containers);
        if !(1..=MAX_GPUS).contains(&count) {
            return Err(AgentError::BadRequest(format!(
                "the job asks for {count} GPUs; one machine gives 1 to {MAX_GPUS}"
            )));
        }
        let (url, node) = match &self.source {
            GpuSource::Service { url, node, .. } => (url, node),
            GpuSource::Machine(topology) => {
                let mut request = Request::new(count, GpuSet::EMPTY);
                (request.policy, request.require) = (self.policy, self.require);
                return local_grant::claim(topology, request, self.eligibility)
                    .map(|(container, locks)| (vec![container], locks));
            }
            GpuSource::Granted(task, _) => return self.locked(task.containers.clone()),
        };
        let allocation = self.ask(url, node, count, &remains.run_id)?;
        remains.allocation = Some((url.trim().trim_end_matches('/').into(), allocation.id));
        guard.inform(remains);
        let container = allocation
            .containers
            .into_iter()
            .next()
            .filter(|container| container.gpus.len() == count);
        let container = container.ok_or_else(|| {
            AgentError::host("use the grant")("it lacks the GPUs that were asked for")
        })?;
        self.check_eligible(&container, url, node)?;
        self.locked(vec![container])
    }

    /// Refuses a grant with GPUs that this process must not use. A request cannot name GPUs, so the
    /// service does not know of them.
    fn check_eligible(
        &self,
        container: &Container,
        url: &str,
        node: &str,
    ) -> Result<(), AgentError> {
        let topology = match self.topology() {
            Some(topology) => topology.clone(),
            None if VisibleGpus::are_restricted() => Client::new(url)
                .and_then(|client| client.topology(node))
                .map_err(AgentError::host("read the node's topology"))?,
            None => return Ok(()),
        };
        let granted = GpuSet::from_indices(container.gpus.iter().copied()).unwrap_or_default();
        let mut exclusions = self.eligibility.exclusions(&topology);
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

    fn locked(
        &self,
        containers: Vec<Container>,
    ) -> Result<(Vec<Container>, Vec<Lock>), AgentError> {
        let real = containers.iter().filter(|container| !container.simulated);
        let gpus = Vec::from_iter(real.flat_map(|container| container.gpus.iter().copied()));
        let topology =
            self.topology().filter(|topology| !topology.is_simulated() && !gpus.is_empty());
        let locks =
            topology.map(|topology| local_grant::claim_granted(topology, &gpus)).transpose()?;
        Ok((containers, locks.unwrap_or_default()))
    }

    fn ask(
        &self,
        url: &str,
        node: &str,
        count: usize,
        key: &str,
    ) -> Result<wire::Allocation, AgentError> {
        let client = Client::new(url).map_err(|error| AgentError::BadRequest(error.to_string()))?;
        let mut request = request_for(count, self.policy, self.require);
        (request.node, request.priority) = (Some(node.into()), self.priority);
        (request.queue, request.user) = (self.queue.clone(), self.user.clone());

        // A service that is down is reported at once. Only a request that it may have granted is repeated.
        client.queues().map_err(|error| {
if matches!(&error, wire::Error::Refused(problem) if problem.status == 401 || problem.status == 403) { return AgentError::refusal("allocate")(error); }
            AgentError::host("allocate")(format!(
                "{error}; check that {url} is the service's URL, with no path"
            ))
        })?;
        let outcome = retry_through_restart(|| client.allocate(&request, Some(key)), || false);
        outcome.map_err(|error| match error {
            wire::Error::Refused(problem) if problem.status == 409 => AgentError::NoFit(format!("on node {node}, {}", problem.detail)),
            wire::Error::Refused(problem) if problem.code == "not_found" => AgentError::BadRequest(format!(
                "the service has no node {node}; name this machine's with --node, or register it: \
                 tightknit nodes add {node} [FILE] --service {url}"
            )),
            other => AgentError::refusal("allocate")(other),
        })
    }
}

/// The request to a service for what the solver would be asked.
#[doc(hidden)]
pub fn request_for(gpus: usize, policy: Policy, require: Option<Require>) -> AllocationRequest {
    let mut request = AllocationRequest::new(gpus);
    request.policy = (policy == Policy::Spread).then_some(wire::Policy::Spread);
    request.require = require.map(|require| match require {
        Require::Socket => wire::Require::Socket.into(),
        _ => wire::Require::Nvlink.into(),
    });
    request
}

fn start(seat: &Seat, mut command: Command, run_id: &str) -> Result<Process, AgentError> {
    let stdin = if seat.rank == 0 { Stdio::inherit() } else { Stdio::null() };
    with_grant(&mut command, &seat.env)
        .env(env::RUN_ID, run_id)
        .stdin(stdin)
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    Process::start(&mut command, seat.cpus).map_err(|error| {
        let program = Path::new(command.get_program());
        let is_script = program.extension().is_some_and(|end| end == "py");
        let hint = match program.is_file() && (error.kind() == io::ErrorKind::NotFound || is_script)
        {
            true if is_script => "; put `python` before a script",
            true if program.components().count() == 1 => "; put ./ before a program in this folder",
            true => "; the interpreter on its first line is missing",
            false => "",
        };
        AgentError::BadRequest(format!("cannot run {program:?}: {error}{hint}"))
    })
}

#[derive(Default)]
struct Relays {
    threads: Vec<JoinHandle<io::Result<()>>>,
    job_has_ended: Arc<AtomicBool>,
    was_told_to_end: Arc<AtomicBool>,
}

impl Relays {
    fn start(
        &mut self,
        relay: impl FnOnce(&AtomicBool, &AtomicBool) -> io::Result<()> + Send + 'static,
    ) -> Result<(), AgentError> {
        let [has_ended, was_told] = [&self.job_has_ended, &self.was_told_to_end].map(Arc::clone);
        let thread = thread::Builder::new().spawn(move || relay(&has_ended, &was_told));
        self.threads.push(thread.map_err(AgentError::host("start a thread"))?);
        Ok(())
    }

    /// The GPUs are free by now, so a slow reader such as a pager may take its time.
    fn finish(self, inbox: &mut Inbox) -> Result<(), AgentError> {
        self.job_has_ended.store(true, Relaxed);
        while !self.threads.iter().all(JoinHandle::is_finished) {
            if inbox.ending_signal().is_some() {
                return Ok(());
            }
            thread::sleep(ROUND / 10);
        }
        let mut errors = self.threads.into_iter().filter_map(|thread| thread.join().ok()?.err());
        errors
            .find(|error| error.kind() != io::ErrorKind::BrokenPipe)
            .map(AgentError::host("write the ranks' output"))
            .map_or(Ok(()), Err)
    }
}
