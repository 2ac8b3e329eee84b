//! What of one node is booked in parts: cores, host memory, fractions of GPUs and MIG instances.

use std::sync::Arc;

use tightknit_topology::{Topology, Withheld};

use super::{Amounts, Availability, Booking, Claim, GpuShare, InstanceSet, NodeGpus, Vacancy};
use crate::GpuSet;

/// A MIG instance of a node.
#[derive(Debug, Clone)]
pub(crate) struct Instance {
    pub gpu: usize,
    pub profile: Arc<str>,
    pub uuid: Arc<str>,
    pub memory_mib: u32,
    /// The instance's share of its GPU, by memory.
    pub share: GpuShare,
}

/// What of one node is booked in parts. The methods also take the node's whole GPUs.
#[derive(Debug, Default)]
pub(crate) struct NodeParts {
    /// The node's cores and memory, as far as they are known.
    pub total: Amounts,
    /// All that the node's allocations hold.
    pub booked: Booking,
    /// The amounts that are kept for a pending allocation that has a reservation.
    pub reserved: Amounts,
    /// The amounts that preemption is clearing for pending allocations.
    pub nominated: Amounts,
    /// The MIG instances, in the order of their GPUs.
    pub mig: Box<[Instance]>,
    /// Who has those instances or has a claim on them. They go by the same rules as GPUs.
    pub instances: NodeGpus,
}

impl NodeParts {
    /// The parts of a node on which nothing runs.
    pub fn new(topology: &Topology) -> Self {
        let mut mig = Vec::new();
        let in_mig_mode = topology.gpus().enumerate();
        for (index, gpu) in in_mig_mode.filter(|(_, gpu)| gpu.withheld == Some(Withheld::Mig)) {
            let memories = gpu.mig_instances.iter().map(|each| u64::from(each.memory_mib));
            let whole_mib = memories.sum::<u64>().max(gpu.memory_mib.unwrap_or(0).into());
            mig.extend(gpu.mig_instances.iter().map(|instance| Instance {
                gpu: index,
                profile: instance.profile.as_str().into(),
                uuid: instance.uuid.as_str().into(),
                memory_mib: instance.memory_mib,
                share: GpuShare::of(instance.memory_mib.into(), whole_mib),
            }));
        }
        let all = InstanceSet::first(mig.len());
        Self { mig: mig.into(), instances: NodeGpus::new(all, all), ..Self::default() }
    }

    /// The instances that pass a test.
    pub fn instances_where(&self, is_wanted: impl Fn(&Instance) -> bool) -> InstanceSet {
        self.instances.all.filter(|position| is_wanted(&self.mig[position]))
    }

    /// The GPUs of some instances.
    pub fn gpus_of(&self, instances: InstanceSet) -> GpuSet {
        instances.iter().fold(GpuSet::EMPTY, |all, position| all.with(self.mig[position].gpu))
    }

    /// Whether a pending allocation has a claim on anything but GPUs that are whole.
    pub fn has_claims(&self, gpus: &NodeGpus) -> bool {
        !(self.reserved + self.nominated).is_none()
            || !(self.instances.reserved | self.instances.nominated).is_empty()
            || self.booked.sliced_gpus().intersects(gpus.reserved | gpus.nominated)
    }

    /// Whether the parts differ from those of an idle and healthy node.
    pub fn are_in_use(&self) -> bool {
        !self.booked.amounts.is_none()
            || !self.booked.fractions.is_empty()
            || self.instances.free() != self.instances.all
    }

    /// The cores and memory that a search may count on.
    pub fn available_amounts(&self, availability: Availability) -> Amounts {
        if availability.is_immediate() {
            self.unclaimed_amounts(availability) - self.booked.amounts
        } else {
            self.total
        }
    }

    fn unclaimed_amounts(&self, availability: Availability) -> Amounts {
        let amounts = self.total - self.nominated;
        if availability == Availability::Unreserved { amounts - self.reserved } else { amounts }
    }

    /// What a search may count on.
    pub fn vacancy(&self, gpus: &NodeGpus, availability: Availability) -> Vacancy {
        if !availability.is_immediate() {
            let eligible = Claim {
                gpus: gpus.available(availability),
                instances: self.instances.available(availability),
                amounts: self.total,
            };
            return Vacancy { eligible, booked: Booking::default() };
        }
        let mut vacancy = self.vacancy_by_preemption(gpus, availability);
        vacancy.eligible.gpus -= gpus.held_back;
        vacancy.eligible.instances -= self.instances.held_back;
        vacancy
    }

    /// What a search that may wait for allocations to leave starts with. Anything that is only held
    /// back counts as free, since it is about to be idle.
    pub fn vacancy_by_preemption(&self, gpus: &NodeGpus, availability: Availability) -> Vacancy {
        let amounts = self.unclaimed_amounts(availability);
        let eligible = Claim {
            gpus: gpus.available_by_preemption(availability),
            instances: self.instances.available_by_preemption(availability),
            amounts,
        };
        Vacancy { eligible, booked: Booking { gpus: gpus.allocated, ..self.booked.clone() } }
    }

    /// What a search could count on if no hindrance applied.
    pub fn unhindered(&self, gpus: &NodeGpus, availability: Availability) -> Vacancy {
        let mut vacancy = self.vacancy(gpus, availability);
        let gpus = gpus.unhindered(availability) | vacancy.booked.sliced_gpus();
        let instances = self.instances.unhindered(availability);
        vacancy.eligible = Claim { gpus, instances, amounts: self.total };
        vacancy
    }
}
