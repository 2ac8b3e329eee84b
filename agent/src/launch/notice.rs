//! Stops a local run whose allocation has been given notice or has ended, since its GPUs are due to
//! another allocation. A remote run watches for that in `remote_run`.

use std::io::{self, Write};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use signal_hook::consts::SIGTERM;
use tightknit_client::{Allocation, Client, State};

use super::cleanup::ServiceAllocation;

/// How long the service may hold a request for a change open.
const LONG_POLL: Duration = Duration::from_secs(50);
/// The pause before each such request.
const POLL_PAUSE: Duration = Duration::from_millis(500);

/// Watches an allocation, and sends this process SIGTERM when the run must stop.
///
/// Drop the watch before the run releases the allocation, or it takes that release for an order.
pub(super) struct NoticeWatch {
    is_active: Arc<Mutex<bool>>,
}

impl NoticeWatch {
    pub fn start(allocation: &ServiceAllocation) -> io::Result<Self> {
        let client = Client::new(&allocation.url).map_err(io::Error::other)?;
        let id = allocation.id.clone();
        let is_active = Arc::new(Mutex::new(true));
        let notice_watch = Self { is_active: Arc::clone(&is_active) };
        thread::Builder::new().spawn(move || watch(&client, id, &is_active))?;
        Ok(notice_watch)
    }
}

impl Drop for NoticeWatch {
    fn drop(&mut self) {
        *lock(&self.is_active) = false;
    }
}

fn watch(client: &Client, id: String, is_active: &Mutex<bool>) {
    let mut known = Allocation::default();
    known.id = id;
    while *lock(is_active) {
        thread::sleep(POLL_PAUSE);
        // An outage of the service is no reason to stop.
        let Ok(current) = client.await_change(&known, LONG_POLL) else { continue };
        for fault in &current.faults {
            if !known.faults.contains(fault) {
                print_line(&format!("warning: {fault}"));
            }
        }
        if current.state != State::Granted || current.notice_seconds.is_some() {
            stop_run(&current, is_active);
            return;
        }
        known = current;
    }
}

fn stop_run(allocation: &Allocation, is_active: &Mutex<bool>) {
    // The lock keeps the run from ending between the signal and the message that explains it.
    let is_active = lock(is_active);
    if !*is_active {
        return;
    }
    let _ = signal_hook::low_level::raise(SIGTERM);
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
