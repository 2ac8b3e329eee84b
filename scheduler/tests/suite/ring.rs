//! The order of a set's ranks.

use crate::support::*;
use proptest::prelude::*;
use tightknit_scheduler::{GpuSet, Solver};

fn length(solver: &Solver, ring: &[usize]) -> u64 {
    (0..ring.len()).map(|at| solver.weight(ring[at], ring[(at + 1) % ring.len()])).sum()
}

fn shortest(solver: &Solver, ring: &mut [usize], fixed: usize) -> u64 {
    let len = ring.len();
    let with = |at| {
        ring.swap(fixed, at);
        let best = shortest(solver, ring, fixed + 1);
        ring.swap(fixed, at);
        best
    };
    (fixed..len).map(with).min().unwrap_or_else(|| length(solver, ring))
}

#[test]
fn a_large_shuffled_machine_is_toured_group_by_group() {
    let ordered = tree(64, &[(2, "NV4"), (8, "PXB"), (32, "NODE")]);
    let in_order = Vec::from_iter(0..64);
    assert_eq!(Solver::new(&ordered).ring(GpuSet::first(64)), in_order);
    let solver =
        Solver::new(&renumbered(&ordered, &shuffled(64, &mut fastrand::Rng::with_seed(1))));
    assert_eq!(
        length(&solver, &solver.ring(solver.gpus())),
        length(&Solver::new(&ordered), &in_order)
    );
}

/// Compares the ring through some GPUs of a random machine with every other.
fn check_ring(seed: u64, members: Vec<usize>) -> Result<(), TestCaseError> {
    let machine =
        random_links(12, &["NV1", "NV2", "PIX", "SYS"], &mut fastrand::Rng::with_seed(seed));
    let solver = Solver::new(&machine);
    let gpus = GpuSet::from_indices(members.clone()).unwrap();
    let ring = solver.ring(gpus);
    prop_assert_eq!(
        (ring[0], ring.len(), GpuSet::from_indices(ring.clone())),
        (members[0], members.len(), Some(gpus))
    );
    prop_assert_eq!(length(&solver, &ring), shortest(&solver, &mut members.clone(), 1));
    Ok(())
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn no_ring_is_cheaper(
        seed: u64,
        members in prop::sample::subsequence(Vec::from_iter(0..12usize), 1..=8),
    ) {
        check_ring(seed, members)?;
    }
}
