//! One rank's process, in a session of its own. What it starts can be signalled with it, and no
//! terminal can stop it for asking a question.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus};

use nix::errno::Errno;
use nix::libc;
use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::signal::{Signal, kill, killpg};

use nix::unistd::Pid;
use tightknit_client::env;

/// What an outer grant or torchrun may have left, and would mislead the ranks.
const INHERITED: [&str; 6] = [
    env::ROOT,
    env::LINK_WEIGHTS,
    env::CLIQUE,
    env::SIMULATED,
    env::CUDA_DEVICE,
    "TORCHELASTIC_USE_AGENT_STORE",
];

pub(super) fn with_grant<'a>(
    command: &'a mut Command,
    variables: &BTreeMap<String, String>,
) -> &'a mut Command {
    INHERITED.iter().fold(command, |command, name| command.env_remove(name)).envs(variables)
}

/// Gives the process a session of its own, and has it killed when the thread that starts it ends.
#[allow(unsafe_code)]
pub(crate) fn die_with_parent(command: &mut Command, cpus: Option<CpuSet>) -> &mut Command {
    let parent = nix::unistd::getpid();
    let prepare = move || {
        nix::unistd::setsid()?;
        // Running anywhere is better than not running.
        let _ = cpus.map(|cpus| sched_setaffinity(Pid::from_raw(0), &cpus));
        nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
        // The parent may have died before the signal was armed. An error would have nobody to
        // go to, and the standard library would abort aloud.
        if nix::unistd::getppid() != parent {
            kill(nix::unistd::getpid(), Signal::SIGKILL)?;
        }
        Ok(())
    };
    // SAFETY: between fork and exec the closure only makes system calls and allocates nothing.
    unsafe { command.pre_exec(prepare) }
}

/// Killed when it is dropped, and when the thread that started it ends.
pub(super) struct Process {
    pub child: Child,
}

impl Process {
    pub fn start(command: &mut Command, cpus: Option<CpuSet>) -> io::Result<Self> {
        die_with_parent(command, cpus).spawn().map(|child| Self { child })
    }

    pub fn group(&self) -> i32 {
        self.child.id() as i32
    }

    pub fn signal(&self, signal: Signal) {
        let _ = killpg(Pid::from_raw(self.group()), signal);
    }

    pub fn signal_alone(&self, signal: Signal) {
        let _ = kill(Pid::from_raw(self.group()), signal);
    }

    /// How it ended, if it has. It is not reaped, so that no other process can get its number.
    #[allow(unsafe_code)]
    pub fn status(&self) -> io::Result<Option<ExitStatus>> {
        let flags = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT;
        // SAFETY: zeros are a valid `siginfo_t`, and `waitid` leaves them or fills in a child's
        // fields. nix's wrapper would fail on a real-time signal.
        let (code, process, status) = unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            Errno::result(libc::waitid(libc::P_PID, self.child.id(), &mut info, flags))?;
            (info.si_code, info.si_pid(), info.si_status())
        };
        Ok((process != 0).then(|| {
            ExitStatus::from_raw(if code == libc::CLD_EXITED { status << 8 } else { status })
        }))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.signal(Signal::SIGKILL);
        let _ = self.child.kill();
        // One that is stuck in a driver cannot be waited for without a limit.
        for _ in 0..1000 {
            if !matches!(self.child.try_wait(), Ok(None)) {
                break;
            }
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
    }
}
