//! The part of the cache that only `--dra` fills: claims, classes, and NVIDIA's devices.

mod claim;
mod devices;
mod selectors;
#[cfg(test)]
pub mod tests;
mod verdict;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use tightknit_scheduler::GpuSet;

pub use claim::{Claim, Pin, PodClaim, attempt_of_copy, name_of_copy};
pub use devices::{GpuId, NodeDevices, Slice};
pub use selectors::Selectors;
pub use verdict::{GpuNeed, PinTarget, Verdict};

#[derive(Default)]
pub struct DraCache {
    /// By `namespace/name`.
    pub claims: FxHashMap<String, Arc<Claim>>,
    /// The selectors of each DeviceClass.
    pub classes: BTreeMap<String, Vec<String>>,
    /// By the slice's name.
    pub slices: FxHashMap<String, Slice>,
    /// The nodes whose devices are wholly published, by name.
    pub nodes: BTreeMap<String, DraNode>,
    /// The GPUs that the service has booked for each pod with a grant, by the pod's UID.
    pub booked_gpus: FxHashMap<String, GpuSet>,
    /// The UIDs of the active pods that have claims and no [`Verdict`] yet.
    pub unjudged_pods: FxHashSet<String>,
    /// The UIDs of the pods that have a copy, and have changed or whose claims have.
    pub changed_pods: FxHashSet<String>,
    /// The keys of the claims that were made for each pod, by the pod's UID.
    claims_by_owner: FxHashMap<String, BTreeSet<String>>,
    /// By name. NVIDIA's driver has one pool for each node.
    pools: FxHashMap<String, Pool>,
    pool_of_node: FxHashMap<String, String>,
    gpu_ids: FxHashMap<String, Vec<GpuId>>,
}

#[derive(Clone)]
pub struct DraNode {
    pub devices: Arc<NodeDevices>,
    /// The GPUs that kube-scheduler has allocated to any claim, wholly or in part.
    pub allocated: GpuSet,
}

#[derive(Default)]
struct Pool {
    /// The node that the pool is entered under, if any.
    node: Option<String>,
    slices: BTreeSet<String>,
    /// The names of the allocated devices, by the claim's key.
    allocations: FxHashMap<String, Vec<String>>,
}

impl DraCache {
    /// The claims that were made for a pod: by Kubernetes from templates, or by us as copies.
    pub fn claims_of(&self, pod_uid: &str) -> impl Iterator<Item = &Arc<Claim>> {
        let keys = self.claims_by_owner.get(pod_uid).into_iter().flatten();
        keys.filter_map(|key| self.claims.get(key))
    }

    pub fn mark_changed(&mut self, pod_uid: &str) {
        if self.claims_of(pod_uid).any(|claim| claim.pin.is_some()) {
            self.changed_pods.insert(pod_uid.into());
        }
    }

    /// Sets or removes a claim.
    pub fn set_claim(&mut self, key: &str, claim: Option<Claim>) {
        let mut changed_pools = BTreeSet::new();
        if let Some(old) = self.claims.remove(key) {
            for device in &old.held_devices {
                self.pools.entry(device.pool.clone()).or_default().allocations.remove(key);
                changed_pools.insert(device.pool.clone());
            }
            if let Some(owner) = &old.owner {
                self.remove_from_owner(owner, key);
            }
        }
        if let Some(claim) = claim {
            for device in &claim.held_devices {
                let pool = self.pools.entry(device.pool.clone()).or_default();
                pool.allocations.entry(key.into()).or_default().push(device.name.clone());
                changed_pools.insert(device.pool.clone());
            }
            let owner = claim.owner.clone();
            self.claims.insert(key.into(), Arc::new(claim));
            if let Some(owner) = owner {
                self.claims_by_owner.entry(owner.clone()).or_default().insert(key.into());
                self.mark_changed(&owner);
            }
        }
        for pool in changed_pools {
            self.update_allocated(&pool);
        }
    }

    fn remove_from_owner(&mut self, owner: &str, key: &str) {
        let Some(keys) = self.claims_by_owner.get_mut(owner) else { return };
        keys.remove(key);
        if keys.is_empty() {
            self.claims_by_owner.remove(owner);
        }
    }

    /// Sets or removes a slice.
    pub fn set_slice(&mut self, name: &str, slice: Option<Slice>) {
        if self.slices.get(name) == slice.as_ref() {
            return;
        }
        let mut changed_pools = BTreeSet::new();
        if let Some(old) = self.slices.remove(name) {
            self.pools.entry(old.pool.clone()).or_default().slices.remove(name);
            changed_pools.insert(old.pool);
        }
        if let Some(slice) = slice {
            self.pools.entry(slice.pool.clone()).or_default().slices.insert(name.into());
            changed_pools.insert(slice.pool.clone());
            self.slices.insert(name.into(), slice);
        }
        for pool in changed_pools {
            self.update_devices(&pool);
        }
    }

    /// Sets or removes the GPUs that a node has at the service.
    pub fn set_gpu_ids(&mut self, node: &str, ids: Option<Vec<GpuId>>) {
        match ids {
            Some(ids) => self.gpu_ids.insert(node.into(), ids),
            None => self.gpu_ids.remove(node),
        };
        if let Some(pool) = self.pool_of_node.get(node).cloned() {
            self.update_devices(&pool);
        }
    }

    fn update_devices(&mut self, pool_name: &str) {
        let Some(pool) = self.pools.get_mut(pool_name) else { return };
        if let Some(node) = pool.node.take() {
            self.nodes.remove(&node);
            self.pool_of_node.remove(&node);
        }
        let slices: Vec<&Slice> = pool.slices.iter().filter_map(|it| self.slices.get(it)).collect();
        if let Some(Slice { node, .. }) = slices.first() {
            let ids = self.gpu_ids.get(node).map_or(&[][..], Vec::as_slice);
            if let Some(devices) = NodeDevices::of(&slices, ids) {
                let entry = DraNode { devices: Arc::new(devices), allocated: GpuSet::EMPTY };
                self.nodes.insert(node.clone(), entry);
                self.pool_of_node.insert(node.clone(), pool_name.into());
                pool.node = Some(node.clone());
            }
        }
        self.update_allocated(pool_name);
    }

    fn update_allocated(&mut self, pool_name: &str) {
        let Some(pool) = self.pools.get(pool_name) else { return };
        if let Some(node) = pool.node.as_ref().and_then(|name| self.nodes.get_mut(name)) {
            node.allocated = node.devices.gpus_of_devices(pool.allocations.values().flatten());
        }
        if pool.slices.is_empty() && pool.allocations.is_empty() {
            self.pools.remove(pool_name);
        }
    }
}
