//! Stops a job whose allocation has notice or has ended, since its GPUs are due to another.

use std::io::{self, Write};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use signal_hook::consts::SIGTERM;
use tightknit_client::{Allocation, Client, State};

const WAIT_TIME: Duration = Duration::from_secs(50);
const PAUSE: Duration = Duration::from_millis(500);

/// Watches until it is dropped, which must come before the job's own release.
pub(super) struct NoticeWatch {
    is_on: Arc<Mutex<bool>>,
}

impl NoticeWatch {
    pub fn start(url: &str, id: &str) -> io::Result<Self> {
        let (client, mut known) =
            (Client::new(url).map_err(io::Error::other)?, Allocation::default());
        let (is_on, tell) =
            (Arc::new(Mutex::new(true)), |line: String| io::stderr().write_all(line.as_bytes()));
        let watch = Self { is_on: Arc::clone(&is_on) };
        known.id = id.into();
        thread::Builder::new().spawn(move || {
            while Arc::strong_count(&is_on) > 1 {
                thread::sleep(PAUSE);
                // An outage of the service is no reason to stop.
                let Ok(now) = client.await_change(&known, WAIT_TIME) else { continue };
                for fault in now.faults.iter().filter(|fault| !known.faults.contains(fault)) {
                    let _ = tell(format!("warning: {fault}\n"));
                }
                known = now;
                if known.state != State::Granted || known.notice_seconds.is_some() {
                    let reason = known.reason.as_deref().unwrap_or("it has been released");
                    // The lock keeps the job from ending between the signal and its reason.
                    let is_on = is_on.lock().unwrap_or_else(PoisonError::into_inner);
                    if *is_on {
                        let _ = signal_hook::low_level::raise(SIGTERM);
                        let _ = tell(format!(
                            "tightknit: stopping the job of allocation {}: {reason}\n",
                            known.id
                        ));
                    }
                    return;
                }
            }
        })?;
        Ok(watch)
    }
}

impl Drop for NoticeWatch {
    fn drop(&mut self) {
        *self.is_on.lock().unwrap_or_else(PoisonError::into_inner) = false;
    }
}
