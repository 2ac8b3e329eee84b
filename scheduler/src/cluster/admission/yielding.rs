//! Whether the tests of a measurement keep a request from being granted.

use super::limits::{Limit, Limits};
use super::view::AdmissionView;
use crate::cluster::model::{Allocation, Node, State};
use crate::cluster::placement::Access;

impl AdmissionView<'_> {
    /// Whether a request is within its limits, and would fit a container on a node once that is
    /// idle.
    pub fn could_use(&self, request: &Allocation, node: &Node) -> bool {
        let query = self.query_of(request);
        query.node.as_ref().is_none_or(|wanted| *wanted == node.name)
            && query.least_on_one_node().could_use(node)
            && Limits::new(self).check(&self.entry_of(request)).is_ok()
    }

    /// Whether a test counts under a limit that a request would pass.
    pub fn fills_limit_of(&self, test: &Allocation, request: &Allocation) -> bool {
        let limits = Limits::new(self);
        let Err(excess) = limits.check(&self.entry_of(request)) else { return false };
        let is_passed = |limit: Limit| limit == excess.limit;
        test.state == State::Granted && limits.on(&self.entry_of(test)).any(is_passed)
    }

    /// The tests without which a refused request might be granted.
    pub fn tests_in_the_way<'t>(
        &self,
        request: &Allocation,
        tests: &[&'t Allocation],
    ) -> Vec<&'t Allocation> {
        let tests = tests.iter().copied();
        if Limits::new(self).check(&self.entry_of(request)).is_err() {
            return tests.filter(|test| self.fills_limit_of(test, request)).collect();
        }

        // Counting containers may overrate the room, since it knows nothing of levels and models.
        let query = self.query_of(request);
        let least = query.least_on_one_node();
        let once_idle = self.inventory.survey(&query, &least, Access::Eventually);
        let mut room = self.inventory.survey(&query, &least, Access::INCLUDING_RESERVED).room();
        let mut in_the_way = Vec::new();
        for test in tests {
            let nodes = test.spec.one_on_each.iter().filter_map(|name| self.inventory.id(name));
            let room_of_test: usize = nodes.map(|id| once_idle.room_on(id)).sum();
            if room_of_test > 0 {
                room += room_of_test;
                in_the_way.push(test);
            }
        }
        if room < query.containers { Vec::new() } else { in_the_way }
    }
}
