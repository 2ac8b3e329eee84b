//! Cleans up after a run: kills its processes, and then releases its allocation.
//!
//! The launcher does this itself. In case the launcher is killed, it keeps a *guard* up to date: a
//! process that does the same cleanup once its pipe from the launcher ends.

use std::fs;
use std::io::{self, BufRead, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{Pid, getpid};
use serde::{Deserialize, Serialize};
use tightknit_client::{Client, Error as CallError, env};

use super::inbox::STOP_SIGNALS;
use super::retry::retry_through_restart;
use crate::error::AgentError;

/// How long killed processes may take to die. Freeing a large GPU context takes many seconds.
const KILL_TIMEOUT: Duration = Duration::from_secs(120);
const KILL_POLL_INTERVAL: Duration = Duration::from_millis(10);
/// Ends a walk up the tree of processes, which a reused id could lead in a circle.
const MAX_ANCESTORS: usize = 256;

/// What a run leaves to be cleaned up.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Cleanup {
    pub run_id: String,
    /// The process group of each rank that has been started.
    pub process_groups: Vec<i32>,
    pub allocation: Option<ServiceAllocation>,
}

impl Cleanup {
    /// Kills the run's processes, and releases the allocation once all are gone. `should_give_up`
    /// is asked while the service does not answer.
    pub fn run(&self, should_give_up: impl FnMut() -> bool) -> Result<(), AgentError> {
        self.kill_processes()?;
        match &self.allocation {
            Some(allocation) => allocation.release(should_give_up),
            None => Ok(()),
        }
    }

    fn kill_processes(&self) -> Result<(), AgentError> {
        let start = Instant::now();
        loop {
            let processes = self.live_processes();
            let Some(first) = processes.first() else { return Ok(()) };
            if start.elapsed() >= KILL_TIMEOUT {
                let mut problem = format!("process {first} does not die");
                if let Some(allocation) = &self.allocation {
                    problem += &format!(", so allocation {} is kept", allocation.id);
                }
                return Err(AgentError::cannot("stop the job", problem));
            }
            for process in processes {
                let _ = kill(process, Signal::SIGKILL);
            }
            thread::sleep(KILL_POLL_INTERVAL);
        }
    }

    /// The processes that are in a rank's group, or that have left it and still have the run's id
    /// in their environment.
    fn live_processes(&self) -> Vec<Pid> {
        if self.process_groups.is_empty() {
            return Vec::new();
        }
        let marker = format!("{}={}", env::RUN_ID, self.run_id);
        let mut processes = Vec::new();
        for process in all_processes() {
            let Some(Lineage { group, .. }) = lineage_if_alive(process) else { continue };
            if self.process_groups.contains(&group) || has_variable(process, &marker) {
                processes.push(process);
            }
        }
        processes
    }
}

/// Sends SIGKILL to the processes that have a run's id in their environment. Returns whether there
/// were any.
pub(crate) fn kill_marked(run_id: &str) -> bool {
    let marker = format!("{}={run_id}", env::RUN_ID);
    let mut marked = all_processes();
    marked.retain(|&process| has_variable(process, &marker));
    for &process in &marked {
        let _ = kill(process, Signal::SIGKILL);
    }
    !marked.is_empty()
}

/// Kills and reaps all descendants of this process, which must be a subreaper: the children of each
/// one that dies then become its own. If it has no child, as is usual, nothing is searched.
pub(crate) fn kill_descendants() -> Result<(), AgentError> {
    let start = Instant::now();
    loop {
        match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
            Err(Errno::ECHILD) => return Ok(()),
            Ok(WaitStatus::StillAlive) => {}
            _ => continue,
        }
        if start.elapsed() >= KILL_TIMEOUT {
            return Err(AgentError::cannot("stop the job", "one of its processes does not die"));
        }
        for process in all_processes() {
            if lineage_if_alive(process).is_some_and(|lineage| lineage.parent == getpid()) {
                let _ = kill(process, Signal::SIGKILL);
            }
        }
        thread::sleep(KILL_POLL_INTERVAL);
    }
}

/// A process's parent, that one's parent, and so on.
pub(crate) fn ancestors(process: Pid) -> Vec<Pid> {
    let parent_of = |child: &Pid| Some(lineage_if_alive(*child)?.parent);
    std::iter::successors(parent_of(&process), parent_of).take(MAX_ANCESTORS).collect()
}

fn all_processes() -> Vec<Pid> {
    let Ok(entries) = fs::read_dir("/proc") else { return Vec::new() };
    let numbers = entries.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    numbers.map(Pid::from_raw).collect()
}

struct Lineage {
    parent: Pid,
    group: i32,
}

/// `None` if the process is gone, or is a zombie whose threads have all ended, and so holds nothing.
fn lineage_if_alive(process: Pid) -> Option<Lineage> {
    // The positions of the fields of /proc/PID/stat, counted from the one after the name.
    const STATE: usize = 0;
    const PARENT: usize = 1;
    const GROUP: usize = 2;
    const THREADS: usize = 17;

    let stat = fs::read(format!("/proc/{process}/stat")).ok()?;
    // The name is in parentheses, and may hold any bytes.
    let after_name = stat.rsplit(|&byte| byte == b')').next()?;
    let fields: Vec<&str> = str::from_utf8(after_name).ok()?.split_whitespace().collect();
    let is_zombie = matches!(*fields.get(STATE)?, "Z" | "X");
    let has_other_threads = fields.get(THREADS).is_some_and(|&threads| threads != "1");
    if is_zombie && !has_other_threads {
        return None;
    }
    let parent = Pid::from_raw(fields.get(PARENT)?.parse().ok()?);
    Some(Lineage { parent, group: fields.get(GROUP)?.parse().ok()? })
}

/// Whether the environment of a process has this `NAME=value`.
fn has_variable(process: Pid, assignment: &str) -> bool {
    let environment = fs::read(format!("/proc/{process}/environ")).unwrap_or_default();
    environment.split(|&byte| byte == 0).any(|variable| variable == assignment.as_bytes())
}

/// An allocation that a run holds at a service.
#[derive(Serialize, Deserialize)]
pub(super) struct ServiceAllocation {
    pub url: String,
    pub id: String,
}

impl ServiceAllocation {
    pub fn new(url: &str, id: String) -> Self {
        Self { url: url.trim().trim_end_matches('/').into(), id }
    }

    fn release(&self, should_give_up: impl FnMut() -> bool) -> Result<(), AgentError> {
        let Self { url, id } = self;
        let explain = |error: CallError| {
            let problem = format!("{error}; later, run `tightknit release {id} --service {url}`");
            AgentError::cannot("release the GPUs", problem)
        };
        let client = Client::new(url).map_err(explain)?.with_retry_time(Duration::ZERO);
        release(&client, id, should_give_up).map_err(explain)
    }
}

/// Releases an allocation, even if the service is restarting. One that is gone counts as released.
fn release(
    client: &Client,
    id: &str,
    should_give_up: impl FnMut() -> bool,
) -> Result<(), CallError> {
    match retry_through_restart(|| client.release(id), should_give_up) {
        Err(CallError::Refused(problem)) if problem.status == 404 => Ok(()),
        outcome => outcome,
    }
}

/// The launcher's handle on its guard. Dropping the handle kills the guard before it cleans up.
pub(super) struct Guard {
    child: Child,
}

impl Guard {
    pub fn start(mut command: Command) -> io::Result<Self> {
        // The guard has a process group of its own, so that signals to the launcher's miss it.
        let child = command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::null()).spawn()?;
        Ok(Self { child })
    }

    /// Sends the guard the whole of `cleanup`, as a line of JSON.
    pub fn update(&mut self, cleanup: &Cleanup) {
        let line = serde_json::to_string(cleanup).expect("strings and numbers serialize") + "\n";
        if let Some(pipe) = &mut self.child.stdin {
            // If the guard has been killed, the run is no worse off than without one.
            let _ = pipe.write_all(line.as_bytes());
        }
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        if self.child.kill().is_ok() {
            let _ = self.child.wait();
        }
    }
}

/// The main function of the guard of a [`LocalRun`](crate::LocalRun). It reads standard input to
/// its end, and then does the last cleanup that it was sent.
pub fn run_guard() -> Result<(), AgentError> {
    // The guard must outlive the launcher, so it catches these signals and does nothing.
    for signal in STOP_SIGNALS {
        signal_hook::flag::register(signal as i32, Arc::default())
            .map_err(AgentError::host("catch signals"))?;
    }
    let mut cleanup = Cleanup::default();
    for line in io::stdin().lock().lines().map_while(Result::ok) {
        // The last line is cut short if the launcher was killed while writing it.
        if let Ok(update) = serde_json::from_str(&line) {
            cleanup = update;
        }
    }
    cleanup.run(|| false)
}

#[cfg(test)]
mod tests {
    use std::io::BufReader;
    use std::net::{Ipv4Addr, TcpListener};

    use super::*;

    /// Answers one request with this status and body, and returns the request's first line.
    fn answer(listener: &TcpListener, status: &str, body: &str) -> String {
        let (mut stream, _) = listener.accept().unwrap();
        let lines = BufReader::new(&stream).lines().map(Result::unwrap);
        let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
        let headers = format!("connection: close\r\ncontent-length: {}", body.len());
        write!(stream, "HTTP/1.1 {status}\r\n{headers}\r\n\r\n{body}").unwrap();
        head[0].clone()
    }

    #[test]
    fn a_release_that_meets_a_busy_service_is_retried() {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let service = thread::spawn(move || {
            let busy = r#"{"status": 429, "title": "Busy", "code": "busy", "detail": "try again"}"#;
            let first = answer(&listener, "429 Too Many Requests", busy);
            let second = answer(&listener, "204 No Content", "");
            [first, second]
        });

        let allocation = ServiceAllocation::new(&url, "1f".into());
        let cleanup = Cleanup { allocation: Some(allocation), ..Cleanup::default() };
        cleanup.run(|| false).unwrap();
        assert_eq!(service.join().unwrap(), ["DELETE /v1/allocations/1f HTTP/1.1"; 2]);
    }
}
