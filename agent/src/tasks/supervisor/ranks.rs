//! The processes of one task: starting them, and making sure that none is left.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use nix::sys::wait::{Id, WaitPidFlag, waitid, waitpid};
use tightknit_client::{JobTask, Per, env};

use super::TaskSpec;
use super::output::TaskOutput;
use super::terminal::Terminal;
use crate::error::AgentError;
use crate::launch::{
    Master, Process, RankLayout, RankSpec, Relays, RunningRank, explain_start_failure,
    kill_descendants, set_grant_env,
};
use crate::tasks::logs::Stream;

/// How long the last output may take to be written, as to a file on a server that is down.
const OUTPUT_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Ranks<'a> {
    spec: &'a TaskSpec,
    output: &'a TaskOutput,
    running: Vec<RunningRank>,
    relays: Relays,
    terminal: Option<Terminal>,
}

impl<'a> Ranks<'a> {
    pub fn new(spec: &'a TaskSpec, output: &'a TaskOutput, stop_flag: Arc<AtomicBool>) -> Self {
        let is_labelled = spec.task.job.as_ref().is_none_or(|job| job.options.label);
        let stdout = Box::new(output.sink(Stream::Stdout));
        let stderr = Box::new(output.sink(Stream::Stderr));
        let relays = Relays::new(stdout, stderr, is_labelled, stop_flag);
        Self { spec, output, running: Vec::new(), relays, terminal: None }
    }

    pub fn running(&self) -> &[RunningRank] {
        &self.running
    }

    /// Starts every process. With `keys`, the one process gets a terminal.
    pub fn start(&mut self, mut keys: Option<File>) -> Result<(), AgentError> {
        for rank in self.layout() {
            let mut command = self.command_of(&rank)?;
            let process = match keys.take() {
                Some(keys) => self.start_on_terminal(command, &rank, keys)?,
                None => self.start_with_pipes(&mut command, &rank)?,
            };
            self.running.push(RunningRank { rank: rank.rank, gpu: rank.gpu, process });
        }
        Ok(())
    }

    fn layout(&self) -> Vec<RankSpec> {
        let task = &self.spec.task;
        let gpus_per_group = task.containers.first().map_or(0, |container| container.gpus.len());
        // Few of a task's booked cores may be near a rank's GPU, so its ranks share them all.
        let has_own_cores = self.spec.cores.is_some();
        let layout = RankLayout {
            gpus_per_group,
            run_id: self.spec.run_id.clone(),
            topology: (!has_own_cores).then_some(&self.spec.topology),
            master: Master::of_task(task),
            is_set: &|name| task.launch.env.contains_key(name),
        };
        let is_per_container =
            |job: &&JobTask| job.options.per == Per::Container || gpus_per_group == 0;
        let Some(job) = task.job.as_ref().filter(is_per_container) else {
            return task
                .containers
                .iter()
                .flat_map(|container| layout.ranks_of(container))
                .collect();
        };
        let with_index = task.containers.iter().zip(&job.container_indices);
        with_index
            .map(|(container, &index)| layout.process_of(container, index, job.container_count))
            .collect()
    }

    fn command_of(&self, rank: &RankSpec) -> Result<Command, AgentError> {
        let task = &self.spec.task;
        let Some((program, arguments)) = task.launch.command.split_first() else {
            return Err(AgentError::BadRequest("the task has no command".into()));
        };
        let mut command = self.program(program);
        command.args(arguments).envs(&task.launch.env);
        set_grant_env(&mut command, &rank.env);
        command.env(env::RUN_ID, &self.spec.run_id);
        if let Some(job) = &task.job {
            command.env(env::JOB_ID, &job.id);
            command.env(env::JOB_NAME, &job.name);
            command.env(env::ATTEMPT, job.attempt.to_string());
            if let Some((_, index)) = job.id.split_once('_') {
                command.env(env::ARRAY_INDEX, index);
            }
        }
        Ok(command)
    }

    /// The command that runs a task's `program`. For a test that is a subcommand of our own, and a
    /// check of the nodes is ours that becomes the program afterwards.
    fn program(&self, program: &str) -> Command {
        let options = self.spec.task.job.as_ref().map(|job| &job.options);
        let Some(options) = options.filter(|options| options.is_test || options.check_nodes) else {
            return Command::new(program);
        };
        let mut command = Command::new("/proc/self/exe");
        command.arg0("tightknit");
        if options.check_nodes {
            command.args(["measure-rank", "check", &format!("--own-node={}", self.spec.node)]);
            if options.per == Per::Container {
                command.arg("--container");
            }
            command.arg("--");
        }
        command.arg(program);
        command
    }

    fn start_with_pipes(
        &mut self,
        command: &mut Command,
        rank: &RankSpec,
    ) -> Result<Process, AgentError> {
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut process = Process::start(command, rank.cpus)
            .map_err(|error| explain_start_failure(command, &error))?;
        self.relays
            .start(rank.rank, &mut process.child)
            .map_err(AgentError::host("start a thread"))?;
        Ok(process)
    }

    /// Takes the command, so that its ends of the terminal are closed once it has started.
    fn start_on_terminal(
        &mut self,
        mut command: Command,
        rank: &RankSpec,
        keys: File,
    ) -> Result<Process, AgentError> {
        let terminal = Terminal::open(&mut command, keys, self.output.sink(Stream::Stdout));
        self.terminal = Some(terminal.map_err(AgentError::host("open a terminal"))?);
        Process::start_on_terminal(&mut command, rank.cpus)
            .map_err(|error| explain_start_failure(&command, &error))
    }

    /// Reaps the processes that ranks have abandoned, and that have ended since.
    pub fn reap_orphans(&self) {
        let peek = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
        while let Some(pid) = waitid(Id::All, peek).ok().and_then(|status| status.pid()) {
            // A rank is reaped last, so that no other process can get the id of its group.
            if self.running.iter().any(|rank| rank.process.group() == pid.as_raw()) {
                return;
            }
            let _ = waitpid(pid, None);
        }
    }

    /// Kills all that is left of the task, and passes on its last output.
    pub fn finish(self) -> Result<(), AgentError> {
        let Self { running, relays, terminal, .. } = self;
        drop(running);
        let killed = kill_descendants();
        let deadline = Instant::now() + OUTPUT_TIMEOUT;
        if let Some(terminal) = terminal {
            terminal.finish(deadline);
        }
        let relayed = relays.finish(|| Instant::now() >= deadline);
        killed?;
        relayed.map_err(AgentError::host("read the ranks' output"))
    }
}
