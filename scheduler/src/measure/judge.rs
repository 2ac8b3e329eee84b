//! What the results of a campaign mean.

use std::sync::Arc;

use super::campaign::{Campaign, Group, Kind, Norms};
use super::panel::{Series, Standard};
use crate::cluster::Speed;

/// What is concluded of one link.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    /// It keeps up with the median of its kind.
    Fine,
    /// It does not, and a repeat has confirmed that.
    Slow,
    /// Its figure is low, and no repeat has confirmed it.
    Unconfirmed,
    /// Too few of its kind have a figure to compare with.
    TooFew,
    /// Its tests failed or hung.
    Failed,
    /// It has had no test.
    Untested,
}

/// A link's best result beside the median of its kind, both in KB/s.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Figure {
    /// The conclusion.
    pub verdict: Verdict,
    /// The link's best result.
    pub best: Option<u32>,
    /// The median of its kind.
    pub median: Option<u32>,
    /// What went wrong, if the verdict is [`Verdict::Failed`].
    pub problem: Option<String>,
}

impl Figure {
    /// `is_own_fault` says whether a low figure cannot be due to the partners.
    fn of(series: &Series, median: Option<u32>, standard: Standard, is_own_fault: bool) -> Self {
        let verdict = match (series.best, median) {
            (None, _) if series.has_failed() => Verdict::Failed,
            (None, _) => Verdict::Untested,
            (Some(_), None) => Verdict::TooFew,
            (Some(best), Some(median)) if !standard.falls_short(best, median) => Verdict::Fine,
            _ if is_own_fault && standard.is_repeated(series) => Verdict::Slow,
            _ => Verdict::Unconfirmed,
        };
        let problem = series.problem.clone().filter(|_| verdict == Verdict::Failed);
        Self { verdict, best: series.best, median, problem }
    }

    /// What to store in place of the `old` speed. Only a clear verdict marks or clears a link.
    pub fn update(&self, old: Option<Speed>, now_ms: u64) -> Option<Speed> {
        let is_slow = match self.verdict {
            Verdict::Slow => true,
            Verdict::Fine => false,
            Verdict::TooFew if !old.is_some_and(|old| old.is_slow) => false,
            _ => return old,
        };
        let kilobytes_per_second = self.best?;
        Some(Speed { kilobytes_per_second, median: self.median, is_slow, measured_ms: now_ms })
    }
}

/// What is concluded of one node.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct NodeVerdict {
    /// The node's position among the entrants.
    pub node: usize,
    /// The allreduce over the node's own GPUs.
    pub gpus: Figure,
    /// The allreduce with another node.
    pub network: Figure,
}

/// What is concluded of a rack's path to other racks.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct UplinkVerdict {
    /// The rack's name.
    pub rack: Arc<str>,
    /// The kind of the nodes that tested it.
    pub kind: Kind,
    /// The allreduce with a node of another rack.
    pub figure: Figure,
    /// Whether that is much slower than one within a rack. A network may be built that way.
    pub is_slower_than_within: bool,
}

/// All that a campaign has found.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Judgement {
    /// The nodes that were to be judged, in the entrants' order.
    pub nodes: Vec<NodeVerdict>,
    /// The racks that were tested.
    pub uplinks: Vec<UplinkVerdict>,
}

impl Campaign {
    /// Judges by the results so far.
    pub fn judge(&self) -> Judgement {
        let mut judgement = Judgement::default();
        for group in &self.groups {
            let norms = self.norms(group);
            for &index in group.nodes.iter().filter(|&&index| self.nodes[index].is_judged) {
                let node = &self.nodes[index];
                judgement.nodes.push(NodeVerdict {
                    node: index,
                    gpus: Figure::of(&node.gpus, norms.gpus.median, group.standard, true),
                    network: self.judge_network(index, group, norms),
                });
            }
            let uplinks = group.racks.iter().map(|&rack| self.judge_uplink(rack, group, norms));
            judgement.uplinks.extend(uplinks.flatten());
        }
        judgement.nodes.sort_by_key(|verdict| verdict.node);
        judgement
    }

    fn judge_network(&self, index: usize, group: &Group, norms: Norms) -> Figure {
        let node = &self.nodes[index];
        let mut median = norms.network.median;
        // A node that has met only other racks cannot be faster than the paths between racks.
        let is_elsewhere = |&other: &usize| self.nodes[other].rack != node.rack;
        if node.network.partners.iter().all(is_elsewhere) && norms.uplink.upper_quartile > 0 {
            median = median.map(|median| median.min(norms.uplink.upper_quartile));
        }
        let is_good = |other: usize| keeps_up(&self.nodes[other].network, median, group.standard);
        let is_low = !keeps_up(&node.network, median, group.standard);
        let is_own_fault = is_low && self.is_own_fault(index, is_good);
        Figure::of(&node.network, median, group.standard, is_own_fault)
    }

    fn judge_uplink(&self, rack: usize, group: &Group, norms: Norms) -> Option<UplinkVerdict> {
        let series = &self.racks[rack].uplink;
        let median = norms.uplink.median;
        let is_good = |&other: &usize| keeps_up(&self.racks[other].uplink, median, group.standard);
        // The uplink is only at fault if the rack's nodes have shown that they can do better.
        let members = self.racks[rack].nodes.iter();
        let of_nodes = members.filter_map(|&node| self.nodes[node].network.best).max();
        let is_own_fault =
            series.partners.iter().any(is_good) && !keeps_up(series, of_nodes, group.standard);
        let figure = Figure::of(series, median, group.standard, is_own_fault);
        let is_asked_for = self.racks[rack].nodes.iter().any(|&node| self.nodes[node].is_judged);
        if figure.verdict == Verdict::Untested || !is_asked_for {
            return None;
        }
        let within = norms.network.upper_quartile;
        Some(UplinkVerdict {
            rack: self.racks[rack].name.clone()?,
            kind: group.kind.clone(),
            is_slower_than_within: series
                .best
                .is_some_and(|best| group.standard.falls_short(best, within)),
            figure,
        })
    }
}

fn keeps_up(series: &Series, mark: Option<u32>, standard: Standard) -> bool {
    series.best.zip(mark).is_some_and(|(best, mark)| !standard.falls_short(best, mark))
}
