//! The waiting allocations, by kind of request, and within a kind by queue and user.

use std::cell::{Cell, Ref, RefCell};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use super::limits::Firsts;
use crate::cluster::placing::{Ask, Basis, Inventory, Need, count_down};
use crate::cluster::queues::{QueueId, Shares, User};
use crate::cluster::{Allocation, Conditions};

/// Priority, then sequence number.
pub(crate) type Turn = (Reverse<i32>, u64);

/// All that the order of service and the limits need of a waiting allocation.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Job<'a> {
    pub queue: QueueId,
    /// `None` too where the queue has no limit on users.
    pub user: &'a User,
    pub gpus: usize,
    pub turn: Turn,
    pub max_run_seconds: Option<u32>,
}

impl<'a> Job<'a> {
    pub fn of(allocation: &'a Allocation, shares: &Shares) -> Self {
        let Allocation { demand, sequence, .. } = allocation;
        let queue = shares.id_of(demand);
        Self {
            queue,
            user: if shares[queue].status.user_limit.is_some() { &demand.user } else { &None },
            gpus: demand.total_gpus(),
            turn: (Reverse(demand.priority), *sequence),
            max_run_seconds: demand.max_run_seconds,
        }
    }

    pub fn sequence(&self) -> u64 {
        self.turn.1
    }

    pub fn priority(&self) -> i32 {
        self.turn.0.0
    }

    pub fn ends_within(&self, window: Option<Duration>) -> bool {
        self.max_run_seconds
            .zip(window)
            .is_some_and(|(seconds, window)| u64::from(seconds) <= window.as_secs())
    }
}

#[derive(Debug, Default)]
pub(crate) struct Line {
    /// Those without a promise.
    kinds: FxHashMap<Wish, Kind>,
    /// How many of them ask for each number of GPUs.
    sizes: BTreeMap<usize, usize>,
    /// All, by queue.
    turns: BTreeMap<QueueId, BTreeSet<Turn>>,
    holding_out: FxHashSet<u64>,
    length: usize,
    pub(super) firsts: Firsts,
}

/// What makes two requests fit alike.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Wish {
    ask: Ask,
    /// While it holds out, with the preferences that it then insists on.
    holds_out: Option<Option<Arc<Conditions>>>,
}

impl Wish {
    pub fn of(allocation: &Allocation, holds_out: bool) -> Self {
        Self {
            ask: Ask::of(&allocation.demand),
            holds_out: holds_out.then(|| allocation.demand.prefers.clone()),
        }
    }

    /// What will do now. To hold out is to want all that an empty cluster would give, or only the
    /// level, if one is preferred.
    pub fn ask(&self, inventory: &Inventory) -> Ask {
        let Some(prefers) = &self.holds_out else { return self.ask.clone() };
        let (mut ask, unmet) =
            inventory.with_preferences(self.ask.clone(), prefers.as_deref(), Basis::Empty);
        let has_level = prefers.as_ref().is_some_and(|prefers| prefers.level.is_some());
        if !has_level || unmet.iter().any(|name| name == "level") {
            ask.ideal = inventory.ideal(&ask).map(|ideal| (ideal.level, ideal.cost));
        }
        ask
    }
}

#[derive(Debug)]
pub(crate) struct Kind {
    wish: Wish,
    groups: Vec<Group>,
    known: RefCell<Option<Known>>,
}

/// What is known of a kind for as long as the nodes stay the same.
#[derive(Debug)]
struct Known {
    version: u64,
    ask: Ask,
    least: Need,
    can_ever_fit: Cell<Option<bool>>,
    open: Memo,
    reserved_too: Memo,
}

/// Allocations of one kind that the same limits apply to. It is never empty.
#[derive(Debug)]
pub(crate) struct Group {
    queue: QueueId,
    user: User,
    gpus: usize,
    first: (Turn, Option<u32>),
    turns: BTreeMap<Turn, Option<u32>>,
    by_run_limit: BTreeSet<(u32, Turn)>,
}

/// Remembers when an ask last did not fit. Since then only a node that has changed can help.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Memo(Cell<Option<u64>>);

impl Memo {
    fn may_fit(&self, inventory: &Inventory, least: &Need, basis: Basis) -> bool {
        let changed = self.0.get().and_then(|seen| inventory.changed_since(seen));
        let may_fit = changed
            .is_none_or(|mut nodes| nodes.any(|id| least.offer(&inventory[id], basis).is_ok()));
        if !may_fit {
            self.0.set(Some(inventory.changes()));
        }
        may_fit
    }

    pub fn fits(&self, inventory: &Inventory, ask: &Ask, least: &Need, basis: Basis) -> bool {
        let fits = self.may_fit(inventory, least, basis) && inventory.fits(ask, basis);
        self.0.set((!fits).then(|| inventory.changes()));
        fits
    }
}

impl Line {
    pub fn len(&self) -> usize {
        self.length
    }

    pub fn kinds(&self) -> impl Iterator<Item = &Kind> {
        self.kinds.values()
    }

    pub fn most_gpus(&self) -> usize {
        self.sizes.last_key_value().map_or(0, |(&gpus, _)| gpus)
    }

    /// The queues in which any wait, with their turns.
    pub fn queues(&self) -> impl Iterator<Item = (QueueId, &BTreeSet<Turn>)> {
        self.turns.iter().map(|(&queue, turns)| (queue, turns))
    }

    /// Whether it holds out, or would if it joined now.
    pub fn holds_out(&self, allocation: &Allocation, job: &Job) -> bool {
        let has_joined =
            || self.turns.get(&job.queue).is_some_and(|turns| turns.contains(&job.turn));
        allocation.hold_out_end().is_some()
            && (self.holding_out.contains(&allocation.sequence) || !has_joined())
    }

    pub fn join(&mut self, allocation: &Allocation, job: &Job, holds_out: bool) {
        self.turns.entry(job.queue).or_default().insert(job.turn);
        self.holding_out.extend(holds_out.then_some(allocation.sequence));
        self.length += 1;
        self.compete(allocation, job);
    }

    pub fn leave(&mut self, allocation: &Allocation, job: &Job) {
        self.stand_aside(allocation, job);
        self.holding_out.remove(&allocation.sequence);
        self.length -= 1;
        if self
            .turns
            .get_mut(&job.queue)
            .is_some_and(|turns| turns.remove(&job.turn) && turns.is_empty())
        {
            self.turns.remove(&job.queue);
        }
    }

    /// Puts one that is in line among those that are served in order.
    pub fn compete(&mut self, allocation: &Allocation, job: &Job) {
        let wish = Wish::of(allocation, self.holding_out.contains(&allocation.sequence));
        let new = |wish: &Wish| Kind {
            wish: wish.clone(),
            groups: Vec::new(),
            known: RefCell::default(),
        };
        let kind = self.kinds.entry(wish).or_insert_with_key(new);
        let first = (job.turn, job.max_run_seconds);
        let at = kind.position(job).unwrap_or_else(|at| {
            let (queue, user, gpus) = (job.queue, job.user.clone(), job.gpus);
            kind.groups.insert(
                at,
                Group {
                    queue,
                    user,
                    gpus,
                    first,
                    turns: BTreeMap::new(),
                    by_run_limit: BTreeSet::new(),
                },
            );
            at
        });
        let group = &mut kind.groups[at];
        group.first = group.first.min(first);
        group.turns.insert(job.turn, job.max_run_seconds);
        group.by_run_limit.extend(job.max_run_seconds.map(|seconds| (seconds, job.turn)));
        *self.sizes.entry(job.gpus).or_default() += 1;
    }

    /// Takes one out of those that are served in order, if it is among them. It keeps its place in line.
    pub fn stand_aside(&mut self, allocation: &Allocation, job: &Job) {
        let wish = Wish::of(allocation, self.holding_out.contains(&allocation.sequence));
        let Some(kind) = self.kinds.get_mut(&wish) else { return };
        let Ok(at) = kind.position(job) else { return };
        let group = &mut kind.groups[at];
        let Some(run_limit) = group.turns.remove(&job.turn) else { return };
        if let Some(seconds) = run_limit {
            group.by_run_limit.remove(&(seconds, job.turn));
        }
        match group.turns.first_key_value() {
            Some((&turn, &run_limit)) => group.first = (turn, run_limit),
            None => drop(kind.groups.remove(at)),
        }
        count_down(&mut self.sizes, job.gpus);
        if kind.groups.is_empty() {
            self.kinds.remove(&wish);
            // Going through a map takes as long as it is roomy.
            self.kinds.shrink_to(4 * self.kinds.len() + 16);
        }
    }
}

impl Kind {
    fn position(&self, job: &Job) -> Result<usize, usize> {
        self.groups.binary_search_by(|group| (group.queue, &group.user).cmp(&(job.queue, job.user)))
    }

    pub fn groups(&self) -> &[Group] {
        &self.groups
    }

    pub fn holds_out(&self) -> bool {
        self.wish.holds_out.is_some()
    }

    pub fn has(&self, job: &Job) -> bool {
        self.position(job).is_ok_and(|at| {
            self.groups[at].gpus == job.gpus && self.groups[at].turns.contains_key(&job.turn)
        })
    }

    fn known(&self, inventory: &Inventory) -> Ref<'_, Known> {
        let version = inventory.version();
        if self.known.borrow().as_ref().is_none_or(|known| known.version != version) {
            let ask = self.wish.ask(inventory);
            let (least, can_ever_fit, open, reserved_too) =
                (ask.least_on_a_node(), Cell::new(None), Memo::default(), Memo::default());
            self.known.replace(Some(Known {
                version,
                ask,
                least,
                can_ever_fit,
                open,
                reserved_too,
            }));
        }
        Ref::map(self.known.borrow(), |known| known.as_ref().expect("it has just been set"))
    }

    pub fn ask(&self, inventory: &Inventory) -> Ask {
        self.known(inventory).ask.clone()
    }

    /// A quick check that never says no to one that fits, on reserved GPUs or not.
    pub fn may_fit(&self, inventory: &Inventory) -> bool {
        let known = self.known(inventory);
        known.reserved_too.may_fit(inventory, &known.least, Basis::ReservedToo)
    }

    pub fn fits(&self, inventory: &Inventory, basis: Basis) -> bool {
        let known = self.known(inventory);
        let fits = |memo: &Memo, basis| memo.fits(inventory, &known.ask, &known.least, basis);
        fits(&known.reserved_too, Basis::ReservedToo)
            && (basis != Basis::Open || fits(&known.open, basis))
    }

    /// Whether it would fit on the open nodes if they were empty.
    pub fn can_ever_fit(&self, inventory: &Inventory) -> bool {
        let known = self.known(inventory);
        let can =
            known.can_ever_fit.get().unwrap_or_else(|| inventory.fits(&known.ask, Basis::Soonest));
        known.can_ever_fit.set(Some(can));
        can
    }
}

impl Group {
    fn job(&self, (turn, max_run_seconds): (Turn, Option<u32>)) -> Job<'_> {
        Job { queue: self.queue, user: &self.user, gpus: self.gpus, turn, max_run_seconds }
    }

    pub fn first(&self) -> Job<'_> {
        self.job(self.first)
    }

    pub fn first_ending_within(&self, window: Duration) -> Option<Job<'_>> {
        let short = self
            .by_run_limit
            .iter()
            .take_while(|&&(seconds, _)| u64::from(seconds) <= window.as_secs());
        short.min_by_key(|&&(_, turn)| turn).map(|&(seconds, turn)| self.job((turn, Some(seconds))))
    }
}
