//! The tree of queues, as an operator sets it. `queue_file` reads and checks it.

use std::sync::Arc;

use serde::{Serialize, Serializer};

pub(in crate::cluster) const DEFAULT_QUEUE: &str = "default";
pub(super) const DEFAULT_GRACE_SECONDS: u32 = 60;
/// 100 %, in basis points.
pub(super) const WHOLE: usize = 10_000;

/// A tree of queues, with the quota of each. The default is one queue, `default`, and no
/// preemption.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Queues {
    pub(super) preemption: bool,
    pub(super) grace_seconds: u32,
    /// The queues at the top of the tree.
    pub(in crate::cluster) queues: Vec<QueueSettings>,
}

/// One queue. Its amounts are parts of those of its parent.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub(in crate::cluster) struct QueueSettings {
    pub name: Arc<str>,
    pub guaranteed: Option<Amount>,
    pub maximum: Option<Amount>,
    pub user_limit: Option<Amount>,
    pub preemptible: Option<bool>,
    /// The queue's children.
    pub queues: Vec<QueueSettings>,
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

impl Serialize for Amount {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        match *self {
            Self::Gpus(gpus) => output.collect_str(&gpus),
            Self::BasisPoints(points) => {
                let percent = points as f64 / 100.0;
                output.collect_str(&format_args!("{percent}%"))
            }
        }
    }
}

impl Default for Queues {
    fn default() -> Self {
        let only = QueueSettings {
            name: DEFAULT_QUEUE.into(),
            guaranteed: Some(Amount::BasisPoints(WHOLE)),
            maximum: None,
            user_limit: None,
            preemptible: None,
            queues: Vec::new(),
        };
        Self { preemption: false, grace_seconds: DEFAULT_GRACE_SECONDS, queues: vec![only] }
    }
}

impl Queues {
    /// How long a preempted allocation has to leave; `None` if preemption is off.
    pub fn grace_seconds(&self) -> Option<u32> {
        self.preemption.then_some(self.grace_seconds)
    }
}
