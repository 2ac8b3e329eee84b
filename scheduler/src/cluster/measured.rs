//! The cluster's side of measuring: taking in a node's figures, and telling when tests must yield.

use std::sync::Arc;
use std::time::Duration;

use super::event::Event;
use super::explain::NeverFits;
use super::model::{
    Allocation, AllocationId, AllocationSpec, Measured, Measurement, NodeName, Refusal,
};
use super::placement::Access;
use super::state::Cluster;

impl Cluster {
    pub(super) fn record_measurement(
        &self,
        name: NodeName,
        measurement: Arc<Measurement>,
    ) -> Result<Vec<Event>, Refusal> {
        let node = self.inventory.get(&name).ok_or(Refusal::UnknownNode)?;
        if node.measured.record.as_ref() == Some(&measurement) {
            return Ok(Vec::new());
        }
        Ok(vec![Event::Measurement(name, measurement)])
    }

    /// Most measurements change neither a verdict nor a weight, and so leave the index alone.
    pub(super) fn set_measurement(&mut self, name: NodeName, measurement: Arc<Measurement>) {
        let Some(id) = self.inventory.id(&name) else { return };
        let topology = Arc::clone(&self.inventory[id].topology);
        let weights = |measured: &Measured| {
            Vec::from_iter(measured.laid_over(&topology).links().map(|(.., link)| link.weight()))
        };
        let old = &self.inventory[id].measured;
        let new = Measured::new(Some(Arc::clone(&measurement)), &topology);
        let bears_on_placement = old.slow_links != new.slow_links || weights(old) != weights(&new);

        self.inventory.update(id, |node| node.measured.replace_record(measurement));
        if bears_on_placement {
            self.plan_editor().drop_plans_on(id);
            self.inventory.register(name, topology);
        }
    }

    /// Whether a queued allocation is within its limits, and has a use for a node once that is
    /// idle.
    pub fn could_use(&self, queued: &Allocation, node: &NodeName, now: Duration) -> bool {
        let Some(node) = self.inventory.get(node) else { return false };
        self.admission_view(now).could_use(queued, node)
    }

    /// Whether a queued allocation is over a limit under which a test counts.
    pub fn fills_limit_of(&self, test: &Allocation, queued: &Allocation, now: Duration) -> bool {
        self.admission_view(now).fills_limit_of(test, queued)
    }

    /// Those of the `tests` that keep a refused request from being granted. There are none if it
    /// would be refused without them too, as far as a quick count shows.
    pub fn tests_in_the_way<'a>(
        &self,
        refused: AllocationSpec,
        tests: &[&'a Allocation],
        now: Duration,
    ) -> Vec<&'a Allocation> {
        let Ok(spec) = self.quotas.accept_request(refused, &self.inventory) else {
            return Vec::new();
        };
        let no_id = AllocationId::from(String::new());
        let request = Allocation::queued(no_id, self.next_sequence(), spec, now);
        let view = self.admission_view(now);
        if NeverFits::of(&view, &request, Access::Eventually).is_some() {
            return Vec::new();
        }
        view.tests_in_the_way(&request, tests)
    }
}
