//! Runs the real binary: as a command, and as a service on loopback.
#![allow(dead_code, reason = "each test file uses a part")]

pub mod fakes;
pub mod ranks;
mod service;

use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use wait_timeout::ChildExt;

#[allow(unused_imports, reason = "each test file uses a part")]
pub use service::Service;

/// Far more than any command needs; it only turns a hang into a failure.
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

/// The binary with arguments parted by spaces, and none of the caller's settings.
pub fn tightknit(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tightknit"));
    command.args(arguments.split_whitespace()).env_clear();
    command
}

pub fn run(command: &mut Command, input: &str) -> Outcome {
    Process::start(command, input).finish()
}

#[derive(Debug)]
pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    #[track_caller]
    pub fn succeeded(self) -> String {
        assert_eq!(self.code, Some(0), "{self:#?}");
        self.stdout
    }

    #[track_caller]
    pub fn json(self) -> serde_json::Value {
        serde_json::from_str(&self.succeeded()).unwrap()
    }

    #[track_caller]
    pub fn failed(self, code: i32, cause: &str) -> Self {
        assert!(
            self.code == Some(code) && self.stderr.contains(cause),
            "wanted {code} and {cause:?}: {self:#?}"
        );
        self
    }
}

/// A child that is killed when the test ends.
pub struct Process {
    child: Child,
    outputs: Option<[Output; 2]>,
}

impl Process {
    pub fn start(command: &mut Command, input: &str) -> Self {
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let outputs =
            Some([collect(child.stdout.take().unwrap()), collect(child.stderr.take().unwrap())]);
        // The child may refuse its arguments without reading.
        let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
        Self { child, outputs }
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

    /// What it has written to standard output so far.
    pub fn output(&self) -> String {
        text(&self.outputs.as_ref().unwrap()[0].0)
    }

    /// What it has written to standard error so far.
    pub fn log(&self) -> String {
        text(&self.outputs.as_ref().unwrap()[1].0)
    }

    pub fn finish(mut self) -> Outcome {
        let status = self.child.wait_timeout(DEADLINE).unwrap().expect("the command hangs");
        let [stdout, stderr] = self.outputs.take().unwrap().map(|(bytes, reader)| {
            reader.join().unwrap();
            text(&bytes)
        });
        Outcome { code: status.code(), stdout, stderr }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

type Output = (Arc<Mutex<Vec<u8>>>, JoinHandle<()>);

fn collect(mut pipe: impl Read + Send + 'static) -> Output {
    let (bytes, mut chunk) = (Arc::<Mutex<Vec<u8>>>::default(), [0; 4096]);
    let shared = Arc::clone(&bytes);
    let reader = thread::spawn(move || {
        while let count @ 1.. = pipe.read(&mut chunk).unwrap() {
            shared.lock().unwrap().extend(&chunk[..count]);
        }
    });
    (bytes, reader)
}

fn text(bytes: &Mutex<Vec<u8>>) -> String {
    String::from_utf8_lossy(&bytes.lock().unwrap()).into()
}

#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let start = std::time::Instant::now();
    while !condition() {
        assert!(start.elapsed() < DEADLINE, "it never happened");
        thread::sleep(Duration::from_millis(10));
    }
}
