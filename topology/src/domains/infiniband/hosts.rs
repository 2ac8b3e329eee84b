//! Finds the hosts of a fabric. A host names its adapters after itself, as in `node01 mlx5_0`.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use super::scan::{Device, Switch};
use crate::domains::hostlist;
use crate::error::{Error, excerpt};
use crate::warning::Warning;

/// The positions of the switches that each host is cabled to, by the host's name.
pub(super) type Hosts<'a> = BTreeMap<&'a str, BTreeSet<usize>>;

const FIX: &str = "have `rdma-ndd` name them, or run `ibnetdiscover --node-name-map FILE`";

pub(super) fn find<'a>(
    switches: &[Switch<'a>],
    warnings: &mut Vec<Warning>,
) -> Result<Hosts<'a>, Error> {
    let shared_names = shared_names(switches);
    let mut hosts = Hosts::new();
    let mut nameless = BTreeMap::new();
    for (position, switch) in switches.iter().enumerate() {
        // An aggregation node is the part of a switch that computes reductions.
        let adapters =
            switch.adapters.iter().filter(|each| !each.description.ends_with("Aggregation Node"));
        for adapter in adapters {
            if let Some(host) = host_name(adapter)
                && !shared_names.contains(host)
            {
                hosts.entry(host).or_default().insert(position);
            } else {
                nameless.insert(adapter.id, adapter);
            }
        }
    }

    if hosts.is_empty() {
        let problem = format!("none has its host's name, as in `node01 mlx5_0`; {FIX}");
        return Err(Error::invalid("adapters", problem));
    }
    if let Some(first) = nameless.values().min_by_key(|adapter| adapter.line) {
        warnings.push(Warning::new(format!(
            "adapters that name no one host are left out: {}, such as `{}` on line {}; {FIX}",
            nameless.len(),
            excerpt(first.description),
            first.line
        )));
    }
    Ok(hosts)
}

/// `None` for an adapter that still has its maker's description, or whose host has no name yet.
fn host_name<'a>(adapter: &Device<'a>) -> Option<&'a str> {
    let name = adapter.description.split_whitespace().next()?;
    let is_default = adapter.description.contains("Mellanox") || name.starts_with("localhost");
    (!is_default && hostlist::check_name(name).is_ok()).then_some(name)
}

/// The names that several hosts have, such as an image's default. Two adapters then claim to be
/// the same device of the same host.
fn shared_names<'a>(switches: &[Switch<'a>]) -> HashSet<&'a str> {
    let mut ids_by_description = HashMap::new();
    let mut shared = HashSet::new();
    for adapter in switches.iter().flat_map(|switch| &switch.adapters) {
        let Some((host, _device)) = adapter.description.trim().split_once(' ') else { continue };
        if *ids_by_description.entry(adapter.description).or_insert(adapter.id) != adapter.id {
            shared.insert(host);
        }
    }
    shared
}
