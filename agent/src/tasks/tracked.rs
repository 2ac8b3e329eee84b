//! One task as its agent follows it: from its supervisor's start, or adoption, to its exit.

use std::fs::{self, File};
use std::process::Child;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tightknit_client::{TaskExit, TaskOveruse};

use super::limits::TaskCgroup;
use super::logs::read_tail;
use super::state_file::{self, Assignment, Ended, Line, TaskState};
use super::state_folder::TaskFiles;
use crate::launch::{KILL_SIGNAL, kill_marked, signal_exit_code};

/// A supervisor that has been told to kill its ranks, and is still there after this long, is killed
/// itself. It gives up on a process that does not die a little sooner.
const SUPERVISOR_KILL_TIMEOUT: Duration = Duration::from_secs(130);
/// How much of each end of a long problem is kept. A problem may quote a user's command, and must
/// fit in a report and in the first block of a state file.
const PROBLEM_END_BYTES: usize = 240;

/// Where a task's exit appears. Other threads hold it too.
pub(super) type ExitSlot = Arc<OnceLock<TaskExit>>;

pub(super) struct TrackedTask {
    allocation: String,
    pub assignment: Assignment,
    /// `None` if the task was never started here.
    pub files: Option<TaskFiles>,
    phase: Phase,
    /// Whether the service's present order is to stop.
    is_stopping: bool,
    /// Whether SIGTERM must still be sent for that order.
    owes_sigterm: bool,
    kill_at: Option<Instant>,
    has_sent_kill: bool,
    pub exit: ExitSlot,
    /// The most GPU memory beyond its share that this agent has seen the task use.
    pub overuse: Option<TaskOveruse>,
    /// Whether the service's latest work lists the task.
    pub is_listed: bool,
    /// Whether this agent has started the threads that carry the task's output or keys.
    pub has_threads: bool,
}

enum Phase {
    /// The supervisor runs. It is no child if an earlier agent started it.
    Supervised(Option<Child>),
    /// The supervisor was killed, and what its ranks left behind is being killed too.
    Orphaned,
    Ended,
}

impl TrackedTask {
    /// A task whose supervisor this agent has just started.
    pub fn started(
        allocation: &str,
        assignment: Assignment,
        files: TaskFiles,
        child: Child,
    ) -> Self {
        Self::new(allocation, assignment, Some(files), Phase::Supervised(Some(child)))
    }

    /// A task that will never start here, and its exit.
    pub fn not_started(allocation: &str, assignment: Assignment, exit: TaskExit) -> Self {
        let mut task = Self::new(allocation, assignment, None, Phase::Ended);
        task.end(exit);
        task
    }

    /// A task that an earlier agent has left. `None` if that agent died before the task could
    /// start; its files are then removed, so that it can be started now.
    pub fn adopted(allocation: &str, files: TaskFiles) -> Option<Self> {
        // In this order, since a supervisor that is gone writes nothing more.
        let is_supervised = state_file::is_supervised(&files.state);
        let state = TaskState::read(&files.state);
        if !is_supervised && state.pid.is_none() {
            state.assignment.remove_cgroup();
            let _ = fs::remove_file(&files.log);
            remove_state(&files);
            return None;
        }
        let mut task =
            Self::new(allocation, state.assignment, Some(files), Phase::Supervised(None));
        task.is_stopping = state.is_stopping;
        Some(task)
    }

    fn new(
        allocation: &str,
        assignment: Assignment,
        files: Option<TaskFiles>,
        phase: Phase,
    ) -> Self {
        Self {
            allocation: allocation.into(),
            assignment,
            files,
            phase,
            is_stopping: false,
            owes_sigterm: false,
            kill_at: None,
            has_sent_kill: false,
            exit: ExitSlot::default(),
            overuse: None,
            // An adopted task counts as listed until the first work says otherwise.
            is_listed: true,
            has_threads: false,
        }
    }

    pub fn is_running(&self) -> bool {
        !matches!(self.phase, Phase::Ended)
    }

    /// Sends SIGTERM, unless that has been done. With a `grace`, SIGKILL follows at the latest then.
    pub fn stop(&mut self, grace: Option<Duration>) {
        let deadline = grace.map(|grace| Instant::now() + grace);
        self.kill_at = self.kill_at.into_iter().chain(deadline).min();
        if !self.is_stopping {
            self.note_stopping(true);
            self.owes_sigterm = !self.signal(Signal::SIGTERM);
        }
    }

    /// Follows a notice that has been withdrawn.
    pub fn run_on(&mut self) {
        if self.is_stopping {
            // A task that obeyed the notice while no agent ran has not finished its work.
            self.reap();
            self.owes_sigterm = false;
        }
        if self.is_stopping && self.is_running() {
            self.note_stopping(false);
        }
    }

    fn note_stopping(&mut self, is_stopping: bool) {
        self.is_stopping = is_stopping;
        if let Some(files) = &self.files
            && let Ok(file) = File::options().append(true).open(&files.state)
        {
            let _ = state_file::append(&file, &Line::Stopping(is_stopping));
        }
    }

    /// Returns whether the signal was sent.
    fn signal(&self, signal: Signal) -> bool {
        self.supervisor().is_some_and(|pid| kill(pid, signal).is_ok())
    }

    /// The id of the supervisor, while it runs. An adopted one may not have written it yet.
    pub fn supervisor(&self) -> Option<Pid> {
        let pid = match (&self.phase, &self.files) {
            (Phase::Supervised(Some(child)), _) => Some(child.id() as i32),
            // The lock shows that the id is still the supervisor's.
            (Phase::Supervised(None), Some(files)) if state_file::is_supervised(&files.state) => {
                TaskState::read(&files.state).pid
            }
            _ => None,
        };
        pid.filter(|&pid| pid > 1).map(Pid::from_raw)
    }

    /// Kills the ranks if their grace is over, and notes the exit if the supervisor has ended.
    pub fn reap(&mut self) {
        let Some(files) = self.files.clone() else { return };
        let has_ended = match &mut self.phase {
            Phase::Supervised(Some(child)) => !matches!(child.try_wait(), Ok(None)),
            Phase::Supervised(None) => !state_file::is_supervised(&files.state),
            Phase::Orphaned => true,
            Phase::Ended => return,
        };
        let cgroup = self.assignment.cgroup.as_ref();
        let is_out_of_memory = cgroup.is_some_and(TaskCgroup::has_run_out_of_memory);
        if is_out_of_memory && !self.has_sent_kill {
            // The kernel kills one process, and the others might wait for that one for ever.
            self.kill_at = Some(Instant::now());
        }
        if !has_ended {
            return self.signal_if_due();
        }
        let state = TaskState::read(&files.state);
        let was_cut_off = state.ended.is_none() && state.pid.is_some();
        let has_leftovers = match cgroup {
            Some(cgroup) => cgroup.kill_all(),
            None => was_cut_off && kill_marked(&self.assignment.run_id),
        };
        // A supervisor that has recorded an exit has waited for the leftovers for long enough.
        if was_cut_off && has_leftovers {
            self.phase = Phase::Orphaned;
            return;
        }
        let mut exit = exit_of(state, self.is_stopping, &files);
        if is_out_of_memory {
            exit = out_of_memory_exit(exit.tail);
        }
        tracing::info!(allocation = self.allocation, code = exit.code, "ended");
        self.end(exit);
    }

    fn signal_if_due(&mut self) {
        if self.owes_sigterm {
            self.owes_sigterm = !self.signal(Signal::SIGTERM);
            return;
        }
        let Some(overdue) = self.kill_at.and_then(|at| Instant::now().checked_duration_since(at))
        else {
            return;
        };
        if overdue > SUPERVISOR_KILL_TIMEOUT {
            self.signal(Signal::SIGKILL);
        } else if !self.has_sent_kill {
            self.has_sent_kill = self.signal(KILL_SIGNAL);
            // A suspended supervisor must run in order to see the signal.
            self.signal(Signal::SIGCONT);
        }
    }

    fn end(&mut self, mut exit: TaskExit) {
        exit.allocation = self.allocation.clone();
        self.phase = Phase::Ended;
        let _ = self.exit.set(exit);
    }
}

/// Removes all files of a task but its log.
pub(super) fn remove_state(files: &TaskFiles) {
    let _ = fs::remove_file(&files.input);
    let _ = fs::remove_file(&files.state);
}

/// The exit of a task whose supervisor has ended.
fn exit_of(state: TaskState, is_stopping: bool, files: &TaskFiles) -> TaskExit {
    let Some(Ended { mut exit, tail_offset }) = state.ended else {
        return match state.pid {
            Some(_) => lost_exit("the supervisor of its ranks was killed"),
            None if is_stopping => stopped_exit(),
            None => failed_exit("the supervisor of its ranks did not start".into()),
        };
    };
    // A signal that was not ours, as when the machine shuts down, is no fault of the job's.
    if exit.stopped && !is_stopping && !state.was_ever_stopping {
        exit.lost = true;
    }
    exit.stopped &= is_stopping;
    if exit.code != 0 {
        exit.tail = read_tail(&files.log, tail_offset).unwrap_or_default();
    }
    exit
}

/// The exit of a task that could not be started.
pub(super) fn failed_exit(problem: String) -> TaskExit {
    let mut exit = TaskExit::default();
    exit.code = 1;
    exit.problem = Some(shortened(problem));
    exit
}

/// Cuts out the middle of a long problem, whose start says what failed and whose end says why.
fn shortened(problem: String) -> String {
    if problem.len() <= 2 * PROBLEM_END_BYTES {
        return problem;
    }
    let start = &problem[..problem.floor_char_boundary(PROBLEM_END_BYTES)];
    let end = &problem[problem.ceil_char_boundary(problem.len() - PROBLEM_END_BYTES)..];
    format!("{start}…{end}")
}

fn out_of_memory_exit(tail: String) -> TaskExit {
    let mut exit = TaskExit::default();
    exit.code = signal_exit_code(Signal::SIGKILL as i32);
    exit.out_of_memory = true;
    exit.tail = tail;
    exit
}

/// The exit of a task of which nobody knows how it ended.
pub(super) fn lost_exit(problem: &str) -> TaskExit {
    let mut exit = failed_exit(problem.into());
    exit.lost = true;
    exit
}

/// The exit of a task that was told to stop before it had started.
pub(super) fn stopped_exit() -> TaskExit {
    let mut exit = failed_exit("the job was stopped before its ranks had started".into());
    exit.code = signal_exit_code(Signal::SIGTERM as i32);
    exit.stopped = true;
    exit
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::process::Command;

    use super::*;

    /// The files of a task that an earlier agent has left, and the lock of its supervisor.
    fn left_behind(folder: &tempfile::TempDir) -> (TaskFiles, File) {
        let path = |name| folder.path().join(name);
        let files = TaskFiles { state: path("state"), input: path("input"), log: path("log") };
        let state = state_file::create(&files.state, &Assignment::default()).unwrap();
        (files, state)
    }

    #[test]
    fn a_supervisor_that_is_adopted_while_it_starts_still_gets_its_sigterm() {
        let folder = tempfile::tempdir().unwrap();
        let (files, state) = left_behind(&folder);
        let mut task = TrackedTask::adopted("1", files).unwrap();
        task.stop(None);

        let mut supervisor = Command::new("sleep").arg("30").spawn().unwrap();
        state_file::append(&state, &Line::Started { pid: supervisor.id() as i32 }).unwrap();
        task.reap();
        assert_eq!(supervisor.wait().unwrap().signal(), Some(Signal::SIGTERM as i32));
    }

    #[test]
    fn a_task_that_obeyed_a_notice_before_its_withdrawal_was_heard_has_not_succeeded() {
        let folder = tempfile::tempdir().unwrap();
        let (files, state) = left_behind(&folder);
        let mut ended = Ended::default();
        ended.exit.stopped = true;
        for line in [Line::Started { pid: 0 }, Line::Stopping(true), Line::Ended(ended)] {
            state_file::append(&state, &line).unwrap();
        }
        state.unlock().unwrap();

        let mut task = TrackedTask::adopted("1", files).unwrap();
        task.run_on();
        task.reap();
        assert!(task.exit.get().unwrap().stopped);
    }
}
