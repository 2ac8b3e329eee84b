//! What an allocation asks for.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tightknit_topology::MAX_GPUS;

use super::names::check_text;
use super::node::check_labels;
use super::owners::check_tenant_name;
use super::queues::DEFAULT_QUEUE;
use super::{ExternalGang, NodeName, Refusal};
use crate::{Policy, Require};

const MAX_CONTAINERS: usize = 16_384;
/// The cost of this many GPUs still fits in 64 bits under the highest weights.
const MAX_GANG_GPUS: usize = 65_536;

/// What an allocation asks for.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct AllocationSpec {
    /// GPUs in each container.
    pub gpus: usize,
    /// How many containers, all or nothing.
    #[serde(default = "one", skip_serializing_if = "is_one")]
    pub containers: usize,
    /// Pack or spread, within each node.
    pub policy: Policy,
    /// A condition on the links of each container.
    pub require: Option<Require>,
    /// Further conditions without which it does not fit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub needs: Option<Arc<Conditions>>,
    /// Conditions that it gets if they can be had.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prefers: Option<Arc<Conditions>>,
    /// Whether a gang may have GPUs of several models.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub mix_models: bool,
    /// The one node that will do; `None` is any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<NodeName>,
    /// Its queue; `None` is `default`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub queue: Option<Arc<str>>,
    /// Whose it is. Those without a user count as one user.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<Arc<str>>,
    /// Within a queue, a higher priority is served first.
    pub priority: i32,
    /// How long the lease lasts without renewal; `None` is until released.
    pub ttl_seconds: Option<u32>,
    /// How long after its grant it expires, however it is renewed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_run_seconds: Option<u32>,
    /// Whether to wait in line when nothing fits now.
    pub wait: bool,
    /// How long it waits for an ideal set before it takes the best there is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hold_out_seconds: Option<u32>,
    /// The pods that it is for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pods: Option<Box<ExternalGang>>,
}

fn one() -> usize {
    1
}

fn is_one(count: &usize) -> bool {
    *count == 1
}

impl AllocationSpec {
    /// Asks for one container of the cheapest `gpus` GPUs, now, until released.
    pub fn new(gpus: usize) -> Self {
        Self {
            gpus,
            containers: 1,
            policy: Policy::Pack,
            require: None,
            needs: None,
            prefers: None,
            mix_models: false,
            node: None,
            queue: None,
            user: None,
            priority: 0,
            ttl_seconds: None,
            max_run_seconds: None,
            wait: false,
            hold_out_seconds: None,
            pods: None,
        }
    }

    /// The GPUs of all its containers.
    pub fn total_gpus(&self) -> usize {
        self.gpus.saturating_mul(self.containers)
    }

    /// The name of its queue, without the path to it.
    pub fn queue_name(&self) -> &str {
        self.queue.as_deref().and_then(|path| path.rsplit('.').next()).unwrap_or(DEFAULT_QUEUE)
    }

    /// Whether both ask for the same, whatever room their pods now have.
    pub fn repeats(&self, other: &Self) -> bool {
        let (mut own, mut other) = (self.clone(), other.clone());
        own.drop_rooms();
        other.drop_rooms();
        own == other
    }

    /// They can name every node, and matter only while it waits.
    pub(super) fn drop_rooms(&mut self) {
        self.pods.iter_mut().for_each(|pods| pods.rooms = Arc::default());
    }

    pub(crate) fn check(&self) -> Result<(), Refusal> {
        let Self { gpus, containers, .. } = *self;
        let problem = if !(1..=MAX_GPUS).contains(&gpus) {
            format!("`gpus` is {gpus}; a container takes 1 to {MAX_GPUS} GPUs")
        } else if !(1..=MAX_CONTAINERS).contains(&containers) {
            format!("`containers` is {containers}; an allocation takes 1 to {MAX_CONTAINERS}")
        } else if self.total_gpus() > MAX_GANG_GPUS {
            format!("{} GPUs are over an allocation's limit of {MAX_GANG_GPUS}", self.total_gpus())
        } else if self.ttl_seconds == Some(0) {
            "`ttl_seconds` is 0; give at least 1, or leave it out for a lease without end".into()
        } else if self.max_run_seconds == Some(0) {
            "`max_run_seconds` is 0; give at least 1, or leave it out for no limit".into()
        } else if self.hold_out_seconds.is_some_and(|seconds| seconds > 0) && !self.wait {
            "only a request that waits can hold out; add `wait`, or drop `hold_out_seconds`".into()
        } else if self.pods.as_ref().is_some_and(|pods| pods.members.len() != containers) {
            "there must be one pod for each container".into()
        } else {
            for (name, uid) in self.pods.iter().flat_map(|pods| &pods.members) {
                check_tenant_name(name).and(check_text("a pod's UID", uid))?;
            }
            self.user.iter().try_for_each(|user| check_text("`user`", user))?;
            return self.needs.iter().chain(&self.prefers).try_for_each(|each| each.check());
        };
        Err(Refusal::Invalid(problem))
    }
}

/// What a demand can need or prefer of its GPUs.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Conditions {
    /// All lie within this level, or a tighter one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub level: Option<Level>,
    /// The model's name has these words, in any case: `h100` is in `NVIDIA H100 80GB HBM3`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    /// Each has at least this much memory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_mib: Option<u32>,
    /// Each reaches a NIC through PCIe switches alone.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub near_nic: bool,
    /// Their nodes have an agent that starts ranks.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub launcher: bool,
    /// Their nodes have all of these labels.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
}

impl Conditions {
    fn check(&self) -> Result<(), Refusal> {
        if let Some(model) = &self.model {
            check_text("`model`", model)?;
            if words(model).next().is_none() {
                return Err(Refusal::Invalid("`model` is empty; give a name such as H100".into()));
            }
        }
        check_labels(&self.labels)
    }

    pub(crate) fn admits_model(&self, model: Option<&str>) -> bool {
        let Some(wanted) = &self.model else { return true };
        let starts_with_wanted = |skipped| {
            let mut own = words(model.unwrap_or_default()).skip(skipped);
            words(wanted).all(|word| own.next().is_some_and(|own| own.eq_ignore_ascii_case(word)))
        };
        (0..words(model.unwrap_or_default()).count()).any(starts_with_wanted)
    }
}

fn words(name: &str) -> impl Iterator<Item = &str> {
    name.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty())
}

/// What holds all the GPUs of an allocation, tightest first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    /// NVLinks connect them, within a node or in an NVLink domain.
    Nvlink,
    /// One node.
    Node,
    /// One rack.
    Rack,
    /// One spine.
    Spine,
    /// Nothing smaller than the cluster.
    Anywhere,
}

impl Level {
    pub(super) fn noun(self) -> &'static str {
        match self {
            Self::Nvlink => "NVLink domain",
            Self::Node => "node",
            Self::Rack => "rack",
            Self::Spine => "spine",
            Self::Anywhere => "cluster",
        }
    }
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Nvlink => "nvlink",
            Self::Anywhere => "anywhere",
            other => other.noun(),
        })
    }
}
