//! Several containers on one node, and what taking them costs later jobs.
//!
//! The best set for all of them together is tried first. Only if it cannot be cut into containers
//! that each meet the requirement are the containers searched for one by one.

use tightknit_topology::MAX_GPUS;

use super::ranking::LATER_SIZES;
use super::{NoFit, PlaceError, Placement, Policy, Request, Require, Solver, nvlink, unpoisoned};
use crate::GpuSet;

const MAX_KEPT_PACKINGS: usize = 16_384;
/// Up to this many free GPUs, sets can be listed, and later jobs tried out.
const MAX_LISTED_GPUS: usize = 16;
const MAX_SEARCH_STEPS: usize = 200_000;

/// Some containers of one size, on one node.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Load {
    /// What each container asks.
    pub each: Request,
    pub containers: usize,
    /// Whether NVLinks must connect all of their GPUs.
    pub linked: bool,
}

/// Where a load goes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Packing {
    pub gpus: GpuSet,
    pub cost: u64,
    pub lower_bound: u64,
    pub optimal: bool,
    /// Whether NVLinks connect the GPUs.
    pub linked: bool,
    /// How many fewer GPUs are left in sets as good as an empty node's, over the later sizes.
    pub damage: u16,
}

impl Solver {
    pub(crate) fn pack(&self, load: &Load) -> Result<Packing, NoFit> {
        if let Some(&packing) = unpoisoned(&self.packings).get(load) {
            return packing;
        }
        let packing = self.arrange(load).map(|(whole, _)| {
            let free = load.each.free & self.usable_gpus();
            Packing {
                gpus: whole.gpus,
                cost: whole.cost,
                lower_bound: whole.lower_bound,
                optimal: whole.optimal,
                linked: nvlink::is_connected(&self.shape, whole.gpus),
                damage: self.worth(free).saturating_sub(self.worth(free - whole.gpus)),
            }
        });
        let mut packings = unpoisoned(&self.packings);
        if packings.len() == MAX_KEPT_PACKINGS {
            packings.clear();
        }
        packings.insert(*load, packing);
        packing
    }

    /// The set of each container of a load that [`Self::pack`] takes.
    pub(crate) fn containers(&self, load: &Load) -> Vec<GpuSet> {
        self.arrange(load).map(|(_, sets)| sets).unwrap_or_default()
    }

    fn arrange(&self, load: &Load) -> Result<(Placement, Vec<GpuSet>), NoFit> {
        let Load { each, containers, linked } = *load;
        if containers == 1 && (!linked || each.require == Some(Require::Nvlink)) {
            return self.fit(&each).map(|placement| (placement, vec![placement.gpus]));
        }
        let gpus = (each.gpus * containers).min(MAX_GPUS + 1);
        let whole =
            self.fit(&Request { gpus, require: linked.then_some(Require::Nvlink), ..each })?;
        if let Some(sets) = self.one_by_one(load, whole.gpus) {
            return Ok((whole, sets));
        }
        let first = self.fit(&each)?;
        let free = each.free & self.usable_gpus();
        let mut search =
            Partitions { solver: self, load, best: None, steps_left: MAX_SEARCH_STEPS };
        self.one_by_one(load, free).inspect(|sets| search.consider(sets));
        let proven = free.len() <= MAX_LISTED_GPUS && search.run(free);
        let (_, sets) = search.best.ok_or(match each.require {
            _ if !proven && free.len() <= MAX_LISTED_GPUS => NoFit::Undecided,
            Some(Require::Socket) => NoFit::NoSocketSet { gpus, free: free.len(), included: 0 },
            _ => NoFit::NoNvlinkSet { gpus, free: free.len(), included: 0 },
        })?;
        let gpus = union(&sets);
        let cost = self.cost(gpus);
        let lower_bound = if proven { cost } else { whole.lower_bound.min(cost) };
        let optimal = proven || (whole.optimal && cost == whole.cost);
        Ok((Placement { gpus, cost, optimal, lower_bound, ..first }, sets))
    }

    fn fit(&self, request: &Request) -> Result<Placement, NoFit> {
        self.place(request).map_err(|error| match error {
            PlaceError::NoFit(reason) => reason,
            PlaceError::BadRequest(_) => NoFit::Undecided,
        })
    }

    /// Gives each container in turn the best set that is left.
    fn one_by_one(&self, load: &Load, mut free: GpuSet) -> Option<Vec<GpuSet>> {
        let take = |_| {
            let gpus = self.fit(&Request { free, ..load.each }).ok()?.gpus;
            free -= gpus;
            Some(gpus)
        };
        (0..load.containers).map(take).collect()
    }

    /// The GPUs that later jobs of each size could have in sets as good as an empty node's.
    fn worth(&self, free: GpuSet) -> u16 {
        let in_ideal_sets = |size: usize| {
            if self.gpus().len() > MAX_LISTED_GPUS {
                return free.len() / size * size;
            }
            let cost = |free| self.fit(&Request::new(size, free)).ok();
            let (ideal, mut left) = (cost(self.gpus()).map(|best| best.cost), free);
            while let Some(next) = cost(left).filter(|next| Some(next.cost) == ideal) {
                left -= next.gpus;
            }
            free.len() - left.len()
        };
        LATER_SIZES.into_iter().map(in_ideal_sets).sum::<usize>() as u16
    }
}

fn union(sets: &[GpuSet]) -> GpuSet {
    sets.iter().fold(GpuSet::EMPTY, |all, &set| all | set)
}

/// Tries every choice of disjoint sets that meet the requirement.
struct Partitions<'a> {
    solver: &'a Solver,
    load: &'a Load,
    /// With its cost, negated under spread.
    best: Option<(i64, Vec<GpuSet>)>,
    steps_left: usize,
}

impl Partitions<'_> {
    /// Says whether it tried them all.
    fn run(&mut self, free: GpuSet) -> bool {
        let (shape, each) = (&self.solver.shape, self.load.each);
        let members = Vec::from_iter(free.iter());
        let subset = |bits: u32| {
            let picked = members.iter().enumerate().filter(|(at, _)| bits >> at & 1 == 1);
            picked.fold(GpuSet::EMPTY, |set, (_, &gpu)| set.with(gpu))
        };
        let is_allowed = |set: &GpuSet| match each.require {
            Some(Require::Nvlink) => nvlink::is_connected(shape, *set),
            Some(Require::Socket) => set.pairs().all(|(a, b)| !shape.edge(a, b).crosses_sockets),
            None => true,
        };
        let of_size =
            (0..1u32 << members.len()).filter(|bits| bits.count_ones() as usize == each.gpus);
        let allowed = Vec::from_iter(of_size.map(subset).filter(is_allowed));
        self.extend(&allowed, &mut Vec::new());
        self.steps_left > 0
    }

    fn extend(&mut self, allowed: &[GpuSet], chosen: &mut Vec<GpuSet>) {
        if chosen.len() == self.load.containers {
            return self.consider(chosen);
        }
        let taken = union(chosen);
        for (at, &set) in allowed.iter().enumerate() {
            if self.steps_left == 0 {
                return;
            }
            self.steps_left -= 1;
            if !set.intersects(taken) {
                chosen.push(set);
                self.extend(&allowed[at + 1..], chosen);
                chosen.pop();
            }
        }
    }

    fn consider(&mut self, sets: &[GpuSet]) {
        let (shape, all) = (&self.solver.shape, union(sets));
        let cost = shape.cost(all) as i64;
        let score = if self.load.each.policy == Policy::Spread { -cost } else { cost };
        if self.best.as_ref().is_none_or(|(best, _)| score < *best)
            && (!self.load.linked || nvlink::is_connected(shape, all))
        {
            self.best = Some((score, sets.to_vec()));
        }
    }
}
