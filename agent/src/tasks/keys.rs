//! Fetches a user's keys from the service, and passes them to the supervisor of a task's terminal.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::thread;
use std::time::Duration;

use nix::fcntl::OFlag;
use tightknit_client::TerminalInput;

use super::NodeClient;
use super::tracked::ExitSlot;
use crate::backoff::LoggingBackoff;

/// The pause while the supervisor is not ready for more keys.
const FULL_PIPE_PAUSE: Duration = Duration::from_millis(20);

/// Returns when the task has ended.
pub(super) fn fetch(service: &NodeClient, allocation: &str, pipe: &Path, exit: &ExitSlot) {
    let mut last_passed = 0;
    let mut backoff = LoggingBackoff::new();
    while exit.get().is_none() {
        match service.client.terminal_input(&service.node, allocation, last_passed) {
            Ok(input) if input.sequence > last_passed => {
                backoff.reset();
                match pass_on(&input, pipe) {
                    Ok(()) => last_passed = input.sequence,
                    Err(_) => thread::sleep(FULL_PIPE_PAUSE),
                }
            }
            Ok(_) => {}
            Err(error) => thread::sleep(backoff.pause_after("fetch a terminal's keys", &error)),
        }
    }
}

/// Writes an input as one line. The line is short enough for a pipe to take all of it or none.
fn pass_on(input: &TerminalInput, pipe: &Path) -> io::Result<()> {
    let mut line = serde_json::to_vec(input)?;
    line.push(b'\n');
    let mut options = File::options();
    options.write(true).custom_flags(OFlag::O_NONBLOCK.bits()).open(pipe)?.write_all(&line)
}
