//! Starts the supervisor of a task.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::net::IpAddr;
use std::process::{Child, Command};

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::stat::Mode;
use nix::unistd::{User, mkfifo};
use tightknit_client::{Task, env};
use tightknit_topology::Topology;

use super::account::Identity;
use super::config::TaskConfig;
use super::logs::LogWriter;
use super::state_file::{self, Assignment};
use super::state_folder::TaskFiles;
use super::supervisor::TaskSpec;

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Where ranks run as their owner, the tests of measurements run as this account.
const OWNER_OF_TESTS: &str = "nobody";
/// The only variables of the agent that a supervisor gets. The agent's token is not among them.
const INHERITED_VARIABLES: [&str; 3] = ["PATH", "LANG", "LD_LIBRARY_PATH"];

/// What every task of this agent is started with.
pub(super) struct Spawner<'a> {
    pub config: &'a TaskConfig,
    pub topology: &'a Topology,
    pub node: &'a str,
    pub service_url: &'a str,
}

impl Spawner<'_> {
    /// Makes the task's files, and starts its supervisor. That reads its spec from standard input,
    /// and has the log as standard output and the state file as standard error.
    pub fn spawn(
        &self,
        task: &Task,
        assignment: &Assignment,
        files: &TaskFiles,
    ) -> Result<Child, String> {
        let is_test = task.job.as_ref().is_some_and(|job| job.options.is_test);
        let owner = if is_test { Some(OWNER_OF_TESTS) } else { task.owner.as_deref() };
        let user = self.config.account.user(owner)?;
        let has_terminal = task.job.as_ref().is_some_and(|job| job.options.terminal);
        let spec = TaskSpec {
            task: self.with_addresses(task),
            topology: self.topology.clone(),
            node: self.node.into(),
            account: Identity::of(&user),
            run_id: assignment.run_id.clone(),
            cores: assignment.cores.clone(),
            cgroup: assignment.cgroup.clone(),
            max_log_bytes: self.config.max_log_bytes,
            input: has_terminal.then(|| files.input.clone()),
        };

        let cannot_write = |error| format!("the agent cannot write the job's log: {error}");
        let state = state_file::create(&files.state, assignment).map_err(cannot_write)?;
        let log = LogWriter::create_file(&files.log).map_err(cannot_write)?;
        let cannot_start = |error| format!("cannot start the ranks: {error}");
        if has_terminal {
            let made = mkfifo(&files.input, Mode::S_IRUSR | Mode::S_IWUSR);
            made.map_err(|error| cannot_start(io::Error::from(error)))?;
        }
        let spec = in_memory_file(&spec).map_err(cannot_start)?;
        let mut command = self.supervisor_command(&user);
        let supervisor =
            command.stdin(spec).stdout(log).stderr(state).spawn().map_err(cannot_start)?;
        tracing::info!(allocation = task.allocation, account = user.name, "started");
        Ok(supervisor)
    }

    fn supervisor_command(&self, user: &User) -> Command {
        let mut command = (self.config.supervisor_command)();
        command
            .env_clear()
            .env("PATH", DEFAULT_PATH)
            .env("HOME", &user.dir)
            .env("USER", &user.name)
            .env("LOGNAME", &user.name);
        for name in INHERITED_VARIABLES {
            if let Some(value) = std::env::var_os(name) {
                command.env(name, value);
            }
        }
        if let Some(ca_file) = &self.config.ca_file {
            command.env(env::CA_FILE, ca_file);
        }
        command
    }

    /// Gives the task's ranks the agent's URL of the service, which is known to work from this
    /// node, and the node's own address if that is an IP address.
    fn with_addresses(&self, task: &Task) -> Task {
        let own_address = self.config.address.as_deref();
        let own_ip_address = own_address.filter(|address| address.parse::<IpAddr>().is_ok());
        let mut task = task.clone();
        for container in &mut task.containers {
            container.env.insert(env::URL.into(), self.service_url.into());
            if let Some(address) = own_ip_address {
                container.env.insert(env::ADDRESS.into(), address.into());
            }
        }
        task
    }
}

/// The spec holds the job's secrets, so it never goes to disk. Unlike a pipe, a file in memory takes
/// all of it at once, and has it even if the agent dies.
fn in_memory_file(spec: &TaskSpec) -> io::Result<File> {
    let mut file = File::from(memfd_create("task", MFdFlags::MFD_CLOEXEC)?);
    file.write_all(&serde_json::to_vec(spec)?)?;
    file.rewind()?;
    Ok(file)
}
