//! The one rendezvous: a state machine with no I/O, for whoever hosts a clique.
//!
//! Ranks ask to join again and again. A generation forms once every rank is present and has asked
//! since the last one arrived, so a process that died while waiting never becomes a member.
//!
//! An *attempt* is a random token that tells one join of one process from any other. An *offer* is
//! what rank 0 has for the members; the rendezvous only relays it.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tightknit_client::{JoinReply, JoinRequest, Offer};

use super::token::secrets_match;
use crate::options::{MAX_RANKS, MAX_SECRET_BYTES};

/// A waiting rank that has not asked for this long loses its place to any other process.
pub(super) const PRESENCE_TIME: Duration = Duration::from_secs(3);
/// How long a host may hold a reply back. It is well under `PRESENCE_TIME`, so that a waiting rank
/// never seems gone.
pub(super) const LONGEST_HOLD: Duration = Duration::from_secs(1);
/// Leaves room to count on for ever.
const MAX_GENERATION: u64 = 1 << 48;
const MAX_ATTEMPT_BYTES: usize = 64;
const MAX_OFFER_BYTES: usize = 4096;

/// The forming of one clique, generation after generation.
pub struct Rendezvous {
    size: usize,
    secret: String,
    waiting: BTreeMap<usize, Waiter>,
    latest: Option<Generation>,
    changes: u64,
    /// By rank, the attempt that was last refused as a duplicate.
    duplicates: BTreeMap<usize, Duplicate>,
}

struct Duplicate {
    attempt: String,
    /// The generation that was forming when the attempt was refused.
    generation: u64,
}

/// A process that waits for the next generation.
struct Waiter {
    attempt: String,
    offer: Offer,
    /// The generation that the process asked for, or 0.
    generation: u64,
    last_asked: Duration,
    asked_since_last_arrival: bool,
    /// Whether the process has made its last request. It still counts as present, so that nobody
    /// blames it, but any other process may take its place.
    gave_up: bool,
}

impl Waiter {
    fn is_present(&self, now: Duration) -> bool {
        now.saturating_sub(self.last_asked) < PRESENCE_TIME
    }
}

/// A formed clique. A host that outlives its restarts stores this before it replies.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Generation {
    number: u64,
    /// Each rank's attempt.
    members: Vec<String>,
    offer: Offer,
}

/// Why a rank may not join.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages explain the variants and their fields")]
pub enum JoinRefusal {
    #[error(
        "the secret is not this clique's; give every rank the same one, from the grant if \
         there is one"
    )]
    WrongSecret,
    #[error("rank {rank} of {size} does not fit this clique, whose size is {actual}")]
    #[non_exhaustive]
    WrongSize { rank: usize, size: usize, actual: usize },
    #[error("another process is joining as rank {rank}; give each its own rank or LOCAL_RANK")]
    #[non_exhaustive]
    DuplicateRank { rank: usize },
    #[error(
        "generation {latest} has formed without this process, which asked for {asked}; \
         another has its rank now"
    )]
    #[non_exhaustive]
    StaleGeneration { asked: u64, latest: u64 },
    #[error(
        "a clique has 1 to {MAX_RANKS} ranks, a secret of 1 to {MAX_SECRET_BYTES} bytes and a \
         generation under {MAX_GENERATION}; `attempt` may have {MAX_ATTEMPT_BYTES} bytes and \
         `offer` {MAX_OFFER_BYTES}"
    )]
    TooLarge,
}

impl JoinRefusal {
    /// The `code` of the problem that a host answers with.
    pub fn code(&self) -> &'static str {
        match self {
            Self::WrongSecret => "wrong_secret",
            Self::WrongSize { .. } => "wrong_size",
            Self::DuplicateRank { .. } => "duplicate_rank",
            Self::StaleGeneration { .. } => "stale_generation",
            Self::TooLarge => "too_large",
        }
    }
}

impl Generation {
    /// The number of its ranks.
    pub fn size(&self) -> usize {
        self.members.len()
    }

    /// Counts the times that the clique has formed, from 1.
    pub fn number(&self) -> u64 {
        self.number
    }
}

impl Rendezvous {
    /// A clique of `size` ranks, going on from the `latest` generation if it has formed before.
    pub fn new(size: usize, secret: String, latest: Option<Generation>) -> Self {
        Self {
            size,
            secret,
            waiting: BTreeMap::new(),
            latest,
            changes: 0,
            duplicates: BTreeMap::new(),
        }
    }

    /// A clique with the size and the secret of its first `request`, if that would be admitted.
    pub fn founded_by(request: &JoinRequest) -> Result<Self, JoinRefusal> {
        if !(1..=MAX_RANKS).contains(&request.size)
            || !(1..=MAX_SECRET_BYTES).contains(&request.secret.len())
        {
            return Err(JoinRefusal::TooLarge);
        }
        let founded = Self::new(request.size, request.secret.clone(), None);
        founded.check_request(request)?;
        Ok(founded)
    }

    /// How long a host may hold back the reply to `request`, if the clique is still forming.
    pub fn hold_time(request: &JoinRequest) -> Duration {
        Duration::from_millis(request.wait_ms).min(LONGEST_HOLD)
    }

    /// Whether any rank is waiting at time `now`.
    pub fn is_forming(&self, now: Duration) -> bool {
        self.waiting.values().any(|waiter| waiter.is_present(now))
    }

    /// The generation that formed last.
    pub fn latest(&self) -> Option<&Generation> {
        self.latest.as_ref()
    }

    /// Rises whenever waiting ranks should ask again. A host that holds replies back watches it.
    pub fn changes(&self) -> u64 {
        self.changes
    }

    /// Takes one request at time `now`, measured from any fixed instant.
    pub fn handle_join(
        &mut self,
        request: JoinRequest,
        now: Duration,
    ) -> Result<JoinReply, JoinRefusal> {
        self.check_request(&request)?;
        let JoinRequest { rank, attempt, offer, last, generation, .. } = request;
        if self.generation_with(rank, &attempt).is_none() {
            self.check_not_stale(generation)?;
            let waiter = Waiter {
                attempt: attempt.clone(),
                offer,
                generation: generation.unwrap_or(0),
                last_asked: now,
                asked_since_last_arrival: true,
                gave_up: last,
            };
            self.waiting.retain(|_, other| other.is_present(now));
            self.add_waiter(rank, waiter)?;
            if self.missing().is_empty() {
                self.form_generation();
            }
        }

        let mut reply = JoinReply::default();
        match self.generation_with(rank, &attempt) {
            Some(formed) => {
                reply.generation = Some(formed.number);
                reply.offer = formed.offer.clone();
            }
            None => reply.missing = self.missing(),
        }
        Ok(reply)
    }

    /// The latest generation, if `attempt` is its member of this `rank`.
    fn generation_with(&self, rank: usize, attempt: &str) -> Option<&Generation> {
        let latest = self.latest.as_ref()?;
        if latest.members.get(rank)? == attempt { Some(latest) } else { None }
    }

    fn next_generation(&self) -> u64 {
        self.latest.as_ref().map_or(1, |latest| latest.number + 1)
    }

    fn check_request(&self, request: &JoinRequest) -> Result<(), JoinRefusal> {
        if !secrets_match(&request.secret, &self.secret) {
            return Err(JoinRefusal::WrongSecret);
        }
        let JoinRequest { rank, size, .. } = *request;
        if size != self.size || rank >= self.size {
            return Err(JoinRefusal::WrongSize { rank, size, actual: self.size });
        }
        let offer_bytes: usize =
            request.offer.iter().map(|(key, value)| key.len() + value.len()).sum();
        if request.attempt.len() > MAX_ATTEMPT_BYTES
            || offer_bytes > MAX_OFFER_BYTES
            || request.generation.is_some_and(|generation| generation >= MAX_GENERATION)
        {
            return Err(JoinRefusal::TooLarge);
        }
        Ok(())
    }

    /// Refuses a process that is no member, and asks for a generation that has formed.
    fn check_not_stale(&self, asked: Option<u64>) -> Result<(), JoinRefusal> {
        if let Some(asked) = asked
            && let Some(latest) = &self.latest
            && asked <= latest.number
        {
            return Err(JoinRefusal::StaleGeneration { asked, latest: latest.number });
        }
        Ok(())
    }

    /// Gives `waiter` the place of `rank`, unless another process has it.
    fn add_waiter(&mut self, rank: usize, waiter: Waiter) -> Result<(), JoinRefusal> {
        let forming = self.next_generation();
        // If the process that had the place has become a member, it was alive. The refused process
        // is then a true duplicate, and not the replacement of a dead one.
        if let Some(duplicate) = self.duplicates.get(&rank)
            && duplicate.attempt == waiter.attempt
            && duplicate.generation < forming
        {
            return Err(JoinRefusal::DuplicateRank { rank });
        }
        match self.waiting.get(&rank) {
            Some(other) if other.attempt == waiter.attempt => {}
            Some(other) if !other.gave_up => {
                let duplicate = Duplicate { attempt: waiter.attempt, generation: forming };
                self.duplicates.insert(rank, duplicate);
                return Err(JoinRefusal::DuplicateRank { rank });
            }
            // A new arrival: every other waiter must show again that it is alive.
            _ => {
                for other in self.waiting.values_mut() {
                    other.asked_since_last_arrival = false;
                }
                self.changes += 1;
            }
        }
        self.waiting.insert(rank, waiter);
        Ok(())
    }

    /// Makes the waiters, one for each rank, the members of the next generation.
    fn form_generation(&mut self) {
        let waiters = std::mem::take(&mut self.waiting);
        // A host that was restarted learns from the members how far they had counted.
        let highest_asked = waiters.values().map(|waiter| waiter.generation).max().unwrap_or(0);
        self.latest = Some(Generation {
            number: self.next_generation().max(highest_asked),
            offer: waiters[&0].offer.clone(),
            members: waiters.into_values().map(|waiter| waiter.attempt).collect(),
        });
        self.changes += 1;
    }

    /// The absent ranks, or if none is absent, those that have yet to show that they are alive.
    fn missing(&self) -> Vec<usize> {
        let all_present = self.waiting.len() == self.size;
        let is_missing = |rank: &usize| match self.waiting.get(rank) {
            Some(waiter) => all_present && !waiter.asked_since_last_arrival,
            None => true,
        };
        (0..self.size).filter(is_missing).collect()
    }
}
