//! Passes logs from agents to readers, and keys from users to terminals.
//!
//! None of it is stored, and none of it goes through the writer. Both ends know how far they have
//! got, so after a restart of the service they go on from there.
//!
//! - `streams` connects one reader with one agent, and `logs` merges the streams of an attempt.
//! - `terminals` hands over one input at a time.

mod logs;
mod streams;
mod terminals;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub(crate) use logs::{AttemptLog, NodeLog};
use streams::LogStreams;
pub(crate) use terminals::Terminal;
use terminals::Terminals;

#[derive(Default)]
pub(crate) struct Relay {
    pub logs: LogStreams,
    pub terminals: Terminals,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
