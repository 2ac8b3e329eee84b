//! Which of a node's labels name its domains.

use std::collections::BTreeMap;
use std::str::FromStr;

use super::Level;
use crate::error::excerpt;

const MAX_LABELS: usize = 64;
/// The most layers of switches that one scheme of labels names.
const MAX_LAYERS: usize = 16;

/// Whose labels these are is in `docs/domains.md`.
const DEFAULT: &str = "\
    nvlink=nvidia.com/gpu.clique,\
    nvlink=accelerator.topograph.run/domain,\
    nvlink=network.topology.nvidia.com/accelerator,\
    rack=fabric.topograph.run/tier-0,\
    spine=fabric.topograph.run/tier-1,\
    spine=fabric.topograph.run/tier-2,\
    spine=fabric.topograph.run/tier-3,\
    rack=network.topology.nvidia.com/leaf,\
    spine=network.topology.nvidia.com/spine,\
    spine=network.topology.nvidia.com/core,\
    rack=cloud.google.com/gce-topology-subblock,\
    spine=cloud.google.com/gce-topology-block,\
    rack=topology.k8s.aws/network-node-layer-4,\
    spine=topology.k8s.aws/network-node-layer-3,\
    spine=topology.k8s.aws/network-node-layer-2,\
    spine=topology.k8s.aws/network-node-layer-1,\
    rack=topology.k8s.aws/network-node-layer-3,\
    spine=topology.k8s.aws/network-node-layer-2,\
    spine=topology.k8s.aws/network-node-layer-1,\
    zone=topology.kubernetes.io/zone";

/// The labels that name a node's domains, read from a list such as `rack=KEY,spine=KEY,zone=KEY`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DomainLabels {
    /// The first of these that a node has counts. So it is with `zone`.
    nvlink: Vec<String>,
    /// Each *scheme* is one maker's labels for the layers of switches, nearest first. Two schemes
    /// name the same switches, so only one counts for a node.
    schemes: Vec<Vec<(Level, String)>>,
    zone: Vec<String>,
}

/// The domains that one node's labels name.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct LabelledDomains<'a> {
    /// The NVLink domain.
    pub nvlink: Option<&'a str>,
    /// The rack and the spines, nearest first.
    pub switches: Vec<(Level, &'a str)>,
    /// The zone.
    pub zone: Option<&'a str>,
}

impl DomainLabels {
    /// Whether a label names a domain.
    pub fn has_key(&self, key: &str) -> bool {
        let switches = self.schemes.iter().flatten().map(|(_, key)| key);
        self.nvlink.iter().chain(switches).chain(&self.zone).any(|known| known == key)
    }

    /// The domains of a node that has these labels. An empty value names none.
    pub fn domains_of<'a>(&self, labels: &'a BTreeMap<String, String>) -> LabelledDomains<'a> {
        let value = |key: &String| labels.get(key).map(String::as_str).filter(|v| !v.is_empty());

        let with_nearest = self.schemes.iter().find(|scheme| value(&scheme[0].1).is_some());
        let with_any = || {
            self.schemes.iter().find(|scheme| scheme.iter().any(|(_, key)| value(key).is_some()))
        };
        let mut switches = Vec::new();
        for (level, key) in with_nearest.or_else(with_any).into_iter().flatten() {
            switches.extend(value(key).map(|name| (*level, name)));
        }

        // On Google Cloud, Topograph repeats the rack as the accelerator domain of any machine,
        // whether or not NVLink joins the rack.
        let repeats_rack = |name: &&str| switches.first() == Some(&(Level::Rack, *name));
        let nvlink = self.nvlink.iter().filter_map(value).find(|name| !repeats_rack(name));
        LabelledDomains { nvlink, switches, zone: self.zone.iter().find_map(value) }
    }

    fn add(&mut self, entry: &str) -> Result<(), String> {
        const FORM: &str = "give nvlink=KEY, rack=KEY, spine=KEY, zone=KEY, `default` or `none`";
        let bad_entry = || format!("`{}` names no label; {FORM}", excerpt(entry));
        let (level, key) = entry.split_once('=').ok_or_else(bad_entry)?;
        if key.is_empty() || key.contains('=') {
            return Err(bad_entry());
        }
        let key = key.to_owned();
        match level.to_ascii_lowercase().as_str() {
            "nvlink" => self.nvlink.push(key),
            "rack" => self.schemes.push(vec![(Level::Rack, key)]),
            "spine" => match self.schemes.last_mut() {
                None => self.schemes.push(vec![(Level::Spine, key)]),
                Some(scheme) if scheme.len() < MAX_LAYERS => scheme.push((Level::Spine, key)),
                Some(_) => return Err(format!("switches may have at most {MAX_LAYERS} layers")),
            },
            "zone" => self.zone.push(key),
            _ => return Err(bad_entry()),
        }
        Ok(())
    }
}

impl Default for DomainLabels {
    fn default() -> Self {
        DEFAULT.parse().expect("the default list is valid")
    }
}

/// The entries are separated by commas or spaces. `default` stands for the default list.
impl FromStr for DomainLabels {
    type Err = String;

    fn from_str(list: &str) -> Result<Self, String> {
        let mut labels = Self { nvlink: Vec::new(), schemes: Vec::new(), zone: Vec::new() };
        if list.trim() == "none" {
            return Ok(labels);
        }
        let given = list.split(|c: char| c == ',' || c.is_whitespace());
        let entries: Vec<&str> = given
            .filter(|entry| !entry.is_empty())
            .flat_map(|entry| if entry == "default" { DEFAULT } else { entry }.split(','))
            .take(MAX_LABELS + 1)
            .collect();
        if !(1..=MAX_LABELS).contains(&entries.len()) {
            return Err(format!("give 1 to {MAX_LABELS} labels, or `none`"));
        }
        for entry in entries {
            labels.add(entry)?;
        }
        let starts_with_spine = labels.schemes.first().is_some_and(|s| s[0].0 == Level::Spine);
        if starts_with_spine && labels.schemes.len() > 1 {
            return Err("list the nearest first: each rack=KEY before its spine=KEY".into());
        }
        Ok(labels)
    }
}
