//! Reads the file of queues, and checks that its quotas add up.

use std::collections::{BTreeMap, HashSet};
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::sync::Arc;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use tightknit_topology::Error;
use tightknit_topology::shared::{self, FieldLimit, Located, SizeLimits, excerpt, invalid};

use super::capacity_scheduler;
use super::conditions::is_model_name;
use super::integer::Integer;
use super::limits::{MAX_QUEUE_DEPTH, MAX_QUEUES};
use super::queues::{Amount, DEFAULT_GRACE_SECONDS, QueueSettings, Queues, WHOLE};
use crate::resources::Amounts;

const MAX_QUEUE_NAME_BYTES: usize = 64;
const MAX_AMOUNT_GPUS: usize = 100_000_000;
/// How many models one queue may limit.
const MAX_MODEL_LIMITS: usize = 32;
const MAX_MODEL_NAME_BYTES: usize = 64;
/// With these defaults, a container of the most GPUs is still within the limit on amounts.
const MAX_PER_GPU: Amounts = Amounts { millicpus: 4_096_000, host_memory_mib: 1 << 23 };
const LIMITS: SizeLimits = SizeLimits {
    values: 300_000,
    fields: &[FieldLimit {
        path: "*queues",
        max: MAX_QUEUES,
        entries: "queues",
        fix: "merge some",
    }],
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    preemption: Option<bool>,
    grace_seconds: Option<Integer>,
    backfill_seconds: Option<Integer>,
    usage_half_life_seconds: Option<Integer>,
    queues: Vec<Entry>,
}

/// One queue as it is written. A [`Located`] value knows its line, for messages.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    name: Located,
    guaranteed: Option<Located>,
    maximum: Option<Located>,
    user_limit: Option<Located>,
    preemptible: Option<bool>,
    max_run_seconds: Option<Integer>,
    max_priority: Option<Integer>,
    max_idle_seconds: Option<Integer>,
    model_limits: Option<BTreeMap<String, Integer>>,
    usage_half_life_seconds: Option<Integer>,
    cpus_per_gpu: Option<Located>,
    host_memory_mib_per_gpu: Option<Integer>,
    stop_overuse: Option<bool>,
    queues: Option<Vec<Entry>>,
}

impl Queues {
    /// Reads YAML, JSON or YARN's `capacity-scheduler.xml`.
    pub fn parse(input: &[u8]) -> Result<Self, Error> {
        Self::parse_with_notes(input).map(|(queues, _notes)| queues)
    }

    /// Like [`Self::parse`], with a note for each setting of YARN's that was not carried over.
    /// Show them to the user.
    pub fn parse_with_notes(input: &[u8]) -> Result<(Self, Vec<String>), Error> {
        match capacity_scheduler::read(input) {
            Some(translated) => translated,
            None => Ok((read_own_format(input)?, Vec::new())),
        }
    }
}

pub(super) fn read_own_format(input: &[u8]) -> Result<Queues, Error> {
    let document: Option<Document> = shared::document(input, &LIMITS)?;
    read_document(document.ok_or_else(no_queues)?)
}

impl<'de> Deserialize<'de> for Queues {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        read_document(Document::deserialize(input)?).map_err(D::Error::custom)
    }
}

fn no_queues() -> Error {
    invalid("queues", "there are none; write `queues:` and below it `- name: default`")
}

fn read_document(document: Document) -> Result<Queues, Error> {
    if document.queues.is_empty() {
        return Err(no_queues());
    }
    let cluster = Bounds {
        depth: 0,
        guaranteed: Some(Amount::BasisPoints(WHOLE)),
        maximum: Some(Amount::BasisPoints(WHOLE)),
    };
    let seconds = |field: &str, value: Option<Integer>| {
        let seconds = value.map(|value| value.within(0..=u32::MAX)).transpose();
        seconds.map_err(|problem| invalid(field, format!("it {problem}")))
    };
    let grace_seconds = seconds("grace_seconds", document.grace_seconds)?;
    let half_life = seconds("usage_half_life_seconds", document.usage_half_life_seconds)?;
    Ok(Queues {
        preemption: document.preemption.unwrap_or(true),
        grace_seconds: grace_seconds.unwrap_or(DEFAULT_GRACE_SECONDS),
        backfill_seconds: seconds("backfill_seconds", document.backfill_seconds)?,
        usage_half_life_seconds: half_life,
        queues: read_siblings(&document.queues, cluster, &mut HashSet::new())?,
    })
}

/// A queue's quota in absolute terms: in GPUs, or as a part of the whole cluster.
#[derive(Clone, Copy)]
struct Bounds {
    depth: usize,
    guaranteed: Option<Amount>,
    maximum: Option<Amount>,
}

impl Bounds {
    fn of_child(self, guaranteed: Option<Amount>, maximum: Option<Amount>) -> Self {
        Self {
            depth: self.depth + 1,
            guaranteed: absolute(guaranteed, self.guaranteed).filter(|amount| amount.of(1.0) > 0.0),
            maximum: absolute(maximum, self.maximum).or(self.maximum),
        }
    }
}

/// The sum of the guarantees of some siblings.
#[derive(Default)]
struct Guarantees {
    basis_points: usize,
    gpus: usize,
}

impl Guarantees {
    fn add(&mut self, guaranteed: Option<Amount>) {
        match guaranteed {
            Some(Amount::BasisPoints(points)) => self.basis_points += points,
            Some(Amount::Gpus(gpus)) => self.gpus += gpus,
            None => {}
        }
    }
}

/// Reads the children of one queue. `names` has the names of all queues read so far.
fn read_siblings(
    entries: &[Entry],
    parent: Bounds,
    names: &mut HashSet<String>,
) -> Result<Vec<QueueSettings>, Error> {
    let mut siblings = Vec::with_capacity(entries.len());
    let mut guarantees = Guarantees::default();
    for entry in entries {
        let name = entry.name.text();
        add_name(name, parent.depth, names).map_err(|problem| entry.error(&entry.name, problem))?;

        let guaranteed = entry.amount("guaranteed", &entry.guaranteed)?;
        let maximum = entry.amount("maximum", &entry.maximum)?;
        let bounds = parent.of_child(guaranteed, maximum);
        guarantees.add(guaranteed);
        if let Err(problem) = check_guarantee(bounds, &guarantees, parent) {
            let value = entry.guaranteed.as_ref().unwrap_or(&entry.name);
            return Err(entry.error(value, format!("`{name}` {problem}")));
        }

        let children = entry.queues.as_deref().unwrap_or_default();
        siblings.push(QueueSettings {
            name: name.into(),
            guaranteed,
            maximum,
            user_limit: entry.amount("user_limit", &entry.user_limit)?,
            preemptible: entry.preemptible,
            max_run_seconds: entry.integer(
                "max_run_seconds",
                entry.max_run_seconds,
                1..=u32::MAX,
            )?,
            max_priority: entry.integer("max_priority", entry.max_priority, i32::MIN..=i32::MAX)?,
            max_idle_seconds: entry.integer(
                "max_idle_seconds",
                entry.max_idle_seconds,
                0..=u32::MAX,
            )?,
            model_limits: entry.model_limits()?,
            usage_half_life_seconds: entry.half_life()?,
            millicpus_per_gpu: entry.millicpus_per_gpu()?,
            host_memory_mib_per_gpu: entry.integer(
                "host_memory_mib_per_gpu",
                entry.host_memory_mib_per_gpu,
                0..=MAX_PER_GPU.host_memory_mib,
            )?,
            stop_overuse: entry.stop_overuse,
            queues: read_siblings(children, bounds, names)?,
        });
    }
    Ok(siblings)
}

impl Entry {
    /// An error about one of the entry's values.
    fn error(&self, value: &Located, problem: String) -> Error {
        invalid(value.place(|| format!("queue `{}`", excerpt(self.name.text()))), problem)
    }

    fn amount(&self, field: &str, value: &Option<Located>) -> Result<Option<Amount>, Error> {
        let Some(value) = value else { return Ok(None) };
        if let Some(amount) = parse_amount(value.text()) {
            return Ok(Some(amount));
        }
        let problem = format!(
            "`{field}` is `{}`; give a share from 0% to 100%, such as `25%`, \
             or a whole number of GPUs",
            excerpt(value.text())
        );
        Err(self.error(value, problem))
    }

    fn integer<T: TryFrom<i64> + PartialOrd + Display>(
        &self,
        field: &str,
        value: Option<Integer>,
        range: RangeInclusive<T>,
    ) -> Result<Option<T>, Error> {
        let number = value.map(|value| value.within(range)).transpose();
        number.map_err(|problem| self.error(&self.name, format!("`{field}` {problem}")))
    }

    fn millicpus_per_gpu(&self) -> Result<Option<u64>, Error> {
        let Some(value) = &self.cpus_per_gpu else { return Ok(None) };
        let cpus = value.text().trim().replace(',', ".").parse().ok();
        match cpus.and_then(Amounts::millicpus_of) {
            Some(millicpus) if millicpus <= MAX_PER_GPU.millicpus => Ok(Some(millicpus)),
            _ => {
                let given = excerpt(value.text());
                let most = MAX_PER_GPU.millicpus / 1000;
                Err(self.error(value, format!("`cpus_per_gpu` is `{given}`; give 0 to {most}")))
            }
        }
    }

    fn half_life(&self) -> Result<Option<u32>, Error> {
        self.integer("usage_half_life_seconds", self.usage_half_life_seconds, 0..=u32::MAX)
    }

    fn model_limits(&self) -> Result<BTreeMap<Arc<str>, usize>, Error> {
        let mut limits = BTreeMap::new();
        for (model, gpus) in self.model_limits.iter().flatten() {
            let gpus = read_model_limit(model, *gpus, limits.len());
            let gpus = gpus.map_err(|problem| self.error(&self.name, problem))?;
            limits.insert(model.as_str().into(), gpus);
        }
        Ok(limits)
    }
}

/// Checks one entry of a queue's `model_limits`, which has `earlier` ones before it.
fn read_model_limit(model: &str, gpus: Integer, earlier: usize) -> Result<usize, String> {
    if earlier >= MAX_MODEL_LIMITS {
        return Err(format!(
            "`model_limits` has over {MAX_MODEL_LIMITS} models, which is the limit"
        ));
    }
    if !is_model_name(model)
        || model.len() > MAX_MODEL_NAME_BYTES
        || model.contains(char::is_control)
    {
        return Err(format!(
            "`{}` in `model_limits` is not a model; \
             give one line of up to {MAX_MODEL_NAME_BYTES} bytes, such as `H100`",
            excerpt(model)
        ));
    }
    gpus.within(0..=MAX_AMOUNT_GPUS).map_err(|problem| format!("the limit of `{model}` {problem}"))
}

pub(super) fn check_name(name: &str) -> Result<(), String> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    if !is_plain || !(1..=MAX_QUEUE_NAME_BYTES).contains(&name.len()) {
        return Err(format!(
            "`{}` is not a name; use 1 to {MAX_QUEUE_NAME_BYTES} letters, digits, `-` or `_`",
            excerpt(name)
        ));
    }
    Ok(())
}

/// Checks the name of a queue at some depth, and adds it to the `names` in use.
fn add_name(name: &str, depth: usize, names: &mut HashSet<String>) -> Result<(), String> {
    check_name(name)?;
    if !names.insert(name.into()) {
        return Err(format!("`{name}` is defined twice; give each queue in the tree its own name"));
    }
    if names.len() > MAX_QUEUES {
        return Err(format!("there are over {MAX_QUEUES} queues, which is the limit"));
    }
    if depth >= MAX_QUEUE_DEPTH {
        return Err(format!("`{name}` is over {MAX_QUEUE_DEPTH} queues deep, which is the limit"));
    }
    Ok(())
}

/// Checks a queue's guarantee, which `siblings` includes. A problem completes "the queue …".
fn check_guarantee(own: Bounds, siblings: &Guarantees, parent: Bounds) -> Result<(), &'static str> {
    let has_guarantees = siblings.basis_points > 0 || siblings.gpus > 0;
    if has_guarantees && parent.guaranteed.is_none() {
        return Err(
            "is guaranteed a part of a queue that has no guarantee; give that one `guaranteed` too",
        );
    }
    let gpus = Some(Amount::Gpus(siblings.gpus));
    if siblings.basis_points > WHOLE || exceeds(gpus, parent.guaranteed) {
        return Err(
            "and the queues beside it are guaranteed more than there is to share; lower some",
        );
    }
    if exceeds(own.guaranteed, own.maximum) {
        return Err("is guaranteed more than its maximum; lower the one or raise the other");
    }
    Ok(())
}

/// Reads `8`, `12.5%` or `12,5 %`.
fn parse_amount(text: &str) -> Option<Amount> {
    let text = text.trim();
    let Some(percent) = text.strip_suffix('%') else {
        let gpus = text.parse().ok()?;
        return (gpus <= MAX_AMOUNT_GPUS).then_some(Amount::Gpus(gpus));
    };
    let percent: f64 = percent.trim().replace(',', ".").parse().ok()?;
    if !(0.0..=100.0).contains(&percent) {
        return None;
    }
    // The small term keeps a product such as 28.999… from being rounded down.
    Some(Amount::BasisPoints((percent * 100.0 + 1e-6) as usize))
}

/// Turns a part of the parent's absolute amount into an absolute amount, rounded up.
fn absolute(amount: Option<Amount>, parent: Option<Amount>) -> Option<Amount> {
    Some(match (amount?, parent) {
        (Amount::BasisPoints(points), Some(Amount::BasisPoints(whole))) => {
            Amount::BasisPoints((points * whole).div_ceil(WHOLE))
        }
        (Amount::BasisPoints(points), Some(Amount::Gpus(whole))) => {
            Amount::Gpus((points * whole).div_ceil(WHOLE))
        }
        (amount, _) => amount,
    })
}

/// Whether an amount is known to be over a limit. GPUs and parts of the cluster compare only once
/// the cluster's size is known.
fn exceeds(amount: Option<Amount>, limit: Option<Amount>) -> bool {
    match (amount, limit) {
        (Some(Amount::Gpus(amount)), Some(Amount::Gpus(limit))) => amount > limit,
        (Some(Amount::BasisPoints(amount)), Some(Amount::BasisPoints(limit))) => amount > limit,
        _ => false,
    }
}
