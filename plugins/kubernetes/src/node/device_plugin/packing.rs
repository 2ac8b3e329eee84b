//! Chooses a container's replicas or MIG instances among those that the kubelet has left.

use std::cmp::Reverse;

use tightknit_scheduler::resources::{GpuShare, SlicePacker};
use tightknit_scheduler::{GpuSet, Request, Solver};

use super::offers::Offer;

/// One container's choice, while it is being made.
pub(super) struct Packing<'a> {
    offer: &'a Offer,
    solver: &'a Solver,
    spreads_replicas: bool,
    /// For each device of the offer, its ids that are available and not chosen.
    left: Vec<Vec<&'a String>>,
    /// For each device, whether any of its ids is chosen.
    is_used: Vec<bool>,
}

impl<'a> Packing<'a> {
    pub fn new(offer: &'a Offer, solver: &'a Solver, spreads_replicas: bool) -> Self {
        let count = offer.devices.len();
        Self {
            offer,
            solver,
            spreads_replicas,
            left: vec![Vec::new(); count],
            is_used: vec![false; count],
        }
    }

    /// `count` ids, or `None` if the healthy available ones are too few.
    pub fn choose(
        mut self,
        count: usize,
        available: &'a [String],
        must_include: &[String],
    ) -> Option<Vec<String>> {
        for id in available.iter().filter(|id| !must_include.contains(id)) {
            let position = self.offer.position_of(id);
            if let Some(position) = position.filter(|&at| self.offer.devices[at].is_healthy) {
                self.left[position].push(id);
            }
        }
        for id in must_include {
            self.is_used[self.offer.position_of(id)?] = true;
        }
        let mut chosen = must_include.to_vec();
        let cheapest = self.cheapest_gpus(count);
        while chosen.len() < count {
            let position = self.next_device(cheapest)?;
            self.is_used[position] = true;
            chosen.push(self.left[position].pop()?.clone());
        }
        Some(chosen)
    }

    /// For a container that wants several replicas of whole GPUs: the cheapest set of so many GPUs
    /// that have one. It is empty if there is no such set.
    fn cheapest_gpus(&self, count: usize) -> GpuSet {
        if count < 2 || self.has_instances() {
            return GpuSet::EMPTY;
        }
        let used = self.gpus_where(|position| self.is_used[position]);
        let with_replica = self.gpus_where(|position| !self.left[position].is_empty());
        let mut request = Request::new(count, with_replica | used);
        request.include = used;
        self.solver.place(&request).map(|placement| placement.gpus).unwrap_or_default()
    }

    fn next_device(&self, cheapest: GpuSet) -> Option<usize> {
        let mut candidates = Vec::from_iter(0..self.left.len());
        candidates.retain(|&position| !self.left[position].is_empty());
        // A second replica of one device gives a container nothing more.
        narrow(&mut candidates, |position| !self.is_used[position]);
        narrow(&mut candidates, |position| cheapest.contains(self.offer.devices[position].gpu));

        let left_of = |position: usize| self.left[position].len();
        if self.spreads_replicas && self.offer.replicas.is_some() {
            candidates.into_iter().min_by_key(|&position| Reverse(left_of(position)))
        } else if self.has_instances() {
            // Filling one GPU first leaves the others idle, so that they can be split anew.
            candidates
                .into_iter()
                .min_by_key(|&position| (left_of(position), self.left_beside(position)))
        } else {
            self.packed_gpu(&candidates)
        }
    }

    /// The device that the scheduler's allocator gives a fraction as large as a replica.
    fn packed_gpu(&self, candidates: &[usize]) -> Option<usize> {
        let replicas = self.offer.replicas.unwrap_or(1);
        let share = GpuShare::of(1, replicas as u64);
        let is_free = |position: usize| self.left[position].len() >= replicas;
        let free = self.gpus_where(|position| candidates.contains(&position) && is_free(position));
        let sliced = candidates.iter().filter(|&&position| !is_free(position));
        let remainders = sliced.map(|&position| {
            (self.offer.devices[position].gpu, share.times(self.left[position].len()))
        });
        let gpu = SlicePacker::new(free, remainders).take(self.solver, |_| share)?;
        self.offer.devices.iter().position(|device| device.gpu == gpu)
    }

    /// How many ids are left on the GPU of an instance.
    fn left_beside(&self, position: usize) -> usize {
        let gpu = self.offer.devices[position].gpu;
        let devices = self.offer.devices.iter().zip(&self.left);
        devices.filter(|(device, _)| device.gpu == gpu).map(|(_, ids)| ids.len()).sum()
    }

    fn has_instances(&self) -> bool {
        self.offer.devices.iter().any(|device| device.instance.is_some())
    }

    fn gpus_where(&self, is_wanted: impl Fn(usize) -> bool) -> GpuSet {
        let positions = (0..self.left.len()).filter(|&position| is_wanted(position));
        GpuSet::from_indices(positions.map(|position| self.offer.devices[position].gpu))
            .unwrap_or_default()
    }
}

/// Keeps only the preferred candidates, if there are any.
fn narrow(candidates: &mut Vec<usize>, is_preferred: impl Fn(usize) -> bool) {
    if candidates.iter().any(|&position| is_preferred(position)) {
        candidates.retain(|&position| is_preferred(position));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use tightknit_topology::Topology;

    use super::super::offers::tests::{GPU, node};
    use super::super::offers::{MigStrategy, Resource, Sharing};
    use super::*;
    use crate::node::devices::Devices;

    /// Gives containers of these sizes their ids, one after another, as the kubelet would. Returns
    /// the devices of each.
    fn hand_out(sharing: &Sharing, devices: &Devices, sizes: &[usize]) -> Vec<Option<Vec<usize>>> {
        let offer = sharing.offer(&Resource::of_gpus(GPU), devices);
        let mut available =
            Vec::from_iter(offer.devices.iter().flat_map(|each| offer.ids_of(each)));
        let hand_out_one = |&size: &usize| {
            let packing = Packing::new(&offer, &devices.solver, sharing.spreads_replicas);
            let ids = packing.choose(size, &available, &[])?;
            let before = available.len();
            available.retain(|id| !ids.contains(id));
            assert_eq!(before - available.len(), size);
            let mut positions = Vec::from_iter(ids.iter().filter_map(|id| offer.position_of(id)));
            positions.sort_unstable();
            Some(positions)
        };
        sizes.iter().map(hand_out_one).collect()
    }

    fn time_sliced(replicas: usize) -> Sharing {
        Sharing { replicas: [(GPU.into(), replicas)].into(), ..Sharing::default() }
    }

    fn mesh() -> Devices {
        Devices::new(Topology::simulated_mesh(), Vec::new())
    }

    #[test]
    fn replicas_fill_one_gpu_before_the_next_unless_they_are_spread() {
        let packed = hand_out(&time_sliced(3), &mesh(), &[1; 4]);
        assert!(packed[0] == packed[1] && packed[1] == packed[2] && packed[2] != packed[3]);

        let spread = Sharing { spreads_replicas: true, ..time_sliced(3) };
        assert_eq!(hand_out(&spread, &mesh(), &[1; 3]), [0, 1, 2].map(|gpu| Some(vec![gpu])));
    }

    #[test]
    fn several_replicas_lie_on_the_cheapest_set_of_gpus() {
        let devices = mesh();
        let cheapest = devices.solver.place(&Request::new(2, GpuSet::first(8))).unwrap().gpus;
        assert_eq!(hand_out(&time_sliced(2), &devices, &[2]), [Some(cheapest.iter().collect())]);
    }

    #[test]
    fn healthy_instances_fill_the_fullest_gpu_first() {
        let mut devices = node(false, &[&["1g.10gb"; 3], &["1g.10gb"; 3]]);
        devices.mig_faults.insert("MIG-10".into(), "Xid 94".into());
        let single = Sharing { mig_strategy: MigStrategy::Single, ..Sharing::default() };
        let expected = [Some(vec![4]), Some(vec![0, 5]), None];
        assert_eq!(hand_out(&single, &devices, &[1, 2, 3]), expected);
    }

    proptest! {
        #![proptest_config(crate::seeded(32))]

        #[test]
        fn a_container_gets_replicas_exactly_while_enough_are_left(
            replicas in 2usize..5,
            spreads_replicas: bool,
            sizes in prop::collection::vec(1usize..10, 0..12),
        ) {
            let sharing = Sharing { spreads_replicas, ..time_sliced(replicas) };
            let mut left = 8 * replicas;
            for (size, given) in sizes.iter().zip(hand_out(&sharing, &mesh(), &sizes)) {
                prop_assert_eq!(given.is_some(), *size <= left);
                left -= given.map_or(0, |devices| devices.len());
            }
        }
    }
}
