//! How long a rank stays awake for a peer before it sleeps.

use std::time::{Duration, Instant};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pace {
    /// Every rank on this host can have a processor, and a wake-up would cost more than spinning.
    Eager,
    /// Ranks share processors, so the awaited one may need this one's.
    Crowded,
    /// The same over TCP, where each look is a system call.
    CrowdedTcp,
}

/// Looks before the clock is first read, which takes as long as a short message.
const QUICK_LOOKS: u32 = 32;
/// The awaited rank may still be on this processor, so a spinning one offers it now and then.
const LOOKS_A_YIELD: u32 = 32;
const EAGER_TIME: Duration = Duration::from_micros(500);
/// A rank that is ready to run gets the processor more cheaply this way than by a wake-up.
const CROWDED_YIELDS: u32 = 16;

/// One wait.
pub(crate) struct Patience {
    pace: Pace,
    looks: u32,
    since: Option<Instant>,
    is_spent: bool,
}

impl Patience {
    #[inline]
    pub fn new(pace: Pace) -> Self {
        Self { pace, looks: 0, since: None, is_spent: false }
    }

    /// Lets a moment pass. Once it is time to sleep instead, says when the wait began.
    #[inline]
    pub fn spin(&mut self) -> Option<Instant> {
        if self.is_spent {
            return self.since;
        }
        self.looks += 1;
        if self.pace == Pace::Eager
            && (self.looks < QUICK_LOOKS || !self.looks.is_multiple_of(LOOKS_A_YIELD))
        {
            std::hint::spin_loop();
            return None;
        }
        let since = self.since.get_or_insert_with(Instant::now);
        self.is_spent = match self.pace {
            Pace::Eager => since.elapsed() >= EAGER_TIME,
            Pace::Crowded => self.looks >= CROWDED_YIELDS,
            Pace::CrowdedTcp => true,
        };
        std::thread::yield_now();
        None
    }
}
