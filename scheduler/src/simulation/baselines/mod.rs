//! The rules that ours is compared with.
//!
//! Slurm's and Kueue's split a whole gang over the domains. The others place one container at a
//! time, on a node chosen by its number of free GPUs alone.

mod fabric;
mod kueue;
mod slurm;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::Serialize;

use super::peers::{self, MAX_PEER_GPUS};
use crate::GpuSet;
use crate::cluster::{Access, Chooser, Cluster, Inventory, Node, NodeCount, NodeId, NodeQuery};
use crate::resources::GpuShare;
use fabric::Member;

/// How GPUs are chosen.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Rule {
    /// Ours.
    Tightknit,
    /// The first node that fits, and its lowest free indices.
    FirstFit,
    /// The fullest node that fits, and its lowest free indices.
    BestFit,
    /// The fullest node that fits, and the set that Hadoop's GPU plugin would take there.
    Hadoop,
    /// The fullest node that fits, and the set that NVIDIA's best-effort allocator would take.
    Nvidia,
    /// The nodes that Slurm's `topology/tree` would take, and NVIDIA's set on each.
    Slurm,
    /// The nodes that Kueue's topology-aware best fit would take, and NVIDIA's set on each.
    Kueue,
    /// The same with Kueue's balanced placement turned on.
    KueueBalanced,
}

impl Rule {
    /// Every rule, ours first.
    pub const ALL: &[Self] = &[
        Self::Tightknit,
        Self::FirstFit,
        Self::BestFit,
        Self::Hadoop,
        Self::Nvidia,
        Self::Slurm,
        Self::Kueue,
        Self::KueueBalanced,
    ];

    /// The rule's name, as in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Tightknit => "tightknit",
            Self::FirstFit => "first-fit",
            Self::BestFit => "best-fit",
            Self::Hadoop => "hadoop",
            Self::Nvidia => "nvidia",
            Self::Slurm => "slurm",
            Self::Kueue => "kueue",
            Self::KueueBalanced => "kueue-balanced",
        }
    }

    /// Has a cluster place by this rule from now on.
    pub fn install(self, cluster: &mut Cluster) {
        cluster.chooser = match self {
            Self::Tightknit => None,
            rule => Some(Box::new(Baseline { rule, chosen_sets: RefCell::default() })),
        };
    }
}

/// Stands in for the core's own choice of nodes and GPUs.
#[derive(Debug)]
struct Baseline {
    rule: Rule,
    chosen_sets: RefCell<FxHashMap<SetQuery, GpuSet>>,
}

/// All that the choice of a set on one node depends on.
#[derive(Debug, PartialEq, Eq, Hash)]
struct SetQuery {
    /// The address of the node's solver, which nodes of one topology share.
    solver_address: usize,
    free: GpuSet,
    gpus: usize,
}

/// A node with the GPUs that a container could still have on it.
struct Candidate {
    node: NodeId,
    free: GpuSet,
    /// How many containers the GPUs, the cores and the memory hold.
    room: usize,
}

/// The containers that go to one node.
#[derive(Debug, Clone, Copy)]
struct Share {
    /// The node's position among the candidates.
    candidate: usize,
    containers: usize,
}

impl Baseline {
    /// The nodes that can hold a container, by name.
    fn candidates(
        &self,
        inventory: &Inventory,
        query: &NodeQuery,
        access: Access,
        containers: usize,
    ) -> Vec<Candidate> {
        let mut candidates = Vec::new();
        for &id in inventory.by_name().values() {
            // First fit never gets past one node for each container.
            if self.rule == Rule::FirstFit && candidates.len() == containers {
                break;
            }
            let node = &inventory[id];
            // This test is much cheaper than the next.
            if node.free().len() < query.gpus {
                continue;
            }
            let vacancy = query.vacancy(node, access.on(node));
            let free = vacancy.gpus() & node.free();
            let room = (free.len() / query.gpus).min(vacancy.amounts().count_of(query.amounts));
            if room > 0 {
                candidates.push(Candidate { node: id, free, room });
            }
        }
        candidates
    }

    fn choose_set(&self, node: &Node, free: GpuSet, gpus: usize) -> GpuSet {
        let query = SetQuery { solver_address: Arc::as_ptr(&node.solver).addr(), free, gpus };
        let weighs_links = gpus > 1 && node.topology.gpu_count() <= MAX_PEER_GPUS;
        let mut chosen_sets = self.chosen_sets.borrow_mut();
        *chosen_sets.entry(query).or_insert_with(|| match self.rule {
            Rule::Hadoop if weighs_links => peers::hadoop(&node.topology, free, gpus),
            Rule::Nvidia | Rule::Slurm | Rule::Kueue | Rule::KueueBalanced if weighs_links => {
                peers::nvidia(&node.topology, free, gpus)
            }
            _ => free.take_lowest(gpus),
        })
    }

    fn place_one_by_one(
        &self,
        inventory: &Inventory,
        mut candidates: Vec<Candidate>,
        gpus: usize,
        containers: usize,
    ) -> Vec<(NodeId, GpuSet)> {
        let mut taken = BTreeMap::<NodeId, GpuSet>::new();
        for _ in 0..containers {
            let mut fitting = candidates.iter_mut().filter(|candidate| candidate.room > 0);
            let chosen = match self.rule {
                Rule::FirstFit => fitting.next(),
                _ => fitting.min_by_key(|candidate| candidate.free.len()),
            };
            let Some(chosen) = chosen else { break };
            let set = self.choose_set(&inventory[chosen.node], chosen.free, gpus);
            chosen.free -= set;
            chosen.room -= 1;
            *taken.entry(chosen.node).or_default() |= set;
        }
        taken.into_iter().collect()
    }
}

impl Chooser for Baseline {
    fn choose(
        &self,
        inventory: &Inventory,
        query: &NodeQuery,
        access: Access,
        containers: usize,
    ) -> Vec<(NodeId, GpuSet)> {
        let candidates = self.candidates(inventory, query, access, containers);
        let split = match self.rule {
            Rule::Slurm => slurm::split,
            Rule::Kueue => kueue::split,
            Rule::KueueBalanced => kueue::split_balanced,
            _ => return self.place_one_by_one(inventory, candidates, query.gpus, containers),
        };
        let cluster = Member::cluster(inventory, &candidates);
        let mut taken = Vec::new();
        for share in split(&cluster, containers) {
            let Candidate { node, free, .. } = candidates[share.candidate];
            let gpus = share.containers * query.gpus;
            taken.push((node, self.choose_set(&inventory[node], free, gpus)));
        }
        taken
    }

    /// Every rule but first fit takes the GPU with the least room left, and then the fullest node.
    fn choose_nodes(
        &self,
        inventory: &Inventory,
        query: &NodeQuery,
        access: Access,
        containers: usize,
    ) -> Vec<NodeCount> {
        let mut fitting = Vec::new();
        for &id in inventory.by_name().values() {
            let node = &inventory[id];
            // This test is much cheaper than the next.
            if !query.needs().is_within(&node.open_headroom()) {
                continue;
            }
            let vacancy = query.vacancy(node, access.on(node));
            let room = query.room_in(node, &vacancy);
            if room == 0 {
                continue;
            }
            let with_room =
                vacancy.remainders().filter(|&(gpu, left)| left >= query.share_on(node, gpu));
            let least_left = with_room.map(|(_, left)| left).min().unwrap_or(GpuShare::WHOLE);
            fitting.push(((least_left, node.free_milligpus()), id, room));
        }
        if self.rule != Rule::FirstFit {
            fitting.sort_by_key(|&(fullness, ..)| fullness);
        }
        let mut counts = Vec::new();
        let mut wanted = containers;
        for (_, node, room) in fitting {
            if wanted > 0 {
                counts.push(NodeCount { node, containers: room.min(wanted) });
            }
            wanted = wanted.saturating_sub(room);
        }
        counts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Split = fn(&Member, usize) -> Vec<Share>;

    /// A cluster from its nodes' rooms: `|` ends a spine, and `,` a rack.
    fn cluster(rooms: &str) -> Member {
        let mut positions = 0..;
        let mut rack = |rooms: &str| {
            let nodes = rooms.split_whitespace().zip(&mut positions);
            let node = |(room, position): (&str, _)| Member::node(position, room.parse().unwrap());
            Member::domain(nodes.map(node).collect())
        };
        let spine = |racks: &str| Member::domain(racks.split(',').map(&mut rack).collect());
        Member::domain(rooms.split('|').map(spine).collect())
    }

    /// The containers on each node, with the nodes in order.
    fn counts(split: Split, rooms: &str, containers: usize) -> Vec<usize> {
        let cluster = cluster(rooms);
        let mut counts = vec![0; cluster.usable_nodes];
        for share in split(&cluster, containers) {
            counts[share.candidate] += share.containers;
        }
        counts
    }

    #[test]
    fn slurm_takes_the_lowest_switch_and_then_the_fewest_usable_nodes() {
        assert_eq!(counts(slurm::split, "4 4, 8 1", 3), [0, 0, 3, 0]);
        assert_eq!(counts(slurm::split, "4 4 4, 8 8", 10), [0, 0, 0, 8, 2]);
        assert_eq!(counts(slurm::split, "8, 1 | 4 2, 3, 2 2", 10), [0, 0, 4, 2, 0, 2, 2]);
    }

    #[test]
    fn kueue_takes_the_lowest_level_and_then_the_least_room() {
        assert_eq!(counts(kueue::split, "4 4, 8 1", 3), [3, 0, 0, 0]);
        assert_eq!(counts(kueue::split, "4 4 4, 8 8", 10), [4, 4, 2, 0, 0]);
        assert_eq!(counts(kueue::split, "3 3 2 1", 7), [3, 3, 0, 1]);
        // The nodes of both racks compete, so neither rack is taken whole.
        assert_eq!(counts(kueue::split, "8 1 1, 8", 16), [8, 0, 0, 8]);
    }

    #[test]
    fn balanced_placement_evens_out_a_job_that_one_rack_holds() {
        assert_eq!(counts(kueue::split_balanced, "10 10", 12), [6, 6]);
        assert_eq!(counts(kueue::split_balanced, "8 3, 8 6 5", 10), [0, 0, 0, 5, 5]);
        assert_eq!(counts(kueue::split_balanced, "8, 8", 10), [8, 2]);
    }

    #[test]
    fn every_split_places_all_containers_within_the_rooms() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let rooms: Vec<usize> = (0..rng.usize(1..12)).map(|_| rng.usize(1..=8)).collect();
            let mut text = rooms[0].to_string();
            for room in &rooms[1..] {
                text += &format!("{}{room}", [" ", " ", ",", "|"][rng.usize(..4)]);
            }
            let containers = rng.usize(1..=rooms.iter().sum());
            for split in [slurm::split, kueue::split, kueue::split_balanced] {
                let counts = counts(split, &text, containers);
                assert_eq!(counts.iter().sum::<usize>(), containers, "{text}");
                assert!(counts.iter().zip(&rooms).all(|(count, room)| count <= room), "{text}");
            }
        }
    }
}
