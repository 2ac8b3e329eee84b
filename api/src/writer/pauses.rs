//! Tells a pause of the service from the writer's own work.
//!
//! A thread that does nothing else looks at the clock ten times a second. A long gap between two
//! looks means that the whole process was stopped, whatever the writer was doing at that moment.
//! The writer's work leaves no such gap. The writer looks too, since it may wake up first.
//!
//! A store that hangs is a pause as well, and the writer measures that itself.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

const LOOK_INTERVAL: Duration = Duration::from_millis(100);
/// A shorter gap, or wait for the store, is no pause.
const MIN_PAUSE: Duration = Duration::from_secs(1);
/// The part of a long wait for the store that is no pause. Without it, no deadline would ever come
/// on a store that is always slow.
const SLOW_COMMIT: Duration = Duration::from_millis(250);

pub(super) struct PauseWatch {
    record: Arc<Mutex<PauseRecord>>,
}

impl PauseWatch {
    /// Starts the thread, which ends once the watch is dropped.
    pub fn start() -> io::Result<Self> {
        let record = Arc::new(Mutex::new(PauseRecord::new(Instant::now())));
        let shared = Arc::downgrade(&record);
        std::thread::Builder::new().name("pause-watch".into()).spawn(move || watch(&shared))?;
        Ok(Self { record })
    }

    /// The present instant, and the length of all pauses between the last call and that instant.
    pub fn take(&self) -> (Instant, Duration) {
        let mut record = look(&self.record);
        (record.last_look, std::mem::take(&mut record.paused))
    }

    /// Runs `wait`, which blocks on something outside the process. A long wait is a pause.
    pub fn during<T>(&self, wait: impl FnOnce() -> T) -> T {
        let before = *look(&self.record);
        let outcome = wait();
        look(&self.record).add_wait_since(before);
        outcome
    }
}

fn watch(record: &Weak<Mutex<PauseRecord>>) {
    while let Some(record) = record.upgrade() {
        drop(look(&record));
        std::thread::sleep(LOOK_INTERVAL);
    }
}

/// Brings the record up to the present instant.
fn look(record: &Mutex<PauseRecord>) -> MutexGuard<'_, PauseRecord> {
    let mut record = record.lock().unwrap_or_else(PoisonError::into_inner);
    record.look_at(Instant::now());
    record
}

#[derive(Clone, Copy)]
struct PauseRecord {
    last_look: Instant,
    /// The length of the pauses that the writer has not taken yet.
    paused: Duration,
}

impl PauseRecord {
    fn new(now: Instant) -> Self {
        Self { last_look: now, paused: Duration::ZERO }
    }

    fn look_at(&mut self, now: Instant) {
        let gap = now - self.last_look;
        if gap >= MIN_PAUSE {
            self.paused += gap;
        }
        self.last_look = now;
    }

    /// Counts a wait that began when the record was `before`, and has just ended.
    fn add_wait_since(&mut self, before: Self) {
        // A stop of the process during the wait has been counted already.
        let stopped = self.paused - before.paused;
        let waited = (self.last_look - before.last_look).saturating_sub(stopped);
        if waited >= MIN_PAUSE {
            self.paused += waited - SLOW_COMMIT;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stop_or_a_hanging_store_is_counted_once_and_work_never() {
        // The process runs, is stopped, and runs again, for these numbers of milliseconds.
        for (case, is_in_store, [running, stopped, running_on], paused) in [
            ("long work", false, [9000, 0, 0], 0),
            ("a stop in the middle of work", false, [3000, 5000, 3000], 5000),
            ("a short stop", false, [0, 900, 0], 0),
            ("a slow commit", true, [900, 0, 0], 0),
            ("a hanging store", true, [5000, 0, 0], 4750),
            ("a stop in a commit", true, [100, 5000, 100], 5000),
            ("a stop while the store hangs", true, [2000, 5000, 2000], 8750),
        ] {
            let mut record = PauseRecord::new(Instant::now());
            let before = record;
            let mut gaps = vec![100; running / 100];
            gaps.push(stopped as u64);
            gaps.extend(vec![100; running_on / 100]);
            for gap in gaps {
                record.look_at(record.last_look + Duration::from_millis(gap));
            }
            if is_in_store {
                record.add_wait_since(before);
            }
            assert_eq!(record.paused.as_millis(), paused, "{case}");
        }
    }
}
