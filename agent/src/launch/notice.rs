//! Stops a local run whose allocation has been given notice or has ended, since its GPUs are due to
//! another allocation.

use std::io::{self, Write};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use nix::sys::signal::{Signal, raise};
use tightknit_client::{Allocation, Client, State};

use super::cleanup::ServiceAllocation;
use super::inbox::KILL_SIGNAL;
use super::supervise::StopRule;

/// How long the service may hold a request for a change open.
const LONG_POLL: Duration = Duration::from_secs(50);
/// The pause before each such request.
const POLL_PAUSE: Duration = Duration::from_millis(500);

/// Watches an allocation, and sends this process SIGTERM when the run must stop. After a notice,
/// the ranks are killed only when that has run out.
///
/// Drop the watch before the run releases the allocation, or it takes that release for an order.
pub(super) struct NoticeWatch {
    is_active: Arc<Mutex<bool>>,
}

impl NoticeWatch {
    pub fn start(allocation: &ServiceAllocation, rule: &StopRule) -> io::Result<Self> {
        let client = Client::new(&allocation.url).map_err(io::Error::other)?;
        let id = allocation.id.clone();
        let is_active = Arc::new(Mutex::new(true));
        let notice_watch = Self { is_active: Arc::clone(&is_active) };
        let is_under_notice = Arc::clone(&rule.has_outside_deadline);
        thread::Builder::new().spawn(move || watch(&client, id, &is_active, &is_under_notice))?;
        Ok(notice_watch)
    }
}

impl Drop for NoticeWatch {
    fn drop(&mut self) {
        *lock(&self.is_active) = false;
    }
}

fn watch(client: &Client, id: String, is_active: &Mutex<bool>, is_under_notice: &AtomicBool) {
    let mut known = Allocation::default();
    known.id = id;
    while *lock(is_active) {
        thread::sleep(POLL_PAUSE);
        // An outage of the service is no reason to stop.
        let Ok(current) = client.await_change(&known, poll_time(&known)) else { continue };
        if current.state == State::Granted && current.ttl_seconds.is_some() {
            // If the renewal fails, the allocation's next state says why.
            let _ = client.renew(&current.id);
        }
        for fault in &current.faults {
            if !known.faults.contains(fault) {
                print_line(&format!("warning: {fault}"));
            }
        }
        let had_notice = known.notice_seconds.is_some();
        if current.state != State::Granted {
            is_under_notice.store(false, Relaxed);
            stop_run(if had_notice { KILL_SIGNAL } else { Signal::SIGTERM }, &current, is_active);
            return;
        }
        if current.notice_seconds.is_some() && !had_notice {
            is_under_notice.store(true, Relaxed);
            stop_run(Signal::SIGTERM, &current, is_active);
        }
        known = current;
    }
}

/// A lease is renewed after each poll, so three polls fit in it.
fn poll_time(allocation: &Allocation) -> Duration {
    let lease = allocation.ttl_seconds.map(|seconds| Duration::from_secs(seconds.into()));
    lease.map_or(LONG_POLL, |lease| LONG_POLL.min(lease / 3))
}

fn stop_run(signal: Signal, allocation: &Allocation, is_active: &Mutex<bool>) {
    // The lock keeps the run from ending between the signal and the message that explains it.
    let is_active = lock(is_active);
    if !*is_active {
        return;
    }
    let _ = raise(signal);
    let reason = allocation.reason.as_deref().unwrap_or("it has been released");
    print_line(&format!("tightknit: stopping the job of allocation {}: {reason}", allocation.id));
}

/// Prints with one write, so that no rank's output lands within the line.
fn print_line(line: &str) {
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}

fn lock(flag: &Mutex<bool>) -> MutexGuard<'_, bool> {
    flag.lock().unwrap_or_else(PoisonError::into_inner)
}
