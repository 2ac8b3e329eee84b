//! Stops a job whose allocation has notice or has ended, since its GPUs are due to another.

use std::io::{self, Write};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use signal_hook::consts::SIGTERM;
use tightknit_client::{Client, State};

const POLL_TIME: Duration = Duration::from_secs(1);

/// Watches until it is dropped, which must come before the job's own release.
pub(super) struct NoticeWatch {
    is_on: Arc<Mutex<bool>>,
    _wake_on_drop: mpsc::Sender<()>,
}

impl NoticeWatch {
    pub fn start(url: &str, id: &str) -> io::Result<Self> {
        let (client, id) = (Client::new(url).map_err(io::Error::other)?, id.to_owned());
        let (is_on, (sender, dropped)) = (Arc::new(Mutex::new(true)), mpsc::channel());
        let watch = Self { is_on: Arc::clone(&is_on), _wake_on_drop: sender };
        thread::Builder::new().spawn(move || {
            while dropped.recv_timeout(POLL_TIME) == Err(RecvTimeoutError::Timeout) {
                // An outage of the service is no reason to stop.
                let Ok(allocation) = client.allocation(&id) else { continue };
                if allocation.state == State::Granted && allocation.notice_seconds.is_none() {
                    continue;
                }
                let is_on = is_on.lock().unwrap_or_else(PoisonError::into_inner);
                if *is_on {
                    let _ = signal_hook::low_level::raise(SIGTERM);
                    drop(is_on);
                    let reason = allocation.reason.unwrap_or("it has been released".into());
                    let line =
                        format!("tightknit: stopping the job of allocation {id}: {reason}\n");
                    let _ = io::stderr().write_all(line.as_bytes());
                }
                return;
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
