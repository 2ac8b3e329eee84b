//! The kinds of request seen lately, and what the room on a node is worth to them.
//!
//! Room is worth what later requests can do with it. For one kind of request that is mostly the
//! GPU capacity that it can *reach* on the node: none if the node lacks its cores, memory or model,
//! and no remainder that is too small for it. Fragmentation gradient descent goes by that alone
//! (Weng et al., USENIX ATC 2023). A smaller part is the capacity that requests of the kind could
//! *fill*, which falls as soon as cores get scarce, and not only when the last of them are gone.

use std::cell::{OnceCell, RefCell};
use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::cluster::model::{AllocationSpec, Conditions, Model, Node};
use crate::resources::{Amounts, GpuShare, MILLI, Slice, Vacancy};

/// How many requests are remembered.
const WINDOW: usize = 2048;
/// The kinds are worked out again after an eighth more requests, and at least this often.
const MAX_UNCOUNTED: usize = 256;
/// Only the commonest kinds count. Each has a bit in a `u64`.
const MAX_KINDS: usize = 48;
const WEIGHT_OF_REACH: usize = 4;
const WEIGHT_OF_FILL: usize = 1;

/// The requests for GPUs that were lately granted or queued. Recovery sees them again in the
/// stored allocations.
#[derive(Debug, Default)]
pub(crate) struct Demand {
    recent: VecDeque<Size>,
    /// How many of the latest requests the kinds do not count yet.
    uncounted: usize,
    kinds: OnceCell<Kinds>,
}

/// What one container asks for.
#[derive(Debug, Clone)]
struct Size {
    gpus: usize,
    slice: Option<Slice>,
    amounts: Amounts,
    needs: Option<Arc<Conditions>>,
}

/// Requests of about one size.
#[derive(Debug)]
struct Kind {
    /// With the mean of their amounts.
    size: Size,
    requests: usize,
}

#[derive(Debug)]
struct Kinds {
    commonest: Vec<Kind>,
    /// For each model, a bit for each kind that can use it.
    by_model: RefCell<FxHashMap<Model, u64>>,
}

impl Demand {
    pub fn learn(&mut self, spec: &AllocationSpec) {
        // What is worth keeping free is GPUs, and pods have nodes of their own.
        if spec.gpus == 0 || spec.external_gang.is_some() {
            return;
        }
        self.recent.push_back(Size {
            gpus: spec.gpus,
            slice: spec.slice.clone(),
            amounts: spec.amounts,
            needs: spec.needs.clone(),
        });
        self.uncounted += 1;
        if self.uncounted > (self.recent.len() / 8).min(MAX_UNCOUNTED) {
            self.recent.drain(..self.recent.len().saturating_sub(WINDOW));
            self.uncounted = 0;
            self.kinds.take();
        }
    }

    /// How much less a node's room is worth `after` than `before`, in thousandths of a GPU.
    pub(super) fn loss(&self, node: &Node, before: &Vacancy, after: &Vacancy) -> usize {
        let counted = self.recent.range(..self.recent.len() - self.uncounted);
        let kinds = self.kinds.get_or_init(|| Kinds::of(counted));
        let usable = kinds.able_to_use(&node.models[0].0);
        let mut loss = 0;
        let mut requests = 0;
        for (position, kind) in kinds.commonest.iter().enumerate() {
            requests += kind.requests;
            if usable >> position & 1 == 1 {
                let worth = |vacancy| kind.size.worth_of(node, vacancy);
                loss += kind.requests * worth(before).saturating_sub(worth(after));
            }
        }
        loss.checked_div(requests * (WEIGHT_OF_REACH + WEIGHT_OF_FILL)).unwrap_or(0)
    }
}

impl Kinds {
    fn of<'a>(sizes: impl Iterator<Item = &'a Size>) -> Self {
        let mut by_likeness = BTreeMap::new();
        for size in sizes {
            let without_amounts = || Size { amounts: Amounts::NONE, ..size.clone() };
            let kind = by_likeness
                .entry(size.likeness())
                .or_insert_with(|| Kind { size: without_amounts(), requests: 0 });
            kind.size.amounts += size.amounts;
            kind.requests += 1;
        }
        let mut commonest: Vec<Kind> = by_likeness.into_values().collect();
        commonest.sort_by_key(|kind| Reverse(kind.requests));
        commonest.truncate(MAX_KINDS);
        for Kind { size, requests } in &mut commonest {
            size.amounts = size.amounts.zip(size.amounts, |sum, _| sum / *requests as u64);
        }
        Self { commonest, by_model: RefCell::default() }
    }

    fn able_to_use(&self, model: &Model) -> u64 {
        *self.by_model.borrow_mut().entry(model.clone()).or_insert_with(|| {
            let mut kinds = 0;
            for (position, kind) in self.commonest.iter().enumerate() {
                let needs = kind.size.needs.as_ref();
                let is_able = needs.is_none_or(|needs| needs.admits_model(model.as_deref()));
                kinds |= u64::from(is_able) << position;
            }
            kinds
        })
    }
}

impl Size {
    /// What the requests of one kind have in common. Amounts count in steps of √2.
    fn likeness(&self) -> impl Ord {
        let step = |amount: u64| amount.saturating_mul(amount).checked_ilog2();
        let slice = self.slice.as_ref().map(|slice| match *slice {
            Slice::Thousandths(thousandths) => Slice::Thousandths(thousandths / 10),
            Slice::MemoryMib(memory_mib) => Slice::MemoryMib(memory_mib / 1024),
            Slice::Mig(_) => slice.clone(),
        });
        let model = self.needs.as_ref().and_then(|needs| needs.model.as_deref());
        (self.gpus, slice, model, step(self.amounts.millicpus), step(self.amounts.host_memory_mib))
    }

    /// What a vacancy is worth to requests of this size, in weighted thousandths of a GPU.
    fn worth_of(&self, node: &Node, vacancy: &Vacancy) -> usize {
        let amounts = vacancy.amounts();
        if !self.amounts.is_within(amounts) {
            return 0;
        }
        let free = (vacancy.gpus() & node.gpus.usable).len();
        let mut reach = free * MILLI;
        let mut count = 0;
        let mut each = self.gpus * MILLI;
        match &self.slice {
            None => count = free / self.gpus,
            Some(Slice::Mig(profile)) => {
                let instances = vacancy.instances().iter().map(|at| &node.parts.mig[at]);
                for instance in instances.filter(|instance| instance.profile == *profile) {
                    count += 1;
                    each = instance.share.thousandths();
                }
                reach = count * each;
            }
            Some(fraction) => {
                let Some(share) = fraction.share_of(node.gpu_memory_mib(0)) else { return 0 };
                each = share.thousandths();
                count = free * GpuShare::WHOLE.count_of(share);
                for (_, left) in vacancy.remainders().filter(|&(_, left)| left >= share) {
                    count += left.count_of(share);
                    reach += left.thousandths();
                }
            }
        }
        if count == 0 {
            return 0;
        }
        let fill = count.min(amounts.count_of(self.amounts)) * each;
        WEIGHT_OF_REACH * reach + WEIGHT_OF_FILL * fill
    }
}
