//! Ends a long wait on an interrupt, a failure or the deadline.

use std::fmt::Display;
use std::time::Instant;

use super::blame::{Answer, blame};
use super::failure::Failure;
use super::frames::{Frame, Wait, WaitReport};
use super::peer::Peer;
use super::plane::ControlPlane;
use super::state::State;
use super::timing::{DELIVERY_TIME, Stopwatch};
use crate::Error;

/// Guards one long wait. While the watchdog lives, this rank reports the wait to any rank that
/// probes it.
pub(crate) struct Watchdog<'a> {
    control: &'a ControlPlane,
    /// The wait's key in `State::waits`.
    id: u64,
    wait: Wait,
    stopwatch: Stopwatch,
}

impl<'a> Watchdog<'a> {
    /// Guards a wait for `peers` that began at `since`. With no peers, the wait is for the GPU.
    pub fn new(
        control: &'a ControlPlane,
        since: Instant,
        peers: Vec<usize>,
        call: &dyn Display,
    ) -> Self {
        let wait = Wait { peers, call: call.to_string() };
        let mut state = control.lock();
        let id = state.waits.last_key_value().map_or(0, |(last_id, _)| last_id + 1);
        state.waits.insert(id, wait.clone());
        Self { control, id, wait, stopwatch: Stopwatch::since(since) }
    }

    /// Call this about once a `TICK`. An error means that the wait and the clique are over.
    pub fn tick(&mut self) -> Result<(), Error> {
        let control = self.control;
        let is_renewed = control.lock().renewed_waits.remove(&self.id);
        if is_renewed {
            self.stopwatch = Stopwatch::since(Instant::now());
        }
        let waited = self.stopwatch.total();
        control.check_interrupt()?;
        control.check(&self.wait.call)?;

        let State { first_crash, timeout, .. } = *control.lock();
        // A crash counts only after a moment, because a rank may exit without a goodbye while
        // slower ranks finish the last operation.
        if let Some(rank) = first_crash
            && waited >= DELIVERY_TIME
        {
            return Err(control.declare(Failure::Gone(rank), &self.wait.call));
        }
        if waited >= timeout {
            let failure = find_culprit(control, &self.wait);
            return Err(control.declare(failure, &self.wait.call));
        }
        Ok(())
    }
}

impl Drop for Watchdog<'_> {
    fn drop(&mut self) {
        let mut state = self.control.lock();
        state.waits.remove(&self.id);
        state.renewed_waits.remove(&self.id);
    }
}

/// Asks every rank what it waits for, and works out why `overdue` has not ended.
pub(super) fn find_culprit(control: &ControlPlane, overdue: &Wait) -> Failure {
    control.update(|state| {
        for peer in &mut state.peers {
            peer.report = None;
        }
        state.send_to_all(&Frame::Probe);
    });
    let state = control.wait_while(DELIVERY_TIME, |state| {
        let owes_report = |peer: &Peer| peer.is_connected() && peer.report.is_none();
        state.failure.is_none() && state.peers.iter().any(owes_report)
    });
    let mut answers: Vec<Answer> = state.peers.iter().map(answer_of).collect();
    answers[control.rank] = Answer::Given(WaitReport::new([overdue], state.progress));
    blame(control.rank, overdue, &answers, state.timeout)
}

fn answer_of(peer: &Peer) -> Answer {
    match &peer.report {
        Some(report) => Answer::Given(report.clone()),
        None if peer.is_connected() => Answer::Silent,
        None => Answer::Gone,
    }
}
