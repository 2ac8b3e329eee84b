//! Passes the ranks' output on line by line, so that no line mixes two ranks.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::process::Child;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, poll};

/// How long the start of a line, such as a progress bar, is held back for its end.
const PARTIAL_LINE_TIMEOUT_MS: u16 = 250;
/// The start of a line is held back only while it is shorter than this.
const MAX_PARTIAL_LINE_BYTES: usize = 1 << 20;
const READ_BYTES: usize = 64 << 10;
/// How much is read from a pipe after the run has ended. This is more than a pipe holds, so only a
/// process that escaped the cleanup is cut off.
const MAX_BYTES_AFTER_END: usize = 2 << 20;
const FINISH_POLL_INTERVAL: Duration = Duration::from_micros(250);

type Sink = Box<dyn Write + Send>;

/// The threads that relay a run's output: one for each stream of each rank.
pub(crate) struct Relays {
    stdout: Arc<Mutex<SharedOutput<Sink>>>,
    stderr: Arc<Mutex<SharedOutput<Sink>>>,
    flags: RunFlags,
    threads: Vec<JoinHandle<io::Result<()>>>,
}

/// What the relays know of their run.
#[derive(Clone)]
struct RunFlags {
    was_told_to_stop: Arc<AtomicBool>,
    has_ended: Arc<AtomicBool>,
}

impl Relays {
    /// With `is_labelled`, each line begins with its rank. `was_told_to_stop` must be set when a
    /// signal asks the run to stop.
    pub fn new(
        stdout: Sink,
        stderr: Sink,
        is_labelled: bool,
        was_told_to_stop: Arc<AtomicBool>,
    ) -> Self {
        Self {
            stdout: Arc::new(Mutex::new(SharedOutput::new(stdout, is_labelled))),
            stderr: Arc::new(Mutex::new(SharedOutput::new(stderr, is_labelled))),
            flags: RunFlags { was_told_to_stop, has_ended: Arc::default() },
            threads: Vec::new(),
        }
    }

    /// Starts to relay both streams of a rank.
    pub fn start(&mut self, rank: usize, process: &mut Child) -> io::Result<()> {
        let stdout = process.stdout.take().expect("standard output is piped");
        let stderr = process.stderr.take().expect("standard error is piped");
        self.start_thread(rank, stdout, Arc::clone(&self.stdout))?;
        self.start_thread(rank, stderr, Arc::clone(&self.stderr))
    }

    fn start_thread(
        &mut self,
        rank: usize,
        pipe: impl Read + AsFd + Send + 'static,
        output: Arc<Mutex<SharedOutput<impl Write + Send + 'static>>>,
    ) -> io::Result<()> {
        let flags = self.flags.clone();
        let thread = thread::Builder::new().spawn(move || relay(rank, pipe, &output, &flags))?;
        self.threads.push(thread);
        Ok(())
    }

    /// Waits until the last output of an ended run is written, or `should_give_up` says so. A
    /// reader that has gone is not an error.
    pub fn finish(self, mut should_give_up: impl FnMut() -> bool) -> io::Result<()> {
        self.flags.has_ended.store(true, Relaxed);
        while !self.threads.iter().all(JoinHandle::is_finished) {
            if should_give_up() {
                return Ok(());
            }
            thread::sleep(FINISH_POLL_INTERVAL);
        }
        for thread in self.threads {
            if let Ok(Err(error)) = thread.join()
                && error.kind() != ErrorKind::BrokenPipe
            {
                return Err(error);
            }
        }
        Ok(())
    }
}

/// Copies one stream of one rank until the pipe ends.
///
/// If the output fails, the pipe is closed, as it would be by a reader that left. That is not so
/// once the run was told to stop: the same Ctrl-C ends a `tee`, and the ranks must get to save
/// their work.
fn relay(
    rank: usize,
    mut pipe: impl Read + AsFd,
    output: &Mutex<SharedOutput<impl Write>>,
    flags: &RunFlags,
) -> io::Result<()> {
    let mut pending = Vec::new();
    let mut buffer = vec![0; READ_BYTES];
    let mut bytes_after_end = 0;
    while bytes_after_end < MAX_BYTES_AFTER_END {
        let run_has_ended = flags.has_ended.load(Relaxed);
        let length = match read_with_timeout(&mut pipe, &mut buffer)? {
            ReadOutcome::Interrupted => continue,
            ReadOutcome::End => break,
            ReadOutcome::TimedOut if run_has_ended => break,
            ReadOutcome::TimedOut => pending.len(),
            ReadOutcome::Bytes(count) => {
                if run_has_ended {
                    bytes_after_end += count;
                }
                pending.extend_from_slice(&buffer[..count]);
                length_to_write(&pending)
            }
        };
        let written = lock(output).write(rank, &pending[..length]);
        pending.drain(..length);
        if !flags.was_told_to_stop.load(Relaxed) {
            written?;
        }
    }
    let mut output = lock(output);
    output.write(rank, &pending)?;
    output.end_line(rank)
}

enum ReadOutcome {
    Bytes(usize),
    TimedOut,
    Interrupted,
    End,
}

fn read_with_timeout(pipe: &mut (impl Read + AsFd), buffer: &mut [u8]) -> io::Result<ReadOutcome> {
    match poll(&mut [PollFd::new(pipe.as_fd(), PollFlags::POLLIN)], PARTIAL_LINE_TIMEOUT_MS) {
        Ok(0) => return Ok(ReadOutcome::TimedOut),
        Ok(_) => {}
        Err(_) => return Ok(ReadOutcome::Interrupted),
    }
    match pipe.read(buffer) {
        Ok(0) => Ok(ReadOutcome::End),
        Ok(count) => Ok(ReadOutcome::Bytes(count)),
        Err(error) if error.kind() == ErrorKind::Interrupted => Ok(ReadOutcome::Interrupted),
        Err(error) => Err(error),
    }
}

/// How much of `pending` to write at once: its whole lines, or all if too much is held back.
fn length_to_write(pending: &[u8]) -> usize {
    if pending.len() >= MAX_PARTIAL_LINE_BYTES {
        return pending.len();
    }
    // A carriage return at the very end may be the first half of a line's end.
    let text = pending.strip_suffix(b"\r").unwrap_or(pending);
    let last_line_end = text.iter().rposition(|byte| matches!(byte, b'\r' | b'\n'));
    last_line_end.map_or(0, |position| position + 1)
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// An output that several ranks share.
struct SharedOutput<W> {
    writer: W,
    is_labelled: bool,
    /// The rank whose line has begun and not ended.
    open_line: Option<usize>,
}

impl<W: Write> SharedOutput<W> {
    fn new(writer: W, is_labelled: bool) -> Self {
        Self { writer, is_labelled, open_line: None }
    }

    /// Writes text, with `[rank] ` before each line if it is labelled. Another rank's open line is ended first.
    fn write(&mut self, rank: usize, text: &[u8]) -> io::Result<()> {
        let mut labelled = Vec::new();
        if !text.is_empty() && self.open_line.is_some_and(|owner| owner != rank) {
            labelled.push(b'\n');
            self.open_line = None;
        }
        for (position, &byte) in text.iter().enumerate() {
            if self.open_line.is_none() {
                if self.is_labelled {
                    write!(labelled, "[{rank}] ")?;
                }
                self.open_line = Some(rank);
            }
            labelled.push(byte);
            // A progress bar ends its lines with a carriage return alone.
            let is_lone_return = byte == b'\r' && text.get(position + 1) != Some(&b'\n');
            if byte == b'\n' || is_lone_return {
                self.open_line = None;
            }
        }
        self.writer.write_all(&labelled)?;
        self.writer.flush()
    }

    fn end_line(&mut self, rank: usize) -> io::Result<()> {
        if self.is_labelled && self.open_line == Some(rank) {
            self.write(rank, b"\n")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_line_mixes_two_ranks() {
        let mut output = SharedOutput::new(Vec::new(), true);
        for (rank, text) in [(0, "a\r\nb"), (1, ""), (0, "c\n10%\r20%"), (1, "\nd\n"), (0, "!")] {
            output.write(rank, text.as_bytes()).unwrap();
        }
        output.end_line(0).unwrap();
        assert_eq!(
            String::from_utf8(output.writer).unwrap(),
            "[0] a\r\n[0] bc\n[0] 10%\r[0] 20%\n[1] \n[1] d\n[0] !\n"
        );
    }
}
