//! How long a rank stays awake for a peer before it sleeps.

use std::time::{Duration, Instant};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum SpinPolicy {
    /// Every rank on this host can have a processor, and a wake-up would cost more than spinning.
    Spin,
    /// Ranks share processors, so the awaited rank may need this rank's.
    Yield,
    /// Ranks share processors and use TCP, where each check of a link is a system call.
    YieldOnce,
}

/// The checks before the clock is first read. Reading it takes as long as a short message.
const CHECKS_BEFORE_CLOCK: u32 = 32;
/// A spinning rank yields now and then, since the awaited rank may still be on this processor.
const CHECKS_PER_YIELD: u32 = 32;
const SPIN_TIME: Duration = Duration::from_micros(500);
/// A rank that is ready to run gets the processor more cheaply by a yield than by a wake-up.
const MAX_YIELDS: u32 = 16;

/// The part of one wait that is spent awake.
pub(super) struct Spinner {
    policy: SpinPolicy,
    checks: u32,
    /// When the clock was first read.
    since: Option<Instant>,
    should_sleep: bool,
}

impl Spinner {
    #[inline]
    pub fn new(policy: SpinPolicy) -> Self {
        Self { policy, checks: 0, since: None, should_sleep: false }
    }

    /// Lets a moment pass and returns `None`. Once it is time to sleep instead, returns when the
    /// wait began.
    #[inline]
    pub fn spin(&mut self) -> Option<Instant> {
        if self.should_sleep {
            return self.since;
        }
        self.checks += 1;
        if self.policy == SpinPolicy::Spin
            && (self.checks < CHECKS_BEFORE_CLOCK || !self.checks.is_multiple_of(CHECKS_PER_YIELD))
        {
            std::hint::spin_loop();
            return None;
        }
        let since = self.since.get_or_insert_with(Instant::now);
        self.should_sleep = match self.policy {
            SpinPolicy::Spin => since.elapsed() >= SPIN_TIME,
            SpinPolicy::Yield => self.checks >= MAX_YIELDS,
            SpinPolicy::YieldOnce => true,
        };
        std::thread::yield_now();
        None
    }
}
