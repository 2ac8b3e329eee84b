//! What a request can need or prefer of its GPUs.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use super::measurement::SlowLinks;
use super::names::NodeName;
use super::refusal::Refusal;
use super::text::{check_labels, check_text};

/// What a request can need or prefer of its GPUs.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Conditions {
    /// All GPUs lie within this level, or a tighter one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub level: Option<Level>,
    /// The model's name has these words, in any case: `h100` is in `NVIDIA H100 80GB HBM3`.
    /// Alternatives are separated by `|`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    /// Each GPU has at least this much memory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_mib: Option<u32>,
    /// Each GPU reaches a NIC through PCIe switches alone.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub near_nic: bool,
    /// The nodes have an agent that starts ranks.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub launcher: bool,
    /// The nodes' agents are new enough to run jobs.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub runs_jobs: bool,
    /// None of these nodes is used.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub not_nodes: BTreeSet<NodeName>,
    /// No node has one of these links measured slow.
    #[serde(skip_serializing_if = "SlowLinks::is_empty")]
    pub not_slow: SlowLinks,
    /// The nodes have all of these labels.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
}

impl Conditions {
    pub(super) fn check(&self) -> Result<(), Refusal> {
        if let Some(model) = &self.model {
            check_text("`model`", model)?;
            if !model.split('|').all(is_model_name) {
                return Err(Refusal::Invalid("`model` is empty; give a name such as H100".into()));
            }
        }
        check_labels(&self.labels)
    }

    /// Whether a GPU of this model meets the condition on models.
    pub(crate) fn admits_model(&self, model: Option<&str>) -> bool {
        let Some(wanted) = &self.model else { return true };
        wanted.split('|').any(|alternative| is_of_model(model, alternative))
    }

    /// Each condition that is set, by itself and with the name of its field. Preferences are
    /// granted in this order.
    pub(in crate::cluster) fn one_by_one(self) -> impl Iterator<Item = (&'static str, Self)> {
        let Self {
            level,
            model,
            memory_mib,
            near_nic,
            launcher,
            runs_jobs,
            not_nodes,
            not_slow,
            labels,
        } = self;
        let singles = [
            (Self::LEVEL_FIELD, Self { level, ..Self::default() }),
            ("model", Self { model, ..Self::default() }),
            ("memory_mib", Self { memory_mib, ..Self::default() }),
            ("near_nic", Self { near_nic, ..Self::default() }),
            ("launcher", Self { launcher, ..Self::default() }),
            ("runs_jobs", Self { runs_jobs, ..Self::default() }),
            ("not_nodes", Self { not_nodes, ..Self::default() }),
            ("not_slow", Self { not_slow, ..Self::default() }),
            ("labels", Self { labels, ..Self::default() }),
        ];
        singles.into_iter().filter(|(_, single)| *single != Self::default())
    }

    pub(in crate::cluster) const LEVEL_FIELD: &str = "level";
}

/// Whether a text has any word that a model's name could have.
pub(super) fn is_model_name(text: &str) -> bool {
    words(text).next().is_some()
}

/// Whether the name of a GPU's model has the words of `wanted`, in a row and in any case.
pub(crate) fn is_of_model(model: Option<&str>, wanted: &str) -> bool {
    let mut rest = words(model.unwrap_or_default());
    loop {
        let from_here = rest.clone();
        if rest.next().is_none() {
            return false;
        }
        if starts_with(from_here, wanted) {
            return true;
        }
    }
}

fn words(name: &str) -> impl Iterator<Item = &str> + Clone {
    name.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty())
}

/// Whether some words begin with those of `wanted`, in any case.
fn starts_with<'a>(mut given: impl Iterator<Item = &'a str>, wanted: &str) -> bool {
    words(wanted).all(|word| given.next().is_some_and(|next| next.eq_ignore_ascii_case(word)))
}

/// What holds all the GPUs of an allocation, tightest first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    /// NVLinks connect the GPUs, within a node or in an NVLink domain.
    Nvlink,
    /// One node.
    Node,
    /// One rack.
    Rack,
    /// One spine.
    Spine,
    /// Nothing smaller than a zone, or the cluster.
    Anywhere,
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Nvlink => "nvlink",
            Self::Node => "node",
            Self::Rack => "rack",
            Self::Spine => "spine",
            Self::Anywhere => "anywhere",
        })
    }
}
