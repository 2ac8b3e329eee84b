//! The one rendezvous: a state machine with no I/O, for whoever hosts a clique.
//!
//! Ranks ask to join again and again. A generation forms once every rank is present and has asked
//! since the last one arrived, so a process that died while waiting never becomes a member.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;
use tightknit_client::{JoinReply, JoinRequest, Offer};

/// A waiting rank that has not asked for this long gives up its place to any other claimant.
pub(crate) const PRESENCE: Duration = Duration::from_secs(3);
/// How long a host may hold a reply back. Well under `PRESENCE`, so that a waiting rank never seems gone.
pub(crate) const LONGEST_HOLD: Duration = Duration::from_secs(1);
pub(crate) const MAX_RANKS: usize = 4096;
pub(crate) const MAX_SECRET_BYTES: usize = 256;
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
    /// For each rank, the attempt last refused as a duplicate, and the generation that it was after.
    duplicates: BTreeMap<usize, (String, u64)>,
}

struct Waiter {
    attempt: String,
    offer: Offer,
    /// The generation that it asked for, or 0.
    generation: u64,
    last_asked: Duration,
    asked_since_last_arrival: bool,
    /// It counts as present, so that nobody blames it, but yields to any other claimant.
    gave_up: bool,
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
        "the secret is not this clique's; give every rank the same one, from the grant if there is one"
    )]
    WrongSecret,
    #[error("rank {rank} of {size} does not fit this clique, whose size is {actual}")]
    #[non_exhaustive]
    WrongSize { rank: usize, size: usize, actual: usize },
    #[error("another process is joining as rank {rank}; give each its own rank or LOCAL_RANK")]
    #[non_exhaustive]
    DuplicateRank { rank: usize },
    #[error(
        "generation {latest} has formed without this process, which asked for {asked}; another has its rank now"
    )]
    #[non_exhaustive]
    StaleGeneration { asked: u64, latest: u64 },
    #[error(
        "a clique has 1 to {MAX_RANKS} ranks, a secret of 1 to {MAX_SECRET_BYTES} bytes and a generation under {MAX_GENERATION}; \
         `attempt` may have {MAX_ATTEMPT_BYTES} bytes and `offer` {MAX_OFFER_BYTES}"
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
        founded.admit(request).map(|()| founded)
    }

    /// How long a host may hold back the reply to `request`, if the clique is still forming.
    pub fn hold_time(request: &JoinRequest) -> Duration {
        Duration::from_millis(request.wait_ms).min(LONGEST_HOLD)
    }

    /// Whether any rank is waiting at time `now`.
    pub fn is_forming(&self, now: Duration) -> bool {
        self.waiting.values().any(|waiter| now.saturating_sub(waiter.last_asked) < PRESENCE)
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
        self.admit(&request)?;
        let JoinRequest { rank, attempt, offer, last, generation, .. } = request;
        let is_member = |latest: &Generation| latest.members.get(rank) == Some(&attempt);
        if !self.latest.as_ref().is_some_and(is_member) {
            if let (Some(asked), Some(latest)) =
                (generation, self.latest.as_ref().map(Generation::number))
                && asked <= latest
            {
                return Err(JoinRefusal::StaleGeneration { asked, latest });
            }
            self.seat(
                rank,
                Waiter {
                    attempt: attempt.clone(),
                    offer,
                    generation: generation.unwrap_or(0),
                    last_asked: now,
                    asked_since_last_arrival: true,
                    gave_up: last,
                },
            )?;
        }
        let mut reply = JoinReply::default();
        match self.latest.as_ref().filter(|latest| is_member(latest)) {
            Some(latest) => {
                (reply.generation, reply.offer) = (Some(latest.number), latest.offer.clone())
            }
            None => reply.missing = self.missing(),
        }
        Ok(reply)
    }

    fn admit(&self, request: &JoinRequest) -> Result<(), JoinRefusal> {
        let offer_bytes: usize =
            request.offer.iter().map(|(key, value)| key.len() + value.len()).sum();
        if !bool::from(request.secret.as_bytes().ct_eq(self.secret.as_bytes())) {
            Err(JoinRefusal::WrongSecret)
        } else if request.size != self.size || request.rank >= self.size {
            Err(JoinRefusal::WrongSize {
                rank: request.rank,
                size: request.size,
                actual: self.size,
            })
        } else if request.attempt.len() > MAX_ATTEMPT_BYTES
            || offer_bytes > MAX_OFFER_BYTES
            || request.generation >= Some(MAX_GENERATION)
        {
            Err(JoinRefusal::TooLarge)
        } else {
            Ok(())
        }
    }

    fn seat(&mut self, rank: usize, waiter: Waiter) -> Result<(), JoinRefusal> {
        self.waiting
            .retain(|_, other| waiter.last_asked.saturating_sub(other.last_asked) < PRESENCE);
        let forming = self.latest.as_ref().map_or(1, |latest| latest.number + 1);
        // Its rival became a member, so it is a true duplicate and not an heir.
        if self
            .duplicates
            .get(&rank)
            .is_some_and(|(attempt, wanted)| *attempt == waiter.attempt && *wanted < forming)
        {
            return Err(JoinRefusal::DuplicateRank { rank });
        }
        match self.waiting.get(&rank) {
            Some(other) if other.attempt == waiter.attempt => {}
            Some(other) if !other.gave_up => {
                self.duplicates.insert(rank, (waiter.attempt, forming));
                return Err(JoinRefusal::DuplicateRank { rank });
            }
            _ => {
                self.waiting.values_mut().for_each(|other| other.asked_since_last_arrival = false);
                self.changes += 1;
            }
        }
        self.waiting.insert(rank, waiter);
        if self.missing().is_empty() {
            let waiters = std::mem::take(&mut self.waiting);
            self.latest = Some(Generation {
                // A host that was restarted learns from the members how far they had counted.
                number: waiters.values().map(|waiter| waiter.generation).fold(forming, u64::max),
                offer: waiters[&0].offer.clone(),
                members: waiters.into_values().map(|waiter| waiter.attempt).collect(),
            });
            self.changes += 1;
        }
        Ok(())
    }

    /// The absent ranks, or if none is, those that have yet to show that they are still there.
    fn missing(&self) -> Vec<usize> {
        let all_present = self.waiting.len() == self.size;
        let awaited = |rank: &usize| {
            self.waiting
                .get(rank)
                .is_none_or(|waiter| all_present && !waiter.asked_since_last_arrival)
        };
        (0..self.size).filter(awaited).collect()
    }
}
