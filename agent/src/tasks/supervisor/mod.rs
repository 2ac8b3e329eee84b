//! A task's supervisor: the process that runs the task's ranks, whatever becomes of the agent.
//!
//! It gets its files already open, and then switches to the job's account for good. The agent sends
//! it SIGTERM to stop the ranks, and later [`KILL_SIGNAL`] to kill them.

mod output;
mod ranks;
mod terminal;

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, SystemTime};

use nix::sys::prctl::set_child_subreaper;
use nix::sys::signal::raise;
use nix::unistd::{getpid, setsid};
use serde::{Deserialize, Serialize};
use tightknit_client::{Task, TaskExit};
use tightknit_topology::Topology;

use super::account::{self, Identity};
use super::limits::{CoreShare, TaskCgroup};
use super::logs::LogWriter;
use super::state_file::{self, Ended, Line};
use super::tracked::{failed_exit, stopped_exit};
use crate::error::AgentError;
use crate::launch::{Ending, Inbox, KILL_SIGNAL, StopRule, Verdict, lock_granted, supervise};
use output::TaskOutput;
use ranks::Ranks;

/// The exit code of a task whose command or folder is wrong, as of `tightknit run`.
const BAD_REQUEST_CODE: u8 = 2;

/// What the agent gives a supervisor on its standard input, as JSON.
#[derive(Serialize, Deserialize)]
pub(super) struct TaskSpec {
    pub task: Task,
    pub topology: Topology,
    pub node: String,
    pub account: Identity,
    /// Marks every process of the task.
    pub run_id: String,
    pub cores: Option<CoreShare>,
    pub cgroup: Option<TaskCgroup>,
    pub max_log_bytes: u64,
    /// The named pipe that brings keys, if the task has a terminal.
    pub input: Option<PathBuf>,
}

/// The main function of a supervisor. It fails only if it cannot record how its task ended.
pub fn run_supervisor() -> Result<(), AgentError> {
    // A session of its own keeps a Ctrl-C for the agent from reaching the task.
    setsid().map_err(AgentError::host("start a session"))?;
    let cannot_record = AgentError::host("write the task's state");
    let state = own_file(io::stderr()).map_err(&cannot_record)?;
    let spec = read_spec().map_err(AgentError::host("read the task"))?;
    let log = own_file(io::stdout()).map_err(AgentError::host("open the log"))?;
    let output = TaskOutput::new(LogWriter::new(log, spec.max_log_bytes));

    // From this line on the agent may signal, so the handlers come first.
    let mut inbox = Inbox::open(&spec.run_id).map_err(AgentError::host("catch signals"))?;
    state_file::append(&state, &Line::Started { pid: getpid().as_raw() })
        .map_err(&cannot_record)?;

    let mut exit = run_task(&spec, &mut inbox, &output, &state).unwrap_or_else(exit_of_error);
    if let Some(problem) = output.take_failure() {
        exit = failed_exit(problem);
    } else if let Some(problem) =
        exit.problem.as_ref().filter(|_| exit.rank.is_none() && !exit.stopped)
    {
        output.note(problem);
    }
    let ended = Ended { exit, tail_offset: output.tail_offset() };
    state_file::append(&state, &Line::Ended(ended)).map_err(&cannot_record)
}

fn own_file(stream: impl AsFd) -> io::Result<File> {
    Ok(stream.as_fd().try_clone_to_owned()?.into())
}

fn read_spec() -> io::Result<TaskSpec> {
    let mut json = Vec::new();
    io::stdin().read_to_end(&mut json)?;
    Ok(serde_json::from_slice(&json)?)
}

/// Runs the task to its end, and leaves none of its processes.
fn run_task(
    spec: &TaskSpec,
    inbox: &mut Inbox,
    output: &TaskOutput,
    state: &File,
) -> Result<TaskExit, AgentError> {
    let task = &spec.task;
    let keys = spec.input.as_deref().map(terminal::open_keys).transpose();
    let keys = keys.map_err(AgentError::host("open the terminal's input"))?;
    if let Some(cgroup) = &spec.cgroup {
        cgroup.join().map_err(AgentError::host("join the task's cgroup"))?;
    }
    if let Some(cores) = &spec.cores {
        // Without a cgroup this is all that keeps the task to its cores, and it may fail.
        let _ = cores.pin();
    }
    account::switch_to(&spec.account).map_err(AgentError::host("change to the job's account"))?;
    // What the ranks leave behind then becomes ours, wherever it has gone to hide.
    set_child_subreaper(true).map_err(AgentError::host("become a subreaper"))?;
    enter_directory(task.launch.directory.as_deref(), &spec.account.name)?;
    output.copy_to_file_of(spec)?;
    let _locks = lock_granted(&spec.topology, &task.containers)?;
    if inbox.take_stop_signal().is_some() {
        return Ok(stopped_exit());
    }

    let mut ranks = Ranks::new(spec, output, inbox.stop_flag());
    let verdict = ranks.start(keys).and_then(|()| watch(&ranks, task, inbox, state));
    let cleaned_up = ranks.finish();
    let mut exit = exit_of_verdict(&verdict?);
    // The GPUs stay out of use while a process has them, so the exit code can stand.
    if let Err(error) = cleaned_up {
        exit.problem = Some(error.to_string());
    }
    Ok(exit)
}

fn watch(
    ranks: &Ranks,
    task: &Task,
    inbox: &mut Inbox,
    state: &File,
) -> Result<Verdict, AgentError> {
    let rule = StopRule {
        grace: task.launch.grace_seconds.map(|seconds| Duration::from_secs(seconds.into())),
        has_outside_deadline: Arc::new(AtomicBool::new(true)),
    };
    let each_round = || {
        ranks.reap_orphans();
        // Without its state file, no agent could ever find the task or stop it.
        if state.metadata().is_ok_and(|metadata| metadata.nlink() == 0) {
            let _ = raise(KILL_SIGNAL);
        }
    };
    supervise(ranks.running(), inbox, &rule, each_round)
        .map_err(AgentError::host("watch the ranks"))
}

/// Enters the task's directory. A task without one runs in the account's home, or else in `/`.
fn enter_directory(directory: Option<&str>, account: &str) -> Result<(), AgentError> {
    std::env::set_current_dir("/").map_err(AgentError::host("enter the root folder"))?;
    let Some(directory) = directory else {
        if let Some(home) = std::env::home_dir() {
            let _ = std::env::set_current_dir(home);
        }
        return Ok(());
    };
    std::env::set_current_dir(directory).map_err(|error| {
        AgentError::BadRequest(format!(
            "cannot enter {directory:?}: {error}; give --directory a folder that every node has, \
             and that account {account} may enter"
        ))
    })
}

fn exit_of_verdict(verdict: &Verdict) -> TaskExit {
    let mut exit = TaskExit::default();
    exit.code = verdict.ending.code();
    exit.stopped = verdict.was_stopped;
    exit.lost_rank = verdict.lost_rank;
    exit.failed_ms = verdict.failed_at.map(milliseconds_since_1970);
    if let Ending::Failed { rank, .. } = verdict.ending {
        exit.rank = Some(rank);
        exit.problem = verdict.ending.problem().filter(|_| !verdict.was_stopped);
    }
    exit
}

fn exit_of_error(error: AgentError) -> TaskExit {
    let mut exit = failed_exit(error.to_string());
    if matches!(error, AgentError::BadRequest(_)) {
        exit.code = BAD_REQUEST_CODE;
    }
    exit
}

fn milliseconds_since_1970(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}
