//! The checks of the links between GPUs: one-sided links, missing NVLinks and slow pairs.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::finding::{Check, Finding, Severity, distinct, listed, named};
use super::twins::{twins, usable};
use crate::graph::Topology;
use crate::read::Reading;
use crate::warning::Asymmetry;

pub(super) fn asymmetric(reading: &Reading) -> Option<Finding> {
    let pairs: Vec<Asymmetry> =
        reading.warnings.iter().filter_map(|warning| warning.asymmetry).collect();
    if pairs.is_empty() {
        return None;
    }
    let describe = |&Asymmetry { gpus: [a, b], cells: [there, back] }| {
        format!("GPU{a} sees {there} to GPU{b}, which sees {back}")
    };
    Some(Finding {
        check: Check::AsymmetricMatrix,
        severity: Severity::Fault,
        gpus: distinct(pairs.iter().flat_map(|pair| pair.gpus)),
        summary: "The matrix is asymmetric".into(),
        evidence: listed(pairs.iter().map(describe), "; ") + ".",
        cost: "A link that works from one end only can fail or hang NCCL. Each such pair is \
               weighed by its worse link."
            .into(),
        fix: "Compare `nvidia-smi nvlink --status` at both ends, and reset the GPU whose links \
              are down."
            .into(),
    })
}

/// How many NVLinks one GPU has to each usable GPU that it has any to, the most first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct NvLinkCounts(Vec<u8>);

impl NvLinkCounts {
    fn of(node: &Topology, gpu: usize) -> Self {
        let links = usable(node).filter_map(|(other, _)| node.link(gpu, other));
        let mut counts: Vec<u8> =
            links.map(|link| link.kind().nvlinks()).filter(|&count| count > 0).collect();
        counts.sort_unstable_by_key(|&count| Reverse(count));
        Self(counts)
    }

    fn peers(&self) -> usize {
        self.0.len()
    }

    fn total(&self) -> u32 {
        self.0.iter().copied().map(u32::from).sum()
    }

    fn describe(&self) -> String {
        if self.0.is_empty() {
            return "no NVLink".into();
        }
        let runs = self.0.chunk_by(PartialEq::eq);
        listed(runs.map(|run| format!("NV{} to {}", run[0], run.len())), ", ")
            + " of the other GPUs"
    }
}

/// One finding for each group of GPUs that fall short of the same twin in the same way.
pub(super) fn fewer_nvlinks(node: &Topology) -> Vec<Finding> {
    let counts: Vec<NvLinkCounts> =
        (0..node.gpu_count()).map(|gpu| NvLinkCounts::of(node, gpu)).collect();
    let mut groups = BTreeMap::<(&NvLinkCounts, usize), Vec<usize>>::new();
    for (index, gpu) in usable(node) {
        let twins = twins(node, gpu).map(|(twin, _)| twin);
        if let Some(best_twin) = twins.min_by_key(|&twin| Reverse(counts[twin].total()))
            && counts[best_twin].total() > counts[index].total()
        {
            groups.entry((&counts[index], best_twin)).or_default().push(index);
        }
    }

    let usable_count = usable(node).count();
    let mut findings = Vec::new();
    for ((own, best_twin), gpus) in groups {
        let best = &counts[best_twin];
        // Part of a cube mesh is uneven, a bridge takes two GPUs, and a withheld GPU takes its
        // links with it.
        let is_part_of_mesh =
            usable_count < 8 && best.peers() > 1 && best.0[0] <= 2 && own.peers() > 0;
        let is_odd_one_out = own.peers() == 0 && gpus.len() == 1 && best.peers() == 1;
        let has_withheld_gpus = usable_count < node.gpu_count();
        let is_as_built = is_part_of_mesh || is_odd_one_out || has_withheld_gpus;
        let percent_lower = 100 - 100 * own.total() / best.total();
        findings.push(Finding {
            check: Check::FewerNvlinks,
            severity: Severity::unless_as_built(is_as_built),
            summary: format!("{}: fewer NVLinks than GPU{best_twin}", named(&gpus)),
            evidence: format!(
                "GPU{} has {}; GPU{best_twin} has {}.",
                gpus[0],
                own.describe(),
                best.describe()
            ),
            cost: format!(
                "Their NVLink bandwidth to the other GPUs is {percent_lower} % lower, and a \
                 collective runs at the pace of its slowest rank."
            ),
            fix: "Find the inactive links with `nvidia-smi nvlink --status`, then reset the GPU \
                  or reseat it or its bridge."
                .into(),
            gpus,
        });
    }
    findings
}

/// A pair with its measured bandwidth. Slower pairs sort first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct MeasuredPair {
    megabytes_per_second: u32,
    gpus: [usize; 2],
}

pub(super) fn slow_links(node: &Topology) -> Option<Finding> {
    let mut pairs_by_kind = BTreeMap::<_, Vec<MeasuredPair>>::new();
    for (a, b, link) in node.links() {
        if let Some(megabytes_per_second) = link.megabytes_per_second() {
            let pair = MeasuredPair { megabytes_per_second, gpus: [a, b] };
            pairs_by_kind.entry((link.kind(), link.p2p())).or_default().push(pair);
        }
    }
    let mut gpus = Vec::new();
    let mut evidence = Vec::new();
    for ((kind, _), mut pairs) in pairs_by_kind {
        // The lower median is taken. Where links of unknown type are mixed, a fast few must not
        // fault the rest.
        pairs.sort_unstable();
        let usual = pairs[(pairs.len() - 1) / 2].megabytes_per_second;
        for MeasuredPair { megabytes_per_second: speed, gpus: [a, b] } in pairs {
            if speed < usual / 2 {
                gpus.extend([a, b]);
                evidence.push(format!(
                    "GPU{a} and GPU{b} reach {speed} MB/s where other {kind} pairs reach {usual}"
                ));
            }
        }
    }
    if gpus.is_empty() {
        return None;
    }
    Some(Finding {
        check: Check::SlowLink,
        severity: Severity::Fault,
        gpus: distinct(gpus),
        summary: "Some links measure far slower than their like".into(),
        evidence: listed(evidence, "; ") + ".",
        cost: "A job that spans such a pair runs at that link's pace.".into(),
        fix: "Repeat the test on an idle node, then look for link errors with `nvidia-smi nvlink \
              --errorcounters`."
            .into(),
    })
}
