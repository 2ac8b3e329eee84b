//! Groups a fabric's hosts into racks, and those into spines, layer by layer.
//!
//! A GPU host has an adapter on each of several *rails*, so it hangs under several leaves, and a
//! rack is the hosts that share their leaves. Each further layer of switches joins those below it
//! into *islands*, and a spine is the domains that share their islands.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};

use petgraph::unionfind::UnionFind;

use super::hosts::Hosts;
use super::scan::{MAX_PORTS, Switch};
use crate::domains::{Definition, Level, hostlist, line_location};

/// The most layers of spines. All cables above them count as the top layer's.
const MAX_LAYERS: usize = 8;
/// A leaf has more than this part of the hosts of the fullest one. A switch with fewer is likely
/// a spine with a management server on it.
const LEAF_SHARE_DIVISOR: usize = 8;

/// A host or a domain.
struct Member {
    name: String,
    hosts: usize,
    /// The positions of the switches that most of its hosts are cabled to.
    leaves: BTreeSet<usize>,
}

/// The members that will form one domain.
struct Group {
    /// The leaves or islands that its members are under.
    islands: BTreeSet<usize>,
    /// Never empty. The first is under exactly those islands.
    members: Vec<Member>,
}

pub(super) fn domains(switches: &[Switch], hosts: &Hosts) -> Vec<Definition> {
    let mut builder = Builder { switches, definitions: Vec::new(), names: HashSet::new() };
    let mut members = Vec::new();
    for (&name, leaves) in hosts {
        members.push(Member { name: name.into(), hosts: 1, leaves: leaves.clone() });
    }
    let mut islands = UnionFind::new(switches.len());
    members = groups(members, &islands).into_iter().map(|rack| builder.add_rack(rack)).collect();

    for (cables, layer) in cables_by_layer(switches, hosts).into_iter().zip(1..) {
        for (a, b) in cables {
            islands.union(a, b);
        }
        let mut spines = 0;
        for mut group in groups(std::mem::take(&mut members), &islands) {
            if group.members.len() == 1 {
                members.append(&mut group.members);
            } else {
                members.push(builder.add(group, format!("spine{layer}.{spines}"), Level::Spine));
                spines += 1;
            }
        }
    }
    builder.definitions
}

/// Groups the members that are under the same islands, in order of name.
///
/// A host with a dead cable lacks one of its rack's leaves. So members also join a larger group
/// that has most of their islands.
fn groups(members: Vec<Member>, islands: &UnionFind<usize>) -> Vec<Group> {
    let mut alike = BTreeMap::<BTreeSet<usize>, Vec<Member>>::new();
    for member in members {
        let under = member.leaves.iter().map(|&leaf| islands.find(leaf)).collect();
        alike.entry(under).or_default().push(member);
    }
    let mut largest_first: Vec<Group> =
        alike.into_iter().map(|(islands, members)| Group { islands, members }).collect();
    largest_first.sort_by_cached_key(|group| Reverse((group.hosts(), group.islands.len())));

    let mut groups = Vec::<Group>::new();
    let mut groups_under = HashMap::<usize, Vec<usize>>::new();
    for mut group in largest_first {
        let mut overlaps = BTreeMap::<usize, usize>::new();
        for island in &group.islands {
            // The limit keeps the time in proportion to the input. No leaf has more groups.
            for &other in groups_under.get(island).into_iter().flatten().take(MAX_PORTS) {
                *overlaps.entry(other).or_default() += 1;
            }
        }
        let nearest = overlaps.into_iter().min_by_key(|&(_, shared)| Reverse(shared));
        if let Some((other, shared)) = nearest
            && 2 * shared > group.islands.len()
        {
            groups[other].members.append(&mut group.members);
            continue;
        }
        for &island in &group.islands {
            groups_under.entry(island).or_default().push(groups.len());
        }
        groups.push(group);
    }
    groups.sort_by(|a, b| a.members[0].name.cmp(&b.members[0].name));
    groups
}

impl Group {
    fn hosts(&self) -> usize {
        self.members.iter().map(|member| member.hosts).sum()
    }
}

/// The cables between switches, by the layer that they lead up to. A cable between two switches
/// of one layer leads as far as a layer above them would.
fn cables_by_layer(switches: &[Switch], hosts: &Hosts) -> [Vec<(usize, usize)>; MAX_LAYERS] {
    let heights = heights(switches, hosts);
    let mut cables: [Vec<_>; MAX_LAYERS] = Default::default();
    for (a, switch) in switches.iter().enumerate() {
        for &b in switch.neighbours.range(a..) {
            let lower = heights[a].min(heights[b]);
            cables[lower.min(MAX_LAYERS - 1)].push((a, b));
        }
    }
    cables
}

/// How many cables lie between each switch and the nearest leaf; 0 if none leads to one.
fn heights(switches: &[Switch], hosts: &Hosts) -> Vec<usize> {
    let mut host_counts = vec![0; switches.len()];
    for &switch in hosts.values().flatten() {
        host_counts[switch] += 1;
    }
    let fullest = host_counts.iter().copied().max().unwrap_or(0);

    let mut heights = vec![None; switches.len()];
    let mut queue = VecDeque::new();
    for (switch, count) in host_counts.into_iter().enumerate() {
        if count * LEAF_SHARE_DIVISOR > fullest {
            queue.push_back((switch, 0));
        }
    }
    while let Some((switch, height)) = queue.pop_front() {
        if heights[switch].is_none() {
            heights[switch] = Some(height);
            queue.extend(switches[switch].neighbours.iter().map(|&next| (next, height + 1)));
        }
    }
    heights.into_iter().map(Option::unwrap_or_default).collect()
}

struct Builder<'a> {
    switches: &'a [Switch<'a>],
    definitions: Vec<Definition>,
    names: HashSet<String>,
}

impl Builder<'_> {
    /// Adds a rack under the first name of its leaves.
    fn add_rack(&mut self, group: Group) -> Member {
        let names = group.islands.iter().map(|&leaf| switch_name(&self.switches[leaf]));
        let name = names.min().unwrap_or_default().to_owned();
        self.add(group, name, Level::Rack)
    }

    fn add(&mut self, mut group: Group, mut name: String, level: Level) -> Member {
        // Two racks can share their first leaf, and two switches their name.
        while !self.names.insert(name.clone()) {
            name = format!("{name}.{}", self.definitions.len());
        }
        let hosts = group.hosts();
        let leaves = std::mem::take(&mut group.members[0].leaves);
        let line = leaves.first().map_or(0, |&leaf| self.switches[leaf].device.line);

        let mut members: Vec<String> = group.members.into_iter().map(|each| each.name).collect();
        members.sort_unstable();
        let (nodes, domains) =
            if level == Level::Rack { (members, Vec::new()) } else { (Vec::new(), members) };
        let location = line_location(line);
        self.definitions.push(Definition { location, name: name.clone(), level, nodes, domains });
        Member { name, hosts, leaves }
    }
}

/// A managed switch is described as `MF0;NAME:MODEL/U1`, and a name map gives a bare name. Any
/// other switch goes by its GUID.
fn switch_name<'a>(switch: &Switch<'a>) -> &'a str {
    let description = switch.device.description;
    let managed = description.split_once(';').and_then(|(_, rest)| rest.split(':').next());
    let name = managed.unwrap_or(description);
    if hostlist::check_name(name).is_ok() { name } else { switch.device.id }
}
