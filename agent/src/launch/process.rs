//! One rank's process, in a session of its own.
//!
//! The session lets a signal reach all that the rank starts, and keeps a terminal from suspending a
//! rank that reads from it.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, ExitStatus};
use std::thread;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::libc;
use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{Pid, getpid, getppid, setsid};
use tightknit_client::env;

use crate::error::AgentError;

/// Variables that an outer grant or torchrun may have left, and that would mislead the ranks.
const STALE_VARIABLES: [&str; 10] = [
    env::ROOT,
    env::LINK_WEIGHTS,
    env::CLIQUE,
    env::SIMULATED,
    env::CUDA_DEVICE,
    env::CPUS,
    env::HOST_MEMORY_MIB,
    env::GPU_FRACTION,
    env::GPU_MEMORY_MIB,
    "TORCHELASTIC_USE_AGENT_STORE",
];
/// How long a killed process is waited for. One that is stuck in the driver may never die.
const REAP_TIMEOUT: Duration = Duration::from_secs(1);
const REAP_POLL_INTERVAL: Duration = Duration::from_millis(1);

/// Gives a command the variables of its grant, in place of any that an outer grant left.
pub(crate) fn set_grant_env(command: &mut Command, variables: &BTreeMap<String, String>) {
    for name in STALE_VARIABLES {
        command.env_remove(name);
    }
    // JAX has two names for its share of a GPU's memory, and refuses to start if both are set.
    if variables.contains_key(env::JAX_MEMORY_FRACTION) {
        command.env_remove("XLA_CLIENT_MEM_FRACTION");
    }
    command.envs(variables);
}

/// The exit code as a shell gives it: the process's own, or 128 plus the number of its signal.
pub(super) fn shell_exit_code(status: ExitStatus) -> u8 {
    match status.code() {
        Some(code) => code as u8,
        None => status.signal().map_or(1, signal_exit_code),
    }
}

/// The exit code that a shell gives a process that this signal ended.
pub(crate) fn signal_exit_code(signal: i32) -> u8 {
    (128 + signal) as u8
}

/// Has the command's process killed when the thread that starts it ends. The process also gets a
/// session of its own, and is pinned to `cpus` if those are given.
#[allow(unsafe_code)]
fn die_with_parent(command: &mut Command, cpus: Option<CpuSet>) -> &mut Command {
    let parent = getpid();
    let prepare = move || {
        setsid()?;
        if let Some(cpus) = &cpus {
            // Running anywhere is better than not running.
            let _ = sched_setaffinity(Pid::from_raw(0), cpus);
        }
        set_pdeathsig(Signal::SIGKILL)?;
        // The parent may have died before the signal was armed. An error would have nobody to
        // go to, and the standard library would abort aloud.
        if getppid() != parent {
            kill(getpid(), Signal::SIGKILL)?;
        }
        Ok(())
    };
    // SAFETY: between fork and exec the closure only makes system calls and allocates nothing.
    unsafe { command.pre_exec(prepare) }
}

/// A process that is killed when this is dropped, and when the thread that started it ends.
pub(crate) struct Process {
    pub child: Child,
}

impl Process {
    pub fn start(command: &mut Command, cpus: Option<CpuSet>) -> io::Result<Self> {
        let child = die_with_parent(command, cpus).spawn()?;
        Ok(Self { child })
    }

    /// Starts a process whose standard input is a terminal, and makes that its controlling one.
    #[allow(unsafe_code)]
    pub fn start_on_terminal(command: &mut Command, cpus: Option<CpuSet>) -> io::Result<Self> {
        let take_terminal = || {
            // SAFETY: this request takes an integer, and touches none of our memory.
            Errno::result(unsafe { libc::ioctl(libc::STDIN_FILENO, libc::TIOCSCTTY, 0) })?;
            Ok(())
        };
        // The process needs its own session first.
        die_with_parent(command, cpus);
        // SAFETY: between fork and exec the closure only makes a system call.
        let child = unsafe { command.pre_exec(take_terminal) }.spawn()?;
        Ok(Self { child })
    }

    /// The id of the process's group, which is the process's own id.
    pub fn group(&self) -> i32 {
        self.child.id() as i32
    }

    /// Signals the process, and those of its descendants that are still in its group.
    pub fn signal_group(&self, signal: Signal) {
        let _ = killpg(Pid::from_raw(self.group()), signal);
    }

    /// Signals the process alone.
    pub fn signal_leader(&self, signal: Signal) {
        let _ = kill(Pid::from_raw(self.group()), signal);
    }

    /// How the process ended, if it has. It is not reaped, so that no other process can get its id.
    #[allow(unsafe_code)]
    pub fn status(&self) -> io::Result<Option<ExitStatus>> {
        let flags = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT;
        // SAFETY: zeros are a valid `siginfo_t`.
        let mut info: libc::siginfo_t = unsafe { std::mem::zeroed() };
        // SAFETY: `info` is valid for writes. (nix's wrapper would fail on a real-time signal.)
        Errno::result(unsafe { libc::waitid(libc::P_PID, self.child.id(), &mut info, flags) })?;
        // SAFETY: `waitid` has left the zeros, or has filled in the fields of a child.
        let is_running = unsafe { info.si_pid() } == 0;
        if is_running {
            return Ok(None);
        }
        // SAFETY: `waitid` has filled in the fields of a child.
        let code_or_signal = unsafe { info.si_status() };
        // A wait status has an exit code in its second byte, and a signal in its first.
        let has_exited = info.si_code == libc::CLD_EXITED;
        let wait_status = if has_exited { code_or_signal << 8 } else { code_or_signal };
        Ok(Some(ExitStatus::from_raw(wait_status)))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.signal_group(Signal::SIGKILL);
        let _ = self.child.kill();
        let start = Instant::now();
        while matches!(self.child.try_wait(), Ok(None)) && start.elapsed() < REAP_TIMEOUT {
            thread::sleep(REAP_POLL_INTERVAL);
        }
    }
}

/// Says why a rank's command did not start.
pub(crate) fn explain_start_failure(command: &Command, error: &io::Error) -> AgentError {
    let program = Path::new(command.get_program());
    let hint = start_failure_hint(program, error);
    AgentError::BadRequest(format!("cannot run {program:?}: {error}{hint}"))
}

/// Advice on a program that exists and yet does not start.
fn start_failure_hint(program: &Path, error: &io::Error) -> &'static str {
    if !program.is_file() {
        return "";
    }
    if program.extension().is_some_and(|extension| extension == "py") {
        return "; put `python` before a script";
    }
    if error.kind() != ErrorKind::NotFound {
        return "";
    }
    if program.components().count() == 1 {
        return "; put ./ before a program in this folder";
    }
    "; the interpreter on its first line is missing"
}
