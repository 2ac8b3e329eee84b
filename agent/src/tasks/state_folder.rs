//! The folder in which one agent leaves the next all that it knows of its tasks.
//!
//! | Path | Holds |
//! |---|---|
//! | `instance` | The agent's instance, and the boot of the machine that it belongs to. The agent locks it |
//! | `tasks/ID` | The [state](super::state_file) of a task that the service still lists |
//! | `inputs/ID` | A named pipe, for the keys of a task's terminal |
//! | `logs/ID` | A task's [log](super::logs). It outlasts the state, and shows that the task has run |
//!
//! `ID` is that of the task's allocation. Nothing is synced to disk: a loss of power makes a new
//! boot and so a new instance, and no task is started by another instance than its own.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use tightknit_client::shared::random_token;

use crate::error::AgentError;

const BOOT_ID_FILE: &str = "/proc/sys/kernel/random/boot_id";
const MAX_NAME_BYTES: usize = 200;
/// How long a new agent waits for the one before it to exit.
const LOCK_TIMEOUT: Duration = Duration::from_secs(3);
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(20);

pub(super) struct StateFolder {
    root: PathBuf,
    pub instance: String,
    _lock: File,
}

/// The files of one task.
#[derive(Clone)]
pub(super) struct TaskFiles {
    pub state: PathBuf,
    pub input: PathBuf,
    pub log: PathBuf,
}

impl StateFolder {
    /// The folder of an agent that is given none. Several agents may share an account.
    pub fn default_path(node: &str, service_url: &str) -> Result<PathBuf, AgentError> {
        let in_home = || Some(std::env::home_dir()?.join(".local/state"));
        let Some(base) = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).or_else(in_home)
        else {
            return Err(AgentError::BadRequest(
                "this account has no home; give --state-dir".into(),
            ));
        };
        let service = service_url.rsplit("://").next().unwrap_or_default();
        let mut name =
            format!("{node}@{service}").replace(|c: char| c == '/' || !c.is_ascii(), "_");
        name.truncate(MAX_NAME_BYTES);
        Ok(base.join("tightknit").join(name))
    }

    /// Opens the folder, which is made if it does not exist, and keeps other agents out of it.
    pub fn open(path: &Path) -> Result<Self, AgentError> {
        Self::try_open(path).map_err(|error| {
            let problem = format!("cannot keep the tasks' state in {path:?}: {error}");
            AgentError::BadRequest(format!("{problem}; give --state-dir another folder"))
        })
    }

    fn try_open(path: &Path) -> io::Result<Self> {
        let root = std::path::absolute(path)?;
        for folder in ["tasks", "inputs", "logs"] {
            // Logs may hold secrets.
            DirBuilder::new().recursive(true).mode(0o700).create(root.join(folder))?;
        }
        let mut options = File::options();
        let mut file = options.read(true).write(true).create(true).open(root.join("instance"))?;
        lock_alone(&file)?;
        let instance = instance_of_this_boot(&mut file)?;
        Ok(Self { root, instance, _lock: file })
    }

    /// `None` for an id that is no safe name of a file.
    pub fn files_of(&self, allocation: &str) -> Option<TaskFiles> {
        let is_safe = (1..=MAX_NAME_BYTES).contains(&allocation.len())
            && allocation.bytes().all(|byte| byte.is_ascii_alphanumeric());
        is_safe.then(|| TaskFiles {
            state: self.root.join("tasks").join(allocation),
            input: self.root.join("inputs").join(allocation),
            log: self.logs().join(allocation),
        })
    }

    pub fn logs(&self) -> PathBuf {
        self.root.join("logs")
    }

    /// The allocations of the tasks that have a state.
    pub fn allocations(&self) -> io::Result<Vec<String>> {
        let mut allocations = Vec::new();
        for entry in fs::read_dir(self.root.join("tasks"))? {
            allocations.extend(entry?.file_name().into_string());
        }
        Ok(allocations)
    }
}

fn lock_alone(file: &File) -> io::Result<()> {
    let start = Instant::now();
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(()),
            Err(TryLockError::Error(error)) => return Err(error),
            Err(TryLockError::WouldBlock) if start.elapsed() >= LOCK_TIMEOUT => {
                return Err(io::Error::other("another agent is using it"));
            }
            Err(TryLockError::WouldBlock) => thread::sleep(LOCK_POLL_INTERVAL),
        }
    }
}

/// The instance in the file, or a new one if that is from before the machine last started.
fn instance_of_this_boot(file: &mut File) -> io::Result<String> {
    let boot = fs::read_to_string(BOOT_ID_FILE).unwrap_or_default();
    let mut content = Vec::new();
    file.read_to_end(&mut content)?;
    if let Some((instance, its_boot)) = String::from_utf8_lossy(&content).split_once(' ')
        && its_boot == boot
    {
        return Ok(instance.into());
    }
    let instance = random_token().map_err(|error| io::Error::other(error.to_string()))?;
    file.set_len(0)?;
    file.write_all_at(format!("{instance} {boot}").as_bytes(), 0)?;
    Ok(instance)
}
