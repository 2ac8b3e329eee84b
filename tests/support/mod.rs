//! Runs the real binary: as a command, and as a service on loopback.
#![allow(dead_code, reason = "each test file uses a part")]

pub mod fakes;
pub mod ranks;
mod service;

use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use wait_timeout::ChildExt;

#[allow(unused_imports, reason = "each test file uses a part")]
pub use service::Service;

/// Far longer than any command needs. The deadline only turns a hang into a failure.
pub const DEADLINE: Duration = Duration::from_secs(120);

/// NVLink pairs on two sockets.
pub const PAIRS: &str = "\
\tGPU0\tGPU1\tGPU2\tGPU3\tGPU4\tGPU5\tGPU6\tGPU7\tCPU Affinity\tNUMA Affinity
GPU0\t X \tNV4\tNODE\tNODE\tSYS\tSYS\tSYS\tSYS\t0-15\t0
GPU1\tNV4\t X \tNODE\tNODE\tSYS\tSYS\tSYS\tSYS\t0-15\t0
GPU2\tNODE\tNODE\t X \tNV4\tSYS\tSYS\tSYS\tSYS\t0-15\t0
GPU3\tNODE\tNODE\tNV4\t X \tSYS\tSYS\tSYS\tSYS\t0-15\t0
GPU4\tSYS\tSYS\tSYS\tSYS\t X \tNV4\tNODE\tNODE\t16-31\t1
GPU5\tSYS\tSYS\tSYS\tSYS\tNV4\t X \tNODE\tNODE\t16-31\t1
GPU6\tSYS\tSYS\tSYS\tSYS\tNODE\tNODE\t X \tNV4\t16-31\t1
GPU7\tSYS\tSYS\tSYS\tSYS\tNODE\tNODE\tNV4\t X \t16-31\t1
";

/// The binary with space-separated arguments and an empty environment.
pub fn tightknit(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tightknit"));
    command.args(arguments.split_whitespace()).env_clear();
    command
}

/// Runs a command to its end, with `input` on its standard input.
pub fn run(command: &mut Command, input: &str) -> Outcome {
    Process::start(command, input).finish()
}

/// How a command ended, and what it wrote.
#[derive(Debug)]
pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    /// Asserts success, and returns the standard output.
    #[track_caller]
    pub fn succeeded(self) -> String {
        assert_eq!(self.code, Some(0), "{self:#?}");
        self.stdout
    }

    #[track_caller]
    pub fn json(self) -> serde_json::Value {
        serde_json::from_str(&self.succeeded()).unwrap()
    }

    /// Asserts the exit code, and that standard error has `cause`.
    #[track_caller]
    pub fn failed(self, code: i32, cause: &str) -> Self {
        assert!(
            self.code == Some(code) && self.stderr.contains(cause),
            "wanted {code} and {cause:?}: {self:#?}"
        );
        self
    }
}

/// A child process whose output is collected. Dropping it kills the child.
pub struct Process {
    child: Child,
    stdout: Collector,
    stderr: Collector,
}

impl Process {
    pub fn start(command: &mut Command, input: &str) -> Self {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let stdout = Collector::start(child.stdout.take().unwrap());
        let stderr = Collector::start(child.stderr.take().unwrap());
        // The write may fail, since the child may refuse its arguments without reading.
        let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
        Self { child, stdout, stderr }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.id() as i32), signal).unwrap();
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// What the child has written to standard output so far.
    pub fn output(&self) -> String {
        self.stdout.text()
    }

    /// What the child has written to standard error so far.
    pub fn log(&self) -> String {
        self.stderr.text()
    }

    /// Waits for the child to end.
    pub fn finish(mut self) -> Outcome {
        let status = self.child.wait_timeout(DEADLINE).unwrap().expect("the command hangs");
        Outcome { code: status.code(), stdout: self.stdout.finish(), stderr: self.stderr.finish() }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.child.kill().is_ok() {
            let _ = self.child.wait();
        }
    }
}

/// Reads a pipe on a thread of its own, so that a child never blocks on a full pipe.
struct Collector {
    bytes: Arc<Mutex<Vec<u8>>>,
    reader: Option<JoinHandle<()>>,
}

impl Collector {
    fn start(mut pipe: impl Read + Send + 'static) -> Self {
        let bytes = Arc::new(Mutex::new(Vec::new()));
        let collected = Arc::clone(&bytes);
        let reader = thread::spawn(move || {
            let mut chunk = [0; 4096];
            loop {
                let count = pipe.read(&mut chunk).unwrap();
                if count == 0 {
                    return;
                }
                collected.lock().unwrap().extend(&chunk[..count]);
            }
        });
        Self { bytes, reader: Some(reader) }
    }

    /// What has been read so far.
    fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes.lock().unwrap()).into()
    }

    /// Waits until the pipe is closed, and returns all that was read.
    fn finish(&mut self) -> String {
        if let Some(reader) = self.reader.take() {
            reader.join().unwrap();
        }
        self.text()
    }
}

/// Waits until `condition` holds, and fails the test if it does not by the deadline.
#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < DEADLINE, "it never happened");
        thread::sleep(Duration::from_millis(10));
    }
}

/// Checks that a text has each part, where any run of white space counts as one space.
#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    let squeezed = Vec::from_iter(text.split_whitespace()).join(" ");
    assert!(parts.iter().all(|part| squeezed.contains(part)), "wanted {parts:?} in\n{text}");
}
