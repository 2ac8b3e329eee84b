//! The file of queues.

use std::collections::HashSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize, Serializer};
use tightknit_topology::Error;
use tightknit_topology::shared::{self, Located, excerpt, invalid};

pub(crate) const DEFAULT_QUEUE: &str = "default";
pub(super) const MAX_DEPTH: usize = 6;
const MAX_QUEUES: usize = 1000;
const MAX_NAME_BYTES: usize = 64;
const MAX_GPUS: usize = 100_000_000;
const DEFAULT_GRACE_SECONDS: u32 = 60;
/// 100 %, in hundredths of a per cent.
const WHOLE: usize = 10_000;

/// A tree of queues, with the shares of each. The default is one queue, `default`, and no preemption.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Document")]
pub struct Queues {
    preemption: bool,
    grace_seconds: u32,
    pub(super) queues: Vec<Queue>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub(super) struct Queue {
    pub name: Arc<str>,
    pub guaranteed: Option<Amount>,
    pub maximum: Option<Amount>,
    pub user_limit: Option<Amount>,
    pub preemptible: Option<bool>,
    pub queues: Vec<Queue>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Amount {
    Gpus(usize),
    /// In hundredths of a per cent.
    Share(usize),
}

impl Amount {
    /// In GPUs, where the whole is `whole`. Fractions stay, so that nested shares are rounded once.
    pub fn of(self, whole: f64) -> f64 {
        match self {
            Self::Gpus(gpus) => gpus as f64,
            Self::Share(share) => whole * share as f64 / WHOLE as f64,
        }
    }
}

impl Serialize for Amount {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        match *self {
            Self::Gpus(gpus) => output.collect_str(&gpus),
            Self::Share(share) => output.collect_str(&format_args!("{}%", share as f64 / 100.0)),
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    preemption: Option<bool>,
    grace_seconds: Option<u32>,
    queues: Vec<Entry>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    name: Located,
    guaranteed: Option<Located>,
    maximum: Option<Located>,
    user_limit: Option<Located>,
    preemptible: Option<bool>,
    queues: Option<Vec<Entry>>,
}

impl Default for Queues {
    fn default() -> Self {
        let default = Queue {
            name: DEFAULT_QUEUE.into(),
            guaranteed: Some(Amount::Share(WHOLE)),
            maximum: None,
            user_limit: None,
            preemptible: None,
            queues: Vec::new(),
        };
        Self { preemption: false, grace_seconds: DEFAULT_GRACE_SECONDS, queues: vec![default] }
    }
}

impl Queues {
    /// Reads YAML or JSON.
    pub fn parse(input: &[u8]) -> Result<Self, Error> {
        let document: Option<Document> = shared::document(input)?;
        document.ok_or_else(no_queues)?.try_into()
    }

    /// How long a preempted allocation has to leave; `None` if none is ever preempted.
    pub fn grace_seconds(&self) -> Option<u32> {
        self.preemption.then_some(self.grace_seconds)
    }
}

fn no_queues() -> Error {
    invalid("queues", "there are none; write `queues:` and below it `- name: default`")
}

impl TryFrom<Document> for Queues {
    type Error = Error;

    fn try_from(document: Document) -> Result<Self, Error> {
        if document.queues.is_empty() {
            return Err(no_queues());
        }
        let whole = Bounds {
            depth: 0,
            guaranteed: Some(Amount::Share(WHOLE)),
            maximum: Some(Amount::Share(WHOLE)),
        };
        Ok(Self {
            preemption: document.preemption.unwrap_or(true),
            grace_seconds: document.grace_seconds.unwrap_or(DEFAULT_GRACE_SECONDS),
            queues: read_siblings(&document.queues, whole, &mut HashSet::new())?,
        })
    }
}

/// A queue's shares in GPUs, or as a share of the whole cluster.
#[derive(Clone, Copy)]
struct Bounds {
    depth: usize,
    guaranteed: Option<Amount>,
    maximum: Option<Amount>,
}

fn read_siblings(
    entries: &[Entry],
    parent: Bounds,
    names: &mut HashSet<String>,
) -> Result<Vec<Queue>, Error> {
    let (mut shares, mut gpus) = (0, 0);
    let read = |entry: &Entry| {
        let name = entry.name.text();
        let refuse = |at: &Located, problem: String| {
            invalid(at.place(|| format!("queue `{}`", excerpt(name))), problem)
        };
        check_name(name, parent.depth, names).map_err(|problem| refuse(&entry.name, problem))?;
        let amount = |field, value: &Option<Located>| {
            let read = |value: &Located| {
                read_amount(field, value.text()).map_err(|problem| refuse(value, problem))
            };
            value.as_ref().map(read).transpose()
        };
        let (guaranteed, maximum) =
            (amount("guaranteed", &entry.guaranteed)?, amount("maximum", &entry.maximum)?);
        let bounds = Bounds {
            depth: parent.depth + 1,
            guaranteed: within(guaranteed, parent.guaranteed).filter(|amount| amount.of(1.0) > 0.0),
            maximum: within(maximum, parent.maximum).or(parent.maximum),
        };
        match guaranteed {
            Some(Amount::Share(share)) => shares += share,
            Some(Amount::Gpus(count)) => gpus += count,
            None => {}
        }
        let problem = if (shares > 0 || gpus > 0) && parent.guaranteed.is_none() {
            "is guaranteed a part of a queue that has no guarantee; give that one `guaranteed` too"
        } else if shares > WHOLE || exceeds(Some(Amount::Gpus(gpus)), parent.guaranteed) {
            "and the queues beside it are guaranteed more than there is to share; lower some"
        } else if exceeds(bounds.guaranteed, bounds.maximum) {
            "is guaranteed more than its maximum; lower the one or raise the other"
        } else {
            return Ok(Queue {
                name: name.into(),
                guaranteed,
                maximum,
                user_limit: amount("user_limit", &entry.user_limit)?,
                preemptible: entry.preemptible,
                queues: read_siblings(entry.queues.as_deref().unwrap_or_default(), bounds, names)?,
            });
        };
        Err(refuse(entry.guaranteed.as_ref().unwrap_or(&entry.name), format!("`{name}` {problem}")))
    };
    entries.iter().map(read).collect()
}

fn check_name(name: &str, depth: usize, names: &mut HashSet<String>) -> Result<(), String> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    if !is_plain || !(1..=MAX_NAME_BYTES).contains(&name.len()) {
        Err(format!(
            "`{}` is not a name; use 1 to {MAX_NAME_BYTES} letters, digits, `-` or `_`",
            excerpt(name)
        ))
    } else if !names.insert(name.into()) {
        Err(format!("`{name}` is defined twice; give each queue in the tree its own name"))
    } else if names.len() > MAX_QUEUES {
        Err(format!("there are over {MAX_QUEUES} queues, which is the limit"))
    } else if depth >= MAX_DEPTH {
        Err(format!("`{name}` is over {MAX_DEPTH} queues deep, which is the limit"))
    } else {
        Ok(())
    }
}

fn read_amount(field: &str, text: &str) -> Result<Amount, String> {
    let amount = match text.trim().strip_suffix('%') {
        Some(share) => (share.trim().replace(',', ".").parse::<f64>().ok())
            .filter(|share| (0.0..=100.0).contains(share))
            .map(|share| Amount::Share((share * 100.0 + 1e-6) as usize)),
        None => text.trim().parse().ok().filter(|&gpus| gpus <= MAX_GPUS).map(Amount::Gpus),
    };
    amount.ok_or_else(|| {
        format!("`{field}` is `{}`; give a share from 0% to 100%, such as `25%`, or a whole number of GPUs", excerpt(text))
    })
}

fn within(amount: Option<Amount>, parent: Option<Amount>) -> Option<Amount> {
    match (amount?, parent) {
        (Amount::Share(share), Some(Amount::Share(whole))) => {
            Some(Amount::Share((share * whole).div_ceil(WHOLE)))
        }
        (Amount::Share(share), Some(Amount::Gpus(whole))) => {
            Some(Amount::Gpus((share * whole).div_ceil(WHOLE)))
        }
        (amount, _) => Some(amount),
    }
}

/// GPUs and shares of the cluster compare only once its size is known.
fn exceeds(amount: Option<Amount>, limit: Option<Amount>) -> bool {
    matches!((amount, limit), (Some(Amount::Gpus(a)), Some(Amount::Gpus(b))) | (Some(Amount::Share(a)), Some(Amount::Share(b))) if a > b)
}
