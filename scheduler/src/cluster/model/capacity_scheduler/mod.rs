//! Reads YARN's `capacity-scheduler.xml` as queues.
//!
//! The tree is translated into our own file of queues, whose reader then checks it. Each property
//! that the translation uses is taken out, and those that are left get a note.

mod capacity;
mod notes;
mod properties;

use std::collections::{BTreeMap, HashMap, HashSet};

use tightknit_topology::shared::{excerpt, invalid, plain_text};
use tightknit_topology::{Error, MAX_INPUT_BYTES};

use super::limits::{MAX_QUEUE_DEPTH, MAX_QUEUES};
use super::queue_file::{check_name, read_own_format};
use super::queues::{Amount, Queues, WHOLE};
use crate::cluster::listed;
use capacity::Capacity;
use properties::Value;

const PREFIX: &str = "yarn.scheduler.capacity.";
const ROOT: &str = "root";
/// What turns preemption on. It belongs in yarn-site.xml, but YARN also reads it from this file.
const PREEMPTION: &str = "yarn.resourcemanager.scheduler.monitor.enable";

/// `None` if the input is not XML.
pub(super) fn read(input: &[u8]) -> Option<Result<(Queues, Vec<String>), Error>> {
    if input.len() > MAX_INPUT_BYTES {
        return None;
    }
    let text = plain_text(input);
    let first_line = text.lines().map(str::trim).find(|line| !line.is_empty())?;
    let is_fenced_xml = first_line.starts_with("```") && text.contains("<configuration");
    (first_line.starts_with('<') || is_fenced_xml).then(|| translate(&text))
}

fn translate(xml: &str) -> Result<(Queues, Vec<String>), Error> {
    let mut translator = Translator { properties: properties::parse(xml)?, ..Default::default() };
    let tree = translator.read_tree(ROOT, 0)?;
    if tree.is_empty() {
        let problem = "it is missing; pass capacity-scheduler.xml, which lists the queues there";
        return Err(invalid(format!("{PREFIX}{ROOT}.queues"), problem));
    }
    // The root is the whole cluster, whatever it says.
    translator.take(ROOT, "capacity");
    translator.take(ROOT, "maximum-capacity");
    translator.take_running_state(ROOT);
    let whole = Amount::BasisPoints(WHOLE);
    let root = Inherited {
        guaranteed: Some(Absolute::of_cluster(whole)),
        maximum: Absolute::of_cluster(whole),
        max_run_seconds: translator.lifetime(ROOT, None)?,
        preemptible: translator.preemptible(ROOT)?,
    };
    let queues = translator.siblings(&tree, &root)?;

    let preemption = translator.properties.remove(PREEMPTION);
    let preemption = preemption.is_some_and(|value| value.text.eq_ignore_ascii_case("true"));
    let json = format!(r#"{{"preemption": {preemption}, "queues": {queues}}}"#);
    Ok((read_own_format(json.as_bytes())?, translator.into_notes(preemption)))
}

struct YarnQueue {
    name: String,
    /// Such as `root.a.b`.
    path: String,
    children: Vec<YarnQueue>,
}

/// An amount in absolute terms.
#[derive(Clone, Copy)]
enum Absolute {
    Gpus(f64),
    /// From 0 to 1.
    OfCluster(f64),
}

impl Absolute {
    fn of_cluster(amount: Amount) -> Self {
        Self::OfCluster(1.0).part(amount)
    }

    /// A child's amount, where this is its parent's.
    fn part(self, amount: Amount) -> Self {
        match (self, amount) {
            (_, Amount::Gpus(gpus)) => Self::Gpus(gpus as f64),
            (Self::Gpus(whole), _) => Self::Gpus(amount.of(whole)),
            (Self::OfCluster(whole), _) => Self::OfCluster(amount.of(whole)),
        }
    }
}

/// What a queue's children need to know of it.
struct Inherited {
    guaranteed: Option<Absolute>,
    maximum: Absolute,
    max_run_seconds: Option<u32>,
    preemptible: Option<bool>,
}

#[derive(Default)]
struct Translator {
    /// The properties that have not been used yet.
    properties: BTreeMap<String, Value>,
    paths: HashSet<String>,
    /// How many queues have each name.
    name_counts: HashMap<String, usize>,
    /// The paths of the queues that each note is about.
    paths_by_note: BTreeMap<&'static str, Vec<String>>,
}

impl Translator {
    fn take(&mut self, path: &str, setting: &str) -> Option<Value> {
        self.properties.remove(&format!("{PREFIX}{path}.{setting}"))
    }

    /// Takes a setting and reads it. `expected` describes what `parse` accepts.
    fn take_parsed<T>(
        &mut self,
        path: &str,
        setting: &str,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        let Some(Value { text, line }) = self.take(path, setting) else { return Ok(None) };
        let Some(value) = parse(&text) else {
            let problem = format!(
                "`{setting}` of {} is `{}`; give {expected}",
                excerpt(path),
                excerpt(&text)
            );
            return Err(invalid(format!("line {line}"), problem));
        };
        Ok(Some(value))
    }

    fn note(&mut self, path: &str, note: &'static str) {
        self.paths_by_note.entry(note).or_default().push(excerpt(path));
    }

    fn read_tree(&mut self, parent: &str, depth: usize) -> Result<Vec<YarnQueue>, Error> {
        let Some(Value { text, line }) = self.take(parent, "queues") else { return Ok(Vec::new()) };
        let error = |problem: String| invalid(format!("line {line}"), problem);
        let mut queues = Vec::new();
        for name in text.split(',').map(str::trim).filter(|name| !name.is_empty()) {
            check_name(name).map_err(error)?;
            let path = format!("{parent}.{name}");
            if !self.paths.insert(path.clone()) {
                return Err(error(format!("`{name}` is listed twice; keep one")));
            }
            if self.paths.len() > MAX_QUEUES || depth >= MAX_QUEUE_DEPTH {
                return Err(error(format!(
                    "the limits are {MAX_QUEUES} queues, {MAX_QUEUE_DEPTH} deep; merge some"
                )));
            }
            *self.name_counts.entry(name.into()).or_default() += 1;
            let children = self.read_tree(&path, depth + 1)?;
            queues.push(YarnQueue { name: name.into(), path, children });
        }
        Ok(queues)
    }

    /// Translates the children of one queue into a JSON list.
    fn siblings(&mut self, queues: &[YarnQueue], parent: &Inherited) -> Result<String, Error> {
        let mut capacities = Vec::new();
        for queue in queues {
            capacities.push(self.capacity(&queue.path, "capacity")?);
        }
        let mut entries = Vec::new();
        for (queue, mut guaranteed) in queues.iter().zip(capacity::guarantees(&capacities)) {
            if parent.guaranteed.is_none() && guaranteed.take().is_some() {
                self.note(&queue.path, "no guarantee, because the parent has none");
            }
            entries.push(self.queue(queue, guaranteed, parent)?);
        }
        Ok(format!("[{}]", entries.join(", ")))
    }

    /// Translates a queue into a JSON object.
    fn queue(
        &mut self,
        queue: &YarnQueue,
        guaranteed: Option<Amount>,
        parent: &Inherited,
    ) -> Result<String, Error> {
        let path = &queue.path;
        self.take_running_state(path);
        let maximum = self.maximum(path)?;
        let own = Inherited {
            guaranteed: parent.guaranteed.zip(guaranteed).map(|(whole, part)| whole.part(part)),
            maximum: maximum.map_or(parent.maximum, |maximum| parent.maximum.part(maximum)),
            max_run_seconds: self.lifetime(path, parent.max_run_seconds)?,
            preemptible: self.preemptible(path)?.or(parent.preemptible),
        };
        let is_leaf = queue.children.is_empty();
        let user_limit = if is_leaf { self.user_limit(path, &own)? } else { None };

        let mut fields = vec![format!(r#""name": "{}""#, self.unique_name(queue))];
        let amounts =
            [("guaranteed", guaranteed), ("maximum", maximum), ("user_limit", user_limit)];
        for (field, amount) in amounts {
            fields.extend(amount.map(|amount| format!(r#""{field}": "{amount}""#)));
        }
        fields.extend(own.max_run_seconds.map(|limit| format!(r#""max_run_seconds": {limit}"#)));
        fields.extend(own.preemptible.map(|may| format!(r#""preemptible": {may}"#)));
        fields.push(format!(r#""queues": {}"#, self.siblings(&queue.children, &own)?));
        Ok(format!("{{{}}}", fields.join(", ")))
    }

    /// YARN lets queues under different parents share a name, and we do not.
    fn unique_name(&mut self, queue: &YarnQueue) -> String {
        let below_root = &queue.path[ROOT.len() + 1..];
        if self.name_counts[&queue.name] == 1 || below_root == queue.name {
            return queue.name.clone();
        }
        self.note(&queue.path, "named by the path, as in `a-b`, because queues share the name");
        below_root.replace('.', "-")
    }

    fn capacity(&mut self, path: &str, setting: &str) -> Result<Option<Capacity>, Error> {
        // -1 stands for no maximum.
        let parse = |text: &str| match text.parse() {
            Ok(-1.0) => Some(None),
            _ => Capacity::parse(text).map(Some),
        };
        let capacity = self.take_parsed(path, setting, Capacity::EXPECTED, parse)?.flatten();
        if capacity == Some(Capacity::WithoutGpus) {
            self.note(
                path,
                "a capacity without `yarn.io/gpu` is left out, since queues share GPUs",
            );
        }
        Ok(capacity)
    }

    fn maximum(&mut self, path: &str) -> Result<Option<Amount>, Error> {
        let capacity = self.capacity(path, "maximum-capacity")?;
        if matches!(capacity, Some(Capacity::Weight(_))) {
            self.note(path, "a weight as `maximum-capacity` has no counterpart, and is left out");
        }
        let maximum = capacity.and_then(Capacity::amount);
        Ok(maximum.filter(|&maximum| maximum != Amount::BasisPoints(WHOLE)))
    }

    /// YARN's limit is a multiple of the queue's guarantee, and ours a share of its maximum.
    fn user_limit(&mut self, path: &str, own: &Inherited) -> Result<Option<Amount>, Error> {
        let parse = |text: &str| match text.parse() {
            Ok(-1.0) => Some(f64::INFINITY),
            _ => capacity::number(text),
        };
        let factor = self.take_parsed(path, "user-limit-factor", "a number, or -1", parse)?;
        let Some(factor) = factor else {
            self.note(path, "no `user_limit`, though YARN's `user-limit-factor` defaults to 1");
            return Ok(None);
        };
        Ok(match (own.guaranteed, own.maximum) {
            _ if factor.is_infinite() => None,
            (Some(Absolute::Gpus(gpus)), _) => Some(Amount::Gpus((factor * gpus).ceil() as usize)),
            (Some(Absolute::OfCluster(guaranteed)), Absolute::OfCluster(maximum)) => {
                let limit = factor * guaranteed;
                (limit < maximum).then(|| capacity::share(100.0 * limit / maximum))
            }
            _ => {
                self.note(path, "`user-limit-factor` is left out, as it gives no share of GPUs");
                None
            }
        })
    }

    /// A lifetime below 0 is the parent's, and one of 0 lifts the parent's.
    fn lifetime(&mut self, path: &str, inherited: Option<u32>) -> Result<Option<u32>, Error> {
        let parse = |text: &str| text.parse::<i64>().ok();
        let seconds = self.take_parsed(path, "maximum-application-lifetime", "seconds", parse)?;
        Ok(match seconds {
            None | Some(..0) => inherited,
            Some(0) => inherited.map(|_| u32::MAX),
            Some(seconds) => Some(seconds.try_into().unwrap_or(u32::MAX)),
        })
    }

    fn preemptible(&mut self, path: &str) -> Result<Option<bool>, Error> {
        let parse = |text: &str| text.to_ascii_lowercase().parse::<bool>().ok();
        let is_disabled = self.take_parsed(path, "disable_preemption", "true or false", parse)?;
        Ok(is_disabled.map(|is_disabled| !is_disabled))
    }

    /// All of our queues run, so only another state needs a note.
    fn take_running_state(&mut self, path: &str) {
        if self.take(path, "state").is_some_and(|state| !state.text.eq_ignore_ascii_case("RUNNING"))
        {
            self.note(path, "a `state` other than RUNNING has no counterpart; requests are taken");
        }
    }

    fn into_notes(self, has_preemption: bool) -> Vec<String> {
        let mut notes = Vec::new();
        if !has_preemption {
            notes.push(format!(
                "preemption is off, as is YARN's default; to turn it on, set {PREEMPTION} to true \
                 in this file"
            ));
        }
        for (note, paths) in &self.paths_by_note {
            notes.push(format!("{}: {note}", listed(paths)));
        }
        notes.extend(notes::of_unused(self.properties.keys(), &self.paths));
        notes
    }
}
