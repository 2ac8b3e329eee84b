//! All gangs that have an allocation, kept in step with the service.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};
use tightknit_client::shared::all_pages;
use tightknit_client::{self as wire, Allocation, Client, State};
use tightknit_scheduler::GpuSet;

use super::autoscaling::Demand;
use super::state::Gang;
use crate::controller::cache::gpu_set;
use crate::controller::context::Context;

/// How often a queued allocation is read again. Its reason for waiting changes without an event.
const QUEUED_REREAD_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct GangTable {
    /// By the allocation's id.
    by_id: BTreeMap<String, Gang>,
    /// Whether the table has every allocation for pods. Otherwise a pod that has an allocation
    /// could be asked for twice.
    is_complete: bool,
}

impl GangTable {
    /// Reads again the allocations that may have changed.
    pub async fn refresh(&mut self, context: &Context) -> Result<(), wire::Error> {
        for id in self.ids_to_read(context).await? {
            let wanted = id.clone();
            match context.call_service(move |service| service.allocation(&wanted)).await {
                Ok(allocation) => self.update(id, allocation),
                // The service has lost its state. Running pods are left to run.
                Err(wire::Error::Refused(problem)) if problem.status == 404 => {
                    self.by_id.remove(&id);
                }
                Err(error) => return Err(error),
            }
        }
        self.is_complete = true;
        Ok(())
    }

    async fn ids_to_read(&self, context: &Context) -> Result<BTreeSet<String>, wire::Error> {
        let stale = std::mem::take(&mut *context.stale_allocations());
        if stale.all || !self.is_complete {
            let mut ids = context.call_service(list_ids_of_gangs).await?;
            ids.extend(self.by_id.keys().cloned());
            return Ok(ids);
        }
        let mut ids = stale.ids;
        // Only we create allocations for pods, so an unknown id is none of those.
        ids.retain(|id| self.by_id.contains_key(id));
        for (id, gang) in &self.by_id {
            let is_queued = gang.allocation.state == State::Queued;
            if is_queued && gang.read_at.elapsed() > QUEUED_REREAD_INTERVAL {
                ids.insert(id.clone());
            }
        }
        Ok(ids)
    }

    fn update(&mut self, id: String, allocation: Allocation) {
        if let Some(gang) = self.by_id.get_mut(&id) {
            gang.set_allocation(allocation);
        } else {
            self.by_id.insert(id, Gang::new(allocation));
        }
    }

    /// Has the next [`GangTable::refresh`] list all allocations.
    pub fn invalidate(&mut self) {
        self.is_complete = false;
    }

    /// The gang that has this allocation. It is added if the table lacks it.
    pub fn get_or_insert(&mut self, allocation: Allocation) -> &mut Gang {
        self.by_id.entry(allocation.id.clone()).or_insert_with(|| Gang::new(allocation))
    }

    pub fn insert(&mut self, gang: Gang) {
        self.by_id.insert(gang.allocation.id.clone(), gang);
    }

    pub fn remove(&mut self, id: &str) -> Option<Gang> {
        self.by_id.remove(id)
    }

    /// The allocations' ids: first those that do not wait, and then the queued ones by position.
    pub fn ids_in_queue_order(&self) -> Vec<String> {
        let mut gangs: Vec<&Gang> = self.by_id.values().collect();
        gangs.sort_by_key(|gang| gang.allocation.position);
        gangs.iter().map(|gang| gang.allocation.id.clone()).collect()
    }

    /// The gangs whose allocations are in this state. Queued ones are in the order of service.
    pub fn demands(&self, state: State) -> Vec<Demand> {
        let mut allocations: Vec<_> = self.by_id.values().map(|gang| &gang.allocation).collect();
        allocations.retain(|allocation| allocation.state == state);
        allocations.sort_by_key(|allocation| allocation.position);
        allocations.into_iter().map(Demand::of_allocation).collect()
    }

    /// The granted node of each pod that has one, by the pod's UID.
    pub fn granted_nodes(&self) -> FxHashMap<String, String> {
        let mut nodes = FxHashMap::default();
        for Gang { allocation, .. } in self.by_id.values() {
            for (pod, container) in allocation.pods.iter().zip(&allocation.containers) {
                nodes.insert(pod.uid.clone(), container.node.clone());
            }
        }
        nodes
    }

    /// The GPUs that are booked for each pod with a grant, by the pod's UID.
    pub fn booked_gpus(&self) -> FxHashMap<String, GpuSet> {
        let mut gpus = FxHashMap::default();
        for Gang { allocation, .. } in self.by_id.values() {
            for (pod, container) in allocation.pods.iter().zip(&allocation.containers) {
                gpus.insert(pod.uid.clone(), gpu_set(&container.gpus));
            }
        }
        gpus
    }

    /// The UIDs of all pods that have an allocation.
    pub fn member_uids(&self) -> FxHashSet<&str> {
        let pods = self.by_id.values().flat_map(|gang| &gang.allocation.pods);
        pods.map(|pod| pod.uid.as_str()).collect()
    }
}

fn list_ids_of_gangs(service: &Client) -> Result<BTreeSet<String>, wire::Error> {
    let all = all_pages(|cursor| service.allocations(cursor).map(|page| (page.items, page.next)))?;
    let of_pods = all.into_iter().filter(|allocation| !allocation.pods.is_empty());
    Ok(of_pods.map(|allocation| allocation.id).collect())
}
