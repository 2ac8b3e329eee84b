//! The state of one task: lines of JSON, which the agent and the task's supervisor append.
//!
//! The agent locks the file before it starts the supervisor, which inherits the lock. So the file is
//! locked exactly while there is a supervisor, and any later agent can tell.
//!
//! The next version's agent reads what this version's supervisor writes, so a field may be added
//! but never renamed. A line that cannot be read is skipped.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use serde::{Deserialize, Serialize};
use tightknit_client::TaskExit;

use super::limits::{CoreShare, TaskCgroup};
use super::overuse::MemoryShare;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Line {
    /// By the agent, before it starts the supervisor.
    Assigned(Assignment),
    /// By the supervisor, before it starts any rank.
    Started { pid: i32 },
    /// By the agent: whether the service wants the task stopped. SIGTERM is sent once for each time
    /// that this becomes true, since a second one could spoil a checkpoint.
    Stopping(bool),
    /// By the supervisor, once the task's processes are gone and its log is whole.
    Ended(Ended),
}

/// What an agent must know of a task that the service may no longer list.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Assignment {
    pub gpus: Vec<usize>,
    /// The UUIDs of the task's MIG instances.
    pub mig_uuids: Vec<String>,
    /// Whether the task has fractions or no GPU, so that no device tells when it has stopped.
    pub has_no_own_device: bool,
    /// The memory of the task's fractions, by GPU.
    pub memory_shares: BTreeMap<usize, MemoryShare>,
    /// The cores that the task has booked.
    pub cores: Option<CoreShare>,
    pub cgroup: Option<TaskCgroup>,
    /// Marks every process of the task.
    pub run_id: String,
    pub grace_seconds: Option<u32>,
    pub wants_exit: bool,
}

impl Assignment {
    pub fn remove_cgroup(&self) {
        if let Some(cgroup) = &self.cgroup {
            cgroup.remove();
        }
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Ended {
    /// Its `stopped` says whether any signal stopped the task. It has no `tail`.
    pub exit: TaskExit,
    /// Where the last few kilobytes of the log begin.
    pub tail_offset: u64,
}

/// What the lines of a state file come to.
#[derive(Default)]
pub(super) struct TaskState {
    pub assignment: Assignment,
    /// The supervisor's process id. Without it, no rank has been started.
    pub pid: Option<i32>,
    pub is_stopping: bool,
    pub was_ever_stopping: bool,
    pub ended: Option<Ended>,
}

impl TaskState {
    /// A file that is gone reads as empty.
    pub fn read(path: &Path) -> Self {
        let mut state = Self::default();
        for text in fs::read(path).unwrap_or_default().split(|&byte| byte == b'\n') {
            match serde_json::from_slice(text) {
                Ok(Line::Assigned(assignment)) => state.assignment = assignment,
                Ok(Line::Started { pid }) => state.pid = Some(pid),
                Ok(Line::Stopping(is_stopping)) => {
                    state.is_stopping = is_stopping;
                    state.was_ever_stopping |= is_stopping;
                }
                Ok(Line::Ended(ended)) => state.ended = Some(ended),
                Err(_) => {}
            }
        }
        state
    }
}

/// Makes and locks the state file of a new task. The first line takes the block of the disk into
/// which all later lines fit, so a disk that fills up later loses no exit code.
pub(super) fn create(path: &Path, assignment: &Assignment) -> io::Result<File> {
    let file = File::options().append(true).create_new(true).mode(0o600).open(path)?;
    file.lock()?;
    append(&file, &Line::Assigned(assignment.clone()))?;
    Ok(file)
}

/// Appends a line with one write, so that the two writers' lines do not mix.
pub(super) fn append(mut file: &File, line: &Line) -> io::Result<()> {
    let mut bytes = serde_json::to_vec(line)?;
    bytes.push(b'\n');
    file.write_all(&bytes)
}

/// Whether the task of this state file has a supervisor.
pub(super) fn is_supervised(path: &Path) -> bool {
    let Ok(file) = File::open(path) else { return false };
    matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock))
}
