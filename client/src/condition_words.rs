//! Parses conditions as people write them in a flag or an annotation.

use crate::{Conditions, Level, Require};

const UNKNOWN_WORD: &str = "give nvlink, socket, node, rack, spine, level=nvlink, model=NAME, \
                            memory-mib=N, near-nic, not-slow or label:NAME=VALUE";
const GIVEN_TWICE: &str = "a condition of this kind is given already; keep one";

/// Reads words such as `nvlink` and `model=H100`. The error names the word and the fix.
pub fn conditions<'a>(words: impl Iterator<Item = &'a str>) -> Result<Conditions, String> {
    let mut conditions = Conditions::default();
    for word in words {
        let outcome = match word.trim().split_once('=') {
            Some((name, value)) => add_with_value(&mut conditions, name, value),
            None => add_bare(&mut conditions, word.trim()),
        };
        outcome.map_err(|fix| format!("{word:?}: {fix}"))?;
    }
    Ok(conditions)
}

/// Adds a condition that has no value, such as `nvlink`.
fn add_bare(conditions: &mut Conditions, name: &str) -> Result<(), &'static str> {
    match normalized(name).as_str() {
        "nvlink" => set_once(&mut conditions.links, Require::Nvlink),
        "socket" => set_once(&mut conditions.links, Require::Socket),
        "near-nic" if conditions.near_nic => Err(GIVEN_TWICE),
        "near-nic" => {
            conditions.near_nic = true;
            Ok(())
        }
        "not-slow" if conditions.not_slow => Err(GIVEN_TWICE),
        "not-slow" => {
            conditions.not_slow = true;
            Ok(())
        }
        other => set_once(&mut conditions.level, parse_level(other)?),
    }
}

/// Adds a condition of the form `name=value`.
fn add_with_value(
    conditions: &mut Conditions,
    name: &str,
    value: &str,
) -> Result<(), &'static str> {
    if let Some(label) = name.strip_prefix("label:") {
        if conditions.labels.contains_key(label) {
            return Err(GIVEN_TWICE);
        }
        conditions.labels.insert(label.into(), value.into());
        return Ok(());
    }
    match normalized(name).as_str() {
        "level" => set_once(&mut conditions.level, parse_level(value)?),
        "model" => set_once(&mut conditions.model, value.into()),
        "memory-mib" => {
            let mib = value.parse().map_err(|_| "give a whole number of MiB")?;
            set_once(&mut conditions.memory_mib, mib)
        }
        _ => Err(UNKNOWN_WORD),
    }
}

fn normalized(name: &str) -> String {
    name.to_lowercase().replace('_', "-")
}

fn parse_level(name: &str) -> Result<Level, &'static str> {
    match name.to_lowercase().as_str() {
        "nvlink" => Ok(Level::Nvlink),
        "node" => Ok(Level::Node),
        "rack" => Ok(Level::Rack),
        "spine" => Ok(Level::Spine),
        _ => Err(UNKNOWN_WORD),
    }
}

fn set_once<T>(field: &mut Option<T>, value: T) -> Result<(), &'static str> {
    if field.is_some() {
        return Err(GIVEN_TWICE);
    }
    *field = Some(value);
    Ok(())
}
