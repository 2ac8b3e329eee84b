//! Operations whose right result every rank can work out for itself, to check and to time a clique.

mod allreduce;
pub(crate) mod objects;
mod sweep;
pub(crate) mod tensors;

pub use allreduce::{RankReport, verify_allreduce};
pub use sweep::{SweepReport, verify_all_operations};

use tightknit_collectives::{Clique, Error};

/// One rank's part in an operation, set up so that running it does nothing else.
pub(crate) trait PreparedOperation {
    fn run(&mut self, clique: &mut Clique) -> Result<(), Error>;
    /// Runs it once more from known values, and says whether this rank's result is right.
    fn verify(&mut self, clique: &mut Clique) -> Result<bool, Error>;
}

/// Differs with every rank and place, so that data in the wrong place shows.
fn noise(rank: usize, place: usize) -> usize {
    let mixed = (place as u64 + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15)
        ^ (rank as u64 + 1).wrapping_mul(0xC2B2_AE3D_27D4_EB4F);
    (mixed.wrapping_mul(0xD6E8_FEB8_6659_FD93) >> 40) as usize
}
