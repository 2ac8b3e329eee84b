//! The tree of queues, as an operator sets it. `queue_file` reads and checks it.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use crate::resources::Amounts;
use serde::{Serialize, Serializer};

pub(in crate::cluster) const DEFAULT_QUEUE: &str = "default";
pub(super) const DEFAULT_GRACE_SECONDS: u32 = 60;
const DEFAULT_BACKFILL_SECONDS: u32 = 900;
/// 100 %, in basis points.
pub(super) const WHOLE: usize = 10_000;

/// A tree of queues, with the quota of each. The default is one queue, `default`, and no
/// preemption.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Queues {
    pub(super) preemption: bool,
    pub(in crate::cluster) grace_seconds: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) backfill_seconds: Option<u32>,
    /// The half-life of the queues that neither set one nor inherit one from a parent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(in crate::cluster) usage_half_life_seconds: Option<u32>,
    /// The queues at the top of the tree.
    pub(in crate::cluster) queues: Vec<QueueSettings>,
}

/// One queue. Its amounts are parts of those of its parent.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub(in crate::cluster) struct QueueSettings {
    pub name: Arc<str>,
    pub guaranteed: Option<Amount>,
    pub maximum: Option<Amount>,
    pub user_limit: Option<Amount>,
    pub preemptible: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_run_seconds: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_priority: Option<i32>,
    /// 0 turns off what the queue would inherit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_idle_seconds: Option<u32>,
    /// The most GPUs of each model, by words of the model's name.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub model_limits: BTreeMap<Arc<str>, usize>,
    /// 0 turns off what the queue would inherit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage_half_life_seconds: Option<u32>,
    /// The thousandths of a core for each GPU of a request that names no cores.
    #[serde(
        rename = "cpus_per_gpu",
        serialize_with = "as_cores",
        skip_serializing_if = "Option::is_none"
    )]
    pub millicpus_per_gpu: Option<u64>,
    /// The memory for each GPU of a request that names none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host_memory_mib_per_gpu: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stop_overuse: Option<bool>,
    /// The queue's children.
    pub queues: Vec<QueueSettings>,
}

impl QueueSettings {
    /// The defaults for each GPU: the queue's own, and else those that it inherits.
    pub fn amounts_per_gpu(&self, inherited: Amounts) -> Amounts {
        Amounts {
            millicpus: self.millicpus_per_gpu.unwrap_or(inherited.millicpus),
            host_memory_mib: self.host_memory_mib_per_gpu.unwrap_or(inherited.host_memory_mib),
        }
    }
}

fn as_cores<S: Serializer>(millicpus: &Option<u64>, output: S) -> Result<S::Ok, S::Error> {
    output.collect_str(&(millicpus.unwrap_or(0) as f64 / 1000.0))
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::cluster) enum Amount {
    Gpus(usize),
    /// Hundredths of a per cent.
    BasisPoints(usize),
}

impl Amount {
    /// The amount in GPUs, where 100 % is `whole`. Fractions stay, so that nested percentages are
    /// rounded once.
    pub fn of(self, whole: f64) -> f64 {
        match self {
            Self::Gpus(gpus) => gpus as f64,
            Self::BasisPoints(points) => whole * points as f64 / WHOLE as f64,
        }
    }
}

/// Prints the amount as the file of queues has it.
impl fmt::Display for Amount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Gpus(gpus) => write!(f, "{gpus}"),
            Self::BasisPoints(points) => write!(f, "{}%", points as f64 / 100.0),
        }
    }
}

impl Serialize for Amount {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.collect_str(self)
    }
}

impl Default for Queues {
    fn default() -> Self {
        let only = QueueSettings {
            name: DEFAULT_QUEUE.into(),
            guaranteed: Some(Amount::BasisPoints(WHOLE)),
            ..QueueSettings::default()
        };
        Self {
            preemption: false,
            grace_seconds: DEFAULT_GRACE_SECONDS,
            backfill_seconds: None,
            usage_half_life_seconds: None,
            queues: vec![only],
        }
    }
}

impl Queues {
    /// How long a preempted allocation has to leave; `None` if preemption is off.
    pub fn grace_seconds(&self) -> Option<u32> {
        self.preemption.then_some(self.grace_seconds)
    }

    /// The longest run limit with which a job may use the idle GPUs of a reservation whose start
    /// is unknown. At 0 no job may.
    pub fn backfill_seconds(&self) -> u32 {
        self.backfill_seconds.unwrap_or(DEFAULT_BACKFILL_SECONDS)
    }
}
