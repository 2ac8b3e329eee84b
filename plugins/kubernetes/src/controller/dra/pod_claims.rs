//! One pod with the original and the copies of its claim for GPUs.

use std::sync::Arc;

use tightknit_scheduler::GpuSet;

use crate::controller::cache::dra::{Claim, Pin};
use crate::controller::cache::{Cache, Pod};

#[derive(Clone)]
pub struct PodClaims {
    pub pod: Arc<Pod>,
    /// The claims that were made for the entry with the GPUs. Copies come last, oldest first.
    pub claims: Vec<Arc<Claim>>,
    /// The node that the service has granted to the pod.
    pub granted_node: Option<String>,
    /// The GPUs that the service has booked there.
    pub booked_gpus: GpuSet,
}

impl PodClaims {
    pub fn of(cache: &Cache, pod: &Arc<Pod>) -> Self {
        let target = pod.gpu_need().and_then(|need| need.target.as_ref().ok());
        let copy = cache.dra.claims_of(&pod.uid).find(|claim| claim.pin.is_some());
        let entry = target.map(|it| it.entry.as_str()).or_else(|| copy?.entry());
        let mut claims: Vec<Arc<Claim>> = cache.dra.claims_of(&pod.uid).cloned().collect();
        claims.retain(|claim| entry.is_some() && claim.entry() == entry);
        claims.sort_by_key(|claim| claim.pin.as_ref().map(|pin| pin.attempt));
        Self {
            pod: Arc::clone(pod),
            claims,
            granted_node: cache.granted_nodes.get(&pod.uid).cloned(),
            booked_gpus: cache.dra.booked_gpus.get(&pod.uid).copied().unwrap_or_default(),
        }
    }

    pub fn original(&self) -> Option<&Arc<Claim>> {
        self.claims.iter().find(|claim| claim.pin.is_none())
    }

    pub fn newest_copy(&self) -> Option<&Arc<Claim>> {
        self.claims.last().filter(|claim| claim.pin.is_some())
    }

    pub fn newest_pin(&self) -> Option<&Pin> {
        self.newest_copy()?.pin.as_ref()
    }

    /// Whether the pod's status names this claim.
    pub fn is_current(&self, claim: &Claim) -> bool {
        self.pod.claims.iter().any(|entry| entry.claim.as_ref() == Some(&claim.name))
    }

    /// The claim that kube-scheduler has allocated. If there are two, the current one.
    pub fn allocated(&self) -> Option<&Arc<Claim>> {
        let allocated = self.claims.iter().filter(|claim| claim.is_allocated);
        allocated.max_by_key(|claim| self.is_current(claim))
    }

    /// The GPUs of a pin, if its node still publishes them, and they are healthy and unallocated.
    pub fn gpus_if_available(&self, cache: &Cache, pin: &Pin) -> Option<GpuSet> {
        if self.granted_node.as_ref().is_some_and(|granted| *granted != pin.node) {
            return None;
        }
        cache.kube_node(&pin.node)?;
        let node = cache.dra.nodes.get(&pin.node)?;
        let mut gpus = node.devices.untainted_gpus(&pin.uuids) - node.allocated;
        if let Some(service) = cache.service_node(&pin.node) {
            gpus -= service.faulty_gpus();
        }
        (gpus.len() == pin.uuids.len()).then_some(gpus)
    }
}
