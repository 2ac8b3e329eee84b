//! What each queue may have in a cluster of the present size, and what it has.
//!
//! Quotas count *charges*, in thousandths of a GPU: see [`AllocationSpec::charge`]. Guarantees and
//! limits are whole GPUs all the same.
//!
//! | File | Its job |
//! |---|---|
//! | `queue` | One queue: its quota and its counts |
//! | `division` | From the operator's settings to quotas in GPUs |
//! | `requests` | What a queue demands of a new request |
//! | `counts` | Counting allocations and nominations |
//! | `guarantees` | What one queue can claim from another |
//! | `order` | Which queue is served first |
//! | `models` | The limits on GPUs of a model |
//! | `usage`, `accounts` | Recent usage: when it is updated, and how it adds up and decays |

mod accounts;
mod counts;
mod division;
mod guarantees;
mod models;
mod order;
mod queue;
mod requests;
mod usage;

use std::ops::Index;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::cluster::model::{AllocationSpec, MAX_QUEUE_DEPTH, Queues};
use crate::cluster::placement::ClusterSize;
pub(crate) use guarantees::Guarantees;
use models::ModelCharges;
pub use models::ModelLimit;
pub(super) use models::OnNode;
pub(crate) use queue::Queue;
pub use queue::QueueStatus;
pub(crate) use usage::UsageRecord;
use usage::UsageUpdates;

/// A queue's position in [`Quotas`].
pub(crate) type QueueId = usize;
/// `None` is the one user of all allocations that name none.
pub(crate) type User = Option<Arc<str>>;
type QueueIds = SmallVec<[QueueId; MAX_QUEUE_DEPTH]>;

/// All queues, with their quotas in GPUs and their use.
#[derive(Debug)]
pub(crate) struct Quotas {
    pub settings: Arc<Queues>,
    /// Each queue comes before its children.
    queues: Vec<Queue>,
    by_name: FxHashMap<Arc<str>, QueueId>,
    /// How many allocations are pending, in all queues together.
    waiting: usize,
    model_charges: ModelCharges,
    /// Whether any queue counts its recent usage.
    counts_usage: bool,
    /// What the queues share.
    size: ClusterSize,
    usage_updates: UsageUpdates,
}

impl Default for Quotas {
    fn default() -> Self {
        Self::new(Arc::default(), ClusterSize::default())
    }
}

impl Index<QueueId> for Quotas {
    type Output = Queue;

    fn index(&self, id: QueueId) -> &Queue {
        &self.queues[id]
    }
}

impl Quotas {
    /// The queues of a cluster of this size, with nothing in them.
    pub fn new(settings: Arc<Queues>, size: ClusterSize) -> Self {
        let mut quotas = Self {
            settings: Arc::clone(&settings),
            queues: Vec::new(),
            by_name: FxHashMap::default(),
            waiting: 0,
            model_charges: ModelCharges::default(),
            counts_usage: false,
            size,
            usage_updates: UsageUpdates::default(),
        };
        quotas.add_queues(&settings.queues, None);
        quotas.resize(size);
        quotas
    }

    /// The queues, each before its children.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Queue> {
        self.queues.iter()
    }

    /// A number that rises whenever a leaf's claims or limits may have changed. They depend only
    /// on the queues under the same queue at the top of the tree.
    pub fn version_around(&self, leaf: QueueId) -> u64 {
        self[self[leaf].path[0]].version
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
}
