//! What a rank tells the others about itself, and what follows from all the cards together.

use std::collections::BTreeSet;

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use super::door::Address;
use crate::JoinOptions;
use crate::host::Pace;
use crate::tree::Trees;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Card {
    pub door: Address,
    /// The same for all containers on one kernel.
    host: String,
    /// The processors that it may run on, as runs from first to last.
    cpus: Vec<(usize, usize)>,
    /// Its container's share of processor time, if that is less than they give.
    cpu_quota: Option<usize>,
    link_weights: Vec<(usize, u32)>,
}

impl Card {
    pub fn new(options: &JoinOptions, door: Address) -> Self {
        let allowed = sched_getaffinity(Pid::from_raw(0)).unwrap_or_default();
        let cpus =
            Vec::from_iter((0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true)));
        let parallelism = std::thread::available_parallelism().ok().map(usize::from);
        Self {
            door,
            host: std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default(),
            cpus: cpus
                .chunk_by(|a, b| a + 1 == *b)
                .map(|run| (run[0], run[run.len() - 1]))
                .collect(),
            cpu_quota: parallelism.filter(|&parallelism| parallelism < cpus.len()),
            link_weights: options.link_weights.clone(),
        }
    }

    fn cpus(&self) -> impl Iterator<Item = usize> {
        self.cpus.iter().flat_map(|&(first, last)| first..=last.min(CpuSet::count()))
    }
}

/// Crowded if the ranks that compete with `rank` outnumber the processors that they have.
pub(crate) fn pace(rank: usize, cards: &[Card]) -> Pace {
    let own = &cards[rank];
    let own_cpus = BTreeSet::from_iter(own.cpus());
    let competes =
        |card: &&Card| card.host == own.host && card.cpus().any(|cpu| own_cpus.contains(&cpu));
    let rivals = Vec::from_iter(cards.iter().filter(competes));
    let cpus = BTreeSet::from_iter(rivals.iter().flat_map(|card| card.cpus())).len();
    if rivals.len() > own.cpu_quota.unwrap_or(cpus) { Pace::Crowded } else { Pace::Eager }
}

pub(crate) fn trees(rank: usize, cards: &[Card]) -> Trees {
    let weights = cards.iter().enumerate().flat_map(|(higher, card)| {
        card.link_weights.iter().map(move |&(lower, weight)| ((lower, higher), weight))
    });
    Trees::new(rank, cards.iter().map(|card| card.host.clone()).collect(), weights.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_spin_only_where_each_has_a_processor() {
        let card = |host: &str, cpus, cpu_quota| Card {
            door: Address::default(),
            host: host.into(),
            cpus: vec![cpus],
            cpu_quota,
            link_weights: Vec::new(),
        };
        let cases = [
            (vec![card("a", (0, 1), None); 2], Pace::Eager),
            (vec![card("a", (0, 1), None); 3], Pace::Crowded),
            (vec![card("a", (0, 63), Some(2)); 3], Pace::Crowded),
            (
                vec![card("a", (0, 0), None), card("a", (1, 1), None), card("b", (0, 0), None)],
                Pace::Eager,
            ),
            (
                vec![card("a", (0, 0), None), card("a", (0, 0), None), card("a", (1, 9), None)],
                Pace::Crowded,
            ),
        ];
        for (index, (cards, expected)) in cases.into_iter().enumerate() {
            assert_eq!(pace(0, &cards), expected, "case {index}");
        }
    }
}
