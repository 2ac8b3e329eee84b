//! One node: its GPUs, cores and memory, and the allocations on them.

use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use smallvec::SmallVec;
use tightknit_topology::{Fabric, LinkType, Topology};

use super::health::{Health, Launcher};
use super::measurement::Measured;
use super::names::{AllocationId, NodeName};
use super::node_settings::{NodeAdmission, NodeSettings};
use super::owner::Owner;
use super::placement_info::{BookedSlice, Container, Cost};
use crate::resources::{
    Availability, Booking, Claim, GpuShare, Headroom, InstanceSet, MILLI, NodeGpus, NodeParts,
    Slice, Slot, Vacancy,
};
use crate::{GpuSet, Solver};

/// The name of a GPU's model, if it is known.
pub(crate) type Model = Option<Arc<str>>;

/// A node's number in the core's indexes. It is not stored, and passes to another node once its
/// own is removed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct NodeId(pub u32);

impl NodeId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Debug)]
pub(crate) struct Node {
    pub name: NodeName,
    pub topology: Arc<Topology>,
    pub solver: Arc<Solver>,
    pub settings: NodeSettings,
    pub measured: Measured,
    /// The GPUs of each model.
    pub models: SmallVec<[(Model, GpuSet); 1]>,
    /// The GPUs that reach a NIC through PCIe switches alone.
    pub near_nic: GpuSet,
    pub simulated: bool,
    pub gpus: NodeGpus,
    pub parts: NodeParts,
    /// The sequence number of the allocation that has a reservation here.
    pub reserved_for: Option<u64>,
    /// The GPUs that a nominee has waited for in vain. They count until they are idle.
    pub overdue: GpuSet,
    /// The same for MIG instances.
    pub overdue_instances: InstanceSet,
    /// The allocations that hold anything here.
    pub holders: Vec<Holder>,
    /// Changes only through [`Self::set_health`].
    pub health: Box<Health>,
    // These three repeat `health`, so that a search need not follow its pointer.
    pub owner: Owner,
    pub launcher: Launcher,
    closed_by_health: Option<Closure>,
}

/// An allocation that holds a part of a node.
#[derive(Debug)]
pub(crate) struct Holder {
    pub id: AllocationId,
    pub sequence: u64,
    /// What the allocation holds of this node. The node fills in the instances.
    pub booking: Booking,
    pub mig_uuids: Vec<Arc<str>>,
    /// When the allocation must have left, if a run limit or a notice says so.
    pub end: Option<Duration>,
    /// Whether the lease ran out and there is no `end`, so that it may never leave by itself.
    pub is_abandoned: bool,
    /// Whether the allocation has notice.
    pub is_leaving: bool,
}

/// Why a node takes no new jobs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Closure {
    /// An operator has cordoned the node, or drains it.
    Cordoned,
    SilentAgent,
    /// The node comes from a backup, and nobody has vouched for it since.
    Unconfirmed,
}

impl Node {
    pub fn new(name: NodeName, topology: Arc<Topology>, solver: Arc<Solver>) -> Self {
        // Farther than this, NCCL by default does not use GPUDirect RDMA.
        let is_near_nic =
            |gpu| topology.nearest_nic(gpu).is_some_and(|link| link <= LinkType::MultiSwitch);
        Self {
            name,
            settings: NodeSettings::default(),
            measured: Measured::default(),
            models: gpus_by_model(&topology),
            near_nic: solver.gpus().filter(is_near_nic),
            simulated: topology.is_simulated(),
            gpus: NodeGpus::new(solver.gpus(), solver.usable_gpus()),
            parts: NodeParts::new(&topology),
            reserved_for: None,
            overdue: GpuSet::EMPTY,
            overdue_instances: InstanceSet::EMPTY,
            holders: Vec::new(),
            health: Box::default(),
            owner: Owner::default(),
            launcher: Launcher::None,
            closed_by_health: None,
            topology,
            solver,
        }
    }

    /// Takes over all that outlasts a new topology: settings, measurement, holders and health.
    pub fn inherit(&mut self, old: Self) {
        self.settings = old.settings;
        self.measured = Measured::new(old.measured.record, &self.topology);
        for holder in old.holders {
            self.add_holder(holder);
        }
        self.set_health(*old.health);
    }

    pub fn set_settings(&mut self, settings: NodeSettings) {
        self.parts.total = settings.amounts.or(self.health.amounts);
        self.settings = settings;
    }

    pub fn set_health(&mut self, health: Health) {
        self.gpus = health.applied_to(self.gpus);
        self.parts.instances = health.mig.applied_to(&self.parts, self.gpus.faulty);
        self.parts.total = self.settings.amounts.or(health.amounts);
        self.owner = health.owner;
        self.launcher = health.launcher();
        self.closed_by_health = if health.unconfirmed {
            Some(Closure::Unconfirmed)
        } else if health.silent {
            Some(Closure::SilentAgent)
        } else {
            None
        };
        *self.health = health;
    }

    pub fn add_holder(&mut self, mut holder: Holder) {
        holder.booking.instances =
            self.parts.instances_where(|instance| holder.mig_uuids.contains(&instance.uuid));
        self.parts.booked.add(&holder.booking);
        // Doubling would leave a third of every node's list unused.
        self.holders.reserve_exact(1);
        self.holders.push(holder);
        self.follow_bookings();
    }

    pub fn remove_holder(&mut self, id: &AllocationId) {
        self.holders.retain(|holder| holder.id != *id);
        // The holder's GPUs cannot simply be subtracted: two external gangs that swap GPUs overlap
        // between their two events.
        self.parts.booked = Booking::default();
        for holder in &self.holders {
            self.parts.booked.add(&holder.booking);
        }
        self.follow_bookings();
    }

    fn follow_bookings(&mut self) {
        self.gpus.allocated = self.parts.booked.gpus;
        self.parts.instances.allocated = self.parts.booked.instances;
        if !self.parts.mig.is_empty() {
            // A GPU can be put in MIG mode while an allocation has it. Its instances must wait.
            let others = self.holders.iter().filter(|holder| holder.mig_uuids.is_empty());
            let held = others.fold(GpuSet::EMPTY, |all, holder| all | holder.booking.gpus);
            self.parts.instances.with_tenant =
                self.parts.instances_where(|each| held.contains(each.gpu));
        }
    }

    /// The allocation with this sequence number, if it holds anything here.
    pub fn holder(&self, sequence: u64) -> Option<&Holder> {
        self.holders.iter().find(|holder| holder.sequence == sequence)
    }

    /// Forgets the overdue GPUs and instances that nothing is left to wait for.
    pub fn review_overdue(&mut self) {
        if !self.overdue.is_empty() {
            let staying =
                self.parts.booked.sliced_gpus() - self.leaving_gpus() - self.gpus.held_back;
            self.overdue = self.overdue & (self.gpus.in_use() - staying);
        }
        self.overdue_instances = self.overdue_instances & self.parts.instances.in_use();
    }

    /// Replaces what is reserved.
    pub fn reserve(&mut self, claim: Claim) {
        self.gpus.reserved = claim.gpus;
        self.parts.instances.reserved = claim.instances;
        self.parts.reserved = claim.amounts;
    }

    pub fn add_nomination(&mut self, claim: Claim) {
        self.gpus.nominated |= claim.gpus;
        self.parts.instances.nominated |= claim.instances;
        self.parts.nominated += claim.amounts;
    }

    pub fn remove_nomination(&mut self, claim: Claim) {
        self.gpus.nominated -= claim.gpus;
        self.parts.instances.nominated -= claim.instances;
        self.parts.nominated -= claim.amounts;
    }

    /// Whether any GPU or instance of a claim is held back.
    pub fn holds_back(&self, claim: Claim) -> bool {
        self.gpus.held_back.intersects(claim.gpus)
            || self.parts.instances.held_back.intersects(claim.instances)
    }

    /// What a search may count on.
    pub fn vacancy(&self, availability: Availability) -> Vacancy {
        self.parts.vacancy(&self.gpus, availability)
    }

    /// The room of a vacancy in its amounts, its GPUs with fractions, and its instances.
    pub fn headroom_of(&self, vacancy: &Vacancy) -> Headroom {
        let mut room = Headroom { amounts: vacancy.amounts(), ..Headroom::default() };
        for (gpu, left) in vacancy.remainders() {
            let memory_mib = left.of_memory(self.gpu_memory_mib(gpu).unwrap_or(0));
            room.share = room.share.max(left);
            room.gpu_memory_mib = room.gpu_memory_mib.max(memory_mib);
        }
        for position in vacancy.instances().iter() {
            room.profiles |= Headroom::bit_of(&self.parts.mig[position].profile);
        }
        room
    }

    /// The room that any pending allocation could have now, with that of the free GPUs.
    pub fn open_headroom(&self) -> Headroom {
        let vacancy = self.vacancy(Availability::IncludingReserved);
        let mut room = self.headroom_of(&vacancy);
        if vacancy.gpus().intersects(self.gpus.usable) {
            room.share = GpuShare::WHOLE;
            room.gpu_memory_mib = u32::MAX;
        }
        room
    }

    pub fn gpu_memory_mib(&self, gpu: usize) -> Option<u32> {
        self.topology.gpu(gpu)?.memory_mib
    }

    /// Why the node takes no new jobs; `None` if it takes them.
    pub fn closure(&self) -> Option<Closure> {
        if self.settings.admission != NodeAdmission::Open {
            return Some(Closure::Cordoned);
        }
        self.closed_by_health
    }

    /// The GPUs that a job could have, if no pending allocation had a claim on them.
    pub fn free(&self) -> GpuSet {
        self.gpus.free()
    }

    /// The free GPUs, and what fractions leave of theirs, in thousandths.
    pub fn free_milligpus(&self) -> usize {
        let remainders = self.parts.booked.remainders().map(|(_, left)| left.thousandths());
        self.free().len() * MILLI + remainders.sum::<usize>()
    }

    /// The GPUs of the allocations that have notice.
    pub fn leaving_gpus(&self) -> GpuSet {
        let leaving = self.holders.iter().filter(|holder| holder.is_leaving);
        leaving.fold(GpuSet::EMPTY, |all, holder| all | holder.booking.gpus)
    }

    /// How many GPUs the node adds to those that the queues share.
    pub fn quota_gpus(&self) -> usize {
        let pool = self.owner.pool();
        let mut gpus = self.gpus.usable;
        if !pool.owner_binds_gpus {
            gpus |= self.parts.gpus_of(self.parts.instances.all);
        }
        if pool.takes_allocations { gpus.len() } else { 0 }
    }

    /// The GPUs whose model passes a test.
    pub fn gpus_of_models(&self, is_wanted: impl Fn(&Model) -> bool) -> GpuSet {
        let wanted = self.models.iter().filter(|(model, _)| is_wanted(model));
        wanted.fold(GpuSet::EMPTY, |all, &(_, gpus)| all | gpus)
    }

    /// The multi-node NVLink fabric that all the node's GPUs are on.
    pub fn fabric(&self) -> Option<&Fabric> {
        let mut fabrics = self.topology.gpus().map(|gpu| gpu.fabric.as_ref());
        let first = fabrics.next()??;
        fabrics.all(|other| other == Some(first)).then_some(first)
    }

    /// The known UUIDs of the node's GPUs, in lower case.
    pub fn uuids(&self) -> impl Iterator<Item = String> {
        self.topology.gpus().filter_map(|gpu| Some(gpu.uuid.as_ref()?.to_ascii_lowercase()))
    }

    /// The record of a container on some of the node's GPUs.
    pub fn container(&self, gpus: GpuSet, cost: Cost) -> Container {
        let ring = self.solver.ring(gpus);
        Container {
            node: self.name.clone(),
            gpus,
            uuids: gpus.iter().map(|gpu| self.topology.gpu(gpu)?.uuid.clone()).collect(),
            simulated: self.simulated,
            cost,
            ring: if ring.is_sorted() { Vec::new() } else { ring },
            nics: Vec::new(),
            slice: None,
        }
    }

    /// The record of a container on a slice of one of the node's GPUs.
    pub fn slice_container(&self, slot: Slot, asked: &Slice) -> Container {
        let mut container = self.container(GpuSet::one(slot.gpu), Cost::NONE);
        let of_share = self.gpu_memory_mib(slot.gpu).map(|whole| slot.share.of_memory(whole));
        let mut slice = BookedSlice { share: slot.share, memory_mib: of_share, mig_uuid: None };
        if let Slice::MemoryMib(memory_mib) = *asked {
            slice.memory_mib = Some(memory_mib);
        }
        if let Some(position) = slot.instance {
            let instance = &self.parts.mig[position];
            slice.memory_mib = Some(instance.memory_mib);
            slice.mig_uuid = Some(Arc::clone(&instance.uuid));
            container.uuids = Some(vec![instance.uuid.to_string()]);
        }
        container.slice = Some(Box::new(slice));
        container
    }

    /// Names the NICs of the `containers` of one allocation that lie on this node.
    pub fn name_nics(&self, containers: &mut [Container]) {
        if self.solver.nics().is_assumed {
            return;
        }
        let is_here = |container: &&mut Container| container.node == self.name;
        let mut here: Vec<&mut Container> = containers.iter_mut().filter(is_here).collect();
        let gpus = here.iter().fold(GpuSet::EMPTY, |all, container| all | container.gpus);
        let rails: Vec<_> = self.solver.nics().rails(gpus).collect();
        for container in &mut here {
            let own = rails.iter().filter(|&&(gpu, _)| container.gpus.contains(gpu));
            let nics = own.map(|&(_, rail)| &self.topology.nics()[usize::from(rail)]);
            let names = nics.map(|nic| nic.device.as_ref().unwrap_or(&nic.name));
            container.nics = names.unique().cloned().collect();
        }
    }
}

fn gpus_by_model(topology: &Topology) -> SmallVec<[(Model, GpuSet); 1]> {
    let mut models = SmallVec::<[(Model, GpuSet); 1]>::new();
    for (index, gpu) in topology.gpus().enumerate() {
        let name = gpu.model.as_deref();
        match models.iter_mut().find(|(model, _)| model.as_deref() == name) {
            Some((_, gpus)) => *gpus = gpus.with(index),
            None => models.push((name.map(Arc::from), GpuSet::one(index))),
        }
    }
    models
}
