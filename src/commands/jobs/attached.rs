//! A job that lives only as long as the command that follows it: that of `run --remote` or `shell`.
//!
//! One thread watches the job and renews its lease, and another prints its output. So a reader that
//! is slow holds up neither the lease nor a Ctrl-C.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::Duration;

use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use tightknit_agent::shared::is_hangup_ignored;
use tightknit_client::{AttemptEnd, Client, Job, JobRequest, State};

use super::ending::{self, STOPPED_CODE};
use super::output::{Piece, SharedStream, read_attempt};
use crate::commands::allocations::text;
use crate::failure::Failure;
use crate::output::{self, counted, gpu_noun};
use crate::service::through_outage;

/// If this process is killed, the job is stopped this long after.
const LEASE_SECONDS: u32 = 60;
const RENEW_INTERVAL: Duration = Duration::from_secs(5);
const SIGNAL_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Makes a job one that ends with its follower, and has one attempt.
pub fn prepare(job: &mut JobRequest) {
    job.request.ttl_seconds.get_or_insert(LEASE_SECONDS);
    job.requeue = Some(false);
}

/// The latest signal that asked the job to stop, or 0 if none is pending.
pub struct StopSignal(Arc<AtomicUsize>);

/// Call this before submitting, so that no signal leaves the job behind.
pub fn catch_signals() -> Result<StopSignal, Failure> {
    let number = Arc::new(AtomicUsize::new(0));
    // Under `nohup`, a hang-up must stay ignored.
    let hangup = (!is_hangup_ignored()).then_some(SIGHUP);
    for signal in [SIGINT, SIGQUIT, SIGTERM].into_iter().chain(hangup) {
        signal_hook::flag::register_usize(signal, Arc::clone(&number), signal as usize)
            .map_err(Failure::failed)?;
    }
    // These cannot be passed on to the ranks, and must not end the command.
    crate::process::catch_signals(&[SIGUSR1, SIGUSR2])?;
    Ok(StopSignal(number))
}

/// What the threads tell the main loop.
enum Update {
    Job(Box<Job>),
    OutputEnded,
    Failed(Failure),
}

pub struct AttachedJob {
    client: Client,
    job: Job,
    stop_signal: StopSignal,
    /// The signal for which the job was cancelled.
    cancelled_for: Option<usize>,
}

impl AttachedJob {
    pub fn new(client: Client, job: Job, stop_signal: StopSignal) -> Self {
        Self { client, job, stop_signal, cancelled_for: None }
    }

    /// Prints the job's output, and returns as the job ends. `on_start` is called when it starts.
    pub fn follow(
        mut self,
        on_start: impl FnOnce(&Job) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let followed = self.follow_to_end(on_start);
        if followed.is_err() && self.job.ended_ms.is_none() {
            // If this fails too, the lease ends the job.
            let _ = self.client.cancel(&self.job.id);
        }
        followed?;
        if let Some(signal) = self.cancelled_for {
            return Err(Failure::with_code(128 + signal as u8, "the job was told to stop"));
        }
        let ended = self.job.attempts.last().and_then(|last| last.ended);
        ending::outcome(&self.job).map_err(|failure| match ended {
            Some(AttemptEnd::Preempted | AttemptEnd::TimedOut) => {
                Failure::with_code(STOPPED_CODE, failure.message)
            }
            _ => failure,
        })
    }

    fn follow_to_end(
        &mut self,
        on_start: impl FnOnce(&Job) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let (sender, updates) = mpsc::channel();
        self.start_thread(&sender, watch)?;
        if self.job.attempts.is_empty() {
            let reason = self.job.reason.as_deref().unwrap_or_default();
            output::stderr_line("waiting", format!("job {}: {reason}", self.job.id));
        }
        let mut on_start = Some(on_start);
        let mut is_printing = false;
        loop {
            if let Some(on_start) = on_start.take_if(|_| !self.job.attempts.is_empty()) {
                announce(&self.job);
                on_start(&self.job)?;
                self.start_thread(&sender, print_output)?;
                is_printing = true;
            }
            if self.job.ended_ms.is_some() && !is_printing {
                return Ok(());
            }
            match updates.recv_timeout(SIGNAL_POLL_INTERVAL) {
                Ok(Update::Job(job)) => self.update(*job),
                Ok(Update::OutputEnded) => is_printing = false,
                Ok(Update::Failed(failure)) => return Err(failure),
                Err(_) => {}
            }
            match self.stop_signal.0.swap(0, Relaxed) {
                0 => {}
                // A second Ctrl-C leaves the rest to the service.
                signal if self.cancelled_for.is_some() && signal == SIGINT as usize => {
                    return Ok(());
                }
                signal => {
                    self.cancelled_for.get_or_insert(signal);
                    self.client.cancel(&self.job.id).map_err(|error| {
                        Failure::from(error).with_hint("the job stops when its lease runs out")
                    })?;
                }
            }
        }
    }

    /// Takes the job's new state, and warns if it is being stopped.
    fn update(&mut self, job: Job) {
        let is_running = job.ended_ms.is_none() && !job.attempts.is_empty();
        let is_news = job.reason != self.job.reason && self.cancelled_for.is_none();
        if let Some(reason) = job.reason.as_ref().filter(|_| is_running && is_news) {
            output::warn(format!("job {}: {reason}", job.id));
        }
        self.job = job;
    }

    fn start_thread(
        &self,
        updates: &Sender<Update>,
        work: fn(&Client, Job, &Sender<Update>) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let client = self.client.clone();
        let job = self.job.clone();
        let updates = updates.clone();
        let run = move || {
            if let Err(failure) = work(&client, job, &updates) {
                let _ = updates.send(Update::Failed(failure));
            }
        };
        thread::Builder::new().spawn(run).map_err(Failure::failed)?;
        Ok(())
    }
}

fn watch(client: &Client, mut job: Job, updates: &Sender<Update>) -> Result<(), Failure> {
    while job.ended_ms.is_none() {
        let mut wait = RENEW_INTERVAL;
        if let Some(allocation) =
            job.allocation.as_ref().filter(|held| held.state == State::Granted)
        {
            // If the renewal fails, the job's next state says why.
            let _ = client.renew(&allocation.id);
            let lease = Duration::from_secs(allocation.ttl_seconds.unwrap_or(LEASE_SECONDS).into());
            wait = wait.min(lease / 3).max(Duration::from_secs(1));
        }
        job = through_outage(|| client.await_job_change(&job, wait))?;
        let _ = updates.send(Update::Job(Box::new(job.clone())));
    }
    Ok(())
}

fn print_output(client: &Client, job: Job, updates: &Sender<Update>) -> Result<(), Failure> {
    let mut stdout = SharedStream::new(io::stdout());
    let mut stderr = SharedStream::new(io::stderr());
    let write =
        |piece: Piece| if piece.is_stderr { stderr.write(piece) } else { stdout.write(piece) };
    read_attempt(client, &job, 0, true, write)?;
    let _ = updates.send(Update::OutputEnded);
    Ok(())
}

fn announce(job: &Job) {
    let Some(allocation) = &job.allocation else { return };
    let noun = gpu_noun(allocation.containers.iter().any(|container| container.simulated));
    let mut message =
        format!("starting job {} on {}", job.id, counted(allocation.total_gpus, noun));
    for container in &allocation.containers {
        message += &format!(" {}", text::place(container));
    }
    for remark in allocation.versus_ideal.iter().chain(&allocation.limited_by) {
        message += &format!("; {remark}");
    }
    output::stderr_line("tightknit", message);
}
