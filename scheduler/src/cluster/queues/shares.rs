//! What each queue may have in a cluster of today's size, and what it has.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::ops::Index;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::settings::{self, Amount, DEFAULT_QUEUE, MAX_DEPTH, Queues};
use crate::cluster::names::listed;
use crate::cluster::placing::count_down;
use crate::cluster::{Allocation, AllocationSpec, Refusal, State};

pub(crate) type QueueId = usize;
pub(crate) type User = Option<Arc<str>>;

/// A queue as it stands. Amounts are GPUs, and include those of the queues in it.
#[derive(Debug, Clone, Default)]
pub struct QueueStatus {
    /// Its name.
    pub name: Arc<str>,
    /// The queue that it is in.
    pub parent: Option<Arc<str>>,
    /// Whether it holds allocations, and not queues.
    pub is_leaf: bool,
    /// What it can always get back.
    pub guaranteed: usize,
    /// The most that it may hold.
    pub maximum: usize,
    /// The most that one user may hold in it.
    pub user_limit: Option<usize>,
    /// Whether its allocations can be preempted.
    pub preemptible: bool,
    /// What its allocations hold.
    pub held: usize,
    /// What its waiting allocations ask for.
    pub waiting_gpus: usize,
    /// How many allocations wait in it.
    pub waiting: usize,
}

#[derive(Debug, Default)]
pub(crate) struct Queue {
    pub status: QueueStatus,
    /// From the top of the tree down to itself.
    pub path: SmallVec<[QueueId; MAX_DEPTH]>,
    /// Those on its path whose maximum is below that of the queue around them, innermost first.
    pub limited: SmallVec<[QueueId; MAX_DEPTH]>,
    /// Rises with each change to what it holds or who waits in it.
    pub version: u64,
    /// What preemption is clearing for it.
    pub promised: usize,
    /// What it holds under notice.
    pub leaving: usize,
    /// What each user holds or is promised.
    users: FxHashMap<User, usize>,
    /// How many of the allocations that hold GPUs have each priority.
    priorities: BTreeMap<i32, usize>,
    standing: u64,
}

impl Queue {
    /// What counts against its maximum.
    pub fn used(&self) -> usize {
        self.status.held + self.promised
    }

    /// What it will hold once the notices have been followed.
    pub fn staying(&self) -> usize {
        self.used() - self.leaving
    }

    pub fn used_by(&self, user: &User) -> usize {
        self.users.get(user).copied().unwrap_or(0)
    }

    pub fn lowest_priority(&self) -> Option<i32> {
        self.priorities.first_key_value().map(|(&priority, _)| priority)
    }

    /// Queues under their guarantee go first. Those without one are ranked as if it were one GPU.
    fn rank(&mut self) {
        self.version += 1;
        let (used, guaranteed) = (self.used() as u64, self.status.guaranteed as u64);
        self.standing = u64::from(used >= guaranteed) << 63 | ((used << 32) / guaranteed.max(1));
    }
}

#[derive(Debug)]
pub(crate) struct Shares {
    pub settings: Arc<Queues>,
    /// Each before those in it.
    queues: Vec<Queue>,
    by_name: FxHashMap<Arc<str>, QueueId>,
}

impl Default for Shares {
    fn default() -> Self {
        Self::new(Arc::default(), 0)
    }
}

impl Index<QueueId> for Shares {
    type Output = Queue;

    fn index(&self, id: QueueId) -> &Queue {
        &self.queues[id]
    }
}

/// What a queue hands down to those in it.
#[derive(Clone, Copy)]
struct Inherited {
    guaranteed: f64,
    maximum: f64,
    user_limit: Option<Amount>,
}

impl Shares {
    pub fn new(settings: Arc<Queues>, gpus: usize) -> Self {
        let mut shares = Self {
            settings: Arc::clone(&settings),
            queues: Vec::new(),
            by_name: FxHashMap::default(),
        };
        shares.add(&settings.queues, None);
        shares.resize(gpus);
        shares
    }

    fn add(&mut self, siblings: &[settings::Queue], parent: Option<QueueId>) {
        for settings::Queue { name, preemptible, queues, .. } in siblings {
            let (id, around) = (self.queues.len(), parent.map(|parent| &self.queues[parent]));
            let status = QueueStatus {
                name: Arc::clone(name),
                parent: around.map(|around| Arc::clone(&around.status.name)),
                is_leaf: queues.is_empty(),
                preemptible: preemptible
                    .unwrap_or(around.is_none_or(|around| around.status.preemptible)),
                ..QueueStatus::default()
            };
            let path = around.iter().flat_map(|around| &around.path).copied().chain([id]).collect();
            self.queues.push(Queue { status, path, ..Queue::default() });
            self.by_name.insert(Arc::clone(name), id);
            self.add(queues, Some(id));
        }
    }

    /// Works out every share of a cluster of this many GPUs.
    pub fn resize(&mut self, gpus: usize) {
        let whole = Inherited { guaranteed: gpus as f64, maximum: gpus as f64, user_limit: None };
        self.divide(&Arc::clone(&self.settings).queues, whole, &[]);
    }

    fn divide(&mut self, siblings: &[settings::Queue], parent: Inherited, around: &[QueueId]) {
        let asked = |queue: &settings::Queue| {
            queue.guaranteed.map_or(0.0, |amount| amount.of(parent.guaranteed))
        };
        // In a cluster too small for the guarantees, each gets the same part of its own.
        let scale = (parent.guaranteed / siblings.iter().map(asked).sum::<f64>()).min(1.0);
        let whole_gpus = |gpus: f64| (gpus + 1e-6) as usize;
        for settings in siblings {
            let maximum = settings
                .maximum
                .map_or(parent.maximum, |amount| amount.of(parent.maximum).min(parent.maximum));
            let guaranteed = (asked(settings) * scale).min(maximum);
            let user_limit = settings.user_limit.or(parent.user_limit);
            let id = self.by_name[&settings.name];
            let queue = &mut self.queues[id];
            (queue.status.guaranteed, queue.status.maximum) =
                (whole_gpus(guaranteed), whole_gpus(maximum));
            queue.status.user_limit = user_limit.map(|amount| whole_gpus(amount.of(maximum)));
            let is_limited = queue.status.maximum < whole_gpus(parent.maximum);
            queue.limited =
                is_limited.then_some(id).into_iter().chain(around.iter().copied()).collect();
            let limited = queue.limited.clone();
            queue.rank();
            self.divide(&settings.queues, Inherited { guaranteed, maximum, user_limit }, &limited);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Queue> {
        self.queues.iter()
    }

    /// The queue of a demand, if it takes allocations.
    pub fn find(&self, demand: &AllocationSpec) -> Option<QueueId> {
        self.by_name.get(demand.queue_name()).copied().filter(|&id| self[id].status.is_leaf)
    }

    /// The queue of a live allocation. Only a damaged store has one without, and the checker says so.
    pub fn id_of(&self, demand: &AllocationSpec) -> QueueId {
        self.find(demand).unwrap_or(0)
    }

    /// The queue of a new demand.
    pub fn resolve(&self, demand: &AllocationSpec) -> Result<QueueId, Refusal> {
        let given = demand.queue.as_deref().unwrap_or(DEFAULT_QUEUE);
        let is_its_path = |&id: &QueueId| {
            let mut path =
                self[id].path.iter().rev().map(|&id| &*self[id].status.name).chain(["root"]);
            given.rsplit('.').all(|name| path.next() == Some(name))
        };
        self.find(demand).filter(is_its_path).ok_or_else(|| {
            let leaves =
                self.iter().filter(|queue| queue.status.is_leaf).map(|queue| &queue.status.name);
            let given = tightknit_topology::shared::excerpt(given);
            Refusal::Invalid(format!(
                "no queue `{given}` takes allocations; set `queue` to one of {}",
                listed(leaves)
            ))
        })
    }

    /// By how much of its guarantee each uses, after the same for each queue around it. Less goes first.
    pub fn compare(&self, one: QueueId, other: QueueId) -> Ordering {
        let (one, other) = (&*self[one].path, &*self[other].path);
        let at = |path: &[QueueId], depth: usize| self[path[depth.min(path.len() - 1)]].standing;
        let mut orders =
            (0..one.len().max(other.len())).map(|depth| at(one, depth).cmp(&at(other, depth)));
        orders.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
    }

    /// Whether a queue stays within its guarantee with this many more GPUs.
    pub fn is_owed(&self, id: QueueId, gpus: usize) -> bool {
        self[id].staying() + gpus <= self[id].status.guaranteed
    }

    /// Counts an allocation in, with `sign` 1, or out, with -1.
    pub fn count(&mut self, allocation: &Allocation, sign: isize) {
        let Allocation { demand, state, .. } = allocation;
        let (id, gpus) = (self.id_of(demand), sign * demand.total_gpus() as isize);
        match state {
            State::Released => {}
            State::Queued => self.along_path(id, |queue| {
                add(&mut queue.status.waiting, sign);
                add(&mut queue.status.waiting_gpus, gpus);
            }),
            _ => {
                self.along_path(id, |queue| {
                    add(&mut queue.status.held, gpus);
                    add(&mut queue.leaving, if allocation.is_leaving() { gpus } else { 0 });
                });
                self.count_for_user(id, &demand.user, gpus);
                match sign {
                    1 => *self.queues[id].priorities.entry(demand.priority).or_default() += 1,
                    _ => count_down(&mut self.queues[id].priorities, demand.priority),
                }
            }
        }
    }

    pub fn count_promised(&mut self, demand: &AllocationSpec, sign: isize) {
        let (id, gpus) = (self.id_of(demand), sign * demand.total_gpus() as isize);
        self.along_path(id, |queue| add(&mut queue.promised, gpus));
        self.count_for_user(id, &demand.user, gpus);
    }

    fn along_path(&mut self, id: QueueId, change: impl Fn(&mut Queue)) {
        for depth in 0..self.queues[id].path.len() {
            let on_path = self.queues[id].path[depth];
            change(&mut self.queues[on_path]);
            self.queues[on_path].rank();
        }
    }

    fn count_for_user(&mut self, id: QueueId, user: &User, gpus: isize) {
        let queue = &mut self.queues[id];
        if queue.status.user_limit.is_some() {
            let used = queue.users.entry(user.clone()).or_default();
            add(used, gpus);
            if *used == 0 {
                queue.users.remove(user);
            }
        }
    }
}

fn add(count: &mut usize, change: isize) {
    *count = count.saturating_add_signed(change);
}
