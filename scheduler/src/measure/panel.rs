//! The results of one sort of test among peers: the nodes of one kind, or their racks.

use smallvec::SmallVec;

/// With fewer figures, a median cannot tell the slow one from the rest.
const MIN_FIGURES: usize = 3;
/// A subject is given up after this many failed tests. Each has another partner, if it can.
const MAX_FAILURES: u8 = 2;

/// What it takes to be called slow.
#[derive(Debug, Clone, Copy)]
pub(super) struct Standard {
    /// The best result is under this share of the median.
    percent: u64,
    /// That has been so in this many rounds.
    rounds: u8,
}

impl Standard {
    pub fn of(is_simulated: bool) -> Self {
        // On simulated GPUs, other processes on the CPUs change a result by far more.
        if is_simulated { Self { percent: 60, rounds: 3 } } else { Self { percent: 75, rounds: 2 } }
    }

    pub fn falls_short(self, speed: u32, of: u32) -> bool {
        100 * u64::from(speed) < self.percent * u64::from(of)
    }

    pub fn is_repeated(self, series: &Series) -> bool {
        series.rounds >= self.rounds
    }
}

/// The results of one subject. Speeds are in KB/s.
#[derive(Debug, Clone, Default)]
pub(super) struct Series {
    pub best: Option<u32>,
    /// The other side of each test that gave a result.
    pub partners: SmallVec<[usize; 3]>,
    /// The other side of each test that failed.
    failed_with: SmallVec<[usize; 2]>,
    /// How many rounds gave a result, and the last of them.
    rounds: u8,
    last_round: usize,
    /// What went wrong in the last test that failed.
    pub problem: Option<String>,
}

impl Series {
    /// A subject that is tested alone is its own `partner`.
    pub fn add(&mut self, round: usize, partner: usize, outcome: Result<u32, &str>) {
        match outcome {
            Ok(speed) => {
                self.best = self.best.max(Some(speed));
                self.partners.push(partner);
                if self.last_round != round {
                    self.last_round = round;
                    self.rounds += 1;
                }
            }
            Err(problem) => {
                self.failed_with.push(partner);
                self.problem = Some(problem.into());
            }
        }
    }

    pub fn has_met(&self, other: usize) -> bool {
        self.partners.contains(&other) || self.failed_with.contains(&other)
    }

    pub fn has_failed(&self) -> bool {
        !self.failed_with.is_empty()
    }

    pub fn is_given_up(&self) -> bool {
        self.failed_with.len() >= MAX_FAILURES.into()
    }
}

/// What the peers' figures are like.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Norm {
    /// `None` if the figures are too few.
    pub median: Option<u32>,
    /// Suspicion goes by this. Each slow node drags its first partner down too, so in a small
    /// cluster the median may be slow until the partners are cleared.
    pub upper_quartile: u32,
}

impl Norm {
    pub fn of(mut figures: Vec<u32>) -> Self {
        figures.sort_unstable();
        let count = figures.len();
        Self {
            median: figures.get(count / 2).copied().filter(|_| count >= MIN_FIGURES),
            upper_quartile: figures.get(count * 3 / 4).copied().unwrap_or(0),
        }
    }
}
