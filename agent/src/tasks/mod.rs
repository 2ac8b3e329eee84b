//! The jobs that the agent has started. Each is a process of our own, under the job's account, which
//! starts and supervises the node's ranks as `tightknit run` does.

mod account;
mod launcher;
mod output;

use std::collections::{BTreeMap, HashMap};
use std::io::Write;
use std::net::{SocketAddr, ToSocketAddrs, UdpSocket};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tightknit_client::{Client, Exit, Task, env};
use tightknit_topology::Topology;

pub use account::Account;
use launcher::LaunchSpec;
pub use launcher::run_task;

use crate::error::AgentError;
use crate::launch::die_with_parent;

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const DEFAULT_MAX_GRACE: Duration = Duration::from_secs(120);
/// When the agent stops: the default grace, and then time to pass on the last output.
const STOP_TIME: Duration = Duration::from_secs(35);

/// How an agent starts ranks.
#[non_exhaustive]
pub struct TaskConfig {
    /// Whose they are.
    pub account: Account,
    /// Where other nodes reach them, if not at this machine's address on the route to the service.
    pub address: Option<String>,
    /// The authority of the service's certificate, for the ranks.
    pub ca_file: Option<PathBuf>,
    /// The longest that ranks may take once they are told to stop, whatever their job asks for.
    pub max_grace: Duration,
    /// Makes a process that calls `run_task`.
    launcher: fn() -> Command,
}

impl TaskConfig {
    /// `launcher` must make a command whose process calls `run_task`.
    pub fn new(account: Account, launcher: fn() -> Command) -> Self {
        Self { account, address: None, ca_file: None, max_grace: DEFAULT_MAX_GRACE, launcher }
    }
}

/// A task that this agent has seen. It is kept until the service forgets it, so that it starts once.
struct Started {
    gpus: Vec<usize>,
    /// `None` once it has ended.
    launcher: Option<Child>,
    told_to_stop: Option<Instant>,
    is_wanted: bool,
    exit: Sender<Exit>,
    upload: Option<JoinHandle<()>>,
}

pub(crate) struct Tasks {
    client: Client,
    node: String,
    instance: String,
    launching: Option<TaskConfig>,
    started: HashMap<String, Started>,
}

impl Tasks {
    pub fn new(
        client: &Client,
        node: &str,
        instance: &str,
        launching: Option<TaskConfig>,
    ) -> Result<Self, AgentError> {
        launching
            .iter()
            .try_for_each(|launching| launching.account.check())
            .map_err(AgentError::BadRequest)?;
        Ok(Self {
            client: client.clone(),
            node: node.into(),
            instance: instance.into(),
            launching,
            started: HashMap::new(),
        })
    }

    /// `None` if it starts no ranks.
    pub fn address(&mut self) -> Option<String> {
        let launching = self.launching.as_mut()?;
        launching.address = launching.address.take().or_else(|| {
            let service =
                self.client.address().to_socket_addrs().ok()?.min_by_key(SocketAddr::is_ipv6)?;
            // Connecting a UDP socket picks the route, and sends nothing.
            let probe =
                UdpSocket::bind(if service.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).ok()?;
            probe
                .connect(service)
                .and_then(|()| probe.local_addr())
                .ok()
                .map(|own| own.ip().to_string())
        });
        launching.address.clone()
    }

    /// Starts the tasks that are new, and stops those that should not run.
    pub fn follow(&mut self, tasks: &[Task], topology: &Topology) {
        for task in tasks {
            if !self.started.contains_key(&task.allocation) {
                let started = self.start(task, topology);
                self.started.insert(task.allocation.clone(), started);
            }
        }
        for (id, started) in &mut self.started {
            let task = tasks.iter().find(|task| task.allocation == *id);
            started.is_wanted = task.is_some();
            if task.is_none_or(|task| task.stop) {
                started.stop();
            }
        }
    }

    /// The GPUs of the launchers that still run.
    pub fn busy_gpus(&mut self) -> Vec<usize> {
        let max_grace =
            self.launching.as_ref().map_or(Duration::ZERO, |launching| launching.max_grace);
        for (id, started) in &mut self.started {
            if started.told_to_stop.is_some_and(|told| told.elapsed() > max_grace) {
                // Its ranks die with it, and its guard clears away what they started.
                let _ = started.launcher.as_mut().map(Child::kill);
            }
            if let Some(status) =
                started.launcher.as_mut().and_then(|launcher| launcher.try_wait().ok()?)
            {
                let code =
                    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1);
                tracing::info!(allocation = id, code, "ended");
                let _ = started.exit.send(exit(code as u8, None));
                started.launcher = None;
            }
        }
        self.started.retain(|_, started| started.is_wanted || started.launcher.is_some());
        self.started
            .values()
            .filter(|started| started.launcher.is_some())
            .flat_map(|started| started.gpus.clone())
            .collect()
    }

    pub fn stop_all(&mut self) {
        self.started.values_mut().for_each(Started::stop);
        let (start, mut quiet_since) = (Instant::now(), Instant::now());
        let is_uploading =
            |started: &Started| started.upload.as_ref().is_some_and(|upload| !upload.is_finished());
        while start.elapsed() < STOP_TIME {
            if !self.busy_gpus().is_empty() {
                quiet_since = Instant::now();
            } else if !self.started.values().any(is_uploading)
                || quiet_since.elapsed() > STOP_TIME / 10
            {
                return;
            }
            thread::sleep(Duration::from_millis(20));
        }
    }

    fn start(&self, task: &Task, topology: &Topology) -> Started {
        let (sender, exits) = mpsc::channel();
        let mut launcher = self.spawn(task, topology).inspect_err(|problem| {
            tracing::warn!(allocation = task.allocation, "not started: {problem}");
            let _ = sender.send(exit(1, Some(problem.clone())));
        });
        let pipes = launcher
            .as_mut()
            .ok()
            .and_then(|launcher| launcher.stdout.take().zip(launcher.stderr.take()));
        let (client, node, id) = (self.client.clone(), self.node.clone(), task.allocation.clone());
        let upload = thread::Builder::new()
            .spawn(move || output::upload(&client, &node, &id, pipes, &exits))
            .ok();
        let gpus = task.containers.iter().flat_map(|container| container.gpus.clone()).collect();
        Started {
            gpus,
            launcher: launcher.ok(),
            told_to_stop: None,
            is_wanted: true,
            exit: sender,
            upload,
        }
    }

    fn spawn(&self, task: &Task, topology: &Topology) -> Result<Child, String> {
        let launching = self.launching.as_ref().filter(|_| task.instance == self.instance);
        let launching = launching.ok_or("the agent has been restarted, which ended its ranks")?;
        if task.stop {
            return Err("the job was stopped before its ranks had started".into());
        }
        let (user, mut task) = (launching.account.user(task.owner.as_deref())?, task.clone());
        // The agent's own way to the service is known to work from here. Its token stays its own.
        let own = [
            (env::URL, Some(self.client.url())),
            (
                env::ADDRESS,
                launching
                    .address
                    .clone()
                    .filter(|address| address.parse::<std::net::IpAddr>().is_ok()),
            ),
        ];
        for container in &mut task.containers {
            container.env.extend(
                own.iter().filter_map(|(name, value)| Some((name.to_string(), value.clone()?))),
            );
        }
        let inherited = ["PATH", "LANG", "LD_LIBRARY_PATH"];

        let mut variables = BTreeMap::from([
            ("PATH", DEFAULT_PATH.into()),
            ("HOME", user.dir.clone().into_os_string()),
        ]);
        variables.extend(["USER", "LOGNAME"].map(|name| (name, user.name.clone().into())));
        variables
            .extend(inherited.into_iter().filter_map(|name| Some((name, std::env::var_os(name)?))));

        variables.extend(launching.ca_file.clone().map(|path| (env::CA_FILE, path.into())));

        let mut command = (launching.launcher)();
        command
            .env_clear()
            .envs(variables)
            .current_dir("/")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());

        let mut launcher = die_with_parent(&mut command, None)
            .spawn()
            .map_err(|error| format!("cannot start the ranks: {error}"))?;
        tracing::info!(allocation = task.allocation, account = user.name, "started");
        let order = serde_json::to_vec(&LaunchSpec {
            task,
            topology: topology.clone(),
            account: user.name,
        })
        .unwrap_or_default();
        // It may be more than a pipe holds.
        let _ = launcher
            .stdin
            .take()
            .map(|mut pipe| thread::Builder::new().spawn(move || pipe.write_all(&order)));
        Ok(launcher)
    }
}

impl Started {
    fn stop(&mut self) {
        if let Some(launcher) = self.launcher.as_ref().filter(|_| self.told_to_stop.is_none()) {
            self.told_to_stop = Some(Instant::now());
            let _ = [Signal::SIGTERM, Signal::SIGCONT]
                .map(|signal| kill(Pid::from_raw(launcher.id() as i32), signal));
        }
    }
}

fn exit(code: u8, problem: Option<String>) -> Exit {
    let mut exit = Exit::default();
    (exit.code, exit.problem) = (code, problem);
    exit
}
