//! Passes the ranks' output on, line by line, each line behind its rank.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};

use nix::poll::{PollFd, PollFlags, poll};

/// How long the start of a line, such as a progress bar, waits for its end.
pub(crate) const LINE_PATIENCE_MS: u16 = 250;
const MAX_HELD_BYTES: usize = 1 << 20;
/// More than a pipe holds, so that only a process that escaped its job is cut off.
const MAX_BYTES_AFTER_END: usize = 2 << 20;

/// An output that several ranks share.
pub(super) struct Sink<W> {
    writer: W,
    /// The rank whose line has begun and not ended.
    open_line: Option<usize>,
}

impl<W: Write> Sink<W> {
    pub fn new(writer: W) -> Mutex<Self> {
        Mutex::new(Self { writer, open_line: None })
    }

    fn write(&mut self, rank: usize, text: &[u8]) -> io::Result<()> {
        let mut lines = Vec::new();
        lines.extend(
            self.open_line.take_if(|owner| *owner != rank && !text.is_empty()).map(|_| b'\n'),
        );
        for (at, &byte) in text.iter().enumerate() {
            if self.open_line.replace(rank).is_none() {
                write!(lines, "[{rank}] ")?;
            }
            lines.push(byte);
            self.open_line
                .take_if(|_| byte == b'\n' || byte == b'\r' && text.get(at + 1) != Some(&b'\n'));
        }
        self.writer.write_all(&lines).and_then(|()| self.writer.flush())
    }

    fn end_line(&mut self, rank: usize) -> io::Result<()> {
        if self.open_line == Some(rank) { self.write(rank, b"\n") } else { Ok(()) }
    }
}

/// Runs until the pipe ends. If the sink fails it closes the pipe, as a reader that left would. Not so
/// once the job `was_told_to_end`: the same Ctrl-C ends `tee`, and the ranks must get to save their work.
pub(super) fn relay(
    rank: usize,
    mut pipe: impl Read + AsFd,
    sink: &Mutex<Sink<impl Write>>,
    job_has_ended: &AtomicBool,
    was_told_to_end: &AtomicBool,
) -> io::Result<()> {
    let sink = || sink.lock().unwrap_or_else(PoisonError::into_inner);
    let (mut held, mut chunk, mut bytes_after_end) = (Vec::new(), vec![0; 64 << 10], 0);
    while bytes_after_end < MAX_BYTES_AFTER_END {
        let has_ended = job_has_ended.load(Relaxed);
        let complete =
            match poll(&mut [PollFd::new(pipe.as_fd(), PollFlags::POLLIN)], LINE_PATIENCE_MS) {
                Ok(0) if has_ended => break,
                Ok(0) => held.len(),
                Err(_) => continue,
                Ok(_) => match pipe.read(&mut chunk) {
                    Ok(0) => break,
                    Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                    read => {
                        let read = &chunk[..read?];
                        bytes_after_end += if has_ended { read.len() } else { 0 };
                        held.extend_from_slice(read);
                        if held.len() >= MAX_HELD_BYTES { held.len() } else { whole_lines(&held) }
                    }
                },
            };
        let written = sink().write(rank, held.drain(..complete).as_slice());
        if !was_told_to_end.load(Relaxed) {
            written?;
        }
    }
    let mut sink = sink();
    sink.write(rank, &held).and_then(|()| sink.end_line(rank))
}

/// The length of the complete lines. A carriage return at the very end may be half of a line's end.
fn whole_lines(text: &[u8]) -> usize {
    let text = text.strip_suffix(b"\r").unwrap_or(text);
    text.iter().rposition(|byte| b"\r\n".contains(byte)).map_or(0, |last| last + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_line_mixes_two_ranks() {
        let mut sink = Sink::new(Vec::new()).into_inner().unwrap();
        for (rank, text) in [(0, "a\r\nb"), (1, ""), (0, "c\n10%\r20%"), (1, "\nd\n"), (0, "!")] {
            sink.write(rank, text.as_bytes()).unwrap();
        }
        sink.end_line(0).unwrap();
        assert_eq!(
            String::from_utf8(sink.writer).unwrap(),
            "[0] a\r\n[0] bc\n[0] 10%\r[0] 20%\n[1] \n[1] d\n[0] !\n"
        );
    }
}
