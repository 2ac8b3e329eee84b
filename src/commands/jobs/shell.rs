//! `tightknit shell`: a job with a terminal, whose keys and window are those of ours.

use std::ffi::OsString;
use std::io::{self, IsTerminal, Read};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::thread;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use nix::sys::termios::{OutputFlags, SetArg, Termios, cfmakeraw, tcgetattr, tcsetattr};
use tightknit_client::{Client, Job, Per, TerminalInput};

use super::attached::{self, AttachedJob};
use crate::args::{CONDITION_HELP, CommandArgs, Export, RequestArgs, ServiceArgs};
use crate::failure::Failure;
use crate::service::through_outage;

/// An interactive shell ignores SIGTERM, so there is no use in waiting long for it.
const GRACE_SECONDS: u32 = 2;
/// How soon a change of the window's size is noticed.
const SIZE_POLL_INTERVAL: Duration = Duration::from_millis(200);
/// Ctrl-D, which ends a terminal's input.
const END_OF_INPUT: u8 = 4;
/// How often Ctrl-D is typed again. A shell drops one that comes while it runs a command.
const END_OF_INPUT_INTERVAL: Duration = Duration::from_millis(500);
/// Starts the user's own shell if the node has it.
const DEFAULT_COMMAND: [&str; 3] =
    ["/bin/sh", "-c", r#"test -x "$SHELL" && exec "$SHELL" -i; exec /bin/sh -i"#];

#[derive(clap::Args)]
#[command(after_help = CONDITION_HELP)]
pub struct Args {
    #[command(flatten)]
    request: RequestArgs,
    /// As for `allocate`. A shell always waits in the queue
    #[arg(long, hide = true)]
    wait: bool,
    #[command(flatten)]
    on_node: CommandArgs,
    #[command(flatten)]
    service: ServiceArgs,
    /// The program and its arguments [default: $SHELL]
    #[arg(value_name = "COMMAND", trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> Result<(), Failure> {
    let command = if args.command.is_empty() {
        DEFAULT_COMMAND.map(OsString::from).into()
    } else {
        args.command
    };
    let mut job = args.on_node.job_request(args.request.request()?, &command, Export::All)?;
    if job.request.containers.is_some_and(|containers| containers > 1) {
        return Err(Failure::bad_input("a shell has one container; for several, use `submit`"));
    }
    job.name = Some("shell".into());
    job.per = Some(Per::Container);
    job.terminal = true;
    job.grace_seconds = Some(GRACE_SECONDS);
    attached::prepare(&mut job);

    let client = args.service.client()?;
    let signals = attached::catch_signals()?;
    let job = client.submit(&job, None)?;
    let mut raw_mode = None;
    let on_start = |job: &Job| {
        raw_mode = RawMode::enter()?;
        start_typing(client.clone(), job.attempts[0].allocation.clone()).map_err(Failure::failed)
    };
    let outcome = AttachedJob::new(client.clone(), job, signals).follow(on_start);
    drop(raw_mode);
    outcome
}

/// While this exists, our terminal passes every key on as it is, Ctrl-C too.
struct RawMode {
    before: Termios,
}

impl RawMode {
    /// `None` if standard input is no terminal.
    fn enter() -> Result<Option<Self>, Failure> {
        if !io::stdin().is_terminal() {
            return Ok(None);
        }
        let cannot = |error| Failure::failed(format!("cannot set up the terminal: {error}"));
        let before = tcgetattr(io::stdin()).map_err(cannot)?;
        let mut raw = before.clone();
        cfmakeraw(&mut raw);
        // Our own warnings end with a bare line feed.
        raw.output_flags |= OutputFlags::OPOST;
        tcsetattr(io::stdin(), SetArg::TCSADRAIN, &raw).map_err(cannot)?;
        Ok(Some(Self { before }))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = tcsetattr(io::stdin(), SetArg::TCSADRAIN, &self.before);
    }
}

/// Starts the threads that read keys and send them. They end with the process.
fn start_typing(client: Client, allocation: String) -> io::Result<()> {
    let (sender, keys) = mpsc::sync_channel(1);
    thread::Builder::new().spawn(move || read_keys(&sender))?;
    thread::Builder::new().spawn(move || send_keys(&client, &allocation, &keys))?;
    Ok(())
}

fn read_keys(keys: &SyncSender<Vec<u8>>) {
    let mut buffer = [0; TerminalInput::MAX_BYTES];
    while let Ok(length @ 1..) = io::stdin().read(&mut buffer) {
        if keys.send(buffer[..length].to_vec()).is_err() {
            return;
        }
    }
    while keys.send(vec![END_OF_INPUT]).is_ok() {
        thread::sleep(END_OF_INPUT_INTERVAL);
    }
}

/// Sends each input once the one before has arrived. Returns when the job has ended.
fn send_keys(client: &Client, allocation: &str, keys: &Receiver<Vec<u8>>) {
    let mut last = TerminalInput::default();
    let mut typed = Vec::new();
    loop {
        let size = console::Term::stdout().size_checked().unwrap_or_default();
        if !typed.is_empty() || size != (last.rows, last.columns) {
            last.sequence += 1;
            last.base64 = BASE64_STANDARD.encode(&typed);
            (last.rows, last.columns) = size;
            if through_outage(|| client.type_on_terminal(allocation, &last)).is_err() {
                return;
            }
        }
        typed = match keys.recv_timeout(SIZE_POLL_INTERVAL) {
            Ok(typed) => typed,
            Err(RecvTimeoutError::Timeout) => Vec::new(),
            Err(RecvTimeoutError::Disconnected) => return,
        };
    }
}
