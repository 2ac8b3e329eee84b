//! A task's pseudo-terminal. Its keys come from a named pipe, and what it shows goes to the log.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::process::Command;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::libc;
use nix::pty::{Winsize, openpty};
use tightknit_client::TerminalInput;

use super::output::Sink;

/// The size until the user's window has been heard of.
const FIRST_SIZE: Winsize = Winsize { ws_row: 24, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 };
const FINISH_POLL_INTERVAL: Duration = Duration::from_millis(1);

/// Opens the named pipe for writing too, so that it never ends while one agent follows another.
pub(super) fn open_keys(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).open(path)
}

pub(super) struct Terminal {
    /// Copies what the terminal shows. It ends when no process has the terminal open.
    copier: JoinHandle<()>,
}

impl Terminal {
    /// Opens a terminal, and makes it the standard input and output of `command`.
    pub fn open(command: &mut Command, keys: File, mut screen: Sink) -> io::Result<Self> {
        let pair = openpty(&FIRST_SIZE, None)?;
        let mut master = private_file(pair.master)?;
        let slave = private_file(pair.slave)?;
        command.stdin(slave.try_clone()?).stdout(slave.try_clone()?).stderr(slave);

        let keyboard = master.try_clone()?;
        thread::Builder::new().spawn(move || type_keys(keys, keyboard))?;
        let copy = move || {
            // The end of a terminal shows as an error.
            let _ = io::copy(&mut master, &mut screen);
        };
        Ok(Self { copier: thread::Builder::new().spawn(copy)? })
    }

    /// Waits until the last output is copied.
    pub fn finish(self, deadline: Instant) {
        while !self.copier.is_finished() && Instant::now() < deadline {
            thread::sleep(FINISH_POLL_INTERVAL);
        }
    }
}

fn private_file(descriptor: OwnedFd) -> io::Result<File> {
    fcntl(&descriptor, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
    Ok(descriptor.into())
}

fn type_keys(keys: File, mut terminal: File) -> io::Result<()> {
    let mut last_typed = 0;
    for line in BufReader::new(keys).lines() {
        let Ok(input) = serde_json::from_str::<TerminalInput>(&line?) else { continue };
        // An agent that has restarted passes the last input on again.
        if input.sequence <= last_typed {
            continue;
        }
        last_typed = input.sequence;
        if input.rows > 0 {
            resize(
                &terminal,
                &Winsize { ws_row: input.rows, ws_col: input.columns, ..FIRST_SIZE },
            )?;
        }
        terminal.write_all(&BASE64_STANDARD.decode(input.base64).unwrap_or_default())?;
    }
    Ok(())
}

#[allow(unsafe_code)]
fn resize(terminal: &File, size: &Winsize) -> io::Result<()> {
    // SAFETY: this request only reads a `winsize`, and `size` is one.
    Errno::result(unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCSWINSZ, size) })?;
    Ok(())
}
