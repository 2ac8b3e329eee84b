//! Compares what the ranks called on their GPUs, after the fact, since NCCL detects no mismatch.
//!
//! A rank reports each collective to the next few ranks of the ring, its *checkers*, and each send
//! or receive to the partner of that call. It also sends the next rank a heartbeat.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::call_matcher::{CallMatcher, Mismatch};
use super::failure::Failure;
use super::frames::{Frame, Progress, Wait};
use super::peer::Peer;
use super::plane::ControlPlane;
use super::state::State;
use super::timing::{DELIVERY_TIME, TICK};
use super::watchdog::find_culprit;
use crate::tensor::Call;

/// With this many, up to 8 ranks each check all others, and larger cliques pay no more.
const MAX_CHECKERS: usize = 7;
const CALLS_PER_FRAME: usize = 1024;
/// Far more than CUDA lets a rank queue ahead of the others.
const MAX_UNMATCHED_CALLS: usize = 1 << 20;
const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(250);

/// What this rank has done on its GPU since it last told the others.
pub(crate) struct GpuUpdate {
    pub calls: Vec<Call>,
    pub progress: Progress,
    /// Whether the GPU is known to have done every call.
    pub is_idle: bool,
}

/// What one audit of all peers found.
enum Finding {
    /// Each of this rank's calls has met its counterparts.
    AllMatched,
    /// Some counterparts have not been reported, and there is still time.
    Pending,
    /// A peer is late. It may be waiting too, so the culprit has yet to be found.
    Overdue(Wait),
    Failed(Failure),
}

impl ControlPlane {
    /// Tells the ranks concerned of this rank's new calls.
    pub fn tell_calls(&self, take_update: impl FnOnce() -> GpuUpdate) {
        self.update(|state| {
            // The update is taken under the lock, so that two threads cannot send out of order.
            let GpuUpdate { calls, progress, is_idle } = take_update();
            state.progress = progress;
            send_heartbeat_if_due(state);
            send_calls(state, calls);
            if is_idle {
                tell_leaving_ranks_gpu_is_idle(state);
            }
        });
    }

    /// Checks the calls reported so far, and counts `elapsed` towards the deadlines. Returns
    /// whether each of this rank's calls has met its counterparts. A fault ends the clique.
    pub fn audit(&self, elapsed: Duration, gpu_is_busy: bool) -> bool {
        let finding = audit_peers(&mut self.lock(), elapsed, gpu_is_busy);
        let failure = match finding {
            Finding::AllMatched => return true,
            Finding::Pending => return false,
            Finding::Overdue(wait) => find_culprit(self, &wait),
            Finding::Failed(failure) => failure,
        };
        self.update(|state| state.adopt(failure));
        false
    }

    /// Ends the clique because NCCL has not returned from `call` within the deadline.
    pub fn blame_for_stuck_call(&self, call: &Call) {
        let failure = find_culprit(self, &wait_in(call));
        self.update(|state| state.adopt(failure));
    }

    /// Ends the clique if another rank has left it. This is for a rank that replays CUDA graphs.
    /// The audit does not see a replay, which would wait for the other rank for ever. That rank has
    /// waited a whole timeout for this one before it left.
    pub fn fail_if_rank_has_left(&self) {
        let has_left = |peer: &Peer| peer.calls.peer_is_leaving && !peer.is_connected();
        let left = self.lock().peers.iter().position(has_left);
        if let Some(rank) = left {
            self.update(|state| state.adopt(Failure::Gone(rank)));
        }
    }

    /// Says that this rank makes no more calls, and waits until the others' GPUs have all that it
    /// sent. NCCL's abort drops the sends that its network thread has yet to deliver.
    pub fn linger(&self) {
        self.update(|state| state.send_to_all(&Frame::NoMoreCalls));
        // A rank that has yet to make a call may need this rank for it. The deadline of this wait
        // is kept by the thread that calls `audit`.
        self.wait_in_ticks(Duration::MAX, has_unmatched_call);
        self.wait_in_ticks(self.timeout(), peer_may_be_receiving);
    }

    /// Waits while `condition` holds, until a failure, an interrupt or the end of `time_limit`.
    fn wait_in_ticks(&self, time_limit: Duration, condition: fn(&State) -> bool) {
        let must_wait = |state: &mut State| state.failure.is_none() && condition(state);
        let since = Instant::now();
        while self.check_interrupt().is_ok() && since.elapsed() < time_limit {
            let mut state = self.wait_while(TICK, must_wait);
            if !must_wait(&mut state) {
                return;
            }
        }
    }
}

fn send_heartbeat_if_due(state: &mut State) {
    let next = (state.rank + 1) % state.peers.len();
    let matcher = &mut state.peers[next].calls;
    if matcher.last_heartbeat.is_none_or(|sent| sent.elapsed() >= HEARTBEAT_INTERVAL) {
        matcher.last_heartbeat = Some(Instant::now());
        state.send(next, &Frame::Calls(Vec::new()));
    }
}

/// Sends each call to the ranks that check it, and expects it from the ranks that this rank checks.
fn send_calls(state: &mut State, calls: Vec<Call>) {
    if calls.is_empty() {
        return;
    }
    for peer in &mut state.peers {
        peer.calls.peer_knows_gpu_is_idle = false;
    }
    let rank = state.rank;
    let size = state.peers.len();
    let mut calls_by_checker = BTreeMap::<usize, Vec<Call>>::new();
    for call in calls {
        if let Some(partner) = call.partner() {
            calls_by_checker.entry(partner).or_default().push(call);
            state.peers[partner].calls.own.push_back(call);
            continue;
        }
        for distance in 1..size.min(MAX_CHECKERS + 1) {
            let checker = (rank + distance) % size;
            let checked = (rank + size - distance) % size;
            calls_by_checker.entry(checker).or_default().push(call);
            state.peers[checked].calls.own.push_back(call);
        }
    }
    for (checker, calls) in calls_by_checker {
        for chunk in calls.chunks(CALLS_PER_FRAME) {
            state.send(checker, &Frame::Calls(chunk.to_vec()));
        }
    }
}

fn tell_leaving_ranks_gpu_is_idle(state: &mut State) {
    for rank in 0..state.peers.len() {
        let matcher = &mut state.peers[rank].calls;
        if matcher.peer_is_leaving && !matcher.peer_knows_gpu_is_idle {
            matcher.peer_knows_gpu_is_idle = true;
            state.send(rank, &Frame::GpuIdle(state.progress.collectives));
        }
    }
}

fn audit_peers(state: &mut State, elapsed: Duration, gpu_is_busy: bool) -> Finding {
    let size = state.peers.len();
    let previous = (state.rank + size - 1) % size;
    let mut gone = None;
    let mut overdue = None;
    let mut all_matched = true;

    for (rank, peer) in state.peers.iter_mut().enumerate() {
        let can_still_call = peer.is_connected() && !peer.calls.peer_is_leaving;
        let matcher = &mut peer.calls;
        if let Err(Mismatch { own, theirs }) = matcher.pair_calls() {
            return Finding::Failed(Failure::mismatch(state.rank, own, rank, theirs));
        }
        if matcher.is_ahead() {
            all_matched = false;
        }
        // A rank that stops after its calls can still hold up NCCL's own threads, so silence counts
        // for as long as the GPU is busy.
        let owes_heartbeats = rank == previous && can_still_call;
        let has_crashed = state.first_crash == Some(rank);
        matcher.count_time(elapsed, gpu_is_busy && (owes_heartbeats || has_crashed));

        let is_needed = matcher.is_ahead() || matcher.time_silent >= DELIVERY_TIME;
        if is_needed && !can_still_call {
            gone.get_or_insert(state.first_crash.unwrap_or(rank));
        } else if is_overdue(matcher, elapsed, state.timeout) {
            overdue = Some(match matcher.own.front() {
                Some(call) => wait_in(call),
                None => Wait { peers: Vec::new(), call: String::new() },
            });
        }
    }

    if let Some(rank) = gone {
        Finding::Failed(Failure::Gone(rank))
    } else if let Some(wait) = overdue {
        Finding::Overdue(wait)
    } else if all_matched {
        Finding::AllMatched
    } else {
        Finding::Pending
    }
}

fn is_overdue(matcher: &CallMatcher, elapsed: Duration, timeout: Duration) -> bool {
    if matcher.own.len() > MAX_UNMATCHED_CALLS {
        return true;
    }
    // Only an audit that counts time enforces the deadlines.
    if elapsed.is_zero() {
        return false;
    }
    matcher.time_ahead >= timeout || matcher.time_silent >= timeout + HEARTBEAT_INTERVAL
}

/// The wait for the partner of `call`, or for the GPU if the call is a collective.
fn wait_in(call: &Call) -> Wait {
    Wait { peers: Vec::from_iter(call.partner()), call: call.to_string() }
}

fn has_unmatched_call(state: &State) -> bool {
    state.peers.iter().any(|peer| peer.calls.is_ahead())
}

/// Whether any peer's GPU may still be receiving from this rank's.
fn peer_may_be_receiving(state: &State) -> bool {
    let collectives = state.progress.collectives;
    let is_done = |peer: &Peer| {
        let is_idle = peer.calls.peer_idle_after.is_some_and(|done| done >= collectives);
        is_idle || peer.calls.peer_is_leaving || !peer.is_connected()
    };
    !state.peers.iter().all(is_done)
}
