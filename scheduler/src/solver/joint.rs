//! Places one or more containers of one size on one node.
//!
//! The best set for all of them together is tried first. Only if that set cannot be cut into
//! containers that each meet the requirement are the containers searched for one by one.

use itertools::Itertools;
use tightknit_topology::MAX_GPUS;

use super::flat_topology::FlatTopology;
use super::fragmentation::Fragmentation;
use super::problem::Score;
use super::{NoFit, PlaceError, Placement, Policy, Request, Require, Solver, nvlink};
use crate::GpuSet;

/// Up to this many free GPUs, every set that a container could have is listed.
const MAX_LISTED_GPUS: usize = 16;
const MAX_SEARCH_STEPS: usize = 200_000;

/// What several like containers ask of one node.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct JointRequest {
    /// What each container asks.
    pub each: Request,
    pub containers: usize,
    /// Whether NVLinks must connect the GPUs of all the containers.
    pub linked: bool,
    /// The fewest NICs that the GPUs of all the containers must reach.
    pub least_nics: u8,
}

/// The GPUs of all the containers of a [`JointRequest`], taken as one set.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct JointPlacement {
    pub gpus: GpuSet,
    pub cost: u64,
    pub lower_bound: u64,
    pub optimal: bool,
    /// Whether NVLinks connect the GPUs.
    pub linked: bool,
    /// How many NICs the GPUs reach.
    pub nics: u8,
    /// See [`Solver::ideal_gpus_lost`].
    pub(super) ideal_gpus_lost: u16,
}

/// A joint placement with the set of each container.
struct Partition {
    whole: Placement,
    container_sets: Vec<GpuSet>,
}

impl Solver {
    pub(crate) fn place_joint(&self, request: &JointRequest) -> Result<JointPlacement, NoFit> {
        if let Some(answer) = self.joint_placements.get(request) {
            return answer;
        }
        let answer = self.solve_joint(request);
        self.joint_placements.insert(*request, answer);
        answer
    }

    /// The set of each container in the answer of [`Self::place_joint`]; empty if there is none.
    pub(crate) fn container_sets(&self, request: &JointRequest) -> Vec<GpuSet> {
        match self.partition(request) {
            Ok(partition) => partition.container_sets,
            Err(_) => Vec::new(),
        }
    }

    /// How much a placement fragments a node that has these `free` GPUs.
    pub(crate) fn fragmentation(&self, placement: &JointPlacement, free: GpuSet) -> Fragmentation {
        Fragmentation::new(self, free, placement.gpus, placement.ideal_gpus_lost)
    }

    fn solve_joint(&self, request: &JointRequest) -> Result<JointPlacement, NoFit> {
        let whole = self.partition(request)?.whole;
        let free = request.each.free & self.usable_gpus();
        let ideal_gpus_lost = self.ideal_gpus_lost(free, whole.gpus);
        Ok(JointPlacement {
            gpus: whole.gpus,
            cost: whole.cost,
            lower_bound: whole.lower_bound,
            optimal: whole.optimal,
            linked: nvlink::is_connected(&self.node, whole.gpus),
            nics: self.nics().count(whole.gpus) as u8,
            ideal_gpus_lost,
        })
    }

    fn partition(&self, request: &JointRequest) -> Result<Partition, NoFit> {
        let best = self.partition_whatever_nics(request)?;
        if self.nics().count(best.whole.gpus) >= request.least_nics.into() {
            return Ok(best);
        }
        self.partition_reaching_nics(request, &best.whole).ok_or(NoFit::Undecided)
    }

    /// The best partition that reaches enough NICs. None can beat the `relaxed` placement.
    fn partition_reaching_nics(
        &self,
        request: &JointRequest,
        relaxed: &Placement,
    ) -> Option<Partition> {
        let free = request.each.free & self.usable_gpus();
        let least_nics = usize::from(request.least_nics);
        if self.nics().count(free).min(request.total_gpus()) < least_nics {
            return None;
        }
        let can_list_sets = free.len() <= MAX_LISTED_GPUS;
        let mut sets = Vec::new();
        if can_list_sets {
            sets.extend(
                free.iter().combinations(request.total_gpus()).flat_map(GpuSet::from_indices),
            );
            sets.sort_by_cached_key(|&set| request.score_of(self.cost(set)));
        } else {
            let include = self.nics().with_own_nic(free).take_lowest(least_nics);
            let whole =
                Request { gpus: request.total_gpus(), include, require: None, ..request.each };
            sets.push(self.place(&whole).ok()?.gpus);
        }

        let mut reaching = sets.into_iter().filter(|&set| self.nics().count(set) >= least_nics);
        let mut found = reaching.find_map(|free| {
            let each = Request { free, ..request.each };
            self.partition_whatever_nics(&JointRequest { each, ..*request }).ok()
        })?;
        if !can_list_sets {
            found.whole.optimal = relaxed.optimal && found.whole.cost == relaxed.cost;
            found.whole.lower_bound = relaxed.lower_bound.min(found.whole.cost);
        }
        Some(found)
    }

    fn partition_whatever_nics(&self, request: &JointRequest) -> Result<Partition, NoFit> {
        let JointRequest { each, containers, linked, .. } = *request;
        if containers == 1 && (!linked || each.require == Some(Require::Nvlink)) {
            let whole = self.place_or_no_fit(&each)?;
            return Ok(Partition { whole, container_sets: vec![whole.gpus] });
        }

        // Leave out the containers' own requirement, and see whether the best set meets it anyway.
        let relaxed = self.place_or_no_fit(&Request {
            gpus: request.total_gpus(),
            require: if linked { Some(Require::Nvlink) } else { None },
            ..each
        })?;
        if let Some(container_sets) = self.place_one_by_one(request, relaxed.gpus) {
            return Ok(Partition { whole: relaxed, container_sets });
        }
        self.search_partition(request, &relaxed)
    }

    /// Searches for sets that each meet the requirement. None can beat the `relaxed` placement.
    fn search_partition(
        &self,
        request: &JointRequest,
        relaxed: &Placement,
    ) -> Result<Partition, NoFit> {
        let one_container = self.place_or_no_fit(&request.each)?;
        let free = request.each.free & self.usable_gpus();
        let mut search = PartitionSearch::new(&self.node, request);
        if let Some(greedy_sets) = self.place_one_by_one(request, free) {
            search.consider(&greedy_sets);
        }
        let can_list_sets = free.len() <= MAX_LISTED_GPUS;
        if can_list_sets {
            search.run(free);
        }
        let ran_out_of_steps = search.steps_left == 0;

        let Some(container_sets) = search.best_sets else {
            if ran_out_of_steps {
                return Err(NoFit::Undecided);
            }
            return Err(request.unmet_requirement(free));
        };
        let is_proven = can_list_sets && !ran_out_of_steps;
        let gpus = union(&container_sets);
        let cost = self.cost(gpus);
        let lower_bound = if is_proven { cost } else { relaxed.lower_bound.min(cost) };
        let optimal = is_proven || (relaxed.optimal && cost == relaxed.cost);
        let whole = Placement { gpus, cost, optimal, lower_bound, ..one_container };
        Ok(Partition { whole, container_sets })
    }

    /// Gives each container in turn the best set that is left.
    fn place_one_by_one(&self, request: &JointRequest, mut free: GpuSet) -> Option<Vec<GpuSet>> {
        let mut sets = Vec::new();
        for _ in 0..request.containers {
            let set = self.place(&Request { free, ..request.each }).ok()?.gpus;
            free -= set;
            sets.push(set);
        }
        Some(sets)
    }

    /// Like [`Self::place`], for callers that have checked their request.
    fn place_or_no_fit(&self, request: &Request) -> Result<Placement, NoFit> {
        self.place(request).map_err(|error| match error {
            PlaceError::NoFit(reason) => reason,
            PlaceError::BadRequest(_) => NoFit::Undecided,
        })
    }
}

impl JointRequest {
    /// The GPUs of all containers, but at most one more than a node can have.
    fn total_gpus(&self) -> usize {
        (self.each.gpus * self.containers).min(MAX_GPUS + 1)
    }

    /// A cost as a score, which is lower the better it suits the policy.
    fn score_of(&self, cost: u64) -> Score {
        if self.each.policy == Policy::Spread { -(cost as Score) } else { cost as Score }
    }

    fn unmet_requirement(&self, free: GpuSet) -> NoFit {
        let gpus = self.total_gpus();
        match self.each.require {
            Some(Require::Socket) => NoFit::NoSocketSet { gpus, free: free.len(), included: 0 },
            _ => NoFit::NoNvlinkSet { gpus, free: free.len(), included: 0 },
        }
    }
}

fn union(sets: &[GpuSet]) -> GpuSet {
    sets.iter().fold(GpuSet::EMPTY, |all, &set| all | set)
}

/// Tries every choice of disjoint sets that meet the requirement.
struct PartitionSearch<'a> {
    node: &'a FlatTopology,
    request: &'a JointRequest,
    best_sets: Option<Vec<GpuSet>>,
    best_score: Score,
    steps_left: usize,
}

impl<'a> PartitionSearch<'a> {
    fn new(node: &'a FlatTopology, request: &'a JointRequest) -> Self {
        Self {
            node,
            request,
            best_sets: None,
            best_score: Score::MAX,
            steps_left: MAX_SEARCH_STEPS,
        }
    }

    fn run(&mut self, free: GpuSet) {
        let allowed = self.allowed_sets(free);
        self.extend(&allowed, &mut Vec::new());
    }

    /// Every set of the `free` GPUs that one container could have.
    fn allowed_sets(&self, free: GpuSet) -> Vec<GpuSet> {
        let mut allowed = Vec::new();
        // Bit `n` of a mask stands for the `n`th free GPU.
        for mask in 0..1u32 << free.len() {
            if mask.count_ones() as usize != self.request.each.gpus {
                continue;
            }
            let mut set = GpuSet::EMPTY;
            for (bit, gpu) in free.iter().enumerate() {
                if mask & (1 << bit) != 0 {
                    set.insert(gpu);
                }
            }
            if self.meets_requirement(set) {
                allowed.push(set);
            }
        }
        allowed
    }

    fn meets_requirement(&self, set: GpuSet) -> bool {
        match self.request.each.require {
            Some(Require::Nvlink) => nvlink::is_connected(self.node, set),
            Some(Require::Socket) => {
                set.pairs().all(|(a, b)| !self.node.edge(a, b).crosses_sockets)
            }
            None => true,
        }
    }

    /// Tries every way to complete `chosen` with `allowed` sets.
    fn extend(&mut self, allowed: &[GpuSet], chosen: &mut Vec<GpuSet>) {
        if chosen.len() == self.request.containers {
            self.consider(chosen);
            return;
        }
        let taken = union(chosen);
        for (index, &set) in allowed.iter().enumerate() {
            if self.steps_left == 0 {
                return;
            }
            self.steps_left -= 1;
            if !set.intersects(taken) {
                chosen.push(set);
                self.extend(&allowed[index + 1..], chosen);
                chosen.pop();
            }
        }
    }

    /// Keeps a set for each container if together they are the best so far.
    fn consider(&mut self, sets: &[GpuSet]) {
        let all = union(sets);
        let score = self.request.score_of(self.node.cost(all));
        if score >= self.best_score {
            return;
        }
        if self.request.linked && !nvlink::is_connected(self.node, all) {
            return;
        }
        self.best_score = score;
        self.best_sets = Some(sets.to_vec());
    }
}
