//! How measured bandwidths change the weights of a node's links.
//!
//! A speed is never turned into a weight by itself. Any fixed scale has steps, and nodes whose
//! hardware runs right at a step would fall on both sides of it by noise. So a link is compared
//! with the fastest of its class on the same node, and its profile's weight is doubled for each
//! halving of its speed. A healthy node then weighs exactly what it does unmeasured, at any
//! nominal bandwidth and in the unit of any profile.

use std::collections::BTreeMap;

use crate::graph::{Link, LinkTest, Topology};
use crate::peers::MAX_MEGABYTES_PER_SECOND;
use crate::weights::{MAX_WEIGHT, Weights};

/// An NVLink pair must be this much faster than a PCIe path, or its NVLinks are not carrying the
/// data. The slowest NVLinks, one link of a P100, are half as fast again as their PCIe.
const NVLINK_LEAD_PERCENT: u64 = 15;

impl Topology {
    /// The node with measured bandwidths: two GPUs, the lower first, and their MB/s. Pairs that the
    /// node does not have are ignored.
    #[doc(hidden)]
    #[must_use]
    pub fn with_speeds(mut self, pairs: &[(usize, usize, u32)]) -> Self {
        let speeds = BTreeMap::from_iter(pairs.iter().map(|&(a, b, speed)| ((a, b), speed)));
        self.apply_link_tests(|a, b| {
            let speed = speeds.get(&(a, b)).map(|&speed| speed.clamp(1, MAX_MEGABYTES_PER_SECOND));
            LinkTest { p2p: None, megabytes_per_second: speed }
        });
        self
    }
}

/// The highest measured speed of each class on one node.
pub(crate) struct Benchmarks<'a> {
    node: &'a Topology,
    /// By [`class`].
    fastest: BTreeMap<u32, Benchmark>,
}

struct Benchmark {
    /// The first link of the class. Noise decides which is the fastest, so that one is not kept.
    link: Link,
    megabytes_per_second: u64,
}

impl<'a> Benchmarks<'a> {
    pub fn of(node: &'a Topology) -> Self {
        let mut fastest = BTreeMap::new();
        for (_, _, link) in node.links() {
            let Some(speed) = link.megabytes_per_second() else { continue };
            let first = Benchmark { link, megabytes_per_second: 0 };
            let benchmark = fastest.entry(class(link)).or_insert(first);
            benchmark.megabytes_per_second = benchmark.megabytes_per_second.max(speed.into());
        }
        Self { node, fastest }
    }

    /// The weight of the link between GPUs `a` and `b`: the profile's, or more if it is slow.
    pub fn weight(&self, a: usize, b: usize, link: Link, weights: &Weights) -> u32 {
        let usual = weights.weight_of_link(link);
        let Some(speed) = link.megabytes_per_second() else { return usual };
        if self.ring_can_avoid(a, b, link) {
            return usual;
        }

        // A link should keep up with its own class, and with every class that is rated slower.
        let benchmarks = self.fastest.range(class(link)..).map(|(_, benchmark)| benchmark);
        let penalties = benchmarks.filter_map(|each| each.penalty(link, speed.into(), weights));
        let weight = penalties.fold(u64::from(usual), u64::max);
        weight.min(MAX_WEIGHT.into()) as u32
    }

    /// Whether a PCIe pair is also joined by NVLinks through a third GPU, as on a cube mesh. Its
    /// speed then says little about a set's, and would only override the better tie-breaks.
    fn ring_can_avoid(&self, a: usize, b: usize, link: Link) -> bool {
        let has_nvlink = |from, to| self.node.link(from, to).is_some_and(is_nvlink);
        !is_nvlink(link)
            && (0..self.node.gpu_count()).any(|via| has_nvlink(a, via) && has_nvlink(via, b))
    }
}

impl Benchmark {
    /// What a link of this speed weighs if it falls short of the benchmark.
    fn penalty(&self, link: Link, speed: u64, weights: &Weights) -> Option<u64> {
        let factor = slowdown(self.megabytes_per_second, speed);
        let lacks_nvlink_lead = is_nvlink(link)
            && !is_nvlink(self.link)
            && 100 * speed < (100 + NVLINK_LEAD_PERCENT) * self.megabytes_per_second;
        let falls_short = factor > 1 || lacks_nvlink_lead;
        falls_short.then(|| u64::from(weights.weight_of_link(self.link)) * factor)
    }
}

/// Links of one class should be equally fast, and a higher class no faster than a lower one.
fn class(link: Link) -> u32 {
    Weights::default().weight_of_link(link)
}

fn is_nvlink(link: Link) -> bool {
    link.path().nvlinks() > 0
}

/// `expected / speed`, rounded to the nearest power of two and at least 1.
///
/// Faults halve or quarter a link, by its lanes or its generation. The steps lie at √2, 2√2 and so
/// on, as far from those ratios as they can be.
fn slowdown(expected: u64, speed: u64) -> u64 {
    let mut factor = 1;
    while expected.pow(2) > 2 * (factor * speed).pow(2) {
        factor *= 2;
    }
    factor
}
