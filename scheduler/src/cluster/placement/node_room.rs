//! How many containers a vacancy of one node holds, and where they go: for whole GPUs, slices,
//! cores and memory alike.

use std::time::Duration;

use itertools::Itertools;

use super::node_query::{NodeQuery, NodeScore, Question, Rank, UnfitReason};
use crate::GpuSet;
use crate::cluster::model::{Node, NodeId};
use crate::resources::{
    Amounts, Availability, Booking, Claim, GpuShare, Headroom, Hindrance, InstanceSet, Slice,
    SlicePacker, Slot, Vacancy,
};

/// What some containers of one request get on one node.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct NodeShare {
    pub node: NodeId,
    pub containers: usize,
    pub claim: Claim,
    /// One for each container, if they take slices.
    pub slots: Vec<Slot>,
}

impl NodeShare {
    /// The GPUs that the containers get all or a slice of.
    pub fn gpus(&self) -> GpuSet {
        self.slots.iter().fold(self.claim.gpus, |all, slot| all.with(slot.gpu))
    }

    /// What the containers hold once they are granted.
    pub(super) fn booking(&self) -> Booking {
        let Claim { gpus, instances, amounts } = self.claim;
        let mut booking = Booking { gpus, instances, amounts, ..Booking::default() };
        for slot in self.slots.iter().filter(|slot| slot.instance.is_none()) {
            booking.add_fraction(slot.gpu, slot.share);
        }
        booking
    }
}

/// What the query asks for.
impl NodeQuery {
    /// The whole GPUs of one container.
    pub fn whole_gpus(&self) -> usize {
        if self.slice.is_some() { 0 } else { self.gpus }
    }

    /// Whether the query asks for whole GPUs and nothing else.
    pub fn is_plain(&self) -> bool {
        self.slice.is_none() && self.amounts.is_none()
    }

    pub(super) fn takes_fractions(&self) -> bool {
        matches!(self.slice, Some(Slice::Thousandths(_) | Slice::MemoryMib(_)))
    }

    /// What a node needs to fit, beside whole GPUs.
    pub fn needs(&self) -> Headroom {
        Headroom::needed_for(self.slice.as_ref(), self.amounts.times(self.least_containers()))
    }

    /// The share of one of a node's suitable GPUs that a fraction takes.
    pub fn share_on(&self, node: &Node, gpu: usize) -> GpuShare {
        let share = self.slice.as_ref().and_then(|slice| slice.share_of(node.gpu_memory_mib(gpu)));
        share.unwrap_or(GpuShare::WHOLE)
    }

    /// Those of some GPUs that suit the slice, on any node of the same shape as this one.
    pub(super) fn filter_parts(&self, node: &Node, gpus: GpuSet) -> Result<GpuSet, UnfitReason> {
        let total = node.parts.total;
        if self.amounts.millicpus > 0 && total.millicpus == 0 {
            return Err(UnfitReason::UnknownCores);
        }
        if self.amounts.host_memory_mib > 0 && total.host_memory_mib == 0 {
            return Err(UnfitReason::UnknownHostMemory);
        }
        match &self.slice {
            None | Some(Slice::Thousandths(_)) => Ok(gpus),
            Some(Slice::MemoryMib(wanted)) => {
                let known = gpus.filter(|gpu| node.gpu_memory_mib(gpu).is_some());
                self.narrow(gpus, known, UnfitReason::UnknownGpuMemory)?;
                let large_enough = known.filter(|gpu| node.gpu_memory_mib(gpu) >= Some(*wanted));
                self.narrow(known, large_enough, UnfitReason::TooLittleMemory)
            }
            Some(Slice::Mig(_)) => {
                let with_profile = node.parts.gpus_of(self.instances_on(node, gpus));
                self.narrow(gpus, with_profile, UnfitReason::NoSuchProfile)
            }
        }
    }

    /// The instances of the wanted profile on some GPUs.
    fn instances_on(&self, node: &Node, gpus: GpuSet) -> InstanceSet {
        let Some(Slice::Mig(profile)) = &self.slice else { return InstanceSet::EMPTY };
        node.parts.instances_where(|each| each.profile == *profile && gpus.contains(each.gpu))
    }
}

/// Vacancies.
impl NodeQuery {
    /// What of a node the containers may be given, whether or not it is closed.
    pub fn vacancy(&self, node: &Node, availability: Availability) -> Vacancy {
        self.suitable_part(node, node.vacancy(availability))
    }

    /// The part of a vacancy that the query may use and has any use for.
    pub fn suitable_part(&self, node: &Node, vacancy: Vacancy) -> Vacancy {
        match self.suitable_gpus(node) {
            Some(suitable) => self.part_on(node, suitable, vacancy),
            None => Vacancy::default(),
        }
    }

    fn part_on(&self, node: &Node, suitable: GpuSet, mut vacancy: Vacancy) -> Vacancy {
        let gpus = match &self.slice {
            None if self.gpus > 0 => suitable,
            None | Some(Slice::Mig(_)) => GpuSet::EMPTY,
            Some(_) => suitable & node.gpus.usable,
        };
        let all = vacancy.eligible;
        vacancy.eligible = Claim {
            gpus: all.gpus & gpus,
            instances: all.instances & self.instances_on(node, suitable),
            amounts: all.amounts.zip(self.amounts, |all, wanted| if wanted > 0 { all } else { 0 }),
        };
        vacancy
    }

    /// How many containers a vacancy holds, whatever the node filter allows; 0 if it does not fit.
    pub fn room_in(&self, node: &Node, vacancy: &Vacancy) -> usize {
        let mut room = self.most_in(node, vacancy);
        if room < self.least_containers() {
            return 0;
        }
        if self.whole_gpus() > 0 {
            room = room.min(self.count_containers(node, vacancy.gpus()).unwrap_or(0));
        }
        match self.question {
            Question::HoldsAll { containers, .. } => room.min(containers),
            Question::HowMany => room,
        }
    }

    /// How many containers a vacancy holds if links do not count.
    pub fn most_in(&self, node: &Node, vacancy: &Vacancy) -> usize {
        self.most_on_gpus(node, vacancy).min(vacancy.amounts().count_of(self.amounts))
    }

    fn most_on_gpus(&self, node: &Node, vacancy: &Vacancy) -> usize {
        let most = match &self.slice {
            None => vacancy.gpus().len().checked_div(self.gpus).unwrap_or(usize::MAX),
            Some(Slice::Mig(_)) => vacancy.instances().len(),
            Some(_) => packer_of(vacancy).room(|gpu| self.share_on(node, gpu)),
        };
        most.min(self.most_containers)
    }

    /// Where some containers go in a vacancy, and the cost of their GPUs; `None` if it lacks the
    /// GPUs or slices. Whether it has their amounts is not checked.
    pub fn place_in(
        &self,
        (id, node): (NodeId, &Node),
        vacancy: &Vacancy,
        containers: usize,
    ) -> Option<(NodeShare, u64)> {
        let claim = Claim { amounts: self.amounts.times(containers), ..Claim::default() };
        let mut share = NodeShare { node: id, containers, claim, slots: Vec::new() };
        match &self.slice {
            None if self.gpus == 0 => {}
            None => {
                let placement = self.place(node, vacancy.gpus(), containers).ok()?;
                share.claim.gpus = placement.gpus;
                return Some((share, placement.cost));
            }
            Some(Slice::Mig(_)) => {
                let mut free = vacancy.instances();
                for _ in 0..containers {
                    let position = free.pop()?;
                    let instance = &node.parts.mig[position];
                    share.claim.instances.insert(position);
                    share.slots.push(Slot {
                        gpu: instance.gpu,
                        share: instance.share,
                        instance: Some(position),
                    });
                }
            }
            Some(_) => {
                let mut packer = packer_of(vacancy);
                for _ in 0..containers {
                    let gpu = packer.take(&node.solver, |gpu| self.share_on(node, gpu))?;
                    share.claim.gpus.insert(gpu);
                    share.slots.push(Slot { gpu, share: self.share_on(node, gpu), instance: None });
                }
            }
        }
        Some((share, 0))
    }

    /// The cost of some containers in a vacancy; `None` if it does not hold them.
    pub fn cost_in(&self, node: &Node, vacancy: &Vacancy, containers: usize) -> Option<u64> {
        if self.most_in(node, vacancy) < containers {
            return None;
        }
        if self.whole_gpus() == 0 {
            return Some(0);
        }
        Some(self.place(node, vacancy.gpus(), containers).ok()?.cost)
    }

    /// When a node will hold some containers at the latest; `None` if an allocation without a known
    /// end is in the way.
    pub fn ready_time(&self, node: &Node, containers: usize) -> Option<Duration> {
        let all = node.parts.vacancy_by_preemption(&node.gpus, Availability::IncludingReserved);
        let mut vacancy = self.suitable_part(node, all);
        let with_end = node.holders.iter().filter(|holder| holder.end.is_some());
        let mut leaving = with_end.sorted_by_key(|holder| holder.end);
        let mut ready = Duration::ZERO;
        while self.cost_in(node, &vacancy, containers).is_none() {
            let next_to_leave = leaving.next()?;
            ready = next_to_leave.end?;
            vacancy.release(&next_to_leave.booking);
        }
        Some(ready)
    }
}

/// The steps of [`NodeQuery::score`] that go beyond whole GPUs.
impl NodeQuery {
    /// The answer to a query without whole GPUs, if the node had any amounts.
    pub(super) fn score_slices(
        &self,
        node: &Node,
        suitable: GpuSet,
        availability: Availability,
    ) -> Result<NodeScore, UnfitReason> {
        let room_in = |vacancy| self.most_on_gpus(node, &self.part_on(node, suitable, vacancy));
        let containers = room_in(node.vacancy(availability));
        if containers >= self.least_containers() {
            return Ok(NodeScore { containers, rank: Rank::without_links(node) });
        }
        let unhindered = node.parts.unhindered(&node.gpus, availability);
        let gpus = node.gpus.as_hindrances_lift(unhindered.eligible.gpus);
        let instances = node.parts.instances.as_hindrances_lift(unhindered.eligible.instances);
        for ((hindrance, gpus), (_, instances)) in gpus.into_iter().zip(instances) {
            let mut vacancy = unhindered.clone();
            vacancy.eligible = Claim { gpus, instances, ..unhindered.eligible };
            if room_in(vacancy) >= self.least_containers() {
                return Err(UnfitReason::Hindered(hindrance));
            }
        }
        Err(UnfitReason::NoRoomForSlice)
    }

    /// Cuts an answer down to what a node's cores and memory hold.
    pub(super) fn within_amounts_on(
        &self,
        node: &Node,
        score: NodeScore,
        availability: Availability,
    ) -> Result<NodeScore, UnfitReason> {
        let mut unclaimed = node.parts.total;
        if availability.is_immediate() {
            unclaimed -= node.parts.booked.amounts;
        }
        self.within_amounts(score, unclaimed)?;
        let answer = self.within_amounts(score, node.parts.available_amounts(availability));
        answer.map_err(|_| UnfitReason::Hindered(Hindrance::Claimed))
    }

    /// Cuts an answer down to what some amounts hold.
    pub(super) fn within_amounts(
        &self,
        score: NodeScore,
        amounts: Amounts,
    ) -> Result<NodeScore, UnfitReason> {
        let needed = self.amounts.times(self.least_containers());
        if needed.millicpus > amounts.millicpus {
            return Err(UnfitReason::TooFewCores);
        }
        if needed.host_memory_mib > amounts.host_memory_mib {
            return Err(UnfitReason::TooLittleHostMemory);
        }
        let most = amounts.count_of(self.amounts).min(self.most_containers);
        Ok(NodeScore { containers: score.containers.min(most), ..score })
    }
}

fn packer_of(vacancy: &Vacancy) -> SlicePacker {
    SlicePacker::new(vacancy.gpus(), vacancy.remainders())
}
