//! The GPUs of one node, by who has them or has a claim on them.

use crate::GpuSet;

/// Which GPUs a search for a placement may count on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Availability {
    /// The free GPUs that are neither reserved nor nominated.
    Unreserved,
    /// The free GPUs that are not nominated, reserved or not.
    IncludingReserved,
    /// All GPUs in service on the nodes that take jobs.
    Eventually,
    /// All GPUs, on cordoned nodes too, as if nothing ran anywhere.
    EmptyCluster,
}

impl Availability {
    /// Whether only the GPUs that are free at this moment count.
    pub fn is_immediate(self) -> bool {
        matches!(self, Self::Unreserved | Self::IncludingReserved)
    }
}

/// What can keep a search from a GPU that no allocation or tenant has. The order is that in
/// which messages list them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Hindrance {
    /// The GPU is reserved or nominated.
    Claimed,
    Faulty,
    Busy,
    HeldBack,
}

/// The GPUs of one node, by who has them or has a claim on them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct NodeGpus {
    /// Every GPU of the topology.
    pub all: GpuSet,
    /// The GPUs that the topology does not withhold, as it does those in MIG mode or lost.
    pub usable: GpuSet,
    /// The GPUs of allocations that are not yet released.
    pub allocated: GpuSet,
    /// The GPUs that an external owner of the node has given to its tenants.
    pub with_tenant: GpuSet,
    /// The GPUs of ended allocations that the agent has not yet reported idle.
    pub held_back: GpuSet,
    /// The GPUs with a process that belongs to no allocation.
    pub busy: GpuSet,
    /// The GPUs that the agent reports as faulty.
    pub faulty: GpuSet,
    /// The GPUs that preemption is clearing for pending allocations.
    pub nominated: GpuSet,
    /// The GPUs that are kept for a pending allocation that has a reservation.
    pub reserved: GpuSet,
}

impl NodeGpus {
    /// The GPUs of a node on which nothing runs.
    pub fn new(all: GpuSet, usable: GpuSet) -> Self {
        Self { all, usable, ..Self::default() }
    }

    /// These GPUs without the differences that no search can see: who uses a GPU, and claims on
    /// GPUs that are not free anyway.
    pub fn simplified(&self) -> Self {
        let idle = self.all - self.in_use() - self.out_of_service();
        Self {
            allocated: self.allocated | self.with_tenant,
            with_tenant: GpuSet::EMPTY,
            nominated: self.nominated & idle,
            reserved: self.reserved & (idle - self.nominated),
            ..*self
        }
    }

    /// These GPUs once every job has left and every claim is gone.
    pub fn without_jobs(&self) -> Self {
        Self { busy: self.busy, faulty: self.faulty, ..Self::new(self.all, self.usable) }
    }

    /// The GPUs that are in use, or may still be.
    pub fn in_use(&self) -> GpuSet {
        self.allocated | self.held_back | self.with_tenant
    }

    /// The GPUs that the end of no allocation will free.
    pub fn out_of_service(&self) -> GpuSet {
        self.busy | self.faulty
    }

    /// The GPUs that a job could have, if no pending allocation had a claim on them.
    pub fn free(&self) -> GpuSet {
        self.usable - self.in_use() - self.out_of_service()
    }

    /// The free GPUs that are kept for a pending allocation.
    pub fn free_but_claimed(&self) -> GpuSet {
        self.free() & (self.reserved | self.nominated)
    }

    /// The GPUs that a search may count on. Withheld GPUs stay in: the solver never chooses
    /// them, and names them as the reason when they are why a request does not fit.
    pub fn available(&self, availability: Availability) -> GpuSet {
        let in_service = self.all - self.out_of_service();
        match availability {
            Availability::Unreserved => in_service - self.in_use() - self.nominated - self.reserved,
            Availability::IncludingReserved => in_service - self.in_use() - self.nominated,
            Availability::Eventually => in_service,
            Availability::EmptyCluster => self.all,
        }
    }

    /// The GPUs that a search could count on if no [`Hindrance`] applied.
    pub fn unhindered(&self, availability: Availability) -> GpuSet {
        if availability.is_immediate() {
            self.all - self.allocated - self.with_tenant
        } else {
            self.all
        }
    }

    /// What is left of some `unhindered` GPUs as one hindrance after another is lifted, mildest
    /// first. Each set also goes without the hindrances before it.
    pub fn as_hindrances_lift(&self, unhindered: GpuSet) -> [(Hindrance, GpuSet); 4] {
        let in_service = unhindered - self.out_of_service();
        [
            (Hindrance::Claimed, in_service - self.held_back),
            (Hindrance::HeldBack, in_service),
            (Hindrance::Busy, in_service | (unhindered & self.busy)),
            (Hindrance::Faulty, unhindered),
        ]
    }

    /// The GPUs of tenants that no allocation stands for. No queue counts them, and preemption
    /// cannot free them.
    pub fn with_foreign_tenant(&self) -> GpuSet {
        self.with_tenant - self.allocated
    }

    /// The GPUs that a search could count on if every allocation on the node were preempted.
    pub fn available_by_preemption(&self, availability: Availability) -> GpuSet {
        let gpus = self.all - self.out_of_service() - self.with_foreign_tenant() - self.nominated;
        if availability == Availability::Unreserved { gpus - self.reserved } else { gpus }
    }

    /// The GPUs that an external owner of the node can still give to a tenant.
    pub fn available_to_tenants(&self) -> GpuSet {
        self.all - self.with_tenant - self.out_of_service()
    }
}
