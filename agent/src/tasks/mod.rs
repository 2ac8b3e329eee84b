//! The agent's tasks: starts a launcher for each that the service lists, and stops and reaps it.

mod account;
mod config;
mod launcher;
mod output;

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::process::Child;
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tightknit_client::{Client, Exit, Task};
use tightknit_topology::Topology;

use crate::error::AgentError;
use crate::launch::shell_exit_code;
pub use account::Account;
pub use config::TaskConfig;
pub use launcher::run_task;
use output::{OutputPipes, Uploader};

/// How long an agent that is stopping waits in all: the ranks' default grace, and a little more.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(35);
/// How long it waits for the last output to be uploaded, once all launchers have ended.
const LAST_UPLOAD_TIMEOUT: Duration = Duration::from_millis(3500);
const SHUTDOWN_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// All tasks of one agent.
pub(crate) struct TaskManager {
    client: Client,
    node: String,
    /// The random id of this agent process. A task names the instance that is to run it.
    instance: String,
    /// `None` for an agent that starts no ranks.
    config: Option<TaskConfig>,
    /// By the id of their allocation.
    tasks: HashMap<String, TrackedTask>,
}

impl TaskManager {
    pub fn new(
        client: &Client,
        node: &str,
        instance: &str,
        config: Option<TaskConfig>,
    ) -> Result<Self, AgentError> {
        if let Some(config) = &config {
            config.account.check().map_err(AgentError::BadRequest)?;
        }
        Ok(Self {
            client: client.clone(),
            node: node.into(),
            instance: instance.into(),
            config,
            tasks: HashMap::new(),
        })
    }

    /// Where other nodes reach this node's ranks. `None` if the agent starts no ranks.
    pub fn launch_address(&mut self) -> Option<String> {
        let config = self.config.as_mut()?;
        if config.address.is_none() {
            config.address = own_address_towards(&self.client).map(|address| address.to_string());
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
        for (allocation, tracked) in &mut self.tasks {
            let listed = listed_tasks.iter().find(|task| task.allocation == *allocation);
            tracked.is_listed = listed.is_some();
            if listed.is_none_or(|task| task.stop) {
                tracked.stop();
            }
        }
    }

    /// Kills the launchers whose grace is over, collects those that have ended, and forgets the
    /// ended tasks that the service has forgotten.
    pub fn reap(&mut self) {
        let max_grace = self.config.as_ref().map_or(Duration::ZERO, |config| config.max_grace);
        for (allocation, tracked) in &mut self.tasks {
            tracked.reap(allocation, max_grace);
        }
        self.tasks.retain(|_, tracked| tracked.is_listed || tracked.is_running());
    }

    /// The GPUs of the launchers that were still running at the last [`Self::reap`].
    pub fn busy_gpus(&self) -> Vec<usize> {
        let running = self.tasks.values().filter(|tracked| tracked.is_running());
        running.flat_map(|tracked| tracked.gpus.iter().copied()).collect()
    }

    /// Stops every task, and waits for the launchers to end and for their output to be uploaded.
    pub fn stop_all(&mut self) {
        for tracked in self.tasks.values_mut() {
            tracked.stop();
        }
        let start = Instant::now();
        let mut last_seen_busy = start;
        while start.elapsed() < SHUTDOWN_TIMEOUT {
            self.reap();
            if self.busy_gpus().is_empty() {
                let is_uploading = self.tasks.values().any(TrackedTask::is_uploading);
                if !is_uploading || last_seen_busy.elapsed() > LAST_UPLOAD_TIMEOUT {
                    return;
                }
            } else {
                last_seen_busy = Instant::now();
            }
            thread::sleep(SHUTDOWN_POLL_INTERVAL);
        }
    }

    /// Starts a task's launcher and its uploader. If the launcher does not start, the uploader
    /// passes on an exit that says why.
    fn start(&self, task: &Task, topology: &Topology) -> TrackedTask {
        let (exit_sender, exit_receiver) = mpsc::channel();
        let mut launcher = match self.spawn_launcher(task, topology) {
            Ok(launcher) => Some(launcher),
            Err(problem) => {
                tracing::warn!(allocation = task.allocation, "not started: {problem}");
                let _ = exit_sender.send(exit(1, Some(problem)));
                None
            }
        };
        let pipes = launcher.as_mut().and_then(OutputPipes::take_from);
        let uploader = Uploader {
            client: self.client.clone(),
            node: self.node.clone(),
            allocation: task.allocation.clone(),
        };
        let uploader = thread::Builder::new().spawn(move || uploader.run(pipes, &exit_receiver));
        TrackedTask {
            gpus: task.containers.iter().flat_map(|container| container.gpus.clone()).collect(),
            launcher,
            stop_requested_at: None,
            is_listed: true,
            exit_sender,
            uploader: uploader.ok(),
        }
    }

    fn spawn_launcher(&self, task: &Task, topology: &Topology) -> Result<Child, String> {
        let config = match &self.config {
            Some(config) if task.instance == self.instance => config,
            _ => return Err("the agent has been restarted, which ended its ranks".into()),
        };
        if task.stop {
            return Err("the job was stopped before its ranks had started".into());
        }
        launcher::spawn(config, task, topology, &self.client.url())
    }
}

/// A task that this agent has seen. It is kept until the service forgets it, so that it starts only
/// once.
struct TrackedTask {
    gpus: Vec<usize>,
    /// `None` once the launcher has ended, or if it never started.
    launcher: Option<Child>,
    stop_requested_at: Option<Instant>,
    /// Whether the service's latest work lists the task.
    is_listed: bool,
    /// Hands the launcher's exit to the uploader.
    exit_sender: Sender<Exit>,
    uploader: Option<JoinHandle<()>>,
}

impl TrackedTask {
    fn is_running(&self) -> bool {
        self.launcher.is_some()
    }

    fn is_uploading(&self) -> bool {
        self.uploader.as_ref().is_some_and(|uploader| !uploader.is_finished())
    }

    /// Asks the launcher to stop, unless it has been asked already.
    fn stop(&mut self) {
        let Some(launcher) = &self.launcher else { return };
        if self.stop_requested_at.is_some() {
            return;
        }
        self.stop_requested_at = Some(Instant::now());
        let pid = Pid::from_raw(launcher.id() as i32);
        let _ = kill(pid, Signal::SIGTERM);
        // A suspended launcher must run in order to see the signal.
        let _ = kill(pid, Signal::SIGCONT);
    }

    fn reap(&mut self, allocation: &str, max_grace: Duration) {
        let Some(launcher) = &mut self.launcher else { return };
        if self.stop_requested_at.is_some_and(|requested| requested.elapsed() > max_grace) {
            // The ranks die with their launcher, and its guard kills what they started.
            let _ = launcher.kill();
        }
        if let Ok(Some(status)) = launcher.try_wait() {
            let code = shell_exit_code(status);
            tracing::info!(allocation, code, "ended");
            let _ = self.exit_sender.send(exit(code, None));
            self.launcher = None;
        }
    }
}

fn exit(code: u8, problem: Option<String>) -> Exit {
    let mut exit = Exit::default();
    exit.code = code;
    exit.problem = problem;
    exit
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
