//! The commands that make an allocation, or keep one up to date.

use std::sync::Arc;
use std::time::Duration;

use crate::cluster::event::Event;
use crate::cluster::explain::{NeverFits, Rejection};
use crate::cluster::model::{
    Allocation, AllocationId, AllocationSpec, MAX_PENDING, NodeFilter, Refusal, State,
};
use crate::cluster::placement::Access;
use crate::cluster::state::Cluster;

impl Cluster {
    pub(super) fn allocate(
        &self,
        id: AllocationId,
        spec: AllocationSpec,
        now: Duration,
    ) -> Result<Vec<Event>, Refusal> {
        // 1. Check the request.
        spec.check()?;
        let spec = self.quotas.accept_request(spec, &self.inventory)?;
        if spec.node.as_ref().is_some_and(|node| !self.has_node(node)) {
            return Err(Refusal::UnknownNode);
        }
        if self.allocations.get(&id).is_some() {
            return Err(Refusal::IdTaken(id));
        }

        // 2. Grant the request, if it is within its limits and fits.
        let newcomer = Allocation::queued(id, self.next_sequence(), spec, now);
        let view = self.admission_view(now);
        if let Some(granted) = view.grant_newcomer(&newcomer) {
            return Ok(Event::of_grant(granted, now));
        }

        // 3. Refuse the request, if it does not wait or waiting would not help.
        if !newcomer.spec.wait {
            return Err(Rejection::of(&view, &newcomer).into());
        }
        if let Some(reason) = NeverFits::of(&view, &newcomer, Access::EmptyCluster) {
            return Err(reason.into());
        }
        if self.pending.len() >= MAX_PENDING {
            return Err(Refusal::TooManyWaiting);
        }

        // 4. Queue the request. The scheduling cycle takes it from here.
        Ok(vec![Event::Allocation(newcomer)])
    }

    pub(super) fn replace_node_filter(
        &self,
        id: &AllocationId,
        filter: Arc<NodeFilter>,
    ) -> Result<Vec<Event>, Refusal> {
        let mut allocation = self.allocation(id).ok_or(Refusal::UnknownAllocation)?.clone();
        let Some(gang) = &mut allocation.spec.external_gang else {
            return Err(Refusal::not_an_external_gang(id));
        };
        if allocation.state != State::Queued || gang.node_filter == filter {
            return Ok(Vec::new());
        }
        gang.node_filter = filter;
        Ok(vec![Event::Allocation(allocation)])
    }

    pub(super) fn set_priority(
        &self,
        id: &AllocationId,
        priority: i32,
    ) -> Result<Vec<Event>, Refusal> {
        let mut allocation = self.allocation(id).ok_or(Refusal::UnknownAllocation)?.clone();
        let is_live = matches!(allocation.state, State::Queued | State::Granted);
        if !is_live || allocation.spec.priority == priority {
            return Ok(Vec::new());
        }
        allocation.spec.priority = priority;
        self.check_priority(&allocation.spec)?;
        Ok(vec![Event::Allocation(allocation)])
    }

    /// Checks a spec's priority against the limit of its queue.
    pub fn check_priority(&self, spec: &AllocationSpec) -> Result<(), Refusal> {
        self.quotas.check_priority(self.quotas.named_queue(spec)?, spec.priority)
    }

    pub(super) fn renew(&self, id: AllocationId, now: Duration) -> Result<Vec<Event>, Refusal> {
        let allocation = self.allocation(&id).ok_or(Refusal::UnknownAllocation)?;
        if allocation.state != State::Granted {
            return Err(Refusal::NotGranted(id, allocation.state));
        }
        Ok(Event::lease(allocation, now).into_iter().collect())
    }
}
