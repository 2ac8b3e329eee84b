//! The commands that replace the domains or the queues.

use std::sync::Arc;
use std::time::Duration;

use tightknit_topology::Domains;

use crate::cluster::admission::Quotas;
use crate::cluster::event::Event;
use crate::cluster::model::{MAX_DOMAIN_DEPTH, Queues, Refusal};
use crate::cluster::placement::{ClusterSize, nests_too_deep};
use crate::cluster::state::Cluster;

impl Cluster {
    pub(super) fn replace_domains(
        &self,
        domains: Option<Arc<Domains>>,
    ) -> Result<Vec<Event>, Refusal> {
        if domains.as_deref().is_some_and(nests_too_deep) {
            return Err(Refusal::Invalid(format!(
                "the domains nest over {MAX_DOMAIN_DEPTH} deep, which is the limit"
            )));
        }
        if self.domains() == domains.as_ref() {
            return Ok(Vec::new());
        }
        Ok(vec![Event::Domains(domains)])
    }

    pub(super) fn replace_queues(
        &self,
        queues: Arc<Queues>,
        now: Duration,
    ) -> Result<Vec<Event>, Refusal> {
        if self.quotas.settings == queues {
            return Ok(Vec::new());
        }
        let new_quotas = Quotas::new(Arc::clone(&queues), ClusterSize::default());
        for allocation in self.live_from(0) {
            if new_quotas.find(&allocation.spec).is_none() {
                let queue = allocation.spec.queue_name().into();
                return Err(Refusal::QueueInUse { queue, allocation: allocation.id.clone() });
            }
        }
        // New queues start with empty accounts, so the usage so far follows them as records.
        let usage = self.quotas.usage_records_for(&new_quotas, now);
        let mut events = vec![Event::Queues(queues)];
        events.extend(usage.into_iter().map(Event::recent_usage));
        Ok(events)
    }
}
