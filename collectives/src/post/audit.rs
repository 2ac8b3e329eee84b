//! Compares what the ranks called on their GPUs, after the fact: NCCL sees no mismatch.
//!
//! A rank tells the next few ranks of each collective, and its partner of each send or receive.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::inquiry::Wait;
use super::peer::{Frame, Peer};
use super::state::State;
use super::{NEWS_TIME, Post, TICK, Verdict};

use crate::tensor::Call;

/// So that up to 8 ranks each check all others, and larger cliques pay no more.
const WITNESSES: usize = 7;
const CALLS_A_FRAME: usize = 1024;
/// Far more than CUDA lets a rank queue ahead of the others.
const MAX_UNMATCHED_CALLS: usize = 1 << 20;
const HEARTBEAT: Duration = Duration::from_millis(250);

/// How far a rank has come on its GPU. Less is further behind.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Progress {
    pub collectives: u64,
    /// Whether NCCL has returned from the last call.
    pub is_queued: bool,
}

/// What this rank has done on its GPU since it last told the others.
pub(crate) struct GpuNews {
    pub calls: Vec<Call>,
    pub progress: Progress,
    /// Whether the GPU is known to have done every call.
    pub is_idle: bool,
}

/// The calls of this rank and of one other that have yet to be paired.
#[derive(Default)]
pub(super) struct Ledger {
    own: VecDeque<Call>,
    theirs: VecDeque<Call>,
    /// How long this rank has been ahead with no word of a call.
    ahead: Duration,
    /// How long there has been no word at all.
    silent: Duration,
    last_told: Option<Instant>,
    /// Whether the other rank makes no more calls.
    pub is_closed: bool,
    /// How many collectives the other rank had made when it said that its GPU was idle. `None` if
    /// it has made a call since.
    pub idle_after: Option<u64>,
    /// Whether the other rank has been told that this rank's GPU is idle, since its last call.
    knows_gpu_is_idle: bool,
}

impl Ledger {
    pub fn handle_calls(&mut self, calls: Vec<Call>) {
        self.silent = Duration::ZERO;
        if !calls.is_empty() {
            self.idle_after = None;
        }
        self.theirs.extend(calls);
    }

    /// Pairs what can be paired, up to the first two calls that disagree.
    fn first_mismatch(&mut self) -> Option<(Call, Call)> {
        let pairs = self.own.len().min(self.theirs.len());
        if pairs > 0 || self.own.is_empty() {
            self.ahead = Duration::ZERO;
        }
        self.own
            .drain(..pairs)
            .zip(self.theirs.drain(..pairs))
            .find(|(own, theirs)| !own.fits(theirs))
    }
}

impl Post {
    /// Tells the ranks concerned of this rank's new calls.
    pub fn tell_calls(&self, take: impl FnOnce() -> GpuNews) {
        let (rank, size) = (self.rank, self.size);
        self.change(|state| {
            // Taken under the lock, so that two threads cannot tell them out of order.
            let GpuNews { calls, progress, is_idle } = take();
            state.progress = progress;
            if !calls.is_empty() {
                for peer in &mut state.peers {
                    peer.ledger.knows_gpu_is_idle = false;
                }
            }
            let mut news = BTreeMap::<usize, Vec<Call>>::new();
            for call in calls {
                let witnesses = (1..size.min(WITNESSES + 1)).filter(|_| call.partner().is_none());
                let pairs =
                    witnesses.map(|step| ((rank + step) % size, (rank + size - step) % size));
                for (to, from) in pairs.chain(call.partner().map(|partner| (partner, partner))) {
                    news.entry(to).or_default().push(call);
                    state.peers[from].ledger.own.push_back(call);
                }
            }
            let last_told = &mut state.peers[(rank + 1) % size].ledger.last_told;
            if last_told.is_none_or(|told| told.elapsed() >= HEARTBEAT) {
                *last_told = Some(Instant::now());
                state.send((rank + 1) % size, &Frame::Calls(Vec::new()));
            }
            for (to, calls) in news {
                calls
                    .chunks(CALLS_A_FRAME)
                    .for_each(|calls| state.send(to, &Frame::Calls(calls.to_vec())));
            }
            if is_idle {
                state.tell_leaving_ranks_gpu_is_idle();
            }
        });
    }

    /// Checks the calls heard so far, `elapsed` after the last check that counted time.
    /// Returns whether each of this rank's has met its counterparts; a fault ends the clique.
    pub fn audit(&self, elapsed: Duration, gpu_is_busy: bool) -> bool {
        let mut state = self.lock();
        let (timeout, previous) = (state.timeout, (self.rank + self.size - 1) % self.size);
        let (mut verdict, mut overdue, mut settled) = (None, None, true);
        let State { peers, first_crash, .. } = &mut *state;
        for (rank, peer) in peers.iter_mut().enumerate() {
            let is_here = peer.is_here() && !peer.ledger.is_closed;
            let ledger = &mut peer.ledger;
            if let Some((own, theirs)) = ledger.first_mismatch() {
                verdict = Some(Verdict::mismatch(self.rank, own, rank, theirs));
                break;
            }
            let is_ahead = !ledger.own.is_empty();
            // A rank that stops after its calls can still hold up NCCL's own threads.
            let is_watched =
                gpu_is_busy && (rank == previous && is_here || Some(rank) == *first_crash);
            ledger.ahead += elapsed * u32::from(is_ahead);
            ledger.silent = (ledger.silent + elapsed) * u32::from(is_watched);
            settled &= !is_ahead;
            if !is_here && (is_ahead || ledger.silent >= NEWS_TIME) {
                verdict = verdict.or(Some(Verdict::Gone(first_crash.unwrap_or(rank))));
            } else if !elapsed.is_zero() && ledger.ahead >= timeout
                || !elapsed.is_zero() && ledger.silent >= timeout + HEARTBEAT
                || ledger.own.len() > MAX_UNMATCHED_CALLS
            {
                let partner = ledger.own.front().and_then(Call::partner);
                let call = ledger.own.front().map(Call::to_string).unwrap_or_default();
                overdue = Some(Wait { peers: Vec::from_iter(partner), call });
            }
        }
        drop(state);
        let Some(verdict) = verdict.or_else(|| Some(self.inquire(&overdue?))) else {
            return settled;
        };
        self.change(|state| state.adopt(verdict));
        false
    }

    /// Ends the clique because NCCL has not returned from `call` within the deadline.
    pub fn blame_for_stuck_call(&self, call: &Call) {
        let verdict =
            self.inquire(&Wait { peers: Vec::from_iter(call.partner()), call: call.to_string() });
        self.change(|state| state.adopt(verdict));
    }

    /// Says that this rank makes no more calls, and waits until the others' GPUs have all that it
    /// sent. NCCL's abort drops the sends that its network thread has yet to deliver.
    pub fn linger(&self) {
        self.change(|state| state.send_to_all(&Frame::NoMoreCalls));
        // A rank that has yet to make a call may need this end for it. The watch times that out.
        let has_unmatched_call = |state: &mut State| {
            state.verdict.is_none() && state.peers.iter().any(|peer| !peer.ledger.own.is_empty())
        };
        self.wait_in_ticks(Duration::MAX, has_unmatched_call);
        let peer_may_be_receiving = |state: &mut State| {
            let collectives = state.progress.collectives;
            let may_be_receiving = |peer: &Peer| {
                let is_done = peer.ledger.is_closed || peer.ledger.idle_after >= Some(collectives);
                peer.is_here() && !is_done
            };
            state.verdict.is_none() && state.peers.iter().any(may_be_receiving)
        };
        self.wait_in_ticks(self.timeout(), peer_may_be_receiving);
    }

    /// Waits while `condition` holds, for at most `patience`, and heeds Ctrl-C.
    fn wait_in_ticks(&self, patience: Duration, condition: impl Fn(&mut State) -> bool) {
        let since = Instant::now();
        while self.check_interrupt().is_ok() && since.elapsed() < patience {
            let mut state = self.wait_while(TICK, &condition);
            if !condition(&mut state) {
                return;
            }
        }
    }
}

impl State {
    fn tell_leaving_ranks_gpu_is_idle(&mut self) {
        for rank in 0..self.peers.len() {
            let ledger = &mut self.peers[rank].ledger;
            if ledger.is_closed && !ledger.knows_gpu_is_idle {
                ledger.knows_gpu_is_idle = true;
                self.send(rank, &Frame::GpuIdle(self.progress.collectives));
            }
        }
    }
}
