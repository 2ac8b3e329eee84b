//! All nodes, grouped for one horizon.

use super::change_log::ChangeLog;
use super::grouping::{Grouping, Membership};

use crate::cluster::model::{NodeId, NodeName};
use crate::cluster::placement::access::Access;

/// Whether the jobs on a node count.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::cluster::placement) enum Horizon {
    Now,
    /// Only what outlasts the jobs counts, so a grant or a release changes nothing.
    Lasting,
}

impl Horizon {
    pub fn of(access: Access) -> Self {
        if access.is_immediate() { Self::Now } else { Self::Lasting }
    }
}

#[derive(Debug, Default)]
pub(in crate::cluster::placement) struct Layer {
    pub grouping: Grouping,
    /// By node id.
    memberships: Vec<Option<Membership>>,
    pub(super) log: ChangeLog,
}

impl Layer {
    pub fn membership(&self, id: NodeId) -> Option<Membership> {
        *self.memberships.get(id.index())?
    }

    /// Adds a node to the group of its new membership, or moves it there.
    pub(super) fn put<'a>(
        &mut self,
        id: NodeId,
        new: Membership,
        name_of: impl Fn(NodeId) -> &'a NodeName,
    ) {
        if self.memberships.len() <= id.index() {
            self.memberships.resize(id.index() + 1, None);
        }

        match self.memberships[id.index()].replace(new) {
            Some(old) if old == new => return,
            Some(old) => self.grouping.remove(id, old),
            None => {}
        }
        self.grouping.insert(id, new, name_of);
        self.log_change(id);
    }

    pub(super) fn remove(&mut self, id: NodeId) {
        if let Some(old) = self.memberships[id.index()].take() {
            self.grouping.remove(id, old);
            self.log_change(id);
        }
    }

    pub(super) fn log_change(&mut self, id: NodeId) {
        self.log.push(id);
    }
}
