//! The agent's tasks: starts a supervisor for each that the service lists, stops it when told, and
//! reports its exit.
//!
//! A supervisor does not depend on its agent. The two share only files, so an agent can be stopped,
//! killed or upgraded, and the next one adopts the running tasks and finds the exits of the others.
//!
//! | Module | Its job | Runs in |
//! |---|---|---|
//! | `spawn`, `tracked` | Starts a supervisor; follows it to its exit | The agent |
//! | `supervisor` | Runs the ranks under their account, and writes their log and exit | Its own process |
//! | `state_folder`, `state_file` | The files that the two share | Both |
//! | `logs` | The bounded log, and sending it to readers | Both |
//! | `limits` | Holds a task to its cores, memory and GPUs | Both |
//! | `overuse` | Finds the tasks that use more GPU memory than their fractions | The agent |
//! | `keys` | Brings a user's keys to a task's terminal | The agent |

mod account;
mod config;
mod keys;
mod limits;
mod logs;
mod overuse;
mod spawn;
mod state_file;
mod state_folder;
mod supervisor;
mod tracked;

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::thread;
use std::time::Duration;

use tightknit_client::shared::random_token;
use tightknit_client::{Client, LogOrder, Task, TaskExit, TaskOveruse};
use tightknit_topology::Topology;

use crate::error::AgentError;
use crate::gpu_monitor::GpuProcess;
pub use account::Account;
pub use config::TaskConfig;
pub(crate) use limits::allowed_cores;
use limits::{Limits, TaskCgroup};
use logs::{KeptLogs, LogSenders};
use spawn::Spawner;
use state_file::Assignment;
use state_folder::StateFolder;
pub use supervisor::run_supervisor;
use tracked::{TrackedTask, failed_exit, lost_exit, remove_state, stopped_exit};

/// The grace of a task that names none, and for which the service names none.
const DEFAULT_GRACE_SECONDS: u32 = 30;
/// What one report carries at most. Further exits wait their turn; further tails are left out.
const MAX_REPORTED_EXITS: usize = 1024;
const MAX_REPORTED_TAILS: usize = 64;
const MAX_REPORTED_OVERUSES: usize = 1024;

/// This node, as the threads that call the service for its tasks need it.
#[derive(Clone)]
struct NodeClient {
    client: Client,
    node: String,
}

/// All tasks of one agent.
pub(crate) struct TaskManager {
    service: NodeClient,
    /// `None` for an agent that starts no ranks.
    launching: Option<Launching>,
    /// By the id of their allocation. A task is kept until it has ended and the service has
    /// forgotten it, so that it starts only once.
    tasks: BTreeMap<String, TrackedTask>,
    log_senders: LogSenders,
}

/// What an agent that starts ranks has.
struct Launching {
    config: TaskConfig,
    folder: StateFolder,
    kept_logs: KeptLogs,
    /// Why tasks get no cgroup, if they do not.
    no_limits: Option<String>,
}

impl TaskManager {
    /// Adopts the tasks that an earlier agent has left.
    pub fn new(
        client: &Client,
        node: &str,
        config: Option<TaskConfig>,
    ) -> Result<Self, AgentError> {
        let service = NodeClient { client: client.clone(), node: node.into() };
        let mut manager = Self {
            service,
            launching: None,
            tasks: BTreeMap::new(),
            log_senders: LogSenders::default(),
        };
        let Some(config) = config else { return Ok(manager) };
        config.account.check().map_err(AgentError::BadRequest)?;
        let folder = match &config.state_folder {
            Some(path) => StateFolder::open(path)?,
            None => StateFolder::open(&StateFolder::default_path(node, &client.url())?)?,
        };

        let cannot_read = AgentError::host("read the tasks' state");
        for allocation in folder.allocations().map_err(&cannot_read)? {
            let files = folder.files_of(&allocation);
            if let Some(task) = files.and_then(|files| TrackedTask::adopted(&allocation, files)) {
                manager.tasks.insert(allocation, task);
            }
        }
        let is_in_use = |allocation: &str| manager.tasks.contains_key(allocation);
        let kept_logs = KeptLogs::find(&folder.logs(), config.kept_log_bytes, is_in_use)
            .map_err(&cannot_read)?;
        let no_limits = if config.uses_cgroups {
            limits::why_unavailable()
        } else {
            Some("--no-cgroups is set".into())
        };
        if let Some(reason) = &no_limits {
            tracing::warn!("jobs are not held to their cores, memory and GPUs: {reason}");
        }
        manager.launching = Some(Launching { config, folder, kept_logs, no_limits });
        Ok(manager)
    }

    /// The instance that outlasts this process. `None` if the agent starts no ranks.
    pub fn instance(&self) -> Option<&str> {
        Some(&self.launching.as_ref()?.folder.instance)
    }

    /// Why this agent cannot hold its tasks to their limits, if so.
    pub fn no_limits(&self) -> Option<&str> {
        self.launching.as_ref()?.no_limits.as_deref()
    }

    /// Where other nodes reach this node's ranks. `None` if the agent starts no ranks.
    pub fn launch_address(&mut self) -> Option<String> {
        let config = &mut self.launching.as_mut()?.config;
        if config.address.is_none() {
            let address = own_address_towards(&self.service.client);
            config.address = address.map(|address| address.to_string());
        }
        config.address.clone()
    }

    /// Starts the listed tasks that are new, and stops those that are unlisted or marked to stop.
    pub fn reconcile(&mut self, listed_tasks: &[Task], topology: &Topology) {
        for task in listed_tasks {
            if !self.tasks.contains_key(&task.allocation) {
                let tracked = self.start(task, topology);
                self.tasks.insert(task.allocation.clone(), tracked);
            }
        }
        let max_grace = self.launching.as_ref().map(|launching| launching.config.max_grace);
        let capped = |seconds: u32| Some(Duration::from_secs(seconds.into())).min(max_grace);
        for (allocation, tracked) in &mut self.tasks {
            let listed = listed_tasks.iter().find(|task| task.allocation == *allocation);
            tracked.is_listed = listed.is_some();
            let own_grace = tracked.assignment.grace_seconds.unwrap_or(DEFAULT_GRACE_SECONDS);
            match listed {
                Some(task) if !task.stop => tracked.run_on(),
                Some(task) if task.job.is_some() => {
                    tracked.stop(task.kill_after_seconds.and_then(capped))
                }
                _ => tracked.stop(capped(own_grace)),
            }
            if let Some(task) = listed.filter(|_| !tracked.has_threads) {
                start_threads(&self.service, task, tracked);
            }
        }
    }

    /// Kills the ranks whose grace is over, collects the exits of supervisors that have ended, and
    /// forgets the ended tasks that the service has forgotten.
    pub fn reap(&mut self) {
        for tracked in self.tasks.values_mut() {
            tracked.reap();
        }
        let is_done = |_: &String, task: &mut TrackedTask| !task.is_listed && !task.is_running();
        for (_, task) in self.tasks.extract_if(.., is_done) {
            task.assignment.remove_cgroup();
            if let (Some(files), Some(launching)) = (task.files, &mut self.launching) {
                remove_state(&files);
                launching.kept_logs.add(files.log);
            }
        }
        if let Some(launching) = &mut self.launching {
            launching.kept_logs.remove_excess();
        }
    }

    /// The exits that the service is waiting for.
    pub fn exits(&self) -> Vec<TaskExit> {
        let wanted = self.tasks.values().filter(|task| task.assignment.wants_exit);
        let exits = wanted.filter_map(|task| task.exit.get()).take(MAX_REPORTED_EXITS);
        let mut exits: Vec<TaskExit> = exits.cloned().collect();
        for exit in exits.iter_mut().filter(|exit| !exit.tail.is_empty()).skip(MAX_REPORTED_TAILS) {
            exit.tail.clear();
        }
        exits
    }

    /// The tasks that have used more GPU memory than their share, now that the GPUs have these
    /// `processes` or earlier.
    pub fn overuses(&mut self, processes: &[GpuProcess]) -> Vec<TaskOveruse> {
        overuse::note_overuses(&mut self.tasks, processes);
        let overuses = self.tasks.values().filter_map(|task| task.overuse.clone());
        overuses.take(MAX_REPORTED_OVERUSES).collect()
    }

    /// The GPUs of the tasks that were still running at the last [`Self::reap`].
    pub fn busy_gpus(&self) -> Vec<usize> {
        let running = self.tasks.values().filter(|task| task.is_running());
        running.flat_map(|task| task.assignment.gpus.iter().copied()).collect()
    }

    /// The MIG instances of those tasks.
    pub fn busy_instances(&self) -> Vec<String> {
        let running = self.tasks.values().filter(|task| task.is_running());
        running.flat_map(|task| task.assignment.mig_uuids.iter().cloned()).collect()
    }

    /// The allocations of those among them whose end no GPU or instance shows.
    pub fn running_without_own_device(&self) -> Vec<String> {
        let is_listed = |task: &TrackedTask| task.is_running() && task.assignment.has_no_own_device;
        self.tasks.iter().filter(|(_, task)| is_listed(task)).map(|(id, _)| id.clone()).collect()
    }

    pub fn running_count(&self) -> usize {
        self.tasks.values().filter(|task| task.is_running()).count()
    }

    /// Sends each log to its reader, on a thread of its own.
    pub fn send_logs(&self, orders: Vec<LogOrder>) {
        for order in orders {
            let folder = self.launching.as_ref().map(|launching| &launching.folder);
            let files = folder.and_then(|folder| folder.files_of(&order.allocation));
            self.log_senders.start(self.service.clone(), order, files);
        }
    }

    fn start(&self, task: &Task, topology: &Topology) -> TrackedTask {
        let mut assignment = Assignment {
            gpus: task.containers.iter().flat_map(|container| container.gpus.clone()).collect(),
            mig_uuids: task.containers.iter().filter_map(|each| each.mig_uuid.clone()).collect(),
            has_no_own_device: task
                .containers
                .iter()
                .any(|each| each.gpus.is_empty() || each.gpu_fraction.is_some()),
            memory_shares: overuse::memory_shares(task),
            cores: None,
            cgroup: None,
            run_id: String::new(),
            grace_seconds: task.launch.grace_seconds,
            wants_exit: task.wants_exit,
        };
        self.spawn(task, &mut assignment, topology).unwrap_or_else(|exit| {
            let problem = exit.problem.as_deref().unwrap_or_default();
            tracing::warn!(allocation = task.allocation, "not started: {problem}");
            TrackedTask::not_started(&task.allocation, assignment, *exit)
        })
    }

    /// Chooses a task's cores, and makes its cgroup if it needs one and the agent can.
    fn set_limits(
        &self,
        task: &Task,
        assignment: &mut Assignment,
        topology: &Topology,
    ) -> Result<(), String> {
        let running = self.tasks.values().filter(|other| other.is_running());
        let limits =
            Limits::of(task, topology, running.filter_map(|other| other.assignment.cores.as_ref()));
        if !limits.is_empty() && self.no_limits().is_none() {
            // Agents on one machine can have tasks of the same allocation.
            let name = format!("{}-{:.8}", task.allocation, assignment.run_id);
            assignment.cgroup = Some(TaskCgroup::create(&name, &limits)?);
        }
        assignment.cores = limits.cores;
        Ok(())
    }

    /// Starts a task's supervisor, or else gives the exit that says why not.
    fn spawn(
        &self,
        task: &Task,
        assignment: &mut Assignment,
        topology: &Topology,
    ) -> Result<TrackedTask, Box<TaskExit>> {
        let launching = self.launching.as_ref();
        let Some(Launching { config, folder, .. }) =
            launching.filter(|launching| launching.folder.instance == task.instance)
        else {
            return Err(lost_exit("the node has restarted, or its agent has lost its state").into());
        };
        let bad_id = || failed_exit("the allocation's id is no name for a file".into());
        let files = folder.files_of(&task.allocation).ok_or_else(bad_id)?;
        // The service lists a task that has run here only after it was restored from a backup.
        if files.log.exists() {
            return Err(lost_exit("the task has run before, and its exit is forgotten").into());
        }
        if task.stop {
            return Err(stopped_exit().into());
        }

        assignment.run_id = random_token().map_err(|error| failed_exit(error.to_string()))?;
        self.set_limits(task, assignment, topology).map_err(failed_exit)?;
        let service_url = &self.service.client.url();
        let spawner = Spawner { config, topology, node: &self.service.node, service_url };
        match spawner.spawn(task, assignment, &files) {
            Ok(child) => {
                Ok(TrackedTask::started(&task.allocation, assignment.clone(), files, child))
            }
            Err(problem) => {
                let _ = std::fs::remove_file(&files.log);
                remove_state(&files);
                assignment.remove_cgroup();
                Err(failed_exit(problem).into())
            }
        }
    }
}

/// Starts the thread that a listed task needs, if any: for a launch, the one that offers its
/// output; for a job with a terminal, the one that fetches its keys.
fn start_threads(service: &NodeClient, task: &Task, tracked: &mut TrackedTask) {
    let service = service.clone();
    let allocation = task.allocation.clone();
    let files = tracked.files.clone();
    let exit = tracked.exit.clone();
    let thread = thread::Builder::new();
    let started = match (&task.job, files) {
        (None, files) => {
            thread.spawn(move || logs::offer(&service, &allocation, files, &exit)).is_ok()
        }
        (Some(job), Some(files)) if job.options.terminal => {
            thread.spawn(move || keys::fetch(&service, &allocation, &files.input, &exit)).is_ok()
        }
        (Some(_), _) => true,
    };
    tracked.has_threads = started;
}

/// This machine's address on the route to the service. IPv4 is preferred.
fn own_address_towards(client: &Client) -> Option<IpAddr> {
    let service = client.address().to_socket_addrs().ok()?.min_by_key(SocketAddr::is_ipv6)?;
    let any_address = if service.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" };
    let socket = UdpSocket::bind(any_address).ok()?;
    // Connecting a UDP socket picks the route, and sends nothing.
    socket.connect(service).ok()?;
    Some(socket.local_addr().ok()?.ip())
}
