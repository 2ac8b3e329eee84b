//! What each queue may have in a cluster of the present size, and what it has.

use std::cmp::Ordering;
use std::ops::Index;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use tightknit_topology::shared::excerpt;

use crate::cluster::model::{
    Allocation, AllocationSpec, Amount, DEFAULT_QUEUE, MAX_QUEUE_DEPTH, QueueSettings, Queues,
    Refusal, State,
};
use crate::cluster::multiset::Multiset;
use crate::cluster::words::listed;

/// A queue's position in [`Quotas`].
pub(crate) type QueueId = usize;
/// `None` is the one user of all allocations that name none.
pub(crate) type User = Option<Arc<str>>;
type QueueIds = SmallVec<[QueueId; MAX_QUEUE_DEPTH]>;

/// A queue as it stands. Amounts are GPUs, and include those of the queues in it.
#[derive(Debug, Clone, Default)]
pub struct QueueStatus {
    /// The queue's name.
    pub name: Arc<str>,
    /// The name of the queue's parent.
    pub parent: Option<Arc<str>>,
    /// Whether the queue holds allocations, and not queues.
    pub is_leaf: bool,
    /// What the queue can always get back.
    pub guaranteed: usize,
    /// The most that the queue may hold.
    pub maximum: usize,
    /// The most that one user may hold in the queue.
    pub user_limit: Option<usize>,
    /// Whether the queue's allocations can be preempted.
    pub preemptible: bool,
    /// What the queue's allocations hold.
    pub held: usize,
    /// What the queue's pending allocations ask for.
    pub waiting_gpus: usize,
    /// How many allocations are pending in the queue.
    pub waiting: usize,
}

#[derive(Debug, Default)]
pub(crate) struct Queue {
    pub status: QueueStatus,
    /// The queues from the top of the tree down to this one.
    pub path: QueueIds,
    /// The queues on `path` whose maximum is below that of their parent, innermost first.
    pub limited: QueueIds,
    /// Rises with each change to what the queue holds or who is pending in it.
    pub version: u64,
    /// The GPUs of the queue's allocations that have a nomination.
    nominated: usize,
    /// The GPUs that the queue holds under notice.
    leaving: usize,
    /// What each user holds or is nominated for. It is kept only where users have a limit.
    used_by_user: FxHashMap<User, usize>,
    /// The priorities of the allocations that hold GPUs.
    priorities: Multiset<i32>,
    fair_share: FairShare,
}

/// How much of its guarantee a queue uses. A lower share is served first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct FairShare {
    has_its_guarantee: bool,
    /// Used GPUs by guaranteed GPUs, with 32 bits of fraction. No guarantee counts as one GPU.
    ratio: u64,
}

impl Queue {
    /// What counts against the queue's maximum.
    pub fn used(&self) -> usize {
        self.status.held + self.nominated
    }

    /// What the queue holds that has no notice.
    pub fn held_without_notice(&self) -> usize {
        self.status.held - self.leaving
    }

    pub fn used_by(&self, user: &User) -> usize {
        self.used_by_user.get(user).copied().unwrap_or(0)
    }

    /// The lowest priority among the allocations that hold GPUs.
    pub fn lowest_priority(&self) -> Option<i32> {
        self.priorities.lowest().copied()
    }

    /// Follows a change to the queue's counts or its quota.
    fn refresh(&mut self) {
        self.version += 1;
        let used = self.used() as u64;
        let guaranteed = self.status.guaranteed as u64;
        self.fair_share = FairShare {
            has_its_guarantee: used >= guaranteed,
            ratio: (used << 32) / guaranteed.max(1),
        };
    }

    fn count_for_user(&mut self, user: &User, direction: Direction, gpus: usize) {
        if self.status.user_limit.is_none() {
            return;
        }
        let used = self.used_by_user.entry(user.clone()).or_default();
        direction.apply(used, gpus);
        if *used == 0 {
            self.used_by_user.remove(user);
        }
    }
}

#[derive(Clone, Copy)]
enum Direction {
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

/// All queues, with their quotas in GPUs and their use.
#[derive(Debug)]
pub(crate) struct Quotas {
    pub settings: Arc<Queues>,
    /// Each queue comes before its children.
    queues: Vec<Queue>,
    by_name: FxHashMap<Arc<str>, QueueId>,
}

impl Default for Quotas {
    fn default() -> Self {
        Self::new(Arc::default(), 0)
    }
}

impl Index<QueueId> for Quotas {
    type Output = Queue;

    fn index(&self, id: QueueId) -> &Queue {
        &self.queues[id]
    }
}

/// What a queue hands down to its children. Amounts are GPUs, not yet rounded.
struct Inherited {
    guaranteed: f64,
    maximum: f64,
    user_limit: Option<Amount>,
    limited: QueueIds,
}

/// Working out the quotas.
impl Quotas {
    /// The queues of a cluster of this many GPUs, with nothing in them.
    pub fn new(settings: Arc<Queues>, gpus: usize) -> Self {
        let mut quotas = Self {
            settings: Arc::clone(&settings),
            queues: Vec::new(),
            by_name: FxHashMap::default(),
        };
        quotas.add_queues(&settings.queues, None);
        quotas.resize(gpus);
        quotas
    }

    fn add_queues(&mut self, siblings: &[QueueSettings], parent: Option<QueueId>) {
        for settings in siblings {
            let id = self.queues.len();
            let parent = parent.map(|parent| &self.queues[parent]);
            let parent_is_preemptible = parent.is_none_or(|parent| parent.status.preemptible);
            let status = QueueStatus {
                name: Arc::clone(&settings.name),
                parent: parent.map(|parent| Arc::clone(&parent.status.name)),
                is_leaf: settings.queues.is_empty(),
                preemptible: settings.preemptible.unwrap_or(parent_is_preemptible),
                ..QueueStatus::default()
            };
            let mut path = parent.map(|parent| parent.path.clone()).unwrap_or_default();
            path.push(id);
            self.queues.push(Queue { status, path, ..Queue::default() });
            self.by_name.insert(Arc::clone(&settings.name), id);
            self.add_queues(&settings.queues, Some(id));
        }
    }

    /// Works out every quota for a cluster of this many GPUs.
    pub fn resize(&mut self, gpus: usize) {
        let cluster = Inherited {
            guaranteed: gpus as f64,
            maximum: gpus as f64,
            user_limit: None,
            limited: QueueIds::new(),
        };
        let settings = Arc::clone(&self.settings);
        self.divide(&settings.queues, &cluster);
    }

    fn divide(&mut self, siblings: &[QueueSettings], parent: &Inherited) {
        let asked = |queue: &QueueSettings| {
            queue.guaranteed.map_or(0.0, |amount| amount.of(parent.guaranteed))
        };
        // In a cluster too small for the guarantees, each queue gets the same part of its own.
        let all_asked: f64 = siblings.iter().map(asked).sum();
        let scale = (parent.guaranteed / all_asked).min(1.0);

        for settings in siblings {
            let maximum = match settings.maximum {
                Some(amount) => amount.of(parent.maximum).min(parent.maximum),
                None => parent.maximum,
            };
            let guaranteed = (asked(settings) * scale).min(maximum);
            let user_limit = settings.user_limit.or(parent.user_limit);
            let id = self.by_name[&settings.name];
            let mut limited = parent.limited.clone();
            if whole_gpus(maximum) < whole_gpus(parent.maximum) {
                limited.insert(0, id);
            }

            let queue = &mut self.queues[id];
            queue.status.guaranteed = whole_gpus(guaranteed);
            queue.status.maximum = whole_gpus(maximum);
            queue.status.user_limit = user_limit.map(|amount| whole_gpus(amount.of(maximum)));
            queue.limited = limited.clone();
            queue.refresh();
            self.divide(&settings.queues, &Inherited { guaranteed, maximum, user_limit, limited });
        }
    }
}

/// Rounds down, but not what is whole up to the error of floating point.
fn whole_gpus(gpus: f64) -> usize {
    (gpus + 1e-6) as usize
}

/// Finding and comparing queues.
impl Quotas {
    /// The queues, each before its children.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Queue> {
        self.queues.iter()
    }

    /// The queue that a spec names, if that queue takes allocations.
    pub fn find(&self, spec: &AllocationSpec) -> Option<QueueId> {
        let id = *self.by_name.get(spec.queue_name())?;
        self[id].status.is_leaf.then_some(id)
    }

    /// The queue of a live allocation. Only a damaged store has an allocation without one, and
    /// `Cluster::check` says so.
    pub fn queue_of(&self, spec: &AllocationSpec) -> QueueId {
        self.find(spec).unwrap_or(0)
    }

    /// Checks that a new request names a queue that takes allocations, by its name or its path.
    pub fn check_queue(&self, spec: &AllocationSpec) -> Result<(), Refusal> {
        let given = spec.queue.as_deref().unwrap_or(DEFAULT_QUEUE);
        if self.find(spec).is_some_and(|id| self.path_ends_with(id, given)) {
            return Ok(());
        }
        let leaves = self.iter().filter(|queue| queue.status.is_leaf);
        Err(Refusal::Invalid(format!(
            "no queue `{}` takes allocations; set `queue` to one of {}",
            excerpt(given),
            listed(leaves.map(|queue| &queue.status.name))
        )))
    }

    /// Whether a queue's path, such as `root.research.vision`, ends with these dotted names.
    fn path_ends_with(&self, id: QueueId, dotted: &str) -> bool {
        let upwards = self[id].path.iter().rev().map(|&id| &*self[id].status.name);
        let mut upwards = upwards.chain(["root"]);
        dotted.rsplit('.').all(|name| upwards.next() == Some(name))
    }

    /// Which of two queues is served first: the one with the lower fair share, at the first depth
    /// at which the shares on their paths differ.
    pub fn compare(&self, one: QueueId, other: QueueId) -> Ordering {
        let one = self[one].path.as_slice();
        let other = self[other].path.as_slice();
        let share_at =
            |path: &[QueueId], depth: usize| self[path[depth.min(path.len() - 1)]].fair_share;
        for depth in 0..one.len().max(other.len()) {
            let order = share_at(one, depth).cmp(&share_at(other, depth));
            if order.is_ne() {
                return order;
            }
        }
        Ordering::Equal
    }

    /// Whether a queue stays within its guarantee with this many more GPUs, once its allocations
    /// with notice have left.
    pub fn is_within_guarantee(&self, id: QueueId, more_gpus: usize) -> bool {
        let queue = &self[id];
        queue.held_without_notice() + queue.nominated + more_gpus <= queue.status.guaranteed
    }
}

/// Counting what the queues use.
impl Quotas {
    pub fn add_allocation(&mut self, allocation: &Allocation) {
        self.count_allocation(allocation, Direction::Add);
    }

    pub fn remove_allocation(&mut self, allocation: &Allocation) {
        self.count_allocation(allocation, Direction::Remove);
    }

    pub(super) fn add_nomination(&mut self, spec: &AllocationSpec) {
        self.count_nomination(spec, Direction::Add);
    }

    pub(super) fn remove_nomination(&mut self, spec: &AllocationSpec) {
        self.count_nomination(spec, Direction::Remove);
    }

    fn count_allocation(&mut self, allocation: &Allocation, direction: Direction) {
        let spec = &allocation.spec;
        let id = self.queue_of(spec);
        let gpus = spec.total_gpus();
        match allocation.state {
            State::Released => {}
            State::Queued => self.update_path(id, |queue| {
                direction.apply(&mut queue.status.waiting, 1);
                direction.apply(&mut queue.status.waiting_gpus, gpus);
            }),
            State::Granted | State::Expired | State::Preempted => {
                self.update_path(id, |queue| {
                    direction.apply(&mut queue.status.held, gpus);
                    if allocation.is_leaving() {
                        direction.apply(&mut queue.leaving, gpus);
                    }
                });
                let leaf = &mut self.queues[id];
                leaf.count_for_user(&spec.user, direction, gpus);
                match direction {
                    Direction::Add => leaf.priorities.insert(spec.priority),
                    Direction::Remove => leaf.priorities.remove(spec.priority),
                }
            }
        }
    }

    fn count_nomination(&mut self, spec: &AllocationSpec, direction: Direction) {
        let id = self.queue_of(spec);
        let gpus = spec.total_gpus();
        self.update_path(id, |queue| direction.apply(&mut queue.nominated, gpus));
        self.queues[id].count_for_user(&spec.user, direction, gpus);
    }

    /// Changes the counts of a queue and of all queues around it.
    fn update_path(&mut self, id: QueueId, change: impl Fn(&mut Queue)) {
        for depth in 0..self.queues[id].path.len() {
            let on_path = self.queues[id].path[depth];
            let queue = &mut self.queues[on_path];
            change(queue);
            queue.refresh();
        }
    }
}
