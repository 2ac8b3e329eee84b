//! Compares what the pending queue and the plan remember with what a plain scan finds.

use super::limits::Limits;
use super::view::AdmissionView;
use crate::cluster::model::{Allocation, State};
use crate::cluster::placement::Access;

impl<'a> AdmissionView<'a> {
    /// Audits each pending allocation. The scheduling cycle must have run to its end.
    pub fn audit(&self) -> Result<(), String> {
        let queued = self.allocations.live_from(0).filter(|live| live.state == State::Queued);
        for allocation in queued {
            let audit = self.audit_pending(allocation);
            audit.map_err(|problem| format!("allocation {}: {problem}", allocation.id))?;
        }
        for node in self.inventory.nodes() {
            let is_listed = |holder| self.plan.reservation_of(holder).is_some();
            let reserved = node.gpus.reserved | node.parts.instances.reserved;
            let is_unreserved = reserved.is_empty() && node.parts.reserved.is_none();
            if !node.reserved_for.map_or(is_unreserved, is_listed) {
                return Err(format!("node {} and its reservation disagree", node.name));
            }
        }
        Ok(())
    }

    fn audit_pending(&self, allocation: &'a Allocation) -> Result<(), String> {
        let entry = self.entry_of(allocation);
        let (cohort, filed) = self.pending.find(allocation.sequence);
        let cohort = self.pending.cohort(cohort);
        let class = self.pending.class_of(cohort);
        if filed.key != entry.key {
            return Err("it is filed out of order".into());
        }

        let may_use = |holder| self.may_use_reservation(&entry, holder);
        for access in [Access::Now(&may_use), Access::Eventually, Access::EmptyCluster] {
            self.inventory.audit(&self.query_of(allocation), access)?;
        }
        if class.can_ever_fit != self.inventory.fits(&class.query, Access::Eventually) {
            return Err("its class is wrong about whether it can ever fit".into());
        }

        let could_go = !cohort.key.is_nominated
            && Limits::new(self).check(&entry).is_ok()
            && self.grant_in_turn(allocation, &entry).is_some();
        if could_go {
            return Err("it waits, though it fits and is within its limits".into());
        }
        Ok(())
    }
}
