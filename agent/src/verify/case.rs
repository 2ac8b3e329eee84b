//! What all cases share: the way to run one, and the source of their values.

use tightknit_collectives::{Clique, Error};

/// One rank's part in an operation, set up so that running it does nothing else.
pub(crate) trait PreparedOperation {
    fn run(&mut self, clique: &mut Clique) -> Result<(), Error>;
    /// Runs the operation again from known values, and says whether this rank's result is right.
    fn verify(&mut self, clique: &mut Clique) -> Result<bool, Error>;
}

/// A 24-bit hash of a rank and a position, so that data in the wrong place shows.
pub(super) fn noise(rank: usize, position: usize) -> usize {
    let position_hash = (position as u64 + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    let rank_hash = (rank as u64 + 1).wrapping_mul(0xC2B2_AE3D_27D4_EB4F);
    ((position_hash ^ rank_hash).wrapping_mul(0xD6E8_FEB8_6659_FD93) >> 40) as usize
}
