//! Conditions as people write them in a flag or an annotation.

use crate::{Conditions, Level, Require};

/// Reads words such as `nvlink` and `model=H100`. The error names the word and the fix.
pub fn conditions<'a>(words: impl Iterator<Item = &'a str>) -> Result<Conditions, String> {
    let mut conditions = Conditions::default();
    for word in words {
        add(&mut conditions, word.trim()).map_err(|fix| format!("{word:?}: {fix}"))?;
    }
    Ok(conditions)
}

fn add(conditions: &mut Conditions, word: &str) -> Result<(), &'static str> {
    const UNKNOWN: &str = "give nvlink, socket, node, rack, spine, level=nvlink, model=NAME, \
                           memory-mib=N, near-nic or label:NAME=VALUE";
    let level = |name: &str| match name.to_lowercase().as_str() {
        "nvlink" => Ok(Level::Nvlink),
        "node" => Ok(Level::Node),
        "rack" => Ok(Level::Rack),
        "spine" => Ok(Level::Spine),
        _ => Err(UNKNOWN),
    };
    let (name, value) =
        word.split_once('=').map_or((word, None), |(name, value)| (name, Some(value)));
    let was_set = match (
        name.to_lowercase().replace('_', "-").as_str(),
        name.strip_prefix("label:"),
        value,
    ) {
        (_, Some(label), Some(value)) => {
            conditions.labels.insert(label.into(), value.into()).is_some()
        }
        ("nvlink", _, None) => conditions.links.replace(Require::Nvlink).is_some(),
        ("socket", _, None) => conditions.links.replace(Require::Socket).is_some(),
        ("near-nic", _, None) => std::mem::replace(&mut conditions.near_nic, true),
        ("level", _, Some(name)) | (name, _, None) => {
            conditions.level.replace(level(name)?).is_some()
        }
        ("model", _, Some(model)) => conditions.model.replace(model.into()).is_some(),
        ("memory-mib", _, Some(mib)) => conditions
            .memory_mib
            .replace(mib.parse().map_err(|_| "give a whole number of MiB")?)
            .is_some(),
        _ => return Err(UNKNOWN),
    };
    if was_set { Err("a condition of this kind is given already; keep one") } else { Ok(()) }
}
