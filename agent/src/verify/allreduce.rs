//! An allreduce whose right result every rank can work out for itself.

use serde::{Deserialize, Serialize};
use tightknit_collectives::{Clique, Error, ReduceOp};

/// A prime, so that no clique size splits the data evenly. About 1 MiB.
const VALUES: usize = 262_147;
/// Ranks have this many different factors, and values repeat after `PERIOD`. The two limits
/// keep the sums of the largest clique below 2²⁴, where `f32` is exact in any order.
const FACTORS: usize = 16;
const PERIOD: usize = 251;

/// What one rank saw.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RankReport {
    /// Its rank.
    pub rank: usize,
    /// The size of its clique.
    pub size: usize,
    /// The generation that it joined.
    pub generation: u64,
    /// What carried the data: `nccl`, `shm` or `tcp`.
    pub transport: String,
    /// What was picked for each kind of memory, in words.
    #[serde(default)]
    pub picked: String,
    /// How many values were summed.
    pub values: usize,
    /// The first sum. Rank `r` gives `r % 16 + 1` to it.
    pub first_sum: f32,
    /// Whether every sum was right.
    pub verified: bool,
}

/// Sums known values over the clique and checks each result. Every rank must call it.
pub fn verify_allreduce(clique: &mut Clique) -> Result<RankReport, Error> {
    let rank = clique.rank();
    let size = clique.size();
    let mut buffer = clique.buffer(&pattern(factor_of(rank)))?;
    clique.allreduce(&mut buffer, ReduceOp::Sum)?;
    let data = clique.read(&buffer)?;
    Ok(RankReport {
        rank,
        size,
        generation: clique.generation(),
        transport: clique.transport().to_string(),
        picked: clique.to_string(),
        values: VALUES,
        first_sum: data[0],
        verified: data == pattern((0..size).map(factor_of).sum()),
    })
}

fn factor_of(rank: usize) -> usize {
    rank % FACTORS + 1
}

/// The numbers from 1 to [`PERIOD`] over and over, each times `factor`.
fn pattern(factor: usize) -> Vec<f32> {
    (0..VALUES).map(|position| (factor * (position % PERIOD + 1)) as f32).collect()
}
