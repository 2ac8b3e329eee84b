//! What a job leaves to be cleared: its processes, and then its allocation.
//!
//! The launcher clears it. In case the launcher is killed, it keeps a *guard* informed: a process
//! that does the same once the pipe from the launcher ends.

use std::fs;
use std::io::{self, BufRead, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use tightknit_client::env::RUN_ID;
use tightknit_client::{Client, Error as CallError};

use super::retry::retry_through_restart;
use crate::error::AgentError;

/// Freeing a large GPU context takes a killed process many seconds.
const DYING_TIME: Duration = Duration::from_secs(120);

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Remains {
    pub run_id: String,
    pub groups: Vec<i32>,
    /// The service's URL and the allocation's id.
    pub allocation: Option<(String, String)>,
}

impl Remains {
    /// `give_up` is asked while the service does not answer.
    pub fn clear(&self, give_up: impl FnMut() -> bool) -> Result<(), AgentError> {
        let since = Instant::now();
        while let living @ [first, ..] = &self.processes()[..] {
            if since.elapsed() >= DYING_TIME {
                let kept =
                    self.allocation.as_ref().map(|(_, id)| format!(", so allocation {id} is kept"));
                let problem = format!("process {first} does not die{}", kept.unwrap_or_default());
                return Err(AgentError::host("stop the job")(problem));
            }
            living.iter().for_each(|&process| _ = kill(process, Signal::SIGKILL));
            std::thread::sleep(Duration::from_millis(10));
        }
        let Some((url, id)) = &self.allocation else { return Ok(()) };
        match Client::new(url)
            .map(|client| client.with_retry_time(Duration::ZERO))
            .and_then(|client| retry_through_restart(|| client.release(id), give_up))
        {
            Err(CallError::Refused(problem)) if problem.status == 404 => Ok(()),
            outcome => outcome.map_err(|error| {
                AgentError::host("release the GPUs")(format!(
                    "{error}; later, run `tightknit release {id} --service {url}`"
                ))
            }),
        }
    }

    fn processes(&self) -> Vec<Pid> {
        let marker = format!("{RUN_ID}={}", self.run_id);
        let is_ours = |&process: &i32| {
            let stat = fs::read(format!("/proc/{process}/stat")).unwrap_or_default();
            // The fields follow the name, which may hold anything.
            let fields = String::from_utf8_lossy(
                stat.rsplit(|&byte| byte == b')').next().unwrap_or_default(),
            )
            .into_owned();
            let fields = Vec::from_iter(fields.split_whitespace());
            let [state, _, group, ..] = fields[..] else { return false };
            // A zombie whose threads have all ended holds nothing.
            let is_over =
                matches!(state, "Z" | "X") && fields.get(17).is_none_or(|&threads| threads == "1");
            let is_marked = || {
                let environment = fs::read(format!("/proc/{process}/environ")).unwrap_or_default();
                environment.split(|&byte| byte == 0).any(|variable| variable == marker.as_bytes())
            };
            !is_over
                && (group.parse().is_ok_and(|group| self.groups.contains(&group)) || is_marked())
        };
        let all = fs::read_dir("/proc").into_iter().flatten().flatten();
        let all = all.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        all.filter(|_| !self.groups.is_empty()).filter(is_ours).map(Pid::from_raw).collect()
    }
}

/// The launcher's hold on its guard. Dropping it dismisses the guard.
pub(super) struct Guard(Child);

impl Guard {
    pub fn start(mut command: Command) -> io::Result<Self> {
        // In a group of its own, so that what is sent to the launcher's spares it.
        command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::null()).spawn().map(Self)
    }

    pub fn inform(&mut self, remains: &Remains) {
        let line = serde_json::to_string(remains).expect("it has no maps") + "\n";
        // If the guard has been killed, the job is no worse off than without one.
        let _ = self.0.stdin.as_mut().map(|pipe| pipe.write_all(line.as_bytes()));
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// All that the guard of a [`LocalRun`](super::LocalRun) does. It reads standard input.
pub fn run_guard() -> Result<(), AgentError> {
    for signal in [SIGHUP, SIGINT, SIGQUIT, SIGTERM] {
        signal_hook::flag::register(signal, Arc::default())
            .map_err(AgentError::host("catch signals"))?;
    }
    let lines = io::stdin().lock().lines().map_while(Result::ok);
    lines
        .filter_map(|line| serde_json::from_str::<Remains>(&line).ok())
        .last()
        .unwrap_or_default()
        .clear(|| false)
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
        let service = std::thread::spawn(move || {
            let busy = r#"{"status": 429, "title": "Busy", "code": "busy", "detail": "try again"}"#;
            let first = answer(&listener, "429 Too Many Requests", busy);
            let second = answer(&listener, "204 No Content", "");
            [first, second]
        });

        let allocation = (url, "1f".into());
        let cleanup = Remains { allocation: Some(allocation), ..Remains::default() };
        cleanup.clear(|| false).unwrap();
        assert_eq!(service.join().unwrap(), ["DELETE /v1/allocations/1f HTTP/1.1"; 2]);
    }
}
