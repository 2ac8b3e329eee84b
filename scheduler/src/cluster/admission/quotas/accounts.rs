//! The recent usage of one queue and its users: GPU time that decays with a half-life.
//!
//! The accounts are a stored [`RecentUsage`], plus the time after it for which each allocation has
//! held its GPUs. Usage adds up linearly, so the records of the allocations can be counted in any
//! order, and recovery gets the same sums as the service had before.

use std::cmp::Reverse;
use std::f64::consts::LN_2;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::User;
use crate::cluster::model::RecentUsage;

/// Less usage than this counts as none, so that an idle account ends.
const MIN_GPU_MS: f64 = 100.0;
/// How many users of one queue are remembered: those with the most usage.
const MAX_USERS: usize = 4000;
/// One rank is about 9 % more usage.
const RANKS_PER_DOUBLING: f64 = 8.0;
/// Ranks rise with time, and start again after this many half-lives to stay within 32 bits.
const HALF_LIVES_PER_EPOCH: u64 = 1 << 20;
/// A user's rank counts the GPUs that the user holds as held for this much longer, so that a first
/// grant has an effect before the next update.
const RANK_LOOKAHEAD_MS: f64 = 250.0;

/// A change to the number of GPUs that an account holds.
#[derive(Clone, Copy)]
pub(super) struct HeldChange {
    pub time_ms: u64,
    pub milligpus: i64,
}

fn in_gpus(milligpus: i64) -> f64 {
    milligpus as f64 / 1000.0
}

#[derive(Debug, Clone, Copy)]
struct HalfLife {
    ms: u64,
}

impl HalfLife {
    /// The usage that one GPU reaches if it is held for ever.
    fn mean_life_ms(self) -> f64 {
        self.ms as f64 / LN_2
    }

    /// The part of some usage that is left after a time.
    fn remainder(self, elapsed_ms: u64) -> f64 {
        (-(elapsed_ms as f64) / self.mean_life_ms()).exp()
    }

    /// The usage of one GPU that has been held for a time.
    fn accrued(self, elapsed_ms: u64) -> f64 {
        -self.mean_life_ms() * (-(elapsed_ms as f64) / self.mean_life_ms()).exp_m1()
    }
}

/// The usage of a queue or a user.
#[derive(Debug, Default)]
struct Account {
    /// The usage at `time_ms`.
    gpu_ms: f64,
    time_ms: u64,
    /// The thousandths of GPUs held since `time_ms`.
    milligpus: i64,
    /// For a user: see [`Accounts::rank_of`].
    rank: i32,
}

impl Account {
    fn usage_at(&self, time_ms: u64, half_life: HalfLife) -> f64 {
        let elapsed_ms = time_ms.saturating_sub(self.time_ms);
        let old = self.gpu_ms * half_life.remainder(elapsed_ms);
        old + in_gpus(self.milligpus) * half_life.accrued(elapsed_ms)
    }

    /// The usage at a time in whole GPU-milliseconds; `None` if it is too little to count.
    fn stored_usage_at(&self, time_ms: u64, half_life: HalfLife) -> Option<u64> {
        let gpu_ms = self.usage_at(time_ms, half_life);
        // Rounding down would add up, over the thousands of updates in a long half-life.
        (gpu_ms >= MIN_GPU_MS).then_some(gpu_ms.round() as u64)
    }

    /// Counts a change, which may lie before the account's own time.
    fn count(&mut self, change: HeldChange, half_life: HalfLife) {
        if change.time_ms > self.time_ms {
            self.gpu_ms = self.usage_at(change.time_ms, half_life);
            self.time_ms = change.time_ms;
        }
        self.gpu_ms += in_gpus(change.milligpus) * half_life.accrued(self.time_ms - change.time_ms);
        self.milligpus += change.milligpus;
    }

    /// The logarithm of the usage, scaled back to the start of an epoch, in whole steps. Decay
    /// alone leaves it as it is, so only users who hold GPUs change rank.
    fn rank(&self, epoch_ms: u64, half_life: HalfLife) -> i32 {
        let gpu_ms = self.gpu_ms + in_gpus(self.milligpus) * RANK_LOOKAHEAD_MS;
        if gpu_ms < MIN_GPU_MS {
            return 0;
        }
        let half_lives = self.time_ms.saturating_sub(epoch_ms) as f64 / half_life.ms as f64;
        let doublings = (gpu_ms / MIN_GPU_MS).log2() + half_lives;
        (1.0 + doublings * RANKS_PER_DOUBLING) as i32
    }
}

/// The accounts of one queue.
#[derive(Debug)]
pub(super) struct Accounts {
    half_life: HalfLife,
    /// The time of the stored record, which has all usage before it.
    as_of_ms: u64,
    queue: Account,
    /// Only a leaf has any.
    users: FxHashMap<User, Account>,
}

impl Accounts {
    pub fn new(half_life_seconds: u32) -> Self {
        let half_life = HalfLife { ms: 1000 * u64::from(half_life_seconds) };
        Self { half_life, as_of_ms: 0, queue: Account::default(), users: FxHashMap::default() }
    }

    pub fn half_life_ms(&self) -> u64 {
        self.half_life.ms
    }

    pub fn as_of_ms(&self) -> u64 {
        self.as_of_ms
    }

    /// Whether the queue holds nothing, and has no usage left to decay.
    pub fn is_empty(&self) -> bool {
        self.queue.milligpus == 0 && self.queue.gpu_ms < MIN_GPU_MS && self.users.is_empty()
    }

    /// How many GPUs the queue has held on average, with recent times weighing more.
    pub fn average_gpus(&self) -> f64 {
        self.queue.gpu_ms.max(0.0) / self.half_life.mean_life_ms()
    }

    /// A user's place by recent usage: 0 for none, and higher for more.
    pub fn rank_of(&self, user: &User) -> i32 {
        self.users.get(user).map_or(0, |account| account.rank)
    }

    fn epoch_ms(&self) -> u64 {
        self.as_of_ms - self.as_of_ms % (self.half_life.ms * HALF_LIVES_PER_EPOCH)
    }

    /// A change as it counts. One before the stored record takes effect from that record on.
    fn after_record(&self, change: HeldChange) -> HeldChange {
        HeldChange { time_ms: change.time_ms.max(self.as_of_ms), ..change }
    }

    pub fn count_for_queue(&mut self, changes: &[HeldChange]) {
        for &change in changes {
            self.queue.count(self.after_record(change), self.half_life);
        }
    }

    /// Counts some changes for a user, and says whether the user's rank has changed.
    pub fn count_for_user(&mut self, user: &User, changes: &[HeldChange]) -> bool {
        let mut account = self.users.remove(user).unwrap_or_default();
        for &change in changes {
            account.count(self.after_record(change), self.half_life);
        }
        // A rank only rises between two records. Else it would fall and rise again whenever an
        // allocation's record is replaced.
        let old_rank = account.rank;
        account.rank = account.rank(self.epoch_ms(), self.half_life).max(old_rank);
        let is_reranked = account.rank != old_rank;
        self.users.insert(user.clone(), account);
        is_reranked
    }

    /// The usage of the queue as a whole at a time.
    pub fn gpu_ms_at(&self, time_ms: u64) -> u64 {
        self.queue.stored_usage_at(time_ms, self.half_life).unwrap_or(0)
    }

    /// The usage at a time, as it is stored.
    pub fn record_at(&self, time_ms: u64) -> RecentUsage {
        // A clock that has been set back must not count some time twice.
        let as_of_ms = time_ms.max(self.queue.time_ms);
        let mut users: Vec<(Arc<str>, u64)> = Vec::with_capacity(self.users.len());
        for (user, account) in &self.users {
            if let Some(gpu_ms) = account.stored_usage_at(as_of_ms, self.half_life) {
                users.push((user.clone().unwrap_or_default(), gpu_ms));
            }
        }
        if users.len() > MAX_USERS {
            users.select_nth_unstable_by_key(MAX_USERS, |(name, gpu_ms)| {
                (Reverse(*gpu_ms), Arc::clone(name))
            });
            users.truncate(MAX_USERS);
        }
        let gpu_ms = self.gpu_ms_at(as_of_ms);
        RecentUsage { as_of_ms, gpu_ms, users: users.into_iter().collect() }
    }

    /// Replaces all usage by a record's, and returns the users whose ranks have changed. The GPUs
    /// that are held go on counting from the record's time.
    pub fn restore(&mut self, record: &RecentUsage) -> Vec<User> {
        let time_ms = record.as_of_ms;
        self.as_of_ms = time_ms;
        self.queue.time_ms = time_ms;
        self.queue.gpu_ms = record.gpu_ms as f64;

        for account in self.users.values_mut() {
            account.gpu_ms = 0.0;
        }
        for (name, &gpu_ms) in &record.users {
            let user = (!name.is_empty()).then(|| Arc::clone(name));
            self.users.entry(user).or_default().gpu_ms = gpu_ms as f64;
        }

        let epoch_ms = self.epoch_ms();
        let mut reranked = Vec::new();
        for (user, account) in &mut self.users {
            account.time_ms = time_ms;
            let rank = account.rank(epoch_ms, self.half_life);
            if rank != account.rank {
                account.rank = rank;
                reranked.push(user.clone());
            }
        }
        self.users.retain(|_, account| account.rank > 0);
        reranked
    }
}
