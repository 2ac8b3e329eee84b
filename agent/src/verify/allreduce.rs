//! An allreduce whose right result every rank can work out for itself.

use serde::{Deserialize, Serialize};
use tightknit_collectives::{Clique, Error, ReduceOp};

/// A prime, so that no clique size splits the data evenly. About 1 MiB.
const VALUES: usize = 262_147;
/// These keep the sums of the largest clique below 2²⁴, where `f32` is exact in any order.
const SHARES: usize = 16;
const PERIOD: usize = 251;

/// What one rank saw.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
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
    let (rank, size) = (clique.rank(), clique.size());
    let pattern = |factor: usize| (0..VALUES).map(move |at| (factor * (at % PERIOD + 1)) as f32);
    let mut buffer = clique.buffer(&Vec::from_iter(pattern(rank % SHARES + 1)))?;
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
        verified: data.into_iter().eq(pattern((0..size).map(|rank| rank % SHARES + 1).sum())),
    })
}
