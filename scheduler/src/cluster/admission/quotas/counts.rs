//! Counts what the queues hold and wait for. A change costs a few steps for each queue on one path.

use super::models::held_on_nodes;
use super::order::FairShare;
use super::queue::UserCounts;
use super::{Queue, QueueId, Quotas, User};
use crate::cluster::model::{Allocation, AllocationSpec, State};
use crate::cluster::placement::Inventory;

#[derive(Clone, Copy)]
pub(super) enum Direction {
    Add,
    Remove,
}

impl Direction {
    fn apply(self, count: &mut usize, amount: usize) {
        *count = match self {
            Self::Add => count.saturating_add(amount),
            Self::Remove => count.saturating_sub(amount),
        };
    }
}

impl Quotas {
    /// Counts an allocation's record, in any state. The inventory tells the models of its GPUs.
    pub fn add_allocation(&mut self, allocation: &Allocation, inventory: &Inventory) {
        self.count_allocation(allocation, Direction::Add);
        if !allocation.held_containers().is_empty() {
            self.charge_models(allocation, held_on_nodes(allocation, inventory));
        }
    }

    /// Takes back a record that is replaced or forgotten.
    pub fn remove_allocation(&mut self, allocation: &Allocation) {
        self.count_allocation(allocation, Direction::Remove);
        self.refund_models(allocation);
    }

    pub fn add_nomination(&mut self, spec: &AllocationSpec) {
        self.count_nomination(spec, Direction::Add);
    }

    pub fn remove_nomination(&mut self, spec: &AllocationSpec) {
        self.count_nomination(spec, Direction::Remove);
    }

    fn count_allocation(&mut self, allocation: &Allocation, direction: Direction) {
        self.count_usage(allocation, direction);
        let spec = &allocation.spec;
        let charge = spec.charge();
        match allocation.state {
            State::Released => {}
            State::Queued => {
                direction.apply(&mut self.waiting, 1);
                self.update_path(self.queue_of(spec), |queue| {
                    direction.apply(&mut queue.status.waiting, 1);
                    direction.apply(&mut queue.waiting, charge);
                    direction.apply(&mut queue.waiting_milligpus, spec.milligpus());
                });
            }
            State::Granted | State::Expired | State::Preempted => {
                let id = self.queue_of(spec);
                self.update_path(id, |queue| {
                    direction.apply(&mut queue.held, charge);
                    direction.apply(&mut queue.status.held_milligpus, spec.milligpus());
                    match direction {
                        Direction::Add => queue.status.held_amounts += spec.total_amounts(),
                        Direction::Remove => queue.status.held_amounts -= spec.total_amounts(),
                    }
                    if allocation.is_leaving() {
                        direction.apply(&mut queue.leaving, charge);
                    }
                });
                let leaf = &mut self.queues[id];
                leaf.update_user(&spec.user, |user| direction.apply(&mut user.held, charge));
                match direction {
                    Direction::Add => leaf.priorities.insert(spec.priority),
                    Direction::Remove => leaf.priorities.remove(spec.priority),
                }
            }
        }
    }

    fn count_nomination(&mut self, spec: &AllocationSpec, direction: Direction) {
        let id = self.queue_of(spec);
        let charge = spec.charge();
        self.update_path(id, |queue| direction.apply(&mut queue.nominated, charge));
        self.queues[id]
            .update_user(&spec.user, |user| direction.apply(&mut user.nominated, charge));
    }

    /// Changes the counts of a queue and of all queues around it.
    fn update_path(&mut self, id: QueueId, change: impl Fn(&mut Queue)) {
        for depth in 0..self.queues[id].path.len() {
            let on_path = self.queues[id].path[depth];
            change(&mut self.queues[on_path]);
            self.refresh(on_path);
        }
    }

    /// Follows a change to a queue's counts, its quota or its recent usage.
    pub(super) fn refresh(&mut self, id: QueueId) {
        let queue = &mut self.queues[id];
        queue.version += 1;
        queue.update_status();
        queue.fair_share = FairShare::of(queue, self.size);
        self.review_contender(id);
    }
}

impl Queue {
    fn update_user(&mut self, user: &User, change: impl FnOnce(&mut UserCounts)) {
        if self.quota.user_limit.is_none() {
            return;
        }
        let counts = self.by_user.entry(user.clone()).or_default();
        change(counts);
        if *counts == UserCounts::default() {
            self.by_user.remove(user);
        }
    }
}
