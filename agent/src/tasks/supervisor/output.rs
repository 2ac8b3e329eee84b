//! Where a task's output goes: to its log, and to the file that its job may name.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use nix::fcntl::OFlag;
use nix::sys::signal::raise;
use tightknit_client::JobTask;

use super::TaskSpec;
use crate::error::AgentError;
use crate::launch::KILL_SIGNAL;
use crate::tasks::logs::{LogWriter, Stream};

/// Output that cannot be written fails the task, since a job must not run for days unseen.
#[derive(Clone)]
pub(super) struct TaskOutput {
    log: Arc<Mutex<Log>>,
    /// Apart from the log, so that a file server that is down cannot keep the task from ending.
    copy: Arc<Mutex<Option<Copy>>>,
}

struct Log {
    writer: LogWriter,
    /// Why output was lost.
    failure: Option<String>,
}

struct Copy {
    path: String,
    file: File,
}

impl TaskOutput {
    pub fn new(writer: LogWriter) -> Self {
        Self { log: Arc::new(Mutex::new(Log { writer, failure: None })), copy: Arc::default() }
    }

    /// Opens the file that the task's job names, if any. Call it as the job's account.
    pub fn copy_to_file_of(&self, spec: &TaskSpec) -> Result<(), AgentError> {
        let Some(job) = &spec.task.job else { return Ok(()) };
        let Some(pattern) = &job.options.output else { return Ok(()) };
        let path = expand(pattern, job, &spec.node);
        // A named pipe then fails, where it would block the job.
        let flags = OFlag::O_NONBLOCK.bits();
        let opened = File::options().append(true).create(true).custom_flags(flags).open(&path);
        let file = opened.map_err(|error| {
            AgentError::BadRequest(format!(
                "cannot write to {path:?}: {error}; give --output a file in a folder that every \
                 node has"
            ))
        })?;
        *lock(&self.copy) = Some(Copy { path, file });
        Ok(())
    }

    pub fn sink(&self, stream: Stream) -> Sink {
        Sink { output: self.clone(), stream }
    }

    /// Adds a line of our own.
    pub fn note(&self, text: &str) {
        self.write(Stream::Stderr, format!("tightknit: {text}\n").as_bytes());
    }

    /// Why output was lost, if any was.
    pub fn take_failure(&self) -> Option<String> {
        lock(&self.log).failure.take()
    }

    pub fn tail_offset(&self) -> u64 {
        lock(&self.log).writer.tail_offset()
    }

    fn write(&self, stream: Stream, bytes: &[u8]) {
        let logged = lock(&self.log).writer.append(stream, bytes);
        if let Err(error) = logged {
            self.fail(format!("cannot write the job's log: {error}"));
        }
        if let Some(Copy { path, file }) = &mut *lock(&self.copy)
            && let Err(error) = file.write_all(bytes)
        {
            self.fail(format!("cannot write to {path:?}: {error}"));
        }
    }

    fn fail(&self, problem: String) {
        lock(&self.log).failure.get_or_insert(problem);
        let _ = raise(KILL_SIGNAL);
    }
}

/// One stream of a task's output.
pub(super) struct Sink {
    output: TaskOutput,
    stream: Stream,
}

impl Write for Sink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.output.write(self.stream, bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Fills in a file's name as Slurm does. A `%` before any other character stays as it is.
fn expand(pattern: &str, job: &JobTask, node: &str) -> String {
    let (array, index) = job.id.split_once('_').unwrap_or((&job.id, "0"));
    // A name stays within one part of the path.
    let name = job.name.replace('/', "_");
    let mut path = String::new();
    let mut rest = pattern;
    while let Some((before, after)) = rest.split_once('%') {
        let (value, length) = match after.chars().next() {
            Some('j') => (job.id.as_str(), 1),
            Some('A') => (array, 1),
            Some('a') => (index, 1),
            Some('x') => (name.as_str(), 1),
            Some('N') => (node, 1),
            Some('%') => ("%", 1),
            _ => ("%", 0),
        };
        path += before;
        path += value;
        rest = &after[length..];
    }
    path + rest
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_files_name_is_filled_in_once() {
        let mut job = JobTask::default();
        job.id = "17_3".into();
        job.name = "../%j".into();
        let path = expand("out/%x-%j-%A-%a-%N-%%j-%é%", &job, "n1");
        assert_eq!(path, "out/.._%j-17_3-17-3-n1-%j-%é%");
    }
}
